"""The options, as pytest takes them. Each is also an ini setting of the same name. Every pytest run imports this."""

from typing import Any

import pytest

from ..core.errors import BadInput
from ..core.outcome import ALLOWABLE, Outcome
from ..measure.options import EMULATE, OPTIONS, Given, Option, Repeatable, Values, emulated_hardware
from ..measure.options import SWITCHES as SWITCHES
from ..measure.options import flag as flag

REPEATABLE = {option.name: option for option in OPTIONS if isinstance(option, Repeatable)}
SINGLE = {option.name: option for option in OPTIONS if not isinstance(option, Repeatable)}


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("moeperf", "Mixture-of-Experts kernels")
    for name, repeatable in REPEATABLE.items():
        group.addoption(flag(name), action="append", metavar=repeatable.metavar, help=repeatable.help)
        parser.addini(name, f"default for {flag(name)}, one to a line", type="linelist")
    for name, single in SINGLE.items():
        group.addoption(flag(name), metavar=single.metavar, help=single.help)
        parser.addini(name, f"default for {flag(name)}")
    for name, description in SWITCHES.items():
        group.addoption(flag(name), action="store_true", help=description)
        parser.addini(name, f"default for {flag(name)}", type="bool", default=False)
    parser.addini(
        "moe_markers", "skip tests marked amx, cuda or sm100 without that hardware", type="bool", default=True
    )


def any_given(config: pytest.Config) -> bool:
    return any(config.getoption(option.name) is not None for option in OPTIONS)


def value_of(config: pytest.Config, name: str) -> Any:
    """The command line overrides the ini file."""
    return config.getoption(name) or config.getini(name)


def allowed(config: pytest.Config) -> list[Outcome]:
    return [outcome for outcome in ALLOWABLE if value_of(config, f"moe_allow_{outcome}")]


def listed(config: pytest.Config, name: str) -> list[str]:
    """The values of a repeatable option."""
    return REPEATABLE[name].split(map(str, value_of(config, name)))


def values_of(config: pytest.Config) -> Values:
    given = {option.name: _on_command_line(config, option) or _in_ini_file(config, option) for option in OPTIONS}
    return Values({name: value for name, value in given.items() if value})


def emulated(config: pytest.Config) -> tuple[str, ...]:
    """The words of --moe-emulate. This works before the conftests are loaded too."""
    given = _on_command_line(config, EMULATE) or _in_ini_file(config, EMULATE)
    return emulated_hardware(Values({EMULATE.name: given})) if given else ()


def _on_command_line(config: pytest.Config, option: Option[Any]) -> Given | None:
    # Until pytest has loaded the conftests, `config.option` lacks the options of plugins.
    value = getattr(config.option, option.name, None)
    if value is None:
        value = getattr(config.known_args_namespace, option.name, None)
    if value is None:
        return None
    return Given(_texts(option, value), flag(option.name), config.invocation_params.dir)


def _in_ini_file(config: pytest.Config, option: Option[Any]) -> Given | None:
    try:
        value = config.getini(option.name)
    except TypeError as error:
        raise BadInput(f"{option.name}: {error}") from error
    if value in ("", []):
        return None
    return Given(_texts(option, value), option.name, config.rootpath, is_default=True)


def _texts(option: Option[Any], value: Any) -> list[str]:
    """A TOML file may give numbers."""
    return option.split(map(str, value) if isinstance(option, Repeatable) else [str(value)])


def as_given(config: pytest.Config) -> list[str]:
    """The options on the command line, but for --moe-require, which a single test could not satisfy."""
    repeatable = (name for name in REPEATABLE if name != "moe_require")
    given = [f"{flag(name)}={value}" for name in repeatable for value in config.getoption(name) or ()]
    given += [f"{flag(name)}={value}" for name in SINGLE if (value := config.getoption(name)) is not None]
    return given + [flag(name) for name in SWITCHES if config.getoption(name)]


def keeps_times(config: pytest.Config) -> bool:
    """Whether the times are to be saved, plotted, or compared with saved ones."""
    return needs_times(config) or any(config.getoption(f"benchmark_{name}") for name in ("save", "autosave", "json"))


def needs_times(config: pytest.Config) -> bool:
    """Whether it asks for what counts cannot give."""
    names = ("compare", "histogram")
    return bool(value_of(config, "moe_compare")) or any(config.getoption(f"benchmark_{name}") for name in names)
