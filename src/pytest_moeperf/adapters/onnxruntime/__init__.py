"""ONNX Runtime's `QMoE` and `MoE` on the CPU. They take a router's logits, which the graph makes from the ids."""

from functools import cache
from importlib.util import find_spec
from typing import ClassVar

import torch
from torch import Tensor

from pytest_moeperf import (
    Arithmetic,
    Call,
    Case,
    Kernel,
    LayerBatch,
    LayerDescription,
    LayerWeights,
    Matrices,
    Memory,
    bind_dense,
    cpu_flags,
    format_of,
    gate_and_up,
)

# MLAS, its GEMM library, takes the first of these that the CPU has. It uses tiles for none of these operators.
INSTRUCTION_SETS = {"avx512_vnni": "avx512_vnni", "avx512f": "avx512", "avx_vnni": "avx_vnni", "avx2": "avx2"}
INSTRUCTION_SETS |= {"asimd": "neon"}
GRAPH = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
layer (float[T, {hidden}] x, int64[T, {top_k}] ids, float[T, {top_k}] routing_weights) => (float[T, {hidden}] out) {{
    tokens = Shape <end = 1> (x)
    experts = Constant <value_ints = [{experts}]> ()
    size = Concat <axis = 0> (tokens, experts)
    unchosen = ConstantOfShape <value = float[1] {{-1e4}}> (size)
    {steps}
}}
"""
# The table of routing weights serves as the logits too, since every other entry lies far below them.
FROM_ROUTING_WEIGHTS = """
    mix = ScatterElements <axis = 1> (unchosen, ids, routing_weights)
    out = com.microsoft.{operator} (x, mix, {weights}, "", "", "", "", "", "", mix)
"""
# A softmax of logarithms gives the routing weights back, but for their sum.
FROM_LOGITS = """
    least = Constant <value_float = 1e-30> ()
    positive = Max (routing_weights, least)
    logarithms = Log (positive)
    logits = ScatterElements <axis = 1> (unchosen, ids, logarithms)
    mean = com.microsoft.{operator} (x, logits, {weights})
    last = Constant <value_ints = [1]> ()
    total = ReduceSum (routing_weights, last)
    out = Mul (mean, total)
"""


def _release() -> tuple[int, ...]:
    import onnxruntime

    return tuple(map(int, onnxruntime.__version__.split(".")[:2]))


@cache
def _share_threads_and_memory(threads: int) -> None:
    """Each layer has a session here. A model has one for all its layers, so ours share what a session would own."""
    import onnxruntime

    onnxruntime.set_global_thread_pool_sizes(threads, 1)
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def _swiglu(layer: LayerDescription) -> str:
    options = ['activation_type = "swiglu"', "swiglu_fusion = 1"]
    if layer.limit:
        options.append(f"swiglu_limit = {layer.limit}")
    if layer.activation == "swiglu_oai":
        options += [f"activation_alpha = {layer.alpha}", "activation_beta = 1.0"]
    return ", ".join(options)


def _biases(inward: Matrices, down: Matrices) -> tuple[dict[str, Tensor], str, str]:
    """The tensors, and their names in the graph."""
    if inward.bias is None or down.bias is None:
        return {}, '""', '""'
    return {"fc1_bias": inward.bias.float(), "fc2_bias": down.bias.float()}, "fc1_bias", "fc2_bias"


class _OnnxRuntime(Kernel):
    requires = "onnxruntime"
    install = "pip install 'onnxruntime>=1.32' onnx"
    preloads = ("onnx",)
    input_dtypes: ClassVar = {"x": torch.float32, "out": torch.float32}
    features = ("clamped_silu", "swiglu_oai", "biases")
    arithmetic = Arithmetic(intermediates="fp32")
    oldest: ClassVar[tuple[int, int]] = (1, 23)

    def why_missing(self) -> str | None:
        if _release() < self.oldest:
            return f"onnxruntime {self.version()} is too old"
        return None if find_spec("onnx") else "onnx, which builds the graph, is not installed"

    def build(self) -> str:
        return next((name for flag, name in INSTRUCTION_SETS.items() if flag in cpu_flags()), super().build())

    def unsupported(self, case: Case) -> str | None:
        if case.mixing == "signed" and not self.takes_routing_weights():
            return "its routing weights come from a softmax, so none is negative"
        return "it takes logits, which cannot choose an expert twice" if case.routing == "repeated" else None

    def takes_routing_weights(self) -> bool:
        return False

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        # Some paths decode a whole expert in every call. Loading interleaves the weights, and then repacks them.
        activations = 16 * case.tokens * (case.hidden + case.intermediate + case.experts)
        call = 12 * case.hidden * case.intermediate + activations
        return Memory(copy=weight_bytes * 5 // 4, scratch=2 * weight_bytes + call, keeps_source=False)

    def steps(self, weights: LayerWeights) -> tuple[str, dict[str, Tensor]]:
        """The rest of the graph in ONNX's text form, and the weights that it names."""
        raise NotImplementedError

    def load(self, weights: LayerWeights) -> None:
        import onnx
        import onnxruntime

        _share_threads_and_memory(self.threads)
        steps, tensors = self.steps(weights)
        text = GRAPH.format(hidden=weights.hidden, top_k=weights.top_k, experts=weights.experts, steps=steps)
        model, arrays = onnx.parser.parse_model(text), [tensor.contiguous().numpy() for tensor in tensors.values()]
        # A model holds at most 2 GB, so the weights are declared as lying outside it, and are then handed over.
        for name, array in zip(tensors, arrays, strict=True):
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            declared = model.graph.initializer.add(name=name, data_type=kind, dims=array.shape)
            declared.data_location = onnx.TensorProto.EXTERNAL
            declared.external_data.add(key="location", value=name)
        options, values = onnxruntime.SessionOptions(), [*map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays)]
        options.use_per_session_threads = False
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_external_initializers([*tensors], values)
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def bind(self, batch: LayerBatch) -> Call:
        return bind_dense(batch, self._bound)

    def _bound(self, batch: LayerBatch) -> Call:
        binding, run = self.session.io_binding(), self.session.run_with_iobinding
        for name, tensor in vars(batch).items():
            bind = binding.bind_output if name == "out" else binding.bind_input
            # It refuses a null address, which is what an empty tensor has.
            bind(name, "cpu", 0, tensor.numpy().dtype, tensor.shape, tensor.data_ptr() or 4096)

        # The binding holds bare addresses, so the call holds the tensors.
        def call(_batch: LayerBatch = batch) -> None:
            run(binding)

        return call


