"""Weights, batches and references, kept for the tests that share them."""

from dataclasses import dataclass, field
from typing import Any

from ..cases.case import Case
from ..ops import OPS
from ..ops.base import Progress, Reference
from ..units import MIB

KEPT_WEIGHTS = 16
KEPT_BYTES = 128 * MIB


@dataclass
class _Stock:
    weights: Any
    size: int
    references: dict[Case, tuple[list[Any], Reference]] = field(default_factory=dict)


class Stocks:
    """Recently used weights, each with the batches and references made for it."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._stocks: dict[object, _Stock] = {}

    def weights(self, case: Case) -> Any:
        return self._stock(case).weights

    def inputs(self, case: Case) -> tuple[list[Any], Reference]:
        stock, operation = self._stock(case), OPS[case.op]
        if case not in stock.references:
            if sum(map(operation.working_bytes, stock.references)) > 4 * KEPT_BYTES:
                stock.references.clear()
            batches = operation.batches(case)
            stock.references[case] = batches, operation.reference(case, stock.weights, batches, self._progress)
        return stock.references[case]

    def make_room(self, case: Case) -> None:
        """Drop the oldest of the other weights until they are few and small."""
        others = [key for key in self._stocks if key != case.weights_key]
        for key in others:
            self._stocks[key].references.clear()
        while len(others) >= KEPT_WEIGHTS or sum(self._stocks[key].size for key in others) > KEPT_BYTES:
            del self._stocks[others.pop(0)]

    def forget(self, case: Case) -> None:
        self._stocks.pop(case.weights_key, None)

    def size(self) -> int:
        return sum(stock.size for stock in self._stocks.values())

    def _stock(self, case: Case) -> _Stock:
        stock = self._stocks.pop(case.weights_key, None)
        if stock is None:
            self.make_room(case)
            operation = OPS[case.op]
            stock = _Stock(operation.weights(case, self._progress), case.experts * operation.expert_bytes(case))
        self._stocks[case.weights_key] = stock
        return stock
