"""The cores, memory and cache that this process may really use."""

import math
import os
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .hardware import Gpu, gpu
from .units import GIB, MIB, parse_size

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPUS = Path("/sys/devices/system/cpu")
# Some Arm machines and VMs do not describe their caches.
ASSUMED_CACHE = 64 * MIB
# The standard sweep's sizes were chosen for this much memory.
USUAL_BUDGET = 4 * GIB


@dataclass(frozen=True)
class Machine:
    """All that a plan depends on. None of it changes with what else is running, so plans are repeatable."""

    memory: int
    """That of the machine, or of the container if it has less."""
    cache: int
    """The most bytes that can stay cached."""
    threads: int
    """A kernel's threads, unless the user chooses."""
    gpu_memory: int = 0
    parallel_runs: int = 1
    """How many of pytest-xdist's processes share it."""

    @property
    def default_budget(self) -> int:
        """Half of the memory in whole GiB, divided among parallel runs. A small machine gives up to three quarters."""
        half = self.memory // 2 // self.parallel_runs // GIB * GIB
        return max(half, min(USUAL_BUDGET, self.memory * 3 // 4))


def this_machine() -> Machine:
    device = gpu()
    gpu_memory = device.memory if isinstance(device, Gpu) else 0
    return Machine(total_memory(), cache_capacity(), default_threads(), gpu_memory, parallel_runs())


def default_budget() -> int:
    return this_machine().default_budget


def asks_for_whole_layers(memory: int | None) -> bool:
    """The default budget is only a ceiling, but a large one that the user gives is there to be used."""
    return memory is not None and memory > USUAL_BUDGET


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def cores_of(node: int | None = None) -> list[int]:
    """Takes a NUMA node, or None for all, and returns the number of an allowed CPU of each physical core there."""
    cpus = [cpu for cpu in allowed_cpus() if node in (None, _node_of(cpu))]
    return sorted({_core_of(cpu): cpu for cpu in reversed(cpus)}.values())


@cache
def _core_of(cpu: int) -> str:
    return _read(CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def usable_cores(nodes: Collection[int] = ()) -> int:
    """Physical cores within the affinity mask and the cgroup's quota, and in these NUMA nodes if any are named."""
    cores = {core for node in nodes for core in cores_of(node)} or cores_of()
    return max(1, math.floor(min(len(cores), _cpu_quota())))


def default_threads(nodes: Collection[int] = ()) -> int:
    # kt-kernel keeps one more core busy than it has workers.
    return max(1, usable_cores(nodes) - 1)


def parallel_runs() -> int:
    """How many of pytest-xdist's processes share this machine."""
    return int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))


def cache_folder() -> Path:
    """It is made if it is missing. Where it cannot be, as without a home folder, it lasts as long as this process."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moeperf").absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return Path(_temporary_cache().name)


@cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="moeperf-")


def available_memory() -> int:
    # Workers import this module too, under interpreters that may lack the library.
    import psutil

    memory = psutil.virtual_memory()
    limits = _memory_limits(memory.total)
    return max(0, min([memory.available, *(limit - _held_memory(folder) for folder, limit in limits.items())]))


@cache
def total_memory() -> int:
    """What would be available if no other program ran."""
    import psutil

    installed = psutil.virtual_memory().total
    return min([installed, *_memory_limits(installed).values()])


def last_level_cache() -> int:
    """Bytes in all the last-level caches that the allowed cores reach."""
    levels = _cache_levels()
    return levels[max(levels)] if levels else ASSUMED_CACHE


def cache_capacity() -> int:
    """The most bytes that can stay cached. A Xeon's L3 holds only what has left its L2s, so the two add up."""
    return sum(size for level, size in _cache_levels().items() if level > 1) or last_level_cache()


@cache
def _cache_levels() -> Counter[int]:
    caches = {
        (int(_read(index / "level")), _read(index / "shared_cpu_list"), parse_size(size))
        for cpu in allowed_cpus()
        for index in CPUS.glob(f"cpu{cpu}/cache/index*")
        if (size := _read(index / "size")).strip("0K")
    }
    return sum((Counter({level: size}) for level, _, size in caches), Counter())


def numa_nodes() -> list[int]:
    """The NUMA nodes that have an allowed core."""
    return sorted(set(map(_node_of, allowed_cpus())))


@cache
def _node_of(cpu: int) -> int:
    return next((int(node.name[4:]) for node in CPUS.glob(f"cpu{cpu}/node[0-9]*")), 0)


def sockets() -> int:
    return len({_read(package) for package in CPUS.glob("cpu[0-9]*/topology/physical_package_id")}) or 1


def core_seconds() -> tuple[float, float, float]:
    """The clock, how long this process's threads have run, and how long they have waited for a core, if Linux says."""
    counts = [_read(path).split() for path in Path("/proc/self/task").glob("*/schedstat")]
    return time.perf_counter(), time.process_time(), sum(int(fields[1]) for fields in counts if fields) / 1e9


@cache
def _cpu_quota() -> float:
    quota = math.inf
    for folder in _cgroups("cpu"):
        fields = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if fields[0].isdigit():
            quota = min(quota, int(fields[0]) / int(fields[1]))
    return quota


def _memory_limits(installed: int) -> dict[Path, int]:
    limits = {}
    for folder in _cgroups("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit() and int(limit) < installed:
            limits[folder] = int(limit)
    return limits


def _held_memory(cgroup: Path) -> int:
    stat = dict(line.split() for line in _read(cgroup / "memory.stat").splitlines())
    # The usage counters include page cache, which the kernel gives back on demand.
    counters = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
    return sum(int(stat.get(name, 0)) for name in counters)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, version 1 or 2. A limit on any of them applies."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / folder for folder in (relative, *relative.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
