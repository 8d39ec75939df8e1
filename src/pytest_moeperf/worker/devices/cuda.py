"""An NVIDIA GPU, timed by a pair of events around each call."""

import statistics
from dataclasses import replace

import torch
from torch import Tensor

from ...core.hardware import cuda_driver_version
from ...core.row import DeviceState
from ...core.units import GIB
from ...kernels.base import Call
from .base import Device, Gpu, Monitor, Peak

# These are GPU clock cycles, and come to about 0.1 ms and 30 ms.
SHORTEST_HOLD, LONGEST_HOLD = 200_000, 50_000_000
FLOOR_SAMPLES = 25
FIRST_WITH_FP8 = (8, 9)
# These are NVML's bits, less those for an idle GPU and for clocks that the user chose.
THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}


def why_torch_has_no_gpu(version: str, built_for: str | None, driver: tuple[int, int] | None) -> str:
    """A driver runs programs that were built for any CUDA up to its own major version."""
    if built_for is None:
        return f"torch {version} cannot use the GPU; give --moe-python an interpreter whose torch can"
    if driver and driver[0] < int(built_for.partition(".")[0]):
        need = f"torch {version} needs a driver for CUDA {built_for}, and this one is for {driver[0]}.{driver[1]}"
        return f"{need}; update the NVIDIA driver, or install a torch that was built for CUDA {driver[0]}"
    return f"torch {version} is built for CUDA {built_for}, but finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"


class Cuda(Device):
    name = "cuda"
    markers = ("cuda", "sm100")
    timer = "cuda_events"
    overhead = GIB
    is_gpu = True

    _evictor: Tensor | None = None
    _hold = SHORTEST_HOLD
    # This becomes False for a call that waits for the device itself, since no hold can outlast that.
    _hides_launches = True

    @classmethod
    def monitor(cls, gpu: Gpu | None) -> Monitor:
        assert gpu is not None
        return ClockMonitor(gpu.uuid)

    def probe(self) -> Gpu | str:
        if not torch.cuda.is_available():
            return why_torch_has_no_gpu(str(torch.__version__), torch.version.cuda, cuda_driver_version())
        torch.set_float32_matmul_precision("highest")
        properties = torch.cuda.get_device_properties(0)
        free, total = torch.cuda.mem_get_info()
        return Gpu(properties.name, f"GPU-{properties.uuid}", free + torch.cuda.memory_reserved(), total)

    def time(self, call: Call, cold: bool) -> tuple[float, object]:
        if cold and self._evictor is None:
            self._evictor = torch.zeros(2 * torch.cuda.get_device_properties(0).L2_cache_size // 4, device="cuda")
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        return self._time(call, start, end, self._evictor if cold else None)

    def peak(self, kind: Peak, cache: int) -> float:
        if kind != "fp8":
            return super().peak(kind, cache)
        if torch.cuda.get_device_capability() < FIRST_WITH_FP8:
            return 0
        _, rows, width = self.peak_sizes(cache)
        left, right = (torch.ones(n, width, device=self.name).to(torch.float8_e4m3fn) for n in (rows, width))
        one = torch.ones((), device=self.name)
        seconds = self._best(lambda: torch._scaled_mm(left, right.T, one, one, out_dtype=torch.bfloat16))
        return 2 * rows * width * width / seconds

    def peak_sizes(self, cache: int) -> tuple[int, int, int]:
        return GIB, 8192, 8192

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def reset(self) -> None:
        self._evictor, self._hold, self._hides_launches = None, SHORTEST_HOLD, True
        torch.cuda.empty_cache()

    def state(self) -> DeviceState:
        # A new timer holds the stream even if this one has given that up.
        timer = Cuda()
        floor = statistics.median(timer.time(lambda: None, cold=False)[0] for _ in range(FLOOR_SAMPLES))
        return DeviceState(launches_hidden=self._hides_launches, timer_floor_seconds=floor)

    def _time(
        self, call: Call, start: torch.cuda.Event, end: torch.cuda.Event, evictor: Tensor | None
    ) -> tuple[float, object]:
        """The stream is held until the whole call is queued, which hides the gaps between its launches."""
        while True:
            if evictor is not None:
                # Reading evicts as well as writing does, and leaves no dirty lines for the kernel to write back.
                evictor.sum()
            if self._hides_launches:
                torch.cuda._sleep(self._hold)
            start.record()
            result = call()
            end.record()
            started_early = start.query()
            end.synchronize()
            if not (started_early and self._hides_launches):
                self._hold = max(self._hold * 15 // 16, SHORTEST_HOLD)
                return float(start.elapsed_time(end)) / 1e3, result
            self._hides_launches = self._hold < LONGEST_HOLD
            self._hold *= 4


class ClockMonitor(Monitor):
    """The GPU's clocks and throttling. They are only read, never set."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._readings: list[tuple[int, int, int]] = []
        self._driver: str | None = None
        self._problem: str | None = None

    def read(self) -> None:
        # Workers import this module too, under interpreters that may lack the library.
        import pynvml

        try:
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            self._driver = pynvml.nvmlSystemGetDriverVersion()
            sm, memory = (
                pynvml.nvmlDeviceGetClockInfo(handle, k) for k in (pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM)
            )
            self._readings.append((sm, memory, pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)))
        except pynvml.NVMLError as error:
            # MIG slices and some containers hide these. The time is still good, and the row says what is missing.
            self._problem = str(error)

    def state(self, reported: DeviceState) -> DeviceState:
        if not self._readings:
            return replace(reported, driver=self._driver, clocks_unavailable=self._problem)
        sm, memory, reasons = zip(*self._readings, strict=True)
        return replace(
            reported,
            driver=self._driver,
            sm_clock_mhz=statistics.median(sm),
            memory_clock_mhz=statistics.median(memory),
            throttled=sorted({name for bit, name in THROTTLES.items() if any(bit & reason for reason in reasons)}),
        )
