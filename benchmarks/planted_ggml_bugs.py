"""Which of 20 bugs in ggml's CPU code for experts are caught by our suite, and by llama.cpp's `test-backend-ops`.

A model wrote the bugs without reading our suite, and they were committed before any checker ran. Each is built into
FOLDER/NUMBER, and FOLDER/none has no bug. Builds are kept, so delete a bug's folder after changing it.

`--checker backend-ops` runs `test-backend-ops test -b CPU` on the cases of OPERATORS that match CASES. Those are the
ones in our formats and one more, less nine large ones that take most of the time. The program compares the CPU backend,
on half of the CPUs, with the same library on 4 threads and without its tiled matmul. It never repacks weights. Its
inputs are random, so its count can vary. TEST_ARG_HARDWARE_CONCURRENCY sets how many CPUs it assumes.

`--checker ours` runs the accuracy suite on ggml's kernels, up to the first failure. Unknown arguments go to pytest.
"""

import argparse
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
RECIPE = runpy.run_path(str(ROOT / "tests/libraries/build_ggml.py"))
PROGRAM = "test-backend-ops"
OPERATORS = "MUL_MAT_ID.*,ADD_ID,SWIGLU,SWIGLU_OAI"
CASES = "^type(_a)?=(q4_0|q8_0|q4_K|q5_K|q6_K|iq4_xs|mxfp4),(?!.*(n=65536|m=2880|m=768))|^type=f32,|n_embd="
# No other case gives the tiled matmul so many tokens for one expert, so this one is kept despite its format.
CASES += "|^type_a=iq2_xxs,.*n=8192"
# A place is a file, and the texts between which a snippet must occur once.
PLAIN = ("ggml-cpu.c", "#define MMID_MATRIX_ROW", "static void ggml_compute_forward(")
PLAN = ("ggml-cpu.c", "// matrix_row_counts\n", "case GGML_OP_OUT_PROD")
TILED = ("tiled/tiled.cpp", "// narrow-path K chunk", "static void ggml_compute_forward_mul_mat_tiled_one_chunk(")
REPACK = ("repack.cpp", "void forward_mul_mat_id(", "#undef MMID_MATRIX_ROW")
REPACK_PLAN = ("repack.cpp", "bool work_size(", "bool compute_forward(")
ADD_ID = ("ops.cpp", "void ggml_compute_forward_add_id_f32(", "\n}")
SWIGLU = ("ops.cpp", "void ggml_compute_forward_swiglu_f32(", "\n}")
SWIGLU_OAI = ("ops.cpp", "void ggml_compute_forward_swiglu_oai_f32(", "\n}")
# Each has its place, a snippet, and what replaces it. Those of one file are together, which saves builds.
BUGS = {
    "plain: a chunk's weight rows are rounded down": (PLAIN, "(nr0 + nchunk0 - 1) / nchunk0", "nr0 / nchunk0"),
    "plain: a chunk's tokens are rounded down": (PLAIN, "(nr1 + nchunk1 - 1) / nchunk1", "nr1 / nchunk1"),
    "plain: only top_k chunk counters are reset": (PLAIN, "cur_a = ith; cur_a < n_as", "cur_a = ith; cur_a < n_ids"),
    "plain: no barrier after the rows are grouped": (PLAIN, "ggml_barrier(params->threadpool);", ""),
    "plain: threads quantize equal shares of a row": (
        PLAIN,
        "((ith + 1) * ne10/bs) / nth",
        "ne10_block_start + ne10/bs/nth",
    ),
    "plain: the early exit forgets chunks of tokens": (PLAIN, "nth >= nchunk0 * nchunk1", "nth >= nchunk0"),
    "plain: a chunk's tail is stored as a full block": (
        PLAIN,
        "(MIN(iir0 + blck_0, ir0_end) - iir0)*sizeof(float)",
        "sizeof(tmp)",
    ),
    "plain: the table has top_k rows for an expert": (PLAIN, "(row_id)*ids->ne[0]*ids->ne[1]", "(row_id)*ids->ne[0]"),
    "plain: the plan has a counter for each thread": (PLAN, "CACHE_LINE_SIZE*n_as", "CACHE_LINE_SIZE*n_tasks"),
    "tiled: the last, partial group of rows is lost": (TILED, "(ne01 + TILED_MMID_GROUP - 1) /", "ne01 /"),
    "tiled: later windows read the first one's tokens": (TILED, "[2 * (k + i) + 1]", "[2 * i + 1]"),
    "tiled: the narrow step need not divide the width": (TILED, "ne00 % ke != 0", "ke > ne00"),
    "repack: a thread's last row is rounded down": (REPACK, "src0_cur_end   + NB_COLS -", "src0_cur_end -"),
    "repack: threads split both tokens and slots": (
        REPACK,
        "i12 = 0; i12 < ne12; ++i12",
        "i12 = ith; i12 < ne12; i12 += nth",
    ),
    "repack: no barrier after the rows are grouped": (REPACK, "ggml_barrier(params->threadpool);", ""),
    "repack: a token has the stride of a slot": (REPACK, "(i11 * nbw1 + i12 * nbw2)", "(i11 * nbw1 + i12 * nbw1)"),
    "repack: the plan has no room for the counts": (REPACK_PLAN, "ne02*(ne12 + 1)", "ne02*ne12"),
    "add_id: a thread's rows are rounded down": (ADD_ID, "(nr + nth - 1)/nth", "nr/nth"),
    "swiglu: the last threads run past the end": (SWIGLU, "MIN(ir0 + dr, nr)", "ir0 + dr"),
    "swiglu_oai: up is clamped only from above": (
        SWIGLU_OAI,
        "std::clamp(src1_p[k], -limit, limit)",
        "std::min(src1_p[k], limit)",
    ),
}
NAMES = {"none": "no bug"} | {f"{number:02}": bug for number, bug in enumerate(BUGS, 1)}


