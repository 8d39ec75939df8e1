"""Running pytest in a process of its own, with a plugin that brings back what the caller wants to know."""

import gc
import os
import pickle
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import TypeVar

import pytest

from ..core.errors import BadInput
from ..core.signals import interrupt_with_parent
from ..emulation.ptx.cards import Card
from ..emulation.ptx.gpu import GPU
from ..emulation.ptx.start import pretend
from ..measure.pool import WorkerPool
from ..worker.fork_server import Log

Plugin = TypeVar("Plugin")
FORK = get_context("fork")
# A command reports for itself, and leaves pytest's record of the last run alone.
QUIET = ("-qq", "--no-header", "--no-summary", "-p", "no:lfplugin", "-p", "no:nfplugin")
# The command has imported the plugin already.
NO_REWRITE_WARNING = ("-W", "ignore::pytest.PytestAssertRewriteWarning")


@dataclass
class _Surroundings:
    """What an adapter needs in order to be imported. pytest's settings and a conftest.py may add to it."""

    import_paths: list[str] = field(default_factory=lambda: list(sys.path))
    variables: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    gpu: Card | None = field(default_factory=lambda: GPU.card)
    """The emulated one, about which a module may ask."""

    def adopt(self) -> None:
        sys.path[:] = self.import_paths
        pytests_own = {name: value for name, value in os.environ.items() if name.startswith("PYTEST_")}
        os.environ.clear()
        os.environ.update({name: value for name, value in self.variables.items() if not name.startswith("PYTEST_")})
        os.environ.update(pytests_own)
        if self.gpu:
            pretend(self.gpu)


class PytestRunner:
    """Each run is forked from a copy of the command, which spares it importing torch.

    Make it before the command computes anything, since OpenMP's threads do not survive a fork.
    """

    def __init__(self) -> None:
        self._log = Log()
        self._connection, theirs = FORK.Pipe()
        self._server = FORK.Process(target=self._serve, args=(theirs,))
        self._server.start()
        theirs.close()
        # Ctrl-C is meant for the command, which then ends the run.
        assert self._server.pid is not None
        self._group = self._server.pid
        os.setpgid(self._group, self._group)

    def run(self, arguments: Sequence[str], plugin: Plugin, pool: WorkerPool) -> Plugin:
        """Returns the plugin as the run left it. pytest's output is shown only if it could not do its work."""
        # The run has workers of its own, which need the memory and the GPU.
        pool.stop_workers()
        self._log.take()
        self._connection.send((arguments, _Surroundings(), pickle.dumps(plugin)))
        while not self._connection.poll(1):
            pool.progress("running pytest")
        reply = self._connection.recv()
        if isinstance(reply, int):
            raise self._failure(f"pytest's process ended early, with status {reply}")
        status, surroundings, pickled = reply
        self._connection.recv()
        if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
            raise self._failure("pytest refused its arguments or its configuration")
        surroundings.adopt()
        finished: Plugin = pickle.loads(pickled)
        return finished

    def close(self) -> None:
        """A run that is still going is interrupted, and tears its fixtures down. Another Ctrl-C cuts that short."""
        self._connection.close()
        self._server.terminate()
        try:
            self._server.join()
        except KeyboardInterrupt:
            os.killpg(self._group, signal.SIGKILL)
            raise

    def _failure(self, message: str) -> BadInput:
        print(self._log.take().strip(), file=sys.stderr)
        return BadInput(message)

    def _serve(self, connection: Connection) -> None:
        """Each run's own reply, if it gave one, is followed by the exit code of its process."""
        with suppress(KeyboardInterrupt, EOFError, ConnectionError):
            self._connection.close()
            interrupt_with_parent()
            for descriptor in (1, 2):
                os.dup2(self._log.file.fileno(), descriptor)
            sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
            sys.dont_write_bytecode = True
            # A garbage collection in a run would copy every page.
            gc.freeze()
            while True:
                process = FORK.Process(target=_run_pytest, args=(connection, *connection.recv()))
                process.start()
                try:
                    process.join()
                finally:
                    process.terminate()
                connection.send(process.exitcode)


class _SurroundingsOfTheTests:
    """pytest takes its import paths away again when it ends."""

    def __init__(self) -> None:
        self.surroundings = _Surroundings()

    def pytest_collection_finish(self) -> None:
        self.surroundings = _Surroundings()


def _run_pytest(connection: Connection, arguments: Sequence[str], surroundings: _Surroundings, pickled: bytes) -> None:
    interrupt_with_parent()
    surroundings.adopt()
    # The command may itself run under xdist, and pytest-benchmark would then turn itself off.
    os.environ.pop("PYTEST_XDIST_WORKER", None)
    plugin, tests = pickle.loads(pickled), _SurroundingsOfTheTests()
    status = pytest.main([*QUIET, *NO_REWRITE_WARNING, *arguments], plugins=[plugin, tests])
    connection.send((int(status), tests.surroundings, pickle.dumps(plugin)))
