"""A plain function as a kernel."""

import pickle
from contextlib import closing
from dataclasses import replace
from enum import Enum
from functools import partial

import pytest
import torch
from checking import checked, job_for, refusal_of
from toy_functions import fused_moe, module

from pytest_moeperf import Arithmetic, Case, KernelFailure, Model, as_kernel, assert_moe_close, gate_and_up
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.kernels.signature import CORE, Signature
from pytest_moeperf.measure.dump import kernel_name
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.ops import operation_of

SMALL = Model(3, 2, 128, 128)
CASE = Case(model=SMALL, format="bf16", tokens=4, draws=1, layers=1)
GPT_OSS = replace(SMALL, activation="swiglu_oai", limit=7, biases=True)

bound_lambda = lambda a, b, c, d, e: fused_moe(a, b, c, d, e)  # noqa: E731
bound_partial = partial(lambda zero, x, w1, w2, gain, ids, mix: fused_moe(x, w1, w2, mix, ids) * gain, 0, gain=1)
partial_module = partial(module)
Half = as_kernel(fused_moe, formats=("fp16",), unsupported=lambda case: "too many" if case.tokens > 4 else None)


@as_kernel(name="mine.tuned", tunables={"gain": (1, 2)})
def decorated(x, w13, w2, topk_weights, topk_ids, gain=1):
    return fused_moe(x, w13, w2, topk_weights, topk_ids) * gain


def verdicts(kernel, case=CASE):
    return checked(job_for(kernel, case, in_process=True))


@pytest.mark.parametrize(
    "kernel",
    [
        *(f"toy_functions:{name}" for name in ("fused_moe", "ids_first", "own_names", "fills", "in_place")),
        *(f"toy_functions:{name}" for name in ("returns_x", "module", "module.forward", "Autograd.apply", "operator")),
        *(f"{__name__}:{name}" for name in ("bound_lambda", "bound_partial", "partial_module", "decorated")),
    ],
)
def test_a_function_needs_no_glue(kernel):
    assert 0 < verdicts(kernel)[0].rel_error < 0.003


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        ("toy_functions:spoils_x", "changed its input batch.x"),
        ("toy_functions:forgets_to_return", "returned None"),
        (f"{__name__}:decorated@gain=2", "wrong result"),
    ],
)
def test_a_wrong_function_fails(kernel, complaint):
    with pytest.raises(KernelFailure, match=complaint):
        verdicts(kernel)


def test_another_process_finds_it_by_the_name_that_it_is_bound_to():
    (spec,) = select([f"{__name__}:Half"])
    assert (spec.name, kernel_name(spec)) == (f"{__name__}.Half", f"{__name__}:Half")
    assert pickle.loads(pickle.dumps(spec)) == spec
    assert (spec.adapter.requires, select([f"{__name__}:decorated"])[0].name) == ("toy_functions", "mine.tuned")


def test_a_method_is_given_without_self():
    with closing(WorkerPool()) as pool:
        job = job_for(f"{__name__}:Half", replace(CASE, format="fp16", tokens=5), in_process=True)
        assert "too many" in refusal_of(job, pool)


@pytest.mark.parametrize(
    ("function", "members", "advice"),
    [
        (fused_moe, {"format": ("int4",)}, "did you mean formats"),
        (fused_moe, {"formats": ("fp8_block",)}, "the format fp8_block.* w13_scale and w2_scale"),
        (lambda *five, w1_scale, w2_scale: 0, {"formats": ("nvfp4",)}, "w13_global_scale and w2_global_scale"),
        (fused_moe, {"features": ("biases",)}, "w13_bias and w2_bias"),
        (fused_moe, {"tunables": {"block": (16,)}, "block": 16}, "must also take block"),
        (fused_moe, {"operation": "grouped_gemm"}, "extend Kernel"),
        (fused_moe, {"version": "1.0"}, "version is a method"),
        (fused_moe, {"hardware": "cuda"}, "hardware must be a Needs"),
        (fused_moe, {"w13_order": "up"}, "unknown w13_order"),
        (lambda x, w13, w2, topk_weights, topk_ids, config: 0, {}, "no value for its parameter config"),
        (lambda x, w1, w2, w3, topk_weights, topk_ids: 0, {}, "no value for its parameter w3"),
        (lambda a, w1, w2, score, topk, renormalize: 0, {}, "its own routing from score"),
        (lambda x, topk_ids, topk_weights: 0, {}, "no parameter for w13, w2"),
        (3, {}, "takes a function"),
    ],
)
def test_a_mistake_says_what_to_change(function, members, advice):
    with pytest.raises(BadInput, match=advice):
        as_kernel(function, **members)


