"""Which of a layer's values each parameter of a function asks for. The parameters' names decide."""

import inspect
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from inspect import Parameter
from typing import Any

import torch

from ..core.errors import BadInput
from ..models.model import VLLM_ACTIVATIONS
from ..ops.forward import w13_order_of

CORE = ("x", "w13", "w2", "topk_weights", "topk_ids")
USUAL_SIGNATURE = f"({', '.join(CORE)})"
# Each value by its own name, with the names that vLLM, SGLang, transformers, FlashInfer and Liger have for it.
OTHER_NAMES = {
    "x": "hidden_states input inputs a",
    "w13": "w1 w13_weight w1_weight w1_q gate_up gate_up_proj gate_up_weight fc1_expert_weights gemm1_weights wi",
    "w2": "w2_weight w2_q down down_proj down_weight fc2_expert_weights gemm2_weights wo",
    "topk_weights": "topk_weight top_k_weights routing_weights router_weights topk_scores token_final_scales",
    "topk_ids": "topk_idx topk_indices top_k_index selected_experts token_selected_experts expert_indices expert_ids",
    "out": "output",
    "w13_scale": "w1_scale w13_scales w1_scales w13_weight_scale w1_s",
    "w2_scale": "w2_scales w2_weight_scale w2_s",
    "w13_zp": "w1_zp",
    "w2_zp": "",
    "w13_global_scale": "w1_global_scale w13_weight_scale_2",
    "w2_global_scale": "w2_weight_scale_2",
    "w13_bias": "w1_bias b1 bias1 gate_up_proj_bias",
    "w2_bias": "b2 bias2 down_proj_bias",
    "a1_scale": "a13_scale w13_input_scale",
    "a2_scale": "w2_input_scale",
    "activation": "act",
    "limit": "swiglu_limit gemm1_limit",
    "up_limit": "",
    "alpha": "swiglu_alpha gemm1_alpha activation_alpha",
    "expert_map": "",
    "apply_router_weight_on_input": "",
    "format": "",
    "block_shape": "block_size",
    "global_num_experts": "num_experts len_experts",
    "top_k": "topk",
    "is_gated": "",
    "w13_order": "",
    "gate_up_interleaved": "",
    "inplace": "",
    "use_fp8_w8a8": "",
    "use_int8_w8a8": "",
    "use_int8_w8a16": "",
    "use_int4_w4a16": "",
    "per_channel_quant": "",
}
# Elsewhere these names may mean something else, such as a tile's size, so a default of the function's own stands.
ONLY_IF_REQUIRED = ("a", "input", "inputs", "down", "block_size")
# A function's **keywords get only these, which `assert_moe_close` takes too.
FOR_ANY_KEYWORDS = (
    *(f"{matrix}_{part}" for matrix in ("w13", "w2") for part in ("scale", "global_scale", "bias")),
    *("a1_scale", "a2_scale", "activation", "limit", "up_limit", "alpha", "expert_map", "apply_router_weight_on_input"),
    "w13_order",
)
# A function that is not told these takes them for granted.
USUAL = {"activation": "silu", "apply_router_weight_on_input": False}
_MEANINGS = {name: value for value, others in OTHER_NAMES.items() for name in (value, *others.split())}
_ID_WORDS = {"id", "ids", "idx", "idxs", "index", "indexes", "ind", "inds", "indices", "experts", "sel", "selected"}
_ROUTER_WORDS = {"score", "logits", "gating"}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    meanings: Mapping[str, str]
    """By a parameter's name, the value that it gets."""
    takes_any_keyword: bool

    @classmethod
    def of(cls, function: object, tunables: Collection[str] = ()) -> "Signature":
        """Raises BadInput if the function needs something that a layer does not have."""
        declared = _declared_parameters(function)
        parameters = _without_variadics(declared)
        meanings: dict[str, str] = {}
        for parameter in parameters:
            meaning = parameter.name if parameter.name in tunables else _MEANINGS.get(parameter.name)
            is_doubtful = parameter.name in ONLY_IF_REQUIRED and not _is_required(parameter)
            is_doubtful |= meaning == "out" and isinstance(parameter.default, bool)
            if meaning and meaning not in meanings.values() and not is_doubtful:
                meanings[parameter.name] = meaning
        meanings |= _guessed(parameters, meanings)
        unfilled = [p.name for p in parameters if _is_required(p) and p.name not in meanings]
        if unfilled:
            raise BadInput(
                f"the suite has no value for its parameter {', '.join(unfilled)}; give that with functools.partial, "
                f"or wrap it in a function of {USUAL_SIGNATURE}"
            )
        missing = [value for value in CORE if value not in meanings.values()]
        if missing:
            raise BadInput(f"it has no parameter for {', '.join(missing)}; a layer's function takes {USUAL_SIGNATURE}")
        return cls(tuple(parameters), meanings, any(p.kind is Parameter.VAR_KEYWORD for p in declared))

    def names(self, value: str) -> bool:
        return value in self.meanings.values()

    def takes(self, value: str) -> bool:
        return self.names(value) or (self.takes_any_keyword and value in FOR_ANY_KEYWORDS)

    def default_of(self, name: str) -> object:
        return next((parameter.default for parameter in self.parameters if parameter.name == name), Parameter.empty)

    def arguments(self, values: Mapping[str, object]) -> tuple[list[object], dict[str, object]]:
        """The positional and the keyword arguments. A value that is None or absent leaves a parameter its default."""
        positional: list[object] = []
        keywords: dict[str, object] = {}
        for parameter in self.parameters:
            value = _as_wanted(parameter, values.get(self.meanings.get(parameter.name, "")))
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(parameter.default if value is None and not _is_required(parameter) else value)
            elif parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and _is_required(parameter):
                # A decorator's wrapper may pass on nothing but positional arguments.
                positional.append(value)
            elif value is not None or _is_required(parameter):
                keywords[parameter.name] = value
        usual = USUAL | {"w13_order": w13_order_of(None, str(values.get("activation")))}
        for name in FOR_ANY_KEYWORDS if self.takes_any_keyword else ():
            value = values.get(name)
            if value is not None and not self.names(name) and not (name in usual and value == usual[name]):
                keywords[name] = value
        return positional, keywords


