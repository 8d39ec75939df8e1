"""Giving an adapter proxies for its library, however it imports that."""

import builtins
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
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
        modules = {name: module for name, module in sys.modules.items() if isinstance(module, ModuleType)}
        library = [modules.pop(name) for name in sorted(modules, key=len) if self._is_library(name)]
        replacements: dict[int, object] = {id(importlib.import_module): self._importing(importlib.import_module)}
        # What has several names gets the one in the outermost module, which is the likeliest to outlast a fix.
        for module in reversed([*self._bound, *library]):
            replacements |= self._proxies_from(module)
        with ExitStack() as patches:
            for module in modules.values():
                for name in [name for name, value in vars(module).items() if id(value) in replacements]:
                    patches.enter_context(mock.patch.object(module, name, replacements[id(vars(module)[name])]))
            patches.enter_context(mock.patch.object(builtins, "__import__", self._importing(builtins.__import__)))
            yield

    def statements(self, calls: list[str]) -> list[str]:
        """The imports that these calls need."""
        others = [name for module, name in self._recorder.module_names.items() if module not in self._bound]
        used = [name for name in ("numpy", *others) if re.search(rf"(?<![\w.]){re.escape(name)}\.", "\n".join(calls))]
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
            if not self._is_library(getattr(module, "__name__", "")):
                return module
            # An import may have brought in submodules, of which it returns only the parent.
            for name in filter(self._is_library, list(sys.modules)):
                self._recorder.module_names.setdefault(sys.modules[name], name)
            return self._recorder.module(module)

        return proxying_import

    def _proxies_from(self, module: ModuleType) -> dict[int, object]:
        """For the module, and for the library's functions and classes in it, by the ids of those."""
        proxy = self._recorder.module(module)
        proxies: dict[int, object] = {id(module): proxy}
        for name, value in vars(module).items():
            is_exception = isinstance(value, type) and issubclass(value, BaseException)
            if callable(value) and not is_exception and self._is_library(str(getattr(value, "__module__", ""))):
                proxies[id(value)] = Proxy(self._recorder, f"{proxy.proxy_code}.{name}", value)
        return proxies


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]
