"""Decides which of a service's suspended replicas resume, which stay suspended, and which are of no further use.

A suspended replica can resume only on its own GPU. So it is resumed in place of a new replica if that GPU is free or
has only idle work, and otherwise the service starts a new one elsewhere. If the new one finds no room either, both wait
in line, and the first to get a GPU serves.
"""

from math import inf
from typing import NamedTuple

from gpuslice_placer.engine.admission.own_gpu import is_on_gpu
from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.cluster.transaction import Transaction
from gpuslice_placer.engine.lifecycle import suspension
from gpuslice_placer.engine.model.records import Grant, Service, replace
from gpuslice_placer.engine.queues.reservation import is_leaving
from gpuslice_placer.engine.scheduler.scheduler import Scheduler
from gpuslice_placer.engine.serving import replica_status
from gpuslice_placer.engine.serving.copies import mark_unused
from gpuslice_placer.engine.serving.curve import count_limit
from gpuslice_placer.engine.serving.popularity import Popularity
from gpuslice_placer.engine.serving.replica_status import ReplicaStatus
from gpuslice_placer.engine.serving.rollout import Retirement, is_canary
from gpuslice_shared.base.units import format_duration

# A quota, a booking or a reservation may keep a replica off a GPU that has room. If the scheduler has not given it the
# GPU within this time, a new replica is asked for as well.
_SCHEDULING_S = 1.0


class Sorted(NamedTuple):
    """A service's replicas, once the suspended ones that it does not count on have been set aside."""

    counted: list[ReplicaStatus]  # Those that are not suspended, or are on their way back.
    retire: list[Retirement]
    changed: bool = False  # Whether any replica joined or left the line. The statuses are then out of date.
    wake_at: float = inf


class SuspendedReplicas:
    """Puts one service's suspended replicas in line for their GPUs as its count needs them. Its state is not stored."""

    def __init__(self, scheduler: Scheduler, popularity: Popularity) -> None:
        self._scheduler = scheduler
        self._lifecycle = scheduler.lifecycle
        self._state = scheduler.state
        self._popularity = popularity
        self._in_line_since: dict[str, float] = {}  # By grant id.
        self._resuming_since: dict[str, float] = {}
        # Whether a `_needless_start` has been called off since the service last had all its replicas. Only one is. If
        # a quota or a booking then keeps the suspended replica off its GPU, the next new replica must be left to start.
        self._has_called_off_a_start = False

    def sort_out(self, service: Service, staying: list[ReplicaStatus]) -> Sorted:
        """Have as many suspended replicas in line as the count lacks, and take the others out of it."""
        now = self._scheduler.clock.now
        self._resuming_since = {
            status.grant.id: min(now, self._resuming_since.get(status.grant.id, now))  # The clock may be set back.
            for status in staying
            if status.grant.phase == "resuming"
        }
        timeout = service.spec.ready_timeout
        # An agent waits for as long as a process outside any grant holds the GPU's memory.
        due = [
            (self._resuming_since[each.grant.id] + timeout, each) for each in staying if each.grant.phase == "resuming"
        ]
        if stuck := [status for at, status in due if at <= now]:
            why = f"it did not resume within {format_duration(timeout)}"
            return Sorted([], [_retirement(status, why) for status in stuck])
        found = self._follow_count(service, staying)
        return found._replace(wake_at=min([found.wake_at, *(at for at, _ in due)]))

    def _follow_count(self, service: Service, staying: list[ReplicaStatus]) -> Sorted:
        suspended = [status for status in staying if status.grant.phase in ("suspending", "suspended")]
        if not suspended:
            self._in_line_since = {}
            self._has_called_off_a_start = False
            return Sorted(staying, [])
        others = [status for status in staying if status.grant.phase not in ("suspending", "suspended")]
        if unfit := [_retirement(status, why) for status in suspended if (why := _why_unfit(service, status))]:
            return Sorted(others, unfit)

        healthy = [status.grant for status in others if not status.cause and not is_canary(service, status)]
        if not self._has_called_off_a_start and (needless := _needless_start(service, others, suspended)):
            self._has_called_off_a_start = True
            return Sorted(others, [Retirement(needless, "A suspended replica resumes on its GPU instead.")])
        unplaced = [grant for grant in healthy if grant.state == "pending" and not grant.promised]
        lacking = service.wanted - len(healthy) + len(unplaced)
        chosen = self._choose(suspended, lacking, has_no_other_room=any(grant.reason for grant in unplaced))
        if lacking <= 0 and all(grant.state != "pending" for grant in healthy):
            self._has_called_off_a_start = False
        unused = [status for status in reversed(suspended) if status.grant.id not in chosen]
        unused.sort(key=lambda status: -_since(status.grant))
        if why := why_none_is_kept(service):
            retire = [_retirement(status, why) for status in unused]
        else:
            too_many = unused[count_limit(service.spec.scaling) :]
            retire = [_retirement(status, "its service has enough others") for status in too_many]
        if retire:
            return Sorted(others, retire)
        if self._set_line(suspended, chosen, position=len(healthy) + len(chosen)):
            return Sorted(others, [], changed=True)

        now = self._scheduler.clock.now
        self._in_line_since = {key: min(now, self._in_line_since.get(key, now)) for key in chosen}
        # A new replica that waits keeps its place until the suspended one is sure of its GPU.
        awaited = {
            key: since + _SCHEDULING_S
            for key, since in self._in_line_since.items()
            if not unplaced and now < since + _SCHEDULING_S
        }
        returning = [status for status in suspended if status.grant.promised or status.grant.id in awaited]
        counted = sorted(others + returning, key=lambda status: status.replica.number)
        return Sorted(counted, [], wake_at=min(awaited.values(), default=inf))

    def _choose(self, suspended: list[ReplicaStatus], lacking: int, *, has_no_other_room: bool) -> set[str]:
        """Return the ids of the replicas that are to be in line."""
        if lacking <= 0:
            return set()
        grants = [status.grant for status in suspended if status.grant.phase == "suspended"]
        costs = {grant.id: -inf if grant.promised else self._displaced_rank(grant) for grant in grants}
        grants.sort(key=lambda grant: (not grant.promised, not grant.awaits_resume, costs[grant.id]))
        best_first = []
        taken = set()  # Two replicas may have been suspended on one GPU, which then has room for only one of them.
        for grant in grants:
            (device,) = grant.slots[0].own_devices
            if costs[grant.id] < inf and (device.gpu not in taken or grant.promised or device.isolation != "exclusive"):
                best_first.append(grant.id)
                taken.add(device.gpu)
        if has_no_other_room:
            best_first += [grant.id for grant in grants if grant.id not in best_first]
        return set(best_first[:lacking])

    def _set_line(self, suspended: list[ReplicaStatus], chosen: set[str], position: int) -> bool:
        """Put the chosen in line and mark the others as unused, after `position` replicas. Return if any changed."""
        changed = False
        for grant in (status.grant for status in suspended):
            assert grant.suspension
            if grant.id in chosen and (grant.idle or not grant.awaits_resume):
                suspension.set_resumes(self._lifecycle, self._lifecycle.put(replace(grant, idle=None)), "in_line")
                changed = True
            elif grant.id not in chosen and not grant.idle:
                position += 1
                out_of_line = suspension.set_resumes(self._lifecycle, grant, "on_request")
                mark_unused(self._lifecycle, out_of_line, self._popularity.rank(position))
                changed = True
        return changed

    def _displaced_rank(self, grant: Grant) -> float:
        """Return the highest rank among the idle grants that may have to leave the replica's GPU for it.

        It is minus infinity if none need, and infinity if it does not fit even once idle and leaving work has gone.
        """
        state = self._state
        (slot,) = grant.slots
        (device,) = slot.own_devices
        host = state.hosts[slot.host]
        gpu = host.by_uuid.get(device.gpu)
        if gpu is None or not host.up:
            return inf
        self._scheduler.sync()
        need = self._scheduler.accounts.entries[grant.id].demand.members[0].need
        owners = [
            (other, owner)
            for other in host.slots.values()
            if is_on_gpu(other, device.gpu) and (owner := state.grants.get(state.owners.get(other.id, "")))
        ]
        with Transaction(None) as transaction:
            for other, nominee in state.nominations.get(host.name, {}).values():
                if nominee.id != grant.id and is_on_gpu(other, device.gpu):
                    transaction.add_slot(host, other)
            idle = []
            for other, owner in owners:
                if owner.idle and owner.gives_way:
                    idle.append((owner.idle.rank, other))
                elif owner.idle or (is_leaving(state, other) and owner.kill_at is None):
                    transaction.evict(host, other)
            if filters.check_device(gpu, need, device.isolation) is None:
                return -inf
            for rank, other in sorted(idle, key=lambda pair: pair[0]):
                transaction.evict(host, other)
                if filters.check_device(gpu, need, device.isolation) is None:
                    return rank
        return inf


