"""New contents for the batches of a GPU kernel."""

import pytest
import torch

from pytest_moeperf.ops.changes import Order, bits_of


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64])
def test_new_contents_reach_a_transposed_tensor_off_the_cpu(dtype):
    class Elsewhere(torch.Tensor):
        is_cpu = False

        def cpu(self):
            return self.clone()

    tensor = torch.arange(12).to(dtype).view(3, 4).T.as_subclass(Elsewhere)
    Order(tensor).write(bits_of(wanted := -torch.arange(12).to(dtype).view(4, 3)))
    assert tensor.tolist() == wanted.tolist()
