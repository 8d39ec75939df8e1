"""The tables at the end of a run."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import pytest
from tabulate import tabulate

from ..cases.faults import BUILT_IN
from ..history.comparison import WEAK_EVIDENCE
from ..history.tables import HEADERS
from ..units import show_error, show_time
from .settings import settings
from .state import Record, listed

# Times the measured peaks, which are torch's and may be beaten, but not by this much. FP4 has four times bf16's rate.
IMPOSSIBLE_READING, IMPOSSIBLE_COMPUTING = 4, 8
Key = TypeVar("Key", bound=Hashable)


def write_summary(terminal: pytest.TerminalReporter, records: list[Record], unmet: list[str]) -> None:
    sections = {
        "accuracy": _accuracy(records),
        "relative L1 error by weight pattern": _patterns(records),
        "speed": _speed([record["row"] for record in records if "row" in record]),
        "against the baseline": _compared(records),
        "known faults": _faults(records, terminal.config),
        "skipped": _skips(records, terminal.config.get_verbosity()),
    }
    for title, lines in sections.items():
        if text := "\n".join(lines).strip("\n"):
            terminal.write_sep("=", f"moeperf: {title}")
            terminal.write_line(text)
    if unmet:
        terminal.write_sep("=", "moeperf: FAILED", red=True, bold=True)
        terminal.write_line("\n".join(unmet), red=True)


def _accuracy(records: list[Record]) -> Iterator[str]:
    ran = [r for r in records if "version" in r and "row" not in r and r["outcome"] != "skipped"]
    if all(r["outcome"] == "xfailed" for r in ran):
        return
    rows, real_weights = [], any("quantization_error" in record for record in ran)
    for (op, kernel, weight_format), group in sorted(_grouped(ran, lambda r: (r["op"], r["kernel"], r["format"]))):
        outcomes = Counter(r["outcome"] for r in group)
        right = [r for r in group if r["outcome"] == "passed" and "rel_error" in r]
        errors = ["bit-exact" if right else "-", "-"]
        if right and op != "export":
            worst = max(r["share_of_limit"] for r in right)
            errors = [show_error(statistics.median(r["rel_error"] for r in right)), f"{worst:.0%}"]
        if real_weights:
            costs = [r["quantization_error"] for r in right if "quantization_error" in r]
            errors.append(show_error(statistics.median(costs)) if costs else "-")
        isas = ", ".join(sorted({isa for r in group for isa in r["isas"]})) or "-"
        rows.append(
            [op, kernel, weight_format, isas, *(outcomes[name] for name in ("passed", "failed", "xfailed")), *errors]
        )
    if rows:
        headers = ["op", "kernel", "format", "isa", "passed", "failed", "known", "median error", "worst/limit"]
        yield _table(rows, headers + ["quantization"] * real_weights, text_columns=4)


def _patterns(records: list[Record]) -> Iterator[str]:
    measured = [r for r in records if "pattern" in r and r["outcome"] == "passed"]
    for (model, name), group in sorted(_grouped(measured, lambda r: (r["pattern"]["model"], r["pattern"]["name"]))):
        rows = []
        for record in sorted(group, key=lambda r: (r["format"], r["kernel"])):
            errors, total = record["pattern"], record["pattern"]["total"]
            means = (statistics.fmean(errors[part]) for part in ("kernel", "quantization", "total"))
            rows.append([record["kernel"], record["format"], *map(show_error, (*means, max(total), min(total)))])
        yield f"\n{name} on {model}, {len(group[0]['pattern']['total'])} draws"
        yield _table(
            rows, ["kernel", "format", "kernel error", "quantization", "total: mean", "max", "min"], text_columns=2
        )


def _speed(rows: list[dict[str, Any]]) -> Iterator[str]:
    def order(row: dict[str, Any]) -> tuple[object, ...]:
        return row["op"], row["model"], row.get("tokens", 0), row["ranking"], row["median"]

    for _, group in _grouped(sorted(rows, key=order), lambda row: row["ranking"]):
        baseline = next((row for row in group if row["baseline"]), None)
        table = [_speed_row(row, baseline) for row in group]
        yield f"\n{_describe_workload(group[0])}"
        yield _table([list(row.values()) for row in table], list(table[0]), text_columns=4)
        for row in group:
            if row.get("throttled"):
                yield f"{row['kernel']}: the GPU was throttled ({', '.join(row['throttled'])})"
            unread = row["cache"] == "cold" and row["gb_per_s"] > IMPOSSIBLE_READING * row["peak_gb_per_s"]
            if unread or row["tflops"] > IMPOSSIBLE_COMPUTING * row["peak_tflops"]:
                yield f"{row['kernel']}: too fast to have used the weights; is the work done before the timed call?"
            if row.get("launches_hidden") is False:
                yield f"{row['kernel']}: the call waits for the GPU, so its time includes launch gaps"
    if rows:
        yield "\nLatency is the median. Speed-up is over the torch baseline (*). The roofline's peaks:"
        peaks = sorted(
            {
                ("export" if row["op"] == "export" else row.get("device", "reading"), row["peak_gb_per_s"])
                for row in rows
            }
        )
        yield ", ".join(f"{rate:.3g} GB/s for {op}" for op, rate in peaks) + _compute_peaks(rows)


def _compute_peaks(rows: list[dict[str, Any]]) -> str:
    rates = sorted({f"{row['peak_tflops']:.3g}" for row in rows if row["flops"]}, key=float)
    return f"; {' or '.join(rates)} TFLOP/s, by the kernel's number type" if rates else ""


def _speed_row(row: dict[str, Any], baseline: dict[str, Any] | None) -> dict[str, str]:
    if row["op"] == "export":
        rates = {
            "per pass": show_time(row["median"] * row["experts"]),
            "GB/s": f"{row['gb_per_s']:.3g}",
            "error": "none",
        }
    else:
        rates = {
            "tokens/s": f"{row['tokens'] / row['median']:,.{0 if row['tokens'] > 100 * row['median'] else 1}f}",
            "GB/s": f"{row['gb_per_s']:.3g}",
            "TFLOP/s": f"{row['tflops']:.3g}",
            "error": show_error(row["rel_error"]),
        }
    if "total_error" in row:
        rates |= {"quantization": show_error(row["quantization_error"]), "total": show_error(row["total_error"])}
    if row["op"] == "grouped_gemm":
        del rates["tokens/s"]
        rates = {"valid rows": str(row["valid_rows"]), "scaled": show_time(row.get("scaled_seconds", 0)), **rates}
    return {
        "kernel": row["kernel"] + " *" * row["baseline"],
        "format": row["format"],
        "isa": row["isa"],
        "cache": row["cache"],
        "latency": show_time(row["median"]),
        **rates,
        "speed-up": f"{baseline['median'] / row['median']:.2f}x" if baseline else "-",
        "roofline": f"{row['roofline_share']:.0%}",
    }


def _describe_workload(row: dict[str, Any]) -> str:
    held = f"{row['experts']} of {row['model_experts']}" if row["experts"] < row["model_experts"] else row["experts"]
    counts = [
        f"{row[name]} {name[:-1] if row[name] == 1 else name}" for name in ("tokens", "ranks", "threads") if name in row
    ]
    place = f" on {row['device']}" if "device" in row else ""
    details = [f"{held} experts", f"{row['hidden']} x {row['intermediate']}", *counts, *row["variations"]]
    return f"{row['op']} {row['model']}{place}: {', '.join(details)}"


def _compared(records: list[Record]) -> Iterator[str]:
    if rows := [record["compared"] for record in records if record.get("compared")]:
        yield _table(rows, list(HEADERS), text_columns=1)
        yield WEAK_EVIDENCE
    if unmatched := [record["unmatched"] for record in records if "unmatched" in record]:
        yield from (f"not compared: {line}" for line in unmatched)


def _faults(records: list[Record], config: pytest.Config) -> Iterator[str]:
    matched = dict(
        _grouped(({**r, "fault": fault} for r in records for fault in r.get("faults", ())), lambda r: r["fault"])
    )
    for fault, group in matched.items():
        yield f"{len(group)} x {_kernels(group)}: {fault}"
    # The user's own entries count even if no kernel or version matches them, since that may be a typing mistake.
    own = (
        [fault.description for fault in settings(config).faults if fault.source != BUILT_IN]
        if listed(config, "faults")
        else []
    )
    applicable = dict.fromkeys([*own, *(fault for record in records for fault in record.get("listed_faults", ()))])
    unmatched = [fault for fault in applicable if fault not in matched]
    shown = unmatched if config.get_verbosity() > 0 else [fault for fault in unmatched if fault in own]
    yield from (f"matched no test in this run: {fault}" for fault in shown)
    if len(shown) < len(unmatched):
        yield f"built-in entries that matched no test in this run: {len(unmatched) - len(shown)} (-v lists them)"


def _skips(records: list[Record], verbosity: int) -> Iterator[str]:
    groups = _grouped((record for record in records if "skip" in record), lambda r: r["skip"])
    refused = [group for _, group in groups if group[0].get("out_of_scope")]
    # A sweep of ragged shapes has many such reasons, and they would bury those that call for action.
    brief = len(refused) > 5 and verbosity <= 0
    for reason, group in groups:
        if not (brief and group[0].get("out_of_scope")):
            yield f"{len(group)} x {_kernels(group) or 'test'}: {reason}"
    if brief:
        yield f"{sum(map(len, refused))} x cases that a format or a library does not take (-v lists them)"


def _kernels(records: list[Record], most: int = 3) -> str:
    names = sorted({record["kernel"] for record in records if "kernel" in record})
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> list[tuple[Key, list[Record]]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return list(groups.items())


def _table(rows: Sequence[Sequence[object]], headers: list[str], text_columns: int) -> str:
    alignment = ["left"] * text_columns + ["right"] * (len(headers) - text_columns)
    return tabulate(rows, headers, colalign=alignment, disable_numparse=True)
