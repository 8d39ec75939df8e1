"""The few things that are asked of git."""

import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import BadInput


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


def describe(commit: str) -> dict[str, Any]:
    """In the keys of pytest-benchmark's `commit_info`."""
    lines = git("log", "-1", "--no-show-signature", "--format=%H%n%cI%n%aI%n%s", commit, "--").split("\n")
    return dict(zip(("id", "time", "author_time", "message"), [*lines, ""], strict=False))


def positions(commits: Iterable[str]) -> dict[str, int]:
    """Parents before children, for those commits that this repository has."""
    ids = "".join(f"{commit}\n" for commit in commits if commit.isalnum() and len(commit) >= 40)
    try:
        listed = git("rev-list", "--date-order", "--reverse", "--ignore-missing", "--stdin", given=ids)
    except BadInput:
        return {}
    return {commit: position for position, commit in enumerate(listed.split())}
