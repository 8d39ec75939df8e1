"""The builds that a command compares: an interpreter, a folder, or a commit or the working tree that we build."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from .cache import commit_folder, working_folder
from .checkout import Checkout
from .git import Commit, commit_of, describe, git, listed, unknown_ref

WORKING_TREE = "."


@dataclass(frozen=True, eq=False)
class Build:
    name: str
    python: str
    commit: Commit
    checkout: Checkout | None = None
    kernel: str = ""
    """A kernel or a setting that takes the place of the benchmark's own."""
    folder: Path | None = None
    """A folder in which the user has built the kernel's library."""


def kernel_as_build(text: str) -> Build:
    return Build(text, sys.executable, Commit("unversioned", message=text), kernel=text)


def ready_made(spec: str) -> Build | None:
    """Returns None for a git ref or the working tree. A bare name that could be a ref is taken for one."""
    if not Path(spec).is_absolute() and commit_of(_ref(spec)):
        return None
    # Whatever is checked out here says nothing of what an interpreter or a folder holds.
    path, unknown = Path(spec).expanduser(), Commit("unversioned", message=spec)
    # A folder that is here comes before a program of its name on PATH.
    if spec and path.is_dir():
        python = shutil.which(path / "bin/python")
        if not python:
            return Build(spec, sys.executable, unknown, folder=path.resolve())
    else:
        python = shutil.which(path if "/" not in spec else path.absolute())
    if python:
        return Build(spec, str(Path(python).absolute()), unknown)
    raise unknown_ref(f"{spec!r} is not a folder, a Python interpreter or a git ref of this repository")


@contextmanager
def prepared(spec: str, command: str | None, cache: Path) -> Iterator[Build]:
    if build := ready_made(spec):
        yield build
    elif spec != WORKING_TREE:
        yield cached(spec, command, cache)
    else:
        with working_folder(cache, command) as folder:
            yield _working_tree(folder, command)


def cached(ref: str, command: str | None, cache: Path) -> Build:
    """A commit is built once. A build that failed is made again."""
    commit = describe(f"{commit_of(ref)}")
    with commit_folder(cache, commit.id, command) as folder:
        checkout, name = _checkout(folder), ref[:8] if ref == commit.id else ref
        finished = folder / ".finished"
        if not finished.exists():
            checkout.create(with_pip=bool(command))
            checkout.check_out(commit.id)
            _run_build_command(checkout, name, command)
            finished.touch()
    checkout.link_paths()
    return Build(name, str(checkout.environment / "bin/python"), commit, checkout)


def _working_tree(folder: Path, command: str | None) -> Build:
    """What the last build left stays, so the next one is incremental."""
    commit = msgspec.structs.replace(describe(f"{commit_of('HEAD')}"), dirty=True)
    checkout, name = _checkout(folder), "the working tree"
    created = folder / ".created"
    if not created.exists():
        checkout.create(with_pip=bool(command))
        created.touch()
    checkout.follow_working_tree(commit.id)
    with checkout.keeping_edits():
        _run_build_command(checkout, name, command)
    return Build(name, str(checkout.environment / "bin/python"), commit, checkout)


def _ref(spec: str) -> str:
    """The working tree starts from HEAD. A working folder that is a virtual environment is taken for that instead."""
    return "HEAD" if spec == WORKING_TREE and not Path("bin/python").exists() else spec


def _checkout(folder: Path) -> Checkout:
    return Checkout(Path(git("rev-parse", "--show-toplevel")).resolve(), folder)


def _run_build_command(checkout: Checkout, name: str, command: str | None) -> None:
    checkout.link_paths()
    if command:
        checkout.build(name, command)


def changed_files(baseline: Build, candidate: Build) -> list[str]:
    """From the top of the repository. Nothing is known of what an interpreter has, so that differs in all."""
    if not (baseline.checkout and candidate.checkout):
        return ["the commit"]
    commits = [build.commit.id for build in (baseline, candidate) if not build.commit.dirty]
    # A project's settings may tell git to overlook edits in its submodules.
    options = ("--name-only", "--ignore-submodules=none")
    return listed(baseline.checkout.repository, "diff", *options, *commits, "--") if commits else []
