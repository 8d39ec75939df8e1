"""A side of an A/B comparison: an interpreter, or a git ref in a worktree with an environment of its own."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import BadInput
from .git import Commit, commit_of, describe, git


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


@dataclass(frozen=True)
class Side:
    name: str
    python: str
    commit: Commit
    checkout: Checkout | None = None


def interpreter(spec: str) -> str | None:
    """None for a git ref. A bare name that is both is the ref."""
    if not Path(spec).is_absolute() and commit_of(spec):
        return None
    path = Path(spec).expanduser()
    found = shutil.which(path / "bin/python") or shutil.which(path if "/" not in spec else path.absolute())
    if found is None:
        raise BadInput(f"{spec!r} is neither a Python interpreter nor a git ref of this repository")
    return str(Path(found).absolute())


@contextmanager
def prepared(spec: str, build: str | None) -> Iterator[Side]:
    if python := interpreter(spec):
        # Whatever is checked out here says nothing of what that interpreter has installed.
        yield Side(spec, python, Commit("unversioned", message=spec))
        return
    commit, repository = describe(f"{commit_of(spec)}"), Path(git("rev-parse", "--show-toplevel")).resolve()
    with tempfile.TemporaryDirectory(prefix="moeperf-ab-") as folder:
        checkout = Checkout(repository, Path(folder, repository.name), Path(folder, ".environment"))
        try:
            git("-c", "core.hooksPath=/dev/null", "worktree", "add", "--detach", checkout.worktree, commit.id)
            venv.create(checkout.environment, symlinks=True, with_pip=bool(build))
            checkout.link_paths()
            if build:
                _build(spec, build, checkout)
            yield Side(spec, str(checkout.environment / "bin/python"), commit, checkout)
        finally:
            with suppress(BadInput):
                git("-C", repository, "worktree", "remove", "--force", "--force", checkout.worktree)


def _build(ref: str, command: str, checkout: Checkout) -> None:
    print(f"building {ref}: {command}", file=sys.stderr, flush=True)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["VIRTUAL_ENV"] = str(checkout.environment)
    variables["PATH"] = f"{checkout.environment / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    folder = checkout.counterpart(Path.cwd())
    if not folder.is_dir():
        raise BadInput(f"{ref} has no folder {folder.relative_to(checkout.worktree)} to build in")
    if status := subprocess.run(command, shell=True, cwd=folder, env=variables, stdout=2, check=False).returncode:
        raise BadInput(f"the build of {ref} failed with status {status}")
