"""The options, as text. Each is also an ini setting of the same name. Every pytest run imports this."""

from typing import Any

import pytest

from ..core.outcome import ALLOWABLE, Outcome

REPEATABLE = {
    "moe_kernel": ("NAME", "a kernel's name, a glob, or module:Class (default: all)"),
    "moe_model": (
        "SPEC",
        "a preset, config.json, folder, GGUF, hub id, or experts=8,top_k=2,hidden=1024,intermediate=512",
    ),
    "moe_format": ("NAMES", "only these weight formats, such as int4,bf16"),
    "moe_tokens": ("COUNTS", "token counts, such as 1,16,256 (default: the sweep's)"),
    "moe_routing": ("KINDS", "uniform, skewed, same, overloaded, skipped or repeated (default: the sweep's)"),
    "moe_require": (
        "WHAT",
        "amx, cuda, sm100 or kernel names: fail the run if they were skipped, or hardware fell back",
    ),
    "moe_emulate": ("WHAT", "amx, cuda or both: check their kernels on a CPU, and give no times (default: none)"),
    "moe_python": ("[GLOB=]PATH", "the interpreter for the workers of matching kernels (default: pytest's)"),
    "moe_launcher": ("[GLOB=]COMMAND", "a program to put in front of the workers of matching kernels, such as numactl"),
    "moe_param": ("NAME=VALUES", "run each kernel that has this parameter with each value, such as block=16,64,256"),
    "moe_faults": ("FILE", "a TOML list of known faults, to run as strict expected failures"),
}
SINGLE = {
    "moe_sweep": ("NAME", "quick, standard (default) or full"),
    "moe_tp": ("N", "one rank's share of the model under tensor parallelism"),
    "moe_ep": ("N", "one rank's share of the model under expert parallelism"),
    "moe_checkpoint": ("PATH_OR_ID", "take the model, its weights and its router from safetensors or a GGUF file"),
    "moe_trace": ("FILE", "replay recorded routing: vLLM's .npy of expert ids, or a file from `moeperf record`"),
    "moe_layer": ("N", "the layer of the checkpoint, the trace or the config (default: the first with experts)"),
    "moe_memory": ("SIZE", "the budget over all processes (default: half of the memory)"),
    "moe_threads": ("COUNTS", "threads for every CPU kernel, such as 8 or 1,2,4 (default: usable cores minus one)"),
    "moe_interop_threads": ("N", "torch's inter-op threads (default: 1)"),
    "moe_numa": (
        "NODES",
        "a sub-pool of threads on each of these NUMA nodes, such as 0,1 (default: every usable node)",
    ),
    "moe_layers": ("N", "copies of the layer that take turns (default: enough to defeat the cache)"),
    "moe_draws": ("N", "batches per case (default: enough to reach most experts)"),
    "moe_cache": ("STATE", "cold (default) or warm"),
    "moe_seed": ("N", "the seed of all weights and inputs (default: 0)"),
    "moe_compare": ("RUN", "fail each benchmark that is slower than in this saved run: a number, a file or a git ref"),
    "moe_threshold": ("PERCENT", "the slowdown that --moe-compare lets pass (default: 3%%)"),
    "moe_dump": ("DIR", "save each failing case here, for `moeperf replay`"),
    "moe_timeout": ("SECONDS", "how long one load or call may take (default: 300)"),
}
SWITCHES = {
    "moe_in_process": "run kernels inside pytest, for debuggers and profilers",
    **{f"moe_allow_{outcome}": f"let the run pass although {what}" for outcome, what in ALLOWABLE.items()},
    "moe_allow_other_hardware": "let --moe-compare use a run from different hardware",
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("moeperf", "Mixture-of-Experts kernels")
    for name, (metavar, description) in REPEATABLE.items():
        group.addoption(flag(name), action="append", metavar=metavar, help=f"{description}; repeatable")
        parser.addini(name, f"default for {flag(name)}, one to a line", type="linelist")
    for name, (metavar, description) in SINGLE.items():
        group.addoption(flag(name), metavar=metavar, help=description)
        parser.addini(name, f"default for {flag(name)}")
    for name, description in SWITCHES.items():
        group.addoption(flag(name), action="store_true", help=description)
        parser.addini(name, f"default for {flag(name)}", type="bool", default=False)
    parser.addini(
        "moe_markers", "skip tests marked amx, cuda or sm100 without that hardware", type="bool", default=True
    )


def any_given(config: pytest.Config) -> bool:
    return any(config.getoption(name) is not None for name in (*REPEATABLE, *SINGLE))


def value_of(config: pytest.Config, name: str) -> Any:
    """The command line overrides the ini file."""
    return config.getoption(name) or config.getini(name)


def allowed(config: pytest.Config) -> list[Outcome]:
    return [outcome for outcome in ALLOWABLE if value_of(config, f"moe_allow_{outcome}")]


def listed(config: pytest.Config, name: str, *, commas: bool = True) -> list[str]:
    """The values of a repeatable option."""
    lines = map(str, value_of(config, name))
    parts = [part.strip() for line in lines for part in (line.split(",") if commas else [line])]
    # A stray comma is harmless, but an option that holds nothing else is a mistake to report.
    return [part for part in parts if part] or parts[:1]


def as_given(config: pytest.Config) -> list[str]:
    """The options on the command line, but for --moe-require, which a single test could not satisfy."""
    repeatable = (name for name in REPEATABLE if name != "moe_require")
    given = [f"{flag(name)}={value}" for name in repeatable for value in config.getoption(name) or ()]
    given += [f"{flag(name)}={value}" for name in SINGLE if (value := config.getoption(name)) is not None]
    return given + [flag(name) for name in SWITCHES if config.getoption(name)]


def keeps_times(config: pytest.Config) -> bool:
    """Whether the times are to be saved, drawn, or compared with saved ones."""
    names = ("save", "autosave", "json", "compare", "histogram")
    return bool(value_of(config, "moe_compare")) or any(config.getoption(f"benchmark_{name}") for name in names)
