"""The options that pytest and the commands have in common."""

from argparse import ArgumentParser
from pathlib import Path

import pytest

from pytest_moeperf.cli import tune
from pytest_moeperf.cli.arguments import values_of
from pytest_moeperf.kernels.spec import Process
from pytest_moeperf.measure.configure import settings_from
from pytest_moeperf.measure.options import KERNEL, THRESHOLD, TIMEOUT
from pytest_moeperf.plugin.settings import settings_of
from pytest_moeperf.stats import intervals

CHOSEN = {
    "model": "experts=4,top_k=2,hidden=256,intermediate=128",
    "format": "int4",
    "tokens": "3,5",
    "threads": "2,1",
    "interop-threads": "2",
    "memory": "3GiB",
    "timeout": "7",
    "launcher": "torch.*=env A=1",
}


@pytest.mark.parametrize("prefix", ["--", "--moe-"])
def test_a_command_gets_the_settings_that_pytest_gets(pytester, prefix):
    parser = ArgumentParser()
    tune.add_arguments(parser)
    options = parser.parse_args(["torch.int4", *(f"{prefix}{name}={value}" for name, value in CHOSEN.items())])
    settings = settings_from(values_of(options).with_default(KERNEL, options.kernel))
    assert (settings.budget, settings.process.timeout, settings.specs[0].process.launcher) == (
        3 << 30,
        7,
        ("env", "A=1"),
    )

    config = pytester.parseconfig("--moe-kernel=torch.int4", *(f"--moe-{name}={text}" for name, text in CHOSEN.items()))
    assert settings_of(config) == settings
    lines = (f"moe_{name.replace('-', '_')} = {value}" for name, value in CHOSEN.items())
    pytester.makeini("\n".join(["[pytest]", "moe_kernel = torch.int4", *lines]))
    assert settings_of(pytester.parseconfig()) == settings


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--tokens=1,many", "--tokens/--moe-tokens: a token count must be a whole number"),
        ("--moe-memory=8", "write it like 8GiB"),
        ("--format=int3", "unknown format 'int3'"),
        ("--format=bf16", "none of the chosen kernels takes bf16 weights; choose from int4"),
        ("--format=int4,int8", "--format: this command takes one, not int4 and int8"),
        ("--model=llama", "--model: unknown model 'llama'"),
        ("--param=block", "--param: no chosen kernel has a parameter 'block'"),
        ("--python=/no/python", "--python: '/no/python' is not an executable"),
        ("--faults=none.toml", "--faults: cannot read known faults"),
    ],
)
def test_a_command_names_its_bad_option(moeperf, option, message):
    code, _, err = moeperf("tune", "torch.int4", "--threads=1,2", option)
    assert (code, "Traceback" in err) == (2, False)
    assert message in err


def test_a_command_does_not_overwrite_the_file_of_a_shared_option(moeperf):
    Path("faults.toml").touch()
    code, _, err = moeperf("tune", "torch.int4", "--faults=faults.toml", "--json=faults.toml")
    assert (code, "is both an input and an output" in err) == (2, True)


def test_the_defaults_in_the_help_are_those_of_the_code():
    assert TIMEOUT.default == Process().timeout
    assert THRESHOLD.parse(THRESHOLD.default_text % ()) == intervals.THRESHOLD
