"""Turns the stored bookings into the windows that the scheduler works with."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from math import inf

from gpuslice_placer.engine.model.booked_room import BookedGpus
from gpuslice_placer.engine.model.booking import Booking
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

    @property
    def wake_at(self) -> float:
        """When the next window begins or ends. Unless a grant waits, it is enough to notice that at the next event."""
        return self._scheduler.booked.changes_at if self._scheduler.pending else inf

    def refresh(self) -> bool:
        """List the windows anew if a booking has changed, or one has begun or ended. Return whether that was so."""
        state, booked = self._scheduler.state, self._scheduler.booked
        now = booked.now
        is_in_time = self._refreshed_at <= now < booked.changes_at or not state.bookings
        if self._version == state.bookings_version and is_in_time:
            return False
        self._version, self._refreshed_at = state.bookings_version, now
        booked.update([window for _, booking in sorted(state.bookings.items()) for window in _windows(booking, now)])
        return True


def _windows(booking: Booking, now: float) -> Iterator[Window]:
    """Yield the booking's windows of the near future, and after those the first with each set of GPUs.

    Work that starts now and reaches a later repeat on some GPUs has already run into an earlier one on them.
    """
    if booking.room is None:
        return
    last_exception = max((number for number, _ in booking.room.exceptions), default=-1)
    seen: set[BookedGpus] = set()
    occurrences = booking.occurrences(now)
    for occurrence in islice(occurrences, _MAX_REPEATS):
        gpus = booking.gpus_in(occurrence)
        yield Window(booking, occurrence.starts_at, occurrence.ends_at, _by_host(gpus))
        if occurrence.starts_at > now:
            seen.add(gpus)
        if occurrence.starts_at > now + _EVERY_REPEAT_FOR_S:
            break
    for occurrence in occurrences:
        gpus = booking.gpus_in(occurrence)
        if gpus not in seen:
            seen.add(gpus)
            yield Window(booking, occurrence.starts_at, occurrence.ends_at, _by_host(gpus))
        if occurrence.number > last_exception:
            return


@lru_cache(maxsize=1024)
def _by_host(gpus: BookedGpus) -> dict[str, frozenset[str]]:
    found: dict[str, set[str]] = {}
    for host, uuid in gpus:
        found.setdefault(host, set()).add(uuid)
    return {host: frozenset(uuids) for host, uuids in found.items()}
