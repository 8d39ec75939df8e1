"""We replace only files that we wrote, through every command and through pytest."""

import json
import random
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from made_runs import RELEASED, make_run
from matplotlib.figure import Figure
from projects import BENCH, CHOICE, kernel
from safetensors.torch import save_file

from pytest_moeperf.cli import COMMANDS
from pytest_moeperf.cli.bisect import Bisection
from pytest_moeperf.cli.history import History
from pytest_moeperf.cli.outputs import document_of
from pytest_moeperf.cli.replay import Replayed
from pytest_moeperf.core.output_kinds import DUMP, REPORT, RESULT, RUN, SCRIPT, SCRIPT_MARK, TRACE, with_checksum
from pytest_moeperf.core.report import Report
from pytest_moeperf.render.pick import pick_page
from pytest_moeperf.runs.candidates import Picked
from pytest_moeperf.runs.comparison import Comparison
from pytest_moeperf.runs.tuning import Tuning

SAMPLES = RELEASED.parent
PICKED = Picked("tiny", 1, 16, 16, 1 << 30, 0.1, 0.2)
USERS_FILES = {
    "config.json": '{"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 256, "moe_intermediate_size": 128}',
    "table.json": '{"rows": [1], "failed": [], "mine": true}',
    "cut.json": '{"broken": true, "notes": [',
    "a.gguf": "GGUF\3\0\0\0a",
    "b.gguf": "GGUF\3\0\0\0b",
    "text.txt": "Some words.",
    "notes.html": "<html><title>Kernels for my model</title></html>",
    "test_it.py": BENCH,
}
# Each of these lines is correct as it stands.
LINES = {
    "pick": "pick -o out.html --json out.json link.gguf a.gguf",
    "tune": "tune torch.int4 --json out.json --model config.json",
    "replay": "replay case.safetensors --json out.json --kernel torch.int4",
    "record": "record weights.safetensors -o out.safetensors --text text.txt --json out.json",
    "list": "list --kernel test_it.py",
    "model": "model --json config.json",
    "compare": "compare base.json .benchmarks/any-platform/0001_made.json --json out.json --allow-unclear",
    "report": "report base.json notes.html plot.png -o out.html",
    "show": "show base.json --json out.json",
    "ab": "ab a.gguf b.gguf --json out.json -- --benchmark-json run.json test_it.py",
    "history": "history a.gguf notes.html -o out.svg --json out.json -- --benchmark-json run.json test_it.py",
    "bisect": "bisect a.gguf b.gguf --json out.json -- --benchmark-json run.json test_it.py",
    "pytest": "--benchmark-json run.json test_it.py --moe-model config.json --moe-kernel torch.int4 -k nothing",
}
OUTPUTS = [
    (name, option, value)
    for name, line in LINES.items()
    for option, value in pairwise(line.split())
    if option in ("--json", "-o", "--benchmark-json") and name != "model"
]


def contents():
    return {path: (path.is_symlink(), path.read_bytes()) for path in Path().rglob("*") if path.is_file()}


def changed(before):
    now = contents()
    return [str(path) for path in before if now.get(path) != before[path]]


@pytest.fixture
def files(run_here, pytester):
    """A user's files, with their contents."""
    for name, text in USERS_FILES.items():
        Path(name).write_text(text)
    Path("link.gguf").symlink_to("b.gguf")
    save_file({"weight": torch.ones(2)}, "weights.safetensors")
    for name in ("plot.png", "plot.svg"):
        Figure((11, 1)).savefig(name)
    shutil.copy(SAMPLES / "dump-1.safetensors", "case.safetensors")
    shutil.copy(make_run(pytester.path, 1, {"case": 1e-3}), "base.json")
    return contents()


@pytest.fixture
def status(moeperf, run_here, monkeypatch):
    """An entry point's status and errors. The slow commands do no work, but overwrite all their outputs."""

    def overwrite(options):
        paths = [getattr(options, name, None) for name in ("json", "output")]
        paths += [Path(value) for option, value in pairwise(options.pytest_arguments) if option == "--benchmark-json"]
        for path in paths:
            if isinstance(path, Path) and not path.name.startswith("-"):
                path.write_text("")
        return 0

    for command in COMMANDS.keys() - {"show", "compare"}:
        monkeypatch.setattr(f"pytest_moeperf.cli.{command}.run", overwrite)

    def of(name, words):
        if name == "pytest":
            result = run_here(*words)
            return result.ret, result.stderr.str()
        code, _, said = moeperf(*words)
        return code, said

    return of


def mistyped(words, generator):
    words = list(words)
    for _ in range(generator.randint(1, 3)):
        place, mistake = generator.randrange(len(words)), generator.choice(["drop", "drop", "repeat", "move", "mix"])
        if mistake == "mix":
            words[place:] = generator.sample(words[place:], len(words) - place)
        elif mistake == "drop" and len(words) > 1:
            del words[place]
        else:
            word = words.pop(place) if mistake == "move" else words[place]
            words.insert(generator.randint(0, len(words)), word)
    return words


@pytest.mark.parametrize("name", [*COMMANDS, "pytest"])
def test_no_mistake_in_the_arguments_changes_a_users_file(files, status, name):
    generator = random.Random(name)
    assert status(name, LINES[name].split())[0] == (pytest.ExitCode.NO_TESTS_COLLECTED if name == "pytest" else 0)
    for _ in range(25 if name == "pytest" else 150):
        words = mistyped(LINES[name].split(), generator)
        status(name, words)
        assert changed(files) == [], shlex.join(words)


