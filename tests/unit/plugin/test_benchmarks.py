"""Our samples in pytest-benchmark. These also hold the attributes of its fixture that it does not promise."""

import json
import shutil
import statistics
import subprocess

import pytest
from projects import BENCH
from pytest_benchmark.stats import Metadata

from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.plugin.bridge import UNPROMISED

QUICK = ["--benchmark-max-time=0.05", "--benchmark-json=run.json"]
PROMISED = (
    "schema op kernel kernel_version isa format experts top_k hidden intermediate tokens routing threads timer cache "
    "bytes flops gb_per_s tflops rel_error workload"
)


def test_a_saved_run_says_what_ran_and_compares_after_a_move(run_here, pytester):
    pytester.makepyfile(test_first=BENCH)
    for command in ("init -q", "add test_first.py", "-c user.name=a -c user.email=a@b commit -qm Tune"):
        subprocess.run(["git", *command.split()], check=True)
    kernels = ["--moe-kernel=torch.int4,torch.expert", "--moe-format=int4,bf16", "--benchmark-max-time=0.05"]
    result = run_here(
        *kernels, "--benchmark-save=first", "--benchmark-histogram=plot", "--benchmark-only", "--moe-threads=2"
    )
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(
        ["*benchmark 'layer-e4k2h256i128-t2': 2 tests*", "layer *warm cache", "*torch.expert [*] *bf16*1.00x*%"]
    )
    (plot,) = pytester.path.glob("plot-*.svg")

    (path,) = pytester.path.glob(".benchmarks/*/0001_first.json")
    saved = json.loads(path.read_text())
    assert saved["commit_info"]["message"] == "Tune"
    assert not saved["commit_info"]["dirty"]
    assert {"cpu", "cores", "sockets", "memory_gib"} <= saved["machine_info"]["moeperf"].keys()
    row = next(row for row in saved["benchmarks"] if row["params"]["kernel"] == "torch.int4")
    facts, median = row["extra_info"], statistics.median(row["stats"]["data"])
    assert set(PROMISED.split()) <= facts.keys()
    assert (row["name"], row["test_name"]) == ("test_it[torch.int4-int4-t2]", f"test_it[{facts['case']}]")
    assert row["stats"]["median"] == median
    assert (facts["flops"], facts["threads"]) == (6 * 256 * 128 * 2 * 2, 2)
    assert facts["gb_per_s"] == pytest.approx(facts["bytes"] / median / 1e9)
    assert 0 < facts["rel_error"] < 0.01

    (pytester.path / "test_first.py").rename("test_moved.py")
    copy = shutil.copy(path, pytester.mkdir("a_folder_with_a_long_name"))
    moved = run_here(*kernels, f"--benchmark-compare={copy}", "--moe-threads=2", "--benchmark-histogram=plot")
    assert all(f">test_it[torch.int4-int4-t2] ({run})<" in plot.read_text() for run in ("0001_first", "NOW"))
    moved.stdout.fnmatch_lines(["*torch.int4*(0001_first)*"])
    assert "machine_info is different" not in moved.stdout.str() + moved.stderr.str()
    other_workload = run_here(*kernels, "--benchmark-compare", "--moe-threads=2", "--moe-seed=1")
    assert "(0001_first)" not in other_workload.stdout.str()


def test_rounds_follow_the_options_and_the_marker(run_here, pytester, saved_rows):
    marked = BENCH.replace("def test_it", "@pytest.mark.benchmark(min_rounds=11, group='mine')\ndef test_marked")
    loose = BENCH.replace("def test_it", "@pytest.mark.benchmark(max_time=1000, precision=0.5)\ndef test_precise")
    pytester.makepyfile(BENCH + marked + loose)
    result = run_here(
        "--moe-kernel=torch.int4",
        "--benchmark-max-time=0.0000001",
        "--benchmark-min-rounds=7",
        "--benchmark-warmup=on",
        "--benchmark-warmup-iterations=50",
        "--benchmark-cprofile=cumtime",
        QUICK[1],
    )
    result.assert_outcomes(passed=3)
    plain, marked, _ = saved_rows()
    assert (plain["stats"]["rounds"], marked["stats"]["rounds"], marked["group"]) == (7, 11, "mine")


