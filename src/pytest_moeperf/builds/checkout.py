"""A copy of a commit or of the working tree, with a Python environment of its own, in which a build runs."""

import filecmp
import os
import shutil
import sys
import sysconfig
import venv
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..core.errors import BadInput
from . import submodules
from .cache import BUILD_FOLDER
from .git import clone, listed, move_to, unbound_environment
from .shell import run_shell

# A compiler's error and make's own last words fit in this many lines.
LAST_LINES = 30
# CMake leaves a Python extension in its build folder, which by custom has this name.
CMAKE_FOLDER = "build"
# pytest looks for no tests in a folder that has this file.
ENVIRONMENT_MARK = "pyvenv.cfg"


class BuildFailed(BadInput):
    pass


@dataclass(frozen=True)
class Checkout:
    repository: Path
    folder: Path
    """It holds a clone of the repository, which is `worktree`, and the environment."""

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
        linked = (self.counterpart(Path(path)) for path in (".", CMAKE_FOLDER, *sys.path) if path)
        paths = [path for path in linked if path not in (standard, standard / "lib-dynload")]
        site = sysconfig.get_path("purelib", "venv", {"base": str(self.environment)})
        # The name makes Python read this file last.
        Path(site, "zz_moeperf.pth").write_text("".join(f"{path}\n" for path in paths))

    def create(self, with_pip: bool) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        # The cache may lie in the project, whose tests would then be found again in each copy.
        (self.folder / ENVIRONMENT_MARK).touch()
        clone(self.repository, self.worktree)
        venv.create(self.environment, symlinks=True, with_pip=with_pip)

    def check_out(self, commit: str) -> None:
        move_to(self.repository, self.worktree, commit, "--hard")
        submodules.check_out_recorded(self.repository, self.worktree)

    def follow_working_tree(self, head: str) -> None:
        """Only files that differ are written, and they get the present time, so that make rebuilds just those."""
        files = {str(path.relative_to(self.repository)) for path in self._sources_in(self.repository)}
        folders = {f"{path.relative_to(self.repository)}/" for path in submodules.checked_out(self.repository)}
        record = self.folder / ".copied"
        earlier = set(record.read_text().split("\0")) - {""} if record.exists() else set()
        # An earlier build may have filled a submodule that the user had left empty until now.
        for name in (earlier - files) ^ folders:
            _remove(self.worktree / name)
        record.write_text("\0".join(files | folders))
        move_to(self.repository, self.worktree, head, "--mixed")
        submodules.follow_commits(self.repository, self.worktree)
        for name in files:
            source, target = self.repository / name, self.worktree / name
            if not _is_copy(source, target):
                _remove(target)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target, follow_symlinks=False)

    @contextmanager
    def keeping_edits(self) -> Iterator[None]:
        """A build that resets a submodule would have us measure other code than the user's."""
        changed = filter(submodules.is_changed, submodules.checked_out(self.repository))
        before = {self.counterpart(path): (submodules.head_of(path), submodules.edited_files(path)) for path in changed}
        yield
        for copy, (head, edited) in before.items():
            if not copy.is_dir() or submodules.head_of(copy) != head or edited - submodules.edited_files(copy):
                raise BuildFailed(
                    f"the build reset the submodule {copy.relative_to(self.worktree)}, so the working tree's own "
                    "code would not run; leave out the step that does so, such as `git submodule update --force`"
                )

    def build(self, name: str, command: str) -> None:
        log, folder = self.folder.with_suffix(".log"), self.counterpart(Path.cwd())
        if not folder.is_dir():
            raise BuildFailed(f"{name} has no folder {folder.relative_to(self.worktree)} to build in")
        print(f"building {name}; the log is {log}", file=sys.stderr, flush=True)
        variables = {key: value for key, value in unbound_environment().items() if key != "PYTHONPATH"}
        variables["VIRTUAL_ENV"] = str(self.environment)
        variables["PATH"] = f"{self.environment / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        status = run_shell(command, folder, variables, log)
        if status:
            with log.open(errors="replace") as lines:
                print(*deque(lines, LAST_LINES), sep="", end="", file=sys.stderr)
            raise BuildFailed(f"the build of {name} failed with status {status}")

    def _sources_in(self, repository: Path) -> Iterator[Path]:
        """git lists a repository within another, such as a submodule, as one entry."""
        for name in listed(repository, "ls-files", "--cached", "--others", "--exclude-standard"):
            path = repository / name
            if self._is_ours(path):
                continue
            if submodules.is_repository(path):
                yield from self._sources_in(path)
            elif path.is_symlink() or path.is_file():
                yield path

    def _is_ours(self, path: Path) -> bool:
        """A repository may hold our own environment or the cache, without ignoring them."""
        if path.is_relative_to(self._own_environment) and self._own_environment.is_relative_to(self.repository):
            return True
        return any(BUILD_FOLDER.fullmatch(part.partition(".")[0]) for part in path.relative_to(self.repository).parts)

    @cached_property
    def _own_environment(self) -> Path:
        return Path(sys.prefix).resolve()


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
