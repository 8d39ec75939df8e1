"""Turning a test's `moe_cases` markers and the user's options into cases."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any

from ..errors import BadInput, one_of
from .case import PROBE, Case, Source
from .model import Model
from .model_spec import parse_model

SWEEPS = ("quick", "standard", "full")
MARKER_FIELDS = tuple(f.name for f in fields(Case) if f.name not in ("held", "seed", "source"))
# Token counts that depend on the shape: kernels commonly change their method once experts average four tokens.
_RELATIVE_TOKENS = {"decode_limit": 0, "first_prefill": 1}


@dataclass(frozen=True)
class Scope:
    """What the user asked for."""

    sweep: str = "standard"
    seed: int = 0
    overrides: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Values that replace those of every marker, by field."""
    source: Source | None = None


def expand(declared: Mapping[str, Any], scope: Scope) -> Iterator[Case]:
    """Every combination of a marker's values, if it belongs to this sweep."""
    declared = dict(declared)
    if scope.sweep not in _sweeps(declared.pop("sweep", "quick")):
        return
    choices = {
        one_of("moe_cases argument", name, MARKER_FIELDS): value if isinstance(value, list | tuple | range) else [value]
        for name, value in declared.items()
    }
    if empty := [name for name, values in choices.items() if not values]:
        raise BadInput(f"moe_cases was given no values for {empty[0]}")
    choices.update(scope.overrides)
    for values in product(*choices.values()):
        case = _case(dict(zip(choices, values, strict=True)), scope.seed)
        if scope.source is None:
            yield case
        # The other cases are about made-up weights, or about single products.
        elif case.weights == "drawn" and case.op in ("layer", "export"):
            yield replace(case, source=scope.source)


def _sweeps(declared: str | Sequence[str]) -> Sequence[str]:
    """One name means that sweep and the larger ones. A list means just those."""
    if isinstance(declared, list | tuple):
        return [one_of("sweep", name, SWEEPS) for name in declared]
    return SWEEPS[SWEEPS.index(one_of("sweep", str(declared), SWEEPS)) :]


def _case(values: dict[str, Any], seed: int) -> Case:
    model = values.pop("model", PROBE)
    model = parse_model(model) if isinstance(model, str) else model
    if not isinstance(model, Model):
        raise BadInput(f"model must be a preset's name, a shape or a Model, not {model!r}")
    if values.get("tokens") in _RELATIVE_TOKENS:
        values["tokens"] = 4 * model.experts // model.top_k + _RELATIVE_TOKENS[values["tokens"]]
    if not isinstance(values.get("rows", ()), tuple):
        raise BadInput("rows takes a list of tuples, such as rows=[(128, 0)]")
    case = Case(model=model, seed=seed, **values)
    # Export has no tokens to count or route.
    return replace(case, tokens=1, routing="uniform", draws=0) if case.op == "export" else case
