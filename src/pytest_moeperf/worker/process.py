"""Our end of a worker, which is the process that runs a kernel."""

import ctypes
import mmap
import os
import re
import shlex
import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import torch

from ..core.clock import LONGEST_TICK, running_time
from ..core.errors import FailureKind, KernelFailure
from ..emulation.amx import REFUSAL
from ..kernels.spec import Process
from .fork_server import ForkServer, Log
from .host import Host
from .transport import Channel

P = ParamSpec("P")
R = TypeVar("R")
# Under a launcher such as valgrind or Intel SDE, importing torch alone takes minutes.
START_TIMEOUT = 300
# No fault of a kernel raises these. The OOM killer, a container's runtime and people send them.
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU, signal.SIGXFSZ)


class Worker(ABC):
    """Calls the methods of a `Host`. The defaults here suit one that has no process of its own."""

    pid: int | None = None

    def __init__(self, process: Process) -> None:
        self._process = process

    def call(self, method: Callable[Concatenate[Host, P], R], *arguments: P.args, **named: P.kwargs) -> R:
        return self.call_within(0, method, *arguments, **named)

    def call_within(
        self, patience: float, method: Callable[Concatenate[Host, P], R], *arguments: P.args, **named: P.kwargs
    ) -> R:
        """Wait for `patience` seconds, if that is longer than the usual timeout."""
        return cast(R, self._ask(method.__name__, arguments, named, max(patience, self._process.timeout)))

    @abstractmethod
    def _ask(self, method: str, arguments: object, named: object, limit: float) -> object: ...

    @abstractmethod
    def stop(self) -> None:
        """Discard all that is loaded. The next call starts afresh."""

    def close(self) -> None:
        self.stop()

    def warm_up(self) -> None:  # noqa: B027
        """Let the fork server import torch while something else goes on."""

    def freeze(self) -> None:
        self._signal_group(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal_group(signal.SIGCONT)

    def private_memory(self) -> int:
        if self.pid is None:
            return 0
        # Every test asks this of every worker, and psutil takes several times as long.
        with suppress(OSError):
            _, resident, shared, *_ = Path(f"/proc/{self.pid}/statm").read_bytes().split()
            return (int(resident) - int(shared)) * mmap.PAGESIZE
        return 0

    def take_output(self) -> str:
        """What the process has printed since this was last asked."""
        return ""

    def _signal_group(self, which: signal.Signals) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, which)


class Subprocess(Worker):
    """Starts a process when it is asked something, and forgets one that has died."""

    def __init__(self, process: Process, server: ForkServer, preloads: tuple[str, ...] = ()) -> None:
        super().__init__(process)
        self._server, self._log, self._preloads = server, Log(), preloads
        self._supervised = False
        self._channel: Channel | None = None

    def _ask(self, method: str, arguments: object, named: object, limit: float) -> object:
        try:
            channel = self._channel or self._start()
            channel.send((method, arguments, named))
            if not _wait([channel.fileno(), self._control], limit):
                self._stop(signal.SIGABRT)
                hang = f"the worker hung: no answer to `{method}` in {limit:g} s (see --moe-timeout)"
                raise KernelFailure(hang, FailureKind.HANG)
            # A helper that the dead worker forked may hold the channel open.
            if not wait([channel.fileno()], 0):
                raise EOFError
            result, problem = channel.receive()
        except (EOFError, ConnectionError):
            cause, kind = self._cause_of_death()
            details = re.findall(REFUSAL, self._log.since(self._log_at_start), re.MULTILINE)[:1]
            raise KernelFailure(": ".join([f"the worker {cause} during `{method}`", *details]), kind) from None
        except BaseException:
            # An answer may still be on its way, and the next call would take it for its own.
            self.close()
            raise
        if problem:
            raise problem
        return result

    def warm_up(self) -> None:
        self._server.start()

    def take_output(self) -> str:
        return self._server.log.take() + self._log.take()

    def stop(self) -> None:
        if self._channel:
            self._stop(signal.SIGKILL)

    def close(self) -> None:
        self._signal_group(signal.SIGKILL)
        if self._channel:
            self._channel.close()
        if self._supervised:
            self._replies.close()
            self._control.close()
        self._supervised, self._channel, self.pid = False, None, None

    def _start(self) -> Channel:
        self._log_at_start = self._log.size
        if not self._supervised:
            self._control, theirs = socket.socketpair()
            self._replies, self._supervised = self._control.makefile("rb", buffering=0), True
            with theirs:
                self._server.fork_supervisor(theirs, self._log, self._preloads)
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        started = _wait([self._control], max(START_TIMEOUT, self._process.timeout))
        if not (line := started and self._replies.readline()):
            raise EOFError
        self.pid = int(line)
        self._channel.send((self._process.threads, self._process.emulated))
        return self._channel

    def _stop(self, first: signal.Signals) -> None:
        """SIGABRT makes the worker print where it is."""
        for number in (first, signal.SIGKILL):
            if self.pid and not wait([self._control], 0):
                with suppress(ProcessLookupError):
                    os.kill(self.pid, number)
                wait([self._control], 2)
        self._cause_of_death()

    def _cause_of_death(self) -> tuple[str, FailureKind]:
        """In words, and as a kind of failure. Only the signal decides that, and never what the worker printed."""
        line, by_us = b"", False
        if self.pid and (by_us := not wait([self._control], 5)):
            os.kill(self.pid, signal.SIGKILL)
        if self.pid:
            with suppress(ConnectionError):
                line = self._replies.readline()
        if not line:
            started = self.pid is not None
            self.close()
            if started:
                return "lost its supervisor", FailureKind.MACHINE
            needs = "" if self._process.launcher else ", which needs torch and numpy,"
            command = shlex.join([*self._process.launcher, self._process.python])
            kind = FailureKind.MACHINE if self._server.ended_by(FROM_OUTSIDE) else FailureKind.UNUSABLE
            return f"could not start under {command}{needs}", kind
        assert self._channel is not None
        self._channel.close()
        self._channel = self.pid = None
        code = int(line)
        cause = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return cause, FailureKind.MACHINE if -code in FROM_OUTSIDE and not by_us else FailureKind.CRASH


def _wait(sources: list[Any], seconds: float) -> bool:
    """Whether one became readable. A suspension must not use up the time, or it would look like a hang."""
    end = running_time() + seconds
    while (left := end - running_time()) > 0:
        if wait(sources, min(left, LONGEST_TICK)):
            return True
    return False


class InProcess(Worker):
    """Runs the kernel in this process, for debuggers and profilers. Exceptions keep their tracebacks."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._host = Host(process.threads, process.emulated)

    def _ask(self, method: str, arguments: Any, named: Any, limit: float) -> object:
        before = torch.get_num_threads()
        torch.set_num_threads(self._process.threads.count)
        try:
            return self._host.perform(method, arguments, named)
        finally:
            torch.set_num_threads(before)
            # Importing kt-kernel turns on flush-to-zero, which the reference and Hypothesis must not inherit.
            torch.set_flush_denormal(False)
            # Buffered C output would otherwise escape pytest's capture.
            ctypes.CDLL(None).fflush(None)

    def stop(self) -> None:
        self._host.unload()
