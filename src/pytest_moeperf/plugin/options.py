"""Command-line options and their ini twins, as text."""

import pytest

REPEATABLE = {
    "kernel": ("NAME", "a kernel's name, a glob, or module:Class (default: all)"),
    "model": ("SPEC", "a preset, config.json, folder, hub id, or experts=8,top_k=2,hidden=1024,intermediate=512"),
    "format": ("NAMES", "only these weight formats, such as int4,bf16"),
    "tokens": ("COUNTS", "token counts, such as 1,16,256 (default: the sweep's)"),
    "routing": ("KINDS", "uniform, skewed, same, overloaded, skipped or repeated (default: the sweep's)"),
    "require": ("WHAT", "amx, cuda, sm100 or kernel names: fail the run if they were skipped, or hardware fell back"),
    "python": ("[GLOB=]PATH", "the interpreter for the workers of matching kernels (default: pytest's)"),
    "faults": ("FILE", "a TOML list of known faults, to run as strict expected failures"),
}
SINGLE = {
    "sweep": ("NAME", "quick, standard (default) or full"),
    "tp": ("N", "one rank's share of the model under tensor parallelism"),
    "ep": ("N", "one rank's share of the model under expert parallelism"),
    "checkpoint": ("PATH_OR_ID", "take the model, its weights and its router from these safetensors"),
    "layer": ("N", "the checkpoint's layer (default: the first with experts)"),
    "memory": ("SIZE", "the budget over all processes (default: 2GiB, 4GiB or 16GiB, by sweep)"),
    "threads": ("N", "threads for every CPU kernel (default: usable cores minus one)"),
    "interop_threads": ("N", "torch's inter-op threads (default: 1)"),
    "numa": ("NODES", "a sub-pool of threads on each of these NUMA nodes, such as 0,1 (default: every usable node)"),
    "layers": ("N", "copies of the layer that take turns (default: enough to defeat the cache)"),
    "draws": ("N", "batches per case (default: enough to reach most experts)"),
    "cache": ("STATE", "cold (default) or warm"),
    "seed": ("N", "the seed of all weights and inputs (default: 0)"),
    "compare": ("RUN", "fail each benchmark that is slower than in this saved run: a number, a file or a git ref"),
    "threshold": ("PERCENT", "the slowdown that --moe-compare lets pass (default: 3%%)"),
    "timeout": ("SECONDS", "how long one load or call may take (default: 300)"),
}
SWITCHES = {
    "in_process": "run kernels inside pytest, for debuggers and profilers",
    "allow_other_hardware": "let --moe-compare use a run from different hardware",
}


def flag(name: str) -> str:
    return f"--moe-{name.replace('_', '-')}"


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("moeperf", "Mixture-of-Experts kernels")
    for name, (metavar, description) in REPEATABLE.items():
        group.addoption(flag(name), action="append", metavar=metavar, help=f"{description}; repeatable")
        parser.addini(f"moe_{name}", f"default for {flag(name)}, one to a line", type="linelist")
    for name, (metavar, description) in SINGLE.items():
        group.addoption(flag(name), metavar=metavar, help=description)
        parser.addini(f"moe_{name}", f"default for {flag(name)}")
    for name, description in SWITCHES.items():
        group.addoption(flag(name), action="store_true", help=description)
        parser.addini(f"moe_{name}", f"default for {flag(name)}", type="bool", default=False)
    parser.addini(
        "moe_markers", "skip tests marked amx, cuda or sm100 without that hardware", type="bool", default=True
    )


def any_given(config: pytest.Config) -> bool:
    return any(config.getoption(f"moe_{name}") is not None for name in (*REPEATABLE, *SINGLE))


def as_given(config: pytest.Config) -> list[str]:
    """The options on the command line, but for --moe-require, which a single test could not satisfy."""
    given = [
        f"{flag(name)}={value}"
        for name in REPEATABLE
        if name != "require"
        for value in config.getoption(f"moe_{name}") or ()
    ]
    given += [f"{flag(name)}={value}" for name in SINGLE if (value := config.getoption(f"moe_{name}")) is not None]
    return given + [flag(name) for name in SWITCHES if config.getoption(f"moe_{name}")]
