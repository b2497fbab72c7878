"""The room and quota of idle grants, which any pending grant may take as if they were free.

Displacing an idle grant is no preemption. Queues, priorities, `min_runtime`, `reclaim_after` and the rule of worth play
no part, while limits, bookings and reservations hold just as they do on free capacity.

A suspendable idle grant gives up only its GPU, and needs host memory for its copy. The search leaves the copies out, so
that more grants gone never means less room, and `has_room_for_copies` checks its result.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.admission.blocker import Blocker
from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.cluster.transaction import Transaction
from gpuslice_placer.engine.placement.bisection import shortest_prefix
from gpuslice_placer.engine.placement.exact_search import Budget, GangAssignment
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.copy_room import MAX_COPY_TRIES, CopyRoom, largest_copy, obstacle
from gpuslice_placer.engine.queues.reservation import Reservation, book_reservations
from gpuslice_placer.engine.queues.transaction import QuotaTransaction, amounts_of, place_within_limits
from gpuslice_placer.engine.queues.tree import QuotaCounter

_PLACEMENT_BUDGET = 2000  # Steps of the placement solver for one try.
_MAX_SPARING_TRIES = 16  # Of more idle grants in the way, only the likeliest to be needed are tried for another place.
_EVICTIONS_PER_STEP = 8

_Placements = Sequence[tuple[GrantAccount, GangAssignment]]


class Displacement(NamedTuple):
    """A placement, with the idle grants that must leave for it. There are none if ending work makes enough room."""

    idle: list[GrantAccount]
    plan: GangAssignment


def least_needed_first(entries: Iterable[GrantAccount]) -> list[GrantAccount]:
    """Return idle grants in the order in which they give way."""

    def order(entry: GrantAccount) -> tuple[float, float, int]:
        assert entry.grant.idle
        return entry.grant.idle.rank, entry.grant.idle.since, entry.grant.number

    return sorted(entries, key=order)


class IdleRoom:
    """Places pending grants where idle ones are, and chooses which of those give way. It changes no record."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._accounts = admission.accounts
        self._state = admission.accounts.state

    def of_use_to(self, entry: GrantAccount) -> list[GrantAccount]:
        """Return the idle grants on hosts that the pending grant may use or under its limits, least needed first."""
        pending = self._admission.pending
        usable = pending.usable_hosts(pending.rows[entry.grant.id])
        rows, limits = self._state.host_index.rows, set(entry.limits)
        return least_needed_first(
            idle
            for idle in self._accounts.idle.values()
            if any(slot.running and usable >> rows[slot.host] & 1 for slot in idle.grant.slots)
            or not limits.isdisjoint(idle.counters)
        )

    def try_place(self, entry: GrantAccount, now: float) -> Displacement | Blocker:
        """Return where the pending grant may start once some idle grants have left, or what blocks it even then."""
        admission, pending = self._admission, self._admission.pending
        candidates = [
            idle
            for idle in self.of_use_to(entry)
            if not (idle.grant.suspends_for_others and obstacle(self._state, idle.grant, now))
        ]
        if not candidates:
            return Blocker()
        reservations = admission.reservations_against(entry, pending.usable_hosts(pending.rows[entry.grant.id]), now)
        own_hosts = admission.future.hosts_of(entry) if admission.future.active else None
        if own_hosts:
            found = self._try_on(entry, candidates, reservations, self._state.host_index.mask_of(own_hosts), now)
            if isinstance(found, Displacement):
                return admission.reserved_quota.check_for_max(entry, amounts_of(self._accounts, found.plan)) or found
            if entry.planned:
                return found
        found = self._try_on(entry, candidates, reservations, admission.solver.hosts_that_can_run(entry.demand), now)
        if isinstance(found, Blocker):
            return found
        return admission.reserved_quota.check(entry, amounts_of(self._accounts, found.plan), now) or found

    def _try_on(
        self,
        entry: GrantAccount,
        candidates: list[GrantAccount],
        reservations: list[Reservation],
        only: Array | None,
        now: float,
    ) -> Displacement | Blocker:
        """Place the grant beside the reservations, or else on them if they could be met elsewhere in time."""
        found = self._unless_free_already(self._search(entry, candidates, reservations, only))
        if isinstance(found, Displacement) or not reservations:
            return found
        found = self._search(entry, candidates, [], only)
        if isinstance(found, Blocker):
            return found
        hosts = {choice.host.name for choice in found.plan}
        on_same_hosts = [each for each in reservations if any(slot.host in hosts for slot in each.slots)]
        # The reservation is named even if the room is free. A blocker without one would rule out all larger requests,
        # among them the one that holds the reservation. It may be untried, since fair order is not transitive.
        return self._admission.check_delay(entry, found.plan, on_same_hosts, now) or self._unless_free_already(found)

    def _unless_free_already(self, found: Displacement | Blocker) -> Displacement | Blocker:
        """Return a search's result, unless nothing need leave for it. Free room is for `Admission` to give."""
        is_free = isinstance(found, Displacement) and not (found.idle or self._accounts.leaving)
        return Blocker() if is_free else found

    def _search(
        self, entry: GrantAccount, candidates: list[GrantAccount], reservations: list[Reservation], only: Array | None
    ) -> Displacement | Blocker:
        """Find candidates that make room, and whose copies have room if they are suspended."""
        for _ in range(MAX_COPY_TRIES):
            found = self._search_without_copies(entry, candidates, reservations, only)
            if isinstance(found, Blocker) or self.has_room_for_copies([(entry, found.plan)], found.idle):
                return found
            largest = largest_copy(idle for idle in found.idle if idle.grant.suspends_for_others)
            candidates = [idle for idle in candidates if idle is not largest]
            if not candidates:
                break
        return Blocker()

    def has_room_for_copies(
        self, placements: _Placements, victims: Sequence[GrantAccount], suspended: Collection[str] = ()
    ) -> bool:
        """Whether the victims' copies fit in the memory that is free now, and leave enough for the placements.

        `suspended` has the ids of the busy victims that are suspended. Any idle one is, if it is suspendable.
        """
        idle = {each.grant.id for each in victims if each.grant.idle and each.grant.suspends_for_others}
        if not idle:
            return True  # The search for busy victims has checked theirs.
        ids = idle.union(suspended)
        copied = [each for each in victims if each.grant.id in ids]
        hosts = {each.grant.slots[0].host for each in copied}
        if not CopyRoom(self._state, hosts).holds(copied):
            return False
        with self._after(victims, ids, promptly=False):
            return _fits_on(hosts, placements)

    def _search_without_copies(
        self, entry: GrantAccount, candidates: list[GrantAccount], reservations: list[Reservation], only: Array | None
    ) -> Displacement | Blocker:
        """Find the shortest run of the least needed candidates that makes room, and spare those that can stay."""
        accounts = self._accounts

        def place_without(gone: list[GrantAccount]) -> GangAssignment | QuotaCounter | None:
            self._state.steps.take(1 + len(gone) // _EVICTIONS_PER_STEP)
            with self._after(gone, promptly=True) as transaction:
                book_reservations(transaction, self._state, reservations)
                budget = Budget(_PLACEMENT_BUDGET)
                return place_within_limits(accounts, self._admission.solver, entry, budget, only, soon=True)

        # The two usual outcomes take the fewest tries: the least needed grant is enough, or all of them are not.
        too_few = -1 if accounts.leaving else 0
        enough = 1
        plan = place_without(candidates[:1])
        if not isinstance(plan, list) and len(candidates) > 1:
            too_few, enough = 1, len(candidates)
            plan = place_without(candidates)
        if not isinstance(plan, list):
            return Blocker(counter=plan)
        _, plan = shortest_prefix(candidates[:enough], plan, place_without, too_few=too_few)
        staying = {idle for idle in accounts.idle.values() if idle.grant.suspends_for_others}.difference(candidates)
        idle = self.in_the_way([(entry, plan)], promptly=True, staying=staying)
        for spared in idle[::-1][:_MAX_SPARING_TRIES]:
            others = [each for each in idle if each is not spared]
            if others and isinstance(found := place_without(others), list):
                idle, plan = others, found
        return Displacement(idle, plan)

    def in_the_way(
        self,
        placements: _Placements,
        victims: Sequence[GrantAccount] = (),
        suspended: Collection[str] = (),
        *,
        promptly: bool = False,
        staying: Collection[GrantAccount] = (),
    ) -> list[GrantAccount]:
        """Return the idle grants that must leave for these placements, once `victims` and the ending work are gone.

        The placements must be possible if all idle grants but those `staying` leave. For the rest, see `_after`.
        """
        with self._after(victims, suspended, promptly=promptly) as transaction:
            transaction.unblock_all()
            for_room = self._in_the_room(transaction, placements, staying)
            return least_needed_first(for_room + self._in_the_quota(transaction, placements, for_room, staying))

    def _in_the_room(
        self, transaction: QuotaTransaction, placements: _Placements, staying: Collection[GrantAccount]
    ) -> list[GrantAccount]:
        """Take all idle grants off the placements' hosts, put back those that fit, and return the others."""
        state = self._state
        names = dict.fromkeys(choice.host.name for _, plan in placements for choice in plan)
        owners = {state.owners.get(slot_id, "") for name in names for slot_id in state.hosts[name].slots}
        present = least_needed_first(self._accounts.idle[key] for key in owners & self._accounts.idle.keys())
        present = [idle for idle in present if idle not in staying]
        slots = {idle: [slot for slot in idle.grant.slots if slot.running and slot.host in names] for idle in present}

        def take_off(idle: GrantAccount) -> None:
            for slot in slots[idle]:
                if idle.grant.suspends_for_others:
                    transaction.suspend(state.hosts[slot.host], slot, book_copy=False)
                else:
                    transaction.evict(state.hosts[slot.host], slot)

        for idle in present:
            take_off(idle)
        in_the_way = []
        for idle in reversed(present):
            state.steps.count()
            for slot in slots[idle]:
                if idle.grant.suspends_for_others:
                    transaction.deallocate(slot.id)
                transaction.add_slot(state.hosts[slot.host], slot)
            if not _fits_on({slot.host for slot in slots[idle]}, placements):
                in_the_way.append(idle)
                take_off(idle)
        return in_the_way

    def _in_the_quota(
        self,
        transaction: QuotaTransaction,
        placements: _Placements,
        leaving: list[GrantAccount],
        staying: Collection[GrantAccount],
    ) -> list[GrantAccount]:
        """Return the idle grants that must leave, beside `leaving`, for the placements to be within their limits."""
        excess: dict[QuotaCounter, int] = {}
        for entry, plan in placements:
            amounts = amounts_of(self._accounts, plan)
            transaction.charge(entry, amounts)
            excess |= _excess(entry, amounts)
        return self._fewest_that_free(excess, leaving, staying)

    def over_the_limits(self, entry: GrantAccount, growth: Sequence[int], now: float) -> list[GrantAccount]:
        """Return the idle grants that must leave since this running grant's charge has risen by `growth`."""
        return self._fewest_that_free(_excess(entry, growth), [], self.unable_to_give_way(entry, now))

    def unable_to_give_way(self, entry: GrantAccount, now: float) -> list[GrantAccount]:
        """Return the idle grants under this grant's limits that cannot be suspended. No transaction may be open.

        The memory for copies goes to the least needed first, so any number of the others can be suspended together.
        """
        limits = set(entry.limits)
        suspendable = least_needed_first(
            idle
            for idle in self._accounts.idle.values()
            if idle.grant.suspends_for_others and not limits.isdisjoint(idle.counters)
        )
        spare_mib = CopyRoom(self._state, {idle.grant.slots[0].host for idle in suspendable}).spare_mib
        unable = []
        for idle in suspendable:
            (slot,) = idle.grant.slots
            if slot.copy_needs_mib > spare_mib[slot.host] or obstacle(self._state, idle.grant, now):
                unable.append(idle)
            else:
                spare_mib[slot.host] -= slot.copy_needs_mib
        return unable

    def _fewest_that_free(
        self, excess: dict[QuotaCounter, int], leaving: list[GrantAccount], staying: Collection[GrantAccount] = ()
    ) -> list[GrantAccount]:
        """Return the least needed idle grants that, with `leaving`, free each counter's excess."""

        def release(idle: GrantAccount, sign: int) -> None:
            for counter in excess.keys() & idle.counters:
                excess[counter] -= sign * idle.idle[counter.scope]

        def relieves(idle: GrantAccount) -> bool:
            return any(excess.get(counter, 0) > 0 and idle.idle[counter.scope] for counter in idle.counters)

        for idle in leaving:
            release(idle, 1)
        if all(amount <= 0 for amount in excess.values()):
            return []
        chosen = []
        for idle in least_needed_first(set(self._accounts.idle.values()).difference(leaving, staying)):
            if relieves(idle):
                chosen.append(idle)
                release(idle, 1)
        for idle in chosen[::-1]:  # A later and larger one may have made an earlier one needless.
            release(idle, -1)
            if relieves(idle):
                release(idle, 1)
            else:
                chosen.remove(idle)
        return chosen

    @contextmanager
    def _after(
        self, gone: Iterable[GrantAccount], suspended: Collection[str] = (), *, promptly: bool
    ) -> Iterator[QuotaTransaction]:
        """Put the hosts and limits as they will be once these grants and the ending work have ended.

        Those whose ids are in `suspended` are suspended instead, with their copies booked.
        With `promptly`, work that is using a grace keeps its GPUs and quota, since idle room is to be had much sooner.
        """
        state = self._state
        with QuotaTransaction(self._accounts) as transaction:
            transaction.look_ahead()
            for entry in self._accounts.leaving.values() if promptly else ():
                if entry.grant.kill_at is None or entry.grant.idle:
                    continue
                transaction.charge(entry, entry.ending)
                for slot in entry.grant.slots:
                    for device in slot.devices if slot.holds_resources else ():
                        if gpu := state.hosts[slot.host].by_uuid.get(device.gpu):
                            transaction.block_gpu(gpu)
            for entry in gone:
                if entry.grant.id in suspended:
                    transaction.suspend_grant(entry)
                elif entry.grant.idle:
                    transaction.displace(entry)
                else:
                    transaction.evict_grant(entry)
            yield transaction


def _excess(entry: GrantAccount, amounts: Sequence[int]) -> dict[QuotaCounter, int]:
    """Return how far use and idle grants together are above each of the grant's limits that the amounts add to."""
    return {each: each.use + each.idle - each.limit for each in entry.limits if amounts[each.scope] > 0}


def _fits_on(hosts: set[str], placements: _Placements) -> bool:
    """Whether these hosts could add exactly the slots that the placements have there."""
    with Transaction(None) as transaction:
        for entry, plan in placements:
            for choice, (_, need) in zip(plan, entry.demand.members, strict=True):
                if choice.host.name not in hosts:
                    continue
                if not filters.accepts_slot(choice.host, choice.slot("", need), need):
                    return False
                transaction.allocate(choice, need)
    return True