class Qmoe(_OnnxRuntime):
    name, runtime = "onnxruntime.qmoe", "ONNX Runtime"
    formats: ClassVar[tuple[str, ...]] = ("int4", "int8", "int8_k")
    groups = (32, 64, 128)
    accuracy_level: ClassVar[int] = 0

    def takes_routing_weights(self) -> bool:
        return _release() >= (1, 25)

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        # 8-bit weights in blocks have no fp32 kernel, at any level.
        if cls.accuracy_level == 4 or case.format == "int8_k":
            return Arithmetic(activations="int8", group=format_of(case).group, intermediates="fp32")
        return cls.arithmetic

    def steps(self, weights: LayerWeights) -> tuple[str, dict[str, Tensor]]:
        inward = gate_and_up(weights, interleaved=True)
        tensors, first, second = _biases(inward, weights.down)
        tensors["fc1"], tensors["fc1_scales"] = _codes_and_scales(inward)
        tensors["fc2"], tensors["fc2_scales"] = _codes_and_scales(weights.down)
        weight_format, direct = weights.gate.format, self.takes_routing_weights()
        options = f"k = {weights.top_k}, {_swiglu(weights.layer)}, normalize_routing_weights = {int(not direct)}"
        options += f", accuracy_level = {self.accuracy_level}" if self.accuracy_level else ""
        options += f", expert_weight_bits = {4 if weight_format.name == 'int4' else 8}"
        options += f", block_size = {weight_format.group}" if weight_format.group else ""
        steps = FROM_ROUTING_WEIGHTS if direct else FROM_LOGITS
        inputs = f"fc1, fc1_scales, {first}, fc2, fc2_scales, {second}"
        return steps.format(operator=f"QMoE <{options}>", weights=inputs), tensors


class QmoeInt8(Qmoe):
    """The accuracy level at which 4-bit weights meet int8 activations."""

    name, runtime = "onnxruntime.qmoe_int8", "ONNX Runtime with accuracy_level=4"
    formats = ("int4",)
    accuracy_level = 4
    oldest = (1, 31)


def _codes_and_scales(matrices: Matrices) -> tuple[Tensor, Tensor]:
    """Its codes are unsigned, with zero in the middle of their range. Our nibbles are so already."""
    assert matrices.scales is not None
    codes, scales = matrices.data.view(torch.uint8), matrices.scales.float()
    codes = codes ^ 128 if matrices.data.dtype == torch.int8 else codes
    return codes, scales if matrices.format.group else scales[..., 0]


class Moe(_OnnxRuntime):
    name = "onnxruntime.moe"
    formats = ("fp32",)

    def steps(self, weights: LayerWeights) -> tuple[str, dict[str, Tensor]]:
        inward = gate_and_up(weights, interleaved=True)
        biases, first, second = _biases(inward, weights.down)
        operator = f"MoE <k = {weights.top_k}, {_swiglu(weights.layer)}, normalize_routing_weights = 1>"
        steps = FROM_LOGITS.format(operator=operator, weights=f"fc1, {first}, fc2{f', {second}' if biases else ''}")
        return steps, {"fc1": inward.data, "fc2": weights.down.data, **biases}


KERNELS = [Qmoe, QmoeInt8, Moe]
