"""What torch's layers and its single GEMMs have in common."""

from pytest_moeperf import Case, TorchKernel

ANY_LAYOUT = ("strided_inputs", "unaligned_inputs")
# torch asserts that a grouped GEMM on a GPU has fewer groups than this.
CUDA_GROUPS = 1024


class OnlyTorch(TorchKernel):
    """A kernel that is all torch's own operators."""

    def why_missing(self) -> str | None:
        return "the emulator gets no PTX of torch's own CUDA operators" if self.on_emulator else None


def why_not_grouped(case: Case, device: str, multiple: int = 8) -> str | None:
    """What torch's grouped GEMMs refuse. `multiple` is the number of elements in 16 bytes."""
    if device == "cuda" and case.experts >= CUDA_GROUPS:
        return f"torch's grouped GEMMs take fewer than {CUDA_GROUPS} groups on a GPU"
    ragged = case.hidden % multiple or case.intermediate % multiple
    return "torch needs rows in multiples of 16 bytes" if ragged else None
