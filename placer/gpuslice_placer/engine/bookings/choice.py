"""The choice of a count of GPUs on which a multi-GPU job runs well: on few hosts, of one model, and well linked."""

from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple

from gpuslice_placer.engine.bookings.fleet import BookableFleet
from gpuslice_placer.engine.model.booked_room import BookedGpu, BookedGpus
from gpuslice_placer.engine.model.demand import GpuModel
from gpuslice_placer.engine.model.topology import best_level, best_set, positions

_NONE = frozenset[BookedGpu]()


class Preferences(NamedTuple):
    """What is known of the GPUs from which a booking chooses."""

    unusable: Set[BookedGpu]  # These are taken only where there are no others.
    busy: Set[BookedGpu]  # These may not be free in time.
    held: Set[BookedGpu]  # The booking has these already, which decides among equals.
    in_use: Set[BookedGpu] = _NONE  # The owner's work runs on these, so they stay.


def choose(fleet: BookableFleet, available: Set[BookedGpu], count: int, preferences: Preferences) -> BookedGpus:
    """Return `count` of the available GPUs, or all of them if there are no more.

    If enough will be free in time, the choice is among those alone. Otherwise few hosts come first, since the work in
    the way may yet end, while a scattered room never fits a large job.
    """
    usable = available - preferences.unusable
    if len(usable) <= count:
        spare = sorted(available - usable, key=lambda gpu: (gpu not in preferences.held, gpu))
        return tuple(sorted([*usable, *spare[: count - len(usable)]]))
    kept = sorted(usable & preferences.in_use)[:count]
    if len(kept) == count:
        return tuple(kept)
    pool = usable - set(kept)
    if len(free := pool - preferences.busy) >= count - len(kept):
        pool = free

    by_model: dict[GpuModel, list[BookedGpu]] = defaultdict(list)
    for gpu in sorted(pool):
        by_model[fleet.gpu(gpu).words].append(gpu)
    pools = [gpus for gpus in by_model.values() if len(gpus) >= count - len(kept)]
    if len(by_model) > 1:
        pools.append(sorted(pool))
    options = [_on_few_hosts(fleet, gpus, count, kept, preferences) for gpus in pools]
    return min(options, key=lambda gpus: _rank(fleet, gpus, preferences))


def _rank(fleet: BookableFleet, gpus: BookedGpus, preferences: Preferences) -> tuple[int, ...]:
    """Return a sort key that puts the best of several choices first."""
    masks = _masks(fleet, gpus)
    models = {fleet.gpu(gpu).words for gpu in gpus}
    hosts = {gpu.host: fleet.gpu(gpu).host for gpu in gpus}
    weakest_link = min(hosts[name].topology.weakest(mask) for name, mask in masks.items())
    busy, held = (sum(gpu in among for gpu in gpus) for among in (preferences.busy, preferences.held))
    return len(masks), len(models), busy, -weakest_link, -held


def _masks(fleet: BookableFleet, gpus: BookedGpus | list[BookedGpu]) -> dict[str, int]:
    """Return the GPUs as a set of positions for each host."""
    masks: dict[str, int] = defaultdict(int)
    for gpu in gpus:
        masks[gpu.host] |= 1 << fleet.gpu(gpu).position
    return masks


def _on_few_hosts(
    fleet: BookableFleet, pool: list[BookedGpu], count: int, kept: list[BookedGpu], preferences: Preferences
) -> BookedGpus:
    """Add GPUs to `kept`, from its own hosts first, and then from those that have the most, until there are `count`."""
    by_host: dict[str, list[BookedGpu]] = defaultdict(list)
    for gpu in pool:
        by_host[gpu.host].append(gpu)
    chosen = list(kept)
    for name in dict.fromkeys(gpu.host for gpu in kept):
        if name in by_host and len(chosen) < count:
            chosen += _within_host(fleet, by_host.pop(name), count - len(chosen), preferences)

    def size_rank(gpus: list[BookedGpu]) -> tuple[int, ...]:
        return -len(gpus), len(preferences.busy & set(gpus)), -len(preferences.held & set(gpus))

    largest_first = sorted(by_host.values(), key=size_rank)
    for taken, largest in enumerate(largest_first):
        missing = count - len(chosen)
        if len(largest) >= missing:
            # Among equals, the host with the least to spare is best, since it leaves whole hosts for larger bookings.
            enough = sorted((gpus for gpus in largest_first[taken:] if len(gpus) >= missing > 0), key=len)
            rests = [_within_host(fleet, gpus, missing, preferences) for gpus in enough]
            chosen += min(rests, key=lambda rest: _rank(fleet, rest, preferences), default=())
            break
        chosen += largest
    return tuple(sorted(chosen))


def _within_host(fleet: BookableFleet, gpus: list[BookedGpu], count: int, preferences: Preferences) -> BookedGpus:
    """Return the `count` best of one host's GPUs, or all of them if there are no more."""
    if len(gpus) <= count:
        return tuple(gpus)
    host = fleet.gpu(gpus[0]).host
    free = [gpu for gpu in gpus if gpu not in preferences.busy]
    if len(free) < count:
        busy = [gpu for gpu in gpus if gpu in preferences.busy]
        return (*free, *_within_host(fleet, busy, count - len(free), preferences._replace(busy=_NONE)))
    mask = _masks(fleet, free)[host.name]
    held = _masks(fleet, [gpu for gpu in free if gpu in preferences.held])[host.name]
    if best_level(host.topology, held, count) == best_level(host.topology, mask, count):
        mask = held
    best = best_set(host.topology, mask, count) or 0
    return tuple(BookedGpu(host.name, host.gpus[position].uuid) for position in positions(best))
