"""The package as users get it: in a clean environment, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
INSTALL = [sys.executable, CHECKOUT / "tests/libraries/install.py"]
CHOICE = ["-q", "--moe-kernel=torch.int4,torch.copy", "--moe-sweep=quick", "--moe-layers=1"]
TIMING = ["--benchmark-max-time=0.02", "--benchmark-quiet"]


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It holds only pip and what the package declares. uv unpacks those, and pip then installs the package itself."""
    venv.create(folder := tmp_path_factory.mktemp("environment"))
    call(*INSTALL, f"--python={folder}/bin/python", "pip", f"torch=={version('torch').partition('+')[0]}", CHECKOUT)
    return folder


@pytest.fixture
def with_xdist(environment):
    call(*INSTALL, f"--python={environment}/bin/python", "pytest-xdist")
    yield environment
    call(environment / "bin/pip", "uninstall", "-y", "pytest-xdist", "execnet")


@pytest.fixture(scope="module")
def from_the_checkout(tmp_path_factory):
    file = tmp_path_factory.mktemp("checkout") / "run.json"
    output = call(sys.executable, "-m", "pytest", *CHOICE, *TIMING, f"--benchmark-json={file}", cwd=CHECKOUT)
    return file, output.splitlines()[-1].partition(" in ")[0]


def commit(folder):
    identity = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "-A"], [*identity, "commit", "-m", "All"]):
        call("git", *command, cwd=folder)


def wheel(folder):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, CHECKOUT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the files as they are now, committed or not."""
    shutil.copytree(CHECKOUT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    commit(folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_both_suites_run_and_compare_with_a_checkouts(tmp_path, environment, from_the_checkout, source):
    tools, (checkout_run, checkout_outcomes) = environment / "bin", from_the_checkout
    call(tools / "pip", "uninstall", "-y", "pytest-moeperf")
    call(tools / "pip", "install", "--no-compile", source(tmp_path / "source"))
    assert list(environment.glob("lib/*/site-packages/pytest_moeperf/py.typed"))
    assert list(environment.glob("lib/*/site-packages/pytest_moeperf/emulation/amx.c"))

    (work := tmp_path / "work").mkdir()
    suite = ["--pyargs", "pytest_moeperf.suite"]
    output = call(tools / "pytest", *suite, *CHOICE, *TIMING, "--benchmark-json=run.json", cwd=work)
    assert output.splitlines()[-1].partition(" in ")[0] == checkout_outcomes

    # Brief runs are noisy, so the verdict and its exit code are no concern here.
    compare = [tools / "moeperf", "compare", checkout_run, "run.json", "--json=compared.json"]
    subprocess.run(compare, cwd=work, capture_output=True, check=False)
    compared = json.loads((work / "compared.json").read_text())
    assert (len(compared["cases"]), compared["unmatched"]) == (3, [])
    assert [case["new_error"] for case in compared["cases"]] == pytest.approx(
        [case["base_error"] for case in compared["cases"]]
    )
    call(tools / "moeperf", "report", "run.json", cwd=work)


def test_the_accuracy_suite_spreads_over_ssh(tmp_path, ssh_config, with_xdist):
    tools, hosts = with_xdist / "bin", ("first", "second")
    # Without `chdir`, xdist would make a folder in the user's home.
    gateways = [
        f"--tx=ssh={host}//python={tools}/python//ssh_config={ssh_config}//chdir={tmp_path / host}" for host in hosts
    ]
    suite = ["--pyargs", "pytest_moeperf.suite.correctness.test_quantization", "--dist=worksteal", "-v"]
    # ONNX Runtime is not installed there. It needs no special CPU, so it skips for the same reason on all of them.
    choice = ["--moe-kernel=torch.int4,onnxruntime.qmoe", "--moe-require=torch.*,onnxruntime.*"]
    done = subprocess.run(
        [tools / "pytest", *suite, *gateways, *choice], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    print(done.stdout, done.stderr)
    assert ssh_config.with_name("sshd.log").read_text().count("Accepted publickey") == len(hosts)
    assert set(re.findall(r"\[(gw\d)\] .* PASSED", done.stdout)) == {"gw0", "gw1"}
    assert re.search(r"= 4 passed, 1 skipped.* in ", done.stdout)
    # The summary and the requirements are made of what the workers sent back.
    assert re.search(r"^torch.int4 .*%", done.stdout, re.MULTILINE)
    assert re.findall(r"^(\S+) is required, but", done.stdout, re.MULTILINE) == ["onnxruntime.*"]
    assert done.returncode == pytest.ExitCode.TESTS_FAILED


def test_ab_builds_each_ref_of_the_example_with_pip(tmp_path):
    project = shutil.copytree(CHECKOUT / "examples/acme-moe", tmp_path / "acme")
    commit(project)
    library = project / "src/acme_moe/__init__.py"
    library.write_text(library.read_text().replace("np.float32(8)", "np.float32(7)"))
    commit(project)
    ab = [
        sys.executable,
        "-m",
        "pytest_moeperf",
        "ab",
        "HEAD^",
        "HEAD",
        "--build=pip install --no-deps .",
        "--format=json",
    ]
    choice = ["--moe-kernel=acme_moe.adapter:AcmeInt4", "--moe-sweep=quick", "--moe-tokens=1", "--moe-layers=1"]
    # pytest gets the adapter from a third copy, which neither build may use.
    call(sys.executable, "-m", "pip", "install", "--no-deps", f"--target={tmp_path / 'site'}", project)
    variables = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([*ab, "--", *choice], cwd=project, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    assert case["note"].startswith("the candidate is wrong")
