"""The file of --benchmark-json must not outlive a run that writes none. Every pytest run imports this."""

from contextlib import suppress
from pathlib import Path

import pytest

from ..core.files import is_among, remove_file


def clear_old_json(config: pytest.Config) -> None:
    """A file that is also the baseline stays until there is a result to replace it."""
    # These are known even before pytest has refused an option.
    option = config.known_args_namespace
    if not (given := getattr(option, "benchmark_json", None)) or option.collectonly or option.help:
        return
    path = Path(config.invocation_params.dir, given)
    if not is_among(path, map(str, (option.moe_compare, config.getini("moe_compare"), option.benchmark_compare))):
        # Saving reports a file that cannot be written.
        with suppress(OSError):
            remove_file(path)
