"""Making each call of the library, and writing it down.

What the adapter computes before the library sees it is saved as data. Whatever may depend on the library is written as
a statement, or the script would keep the faulty result and go on failing after a fix.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves, tree_map

from ...formats.base import Format
from ...formats.matrices import Matrices
from ..trees import named_tensors
from .program import NotRecordable, Program
from .proxy import UNKNOWN, Proxy
from .tensors import MAX_LITERAL, Tensors

PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size)
# Linux maps memory above this, and no size or flag comes near it.
LOWEST_ADDRESS = 1 << 40
Named = Mapping[str, object]


class Recorder:
    def __init__(self, program: Program, tensors: Tensors, dry_run: bool) -> None:
        self.program, self._tensors, self._dry_run = program, tensors, dry_run
        self.raised = ""
        self.is_paused = False
        """The library is running, or we are."""
        self.module_names: dict[ModuleType, str] = {}
        self._handles: dict[int, str] = {}
        """The variables of the addresses that the library returned."""
        self._has_called = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    @contextmanager
    def watching_torch(self) -> Iterator[None]:
        # A mode sees every function of torch but this one.
        from_numpy = partial(self.torch_call, torch.from_numpy, "torch.from_numpy")
        with _Mode(self), mock.patch.object(torch, "from_numpy", lambda array: from_numpy((array,), {})):
            yield

    def module(self, module: ModuleType) -> Proxy:
        return Proxy(self, self.module_names.setdefault(module, module.__name__), module)

    def attribute(self, owner: Proxy, name: str) -> object:
        with self.paused():
            value = UNKNOWN if owner.proxy_value is UNKNOWN else getattr(owner.proxy_value, name)
        if name.startswith("__") or type(value) in PLAIN:
            return value
        if isinstance(value, ModuleType) and value in self.module_names:
            return self.module(value)
        return Proxy(self, f"{owner.proxy_code}.{name}", value)

    def call(self, callee: Proxy, arguments: tuple[object, ...], named: dict[str, object]) -> object:
        # A thread of the adapter's that calls meanwhile goes unrecorded, and trying the script then shows that.
        if self.is_paused:
            return callee.proxy_value(*_real(arguments), **_real(named))
        self._has_called = True
        with self.paused():
            code = f"{callee.proxy_code}({self._arguments_code(arguments, named)})"
            value = self._attempt(lambda function, *rest, **more: function(*rest, **more), (callee, *arguments), named)
            return self._result(code, value, callee.proxy_code.rpartition(".")[2], has_effect=True)

    def operation(self, template: str, function: Callable[..., object], *operands: object) -> object:
        with self.paused():
            code = template.format(*map(self._code, operands))
            value = self._attempt(function, operands, {})
            return self._result(code, value, "value", has_effect=False)

    def assignment(self, template: str, function: Callable[..., object], *operands: object, hint: str = "") -> None:
        with self.paused():
            self.program.add(template.format(*(self._code(operand, hint) for operand in operands)))
            self._attempt(function, operands, {})

    def torch_call(self, function: Callable[..., Any], name: str, arguments: Sequence[Any], named: Named) -> object:
        if self.is_paused:
            return function(*arguments, **named)
        if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload) and not name.startswith("aten."):
            return self.call(Proxy(self, f"torch.ops.{name}", function), tuple(arguments), dict(named))
        with self.paused():
            if name == "torch.Tensor.data_ptr":
                return self._tensors.address_of(arguments[0], function(*arguments))
            operands = tree_leaves((arguments, named))
            if not any(map(self._may_depend_on_library, operands)):
                result = function(*arguments, **named)
                self._tensors.note_origin(result, operands)
                return result
            # The operands are saved before a function can change them.
            code = self._torch_code(name, arguments, named)
            value = function(*_real(arguments), **_real(named)) if _are_known((arguments, named)) else UNKNOWN
            if value is not None and type(value) in PLAIN:
                return value
            stem = name.removesuffix(".__get__").rpartition(".")[2]
            has_effect = stem.endswith("_") or "out" in named or bool(named.get("inplace"))
            return self._result(code, value, stem, has_effect)

    def outputs(self, result: Any, out: object) -> list[str]:
        """The expressions for what the call returned, or else for the buffers that it filled."""
        if not self._has_called:
            raise NotRecordable("its adapter makes no call of the module that it `requires`")
        buffers = list(named_tensors(out, "").values())
        if type(result) is Proxy and result.proxy_value is UNKNOWN and isinstance(out, Tensor):
            if self._tensors.is_in_script(out):
                return [f"{result.proxy_code} if torch.is_tensor({result.proxy_code}) else {self._code(out)}"]
            return [result.proxy_code]
        if isinstance(result, Tensor) and isinstance(out, Tensor):
            buffers = [result]
        if not all(map(self._may_depend_on_library, buffers)):
            raise NotRecordable("the output does not come from the library through torch")
        return [self._code(buffer) for buffer in buffers]

    def _attempt(self, function: Callable[..., object], arguments: Sequence[object], named: Named) -> object:
        """After an exception the adapter goes on in a dry run, since the script must be whole once that is fixed."""
        if self._dry_run or not _are_known((arguments, named)):
            return UNKNOWN
        try:
            return function(*_real(arguments), **_real(named))
        except Exception as error:
            self.raised, self._dry_run = type(error).__name__, True
            return UNKNOWN

    def _result(self, code: str, value: object, hint: str, has_effect: bool) -> object:
        name = self.program.new_name(hint)
        self.program.add(code, name, has_effect)
        if type(value) is int and value >= LOWEST_ADDRESS:
            self._handles[value] = name
        return value if type(value) in PLAIN else Proxy(self, name, value)

    def _may_depend_on_library(self, value: object) -> bool:
        return type(value) is Proxy or (isinstance(value, Tensor) and self._tensors.is_in_script(value))

    def _torch_code(self, name: str, arguments: Sequence[object], named: Named) -> str:
        if not name:
            raise NotRecordable("its adapter calls a function of torch that has no public name")
        member = name.removeprefix("torch.Tensor.")
        if member == name:
            prefix = "torch.ops." if name.startswith("aten.") else ""
            return f"{prefix}{name}({self._arguments_code(arguments, named)})"
        owner = self._code(arguments[0])
        if member.endswith(".__get__"):
            return f"{owner}.{member.removesuffix('.__get__')}"
        return f"{owner}.{member}({self._arguments_code(arguments[1:], named)})"

    def _arguments_code(self, arguments: Sequence[object], named: Named) -> str:
        keywords = [f"{name}={self._code(value, name)}" for name, value in named.items()]
        return ", ".join([*map(self._code, arguments), *keywords])

    def _code(self, value: Any, hint: str = "") -> str:
        """An expression for the value. A tensor that gets a variable is named after the hint."""
        if type(value) is Proxy:
            return str(value.proxy_code)
        if isinstance(value, Tensor):
            return self._tensors.code(value, hint)
        if isinstance(value, np.ndarray):
            return f"{self._tensors.code(torch.from_numpy(value), hint)}.numpy()"
        if isinstance(value, np.dtype):
            return f'numpy.dtype("{value.str}")'
        if isinstance(value, type) and issubclass(value, np.generic):
            return f"numpy.{value.__name__}"
        if isinstance(value, bytes) and len(value) > MAX_LITERAL:
            contents = torch.frombuffer(bytearray(value), dtype=torch.uint8)
            return f"{self._tensors.code(contents, hint or 'content')}.numpy().tobytes()"
        if isinstance(value, SimpleNamespace):
            return f"SimpleNamespace({self._arguments_code((), vars(value))})"
        if isinstance(value, int) and not isinstance(value, bool):
            return self._number_code(value, hint)
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, torch.device):
            return f"torch.{value!r}"
        if type(value) in (*PLAIN, range, torch.memory_format) or value is ...:
            return repr(value)
        if isinstance(value, slice):
            return f"slice({self._arguments_code((value.start, value.stop, value.step), {})})"
        if isinstance(value, list | tuple):
            items = ", ".join(self._code(item, hint) for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items},)" if len(value) == 1 else f"({items})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self._code(key)}: {self._code(item, hint)}" for key, item in value.items()) + "}"
        if is_dataclass(value) and type(value).__module__.startswith(f"{__name__.partition('.')[0]}."):
            return self._namespace_code(value, hint)
        raise NotRecordable(f"its adapter gives the library a {type(value).__name__} that the library did not make")

    def _number_code(self, number: int, hint: str) -> str:
        code = self._handles.get(number) or self._tensors.address_code(number, hint)
        if code is None and number >= LOWEST_ADDRESS:
            raise NotRecordable("its adapter gives the library an address that is not a tensor's")
        return code or str(int(number))

    def _namespace_code(self, value: Any, hint: str) -> str:
        """For weights or a batch that are passed whole. It has all their fields, since a fix may read more of them."""
        names = [field.name for field in fields(value)]
        names += [name for name in ("experts", "hidden", "intermediate") if name not in names and hasattr(value, name)]
        if isinstance(value, Format):
            names.insert(0, "name")
        members = [f"{name}={self._code(getattr(value, name), name)}" for name in names]
        if isinstance(value, Matrices):
            decoded = torch.stack([value.decode(expert) for expert in range(len(value.data))])
            members.append(f"decode={self._code(decoded, f'{hint}_decoded')}.__getitem__")
        name = self.program.new_name(f"{hint}_{type(value).__name__}")
        self.program.add(f"SimpleNamespace({', '.join(members)})", name, has_effect=False)
        return name


class _Mode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: object, args: Sequence[object] = (), kwargs: Any = None) -> object:
        return self._recorder.torch_call(func, resolve_name(func) or "", args, kwargs or {})


def _real(tree: Any) -> Any:
    return tree_map(lambda leaf: leaf.proxy_value if type(leaf) is Proxy else leaf, tree)


def _are_known(tree: object) -> bool:
    return not any(type(leaf) is Proxy and leaf.proxy_value is UNKNOWN for leaf in tree_leaves(tree))
