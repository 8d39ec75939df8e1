"""Saved runs with chosen times, made from the one that the first release wrote."""

import copy
import json
import statistics
from pathlib import Path

from pytest_moeperf.runs.saved import read_run

RELEASED = Path(__file__).parents[1] / "released" / "schema_1.json"
ROW = read_run(RELEASED).results[0].row


def controls(read=1, product=1, spread=1.02):
    """The facts of a run that had controls, on a machine that was so many times slower than usual at them."""
    return {"controls": {"read": read, "product": product}, "controls_version": "1", "controls_spread": spread}


def make_run(folder, number, medians, *, commit="a" * 40, message="Tune", cpu=None, status=None, **facts):
    """`medians` maps each case's name to its time."""
    run = json.loads(RELEASED.read_text())
    template, run["benchmarks"] = run["benchmarks"][0], []
    for name, median in medians.items():
        row = copy.deepcopy(template)
        row["name"] = f"test_speed[{name}]"
        row["extra_info"].update(facts)
        data = [median * (1 + step / 200) for step in range(-10, 11)]
        row["stats"].update(data=data, median=statistics.median(data))
        run["benchmarks"].append(row)
    run["commit_info"].update(id=commit, message=message, dirty=False, time=f"{2000 + number}-01-01T00:00:00+00:00")
    run["datetime"] = f"{2000 + number}-01-01T00:00:00+00:00"
    run["machine_info"]["moeperf"].update({"cpu": cpu} if cpu else {})
    run["moeperf"].update(status or {})
    path = folder / ".benchmarks/any-platform" / f"{number:04}_made.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run))
    return path
