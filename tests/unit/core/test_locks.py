"""One lock serves the caches and the saved runs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from pytest_moeperf.core.locks import locked
from pytest_moeperf.runs.journal import save_numbered

HOLDER = """
import pathlib, sys
from pytest_moeperf.core.locks import locked
with locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_lock_is_held_until_its_process_is_killed(tmp_path):
    lock_file = tmp_path / "new folder/lock"
    command = [sys.executable, "-c", HOLDER, lock_file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with locked(lock_file, wait=False) as is_ours:
            assert not is_ours
        holder.kill()
    with locked(lock_file, wait=False) as is_ours:
        assert is_ours


def test_runs_that_are_saved_at_once_get_a_number_each_on_any_platform(tmp_path):
    folders = [tmp_path / f"platform{number % 2}" for number in range(16)]
    with ThreadPoolExecutor(8) as threads:
        paths = list(threads.map(lambda folder: save_numbered(folder, "run", b"{}"), folders))
    assert sorted(path.name for path in paths) == [f"{number:04}_run.json" for number in range(1, 17)]
