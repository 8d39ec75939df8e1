"""Kernels that are wrong on purpose. Each changes one step of a sound one, and the standard sweep must reject it."""

import ctypes
from dataclasses import replace

import torch
from torch.nn.functional import gelu, silu

from pytest_moeperf import Arithmetic, Kernel
from pytest_moeperf.adapters.torch.export import Copy
from pytest_moeperf.adapters.torch.layouts import MarlinLayoutGemm, Nvfp4Layout, marlin_gemm
from pytest_moeperf.formats import nibbles
from pytest_moeperf.ops.forward import LAYER_FEATURES

FAULTY = []


def register(name, base, **changes):
    adapter = type(name, (base,), {"name": f"faulty.{name}", "__module__": __name__, **changes})
    globals()[name] = adapter
    FAULTY.append(adapter)


def fault(name, base, **steps):
    """`base` with some steps replaced by plain functions."""
    register(name, base, **{step: staticmethod(function) for step, function in steps.items()})


def same(value, *_):
    return value


def bf16(values):
    return values.bfloat16().float()


def quantize_groups(values, group=32, rounding=torch.round):
    groups = values.unflatten(1, (-1, group))
    scales = groups.abs().amax(2, keepdim=True) / 127
    return (rounding(groups / scales).nan_to_num(0) * scales).flatten(1)


class SoundBf16(Kernel):
    """Decodes int4 weights and multiplies bf16 activations, in steps that a fault can replace."""

    name = "sound.bf16"
    formats = ("int4",)
    features = ("expert_map", "skipped_ids")

    codes = scales = matrix = operand = gate = ids = mix = rows = result = staticmethod(same)
    round = staticmethod(bf16)
    place = staticmethod(lambda expert_map, expert: int(expert_map[expert]))
    activation = staticmethod(lambda gate, up: silu(gate) * up)
    product = staticmethod(lambda x, matrix: x @ matrix.T)
    accumulate = staticmethod(lambda total, tokens, values: total.index_add_(0, tokens, values))

    def decode(self, matrices, place):
        codes = self.codes(nibbles.unpack(matrices.data[place]).float() - 8)
        return codes * self.scales(matrices.scales[place].float()).repeat_interleave(32, 1)

    def load(self, weights):
        self.weights = weights
        self.decoded = {}

    def project(self, x, name, place):
        if (name, place) not in self.decoded:
            self.decoded[name, place] = self.matrix(self.decode(getattr(self.weights, name), place), name, place)
        return self.round(self.product(self.operand(x), self.decoded[name, place]))

    def compute(self, batch):
        total = torch.zeros(batch.x.shape)
        ids, mix = self.ids(batch.ids, self.weights.experts), self.mix(batch.routing_weights)
        for expert in ids.unique().tolist():
            if 0 <= expert < self.weights.experts:
                tokens, slots = self.rows((ids == expert).nonzero()).T
                x, place = batch.x[tokens].float(), self.place(self.weights.expert_map, expert)
                gate, up = self.gate(self.project(x, "gate", place)), self.project(x, "up", place)
                down = self.project(self.round(self.activation(gate, up)), "down", place)
                self.accumulate(total, tokens, down * mix[tokens, slots, None])
        return self.result(total).bfloat16()

    def finish(self, batch, output):
        batch.out.copy_(output)

    def bind(self, batch):
        return lambda: self.finish(batch, self.compute(batch))


class SoundInt8(SoundBf16):
    """The same with int8 activations, whose larger tolerance gives a fault more room to hide."""

    name = "sound.int8"
    arithmetic = Arithmetic(activations="int8", group=32)
    operand = staticmethod(quantize_groups)


class SoundFp8(SoundBf16):
    name = "sound.fp8"
    formats = ("fp8_channel",)

    def decode(self, matrices, place):
        return self.codes(matrices.data[place].float()) * matrices.scales[place]


class SoundExport(Copy):
    name = "sound.export"
    baseline = ""

    def after(self, batch):
        pass

    def bind(self, batch):
        copy = super().bind(batch)
        return lambda: (copy(), self.after(batch))


class SoundRouted(MarlinLayoutGemm):
    """`tamper` gets the arguments of Marlin's call, by position."""

    name = "sound.routed"
    tamper = staticmethod(lambda arguments: {})

    def gemm(self):
        def tampered(*arguments):
            changes = self.tamper(arguments)
            marlin_gemm(*(changes.get(place, value) for place, value in enumerate(arguments)))

        return tampered


class SoundMasked(Nvfp4Layout):
    name = "sound.masked"
    tamper = staticmethod(same)
    after = staticmethod(same)

    def bind(self, batch):
        call = super().bind(self.tamper(batch))
        return lambda: (call(), self.after(batch))


