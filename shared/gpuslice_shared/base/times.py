"""Parses the times that people give for an earliest start or a deadline.

The engine uses this module, so it reads neither the clock nor the time zone. Both are passed in.
"""

import math
import re
from calendar import monthrange, timegm
from collections.abc import Callable
from contextlib import suppress

from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.units import DAY, parse_duration, parse_time_of_day

_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)(?:[t ]([\d:]+)(?:\.\d+)? ?(z|[+-]\d\d(?::?\d\d)?)?)?", re.ASCII)
_YEAR_2001 = 10**9  # In seconds since 1970.
YEAR_10000 = 253_402_300_800  # No date can be written, or shown, from then on.


def moment(text: str, now: float = 0, utc_offset: Callable[[float], float] = lambda _: 0, after: float = 0) -> float:
    """Parse a time, and return it in seconds since 1970.

    The text is seconds since 1970, an ISO date, a duration from `now`, or a time of day. A time of day means its next
    occurrence after both `now` and `after`. `utc_offset` gives the local zone's offset, in seconds, at a given time.
    """
    text = text.strip().lower()
    with suppress(ValueError):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text):
            # On a real clock, so small a number is a duration without its unit. Only a replay's clock starts at 0.
            if float(text) < _YEAR_2001 < now:
                raise ValueError
            return float(text)
        if date := _DATE.fullmatch(text):
            return _from_date(date, utc_offset)
        if ":" not in text:
            return now + parse_duration(text.removeprefix("+"), most=math.inf)
        return _next_time_of_day(parse_time_of_day(text), max(now, after), utc_offset)
    raise BadInput(f"{text!r} is not a time; write it like 07:00, 2026-01-31T07:00, or 8h from now")


def _from_date(date: re.Match[str], utc_offset: Callable[[float], float]) -> float:
    """Convert a match of `_DATE` to seconds since 1970. Without a zone, the date is in local time."""
    year, month, day, time_of_day, zone = date.groups()
    _, days_in_month = monthrange(int(year), int(month))
    if not 1 <= int(day) <= days_in_month:
        raise ValueError
    local = timegm((int(year), int(month), int(day), 0, 0, 0)) + parse_time_of_day(time_of_day or "0:00")
    if zone:
        return local - _zone_offset(zone)
    return _from_local(local, utc_offset)


def _next_time_of_day(seconds: int, since: float, utc_offset: Callable[[float], float]) -> float:
    """Return the first time after `since` at which the local clock shows so many seconds past midnight."""
    local_midnight = (since + utc_offset(since)) // DAY * DAY
    today = _from_local(local_midnight + seconds, utc_offset)
    if today > since:
        return today
    return _from_local(local_midnight + seconds + DAY, utc_offset)


def _from_local(local: float, utc_offset: Callable[[float], float]) -> float:
    """Convert a local time to UTC. The offset is looked up twice, because it may change between the two times."""
    return local - utc_offset(local - utc_offset(local))


def _zone_offset(zone: str) -> int:
    """Return the offset, in seconds, of a zone such as z, +01 or -05:30."""
    digits = zone.lstrip("z+-").replace(":", "").ljust(4, "0")
    seconds = 3600 * int(digits[:2]) + 60 * int(digits[2:])
    return -seconds if zone.startswith("-") else seconds


def format_moment(at: float, utc_offset: Callable[[float], float]) -> str:
    """Return a time after 1970 as a local date and time with its offset, such as 2026-01-31 07:00:00 +01:00."""
    offset = int(utc_offset(at))
    days, seconds = divmod(int(at) + offset, int(DAY))
    year, month = 1970, 1
    while days >= (days_in_month := monthrange(year, month)[1]):
        days -= days_in_month
        year, month = year + month // 12, month % 12 + 1
    zone = f"{'-' if offset < 0 else '+'}{abs(offset) // 3600:02}:{abs(offset) // 60 % 60:02}" if offset else "UTC"
    return f"{year}-{month:02}-{days + 1:02} {seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02} {zone}"


def checked(text: str) -> str:
    """Return the text, stripped, if `moment` can parse it. Otherwise raise BadInput.

    The time's range is not checked, since stored requests pass through here, and 0.3.0 stored times of any size.
    """
    moment(text)
    return text.strip()


def check_range(text: str, at: float) -> float:
    """Return `at`, the time that the text stands for, or raise BadInput if no calendar shows it."""
    if at >= YEAR_10000 + DAY:  # The last day of 9999 ends later in the zones west of Greenwich.
        raise BadInput(f"{text!r} is after the year 9999, which is the limit")
    return at


def is_time_of_day(text: str) -> bool:
    try:
        parse_time_of_day(text)
    except BadInput:
        return False
    return True
