"""A copy of a commit or of the working tree, with a Python environment of its own, in which a build runs."""

import filecmp
import os
import shutil
import sys
import sysconfig
import venv
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import BadInput
from .git import git
from .shell import run_shell

# A compiler's error and make's own last words fit in this many lines.
LAST_LINES = 30


class BuildFailed(BadInput):
    pass


@dataclass(frozen=True)
class Checkout:
    repository: Path
    folder: Path
    """It holds the worktree, which stands in for the repository, and the environment."""

    @property
    def worktree(self) -> Path:
        return self.folder / self.repository.name

    @property
    def environment(self) -> Path:
        return self.folder / ".environment"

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

    def create(self, commit: str, with_pip: bool) -> None:
        """git's record of the worktree moves into it at once, so that even a kill leaves none in the repository."""
        shutil.rmtree(self.folder, ignore_errors=True)
        git("worktree", "add", "--detach", "--no-checkout", self.worktree, commit)
        record, common = git("-C", self.worktree, "rev-parse", "--absolute-git-dir", "--git-common-dir").splitlines()
        (own := self.worktree / ".git").unlink()
        shutil.move(record, own)
        (own / "commondir").write_text(f"{self.worktree / common}\n")
        venv.create(self.environment, symlinks=True, with_pip=with_pip)

    def reset(self, commit: str, mode: str) -> None:
        git("-C", self.worktree, "-c", "core.hooksPath=/dev/null", "reset", "--quiet", mode, commit)

    def follow_working_tree(self) -> None:
        """Only files that differ are written, and they get the present time, so that make rebuilds just those."""
        listed = git("-C", self.repository, "ls-files", "--cached", "--others", "--exclude-standard", "-z").split("\0")
        names, record = {name for name in listed if self._is_source(self.repository / name)}, self.folder / ".copied"
        earlier = set(record.read_text().split("\0")) - {""} if record.exists() else set()
        for name in earlier - names:
            _remove(self.worktree / name)
        record.write_text("\0".join(names))
        for name in names:
            if not _is_copy(source := self.repository / name, target := self.worktree / name):
                _remove(target)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target, follow_symlinks=False)

    def build(self, name: str, command: str) -> None:
        log, folder = self.folder.with_suffix(".log"), self.counterpart(Path.cwd())
        if not folder.is_dir():
            raise BuildFailed(f"{name} has no folder {folder.relative_to(self.worktree)} to build in")
        print(f"building {name}; the log is {log}", file=sys.stderr, flush=True)
        variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        variables["VIRTUAL_ENV"] = str(self.environment)
        variables["PATH"] = f"{self.environment / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        if status := run_shell(command, folder, variables, log):
            with log.open(errors="replace") as lines:
                print(*deque(lines, LAST_LINES), sep="", end="", file=sys.stderr)
            raise BuildFailed(f"the build of {name} failed with status {status}")

    def _is_source(self, path: Path) -> bool:
        """A repository may hold our own environment or the cache, without ignoring them."""
        ours = (Path(sys.prefix).resolve(), self.folder.parent)
        return (path.is_symlink() or path.is_file()) and not any(
            path.is_relative_to(each) and each.is_relative_to(self.repository) for each in ours
        )


def _is_copy(source: Path, target: Path) -> bool:
    if source.is_symlink() or target.is_symlink():
        return source.is_symlink() and target.is_symlink() and source.readlink() == target.readlink()
    same_mode = target.is_file() and source.stat().st_mode == target.stat().st_mode
    return same_mode and filecmp.cmp(source, target, shallow=False)


def _remove(path: Path) -> None:
    """A folder may have become a file, or a file a folder."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
