"""Compiling CUDA C++ to PTX and to host code that launches on the emulator. Results are kept by content."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from ....core.errors import KernelFailure, NotEmulated
from ...building import cached, content_of, output_of
from ..assembler import assembled
from ..cards import Card
from ..gpu import GPU
from ..toolkit import compilers, header_flags, nvcc
from .device_code import DeviceCode
from .host_code import LinkedCode
from .linking import link, template_instance
from .runtime import RUNTIME

TARGET_OPTIONS = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
# Every stream is the same one here, and these would only rename the runtime's functions.
STREAM_OPTIONS = ("-default-stream", "--default-stream")
# Host code only chooses tiles and launches. Optimizing it takes three times as long as all the rest.
HOST_FLAGS = ("-O0", "-Xcompiler=-fPIC", "-static-global-template-stub=false")
REGISTER_OPTIONS = ("-maxrregcount", "--maxrregcount", "-Xptxas", "--ptxas-options")


@dataclass(frozen=True)
class Compiler:
    """nvcc for a GPU, with some flags. `cpp_flags` are for the sources that g++ compiles. What it builds is cached."""

    card: Card
    flags: Sequence[str] = ()
    cpp_flags: Sequence[str] = ()

    def ptx(self, source: str) -> str:
        """Takes CUDA source, and returns its PTX."""
        return self._built("kernel.ptx", source, partial(_compile, self._nvcc, "-ptx")).read_text()

    def registers(self, ptx: str, kernel: str) -> int:
        """Only the assembler knows how many a thread takes. Host code chooses its tiles by that."""
        return assembled(ptx, kernel, self._assembler_options).registers

    def host_code(self, source: str, libraries: Sequence[str] = (), definitions: str = "") -> tuple[Path, LinkedCode]:
        """Takes CUDA source, and loads it as `library` does."""
        path = self.library([source], (), [*libraries, "-Wl,-z,defs"], definitions)
        return path, LinkedCode(path, self.card)

    def library(
        self,
        sources: Sequence[str],
        cpp_sources: Sequence[str] = (),
        libraries: Sequence[str] = (),
        definitions: str = "",
    ) -> Path:
        """Takes the text of each unit and the linker's flags. Returns a shared library that launches on the emulator.

        The first source may only declare a kernel template, if it is defined in `definitions`. Then only the instances
        that are asked for are compiled, which saves minutes where there are hundreds.
        """
        try:
            folders, cpp_objects = self._units(sources, cpp_sources)
            path = link([*(folder / "unit.o" for folder in folders), *cpp_objects], libraries, bool(definitions))
        except NotEmulated as gap:
            # Code that falls back to torch when its extension does not build must not pass for the extension.
            raise GPU.keep(gap) from None
        RUNTIME.expect(path, self.card, [self._device_code(folder / "unit.ptx", definitions) for folder in folders])
        return path

    def _units(self, sources: Sequence[str], cpp_sources: Sequence[str]) -> tuple[list[Path], list[Path]]:
        """For CUDA source, a folder with its object and its PTX. For C++, its object."""
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            folders = threads.map(lambda text: self._built("cuda", text, self._compile_cuda), sources)
            objects = threads.map(lambda text: self._built("unit.o", text, self._compile_cpp), cpp_sources)
            return list(folders), list(objects)

    def _device_code(self, unit: Path, definitions: str) -> DeviceCode:
        @cache
        def ptx(kernel: str) -> str:
            text = unit.read_text()
            signature = definitions and f".entry {kernel}(" not in text and kernel and template_instance(kernel)
            return self.ptx(f"{definitions}\ntemplate __global__ {signature};") if signature else text

        return DeviceCode(self.card, ptx, lambda kernel: self.registers(ptx(kernel), kernel), self._assembler_options)

    def _compile_cuda(self, unit: Path, folder: Path) -> None:
        _compile([*self._nvcc, *HOST_FLAGS, "--keep", f"--keep-dir={unit.parent}"], "-c", unit, unit.with_suffix(".o"))
        folder.mkdir()
        for made in (unit.with_suffix(".o"), *unit.parent.glob("*.ptx")):
            made.replace(folder / f"unit{made.suffix}")

    def _compile_cpp(self, unit: Path, made: Path) -> None:
        _compile(["g++", "-xc++", "-fPIC", "-w", *self.cpp_flags, *header_flags()], "-c", unit, made)

    @property
    def _target(self) -> str:
        """Of the architectures that the flags name, the GPU takes the newest that it can run."""
        major, minor = self.card.capability
        named = re.findall(r"(?:compute|sm)_(\d+)([af]?)", " ".join(_split_off(self.flags, TARGET_OPTIONS)[0]))
        own = 10 * major + minor
        if not named:
            return f"{own}a" if major >= 9 else str(own)
        usable = [
            (int(number), kind) for number, kind in named if int(number) == own or (int(number) < own and not kind)
        ]
        if not usable:
            targets = ", ".join(sorted({f"sm_{number}{kind}" for number, kind in named}))
            raise NotEmulated(
                f"the flags compile for {targets}, which an {self.card.name} cannot run; emulate another GPU"
            )
        return "{}{}".format(*max(usable))

    @property
    def _assembler_options(self) -> list[str]:
        return [f"-arch=sm_{self._target}", *_split_off(self.flags, REGISTER_OPTIONS)[0]]

    @property
    def _nvcc(self) -> list[object]:
        target = f"-gencode=arch=compute_{self._target},code=compute_{self._target}"
        return [nvcc(), target, "-lineinfo", "-w", *_split_off(self.flags, TARGET_OPTIONS + STREAM_OPTIONS)[1]]

    @property
    def _include_folders(self) -> list[str]:
        added = " ".join(os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")).split()
        folders = [flag[2:] for flag in (*self.flags, *self.cpp_flags, *added) if flag.startswith("-I")]
        for name in ("CPATH", "CPLUS_INCLUDE_PATH"):
            folders += os.environ.get(name, "").split(os.pathsep)
        return [folder for folder in folders if folder]

    def _built(self, name: str, source: str, make: Callable[[Path, Path], object]) -> Path:
        """The key covers every header that is included. Only compiling shows which those are, so their list is kept."""
        key = (name, source, self._target, list(self.flags), list(self.cpp_flags), HOST_FLAGS, compilers())
        included = list[str]()

        def build(made: Path) -> None:
            (unit := made.with_name("unit.cu")).write_text(source)
            make(unit, made)
            included[:] = _prerequisites(unit.with_suffix(".d").read_text())

        def list_headers(listing: Path) -> None:
            if not included:
                build(made := listing.with_name(name))
                cached(name, (key, [*map(content_of, included)]), made.replace)
            listing.write_text("\n".join(included))

        def listed(read: set[str]) -> list[str]:
            # A new file may hide a header of the same name in a later folder.
            names = set(map(os.path.basename, read))
            files = [file for folder in self._include_folders for name, file in _files_under(folder) if name in names]
            contents = {header: content_of(header) for header in sorted(read)}
            return cached("headers.txt", (key, files, contents), list_headers).read_text().splitlines()

        # A list that was kept holds only if none of its own headers has changed since.
        read = set[str]()
        while not read.issuperset(headers := listed(read)):
            read.update(headers)
        GPU.compiled_files.update(headers)
        return cached(name, (key, [*map(content_of, headers)]), build)


@cache
def _files_under(folder: str) -> list[tuple[str, str]]:
    """The name and the path of each."""
    return sorted((file.name, str(file)) for file in Path(folder).rglob("*"))


def _split_off(flags: Sequence[str], options: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns these options with their values, and all the other flags."""
    chosen, others, words = [], [], iter(flags)
    for word in words:
        if word in options:
            chosen.append(f"{word}={next(words, '')}")
        elif word.partition("=")[0] in options:
            chosen.append(word)
        else:
            others.append(word)
    return chosen, others


def _compile(command: Sequence[object], phase: str, unit: Path, made: Path) -> None:
    """It also lists the headers that it read, beside the unit."""
    try:
        output_of(*command, phase, unit, "-o", made, "-MD", "-MF", unit.with_suffix(".d"))
    except KernelFailure:
        if missing := _missing_headers(command, unit):
            raise NotEmulated(f"it includes {missing[0]}, which is not installed or not on the include path") from None
        raise


def _missing_headers(command: Sequence[object], unit: Path) -> list[str]:
    """With -MG, the preprocessor lists a header that it cannot find, and goes on."""
    listing, options = unit.with_suffix(".d"), ["-M", "-MG"] if command[0] == "g++" else ["-Xcompiler=-M,-MG"]
    with suppress(KernelFailure):
        output_of(*command, "-E", unit, *options, "-o", listing)
    headers = _prerequisites(listing.read_text()) if listing.exists() else []
    return [header for header in headers if not Path(header).exists()]


def _prerequisites(rule: str) -> list[str]:
    """The files in a rule for make, after its target and the unit itself."""
    words = re.findall(r"(?:\\ |[^\s\\])+", rule.partition(": ")[2])
    return [word.replace("\\ ", " ") for word in words[1:]]
