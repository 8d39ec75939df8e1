"""A build has the code of its submodules: a commit has what it records, and the working tree what the user has now."""

import subprocess
from contextlib import chdir
from pathlib import Path

import pytest

from pytest_moeperf.builds.checkout import BuildFailed
from pytest_moeperf.builds.prepare import changed_files, prepared

UPDATE = "git submodule update --init --recursive"
RECORDED = {"outer/outer.c": "outer", "outer/in ner/inner.c": "inner"}


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def sources(tmp_path, monkeypatch, commit):
    """In a project with one submodule inside another, it gives the sources that a build has after its command."""
    for name, value in {"COUNT": "1", "KEY_0": "protocol.file.allow", "VALUE_0": "always"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    monkeypatch.setattr("venv.EnvBuilder._setup_pip", lambda *_: None)
    submodules = {"inner": (), "outer": ("../inner", "in ner"), "project": (tmp_path / "outer", "outer")}
    for name, submodule in submodules.items():
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        Path(f"{name}.c").write_text(name)
        commit("Start")
        if submodule:
            git("submodule", "add", *submodule)
            commit("Add a submodule")
    subprocess.run(UPDATE, shell=True, check=True, capture_output=True)

    def of_build(spec, command=UPDATE):
        with prepared(spec, command, tmp_path / "cache") as build:
            root = build.checkout.worktree
            return {str(file.relative_to(root)): file.read_text() for file in root.glob("*/**/*.c")}

    return of_build


@pytest.mark.parametrize("command", [None, UPDATE])
def test_edits_and_new_files_reach_the_working_trees_copy_alone(sources, command):
    edits = {"outer/in ner/inner.c": "edited", "outer/new.c": "new", "outer/in ner/new.c": "new"}
    for name, text in edits.items():
        Path(name).write_text(text)
    Path("outer/outer.c").unlink()
    state = [git("-C", "outer", "config", "--local", "--list"), git("-C", "outer", "status", "--short")]
    assert (sources(".", command), sources("HEAD", command)) == (edits, RECORDED)
    assert [git("-C", "outer", "config", "--local", "--list"), git("-C", "outer", "status", "--short")] == state
    Path("outer/new.c").unlink()
    assert "outer/new.c" not in sources(".", command)


@pytest.mark.parametrize("name", RECORDED)
def test_a_submodule_on_another_commit_stays_there(sources, commit, name):
    assert sources(".") == RECORDED
    Path(name).write_text("committed")
    with chdir(Path(name).parent):
        commit("Move on")
    assert (sources("."), sources("HEAD")) == (RECORDED | {name: "committed"}, RECORDED)


def test_the_build_fills_a_submodule_only_while_the_users_is_empty(sources):
    assert sources(".") == RECORDED
    git("submodule", "deinit", "--force", "outer")
    assert sources(".") == sources("HEAD") == RECORDED
    git("submodule", "update", "--init")
    Path("outer/outer.c").unlink()
    assert sources(".") == {"outer/in ner/inner.c": "inner"}


def test_a_commit_that_the_users_submodule_lacks_is_left_to_the_build(sources, commit):
    with chdir("../outer"):
        Path("outer.c").write_text("upstream")
        upstream = commit("Move on")
    git("update-index", "--cacheinfo", "160000", upstream, "outer")
    git("-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false", "commit", "-m", "Follow")
    assert (sources("HEAD", None), sources("HEAD")) == ({}, RECORDED | {"outer/outer.c": "upstream"})


def test_a_repository_that_is_no_submodule_is_copied_too(sources):
    git("clone", "../inner", "vendored")
    assert sources(".") == RECORDED | {"vendored/inner.c": "inner"}


@pytest.mark.parametrize("command", [f"{UPDATE} --force", "git -C outer reset HEAD~1", "rm -rf outer"])
def test_a_build_that_undoes_an_edit_is_refused(sources, command):
    Path("outer/outer.c").write_text("edited")
    with pytest.raises(BuildFailed, match="the build reset the submodule outer"):
        sources(".", command)
    assert sources(".")["outer/outer.c"] == "edited"


def test_an_edit_counts_as_a_change_although_git_is_told_to_overlook_it(sources, tmp_path):
    git("config", "submodule.outer.ignore", "all")
    Path("outer/new.c").touch()
    with prepared("HEAD", None, tmp_path / "cache") as base, prepared(".", None, tmp_path / "cache") as new:
        assert changed_files(base, new) == ["outer"]


def test_a_build_may_move_a_submodule_that_the_user_has_not_changed(sources):
    assert sources(".", "git -C outer reset -q HEAD~1") == RECORDED


def test_a_build_that_removes_a_new_file_is_refused(sources):
    Path("outer/new.c").touch()
    with pytest.raises(BuildFailed, match="the build reset the submodule outer"):
        sources(".", "git -C outer clean -fq")


@pytest.mark.parametrize("spec", [".", "HEAD"])
def test_in_a_hook_the_users_index_is_left_alone(sources, monkeypatch, spec):
    Path("project.c").write_text("staged")
    git("add", "project.c")
    monkeypatch.setenv("GIT_INDEX_FILE", str(Path(".git/index").absolute()))
    monkeypatch.setenv("GIT_DIR", str(Path(".git").absolute()))
    assert sources(spec, "git reset -q") == RECORDED
    assert git("diff", "--cached", "--name-only") == "project.c\n"
