"""Where a build of ggml lies, and its quantizer."""

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

FOLDER_VARIABLE = "MOEPERF_GGML"
BASE = "libggml-base.so"
# This is where llama.cpp's own instructions put a build.
LLAMA_CPP = Path("build/bin")


def places() -> list[Path]:
    """Returns the folders that are searched for ggml.

    A relative path starts at the worker's folder, so each commit of a comparison finds its own build.
    """
    given = os.environ.get("MOEPERF_BUILD") or os.environ.get(FOLDER_VARIABLE)
    if given:
        return [Path(given).expanduser() / folder for folder in ("", "bin")]
    return [Path(sys.prefix, "lib"), LLAMA_CPP]


def folder() -> Path:
    """Returns the first of the `places` that has ggml's libraries, or else the first of all."""
    searched = places()
    return next((place for place in searched if (place / BASE).exists()), searched[0]).absolute()


@cache
def quantizer() -> Callable[..., int] | None:
    """Returns `ggml_quantize_chunk`, or None if there is no build.

    That takes the type, the values, the result, a first value, the rows, the columns and each column's importance.
    """
    if not (file := folder() / BASE).exists():
        return None
    signature = ctypes.CFUNCTYPE(c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)
    return signature(("ggml_quantize_chunk", ctypes.CDLL(str(file))))
