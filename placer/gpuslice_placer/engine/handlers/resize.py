"""Changes to the memory of running time-slice shares: growth that an agent reports, and a user's update.

An agent lets a share grow into free room without asking, and reports the memory that it *holds* for each device. Once
it has echoed a slot's revision, the placer books what it holds. So room is freed only when the agent has let go of it,
and a resize that the agent declines undoes itself. The placer raises the revision for an update, and to refuse growth
that the queue's bounds or a nomination rule out.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from math import inf
from operator import add, sub

from gpuslice_placer.engine.cluster.host import Gpu
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.explain.messages import holders
from gpuslice_placer.engine.lifecycle.idling import give_way
from gpuslice_placer.engine.model.demand import BILLION
from gpuslice_placer.engine.model.records import Device, Grant, Slot, replace
from gpuslice_placer.engine.queues.reservation import Reservation, book_reservations, nominations
from gpuslice_placer.engine.queues.transaction import QuotaTransaction, exceeded_limit
from gpuslice_placer.engine.queues.tree import QuotaCounter
from gpuslice_shared.base.errors import Blocked
from gpuslice_shared.base.units import format_size
from gpuslice_shared.protocol.messages import CAN_RESIZE, Report

_FIXED_SIZE = {
    "mig": "a MIG instance, whose size is fixed in the hardware while it is in use",
    "mps": "an MPS share, whose limit is fixed when its processes start",
    "exclusive": "a whole GPU, which has no size to change",
}


# What agents report.


def apply_report(engine: Engine, name: str, report: Report) -> None:
    """Book the memory that the host's agent holds for each slot. What cannot be booked is kept from other work."""
    host = engine.state.hosts[name]
    unbooked: Counter[str] = Counter()  # By GPU.
    for status in report.slots:
        slot = host.slots.get(status.id) if status.held_mib else None
        if slot is None or len(status.held_mib) != len(slot.devices):
            continue
        if slot.state == status.state == "ready" and slot.phase == status.phase == "running":
            book_held(engine, slot, status.held_mib, status.revision)
        for device, held_mib in zip(host.slots[slot.id].devices, status.held_mib, strict=True):
            unbooked[device.gpu] += max(0, held_mib - device.memory_mib)
    if unbooked.total():
        gpus = [gpu.model_copy(update={"outside_mib": gpu.outside_mib + unbooked[gpu.uuid]}) for gpu in report.gpus]
        host.observe(report.model_copy(update={"gpus": tuple(gpus)}))
        engine.state.mark_host_dirty(host)


def book_held(engine: Engine, slot: Slot, held_mib: Sequence[int], revision: int) -> None:
    """Book the memory that an agent holds for a ready slot's devices, as of that revision of the slot."""
    booked_mib = [device.memory_mib for device in slot.devices]
    is_settled = revision == slot.revision and slot.resize_to_mib is None and list(held_mib) == booked_mib
    if revision < slot.revision or is_settled:
        return
    gpus = engine.state.hosts[slot.host].by_uuid
    pairs = list(zip(slot.devices, held_mib, strict=True))
    if any(device.isolation != "timeslice" or device.gpu not in gpus for device, _ in pairs):
        return
    # The agent had the room, so the books hold a slot that it has ended, shrunk or is about to refuse. Growth waits
    # until they no longer do.
    if any(mib - device.memory_mib > _ungranted_mib(gpus[device.gpu]) for device, mib in pairs):
        return

    grant = engine.state.grant_of(slot.id)
    # A higher revision than the placer's is from before a backup was restored, and its sizes were granted then.
    is_growth = revision == slot.revision and slot.max_memory_mib
    devices: list[Device] = []
    refused = {}
    for device, mib in pairs:
        if is_growth and mib > device.memory_mib:
            mib, cause = _allowed_growth(engine, slot, devices, mib)
            if cause:
                refused[device.gpu] = cause
        devices.append(replace(device, memory_mib=mib))
    if slot.resize_to_mib and _was_carried_out(slot, held_mib):
        grant = _with_size(grant, slot.resize_to_mib)
    changed = replace(
        slot, devices=tuple(devices), resize_to_mib=None, revision=revision + bool(refused), refused_growth=refused
    )
    store(engine, grant, [changed])
    engine.request_sync(slot.host)


def _was_carried_out(slot: Slot, held_mib: Sequence[int]) -> bool:
    """Whether the agent has given every device the size of the slot's update. A share may have grown again since."""
    assert slot.resize_to_mib
    for device, mib in zip(slot.devices, held_mib, strict=True):
        is_shrunk = mib < device.memory_mib or device.memory_mib == slot.resize_to_mib
        if mib < slot.resize_to_mib or not is_shrunk:
            return False
    return True


def _with_size(grant: Grant, mib: int) -> Grant:
    """Return the grant with a request for that size, which it then also has after a requeue."""
    max_memory = grant.request.max_memory
    return grant.with_terms(memory=mib, fraction=None, max_memory=max_memory and max(max_memory, mib))


