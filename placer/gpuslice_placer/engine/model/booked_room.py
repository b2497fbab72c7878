"""The GPUs that a booking holds, as they are stored with it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class BookedGpu(NamedTuple):
    """One GPU that a booking holds, whole."""

    host: str
    uuid: str


BookedGpus = tuple[BookedGpu, ...]  # Sorted.


@dataclass(frozen=True)
class Room:
    """A booking's GPUs in each of its occurrences that is not over, and whether they are what was booked.

    No GPU is in two rooms at one time, unless both are for maintenance. Hosts that are booked whole are here with all
    their GPUs. A booking holds a GPU that is out of service only where no other will do, to have it on its return.
    """

    usual: BookedGpus = ()
    exceptions: tuple[tuple[int, BookedGpus], ...] = ()  # The occurrences that have other GPUs, by number.
    out_of_service: tuple[str, ...] = ()  # The UUIDs of those that are unhealthy, or whose host is down or cordoned.
    problem: str | None = None  # Why the booking cannot be kept, as a sentence for people.
    told: bool = False  # Whether its owner's last message said that it cannot be kept.
    mended_at: float | None = None  # When the problem went away, until the owner has been told so.
    obstructed: int | None = None  # The number of the last occurrence whose owner was told of work in its way.
    outdated: bool = False  # Whether the booking has been edited since. The next `reconcile` then chooses anew.

    @cached_property
    def _exceptions(self) -> dict[int, BookedGpus]:
        return dict(self.exceptions)

    def gpus_in(self, number: int) -> BookedGpus:
        """Return the GPUs of the occurrence with that number."""
        return self._exceptions.get(number, self.usual)

    @cached_property
    def all_gpus(self) -> frozenset[BookedGpu]:
        """The GPUs of any occurrence."""
        return frozenset(self.usual).union(*self._exceptions.values())
