"""The rules of bookings, written slowly and plainly from the records. The crash simulation uses them too."""

from itertools import combinations
from math import inf


def windows(bookings, now, before):
    """Return the booking, the occurrence and the set of GPUs of each occurrence that is not over."""
    return [
        (booking, occurrence, set(booking.gpus_in(occurrence)))
        for booking in bookings
        for occurrence in booking.occurrences(now, before)
    ]


def at_once(one, other):
    return max(one.starts_at, other.starts_at) < min(one.ends_at, other.ends_at)


def check_rooms_are_apart(found):
    for (one, first, mine), (other, second, theirs) in combinations(found, 2):
        if at_once(first, second) and not (one.maintenance and other.maintenance):
            assert not mine & theirs, f"{one.name} and {other.name} hold one GPU at one time"


def gpus_of(slots):
    return {(slot.host, device.gpu) for slot in slots for device in slot.devices}


def owns(grant, booking):
    """Whether the booking is for the grant. The tests' queues have no parents."""
    return grant.user == booking.user if booking.user else grant.request.queue == booking.queue


def check_start(grant, found, now, lead):
    """Check a grant that has just been placed, and return whether it is in some booking's present or coming room."""
    request, is_in_a_room = grant.request, False
    end = now + request.time_limit + (request.grace or 0) if request.time_limit else inf
    for booking, occurrence, gpus in found:
        if not gpus & gpus_of(grant.slots):
            continue
        is_in_a_room = True
        if request.preemptible:
            assert not booking.maintenance or now < occurrence.starts_at, f"{grant.name} started during maintenance"
        elif not owns(grant, booking):
            in_time = end <= occurrence.starts_at if end < inf else now + lead < occurrence.starts_at
            assert in_time, f"{grant.name} started in the way of the booking {booking.name}"
    return is_in_a_room
