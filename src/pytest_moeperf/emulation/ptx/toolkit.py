"""Finding nvcc and its headers."""

import os
import re
import shlex
import shutil
import sysconfig
from functools import cache
from pathlib import Path

from ...core.compilers import compiler_key
from ...core.errors import NotEmulated
from ..building import output_of


@cache
def nvcc() -> Path:
    """Returns the path of the machine's own nvcc, or else of that in NVIDIA's wheels."""
    wheels = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/bin"), reverse=True)
    folders = [
        Path(os.environ.get("CUDA_HOME", os.devnull), "bin"),
        *os.get_exec_path(),
        "/usr/local/cuda/bin",
        *wheels,
    ]
    if not (program := shutil.which("nvcc", path=os.pathsep.join(map(str, folders)))):
        raise NotEmulated("it needs nvcc; get it with: pip install 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]'")
    if not shutil.which("g++"):
        raise NotEmulated("nvcc needs g++, which was not found")
    return Path(program)


def compilers() -> object:
    """nvcc has the host's compiler preprocess even the device's code."""
    return compiler_key(shlex.quote(str(nvcc())), "gcc", "g++", os.environ.get("NVCC_CCBIN", ""))


@cache
def header_flags() -> list[str]:
    """With these, g++ finds the headers that nvcc does."""
    settings = re.findall(
        r"^#\$ (?:SYSTEM_)?INCLUDES=(.*)", output_of(nvcc(), "--dryrun", "-E", "any.cu"), re.MULTILINE
    )
    folders = [word.removeprefix("-I") for word in shlex.split(" ".join(settings)) if word != "-isystem"]
    return [word for folder in folders for word in ("-isystem", folder)]
