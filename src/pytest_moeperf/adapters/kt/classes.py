"""What differs between kt-kernel's MoE classes."""

from dataclasses import dataclass

from pytest_moeperf import Arithmetic, Deployment, Serving, cpu_flags

from .serving import serving_with

# KTransformers chooses a class by a method for each format, and then by the CPU or by a variable.
METHODS = {"int4": "RAWINT4", "int4_absmax": "AMXINT4", "int8_absmax": "AMXINT8", "gptq": "GPTQ_INT4", "bf16": "BF16"}
METHODS |= {"fp8_block": "FP8", "fp8_channel": "FP8_PERCHANNEL", "mxfp4": "MXFP4", "mxfp8": "MXFP8"}
BACKENDS = {"AMXInt4_KGroupBlocked": "blocked", "AVXVNNI256GPTQInt4Packed": "packed"}
BACKENDS |= {"AMX": "amx", "AVXVNNI": "avxvnni", "AVX2": "avx2"}


@dataclass(frozen=True)
class KtClass:
    name: str
    """The library's, without `_MOE`."""
    format: str
    bits: int
    int8: str | None = None
    """Activations are quantized to int8 per `row` or per `group` of weights. Otherwise they stay bf16."""
    multiple: int = 1
    """It refuses widths that are not multiples of this."""
    groups: tuple[int, ...] = ()
    tiles: bool = False
    """It contains tile instructions. The other `AMX*` classes are AVX-512 code on every CPU."""
    at_load: bool = False
    """It takes bf16 weights and quantizes them itself."""
    exports: bool = False
    zero_point: bool = False
    per_channel: bool = False
    short_blocks: bool = False
    """In one pool, its layer takes widths that end within a block of scales."""

    @property
    def method(self) -> str | None:
        """The server cannot choose a class that has none."""
        # This class needs only AVX-512, but KTransformers refuses it on a CPU without tiles.
        if self.name == "AMXMXFP8_KGroup" and "amx_tile" not in cpu_flags():
            return None
        return METHODS.get(self.format)

    @property
    def variables(self) -> list[str]:
        """Those that make the server choose this class among the classes of its method."""
        backend = next(its for start, its in BACKENDS.items() if self.name.startswith(start))
        if self.method in ("RAWINT4", "GPTQ_INT4", "MXFP4", "MXFP8"):
            return [f"KT_{self.method}_BACKEND={backend}"]
        return ["KT_KERNEL_CPU_VARIANT=avx2"] if backend == "avx2" else []

    @property
    def runtime(self) -> str:
        return " and ".join([f"KTransformers with --kt-method {self.method}", *self.variables]) if self.method else ""

    def serving(self, deployment: Deployment) -> Serving | None:
        return serving_with(self.method, deployment, self.variables) if self.method else None

    def arithmetic(self, group: int, pools: int) -> Arithmetic:
        if self.int8 is None:
            return Arithmetic()
        return Arithmetic(
            activations="int8",
            group=group if self.int8 == "group" else None,
            offset_on_exact_input=self.format.startswith("int4_minmax"),
            # Each sub-pool has a slice of `down`. Only scales that span a whole row change when it is cut.
            down_slices=pools if self.int8 == "row" else 1,
        )


CLASSES = [
    KtClass("AMXInt4_KGroup", "int4", 4, "group", 32, (64, 128), exports=True),
    KtClass("AMXInt4_KGroupBlocked", "int4", 4, "group", 64, (64, 128), exports=True),
    KtClass("AMXBF16", "bf16", 16, tiles=True, exports=True),
    KtClass("AMXInt8", "int8_absmax", 8, "row", 64, tiles=True, at_load=True),
    KtClass("AMXInt4", "int4_absmax", 4, "row", 128, tiles=True, at_load=True),
    KtClass("AMXInt4_1", "int4_minmax", 4, "row", 128, tiles=True, at_load=True),
    KtClass("AMXInt4_1KGroup", "int4_minmax_k", 4, "group", 128, (32, 128), tiles=True, at_load=True, zero_point=True),
    KtClass("AMXFP8", "fp8_block", 8, exports=True),
    KtClass("AMXFP8PerChannel", "fp8_channel", 8, exports=True, per_channel=True),
    KtClass("AMXFP4_KGroup", "mxfp4", 4, None, 32, (64,), exports=True),
    KtClass("AMXMXFP8_KGroup", "mxfp8", 8, None, 32, exports=True),
    KtClass("AVX2BF16", "bf16", 16, exports=True),
    KtClass("AVX2FP8", "fp8_block", 8, exports=True, short_blocks=True),
    KtClass("AVX2RawInt4", "int4", 4, groups=(64, 128), exports=True),
    KtClass("AVX2GPTQInt4", "gptq", 4, groups=(32, 64)),
    KtClass("AVX2MXFP4", "mxfp4", 4, groups=(64,), exports=True),
    KtClass("AVX2MXFP8", "mxfp8", 8, exports=True),
    KtClass("AVXVNNI256RawInt4", "int4", 4, "group", groups=(64, 128)),
    KtClass("AVXVNNI256GPTQInt4", "gptq", 4, "group", groups=(32, 64)),
    KtClass("AVXVNNI256GPTQInt4Packed", "gptq", 4, "group", groups=(32, 64)),
]
