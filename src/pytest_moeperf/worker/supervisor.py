"""The processes between us and a worker.

A fork server imports torch once, which makes a new worker cheap. For each worker it forks a supervisor. That runs no
kernel code, so it is always awake to report how the worker died, and to kill the worker when we go away.
"""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import torch

from ..core.errors import CouldNotRun, FailureKind, KernelFailure, NotEmulated, exhaustion
from .host import Host
from .transport import Channel

# A request is a few names of modules, so this never cuts one short.
REQUEST_BYTES = 1 << 16
# These files raise when torch or Triton finds no GPU.
ASKING_FOR_A_GPU = ("/torch/cuda/__init__.py", "/triton/runtime/driver.py")


def main(descriptor: int) -> None:
    # Each worker is thus spared importing the built-in adapters.
    importlib.import_module("..kernels.registry", __package__)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _be_server(socket.socket(fileno=descriptor))


def _be_server(requests: socket.socket, preloads: bytes = b"") -> None:
    """A request that names modules goes on to a server of its own, so that they reach no other library's workers."""
    for name in preloads.decode().split():
        # The worker meets the same error, and reports it.
        with suppress(Exception):
            importlib.import_module(name)
    # A garbage collection in a worker would copy every page.
    gc.freeze()
    gc.enable()
    branches: dict[bytes, socket.socket] = {}

    def fork(become: Callable[[], None]) -> None:
        if os.fork() == 0:
            for inherited in (requests, *branches.values()):
                inherited.close()
            become()

    with suppress(ConnectionError):
        while (request := socket.recv_fds(requests, REQUEST_BYTES, 2))[1]:
            modules, descriptors = request[0].strip(), request[1]
            if modules and modules not in branches:
                branches[modules], theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    fork(partial(_be_branch, theirs, modules, descriptors))
            if modules:
                with suppress(ConnectionError):
                    socket.send_fds(branches[modules], [b" "], descriptors)
            else:
                fork(partial(_be_supervisor, *descriptors))
            for descriptor in descriptors:
                os.close(descriptor)
    # Tearing torch down takes a second, and there is nothing to save.
    os._exit(0)


def _be_branch(requests: socket.socket, preloads: bytes, inherited: list[int]) -> None:
    for descriptor in inherited:
        os.close(descriptor)
    _be_server(requests, preloads)


def _be_supervisor(control_descriptor: int, log: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream in (1, 2):
        os.dup2(log, stream)
    control = socket.socket(fileno=control_descriptor)
    with suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            _supervise(control, socket.socket(fileno=descriptors[0]))
    os._exit(0)


def _supervise(control: socket.socket, endpoint: socket.socket) -> None:
    worker = multiprocessing.get_context("fork").Process(target=_serve, args=(control, endpoint))
    worker.start()
    endpoint.close()
    assert worker.pid is not None
    try:
        # A group of its own, so that compilers and other helpers die with it.
        os.setpgid(worker.pid, worker.pid)
        control.sendall(b"%d\n" % worker.pid)
        # pytest says nothing while a worker lives, so `control` only wakes us by closing.
        while worker.is_alive() and not wait([control, worker.sentinel], timeout=1):
            pass
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.join()
    control.sendall(b"%d\n" % (worker.exitcode or 0))


def _serve(control: socket.socket, endpoint: socket.socket) -> None:
    control.close()
    faulthandler.enable()
    channel = Channel(endpoint)
    with suppress(EOFError, ConnectionError):
        host = Host(*channel.receive())
        host.prepare_process()
        while True:
            request = channel.receive()
            with host.time_sharing or nullcontext():
                reply = answer(host, *request)
            channel.send(reply)
            del request, reply


def answer(
    host: Host, method: str, arguments: tuple[object, ...], named: dict[str, object]
) -> tuple[object, Exception | None]:
    """The result, or what went wrong."""
    try:
        return host.perform(method, arguments, named), None
    except NotEmulated as error:
        return None, NotEmulated(str(error))
    except CouldNotRun as error:
        return None, CouldNotRun(str(error))
    except KernelFailure as failure:
        return None, KernelFailure(str(failure), failure.kind)
    except Exception as error:
        if lack := exhaustion(error):
            return None, KernelFailure(lack, FailureKind.MACHINE)
        # Neither our own frames nor those of Python's import system say where the mistake is.
        not_theirs = (str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<frozen importlib")
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(not_theirs)
        ]
        summary = "".join(traceback.format_exception_only(error)).strip()
        message = f"the adapter raised {summary}\n{''.join(traceback.format_list(frames))}".rstrip()
        if frames and frames[-1].filename.endswith(ASKING_FOR_A_GPU) and not torch.cuda.is_available():
            remedy = 'give as_kernel or its adapter hardware=Needs("cuda")'
            return None, KernelFailure(f"it asks for a GPU, but runs on the CPU; {remedy}", FailureKind.UNUSABLE)
        # A library that is opened only when it is first needed may be missing or broken just as well.
        kind = FailureKind.UNUSABLE if isinstance(error, ImportError | OSError) else FailureKind.EXCEPTION
        return None, KernelFailure(message, kind)
