"""What an adapter holds in place of the library's modules, objects and results."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from .program import NotRecordable

UNKNOWN = object()
"""The value of a call that was not made."""
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "matmul": "@", "and": "&", "or": "|"}
OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Listener(Protocol):
    def attribute(self, owner: "Proxy", name: str) -> object: ...
    def call(self, callee: "Proxy", arguments: tuple[object, ...], named: dict[str, object]) -> object: ...
    def operation(self, template: str, function: Callable[..., object], *operands: object) -> object: ...
    def assignment(self, template: str, function: Callable[..., object], *operands: object, hint: str = "") -> None: ...


class Proxy:
    """A value, with the expression that gives it in the script. The long names keep clear of the value's own."""

    proxy_listener: Listener
    proxy_code: str
    proxy_value: Any

    def __init__(self, listener: Listener, code: str, value: object) -> None:
        vars(self).update(proxy_listener=listener, proxy_code=code, proxy_value=value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """This keeps the adapter's `isinstance` true."""
        return type(self.proxy_value)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__array"):
            raise NotRecordable("its adapter gives numpy a result of the library")
        return self.proxy_listener.attribute(self, name)

    def __call__(self, /, *arguments: object, **named: object) -> object:
        return self.proxy_listener.call(self, arguments, named)

    def __setattr__(self, name: str, value: object) -> None:
        self.proxy_listener.assignment(f"{{}}.{name} = {{}}", _setter(name), self, value, hint=name)

    def __getitem__(self, key: object) -> Any:
        return self.proxy_listener.operation("{}[{}]", operator.getitem, self, key)

    def __setitem__(self, key: object, value: object) -> None:
        self.proxy_listener.assignment("{}[{}] = {}", operator.setitem, self, key, value)

    def __len__(self) -> int:
        return len(_known(self))

    def __iter__(self) -> Iterator[object]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(_known(self))

    def __int__(self) -> int:
        return int(_known(self))

    def __float__(self) -> float:
        return float(_known(self))

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> object:
        """torch takes a proxy for a tensor because of this. The recorder's mode comes first, but only in its thread."""
        raise NotRecordable("its adapter computes with a result of the library in another thread")


def _setter(name: str) -> Callable[[object, object], None]:
    return lambda owner, value: setattr(owner, name, value)


def _known(proxy: Proxy) -> Any:
    if proxy.proxy_value is UNKNOWN:
        raise NotRecordable("its adapter needs a result of the library, which fails before it has given them all")
    return proxy.proxy_value


def _add_operator(name: str, symbol: str) -> None:
    template, function = f"{{}} {symbol} {{}}", getattr(operator, f"__{name}__")
    setattr(Proxy, f"__{name}__", lambda self, other: self.proxy_listener.operation(template, function, self, other))
    if hasattr(float, f"__r{name}__"):
        setattr(Proxy, f"__r{name}__", lambda self, left: self.proxy_listener.operation(template, function, left, self))


for _name, _symbol in OPERATORS.items():
    _add_operator(_name, _symbol)