def test_defaults_that_mean_something_else_are_left_alone():
    class Activation(Enum):
        SILU, SWIGLUOAI = "silu", "swigluoai"

    def function(*five, block_size=64, alpha=1.0, activation=Activation.SILU, inplace=True): ...

    values = {"block_shape": [128, 128], "alpha": None, "activation": "swiglu_oai", "inplace": False}
    assert Signature.of(function).arguments(values)[1] == {"activation": Activation.SWIGLUOAI, "inplace": False}


def test_a_compiled_extension_has_its_signature_in_its_docstring():
    class Extension:
        """moe(x: T, ids: T, weights: T, w1: T, w2: T, tile: tuple[int, int] = (1, 2)) -> T"""

        __signature__ = "none"

        def __call__(self): ...

    positional, keywords = Signature.of(Extension()).arguments({name: name for name in CORE})
    assert (positional, keywords) == (["x", "topk_ids", "topk_weights", "w13", "w2"], {})


def given_to_a_function(case, **members):
    """What a function that takes any keyword gets, and the exact output."""
    operation, calls = operation_of(case), []
    weights, (batch,) = operation.weights(case, str), operation.batches(case)

    def function(*five, **keywords):
        calls.append((five, keywords))
        return batch.out

    kernel = as_kernel(function, formats=(case.format,), **members)()
    kernel.device = "cpu"
    kernel.load(weights)
    kernel.bind(batch)()
    return *calls[0], operation.reference(case, weights, [batch], str).first_exact()


@pytest.mark.parametrize(
    ("fields", "dtypes"),
    [
        ({"format": "int4"}, (torch.uint8, torch.bfloat16)),
        ({"format": "gptq"}, (torch.int32, torch.float32)),
        ({"format": "int8", "expert_map": True}, (torch.int8, torch.float32)),
        ({"format": "fp8_block"}, (torch.float8_e4m3fn, torch.float32)),
        ({"format": "fp8_tensor"}, (torch.float8_e4m3fn, torch.float32)),
        ({"format": "mxfp8"}, (torch.float8_e4m3fn, torch.uint8)),
        ({"format": "mxfp4", "model": GPT_OSS}, (torch.uint8, torch.uint8)),
        ({"format": "nvfp4"}, (torch.uint8, torch.float8_e4m3fn)),
        ({"format": "nvfp4", "model": replace(SMALL, activation="relu2")}, (torch.uint8, torch.float8_e4m3fn)),
        ({"format": "int4", "model": replace(SMALL, weights_on_input=True)}, (torch.uint8, torch.bfloat16)),
    ],
)
def test_what_a_function_gets_can_go_straight_to_assert_moe_close(fields, dtypes):
    five, keywords, exact = given_to_a_function(replace(CASE, **fields))
    assert (five[1].dtype, keywords["w13_scale"].dtype) == dtypes
    assert assert_moe_close(exact.bfloat16(), *five, **keywords, arithmetic=Arithmetic()) < 0.003


def test_up_may_come_first():
    five, keywords, exact = given_to_a_function(replace(CASE, format="nvfp4"), w13_order="up_gate")
    assert assert_moe_close(exact.bfloat16(), *five, **keywords) < 0.003


def test_static_scales_go_to_a_function_that_names_them():
    case = replace(CASE, format="nvfp4")
    five, keywords, _ = given_to_a_function(case, arithmetic=Arithmetic(activations="nvfp4", static_scales=True))
    assert keywords["a1_scale"].shape == keywords["a2_scale"].shape == (len(five[1]),)
    one_scale = Arithmetic(activations="fp8", static_scales=True, per_tensor=True)
    assert given_to_a_function(replace(case, format="fp8_tensor"), arithmetic=one_scale)[1]["a2_scale"].shape == ()
    assert "a1_scale" not in given_to_a_function(case)[1]
    adapter = as_kernel(lambda *five, a1_scale, **others: 0, formats=("nvfp4", "fp8_block"))
    assert adapter.arithmetic_for(case).static_scales
    assert adapter.arithmetic_for(replace(case, format="fp8_block")) == Arithmetic(activations="fp8", group=128)


def test_blocks_of_scales_are_not_joined_where_they_would_mix():
    case = replace(CASE, format="fp8_block")
    with pytest.raises(BadInput, match="would mix their blocks"):
        gate_and_up(operation_of(case).weights(case, str), interleaved=True)


def test_a_function_runs_in_a_worker():
    assert checked(job_for("toy_adapters:Function", CASE))
