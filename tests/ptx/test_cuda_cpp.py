"""CUDA C++ that is loaded as a user loads it: its runtime calls, its mistakes, and what the emulator cannot run."""

import ctypes
import importlib
from pathlib import Path

import pytest
import torch

from pytest_moeperf import KernelFailure, ptx
from pytest_moeperf.core.hardware import gpu
from pytest_moeperf.emulation.ptx.first_error import first_error, raising_the_first_error
from pytest_moeperf.emulation.ptx.gpu import GPU
from pytest_moeperf.emulation.ptx.tensor_map import encode_tiled


@pytest.fixture
def extension(use_gpu, tmp_path, monkeypatch):
    use_gpu("h100", only_emulated=True)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    yield importlib.import_module("torch.utils.cpp_extension")
    assert not (tmp_path / "extensions").exists(), "a build for the emulator must not be found on a GPU"


@pytest.fixture
def calls(extension):
    flags = ["-DADDED=100", "-gencode", "arch=compute_80,code=sm_80", "-gencode=arch=compute_100a,code=sm_100a"]
    source = str(Path(__file__).with_name("runtime_calls.cu"))
    path = extension.load("calls", [source], extra_cuda_cflags=flags, extra_ldflags=["-lcuda"], is_python_module=False)
    return ctypes.CDLL(path)


def run(function, *arguments):
    out = torch.zeros(4, dtype=torch.int32, device="cuda")
    function(ctypes.c_void_p(out.data_ptr()), *arguments)
    GPU.synchronize()
    return out.tolist()


def test_memory_is_allocated_set_copied_and_freed(calls):
    allocated = torch.cuda.memory_allocated()
    assert run(calls.copies) == [100, 107, 114, 121]
    assert torch.cuda.memory_allocated() <= allocated


def test_kernels_and_host_code_share_their_variables(calls):
    assert run(calls.variables) == [145, 5, 7, ptx.H100.multiprocessors]


def test_a_struct_of_arguments_is_read_through_its_address(calls):
    assert run(calls.grid_constant) == [4, 3, 2, 1]


def test_a_kernel_has_all_the_shared_memory_that_it_does_not_declare(calls):
    assert run(calls.full_shared_memory)[0] == 1


def test_a_tensor_map_is_made_through_the_entry_point_of_the_driver(calls):
    tensor, made = torch.empty(8, 64, dtype=torch.int32, device="cuda"), ctypes.create_string_buffer(128)
    assert calls.tensor_map(ctypes.c_void_p(tensor.data_ptr()), 32, made) == 0
    assert made.raw == encode_tiled(3, 2, tensor.data_ptr(), [64, 8], [256], [32, 4], [1, 1], 0, 3, 0, 0)
    assert calls.tensor_map(ctypes.c_void_p(tensor.data_ptr()), 64, made) != 0


MISTAKES = [
    r"offset 16 of a tensor, which has 16 bytes\n.*runtime_calls.cu:16",
    "cudaMemset of 17 bytes is outside",
    "cudaMemcpy of 20 bytes is outside",
    "cudaMemcpy of 4 bytes is outside",
    "offset 4 of `passed_on`",
    "asks for 16385 bytes of shared memory, and the kernel's .* is 16384",
    r"1024 threads of \d+ registers",
    "an access of 4 bytes is outside",
    "already freed",
]


@pytest.mark.parametrize("which", range(len(MISTAKES)))
def test_a_mistake_is_a_status_and_fails_even_if_that_is_ignored(calls, which):
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    assert calls.mistake(ctypes.c_void_p(out.data_ptr()), which) != 0
    with pytest.raises(KernelFailure, match=MISTAKES[which]):
        GPU.synchronize()


def test_an_unknown_function_is_a_gap_even_for_code_that_aborts_at_an_error(calls):
    with pytest.raises(ptx.NotEmulated, match="the function cudaGraphCreate"):
        run(calls.graph)


BINDING = """#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>
#include <pybind11/pybind11.h>
void launch(int *out, int value, cudaStream_t stream);
void fill(size_t out) {
    c10::cuda::CUDAGuard guard(0);
    launch((int *)out, at::cuda::getCurrentDeviceProperties()->major, at::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
}
void blas() { at::cuda::getCurrentCUDABlasHandle(); }"""
KERNEL = """__global__ void fill(int *out, int value) { out[threadIdx.x] = value; }
void launch(int *out, int value, cudaStream_t stream) { fill<<<1, 2, 0, stream>>>(out, value); }"""
# Leaving out torch/extension.h saves more than a minute.
LIGHT = {"no_implicit_headers": True, "with_pytorch_error_handling": False}