def _declared_parameters(function: Any) -> list[Parameter]:
    """Modules, autograd functions and operators all claim to take anything, and have their names elsewhere."""
    if isinstance(function, torch.nn.Module):
        # torch.compile wraps a module in another.
        return _declared_parameters(getattr(function, "_orig_mod", function).forward)
    if isinstance(function, partial):
        return _left_by(function)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and function.__name__ == "apply":
        parameters = _declared_parameters(owner.forward)
        takes_context = owner.setup_context is torch.autograd.Function.setup_context
        return [p.replace(kind=Parameter.POSITIONAL_ONLY) for p in parameters[takes_context:] if p.kind in _POSITIONAL]
    # An operator is a packet of overloads, or one of them, or the result of torch.library.custom_op.
    for operator in (function, getattr(function, "default", None), getattr(function, "_opoverload", None)):
        if isinstance(operator, torch._ops.OpOverload):
            return [_from_schema(argument) for argument in operator._schema.arguments]
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return _from_docstring(function)


def _left_by(function: partial[object]) -> list[Parameter]:
    """The parameters that it has not filled. Those that follow one of its keywords can only be keywords too."""
    parameters, to_drop, follows_a_keyword = [], len(function.args), False
    for parameter in _declared_parameters(function.func):
        is_positional = parameter.kind in _POSITIONAL
        if is_positional and to_drop:
            to_drop -= 1
        elif parameter.name in function.keywords:
            follows_a_keyword |= is_positional
        elif is_positional and follows_a_keyword:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
        else:
            parameters.append(parameter)
    return parameters


def _from_schema(argument: Any) -> Parameter:
    kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    return Parameter(argument.name, kind, default=default)


def _from_docstring(function: object) -> list[Parameter]:
    """pybind11 and nanobind have the signature only there, as in `f(x: Tensor, topk: int = 2) -> Tensor`."""
    first_line = (function.__doc__ or "").partition("\n")[0]
    declared = re.findall(r"[(,] ?([A-Za-z_]\w*): (.*?)(?=, [A-Za-z_]\w*: |\) ->|$)", first_line)
    parameters = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None if " = " in rest else Parameter.empty)
        for name, rest in declared
    ]
    return parameters or [Parameter("arguments", Parameter.VAR_POSITIONAL)]


def _without_variadics(declared: list[Parameter]) -> list[Parameter]:
    """*arguments stands for those of the usual five that do not come before it."""
    parameters: list[Parameter] = []
    for parameter in declared:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            named = {_MEANINGS.get(other.name) for other in declared if other is not parameter}
            rest = [value for value in CORE[len(parameters) :] if value not in named]
            parameters += [Parameter(value, Parameter.POSITIONAL_ONLY) for value in rest]
        elif parameter.kind is not Parameter.VAR_KEYWORD:
            parameters.append(parameter)
    return parameters


def _guessed(parameters: list[Parameter], meanings: Mapping[str, str]) -> dict[str, str]:
    """Unknown names among the first five get the usual values in the usual order, unless one sounds like the ids."""
    leading = [p for p in parameters if meanings.get(p.name, "x") in CORE][: len(CORE)]
    unknown = [p.name for p in leading if p.name not in meanings and _is_required(p)]
    missing = [value for value in CORE if value not in meanings.values()]
    words = {name: set(name.lower().split("_")) for name in unknown}
    like_ids = [name for name in unknown if words[name] & _ID_WORDS] if "topk_ids" in missing else []
    routers = [name for name in unknown if words[name] & _ROUTER_WORDS]
    if routers and "topk_ids" in missing and not like_ids:
        raise BadInput(
            f"it does its own routing from {routers[0]}; name the function that comes after it, of {USUAL_SIGNATURE}"
        )
    # Where the ids come before unknown weights, the order is not the usual one, and a guess would likely be wrong.
    if len(unknown) != len(missing) or (like_ids and "w2" in missing and like_ids[-1] not in unknown[-2:]):
        return {}
    if like_ids:
        unknown.append(unknown.pop(unknown.index(like_ids[-1])))
    return dict(zip(unknown, missing, strict=True))


def _as_wanted(parameter: Parameter, value: object) -> object:
    """An activation's name is given in the form of the parameter's default."""
    if not (isinstance(value, str) and _MEANINGS.get(parameter.name) == "activation"):
        return value
    if isinstance(parameter.default, Enum):
        spellings = (value, VLLM_ACTIVATIONS.get(value))
        return next((member for member in type(parameter.default) if member.name.lower() in spellings), value)
    is_a_function = callable(parameter.default) and not _is_required(parameter)
    return None if is_a_function and value == USUAL["activation"] else value


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty
