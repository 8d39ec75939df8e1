"""Hardware markers and --moe-require."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

import pytest

from ..errors import BadInput
from ..hardware import Needs, why_unusable
from .state import HARDWARE_MARKERS, RECORD, Record, is_ours, listed


def gate(item: pytest.Item) -> None:
    """Skip a test whose hardware is missing, or would fall back where it is required."""
    markers = [marker for marker in item.iter_markers() if marker.name in HARDWARE_MARKERS]
    if not item.config.getini("moe_markers"):
        if not is_ours(item):
            return
        markers = []
    record = item.stash[RECORD] = {"hardware": [marker.name for marker in markers]}
    for marker in markers:
        try:
            needs = Needs(marker.name, *marker.args, **marker.kwargs)
        except (TypeError, BadInput):
            message = f"the {marker.name} marker takes only fallback=True or fallback='<CPU flag>'"
            pytest.fail(f"{message}; if it is your project's own marker, set moe_markers = false", pytrace=False)
        reason = needs.obstacle()
        if not reason and marker.name in listed(item.config, "require") and (cause := why_unusable(marker.name)):
            reason = f"{marker.name} is required, so its fallback is not run: {cause}"
        if reason:
            record["skip"] = reason
            item.add_marker(pytest.mark.skip(reason=reason))
            return


def unmet_requirements(required: list[str], records: list[Record]) -> list[str]:
    return [f"{wanted} is required, but {why}" for wanted in required for why in _shortfalls(wanted, records)]


def _shortfalls(wanted: str, records: list[Record]) -> Iterator[str]:
    hardware = wanted in HARDWARE_MARKERS
    relevant = [
        r for r in records if (wanted in r["hardware"] if hardware else fnmatchcase(r.get("kernel", ""), wanted))
    ]
    # A shape that a library refuses says nothing about the machine, so long as other cases ran.
    skipped = [r for r in relevant if r["outcome"] == "skipped" and not r.get("out_of_scope")]
    ran = [r for r in relevant if r["outcome"] not in ("skipped", "xfailed")]
    if skipped:
        yield f"{len(skipped)} of its tests were skipped: {skipped[0].get('skip', 'by the test itself')}"
    elif not ran:
        cause = why_unusable(wanted) if hardware else None
        yield f"no test ran on it{f': {cause}' if cause else ''}"
    elif wanted == "amx" and (fallen := [r for r in ran if "amx" not in r.get("build", "amx")]):
        yield f"{fallen[0]['kernel']} fell back to {fallen[0]['build']}"
