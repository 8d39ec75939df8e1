"""Choosing among kernels and settings: `tune` and `pick`, on made-up times."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
from tiny_checkpoints import CONFIG, write_gguf

from pytest_moeperf import KernelFailure, Model, Serving
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.core.outcome import Outcome
from pytest_moeperf.core.report import Report
from pytest_moeperf.formats.ggml_build import quantizer
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.kernels.tunables import parse_choices, with_settings
from pytest_moeperf.measure.pick import picker
from pytest_moeperf.measure.storages import storage_named
from pytest_moeperf.models.model import Facts
from pytest_moeperf.models.presets import PRESETS, parse_model
from pytest_moeperf.render.tune import tuning_text
from pytest_moeperf.runner.accuracy import Swept
from pytest_moeperf.runs.candidates import Candidate, Question, Standing, choose
from pytest_moeperf.runs.tuning import Best, Tuning

TINY = "experts=4,top_k=2,hidden=256,intermediate=256"
TUNABLE = "tunable_kernels:Tunable"
QUESTION = Question("model", 1, 1, 1, 10, 0.2, 0.2)


@pytest.fixture
def command(moeperf, times, monkeypatch):
    """A command's status, output and JSON, with made-up times."""
    # Copies of a tiny layer would take most of the time, and change nothing here.
    monkeypatch.setattr("pytest_moeperf.core.machine.cache_capacity", lambda: 1)

    def call(name, *arguments):
        code, out, said = moeperf(name, "--json=out.json", *arguments)
        return code, out + said, json.loads(Path("out.json").read_text()) if Path("out.json").exists() else None

    return call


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


def test_tune_gives_a_row_for_each_count_of_tokens_and_threads(command, times, monkeypatch):
    monkeypatch.setattr("pytest_moeperf.cli.tune.accuracy_sweep", lambda *_: Swept(Outcome.CORRECT))
    seconds = {(1, 0): 1e-3, (1, 1): 1.01e-3, (1, 2): 2e-3, (8, 0): 9e-3, (8, 1): 4e-3}

    def time_of(job):
        time = seconds.get((job.case.tokens, job.spec.adapter.pause))
        return time / job.spec.process.threads.count if time else KernelFailure("it broke")

    times.of = time_of
    code, _, document = command(
        "tune", TUNABLE, f"--model={TINY}", "--param=pause=0,1,2", "--tokens=1,8", "--threads=1,2"
    )
    assert code == 0
    assert [
        (b["tokens"], b["threads"], b["setting"]["pause"], round(b["lead"][0], 2), b["tied"], round(b["scaling"], 1))
        for b in document["best"]
    ] == [(1, 1, 0, 1.01, True, 1), (1, 2, 0, 1.01, True, 2), (8, 1, 1, 2.25, False, 1), (8, 2, 1, 2.25, False, 2)]
    assert document["wrong"] == {f"mine.tunable@pause=2@threads={count}": "it broke" for count in (1, 2)}


def test_tune_fails_if_every_setting_is_wrong(command):
    code, _, document = command("tune", f"{TUNABLE}@skips=work", f"--model={TINY}", "--tokens=1", "--threads=1")
    assert (code, document["best"], len(document["wrong"])) == (1, [], 2)


def test_a_kernel_with_nothing_to_tune_is_refused(moeperf):
    assert "has nothing to tune" in moeperf("tune", "torch.int4")[2]


