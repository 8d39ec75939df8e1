"""Which GPU is emulated, which configs run, and how lines are merged. None of this starts an emulator."""

import pytest

from pytest_moeperf.core import hardware
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.core.source_lines import SourceLines
from pytest_moeperf.emulation.ptx.cards import B200, H100, L40S
from pytest_moeperf.emulation.ptx.choice import card_to_emulate
from pytest_moeperf.emulation.ptx.configs import ConfigSweep, Launches
from pytest_moeperf.emulation.ptx.gpu import Tuning
from pytest_moeperf.measure.options import EMULATE, Given, Values, emulated_hardware
from pytest_moeperf.plugin.gpu_summary import missed_lines
from pytest_moeperf.plugin.record import GpuWork, Record

REAL_H100 = hardware.Gpu("H100 PCIe", (9, 0), 2**36)


def wanted_by(*arguments):
    return emulated_hardware(Values({EMULATE.name: Given(EMULATE.split(arguments))}))


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [(["amx,h100", "b200"], ("amx", "b200")), (["h100", "cuda"], ("cuda",)), (["amx,h100", "none", "l40s"], ("l40s",))],
)
def test_a_later_gpu_replaces_an_earlier_one(arguments, wanted):
    assert wanted_by(*arguments) == wanted


def test_two_gpus_in_one_value_are_refused():
    with pytest.raises(BadInput, match="one GPU, not h100 and b200"):
        wanted_by("h100,b200")


@pytest.mark.parametrize(
    ("real", "wanted", "marker", "card"),
    [
        ("none", "cuda", "cuda", H100),
        ("none", "amx", "cuda", None),
        (REAL_H100, "cuda", "cuda", None),
        (REAL_H100, "cuda", "sm100", B200),
        (REAL_H100, "h100", "sm100", None),
        (REAL_H100, "l40s", "cuda", L40S),
    ],
)
def test_only_what_the_machine_lacks_is_emulated(monkeypatch, real, wanted, marker, card):
    monkeypatch.setattr(hardware, "gpu", lambda: real)
    assert card_to_emulate([wanted], marker) == card


@pytest.mark.parametrize(
    ("only", "counts", "tuning_runs", "choices"),
    [
        (None, [], 0, [0]),
        (None, [2, 3], 0, [0, 1, 2]),
        (None, [3], 1, [0, 1, 2, 0]),
        (None, [2], 9, [0, 1]),
        (1, [3], 1, [1, 1]),
    ],
)
def test_each_config_runs_once_without_the_others(only, counts, tuning_runs, choices):
    sweep, made = ConfigSweep(only), []

    def run():
        sweep.note(Launches(1, [Tuning("gemm", str(sweep.choice), count) for count in counts], len(made) < tuning_runs))
        made.append(sweep.choice)

    run()
    for _ in sweep.further_runs():
        run()
    assert made == choices


def test_a_line_is_missed_only_if_no_test_ran_it():
    def record(ran, missed):
        return Record(gpu_work=[GpuWork("H100", 1, [], [SourceLines("/a/moe.py", frozenset(ran), frozenset(missed))])])

    records = [record({1}, {2, 3, 5, 6, 8, 9, 40}), record({6}, {1})]
    assert list(missed_lines(records, 120, verbose=False)) == ["moe.py:2-5, 8-9, 40"]
