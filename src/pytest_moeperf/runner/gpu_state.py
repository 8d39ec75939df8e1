"""The card's clocks and throttling while a kernel is timed. They are only read, never set."""

import statistics
from typing import Any

import pynvml

# NVML's bits, less those for an idle card and for clocks that the user chose.
THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}


class GpuState:
    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._readings: list[tuple[int, int, int]] = []
        self._driver: str | None = None
        self._problem: str | None = None

    def read(self) -> None:
        try:
            pynvml.nvmlInit()
            card = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            self._driver = pynvml.nvmlSystemGetDriverVersion()
            sm, memory = (
                pynvml.nvmlDeviceGetClockInfo(card, kind) for kind in (pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM)
            )
            self._readings.append((sm, memory, pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)))
        except pynvml.NVMLError as error:
            # MIG slices and some containers hide these. The time is still good, and the row says what is missing.
            self._problem = str(error)

    def facts(self) -> dict[str, Any]:
        if not self._readings:
            return {"driver": self._driver, "clocks_unavailable": self._problem}
        sm, memory, reasons = zip(*self._readings, strict=True)
        return {
            "driver": self._driver,
            "sm_clock_mhz": statistics.median(sm),
            "memory_clock_mhz": statistics.median(memory),
            "throttled": sorted({name for bit, name in THROTTLES.items() if any(bit & each for each in reasons)}),
        }