def test_pick_never_recommends_what_is_wrong_or_excluded(command, times):
    config = {"num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 256, "intermediate_size": 256, "n_layers": 10}
    Path("config.json").write_text(json.dumps(config | {"hidden_act": "silu", "scoring_func": "<b>glu"}))
    kernels = f"--kernel={TUNABLE}@skips=work,torch.int4,torch.int8,torch.expert,torch.cuda.expert"
    times.of = lambda job: job.case.tokens**0.5 * {"int4": 1e-3, "int8": 2e-3, "bf16": 2.02e-3}[job.case.format]
    options = ["--format=int4,int8,bf16", "--max-error=5%", "--prompt=16", "--threads=1", "-o=plot.html"]
    code, out, document = command("pick", "config.json", kernels, *options)
    rates = ("decode_tokens_per_s", "prefill_tokens_per_s")
    assert [
        (row["kernel"], row["verdict"], *(row[rate] and round(row[rate], -1) for rate in rates), row["tied"])
        for row in document["candidates"][:4]
    ] == [
        ("torch.int4", "right", 100, 400, False),
        ("torch.int8", "right", 50, 200, True),
        ("torch.expert", "right", 50, 200, False),
        ("mine.tunable@skips=work", "wrong", None, None, False),
    ]
    assert (code, document["recommended"]["kernel"]) == (0, "torch.expert")
    assert document["recommended"]["model_bytes"] == 10 * 4 * 3 * 256 * 256 * 2
    assert max(map(len, out.splitlines())) <= 120
    assert "Fast and near-lossless: bf16 on torch.expert" in out
    assert "<svg" in (page := Path("plot.html").read_text())
    assert "&lt;b&gt;glu" in page
    code, _, document = command("pick", "config.json", "--kernel=torch.int8", "--memory=1MiB", "--prompt=16")
    assert (code, document["recommended"], document["candidates"][0]["fits"]) == (2, None, False)


@pytest.mark.parametrize(
    ("limit", "model"),
    [
        ("experts", "experts=64,top_k=2,hidden=256,intermediate=256"),
        ("width", "experts=4,top_k=2,hidden=256,intermediate=512"),
    ],
    ids=["experts", "width"],
)
def test_pick_passes_over_a_fast_kernel_that_is_correct_only_on_small_layers(command, times, limit, model):
    times.of = lambda job: 1e-3 if job.spec.name == "mine.limited" else 5e-3
    kernels = f"--kernel=tunable_kernels:Limited@by={limit},torch.int4"
    code, _, document = command("pick", model, kernels, "--prompt=64", "--threads=1")
    assert (code, document["recommended"]["kernel"]) == (0, "torch.int4")
    assert [(row["verdict"], row["kernel_error"]) for row in document["candidates"][1:]] == [("wrong", None)]


def test_pick_drops_a_kernel_whose_decode_alone_is_too_slow(command, times, monkeypatch):
    monkeypatch.setattr("pytest_moeperf.measure.pick.picker.AT_ONCE", 1)
    times.of = lambda job: 1e-3 if job.spec.name == "torch.int4" else 2e-3
    document = command("pick", TINY, f"--kernel={TUNABLE}@pause=0,torch.int4", "--prompt=16", "--threads=1")[2]
    assert [(row["verdict"], row["reason"]) for row in document["candidates"]] == [
        ("right", None),
        ("dropped", "far slower than torch.int4 on int4"),
    ]


@pytest.mark.parametrize(("prompt", "fastest"), [(16, "torch.int4"), (512, "torch.int8")])
def test_pick_ranks_by_the_time_of_a_request(command, times, prompt, fastest):
    costs = {"int4": (1e-3, 1e-3), "int8": (2e-3, 1e-4)}
    times.of = lambda job: costs[job.case.format][job.case.tokens > 1] * job.case.tokens
    options = ["--kernel=torch.int4,torch.int8", f"--prompt={prompt}", "--threads=1"]
    code, out, document = command("pick", TINY, *options)
    choices = [document[name]["kernel"] for name in ("recommended", "near_lossless", "smallest")]
    assert (code, choices) == (0, [fastest, "torch.int8", "torch.int4"])
    assert document["smallest"]["request_seconds"] == pytest.approx((128 + prompt) * 1e-3, 0.01)
    assert "near-lossless: int8 on torch.int8" in out.lower()


def test_pick_takes_the_most_exact_of_those_that_tie(command):
    document = command("pick", TINY, "--kernel=torch.int4,torch.int8", "--prompt=16", "--threads=1")[2]
    assert {row["kernel"]: row["tied"] for row in document["candidates"]} == {"torch.int8": False, "torch.int4": True}
    assert document["recommended"]["kernel"] == "torch.int8"


@pytest.mark.parametrize(("margin", "is_said"), [(0.05, False), (0.3, True)])
def test_pick_says_why_its_intervals_are_wide(command, monkeypatch, margin, is_said):
    monkeypatch.setattr("pytest_moeperf.measure.measurement.LOAD_MARGIN", margin)
    code, out, _ = command("pick", TINY, "--kernel=torch.int4", "--prompt=16", "--threads=1")
    assert (code, "the same calls took uneven times" in out) == (0, is_said)


def test_without_ggml_pick_leaves_out_only_what_it_cannot_quantize(command, monkeypatch):
    monkeypatch.setattr("pytest_moeperf.formats.gguf.quantizer", lambda: None)
    options = ["--kernel=tunable_kernels:Decoding", "--format=Q3_K_M,Q4_0", "--prompt=16", "--threads=1"]
    code, out, document = command("pick", TINY, *options)
    assert [(row["format"], row["verdict"]) for row in document["candidates"]] == [
        ("Q4_0", "right"),
        ("Q3_K_M", "unavailable"),
    ]
    assert (code, "only ggml quantizes q3_k" in out) == (0, True)
    assert "Q4_0 on mine.decoding (no server runs it here)" in out


@pytest.mark.parametrize(
    ("model", "formats"),
    [
        ("qwen3-30b-a3b", ["q4_k", "q4_k+q4_k+q6_k"]),
        ("deepseek-v2-lite", ["q4_k+q4_k+q5_0", "q4_k+q4_k+q8_0"]),
        ("gpt-oss-20b", ["q5_0", "q5_0+q5_0+q8_0"]),
    ],
)
def test_a_file_type_falls_back_where_a_width_has_no_whole_blocks(model, formats):
    assert [*storage_named("Q4_K_M", PRESETS[model]).layers] == formats


@pytest.mark.parametrize(("options", "code"), [([], 2), (["--allow-unclear"], 2), (["--allow-unchecked"], 0)])
def test_pick_out_of_time_stops_at_its_first_answer_and_does_not_pass(command, monkeypatch, options, code):
    monkeypatch.setattr("pytest_moeperf.measure.pick.picker.LIMITS", replace(picker.LIMITS, most_jobs=2))
    status, out, document = command(
        "pick", TINY, "--kernel=torch.int4,torch.int8,torch.expert", "--prompt=16", "--time=1", *options
    )
    assert (status, [row["verdict"] for row in document["candidates"]]) == (code, ["right", "unmeasured", "unmeasured"])
    assert "2 cases could not run. The first reason: --time ran out" in out
    assert "2 of the candidates were not measured for lack of --time" in out
    assert document["recommended"] == document["candidates"][0]


@pytest.mark.parametrize(
    ("options", "first"), [([], "int4"), (["--max-error=5%"], "int8"), (["--max-error=1%"], "bf16")]
)
def test_pick_begins_with_a_common_format_that_could_be_chosen(command, options, first):
    kernels = "--kernel=torch.expert,torch.int8,torch.int4"
    document = command("pick", TINY, kernels, "--format=fp32,bf16,int8,int4", "--prompt=16", "--time=1", *options)[2]
    assert document["recommended"]["format"] == first


def test_pick_prints_the_commands_of_its_choice_quoted_and_whole(command, monkeypatch):
    folder = Path("it's $(a) <b>" + "x" * 120).absolute()
    folder.mkdir()
    (folder / "model.safetensors").touch()
    config = {"num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 256, "intermediate_size": 256}
    (folder / "config.json").write_text(json.dumps(config | {"hidden_act": "silu"}))
    serving = classmethod(lambda _, deployment: Serving("Take it.", [["serve", str(deployment.folder)]]))
    monkeypatch.setattr("pytest_moeperf.adapters.torch.layer.Int4.serving", serving)
    _, out, document = command("pick", folder.name, "--kernel=torch.int4", "--prompt=16", "-o=plot.html")
    (line,) = document["recommended"]["commands"]
    assert shlex.split(line) == ["serve", str(folder)]
    assert f"To serve torch.int4 on int4: Take it.\n  {line}\n" in out
    assert "$(a) &lt;b&gt;" in Path("plot.html").read_text()


def test_pick_gives_the_time_that_prefill_leaves_to_decode(command, monkeypatch):
    monkeypatch.setattr("pytest_moeperf.measure.pick.picker.LIMITS", replace(picker.LIMITS, most_jobs=2))
    monkeypatch.setattr("pytest_moeperf.measure.pick.picker.DECODE_SHARE", 0)
    code, _, document = command("pick", TINY, "--kernel=torch.int4,torch.int8,torch.expert", "--prompt=16")
    assert (code, [row["verdict"] for row in document["candidates"]]) == (0, ["right"] * 3)


@pytest.mark.parametrize(
    ("rival", "options", "code", "is_said"),
    [(1, [], 2, True), (1, ["--allow-unchecked"], 2, True), (1, ["--allow-unclear"], 0, True), (9, [], 0, False)],
)
def test_pick_does_not_pass_while_a_rival_may_be_far_faster(command, times, monkeypatch, rival, options, code, is_said):
    monkeypatch.setattr("pytest_moeperf.measure.measurement.LOAD_MARGIN", 0.8)
    times.of = lambda job: 1e-3 if job.spec.name == "torch.int8" else rival * 1e-3
    status, out, document = command(
        "pick", TINY, "--kernel=torch.int4,torch.int8", "--prompt=16", "--threads=1", *options
    )
    assert (status, "The choice is inconclusive against 1 rival" in out) == (code, is_said)
    assert document["recommended"]["kernel"] == "torch.int8"


def test_pick_times_a_rival_again_until_the_choice_is_conclusive(command, monkeypatch):
    # Three loads then leave the choice inconclusive, and more repetitions settle it.
    monkeypatch.setattr("pytest_moeperf.stats.intervals.LOAD_MARGIN", 0.8)
    code, _, document = command("pick", TINY, "--kernel=torch.int4,torch.int8", "--prompt=16", "--threads=1")
    assert (code, document["recommended"]["kernel"]) == (0, "torch.int8")


def test_a_kernel_is_not_chosen_unless_the_experts_fit_in_gpu_memory():
    def candidate(name, seconds, on_card):
        timed = {"request_seconds": seconds, "request_interval": (seconds, seconds)}
        return Candidate(name, "int4", 1, 100, False, on_card=on_card, verdict=Standing.CORRECT, **timed)

    ties = choose(QUESTION, [candidate("gpu", 1, True), candidate("host", 9, False)])
    assert ties.fast[0].kernel == "host"


@pytest.mark.parametrize(
    ("seconds", "margin", "chosen", "is_tied"),
    [(1.06, 0.01, "exact", True), (1.1, 0.3, "fast", True), (1.1, 0.05, "fast", True), (1.2, 0.05, "fast", False)],
)
def test_a_wide_interval_makes_a_tie_and_never_a_choice(seconds, margin, chosen, is_tied):
    def candidate(name, seconds, error):
        timed = {"request_seconds": seconds, "request_interval": (seconds / (1 + margin), seconds * (1 + margin))}
        return Candidate(name, "int4", 1, 1, True, verdict=Standing.CORRECT, format_error=error, **timed)

    choice, *tied = choose(QUESTION, [candidate("fast", 1, 0.12), candidate("exact", seconds, 0.06)]).fast
    assert (choice.kernel, bool(tied)) == (chosen, is_tied)


def test_a_stored_format_has_no_error_and_a_preset_knows_its_other_weights(command, monkeypatch):
    facts = Facts(moe_layers=2, other_weights=2 * 6 * 256**2, output_weights=4 * 6 * 256**2)
    facts = replace(facts, exact_formats=("int4",))
    monkeypatch.setitem(PRESETS, "tiny", Model(4, 2, 256, 256, "tiny", facts=facts))
    best = command("pick", "tiny", "--kernel=torch.int4", "--prompt=16", "--threads=1")[2]["recommended"]
    assert best["format_error"] == 0
    assert best["decode_tokens_per_s"] / best["whole_decode_tokens_per_s"] == pytest.approx(4)
    assert best["prefill_tokens_per_s"] / best["whole_prefill_tokens_per_s"] == pytest.approx(2)


@pytest.mark.skipif(not quantizer(), reason="needs a build of ggml")
def test_pick_ranks_real_files_as_they_are(command, times, tmp_path):
    files = []
    for kind in (gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q8_0):
        (folder := tmp_path / kind.name).mkdir()
        files.append(write_gguf(folder, kind, layers=(0, 1, 2))[0].rename(f"{kind.name}.gguf").name)
    times.of = lambda job: {"q4_0": 1e-3, "q8_0": 2e-3}[job.case.format]
    code, out, document = command("pick", *files, "--kernel=ggml.mul_mat_id", "--prompt=16", "--threads=1")
    assert [(row["format"], row["model_bytes"]) for row in document["candidates"]] == [
        ("Q4_0.gguf", 3 * 4 * 3 * 128 * 8 * 18),
        ("Q8_0.gguf", 3 * 4 * 3 * 128 * 8 * 34),
    ]
    assert (code, "Fast and smallest usable: Q4_0.gguf on llama.cpp with --no-repack" in out) == (0, True)
    assert "must be quantized GGUF files with the same layer" in command("pick", files[0], TINY)[1]


def test_pick_names_what_was_asked_for_and_did_not_run(command):
    ragged = "experts=4,top_k=2,hidden=288,intermediate=288"
    code, out, _ = command("pick", ragged, "--kernel=torch.int4,torch.int8", "--format=int4", "--prompt=16")
    assert (code, "torch.int8 was not checked on any case: it takes none of these formats" in out) == (2, True)
    assert "choose from Q3_K_M, IQ4_XS" in command("pick", ragged, "--format=Q4_K_S")[1]


def tensors_of(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


MIXED = {
    "group_0": {"weights": {"type": "float", "num_bits": 8}, "targets": ["layers.0.mlp.shared_experts.up_proj"]},
    "group_1": {"weights": {"type": "float", "num_bits": 4, "group_size": 16}, "targets": ["layers.0.mlp.experts"]},
}


@pytest.mark.parametrize(
    ("quantization", "exact"),
    [
        (tensors_of(type="float", num_bits=4, group_size=32), ("mxfp4", "gguf_mxfp4")),
        (tensors_of(type="float", num_bits=4, group_size=16), ("nvfp4",)),
        (tensors_of(type="float", num_bits=8, strategy="channel"), ("fp8_channel",)),
        (tensors_of(type="int", num_bits=4, group_size=32, symmetric=True), ("int4",)),
        (tensors_of(type="int", num_bits=4, group_size=32, symmetric=False), ()),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, ("nvfp4",)),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "config_groups": MIXED}, ("nvfp4",)),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["model.layers.*.mlp*"]}, ()),
        ({"quant_method": "fp8", "ignored_layers": ["re:.*mlp\\.experts.*"]}, ()),
        (
            {"quant_method": "fp8", "ignored_layers": ["re:.*mlp.gate$", "re:.*shared_experts.*"]},
            ("fp8_tensor", "fp8_channel"),
        ),
        (tensors_of(type="float", num_bits=8, strategy="tensor"), ("fp8_tensor", "fp8_channel")),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, ("fp8_block",)),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}, ("int4", "gptq")),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}, ()),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, ()),
    ],
)
def test_the_formats_that_hold_a_published_model_exactly(tmp_path, quantization, exact):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": quantization}))
    assert parse_model(str(tmp_path)).facts.exact_formats == exact


