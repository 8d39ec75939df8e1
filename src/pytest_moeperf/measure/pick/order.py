"""The order in which `pick` measures its offers, so that a short --time goes to those that people use."""

from collections.abc import Iterable, Mapping

from ...runs.candidates import Candidate, Question
from .offers import Offer

# Models are mostly published and served in these.
COMMON = (
    *("Q4_K_M", "int4", "int8_absmax", "Q8_0", "int8", "int4_absmax", "Q4_0"),
    *("fp8_block", "bf16", "Q6_K", "Q3_K_M"),
)


def most_wanted_first(offers: Iterable[Offer], rows: Mapping[Offer, Candidate], question: Question) -> list[Offer]:
    """First come those that could be the fast choice, and among them the model's own format and the common ones.

    The quickest in decode then come first, so that the clear losers can be dropped. Until that is known the smallest
    do, since decode is bound by reading.
    """

    def place(offer: Offer) -> tuple[bool, bool, int, float, int, str]:
        row = rows[offer]
        is_excluded = row.error > question.max_error or (question.must_fit and not row.fits)
        is_requantized = not set(offer.storage.layers) <= set(offer.model.facts.exact_formats)
        rank = COMMON.index(row.format) if row.format in COMMON else len(COMMON)
        return is_excluded, is_requantized, rank, -(row.decode_tokens_per_s or 0), row.model_bytes, row.format

    return sorted(offers, key=place)
