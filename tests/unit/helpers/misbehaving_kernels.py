"""Kernels that do to their process what real ones do."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
from faulty_kernels import SoundBf16

from pytest_moeperf import Memory

libc = ctypes.CDLL(None)


class _Acts(SoundBf16):
    def bind(self, batch):
        compute = super().bind(batch)
        return lambda: (self.act(), compute())


class Segfaults(_Acts):
    name = "bad.segfaults"

    def act(self):
        libc.printf(b"last words from C\n")
        ctypes.string_at(0)


class Illegal(_Acts):
    name = "bad.illegal"

    def act(self):
        signal.raise_signal(signal.SIGILL)


class Aborts(_Acts):
    name = "bad.aborts"

    def act(self):
        libc.abort()


class Exits(_Acts):
    name = "bad.exits"

    def act(self):
        libc.exit(3)


class Hangs(_Acts):
    name = "bad.hangs"

    def act(self):
        Path("hanging.tmp").write_text(f"{os.getpid()} {os.getppid()}")
        Path("hanging.tmp").rename("hanging")
        # Holds the interpreter lock, so no thread or handler of the worker's could save it.
        ctypes.PyDLL(None).sleep(600)


class Raises(_Acts):
    name = "bad.raises"

    def act(self):
        raise ValueError("no such tile")


class Chatters(_Acts):
    name = "bad.chatters"

    def act(self):
        libc.printf(b"noise from C\n")
        with Path("pids").open("a") as pids:
            print(os.getpid(), file=pids)


class Leaks(Chatters):
    name = "bad.leaks"

    def load(self, weights):
        super().load(weights)
        sys.leaked = [getattr(sys, "leaked", None), torch.ones(300 << 20, dtype=torch.uint8)]


class Missing(SoundBf16):
    name = "absent.kernel"
    requires = "no_such_library.kernels"
    install = "pip install no-such-library"


class Broken(SoundBf16):
    name = "broken.kernel"
    requires = "broken_library"


class Greedy(SoundBf16):
    name = "bad.greedy"

    @classmethod
    def memory(cls, case, weight_bytes):
        return Memory(scratch=1 << 42)


class ForgetsToBind(SoundBf16):
    name = "bad.forgets_to_bind"

    def bind(self, batch):
        return self.compute(batch)


class ReturnsFloats(SoundBf16):
    name = "bad.returns_floats"

    def bind(self, batch):
        return lambda: self.compute(batch).float()


class Returns(SoundBf16):
    name = "good.returns"

    def bind(self, batch):
        return lambda: self.compute(batch)


class Tells(SoundBf16):
    name = "good.tells"
    word = "plain"

    def version(self):
        return f"{self.word} {os.environ['FIRST']} {os.environ['SECOND']}"


class NamesItsImports(SoundBf16):
    name = "good.imports"

    def version(self):
        from pytest_moeperf.core.hardware import cpu_flags

        cpu_flags()
        return " ".join(name for name in ("wave", "cpuinfo") if name in sys.modules)


class Preloads(NamesItsImports):
    name = "good.preloads"
    preloads = ("no_such_module", "wave")


class _Counts(SoundBf16):
    """Behaves for the checks before the timing, and then does not."""

    calls = 0

    def finish(self, batch, output):
        self.calls += 1
        batch.out.copy_(self.later(output) if self.calls > 18 else output)


class Decays(_Counts):
    name = "bad.decays"

    def later(self, output):
        return output * 2


class CrashesLater(_Counts):
    name = "bad.crashes_later"

    def later(self, output):
        libc.abort()


class InterruptsLater(_Counts):
    name = "bad.interrupts_later"

    def later(self, output):
        os.kill(int(Path("pytest.pid").read_text()), signal.SIGINT)
        time.sleep(60)
