"""Hardware markers, --moe-require, and the rule that a regression check must compare something."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

import pytest

from ..core.errors import BadInput
from ..core.hardware import Needs, why_unusable
from ..core.markers import HARDWARE
from ..core.outcome import Ground, Outcome
from ..core.report import Finding, could_not_run, never_ran
from ..core.text import counted, first_few
from ..emulation.ptx.choice import card_to_emulate, obstacle_on, with_emulator_hint
from .items import is_ours, parameter_of
from .options import emulated, listed, value_of
from .record import Record, record_of, tried_by

NOTHING_COMPARED = "nothing was compared: no benchmark was timed that the baseline has with the same workload"


def _hardware_markers(item: pytest.Item) -> list[pytest.Mark]:
    """A name that the project registers itself has the project's meaning, on any test but ours."""
    if not item.config.getini("moe_markers"):
        return []
    foreign_lines = [line for line in item.config.getini("markers") if line not in HARDWARE.values()]
    taken = set() if is_ours(item) else {line.split(":")[0].split("(")[0].strip() for line in foreign_lines}
    return [marker for marker in item.iter_markers() if marker.name in HARDWARE.keys() - taken]


def skip_without_hardware(item: pytest.Item) -> None:
    markers = _hardware_markers(item)
    if item.get_closest_marker("skip") or not markers:
        return
    record = record_of(item)
    record.hardware = [marker.name for marker in markers]
    if reason := missing_hardware(item):
        record.skip, record.ground = reason, Ground.NO_HARDWARE
        item.add_marker(pytest.mark.skip(reason=reason))


def missing_hardware(item: pytest.Item) -> str | None:
    """Why a test cannot run: its hardware is missing, or it would fall back where the hardware is required."""
    for marker in _hardware_markers(item):
        try:
            needs = Needs(marker.name, *marker.args, **marker.kwargs)
        except (TypeError, BadInput):
            message = f"the {marker.name} marker takes only fallback=True or fallback='<CPU flag>'"
            pytest.fail(f"{message}; if it is your project's own marker, register it under `markers`", pytrace=False)
        wanted = emulated(item.config)
        card = card_to_emulate(wanted, marker.name) if marker.name != "amx" else None
        # Beside a real GPU that this process uses, only a worker can have an emulated one.
        if card and card_to_emulate(wanted):
            reason = obstacle_on(card, needs)
        elif is_ours(item):
            reason = parameter_of(item).obstacle(needs)
        else:
            reason = with_emulator_hint(needs.obstacle(), needs)
        if reason:
            return reason
        if marker.name in listed(item.config, "moe_require"):
            cause = why_unusable(marker.name) or (card and f"this machine's GPU is no {card.name}")
            if cause and (card or marker.name in wanted):
                return f"{marker.name} is required, and emulation does not count: {cause}"
            if cause:
                return f"{marker.name} is required, so its fallback is not run: {cause}"
    return None


def findings_of(config: pytest.Config, records: list[Record], found_benchmarks: bool) -> Iterator[Finding]:
    """What stands against a run besides its failed tests."""
    for wanted in listed(config, "moe_require"):
        if reason := why_unmet(wanted, records):
            yield Finding(Outcome.UNMET, f"{wanted} is required, but {reason}")
    yield from could_not_run([str(record.skip) for record in records if record.could_not_run])
    yield from never_ran(_kernels_that_must_run(config, records), tried_by(records))
    for record in records:
        if record.failure is Outcome.STOPPED:
            yield Finding(Outcome.STOPPED, f"The machine stopped {record.kernel or 'a test'}, so it was not judged.")
    if broken := sum(record.failure is Outcome.BROKEN for record in records):
        yield Finding(Outcome.BROKEN, f"{counted(broken, 'test')} failed before a kernel could be judged.")
    if _compared_nothing(config, records, found_benchmarks):
        yield Finding(Outcome.BROKEN, NOTHING_COMPARED)


def _compared_nothing(config: pytest.Config, records: list[Record], found_benchmarks: bool) -> bool:
    has_ours = found_benchmarks or any(record.timed for record in records)
    must_compare = value_of(config, "moe_compare") or (config.getoption("benchmark_compare_fail", None) and has_ours)
    return bool(must_compare) and not any(record.checked_for_regression for record in records)


def _kernels_that_must_run(config: pytest.Config, records: list[Record]) -> dict[str, list[str]]:
    """Those that the user named, and those with a case that proved nothing."""
    pointless = [record.kernel for record in records if record.ground is Ground.POINTLESS]
    kernels = {kernel or "a function": [kernel] for kernel in pointless}
    if listed(config, "moe_kernel") and records:
        from .settings import settings_of

        return {**settings_of(config).named, **kernels}
    return kernels


def _tests_of(wanted: str, records: list[Record]) -> list[Record]:
    """`wanted` is a hardware marker, or a glob over the names of kernels."""
    if wanted in HARDWARE:
        return [record for record in records if wanted in record.hardware]
    return [record for record in records if record.kernel and fnmatchcase(record.kernel, wanted)]


def why_left_out(wanted: str, records: list[Record]) -> str | None:
    """What shows a requirement unmet even before a kernel is called."""
    relevant = _tests_of(wanted, records)
    # A shape that a library refuses says nothing about the machine, so long as other cases ran.
    if skipped := [record for record in relevant if record.outcome == "skipped" and not record.unsupported]:
        return f"{len(skipped)} of its tests were skipped: {skipped[0].skip or 'by the test itself'}"
    if not any(record.outcome in ("passed", "failed") for record in relevant):
        cause = why_unusable(wanted) if wanted in HARDWARE else None
        return f"no test ran on it: {cause}" if cause else "no test ran on it"
    return None


def why_unmet(wanted: str, records: list[Record]) -> str | None:
    if reason := why_left_out(wanted, records):
        return reason
    relevant = _tests_of(wanted, records)
    if not (ran := [record for record in relevant if record.outcome in ("passed", "failed") and not record.idle]):
        return "its tests took moe_kernel and never called it"
    if wanted == "amx" and (fallen := [record for record in ran if "amx" not in (record.build or "amx")]):
        return f"{fallen[0].kernel} fell back to {fallen[0].build}"
    called = {(record.kernel, record.op) for record in relevant if record.isas or record.build}
    never = {(r.kernel, r.op): r.skip for r in relevant if r.kernel and r.skip and (r.kernel, r.op) not in called}
    # No one GPU runs all the kernels that are marked cuda.
    if never and wanted not in ("cuda", "sm100"):
        names = first_few([f"{op} of {kernel}" for kernel, op in never])
        return f"no test ran for {names}: {next(iter(never.values()))}"
    return None
