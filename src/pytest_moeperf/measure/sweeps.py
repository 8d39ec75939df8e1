"""Turning a test's `moe_cases` markers and the user's options into cases."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from ..core.errors import BadInput, one_of
from ..models.files import Source, Trace
from ..models.model import Model
from ..models.presets import parse_model
from ..ops import Case, operation_of
from ..ops.case import PROBE, marker_fields

SWEEPS = ("quick", "standard", "full")
# These token counts depend on the shape: kernels commonly change their method once experts average four tokens.
_RELATIVE_TOKENS: dict[object, int] = {"decode_limit": 0, "first_prefill": 1}
# Libraries file tuned kernels by powers of two. A count between two of those can also leave a remainder of tiles.
BUCKETS = sorted({*(2**power for power in range(13)), *(3 * 2**power for power in range(11))})


@dataclass(frozen=True)
class Scope:
    """The cases that the user asked for."""

    sweep: str = "standard"
    seed: int = 0
    models: tuple[Model, ...] = ()
    overrides: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """By field, the values that replace those of every marker. The models do so too."""
    source: Source | None = None
    trace: Trace | None = None
    own_test: bool = False
    """The cases are those of a test that the user wrote."""

    def has_users_size(self, case: Case) -> bool:
        """The user chose the shape or the token count, so if it does not fit it was asked for and not checked."""
        is_bucket = self.models and case.fixed_size and case.tokens in BUCKETS
        return bool(self.own_test or self.models or self.overrides.get("tokens")) and not is_bucket


def expand(declared: Mapping[str, object], scope: Scope) -> Iterator[Case]:
    """Every combination of a marker's values, if the marker belongs to this sweep."""
    declared, fields = dict(declared), marker_fields()
    if scope.sweep not in _sweeps(declared.pop("sweep", "quick")):
        return
    choices = {
        one_of("moe_cases argument", name, fields): value if isinstance(value, list | tuple | range) else [value]
        for name, value in declared.items()
    }
    if empty := [name for name, values in choices.items() if not values]:
        raise BadInput(f"moe_cases was given no values for {empty[0]}")
    if any(value is True for value in choices.get("fixed_size", ())) and (
        scope.models or scope.overrides.get("tokens")
    ):
        return
    if list(choices.get("tokens", ())) == ["buckets"]:
        if not scope.models or scope.overrides.get("tokens"):
            return
        # A table is looked up by the model's very shape, so no expert may be left out.
        choices |= {"tokens": BUCKETS, "fixed_size": [True]}
    choices.update({name: values for name, values in {"model": scope.models, **scope.overrides}.items() if values})
    for values in product(*choices.values()):
        yield _case(dict(zip(choices, values, strict=True)), scope)


def _sweeps(declared: object) -> Sequence[str]:
    """One name means that sweep and the larger ones. A list means just those that it names."""
    if isinstance(declared, list | tuple):
        return [one_of("sweep", name, SWEEPS) for name in declared]
    return SWEEPS[SWEEPS.index(one_of("sweep", str(declared), SWEEPS)) :]


def _case(values: dict[str, Any], scope: Scope) -> Case:
    model = values.pop("model", PROBE)
    model = parse_model(model) if isinstance(model, str) else model
    if not isinstance(model, Model):
        raise BadInput(f"model must be a preset's name, a shape or a Model, not {model!r}")
    if values.get("tokens") in _RELATIVE_TOKENS:
        values["tokens"] = 4 * model.experts // model.top_k + _RELATIVE_TOKENS[values["tokens"]]
    case = Case(model=model, seed=scope.seed, source=scope.source, trace=scope.trace, **values)
    return operation_of(case).normalized(case)
