"""Bugs of different kinds, each with the words that the report must have for it."""

import torch
from faulty_kernels import SoundBf16, SoundInt8
from torch.nn.functional import gelu

from pytest_moeperf.formats import nibbles

PLANTED = {}


def plant(name, cause, base=SoundBf16, **steps):
    steps = {step: each if step == "decode" else staticmethod(each) for step, each in steps.items()}
    globals()[name] = type(name, (base,), {"name": f"planted.{name}", "__module__": __name__, **steps})
    globals()[name].bug = name.replace("_", " ")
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
    "gate, up and down: neighbouring columns",
    codes=lambda c: c.unflatten(1, (-1, 2)).flip(2).flatten(1),
)
plant("unmixed", "routing weights are ignored", mix=torch.ones_like)
plant(
    "next_scale", "gate: the scales are those of the next group", decode=in_matrix("gate", lambda s, _: s.roll(-1, 1))
)
plant(
    "short_k",
    "up: inputs (K) 224 to 255 are left out",
    decode=in_matrix("up", codes=lambda c: with_part(c, (ALL, slice(224, None)), 0)),
)
plant(
    "unsigned",
    "gate, outputs 64 to 127, codes are decoded wrongly: -8 as 8",
    decode=in_matrix("gate", codes=lambda c: with_part(c, slice(64, 128), c[64:128] % 16)),
)
plant("other_activation", "the activation is gelu", SoundInt8, activation=lambda gate, up: gelu(gate) * up)
plant(
    "short_tail",
    "intermediate channels 320 to 351 are left out",
    gate=lambda g: with_part(g, (ALL, slice(320, None)), 0),
)

plant(
    "eight_is_seven", "up: the lowest code, -8, is read as -7", decode=in_matrix("up", codes=lambda c: c.clamp(min=-7))
)
plant(
    "zero_point_off_by_one",
    "down: the codes are 1 too high",
    SoundInt8,
    decode=in_matrix("down", codes=lambda c: c + 1),
)
plant(
    "scales_cut_to_powers_of_two",
    "gate: the scales are rounded to powers of two",
    decode=in_matrix("gate", lambda s, _: s.log2().floor().exp2()),
)
plant(
    "last_tile_of_rows_repeats",
    "down, outputs 240 to 255, the codes of outputs are mixed up: 224 for 240",
    decode=in_matrix("down", codes=lambda c: with_part(c, slice(240, None), c[224:240].clone())),
)
plant(
    "first_group_twice",
    "up, inputs 0 to 31, multiplied by 2",
    SoundInt8,
    decode=in_matrix("up", lambda s, _: with_part(s, (ALL, 0), 2 * s[:, 0])),
)
plant(
    "input_tail_unread",
    "gate and up: inputs (K) 192 to 255 are left out",
    decode=in_matrix("gate up", codes=lambda c: with_part(c, (ALL, slice(192, None)), 0)),
)
plant(
    "bytes_in_big_endian",
    "down: the bytes of a word are in reverse order",
    decode=in_matrix("down", codes=lambda c: c.unflatten(1, (-1, 4, 2)).flip(2).flatten(1)),
)
plant("sigmoid_for_silu", "the activation is sigmoid(gate) * up", activation=lambda gate, up: gate.sigmoid() * up)
plant(
    "overwrites_instead_of_adding",
    "experts overwrite each other's output",
    accumulate=lambda total, tokens, values: total.index_copy_(0, tokens, values),
)
plant("expert_map_off_by_one", "next expert", place=lambda expert_map, expert: (expert + 1) % len(expert_map))
plant("tanh_for_silu", "the activation is not silu", activation=lambda gate, up: gate.tanh() * up)
plant(
    "scale_index_wraps",
    "gate and up, inputs 128 to 255, scales; down, inputs 128 to 351, scales",
    scales=lambda scales: scales[:, torch.arange(scales.shape[1]) % 4],
)