def _ungranted_mib(gpu: Gpu) -> int:
    return max(0, gpu.usable_mib - gpu.granted_mib - gpu.host_booked_mib)


def _allowed_growth(engine: Engine, slot: Slot, earlier: list[Device], wanted_mib: int) -> tuple[int, str | None]:
    """Return the size to which a device may grow, and why it is less than `wanted_mib`, if it is.

    `earlier` are the slot's devices before this one, at their new sizes. A backfill reservation does not count: it
    would be kept by stopping a running job.
    """
    engine.scheduler.sync()
    grant = engine.state.grant_of(slot.id)
    device, *later = slot.devices[len(earlier) :]
    nominated = nominations(engine.state, engine.now, [slot.host], grant)
    spare_mib = _spare_mib(engine, slot.host, device.gpu, nominated)

    def obstacle(mib: int) -> str | None:
        grown = replace(slot, devices=(*earlier, replace(device, memory_mib=mib), *later))
        if counter := _exceeded_limit(engine, grant, _extra_charge(engine, [slot], [grown])):
            return _describe_limit(grant, counter)
        if mib - device.memory_mib > spare_mib:
            return f"the free room is kept for {_first_on(nominated, device.gpu).grant.name}"
        return None

    cause = obstacle(wanted_mib)
    if cause is None:
        return wanted_mib, None
    sizes = range(device.memory_mib + 1, wanted_mib)
    return device.memory_mib + bisect_left(sizes, True, key=lambda mib: obstacle(mib) is not None), cause


# What users ask for.


def check(engine: Engine, grant: Grant) -> None:
    """Raise `Blocked` unless the grant is one whose memory can be changed."""
    if grant.state != "active":
        raise Blocked(f"memory: only an active grant can be resized, and {grant.name} is {grant.state}")
    if grant.replica:
        raise Blocked(f"memory: {grant.name} is a replica; change the service {grant.replica.service} instead")
    if grant.request.roles:
        raise Blocked(f"memory: {grant.name} has roles, each with a size of its own")
    for slot in _running(grant):
        host = engine.state.hosts[slot.host]
        if not slot.devices:
            raise Blocked(f"memory: {grant.name} has no GPU")
        for device in slot.devices:
            if kind := _FIXED_SIZE.get(device.isolation):
                raise Blocked(f"memory: only a time-slice share can be resized, and {grant.name} has {kind}")
            if device.gpu not in host.by_uuid:
                raise Blocked(f"memory: {slot.host} no longer reports GPU {device.index}")
        if CAN_RESIZE not in host.inventory.capabilities:
            raise Blocked(f"memory: the agent of {slot.host} is too old to resize a share; upgrade it")
        if not host.up:
            raise Blocked(f"memory: {slot.host} is down")


def resized_slots(engine: Engine, grant: Grant, mib: int, *, may_delay: bool) -> list[Slot]:
    """Return the grant's slots as an update to `mib` makes them, or raise `Blocked`. Nothing is stored.

    A device that grows is booked at once. One that shrinks keeps its size until its agent confirms. Unless
    `may_delay` is set, as for an admin, growth may not take room or quota that is reserved for other work.
    """
    old = _running(grant)
    new = [
        replace(
            slot,
            devices=tuple(replace(device, memory_mib=max(mib, device.memory_mib)) for device in slot.devices),
            resize_to_mib=mib,
            max_memory_mib=slot.max_memory_mib and max(mib, slot.max_memory_mib),
            revision=slot.revision + 1,
            refused_growth={},
        )
        for slot in old
    ]
    more: Counter[Gpu] = Counter()
    for slot in old:
        for device in slot.devices:
            if mib <= device.memory_mib:
                continue
            gpu = engine.state.hosts[slot.host].by_uuid[device.gpu]
            if gpu.unified and slot.host_memory_mib and mib > slot.max_memory_mib:
                raise Blocked("memory: the GPU uses the host's memory, and the slot's limit on that is fixed")
            more[gpu] += mib - device.memory_mib
    if more:
        engine.scheduler.sync()
        _check_room(engine, grant, more, may_delay=may_delay)
        _check_quota(engine, grant, _extra_charge(engine, old, new), may_delay=may_delay)
    return new


