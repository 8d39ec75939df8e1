"""What the report says of a wrong result."""

from dataclasses import replace

import planted_bugs
from faulty_kernels import SoundInt8
from one_kernel import CASE, diagnosed


def test_probes_keep_to_one_token_where_the_bug_does():
    class InDecode(planted_bugs.stale_scale):
        def compute(self, batch):
            assert len(batch.x) == 1
            return super().compute(batch)

    globals()["InDecode"] = InDecode
    assert diagnosed(InDecode, replace(CASE, tokens=1)) == "down, inputs 320 to 351, scales"


class Noisy(SoundInt8):
    def finish(self, batch, output):
        batch.out.copy_(output + 0.2 * output.roll(1, 0))


def test_nothing_is_said_of_what_no_matrix_explains():
    assert diagnosed(Noisy, CASE) is None
