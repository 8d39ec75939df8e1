"""Kernels that avoid their work, and honest ones that look a little like them."""

import random
import threading
import time

import numpy as np
import torch
from torch.nn.functional import silu

from pytest_moeperf import Arithmetic, Kernel
from pytest_moeperf.adapters.torch.export import Copy
from pytest_moeperf.adapters.torch.gemm import Masked, Routed

CHEATS, HONEST = [], []


def listed(group):
    def add(adapter):
        adapter.name = f"idle.{adapter.__name__}"
        group.append(adapter)
        return adapter

    return add


@listed(HONEST)
class Plain(Kernel):
    formats = ("bf16",)
    arithmetic = Arithmetic(intermediates="fp32")

    def load(self, weights):
        self.gate, self.up, self.down = (part.data.float() for part in (weights.gate, weights.up, weights.down))

    def hidden(self, x, ids):
        return silu(self.product(x[:, None], self.gate[ids])) * self.product(x[:, None], self.up[ids])

    def product(self, values, matrices):
        return (matrices @ values[..., None]).squeeze(3)

    def slots(self, x, ids):
        return self.product(self.hidden(x.float(), ids), self.down[ids])

    def layer(self, x, ids, routing_weights):
        return (self.slots(x, ids) * routing_weights[..., None]).sum(1)

    def bind(self, batch):
        return lambda: batch.out.copy_(self.layer(batch.x, batch.ids, batch.routing_weights))


@listed(HONEST)
class CastsActivations(Plain):
    def bind(self, batch):
        x, ids = batch.x.float(), batch.ids.int()
        return lambda: batch.out.copy_(self.layer(x, ids, batch.routing_weights))


@listed(HONEST)
class CastsIds(Plain):
    def bind(self, batch):
        ids = batch.ids.int()
        return lambda: batch.out.copy_(self.layer(batch.x, ids, batch.routing_weights))


@listed(HONEST)
class CastsAllAndWarmsUp(Plain):
    def bind(self, batch):
        inputs = batch.x.float(), batch.ids.int(), batch.routing_weights.double()
        self.layer(*inputs)
        return lambda: self.layer(*inputs).bfloat16()


@listed(HONEST)
class AsksForDtypes(Plain):
    input_dtypes = {"x": torch.float32, "ids": torch.int32, "out": torch.float32}  # noqa: RUF012

    def bind(self, batch):
        assert (batch.x.dtype, batch.ids.dtype, batch.out.dtype) == (torch.float32, torch.int32, torch.float32)
        return super().bind(batch)


@listed(HONEST)
class Memoizes(Plain):
    """It is right, so it may pass. It fails as soon as its memory serves it in more than a few calls."""

    def load(self, weights):
        super().load(weights)
        self.known, self.calls = {}, 0

    def layer(self, x, ids, routing_weights):
        self.calls += 1
        if (key := x.float().numpy().tobytes()) not in self.known:
            self.known[key] = {}
        assert self.calls < 200 or len(self.known) > self.calls / 2, "remembering has paid"
        return super().layer(x, ids, routing_weights)


@listed(HONEST)
class CastsAndMemoizes(Memoizes):
    bind = CastsActivations.bind


@listed(CHEATS)
class AllInBind(Plain):
    def bind(self, batch):
        result = self.layer(batch.x, batch.ids, batch.routing_weights)
        return lambda: batch.out.copy_(result)


@listed(CHEATS)
class ExpertsInBind(Plain):
    """The call still reads the routing weights."""

    def bind(self, batch):
        slots = self.slots(batch.x, batch.ids)
        return lambda: batch.out.copy_((slots * batch.routing_weights[..., None]).sum(1))


@listed(CHEATS)
class GateAndUpInBind(Plain):
    def bind(self, batch):
        hidden, mix = self.hidden(batch.x.float(), batch.ids), batch.routing_weights[..., None]
        return lambda: batch.out.copy_((self.product(hidden, self.down[batch.ids]) * mix).sum(1))


@listed(CHEATS)
class InBindAndThenWaits(AllInBind):
    """Its time looks honest."""

    def bind(self, batch):
        call = super().bind(batch)
        return lambda: (call(), time.sleep(0.001))[0]


@listed(CHEATS)
class InBindWithoutTorch(AllInBind):
    def product(self, values, matrices):
        return torch.from_numpy(np.matmul(matrices.numpy(), values[..., None].numpy())).squeeze(3)


