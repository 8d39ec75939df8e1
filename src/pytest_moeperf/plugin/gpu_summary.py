"""What the summary says of the emulated GPU: the configs that were checked, and the lines that never ran."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..core.source_lines import SourceLines, merged, missed_ranges
from ..core.text import counted, grouped, wrapped
from .record import Record, kernels_of

MOST_FILES, MOST_RANGES = 8, 12


def gpu_lines(records: list[Record], width: int) -> Iterator[str]:
    tests = Counter(gpu for record in records for gpu in {work.gpu for work in record.gpu_work if work.launches})
    for gpu, count in sorted(tests.items()):
        yield f"{counted(count, 'test')} launched kernels on an emulated {gpu}."
    without = [record for record in records if record.outcome == "passed" and _launched_nothing(record)]
    if without:
        tests_of = f"{counted(len(without), 'test')} of {kernels_of(without)}".removesuffix(" of ")
        yield wrapped(f"{tests_of} passed with no launch, so only torch's operators were checked, on the CPU.", width)
    tunings = {tuning for record in records for work in record.gpu_work for tuning in work.tunings}
    for kernel, own in sorted(grouped(tunings, lambda tuning: tuning.kernel).items()):
        checked, most = len({tuning.config for tuning in own}), max(tuning.count for tuning in own)
        share = f"only {checked} of {most} autotune configs" if checked < most else counted(checked, "autotune config")
        yield f"{kernel}: {share} checked"


def _launched_nothing(record: Record) -> bool:
    """An empty batch needs no launch."""
    has_work = not record.kernel or bool(record.shape and record.shape.busiest)
    return has_work and bool(record.gpu_work) and not any(work.launches for work in record.gpu_work)


def missed_lines(records: list[Record], width: int, verbose: bool) -> Iterator[str]:
    files = merged(lines for record in records for work in record.gpu_work for lines in work.lines)
    names = _short_names([file.path for file in files])
    missing = sorted((file for file in files if file.missed), key=lambda file: -len(file.missed))
    unknown = [names[file.path] for file in files if not (file.ran or file.missed)]
    if unknown:
        yield wrapped(f"They cannot be worked out for {', '.join(unknown)} with this release of Triton.", width)
    elif files and not missing:
        yield wrapped(f"None, in the kernels that were launched from {', '.join(names.values())}.", width)
    shown = missing if verbose else missing[:MOST_FILES]
    for file in shown:
        yield wrapped(f"{names[file.path]}:{_ranges(file, verbose)}", width).replace("\n", "\n  ")
    if len(shown) < len(missing):
        yield f"and lines of {counted(len(missing) - len(shown), 'more file')} (-v lists them)"


def _ranges(file: SourceLines, verbose: bool) -> str:
    ranges = missed_ranges(file)
    longest = ranges if verbose else sorted(ranges, key=len, reverse=True)[:MOST_RANGES]
    texts = [f"{lines[0]}-{lines[-1]}" if len(lines) > 1 else str(lines[0]) for lines in ranges if lines in longest]
    left_out = len(ranges) - len(longest)
    return ", ".join(texts) + (f" and {left_out} more (-v lists them)" if left_out else "")


def _short_names(paths: list[str]) -> dict[str, str]:
    """vLLM and SGLang have files of the same name."""
    counts = Counter(Path(path).name for path in paths)
    return {path: Path(path).name if counts[Path(path).name] == 1 else path for path in paths}