def test_pick_keeps_the_threads_out_of_a_kernels_name(command):
    kernel = "mine.tunable@skips=work"
    code, _, document = command("pick", TINY, f"--kernel={TUNABLE}@skips=work", "--threads=1,2", "--prompt=16")
    assert (code, {(row["kernel"], row["threads"]) for row in document["candidates"]}) == (
        1,
        {(kernel, 1), (kernel, 2)},
    )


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
    code, said, _ = command(*arguments)
    assert code == 2
    assert cause in said


def test_the_runner_up_is_shown_by_what_differs():
    setting = {"m_block": 128, "group_min_len": 2}
    best = Best(1, 1, setting, 1e-3, (9e-4, 1.1e-3), setting | {"group_min_len": 10}, (1.02, 0.85, 1.22), True, True)
    row = tuning_text(Report(Tuning("kernel", "layer", [best]), [])).splitlines()[4]
    assert re.split(r"  +", row)[2:4] == ["m_block=128 group_min_len=2", "group_min_len=10"]


@pytest.fixture
def choosing(command, monkeypatch):
    """`pick` or `tune` among the two settings of a kernel: the status, the output, and whether it chose one."""
    monkeypatch.setattr("pytest_moeperf.cli.tune.accuracy_sweep", lambda *_: Swept(Outcome.CORRECT))

    def call(name, kernel, parameter, *options):
        if name == "pick":
            arguments = [TINY, f"--kernel={kernel}@{parameter}", "--prompt=16"]
        else:
            arguments = [kernel, f"--model={TINY}", "--tokens=1"]
        code, out, result = command(name, *arguments, "--threads=1", *options)
        assert result["exit_status"] == code
        return code, " ".join(out.split()), bool(result.get("recommended") or result.get("best"))

    return call


