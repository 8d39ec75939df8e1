"""Triton's autotuner without a clock. It launches each config as on a GPU, and `GPU.choice` then picks among them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from triton.runtime.autotuner import Autotuner

from ....core.errors import KernelFailure, NotEmulated
from ..gpu import GPU, Tuning


class _Choices(dict[object, Any]):
    """A tuner's best config for each key. Asked for one, it gives the chosen one of all that fit the GPU."""

    def __init__(self, kernel: str) -> None:
        self._kernel, self._fitting = kernel, list[object]()
        self._configs: dict[object, list[object]] = {}
        self.current: object = None

    def fits(self, config: object) -> None:
        self._fitting.append(config)

    def start_tuning(self) -> None:
        self.current, self._fitting = None, []

    def __setitem__(self, key: object, best: object) -> None:
        super().__setitem__(key, best)
        self._configs[key] = self._fitting or [best]

    def __getitem__(self, key: object) -> object:
        configs = self._configs[key]
        self.current = configs[GPU.choice % len(configs)]
        GPU.note_tunings([Tuning(self._kernel, str(self.current), len(configs))])
        return self.current

    @contextmanager
    def naming_the_config(self) -> Iterator[None]:
        try:
            yield
        except (KernelFailure, NotEmulated) as error:
            if self.current:
                error.args = (f"{error}\n  {self._kernel} ran with {self.current}",)
            raise


def _launch_once(call: Callable[[], None], quantiles: list[float]) -> list[float]:
    call()
    return [0.0] * len(quantiles)


@cache
def tune_by_choice() -> None:
    run, bench = Autotuner.run, Autotuner._bench

    def run_the_choice(tuner: Any, *arguments: object, **keywords: object) -> object:
        if not isinstance(tuner.cache, _Choices):
            tuner.cache = _Choices(tuner.base_fn.__name__)
            # Times that Triton keeps on disk would come from, or later go to, a real GPU.
            tuner.do_bench, tuner.cache_results = _launch_once, False
        tuner.cache.start_tuning()
        with tuner.cache.naming_the_config():
            return run(tuner, *arguments, **keywords)

    def try_config(tuner: Any, *arguments: object, config: object, **keywords: object) -> object:
        tuner.cache.current = config
        GPU.trials += 1
        times = bench(tuner, *arguments, config=config, **keywords)
        if math.isfinite(times[0]):
            tuner.cache.fits(config)
        return times

    Autotuner.run, Autotuner._bench = run_the_choice, try_config
