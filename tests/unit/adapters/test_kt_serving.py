"""The commands that `pick` gives for KTransformers."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from tiny_checkpoints import CONFIG

from pytest_moeperf import Deployment
from pytest_moeperf.adapters.kt.serving import PUBLISHED
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.models.presets import PRESETS, parse_model

LAYERS = {spec.name: spec.adapter for spec in select(["kt.*"]) if spec.adapter.operation == "layer"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}


def commands(kernel, preset="qwen3-30b-a3b", **changes):
    deployment = Deployment(PRESETS[preset], LAYERS[kernel].formats[0], 60, (0, 1), preset)
    return [shlex.join(words) for words in LAYERS[kernel].serving(replace(deployment, **changes)).commands]


def test_exactly_the_kernels_that_a_server_can_choose_have_a_server_line():
    for adapter in LAYERS.values():
        serving = adapter.serving(Deployment(PRESETS["kimi-k2"], adapter.formats[0], 1, (0,)))
        assert bool(serving) == adapter.served
    assert {preset for preset, _ in PUBLISHED} <= PRESETS.keys()


def test_weights_are_converted_for_the_pools_that_serve_them():
    assert commands("kt.AMXInt8", "deepseek-v3") == [
        "hf download deepseek-ai/DeepSeek-V3 --local-dir /path/to/model",
        "python kt-kernel/scripts/convert_cpu_weights.py --input-path /path/to/model --input-type fp8"
        " --output /path/to/cpu-weights --quant-method int8 --cpuinfer-threads 60 --threadpool-count 2",
        "python -m sglang.launch_server --model /path/to/model --kt-method AMXINT8"
        " --kt-weight-path /path/to/cpu-weights --kt-cpuinfer 60 --kt-threadpool-count 2"
        " --kt-num-gpu-experts 0 --disable-shared-experts-fusion",
    ]


def test_the_line_has_the_variable_the_nodes_and_the_file_that_were_timed():
    assert commands("kt.AMXInt4_KGroupBlocked")[-1].startswith("KT_RAWINT4_BACKEND=blocked python ")
    assert "--kt-threadpool-count 1 --kt-numa-nodes 1 " in commands("kt.AMXBF16", numa_nodes=(1,))[-1]
    assert "--kt-weight-path '/my files/a.gguf' " in commands("kt.llamafile", gguf=Path("/my files/a.gguf"))[-1]


@pytest.mark.parametrize(
    ("quantization", "kernel", "is_taken"),
    [
        (None, "kt.AVX2BF16", True),
        (None, "kt.AVX2FP8", False),
        (GPTQ, "kt.AVX2GPTQInt4", True),
        (GPTQ, "kt.AVX2RawInt4", False),
        (GPTQ, "kt.AMXInt4", False),
    ],
)
def test_the_users_checkpoint_is_named_only_if_the_method_can_read_it(tmp_path, quantization, kernel, is_taken):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": quantization}))
    given = {"model": parse_model(str(tmp_path)), "hub_id": "me/mine"}
    deployment = Deployment(format=LAYERS[kernel].formats[0], threads=1, numa_nodes=(0,), **given)
    serving = LAYERS[kernel].serving(deployment)
    assert ("me/mine" in serving.checkpoint, "me/mine" in serving.commands[0]) == (is_taken, is_taken)
