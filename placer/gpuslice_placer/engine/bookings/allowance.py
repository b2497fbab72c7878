"""What users may book for themselves: `max_booking` GPU-hours each, within their queue's quota."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate
from math import inf

from gpuslice_placer.engine.bookings.allocation import Allocation
from gpuslice_placer.engine.bookings.fleet import BookableFleet
from gpuslice_placer.engine.bookings.overlaps import overlaps
from gpuslice_placer.engine.model.booked_room import BookedGpus
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.engine.model.config import DEFAULT_QUEUE, SchedulerConfig
from gpuslice_placer.engine.model.demand import BILLION
from gpuslice_placer.engine.queues.tree import QueueTree, QuotaScope
from gpuslice_shared.base.errors import Blocked, Denied
from gpuslice_shared.base.time_zones import format_time
from gpuslice_shared.base.units import format_gpus


def hour_limits(config: SchedulerConfig, queue: str) -> dict[str, float]:
    """Return the `max_booking` of the queue and of each above it that has one, or nothing if users may not book."""
    limits = {name: spec.max_booking for name, spec in config.lineage(queue) if spec.max_booking is not None}
    return limits if all(limits.values()) else {}


def check_hours(config: SchedulerConfig, allocation: Allocation, booking: Booking, now: float) -> None:
    """Raise an error unless the user's bookings stay within the `max_booking` of the queue and of each above it.

    The hours that count are those still to come, of the bookings that the user made. An admin's gifts do not count.
    """
    queue = booking.queue or DEFAULT_QUEUE
    limits = hour_limits(config, queue)
    if booking.maintenance or not limits:
        raise Denied(f"only an admin may book this, since queue {queue} has no max_booking")
    if booking.ends_at == inf:
        raise Blocked("until: is required, since repeats without an end would pass the queue's max_booking")
    for name, limit in limits.items():
        hours = {
            other.name: _hours_to_come(other, now) * allocation.wanted(other)
            for other in _under(config, name, allocation)
            if other.user == other.created_by == booking.user
        }
        asked = hours.pop(booking.name, None) or _hours_to_come(booking, now) * allocation.wanted(booking)
        if asked + sum(hours.values()) > limit + 1e-9:
            others = f", and {booking.user} has {sum(hours.values()):,.6g} booked already" if hours else ""
            raise Blocked(
                f"it is for {asked:,.6g} GPU-hours{others}; "
                f"the max_booking of queue {name} is {limit:,.6g} for each user"
            )


def check_quota(
    config: SchedulerConfig, fleet: BookableFleet, allocation: Allocation, booking: Booking, now: float
) -> None:
    """Raise `Blocked` if, with this booking, a queue's bookings would ever hold more than its quota or a limit."""
    tree = QueueTree(config)
    for queue in tree.named(booking.queue or DEFAULT_QUEUE).path:
        others = [other for other in _under(config, queue.name, allocation) if other.name != booking.name]
        checks = [(counter, others) for counter in (*queue.guaranteed, *queue.total)]
        checks.append((queue.user(booking.user or ""), [other for other in others if other.user == booking.user]))
        for counter, counted in checks:
            limit = counter.limit / BILLION
            if limit >= sum(map(allocation.wanted, (booking, *counted))):
                continue
            scope = tree.scopes[counter.scope]
            peak, at = _peak(allocation, booking, counted, _counter_in(fleet, scope), now)
            if peak > limit:
                model = f" for {scope.model}" if scope.model else ""
                raise Blocked(
                    f"on {format_time(at, booking.time_zone)} the bookings would hold {format_gpus(peak)}, "
                    f"and the {counter.kind} of queue {queue.name}{model} is {format_gpus(limit)}"
                )


def _under(config: SchedulerConfig, queue: str, allocation: Allocation) -> Iterable[Booking]:
    """Return the bookings that count against the queue or one of its descendants."""
    return (each for each in allocation.bookings.values() if queue in dict(config.lineage(each.queue)))


def _hours_to_come(booking: Booking, now: float) -> float:
    """Return the hours of a booking with an end that lie after `now`. It counts the repeats, and lists none."""
    first = booking.next_occurrence(now)
    last = booking.next_occurrence(booking.ends_at - 1e-3)
    assert first and last
    return (first.ends_at - max(now, first.starts_at) + (last.number - first.number) * booking.duration) / 3600


def _counter_in(fleet: BookableFleet, scope: QuotaScope) -> Callable[[BookedGpus], int]:
    return lambda gpus: sum(scope.covers(fleet.gpu(gpu)) for gpu in gpus)


def _peak(
    allocation: Allocation, booking: Booking, others: list[Booking], count: Callable[[BookedGpus], int], now: float
) -> tuple[int, float]:
    """Return the most GPUs that these bookings hold together while `booking` holds any, and when they first do."""
    room, first = allocation.rooms[booking.name], allocation.next[booking.name]
    steps: dict[int, list[tuple[float, int]]] = defaultdict(list)  # The others' changes, by occurrence.
    for other in others:
        for each in overlaps(booking, other, now):
            held = count(allocation.rooms[other.name].gpus_in(each.theirs))
            steps[each.mine] += [(max(now, each.starts_at), held), (each.ends_at, -held)]
    peaks = [(count(gpus), first.starts_at) for gpus in (room.usual, *dict(room.exceptions).values())]
    for number, changes in steps.items():
        if own := count(room.gpus_in(number)):
            times, amounts = zip(*sorted(changes), strict=True)
            peaks += [(own + held, at) for held, at in zip(accumulate(amounts), times, strict=True)]
    return max(peaks, key=lambda peak: (peak[0], -peak[1]))
