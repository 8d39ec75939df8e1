"""Which GPU is emulated. `wanted` has the words of --moe-emulate. None of this needs torch."""

from collections.abc import Collection

from ...core import hardware
from ...core.hardware import SM100_FAMILY, Gpu, Needs
from .cards import B200, CARDS, H100, Card


def named_card(wanted: Collection[str]) -> Card | None:
    return next((CARDS[name] for name in wanted if name in CARDS), None)


def name_of(card: Card) -> str:
    """As --moe-emulate takes it. An adapter may describe a GPU of its own, for which `cuda` stands."""
    return next((name for name, known in CARDS.items() if known == card), "cuda")


def usual_card(marker: str) -> Card:
    return B200 if marker == "sm100" else H100


def card_to_emulate(wanted: Collection[str], marker: str = "cuda") -> Card | None:
    """For code with that marker. It is None if no GPU is wanted, or if the machine's own will do."""
    if card := named_card(wanted):
        real = hardware.gpu()
        return None if isinstance(real, Gpu) and real.capability == card.capability else card
    return usual_card(marker) if "cuda" in wanted and hardware.why_unusable(marker) else None


def with_emulator_hint(reason: str | None, needs: Needs) -> str | None:
    """`reason` says why the machine does not meet these needs, if it does not."""
    if reason and needs.marker != "amx":
        return f"{reason}; pytest --moe-emulate=cuda checks it on a CPU"
    return reason


def obstacle_on(card: Card, needs: Needs) -> str | None:
    """Why code with these needs does not apply to the emulated GPU."""
    if needs.marker != "sm100" or needs.fallback or card.capability in SM100_FAMILY:
        return None
    major, minor = card.capability
    return f"needs sm100: the emulated {card.name} is SM{major}{minor}; --moe-emulate=b200 checks it"
