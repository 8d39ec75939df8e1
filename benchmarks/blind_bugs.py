"""Twenty kernels with one planted bug each, written by a model that had not seen the diagnosis.

`RightLayer`, `RightRouted` and `RightGrouped` are correct. Each of `B01` to `B20` changes one of their steps.
"""

import torch
import torch.nn.functional as F

from pytest_moeperf import Arithmetic, Kernel, nibbles

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SCALED = ("int4", "gptq", "int8", "fp8_block", "fp8_channel", "mxfp4", "nvfp4")


def _scaled(codes, scales):
    """Codes [N, K] times scales [N, groups]."""
    return codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)


def _halves(data):
    return data.contiguous().view(torch.float16).float()


class _Decoder(Kernel):
    """Decodes an expert's matrix to float32, in steps that a subclass can replace."""

    zero_point = 8

    def load(self, weights):
        self.weights = weights

    def unpack(self, data):
        return nibbles.unpack(data).long()

    def codes(self, part, expert):
        name, data = part.format.name, part.data[expert]
        if name in ("int4", "gptq"):
            return (self.unpack(data.T if name == "gptq" else data) - self.zero_point).float()
        if name in ("mxfp4", "nvfp4"):
            return E2M1[self.unpack(data)]
        return data.float()

    def stored_scales(self, part, expert):
        return part.scales[expert].float()

    def scales(self, part, expert):
        """[N, groups]"""
        scales = self.stored_scales(part, expert)
        if part.format.name == "fp8_block":
            return scales.repeat_interleave(128, 0)
        return scales.T if part.format.name == "gptq" else scales

    def global_scale(self, part, expert):
        return 1.0 if part.global_scales is None else part.global_scales[expert]

    def q4_0_codes(self, packed):
        return torch.cat([packed & 15, packed >> 4], 1)

    def q4_0(self, blocks):
        return _halves(blocks[:, :2]) * (self.q4_0_codes(blocks[:, 2:]).float() - self.zero_point)

    def q4_k_steps_and_minimums(self, packed):
        first, second, rest = packed.split(4, 1)
        steps = torch.cat([first & 63, (rest & 15) | (first >> 6 << 4)], 1)
        minimums = torch.cat([second & 63, (rest >> 4) | (second >> 6 << 4)], 1)
        return steps, minimums

    def q4_k(self, blocks):
        scale, minimum_scale = _halves(blocks[:, :4]).split(1, 1)
        steps, minimums = self.q4_k_steps_and_minimums(blocks[:, 4:16])
        packed = blocks[:, 16:].reshape(-1, 4, 32)
        codes = torch.stack([packed & 15, packed >> 4], 2).flatten(1, 2)
        return (scale * steps)[..., None] * codes - (minimum_scale * minimums)[..., None]

    def matrix(self, part, expert):
        if part.format.name == "q4_0":
            return self.q4_0(part.data[expert].reshape(-1, 18)).reshape(part.rows, part.columns)
        if part.format.name == "q4_k":
            return self.q4_k(part.data[expert].reshape(-1, 144)).reshape(part.rows, part.columns)
        if part.scales is None:
            return self.codes(part, expert)
        return _scaled(self.codes(part, expert), self.scales(part, expert)) * self.global_scale(part, expert)

    def gemm(self, x, part, expert):
        return x @ self.matrix(part, expert).T


class RightLayer(_Decoder):
    """A loop over experts, on slots that are sorted by expert."""

    name = "blind.right_layer"
    formats = ("bf16", *SCALED, "q4_0", "q4_k")
    features = ("expert_map", "skipped_ids", "clamped_silu", "swiglu_oai", "biases")

    def place(self, expert):
        return expert if self.weights.expert_map is None else int(self.weights.expert_map[expert])

    def slots(self, ids, expert):
        return (ids == expert).nonzero()[:, 0]

    def linear(self, x, part, expert):
        output = self.gemm(x, part, expert)
        return output if part.bias is None else output + part.bias[expert]

    def activate(self, gate, up):
        return self.weights.layer.activate(gate, up)

    def expert_output(self, x, expert):
        gate, up = (self.linear(x, part, expert) for part in (self.weights.gate, self.weights.up))
        return self.linear(self.activate(gate, up).bfloat16().float(), self.weights.down, expert)

    def routing_weights(self, batch):
        return batch.routing_weights.flatten()

    def bind(self, batch):
        def call():
            ids, mix = batch.ids.flatten(), self.routing_weights(batch)
            total = torch.zeros(batch.x.shape)
            for expert in ids.unique().tolist():
                if 0 <= expert < self.weights.experts:
                    slots = self.slots(ids, expert)
                    tokens = slots // self.weights.top_k
                    output = self.expert_output(batch.x[tokens].float(), self.place(expert))
                    total.index_add_(0, tokens, output * mix[slots, None])
            batch.out.copy_(total)

        return call


