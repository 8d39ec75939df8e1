"""The emulator of PTX against what others wrote. A test that takes `launch` also runs on a GPU, where there is one."""

import ctypes
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache

import pytest
import torch

from pytest_moeperf.core.hardware import gpu
from pytest_moeperf.emulation.ptx.cards import CARDS
from pytest_moeperf.emulation.ptx.gpu import GPU
from pytest_moeperf.ptx import L40S, Compiler, PtxKernel, pretend


def on_the_emulator(ptx, name, blocks, threads, **tensors):
    arguments = [tensor.data_ptr().to_bytes(8, "little") for tensor in tensors.values()]
    PtxKernel(ptx, L40S, name).launch((blocks, 1, 1), (threads, 1, 1), 0, arguments, tensors)


def on_the_gpu(ptx, name, blocks, threads, **tensors):
    """The driver compiles PTX itself, so this needs no torch that was built for CUDA."""
    if (gpu().capability < (9, 0) and ".target sm_90" in ptx) or gpu().capability < L40S.capability:
        pytest.skip("this GPU is older than the instructions")
    driver = ctypes.CDLL("libcuda.so.1")

    def call(function, *arguments):
        assert getattr(driver, function)(*arguments) == 0, function

    context, module, kernel, places = c_void_p(), c_void_p(), c_void_p(), [c_uint64() for _ in tensors]
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", byref(module), ptx.encode())
    call("cuModuleGetFunction", byref(kernel), module, name.encode())
    for place, tensor in zip(places, tensors.values(), strict=True):
        call("cuMemAlloc_v2", byref(place), c_size_t(tensor.nbytes))
        call("cuMemcpyHtoD_v2", place, c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes))
    arguments = (c_void_p * len(places))(*map(ctypes.addressof, places))
    call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, None, arguments, None)
    for place, tensor in zip(places, tensors.values(), strict=True):
        call("cuMemcpyDtoH_v2", c_void_p(tensor.data_ptr()), place, c_size_t(tensor.nbytes))
        call("cuMemFree_v2", place)


@pytest.fixture(params=[on_the_emulator, pytest.param(on_the_gpu, marks=pytest.mark.cuda)], ids=["emulator", "gpu"])
def launch(request):
    return request.param


@pytest.fixture
def emulate():
    """For programs that are wrong on purpose, of which a GPU promises nothing."""
    return on_the_emulator


@pytest.fixture(scope="session")
def compiled():
    return cache(Compiler(L40S, ["-std=c++17", "-fmad=false"]).ptx)


@pytest.fixture(autouse=True)
def forget_errors():
    """A fault that a test has expected would be raised again in a later test."""
    yield
    with suppress(Exception):
        GPU.synchronize()


@pytest.fixture
def use_gpu():
    """Takes `h100`, `b200` or `l40s`, and makes that `device="cuda"`: the real one, or without any the emulated one."""

    def use(name, only_emulated=False):
        if isinstance(gpu(), str):
            pretend(CARDS[name])
        elif only_emulated or gpu().capability != CARDS[name].capability or not torch.cuda.is_available():
            pytest.skip("a process has either the real GPU or an emulated one")

    return use
