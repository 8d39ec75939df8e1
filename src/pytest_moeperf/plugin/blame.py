"""Telling a test that found a kernel wrong from one that broke before it could judge."""

import traceback
from pathlib import Path

from ..core.errors import BadInput, FailureKind, KernelFailure, by_machine
from ..core.outcome import Outcome
from .suite_paths import PACKAGE, is_in_suite

HOST, EMULATORS = PACKAGE / "worker" / "host.py", PACKAGE / "emulation"


def outcome_of_error(error: BaseException | None) -> Outcome:
    if by_machine(error):
        return Outcome.STOPPED
    return Outcome.BROKEN if _says_nothing_about_the_kernel(error) else Outcome.WRONG


def _says_nothing_about_the_kernel(error: BaseException | None) -> bool:
    """That is so of bad input, of a library that cannot be loaded, and of an internal error."""
    if isinstance(error, KernelFailure):
        return error.kind is FailureKind.UNUSABLE
    if not isinstance(error, Exception):
        return False
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    # Our hooks are around every test, so their frames say nothing.
    files = [Path(code.co_filename) for code in codes if not code.co_name.startswith("pytest_runtest_")]
    ours = [file for file in files if file.is_relative_to(PACKAGE) and not is_in_suite(file)]
    # The emulated GPU raises what a real one would, as for a tensor that was left on the CPU.
    ours = [file for file in ours if not file.is_relative_to(EMULATORS)]
    # A kernel that runs inside pytest raises through the host.
    return isinstance(error, BadInput) or (bool(ours) and HOST not in ours)
