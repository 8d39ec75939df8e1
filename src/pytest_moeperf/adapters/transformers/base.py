"""What transformers' experts and routers share."""

from importlib import import_module
from types import ModuleType

from pytest_moeperf import TorchKernel


def module_of(family: str) -> ModuleType:
    return import_module(f"transformers.models.{family}.modeling_{family}")


class Transformers(TorchKernel):
    requires = "transformers"
    preloads = ("transformers.models.qwen3_moe.modeling_qwen3_moe",)
    install = "pip install 'transformers>=5'"

    def why_missing(self) -> str | None:
        if int(self.version().partition(".")[0]) < 5:
            return f"transformers {self.version()} is too old"
        # Imported any later, its megabytes would be taken for a leak of the kernel's.
        module_of("qwen3_moe")
        return None
