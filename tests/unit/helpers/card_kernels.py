"""Adapters for the emulated card. torch computes their layer, and a kernel in PTX moves its bytes to the output."""

from contextlib import suppress
from importlib import import_module

import torch
from idle_kernels import Plain

from pytest_moeperf import Needs
from pytest_moeperf.core.errors import NotEmulated
from pytest_moeperf.ptx import H100, PtxKernel

COPY = """.visible .entry copy(.param .u64 from, .param .u64 to) {
    .reg .b32 %r<2>; .reg .b64 %rd<2>;
    mov.u32 %r0, %ctaid.x;
    ld.param.u64 %rd0, [from]; mad.wide.u32 %rd0, %r0, 4, %rd0; ld.global.b32 %r1, [%rd0];
    ld.param.u64 %rd1, [to]; mad.wide.u32 %rd1, %r0, 4, %rd1; st.global.b32 [%rd1], %r1;
}"""


class Right(Plain):
    name, hardware, emulated_card = "card.right", Needs("sm100"), H100
    ptx, extra_blocks = COPY, 0

    def load(self, weights):
        self.gate, self.up, self.down = (part.data.float().cuda() for part in (weights.gate, weights.up, weights.down))

    def bind(self, batch):
        kernel = PtxKernel(self.ptx, H100)

        def call():
            tensors = {
                "rows": self.layer(batch.x, batch.ids, batch.routing_weights).to(torch.bfloat16),
                "out": batch.out,
            }
            addresses = [each.data_ptr().to_bytes(8, "little") for each in tensors.values()]
            kernel.launch((batch.out.nbytes // 4 + self.extra_blocks, 1, 1), (1, 1, 1), 0, addresses, tensors)

        return call


class Overruns(Right):
    name, extra_blocks = "card.overruns", 1


class Novel(Right):
    name, ptx = "card.novel", COPY.replace("mov.u32", "novel.u32")


class NovelInPrefill(Right):
    name = "card.novel_in_prefill"

    def bind(self, batch):
        self.ptx = Novel.ptx if len(batch.x) > 1 else COPY
        return super().bind(batch)


class SwallowsAGap(Novel):
    """It goes on without its kernel, and so leaves the output unwritten."""

    name = "card.swallows_a_gap"

    def bind(self, batch):
        with suppress(NotEmulated):
            return super().bind(batch)
        return lambda: None


class WrapsAGap(Right):
    name = "card.wraps_a_gap"

    def load(self, weights):
        try:
            raise NotEmulated("it takes a tool")
        except NotEmulated as gap:
            raise RuntimeError("the library cannot start") from gap


class SwallowsAFault(Right):
    name = "card.swallows_a_fault"

    def load(self, weights):
        super().load(weights)
        with suppress(AssertionError):
            PtxKernel(COPY, H100).launch((1, 1, 1), (1, 1, 1), 0, [bytes(8), bytes(8)])

    def bind(self, batch):
        return Plain.bind(self, batch)


class OnlyTorch(Right):
    name, bind = "card.only_torch", Plain.bind


class Absent(Right):
    name, requires = "card.absent", "no_such_library"

    def use_emulator(self, card):
        import_module(self.requires)


class LacksATool(Right):
    name = "card.lacks_a_tool"

    def use_emulator(self, card):
        raise NotEmulated("it takes nvcc")


class OptionalAndLacksATool(LacksATool):
    name, optional = "card.optional_and_lacks_a_tool", True


class FallsBack(Right):
    name, hardware = "card.falls_back", Needs("sm100", fallback=True)
