"""What an adapter may say, and what it may import."""

import ast
from pathlib import Path

import pytest
import torch
from faulty_kernels import SoundBf16

import pytest_moeperf
from pytest_moeperf import Arithmetic, Kernel
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.kernels.registry import import_adapter


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"name": "my kernel"}, 'set name = "library.kernel"'),
        ({"formats": "int4"}, "formats must be a tuple"),
        ({"formats": ("int3",)}, "unknown format 'int3'"),
        ({"operation": "moe"}, "unknown operation 'moe'"),
        ({"arithmetic": 0.01}, "arithmetic must be an Arithmetic"),
        ({"arithmetic": Arithmetic(activations="fp8", static_scales=True)}, "a layer in int4 has no input_scales"),
        ({"hardware": "cuda"}, "hardware must be a Needs"),
        ({"requires": "kt-kernel"}, "requires must be the name of one module"),
        ({"requires": ("torch", "numpy")}, "requires must be the name of one module"),
        ({"bind": Kernel.bind}, "define bind"),
        ({"memory": lambda self, case, size: 0}, "must be a @classmethod"),
        ({"formats": ()}, "set formats to a tuple of: int4"),
        ({"groups": 64}, r"groups must be a tuple: write \(64,\)"),
        ({"features": ("bias",)}, "unknown feature 'bias'"),
        ({"feature": ("biases",)}, "rename feature to features"),
        ({"input_dtypes": torch.int32}, "input_dtypes must be a dict"),
        ({"input_dtypes": {"ids": torch.int8}}, "takes torch.int32 or torch.int64 for ids"),
        ({"amx_environment": {"TILES": 1}}, "amx_environment must be a dict of strings"),
        ({"tunables": {"block": 16}, "block": 16}, "tunables must be a dict of tuples"),
        ({"tunables": {"block": (16, 64)}}, "the tunable block needs a class attribute"),
        ({"tunables": {"block": (None,)}, "block": None}, "must be numbers or strings"),
        ({"load": lambda self: None}, r"load must take \(self, weights\)"),
        ({"__init__": lambda self, size: None}, "must take no arguments"),
        ({"memory": classmethod(lambda cls, case, size: 0)}, "must return a Memory"),
        ({"pool_width": classmethod(lambda cls, case: 0)}, "must be a whole number"),
        ({"arithmetic_for": classmethod(lambda cls, case: None)}, "must return an Arithmetic"),
        ({"hardware_for": classmethod(lambda cls, case: "cuda")}, "must return a Needs"),
    ],
)
def test_a_mistake_in_an_adapter_says_what_to_change(monkeypatch, change, advice):
    monkeypatch.setitem(globals(), "Mine", type("Mine", (SoundBf16,), change))
    with pytest.raises(BadInput, match=advice):
        import_adapter(f"{__name__}:Mine")


def test_each_public_name_is_what_the_type_stub_says():
    stub = ast.parse(Path(pytest_moeperf.__file__).with_suffix(".pyi").read_text())
    typed = {"__package__": "pytest_moeperf", "__name__": "pytest_moeperf.stub"}
    exec(compile(stub, "stub", "exec"), typed)
    public = {name: getattr(pytest_moeperf, name) for name in pytest_moeperf.__all__}
    assert public == {name: value for name, value in typed.items() if not name.startswith("__")}
