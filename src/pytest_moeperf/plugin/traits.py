"""What the cases on which a kernel is wrong have in common, and the others lack."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from .record import Shape

# One failing case has everything in common with itself.
LEAST_CASES = 2


def common_traits(failing: Sequence[Shape], passing: Sequence[Shape]) -> str | None:
    """One trait, or else two together, that all the failing cases have and no passing one has."""
    if len(failing) < LEAST_CASES or not passing:
        return None
    wrong, right = ([[*_traits(shape)] for shape in shapes] for shapes in (failing, passing))
    shared = [trait for trait in wrong[0] if all(trait in each for each in wrong)]
    for count in (1, 2):
        for chosen in combinations(shared, count):
            if not any(all(trait in each for trait in chosen) for each in right):
                return ", and ".join(chosen)
    return None


def _traits(shape: Shape) -> Iterator[str]:
    """The most telling come first."""
    for name, width in (("hidden", shape.hidden), ("intermediate", shape.intermediate)):
        if (step := 2 * (width & -width)) <= 256:
            yield f"{name} is {step // 2} mod {step}"
        yield from (f"{name} is no multiple of {step}" for step in (32, 64, 128, 256) if width % step)
    yield from (f"they are {word} cases" for word in shape.variations)
    yield "there is one token" if shape.tokens == 1 else "there is more than one token"
    yield f"tokens are {'over' if shape.tokens > 4 * shape.experts // shape.top_k else 'at most'} 4 * experts / top_k"
    for name in ("tokens", "experts", "top_k", "hidden", "intermediate"):
        powers = range(max(getattr(shape, name) - 1, 1).bit_length() - 1, 0, -1)
        yield from (f"{name} is over {1 << power}" for power in powers)
    yield f"the format is {shape.format}"
