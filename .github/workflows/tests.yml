name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        # `all` and `oldest` install the lowest declared versions, and the others the newest.
        environments: [all, "lint,unit", "brief-accuracy,emulated,bench-quick,installed", makers, oldest]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      # PyPI's torch for Linux brings several GB of CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox
      - run: tox -e ${{ matrix.environments }}
