"""A kernel with settings, of which some are slow on purpose, and some fast and wrong."""

import time
from dataclasses import replace

import torch

from pytest_moeperf import Arithmetic, KernelFailure
from pytest_moeperf.adapters.torch.layer import Expert, Int4, Int8
from pytest_moeperf.core.memory import Memory
from pytest_moeperf.core.units import GIB


class Tunable(Int4):
    name = "mine.tunable"
    tunables = {"pause": (0, 20), "skips": ("nothing", "work", "signs")}  # noqa: RUF012
    pause, skips = 20, "nothing"

    def bind(self, batch):
        right = super().bind(batch)

        def call():
            if self.skips == "work":
                return batch.out.zero_()
            # This one is right on every timed case, and never pauses.
            if self.skips == "signs":
                right()
                return batch.out.neg_() if (batch.routing_weights < 0).any() else None
            time.sleep((self.pause + 4) / 1000)
            return right()

        return call


class Limited(Int4):
    """It is right only on layers up to a size, and `pick` screens on smaller ones."""

    name = "mine.limited"
    tunables = {"by": ("experts", "width")}  # noqa: RUF012
    by = "experts"

    def load(self, weights):
        super().load(weights)
        self.too_large = weights.experts > 32 if self.by == "experts" else weights.intermediate > 256

    def bind(self, batch):
        return batch.out.zero_ if self.too_large else super().bind(batch)


class Decoding(Expert):
    name, formats, mixed_formats = "mine.decoding", ("q4_0",), ("q3_k", "q4_k")
    arithmetic, served = Arithmetic(weights="bf16"), False

    def load(self, weights):
        def decoded(matrices):
            data = torch.stack([matrices.decode(expert, torch.bfloat16) for expert in range(weights.experts)])
            return replace(matrices, data=data)

        super().load(replace(weights, **{name: decoded(getattr(weights, name)) for name in ("gate", "up", "down")}))


class Greedy(Int8):
    """It says that it keeps a GiB, so that a budget of 2 GiB holds one of its settings and not two."""

    name = "mine.greedy"
    tunables = {"knob": (0, 1)}  # noqa: RUF012
    knob = 0

    @classmethod
    def memory(cls, case, weight_bytes):
        return Memory(copy=GIB, keeps_source=False)


class Fragile(Int8):
    """The library of one of its settings does not load."""

    name = "mine.fragile"
    tunables = {"loads": (1, 0)}  # noqa: RUF012
    loads = 1

    def why_missing(self):
        if not self.loads:
            raise KernelFailure("cannot open shared object file")
