"""A run that is told to end, or loses its terminal, should still clean up and save what it has."""

import ctypes
import errno
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

# pytest's capture keeps its own duplicates of the terminal, so more than the first three descriptors may lead there.
DESCRIPTORS = 64
# This is from linux/prctl.h.
PR_SET_PDEATHSIG = 1


def interrupt_when_told_to_end() -> Callable[[], None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, unless they have handlers already. Returns a function that undoes this."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    endings = (signal.SIGTERM, signal.SIGHUP) if on_main_thread else ()
    taken = [number for number in endings if signal.getsignal(number) is signal.SIG_DFL]

    def interrupt(number: int, _: FrameType | None) -> None:
        if number == signal.SIGHUP:
            # A closing terminal and its shell each send one, and writing to it would raise during the clean-up.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            _silence([descriptor for descriptor in range(1, DESCRIPTORS) if _is_hung_up(descriptor)])
        raise KeyboardInterrupt

    def undo() -> None:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)

    for number in taken:
        signal.signal(number, interrupt)
    return undo


def end_with_parent() -> None:
    """For a helper process. Its parent deals with Ctrl-C, and whatever ends that ends this one too."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    _when_the_parent_ends(signal.SIGKILL)


def interrupt_with_parent() -> None:
    """For a helper process that must clean up. SIGTERM interrupts it, and so does the end of its parent."""
    signal.signal(signal.SIGTERM, _interrupt_once)
    _when_the_parent_ends(signal.SIGTERM)


def _interrupt_once(number: int, _: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _when_the_parent_ends(number: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(*map(ctypes.c_long, (PR_SET_PDEATHSIG, number, 0, 0, 0)))


def _is_hung_up(descriptor: int) -> bool:
    try:
        os.get_terminal_size(descriptor)
    except OSError as error:
        return error.errno == errno.EIO
    return False


def _silence(descriptors: list[int]) -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in descriptors:
        os.dup2(nowhere, descriptor)
    os.close(nowhere)
