"""What the kernels share that SGLang compiles on first use."""

from pytest_moeperf import Kernel, Needs, ptx

from .emulated import emulate_sglang


class SglangJit(Kernel):
    hardware = Needs("cuda")
    emulated_card = ptx.H100
    compiles = True
    requires = "sglang"
    install = "pip install sglang==1.0.1 (it compiles with nvcc)"

    def use_emulator(self, card: ptx.Card) -> None:
        emulate_sglang(card)
        ptx.nvcc()
