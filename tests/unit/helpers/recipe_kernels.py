"""Layers with the recipes of GPU kernels, around their makers' quantizers, and the faults that such kernels have."""

import torch
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams
from torch.nn.functional import pad, silu

from pytest_moeperf import Arithmetic, Kernel

FP8_PER_TENSOR = QuantizationArgs(num_bits=8, type="float", strategy="tensor")


def by_compressed_tensors(preset, x, global_scale=None):
    """The codes' values and each group's scale. The library multiplies by its global scale, where we divide."""
    arguments = preset_name_to_scheme(preset, ["Linear"]).input_activations
    groups = x.unflatten(1, (-1, arguments.group_size))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), arguments, global_scale)
    return quantize(x, scales, zeros, arguments, global_scale=global_scale).float(), scales.float()


def spread(codes, scales):
    return (codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


class Recipe(Kernel):
    """As in fused kernels, nothing is rounded between the activation and its quantizing."""

    features = ("skipped_ids",)

    def quantize(self, x, static_scale):
        """The codes' values, and a scale for each group of them."""
        raise NotImplementedError

    def read_scales(self, scales):
        return scales

    def alpha(self, name, expert):
        """The factor of the matmul's result."""
        return self.static_scale(name, expert) if self.arithmetic.static_scales else 1

    def static_scale(self, name, expert):
        scales = getattr(self.weights, name).input_scales
        return None if scales is None else scales[expert]

    def load(self, weights):
        self.weights = weights

    def project(self, x, name, expert):
        codes, scales = self.quantize(x, self.static_scale(name, expert))
        matrix = getattr(self.weights, name).decode(expert)
        return spread(codes, self.read_scales(scales)) @ matrix.T * self.alpha(name, expert)

    def compute(self, batch):
        total = torch.zeros(batch.x.shape)
        for expert in batch.ids.unique().tolist():
            if 0 <= expert < self.weights.experts:
                tokens, slots = (batch.ids == expert).nonzero().T
                x = batch.x[tokens].float()
                activated = silu(self.project(x, "gate", expert)) * self.project(x, "up", expert)
                down = self.project(activated, "down", expert).bfloat16()
                total.index_add_(0, tokens, down * batch.routing_weights[tokens, slots, None])
        return total.bfloat16()

    def bind(self, batch):
        return lambda: self.compute(batch)


class Nvfp4(Recipe):
    name, formats = "recipe.nvfp4", ("nvfp4",)
    arithmetic = Arithmetic(activations="nvfp4", static_scales=True)

    def quantize(self, x, static_scale):
        return by_compressed_tensors("NVFP4", x, 1 / static_scale[None])


class Mxfp4(Recipe):
    name, formats = "recipe.mxfp4", ("mxfp4",)
    arithmetic = Arithmetic(activations="mxfp4")

    def quantize(self, x, static_scale):
        return by_compressed_tensors("MXFP4", x)


class Mxfp4Mxfp8(Recipe):
    name, formats = "recipe.mxfp4_mxfp8", ("mxfp4",)
    arithmetic = Arithmetic(activations="mxfp8")

    def quantize(self, x, static_scale):
        return by_compressed_tensors("MXFP8", x)


class StaticFp8(Recipe):
    name, formats = "recipe.static_fp8", ("fp8_tensor",)
    arithmetic = Arithmetic(activations="fp8", static_scales=True)

    def quantize(self, x, static_scale):
        return quantize(x, static_scale, None, FP8_PER_TENSOR).float(), torch.ones(len(x), 1)


def unswizzled(scales):
    """They were written in Blackwell's tiles of 128 rows and 4 groups, and are read row by row."""
    rows, groups = scales.shape
    tiles = pad(scales, (0, -groups % 4, 0, -rows % 128)).unflatten(1, (-1, 4)).unflatten(0, (-1, 4, 32))
    return tiles.transpose(1, 3).flatten()[: rows * groups].view(rows, groups)


def other_matmul(name):
    return "up" if name == "down" else "down"


STATIC_FAULTS = {
    "inverted": {"alpha": lambda self, name, expert: 1 / self.static_scale(name, expert)},
    "left_out": {"alpha": lambda self, name, expert: 1},
    "of_the_other_matmul": {"alpha": lambda self, name, expert: self.static_scale(other_matmul(name), expert)},
    "of_the_first_expert": {"alpha": lambda self, name, expert: self.static_scale(name, 0)},
}
GROUP_FAULTS = {
    "unswizzled": {"read_scales": lambda self, scales: unswizzled(scales)},
    "of_the_next_group": {"read_scales": lambda self, scales: scales.roll(-1, 1)},
    "exponent_too_low": {"read_scales": lambda self, scales: scales / 2},
    "exponent_too_high": {"read_scales": lambda self, scales: scales * 2},
}


def faulty_versions(sound):
    faults = STATIC_FAULTS if sound.arithmetic.static_scales else {}
    faults = faults | GROUP_FAULTS if sound.arithmetic.group_size else faults
    return [type(name, (sound,), {"name": f"{sound.name}.{name}", **steps}) for name, steps in faults.items()]


SOUND = [Nvfp4, Mxfp4, Mxfp4Mxfp8, StaticFp8]
