"""Our end of a fork server, and the logs that its processes write to."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..emulation import amx
from ..emulation.building import preloading
from ..emulation.ptx.gpu import GPU
from ..kernels.spec import Process
from . import guarded_heap

PACKAGE = Path(__file__).parents[1]
# This loads our package, and nothing else of our environment, into any interpreter. Imports make no garbage to collect.
BOOT = """
import gc, importlib.util, os, sys
gc.disable()
package, requests, *paths = sys.argv[1:]
sys.path[:] = paths or [path for path in sys.path if path]
spec = importlib.util.spec_from_file_location("pytest_moeperf", os.path.join(package, "__init__.py"))
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
from pytest_moeperf.worker.supervisor import main
main(int(requests))
"""
# A few screens of a worker's last words are enough, and a chatty kernel writes megabytes.
OUTPUT_LIMIT = 20_000
# A launcher such as valgrind writes its report after the server has ended, which takes some seconds.
LAUNCHER_SECONDS = 30
# NVIDIA's containers have float32 products rounded to TF32, which no adapter declares.
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}
# faulthandler goes on through our own frames, and then lists every extension module.
OUR_PART_OF_A_DUMP = r'  File ".*/worker/host.py", .*\n(?:  File .*\n)*|\nExtension modules: .*\n?'


class Log:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._read_up_to = 0

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def since(self, start: int) -> str:
        end = self.size
        start = max(start, end - OUTPUT_LIMIT)
        return re.sub(OUR_PART_OF_A_DUMP, "", os.pread(self.file.fileno(), end - start, start).decode(errors="replace"))

    def take(self) -> str:
        """What was written since this was last asked."""
        start, self._read_up_to = self._read_up_to, self.size
        return self.since(start)


def _inherited() -> dict[str, str]:
    """The emulated GPU switches torch.compile off in our process, and a kernel for the CPU must still have it."""
    return {name: value for name, value in os.environ.items() if not (GPU.card and name == "TORCHDYNAMO_DISABLE")}


class ForkServer:
    """All the workers with one interpreter and environment come from one of these."""

    def __init__(self, process: Process) -> None:
        self.process, self.log = process, Log()
        self.status = 0
        """The exit status of a server, or of its launcher, that ended in failure."""
        self._server: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """This does not wait, so the server imports torch while something else goes on."""
        if self._server and self._server.poll() is None:
            return
        self.close()
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        process, threads = self.process, str(self.process.threads.count)
        paths = sys.path if process.python == sys.executable else []
        variables = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
        # A library that compiles looks for tools such as ninja, which pip puts beside the interpreter.
        variables["PATH"] = os.pathsep.join([str(Path(process.python).parent), os.environ.get("PATH", os.defpath)])
        variables |= NO_TF32
        if build := process.build:
            paths = [str(build), *paths]
            libraries = os.pathsep.join(filter(None, [str(build), os.environ.get("LD_LIBRARY_PATH")]))
            variables |= {"MOEPERF_BUILD": str(build), "LD_LIBRARY_PATH": libraries}
        if process.emulated == "amx" and isinstance(library := amx.built(), Path):
            variables |= amx.environment(library)
        variables = {**_inherited(), **variables, **dict(process.library_environment + process.environment)}
        if process.may_guard_malloc and isinstance(library := guarded_heap.built(), Path):
            variables |= preloading(library, variables)
        with theirs:
            self._server = subprocess.Popen(
                [*process.launcher, process.python, "-c", BOOT, str(PACKAGE), str(theirs.fileno()), *paths],
                cwd=process.folder,
                stdin=subprocess.DEVNULL,
                stdout=self.log.file,
                stderr=self.log.file,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is meant for us, and we then close the sockets.
                start_new_session=True,
                env=variables,
            )

    def fork_supervisor(self, control: socket.socket, log: Log, preloads: tuple[str, ...]) -> None:
        self.start()
        socket.send_fds(self._requests, [f" {' '.join(preloads)}".encode()], [control.fileno(), log.file.fileno()])

    def ended_by(self, signals: Collection[int]) -> bool:
        with suppress(subprocess.TimeoutExpired):
            return self._server is not None and -self._server.wait(1) in signals
        return False

    def close(self) -> None:
        """The supervisors that it has forked go on until their own sockets close."""
        if self._server:
            self._requests.close()
            # The server now ends by itself, after which a launcher may have a report to write.
            with suppress(subprocess.TimeoutExpired):
                self.status = self._server.wait(LAUNCHER_SECONDS if self.process.launcher else 0) or self.status
            self._server.kill()
            self._server.wait()
        self._server = None
