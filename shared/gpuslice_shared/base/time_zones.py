"""Time zones by name, and conversions between moments and what a zone's clocks show.

A *wall time* is a clock's reading, as seconds since 1970-01-01T00:00 on that clock. Each of its days has 86,400 s.
"""

import io
import re
import struct
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from gpuslice_shared.base.errors import BadInput

_EPOCH = datetime(1970, 1, 1)
_POSIX_RULE = re.compile(r"(?:[A-Za-z]{3,}|<[-+\w]{3,}>)[-+]?\d[-+\w<>:,./]*", re.ASCII)
# The header and data of a TZif file (RFC 9636) with no transitions, so that the rule in its footer always applies.
_EMPTY_TZIF = b"TZif2" + bytes(15) + struct.pack(">6l", 0, 0, 0, 0, 1, 4) + bytes(6) + b"UTC\0"


@lru_cache(maxsize=256)
def _zone(name: str) -> ZoneInfo:
    with suppress(ZoneInfoNotFoundError, ValueError, OSError):
        return ZoneInfo(name)
    if _POSIX_RULE.fullmatch(name):
        with suppress(ValueError):
            zone = ZoneInfo.from_file(io.BytesIO(2 * _EMPTY_TZIF + f"\n{name}\n".encode()))
            for month in (1, 7):  # An offset of a day or more fails only when it is used.
                datetime(2001, month, 1, tzinfo=zone).utcoffset()
            return zone
    raise BadInput(f"{name!r} is not a time zone; write it like Europe/Berlin or UTC")


def checked_zone(name: str) -> str:
    """Return the name if it is that of an IANA zone, or a POSIX rule as in `TZ`. Otherwise raise BadInput."""
    _zone(name)
    return name


def wall_time(at: float, zone: str) -> float:
    """Return the zone's wall time at a moment."""
    return at + (datetime.fromtimestamp(at, _zone(zone)).utcoffset() or timedelta()).total_seconds()


def from_wall_time(wall: float, zone: str) -> float:
    """Return the moment at which the zone's clocks show a wall time.

    As in iCalendar (RFC 5545), a time that occurs twice means the first, and one that is skipped comes later by the
    length of the gap: 02:30 becomes 03:30.
    """
    return wall - (_zone(zone).utcoffset(_EPOCH + timedelta(seconds=wall)) or timedelta()).total_seconds()


def format_time(at: float, zone: str) -> str:
    """Return a moment as the zone's clocks show it, such as `Tue 2027-01-05 14:00 CET`."""
    return datetime.fromtimestamp(at, _zone(zone)).strftime("%a %Y-%m-%d %H:%M %Z")
