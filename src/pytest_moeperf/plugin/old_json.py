"""The file of --benchmark-json, in a run that has our options or our tests. Every pytest run imports this."""

from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from ..core.errors import BadInput
from ..core.output_kinds import RUN
from ..core.outputs import Output, claim, paths_named
from .options import REPEATABLE, SINGLE, value_of


def claim_json(config: pytest.Config) -> None:
    """Refuse a file that is not ours to replace, and remove an earlier run."""
    if not (given := config.getoption("benchmark_json", None)):
        return
    here = config.invocation_params.dir
    try:
        inputs = [here / path for path in _inputs(config)]
        claim([Output("--benchmark-json", here / given, RUN)], inputs, clear=not config.option.collectonly)
    except (BadInput, OSError) as error:
        raise pytest.UsageError(str(error)) from None


def clear_old_json(config: pytest.Config) -> None:
    """For use during collection, where an error would be blamed on a test file. A refusal comes at its end."""
    with suppress(pytest.UsageError):
        claim_json(config)


def _inputs(config: pytest.Config) -> list[Path]:
    ours, stock = value_of(config, "moe_compare"), config.getoption("benchmark_compare")
    inputs = paths_named([config.args, stock, *(value_of(config, name) for name in (*REPEATABLE, *SINGLE))])
    if ours or stock:
        from ..runs.storage import Storage

        folder = config.invocation_params.dir / config.getoption("benchmark_storage").removeprefix("file://")
        inputs += Storage(folder, lambda _: None).files_for(ours.strip())
        if isinstance(stock, str):
            # pytest-benchmark takes the start of any name in its storage.
            inputs += [file for file in folder.rglob("*.json") if fnmatchcase(file.name, f"{Path(stock).name}*")]
    return inputs
