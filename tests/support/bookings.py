"""Shorthands for tests that book GPUs on an offline `Bench`."""

from gpuslice_placer.engine.handlers import bookings
from gpuslice_placer.engine.model.booking import booking_of
from gpuslice_shared.spec.booking import BookingSpec


def book(bench, name, start="1h", length="1h", by=None, **fields):
    """Create a booking, which is ann's unless it says otherwise. `by` is a user who books it without an admin."""
    if not fields.keys() & {"user", "queue", "maintenance"} or by:
        fields["user"] = by or "ann"
    spec = BookingSpec.parse({"name": name, "from": start, "for": length, **fields})
    bookings.create(bench.engine, booking_of(spec, bench.engine.now, "UTC", by or "root"), by_admin=by is None)
    bench.engine.reconcile()
    return bench.state.bookings[name]


def held(bench, name, at=None):
    """Return the indices of a booking's GPUs, by host, in its first occurrence that is not over at that time."""
    booking, found = bench.state.bookings[name], {}
    for host, uuid in booking.gpus_in(booking.next_occurrence(bench.engine.now if at is None else at)):
        found.setdefault(host, []).append(bench.state.hosts[host].by_uuid[uuid].info.index)
    return {host: sorted(indices) for host, indices in found.items()}


def told(bench):
    """Return the user and the body of each notification since the last call."""
    bench.engine.reconcile()
    notifications = bench.state.changes.notifications
    found = [(each.user, each.body) for each in notifications]
    notifications.clear()
    return found