def planted(text, place, old, new):
    start = text.index(place[1])
    end = text.index(place[2], start)
    assert text.count(old, start, end) == 1, f"the source has changed at: {old}"
    return text[:start] + text[start:end].replace(old, new) + text[end:]


def cmake(*arguments):
    subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)


def build(folder, name):
    source, output = folder / "source", folder / "build"
    if not source.exists():
        (download := folder / "download").mkdir(parents=True, exist_ok=True)
        RECIPE["llama_cpp_source"](download).rename(source)
        shutil.rmtree(download)
    if name == "none":
        cmake("-S", source, "-B", output, *RECIPE["OPTIONS"], "-DLLAMA_BUILD_COMMON=ON", "-DLLAMA_BUILD_TESTS=ON")
        cmake("--build", output, f"--target={PROGRAM}")
    else:
        place, old, new = BUGS[NAMES[name]]
        original = (path := source / "ggml/src/ggml-cpu" / place[0]).read_text()
        try:
            path.write_text(planted(original, place, old, new))
            cmake("--build", output, "--target=ggml-cpu")
        finally:
            path.write_text(original)
    (partial := folder / "partial").mkdir(exist_ok=True)
    RECIPE["copy_libraries"](output / "bin", partial)
    # The program loads the libraries that lie beside it.
    shutil.copy(output / "bin" / PROGRAM, partial)
    partial.rename(folder / name)


def backend_ops(built, _):
    command = [built / PROGRAM, "test", "-b", "CPU", "-o", OPERATORS, "-p", CASES]
    # Without the variable, a failed assertion starts a debugger.
    variables = os.environ | {"GGML_NO_BACKTRACE": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    if done.returncode < 0:
        return "caught", f"signal {-done.returncode}"
    count = re.search(r"\d+/\d+ tests passed", done.stdout)[0]
    return "caught" if done.returncode else "missed", count


def ours(built, arguments):
    command = [sys.executable, "-m", "pytest", "tests/correctness", "--moe-kernel=ggml.*", "-x", "-q", "--tb=no"]
    # MOEPERF_BUILD would come before MOEPERF_GGML.
    variables = os.environ | {"MOEPERF_GGML": str(built), "MOEPERF_BUILD": ""}
    done = subprocess.run([*command, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True)
    if done.returncode and (failure := re.search(r"^FAILED (.*?)(?: - .*)?$", done.stdout, re.MULTILINE)):
        return "caught", failure[1]
    last = (done.stdout.strip() or done.stderr.strip()).rpartition("\n")[2]
    return "missed" if not done.returncode and "passed" in last else "INVALID", last


CHECKERS = {"backend-ops": backend_ops, "ours": ours}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--checker", choices=CHECKERS, help="without one, the bugs are only built")
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(NAMES), help="such as none,01,17")
    options, arguments = parser.parse_known_args()
    if unknown := set(options.only) - set(NAMES):
        parser.error(f"there is no bug {min(unknown)}")
    for name in ("none", *options.only):
        if not (options.folder / name).exists():
            build(options.folder, name)
    if options.checker:
        caught = 0
        print("| Build | Bug | Outcome | Seconds | Detail |\n|---|---|---|--:|---|")
        for name in options.only:
            start = time.monotonic()
            outcome, detail = CHECKERS[options.checker](options.folder / name, arguments)
            if name == "none":
                outcome = "passes" if outcome == "missed" else "FAILS"
            caught += outcome == "caught"
            print(f"| {name} | {NAMES[name]} | {outcome} | {time.monotonic() - start:.0f} | {detail} |", flush=True)
        print(f"\n{options.checker} caught {caught} of {len(set(options.only) - {'none'})}")
