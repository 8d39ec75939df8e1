"""A kernel that does what the file `behaviour` says, in the folder of the build that it runs for."""

from pathlib import Path

import torch

from pytest_moeperf import Arithmetic, KernelFailure
from pytest_moeperf.adapters.torch.layer import Int8
from pytest_moeperf.worker.process import InProcess
from pytest_moeperf.worker.supervisor import answer

FOLDERS = [Path()]


def behaviour(folder=None):
    return ((folder or FOLDERS[-1]) / "behaviour").read_text()


class FolderWorker(InProcess):
    """It stands for a worker of one build, and reports errors as a real one does."""

    def _ask(self, method, arguments, named, limit):
        FOLDERS.append(self._process.folder or Path())
        result, problem = answer(self._host, method, arguments, named)
        FOLDERS.pop()
        if problem:
            raise problem
        return result


class Scripted(Int8):
    name = "mine.scripted"
    tunables = {"knob": (0, 1)}  # noqa: RUF012
    knob, hardware = 0, None

    @classmethod
    def arithmetic_for(cls, case):
        return Arithmetic(activations="fp8") if is_coarse(case) else super().arithmetic_for(case)

    def why_missing(self):
        if behaviour() == "unloadable":
            raise OSError("cannot open shared object file")
        return "its library is missing" if behaviour() == "missing" else None

    def unsupported(self, case):
        if behaviour() == "refuses" or (behaviour(), case.tokens) in (("refuses one", 3), ("refuses 65", 65)):
            return "too hard"
        return "built for one width" if "one width" in behaviour() and case.hidden != 640 else None

    def isa(self, case, call):
        self.is_coarse = is_coarse(case)
        return "plain"

    def bind(self, batch):
        right = super().bind(batch)

        def call():
            right()
            does = behaviour()
            if does == "stopped" or (does == "stopped once" and not Path("once").exists()):
                Path("once").touch()
                raise MemoryError
            if does == "breaks a rule":
                raise KernelFailure("it wrote where it must not")
            if does == "wrong" or f"wrong at {len(batch.x)}" in does.split(", "):
                batch.out.mul_(1.5)
            if f"worse at {len(batch.x)}" in does.split(", "):
                batch.out.neg_()
            if self.is_coarse:
                batch.out.mul_(1 + 0.04 * (-1) ** torch.arange(batch.out.shape[1]))

        return call


def is_coarse(case):
    return behaviour() == "less accurate" or (behaviour() == "less accurate at 65" and case.tokens == 65)
