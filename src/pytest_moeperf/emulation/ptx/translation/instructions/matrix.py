"""The tensor cores' instructions on fragments in registers."""

from .entry import COLLECTIVE, SPACE, I, Instruction

FP8, INT8 = "e4m3|e5m2", "[su]8"

# Lane 8 m + r gives the address of row r of matrix m, and each lane holds two neighbours in a row of each matrix.
FRAGMENTS = "FOR(m, $count) for (int row = 0; row < 8; row++) { u16 *values = in_$space(warp, 0, p[8 * m + row], 16);"
TRANSPOSED = "((u16 *)&v[m][4 * column + row / 2])[row % 2]"
MATRICES = f".sync.aligned(?:.m8n8|.x(?P<count>[124]))+{{}}(?:.m8n8)?{SPACE}.b16"


def _mma(depths: str, d: str, a: str, b: str) -> Instruction:
    return I(
        f"mma.sync.aligned.m16n8k(?P<depth>{depths}).row.col(?P<saturates>.satfinite)?"
        f".(?P<D>{d}).(?P<A>{a}).(?P<B>{b}).(?P=D)",
        "={d}, {a}, {b}, {c}",
        """f32 sums[4][LANES];
        multiply_fragments(sums, a, TYPE_$A, b, TYPE_$B, b_count);
        add_fragments(d, c, sums, TYPE_$D, "$saturates"[0]);
        warp->counts.tensor_flops += 2 * 16 * 8 * $depth""",
        COLLECTIVE,
    )


MATRIX = [
    I("ldmatrix" + MATRICES.format(""), "={v}, [p]", FRAGMENTS + "memcpy(&v[m][4 * row], values, 16); }", COLLECTIVE),
    I(
        "stmatrix" + MATRICES.format(""),
        "[p], {v}",
        FRAGMENTS + "memcpy(note_write(warp, values), &v[m][4 * row], 16); }",
        COLLECTIVE,
    ),
    I(
        "ldmatrix" + MATRICES.format(".trans"),
        "={v}, [p]",
        f"{FRAGMENTS} FOR(column, 8) {TRANSPOSED} = values[column]; }}",
        COLLECTIVE,
    ),
    I(
        "stmatrix" + MATRICES.format(".trans"),
        "[p], {v}",
        f"{FRAGMENTS} note_write(warp, values); FOR(column, 8) values[column] = {TRANSPOSED}; }}",
        COLLECTIVE,
    ),
    I(
        f"ldmatrix.sync.aligned.m16n16.x(?P<count>[12]).trans{SPACE}.b8",
        "={v}, [p]",
        """FOR(m, $count) for (int row = 0; row < 16; row++) {
            u8 *values = in_$space(warp, 0, p[16 * m + row], 16);
            FOR(column, 16) ((u8 *)&v[2 * m + column / 8][column % 8 * 4 + row / 4])[row % 4] = values[column];
        }""",
        COLLECTIVE,
    ),
    I(
        f"stmatrix.sync.aligned.m16n8.x(?P<count>[124]).trans{SPACE}.b8",
        "[p], {v}",
        """FOR(m, $count) for (int row = 0; row < 8; row++) {
            u8 *values = note_write(warp, in_$space(warp, 0, p[8 * m + row], 16));
            FOR(column, 16) values[column] = ((u8 *)&v[m][column % 8 * 4 + row / 2])[column / 8 * 2 + row % 2];
        }""",
        COLLECTIVE,
    ),
    _mma("8|16", "f32", "b?f16", "(?P=A)"),
    _mma("8|16", "f16", "f16", "f16"),
    _mma("4|8", "f32", "tf32", "tf32"),
    _mma("16|32", "f32|f16", FP8, FP8),
    _mma("16|32", "s32", INT8, INT8),
]
