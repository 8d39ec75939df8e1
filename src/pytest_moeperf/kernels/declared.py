"""Whether an adapter declares all that a case needs. Each build of a comparison has its own declarations."""

from ..formats import get_format
from ..ops import Case, operation_of
from .base import Kernel

# Either feature lets a kernel be one of several ranks.
SHARING = ("expert_parallel", "skipped_ids")


def declarations_of(adapter: type[Kernel]) -> tuple[tuple[str, object], ...]:
    return tuple(
        (name, tuple(getattr(adapter, name))) for name in ("formats", "mixed_formats", "groups", "features", "switches")
    )


def why_not_claimed(adapter: type[Kernel], case: Case) -> str | None:
    """A kernel gets no test for such a case."""
    if adapter.operation != case.op or not adapter.takes_format(case.format):
        return f"it is no {case.op} kernel for {case.format}{' weights' if operation_of(case).has_weights else ''}"
    if undeclared := case.features - set(adapter.features):
        return f"it does not declare {min(undeclared)}"
    if case.switch and case.switch not in adapter.switches:
        return f"it has no switch {case.switch}"
    if case.group not in (0, get_format(case.format).group, *adapter.groups):
        return f"it does not declare a group of {case.group}"
    return None


def why_lacking_a_feature(adapter: type[Kernel], case: Case) -> str | None:
    """The model needs the feature, so its test is skipped and says why."""
    needed = list(operation_of(case).features(case))
    if operation_of(case).cuts_a_block(case):
        needed.append("short_blocks")
    if case.ep > 1 and set(SHARING).isdisjoint(adapter.features):
        needed += SHARING
    lacking = [name for name in needed if name not in adapter.features]
    return f"its adapter does not declare {' or '.join(lacking)} among its features" if lacking else None
