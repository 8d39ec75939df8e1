"""What the threaded tests add to the standard sweep of one kernel, on an idle machine and on a busy one.

The arguments go to pytest, and choose the kernel. The three runs follow each other, and the last has a busy loop on
every core. The threaded tests are those with `threads` in their id, which includes the soak.
"""

import multiprocessing
import os
import sys
from contextlib import contextmanager
from pathlib import Path

from common import run

ROOT = Path(__file__).absolute().parents[1]


def spin():
    while True:
        pass


@contextmanager
def busy_cores():
    loops = [multiprocessing.Process(target=spin, daemon=True) for _ in os.sched_getaffinity(0)]
    for loop in loops:
        loop.start()
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()


def sweep_seconds(*arguments):
    output, seconds, status = run(ROOT, "pytest", "-q", "tests/correctness", *sys.argv[1:], *arguments)
    if status:
        sys.exit(output)
    return seconds


if __name__ == "__main__":
    without, idle = sweep_seconds("-k", "not threads"), sweep_seconds()
    with busy_cores():
        busy = sweep_seconds()
    print(f"without {without:.0f} s, with {idle:.0f} s ({idle / without:.1f}x), busy {busy:.0f} s ({busy / idle:.1f}x)")