def test_disable_still_checks_and_skip_does_not(run_here, pytester):
    pytester.makepyfile(BENCH)
    kernels = ["--moe-kernel=torch.int4", "--moe-kernel=faulty_kernels:uses_gelu"]
    disabled = run_here(*kernels, "--benchmark-disable", *QUICK)
    disabled.assert_outcomes(passed=1, failed=1)
    assert "moeperf: speed" not in disabled.stdout.str()
    run_here(*kernels, "--benchmark-skip").assert_outcomes(skipped=2)


def test_the_installed_release_has_every_member_that_we_use(request, benchmark):
    benchmark.pedantic(int)
    session = request.config.pluginmanager.get_plugin("pytest-benchmark")
    instances = {"session": session, "fixture": benchmark, "result": Metadata}
    session.benchmarks.clear()
    assert [
        (kind, name) for kind, names in UNPROMISED.items() for name in names if not hasattr(instances[kind], name)
    ] == []


def test_a_release_that_lacks_a_member_gets_a_clear_message(run_here, pytester):
    pytester.makeconftest(
        "def pytest_sessionstart(session): del session.config.pluginmanager.get_plugin('pytest-benchmark').machine_id"
    )
    pytester.makepyfile(BENCH)
    result = run_here("--moe-kernel=torch.int4")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["ERROR: pytest-benchmark * has no `machine_id` on its session*"])


FUNCTIONS = """
import pytest
from idle_kernels import Plain
from pytest_moeperf import Model

pytestmark = pytest.mark.moe_cases(format="bf16", model=Model(4, 2, 1024, 512), tokens=8)

@pytest.fixture
def layer(moe_weights):
    kernel = Plain()
    kernel.load(moe_weights)
    return kernel.layer

def test_live(layer, moe_batch, moe_benchmark):
    x = moe_batch.x.clone()
    moe_benchmark(lambda: layer(moe_batch.x, moe_batch.ids, moe_batch.routing_weights).bfloat16())
    assert moe_batch.x.equal(x)

def test_cast_before(layer, moe_batch, moe_benchmark):
    x = moe_batch.x.float()
    moe_benchmark(lambda: moe_batch.out.copy_(layer(x, moe_batch.ids, moe_batch.routing_weights)))

def test_computed_before(layer, moe_batch, moe_benchmark):
    result = layer(moe_batch.x, moe_batch.ids, moe_batch.routing_weights).bfloat16()
    moe_benchmark(lambda: moe_batch.out.copy_(result))
"""


def test_a_function_is_audited_on_the_tests_own_batch(run_here, pytester, saved_rows, monkeypatch):
    # A layer of this size takes far longer than these peaks allow for a copy of its result.
    monkeypatch.setattr(WorkerPool, "peak", lambda *_: 4e9)
    pytester.makepyfile(FUNCTIONS)
    result = run_here("--benchmark-json=run.json", "--benchmark-max-time=0.05")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*a time of * is impossible*"])
    live, cast = (row["extra_info"] for row in saved_rows())
    assert "left_out" not in live
    assert cast["left_out"] == ["x"]
    assert live["isa"].endswith("(torch)")
    assert "unknown" not in live["isa"]


