"""The pins with which tox installs the lower bounds of pyproject.toml."""

import runpy
from pathlib import Path

import pytest

lowest_versions = runpy.run_path(str(Path(__file__).parents[1] / "libraries/install.py"))["lowest_versions"]


def project(folder, requirement):
    file = folder / "pyproject.toml"
    file.write_text(
        f"""[project]
        requires-python = ">=3.11"
        dependencies = ["torch>=2.9", "{requirement}"]
        optional-dependencies.hub = ["hub>=1.2.3"]
        """
    )
    return file


def test_every_bound_becomes_a_pin_but_the_one_named(tmp_path):
    file = project(tmp_path, "plots[svg]>=5")
    assert lowest_versions(file, "3.11") == ["torch==2.9", "plots[svg]==5", "hub==1.2.3"]
    assert lowest_versions(file, "3.11", but="torch") == ["plots[svg]==5", "hub==1.2.3"]


def test_a_dependency_without_a_bound_stops_the_installation(tmp_path):
    with pytest.raises(SystemExit, match="gives plots no lower bound"):
        lowest_versions(project(tmp_path, "plots"), "3.11")


def test_a_later_python_gets_no_pins_and_is_told(tmp_path, capsys):
    assert lowest_versions(project(tmp_path, "plots>=5"), "3.13") == []
    assert "no wheels for Python 3.13" in capsys.readouterr().out
