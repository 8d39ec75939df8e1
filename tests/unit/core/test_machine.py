"""Probes of the machine, against made-up system files."""

import pytest

from pytest_moeperf.core import hardware, machine
from pytest_moeperf.core.units import MIB
from pytest_moeperf.kernels.torch_base import isa_from_log


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "CPUS", tmp_path)
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(16)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    forget_the_machine()
    yield write
    forget_the_machine()


def forget_the_machine():
    for probe in vars(machine).values():
        if hasattr(probe, "cache_clear") and probe is not machine._temporary_cache:
            probe.cache_clear()


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 15),
        ({f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}, 7),
        ({"own": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "450000 100000"}, 3),
        ({"own": "0::/", "cpu.max": "50000 100000"}, 1),
        (
            {
                "own": "1:cpu,cpuacct:/x",
                "cpu,cpuacct/cpu.cfs_quota_us": "600000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            5,
        ),
        ({"own": "1:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 15),
    ],
)
def test_default_threads_are_usable_cores_minus_one(system, files, threads):
    system(files)
    assert machine.default_threads() == threads


def test_default_threads_are_those_of_the_named_nodes(system):
    system({f"cpu{cpu}/node{cpu // 4}/x": "" for cpu in range(16)})
    assert [machine.default_threads(nodes) for nodes in ([], [1], [1, 1], [0, 3])] == [15, 3, 3, 7]
    assert machine.cores_of(2) == [8, 9, 10, 11]


def test_the_l2_caches_count_towards_a_cold_rotation(system):
    for cpu in range(16):
        for level, shared, size in ((1, cpu, "48K"), (2, cpu // 2, "2048K"), (3, "0-15", "30720K")):
            facts = {"level": level, "shared_cpu_list": shared, "size": size}
            system({f"cpu{cpu}/cache/index{level}/{name}": str(value) for name, value in facts.items()})
    assert machine.last_level_cache() == 30 * MIB
    assert machine.cache_capacity() == 46 * MIB


def test_a_cgroup_limits_memory_but_its_page_cache_does_not(system):
    system(
        {
            "own": "0::/a",
            "a/memory.max": str(100 * MIB),
            "a/memory.stat": f"anon {30 * MIB}\nfile {60 * MIB}\nshmem {MIB}",
        }
    )
    assert machine.available_memory() == 69 * MIB


def test_a_containers_limit_sets_the_default_budget(system):
    system({"own": "0::/a", "a/memory.max": str(1024 * MIB), "a/memory.stat": f"anon {500 * MIB}"})
    assert machine.default_budget() == 768 * MIB


def test_the_machine_is_read_once(system, monkeypatch):
    system({f"cpu{cpu}/topology/thread_siblings_list": str(cpu // 2) for cpu in range(16)})
    first = machine.this_machine()
    monkeypatch.setattr(machine, "_read", lambda path: pytest.fail(f"{path} was read again"))
    monkeypatch.setattr(machine, "CPUS", None)
    assert (machine.this_machine(), machine.usable_cores()) == (first, 8)


def test_amx_takes_the_flags_and_the_permission(monkeypatch):
    monkeypatch.setattr(hardware, "cpu_flags", lambda: frozenset(hardware.AMX_FLAGS))
    monkeypatch.setattr(hardware, "request_amx_permission", lambda: "Invalid argument")
    assert "Linux refused" in hardware._amx_obstacle.__wrapped__()
    monkeypatch.setattr(hardware, "request_amx_permission", lambda: None)
    assert hardware._amx_obstacle.__wrapped__() is None
    monkeypatch.setattr(hardware, "cpu_flags", lambda: frozenset({"amx_tile"}))
    assert hardware._amx_obstacle.__wrapped__() == "this CPU has no amx_int8"


@pytest.mark.parametrize(
    ("capability", "usable"),
    [((9, 0), False), ((10, 0), True), ((10, 1), False), ((10, 3), True), ((10, 7), True), ((12, 0), False)],
)
def test_sm100_is_a_list_of_architectures(monkeypatch, capability, usable):
    monkeypatch.setattr(hardware, "gpu", lambda: hardware.Gpu("card", capability, 0))
    assert (hardware.why_unusable("sm100") is None) == usable


@pytest.mark.parametrize(
    ("line", "isa"),
    [
        ("matmul,brg_matmul:avx10_1_512_amx,undef,src:bf16,attr,,32x64:64x64,2.8", "amx"),
        ("matmul,brg_matmul:avx512_core_bf16,undef,src:bf16,attr,,32x64:64x64,2.8", "avx512_bf16"),
        ("gemm_api,,undef,src_s8,,,1x64:64x64,0.6", "amx"),
        ("gemm_api,,undef,src_bf16::blocked,,,1x64:64x64,0.6", "avx512"),
        ("gemm_api,,undef,src_f32::blocked,,,8x64:64x64,0.6", "avx512"),
        ("reorder,jit:uni,undef,src:bf16,,,64x64,0.1", "avx512"),
    ],
)
def test_torch_claims_tiles_only_where_onednn_used_them(line, isa):
    assert isa_from_log(f"onednn_verbose,v1,primitive,exec,cpu,{line}", "amx", "avx512") == isa
