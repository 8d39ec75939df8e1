"""The examples on the pages about your own kernel, as a reader would save and run them."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = "".join((Path(__file__).parents[2] / "docs" / name).read_text() for name in ("own-tests.md", "routing.md"))
SOURCES = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
RUNS = dict(re.findall(r"^```\n\$ (.*?)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
FILES = {source.splitlines()[0].removeprefix("# "): source for source in SOURCES}


def test_every_example_is_a_file_that_some_command_runs():
    users = " ".join([*RUNS, *(source.partition("\n")[2] for source in SOURCES)])
    assert len(FILES) == len(SOURCES) > 0
    assert [name for name in FILES if not name.endswith(".py") or name.removesuffix(".py") not in users] == []


@pytest.mark.parametrize("command", RUNS)
def test_command(command, tmp_path, monkeypatch):
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
        monkeypatch.delenv(name, raising=False)
    for name, source in FILES.items():
        (tmp_path / name).write_text(source)
    program, *arguments = shlex.split(command)
    result = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == ("1 failed" in RUNS[command]), result.stdout + result.stderr
    # Times and the last digits of errors depend on the CPU.
    for shown in re.findall(r"Cause: .*|\d+ (?:passed|failed)|\S+ PASSED", RUNS[command]):
        assert shown in result.stdout
