"""`pip install`, carried out by uv, which takes a fraction of the time. `--python` names another environment.

uv does not read pip's settings, and would pass over a mirror or a CPU build of torch, so they are translated.
"""

import argparse
import ast
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

PIP = [sys.executable, "-m", "pip"]
PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
UV = Path(sys.executable).with_name("uv")
# For each setting of pip, uv's variable and what separates its values.
VARIABLES = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "constraint": ("UV_CONSTRAINT", " "),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
}
WITHOUT_EFFECT_ON_PACKAGES = {
    *("cache-dir", "no-cache-dir", "default-timeout", "timeout", "retries", "progress-bar", "root-user-action"),
    *("disable-pip-version-check", "require-virtualenv", "break-system-packages", "user"),
}
AS_PIP_DOES = {
    "UV_INDEX_STRATEGY": "unsafe-best-match",
    "UV_SYSTEM_CERTS": "1",
    # With links, an edit to an installed kernel would reach the cache and every other environment.
    "UV_LINK_MODE": "copy",
}


def pip_settings():
    lines = subprocess.check_output([*PIP, "config", "list"], text=True).splitlines()
    listed = [line.split("=", 1) for line in lines]
    # Later sections override earlier ones.
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, value in listed
        if key.startswith(section)
    }


def lowest_versions(pyproject, python, but=None):
    """With pins, a tool that needs a later release fails to install. uv's `lowest-direct` would silently move up."""
    project = tomllib.loads(pyproject.read_text())["project"]
    if project["requires-python"] != f">={python}":
        print(f"The newest versions are installed, since the lowest may have no wheels for Python {python}")
        return []
    extras = [requirement for extra in project["optional-dependencies"].values() for requirement in extra]
    pins = []
    for requirement in project["dependencies"] + extras:
        name, _, version = requirement.partition(">=")
        if not version:
            sys.exit(f"{pyproject} gives {requirement} no lower bound to test")
        if name != but:
            pins.append(f"{name}=={version}")
    return pins


def install(python, arguments):
    settings = pip_settings()
    if unknown := sorted(settings.keys() - VARIABLES.keys() - WITHOUT_EFFECT_ON_PACKAGES):
        print(f"pip installs, since uv cannot be given its settings: {', '.join(unknown)}")
        return subprocess.call([*PIP, "--python", python, "install", *arguments])
    if not UV.exists():
        subprocess.run([*PIP, "install", "-q", "uv"], check=True)
    variables = {name: gap.join(settings[key].split()) for key, (name, gap) in VARIABLES.items() if key in settings}
    command = [UV, "pip", "install", "--python", python, *arguments]
    return subprocess.call(command, env={**os.environ, **AS_PIP_DOES, **variables})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--lowest", action="store_true", help="also install our dependencies at their lower bounds")
    parser.add_argument("--but", metavar="NAME", help="leave this dependency out of --lowest")
    options, for_pip = parser.parse_known_args()
    # tox reinstalls our own wheel on every run, and the pins would be reinstalled with it.
    if options.lowest and "--no-deps" not in for_pip:
        for_pip += lowest_versions(PYPROJECT, sysconfig.get_python_version(), options.but)
    sys.exit(install(options.python, for_pip))
