"""GPU time and its cost, as integers, so that sums are the same however a report divides and groups them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuslice_placer.engine.model.gpu_hour_prices import PriceList
from gpuslice_placer.engine.model.records import UNKNOWN_MODEL, Run

_TICKS_PER_SECOND = 2**32  # Every time of the placer's clock, which is a float, is a whole number of these.
_PARTS_PER_GPU = 10**15
_PARTS_PER_PRICE = 10**9
# The units in which GPU time and money are summed.
GPU_HOUR = 3600 * _TICKS_PER_SECOND * _PARTS_PER_GPU
MONEY = GPU_HOUR * _PARTS_PER_PRICE


class Item(NamedTuple):
    """GPU time of one model at one price."""

    model: str
    time: int  # In units of which `GPU_HOUR` make an hour.
    cost: int | None  # In units of which `MONEY` make one of the prices' currency. None means that it had no price.


class Pricing:
    """Cuts runs at the edges of a period and at each change of price, and prices the pieces."""

    def __init__(self, price_lists: Sequence[PriceList], since: float, until: float) -> None:
        self._since = _ticks(since)
        self._until = _ticks(until)
        self._lists = [PriceList(0, ()), *price_lists]  # The hours before the first list have no price.
        self._changes = [_ticks(each.since) for each in price_lists]  # At each, the list with its index ends.
        self._known: dict[tuple[int, str], int | None] = {}  # The prices, by a list's index and model.

    def items(self, run: Run) -> Iterator[Item]:
        """Yield the run's GPU time as far as it lies in the period."""
        for model, start, end, parts in _intervals(run):
            start, end = max(start, self._since), min(end, self._until)
            index = bisect_right(self._changes, start)
            while start < end:
                stop = min(end, self._changes[index]) if index < len(self._changes) else end
                time = parts * (stop - start)
                price = self._price(index, model)
                yield Item(model, time, None if price is None else time * price)
                start = stop
                index += 1

    def _price(self, index: int, model: str) -> int | None:
        if (index, model) not in self._known:
            price = None if model == UNKNOWN_MODEL else self._lists[index].price_of(model)
            self._known[index, model] = None if price is None else round(price * _PARTS_PER_PRICE)
        return self._known[index, model]


def _intervals(run: Run) -> Iterator[tuple[str, int, int, int]]:
    """Yield the model, start, end and share of each interval. A run that has none is spread evenly over its time."""
    for model, start, end, gpus in run.intervals:
        yield model, _ticks(run.started_at + start), _ticks(run.started_at + end), round(gpus * _PARTS_PER_GPU)
    if not run.intervals and run.gpu_seconds:
        first, last = _ticks(run.started_at), _ticks(run.ended_at)
        if first < last:
            mean_gpus = run.gpu_seconds * _TICKS_PER_SECOND / (last - first)
            yield UNKNOWN_MODEL, first, last, round(mean_gpus * _PARTS_PER_GPU)


def _ticks(seconds: float) -> int:
    return round(seconds * _TICKS_PER_SECOND)
