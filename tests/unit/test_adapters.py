"""What adapters and lists of faults may say, and what kt-kernel's adapters claim."""

import pytest
from faulty_kernels import SoundBf16

from pytest_moeperf import Case, Kernel
from pytest_moeperf.errors import BadInput
from pytest_moeperf.kernels import kt
from pytest_moeperf.kernels.registry import import_adapter, registered
from pytest_moeperf.runner.faults import BUILT_IN, read_faults


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"name": "my kernel"}, 'set name = "library.kernel"'),
        ({"formats": "int4"}, "formats must be a tuple"),
        ({"formats": ("int3",)}, "unknown format 'int3'"),
        ({"operation": "moe"}, "unknown operation 'moe'"),
        ({"arithmetic": 0.01}, "arithmetic must be an Arithmetic"),
        ({"hardware": "cuda"}, "hardware must be a Needs"),
        ({"requires": "kt-kernel"}, "requires must be the name of one module"),
        ({"requires": ("torch", "numpy")}, "requires must be the name of one module"),
        ({"bind": Kernel.bind}, "define bind"),
        ({"memory": lambda self, case, size: 0}, "must be a @classmethod"),
    ],
)
def test_a_mistake_in_an_adapter_says_what_to_change(monkeypatch, change, advice):
    monkeypatch.setitem(globals(), "Mine", type("Mine", (SoundBf16,), change))
    with pytest.raises(BadInput, match=advice):
        import_adapter(f"{__name__}:Mine")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("[fault]", r"must start with a \[\[fault\]\]"),
        ("[[fault]]\nkernel = 'a.b'", "fault 1: it needs a description"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nif = ''", "unknown key 'if'"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nversions = '0.7'", "versions must be like"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nwhen = 'token > 1'", "unknown name 'token'"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nsometimes = 'token > 1'", "'token' in sometimes"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nwhen = 'tokens = 1'", "is not an expression"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nwhen = 'tokens.real'", "may only use comparisons"),
    ],
)
def test_a_mistake_in_a_list_of_faults_is_named(tmp_path, text, advice):
    (tmp_path / "faults.toml").write_text(text)
    with pytest.raises(BadInput, match=advice):
        read_faults(tmp_path / "faults.toml")


def test_built_in_faults_name_real_kernels_of_the_pinned_release_alone():
    releases = {"kt": "0.7.2", "ggml": "1.0.0", "onnxruntime": "1.32.0", "zentorch": "2.13.0.2"}
    # SGLang's CPU kernels are taken from vLLM's wheel.
    releases |= dict.fromkeys(("vllm", "sglang"), "0.32.0")
    for fault in read_faults(BUILT_IN):
        name = next(spec.name for spec in registered() if fault.names(spec.name))
        pinned = releases[name.partition(".")[0]]
        assert fault.covers(name, pinned)
        assert not fault.covers(name, "0.7.0" if name.startswith("kt.") else f"{pinned}.1")


def test_tiles_are_claimed_only_by_classes_that_have_them_and_only_in_prefill(monkeypatch):
    monkeypatch.setattr(kt._Kt, "build", lambda self: "amx")

    def on_tiles(tokens):
        adapters = [spec.adapter for spec in kt.KERNELS]
        return {a.name for a in adapters if a().isa(Case(op=a.operation, tokens=tokens), None) == "amx"}

    assert on_tiles(12) == set()
    assert on_tiles(13) == {"kt.AMXBF16", "kt.AMXInt8", "kt.AMXInt4", "kt.AMXInt4_1", "kt.AMXInt4_1KGroup"}


def test_the_avx2_build_runs_its_classes_and_skips_the_rest(run, correctness, monkeypatch, real_kt):
    monkeypatch.setenv("KT_KERNEL_CPU_VARIANT", "avx2")
    result = run(correctness, "--moe-sweep=quick", "--moe-kernel=kt.AVX2*,kt.AMXInt8", "-v")
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        ["layer * kt.AVX2RawInt4 * avx2 *", "*the avx2 build of kt-kernel * has no AMXInt8_MOE"]
    )


def test_two_sub_pools_share_a_layer(run, correctness, real_kt):
    from pytest_moeperf.machine import numa_nodes

    pools = ["--moe-threads=2", f"--moe-numa={numa_nodes()[0]},{numa_nodes()[0]}"]
    result = run(
        correctness, "--moe-sweep=quick", "--moe-kernel=kt.AMXInt4_KGroup", "-k", "token_counts or export", *pools
    )
    result.assert_outcomes(passed=9)
