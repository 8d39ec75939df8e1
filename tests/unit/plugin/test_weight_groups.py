"""The order of the accuracy suite, and what is made ahead for it."""

from itertools import groupby

from pytest_moeperf.measure.input_cache import InputCache

CHOICE = ["--moe-kernel=torch.expert", "--moe-format=fp32,bf16", "--moe-sweep=quick"]


def test_a_files_tests_run_weights_by_weights_and_each_group_is_made_ahead(pytester, correctness, monkeypatch):
    real, ahead = InputCache.make_ahead, []

    def make_ahead(self, case, references):
        ahead.append((case.format, len(references)))
        real(self, case, references)

    monkeypatch.setattr(InputCache, "make_ahead", make_ahead)
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
    tests = [f"{correctness / 'test_layer.py'}::{name}" for name in ("test_routing_weights", "test_activations")]
    passed, _, failed = pytester.inline_run(*tests, *CHOICE, "-p", "no:cacheprovider").listoutcomes()
    formats = [report.nodeid.partition("torch.expert-")[2][:4] for report in passed]
    assert not failed
    assert [(name, len(list(run))) for name, run in groupby(formats)] == [("fp32", 5), ("bf16", 5)]
    assert ahead == [("bf16", 5)]