@pytest.mark.parametrize("name", ["pick", "tune"])
def test_a_library_that_does_not_load_leaves_the_answer_and_no_pass(choosing, name):
    code, out, has_chosen = choosing(name, "tunable_kernels:Fragile", "loads", "--allow-unchecked")
    assert (code, has_chosen) == (2, True)
    assert "mine.fragile@loads=0 could not be judged" in out
    assert "cannot open shared object file" in out


@pytest.mark.parametrize("name", ["pick", "tune"])
@pytest.mark.parametrize(
    ("budget", "has_chosen", "cause"), [("1GiB", False, "the budget is 1.00 GiB"), ("2GiB", True, "both do not fit")]
)
def test_the_advice_to_raise_the_budget_can_be_followed(choosing, name, budget, has_chosen, cause):
    code, out, chosen = choosing(name, "tunable_kernels:Greedy", "knob", f"--moe-memory={budget}")
    assert (code, chosen, cause in out, "raise --moe-memory" in out) == (2, has_chosen, True, True)
    assert choosing(name, "tunable_kernels:Greedy", "knob", "--moe-memory=4GiB")[0] == 0


@pytest.mark.parametrize(("outcome", "code", "key"), [(Outcome.WRONG, 0, "wrong"), (Outcome.BROKEN, 2, "not_run")])
def test_a_broken_sweep_does_not_make_a_setting_wrong(command, times, monkeypatch, outcome, code, key):
    def sweep(spec, *_):
        return Swept(outcome, "test_it", "it failed") if spec.adapter.pause == 0 else Swept(Outcome.CORRECT)

    monkeypatch.setattr("pytest_moeperf.cli.tune.accuracy_sweep", sweep)
    times.of = lambda job: 1e-3 * (1 + job.spec.adapter.pause)
    status, _, result = command("tune", TUNABLE, f"--model={TINY}", "--param=pause=0,1", "--tokens=1", "--threads=1")
    assert (status, [best["setting"] for best in result["best"]]) == (code, [{"pause": 1}])
    assert {name: list(result[name]) for name in ("wrong", "not_run") if result[name]} == {
        key: ["mine.tunable@pause=0"]
    }
