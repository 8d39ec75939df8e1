"""`pip install`, carried out by uv, which takes a fraction of the time. `--python` names another environment.

uv does not read pip's settings, and would pass over a mirror or a CPU build of torch, so they are translated.
"""

import argparse
import ast
import os
import subprocess
import sys
from pathlib import Path

PIP = [sys.executable, "-m", "pip"]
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
    options, for_pip = parser.parse_known_args()
    sys.exit(install(options.python, for_pip))
