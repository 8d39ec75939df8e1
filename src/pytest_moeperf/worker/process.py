"""Our end of a worker, which is the process that runs a kernel."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import psutil
import torch

from ..errors import KernelFailure
from ..kernels.spec import Process
from .host import Host
from .transport import Channel

P = ParamSpec("P")
R = TypeVar("R")
PACKAGE = Path(__file__).parents[1]
# Loads this package, and nothing else of our environment, into any interpreter.
BOOT = """
import importlib.util, os, sys
package, control, *paths = sys.argv[1:]
sys.path[:] = paths or [path for path in sys.path if path]
spec = importlib.util.spec_from_file_location("pytest_moeperf", os.path.join(package, "__init__.py"))
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
from pytest_moeperf.worker.supervisor import main
main(int(control))
"""
OUTPUT_LIMIT = 20_000
START_TIMEOUT = 300
# faulthandler goes on through our own frames, and then lists every extension module.
OUR_PART_OF_A_DUMP = r'  File ".*/worker/host.py", .*\n(?:  File .*\n)*|\nExtension modules: .*\n?'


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
        """Let the supervisor import torch while something else goes on."""

    def freeze(self) -> None:
        self._signal_group(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal_group(signal.SIGCONT)

    def private_memory(self) -> int:
        if self.pid is None:
            return 0
        with suppress(psutil.Error):
            memory = psutil.Process(self.pid).memory_info()
            return int(memory.rss - getattr(memory, "shared", 0))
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

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._read_up_to = 0
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None

    def _ask(self, method: str, arguments: object, named: object, limit: float) -> object:
        try:
            channel = self._channel or self._start()
            channel.send((method, arguments, named))
            if not wait([channel.fileno(), self._control], limit):
                self._stop(signal.SIGABRT)
                raise KernelFailure(f"the worker hung: no answer to `{method}` in {limit:g} s (see --moe-timeout)")
            # A helper that the dead worker forked may hold the channel open.
            if not wait([channel.fileno()], 0):
                raise EOFError
            result, problem = channel.receive()
        except (EOFError, ConnectionError):
            raise KernelFailure(f"the worker {self._cause_of_death()} during `{method}`") from None
        except KeyboardInterrupt:
            self.close()
            raise
        if problem:
            raise KernelFailure(problem)
        return result

    def warm_up(self) -> None:
        if self._supervisor is None:
            self._start_supervisor()

    def take_output(self) -> str:
        end = os.fstat(self._log.fileno()).st_size
        start, self._read_up_to = max(self._read_up_to, end - OUTPUT_LIMIT), end
        text = os.pread(self._log.fileno(), end - start, start).decode(errors="replace")
        return re.sub(OUR_PART_OF_A_DUMP, "", text)

    def stop(self) -> None:
        if self._channel:
            self._stop(signal.SIGKILL)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        if self._supervisor:
            self._replies.close()
            self._control.close()
            if self.pid is None:
                self._supervisor.kill()
            self._supervisor.wait()
        self._supervisor = self._channel = self.pid = None

    def _start(self) -> Channel:
        self.warm_up()
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        if not wait([self._control], START_TIMEOUT) or not (line := self._replies.readline()):
            raise EOFError
        self.pid = int(line)
        self._channel.send(self._process.threads)
        return self._channel

    def _start_supervisor(self) -> None:
        self._control, theirs = socket.socketpair()
        self._replies = self._control.makefile("rb", buffering=0)
        process, threads = self._process, str(self._process.threads.count)
        paths = sys.path if process.python == sys.executable else []
        variables = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
        with theirs:
            self._supervisor = subprocess.Popen(
                [*process.launcher, process.python, "-c", BOOT, str(PACKAGE), str(theirs.fileno()), *paths],
                cwd=process.folder,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for pytest, which then closes `control`.
                start_new_session=True,
                env={**os.environ, **variables, **dict(process.environment)},
            )

    def _stop(self, first: signal.Signals) -> None:
        """SIGABRT makes the worker print where it is."""
        for each in (first, signal.SIGKILL):
            if self.pid and not wait([self._control], 0):
                with suppress(ProcessLookupError):
                    os.kill(self.pid, each)
                wait([self._control], 2)
        self._cause_of_death()

    def _cause_of_death(self) -> str:
        line = b""
        if self.pid and not wait([self._control], 5):
            os.kill(self.pid, signal.SIGKILL)
        if self.pid:
            with suppress(ConnectionError):
                line = self._replies.readline()
        if not line:
            started = self.pid is not None
            self._signal_group(signal.SIGKILL)
            self.pid = None
            self.close()
            return (
                "lost its supervisor"
                if started
                else f"could not start under {self._process.python}, which needs torch and numpy,"
            )
        assert self._channel is not None
        self._channel.close()
        self._channel = self.pid = None
        code = int(line)
        return f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"


class InProcess(Worker):
    """Runs the kernel in this process, for debuggers and profilers. Exceptions keep their tracebacks."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._host = Host(process.threads)

    def _ask(self, method: str, arguments: Any, named: Any, limit: float) -> object:
        before = torch.get_num_threads()
        torch.set_num_threads(self._process.threads.count)
        try:
            return getattr(self._host, method)(*arguments, **named)
        finally:
            torch.set_num_threads(before)
            # Importing kt-kernel turns on flush-to-zero, which the reference and Hypothesis must not inherit.
            torch.set_flush_denormal(False)
            # Buffered C output would otherwise escape pytest's capture.
            ctypes.CDLL(None).fflush(None)

    def stop(self) -> None:
        self._host.unload()
