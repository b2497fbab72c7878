"""A reservation of capacity, and how to book one in a transaction so that other work is placed around it."""

from collections.abc import Hashable, Iterable
from typing import Literal, NamedTuple

from gpuslice_placer.engine.cluster.host import Gpu, Host
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.cluster.transaction import Transaction
from gpuslice_placer.engine.model.records import Device, Grant, Slot, replace


class Reservation(NamedTuple):
    """Capacity that is kept for a grant from a given time on. It is computed when needed, and never stored."""

    grant: Grant  # For a curve, this only stands in for the service.
    slots: tuple[Slot, ...]
    starts_at: float  # Work that ends by then may use the capacity.
    start_known: bool  # The grant is expected to start then. Otherwise it also waits for work without a time limit.
    leaving: frozenset[str] = frozenset()  # The ids of the slots that will have ended by then.
    # For whom it is: a pending grant (by backfill or nomination), a service's future replica, a replica that a service
    # would have at its max, or a job of the day plan. With "quota", it keeps a suspended grant's room in its quota.
    kind: Literal["pending", "curve", "max", "plan", "quota"] = "pending"


def is_leaving(state: State, slot: Slot) -> bool:
    """Whether the slot was told to end or to suspend, or is about to be because its grant is displaced."""
    if slot.state == "ending" or slot.suspending:
        return True
    return slot.id in state.owners and state.grant_of(slot.id).displaced


def nominations(state: State, now: float, hosts: Iterable[str], besides: Grant) -> list[Reservation]:
    """Return a reservation for each nominated slot on these hosts, except for those of the grant `besides`."""
    found = []
    for name in hosts:
        if nominated := state.nominations.get(name):
            leaving = frozenset(slot.id for slot in state.hosts[name].slots.values() if is_leaving(state, slot))
            found += [
                Reservation(grant, (slot,), starts_at=now, start_known=True, leaving=leaving)
                for slot, grant in nominated.values()
                if grant.id != besides.id
            ]
    return found


def reserved_on_idle_gpus(state: State, reservations: Iterable[Reservation]) -> int:
    """Return the amount that the reservations take on GPUs that are idle now."""
    total = 0
    for reservation in reservations:
        for slot in reservation.slots:
            for device in slot.devices:
                gpu = state.hosts[slot.host].by_uuid[device.gpu]
                if not gpu.devices:
                    total += gpu.charge(device)
    return total


def book_reservations(
    transaction: Transaction, state: State, reservations: Iterable[Reservation], only: Host | None = None
) -> None:
    """Allocate a placeholder for each reserved slot, on every host or on `only` that one.

    A placeholder takes only what the reservation needs of the capacity that is free now. The rest will come from work
    that ends in time, and that work is still allocated.
    """
    claimed: dict[Hashable, int] = {}
    for reservation in reservations:
        for slot in reservation.slots:
            if only is None or slot.host == only.name:
                host = state.hosts[slot.host]
                if not (reservation.grant.suspension and _is_taken_whole(host, slot)):
                    _book_slot(transaction, host, slot, reservation.leaving, claimed)


def _is_taken_whole(host: Host, slot: Slot) -> bool:
    """Whether other work has all of the GPU that a suspended grant reserves, so that it needs no placeholder."""
    gpu = host.by_uuid.get(slot.devices[0].gpu)
    return gpu is not None and gpu.mode == "exclusive" and bool(gpu.devices)


def _book_slot(
    transaction: Transaction, host: Host, slot: Slot, leaving_ids: frozenset[str], claimed: dict[Hashable, int]
) -> None:
    leaving = [other for other in host.slots.values() if other.id in leaving_ids]
    unified_gpu = host.unified_gpu.uuid if host.unified_gpu else None
    devices = []
    for device in slot.devices:
        gpu = host.by_uuid.get(device.gpu)
        if gpu is None:
            continue
        if _must_empty_first(gpu, device, slot.user):
            transaction.block_gpu(gpu)
        elif device.gpu == unified_gpu:
            # Unified memory is booked as host memory below, which keeps work off it even if the GPU must empty first.
            devices.append(replace(device, memory_mib=0))
        else:
            mib = _shortfall(claimed, device.gpu, device.memory_mib, _mib_on(device.gpu, leaving))
            devices.append(replace(device, memory_mib=mib))
    ending = [other for other in leaving if not other.suspending]  # A suspending slot keeps its CPUs and host memory.
    millicores = _shortfall(claimed, (host, "cpus"), slot.millicores, sum(other.millicores for other in ending))
    needed_mib = slot.host_memory_mib + _mib_on(unified_gpu, [slot])
    released_mib = sum(other.host_memory_mib for other in ending) + _mib_on(unified_gpu, leaving)
    host_mib = _shortfall(claimed, (host, "memory"), needed_mib, released_mib)
    placeholder = replace(
        slot, id=transaction.new_id(), devices=tuple(devices), millicores=millicores, host_memory_mib=host_mib
    )
    transaction.add_slot(host, placeholder)


def _shortfall(claimed: dict[Hashable, int], resource: Hashable, needed: int, released: int) -> int:
    """Return how much of a resource is needed beyond what leaving work releases.

    `claimed` records what earlier placeholders have counted on, so that nothing released is counted twice.
    """
    already_claimed = claimed.get(resource, 0)
    covered = min(needed, max(0, released - already_claimed))
    claimed[resource] = already_claimed + covered
    return needed - covered


def _mib_on(gpu: str | None, slots: Iterable[Slot]) -> int:
    return sum(device.memory_mib for slot in slots for device in slot.devices if device.gpu == gpu)


def _must_empty_first(gpu: Gpu, device: Device, user: str) -> bool:
    """Whether the device cannot join the GPU's present work: it is exclusive, or the mode or the MPS user differs."""
    if not gpu.devices:
        return False
    if device.isolation == "exclusive" or gpu.mode != device.isolation:
        return True
    return gpu.mode == "mps" and gpu.users[0] != user
