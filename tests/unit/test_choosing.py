"""Choosing among kernels and settings: --moe-param, `tune`, `pick`, and `ab` between two of them."""

import json
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_moeperf import Case, Model
from pytest_moeperf.commands.pick_cases import format_error, slice_of
from pytest_moeperf.commands.tune import Best, Tuning, tuning_text
from pytest_moeperf.errors import BadInput
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.kernels.tunables import parse_choices, with_settings
from pytest_moeperf.models.presets import PRESETS
from pytest_moeperf.runner import race
from pytest_moeperf.runner.job import Job
from pytest_moeperf.runner.pool import WorkerPool
from pytest_moeperf.runner.race import final, sharing_the_cache

TINY = "experts=4,top_k=2,hidden=256,intermediate=256"
TUNABLE = "tunable_kernels:Tunable"


@pytest.fixture
def command(run):
    def moeperf(*arguments):
        line = [sys.executable, "-m", "pytest_moeperf", *arguments[:1], "--json=out.json", *arguments[1:]]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        assert "Traceback" not in done.stderr, done.stderr
        return done, json.loads(Path("out.json").read_text()) if Path("out.json").exists() else None

    return moeperf


def titles(*texts):
    return [spec.title for spec in with_settings(select([TUNABLE, "torch.int8"])[:2], parse_choices(texts))]


