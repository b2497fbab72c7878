"""Accounting: what each queue and user had of the fleet in a period."""

from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gpuslice_placer.engine.model.gpu_hour_prices import PriceList
from gpuslice_placer.engine.model.records import BOOKED, HOURS_ONLY, OUTSIDE, UNKNOWN_MODEL, Run
from gpuslice_placer.views.costs import GPU_HOUR, MONEY, Item, Pricing
from gpuslice_placer.views.grants import View
from gpuslice_shared.base.report_csv import DEFAULT_KEYS

KEYS = ("queue", "user", "name", "service", "model")
_NO_GPU = "(none)"  # The model of work that had no GPU.
_NO_SERVICE = "(none)"  # The service of work that was not a replica.
_PERCENTILES = {"wait_p50_seconds": 50, "wait_p90_seconds": 90, "wait_p99_seconds": 99}
_FEW_WAITS = 100  # Up to this number, sorting in Python is quicker than a call of numpy.


class _Usage:
    """The sums for one row of a report."""

    def __init__(self) -> None:
        self.time = 0  # GPU time in the units of `GPU_HOUR`, as are the next four.
        self.lost = 0  # Of runs that ended in a preemption.
        self.outside = 0  # Of processes outside any slot.
        self.booked = 0  # Of bookings that their owners did not use.
        self.unpriced = 0
        self.cost = 0  # In the units of `MONEY`.
        self.waits = array("d")
        self.outcomes: dict[str, int] = {}

    def add_time(self, item: Item, outcome: str) -> None:
        """Count GPU time of a run that had this outcome."""
        self.time += item.time
        if item.cost is None:
            self.unpriced += item.time
        else:
            self.cost += item.cost
        if outcome == OUTSIDE:
            self.outside += item.time
        elif outcome == BOOKED:
            self.booked += item.time

    def add_events(self, run: Run, since: float, until: float) -> None:
        """Count a run's wait if it started in the period, and its outcome if it ended in it.

        A run that was preempted in the period is lost from its last checkpoint on, even if that lies before the period.
        """
        if since <= run.started_at <= until:
            self.waits.append(run.started_at - run.queued_at)
        if since <= run.ended_at <= until:
            self.outcomes[run.outcome] = self.outcomes.get(run.outcome, 0) + 1
            if run.outcome == "preempted":
                self.lost += round(max(0, run.gpu_seconds - run.saved_gpu_seconds) * (GPU_HOUR // 3600))

    def include(self, other: "_Usage") -> None:
        """Add another row's sums to these."""
        self.time += other.time
        self.lost += other.lost
        self.outside += other.outside
        self.booked += other.booked
        self.unpriced += other.unpriced
        self.cost += other.cost
        self.waits += other.waits
        for outcome, count in other.outcomes.items():
            self.outcomes[outcome] = self.outcomes.get(outcome, 0) + count

    def view(self, *, with_cost: bool) -> View:
        view = {
            "gpu_hours": self.time / GPU_HOUR,
            "starts": len(self.waits),
            "completions": self.outcomes.get("released", 0),
            "expirations": self.outcomes.get("expired", 0),
            "preemptions": self.outcomes.get("preempted", 0),
            "lost_gpu_hours": self.lost / GPU_HOUR,
            "outside_gpu_hours": self.outside / GPU_HOUR,
            "unused_booked_gpu_hours": self.booked / GPU_HOUR,
            "unpriced_gpu_hours": self.unpriced / GPU_HOUR,
        }
        if with_cost:
            view["cost"] = self.cost / MONEY
        if count := len(self.waits):
            waits = sorted(self.waits) if count <= _FEW_WAITS else np.sort(self.waits)
            for name, percent in _PERCENTILES.items():
                # A percentile is the shortest wait that so many percent of the waits do not exceed.
                view[name] = float(waits[(percent * count - 1) // 100])
        return view


class UsageReport:
    """The usage between `since` and `until`, with a row for each value of the fields in `by`, and a total.

    It is given the stored runs sorted by `keys`, and merges the live ones in. So a group of runs is complete when a run
    of the next one comes, and only one group is in memory at a time. A run may have several models, so the model is not
    among `keys`: each group has a row for each of its models.
    """

    def __init__(
        self, live: Iterable[Run], by: Sequence[str], since: float, until: float, price_lists: Sequence[PriceList] = ()
    ) -> None:
        self.keys = tuple(key for key in dict.fromkeys(by or DEFAULT_KEYS) if key != "model")
        self._by_model = "model" in by
        self._live = deque(sorted(live, key=self._key_of))
        self._since = since
        self._until = until
        self._pricing = Pricing(price_lists, since, until)
        self._with_cost = bool(price_lists)
        self._unpriced_models: set[str] = set()
        self._earliest_start = until  # The report gives this as its beginning, if the caller gave none.
        self._total = _Usage()
        self._group: tuple[str, ...] | None = None  # The values of `keys` for the rows that are being summed.
        self._rows = defaultdict[str, _Usage](_Usage)  # By model, or under "" if the report is not by model.

    def add(self, stored: Iterable[Run]) -> Iterator[View]:
        """Count the next of the stored runs, and yield the rows that are complete."""
        for run in stored:
            while self._live and self._key_of(self._live[0]) <= self._key_of(run):
                yield from self._count(self._live.popleft())
            yield from self._count(run)

    def finish(self) -> Iterator[View]:
        """Yield the remaining rows, once all stored runs have been added."""
        while self._live:
            yield from self._count(self._live.popleft())
        yield from self._close_group()

    def summary(self) -> View:
        """Return the period and the total of a finished report."""
        summary = {
            "since": self._since or self._earliest_start,
            "until": self._until,
            "total": self._total.view(with_cost=self._with_cost),
        }
        if self._with_cost and self._unpriced_models:
            summary["unpriced_models"] = sorted(self._unpriced_models)
        return summary

    def _key_of(self, run: Run) -> tuple[str, ...]:
        return tuple([getattr(run, key) for key in self.keys])

    def _count(self, run: Run) -> list[View]:
        """Add a run to its group, as far as it lies in the period. If the group is new, return the last one's rows."""
        if run.ended_at < self._since or run.started_at > self._until:
            return []
        complete = []
        if (group := self._key_of(run)) != self._group:
            complete = self._close_group()
            self._group = group
        for item in self._pricing.items(run):
            self._row(item.model).add_time(item, run.outcome)
            if item.cost is None and item.time:
                self._unpriced_models.add(item.model)
        if run.outcome not in HOURS_ONLY:
            # A gang on several models counts under only one of them, so that the rows add up to the total.
            self._row(_first_model(run)).add_events(run, self._since, self._until)
        self._earliest_start = min(self._earliest_start, run.started_at)
        return complete

    def _row(self, model: str) -> _Usage:
        return self._rows[model if self._by_model else ""]

    def _close_group(self) -> list[View]:
        """Add the present group's rows to the total, and return them."""
        views = []
        for model, row in sorted(self._rows.items()):
            view = row.view(with_cost=self._with_cost) | dict(zip(self.keys, self._group or (), strict=True))
            if view.get("service") == "":
                view["service"] = _NO_SERVICE
            if self._by_model:
                view["model"] = model
            views.append(view)
            self._total.include(row)
        self._rows.clear()
        return views


def _first_model(run: Run) -> str:
    """Return the first of the run's models by the alphabet."""
    return min((interval.model for interval in run.intervals), default=UNKNOWN_MODEL if run.gpu_seconds else _NO_GPU)
