"""The names under the boxes of pytest-benchmark's own histograms."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from made_runs import RELEASED, ROW

from pytest_moeperf.builds.git import Commit
from pytest_moeperf.kernels.registry import registered
from pytest_moeperf.plugin.bridge import run_of_commit, saved_benchmark
from pytest_moeperf.render.box_labels import Box, labels
from pytest_moeperf.runs.journal import json_text
from pytest_moeperf.runs.saved import read_run

RUNS = ("0001_ad747075d4a8796193d4", "0002_0c3e5b1f27aa90d1c6e2")


def box(kernel, weight_format="int4", function="test_speed", rest="t1", **others):
    return Box(f"{function}[layer-{kernel}-{weight_format}-qwen3-30b-a3b-{rest}]", kernel, weight_format, 1, **others)


def test_the_stock_command_shows_every_built_in_kernel_and_its_run(tmp_path):
    pairs = {(spec.name, name): spec.adapter.operation for spec in registered() for name in spec.adapter.formats}
    results = []
    for (kernel, weight_format), op in pairs.items():
        described = {"name": box(kernel, weight_format).test, "group": None, "params": {}, "extra_info": {}}
        # pytest-benchmark draws only so many boxes in one picture.
        row = replace(ROW, kernel=kernel, format=weight_format, table=f"{op}-{kernel.partition('.')[0]}")
        results.append(saved_benchmark(described, row, [1e-3, 2e-3]))
    folder = tmp_path / ".benchmarks" / "any-platform"
    folder.mkdir(parents=True)
    for name in RUNS:
        run = run_of_commit(json.loads(RELEASED.read_text()), Commit("a" * 40), results)
        (folder / f"{name}.json").write_text(json_text(run))
    command = [sys.executable, "-m", "pytest_benchmark", "compare", "--histogram"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    # A label's <title> has it in full, even where the picture does not.
    drawn = {node.text for file in tmp_path.glob("*.svg") for node in ElementTree.parse(file).findall(".//{*}text")}
    for kernel in {kernel for kernel, _ in pairs}:
        formats = [name for other, name in pairs if other == kernel]
        for name in RUNS:
            own = [text for text in drawn if text and re.fullmatch(rf"{kernel}(-.*)? \({name[:12]}\)", text)]
            assert len(own) == len(formats), kernel
    names = [result.name for result in read_run(folder / f"{RUNS[0]}.json").results]
    assert names == [f"layer-{kernel}-{weight_format}-qwen3-30b-a3b-t1" for kernel, weight_format in pairs]


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ([box("kt.AMXInt8", "int8_absmax")], ["kt.AMXInt8-int8_absmax-t1"]),
        ([box("a.b", function="test_mine")], ["test_mine[a.b-int4-t1]"]),
        ([box("kt.AMXInt4_KGroupBlocked", function="test_mine")], ["kt.AMXInt4_KGroupBlocked-int4-t1"]),
        ([box("a.b", rest=f"t1-{own}") for own in "xy"], ["a.b-int4-t1-x", "a.b-int4-t1-y"]),
        ([box("a.b", test_file=f"perf/{name}.py") for name in "xy"], ["a.b-int4-t1-x", "a.b-int4-t1-y"]),
        (
            [box(f"kt.llamafile@m_block=16@group_min_len={least}", "q4_k") for least in (2, 32)],
            ["kt.llamafile-group_min_len=2-q4_k", "kt.llamafile-group_min_len=32-q4_k"],
        ),
        (
            [box("kt.AMXInt4_KGroup", function=f"test_a_very_long_name_{end}") for end in ("first", "other")],
            ["kt.AMXInt4_KGroup-test_a_ver…_first", "kt.AMXInt4_KGroup-test_a_ver…_other"],
        ),
    ],
)
def test_a_label_has_the_kernel_and_what_tells_it_from_the_others(boxes, expected):
    assert labels(boxes) == expected