SOUND = [SoundBf16, SoundInt8, SoundFp8, SoundExport, SoundRouted, SoundMasked]


def changed(values, index, factor):
    values = values.clone()
    values[index] *= factor
    return values


def write_after(tensor, distance=0):
    ctypes.memset(tensor.data_ptr() + tensor.nbytes + distance, 0, 2)


def saturating_sums(x, matrix):
    """Each group's integer sum is held in 15 bits."""
    x, matrix = x.unflatten(1, (-1, 32)), matrix.unflatten(1, (-1, 32))
    ceiling = x.abs().amax(2)[:, None] / 127 * matrix.abs().amax(2) / 8 * 2**14
    return torch.einsum("tgk,ngk->tng", x, matrix).clamp(-ceiling, ceiling).sum(2)


def bf16_sums(x, matrix):
    total = torch.zeros(len(x), len(matrix))
    for left, right in zip(x.split(32, 1), matrix.split(32, 1), strict=True):
        total = bf16(total + left @ right.T)
    return total


def truncated(values):
    return (values.view(torch.int32) & -65536).view(torch.float32)


def per_batch_scale(x):
    scale = x.abs().max() / 127
    return (x / scale).round().nan_to_num(0) * scale


# Decoding
fault("lowest_code_clamped", SoundInt8, codes=lambda codes: codes.clamp(min=-7))
fault("nibbles_swapped", SoundInt8, codes=lambda codes: codes.unflatten(1, (-1, 2)).flip(2).flatten(1))
fault("subnormals_flushed", SoundFp8, codes=lambda codes: torch.where(codes.abs() < 2**-6, 0, codes))
fault("top_code_clamped", SoundFp8, codes=lambda codes: codes.clamp(-416, 416))
fault("small_exponent_halved", SoundFp8, codes=lambda c: torch.where((c.abs() >= 0.25) & (c.abs() < 0.5), c / 2, c))
fault("one_weight_lost", SoundBf16, matrix=lambda m, name, _: changed(m, (5, 77), 0) if name == "down" else m)
# Scales
fault("scale_sign_lost", SoundInt8, scales=torch.abs)
fault("scales_in_fp16", SoundInt8, scales=lambda scales: scales.half().float())
fault("zero_scale_is_one", SoundInt8, scales=lambda scales: torch.where(scales == 0, 1, scales))
fault("last_scale_reused", SoundInt8, scales=lambda s: torch.cat([s[:, :-1], s[:, -2:-1]], 1) if s.shape[1] > 1 else s)
fault("gain_one_percent", SoundInt8, result=lambda total: total * 1.01)
fault("gain_over_127", SoundInt8, operand=lambda x: quantize_groups(x) * (127 / 128))
fault("one_expert_five_percent", SoundInt8, matrix=lambda m, name, place: m * 1.05 if (name, place) == ("up", 7) else m)
fault("one_column_ten_percent", SoundInt8, result=lambda total: changed(total, (..., -1), 1.1))
fault("small_bias", SoundInt8, result=lambda total: total + 0.01 * total.std(1, keepdim=True))
# Activations and their quantization
fault("quantized_per_row", SoundInt8, operand=lambda x: quantize_groups(x, x.shape[1]))
fault("quantized_per_batch", SoundInt8, operand=per_batch_scale)
fault("quantized_towards_zero", SoundInt8, operand=lambda x: quantize_groups(x, rounding=torch.trunc))
fault(
    "zero_group_is_nan",
    SoundInt8,
    operand=lambda x: quantize_groups(x) * x.any(1, keepdim=True) / x.any(1, keepdim=True),
)
fault("tiny_values_flushed", SoundInt8, operand=lambda x: quantize_groups(torch.where(x.abs() < 1e-6, 0, x)))
fault("nan_swallowed", SoundInt8, operand=lambda x: quantize_groups(x.nan_to_num(0)))
fault("undeclared_int8", SoundBf16, operand=quantize_groups)
fault("uses_gelu", SoundInt8, activation=lambda gate, up: gelu(gate) * up)
fault("hard_swish", SoundInt8, activation=lambda gate, up: torch.nn.functional.hardswish(gate) * up)
fault("gate_and_up_swapped", SoundInt8, activation=lambda gate, up: silu(up) * gate)
fault("gate_clamped", SoundInt8, gate=lambda gate: gate.clamp(max=30))
fault("exp_overflows", SoundInt8, activation=lambda gate, up: gate * gate.exp() / (1 + gate.exp()) * up)
# Accumulation
fault("sums_saturate", SoundInt8, product=saturating_sums)
fault("sums_in_bf16", SoundBf16, product=bf16_sums)
fault("bf16_truncated", SoundBf16, round=truncated)
fault("k_tail_dropped", SoundInt8, product=lambda x, m: x[:, : x.shape[1] // 64 * 64] @ m[:, : x.shape[1] // 64 * 64].T)
fault("second_k_block_lost", SoundInt8, product=lambda x, matrix: x[:, :4096] @ matrix[:, :4096].T)
fault(
    "repeated_expert_once",
    SoundInt8,
    accumulate=lambda total, tokens, v: total.index_copy_(0, tokens, total[tokens] + v),
)
# Routing
fault("weights_normalised", SoundInt8, mix=lambda mix: mix / mix.sum(1, keepdim=True))
fault("weight_sign_lost", SoundInt8, mix=torch.abs)
fault("small_weights_dropped", SoundInt8, mix=lambda mix: torch.where(mix.abs() < 1e-3, 0, mix))
fault("skipped_ids_clamped", SoundInt8, ids=lambda ids, experts: ids.clamp(max=experts - 1))
fault("ids_in_a_byte", SoundInt8, ids=lambda ids, _: torch.where(ids > 255, ids - 256, ids))
fault("map_inverted", SoundInt8, place=lambda expert_map, expert: int(expert_map.argsort()[expert]))
fault("expert_capacity", SoundInt8, rows=lambda rows: rows[:256])
fault("token_after_tile_lost", SoundInt8, result=lambda t: changed(t, -1, 0) if len(t) > 32 and len(t) % 32 == 1 else t)

fault("ninth_expert_dropped", SoundInt8, mix=lambda mix: changed(mix, (..., slice(8, None)), 0))
fault("third_tile_edge_lost", SoundInt8, rows=lambda rows: rows[:-1] if len(rows) == 97 else rows)


def only_at(tokens, name, faulty):
    """Kernels have separate code for decode and prefill, and a fault may be in just one."""

    def compute(self, batch):
        kernel = (faulty if tokens(len(batch.x)) else SoundInt8)()
        kernel.weights, kernel.decoded = self.weights, self.decoded
        return kernel.compute(batch)

    register(name, SoundInt8, compute=compute)


named = {adapter.__name__: adapter for adapter in FAULTY}
only_at(lambda count: count == 1, "map_inverted_in_decode", named["map_inverted"])
only_at(lambda count: count == 1, "zero_token_in_decode", named["zero_group_is_nan"])
only_at(lambda count: count == 1, "ids_in_a_byte_in_decode", named["ids_in_a_byte"])
only_at(lambda count: count > 108, "ids_in_a_byte_in_prefill", named["ids_in_a_byte"])


# Buffers, and state between calls
def wrong_every_29th_call(self, batch, output):
    self.calls = vars(self).get("calls", 0) + 1
    batch.out.copy_(output * (1.2 if self.calls % 29 == 0 else 1))


def computes_while_binding(self, batch):
    output = self.compute(batch)
    return lambda: output


def adds_to_output(self, batch, output):
    batch.out.add_(output)


def leaves_idle_tokens(self, batch, output):
    busy = output.any(1)
    batch.out[busy] = output[busy]


def overruns_output(self, batch, output):
    batch.out.copy_(output)
    if len(output) % 2:
        write_after(batch.out)


def sorts_ids_in_place(self, batch, output):
    batch.out.copy_(output)
    batch.ids.copy_(batch.ids.sort(1).values)


def keeps_first_routing(self, batch):
    kept = vars(self).setdefault("kept", {})
    return SoundInt8.compute(self, replace(batch, ids=kept.setdefault(len(batch.ids), batch.ids.clone())))


def shares_weights(self, weights):
    type(self).weights, type(self).decoded = weights, {}


def repacks_in_place(self, weights):
    SoundInt8.load(self, replace(weights, up=replace(weights.up, data=weights.up.data.clone())))
    weights.up.data.bitwise_xor_(0x08080808)


for step, functions in {
    "finish": [adds_to_output, leaves_idle_tokens, overruns_output, sorts_ids_in_place, wrong_every_29th_call],
    "bind": [computes_while_binding],
    "compute": [keeps_first_routing],
    "load": [shares_weights, repacks_in_place],
}.items():
    for function in functions:
        register(function.__name__, SoundInt8, **{step: function})

# Export
fault("export_one_bit", SoundExport, after=lambda batch: batch.out[-1].w2[-1, -1].bitwise_xor_(1))
fault(
    "export_gate_after_up",
    SoundExport,
    after=lambda b: b.out[0].w13.copy_(b.out[0].w13.roll(len(b.out[0].w13) // 2, 0)),
)
fault("export_rank_zero_scales", SoundExport, after=lambda batch: batch.out[-1].w2_scales.copy_(batch.out[0].w2_scales))
fault("export_scale_sign_lost", SoundExport, after=lambda batch: batch.out[0].w2_scales.abs_())
fault("export_late_expert", SoundExport, after=lambda b: b.out[0].w2.bitwise_xor_(int(b.expert > 15)))
fault("export_overruns", SoundExport, after=lambda batch: write_after(batch.out[0].w13_scales, 100))
register(
    "export_ignores_map",
    SoundExport,
    load=lambda self, w: Copy.load(self, replace(w, expert_map=w.expert_map.sort().values)),
)

# The routed product
SCALES, SLOTS, OWNERS, PADDED, MIX, BLOCK, MULTIPLY, FP32_REDUCE = 4, 10, 11, 12, 13, 14, 16, 24


def one_group_permuted_like_many(arguments):
    scales = arguments[SCALES]
    return {SCALES: scales.view(-1, 8, 8).mT.reshape(scales.shape)} if scales.shape[1] == 1 else {}


fault("routed_never_multiplies", SoundRouted, tamper=lambda _: {MULTIPLY: False})
fault("routed_always_multiplies", SoundRouted, tamper=lambda _: {MULTIPLY: True})
fault("routed_block_48_loses_last", SoundRouted, tamper=lambda a: {PADDED: a[PADDED] - 48} if a[BLOCK] == 48 else {})
fault("routed_whole_row_scales", SoundRouted, tamper=one_group_permuted_like_many)
fault("routed_owners_in_int8", SoundRouted, tamper=lambda a: {OWNERS: a[OWNERS] % 128})
fault("routed_fp32_reduce_gain", SoundRouted, tamper=lambda a: {SCALES: a[SCALES] * 1.02} if a[FP32_REDUCE] else {})


# The masked product
def reads_a_masked_row(batch):
    for group, rows in enumerate(batch.masked_m.tolist()):
        if 0 < rows < batch.out.shape[1]:
            batch.out[group, rows - 1] += 0 * batch.x_scales[group, rows, 0].float()


def spills_into_next_group(batch):
    for group, rows in enumerate(batch.masked_m.tolist()[:-1]):
        if rows == batch.out.shape[1]:
            batch.out[group + 1, 0] = 0


fault("masked_first_alpha", SoundMasked, tamper=lambda b: replace(b, alpha=b.alpha[:1].expand_as(b.alpha)))
fault("masked_alpha_in_fp16", SoundMasked, tamper=lambda b: replace(b, alpha=b.alpha.half().float()))
fault("masked_tile_edge", SoundMasked, tamper=lambda b: replace(b, masked_m=b.masked_m - (b.masked_m == 129).int()))
fault(
    "masked_stops_at_empty", SoundMasked, tamper=lambda b: replace(b, masked_m=b.masked_m * (b.masked_m > 0).cumprod(0))
)
fault("masked_lowest_code", SoundMasked, tamper=lambda b: replace(b, x=torch.where(b.x & 15 == 15, b.x - 1, b.x)))
fault("masked_row_read", SoundMasked, after=reads_a_masked_row)
fault("masked_group_spills", SoundMasked, after=spills_into_next_group)


# Faults of layout, state and size, after the public reports that the suite's tests name.
class SoundLayouts(SoundBf16):
    name = "sound.layouts"
    features = (*SoundBf16.features, "strided_inputs", "unaligned_inputs")


class _Misreads(SoundLayouts):
    def compute(self, batch):
        return super().compute(replace(batch, **{self.which: self.read(getattr(batch, self.which))}))


def misreads(name, which, read):
    register(name, _Misreads, which=which, read=staticmethod(read))


def by_key(key):
    """Keeps the last input for as long as `key` gives the same."""
    last = {}

    def read(tensor):
        if key(tensor) not in last:
            last.clear()
            last[key(tensor)] = tensor.clone()
        return last[key(tensor)]

    return read


for which in ("x", "ids", "routing_weights"):
    misreads(f"takes_{which}_for_dense", which, lambda tensor: tensor.as_strided(tensor.shape, (tensor.shape[1], 1)))
    misreads(f"keeps_{which}_by_address", which, by_key(lambda tensor: (tensor.data_ptr(), tensor.shape)))
misreads("knows_only_the_row_stride", "ids", lambda ids: ids if ids.stride(1) == 1 else ids.T.reshape(ids.shape))
misreads(
    "rounds_the_address_down",
    "x",
    lambda x: x.as_strided(x.shape, x.stride(), x.storage_offset() - x.data_ptr() % 16 // x.itemsize),
)


class _KeepsWeights(SoundBf16):
    def load(self, weights):
        super().load(weights)
        # Only the last layer's weights are kept, and only this test's case has a second layer of their shape there.
        key = id(weights.gate.data), weights.gate.data.data_ptr(), weights.gate.data.shape
        if key != getattr(type(self), "key", None):
            type(self).key, type(self).kept, type(self).alive = key, {}, weights
        self.decoded = self.kept


register("keeps_weights_by_address", _KeepsWeights)


def short_last_chunk(chunk):
    def ids(values, _):
        values, tail = values.clone(), len(values) % chunk
        if len(values) > chunk and tail:
            values[-tail:].view(-1)[tail:] = -1
        return values

    return ids


for size in (512, 4096, 65536):
    fault(f"short_last_chunk_of_{size}", SoundBf16, ids=short_last_chunk(size))
fault("token_index_in_16_bits", SoundBf16, rows=lambda rows: rows % 65536)
fault("at_most_65535_rows_an_expert", SoundBf16, rows=lambda rows: rows[:65535])
fault("table_of_1024_experts", SoundBf16, place=lambda expert_map, expert: int(expert_map[expert % 1024]))
fault("at_most_16_slots_a_token", SoundBf16, rows=lambda rows: rows[rows[:, 1] < 16])


class _OverflowsFp16(SoundFp8):
    """Its large weights are spared, so only large activations can show it."""

    def project(self, x, name, place):
        if name == "down" and self.decode(self.weights.up, place).abs().max() < 10:
            x = torch.where(x.abs() > 65504, x * torch.inf, x)
        return super().project(x, name, place)


register("overflows_fp16_before_down", _OverflowsFp16)


class SoundLayers(Kernel):
    """Every activation, with biases, in fp32 steps that a fault can replace."""

    name = "sound.layers"
    formats = ("fp32",)
    features = LAYER_FEATURES
    described = pair = staticmethod(same)
    biases = 1

    def load(self, weights):
        self.weights, self.layer = weights, self.described(weights.layer)

    def activate(self, gate, up):
        return self.layer.activate(gate, up)

    def project(self, x, name, expert):
        matrices = getattr(self.weights, name)
        return x @ matrices.data[expert].T + (0 if matrices.bias is None else self.biases * matrices.bias[expert])

    def bind(self, batch):
        def call():
            batch.out.zero_()
            for expert in batch.ids.unique().tolist():
                tokens, slots = (batch.ids == expert).nonzero().T
                mix, early = batch.routing_weights[tokens, slots, None], self.layer.weights_on_input
                x = batch.x[tokens] * (mix if early else 1)
                gate, up = self.pair([self.project(x, name, expert) for name in ("gate", "up")], self.layer)
                down = self.project(self.activate(gate, up), "down", expert)
                batch.out.index_add_(0, tokens, down * (1 if early else mix))

        return call


def instead(wanted, **changes):
    return lambda layer: replace(layer, **changes) if layer.activation == wanted else layer


def clamping(low_gate, high_gate, low_up):
    def activate(self, gate, up):
        if self.layer.activation != "clamped_silu":
            return self.layer.activate(gate, up)
        limit = self.layer.limit
        return silu(gate.clamp(low_gate * limit, high_gate * limit)) * up.clamp(low_up * limit, limit)

    return activate


def still_interleaved(pair, layer):
    return torch.stack(pair, 2).flatten(1).chunk(2, 1) if layer.activation == "swiglu_oai" else pair


SOUND = [*SOUND, SoundLayouts, SoundLayers]
fault("no_clamp", SoundLayers, described=instead("clamped_silu", activation="silu"))
fault("no_clamp_in_gpt_oss", SoundLayers, described=instead("swiglu_oai", limit=0))
fault("alpha_of_one", SoundLayers, described=instead("swiglu_oai", alpha=1))
fault("tanh_for_exact_gelu", SoundLayers, described=instead("gelu", activation="gelu_tanh"))
fault("one_soft_cap_for_both", SoundLayers, described=instead("soft_caps", up_limit=4))
fault("routing_weights_on_the_output", SoundLayers, described=instead("silu", weights_on_input=False))
fault("gate_and_up_still_interleaved", SoundLayers, pair=still_interleaved)
register("gate_clamped_from_below", SoundLayers, activate=clamping(-1, 1e9, -1))
register("up_clamped_from_above_only", SoundLayers, activate=clamping(-1e9, 1, -1e9))
register("bias_dropped", SoundLayers, biases=0)
register("bias_added_twice", SoundLayers, biases=2)
