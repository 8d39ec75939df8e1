"""Skipping the tests of emulated tiles where those cannot be had, or are not needed."""

import pytest

from pytest_moeperf.core.hardware import why_unusable
from pytest_moeperf.emulation import amx


def tile_emulator():
    if why_unusable("amx") is None:
        pytest.skip("this CPU has tiles, so nothing is emulated")
    if isinstance(library := amx.built(), str):
        pytest.skip(library)
    return library


def variables_for_cpuid():
    """With these a process is told of tiles, and has them emulated."""
    library = tile_emulator()
    if reason := amx.why_no_cpuid():
        pytest.skip(reason)
    return amx.environment(library)