def test_settings_are_every_combination_and_leave_other_kernels_be():
    assert titles("pause=1, 3", "skips=work") == [
        "mine.tunable@pause=1@skips=work",
        "mine.tunable@pause=3@skips=work",
        "torch.int8",
    ]
    assert titles("pause") == ["mine.tunable@pause=0", "mine.tunable@pause=20", "torch.int8"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("block=1", "no chosen kernel has a parameter 'block'; there is pause of mine.tunable"),
        ("pause=long", "takes values like 0, 20, not 'long'"),
        ("skips=all", "takes values like nothing, work, signs"),
        ("pause=", "write NAME=VALUES"),
        (f"pause={','.join(map(str, range(300)))}", "300 settings, and the most is 256"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_setting_is_named(text, cause):
    with pytest.raises(BadInput, match=cause):
        titles(text)


def test_pytest_sweeps_settings_and_threads(run, perf, saved_rows):
    options = [f"--moe-kernel={TUNABLE}", "--moe-param=skips=nothing,work", "--moe-threads=1,2", f"--moe-model={TINY}"]
    quick = ["--moe-sweep=quick", "--moe-tokens=1", "--moe-layers=1", "--moe-draws=1", "--benchmark-max-time=0.01"]
    run(perf, *options, *quick, "--benchmark-json=run.json").assert_outcomes(passed=2, failed=2)
    found = {row["extra_info"]["kernel"]: row["extra_info"]["threads"] for row in saved_rows()}
    assert found == {"mine.tunable@skips=nothing@threads=1": 1, "mine.tunable@skips=nothing@threads=2": 2}


def test_tune_takes_the_fastest_setting_that_is_right(command):
    done, found = command("tune", TUNABLE, f"--model={TINY}", "--tokens=2", "--time=90", "--threads=1")
    assert done.returncode == 0
    assert [best["setting"] for best in found["best"]] == [{"pause": 0, "skips": "nothing"}]
    assert {title.rpartition("=")[2] for title in found["wrong"]} == {"work", "signs"}


def test_a_kernel_with_nothing_to_tune_is_refused(moeperf):
    assert "has nothing to tune" in moeperf("tune", "torch.int4")[2]


def test_ab_sets_two_settings_against_each_other(command):
    case = [f"--moe-model={TINY}", "--moe-sweep=quick", "--moe-tokens=1", "--moe-layers=1"]
    done, found = command("ab", f"{TUNABLE}@pause=0", f"{TUNABLE}@pause=40", "--no-accuracy", "--", *case)
    assert (done.returncode, [each["verdict"] for each in found["cases"]]) == (1, ["slower"])
    assert not Path(".benchmarks").exists() or not [*Path(".benchmarks").rglob("*.json")]


@pytest.mark.parametrize("name", PRESETS)
def test_a_slice_has_the_models_widths_and_load(name):
    model, sizes = PRESETS[name], slice_of(PRESETS[name], "int4", 512, 1)
    small = sizes.prefill.model
    assert replace(small, experts=model.experts, top_k=model.top_k, name=name) == model
    assert sizes.prefill.tokens * small.top_k / small.experts == pytest.approx(
        512 * model.top_k / model.experts, rel=0.05
    )
    assert sizes.prefill_tokens * model.top_k == sizes.prefill.tokens * small.top_k
    assert sizes.decode_share * model.top_k == pytest.approx(small.top_k)


def test_each_bit_more_halves_a_formats_error():
    q4, q5, q6, fp32 = (format_error(Model(8, 2, 256, 256), name) for name in ("q4_k", "q5_k", "q6_k", "fp32"))
    assert (q4 / q5, q5 / q6) == pytest.approx((2, 2), rel=0.1)
    assert fp32 < 1e-6


@pytest.mark.parametrize(
    ("cache_mib", "threads", "layers", "wanted"),
    [
        (300, [1], 48, [48]),
        (300, [1, 1, 1, 1], 48, [12, 12, 12, 12]),
        (300, [1, 3], 48, [12, 36]),
        # Many threads, or a small cache, let one turn go through all the copies that a share would leave.
        (300, [32, 32], 48, [48, 48]),
        (16, [1, 1], 48, [48, 48]),
        (300, [1, 1, 1, 1], 4, [3, 3, 3, 3]),
        (300, [1, 1], 1, [1, 1]),
    ],
)
def test_rivals_share_the_copies_that_keep_the_cache_cold(monkeypatch, cache_mib, threads, layers, wanted):
    monkeypatch.setattr(race, "cache_capacity", lambda: cache_mib << 20)
    (spec,), case = select(["torch.int4"]), Case(format="int4", layers=layers)
    specs = [spec.with_process(threads=replace(spec.process.threads, count=count)) for count in threads]
    assert [job.case.plan.layers for job in sharing_the_cache([Job(case, each) for each in specs])] == wanted


def test_a_final_without_time_may_end_after_one_heat_and_then_tells_none_apart():
    case = Case(model=Model(4, 2, 256, 256), format="bf16", layers=1, draws=1)
    jobs = {name: Job(case, select([name])[0]) for name in ("torch.expert", "torch.bmm")}
    with closing(WorkerPool()) as pool:
        placings = final(jobs, pool, 4 << 30, 0, least_heats=1).values()
    assert [(each.tied, *map(len, each.row.paired.values())) for each in placings] == [(True, 1), (True, 1)]


def test_finalists_keep_their_own_formats():
    specs = {name: select([f"torch.{name}"])[0] for name in ("int4", "int8")}
    case = Case(model=Model(4, 2, 256, 256), tokens=1, draws=2, layers=1)
    jobs = {name: Job(replace(case, format=name), spec.with_process(in_process=True)) for name, spec in specs.items()}
    with closing(WorkerPool()) as pool:
        placings = final(jobs, pool, 1 << 30, seconds=0)
    assert {name: placing.row.format for name, placing in placings.items()} == {"int4": "int4", "int8": "int8"}


def test_pick_never_recommends_what_is_wrong_or_excluded(command):
    config = {"num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 256, "intermediate_size": 256, "n_layers": 10}
    Path("config.json").write_text(json.dumps(config | {"hidden_act": "silu", "<b>glu": 1}))
    kernels = f"--kernel={TUNABLE}@skips=work,torch.int4,torch.int8,torch.cuda.expert"
    done, found = command("pick", "config.json", kernels, "--max-error=5%", "--time=300", "--prompt=16", "-o=plot.html")
    by_kernel = {each["kernel"]: each for each in found["candidates"]}
    assert (done.returncode, found["recommended"]["kernel"]) == (0, "torch.int8")
    assert by_kernel["mine.tunable@skips=work"]["verdict"] == "wrong"
    assert by_kernel["mine.tunable@skips=work"]["decode_tokens_per_s"] is None
    assert by_kernel["torch.int8"]["model_bytes"] == 10 * 4 * 3 * (256 * 256 + 256 * 4)
    assert max(map(len, done.stdout.splitlines())) <= 120
    assert re.search("Use torch.int8 on int8", done.stdout)
    page = Path("plot.html").read_text()
    assert "<svg" in page
    assert "&lt;b&gt;glu" in page
    done, found = command("pick", "config.json", "--kernel=torch.int8", "--memory=1MiB", "--prompt=16")
    assert (done.returncode, found["recommended"], found["candidates"][0]["fits"]) == (2, None, False)


@pytest.mark.parametrize(
    ("limit", "model"),
    [
        ("experts", "experts=64,top_k=2,hidden=256,intermediate=256"),
        ("width", "experts=4,top_k=2,hidden=256,intermediate=512"),
    ],
    ids=["experts", "width"],
)
def test_pick_passes_over_a_fast_kernel_that_is_right_only_on_small_layers(command, limit, model):
    kernels = f"--kernel=tunable_kernels:Limited@by={limit},{TUNABLE}@pause=0"
    done, found = command("pick", model, kernels, "--time=300", "--prompt=16", "--threads=1")
    assert (done.returncode, found["recommended"]["kernel"]) == (0, "mine.tunable@pause=0")
    assert [(each["verdict"], each["kernel_error"]) for each in found["candidates"][1:]] == [("wrong", None)]


def test_pick_leaves_out_a_kernel_that_fits_its_memory_only_alone(command):
    done, found = command("pick", TINY, "--kernel=tunable_kernels:Greedy,torch.int4", "--prompt=16", "--threads=1")
    assert [each["verdict"] for each in found["candidates"]] == ["right", "unmeasured"]
    assert "as it does not fit in 4.00 GiB beside a rival: mine.greedy" in done.stdout


def test_pick_keeps_the_threads_out_of_a_kernels_name(command):
    kernel = "mine.tunable@skips=work"
    found = command("pick", TINY, f"--kernel={TUNABLE}@skips=work", "--threads=1,2", "--prompt=16")[1]
    assert {(each["kernel"], each["threads"]) for each in found["candidates"]} == {(kernel, 1), (kernel, 2)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["replay", "torch.int4", "--threads=1,2"], "one call takes one count"),
        (["replay", "dumpz"], "there is no folder dumpz"),
        (["pick", TINY, f"--json={__file__}/out.json"], "is a file"),
    ],
    ids=["threads", "dump", "json"],
)
def test_a_bad_argument_is_refused_before_any_work(command, arguments, cause):
    done, found = command(*arguments)
    assert (done.returncode, found) == (2, None)
    assert cause in done.stderr


def test_pick_shows_a_known_fault_at_the_models_shape_as_wrong(command, real_kt):
    done, found = command("pick", "deepseek-v3", "--kernel=kt.AMXMXFP8_KGroup")
    assert (done.returncode, found["recommended"], found["candidates"][0]["verdict"]) == (1, None, "wrong")


def test_the_runner_up_is_shown_by_what_differs():
    setting = {"m_block": 128, "group_min_len": 2}
    best = Best(1, 1, setting, 1e-3, (9e-4, 1.1e-3), setting | {"group_min_len": 10}, (1.02, 0.85, 1.22), True, True)
    row = "\n".join(tuning_text(Tuning("kernel", "layer", [best]))).splitlines()[3]
    assert re.split(r"  +", row)[2:4] == ["m_block=128 group_min_len=2", "group_min_len=10"]
