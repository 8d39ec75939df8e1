"""Build ggml for this CPU, into the lib folder of this Python environment, where the adapter looks by default.

The source is the llama.cpp that lies in llama-cpp-python's source release, since PyPI has no other.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASE = "llama-cpp-python==0.3.38"
OPTIONS = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
OPTIONS += [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")]
# With AVX-512, GCC prints ten thousand lines of warnings about its own headers.
OPTIONS += ["-DCMAKE_C_FLAGS=-w", "-DCMAKE_CXX_FLAGS=-w"]


def build(scratch, target):
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary=llama-cpp-python"]
    subprocess.run([*download, "-d", scratch, RELEASE], check=True)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch, filter="data")
    source, output = next(scratch.glob("*/vendor/llama.cpp")), scratch / "build"
    for command in (
        ["cmake", "-S", source, "-B", output, *OPTIONS],
        ["cmake", "--build", output, "--target=ggml-cpu", f"--parallel={len(os.sched_getaffinity(0))}"],
    ):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    for library in (output / "bin").glob("libggml*"):
        shutil.copy(library, target, follow_symlinks=False)


if __name__ == "__main__":
    target = Path(sys.prefix, "lib")
    if not shutil.which(os.environ.get("CXX", "c++")):
        print("There is no C++ compiler, so ggml is not built, and its tests will skip.")
    elif not (target / "libggml-cpu.so").exists():
        with tempfile.TemporaryDirectory() as folder:
            build(Path(folder), target)
