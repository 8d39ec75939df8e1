"""All that a first run on a GPU should show, in ten minutes and one file.

It runs the emulator's instruction tests on the hardware, checks and times Marlin and a Triton kernel, and compares our
timer with two others. The machine needs only torch, numpy, Triton and nvcc, and no network. In a clone:

    pip download --no-deps -d wheels -r benchmarks/first_gpu_run.txt && pip wheel --no-deps -w wheels .
    python benchmarks/first_gpu_run.py wheels -o first-gpu-run.json

The checks run side by side, and compile what the timings then use. Each timing has the GPU to itself. The file is
written again after each step, and has its status, its output and its saved run. `--emulate h100` rehearses all but the
timer without a GPU. The exit status is 0 only if every step ran and passed.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Marlin compiles for minutes, and the timings need about two.
SECONDS, CHECKS_SHARE = 570, 0.7
# A step that is told to end has so long to print its summary and save its run.
GRACE_SECONDS = 10
MARLIN = ["--moe-kernel=sglang.marlin_jit", "--moe-require=sglang.marlin_jit", "--moe-format=int4_fp16"]
TRITON = ["--moe-kernel=triton_moe:Fused", "--moe-require=triton_moe.Fused"]
TRITON_TESTS = ("dots", "hopper", "triton_rows")
HAS_A_GPU = "import torch; raise SystemExit(not torch.cuda.is_available())"
MACHINE = """import subprocess, torch, triton
print("torch", torch.__version__, "Triton", triton.__version__, flush=True)
subprocess.run("nvcc --version; nvidia-smi; nproc", shell=True)"""


def steps(emulated_gpu, folder):
    """The checks and the timings, each by its name, as the interpreter's arguments."""
    pytest = ["-m", "pytest", "-q", "--tb=short", "-rs", "-p", "no:cacheprovider"]
    kernels = [*pytest, f"--moe-emulate={emulated_gpu or 'none'}"]
    instructions = ["-k", "emulator"] if emulated_gpu else ["-m", "cuda"]
    # Hypothesis is not among the wheels.
    layer = ["tests/correctness", "--ignore=tests/correctness/test_generated.py", "--moe-sweep=quick"]
    checks = {
        "machine": ["-c", MACHINE],
        "instructions": [*pytest, "tests/ptx", *instructions, f"-n{min(len(os.sched_getaffinity(0)), 4)}"],
        "Triton's instructions": [*pytest, *(f"tests/ptx/test_{name}.py" for name in TRITON_TESTS)],
        "Marlin's accuracy": [*kernels, "tests/correctness/test_routed_gemm.py", *MARLIN],
        "Triton's accuracy": [*kernels, *layer, *TRITON],
    }
    benchmarks = [*kernels, "tests/perf", f"--benchmark-json={folder / 'run.json'}"]
    timings = {"Marlin's speed": [*benchmarks, *MARLIN]}
    if not emulated_gpu:
        timings["timer"] = ["benchmarks/device_timer.py"]
    return checks, timings | {"Triton's speed": [*benchmarks, *TRITON, "--moe-tokens=1,16"]}


def environment_with(wheels, folder):
    """The wheels go to a folder of their own, and the clone's source comes before them."""
    site = folder / "site"
    install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile", "--target", site]
    subprocess.run([sys.executable, *install, *wheels], check=True)
    imports = [ROOT / "src", ROOT / "examples/triton-moe", site, os.environ.get("PYTHONPATH")]
    paths = {"PYTHONPATH": imports, "PATH": [site / "bin", os.environ["PATH"]]}
    variables = {name: os.pathsep.join(map(str, filter(None, parts))) for name, parts in paths.items()}
    return os.environ | variables | {"PYTHONUNBUFFERED": "1", "COLUMNS": "120"}


def run_step(arguments, environment, deadline):
    start, step = time.monotonic(), {"command": shlex.join(["python", *arguments])}
    if start + GRACE_SECONDS >= deadline:
        return step | {"status": "no time was left"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0, **streams)
        try:
            status = process.wait(deadline - GRACE_SECONDS - start)
        except subprocess.TimeoutExpired:
            status = "out of time"
            end(process)
        log.seek(0)
        return step | {"status": status, "seconds": round(time.monotonic() - start), "output": log.read().splitlines()}


def end(process):
    os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)


def is_ours(file):
    return not file.exists() or (file.is_file() and file.read_bytes()[:64].startswith(b'{\n "first_gpu_run"'))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheels", type=Path, help="the folder of wheels")
    parser.add_argument("-o", "--output", type=Path, default="first-gpu-run.json")
    parser.add_argument("--emulate", choices=["h100", "b200", "l40s"], help="rehearse on this emulated GPU")
    parser.add_argument("--time", type=float, default=SECONDS, help=f"the seconds for it all (default: {SECONDS})")
    options, start, results = parser.parse_args(), time.monotonic(), {}
    wheels = sorted(options.wheels.glob("*.whl"))
    if not wheels:
        parser.error(f"{options.wheels} has no wheels; --help says how to get them")
    if not is_ours(options.output):
        parser.error(f"{options.output} was not written by this script, so it is not replaced")
    # Without a GPU the instruction tests would skip or be emulated, and pass.
    if not options.emulate and subprocess.run([sys.executable, "-c", HAS_A_GPU]).returncode:
        parser.error("this torch finds no GPU; --emulate h100 rehearses without one")
    options.output.parent.mkdir(parents=True, exist_ok=True)

    def keep(name, result):
        results[name] = result
        options.output.write_text(json.dumps({"first_gpu_run": results, "emulated": options.emulate}, indent=1))
        print(
            f"{name}: {'passed' if result['status'] == 0 else result['status']}, {result.get('seconds', 0)} s",
            flush=True,
        )

    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(8) as threads:
        folder = Path(temporary)
        environment, (checks, timings) = environment_with(wheels, folder), steps(options.emulate, folder)
        checks_end = start + CHECKS_SHARE * options.time
        running = {name: threads.submit(run_step, step, environment, checks_end) for name, step in checks.items()}
        for name, result in running.items():
            keep(name, result.result())
        for name, step in timings.items():
            result, saved = run_step(step, environment, start + options.time), folder / "run.json"
            keep(name, result | ({"run": json.loads(saved.read_text())} if saved.exists() else {}))
            saved.unlink(missing_ok=True)
    print(f"{options.output} has it all, after {time.monotonic() - start:.0f} s")
    return int(any(result["status"] != 0 for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
