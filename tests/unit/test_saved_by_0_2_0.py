"""Each kind of file that release 0.2.0 saved opens whole. That release wrote the samples, which are never edited.

They say "0.1.0" inside, since 0.2.0 still had that number.
"""

import json
import tomllib
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from pytest_moeperf import Case, Model
from pytest_moeperf.checkpoints.traces import open_trace, recorded_layer
from pytest_moeperf.measure.dump import read_dump
from pytest_moeperf.measure.faults import read_faults
from pytest_moeperf.ops import operation_of
from pytest_moeperf.runs.losses import unmatched_cases
from pytest_moeperf.runs.saved import Selection, read_run

SAMPLES = Path(__file__).with_name("released") / "0.2.0"
RUN, BASELINE, CANDIDATE = (SAMPLES / name for name in ("run.json", "0001_ab-base.json", "0002_ab-new.json"))
DUMP = SAMPLES / "dump.safetensors"


def as_json(value):
    return msgspec.json.decode(msgspec.json.encode(value))


@pytest.mark.parametrize("file", [RUN, BASELINE, CANDIDATE], ids=lambda file: file.stem)
def test_a_run_keeps_every_value(file):
    saved, run = json.loads(file.read_text()), read_run(file)
    (benchmark,), (result,) = saved["benchmarks"], run.results
    row = as_json(result.row)
    row |= row.pop("details")
    assert {name: row.get(name) for name in benchmark["extra_info"]} == benchmark["extra_info"]
    assert result.samples.tolist() == benchmark["stats"]["data"]
    assert as_json(run.status).items() >= saved["moeperf"].items()
    assert run.machine == saved["machine_info"]["moeperf"]
    assert (run.commit.id, run.commit.message) == (saved["commit_info"]["id"], saved["commit_info"]["message"])


def test_a_pair_from_ab_gives_the_verdict_and_the_interval_that_it_gave_then(moeperf):
    code, out, _ = moeperf("compare", str(BASELINE), str(CANDIDATE), "--format=json")
    (case,) = json.loads(out)["cases"]
    assert (code, case["verdict"], case["paired"]) == (1, "slower", True)
    assert [case["low"], case["ratio"], case["high"]] == pytest.approx([3.744201, 3.776200, 3.808472])


def test_the_runs_are_shown_and_reported(moeperf):
    assert "torch.int4" in moeperf("show", str(RUN))[1]
    assert moeperf("report", str(BASELINE), str(CANDIDATE), "-o", "report.html")[0] == 0
    assert "Slow it down" in Path("report.html").read_text()


@pytest.mark.parametrize(("release", "is_lost"), [("0.1.0", True), ("0.3.0", False)])
def test_a_benchmark_that_is_gone_is_lost_only_within_one_release(release, is_lost):
    baseline = read_run(BASELINE)
    selection = Selection(baseline.status.selection.options | {"release": release})
    later = replace(baseline, results=[], status=msgspec.structs.replace(baseline.status, selection=selection))
    assert [case.lost for case in unmatched_cases([baseline], [later])] == [is_lost]


@pytest.mark.parametrize("layer", [0, 1])
def test_a_trace_keeps_every_tensor(layer):
    file = SAMPLES / "trace.safetensors"
    saved, recorded = load_file(file), recorded_layer(open_trace(file, Model(4, 2, 128, 256), layer))
    for name in ("ids", "routing_weights", "inputs"):
        assert getattr(recorded, name).tolist() == saved[f"layers.{layer}.{name}"].tolist()


def test_a_dump_keeps_its_case_and_every_tensor():
    saved, dump = load_file(DUMP), read_dump(DUMP)
    assert (dump.kernel, dump.threads, str(dump.case)) == ("mine:Doubles", 1, "layer-int4-e2k2h64i64-t3")
    assert dump.tensors.keys() == saved.keys()
    assert all(dump.tensors[name].view(torch.uint8).equal(saved[name].view(torch.uint8)) for name in saved)
    # Its case still gives the bytes that it gave then.
    weights = operation_of(dump.case).weights(dump.case, lambda _: None)
    assert torch.equal(weights.down.data, saved["weights.down.data"])


def test_a_dump_is_replayed(moeperf):
    assert moeperf("replay", str(DUMP), "--kernel=torch.int4")[0] == 0


def test_the_known_faults_keep_every_entry_and_their_meaning():
    file = SAMPLES / "known_faults.toml"
    faults = read_faults(file)
    assert [fault.description for fault in faults] == [
        entry["description"] for entry in tomllib.loads(file.read_text())["fault"]
    ]

    def met(**fields):
        case = Case(format="int4", draws=1, **fields)
        holding = [fault for fault in faults if fault.holds_for(case, "avx512_bf16", 1)]
        return [set(fault.kinds) for fault in holding if fault.covers("kt.AMXInt4_KGroup", "0.7.2")]

    assert met() == []
    assert met(tokens=0) == [{"crash"}]
    assert met(group=64) == [{"wrong_result", "broken_rule", "crash"}]
