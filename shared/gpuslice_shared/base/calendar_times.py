"""Parses the times that people give for a booking: all that `times.moment` takes, and days by name, in a named zone."""

import re
from typing import NamedTuple

from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.time_zones import from_wall_time, wall_time
from gpuslice_shared.base.times import is_time_of_day, moment
from gpuslice_shared.base.units import DAY, parse_time_of_day

_WEEKDAYS = ("thursday", "friday", "saturday", "sunday", "monday", "tuesday", "wednesday")  # From 1970-01-01 on.
_DAYS_AHEAD = {"today": 0, "tomorrow": 1}
_NAMED_DAY = re.compile(r"([a-z]{3,}),?(?: (?:at )?([0-9:]+))?")
_LOCAL_DATE = re.compile(r"\d{4}-\d\d-\d\d([t ][\d:.]+)?", re.ASCII)
_YEAR_3000 = 32_503_680_000


class CalendarTime(NamedTuple):
    """A time that a person gave."""

    at: float  # In seconds since 1970.
    wall: float  # The wall time that was meant. It differs from that of `at` only if the clocks skip it.
    whole_day: bool = False  # Whether only a day was given. `at` is then its beginning.


def calendar_time(text: str, now: float, zone: str) -> CalendarTime:
    """Parse a time such as `tue 14:00`, `tomorrow`, `2027-01-05T08:00`, `8h` or `now`.

    A weekday or a time of day means the next one that is not before `now`.
    """
    words = " ".join(text.lower().split())
    try:
        found = _parse(words, now, zone)
        if 0 <= found.at < _YEAR_3000:
            return found
    except (ValueError, OverflowError, OSError):
        pass
    raise BadInput(
        f"{text!r} is not a time between 1970 and 2999; write it like 'tue 14:00', 2027-01-05T08:00, or 8h from now"
    )


def end_of(time: CalendarTime, zone: str) -> float:
    """Return the last second of a whole day, or else the time itself. An `until` includes the day that it names."""
    return from_wall_time(time.wall + DAY, zone) - 1 if time.whole_day else time.at


def _parse(text: str, now: float, zone: str) -> CalendarTime:
    def local(wall: float, whole_day: bool = False) -> CalendarTime:
        return CalendarTime(from_wall_time(wall, zone), wall, whole_day)

    midnight = wall_time(now, zone) // DAY * DAY
    if date := _LOCAL_DATE.fullmatch(text):
        return local(moment(text), whole_day=not date[1])
    if is_time_of_day(text):
        today = local(midnight + parse_time_of_day(text))
        return today if today.at >= now else local(today.wall + DAY)
    if text != "now" and (named := _NAMED_DAY.fullmatch(text)):
        day, time_of_day = named.groups()
        wall = midnight + parse_time_of_day(time_of_day or "0:00")
        if day in _DAYS_AHEAD:
            return local(wall + _DAYS_AHEAD[day] * DAY, not time_of_day)
        (weekday,) = (number for number, name in enumerate(_WEEKDAYS) if name.startswith(day))
        this_week = local(wall + (weekday - midnight // DAY) % 7 * DAY, not time_of_day)
        return this_week if this_week.at >= now else local(this_week.wall + 7 * DAY, not time_of_day)
    at = now if text == "now" else moment(text.removesuffix(" from now"), now)
    return CalendarTime(at, wall_time(at, zone))
