"""Compiling CUDA C++ to PTX and to host code that launches on the emulator. Results are kept by content."""

import os
import re
import shlex
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from ...core.compilers import compiler_key
from ...core.errors import NotEmulated
from ..building import cached, content_of, output_of
from .cards import Card
from .host_code import HostCode

RUNTIME = Path(__file__).with_name("runtime.cc")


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
        raise NotEmulated("it takes nvcc; get it with: pip install 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]'")
    if not shutil.which("g++"):
        raise NotEmulated("nvcc takes g++, which was not found")
    return Path(program)


def _compilers() -> object:
    """nvcc has the host's compiler preprocess even the device's code."""
    return compiler_key(shlex.quote(str(nvcc())), "gcc", "g++", os.environ.get("NVCC_CCBIN", ""))


@dataclass(frozen=True)
class Compiler:
    """nvcc for a GPU, with some flags. What it builds is cached."""

    card: Card
    flags: Sequence[str] = ()

    def ptx(self, source: str) -> str:
        """Takes CUDA source, and returns its PTX."""
        return self._built("kernel.ptx", source, partial(self._compile, "-ptx")).read_text()

    def registers(self, ptx: str, kernel: str) -> int:
        """Only the assembler knows how many a thread takes. Host code chooses its tiles by that."""

        def make(report: Path) -> None:
            (text := report.with_suffix(".ptx")).write_text(ptx)
            options = (f"-arch=sm_{self._target}", f"-Xptxas=-v,-e,{kernel}", "-o", report.with_suffix(".cubin"))
            report.write_text(re.findall(r"Used (\d+) registers", output_of(nvcc(), "-cubin", text, *options))[0])

        return int(cached("registers.txt", (ptx, kernel, _compilers()), make).read_text())

    def host_code(self, source: str, libraries: Sequence[str] = (), definitions: str = "") -> tuple[Path, HostCode]:
        """`source` may only declare a kernel template, if it is defined in `definitions`.

        Then only the instances that are asked for are compiled, which saves minutes where there are hundreds.
        """

        def make(unit: Path, library: Path) -> None:
            built = library.with_suffix(".o")
            # Host code only chooses tiles and launches. Optimizing it takes three times as long as all the rest.
            self._compile("-c", unit, built, "-O0", "-Xcompiler=-fPIC", "-static-global-template-stub=false")
            wanted, text = re.findall(r" U (\w+)", output_of("nm", built)), RUNTIME.read_text()
            unknown = [name for name in wanted if re.match("_*cu(da)?[A-Z]", name) and f"{name}(" not in text]
            text += "".join(
                f'int _{n}() asm("{n}"); int _{n}() {{ return ptx_card.unknown("{n}"); }}\n' for n in unknown
            )
            (runtime := unit.with_name(RUNTIME.name)).write_text(
                text + "".join(map(_stub, wanted if definitions else []))
            )
            linking = ("-shared", "-cudart=none", "-cudadevrt=none", "--no-device-link", "-Xlinker=-z,defs,-Bsymbolic")
            self._run(built, runtime, "-Xcompiler=-fPIC,-fvisibility=hidden", *linking, *libraries, "-o", library)

        def ptx(kernel: str) -> str:
            is_instance = definitions and (signature := _signature(kernel))
            return self.ptx(f"{definitions}\ntemplate __global__ {signature};" if is_instance else source)

        path = self._built("host.so", source, make, (libraries, RUNTIME.read_text(), content_of(__file__)))
        return path, HostCode(path, self.card, ptx, lambda kernel: self.registers(ptx(kernel), kernel))

    @property
    def _target(self) -> str:
        major, minor = self.card.capability
        return f"{major}{minor}{'a' if major >= 9 else ''}"

    @property
    def _all_flags(self) -> list[str]:
        return [f"-gencode=arch=compute_{self._target},code=compute_{self._target}", "-lineinfo", "-w", *self.flags]

    @property
    def _include_folders(self) -> list[str]:
        added = " ".join(os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")).split()
        folders = [flag[2:] for flag in (*self.flags, *added) if flag.startswith("-I")]
        for name in ("CPATH", "CPLUS_INCLUDE_PATH"):
            folders += os.environ.get(name, "").split(os.pathsep)
        return [folder for folder in folders if folder]

    def _run(self, *arguments: object) -> str:
        return output_of(nvcc(), *self._all_flags, *arguments)

    def _compile(self, phase: str, unit: Path, made: Path, *flags: str) -> None:
        """It also lists the headers that it read, beside the unit."""
        self._run(phase, unit, "-o", made, "-MD", "-MF", unit.with_suffix(".d"), *flags)

    def _built(self, name: str, source: str, make: Callable[[Path, Path], object], more: object = ()) -> Path:
        """The key covers every header that is included. Only compiling shows which those are, so their list is kept."""
        key, included = (source, self._all_flags, _compilers(), more), list[str]()

        def build(made: Path) -> None:
            (unit := made.with_name("unit.cu")).write_text(source)
            make(unit, made)
            words = re.findall(r"(?:\\ |[^\s\\])+", unit.with_suffix(".d").read_text())
            included[:] = [word.replace("\\ ", " ") for word in words[3:]]

        def list_headers(listing: Path) -> None:
            if not included:
                build(made := listing.with_name(name))
                cached(name, (key, [*map(content_of, included)]), made.replace)
            listing.write_text("\n".join(included))

        def listed(read: set[str]) -> list[str]:
            # A new file may hide a header of the same name in a later folder.
            files = [_files_under(folder) for folder in self._include_folders]
            contents = {header: content_of(header) for header in sorted(read)}
            return cached("headers.txt", (key, files, contents), list_headers).read_text().splitlines()

        # A list that was kept holds only if none of its own headers has changed since.
        read = set[str]()
        while not read.issuperset(headers := listed(read)):
            read.update(headers)
        return cached(name, (key, [*map(content_of, headers)]), build)


@cache
def _files_under(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).rglob("*")))


@cache
def _signature(symbol: str) -> str | None:
    """The declaration, if the symbol is an instance of a function template that returns nothing, as a kernel's is."""
    declaration = output_of("c++filt", symbol).strip()
    return declaration if re.fullmatch(r"void (?!std::).*>\([^<>()]*\)", declaration) else None


def _stub(symbol: str) -> str:
    """The host's side of a kernel, which nvcc writes only for those that it compiles."""
    if not (signature := _signature(symbol)):
        return ""
    types = signature[signature.rindex("(") + 1 : -1].split(", ")
    parameters = ", ".join(f"{type_name} a{index}" for index, type_name in enumerate(types))
    addresses = ", ".join(f"&a{index}" for index in range(len(types)))
    return f"""extern "C" void {symbol}({parameters}) {{
        void *arguments[] = {{{addresses}}};
        launch((void *){symbol}, pushed, arguments);
    }}
    static auto name_{symbol} = name_of((void *){symbol}) = "{symbol}";\n"""
