"""What an adapter's library finds in its worker, and what is said if it cannot be imported."""

import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import torch
from checking import job_for, refusal_of

from pytest_moeperf import Case
from pytest_moeperf.adapters.torch import Int8
from pytest_moeperf.measure.pool import WorkerPool

CASE = Case(format="int8")


class Looks(Int8):
    def version(self):
        return f"{torch.backends.cuda.matmul.allow_tf32} {shutil.which('moeperf')}"


class Linked(Int8):
    requires, system_libraries = "linked", ("libc.so.6", "libabsent.so.1")


def test_a_worker_has_no_tf32_and_finds_its_environments_programs(monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    monkeypatch.setenv("PATH", os.defpath)
    with closing(WorkerPool()) as pool:
        assert pool.library(job_for(Looks, CASE)).version == f"False {Path(sys.executable).with_name('moeperf')}"


def test_a_missing_system_library_is_a_skip_that_names_it(monkeypatch, tmp_path):
    (tmp_path / "linked.py").write_text("raise ImportError('libabsent.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(WorkerPool()) as pool:
        reason = refusal_of(job_for(Linked, CASE, in_process=True), pool)
    assert reason.startswith("linked needs libabsent.so.1; install it")
