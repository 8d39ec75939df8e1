"""Builds are kept between commands, and a kept one is never stale."""

import os
import time
from pathlib import Path

import pytest

from pytest_moeperf.builds.cache import remove_unused
from pytest_moeperf.builds.checkout import BuildFailed
from pytest_moeperf.builds.prepare import prepared

# Like make, this compiles each source that is newer than its object, and notes that it did.
MAKE = 'for f in *.c; do [ -e $f.o ] && [ ! $f -nt $f.o ] || { cp $f $f.o; echo $f >> "$MADE"; }; done; sleep 0.02'


@pytest.fixture
def build(tmp_path, monkeypatch, commit):
    """Returns the build's folder, and the sources that were compiled for it."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("MADE", str(made := tmp_path / "made"))
    monkeypatch.setattr("venv.EnvBuilder._setup_pip", lambda *_: None)
    for name in ("a.c", "b.c"):
        Path(name).write_text(name)
    commit("Start")

    def built(spec, command=MAKE):
        made.write_text("")
        with prepared(spec, command, tmp_path / "cache") as built:
            return built.checkout.worktree, made.read_text().split()

    return built


def test_a_commit_is_built_once_for_each_command_and_compiler(build, monkeypatch):
    assert [build("HEAD")[1] for _ in range(2)] == [["a.c", "b.c"], []]
    assert build("HEAD", f"true; {MAKE}")[1] == ["a.c", "b.c"]
    monkeypatch.setenv("CFLAGS", "-O0 -g3")
    assert build("HEAD")[1] == ["a.c", "b.c"]


@pytest.mark.parametrize("variable", ["CPATH", "LIBRARY_PATH", "NVCC_CCBIN"])
def test_a_variable_that_only_the_compiler_reads_makes_another_build(build, monkeypatch, variable):
    build("HEAD")
    monkeypatch.setenv(variable, "/elsewhere")
    assert build("HEAD")[1] == ["a.c", "b.c"]


@pytest.mark.parametrize("name", ["g++", "nvcc", "named-in-cc"])
def test_a_compiler_that_changes_under_its_name_makes_another_build(build, monkeypatch, tmp_path, name):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CC", "named-in-cc -m64")
    for version in (12, 13):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {version}")
        (tmp_path / name).chmod(0o755)
        assert [build("HEAD")[1] for _ in range(2)] == [["a.c", "b.c"], []]


def test_the_working_tree_rebuilds_just_what_changed(build, commit):
    assert [build(".")[1] for _ in range(2)] == [["a.c", "b.c"], []]
    Path("a.c").write_text("new")
    # A file that is restored from a backup has an old time.
    os.utime("a.c", (0, 0))
    Path("c.c").write_text("c.c")
    folder, made = build(".")
    assert (made, (folder / "a.c.o").read_text()) == (["a.c", "c.c"], "new")
    commit("Change")
    assert build(".")[1] == []


def test_the_working_tree_follows_files_that_go_or_change_their_kind(build):
    Path("inner").mkdir()
    Path("inner/file").touch()
    build(".")
    Path("inner/file").unlink(), Path("inner").rmdir(), Path("a.c").unlink(), Path("b.c").chmod(0o755)
    Path("inner").symlink_to("b.c")
    folder, _ = build(".")
    assert ((folder / "a.c").exists(), (folder / "inner").readlink()) == (False, Path("b.c"))
    assert os.access(folder / "b.c", os.X_OK)


@pytest.mark.parametrize("cache", [Path("cache"), Path()], ids=["inside", "the project itself"])
def test_a_working_tree_in_use_is_not_shared_and_the_cache_is_not_copied(build, cache):
    with prepared(".", None, cache) as first, prepared(".", None, cache) as second:
        assert first.checkout.worktree != second.checkout.worktree
        assert {path.name for path in second.checkout.worktree.iterdir()} == {".git", "a.c", "b.c"}


def test_a_build_is_logged_and_only_a_failure_shows_its_end(build, capfd):
    build("HEAD", "seq 1000")
    assert len(capfd.readouterr().err.splitlines()) == 1
    with pytest.raises(BuildFailed, match="status 3"):
        build("HEAD", "seq 1000; echo no such header >&2; exit 3")
    first, *shown = capfd.readouterr().err.splitlines()
    assert (len(shown), shown[-1]) == (30, "no such header")
    assert len(Path(first.partition("the log is ")[2]).read_text().splitlines()) == 1001


def test_only_builds_that_were_long_unused_are_removed(build, tmp_path):
    old, recent = (build(spec)[0].parent for spec in ("HEAD", "."))
    (foreign := tmp_path / "cache/notes").mkdir()
    for folder in (old, foreign):
        folder.with_suffix(".lock").touch()
        os.utime(folder.with_suffix(".lock"), (time.time() - 31 * 86400,) * 2)
    remove_unused(tmp_path / "cache")
    assert [folder.exists() for folder in (old, recent, foreign)] == [False, True, True]


def test_a_build_that_is_in_use_or_was_used_again_is_not_removed(build, tmp_path):
    commit_build, working_build = (build(spec)[0].parent for spec in ("HEAD", "."))
    with prepared(".", MAKE, tmp_path / "cache"):
        for folder in (commit_build, working_build):
            os.utime(folder.with_suffix(".lock"), (time.time() - 31 * 86400,) * 2)
        build("HEAD")
        remove_unused(tmp_path / "cache")
    assert [commit_build.exists(), working_build.exists()] == [True, True]
