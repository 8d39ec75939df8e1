"""The tensor cores' instructions on fragments in registers."""

from .entry import COLLECTIVE, SPACE, I

# Lane 8 m + r gives the address of row r of matrix m, and each lane holds two neighbours in a row of each matrix.
FRAGMENTS = "FOR(m, $count) for (int row = 0; row < 8; row++) { u16 *values = in_$space(warp, 0, p[8 * m + row], 16);"
TRANSPOSED = "((u16 *)&v[m][4 * column + row / 2])[row % 2]"
MATRICES = f".sync.aligned(?:.m8n8|.x(?P<count>[124]))+{{}}(?:.m8n8)?{SPACE}.b16"

MATRIX = [
    I("ldmatrix" + MATRICES.format(""), "={v}, [p]", FRAGMENTS + "memcpy(&v[m][4 * row], values, 16); }", COLLECTIVE),
    I("stmatrix" + MATRICES.format(""), "[p], {v}", FRAGMENTS + "memcpy(values, &v[m][4 * row], 16); }", COLLECTIVE),
    I(
        "ldmatrix" + MATRICES.format(".trans"),
        "={v}, [p]",
        f"{FRAGMENTS} FOR(column, 8) {TRANSPOSED} = values[column]; }}",
        COLLECTIVE,
    ),
    I(
        "stmatrix" + MATRICES.format(".trans"),
        "[p], {v}",
        f"{FRAGMENTS} FOR(column, 8) values[column] = {TRANSPOSED}; }}",
        COLLECTIVE,
    ),
    I(
        "mma.sync.aligned.m16n8k16.row.col.f32.(?P<H>b?f16).(?P=H).f32",
        "={d}:f32, {a}, {b}, {c}:f32",
        "multiply_fragments(d, a, b, c, from_$H, 2)",
        COLLECTIVE,
    ),
    I(
        "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32",
        "={d}:f32, {a}, {b}, {c}:f32",
        "multiply_fragments(d, a, b, c, from_e4m3, 4)",
        COLLECTIVE,
    ),
]
