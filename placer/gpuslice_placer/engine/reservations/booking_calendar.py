"""Turns the stored bookings into the windows that the scheduler works with."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from math import inf

from gpuslice_placer.engine.model.booked_room import BookedGpus
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.engine.model.config import AGENTS_GRACE_S
from gpuslice_placer.engine.queues.booking_windows import Window
from gpuslice_placer.engine.scheduler.scheduler import Scheduler
from gpuslice_shared.base.units import DAY

# Backfill, the curves and the day plan ask about later starts, so they need each repeat of the near future.
_EVERY_REPEAT_FOR_S = 2 * DAY
_MAX_REPEATS = 64


class BookingCalendar:
    """Keeps the scheduler's `BookingWindows` in line with the bookings and the time."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._version = scheduler.state.bookings_version  # That of the last refresh.
        self._refreshed_at = -inf
        self._graces: dict[str, float] = {}  # The default grace of each agent that tells it, by host.
        self._records_version = -1  # The version of the records from which `_graces` was read.

    @property
    def wake_at(self) -> float:
        """When the next window begins or ends. Unless a grant waits, it is enough to notice that at the next event."""
        return self._scheduler.booked.changes_at if self._scheduler.pending else inf

    def refresh(self) -> bool:
        """List the windows anew if a booking has changed, begun or ended, or an agent's grace is new. Say if it was."""
        state, booked = self._scheduler.state, self._scheduler.booked
        now = booked.now
        is_in_time = self._refreshed_at <= now < booked.changes_at or not state.bookings
        has_new_graces = bool(state.bookings) and self._read_graces()
        if self._version == state.bookings_version and is_in_time and not has_new_graces:
            return False
        self._version, self._refreshed_at = state.bookings_version, now
        bookings = (booking for _, booking in sorted(state.bookings.items()))
        booked.update([window for booking in bookings for window in _windows(booking, self._graces, now)])
        return True

    def _read_graces(self) -> bool:
        """Bring the agents' default graces up to date, and return whether they have changed."""
        state = self._scheduler.state
        if self._records_version == state.records_version:
            return False
        self._records_version = state.records_version
        before = self._graces
        self._graces = {
            name: grace for name, host in state.hosts.items() if (grace := host.inventory.grace) is not None
        }
        return self._graces != before


def _windows(booking: Booking, graces: Mapping[str, float], now: float) -> Iterator[Window]:
    """Yield the booking's windows of the near future, and after those the first with each set of GPUs.

    Work that starts now and reaches a later repeat on some GPUs has already run into an earlier one on them.
    """
    if booking.room is None:
        return
    hosts = {gpu.host for gpu in booking.room.all_gpus} if booking.maintenance else ()
    grace = max((graces.get(host, AGENTS_GRACE_S) for host in hosts), default=AGENTS_GRACE_S)
    last_exception = max((number for number, _ in booking.room.exceptions), default=-1)
    seen: set[BookedGpus] = set()
    occurrences = booking.occurrences(now)
    for occurrence in islice(occurrences, _MAX_REPEATS):
        gpus = booking.gpus_in(occurrence)
        yield Window(booking, occurrence.starts_at, occurrence.ends_at, _by_host(gpus), grace)
        if occurrence.starts_at > now:
            seen.add(gpus)
        if occurrence.starts_at > now + _EVERY_REPEAT_FOR_S:
            break
    for occurrence in occurrences:
        gpus = booking.gpus_in(occurrence)
        if gpus not in seen:
            seen.add(gpus)
            yield Window(booking, occurrence.starts_at, occurrence.ends_at, _by_host(gpus), grace)
        if occurrence.number > last_exception:
            return


@lru_cache(maxsize=1024)
def _by_host(gpus: BookedGpus) -> dict[str, frozenset[str]]:
    found: dict[str, set[str]] = {}
    for host, uuid in gpus:
        found.setdefault(host, set()).add(uuid)
    return {host: frozenset(uuids) for host, uuids in found.items()}
