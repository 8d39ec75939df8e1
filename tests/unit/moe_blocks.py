"""Our reading of a checkpoint against transformers' own MoE block."""

import torch

from pytest_moeperf import Case
from pytest_moeperf.checkpoints.layer import RealLayer
from pytest_moeperf.ops.layer import Layer


def error_against_block(files, layer, block):
    """The block routes for itself, so this covers the router as well as the experts."""
    real, operation = RealLayer(files, layer), Layer()
    case = Case(model=real.model, format="fp32", source=real.source, tokens=64, draws=1)
    weights, batches = operation.weights(case, lambda _: None), operation.batches(case)
    ours = operation.reference(case, weights, batches, lambda _: None).first_exact()
    with torch.no_grad():
        theirs = block(batches[0].x[None])[0].reshape(ours.shape)
    return float((ours - theirs).norm() / theirs.norm())
