"""Giving an adapter proxies for its library, however it imports that."""

import builtins
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any
from unittest import mock

from ...kernels.base import Kernel
from .proxy import Proxy
from .recorder import Recorder


class LibraryImports:
    def __init__(self, adapter: type[Kernel], recorder: Recorder) -> None:
        self._recorder = recorder
        self._adapter_modules = {base.__module__ for base in adapter.__mro__}
        self._first = adapter.script_import or f"import {adapter.requires}"
        namespace: dict[str, object] = {}
        exec(self._first, namespace)
        self._bound = {module: name for name, module in namespace.items() if isinstance(module, ModuleType)}
        self._packages = {_package(name) for name in (adapter.requires, *(module.__name__ for module in self._bound))}
        recorder.module_names |= self._bound
        recorder.program.taken |= {*namespace, *self._packages}

    @contextmanager
    def proxied(self) -> Iterator[None]:
        """This covers imports within methods, and the names that modules have imported already."""
        import_module = importlib.import_module
        with ExitStack() as patches:
            for module_name, module in list(sys.modules.items()):
                if self._is_library(module_name) or not isinstance(module, ModuleType):
                    continue
                for name, value in list(vars(module).items()):
                    replacement = self._importing(value) if value is import_module else self._proxy(value)
                    if replacement is not value:
                        patches.enter_context(mock.patch.object(module, name, replacement))
            patches.enter_context(mock.patch.object(builtins, "__import__", self._importing(builtins.__import__)))
            yield

    def statements(self, calls: list[str]) -> list[str]:
        """The imports that these calls need."""
        others = [name for module, name in self._recorder.module_names.items() if module not in self._bound]
        used = [name for name in others if re.search(rf"(?<![\w.]){re.escape(name)}\.", "\n".join(calls))]
        return list(dict.fromkeys([self._first, *(f"import {name}" for name in used)]))

    def _is_library(self, module_name: str) -> bool:
        """An adapter may lie within its library's package."""
        return _package(module_name) in self._packages and module_name not in self._adapter_modules

    def _importing(self, real_import: Callable[..., ModuleType]) -> Callable[..., object]:
        def proxying_import(*arguments: Any, **named: Any) -> object:
            if self._recorder.is_paused:
                return real_import(*arguments, **named)
            with self._recorder.paused():
                module = real_import(*arguments, **named)
            # `import a.b` gives a, and the script must import b as well.
            self._proxy(sys.modules.get(arguments[0]))
            return self._proxy(module)

        return proxying_import

    def _proxy(self, value: Any) -> object:
        """The value itself, unless it is a module, a function or a class of the library."""
        if issubclass(type(value), ModuleType):
            is_ours = value in self._bound or self._is_library(vars(value).get("__name__", ""))
            return self._recorder.module(value) if is_ours else value
        if not issubclass(type(value), FunctionType | BuiltinFunctionType | type):
            return value
        home = str(getattr(value, "__module__", ""))
        name = value.__name__
        if self._is_library(home) and getattr(sys.modules.get(home), name, None) is value:
            module = self._recorder.module(sys.modules[home])
            return Proxy(self._recorder, f"{module.proxy_code}.{name}", value)
        return value


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]
