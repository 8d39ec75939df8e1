"""Giving this process an emulated GPU."""

import os
from importlib.util import find_spec
from unittest.mock import patch

from ...core.errors import NotEmulated
from .cards import Card
from .cuda_cpp.extensions import compile_for_the_emulator
from .gpu import GPU
from .prebuilt import refuse_compiled_code
from .pytorch.cuda_module import report_card
from .pytorch.device import start_device


def pretend(card: Card) -> None:
    """Takes a GPU, and makes it this process's `device="cuda"`, on which Triton and CUDA C++ launch their kernels.

    That lasts for the life of the process, or until it is given another GPU. It returns nothing.
    """
    if GPU.card == card:
        return
    try:
        start_device()
        report_card(card)
        compile_for_the_emulator()
        refuse_compiled_code()
        if find_spec("triton"):
            _start_triton(card)
    except (ImportError, AttributeError, OSError, RuntimeError, TypeError) as error:
        raise NotEmulated(f"the GPU cannot be set up with this torch and Triton: {error!r}") from error
    GPU.card = card


def _start_triton(card: Card) -> None:
    # Triton's interpreter would bypass the emulator. Other processes keep the variable, for kernels on the CPU.
    with patch.dict(os.environ, TRITON_INTERPRET="0"):
        from triton import JITFunction, knobs, language

        from .triton_backend.driver import use_triton_driver
        from .triton_backend.tuning import tune_by_choice

        knobs.runtime.interpret = False
    if not isinstance(language.cdiv, JITFunction):
        raise NotEmulated("Triton was imported with TRITON_INTERPRET before the GPU was set up; unset that variable")

    use_triton_driver(card)
    tune_by_choice()
