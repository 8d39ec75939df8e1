"""The emulators' own C is kept between runs, and what is kept is never stale."""

import ctypes
import shutil

import pytest

from pytest_moeperf.emulation.building import shared_library

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def value_of(source):
    return ctypes.CDLL(str(shared_library("value", f"{source}\nint value(void) {{ return VALUE; }}"))).value()


def test_another_compiler_under_the_same_name_builds_anew(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(compiler := tmp_path / "compiler"))
    for value in (1, 2):
        compiler.write_text(f'#!/bin/sh\nexec cc -DVALUE={value} "$@"')
        compiler.chmod(0o755)
        assert value_of("") == value


def test_options_in_cc_build_anew(monkeypatch):
    for value in (1, 2):
        monkeypatch.setenv("CC", f"cc -DVALUE={value}")
        assert value_of("") == value


def test_another_include_path_builds_anew(monkeypatch, tmp_path):
    for value in (1, 2):
        (folder := tmp_path / str(value)).mkdir()
        (folder / "value.h").write_text(f"#define VALUE {value}")
        monkeypatch.setenv("CPATH", str(folder))
        assert value_of("#include <value.h>") == value
