"""Bookings as text. Times are in the reader's own time zone."""

import time
from collections.abc import Iterator, Sequence

from gpuslice._models import Booking, Occurrence
from gpuslice_cli.render.fleet import draw_table
from gpuslice_shared.base.units import DAY, counted, format_duration, some

_MAX_NAMED = 8  # The most hosts that a line names.
_PERIODS = {3600.0: "hour", DAY: "day", 7 * DAY: "week"}


def _when(at: float) -> str:
    return time.strftime("%a %Y-%m-%d %H:%M", time.localtime(at))


def _span(occurrence: Occurrence) -> str:
    start, end = _when(occurrence.starts_at), _when(occurrence.ends_at)
    day, _, time_of_day = end.rpartition(" ")
    return f"{start} to {time_of_day if start.startswith(day) else end}"


def _owner(booking: Booking) -> str:
    if booking.maintenance:
        return "maintenance"
    if booking.user and booking.queue:
        return f"{booking.user} in {booking.queue}"
    return booking.user or f"queue {booking.queue}"


def _room(booking: Booking) -> str:
    hosts = some(list(booking.hosts), _MAX_NAMED) if booking.hosts else ""
    if booking.gpus is None:
        return f"all of {hosts}"
    models = f" ({' or '.join(booking.models)})" if booking.models else ""
    return counted(booking.gpus, "GPU") + models + (f" on {hosts}" if hosts else "")


def _repeats(booking: Booking) -> str:
    if booking.every_seconds is None:
        return ""
    period = _PERIODS.get(booking.every_seconds) or format_duration(booking.every_seconds)
    return f"every {period}" + ("" if booking.until is None else f" until {_when(booking.until)}")


def draw_bookings(bookings: Sequence[Booking]) -> None:
    """Print a table with a row for each booking, and a line in it for each of its listed occurrences."""
    rows = [
        (
            booking.name,
            _owner(booking),
            _room(booking),
            "\n".join(filter(None, [*map(_span, booking.occurrences), _repeats(booking)])),
            "cannot be kept" if booking.problem else booking.state,
            "\n".join(filter(None, (booking.note, booking.problem))),
        )
        for booking in bookings
    ]
    draw_table(("Booking", "For", "Holds", "When", "State", "Note"), rows)


def booking_lines(booking: Booking) -> Iterator[str]:
    """Yield all that is known of one booking."""
    yield f"Booking {booking.name} is {booking.state}: {_room(booking)}, for {_owner(booking)}."
    if booking.problem:
        yield f"  It cannot be kept: {booking.problem}"
    if booking.note:
        yield f"  Note: {booking.note}"
    if repeats := _repeats(booking):
        yield f"  It repeats {repeats}, by the clocks of {booking.time_zone}."
    for occurrence in booking.occurrences:
        gpus = [f"{host.name} GPU {','.join(map(str, host.gpus))}" for host in occurrence.hosts]
        yield f"  {_span(occurrence)}" + (f": {some(gpus, _MAX_NAMED)}" if gpus else "")
    if booking.user and not booking.queue:
        yield f"  It names no queue, so its unused hours are billed to {booking.user} alone. `--queue` says who pays."
    if booking.configured:
        yield "  It comes from the placer's config."
    else:
        yield f"  Made by {booking.created_by} on {_when(booking.created_at)}."
    if booking.in_the_way:
        yield "In the way, and not preemptible, so it will not be ended for the booking:"
    for work in booking.in_the_way:
        end = "with no time limit" if work.ends_at is None else f"until {_when(work.ends_at)}"
        yield f"  {work.name} of {work.user}, on {some(list(work.hosts), _MAX_NAMED)}, {end}"