def why_none_is_kept(service: Service) -> str | None:
    """Return a clause that says why the service keeps no suspended replica beyond its count, or None if it does."""
    if service.deleted:
        return "its service is being deleted"
    if not service.spec.scaling.suspend:
        return "scaling.suspend is off"
    if service.fixed is not None:
        return "the count was set by hand"
    return None if service.routed else "no gateway routes to its service"


def _needless_start(
    service: Service, others: list[ReplicaStatus], suspended: list[ReplicaStatus]
) -> ReplicaStatus | None:
    """Return a new replica that is nominated for the very GPU on which an unused suspended one could resume.

    That happens if the GPU was busy when the service asked for a new replica, and idle when the scheduler placed it.
    """
    unused = [status.grant for status in suspended if status.grant.phase == "suspended" and status.grant.idle]
    gpus = {grant.slots[0].own_devices[0].gpu for grant in unused}
    for status in others:
        nominated = status.grant.promised if status.grant.state == "pending" else ()
        if not is_canary(service, status) and any(is_on_gpu(slot, gpu) for slot in nominated for gpu in gpus):
            return status
    return None


def _why_unfit(service: Service, status: ReplicaStatus) -> str | None:
    """Return a clause that says why a suspended replica is not worth resuming, if so."""
    if status.failure:
        return status.failure
    if status.cause:
        return status.cause_message
    if status.runner_gone:
        return replica_status.ReplacementCause.NO_RUNNER.value
    if status.replica.revision != (service.target if service.halted else service.revision):
        return replica_status.ReplacementCause.OUTDATED.value
    return None


def _retirement(status: ReplicaStatus, why: str) -> Retirement:
    return Retirement(status, f"It was suspended, and was retired since {why}.")


def _since(grant: Grant) -> float:
    assert grant.suspension
    return grant.suspension.since
