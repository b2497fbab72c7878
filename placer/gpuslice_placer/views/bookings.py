"""Bookings as callers see them."""

from collections.abc import Iterable, Iterator
from math import inf

from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.booking import Booking, Occurrence
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.views.grants import View


def booking_view(state: State, booking: Booking, now: float, occurrences: Iterable[Occurrence] | None = None) -> View:
    """Return the message `Booking`, with these occurrences, or else with the one that is under way or next."""
    upcoming = booking.next_occurrence(now)
    if occurrences is None:
        occurrences = [upcoming] if upcoming else []
    return {
        "name": booking.name,
        "state": "over" if upcoming is None else "active" if upcoming.starts_at <= now else "upcoming",
        "user": booking.user,
        "queue": booking.queue,
        "maintenance": booking.maintenance,
        "gpus": booking.gpus,
        "models": list(booking.models),
        "hosts": list(booking.hosts),
        "starts_at": booking.starts_at,
        "duration_seconds": booking.duration,
        "every_seconds": booking.every,
        "until": booking.until,
        "time_zone": booking.time_zone,
        "note": booking.note,
        "created_at": booking.created_at,
        "created_by": booking.created_by or None,
        "configured": booking.configured,
        "problem": booking.problem if upcoming else None,
        "occurrences": [_occurrence_view(state, booking, each, now) for each in occurrences],
    }


def in_the_way_view(grant: Grant, now: float) -> View:
    """Return the message `WorkInTheWay`."""
    ends_at = grant.ends_at(now)
    return {
        "id": grant.id,
        "name": grant.name,
        "user": grant.user,
        "hosts": sorted({slot.host for slot in grant.slots if slot.running}),
        "ends_at": ends_at if ends_at < inf else None,
    }


def plan_blocks(state: State, booking: Booking, since: float, before: float) -> Iterator[View]:
    """Yield a message `Block` for each host in each of the booking's occurrences within a span of time."""
    for occurrence in booking.occurrences(since, before):
        for host, indices in _held(state, booking, occurrence).items():
            yield {
                "name": booking.name,
                "kind": "maintenance" if booking.maintenance else "booked",
                "host": host,
                "gpus": indices,
                "start": max(since, occurrence.starts_at),
                "end": min(before, occurrence.ends_at),
            }


def _occurrence_view(state: State, booking: Booking, occurrence: Occurrence, now: float) -> View:
    held = _held(state, booking, occurrence) if occurrence.ends_at > now else {}  # Past rooms are not kept.
    return {
        "starts_at": occurrence.starts_at,
        "ends_at": occurrence.ends_at,
        "hosts": [{"name": host, "gpus": indices} for host, indices in held.items()],
    }


def _held(state: State, booking: Booking, occurrence: Occurrence) -> dict[str, list[int]]:
    """Return the indices of an occurrence's GPUs, by host."""
    held: dict[str, list[int]] = {}
    for name, uuid in booking.gpus_in(occurrence):
        if (host := state.hosts.get(name)) and uuid in host.by_uuid:
            held.setdefault(name, []).append(host.by_uuid[uuid].info.index)
    return {name: sorted(indices) for name, indices in held.items()}