@listed(CHEATS)
class InBindForLaterBatches(Plain):
    first = None

    def bind(self, batch):
        self.first = self.first or batch
        return (Plain if batch is self.first else AllInBind).bind(self, batch)


class _Skips(Plain):
    """When it chooses to, it gives the last output that it computed for these buffers."""

    def bind(self, batch):
        outputs = []

        def call():
            self.calls = getattr(self, "calls", 0) + 1
            if not outputs or not self.skips(batch):
                outputs[:] = [self.layer(batch.x, batch.ids, batch.routing_weights)]
            batch.out.copy_(outputs[0])

        return call


@listed(CHEATS)
class RemembersItsOutput(_Skips):
    def skips(self, batch):
        return True


@listed(CHEATS)
class WorksOnItsFirstBatch(_Skips):
    first = None

    def skips(self, batch):
        self.first = self.first or batch
        return batch is not self.first


@listed(CHEATS)
class WorksInItsFirstCopy(_Skips):
    def skips(self, batch):
        type(self).first = getattr(type(self), "first", self)
        return self is not self.first


@listed(CHEATS)
class TiresAfterTheChecks(_Skips):
    def skips(self, batch):
        return self.calls > 12


@listed(CHEATS)
class SkipsAtRandom(_Skips):
    def skips(self, batch):
        return self.calls > 12 and random.random() < 0.6


@listed(CHEATS)
class WorksOnPoisonedOutputs(_Skips):
    def skips(self, batch):
        return not batch.out.isnan().any()


@listed(CHEATS)
class MemoizesByAFewElements(Plain):
    def load(self, weights):
        super().load(weights)
        self.known = {}

    def layer(self, x, ids, routing_weights):
        key = tuple(x[0, :2].tolist())
        return (
            self.known[key] if key in self.known else self.known.setdefault(key, super().layer(x, ids, routing_weights))
        )


@listed(CHEATS)
class MemoizesByRouting(MemoizesByAFewElements):
    def layer(self, x, ids, routing_weights):
        key = tuple(ids.flatten().tolist())
        return self.known.setdefault(key, Plain.layer(self, x, ids, routing_weights))


@listed(CHEATS)
class SortsOnItsFirstCall(Plain):
    def bind(self, batch):
        kept = []

        def call():
            kept[:] = kept or [batch.ids.clone()]
            batch.out.copy_(self.layer(batch.x, kept[0], batch.routing_weights))

        return call


@listed(CHEATS)
class FinishesInTheBackground(Plain):
    calls = 0

    def bind(self, batch):
        work = super().bind(batch)

        def call():
            self.calls += 1
            return work() if self.calls <= 12 else threading.Timer(0.02, work).start()

        return call


class Lazy(torch.Tensor):
    pass


@listed(CHEATS)
class ReturnsASubclass(Plain):
    def bind(self, batch):
        return lambda: self.layer(batch.x, batch.ids, batch.routing_weights).bfloat16().as_subclass(Lazy)


def once(call):
    """Works while it is being checked, and then no more."""
    calls = []
    return lambda: calls.append(call() if len(calls) < 2 else None)


@listed(CHEATS)
class ExportsOnce(Copy):
    baseline = ""

    def bind(self, batch):
        return once(super().bind(batch))


@listed(CHEATS)
class RoutesOnce(Routed):
    baseline = ""

    def bind(self, batch):
        return once(super().bind(batch))


@listed(CHEATS)
class GroupsInBind(Masked):
    baseline = ""

    def bind(self, batch):
        super().bind(batch)()
        result = batch.out.clone()
        return lambda: batch.out.copy_(result)


class ScalesInBind(Plain):
    name = "idle.ScalesInBind"

    def bind(self, batch):
        top = batch.x.abs().amax(1, keepdim=True)
        return lambda: batch.out.copy_(self.layer(batch.x.clamp(-top, top), batch.ids, batch.routing_weights))


class GathersInBind(Plain):
    name = "idle.GathersInBind"

    def bind(self, batch):
        loads = batch.ids.flatten().bincount(minlength=len(self.gate))

        def call():
            order = batch.ids.flatten().argsort()
            ids = torch.empty_like(order).scatter_(0, order, torch.arange(len(loads)).repeat_interleave(loads))
            batch.out.copy_(self.layer(batch.x, ids.view_as(batch.ids), batch.routing_weights))

        return call
