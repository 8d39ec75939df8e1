"""The kinds of file that we write, and how each is known by its content. Every pytest run imports this."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# No output of ours that is read whole comes near this size.
MAX_BYTES = 1 << 30
# The start of a file rules out most others, and has all that tells of a page or a picture.
HEAD_BYTES = 4096

# Every release's result has at least these keys, for `ab` or `compare`, `history`, `bisect`, `pick`, `tune`, `replay`.
RESULT_KEYS = (
    {"base", "new", "threshold", "cases", "unmatched", "notes"},
    {"threshold", "steps", "drifts", "unmatched", "runs", "notes"},
    {"good", "bad", "verdict", "culprit", "suspects", "notes"},
    {"model", "moe_layers", "prompt_tokens", "candidates", "recommended", "notes"},
    {"kernel", "case", "best", "wrong", "not_run", "notes"},
    {"kernel", "case", "right", "failure", "repeats", "notes"},
)
# `show`, `record` and a command without a result have so few keys that a file must have no others.
SHORT_RESULT_KEYS = (
    {"rows", "failed"},
    {"rows", "failed", "counted"},
    {"file", "tokens", "layers"},
    {"broken", "notes"},
)
RUN_KEYS = {"machine_info", "commit_info", "benchmarks", "datetime"}
# The report and the page of `pick` each have such a title, and begin their styles in this way.
PAGE_HEADS = (
    (b"<title>moeperf report</title>", b"body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px;"),
    (b"<title>Kernels for ", b"body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem;"),
)
PICTURE_MARK = "Drawn by pytest-moeperf"
"""The description in the metadata of a PNG or an SVG."""
SCRIPT_MARK = "Written by pytest-moeperf"
"""It is in the comment with which a script begins."""


@dataclass(frozen=True)
class Kind:
    name: str
    recognizes: Callable[[Path], bool]
    is_cleared: bool = False
    """Programs read it for a verdict, so an earlier one must not outlive a run that writes none."""


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def _json_keys(path: Path) -> set[str]:
    if not _head(path).lstrip().startswith(b"{") or path.stat().st_size > MAX_BYTES:
        return set()
    try:
        return set(json.loads(path.read_bytes()))
    except (ValueError, RecursionError):
        return set()


def _is_result(path: Path) -> bool:
    keys = _json_keys(path)
    return keys in SHORT_RESULT_KEYS or any(required <= keys for required in RESULT_KEYS)


def _is_report(path: Path) -> bool:
    head = _head(path)
    if head.startswith((b"\x89PNG", b"<?xml")):
        return PICTURE_MARK.encode() in head
    return any(title in head and style in head for title, style in PAGE_HEADS)


def with_checksum(script: bytes) -> bytes:
    """People edit a script before they file it, and it is then theirs."""
    return script + f"# An edited copy is never replaced. Checksum: {zlib.crc32(script):08x}\n".encode()


def _is_unedited_script(path: Path) -> bool:
    if SCRIPT_MARK.encode() not in _head(path):
        return False
    lines = path.read_bytes().splitlines(keepends=True)
    return with_checksum(b"".join(lines[:-1])) == b"".join(lines)


def _tensor_metadata(path: Path) -> dict[str, str]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except SafetensorError:
        return {}


RESULT = Kind("result of a moeperf command", _is_result, is_cleared=True)
RUN = Kind("run of pytest-benchmark", lambda path: _json_keys(path) >= RUN_KEYS, is_cleared=True)
REPORT = Kind("page or picture of moeperf's", _is_report)
TRACE = Kind("trace", lambda path: "moeperf_trace" in _tensor_metadata(path))
SCRIPT = Kind("unedited script of moeperf's", _is_unedited_script, is_cleared=True)
SCRIPT_DATA = Kind("script's data", lambda path: "moeperf_script" in _tensor_metadata(path), is_cleared=True)
DUMP = Kind("dump", lambda path: "moeperf_dump" in _tensor_metadata(path))
