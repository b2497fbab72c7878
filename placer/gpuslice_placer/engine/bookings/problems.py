"""The words for why a booking lacks GPUs, for a refusal and for one that cannot be kept."""

from gpuslice_placer.engine.bookings.allocation import Allocation, Shortfall
from gpuslice_placer.engine.bookings.fleet import BookableFleet, outage
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.booking import Booking, Occurrence
from gpuslice_placer.engine.model.config import DEFAULT_QUEUE, SchedulerConfig
from gpuslice_shared.base.time_zones import format_time
from gpuslice_shared.base.units import counted, some

_MAX_NAMED = 4  # The most hosts, bookings or causes that a message lists.


def lack_of_queue(config: SchedulerConfig, booking: Booking) -> str | None:
    """Return a clause that says that the booking is for a queue which has left the config, or None."""
    _, queue = booking.owner
    if queue is None or queue == DEFAULT_QUEUE or queue in config.queues:
        return None
    return f"its queue {queue} is no longer in the config, so nobody can use the GPUs that it holds"


def lack_of_hardware(state: State, fleet: BookableFleet, booking: Booking) -> str | None:
    """Return a clause that says why the fleet could not hold the booking even if it had no other, or None."""
    unknown = [name for name in booking.hosts if name not in state.hosts]
    matching = len(fleet.matching(booking))
    if unknown and (booking.gpus is None or matching < booking.gpus):
        return f"no host is named {some(unknown, _MAX_NAMED)}"
    if booking.gpus is None:
        return None if matching or booking.maintenance else "its hosts have no GPU that the placer gives out"
    if matching >= booking.gpus:
        return None
    wanted = counted(booking.gpus, "GPU")
    if booking.models:
        wanted += f" of the model {' or '.join(booking.models)}"
    if booking.hosts:
        wanted += f" on {some(booking.hosts, _MAX_NAMED)}"
    return f"it is for {wanted}, and the fleet has {matching or 'none'} that it can use"


def lack_of_room(allocation: Allocation, fleet: BookableFleet, booking: Booking, now: float) -> str | None:
    """Return a clause that says which occurrence is the first to lack GPUs, and why, or None if none does."""
    if allocation.shortfall(booking) == Shortfall():
        return None
    room, wanted, unusable = allocation.rooms[booking.name], allocation.wanted(booking), fleet.unusable(booking)
    for occurrence in booking.occurrences(now):
        gpus = room.gpus_in(occurrence.number)
        usable = len(set(gpus) - unusable)
        if usable < wanted:
            causes = [cause for gpu in gpus if gpu in unusable and (cause := outage(fleet.gpu(gpu)))]
            causes += [_held_by(other) for other in allocation.holders(booking, occurrence.number)]
            since = f", since {some(list(dict.fromkeys(causes)), _MAX_NAMED)}" if causes else ""
            return f"{_when(booking, occurrence)} it has {usable} of its {counted(wanted, 'GPU')}{since}"
    return None


def clash(allocation: Allocation, booking: Booking, now: float) -> str:
    """Return a clause that names the bookings which leave too few GPUs for this one, and the first time they do."""
    room, wanted = allocation.rooms[booking.name], allocation.wanted(booking)
    occurrence = next(each for each in booking.occurrences(now) if len(room.gpus_in(each.number)) < wanted)
    others = [_described(other) for other in allocation.holders(booking, occurrence.number)]
    left = len(room.gpus_in(occurrence.number))
    return (
        f"it clashes with {some(others, _MAX_NAMED)}: {_when(booking, occurrence)} "
        f"it would have {left} of its {counted(wanted, 'GPU')}"
    )


def _when(booking: Booking, occurrence: Occurrence) -> str:
    return f"on {format_time(occurrence.starts_at, booking.time_zone)}"


def _held_by(other: Booking) -> str:
    return f"{_described(other)} holds others"


def _described(booking: Booking) -> str:
    if booking.maintenance:
        return f"the maintenance {booking.name}"
    return f"the booking {booking.name} of {booking.user or f'queue {booking.queue}'}"
