"""Whether two builds really run the code of their commits. Otherwise a comparison times one binary against itself."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path

from ..builds.prepare import Build, changed_files
from ..core.errors import KernelFailure
from ..core.row import digest
from ..core.text import first_few
from ..worker.host import Host
from ..worker.loaded_code import LoadedCode
from .checks import bind, patience_with
from .job import Job
from .pool import WorkerPool

REMEDY = "Give a --build that compiles or installs the kernel from each commit, such as 'pip install --no-deps .'."


@dataclass(frozen=True)
class LoadedBuilds:
    """What the builds turned out to load for one job."""

    origins: Mapping[Build, str] = field(default_factory=dict)
    stale: Sequence[str] = ()
    """Why timing two neighbours would not show what their commits changed."""
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    are_one_binary: bool = False
    """All load the same code, although their commits differ."""


def loaded_builds(jobs: Mapping[Build, Job], pool: WorkerPool) -> LoadedBuilds:
    # Two kernels or settings come from one build.
    jobs = {build: job for build, job in jobs.items() if not build.kernel}
    codes = {build: code for build, job in jobs.items() if len(jobs) > 1 and (code := code_of(job, pool))}
    return compare_code(jobs, codes, pool)


def compare_code(jobs: Mapping[Build, Job], codes: Mapping[Build, LoadedCode], pool: WorkerPool) -> LoadedBuilds:
    """`codes` has what the builds loaded, as far as they ran."""
    origins = {
        build: origin_of(build, codes.get(build), pool.usable_library(job).commit) for build, job in jobs.items()
    }
    stale, notes, warnings, indistinguishable = [], [], [], []
    for baseline, candidate in pairwise(codes):
        name, same = jobs[candidate].spec.name, is_same(codes[baseline], codes[candidate])
        reason = why_not_built((baseline, candidate), (codes[baseline], codes[candidate]))
        if reason:
            stale.append(f"{name}: {reason}")
        elif same:
            notes.append(f"{candidate.name} loads the same code for {name} as {baseline.name}.")
            if candidate.folder:
                warnings.append(f"{notes[-1]} Has it been built since your last edit?")
        indistinguishable.append(bool(reason) and same)
    return LoadedBuilds(origins, stale, notes, warnings, bool(indistinguishable) and all(indistinguishable))


def code_of(job: Job, pool: WorkerPool) -> LoadedCode | None:
    """Returns None for a kernel that fails, which its check will report."""

    def attempt() -> LoadedCode:
        # An earlier kernel or audit in this worker would have left its own imports.
        pool.restart(job)
        bind(one_copy := job.planned(layers=1), pool, pool.inputs.batches(one_copy.case)[:1])
        return pool.worker(job).call_within(patience_with(job), Host.code_after_a_call)

    try:
        return pool.with_retry(attempt)
    except KernelFailure:
        return None
    finally:
        pool.restart(job)


def is_same(baseline: LoadedCode, candidate: LoadedCode) -> bool:
    if baseline.programs != candidate.programs:
        return False
    own = [[*map(Path, one.files - other.files)] for one, other in ((baseline, candidate), (candidate, baseline))]
    # Sizes tell most builds apart, without reading gigabytes.
    return all(sorted(map(fact, own[0])) == sorted(map(fact, own[1])) for fact in (_size, _content))


def origin_of(build: Build, code: LoadedCode | None, reported_commit: str) -> str:
    """For a reader. A commit does not tell two uncommitted edits apart, so the loaded files' content is named too."""
    if build.checkout and not build.commit.dirty:
        return f"commit {build.commit.id[:8]}"
    commit = f"{build.commit.id[:8]}-dirty" if build.checkout else reported_commit
    contents = sorted(_content(Path(file)) for file in code.kernel) if code else []
    parts = []
    if commit:
        parts.append(f"commit {commit}")
    if contents:
        parts.append(f"code {digest(contents) >> 32:08x}")
    return ", ".join(parts)


def why_not_built(builds: tuple[Build, Build], codes: tuple[LoadedCode, LoadedCode]) -> str | None:
    """Why timing these builds would not show what their commits changed."""
    same, loaded, shared = is_same(*codes), codes[0].files | codes[1].files, codes[0].kernel & codes[1].kernel
    roots = [build.checkout.worktree.resolve() for build in builds if build.checkout]
    for build, code in zip(builds, codes, strict=True):
        if build.folder and (reason := _why_not_from(build.folder, code)):
            return reason
        if not (checkout := build.checkout):
            continue
        built = {file for file in code.kernel if Path(file).is_relative_to(checkout.worktree.parent.resolve())}
        if same and not built:
            files = first_few(sorted(code.named or code.kernel)) or "only what is installed"
            return f"both builds load {files}, so they would run the same code. {REMEDY}"
        if stale := shared & _suspects(code, built, same, checkout.environment.resolve()):
            for name in changed_files(*builds):
                if not any(str(root / name) in loaded for root in roots):
                    return f"{name} differs, but both builds load {min(stale)}, which was built from neither. {REMEDY}"
    return None


def _why_not_from(folder: Path, code: LoadedCode) -> str | None:
    """An adapter in the folder is not enough, if it names a library of the user's that lies elsewhere."""
    outside = {file for file in code.kernel if not Path(file).is_relative_to(folder)}
    if not (strays := outside & (code.named - code.published)) and outside != code.kernel:
        return None
    files = first_few(sorted(strays or code.named or code.kernel)) or "only what is installed"
    return f"it loads {files}, and not a build in {folder}. Name the folder that holds the library or its package."


def _suspects(code: LoadedCode, built: Collection[str], same: bool, environment: Path) -> frozenset[str]:
    """The loaded files that may be the repository's kernel, and not its dependencies."""
    named = code.named if same else code.named - code.published
    # If the build installed or compiled something that was loaded, that is the kernel.
    if any(Path(file).is_relative_to(environment) or not file.endswith(".py") for file in built):
        return named
    return named | {file for file in code.kernel - code.published if same or not file.endswith(".py")}


def _size(file: Path) -> str:
    return str(file.stat().st_size)


@cache
def _content(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
