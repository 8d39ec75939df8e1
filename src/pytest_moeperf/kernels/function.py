"""A plain function as an adapter."""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any, ClassVar, overload

from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import BadInput
from ..formats import get_format
from ..ops.base import format_of, formats_of
from ..ops.calibration import CALIBRATED
from ..ops.case import DEFAULT_OPERATION, Case
from ..ops.forward import ACTIVATIONS, w13_order_of
from ..ops.layer import LayerBatch
from ..ops.recipes import usual_arithmetic
from ..ops.weights import LayerWeights
from .base import UNKNOWN, Call, Kernel
from .layer_call import InPlaceUse, LayerCall
from .layer_values import layer_values, needed_for
from .locations import Location
from .signature import Signature
from .stacking import why_not_joined
from .validation import MEMBERS, validate

Function = Callable[..., object]
NEEDED_FOR_FEATURES = {
    "biases": ("w13_bias", "w2_bias"),
    "expert_map": ("expert_map",),
    "expert_parallel": ("expert_map",),
    "weights_on_input": ("apply_router_weight_on_input",),
    **dict.fromkeys(ACTIVATIONS, ("activation",)),
}
# The suite sets the first five, and the function takes the place of the others.
NOT_GIVEN = ("threads", "numa_nodes", "max_tokens", "device", "on_emulator", "load", "bind")


class FunctionKernel(Kernel):
    formats: ClassVar[tuple[str, ...]] = ("bf16",)
    function: ClassVar[Function]
    home: ClassVar[Location | None] = None
    """Where the function is imported from. A dump's script must import it too."""
    imports_suite: ClassVar[bool] = False
    """That module calls `as_kernel`, so a script cannot do without this package."""
    signature: ClassVar[Signature]
    in_place_uses: ClassVar[dict[object, InPlaceUse]]
    """For each format, setting and number of tokens."""
    w13_order: ClassVar[str | None] = None
    given: ClassVar[frozenset[str]] = frozenset()
    """The members that the user gave."""

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        if cls.arithmetic is not Kernel.arithmetic:
            return cls.arithmetic
        weight_format = format_of(case)
        is_static = weight_format.name in CALIBRATED and cls.signature.names("a1_scale")
        depth = max(case.hidden, case.intermediate)
        usual = usual_arithmetic(weight_format, weight_format.activation_dtype, is_static, depth)
        # The functions of vLLM and SGLang, which have this flag, take one static scale for all the experts.
        takes_one_scale = is_static and usual.activations == "fp8" and cls.signature.names("use_fp8_w8a8")
        return replace(usual, per_tensor=True) if takes_one_scale else usual

    def version(self) -> str:
        modules = (self.requires, self.requires.partition(".")[0])
        versions = [getattr(sys.modules.get(module), "__version__", None) for module in modules]
        return str(versions[0] or versions[1] or UNKNOWN)

    def unsupported(self, case: Case) -> str | None:
        if not case.description.gated:
            return None
        gate, up, _ = formats_of(case)
        return why_not_joined(
            gate, up, case.intermediate, w13_order_of(self.w13_order, case.description.activation) == "interleaved"
        )

    def load(self, weights: LayerWeights) -> None:
        arithmetic = self.arithmetic_for(Case(format=weights.up.format.name))
        values = layer_values(weights, arithmetic, w13_order_of(self.w13_order, weights.layer.activation), self.device)
        setting = {name: getattr(self, name) for name in self.tunables}
        self._values = values | setting
        self._variant = (weights.up.format, *setting.values())

    def bind(self, batch: LayerBatch) -> Call:
        # While a script is recorded, only an import gives the function in a form whose calls are seen.
        function = self.home.load() if self.home else type(self).function
        values = self._values | {"topk_weights": batch.routing_weights, "topk_ids": batch.ids, "out": batch.out}

        def call_on(x: Tensor) -> Call:
            positional, keywords = self.signature.arguments(values | {"x": x})
            return lambda: function(*positional, **keywords)

        unseen = InPlaceUse(works_in_place=False if self.signature.names("out") else None)
        return LayerCall(call_on, batch, self.in_place_uses.setdefault((self._variant, len(batch.x)), unseen))


