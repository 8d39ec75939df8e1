"""A side is one build to measure: an interpreter, or a commit or the working tree in a folder of its own."""

import fcntl
import hashlib
import os
import shutil
import sys
import sysconfig
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..core.errors import BadInput
from .git import Commit, commit_of, describe, git, unknown_ref
from .scratch import scratch_folder
from .shell import run_shell

WORKING_TREE = "."


class BuildFailed(BadInput):
    pass


@dataclass(frozen=True)
class Checkout:
    """A worktree that stands in for the user's repository."""

    repository: Path
    worktree: Path
    environment: Path

    def counterpart(self, path: Path) -> Path:
        """The worktree's version of a path. Installed packages have none, even if they lie in the repository."""
        path = path.resolve()
        installed = any(path.is_relative_to(Path(prefix).resolve()) for prefix in (sys.prefix, sys.base_prefix))
        if installed or not path.is_relative_to(self.repository):
            return path
        return self.worktree / path.relative_to(self.repository)

    def link_paths(self) -> None:
        """After what the build installed, imports find what ours do, with the worktree for the repository."""
        # pip hides whatever is linked here from an isolated build, which still needs the standard library.
        standard = Path(sysconfig.get_path("stdlib")).resolve()
        linked = (self.counterpart(Path(path)) for path in (".", *sys.path) if path)
        paths = [path for path in linked if path not in (standard, standard / "lib-dynload")]
        site = sysconfig.get_path("purelib", "venv", {"base": str(self.environment)})
        # The name makes Python read this file last.
        Path(site, "zz_moeperf.pth").write_text("".join(f"{path}\n" for path in paths))


@dataclass(frozen=True, eq=False)
class Side:
    name: str
    python: str
    commit: Commit
    checkout: Checkout | None = None
    kernel: str = ""
    """A kernel or a setting that takes the place of the benchmark's own."""


def kernel_side(text: str) -> Side:
    return Side(text, sys.executable, Commit("unversioned", message=text), kernel=text)


def interpreter(spec: str) -> str | None:
    """Returns None for a git ref or the working tree. A bare name that could be both is taken for the ref."""
    if not Path(spec).is_absolute() and commit_of(_ref(spec)):
        return None
    path = Path(spec).expanduser()
    found = shutil.which(path / "bin/python") or shutil.which(path if "/" not in spec else path.absolute())
    if found is None:
        raise unknown_ref(f"{spec!r} is neither a Python interpreter nor a git ref of this repository")
    return str(Path(found).absolute())


@contextmanager
def prepared(spec: str, build: str | None, cache: Path | None = None) -> Iterator[Side]:
    """A commit is built into the cache, if one is given. Anything else is built in a temporary folder."""
    if python := interpreter(spec):
        # Whatever is checked out here says nothing of what that interpreter has installed.
        yield Side(spec, python, Commit("unversioned", message=spec))
    elif cache and _ref(spec) == spec:
        yield cached(spec, build, cache)
    else:
        with scratch_folder() as folder:
            side = _side_in(folder, spec)
            _make(side, build)
            yield side


def cached(ref: str, build: str | None, cache: Path) -> Side:
    """A build is reused for the same commit, command, interpreter and working folder. A failed one is not kept."""
    key = hashlib.sha256(repr((build, sys.executable, str(Path.cwd().resolve()))).encode()).hexdigest()[:12]
    folder = cache.resolve() / f"{commit_of(ref)}-{key}"
    side, finished = _side_in(folder, ref), folder / ".finished"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            shutil.rmtree(folder, ignore_errors=True)
            _make(side, build)
            finished.touch()
    assert side.checkout is not None
    side.checkout.link_paths()
    return side


def _ref(spec: str) -> str:
    """The working tree starts from HEAD. A working folder that is a virtual environment is taken for that instead."""
    return "HEAD" if spec == WORKING_TREE and not Path("bin/python").exists() else spec


def _side_in(folder: Path, spec: str) -> Side:
    commit, repository = describe(f"{commit_of(_ref(spec))}"), Path(git("rev-parse", "--show-toplevel")).resolve()
    checkout = Checkout(repository, folder / repository.name, folder / ".environment")
    if spec == WORKING_TREE:
        commit = msgspec.structs.replace(commit, dirty=True)
    name = "the working tree" if commit.dirty else spec[:8] if spec == commit.id else spec
    return Side(name, str(checkout.environment / "bin/python"), commit, checkout)


def _make(side: Side, build: str | None) -> None:
    checkout = side.checkout
    assert checkout is not None
    _check_out(side.commit.id, checkout.worktree)
    try:
        if side.commit.dirty:
            _copy_changes(checkout)
        venv.create(checkout.environment, symlinks=True, with_pip=bool(build))
        checkout.link_paths()
        if build:
            _build(side.name, build, checkout)
    finally:
        # Only the build needs git.
        shutil.rmtree(checkout.worktree / ".git", ignore_errors=True)


def _check_out(commit: str, worktree: Path) -> None:
    """git's record of the worktree moves into it at once, so that even a kill leaves none in the user's repository."""
    git("worktree", "add", "--detach", "--no-checkout", worktree, commit)
    record, common = git("-C", worktree, "rev-parse", "--absolute-git-dir", "--git-common-dir").splitlines()
    (own := worktree / ".git").unlink()
    shutil.move(record, own)
    (own / "commondir").write_text(f"{worktree / common}\n")
    git("-C", worktree, "-c", "core.hooksPath=/dev/null", "reset", "--quiet", "--hard")


def changed_files(base: Side, new: Side) -> list[str]:
    """From the top of the repository. Nothing is known of what an interpreter has, so that differs in all."""
    if not (base.checkout and new.checkout):
        return ["the commit"]
    commits = [side.commit.id for side in (base, new) if not side.commit.dirty]
    return git("diff", "--name-only", "--no-relative", "-z", *commits, "--").split("\0")[:-1] if commits else []


def _copy_changes(checkout: Checkout) -> None:
    """Bring over the changed files, and the new ones that git does not ignore."""
    listings = (("diff", "--name-only", "--no-renames", "HEAD"), ("ls-files", "--others", "--exclude-standard"))
    for name in (name for listing in listings for name in git("-C", checkout.repository, *listing, "-z").split("\0")):
        source, target = checkout.repository / name, checkout.worktree / name
        if (
            not name
            or (source.is_dir() and not source.is_symlink())
            or source.is_relative_to(Path(sys.prefix).resolve())
        ):
            continue
        # A folder may have become a file, or a file a folder.
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        elif target.is_symlink() or target.exists():
            target.unlink()
        for blocking in filter(Path.is_file, target.parents):
            blocking.unlink()
        if source.is_symlink() or source.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, target, follow_symlinks=False)


def _build(ref: str, command: str, checkout: Checkout) -> None:
    print(f"building {ref}: {command}", file=sys.stderr, flush=True)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["VIRTUAL_ENV"] = str(checkout.environment)
    variables["PATH"] = f"{checkout.environment / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    folder = checkout.counterpart(Path.cwd())
    if not folder.is_dir():
        raise BuildFailed(f"{ref} has no folder {folder.relative_to(checkout.worktree)} to build in")
    if status := run_shell(command, folder, variables):
        raise BuildFailed(f"the build of {ref} failed with status {status}")
