"""Counting: how many slots of one shape the hosts have room for, and which sets of hosts might hold a gang."""

from collections.abc import Callable, Sequence

import numpy as np

from gpuslice_placer.engine.cluster import filters, mig
from gpuslice_placer.engine.cluster.host import Gpu, Host
from gpuslice_placer.engine.cluster.host_index import Array, HostIndex
from gpuslice_placer.engine.model.demand import Demand, SlotDemand
from gpuslice_placer.engine.model.rejections import Rejection
from gpuslice_placer.engine.model.topology import best_set, positions
from gpuslice_shared.spec.fields import Mode

_NEEDS_PER_STEP = 8  # Asking the filters about one GPU for so many needs counts as a step.


def _mig_or_mps_copies(gpu: Gpu, need: SlotDemand, mode: Mode) -> int:
    """Return how many of the need's MIG or MPS devices the GPU could add."""
    if isinstance(filters.offers(gpu, need, mode), Rejection):
        return 0
    if mode == "mig":
        return mig.copies(gpu, need)
    # These are the limits that `filters` checks for one MPS device, as counts.
    each_mib = need.mib_taken(gpu.usable_mib, unified=gpu.unified)
    copies = min(gpu.free_mib // each_mib, filters.MAX_MPS_CLIENTS - len(gpu.devices))
    if need.compute:
        free_compute = 100 - sum(device.compute or 0 for device in gpu.devices)
        copies = min(copies, free_compute // need.compute)
    return copies


def _copies_by_gpu(host_index: HostIndex, needs: Sequence[SlotDemand]) -> Array:
    """Return, for each need, how many of its devices each GPU could add, in the mode that gives the most."""
    arrays = host_index.arrays
    size = np.array([host_index.sizes(need) for need in needs]).take(arrays.kind, 1)
    takes_whole = np.array(["exclusive" in need.modes for need in needs])[:, None, None]
    takes_share = np.array(["timeslice" in need.modes for need in needs])[:, None, None]
    share = np.array([host_index.share_for(need) for need in needs])
    copies = np.maximum(takes_whole & (arrays.whole_mib >= size), takes_share * (share // np.maximum(size, 1)))
    carved = [index for index, need in enumerate(needs) if "mps" in need.modes or "mig" in need.modes]
    if carved:

        def most_copies(gpu: Gpu) -> list[int]:
            host_index.steps.count(len(carved) // _NEEDS_PER_STEP)
            return [
                max(
                    _mig_or_mps_copies(gpu, needs[index], mode) for mode in needs[index].modes if mode in ("mps", "mig")
                )
                for index in carved
            ]

        by_gpu = host_index.per_gpu(arrays.all_rows, arrays.carvable, most_copies, [0] * len(carved))
        copies[carved] = np.maximum(copies[carved], by_gpu.transpose(2, 0, 1))
    return np.asarray(copies)


def room(host_index: HostIndex, need: SlotDemand, *, mind_links: bool = False, own_gpus: bool = False) -> Array:
    """Return, for each host, how many slots of the need it could add.

    Without `mind_links` the need's `link` is ignored, so the count is exact or too high. With `own_gpus`, no two of
    the slots share a GPU.
    """
    host_index.sync()
    slots = _slots_without_gpus(host_index, need)
    if not need.gpus:
        return slots
    copies = _copies_by_gpu(host_index, [need])[0]
    if own_gpus:
        copies = np.minimum(copies, 1)
    if mind_links and need.link != "any" and need.gpus > 1:
        hosts = zip(host_index.hosts, copies.tolist(), slots.tolist(), strict=True)
        return np.array([_linked_slots(host, by_gpu, need, limit) for host, by_gpu, limit in hosts], int)
    return _within_gpus(slots, copies, need.gpus)


def room_for_each(host_index: HostIndex, needs: Sequence[SlotDemand]) -> list[Array]:
    """Return `room` for each of the needs. That is much quicker than asking for one at a time."""
    if not needs:
        return []
    host_index.sync()
    return [
        _within_gpus(_slots_without_gpus(host_index, need), copies, need.gpus)
        for need, copies in zip(needs, _copies_by_gpu(host_index, needs), strict=True)
    ]


def _slots_without_gpus(host_index: HostIndex, need: SlotDemand) -> Array:
    """Return, for each host, how many slots of the need it could add if GPUs were no obstacle."""
    arrays = host_index.arrays
    slots = arrays.slots_left * arrays.open * (host_index.selector_rejections(need) == 0)
    if need.millicores:
        slots = np.minimum(slots, arrays.millicores // need.millicores)
    if need.host_memory_mib:
        slots = np.minimum(slots, arrays.memory_mib // need.host_memory_mib)
    return np.asarray(slots)


def _within_gpus(slots: Array, copies: Array, gpus: int) -> Array:
    """Return each host's `slots`, lowered to the number with `gpus` devices each that its GPUs' `copies` allow."""
    if gpus == 1:
        return np.asarray(np.minimum(slots, copies.sum(1)))
    # A slot uses each GPU at most once. So if the k roomiest GPUs serve every slot, the other GPUs must still supply
    # `gpus - k` devices for each. Column k of `rest` counts the devices of those other GPUs.
    rest = np.sort(copies, 1).cumsum(1)[:, ::-1]
    for k in range(gpus):
        slots = np.minimum(slots, rest[:, k] // (gpus - k) if k < rest.shape[1] else 0)
    return slots


def _linked_slots(host: Host, copies: list[int], need: SlotDemand, limit: int) -> int:
    """Count, up to `limit`, the slots that the host holds if each takes the best linked set. It uses up `copies`."""
    for slots in range(limit):
        free = sum(1 << position for position, left in enumerate(copies) if left > 0)
        chosen = best_set(host.topology, free, need.gpus, need.link)
        if chosen is None:
            return slots
        for position in positions(chosen):
            copies[position] -= 1
    return limit


def capacity(host_index: HostIndex, need: SlotDemand) -> dict[str, int]:
    """Return, by host name, how many slots of the need fit now. Hosts without room are left out."""
    counts = room(host_index, need, mind_links=True).tolist()
    return {host.name: slots for host, slots in zip(host_index.hosts, counts, strict=True) if slots}


def possible_groups(host_index: HostIndex, demand: Demand, only: Array | None = None) -> list[Array | None]:
    """Return the masks of the groups of hosts that might hold the gang, with the tightest group first.

    A group is the hosts with one value of the `together` label; without that label there is one group. None stands for
    all hosts. A group that is left out certainly cannot hold the gang.
    """
    rooms = {need: room(host_index, need, own_gpus=demand.sharing == "forbidden") for need in demand.counts}
    zeros = np.zeros(len(host_index.hosts), np.int64)
    together = host_index.groups(demand.together) if demand.together else zeros
    apart = host_index.groups(demand.spread) if demand.spread else zeros
    group_count = int(together.max(initial=0)) + 1
    eligible = (together >= 0) & (apart >= 0)
    if only is not None:
        eligible &= only

    def members_by_group(slots: Array) -> Array:
        rows = np.flatnonzero(eligible & (slots > 0))
        if not demand.spread:
            return np.bincount(together[rows], slots[rows], group_count)
        # Each value of the `spread` label takes one member, however many hosts have it.
        _, first = np.unique(together[rows] * len(apart) + apart[rows], return_index=True)
        return np.bincount(together[rows[first]], None, group_count)

    room_for_any = members_by_group(sum(rooms.values(), zeros))
    enough = room_for_any >= len(demand.members)
    for need, members in demand.counts.items():
        enough &= members_by_group(rooms[need]) >= members
    if len(demand.counts) > 1 and enough.any():
        enough &= _enough_for_all(host_index, demand, rooms, np.where(eligible, together, -1), group_count)
    ranked = sorted(np.flatnonzero(enough).tolist(), key=lambda group: room_for_any[group])
    restricted = demand.together or demand.spread or only is not None
    return [eligible & (together == group) if restricted else None for group in ranked]


def _enough_for_all(
    host_index: HostIndex, demand: Demand, rooms: dict[SlotDemand, Array], group: Array, group_count: int
) -> Array:
    """Return, for each group, whether its total resources cover all roles at once. `group` is by host, or -1.

    Each role may have room by itself in a group that cannot hold them together.
    """
    arrays = host_index.arrays
    rows = np.flatnonzero((group >= 0) & np.logical_or.reduce([slots > 0 for slots in rooms.values()]))
    free = arrays.free_mib[rows]
    least = {need: least_mib(host_index, need) for need in rooms}
    # No two devices of the large needs can share a GPU.
    own_gpus = demand.sharing == "forbidden"
    large = [need for need in rooms if need.gpus and (own_gpus or need.whole or 2 * least[need] > free.max())]
    smallest_large = min((least[need] for need in large), default=0)
    # For each resource: what each host has, and what one member takes.
    resources: list[tuple[Array, Callable[[SlotDemand], int]]] = [
        (free.sum(1), lambda need: need.gpus * least[need]),
        ((free >= smallest_large).sum(1), lambda need: need.gpus if need in large else 0),
        (arrays.millicores[rows], lambda need: need.millicores),
        (arrays.memory_mib[rows], lambda need: need.host_memory_mib),
    ]
    enough = np.ones(group_count, bool)
    for supply, taken_by in resources:
        requested = sum(taken_by(need) * members for need, members in demand.counts.items())
        enough &= np.bincount(group[rows], supply, group_count) >= requested
    return enough


def least_mib(host_index: HostIndex, need: SlotDemand) -> int:
    """Return the least GPU memory that one of the need's devices can take on any GPU now, or 0 if it fits on none."""
    if not need.gpus:
        return 0
    host_index.sync()
    arrays = host_index.arrays
    sizes = []
    to_ask = arrays.carvable
    if "timeslice" in need.modes:
        # The arrays answer for GPUs with room for a time-slice share, so the filters are asked only about the others.
        has_room = arrays.share_mib >= host_index.sizes(need)[arrays.kind]
        device_mib = np.array([need.mib_on(kind.usable_mib) for kind in host_index.kinds])[arrays.kind]
        sizes.append(device_mib[has_room])
        to_ask = to_ask & ~has_room
    sizes.append(host_index.per_gpu(arrays.all_rows, to_ask, lambda gpu: filters.least_mib(gpu, need), 0).ravel())
    every = np.concatenate(sizes)
    return int(every[every > 0].min()) if every.any() else 0
