"""Giving pytest's own process the emulated GPU, if the option asks for one. Every pytest run imports this."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pytest

from ..core.errors import BadInput, NotEmulated, cannot_emulate
from ..core.imports import importing_torch
from ..core.report import COULD_NOT_TELL
from ..measure.options import SEED
from . import options


def _has_started(config: pytest.Config) -> bool:
    wanted = options.emulated(config)
    if not wanted:
        return False
    from ..emulation.ptx.choice import card_to_emulate

    card = card_to_emulate(wanted)
    if card:
        with importing_torch():
            from ..emulation.ptx.start import pretend

        pretend(card)
    return card is not None


@contextmanager
def gpu_for_conftests(config: pytest.Config) -> Iterator[None]:
    """A conftest.py may ask about the GPU as it is imported."""
    try:
        if not config.known_args_namespace.help:
            _has_started(config)
    except (BadInput, NotEmulated):
        # `start_gpu` ends the run with the reason, which says more than how a conftest.py fares without a GPU.
        with suppress(Exception):
            yield
    else:
        yield


def start_gpu(config: pytest.Config) -> None:
    try:
        if not _has_started(config):
            return
        seed = options.values_of(config).one(SEED)
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    except NotEmulated as gap:
        # Without the GPU, tests would fail or skip themselves for reasons that are not their kernels'.
        pytest.exit(cannot_emulate("cuda", gap), COULD_NOT_TELL)
    from .emulated_gpu import EmulatedGpuTests

    config.pluginmanager.register(EmulatedGpuTests(options.emulated(config), seed))
