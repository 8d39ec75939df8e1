"""Where an adapter or a function can be imported from, so that another process finds it again."""

import sys
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple


class Location(NamedTuple):
    module: str
    name: str
    """It may have dots, as Experts.forward does."""

    @classmethod
    def parse(cls, text: str) -> "Location":
        module, _, name = text.partition(":")
        return cls(module, name)

    @classmethod
    def of(cls, value: object) -> "Location | None":
        """Where it was defined, if that leads back to it. A lambda or a nested function has no such place."""
        module = str(getattr(value, "__module__", ""))
        for name in (str(getattr(value, "__qualname__", "")), str(getattr(value, "__name__", ""))):
            holder: object = sys.modules.get(module)
            for part in name.split("."):
                holder = getattr(holder, part, None)
            if holder is value:
                return cls(module, name)
        return None

    @property
    def root(self) -> Path | None:
        """The folder from which its module has been imported."""
        file = getattr(sys.modules.get(self.module), "__file__", None)
        depth = self.module.count(".") + (Path(file or "").stem.partition(".")[0] == "__init__")
        return Path(file).absolute().parents[depth] if file else None

    def load(self) -> Any:
        return reduce(getattr, self.name.split("."), import_module(self.module))

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"
