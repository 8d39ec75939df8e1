"""The weights and the commands with which KTransformers serves a model. The flags are those of kt-kernel 0.7.2."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_moeperf import Deployment, Serving

LLAMAFILE = "LLAMAFILE"
# KTransformers' own script makes the weights of these methods, and takes this name for each.
CONVERTED = {"AMXINT4": "int4", "AMXINT8": "int8"}
CHECKPOINTS = {
    "bf16": "bf16 safetensors",
    "fp8_block": "FP8 safetensors with a scale for each block of 128 x 128",
    "fp8_channel": "FP8 safetensors with a scale for each channel",
    "int4": "symmetric INT4 in the layout of compressed-tensors, with groups of 32",
    "gptq": "symmetric GPTQ INT4 without desc_act, with groups of 128",
    "mxfp4": "MXFP4 safetensors in the layout of DeepSeek-V4",
    "mxfp8": "MXFP8 safetensors in the layout of MiniMax-M3",
}
# The same INT4 values come in two layouts, and each method's loader reads only its own.
QUANT_METHODS = {"int4": "compressed-tensors", "gptq": "gptq"}
# By preset and format, the repositories that KTransformers' documents and source name.
PUBLISHED = {
    ("deepseek-v2-lite", "bf16"): "deepseek-ai/DeepSeek-V2-Lite-Chat",
    ("deepseek-v3", "fp8_block"): "deepseek-ai/DeepSeek-V3",
    ("glm-4.5-air", "bf16"): "zai-org/GLM-4.5-Air",
    ("kimi-k2", "fp8_block"): "moonshotai/Kimi-K2-Instruct-0905",
    ("kimi-k2", "int4"): "moonshotai/Kimi-K2-Thinking",
    ("mixtral-8x7b", "bf16"): "mistralai/Mixtral-8x7B-Instruct-v0.1",
    ("qwen3-30b-a3b", "bf16"): "Qwen/Qwen3-30B-A3B",
    ("qwen3-30b-a3b", "gptq"): "Qwen/Qwen3-30B-A3B-GPTQ-Int4",
    ("qwen3-235b-a22b", "bf16"): "Qwen/Qwen3-235B-A22B",
    ("qwen3-235b-a22b", "gptq"): "Qwen/Qwen3-235B-A22B-GPTQ-Int4",
    ("qwen3-next-80b-a3b", "bf16"): "Qwen/Qwen3-Next-80B-A3B-Instruct",
    ("qwen3-next-80b-a3b", "fp8_block"): "Qwen/Qwen3-Next-80B-A3B-Instruct-FP8",
}
MODEL_FOLDER, CONVERTED_FOLDER, GGUF_FOLDER = "/path/to/model", "/path/to/cpu-weights", "/path/to/gguf-folder"


class Checkpoint(NamedTuple):
    format: str
    name: str | None = None
    """Its hub id or folder, if one is known."""
    folder: str = MODEL_FOLDER

    @property
    def description(self) -> str:
        if self.name:
            return f"{self.name} ({CHECKPOINTS[self.format]})"
        return f"the model as {CHECKPOINTS[self.format]}, which you must find and put in {self.folder}"

    @property
    def downloads(self) -> list[list[str]]:
        """KTransformers reads the experts only from a folder."""
        is_on_the_hub = self.name and self.name != self.folder
        return [["hf", "download", str(self.name), "--local-dir", self.folder]] if is_on_the_hub else []


def serving_with(method: str, deployment: Deployment, variables: Sequence[str] = ()) -> Serving:
    if method == LLAMAFILE:
        checkpoint = _checkpoint(deployment, list(CHECKPOINTS))
        weights, conversions = str(deployment.gguf or GGUF_FOLDER), []
        experts = weights if deployment.gguf else f"a {deployment.format} GGUF of the model, alone in {weights}"
        text = f"For the experts, {experts}. For the rest, {checkpoint.description}. Nothing is converted."
    elif method in CONVERTED:
        checkpoint = _checkpoint(deployment, ["bf16", "fp8_block"])
        weights, conversions = CONVERTED_FOLDER, [_conversion(deployment, checkpoint, method)]
        text = f"Take {checkpoint.description}. Convert its experts with the script in a clone of KTransformers."
    else:
        checkpoint = _checkpoint(deployment, [deployment.format])
        weights, conversions = checkpoint.folder, []
        text = f"Take {checkpoint.description}. Nothing is converted."
    server = _server(deployment, method, checkpoint.folder, weights)
    return Serving(text, [*checkpoint.downloads, *conversions, [*variables, *server]])


def _checkpoint(deployment: Deployment, formats: Sequence[str]) -> Checkpoint:
    """One in the first of these formats for which a name is known."""
    for weight_format in formats:
        if _is_stored_as(deployment, weight_format) and deployment.folder:
            return Checkpoint(weight_format, str(deployment.folder), str(deployment.folder))
        if _is_stored_as(deployment, weight_format) and deployment.hub_id:
            return Checkpoint(weight_format, deployment.hub_id)
        if (str(deployment.preset), weight_format) in PUBLISHED:
            return Checkpoint(weight_format, PUBLISHED[str(deployment.preset), weight_format])
    return Checkpoint(formats[0])


def _is_stored_as(deployment: Deployment, weight_format: str) -> bool:
    facts = deployment.model.facts
    if weight_format == "bf16":
        return facts.quantization is None
    layout = QUANT_METHODS.get(weight_format, facts.quant_method)
    return weight_format in facts.exact_formats and facts.quant_method == layout


def _conversion(deployment: Deployment, checkpoint: Checkpoint, method: str) -> list[str]:
    return [
        *("python", "kt-kernel/scripts/convert_cpu_weights.py"),
        *("--input-path", checkpoint.folder),
        *("--input-type", "bf16" if checkpoint.format == "bf16" else "fp8"),
        *("--output", CONVERTED_FOLDER),
        *("--quant-method", CONVERTED[method]),
        *("--cpuinfer-threads", str(deployment.threads)),
        # The script cuts each matrix into one slice for each pool, so the server must have as many.
        *("--threadpool-count", str(len(deployment.numa_nodes))),
    ]


def _server(deployment: Deployment, method: str, model: str, weights: str) -> list[str]:
    nodes = deployment.numa_nodes
    words = [
        *("python", "-m", "sglang.launch_server"),
        *("--model", model),
        *("--kt-method", method),
        *("--kt-weight-path", weights),
        *("--kt-cpuinfer", str(deployment.threads)),
        *("--kt-threadpool-count", str(len(nodes))),
    ]
    if nodes != tuple(range(len(nodes))):
        words += ["--kt-numa-nodes", *map(str, nodes)]
    # All the routed experts were timed on the CPU. KTransformers' own launcher, `kt run`, adds the other flags.
    words += ["--kt-num-gpu-experts", "0", "--disable-shared-experts-fusion"]
    if "FP8" in method:
        words += ["--fp8-gemm-backend", "triton"]
    return words
