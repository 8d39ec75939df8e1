"""Which machine a run came from."""

from collections.abc import Mapping

import psutil

from ..core import hardware, machine
from ..core.units import GIB

Machine = dict[str, str | int | bool | None]


def machine_facts() -> Machine:
    """Only what bears on speed and stays the same from run to run: no host name, and no current clock."""
    gpu = hardware.gpu()
    return {
        "cpu": str(hardware.cpu_info().get("brand_raw", "unknown")),
        "arch": str(hardware.cpu_info().get("arch_string_raw", "unknown")),
        "amx": hardware.why_unusable("amx") is None,
        "cores": psutil.cpu_count(logical=False) or psutil.cpu_count(),
        "usable_cores": machine.usable_cores(),
        "sockets": machine.sockets(),
        "cache_bytes": machine.last_level_cache(),
        "memory_gib": round(psutil.virtual_memory().total / GIB),
        "gpu": None if isinstance(gpu, str) else gpu.name,
    }


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return [f"{key}: {first[key]} -> {second[key]}" for key in first if key in second and first[key] != second[key]]
