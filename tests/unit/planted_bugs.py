"""Bugs of different kinds, each with the words that the report must have for it."""

import torch
from faulty_kernels import SoundBf16, SoundInt8
from torch.nn.functional import gelu

from pytest_moeperf.formats import nibbles

PLANTED = {}


def plant(name, cause, base=SoundBf16, **steps):
    steps = {step: each if step == "decode" else staticmethod(each) for step, each in steps.items()}
    globals()[name] = type(name, (base,), {"name": f"planted.{name}", "__module__": __name__, **steps})
    PLANTED[name] = cause


def in_matrix(which, scales=lambda values, _: values, codes=lambda values: values):
    """`scales` also gets the scales of gate."""

    def decode(self, matrices, place):
        if not any(matrices is getattr(self.weights, name) for name in which.split()):
            return SoundBf16.decode(self, matrices, place)
        own, of_gate = (each.scales[place].float() for each in (matrices, self.weights.gate))
        return codes(nibbles.unpack(matrices.data[place]).float() - 8) * scales(own, of_gate).repeat_interleave(32, 1)

    return decode


def with_part(values, part, new):
    values[part] = new
    return values


ALL = slice(None)
plant(
    "stale_scale",
    "down, inputs 320 to 351, scales",
    decode=in_matrix("down", lambda s, _: with_part(s, (ALL, -1), s[:, -2])),
)
plant("up_with_scales_of_gate", "up uses the scales of gate", decode=in_matrix("up", lambda _, of_gate: of_gate))
plant("swapped", "gate and up are swapped", activation=lambda gate, up: torch.nn.functional.silu(up) * gate)
plant(
    "nibbles_swapped",
    "gate and up and down: neighbouring columns",
    codes=lambda c: c.unflatten(1, (-1, 2)).flip(2).flatten(1),
)
plant("unmixed", "routing weights are ignored", mix=torch.ones_like)
plant(
    "next_scale", "gate: the scales are those of the next group", decode=in_matrix("gate", lambda s, _: s.roll(-1, 1))
)
plant(
    "short_k",
    "up, inputs 224 to 255, left out",
    decode=in_matrix("up", codes=lambda c: with_part(c, (ALL, slice(224, None)), 0)),
)
plant(
    "unsigned",
    "gate, outputs 64 to 127, codes",
    decode=in_matrix("gate", codes=lambda c: with_part(c, slice(64, 128), c[64:128] % 16)),
)
plant("other_activation", "the activation is gelu", SoundInt8, activation=lambda gate, up: gelu(gate) * up)
plant(
    "short_tail",
    "intermediate channels 320 to 351 are left out",
    gate=lambda g: with_part(g, (ALL, slice(320, None)), 0),
)
