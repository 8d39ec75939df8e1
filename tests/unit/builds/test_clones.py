"""A build runs in a clone. It has what the user's repository has, however that was cloned, and changes none of it."""

import os
import subprocess
from pathlib import Path

import pytest

from pytest_moeperf.builds.prepare import prepared
from pytest_moeperf.core.errors import BadInput


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def built(tmp_path, monkeypatch, commit):
    """In a project whose two commits have `old` and `new` in a file, it gives what a build left in that file."""
    monkeypatch.setattr("venv.EnvBuilder._setup_pip", lambda *_: None)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for text in ("old", "new"):
        Path("file").write_text(text)
        commit(text)

    def text_after(spec, command=None):
        with prepared(spec, command, tmp_path / "cache") as built:
            return (built.checkout.worktree / "file").read_text().strip()

    return text_after


def test_a_shallow_clone_builds_a_commit_that_is_on_none_of_its_branches(built, tmp_path, monkeypatch):
    git("branch", "older", "HEAD~1")
    git("clone", "--depth=1", Path.cwd().as_uri(), tmp_path / "shallow")
    monkeypatch.chdir(tmp_path / "shallow")
    git("fetch", "--depth=1", "origin", "older")
    assert [built("FETCH_HEAD"), built("HEAD"), built(".")] == ["old", "new", "new"]


def test_a_partial_clone_builds_a_commit_whose_files_it_has_not_fetched(built, tmp_path, monkeypatch):
    git("config", "uploadpack.allowFilter", "true")
    git("clone", "--filter=blob:none", Path.cwd().as_uri(), tmp_path / "partial")
    monkeypatch.chdir(tmp_path / "partial")
    assert "?" in git("rev-list", "--objects", "--missing=print", "HEAD")
    assert built("HEAD~1") == "old"


def test_a_linked_worktree_builds_its_own_commit(built, tmp_path, monkeypatch):
    git("worktree", "add", "--detach", tmp_path / "linked", "HEAD~1")
    monkeypatch.chdir(tmp_path / "linked")
    assert [built("HEAD"), built(".")] == ["old", "old"]


def test_the_working_trees_clone_follows_new_commits_and_tags(built, commit):
    describe = "git describe --tags > file"
    git("tag", "v1")
    assert built(".", describe) == "v1"
    commit("Release")
    git("tag", "v2")
    assert built(".", describe) == "v2"


def test_a_build_reads_the_users_settings_and_changes_neither_them_nor_refs_nor_files(built):
    git("config", "acme.flavour", "mint")
    git("config", "core.worktree", Path.cwd())
    Path("file").write_text("edited")
    before = git("config", "--local", "--list"), git("show-ref")
    command = "git reset -q --hard && git config acme.flavour > file && git config acme.flavour lime && git tag built"
    assert [built("HEAD~1", command), built(".", command)] == ["mint", "mint"]
    assert (git("config", "--local", "--list"), git("show-ref")) == before
    assert Path("file").read_text() == "edited"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another user")
def test_another_users_checkout_is_built_only_once_it_is_declared_safe(built, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    subprocess.run(["chown", "-R", "12345", "."], check=True)
    with pytest.raises(BadInput):
        built("HEAD")
    git("config", "--global", "safe.directory", Path.cwd())
    assert built("HEAD~1") == "old"