def test_load_inline_binds_functions_that_use_the_streams_and_checks_of_torch(extension):
    module = extension.load_inline("filling", BINDING, KERNEL, functions=["fill", "blas"], **LIGHT)
    out = torch.zeros(3, dtype=torch.int32, device="cuda")
    module.fill(out.data_ptr())
    assert out.tolist() == [9, 9, 0]
    with pytest.raises(RuntimeError, match="getCurrentCUDABlasHandle"):
        module.blas()
    with pytest.raises(ptx.NotEmulated, match="at::cuda::getCurrentCUDABlasHandle"):
        GPU.synchronize()
    with pytest.raises(RuntimeError, match=r"CUDA error at .*offset 12 of `out`"):
        module.fill(out[2:].data_ptr())


@pytest.mark.parametrize(
    ("cpp", "cuda", "flags", "error", "message"),
    [
        ("", "__global__ void kernel() { typo(); }", [], KernelFailure, r'cu\(1\): error: identifier "typo"'),
        ("int number = typo;", None, [], KernelFailure, "typo"),
        ("", "#include <absent/header.h>", [], ptx.NotEmulated, "includes absent/header.h"),
        ('#include "absent.h"', None, [], ptx.NotEmulated, "includes absent.h"),
        ("int status = cublasMissing();", None, [], ptx.NotEmulated, "cublasMissing"),
        ("", "int number;", ["-arch=sm_100a"], ptx.NotEmulated, "compile for sm_100a"),
    ],
)
def test_only_a_mistake_in_the_source_is_the_failure_of_a_build(extension, cpp, cuda, flags, error, message):
    with pytest.raises(error, match=message):
        extension.load_inline("broken", cpp, cuda, extra_cuda_cflags=flags, **LIGHT)


def test_the_load_inline_of_tvm_ffi_builds_for_the_emulator_too(extension, tmp_path):
    source = '__global__ void one(int *out) { *out = 1; }\nextern "C" void run(int *out) { one<<<1, 1>>>(out); }'
    (file := tmp_path / "one.cu").write_text(source)
    library = ctypes.CDLL(pytest.importorskip("tvm_ffi.cpp").build("one", cuda_files=[str(file)]))
    assert run(library.run) == [1, 0, 0, 0]


PREBUILT = """__global__ void one(int *out) { *out = 1; }
extern "C" void run(int *out) { one<<<1, 1>>>(out); }
extern "C" int probe() { int count; return cudaGetDeviceCount(&count); }"""


def test_code_that_was_compiled_beforehand_is_a_gap_unless_it_only_probes_at_import(extension, tmp_path, monkeypatch):
    (source := tmp_path / "prebuilt.cu").write_text(PREBUILT)
    ptx.output_of(ptx.nvcc(), "-shared", "-Xcompiler=-fPIC", source, "-o", tmp_path / "prebuilt.so")
    (tmp_path / "probing.so.1").write_bytes((tmp_path / "prebuilt.so").read_bytes())
    (tmp_path / "probing.py").write_text("import ctypes\nstatus = ctypes.CDLL(__file__[:-2] + 'so.1').probe()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(GPU, "lasting_gap", None)
    assert importlib.import_module("probing").status != 0
    GPU.synchronize()
    for _ in range(2):
        with pytest.raises(ptx.NotEmulated, match=r"prebuilt.so was compiled beforehand.*load_inline"):
            run(ctypes.CDLL(str(tmp_path / "prebuilt.so")).run)
    with raising_the_first_error():
        assert isinstance(gpu(), str), "a request that runs no kernel still works"
    assert first_error(None) is None, "a later test that passes stands"
    assert isinstance(first_error(AssertionError()), ptx.NotEmulated), "one that fails may have lost a launch"


def test_an_extension_for_another_build_of_torch_is_a_gap(extension, tmp_path):
    (source := tmp_path / "empty.c").touch()
    ptx.output_of("gcc", "-shared", source, "-Wl,-soname,libc10_cuda.so.0", "-o", tmp_path / "absent.so")
    ptx.output_of("gcc", "-shared", source, "-Wl,--no-as-needed", tmp_path / "absent.so", "-o", tmp_path / "wheel.so")
    with pytest.raises(ptx.NotEmulated, match=r"needs libc10_cuda.so.*load_inline"), raising_the_first_error():
        ctypes.CDLL(str(tmp_path / "wheel.so"))
