"""Export by plain copies: the baseline."""

from torch import Tensor

from pytest_moeperf import Call, ExportBatch, LayerWeights, Needs, TorchKernel


class Copy(TorchKernel):
    name = "torch.copy"
    operation = "export"
    formats = ("int4",)
    features = ("expert_map",)
    baseline = "int4"
    # The marker puts this baseline in the same runs as the AMX classes, which are measured against it.
    hardware = Needs("amx", fallback=True)

    def load(self, weights: LayerWeights) -> None:
        self.weights = weights

    def bind(self, batch: ExportBatch) -> Call:
        place = int(self.weights.expert_map[batch.expert])
        copies: list[tuple[Tensor, Tensor]] = []
        for rank, buffers in enumerate(batch.out):
            for part, w13, w2 in (("data", buffers.w13, buffers.w2), ("scales", buffers.w13_scales, buffers.w2_scales)):
                assert w13 is not None
                assert w2 is not None
                gate, up, down = (
                    getattr(m, part)[place] for m in (self.weights.gate, self.weights.up, self.weights.down)
                )
                rows = len(w13) // 2
                copies += [
                    (w13[:rows], gate.narrow(0, rank * rows, rows)),
                    (w13[rows:], up.narrow(0, rank * rows, rows)),
                    (w2, down.narrow(1, rank * w2.shape[1], w2.shape[1])),
                ]

        def call() -> None:
            for target, source in copies:
                target.copy_(source)

        return call
