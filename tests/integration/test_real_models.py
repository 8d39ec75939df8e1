"""Both suites on a checkpoint, on a trace, and on a model that a kernel does not implement."""

import sys

import gguf
from tiny_checkpoints import LAYOUTS, MATRICES, TEXT, save_tiny, write, write_gguf

# getrusage would give the peak of the process that started this one, if that is higher.
PEAKS = """
import sys
from pathlib import Path
from tiny_checkpoints import weights_of
for file in sys.argv[1:]:
    weights_of(Path(file), "bf16")
    print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def test_both_suites_run_and_show_what_each_format_costs(run, pytester, saved_rows, correctness, perf):
    write(pytester.mkdir("my model"), LAYOUTS["fused"] | {"gate.weight": MATRICES["up"][:, 0]})
    kernels = ["--moe-kernel=torch.expert,torch.int8,torch.int4,torch.copy", "--moe-format=bf16,int8,int4"]
    quick = ["--moe-sweep=quick", "--moe-tokens=8", "--moe-layers=1", "--benchmark-max-time=0.01"]
    result = run(correctness, perf, "--moe-checkpoint=my model", *kernels, *quick, "--benchmark-json=run.json")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["layer my_model_L3: 4 experts*", "*kernel * error * quantization * total *"])
    facts = {row["extra_info"]["kernel"]: row["extra_info"] for row in saved_rows()}
    costs = [facts[f"torch.{name}"]["quantization_error"] for name in ("expert", "int8", "int4")]
    assert costs[0] < 1e-5 < 0.003 < costs[1] < 0.03 < costs[2] < 0.3
    assert facts["torch.int4"]["routing"] == "router"
    assert [facts[f"torch.{name}"]["weights_from"] for name in ("expert", "int4")] == ["as stored", "quantized"]


def test_both_suites_replay_a_record(moeperf, run, pytester, saved_rows, correctness, perf, tmp_path):
    save_tiny(tmp_path / "tiny")
    (tmp_path / "text.txt").write_text(TEXT)
    assert (
        moeperf("record", str(tmp_path / "tiny"), f"--text={tmp_path}/text.txt", f"-o={tmp_path}/t.safetensors")[0] == 0
    )
    pytester.chdir()
    real = [f"--moe-checkpoint={tmp_path}/tiny", f"--moe-trace={tmp_path}/t.safetensors", "--moe-layer=1"]
    quick = ["--moe-sweep=quick", "--moe-tokens=8", "--moe-layers=1", "--benchmark-max-time=0.01"]
    result = run(correctness, perf, *real, *quick, "--moe-kernel=torch.int4", "--benchmark-json=run.json")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*replay the routing and inputs of 36 tokens in layer 1*", "*quant. error"])
    (row,) = (row["extra_info"] for row in saved_rows())
    assert (row["routing"], row["variations"]) == ("trace", ["traced"])


def test_a_kernel_that_skips_a_whole_model_is_named(run, correctness):
    model = "--moe-model=experts=4,top_k=2,hidden=128,intermediate=128,activation=relu2"
    result = run(correctness / "test_layer.py", "--moe-sweep=quick", "--moe-kernel=faulty_kernels:SoundBf16", model)
    result.stdout.fnmatch_lines(["* skipped every case", "*does not declare relu2*"])


def test_memory_does_not_grow_with_a_gguf_file(run, pytester):
    files = [write_gguf(pytester.mkdir(str(n)), gguf.GGMLQuantizationType.F32, range(n))[0] for n in (1, 100)]
    small, large = (int(kib) / 1024 for kib in pytester.run(sys.executable, "-c", PEAKS, *files).outlines)
    # The larger file has 150 MiB more.
    assert large < small + 30
