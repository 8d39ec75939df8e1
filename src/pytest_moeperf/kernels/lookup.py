"""From a `module:name` to the adapter that it stands for. pytest and each worker look it up for themselves."""

from functools import cache
from importlib import import_module
from types import ModuleType

from ..core.errors import BadInput
from .base import Kernel
from .function import FunctionKernel, found_at
from .locations import Location


def adapter_at(location: Location) -> type[Kernel]:
    value = location.load()
    is_class = isinstance(value, type)
    if not (issubclass(value, Kernel) if is_class else callable(value)):
        raise BadInput("it must be a function, or a subclass of pytest_moeperf.Kernel")
    # What `as_kernel` returns does not know the name that it is bound to, and a class statement does.
    if is_class and (Location.of(value) or not issubclass(value, FunctionKernel)):
        adapter: type[Kernel] = value
        return adapter
    return _of_function(import_module(location.module), location)


def location_of(adapter: type[Kernel]) -> Location:
    location: Location = vars(adapter).get("_location") or Location(adapter.__module__, adapter.__name__)
    return location


@cache
def _of_function(_module: ModuleType, location: Location) -> type[Kernel]:
    """Specs are equal only if their classes are the same. A module that is imported anew has new functions."""
    return found_at(location, location.load())
