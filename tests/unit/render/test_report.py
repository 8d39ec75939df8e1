"""`moeperf report`, as a browser shows it."""

import html
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
from made_runs import RELEASED, controls, make_run
from matplotlib.figure import Figure

from pytest_moeperf.render.charts import CaseChart
from pytest_moeperf.render.report_notes import notes_on_case
from pytest_moeperf.runs.saved import read_run
from pytest_moeperf.runs.timeline import points_of, series_of, steps_of

HOSTILE = "<script>document.title='pwned'</script> $x^$ \x00"


def test_the_page_opens_offline_with_what_changed_and_keeps_text_as_text(tmp_path, moeperf):
    browser = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    for number, slow in enumerate([1e-3, 1e-3, 2e-3], 1):
        make_run(
            tmp_path, number, {"steady": 1e-3, HOSTILE: slow}, commit=str(number) * 40, message=HOSTILE, kernel=HOSTILE
        )
    assert moeperf("report")[0] == 0
    page = tmp_path / "report.html"
    assert "src=" not in page.read_text()
    # Appended after the page is made, to learn what the browser laid out.
    probe = "[...document.querySelectorAll('section > svg')].filter(s => s.getBoundingClientRect().height > 100).length"
    page.write_text(page.read_text() + f"<script>document.title += ', ' + {probe} + ' charts'</script>")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-quic", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    shown = subprocess.run([browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120)
    assert "<title>moeperf report, 3 charts</title>" in shown.stdout
    opening = shown.stdout.partition('id="cases"')[0]
    assert "1 slower" in opening
    assert "2222222 → 3333333 &lt;script&gt;" in opening
    assert "steady" not in opening


def test_pictures_of_every_operation(tmp_path, moeperf):
    assert (
        moeperf("report", str(RELEASED), "-o", "charts.svg")[0]
        == moeperf("report", str(RELEASED), "-o", "c.png")[0]
        == 0
    )
    texts = list(ElementTree.parse(tmp_path / "charts.svg").getroot().itertext())
    assert (
        texts.count("Latency histograms, with each median marked"),
        sum(text.startswith("Roofline") for text in texts),
    ) == (4, 4)
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_each_commit_has_a_row_of_its_own_with_its_median(tmp_path):
    runs = [read_run(make_run(tmp_path, n, {"case": n * 1e-3}, commit=str(n) * 40)) for n in (1, 2, 3)]
    (series,) = series_of(points_of(runs), "")
    left, right = Figure().subplots(1, 2)
    CaseChart.of(series, []).draw(left, right)
    spans = [(patch.get_data().baseline, patch.get_data().values.max()) for patch in left.patches]
    assert [bottom for bottom, _ in spans] == [0, -1, -2]
    assert all(bottom < top < bottom + 1 for bottom, top in spans)
    assert [lines.get_segments()[0][0, 0] for lines in left.collections] == pytest.approx([1e-3, 2e-3, 3e-3])
    assert [label.get_text() for label in left.get_yticklabels()] == ["1111111", "2222222", "3333333"]


def test_commits_come_in_gits_order_whenever_they_were_run(tmp_path, moeperf, commit):
    commits = [commit(message) for message in ("one", "two", "three")]
    paths = [make_run(tmp_path, number, {"case": 1}, commit=commits[n]) for number, n in enumerate([2, 0, 1, 0], 1)]
    points = points_of([*map(read_run, paths)])
    assert [(point.label, len(point.runs)) for point in points] == [
        (c[:7], n) for c, n in zip(commits, [2, 1, 1], strict=True)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "no saved runs"), (["-o", "a.pdf"], "choose from .html"), (["7"], "'7' is not")]
)
def test_bad_usage(moeperf, arguments, message):
    code, _, err = moeperf("report", *arguments)
    assert code == 2
    assert message in err


def test_a_change_across_unmeasured_commits_names_the_range(tmp_path, moeperf, commit):
    first, _, last = (commit(message) for message in ("Start", "Slow down", "Edit the README"))
    make_run(tmp_path, 1, {"case": 1}, commit=first)
    make_run(tmp_path, 2, {"case": 3}, commit=last, message="Edit the README")
    moeperf("report")
    opening = (tmp_path / "report.html").read_text().partition('id="cases"')[0]
    assert f"somewhere in {first[:7]}..{last[:7]}, which has 2 commits" in opening
    assert "Edit the README" not in opening


def test_a_full_dev_shm_is_named(tmp_path, moeperf, monkeypatch):
    make_run(tmp_path, 1, {"case": 1})
    monkeypatch.setattr("_multiprocessing.SemLock", Mock(side_effect=OSError(28, "No space left on device")))
    code, _, said = moeperf("report")
    assert (code, "/dev/shm" in said) == (2, True)


