"""The emulator, against numpy and the compiler's intrinsics. On a CPU with AMX, the hardware takes the same tests."""

import errno
import os
import platform
import re
import signal
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from pytest_moeperf.core.hardware import cpu_flags, why_unusable
from pytest_moeperf.emulation import amx

PROGRAM = Path(__file__).parents[1] / "helpers/tile_program.c"
ON_HARDWARE = why_unusable("amx") is None
only_emulated = pytest.mark.skipif(ON_HARDWARE, reason="this is about the emulator itself")
FULL, UNWRITTEN = (16, 64), 0xEE
DATA = np.random.default_rng(0).integers(256, size=(3, 16, 64), dtype=np.uint8)
# Machine code, as the assembler gives it. The loads read the first input tile, and the stores write the output.
LOAD_0, STORE_0, ZERO_0, RELEASE = "c4e27b4b0437", "c4e27a4b0432", "c4e27b49c0", "c4e27849c0"
CONFIGURE, STORE_CONFIG = "c4e2784947c0", "c4e2794902"


def config(*shapes, palette=1, start_row=0, poke=None):
    data = np.zeros(64, np.uint8)
    data[:2] = palette, start_row
    for tile, (rows, width) in enumerate(shapes):
        data[16:48].view(np.uint16)[tile], data[48 + tile] = width, rows
    data[poke or []] = 1
    return data


THREE = config(FULL, FULL, FULL)


def product_code(total, left, right):
    """tdpbssd on any three of 16 numbers, most of which no assembler takes."""
    prefix = 0xE2 ^ (total >> 3 << 7) ^ (left >> 3 << 5)
    return bytes([0xC4, prefix, (15 - right) << 3 | 3, 0x5E, 0xC0 | total % 8 << 3 | left % 8]).hex()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("needs x86-64")
    # benchmarks/emulator_mutations.py names a changed source here.
    library = amx.built(Path(os.environ.get("EMULATOR_SOURCE", amx.SOURCE)))
    if isinstance(library, str) and "was not found" in library:
        pytest.skip(library)
    assert isinstance(library, Path), library
    binary = tmp_path_factory.mktemp("tiles") / "program"
    flags = ["-O1", "-no-pie", "-fno-pie", "-mno-red-zone", "-mamx-tile", "-mamx-int8", "-mamx-bf16", "-pthread"]
    subprocess.run(["cc", PROGRAM, "-o", binary, *flags, "-ldl"], check=True)
    loading = {} if ON_HARDWARE else amx.environment(library)

    def run(*task, shapes=THREE, tiles=DATA, **variables):
        given = shapes.tobytes() + np.ascontiguousarray(tiles).tobytes()
        done = subprocess.run([binary, *task], input=given, capture_output=True, env=loading | variables, timeout=60)
        done.tile, done.said = np.frombuffer(done.stdout, np.uint8).reshape(-1, 64), done.stderr.decode()
        return done

    return run


