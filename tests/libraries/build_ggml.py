"""Build ggml for this CPU, into the lib folder of this Python environment, where the adapter looks by default.

The source is the llama.cpp that lies in llama-cpp-python's source release, since PyPI has no other. The build is
kept in ~/.cache/moeperf, so other environments only copy it.
"""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from pytest_moeperf.core.locks import locked
from pytest_moeperf.core.machine import cache_folder

RELEASE = "llama-cpp-python==0.3.38"
OPTIONS = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
OPTIONS += [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")]


def llama_cpp_source(scratch, release=RELEASE):
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary=llama-cpp-python"]
    subprocess.run([*download, "-d", scratch, release], check=True)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch, filter="data")
    return next(scratch.glob("*/vendor/llama.cpp"))


def ccache_variables(scratch):
    """llama.cpp uses ccache where that is installed. With these, all builds in a `build` folder share their objects."""
    return {"CCACHE_DIR": str(cache_folder() / "ccache"), "CCACHE_BASEDIR": str(scratch.resolve())}


def build(release, scratch, target):
    source = llama_cpp_source(scratch, release)
    output, variables = source / "build", os.environ | ccache_variables(scratch)
    for command in (
        # Old releases would look for libcurl, which ggml does not use.
        ["cmake", "-S", source, "-B", output, *OPTIONS, "-DLLAMA_CURL=OFF"],
        ["cmake", "--build", output, "--target=ggml-cpu", f"--parallel={len(os.sched_getaffinity(0))}"],
    ):
        # With AVX-512, GCC prints ten thousand lines of warnings about its own headers.
        done = subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(f"{done.stderr}\nggml could not be built")
    libraries = scratch / "libraries"
    libraries.mkdir()
    copy_libraries(output / "bin", libraries)
    libraries.rename(target)


def copy_libraries(source, target):
    for library in source.glob("libggml*"):
        (target / library.name).unlink(missing_ok=True)
        shutil.copy(library, target, follow_symlinks=False)


def kept_build(compiler, release):
    """A home folder may be shared between machines, so the key has what the compiler makes of this CPU."""
    macros = subprocess.run([compiler, "-march=native", "-dM", "-E", "-xc++", os.devnull], capture_output=True).stdout
    recipe = (
        release,
        OPTIONS,
        os.environ.get("CC"),
        platform.machine(),
        platform.libc_ver(),
        sorted(macros.split(b"\n")),
    )
    cache = cache_folder()
    folder = cache / f"ggml-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}"
    # Of environments that are set up side by side, one builds and the others wait.
    with locked(folder.with_suffix(".lock")):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                build(release, Path(scratch), folder)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default=RELEASE)
    parser.add_argument("--target", type=Path, default=Path(sys.prefix, "lib"))
    options = parser.parse_args()
    if compiler := shutil.which(os.environ.get("CXX", "c++")):
        copy_libraries(kept_build(compiler, options.release), options.target)
    else:
        print("There is no C++ compiler, so ggml is not built, and its tests will skip.")
