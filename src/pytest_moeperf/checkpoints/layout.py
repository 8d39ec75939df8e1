"""Where a layer's experts and router lie among the tensors of a safetensors checkpoint."""

import re
from collections import defaultdict

from torch import Tensor

from ..core.errors import BadInput
from ..models.files import ModelFiles, read_json
from ..models.model import Model
from .encodings import ENCODINGS, FLOATS, Spelling
from .reader import Reader, RouterTensors, matrix_shape, own_rows, refuse_unknown
from .stored import Stored
from .tensors import Tensors

_EXPERT = re.compile(
    r"(?P<prefix>(?:.*\.)?(?:layers|blocks|h)\.(?P<layer>\d+)\.(?:.*\.)?)"
    r"(?:experts\.(?:\d+\.)?(?:down_proj|w2)|output_linear)(?:[._].*)?"
)
_NOT_LANGUAGE = re.compile(r"vision|visual|audio|talker|mtp|shared")
_ROUTERS = ("gate", "router", "router.layer", "router.proj", "router.gate", "gate.wg")
_CORRECTIONS = re.compile(r"(\w+\.)?(e_score_correction_bias|expert_bias)")
# The spellings of gate, up and down. `{}` is an expert's number, and one name twice is gate's rows and then up's.
_NAMINGS = (
    ("experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"),
    ("experts.{}.w1", "experts.{}.w3", "experts.{}.w2"),
    ("experts.{}.gate_up_proj", "experts.{}.gate_up_proj", "experts.{}.down_proj"),
    ("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"),
    ("experts.gate_proj", "experts.up_proj", "experts.down_proj"),
    ("input_linear", "input_linear", "output_linear"),
)
_BIASES = (".bias", "_bias")
_OF_EXPERTS = re.compile(r"experts\.|(in|out)put_linear")
_MATRIX = re.compile(r".*?(_proj|\.w\d|put_linear)")
# These are for kernels that quantize activations, or repeat what is known. They leave the weights as they are.
_HARMLESS = re.compile(r"[._](input_(global_scale|scale|zero_point)|activation_scale|weight_shape)")


