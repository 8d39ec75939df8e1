"""What each instruction does, after NVIDIA's manual "Parallel Thread Execution ISA". Anything else is refused.

An entry has a pattern for the whole opcode, its operands, and C for one lane.

- In a pattern a dot is a dot, and `<int>` is a set of types from TYPES. The type that matched is T.
- An operand has the type T unless it names another after a colon. `=d` is a result, `[p]` an address, `{v}` a vector
  with `v_count` elements, and `n?` may be left out, and is then 0.
- `&v` is a vector that stays in its registers. The C gets it as `Registers`, and then runs once for the warp.
- In the C, `$name` is a named group of the pattern, `$N` the bits of T, `$U` is T unsigned, and `$W` is twice as wide.
- With a packed type such as f16x2, the C runs for each half. With `.ftz`, subnormal floats are flushed around it.
- The C of a collective runs once for the warp, and its operands have a last index for the lane.
"""

from dataclasses import replace

from .arithmetic import ARITHMETIC
from .asynchronous import ASYNCHRONOUS
from .bulk_copies import BULK_COPIES
from .entry import Instruction, Kind
from .matrix import MATRIX
from .memory import MEMORY
from .narrow_floats import NARROW_FLOATS
from .tensor_memory import TENSOR_MEMORY
from .warpgroup import WARPGROUP
from .warps import CONTROL, WARPS

WHOLE_WARP = 'if (~lanes) ptx_fault("an aligned instruction needs all 32 lanes, and the lanes %#x are gone", ~lanes);'


def _with_checks(instruction: Instruction) -> Instruction:
    """A collective goes on without the lanes that have exited, but one that is `.sync.aligned` is then undefined."""
    if instruction.kind == Kind.COLLECTIVE and ".sync.aligned" in instruction.pattern:
        return replace(instruction, code=WHOLE_WARP + instruction.code)
    return instruction


_SUBJECTS = (
    ARITHMETIC,
    ASYNCHRONOUS,
    BULK_COPIES,
    MEMORY,
    CONTROL,
    WARPS,
    NARROW_FLOATS,
    MATRIX,
    WARPGROUP,
    TENSOR_MEMORY,
)
INSTRUCTIONS = [_with_checks(instruction) for subject in _SUBJECTS for instruction in subject]
