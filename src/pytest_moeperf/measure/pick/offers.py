"""What `pick` chooses among: a kernel together with a way to store the model's experts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...kernels.serving import Deployment, Serving
from ...kernels.spec import KernelSpec
from ...models.model import Model
from ...ops import Case
from ..job import Job
from ..storages import Storage


@dataclass(frozen=True)
class Origin:
    """What the user named the model by. A shape or a lone config is none of these."""

    preset: str | None = None
    hub_id: str | None = None
    folder: Path | None = None


@dataclass(frozen=True, eq=False)
class Offer:
    spec: KernelSpec
    storage: Storage
    model: Model
    origin: Origin

    @cached_property
    def layers(self) -> Mapping[Job, float]:
        """A job for each of its formats, with the count of layers that have it. Offers may share a job."""
        formats = self.storage.layers
        return {Job(Case(model=self.model, format=name), self.spec): count for name, count in formats.items()}

    @property
    def first_job(self) -> Job:
        return next(iter(self.layers))

    @cached_property
    def title(self) -> str:
        """The threads have a column of their own, so they are left out."""
        return replace(self.spec, setting=tuple(self.spec.tunable_values.items())).title

    @property
    def runtime(self) -> str:
        if not self.spec.adapter.served:
            return f"{self.title} (no server runs it here)"
        return self.spec.adapter.runtime or self.title

    @cached_property
    def serving(self) -> Serving | None:
        threads = self.spec.process.threads
        deployment = Deployment(
            self.model,
            self.storage.name,
            threads.count,
            threads.numa_nodes,
            preset=self.origin.preset,
            hub_id=self.origin.hub_id,
            folder=self.origin.folder,
            gguf=self.storage.path,
        )
        return self.spec.adapter.serving(deployment)

    @cached_property
    def model_bytes(self) -> int:
        return round(sum(count * job.weight_bytes for job, count in self.layers.items()))

    @property
    def knows_whole_model(self) -> bool:
        return self.storage.other_weights is not None

    @cached_property
    def decode_factor(self) -> float:
        """The whole model's time over its experts'. The other weights are taken to be read as fast, byte for byte."""
        model, storage = self.model, self.storage
        if storage.other_weights is None:
            return 1
        if storage.other_bytes:
            return 1 + storage.other_bytes / (self.model_bytes * model.top_k / model.experts)
        return 1 + (storage.other_weights + model.facts.output_weights) / self._active_weights

    @cached_property
    def prefill_factor(self) -> float:
        """The whole model's time over its experts'. The other weights are taken to go as fast, weight for weight."""
        return 1 + (self.storage.other_weights or 0) / self._active_weights

    @property
    def _active_weights(self) -> float:
        """Those of the routed experts that one token meets."""
        model = self.model
        matrices = 3 if self.first_job.case.description.gated else 2
        return sum(self.layers.values()) * model.top_k * matrices * model.hidden * model.intermediate
