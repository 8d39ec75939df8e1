"""A failing call on disk, with all that is needed to make it again."""

import json
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.errors import BadInput, one_of
from ..core.files import replace_file
from ..core.output_kinds import DUMP
from ..core.outputs import Output, claim
from ..emulation.ptx.choice import name_of
from ..kernels.benchmarked_call import Function
from ..kernels.lookup import location_of
from ..kernels.registry import registered
from ..kernels.spec import KernelSpec
from ..models.model import ACTIVATION_SETTINGS, Model
from ..models.router import Router
from ..ops import Case
from ..worker.trees import map_tensors, named_tensors
from .checks import Check, reference_for
from .options import GPUS
from .pool import WorkerPool

FILE, VERSION = "case.safetensors", "1"


class Call(NamedTuple):
    weights: Any
    batch: Any
    expected: Any
    got: Any
    """None if the kernel gave no output."""


@dataclass(frozen=True)
class Dump:
    kernel: str
    """As --moe-kernel takes it."""
    threads: int
    numa_nodes: tuple[int, ...]
    case: Case
    tensors: dict[str, Tensor]
    folder: Path
    emulated_gpu: str | None = None
    """The one that it failed on, as --moe-emulate takes it."""
    config: int | None = None
    """The number of the autotune config that failed."""

    def restored(self, tree: Any, root: str) -> Any:
        """Random weights or a random batch, with the saved contents. A tensor of the same shape keeps its place."""

        def saved(path: str, generated: Tensor) -> Tensor:
            # Earlier releases had no static scales, so the kernel of such a dump did not read them.
            if path.endswith(".input_scales") and path not in self.tensors:
                return generated
            if (tensor := self.tensors.get(path)) is None or (root == "weights" and tensor.shape != generated.shape):
                raise BadInput(f"the dump lacks {path}, or has it in another shape than its case")
            return generated.copy_(tensor) if tensor.shape == generated.shape else tensor

        return map_tensors(tree, saved, root)


def worst_call(failed: Check, pool: WorkerPool) -> Call:
    weights = pool.inputs.weights(failed.job.case)
    errors: dict[int, float] = {}
    calls = []
    for number, (batch, got) in enumerate(zip(failed.batches, failed.outputs or [None], strict=False)):
        reference = reference_for(failed.job, pool, [batch])
        calls.append(Call(weights, batch, reference.first_exact(), got))
        if isinstance(got, Tensor):
            errors[number] = _error(got, calls[-1].expected)
        else:
            # Such an output may be far from the expected one and still be correct.
            errors[number] = got is not None and bool(reference.judge([got], pool.arithmetic(failed.job)).problems)
    return calls[max(errors, key=errors.__getitem__)]


def worst_batch(failed: Check, pool: WorkerPool) -> Any:
    return failed.batches[0] if len(failed.batches) == 1 else worst_call(failed, pool).batch


def _error(got: Tensor, expected: Tensor) -> float:
    return float(((got.double() - expected).norm() / expected.norm()).nan_to_num(torch.inf))


def kernel_name(spec: KernelSpec) -> str:
    """As --moe-kernel takes it, with its setting."""
    if spec.base is Function:
        return spec.name
    is_registered = any((other.name, other.base) == (spec.name, spec.base) for other in registered())
    name = spec.name if is_registered else str(location_of(spec.base))
    return name + "".join(f"@{key}={value}" for key, value in spec.tunable_values.items())


def write_dump(failed: Check, pool: WorkerPool, parent: Path) -> Path:
    """Returns the folder, which is named after the kernel, the case and any seed but 0."""
    from safetensors.torch import save

    spec, case = failed.job.spec, failed.job.case
    parts = worst_call(failed, pool)._asdict()
    tensors = {
        path: t.contiguous().clone() for root, part in parts.items() for path, t in named_tensors(part, root).items()
    }
    own = {f.name: getattr(case, f.name) for f in fields(case) if f.name not in ("source", "trace")}
    model = {name: value for name, value in vars(case.model).items() if name != "facts"}
    described: dict[str, object] = {
        "kernel": kernel_name(spec),
        "threads": spec.process.threads.count,
        "numa_nodes": spec.process.threads.numa_nodes,
        "case": own | {"model": model, "router": case.router and vars(case.router)},
    }
    if spec.emulated_card:
        described |= {"emulated_gpu": name_of(spec.emulated_card), "config": failed.job.config}
    name = re.sub(r"[^\w.@=-]", "_", failed.job.label)[:200]
    folder = parent / (f"{name}-seed{case.seed}" if case.seed else name)
    claim([Output("--moe-dump", folder / FILE, DUMP)], inputs=[])
    replace_file(folder / FILE, save(tensors, {"moeperf_dump": VERSION, "call": json.dumps(described)}))
    return folder


def read_dump(path: Path) -> Dump:
    """It takes the file, its folder, or a folder with just one such folder in it."""
    from safetensors import SafetensorError, safe_open

    if not path.exists():
        raise BadInput(f"there is no file or folder {path}")
    files = [path] if path.is_file() else [*path.glob(FILE)] or sorted(path.glob(f"*/{FILE}"))
    if len(files) != 1:
        cure = f"name one, such as {files[0].parent}" if files else "--moe-dump=DIR saves those that fail"
        raise BadInput(f"{path} holds {len(files)} dumped cases; {cure}")
    try:
        with safe_open(files[0], "pt") as file:
            if (file.metadata() or {}).get("moeperf_dump") != VERSION:
                raise ValueError("it is not one that this release knows")
            names, described = file.keys(), json.loads(file.metadata()["call"])
            tensors = {name: file.get_tensor(name) for name in names}
        own = described["case"]
        # Earlier releases saved the operation's parameters and the plan apart from the other fields.
        own |= dict(own.pop("arguments", ())) | own.pop("plan", {})
        own["rows"] = tuple(own.get("rows", ()))
        own["other_words"] = tuple(map(tuple, own.get("other_words", ())))
        if own["model"].get("activation") not in ACTIVATION_SETTINGS:
            # An earlier release ran an activation that it lacked as SiLU, and saved the model's own.
            own["model"]["activation"] = "silu"
        own["router"] = own.get("router") and Router(**own["router"])
        case = Case(**own | {"model": Model(**own["model"])})
        case = case.planned(draws=1, layers=1)
        kernel, threads, nodes = str(described["kernel"]), int(described["threads"]), tuple(described["numa_nodes"])
        gpu = one_of("GPU", described["emulated_gpu"], GPUS) if "emulated_gpu" in described else None
        config = None if described.get("config") is None else int(described["config"])
        return Dump(kernel, threads, nodes, case, tensors, files[0].parent, gpu, config)
    except (SafetensorError, ValueError, TypeError, LookupError) as error:
        raise BadInput(f"cannot read {files[0]} as a dump: {error}") from error