class SafetensorsReader(Reader):
    def __init__(self, files: ModelFiles, layer: int | None) -> None:
        self._tensors, prefixes = Tensors(files), defaultdict(set)
        for name in self._tensors.shards:
            if (match := _EXPERT.fullmatch(name)) and not _NOT_LANGUAGE.search(name):
                prefixes[int(match["layer"])].add(match["prefix"])
        if not prefixes:
            raise BadInput("no tensor is named like an expert's, such as layers.0.mlp.experts.0.down_proj.weight")
        self.choose(prefixes, layer)
        self._prefix, *others = sorted(prefixes[self.layer])
        if others:
            raise BadInput(f"layer {self.layer} is ambiguous: it has experts under both {self._prefix} and {others[0]}")
        self._stems = self._find_stems()
        self._suffixes = self._find_suffixes()
        self._fused = self._stems.get("gate") == self._stems["up"]
        # gpt-oss alone has this tensor, and it alone gives gate the even rows.
        self._interleaved = f"{self._prefix}experts.gate_up_proj_bias" in self._tensors.shards
        quantization = read_json(files.config()).get("quantization_config")
        self._zero_offset = int(not isinstance(quantization, dict) or "gptq_v2" not in quantization.values())

    def has(self, matrix: str, bias: bool = False) -> bool:
        return matrix in self._stems and (not bias or bool(self._suffix(self._stems[matrix], _BIASES)))

    def stored(self, matrix: str, expert: int, model: Model) -> Stored:
        spelling, suffix = self._spelling(matrix, expert, model), self._codes_suffix(matrix)
        whole = ENCODINGS[suffix](spelling, suffix)
        unused = self._suffixes[spelling.name("")] - spelling.used - {self._suffix(spelling.stem, _BIASES)}
        refuse_unknown(spelling.name(key) for key in unused if not _HARMLESS.fullmatch(key))
        return whole.of_rows(own_rows(matrix, model, self._fused, self._interleaved))

    def bias(self, matrix: str, expert: int, model: Model) -> Tensor:
        spelling = self._spelling(matrix, expert, model)
        bias = spelling.read(self._suffix(spelling.stem, _BIASES) or _BIASES[0], spelling.rows, dtypes=FLOATS)
        return bias[own_rows(matrix, model, self._fused, self._interleaved)]

    def tensor_name(self, matrix: str, expert: int) -> str:
        return self._stems[matrix].replace("{}", str(expert)) + self._codes_suffix(matrix)

    def sample(self) -> Tensor:
        return self._tensors.read(self.tensor_name("down", 0), None if "{}" in self._stems["down"] else 0)[:8]

    def router(self, model: Model) -> RouterTensors | None:
        tensors, shape = self._tensors, [model.experts, model.hidden]
        stems = (self._prefix + name for name in _ROUTERS)
        stem = next(
            (s for s in stems if f"{s}.weight" in tensors.shards and tensors[f"{s}.weight"].get_shape() == shape), ""
        )
        if not stem or f"{stem}.tid2eid" in tensors.shards:
            return None
        corrections = (name for name in tensors.shards if _CORRECTIONS.fullmatch(name.removeprefix(self._prefix)))
        bias, correction = f"{stem}.bias", next(corrections, "")
        # DeepSeek's own code calls the correction the router's bias.
        if stem.endswith(".ffn.gate") and not correction:
            bias, correction = "", bias
        names = (bias, correction, f"{self._prefix}router.scale", f"{self._prefix}router.per_expert_scale")
        others = (tensors.read(name) if name in tensors.shards else None for name in names)
        return RouterTensors(tensors.read(f"{stem}.weight"), *others)

    def _spelling(self, matrix: str, expert: int, model: Model) -> Spelling:
        shape = matrix_shape(matrix, model, self._fused)
        return Spelling(
            self._tensors, self._stems[matrix], expert, *shape, self._zero_offset, self._is_transposed(model)
        )

    def _is_transposed(self, model: Model) -> bool:
        """Some fused checkpoints hold [E, K, N]. Where down is square, gate and up together are not."""
        if "{}" in self._stems["down"] or self._codes_suffix("down"):
            return False
        return any(
            self._tensors[self.tensor_name(matrix, 0)].get_shape()[1:2] != [matrix_shape(matrix, model, self._fused)[0]]
            for matrix in ("up", "down")
        )

    def _find_suffixes(self) -> dict[str, set[str]]:
        """What follows each matrix's name among the tensors, so that none of them can be passed over."""
        suffixes = defaultdict(set)
        for name in self._tensors.shards:
            if name.startswith(self._prefix) and _OF_EXPERTS.match(own := name.removeprefix(self._prefix)):
                stem = match[0] if (match := _MATRIX.match(own)) else ""
                if self._prefix + re.sub(r"\.\d+\.", ".{}.", stem) not in self._stems.values():
                    refuse_unknown([name])
                suffixes[self._prefix + stem].add(own.removeprefix(stem))
        return suffixes

    def _suffix(self, stem: str, suffixes: tuple[str, ...]) -> str | None:
        return next((suffix for suffix in suffixes if stem.replace("{}", "0") + suffix in self._tensors.shards), None)

    def _codes_suffix(self, matrix: str) -> str:
        return self._suffix(self._stems[matrix], (*ENCODINGS,)) or ""

    def _find_stems(self) -> dict[str, str]:
        """A layer without a gate is ungated."""
        for naming in _NAMINGS:
            stems = {matrix: self._prefix + name for matrix, name in zip(("gate", "up", "down"), naming, strict=True)}
            present = {matrix: stem for matrix, stem in stems.items() if self._suffix(stem, (*ENCODINGS,)) is not None}
            if present.keys() >= {"up", "down"}:
                return present
        raise BadInput(f"the experts under {self._prefix} have no up and down matrices by any known name")
