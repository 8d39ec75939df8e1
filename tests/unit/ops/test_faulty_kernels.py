"""The tester, tested: each faulty kernel fails the test that it is pinned to, and its sound original passes there."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import faulty_kernels
from faulty_kernels import FAULTY, SOUND

PINS = [
    (test, case, getattr(faulty_kernels, name))
    for test, cases in tomllib.loads(Path(__file__).with_name("faulty_kernel_pins.toml").read_text()).items()
    for case, names in cases.items()
    for name in names
]


def original_of(faulty):
    return next(base for base in faulty.__mro__ if base in SOUND)


def id_of(test, case, adapter):
    operation, rest = case.split("-", 1)
    return f"{test}[{operation}-{adapter.name}-{rest}]"


def outcomes_of(ids, correctness, report):
    """By id, what the report says of a test that did not pass. pytest refuses an id that the sweep lacks."""
    kernels = [f"--moe-kernel=faulty_kernels:{adapter.__name__}" for adapter in (*FAULTY, *SOUND)]
    options = ["--moe-sweep=standard", "-q", "--tb=no", "-p", "no:cacheprovider", f"--junitxml={report}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", *options, *kernels, *ids]
    done = subprocess.run(command, cwd=correctness, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stdout + done.stderr
    return {
        f"{test.get('classname').rpartition('.')[2]}.py::{test.get('name')}": [e for e in test if e.tag != "properties"]
        for test in ElementTree.parse(report).iter("testcase")
    }


def test_every_faulty_kernel_has_one_pin():
    assert len(FAULTY) >= 104
    assert sorted(adapter.name for _, _, adapter in PINS) == sorted(adapter.name for adapter in FAULTY)


def test_each_pinned_test_rejects_its_faulty_kernels_and_passes_their_original(correctness, tmp_path):
    faulty = {id_of(test, case, adapter): adapter for test, case, adapter in PINS}
    sound = {id_of(test, case, original_of(adapter)) for test, case, adapter in PINS}
    outcomes = outcomes_of([*sorted(sound), *faulty], correctness, tmp_path / "report.xml")

    ends = {test: [element.tag for element in elements] for test, elements in outcomes.items()}
    assert ends == {test: [] for test in sound} | {test: ["failure"] for test in faulty}
    messages = {adapter.name: outcomes[test][0].text for test, adapter in faulty.items()}
    # A mistake in a faulty kernel's own code, or in ours, would prove nothing.
    assert [name for name, message in messages.items() if "adapter raised" in message] == []
    assert [name for name, message in messages.items() if not message.startswith(f"{name} on ")] == []
    # Under --tb=no nobody would read a cause, so no time goes to finding one.
    assert [name for name, message in messages.items() if "Cause:" in message] == []
