"""The class that adapters extend."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from ..core.arithmetic import Arithmetic
from ..core.hardware import Needs
from ..core.memory import Memory
from ..emulation.ptx.cards import Card
from ..models.router import ROUTER_FEATURES
from ..ops.case import DEFAULT_OPERATION, OPERATIONS, Case
from ..ops.forward import LAYER_FEATURES
from .serving import Deployment, Serving

Call = Callable[[], object]
UNKNOWN = "unknown"
FEATURES = (
    *("expert_map", "skipped_ids", "expert_parallel", "strided_inputs", "unaligned_inputs", "sub_pools"),
    *("short_blocks", *LAYER_FEATURES, *ROUTER_FEATURES),
)
SKIPPED_IDS = ("either", "negative", "count")


class Kernel:
    """An adapter, which tells the suite how to run one operation of one kernel. docs/own-tests.md has an example.

    Set `name` and `formats`, and define `load` and `bind`. Class methods run in pytest, and the others in the worker.
    """

    name: ClassVar[str]
    """The name has the form `library.kernel`."""
    operation: ClassVar[str] = DEFAULT_OPERATION
    formats: ClassVar[tuple[str, ...]]
    mixed_formats: ClassVar[tuple[str, ...]] = ()
    """Formats of which gate, up and down may each have their own. One that `formats` lacks is swept only in mixes."""
    groups: ClassVar[tuple[int, ...]] = ()
    """Group sizes that it takes besides each format's usual one."""
    features: ClassVar[tuple[str, ...]] = ()
    """What it can be given besides the plain cases. FEATURES has the names, and the manual explains them."""
    input_dtypes: ClassVar[Mapping[str, torch.dtype]] = {}
    """The dtypes in which it wants the tensors of a batch, such as {"ids": torch.int32}."""
    skipped_id: ClassVar[str] = "either"
    """The id that its library says it skips: `negative` for -1, `count` for the number of experts, or `either`."""
    alignment: ClassVar[int] = 64
    """The bytes that it needs each tensor to start on a multiple of. torch's allocator gives this many."""
    padding: ClassVar[int] = 0
    """The bytes that its library says it may read past the end of a tensor."""
    arithmetic: ClassVar[Arithmetic] = Arithmetic()
    hardware: ClassVar[Needs | None] = None
    cpu_flags: ClassVar[tuple[str, ...]] = ()
    amx_cpu_flags: ClassVar[tuple[str, ...]] = ()
    """The vector extensions that its AMX code uses besides tiles. Under emulation the CPU must really have them."""
    amx_environment: ClassVar[Mapping[str, str]] = {}
    """Variables that make the library take its AMX code under emulation, if it does not go by CPUID."""
    emulated_card: ClassVar[Card | None] = None
    """The GPU that `--moe-emulate=cuda` emulates for it, in place of an H100, or of a B200 if it needs sm100."""
    requires: ClassVar[str] = ""
    """The module without which its tests skip."""
    install: ClassVar[str] = ""
    """The command that installs that module."""
    script_import: ClassVar[str] = ""
    """The statements with which a dump's script imports the library, where `import <requires>` will not do."""
    runtime: ClassVar[str] = ""
    """How a deployer gets this kernel, such as `llama.cpp with --no-repack`. `moeperf pick` answers in these words."""
    served: ClassVar[bool] = True
    """False if no server would run it on this machine. `moeperf pick` then takes it only by name."""
    preloads: ClassVar[tuple[str, ...]] = ()
    """Slow modules to import once for all the library's workers. They must start no thread, and touch no GPU."""
    system_libraries: ClassVar[tuple[str, ...]] = ()
    """Shared libraries that the module needs and does not bring, such as libnuma.so.1."""
    baseline: ClassVar[str] = ""
    """The format in which other kernels' speed-ups are measured against this one."""
    twin: ClassVar[str] = ""
    """The name of another build of the same kernel, which must agree with this one."""
    compiles: ClassVar[bool] = False
    """Its first call on a new shape may compile for minutes, which is not a hang."""
    tunables: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Class attributes that may be tuned, each with the values to try, such as {"block": (16, 64, 256)}."""
    switches: ClassVar[tuple[str, ...]] = ()
    """Settings that a server may turn on. The standard sweep checks a few cases with each as `self.switch`."""
    optional: ClassVar[bool] = False
    """To require its hardware is not to require its library."""

    # These are set before any instance method is called.
    threads: int
    numa_nodes: tuple[int, ...]
    max_tokens: int
    device: str
    on_emulator: bool = False
    switch: str = ""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.operation in OPERATIONS and not OPERATIONS[cls.operation].has_format:
            # Every case has a format, even where that means nothing.
            cls.formats = ("fp32",)

    def load(self, weights: Any) -> None:
        """Take the case's weights, if its operation has any, and repack them for the library. This is not timed."""

    def bind(self, batch: Any) -> Call:
        """Return the call that is checked and timed. It fills `batch.out`, or returns a tensor like it."""
        raise NotImplementedError

    def unsupported(self, case: Case) -> str | None:
        """Return the reason for a case that the library refuses or documents that it cannot run."""
        return None

    def tuned_config(self, case: Case, tokens: int) -> object:
        """Return what the library's table chooses for so many tokens. For a named model, each choice is checked."""
        return None

    def why_missing(self) -> str | None:
        """Return what is lacking, for a library that needs more than its `requires` module. Its tests then skip."""
        return None

    def use_emulator(self, card: Card) -> None:
        """Prepare a library that has a compiler or a launcher of its own. This comes before `requires` is imported."""

    def library_files(self) -> tuple[str, ...]:
        """The shared libraries that it loads itself. With `requires`, they are what a commit's build must provide."""
        return ()

    def server_environment(self) -> Mapping[str, str]:
        """The variables that its server starts it with, as to pin threads. It is timed in a process that has them."""
        return {}

    def version(self) -> str:
        """The library's version, which known faults are matched on. The default is that of the `requires` module."""
        return str(getattr(sys.modules.get(self.requires or type(self).__module__), "__version__", UNKNOWN))

    def commit(self) -> str:
        """The commit that the library says it was built from. It names a build folder in a comparison."""
        return ""

    def build(self) -> str:
        """The widest instruction set that the library is using in this process."""
        return "sm_{}{}".format(*torch.cuda.get_device_capability()) if self.device == "cuda" else UNKNOWN

    def isa(self, case: Case, call: Call) -> str:
        """The instruction set that this call runs on."""
        return self.build()

    @classmethod
    def takes_format(cls, name: str) -> bool:
        parts = set(name.split("+"))
        return name in cls.formats or (
            parts <= set(cls.mixed_formats) and (len(parts) == 1 or cls.operation == DEFAULT_OPERATION)
        )

    @classmethod
    def hardware_for(cls, case: Case) -> Needs | None:
        """The hardware for this case, where that varies. It also decides the device that the batches are on."""
        return cls.hardware

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        """How the kernel rounds in this case, where that varies."""
        return cls.arithmetic

    @classmethod
    def serving(cls, deployment: Deployment) -> Serving | None:
        """The checkpoint and the commands that serve a model on this kernel, for `moeperf pick` to print."""
        return None

    @classmethod
    def pool_width(cls, case: Case) -> int:
        """With the feature `sub_pools`: each pool's share of the intermediate width must be a multiple of this."""
        return 1

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        """What it takes beyond the `weight_bytes` that it is given."""
        return Memory(copy=weight_bytes)
