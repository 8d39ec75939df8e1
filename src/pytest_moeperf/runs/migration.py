"""Bringing what earlier releases saved up to date as it is loaded. Nothing else knows of those releases."""

import re
from collections import Counter
from dataclasses import fields, replace

import msgspec

from ..core.row import Row

# Up to 661b0e6 the declared arithmetic was saved only in these words.
_PLAIN = "the batch's dtype throughout"
_WORDS = re.compile(
    r"((?P<activations>bf16|fp16|fp32|int8|fp8) activations( per (row|(?P<group>\d{1,7})))?(, )?)?"
    r"((?P<activation_scales>bf16|fp16|fp32) activation scales(, )?)?"
    r"((?P<intermediates>bf16|fp16|fp32) intermediates(, )?)?(weights decoded to (?P<weights>bf16|fp16|fp32)(, )?)?"
    r"((?P<partial_sums>\d{1,3}) partial sums(, )?)?(?P<offset_on_exact_input>offsets on the exact input(, )?)?"
    r"(down in (?P<down_slices>\d\d?) slices(, )?)?(?P<rounded_total>a rounded total(, )?)?"
    r"((?P<routing_weights>bf16|fp16|fp32) routing weights)?"
)
_SWITCHES = ("offset_on_exact_input", "rounded_total")
_FIELDS = {field.name: field for field in fields(Row) if field.name not in ("details", "seconds")}


def read_row(saved: dict[str, object], seconds: float) -> Row:
    """A benchmark's `extra_info` and median, from any release. Keys that are not ours stay among the details."""
    own = {name: value for name, value in saved.items() if _is_ours(name, value)}
    details = {name: value for name, value in saved.items() if name not in own}
    added = {"scale": 1, "layer_seconds": seconds, "table": "", "declared": _declared(str(own.get("arithmetic")))}
    row = msgspec.convert({**added, **own, "details": details, "seconds": seconds}, Row)
    if "layer_seconds" not in own:
        row = _from_first_release(row)
    if "table" not in own:
        work = (row.op, row.model, row.experts, row.scale, row.size, row.variations, row.threads, row.device)
        row = replace(row, table=repr((*work, row.computes or row.format)))
    return row


def with_files(names: list[str], rows: list[Row]) -> list[Row]:
    """The first release did not save a test's file, so tests of one name are numbered instead."""
    seen: Counter[str] = Counter()
    numbered = []
    for name, row in zip(names, rows, strict=True):
        seen[name] += 1
        numbered.append(row if row.test_file or names.count(name) == 1 else replace(row, test_file=f"#{seen[name]}"))
    return numbered


def unsaved_options(complete: bool, file: str) -> dict[str, str]:
    """For a run that does not say what it was meant to time. Its missing cases are lost only if it was cut short."""
    return {"unknown": file} if complete else {}


def _is_ours(name: str, value: object) -> bool:
    """A test may have put a value of its own under a name that a later release took."""
    if name not in _FIELDS:
        return False
    if _FIELDS[name].default is None or name in ("scale", "layer_seconds", "table"):
        try:
            msgspec.convert(value, _FIELDS[name].type)
        except msgspec.ValidationError:
            return False
    return True


def _declared(text: str) -> dict[str, object] | None:
    if not (match := _WORDS.fullmatch("" if text == _PLAIN else text)):
        return None
    words = {name: word for name, word in match.groupdict().items() if word}
    return {name: name in _SWITCHES or (int(word) if word.isdecimal() else word) for name, word in words.items()}


def _from_first_release(row: Row) -> Row:
    """It had no audit and no reduced layers, and its fingerprints left out the NUMA nodes."""
    caveats = []
    if row.computes and row.experts < row.model_experts:
        caveats.append("it is from the first release, whose smaller layers did not have the model's load")
    if row.threads and (reason := row.why_impossible()):
        caveats.append(f"too fast to have used the weights: {reason}")
    return replace(row, workload=row.workload.partition("-n")[0] + row.node_suffix, caveats=caveats or None)