def test_a_table_has_speed_ups_and_ties_whether_or_not_it_fits_at_once(run_here, pytester, times, moeperf, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    pytester.makepyfile(BENCH)
    times.of = lambda job: {"torch.int4": 2e-3, "torch.int8": 8.2e-3}.get(job.spec.name, 8e-3)
    kernels = ["--moe-kernel=torch.int4,torch.int8,torch.expert", "--moe-format=int4,int8,bf16", "-q"]
    for budget in ("4GiB", "850MiB"):
        result = run_here(*kernels, "--benchmark-max-time=0.1", f"--moe-memory={budget}", "--benchmark-json=run.json")
        table = [line.split() for line in result.outlines if line[:3] in ("1  ", "2  ", "3  ")]
        assert [(*line[:2], *line[line.index("ms") + 1 :][:2]) for line in table] == [
            ("1", "torch.int4", "4.00x", "±5%"),
            ("2", "torch.expert", "1.00x", "250"),
            ("2", "torch.int8", "0.98x", "±5%"),
        ]
    assert [line for line in result.outlines if len(line) > 120 and "run.json" not in line] == []
    assert set(moeperf("show", "run.json")[1].splitlines()[1:]) <= set(result.outlines)
    # With the usual time, the tie is measured again and broken.
    run_here(*kernels).stdout.fnmatch_lines(["2  torch.expert *", "3  torch.int8 *0.9[78]x ±[123]%*"])


def test_kernels_that_do_not_fit_together_are_timed_and_told_why_they_have_no_rank(run_here, pytester, times):
    pytester.makepyfile(BENCH)
    kernels = ["--moe-kernel=torch.int4,torch.expert", "--moe-format=int4,bf16"]
    result = run_here(*kernels, "--moe-memory=800MiB", "--benchmark-max-time=0.1")
    result.assert_outcomes(passed=2)
    assert "torch.int4: it is not ranked, since it needs 8" in result.stdout.str()
    assert "together with torch.expert, and the budget is 800 MiB; raise --moe-memory" in " ".join(result.outlines)


@pytest.mark.parametrize("asking", [[], ["--benchmark-columns=min"], ["--benchmark-sort=name"]], ids=str)
def test_a_workload_has_one_table_unless_an_option_asks_for_pytest_benchmarks(run_here, pytester, times, asking):
    pytester.makepyfile(BENCH + "def test_accuracy(moe_kernel): moe_kernel.check()")
    result = run_here("--moe-kernel=torch.int4", "--benchmark-only", *asking)
    result.assert_outcomes(passed=1)
    assert ("Name (time in" in result.stdout.str()) == bool(asking)
    assert "no case for" not in result.stdout.str()


def test_the_header_and_the_progress_line_count_the_same_tests(run_here, pytester, times, monkeypatch):
    monkeypatch.setattr("pytest_moeperf.core.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr("pytest_moeperf.core.progress.MOST_QUIET_SECONDS", 0)
    skipped = BENCH.replace("def test_it", "@pytest.mark.skip\ndef test_skipped")
    pytester.makepyfile(skipped + BENCH + "def test_accuracy(moe_kernel): moe_kernel.check()")
    result = run_here("--moe-kernel=torch.int4", "--benchmark-only")
    result.stdout.fnmatch_lines(["collected 3 items / 1 deselected / 2 selected", "  1 of 2 done; *"])


def test_a_stand_in_is_saved_as_it_ran_and_shown_as_projected(run_here, pytester, perf, saved_rows, times):
    options = ["--moe-kernel=torch.int8", "--moe-tokens=16", "--moe-memory=1.25GiB", "--moe-layers=1", "--moe-draws=1"]
    result = run_here(perf, "--import-mode=importlib", *options, "--benchmark-json=run.json")
    (row,) = saved_rows()
    facts = row["extra_info"]
    assert (facts["experts"], facts["top_k"], facts["scale"], facts["stands_for"]) == (16, 1, 8, [128, 8])
    assert facts["layer_seconds"] == 8 * row["stats"]["median"]
    result.stdout.fnmatch_lines(
        ["layer qwen3-30b-a3b: 16 of 128 experts at top-k 1*", "kernel * projected x8 *", "projected: the time of *"]
    )


def test_settings_and_threads_are_swept(run_here, pytester, saved_rows, times):
    pytester.makepyfile(BENCH)
    options = ["--moe-kernel=tunable_kernels:Tunable@pause=0", "--moe-param=skips=nothing,work", "--moe-threads=1,2"]
    run_here(*options, "--benchmark-json=run.json").assert_outcomes(passed=2, failed=2)
    assert {row["extra_info"]["kernel"]: row["extra_info"]["threads"] for row in saved_rows()} == {
        "mine.tunable@pause=0@skips=nothing@threads=1": 1,
        "mine.tunable@pause=0@skips=nothing@threads=2": 2,
    }
