"""How many small changes to the AMX emulator its tests catch. Each mutant has one operator or number changed."""

import argparse
import multiprocessing
import os
import random
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import pytest_moeperf.cli  # noqa: F401 (Each forked test run is spared this import.)
from pytest_moeperf.emulation.amx import SOURCE, built

TESTS = Path(__file__).parents[1] / "tests/unit/emulation/test_amx_emulator.py"
SWAPS = {"==": "!=", "!=": "==", "<": "<=", "<=": "<", ">": ">=", ">=": ">", "&&": "||", "||": "&&"}
SWAPS |= {"+": "-", "-": "+", "+=": "=", "|": "&", "&": "|", "<<": ">>", ">>": "<<", "*": "+", "/": "*"}
# Comments, strings and includes are matched first, so that they can be left alone.
TOKEN = r'/\*.*?\*/|"[^"\n]*"|^#[^\n]*|(?<= )(?P<operator>[-+*/<>=!&|]{1,2})(?= )|\b(?P<number>0x[0-9A-F]+|\d+)\b'


def mutants(source):
    for match in re.finditer(TOKEN, source, re.DOTALL | re.MULTILINE):
        if changed := str(int(match["number"], 0) + 1) if match["number"] else SWAPS.get(match["operator"]):
            line = source.count("\n", 0, match.start()) + 1
            yield f"line {line}: {match[0]} to {changed}", source[: match.start()] + changed + source[match.end() :]


def run_tests():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os._exit(pytest.main([str(TESTS), "-x", "-q", "--timeout=10", "-p", "no:cacheprovider"]))


def is_caught(source):
    """Returns None for a mutant that does not compile."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, SOURCE.name)).write_text(source)
        os.environ.update(EMULATOR_SOURCE=str(path), XDG_CACHE_HOME=folder)
        if isinstance(built(path), str):
            return None
        tests = multiprocessing.get_context("fork").Process(target=run_tests)
        tests.start()
        tests.join()
        return tests.exitcode != 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="the mutants to draw at random")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    assert is_caught(SOURCE.read_text()) is False, "the tests must pass on the emulator as it is"
    every = list(mutants(SOURCE.read_text()))
    names, sources = zip(*random.Random(options.seed).sample(every, min(options.count, len(every))), strict=True)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as processes:
        results = list(processes.map(is_caught, sources))
    print(*(f"survived: {name}" for name, caught in zip(names, results, strict=True) if caught is False), sep="\n")
    print(f"caught {results.count(True)} of {len(results) - results.count(None)}, drawn from {len(every)}")
