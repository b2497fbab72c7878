"""The recorder of time series: it samples grants, the fleet and the queues, and holds their series in memory.

No decision depends on a series, so none is part of a commit. `series_keeper.py` loads and stores them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gpuslice_placer.engine.cluster.state import Changes
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.store.series import LifetimeSeries, RecentSeries
from gpuslice_placer.writer import samples
from gpuslice_placer.writer.pacer import Steps
from gpuslice_placer.writer.samples import FleetSample, GrantSample, WaitSample

SAMPLE_S = 10
GRANT_BUCKETS = 120
_USED = GrantSample._fields.index("used_mib")


class Span(NamedTuple):
    """A period that ends now, as a number of buckets."""

    step: int
    buckets: int


SPANS = {"day": Span(300, 288), "week": Span(3600, 168), "month": Span(4 * 3600, 180)}


class FleetKey(NamedTuple):
    """What a series of the fleet is about."""

    span: str
    queue: str | None = None  # The queue whose waits it has. None means that it has the fleet's use.

    def new_series(self) -> RecentSeries:
        sample = FleetSample if self.queue is None else WaitSample
        return RecentSeries(len(sample._fields), *SPANS[self.span])


def new_grant_series() -> LifetimeSeries:
    return LifetimeSeries(len(GrantSample._fields), SAMPLE_S, GRANT_BUCKETS)


@dataclass(slots=True)
class GrantTrack:
    """A grant's series, and the highest of its agents' peaks that has been counted in it."""

    series: LifetimeSeries
    peak_mib: float = 0

    @classmethod
    def resumed(cls, series: LifetimeSeries) -> "GrantTrack":
        return cls(series, series.peak(_USED))

    def count_peak(self, peak_mib: int) -> None:
        """Count the agents' peak if it has risen, since it was then reached after the previous sample."""
        if peak_mib > self.peak_mib:
            self.peak_mib = peak_mib
            self.series.raise_peak(_USED, peak_mib)


class Recorder:
    """Holds the series of the live grants, of those that have just ended, and of the fleet and its queues."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.grants: dict[str, GrantTrack] = {}  # By the grant's id.
        self.fleet: dict[FleetKey, RecentSeries] = {}
        self._starts: list[tuple[str, float]] = []  # The queue and the wait of each start since the last sample.

    def on_changes(self, changes: Changes) -> Callable[[], None]:
        """Be a listener of the writer, for what falls between two samples: starts, and the last peak of a run."""

        def announce() -> None:
            for before, grant in changes.grants.values():
                if grant.started_at is not None and before and before.started_at is None:
                    self._starts.append((grant.request.queue, max(0, samples.wait_of(grant, grant.started_at))))
                if not grant.running and (track := self.grants.get(grant.id)):
                    track.count_peak(samples.peak_mib(self._engine.state, grant))
                    if grant.state == "pending":
                        track.peak_mib = 0  # Its next slots are measured afresh.

        return announce

    def sample(self, at: float) -> Steps[None]:
        """Add a sample to every series."""
        state, config = self._engine.state, self._engine.config
        for grant_id in list(state.grants):
            if grant := state.grants.get(grant_id):
                self._sample_grant(at, grant)
            yield
        self._add(at, None, (yield from samples.of_fleet(state)))
        for queue, sample in (yield from samples.of_queues(config, list(state.grants.values()), at)).items():
            self._add(at, queue, sample)
            yield
        starts, self._starts = self._starts, []
        for queue, waited in starts:
            for name in samples.counted_in(config, queue):
                self._add(at, name, WaitSample(wait_to_start=waited))
            yield

    def skip_sample(self) -> None:
        """Forget what was kept for the next sample, since that cannot be taken."""
        self._starts.clear()

    def _sample_grant(self, at: float, grant: Grant) -> None:
        sample = samples.of_grant(self._engine.state, grant)
        if sample is None:
            return
        if grant.id not in self.grants:
            self.grants[grant.id] = GrantTrack(new_grant_series())
        track = self.grants[grant.id]
        track.series.add(at, sample)
        if sample.used_mib is not None:
            track.count_peak(samples.peak_mib(self._engine.state, grant))

    def _add(self, at: float, queue: str | None, sample: FleetSample | WaitSample) -> None:
        for span in SPANS:
            key = FleetKey(span, queue)
            if key not in self.fleet:
                self.fleet[key] = key.new_series()
            self.fleet[key].add(at, sample)
