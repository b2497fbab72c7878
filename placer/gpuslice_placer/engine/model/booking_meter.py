"""The stored record of a booking's unused time that is not in the history yet."""

from dataclasses import dataclass

from gpuslice_placer.engine.model.demand import BILLION
from gpuslice_placer.engine.model.records import BOOKED, Interval, Run


@dataclass(frozen=True)
class BookingMeter:
    """A stretch of an occurrence in which the same amount of a booking's GPUs is unused.

    It has all that its run needs, so it outlasts the deletion of its booking and a restart of the placer.
    """

    queue: str  # The queue and the user that it is accounted to.
    user: str
    unused: tuple[tuple[str, int], ...]  # Each model, with billionths of a GPU.
    since: float
    ends_at: float  # The end of the occurrence, after which nothing is charged.

    def run(self, name: str, now: float) -> Run:
        """Return the stretch until `now` as a run of the booking with that name."""
        end = max(self.since, min(now, self.ends_at))
        length = end - self.since
        intervals = tuple(Interval(model, 0.0, length, charge / BILLION) for model, charge in self.unused)
        gpu_seconds = length * sum(interval.gpus for interval in intervals)
        return Run(self.queue, self.user, self.since, self.since, end, gpu_seconds, BOOKED, name, intervals=intervals)
