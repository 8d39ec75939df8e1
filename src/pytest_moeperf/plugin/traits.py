"""What the cases on which a kernel is wrong have in common, and the others lack."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from .record import Shape

# One failing case has everything in common with itself.
LEAST_CASES = 2
# A trait that more of the passing cases have than this says little.
MOST_PASSING = 1 / 3
WORDS = {
    "dirty": "a batch of NaN came before",
    "skipped": "some ids are skipped",
    "mapped": "there is an expert map",
    "ep": "some experts lie on other ranks",
    "fenced_end": "a guard page follows each tensor",
    "fenced_start": "a guard page precedes each tensor",
    "fenced_malloc": "a guard page follows each block from malloc",
    "neighbour": "another layer runs between the calls",
    "reloaded": "other weights were at the same addresses before",
}


class Traits(NamedTuple):
    words: str
    passing: int
    """The passing cases that have them too."""


def common_traits(failing: Sequence[Shape], passing: Sequence[Shape]) -> Traits | None:
    """One trait, or else two together, that all the failing cases have and the fewest passing ones."""
    if len(failing) < LEAST_CASES or not passing:
        return None
    wrong, correct = ([dict.fromkeys(_traits(shape)) for shape in shapes] for shapes in (failing, passing))
    shared = [trait for trait in wrong[0] if all(trait in traits for traits in wrong)]
    singles, pairs = (
        [
            Traits(", and ".join(chosen), sum(all(trait in traits for trait in chosen) for traits in correct))
            for chosen in combinations(shared, count)
        ]
        for count in (1, 2)
    )
    # Some second trait always rules out a few more cases, so a pair is named only if it rules out all.
    best = min(
        [*singles, *(pair for pair in pairs if not pair.passing)], key=lambda traits: traits.passing, default=None
    )
    return best if best and best.passing <= MOST_PASSING * len(correct) else None


def _traits(shape: Shape) -> Iterator[str]:
    """The most telling come first."""
    for name, width in (("hidden", shape.hidden), ("intermediate", shape.intermediate)):
        if (step := 2 * (width & -width)) <= 256:
            yield f"{name} is {step // 2} mod {step}"
        yield from (f"{name} is no multiple of {step}" for step in (32, 64, 128, 256) if width % step)
    yield from (f"there are {count} threads or more" for count in range(shape.threads, 1, -1))
    yield from (WORDS.get(word, f"they are {word} cases") for word in shape.variations)
    yield "there is one token" if shape.tokens == 1 else "there is more than one token"
    yield from (f"an expert has over {count} tokens" for count in _powers_under(shape.busiest))
    yield f"tokens are {'over' if shape.tokens > 4 * shape.experts // shape.top_k else 'at most'} 4 * experts / top_k"
    for name in ("tokens", "experts", "top_k", "hidden", "intermediate"):
        yield from (f"{name} is over {count}" for count in _powers_under(getattr(shape, name)))
    yield f"the format is {shape.format}"


def _powers_under(count: int) -> list[int]:
    return [1 << power for power in range(max(count - 1, 1).bit_length() - 1, 0, -1)]
