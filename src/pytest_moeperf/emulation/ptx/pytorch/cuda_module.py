"""What `torch.cuda` says and does on the emulated GPU."""

import os
import re
import uuid
from collections.abc import Callable
from functools import cache, partial
from time import perf_counter
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch

from ..cards import REGISTERS, USUAL_SHARED_BYTES, Card
from ..gpu import GPU
from ..translation.program import LANES
from ..translation.syntax import MOST_THREADS
from .device import TORCH, allocated_bytes, peak_bytes, reset_peak

# Libraries choose instructions by this, and the PTX of this release is known.
CUDA_VERSION = "13.0"


class Event:
    """Each launch ends before the next one starts, so there is never anything to wait for."""

    cuda_event = 0

    def __init__(self, *_: object, **__: object) -> None:
        self._time = perf_counter()

    def record(self, stream: object = None) -> None:
        self._time = perf_counter()

    def elapsed_time(self, end_event: Self) -> float:
        """These are the milliseconds that the emulator took."""
        return 1000 * (end_event._time - self._time)

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream(torch.Stream):
    cuda_stream = priority = 0

    def __new__(cls, *_: object, **__: object) -> Self:
        return super().__new__(cls, "cuda")

    def wait_event(self, event: object) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record()
        return event


def _properties(card: Card) -> SimpleNamespace:
    return SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        uuid=uuid.UUID(int=0),
        total_memory=card.memory_bytes,
        L2_cache_size=card.l2_bytes,
        multi_processor_count=card.multiprocessors,
        shared_memory_per_block=USUAL_SHARED_BYTES,
        shared_memory_per_block_optin=card.shared_bytes,
        shared_memory_per_multiprocessor=card.shared_bytes + 1024,
        regs_per_multiprocessor=REGISTERS,
        max_threads_per_block=MOST_THREADS,
        max_threads_per_multi_processor=card.resident_threads,
        warp_size=LANES,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def _answering(answer: object) -> Callable[..., object]:
    return lambda *_, **__: answer


def _refuse(name: str, *_: object, **__: object) -> NoReturn:
    raise GPU.lacks(f"the emulator does not know torch's {name}")


@cache
def _replace_the_driver() -> None:
    """torch.cuda calls functions of `torch._C`, which a CPU build lacks and a CUDA build gives to the driver."""
    for name in re.findall(r"^def (_cuda_\w+)", (TORCH / "_C" / "__init__.pyi").read_text(), re.MULTILINE):
        setattr(torch._C, name, partial(_refuse, name))
    answers: dict[str, object] = {"getDeviceCount": 1, "isInBadFork": False, "isCurrentStreamCapturing": False}
    answers |= dict.fromkeys(("getDevice", "exchangeDevice", "maybeExchangeDevice", "getCurrentRawStream"), 0)
    answers |= dict.fromkeys(("setDevice", "setStream", "synchronize", "sleep", "emptyCache", "ipc_collect"))
    answers["clearCublasWorkspaces"] = None
    for name, answer in answers.items():
        setattr(torch._C, f"_cuda_{name}", _answering(answer))
    stream = Stream()
    members = {
        "_initialized": True,
        "default_generators": (torch.default_generator,),
        "is_available": _answering(True),
        "device_count": _answering(1),
        "Event": Event,
        "Stream": Stream,
        "ExternalStream": Stream,
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), _answering(0)),
        **dict.fromkeys(("current_stream", "default_stream"), _answering(stream)),
        **dict.fromkeys(("is_current_stream_capturing", "_is_in_bad_fork"), _answering(False)),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), allocated_bytes),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), peak_bytes),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), reset_peak),
    }
    vars(torch.cuda).update(members)
    torch.cuda.CUDAGraph.__new__ = partial(_refuse, "CUDAGraph")  # type: ignore[method-assign]
    # A CUDA build's profiler would start the real runtime, and no build's would see a launch.
    torch.autograd.profiler._prepare_profiler = partial(_refuse, "profiler")  # type: ignore[attr-defined]
    vars(torch.cuda.nvtx).update(dict.fromkeys(("range_push", "range_pop", "mark"), _answering(0)))
    torch.version.cuda = torch.version.cuda or CUDA_VERSION
    # torch.compile would tune its kernels by their times, so its functions run as they are written.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"


def report_card(card: Card) -> None:
    _replace_the_driver()
    members = {
        "get_device_properties": _answering(_properties(card)),
        "get_arch_list": _answering(["sm_{}{}".format(*card.capability)]),
        "mem_get_info": lambda device=None: (card.memory_bytes - allocated_bytes(), card.memory_bytes),
    }
    vars(torch.cuda).update(members)
