"""Kernels that go wrong only under the conditions of serving, and right ones that look as if they might."""

import ctypes
import mmap
from typing import ClassVar

import torch

from pytest_moeperf import Arithmetic, Kernel

LIBC = ctypes.CDLL(None)


class Right(Kernel):
    name = "serving.right"
    formats = ("bf16", "fp8_block")
    arithmetic = Arithmetic(intermediates="fp32")
    features = ("skipped_ids", "expert_map", "expert_parallel", "short_blocks")

    def load(self, weights):
        self.weights, self.calls = weights, 0
        parts = (weights.gate, weights.up, weights.down)
        self.experts = [[self.decoded(part, place) for part in parts] for place in range(weights.experts)]

    def decoded(self, matrices, place):
        return matrices.decode(place)

    def place(self, expert):
        return self.weights.place_of(expert)

    def slots(self, tokens, top_k, hidden):
        return torch.zeros(tokens, top_k, hidden)

    def done(self, batch):
        pass

    def bind(self, batch):
        def call():
            self.calls += 1
            slots, mix = self.slots(*batch.ids.shape, batch.x.shape[1]), batch.routing_weights.clone()
            for expert in batch.ids.unique().tolist():
                chosen = batch.ids == expert
                if (place := self.place(expert)) < 0:
                    mix[chosen] = 0
                else:
                    x, (gate, up, down) = batch.x[chosen.nonzero()[:, 0]].float(), self.experts[place]
                    slots[chosen] = self.weights.layer.activate(x @ gate.T, x @ up.T) @ down.T
            batch.out.copy_((slots * mix[..., None]).sum(1))
            self.done(batch)

        return call


class KeepsItsSlots(Right):
    kept = None

    def slots(self, *shape):
        if self.kept is None:
            self.kept = torch.zeros(256, *shape[1:])
        return self.kept[: shape[0]]


class TrustsNewMemory(Right):
    def done(self, batch):
        block = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", LIBC))(8 << 20)
        batch.out.add_(0 * ctypes.c_float.from_address(block + 4096).value)
        LIBC.free(ctypes.c_void_p(block))


class ReadsPastDown(Right):
    def done(self, batch):
        ctypes.string_at(self.weights.down.data.data_ptr() + self.weights.down.data.nbytes, 16)


class SaysThatItReadsPastDown(ReadsPastDown):
    padding = 16


class ReadsBeforeIds(Right):
    def done(self, batch):
        ctypes.string_at(batch.ids.data_ptr() - 8, 8)


class NeedsPages(Right):
    alignment = 4096

    def done(self, batch):
        batch.out.add_(any(each.data_ptr() % 4096 for each in (batch.x, batch.ids, self.weights.up.data)))


class LosesTheRemainder(Right):
    def done(self, batch):
        batch.out[:, batch.out.shape[1] // self.threads * self.threads :] = 0


class WrongOnce(Right):
    def done(self, batch):
        batch.out.mul_(1 + (self.calls == 150))


class Wobbles(Right):
    """Its bits change from call to call, as they do with atomic additions."""

    def done(self, batch):
        batch.out.view(torch.int16)[0, self.calls % batch.out.shape[1]] ^= 1


class LeaksObjects(Right):
    kept: ClassVar = []

    def done(self, batch):
        self.kept.append([float(number + self.calls) for number in range(64)])


class LeaksMappings(LeaksObjects):
    def done(self, batch):
        self.kept.append(mmap.mmap(-1, 4096))


class LeaksFast(LeaksObjects):
    def done(self, batch):
        self.kept.append(torch.ones(1 << 20))


class FillsACache(LeaksObjects):
    def done(self, batch):
        self.kept[:] = [*self.kept[-200:], torch.ones(1024)]


class OutgrowsItsScratch(Right):
    """Calls that were bound to the old scratch still write there, and read the new one."""

    scratch = torch.zeros(0)

    def bind(self, batch):
        inner, bound = super().bind(batch), []

        def call():
            inner()
            if len(self.scratch) < len(batch.x):
                self.scratch = torch.zeros_like(batch.out)
            bound[:] = bound or [self.scratch]
            bound[0][: len(batch.x)] = batch.out
            batch.out.copy_(self.scratch[: len(batch.x)])

        return call


class DropsNan(Right):
    features = ("clamped_silu",)

    def done(self, batch):
        batch.out.nan_to_num_(0)


class MapsMinusOne(Right):
    def place(self, expert):
        is_mapped = self.weights.expert_map[0] > 0
        return int(self.weights.expert_map[-1]) if expert == -1 and is_mapped else super().place(expert)


class ThinksItIsRankZero(Right):
    def place(self, expert):
        return expert if 0 <= expert < self.weights.experts else -1


class SkipsOnlyTheCount(Right):
    features, skipped_id = ("skipped_ids",), "count"

    def place(self, expert):
        return -1 if expert == self.weights.experts else int(self.weights.expert_map[expert])


class SpreadsItsScalesEvenly(Right):
    def decoded(self, matrices, place):
        scales = torch.nn.functional.interpolate(matrices.scales[place][None, None], (matrices.rows, matrices.columns))
        return matrices.data[place].float() * scales[0, 0]


class ReadsPastItsScratch(Right):
    """FlashInfer 4237: it reads one int32 past a block of its own, and drops the value."""

    allocate = staticmethod(lambda size: _pointer_from("malloc", size))

    def done(self, batch):
        block = self.allocate(192)
        ctypes.c_int32.from_address(block + 192).value  # noqa: B018
        LIBC.free(ctypes.c_void_p(block))


class ReadsPastAlignedScratch(ReadsPastItsScratch):
    allocate = staticmethod(lambda size: _pointer_from("aligned_alloc", 64, size))


class ReadsPastGrownScratch(ReadsPastItsScratch):
    allocate = staticmethod(lambda size: _pointer_from("realloc", _pointer_from("calloc", 4, 8), size))


class ReadsPastATensorFromItsLoad(Right):
    def load(self, weights):
        super().load(weights)
        self.scratch = torch.zeros(48)

    def done(self, batch):
        ctypes.c_int32.from_address(self.scratch.data_ptr() + 192).value  # noqa: B018


class KeepsManyBlocks(ReadsPastItsScratch):
    crowded_calls = 1000

    def done(self, batch):
        blocks = [_pointer_from("malloc", 16) for _ in range(40_000 * (self.calls <= self.crowded_calls))]
        super().done(batch)
        for block in blocks:
            LIBC.free(ctypes.c_void_p(block))


class KeepsManyBlocksAtFirst(KeepsManyBlocks):
    crowded_calls = 1


class SaysThatItReadsPastItsScratch(ReadsPastItsScratch):
    padding = 4


def _pointer_from(function, *arguments):
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_size_t] * len(arguments))((function, LIBC))(*arguments)


class WrongWithOneSwitch(Right):
    name = "serving.switched"
    switches = ("harmless", "doubling")

    def done(self, batch):
        batch.out.mul_(2 if self.switch == "doubling" else 1)


class WrongInTwoEntries(Right):
    """Its table has one entry that a power of two reaches, and one that lies between all the buckets."""

    name = "serving.tuned"

    def tuned_config(self, case, tokens):
        return next(entry for entry in (8, 16, 17, 20, 1 << 20) if tokens <= entry)

    def done(self, batch):
        is_tuned = (self.weights.experts, self.weights.hidden) == (6, 64)
        batch.out.mul_(2 if is_tuned and self.tuned_config(None, len(batch.x)) in (16, 20) else 1)
