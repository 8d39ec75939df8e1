"""Our reading of a checkpoint against transformers' own MoE block."""

import torch

from pytest_moeperf import Case
from pytest_moeperf.checkpoints.layer import RealLayer
from pytest_moeperf.ops.layer import Layer


def our_layer(files, layer):
    """Some tokens, and the reference's output for them."""
    real, operation = RealLayer(files, layer), Layer()
    case = Case(model=real.model, format="fp32", source=real.source, tokens=64, draws=1)
    weights, batches = operation.weights(case, lambda _: None), operation.batches(case)
    return batches[0].x, operation.reference(case, weights, batches, lambda _: None).first_exact()


def error_against_block(files, layer, block):
    """The block routes for itself, so this covers the router as well as the experts."""
    x, ours = our_layer(files, layer)
    with torch.no_grad():
        theirs = block(x[None])[0].reshape(ours.shape)
    return float((ours - theirs).norm() / theirs.norm())