STARVED = {"starved": 0.5, "other_load": 1.0, "cores_wanted": 1.0}
WRONG = {"failed": [{"name": "other", "message": "wrong result"}]}


@pytest.fixture
def opening(tmp_path, moeperf, monkeypatch):
    """Gives the text of the page down to its first case. The charts are not drawn."""
    monkeypatch.setattr("pytest_moeperf.render.report.ProcessPoolExecutor", lambda *_, **__: ThreadPoolExecutor(1))
    monkeypatch.setattr("pytest_moeperf.render.report.inline_svg", lambda _: "")

    def text():
        assert moeperf("report")[0] == 0
        return html.unescape((tmp_path / "report.html").read_text()).partition('id="cases"')[0]

    return text


@pytest.mark.parametrize(
    ("before", "after", "is_blamed"),
    [
        ({}, {}, True),
        (STARVED, {}, False),
        ({}, STARVED, True),
        ({}, {"isa": "sse2"}, False),
        ({}, {"kernel_version": "99"}, False),
        ({}, {"torch_version": "99"}, False),
        ({}, {"environment": {"OMP_PROC_BIND": "close"}}, False),
        (controls(2, 2), controls(), True),
    ],
    ids=str,
)
def test_it_says_what_compare_says_and_blames_a_commit_only_for_its_own(
    tmp_path, moeperf, opening, before, after, is_blamed
):
    make_run(tmp_path, 1, {"case": 11e-3}, commit="1" * 40, **controls() | before)
    make_run(tmp_path, 2, {"case": 315e-6}, commit="2" * 40, message="Edit the README", **controls() | after)
    (case,) = json.loads(moeperf("compare", "1", "2", "--format=json")[1])["cases"]
    page = opening()
    assert "1 faster" in page
    assert case["note"] in page
    assert ("Edit the README" in page, "not attributed to a commit" in page) == (is_blamed, not is_blamed)


def test_lost_and_fixed_cases_incomplete_runs_and_other_hardware_are_named(tmp_path, opening):
    make_run(tmp_path, 1, {"kept": 1, "gone": 1}, commit="1" * 40, status=WRONG)
    make_run(tmp_path, 2, {"kept": 1, "other": 1}, commit="2" * 40, status={"complete": False})
    make_run(tmp_path, 3, {"kept": 1}, commit="3" * 40, cpu="Z80", status=WRONG)
    page = opening()
    assert "1111111 or earlier" in page
    assert "lost, only in the baseline; the run ended before it: gone" in page
    assert "fixed, it was wrong in the baseline: other" in page
    assert "Run 0002 is incomplete." in page
    assert "-> Z80" in page
    assert "2222222 → 3333333, not attributed to a commit: the hardware changed" in page


def test_a_library_that_was_upgraded_under_one_commit_gets_a_step_of_its_own(tmp_path, opening):
    make_run(tmp_path, 1, {"case": 1, "other": 1}, kernel_version="1.0")
    make_run(tmp_path, 2, {"case": 9}, kernel_version="2.0", status=WRONG)
    step = "aaaaaaa/0001 → aaaaaaa/0002, not attributed to a commit: the library's version changed"
    assert opening().count(step) == 2


def test_of_many_inconclusive_steps_the_largest_are_named(tmp_path):
    times = enumerate([1, 1.5, 1.5, 1.5, 1.5, 1.5], 1)
    points = points_of([read_run(make_run(tmp_path, n, {"case": time}, commit=str(n) * 40)) for n, time in times])
    (steps,) = steps_of(points, series_of(points, ""), 0.03).values()
    _, largest, *_, rest = notes_on_case(steps, 0.03)
    assert largest.startswith("1111111 → 2222222: it may take up to 2.8")
    assert rest.startswith("2 more steps: inconclusive")


def test_a_picture_has_the_notes_and_round_ticks_on_a_labelled_axis(tmp_path, moeperf):
    make_run(tmp_path, 1, {"case": 11e-3}, commit="1" * 40, **controls(), **STARVED)
    make_run(tmp_path, 2, {"case": 315e-6}, commit="2" * 40, **controls())
    assert moeperf("report", "-o", "charts.svg")[0] == 0
    texts = [node.text for node in ElementTree.parse(tmp_path / "charts.svg").findall(".//{*}text")]
    assert texts[: texts.index("latency (log scale)")] == ["300 us", "1 ms", "3 ms", "10 ms"]
    assert any(text.startswith("1111111 → 2222222: other programs took cores from the baseline") for text in texts)
    assert "! other programs took the cores" in texts
    assert not any(text.endswith("%") for text in texts)