@pytest.mark.parametrize(("name", "option", "value"), OUTPUTS)
def test_every_output_refuses_every_file_of_a_users(files, status, name, option, value):
    # A saved run is what --benchmark-json writes, and `pick` takes only the name of a page.
    paths = [path for path in files if option != "--benchmark-json" or not RUN.recognizes(path)]
    for path in [Path("notes.html")] if (name, option) == ("pick", "-o") else paths:
        code, said = status(name, LINES[name].replace(value, str(path)).split())
        assert (code, "name another output" in said) == (4 if name == "pytest" else 2, True), path
    assert changed(files) == []


@pytest.mark.parametrize(("name", "option", "value"), OUTPUTS)
def test_every_output_takes_an_empty_file_and_an_earlier_one(files, status, name, option, value):
    earlier = {
        "out.json": b'{"rows": [], "failed": []}',
        "run.json": RELEASED.read_bytes(),
        "out.safetensors": (SAMPLES / "trace-1.safetensors").read_bytes(),
    }
    for content in (b"", earlier.get(value) or pick_page(Report(PICKED, [])).encode()):
        Path(value).write_bytes(content)
        assert status(name, LINES[name].split())[0] == (pytest.ExitCode.NO_TESTS_COLLECTED if name == "pytest" else 0)


@pytest.mark.parametrize(
    "result",
    [
        PICKED,
        Tuning("k", "c"),
        Replayed("k", "c"),
        History(0.1, [], [], [], []),
        Bisection("a", "b"),
        Comparison("a", "b", 0.1),
    ],
    ids=lambda result: type(result).__name__,
)
def test_the_result_of_every_command_is_known_again(tmp_path, result):
    (tmp_path / "result").write_text(json.dumps(document_of(Report(result, []))))
    assert RESULT.recognizes(tmp_path / "result")


def test_what_was_written_is_known_as_its_own_kind_alone_and_by_no_name(moeperf):
    samples = {SAMPLES / "trace-1.safetensors": TRACE, SAMPLES / "dump-1.safetensors": DUMP, RELEASED: RUN}
    for name in ("page.html", "charts.svg", "charts.png"):
        assert moeperf("report", str(RELEASED), "-o", name)[0] == 0
        samples[Path(name)] = REPORT
    for name, run in (("shown", RELEASED), ("broken", "nowhere")):
        moeperf("show", str(run), "--json", name)
        samples[Path(name)] = RESULT
    for sample, kind in samples.items():
        copy = shutil.copyfile(sample, Path("nameless"))
        assert [other for other in (RESULT, RUN, REPORT, TRACE, DUMP) if other.recognizes(copy)] == [kind], sample


@pytest.mark.parametrize(
    ("baseline", "output"),
    [
        ("--moe-compare=base.json", "base.json"),
        ("--moe-compare=link.json", "base.json"),
        ("--moe-compare=base.json", "link.json"),
        ("--moe-compare=runs,mistyped", "runs/deep/run.json"),
        ("--moe-compare=1", ".benchmarks/any-platform/0001_made.json"),
        ("--benchmark-compare=base.json", "base.json"),
        ("--benchmark-compare", ".benchmarks/any-platform/0001_made.json"),
        ("--benchmark-compare=nam", ".benchmarks/named.json"),
    ],
)
def test_a_baseline_is_no_output(files, run_here, baseline, output):
    Path("link.json").symlink_to("base.json")
    Path("runs/deep").mkdir(parents=True)
    for copy in ("runs/deep/run.json", ".benchmarks/named.json"):
        shutil.copy("base.json", copy)
    before = contents()
    result = run_here(baseline, f"--benchmark-json={output}")
    assert (result.ret, changed(before)) == (pytest.ExitCode.USAGE_ERROR, [])
    result.stderr.fnmatch_lines(["*both an input and an output*"])


def test_our_tests_bring_the_rule_without_any_option_of_ours(files, run_here):
    result = run_here("--benchmark-json", "test_it.py")
    assert (result.ret, changed(files)) == (pytest.ExitCode.USAGE_ERROR, [])
    result.stderr.fnmatch_lines(["*test_it.py exists and is not an earlier run*"])


def test_another_projects_run_writes_where_it_is_told(run_here, pytester):
    pytester.makepyfile("def test_other(benchmark): benchmark.pedantic(int)")
    Path("any.json").write_text("anything")
    assert run_here("--benchmark-json=any.json").ret == 0
    assert len(json.loads(Path("any.json").read_text())["benchmarks"]) == 1


def test_a_dump_replaces_only_the_dump_of_its_own_seed(run_here, pytester):
    check = BENCH.replace(", moe_benchmark", "").replace("moe_benchmark(moe_kernel)", "moe_kernel.check()")
    pytester.makepyfile(test_it=check, mine=kernel(gain=2))
    pytester.syspathinsert()

    def fail(seed):
        return run_here(CHOICE, "--moe-format=int4", "--moe-dump=dumps", f"--moe-seed={seed}")

    for seed in (0, 1, 1):
        fail(seed).stdout.fnmatch_lines(["Replay: moeperf replay * --kernel=mine:Mine"])
    first, second = sorted(Path("dumps").glob("*/case.safetensors"))
    assert second.parent.name == f"{first.parent.name}-seed1"
    first.write_text("mine")
    fail(0).stdout.fnmatch_lines(["The case could not be dumped: *is not an earlier dump*"])
    assert first.read_text() == "mine"


def test_a_script_is_ours_only_until_it_is_edited(tmp_path):
    script = tmp_path / "repro.py"
    script.write_bytes(with_checksum(f"# {SCRIPT_MARK}\nthreads = 1\n".encode()))
    assert SCRIPT.recognizes(script)
    script.write_text(script.read_text().replace("threads = 1", "threads = 2"))
    assert not SCRIPT.recognizes(script)