@overload
def as_kernel(function: Function, /, **members: Any) -> type[Kernel]: ...
@overload
def as_kernel(**members: Any) -> Callable[[Function], type[Kernel]]: ...
def as_kernel(function: Function | None = None, /, **members: Any) -> object:
    """Make an adapter of a function that computes a MoE layer.

    It takes `function(x, w13, w2, topk_weights, topk_ids) -> output`, and any of an adapter's members as keywords. The
    default is bf16 weights on the CPU. It returns a subclass of `Kernel`, or without a function a decorator.

    `w13` is [experts, 2 * intermediate, hidden] with gate first, and `w2` is [experts, hidden, intermediate]. Arguments
    go by the parameters' names, so a function that names `w13_scale`, `w2_bias`, `activation` or `out` gets those too.
    They have the names and layouts of `assert_moe_close`, and `w13_order` is a keyword here as it is there.

    Example, in my_moe.py:

        def fused_moe(x, w13, w2, topk_weights, topk_ids, w13_scale, w2_scale): ...

        Mine = as_kernel(fused_moe, formats=("fp8_block",), hardware=Needs("cuda"))

        $ pytest --pyargs pytest_moeperf.suite --moe-kernel=my_moe:Mine
    """
    if function is None:
        return partial(as_kernel, **members)
    if isinstance(function, type) or not callable(function):
        raise BadInput(f"as_kernel takes a function or another callable object, not {function!r}")
    _check_names(members)
    tunables = members.get("tunables", {})
    signature, home = Signature.of(function, tunables), Location.of(function)
    defaults = {name: signature.default_of(name) for name in tunables}
    attributes = {
        **{name: value for name, value in defaults.items() if value is not inspect.Parameter.empty},
        **_named_after(home or Location("function", "unnamed")),
        "requires": home.module if home else "",
        **{name: _as_member(name, value) for name, value in members.items()},
        "function": staticmethod(function),
        "home": home,
        "signature": signature,
        "in_place_uses": {},
        "given": frozenset(members),
    }
    adapter: type[FunctionKernel] = type(getattr(function, "__name__", "Function"), (FunctionKernel,), attributes)
    validate(adapter)
    _check_parameters(adapter)
    return adapter


def found_at(location: Location, value: Function | type[FunctionKernel]) -> type[Kernel]:
    """The adapter for a function, or for a result of `as_kernel`, that a module has under this name."""
    adapter: Any = value if isinstance(value, type) else as_kernel(value)
    inner = Location(location.module, f"{location.name}.function") if adapter is value else location
    # A decorated function's name has come to mean its adapter, and a lambda has none.
    home = Location.of(adapter.function) or inner
    derived = {**_named_after(location), "requires": home.module}
    attributes: dict[str, object] = {
        name: attribute for name, attribute in derived.items() if name not in adapter.given
    }
    attributes |= {"home": home, "imports_suite": adapter is value and home.module == location.module}
    return type(location.name, (adapter,), {**attributes, "_location": location})


def _named_after(location: Location) -> dict[str, str]:
    return {"name": re.sub(r"[^\w.]", "_", f"{location.module}.{location.name}", flags=re.ASCII)}


def _check_names(members: dict[str, Any]) -> None:
    if members.get("operation", DEFAULT_OPERATION) != DEFAULT_OPERATION or {"load", "bind"} & members.keys():
        raise BadInput("as_kernel is for a whole layer; for another operation, `load` or `bind`, extend Kernel")
    w13_order_of(members.get("w13_order"), "silu")
    tunables = members.get("tunables", {})
    if not isinstance(tunables, dict):
        raise BadInput('tunables must be a dict of tuples, such as {"block": (16, 64, 256)}')
    known = sorted({*MEMBERS, "w13_order", *map(str, tunables)}.difference(NOT_GIVEN))
    for name in members:
        if name not in known:
            close = get_close_matches(name, known, 1)
            cure = f"did you mean {close[0]}?" if close else "give a function's own arguments with functools.partial"
            cure = 'for a GPU, give hardware=Needs("cuda")' if name == "device" else cure
            raise BadInput(f"as_kernel has no keyword {name}; {cure}")


def _as_member(name: str, value: Any) -> object:
    """A method may be given as a function without `self` or `cls`."""
    usual: Any = getattr(FunctionKernel, name, None)
    if not inspect.isroutine(usual) or isinstance(value, classmethod):
        return value
    if not callable(value):
        raise BadInput(f"{name} is a method, so give a function, such as {name}=lambda ...: {value!r}")
    takes_self = next(iter(inspect.signature(value).parameters), "") in ("self", "cls")

    def method(self: object, *arguments: object) -> object:
        result = value(self, *arguments) if takes_self else value(*arguments)
        if name == "unsupported":
            # What no function can be given stays unsupported.
            return result or usual(self, *arguments)
        return result

    return classmethod(method) if inspect.ismethod(usual) else method


def _check_parameters(adapter: type[FunctionKernel]) -> None:
    """What is declared must be able to reach the function, or every case would fail as a wrong result."""
    # A function that always has some feature need not be told, if it refuses the other cases.
    features = () if "unsupported" in adapter.given else adapter.features
    needs = {f"the feature {name}": NEEDED_FOR_FEATURES.get(name, ()) for name in features}
    needs |= {f"the tunable {name}": (name,) for name in adapter.tunables}
    for name in (*adapter.formats, *adapter.mixed_formats):
        is_static = adapter.arithmetic_for(Case(format=name)).static_scales
        needs[f"the format {name}"] = (*needed_for(get_format(name)), *(("a1_scale", "a2_scale") if is_static else ()))
    for what, values in needs.items():
        missing = [value for value in values if not adapter.signature.takes(value)]
        if missing:
            raise BadInput(f"for {what}, {adapter.__name__} must also take {' and '.join(missing)}")
