"""The few things that are asked of git."""

import os
import shlex
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path

import msgspec

from ..core.errors import BadInput

# git sets these for a hook, and they would turn a command that is meant for a copy on the user's own repository.
REPOSITORY_VARIABLES = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_IMPLICIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_PREFIX"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_SHALLOW_FILE", "GIT_GRAFT_FILE"),
)


class Commit(msgspec.Struct, frozen=True):
    """The fields are those of pytest-benchmark's `commit_info`."""

    id: str
    dirty: bool = False
    time: datetime | None = None
    author_time: datetime | None = None
    message: str | None = None


def unbound_environment() -> dict[str, str]:
    """Our variables, but for those that tie git to one repository, whatever the folder."""
    return {name: value for name, value in os.environ.items() if name not in REPOSITORY_VARIABLES}


def git(*arguments: str | Path, given: str = "") -> str:
    try:
        done = subprocess.run(
            ["git", *arguments],
            input=given,
            env=unbound_environment(),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise BadInput(f"cannot run git: {error.strerror}") from error
    if done.returncode:
        raise BadInput(f"git failed: {done.stderr.strip()}")
    return done.stdout.strip("\n")


def listed(repository: Path, command: str, *arguments: str) -> list[str]:
    """The entries that a command such as `ls-files` prints, whatever characters their names have."""
    return git("-C", repository, command, "-z", *arguments).split("\0")[:-1]


def clone(source: Path, copy: Path) -> None:
    """An empty checkout that borrows the source's objects and reads its settings, and writes to neither."""
    git("clone", "--quiet", "--shared", "--no-checkout", "--origin=origin", _upload_pack(source), source, copy)
    # Submodules with a relative address, and the files that a partial clone lacks, come from the source's own origin.
    git("-C", copy, "config", "--remove-section", "remote.origin")
    settings = source / git("-C", source, "rev-parse", "--git-path", "config")
    git("-C", copy, "config", "include.path", settings)


def move_to(source: Path, copy: Path, commit: str, mode: str) -> None:
    """Put a clone on a commit of its source. `mode` is that of `git reset`."""
    in_copy = ("-C", copy, "-c", "core.hooksPath=/dev/null")
    # git shares no objects of a shallow source. Builds often take their version from the tags.
    options = ("--quiet", "--update-shallow", "--no-recurse-submodules", "--no-auto-gc", "--prune")
    git(*in_copy, "fetch", *options, _upload_pack(source), source, commit, "+refs/tags/*:refs/tags/*")
    git(*in_copy, "update-ref", "--no-deref", "HEAD", commit)
    git(*in_copy, "reset", "--quiet", "--no-recurse-submodules", mode, commit)


def _upload_pack(source: Path) -> str:
    """A container's `safe.directory` names the checkout, and git does not extend that to the .git in it.

    This fails, as any other command does, in a checkout that the user has not declared safe.
    """
    git_folder = git("-C", source, "rev-parse", "--absolute-git-dir")
    return f"--upload-pack=git -c {shlex.quote(f'safe.directory={git_folder}')} upload-pack"


def commit_of(ref: str) -> str | None:
    try:
        return git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    except BadInput:
        return None


def unknown_ref(message: str) -> BadInput:
    """CI systems fetch a single commit unless they are told otherwise."""
    with suppress(BadInput):
        if git("rev-parse", "--is-shallow-repository") == "true":
            return BadInput(f"{message}. This clone is shallow; `git fetch --unshallow` gets the earlier commits")
    return BadInput(message)


def describe(commit: str) -> Commit:
    lines = git("log", "-1", "--no-show-signature", "--format=%H%n%cI%n%aI%n%s", commit, "--").split("\n")
    return msgspec.convert(dict(zip(("id", "time", "author_time", "message"), [*lines, ""], strict=False)), Commit)


def commits_in(revisions: str) -> list[str]:
    """For `A..B`, A and then the commits up to B along first parents."""
    first, _, last = revisions.partition("..")
    start, end = commit_of(first or "HEAD"), commit_of(last or "HEAD")
    if not (start and end):
        raise unknown_ref(f"{revisions!r} is not a range of two git refs, such as main~10..main")
    later = git("rev-list", "--first-parent", "--reverse", end, f"^{start}", "--").split()
    if not later:
        raise BadInput(f"the range {revisions} is empty; put the older commit first")
    return [start, *later]


def bisection_order(bad: str, goods: Iterable[str]) -> list[str]:
    """The commits that may be the first bad one. Those whose test would tell the most come first."""
    lines = git("rev-list", "--bisect-all", bad, *(f"^{good}" for good in goods), "--").splitlines()
    return [line.split()[0] for line in lines]


def oldest_first(commits: list[str]) -> list[str]:
    return sorted(commits, key=positions(commits).__getitem__)


@cache
def count_between(first: str, last: str) -> int | None:
    """The commits after `first` up to and with `last`, or None if this repository does not have both."""
    if not (first.isalnum() and last.isalnum()):
        return None
    try:
        return int(git("rev-list", "--count", last, f"^{first}", "--"))
    except BadInput:
        return None


def positions(commits: Iterable[str]) -> dict[str, int]:
    """Parents before children, for those commits that this repository has."""
    ids = "".join(f"{commit}\n" for commit in commits if commit.isalnum() and len(commit) >= 40)
    try:
        ordered = git("rev-list", "--date-order", "--reverse", "--ignore-missing", "--stdin", given=ids)
    except BadInput:
        return {}
    return {commit: position for position, commit in enumerate(ordered.split())}