def multiply(program, name, total, left, right, **variables):
    """`total + left @ right` by one instruction. Bytes outside the shapes are random, and must be left alone."""
    (rows, columns), pack = total.shape, 4 // left.itemsize
    interleaved = right.reshape(-1, pack, columns).transpose(0, 2, 1).reshape(len(right) // pack, -1)
    matrices, tiles = [np.ascontiguousarray(each).view(np.uint8) for each in (total, left, interleaved)], DATA.copy()
    for tile, matrix in zip(tiles, matrices, strict=True):
        tile[: len(matrix), : matrix.shape[1]] = matrix
    done = program(name, shapes=config(*(matrix.shape for matrix in matrices)), tiles=tiles, **variables)
    assert done.returncode == 0, done.said
    assert (done.tile[rows:] == UNWRITTEN).all()
    assert (done.tile[:, 4 * columns :] == UNWRITTEN).all()
    return done.tile[:rows].view(total.dtype)[:, :columns]


SHAPES = pytest.mark.parametrize(("rows", "depth", "columns"), [(16, 16, 16), (1, 1, 1), (5, 11, 3), (13, 2, 15)])


@SHAPES
@pytest.mark.parametrize("signs", ["ss", "su", "us", "uu"])
def test_integer_products_equal_numpys(program, signs, rows, depth, columns):
    rng, types = np.random.default_rng(1), [{"s": np.int8, "u": np.uint8}[sign] for sign in signs]
    left = rng.integers(256, size=(rows, 4 * depth)).astype(types[0])
    right = rng.integers(256, size=(4 * depth, columns)).astype(types[1])
    # Half of these sums wrap around.
    total = rng.choice([-(2**31), 2**31 - 1], (rows, columns)).astype(np.int32)
    expected = (total + left.astype(np.int64) @ right.astype(np.int64)).astype(np.int32)
    assert np.array_equal(multiply(program, f"tdpb{signs}d", total, left, right), expected)


@pytest.fixture(params=[("tdpbf16ps", ml_dtypes.bfloat16), ("tdpfp16ps", np.float16)], ids=lambda pair: pair[0])
def floats(request):
    if ON_HARDWARE and request.param[1] is np.float16 and "amx_fp16" not in cpu_flags():
        pytest.skip("this CPU has no amx_fp16")
    return request.param


@SHAPES
def test_float_products_equal_numpys_where_nothing_is_rounded(program, floats, rows, depth, columns):
    rng, (name, dtype) = np.random.default_rng(2), floats
    sizes = (rows, columns), (rows, 2 * depth), (2 * depth, columns)
    total, left, right = (rng.integers(-255, 256, size) / 8 for size in sizes)
    found = multiply(program, name, total.astype(np.float32), left.astype(dtype), right.astype(dtype))
    assert np.array_equal(found, total + left @ right)


def dot(program, name, dtype, total, left, right):
    matrices = np.array([[total]], np.float32), np.array([left], dtype), np.array([right], dtype).T
    return multiply(program, name, *matrices).item()


@pytest.mark.parametrize(
    ("total", "left", "right", "expected"),
    [
        pytest.param(1, [2**-24, 0], [1, 0], 1, id="a tie goes down to even"),
        pytest.param(1 + 2**-23, [2**-24, 0], [1, 0], 1 + 2**-22, id="a tie goes up to even"),
        pytest.param(0, [2**-130, 0], [2.0**100, 0], 0, id="a subnormal input is zero"),
        pytest.param(0, [2**-100, 0], [2**-30, 0], 0, id="a subnormal result is zero"),
        pytest.param(0, [np.inf, 0], [0, 0], np.nan, id="infinity times zero"),
    ],
)
def test_bf16_follows_its_own_rounding_mode(program, total, left, right, expected):
    np.testing.assert_equal(dot(program, "tdpbf16ps", ml_dtypes.bfloat16, total, left, right), expected)


@only_emulated
def test_even_and_odd_elements_are_summed_apart_as_in_intels_manual(program):
    assert dot(program, "tdpbf16ps", ml_dtypes.bfloat16, 0, [2**30, 1, -(2**30), 1], [1] * 4) == 2


@only_emulated
@pytest.mark.parametrize("value", [2**-24, -1023 * 2**-24, 2**-14, 1 + 2**-10, 65504, -np.inf, np.nan])
def test_fp16_inputs_are_exact(program, value):
    np.testing.assert_equal(dot(program, "tdpfp16ps", np.float16, 0, [value, 0], [1, 0]), value)


def tasks(kind):
    source = PROGRAM.read_text()
    written = re.findall(r"LOAD_WITH\((\w+), (\w+), (-?\d+), (\d)\)", source) if kind == "load" else []
    return [" ".join([kind, *form]) for form in written] + re.findall(rf'IS\("({kind} \w[\w ]*)"\)', source)


@pytest.mark.parametrize("task", tasks("load"))
def test_every_form_of_a_tiles_address(program, task):
    expected = {"load backwards": DATA[0, ::-1], "load one row": DATA[0, [0] * 16]}.get(task, DATA[0])
    assert np.array_equal(program(task).tile, expected)


@pytest.mark.parametrize("task", tasks("config"))
def test_every_form_of_a_configurations_address(program, task):
    assert np.array_equal(program(task).tile[0], THREE)


@pytest.mark.parametrize("tile", range(8))
def test_each_tile_can_have_each_part_in_a_product(program, tile):
    total, left, right = ((tile + step) % 8 for step in (0, 3, 5))
    loads = "".join(f"c4e27b4b{4 + 8 * each:02x}37" for each in (left, right))
    code = f"{loads}{product_code(total, left, right)}c4e27a4b{4 + 8 * total:02x}32"
    values = DATA[0].view(np.int8).astype(np.int32)
    expected = values @ values.reshape(16, 16, 4).transpose(0, 2, 1).reshape(64, 16)
    assert np.array_equal(program("code", code, shapes=config(*[FULL] * 8)).tile.view(np.int32), expected)


@pytest.mark.parametrize("clearing", [ZERO_0, CONFIGURE])
def test_a_tile_is_cleared(program, clearing):
    assert program("code", LOAD_0 + clearing + STORE_0).stdout == bytes(1024)


def test_a_tile_of_any_width_may_be_cleared(program):
    assert program("code", ZERO_0, shapes=config((3, 7), start_row=5)).returncode == 0


@pytest.mark.parametrize(("code", "shapes"), [(RELEASE, THREE), ("", config((99, 99), palette=0))])
def test_tiles_that_are_not_configured_show_a_configuration_of_zeros(program, code, shapes):
    assert program("code", code + STORE_CONFIG, shapes=shapes).stdout[:65] == bytes([0] * 64 + [UNWRITTEN])


def test_the_start_row_holds_for_one_instruction(program):
    loaded = program("code", LOAD_0 + STORE_0, shapes=config(FULL, start_row=5)).tile
    assert np.array_equal(loaded, np.concatenate([np.zeros((5, 64)), DATA[0, 5:]]))
    assert program("code", STORE_0, shapes=config(FULL, start_row=15)).tile[:, 0].tolist() == [UNWRITTEN] * 15 + [0]


def assert_refused(done, death, message):
    assert done.returncode == -death
    if not ON_HARDWARE:
        assert re.fullmatch(message, *re.findall(amx.REFUSAL, done.said, re.MULTILINE))


@pytest.mark.parametrize(
    ("shapes", "rule"),
    [
        (config(FULL, palette=2), "its palette is 2.*"),
        (config(FULL, poke=[2]), "its reserved byte 2 is not zero"),
        (config(FULL, poke=[15]), "its reserved byte 15 is not zero"),
        (config(FULL, poke=[32]), "it shapes tile 8.*"),
        (config(FULL, poke=[63]), "it shapes tile 15.*"),
        (config((17, 64)), "tmm0 has 17 rows of 64 bytes, and the limit.*"),
        (config(FULL, (16, 65)), "tmm1 has 16 rows of 65 bytes, and the limit.*"),
        (config((0, 4)), "tmm0 has 0 rows of 4 bytes, and both.*"),
        (config((4, 0)), "tmm0 has 4 rows of 0 bytes, and both.*"),
    ],
)
def test_a_bad_configuration_is_refused(program, shapes, rule):
    assert_refused(program("code", "", shapes=shapes), signal.SIGSEGV, f"ldtilecfg is refused, because {rule}")


@pytest.mark.parametrize(
    ("code", "shapes", "name", "rule"),
    [
        (RELEASE + ZERO_0, THREE, "tilezero", "this thread's tiles are not configured.*"),
        (LOAD_0, config(palette=0), "tileloadd", "this thread's tiles are not configured.*"),
        (STORE_0, config((0, 0), FULL), "tilestored", "tmm0 is not configured.*"),
        (LOAD_0, config((16, 62)), "tileloadd", "a row of tmm0 has 62 bytes.*"),
        (LOAD_0, config((4, 64), start_row=4), "tileloadd", "the start row, 4, .*"),
        (product_code(0, 3, 2), THREE, "tdpbssd", "tmm3 is not configured.*"),
        (product_code(0, 1, 4), THREE, "tdpbssd", "tmm4 is not configured.*"),
        *((product_code(*t), THREE, "tdpbssd", "there is no tmm8") for t in [(8, 1, 2), (0, 8, 2), (0, 1, 8)]),
        *((product_code(*t), THREE, "tdpbssd", "it names the same tile.*") for t in [(0, 0, 1), (0, 1, 0), (0, 1, 1)]),
        (product_code(0, 1, 2), config((15, 64), FULL, FULL), "tdpbssd", "the shapes do not match: tmm0 has 15 rows.*"),
        (product_code(0, 1, 2), config((16, 60), FULL, FULL), "tdpbssd", "the shapes do not match: a row of tmm0.*"),
        (product_code(0, 1, 2), config(FULL, (16, 60), FULL), "tdpbssd", ".* need 15 rows in tmm2, not 16"),
    ],
)
def test_an_illegal_use_is_refused(program, code, shapes, name, rule):
    assert_refused(program("code", code, shapes=shapes), signal.SIGILL, f"{name} is refused, because {rule}")


@pytest.mark.parametrize("name", ["tdpbuud", "tdpbusd", "tdpbsud", "tdpbssd", "tdpbf16ps"])
def test_every_product_checks_its_shapes(program, name):
    assert_refused(program(name, shapes=config(FULL, FULL, (8, 64))), signal.SIGILL, f"{name} .* do not match.*")


def test_only_the_tiles_data_need_permission(program):
    assert program("code", STORE_CONFIG + RELEASE, DO_NOT_ASK="1").returncode == 0
    assert_refused(program("code", ZERO_0, DO_NOT_ASK="1"), signal.SIGILL, "tilezero .* has not asked Linux .*")


@pytest.mark.parametrize(
    "code",
    [
        pytest.param("0f0b", id="ud2"),
        pytest.param(f"{ZERO_0}0f0b", id="ud2 after a tile instruction"),
        pytest.param("c4e2fb49c0", id="bit W"),
        pytest.param("c4e27f49c0", id="bit L"),
        pytest.param("c4e37b49c000", id="another map"),
        pytest.param("c4e27349c0", id="a spare operand"),
        pytest.param("c4e27b49c1", id="tilezero with a second tile"),
        pytest.param("c4e27849c8", id="tilerelease with a tile"),
        pytest.param("c4e27949c0", id="sttilecfg without memory"),
        pytest.param("c4e27a4907", id="no such configuring"),
        pytest.param("c4e278490f", id="ldtilecfg with a tile"),
        pytest.param("c4e27b4b07", id="a load without SIB"),
        pytest.param("c4e27b4bc4", id="a load without memory"),
        pytest.param("c4e2784b0437", id="no such load"),
        pytest.param("c4e26b5e07", id="an integer product from memory"),
        pytest.param("c4e26a5c07", id="a float product from memory"),
        pytest.param("c4e2695cc1", id="no such product"),
    ],
)
def test_any_other_illegal_instruction_still_kills(program, code):
    done = program("code", code)
    assert (done.returncode, done.said) == (-signal.SIGILL, "")


@pytest.mark.parametrize("number", [signal.SIGILL, signal.SIGSEGV, signal.SIGSYS])
def test_a_signal_that_is_sent_still_kills(program, number):
    assert program("send", str(int(number))).returncode == -number


def test_a_sigill_that_is_sent_just_before_a_tile_instruction_still_kills(program):
    # This is kill(getpid(), SIGILL), by two system calls.
    assert program("code", f"b8270000000f0589c7be04000000b83e0000000f05{ZERO_0}").returncode == -signal.SIGILL


def test_a_load_from_unmapped_memory_is_a_segmentation_fault(program):
    assert program("stray load").returncode == -signal.SIGSEGV


@pytest.mark.parametrize(("task", "number"), [(["code", "0f0b"], signal.SIGILL), (["stray load"], signal.SIGSEGV)])
def test_the_programs_own_handler_gets_the_faults_that_are_its_own(program, task, number):
    done = program(*task, CATCH="1")
    assert (done.returncode, done.said) == (-number, f"caught {int(number)}\n")


@pytest.mark.parametrize("variables", [{"CATCH": "1"}, {"THREAD": "1"}, {"BLOCK": "1", "THREAD": "1"}], ids=str)
def test_tiles_work_beside_handlers_in_new_threads_and_with_signals_blocked(program, variables):
    left, right = np.full((2, 4), 3, np.int8), np.full((4, 1), -5, np.int8)
    assert multiply(program, "tdpbssd", np.ones((2, 1), np.int32), left, right, **variables).tolist() == [[-59]] * 2


def test_each_thread_has_its_own_tiles(program):
    assert np.array_equal(program("other thread").tile, DATA[0])


def test_a_forked_child_has_the_configuration_but_not_the_data(program):
    assert program("fork").stdout == bytes(1024)


@pytest.mark.parametrize("task", ["ask", "ask raw"])
def test_linux_is_answered_for(program, task):
    supported, before, after, *results = program(task).tile[0].view(np.int64)[:8].tolist()
    assert [mask >> 17 & 3 for mask in (supported, before, after)] == [3, 1, 3]
    assert supported & 3 == 3
    assert results == [-errno.EOPNOTSUPP, 0, errno.EBADF, ord("E"), -errno.EINVAL]


@pytest.mark.skipif(not ON_HARDWARE and bool(amx.why_no_cpuid()), reason="CPUID cannot be answered here")
def test_cpuid_describes_the_tiles(program):
    top, features, more, palettes, palette, limits, family = (
        program("ask cpuid").tile.view(np.uint32).reshape(-1, 4)[:7]
    )
    assert top[0] >= 0x1E
    assert top[1:].tobytes() in (b"GenuntelineI", b"AuthcAMDenti")
    assert (features[3] >> 22 & 15, more[0] >> 4 & 1, family[3] >> 26 & 1) == (15, 1, 1)
    assert (palettes[0], *palette[:3], limits[1] & 0xFFFFFF) == (1, 0x04002000, 0x00080040, 16, 0x4010)


@only_emulated
def test_instructions_are_counted_by_kind(program):
    assert program("tdpbsud").said == "ldtilecfg=1 tileloadd=2 tileloaddt1=1 tilestored=1 tdpbsud=1 "
