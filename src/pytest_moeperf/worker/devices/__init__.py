"""The devices that kernels run on, one to a file."""

from ...core.hardware import Needs
from .base import Device
from .cpu import Cpu
from .cuda import Cuda

DEVICES: dict[str, type[Device]] = {device.name: device for device in (Cpu, Cuda)}


def device_for(needs: Needs | None) -> type[Device]:
    marker = needs.marker if needs else None
    return next(device for device in DEVICES.values() if marker in device.markers)
