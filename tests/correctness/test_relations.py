"""Relations between outputs, which hold whatever the reference says."""

from dataclasses import replace

import pytest
import torch

pytestmark = pytest.mark.moe_cases(tokens=24)


def select(batch, rows):
    return replace(batch, **{name: tensor[rows].clone() for name, tensor in vars(batch).items()})


def test_permuting_tokens_permutes_the_output(moe_kernel, moe_case, moe_batch):
    order = torch.randperm(moe_case.tokens, generator=torch.Generator().manual_seed(moe_case.seed))
    permuted = select(moe_batch, order)
    moe_kernel.check_agreement(moe_kernel.run(permuted), moe_kernel.run(moe_batch)[order], permuted)


def test_output_is_linear_in_the_routing_weights(moe_kernel, moe_case, moe_batch):
    if moe_case.model.weights_on_input:
        pytest.skip("this model's routing weights go through the activation")

    def mixed(routing_weights):
        return moe_kernel.run(replace(moe_batch, routing_weights=routing_weights)).double()

    first, second = moe_batch.routing_weights, moe_batch.routing_weights.flip(1)
    both = replace(moe_batch, routing_weights=3 * first + second / 2)
    moe_kernel.check_agreement(moe_kernel.run(both), 3 * mixed(first) + mixed(second) / 2, both)


def test_a_token_does_not_depend_on_its_batch(moe_kernel, moe_batch):
    # Loud neighbours show a scale that is shared between tokens.
    loud = replace(moe_batch, x=torch.cat([moe_batch.x[:1] / 8, moe_batch.x[1:] * 4]))
    moe_kernel.check_agreement(moe_kernel.run(select(loud, slice(1))), moe_kernel.run(loud)[:1], loud)
