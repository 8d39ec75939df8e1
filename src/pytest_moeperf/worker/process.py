"""pytest's end of a worker."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil
import torch

from ..errors import KernelFailure
from .host import Host, Threads
from .transport import Channel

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


class Worker:
    """Starts a process when asked something, and forgets one that has died."""

    def __init__(self, python: str, threads: Threads, timeout: float, folder: Path | None = None) -> None:
        """With a `folder`, the process runs there and takes no import paths from our environment."""
        self._folder = folder
        self._python = python
        self._threads = threads
        self._timeout = timeout
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._read_up_to = 0
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self.pid: int | None = None

    def ask(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        limit = timeout or self._timeout
        try:
            channel = self._channel or self._start()
            channel.send((method, arguments))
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
        """Let the supervisor import torch while something else goes on."""
        if self._supervisor is None:
            self._start_supervisor()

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
        end = os.fstat(self._log.fileno()).st_size
        start, self._read_up_to = max(self._read_up_to, end - OUTPUT_LIMIT), end
        text = os.pread(self._log.fileno(), end - start, start).decode(errors="replace")
        return re.sub(OUR_PART_OF_A_DUMP, "", text)

    def replace(self) -> None:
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

    def _signal_group(self, which: signal.Signals) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, which)

    def _start(self) -> Channel:
        self.warm_up()
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        if not wait([self._control], START_TIMEOUT) or not (line := self._replies.readline()):
            raise EOFError
        self.pid = int(line)
        self._channel.send(self._threads)
        return self._channel

    def _start_supervisor(self) -> None:
        self._control, theirs = socket.socketpair()
        self._replies = self._control.makefile("rb", buffering=0)
        paths = sys.path if self._python == sys.executable else []
        threads = str(self._threads.count)
        with theirs:
            self._supervisor = subprocess.Popen(
                [self._python, "-c", BOOT, str(PACKAGE), str(theirs.fileno()), *paths],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for pytest, which then closes `control`.
                start_new_session=True,
                env={
                    **os.environ,
                    **({"PYTHONPATH": ""} if self._folder else {}),
                    "PYTHONUNBUFFERED": "1",
                    "OMP_NUM_THREADS": threads,
                    "OPENBLAS_NUM_THREADS": threads,
                },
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
                else f"could not start under {self._python}, which needs torch and numpy,"
            )
        assert self._channel is not None
        self._channel.close()
        self._channel = self.pid = None
        code = int(line)
        return f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"


class InProcess:
    """The same interface with no process, for debuggers and profilers. Exceptions keep their tracebacks."""

    pid = None

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._host = Host(threads)

    def ask(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads.count)
        try:
            return getattr(self._host, method)(*arguments)
        finally:
            torch.set_num_threads(before)
            # Importing kt-kernel turns on flush-to-zero, which the reference and Hypothesis must not inherit.
            torch.set_flush_denormal(False)
            # Buffered C output would otherwise escape pytest's capture.
            ctypes.CDLL(None).fflush(None)

    def warm_up(self) -> None:
        pass

    def private_memory(self) -> int:
        return 0

    def take_output(self) -> str:
        return ""

    def replace(self) -> None:
        self._host.unload()

    close = replace
    freeze = thaw = warm_up
