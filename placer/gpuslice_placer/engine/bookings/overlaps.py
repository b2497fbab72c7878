"""The times at which two bookings are both under way.

Repeats may have no end, so two bookings are compared within a window. It begins at the later of their starts, or at the
present, and covers at least 400 days, or 30 if both repeat more than once a day. The windows move on together, once in
each `WINDOW_STEP_S`.
"""

from functools import lru_cache
from itertools import islice, takewhile
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuslice_placer.engine.model.booking import Booking
from gpuslice_shared.base.units import DAY

WINDOW_STEP_S = 30 * DAY
_WINDOW_S = 400 * DAY + WINDOW_STEP_S
_SHORT_WINDOW_S = 30 * DAY + WINDOW_STEP_S  # Frequent repeats have many overlaps, and soon show their whole pattern.
_MIN_OCCURRENCES = 128  # A window is longer if that is needed to have so many, since rare repeats seldom meet.

_Timing = tuple[float, float, float | None, float | None, str, float | None]


class Overlap(NamedTuple):
    """A stretch of time that an occurrence of one booking shares with an occurrence of another."""

    mine: int  # The number of the first booking's occurrence.
    theirs: int
    starts_at: float
    ends_at: float


def overlaps(booking: Booking, other: Booking, now: float) -> list[Overlap]:
    """Return the overlaps of two bookings that are not over, in order."""
    if not ever_overlap(booking, other, now):
        return []
    found = _overlaps(_timing(booking), _timing(other), _window_start(booking, other, now))
    return [Overlap(int(mine), int(theirs), start, end) for mine, theirs, start, end in found.tolist() if end > now]


def ever_overlap(booking: Booking, other: Booking, now: float) -> bool:
    """Whether two bookings have an overlap that is not over."""
    if max(booking.starts_at, other.starts_at, now) >= min(booking.ends_at, other.ends_at):
        return False
    return _last_overlap_end(_timing(booking), _timing(other), _window_start(booking, other, now)) > now


def _timing(booking: Booking) -> _Timing:
    return booking.starts_at, booking.duration, booking.every, booking.until, booking.time_zone, booking.wall_start


def _window_start(booking: Booking, other: Booking, now: float) -> float:
    return max(booking.starts_at, other.starts_at, now) // WINDOW_STEP_S * WINDOW_STEP_S


@lru_cache(maxsize=65536)
def _last_overlap_end(mine: _Timing, theirs: _Timing, since: float) -> float:
    found = _overlaps(mine, theirs, since)
    return float(found[-1, 3]) if len(found) else -inf


def _overlaps(mine: _Timing, theirs: _Timing, since: float) -> NDArray[np.float64]:
    """Return a row for each overlap in the window, with the fields of `Overlap`."""
    are_frequent = all((every or inf) < DAY for _, _, every, *_ in (mine, theirs))
    before = since + (_SHORT_WINDOW_S if are_frequent else _WINDOW_S)
    numbers, starts, ends = _timeline(mine, since, before)
    other_numbers, other_starts, other_ends = _timeline(theirs, since, before)
    # Each of the first booking's occurrences meets a run of the other's, since those are sorted and disjoint.
    first = np.searchsorted(other_ends, starts, side="right")
    counts = np.searchsorted(other_starts, ends, side="left") - first
    left = np.repeat(np.arange(len(numbers)), counts)
    right = np.arange(len(left)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
    shared = np.maximum(starts[left], other_starts[right]), np.minimum(ends[left], other_ends[right])
    return np.column_stack((numbers[left], other_numbers[right], *shared))


@lru_cache(maxsize=2048)
def _timeline(timing: _Timing, since: float, before: float) -> NDArray[np.float64]:
    """Return three rows: the numbers, the starts and the ends of the occurrences in the window."""
    starts_at, duration, every, until, zone, wall_start = timing
    booking = Booking("", starts_at, duration, every=every, until=until, time_zone=zone, wall_start=wall_start)
    occurrences = booking.occurrences(since)
    found = list(islice(occurrences, _MIN_OCCURRENCES))
    found += takewhile(lambda each: each.starts_at < before, occurrences)
    return np.array(found, dtype=float).reshape(-1, 3).T.copy()
