"""Submodules in a copy of the repository. They come from the user's own, so they need no network."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import BadInput
from .git import clone, git, listed, move_to

GITLINK = "160000"


def gitlinks(repository: Path) -> dict[str, str]:
    """The commit that the index has for each submodule."""
    entries = (entry.split("\t", 1) for entry in listed(repository, "ls-files", "--stage"))
    return {name: fields.split()[1] for fields, name in entries if fields.startswith(GITLINK)}


def is_repository(folder: Path) -> bool:
    """A submodule that was never initialized is an empty folder."""
    return not folder.is_symlink() and (folder / ".git").exists()


def checked_out(repository: Path) -> Iterator[Path]:
    """The submodules that are not empty, each before those within it."""
    for name in gitlinks(repository):
        submodule = repository / name
        if is_repository(submodule):
            yield submodule
            yield from checked_out(submodule)


def check_out_recorded(source: Path, copy: Path) -> None:
    """For the copy of a commit. A submodule whose commit the user does not have is left empty for the build."""
    for name, commit in gitlinks(copy).items():
        if not is_repository(source / name):
            continue
        try:
            clone(source / name, copy / name)
            move_to(source / name, copy / name, commit, "--hard")
        except BadInput:
            shutil.rmtree(copy / name, ignore_errors=True)
            (copy / name).mkdir()
        else:
            check_out_recorded(source / name, copy / name)


def follow_commits(source: Path, copy: Path) -> None:
    """For the copy of the working tree. Its index gets the commits that the user's submodules are on.

    `git submodule update` in the build then has nothing to do, and so leaves the user's edits in place.
    """
    for name, recorded in gitlinks(source).items():
        commit = recorded
        if is_repository(source / name):
            commit = head_of(source / name)
            if not is_repository(copy / name):
                shutil.rmtree(copy / name, ignore_errors=True)
                clone(source / name, copy / name)
            move_to(source / name, copy / name, commit, "--mixed")
            follow_commits(source / name, copy / name)
        git("-C", copy, "update-index", "--add", "--replace", "--cacheinfo", GITLINK, commit, name)


def head_of(repository: Path) -> str:
    return git("-C", repository, "rev-parse", "HEAD")


def edited_files(repository: Path) -> set[str]:
    """New files count too. A repository within it is listed with a slash, and is no file of its own."""
    new = (name for name in listed(repository, "ls-files", "--others", "--exclude-standard") if not name.endswith("/"))
    return {*listed(repository, "diff", "--name-only", "--ignore-submodules", "HEAD"), *new}


def is_changed(submodule: Path) -> bool:
    """It has edits, or is on another commit than its parent's last one records."""
    return bool(git("-C", submodule.parent, "status", "--porcelain", "--ignore-submodules=none", "--", submodule))
