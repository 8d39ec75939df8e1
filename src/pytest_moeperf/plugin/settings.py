"""The settings of a pytest run, made once."""

from dataclasses import replace

import pytest

from ..core.errors import BadInput
from ..measure.configure import settings_from
from ..measure.settings import Settings
from .options import value_of, values_of

SETTINGS = pytest.StashKey[Settings]()


def validate(config: pytest.Config) -> Settings:
    try:
        return settings_of(config)
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None


def settings_of(config: pytest.Config) -> Settings:
    if SETTINGS not in config.stash:
        settings = settings_from(values_of(config), in_process=value_of(config, "moe_in_process"))
        config.stash[SETTINGS] = replace(settings, debugging=config.getoption("usepdb", False))
    return config.stash[SETTINGS]
