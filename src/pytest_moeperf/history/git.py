"""The few things that are asked of git."""

import subprocess
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import msgspec

from ..errors import BadInput


class Commit(msgspec.Struct, frozen=True):
    """The fields are those of pytest-benchmark's `commit_info`."""

    id: str
    dirty: bool = False
    time: datetime | None = None
    author_time: datetime | None = None
    message: str | None = None


def git(*arguments: str | Path, given: str = "") -> str:
    try:
        done = subprocess.run(
            ["git", *arguments], input=given, capture_output=True, encoding="utf-8", errors="replace", check=False
        )
    except OSError as error:
        raise BadInput(f"cannot run git: {error.strerror}") from error
    if done.returncode:
        raise BadInput(f"git failed: {done.stderr.strip()}")
    return done.stdout.strip()


def commit_of(ref: str) -> str | None:
    try:
        return git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    except BadInput:
        return None


def describe(commit: str) -> Commit:
    lines = git("log", "-1", "--no-show-signature", "--format=%H%n%cI%n%aI%n%s", commit, "--").split("\n")
    return msgspec.convert(dict(zip(("id", "time", "author_time", "message"), [*lines, ""], strict=False)), Commit)


def positions(commits: Iterable[str]) -> dict[str, int]:
    """Parents before children, for those commits that this repository has."""
    ids = "".join(f"{commit}\n" for commit in commits if commit.isalnum() and len(commit) >= 40)
    try:
        listed = git("rev-list", "--date-order", "--reverse", "--ignore-missing", "--stdin", given=ids)
    except BadInput:
        return {}
    return {commit: position for position, commit in enumerate(listed.split())}