class RightInt8Layer(RightLayer):
    """Also quantizes each GEMM's input to int8, with a scale per row."""

    name = "blind.right_int8_layer"
    formats = ("int8",)
    arithmetic = Arithmetic(activations="int8")

    def peak(self, x):
        return x.abs().amax(1, keepdim=True)

    def gemm(self, x, part, expert):
        scale = (self.peak(x) / 127).clamp(min=1e-30)
        return super().gemm((x / scale).round().clamp(-127, 127), part, expert) * scale


class RightRouted(_Decoder):
    """One GEMM for the slots of each expert."""

    name = "blind.right_routed"
    operation = "routed_gemm"
    formats = ("bf16", "int4", "gptq", "int8", "q4_0")

    def rows(self, batch, slots):
        return batch.x[slots // batch.ids.shape[1]].float()

    def routing_weights(self, batch, slots):
        return batch.routing_weights.flatten()[slots]

    def bind(self, batch):
        def call():
            ids = batch.ids.flatten()
            batch.out.zero_()
            for expert in ids.unique().tolist():
                slots = (ids == expert).nonzero()[:, 0]
                output = self.gemm(self.rows(batch, slots), self.weights.matrices, expert)
                if batch.multiply:
                    output *= self.routing_weights(batch, slots)[:, None]
                batch.out[slots] = output.to(batch.out.dtype)

        return call


class RightGrouped(_Decoder):
    """One GEMM for the valid rows of each group."""

    name = "blind.right_grouped"
    operation = "grouped_gemm"
    formats = ("bf16", "nvfp4")

    def rows(self, batch, group, count):
        x = batch.x[group, :count]
        if batch.x_scales is None:
            return x.float()
        return _scaled(E2M1[self.unpack(x)], batch.x_scales[group, :count].float())

    def expert(self, batch, group):
        return group

    def alpha(self, batch, group):
        return batch.alpha[group]

    def bind(self, batch):
        def call():
            for group, count in enumerate(batch.masked_m.tolist()):
                if count:
                    x = self.rows(batch, group, count)
                    output = self.gemm(x, self.weights.matrices, self.expert(batch, group))
                    batch.out[group, :count] = output * self.alpha(batch, group)

        return call


class B01(RightLayer):
    """Unpacks each int32 in AWQ's interleaved order, reading nibbles 0, 4, 1, 5, 2, 6, 3, 7, in all three matrices."""

    name = "blind.b01"
    formats = ("int4",)

    def unpack(self, data):
        return super().unpack(data).unflatten(1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1)


class B02(RightLayer):
    """Subtracts a zero point of 7 and not 8 in all three matrices, forgetting that GPTQ stores its zeros less one."""

    name = "blind.b02"
    formats = ("gptq",)
    zero_point = 7


class B03(RightLayer):
    """Indexes down's row-major grid of block scales as if it were column-major."""

    name = "blind.b03"
    formats = ("fp8_block",)

    def stored_scales(self, part, expert):
        scales = super().stored_scales(part, expert)
        return scales.reshape(scales.shape[::-1]).T if part is self.weights.down else scales


class B04(RightLayer):
    """Converts e4m3 by shifting bits alone, so a subnormal code m becomes (1 + m/8) / 128 and not m / 512."""

    name = "blind.b04"
    formats = ("fp8_channel",)

    def codes(self, part, expert):
        bits = part.data[expert].view(torch.uint8).int()
        size = (((bits & 127) << 20) + (120 << 23)).view(torch.float32)
        return torch.where(bits > 127, -size, size)


class B05(RightLayer):
    """Leaves the + 1 on up out of swiglu_oai."""

    name = "blind.b05"
    formats = ("mxfp4",)

    def activate(self, gate, up):
        layer = self.weights.layer
        if layer.activation != "swiglu_oai":
            return super().activate(gate, up)
        gate = gate.clamp(max=layer.limit)
        return gate * torch.sigmoid(layer.alpha * gate) * up.clamp(-layer.limit, layer.limit)


class B06(RightLayer):
    """Keeps one global scale for the fused gate and up, so up gets gate's."""

    name = "blind.b06"
    formats = ("nvfp4",)

    def global_scale(self, part, expert):
        return super().global_scale(self.weights.gate if part is self.weights.up else part, expert)


class B07(RightLayer):
    """Takes the top two bits of the minimums of sub-blocks 4 to 7 from the steps' bytes, in all three matrices."""

    name = "blind.b07"
    formats = ("q4_k",)

    def q4_k_steps_and_minimums(self, packed):
        steps, minimums = super().q4_k_steps_and_minimums(packed)
        minimums[:, 4:] = (packed[:, 8:] >> 4) | (packed[:, :4] >> 6 << 4)
        return steps, minimums


class B08(RightLayer):
    """Launches one tile of 32 rows for each expert, so the expert's later tokens get nothing from it."""

    name = "blind.b08"
    formats = ("bf16",)

    def slots(self, ids, expert):
        return super().slots(ids, expert)[:32]


class B09(RightInt8Layer):
    """Takes the activations' scale from a row's maximum without abs, so larger negative values saturate."""

    name = "blind.b09"
    formats = ("int8",)

    def peak(self, x):
        return x.amax(1, keepdim=True)


class B10(RightLayer):
    """Applies the expert map to the codes but not to the scales, which are read at the unmapped id."""

    name = "blind.b10"
    formats = ("int4",)

    def stored_scales(self, part, expert):
        places = self.weights.expert_map
        return super().stored_scales(part, expert if places is None else places.tolist().index(expert))


class B11(RightLayer):
    """Reads a slot's routing weight at its position after the sort by expert, and not at its original one."""

    name = "blind.b11"
    formats = ("bf16",)

    def routing_weights(self, batch):
        return super().routing_weights(batch)[batch.ids.flatten().argsort(stable=True).argsort()]


class B12(RightLayer):
    """Loops over K // 256 whole tiles, at least one, and drops the remaining columns of each GEMM."""

    name = "blind.b12"
    formats = ("mxfp4",)

    def gemm(self, x, part, expert):
        end = max(part.columns // 256, 1) * 256
        return x[:, :end] @ self.matrix(part, expert)[:, :end].T


class B13(RightRouted):
    """Splits K in two, and the second half reads its scales from group 0 onwards again."""

    name = "blind.b13"
    formats = ("gptq",)

    def scales(self, part, expert):
        scales = super().scales(part, expert)
        first = scales.shape[1] // 2
        return torch.cat([scales[:, :first], scales[:, : scales.shape[1] - first]], 1)


class B14(RightRouted):
    """With `multiply`, indexes the flat routing weights by token, slot // top_k, and not by slot."""

    name = "blind.b14"
    formats = ("int4",)

    def routing_weights(self, batch, slots):
        return super().routing_weights(batch, slots // batch.ids.shape[1])


class B15(RightRouted):
    """Leaves the expert's stride out of the pointer to the channel scales, so all experts use expert 0's."""

    name = "blind.b15"
    formats = ("int8",)

    def stored_scales(self, part, expert):
        return super().stored_scales(part, 0)


class B16(RightRouted):
    """Reads byte j of a block as columns 2j and 2j + 1, and not as columns j and j + 16."""

    name = "blind.b16"
    formats = ("q4_0",)

    def q4_0_codes(self, packed):
        return self.unpack(packed)


class B17(RightGrouped):
    """Multiplies every group by alpha[0]."""

    name = "blind.b17"
    formats = ("nvfp4",)

    def alpha(self, batch, group):
        return batch.alpha[0]


class B18(RightGrouped):
    """Reads the weights' row-major block scales as if they had been padded and swizzled into tiles of 128 x 4."""

    name = "blind.b18"
    formats = ("nvfp4",)

    def stored_scales(self, part, expert):
        scales = super().stored_scales(part, expert)
        rows, groups = scales.shape
        padded = F.pad(scales, (0, -groups % 4, 0, -rows % 128))
        tiles = padded.reshape(len(padded) // 128, -1, 32, 4, 4)
        return tiles.permute(0, 3, 2, 1, 4).reshape(padded.shape)[:rows, :groups]


class B19(RightGrouped):
    """Masks loads with row < masked_m - 1 in a partial tile of 16 rows, so that group's last valid row is zero."""

    name = "blind.b19"
    formats = ("bf16",)

    def rows(self, batch, group, count):
        x = super().rows(batch, group, count)
        return F.pad(x[:-1], (0, 0, 0, 1)) if count % 16 else x


class B20(RightGrouped):
    """Does not advance the weights' pointer past an empty group, so later groups use an earlier group's matrix."""

    name = "blind.b20"
    formats = ("bf16",)

    def expert(self, batch, group):
        return int(batch.masked_m[:group].count_nonzero())