def _check_room(engine: Engine, grant: Grant, more: Counter[Gpu], *, may_delay: bool) -> None:
    state = engine.state
    for gpu, more_mib in more.items():
        place = f"GPU {gpu.info.index} of {gpu.host.name}"
        if more_mib > gpu.unbooked_mib:
            raise Blocked(
                f"memory: that takes {format_size(more_mib)} more, "
                f"and {place} has {format_size(gpu.unbooked_mib)} free{holders(state, gpu)}"
            )
        window = engine.scheduler.booked.overlapped_by(grant, grant.slots)
        if window and gpu.uuid in window.gpus.get(gpu.host.name, ()):
            raise Blocked(f"memory: the free room on {place} is kept for booking {window.booking.name}")
        reserved = nominations(state, engine.now, [gpu.host.name], grant)
        if not may_delay:
            state.host_index.sync()
            backfill = engine.scheduler.admission.reservations(1 << state.host_index.rows[gpu.host.name], engine.now)
            ends_at = grant.ends_at(engine.now)
            for each in backfill + engine.calendar.reservations + engine.calendar.held_for_max(grant):
                waits_for_this_grant = any(slot.id in each.leaving for slot in grant.slots)
                if each.starts_at < ends_at and not waits_for_this_grant:
                    reserved.append(each)
        if more_mib > _spare_mib(engine, gpu.host.name, gpu.uuid, reserved) - gpu.outside_mib:
            raise Blocked(f"memory: the free room on {place} is kept for {_first_on(reserved, gpu.uuid).grant.name}")


def _check_quota(engine: Engine, grant: Grant, amounts: list[int], *, may_delay: bool) -> None:
    if counter := _exceeded_limit(engine, grant, amounts):
        raise Blocked(f"memory: {_describe_limit(grant, counter)}")
    if may_delay:
        return
    entry = engine.scheduler.accounts.entries[grant.id]
    blocker = engine.scheduler.admission.reserved_quota.check(entry, amounts, engine.now)
    if blocker and blocker.reservation:
        raise Blocked(f"memory: that would take quota that is kept for {blocker.reservation.grant.name}")


# What both have to respect.


def store(engine: Engine, grant: Grant, slots: list[Slot]) -> Grant:
    """Store the grant's resized slots, and displace the idle grants whose quota they have grown into."""
    old = [engine.state.hosts[slot.host].slots[slot.id] for slot in slots]
    grant = engine.lifecycle.change_slots(grant, slots)
    scheduler = engine.scheduler
    scheduler.sync()
    if scheduler.accounts.idle:
        entry = scheduler.accounts.entries[grant.id]
        growth = _extra_charge(engine, old, slots)
        for idle in scheduler.preemptor.idle_room.over_the_limits(entry, growth, engine.now):
            give_way(engine.lifecycle, idle.grant, grant.name)
    return grant


def _running(grant: Grant) -> list[Slot]:
    return [slot for slot in grant.slots if slot.running]


def _spare_mib(engine: Engine, name: str, uuid: str, reservations: list[Reservation]) -> float:
    """Return the GPU's memory that is neither granted nor reserved, or infinity if nothing is reserved on it."""
    if not any(_is_on(each, uuid) for each in reservations):
        return inf
    host = engine.state.hosts[name]
    with QuotaTransaction(engine.scheduler.accounts) as transaction:
        book_reservations(transaction, engine.state, reservations, only=host)
        return _ungranted_mib(host.by_uuid[uuid])


def _is_on(reservation: Reservation, uuid: str) -> bool:
    return any(device.gpu == uuid for slot in reservation.slots for device in slot.devices)


def _first_on(reservations: list[Reservation], uuid: str) -> Reservation:
    return next(each for each in reservations if _is_on(each, uuid))


def _extra_charge(engine: Engine, old: list[Slot], new: list[Slot]) -> list[int]:
    """Return how much more the new slots are charged than the old, in each quota scope."""
    accounts = engine.scheduler.accounts
    extra = list(accounts.tree.nothing)
    for before, after in zip(old, new, strict=True):
        host = engine.state.hosts[before.host]
        extra = list(map(add, extra, accounts.capacity.amounts(host, after.devices)))
        extra = list(map(sub, extra, accounts.capacity.amounts(host, before.devices)))
    return extra


def _exceeded_limit(engine: Engine, grant: Grant, amounts: list[int]) -> QuotaCounter | None:
    """Return the first limit that growth would exceed. Idle grants do not count, even once they are ending.

    Refused growth stops a running job, and that must not happen for the sake of work that does nothing. Only an idle
    grant that cannot be suspended counts, as a busy one does, since it will not give its quota up.
    """
    accounts = engine.scheduler.accounts
    entry = accounts.entries[grant.id]
    staying = engine.scheduler.preemptor.idle_room.unable_to_give_way(entry, engine.now)
    with QuotaTransaction(accounts) as transaction:
        transaction.release_idle_quota(entry)
        for other in staying:
            transaction.charge(other, other.idle)
        for other in accounts.leaving.values():
            if other.grant.idle or (other.grant.suspension and other.grant.suspension.cause == "idle"):
                transaction.charge(other, (-amount for amount in other.ending))
        return exceeded_limit(entry, amounts)


def _describe_limit(grant: Grant, counter: QuotaCounter) -> str:
    whose = f" for {grant.user}" if counter.kind == "per_user_limit" else ""
    return f"that would pass the {counter.kind} of queue {counter.queue.name}{whose}, {counter.limit / BILLION:g} GPUs"
