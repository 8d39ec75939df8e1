"""Known faults in a pytest run: what --runxfail does to them, and what the summary says of them."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import pytest

from ..core.outcome import Outcome
from ..core.text import counted, grouped, wrapped
from .options import listed
from .record import ListedFault, Record, kernels_of

if TYPE_CHECKING:
    # A project that uses only the hardware markers gets here too, and must not pay for torch.
    from ..measure.faults import KnownFault
    from ..measure.settings import Settings


def as_heeded(settings: "Settings", config: pytest.Config) -> "Settings":
    """Under --runxfail no case is avoided for a known fault, and one that passes its check is timed."""
    return settings.without_known_faults() if config.option.runxfail else settings


def listed_faults(faults: Iterable["KnownFault"]) -> list[ListedFault]:
    entries = (ListedFault(fault.description, None if fault.built_in else str(fault.source)) for fault in faults)
    return list(dict.fromkeys(entries))


def faults_met(records: list[Record], config: pytest.Config) -> Iterator[str]:
    for fault, group in _by_fault(record for record in records if _shows_its_faults(record)).items():
        yield f"{len(group)} x {kernels_of(group)}: {fault.description}"
    if listed(config, "moe_faults"):
        from .settings import settings_of

        # A user's own entry that matches no kernel, version or case may be a typing mistake.
        matched = _by_fault(records)
        for fault in listed_faults(settings_of(config).faults):
            if fault.file and fault not in matched:
                yield f"matched no test in this run: {fault.description}"


def faults_gone(records: list[Record], width: int) -> Iterator[str]:
    """A line for each fault and kernel, and then what to do about the tests that fail for that reason."""
    for fault, group in _by_fault(records).items():
        for kernel, own in grouped(group, lambda record: record.kernel).items():
            correct = sum(record.faults_are_gone for record in own)
            # A case that meets several faults does not say which of them it failed by.
            failing = sum(_shows_its_faults(record) and record.faults == [fault] for record in own)
            if correct:
                yield wrapped(_gone(fault, kernel, correct, failing), width)
    stale = _by_fault(record for record in records if record.failure is Outcome.FIXED)
    if stale:
        yield "\nThe tests that the kernel got right fail only because the fault is still listed."
    for file in dict.fromkeys(fault.file for fault in stale):
        yield from (wrapped(step, width, bullet=True) for step in _next_steps(file))


def _gone(fault: ListedFault, kernel: str, correct: int, failing: int) -> str:
    counts = f"{kernel} is correct in {counted(correct, 'test')} that it was expected to fail"
    if failing:
        return f'Partly fixed: "{fault.description}". {counts}, and still fails {failing}.'
    return f'Fixed: "{fault.description}". {counts}.'


def _next_steps(file: str | None) -> list[str]:
    if file:
        return [f"Remove the entry from {file}, or narrow its `versions` or `when`."]
    return [
        "If you fixed it, your build still has the version number for which pytest-moeperf lists it. Add `--runxfail "
        "--last-failed` to run these as ordinary tests, or use `moeperf ab BASELINE CANDIDATE` to show the fix.",
        "If this is an unchanged release, pytest-moeperf's list is wrong for this machine. Please report that.",
    ]


def _shows_its_faults(record: Record) -> bool:
    return record.outcome == "xfailed" or record.wrong is not None


def _by_fault(records: Iterable[Record]) -> dict[ListedFault, list[Record]]:
    groups: dict[ListedFault, list[Record]] = {}
    for record in records:
        for fault in record.faults:
            groups.setdefault(fault, []).append(record)
    return groups
