"""Backfill: where and when a pending grant will fit, as running work ends.

Each host gets a timeline of the moments at which its slots end. The planner merges the timelines, and searches for the
first moment at which the grant can be placed. Each step of that search evicts, in a transaction, all that has ended by
then, and asks the placement solver.
"""

import heapq
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from math import inf
from typing import NamedTuple

import numpy as np

from gpuslice_placer.engine.admission import starvation
from gpuslice_placer.engine.admission.own_gpu import OwnGpuPlanner
from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.cluster.host import Host
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.cluster.transaction import Transaction
from gpuslice_placer.engine.model.demand import BILLION, SlotDemand
from gpuslice_placer.engine.model.records import Slot
from gpuslice_placer.engine.placement.exact_search import Budget, GangAssignment
from gpuslice_placer.engine.placement.solver import PlacementSolver
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.future import FutureReservations
from gpuslice_placer.engine.queues.reservation import Reservation, book_reservations
from gpuslice_placer.engine.queues.transaction import QuotaTransaction, exceeded_limit, place_within_limits

_SEARCH_BUDGET = 500  # Steps of the placement solver for one attempt.
_MAX_CACHED_SHAPES = 32
_MAX_CACHED_ATTEMPTS = 256
_MIN_REVIEW_INTERVAL_S = 60.0


class _Moment(NamedTuple):
    """A point in the order in which slots are expected to end.

    Slots with a known end come first, by that end. The others follow, the youngest first, since what has run for long
    tends to run on.
    """

    unknown: bool  # The slot has no time limit, nor any other expected end.
    time: float  # The expected end or, if that is unknown, minus the start.
    position: int  # For an unknown end, its place on its host. In a tie, the host with fewer slots in the way wins.


_NOW = _Moment(unknown=False, time=-inf, position=0)


class _Timeline(NamedTuple):
    """The order in which one host empties."""

    host: Host
    version: int  # The `Host.version` for which it was computed.
    ends: list[tuple[_Moment, Slot]]
    fits_at: list[_Moment]  # The moments from the first at which a member of the grant fits. Empty if none ever does.
    # A time limit counts from the start. So while work there has yet to start, the timeline holds only at this time.
    only_at: float | None = None


class _Opening(NamedTuple):
    """A place and time at which a grant will fit."""

    reservation: Reservation
    slots_in_the_way: int  # How many slots on its hosts end first.


class HostChoice(NamedTuple):
    """The hosts that a starving grant has reserved against work without a time limit."""

    hosts: frozenset[str]
    review_at: float
    slots_in_the_way: int


class BackfillPlanner:
    """Computes a pending grant's reservation. `Admission` decides which grants get one."""

    def __init__(self, accounts: Accounts, solver: PlacementSolver, future: FutureReservations) -> None:
        self._accounts = accounts
        self._state = accounts.state
        self._solver = solver
        self._future = future
        # By the members' shapes, and then by host name. The shapes that were used longest ago come first.
        self._timeline_cache: dict[tuple[SlotDemand, ...], dict[str, _Timeline]] = {}
        self._future_version = -1  # The version for which those timelines were computed.
        self._attempt_cache: dict[Hashable, _Opening | None] = {}
        self.host_choices: dict[str, HostChoice] = {}  # By grant id.
        self._own_gpus = OwnGpuPlanner(accounts, future)

    @contextmanager
    def checkpoint(self) -> Iterator[None]:
        """Restore, on exit, the hosts that each starving grant has chosen to reserve."""
        saved = dict(self.host_choices)
        yield
        self.host_choices = saved

    def forget(self, grant_id: str) -> None:
        """Drop the choice of hosts of a grant that is no longer pending."""
        self.host_choices.pop(grant_id, None)
        self._own_gpus.forget(grant_id)

    def is_starving(self, entry: GrantAccount, now: float) -> bool:
        """Whether the pending grant is starving now. A suspended one always counts so, since it has only one GPU."""
        if entry.grant.suspension:
            return True
        return starvation.is_starving(now - entry.grant.waits_since, self._accounts.config)

    def reservation_if_quota_allows(self, entry: GrantAccount, now: float) -> Reservation | None:
        """Return the grant's reservation, unless it needs quota that is set aside for a service's forecast scale-up.

        It could then not start anyway, so reserving would only idle GPUs.
        """
        if self._future.short_of_quota(entry, list(entry.requested)):
            return None
        return self.reservation(entry, now)

    def reservation(self, entry: GrantAccount, now: float) -> Reservation | None:
        """Return a reservation of the earliest room that time limits guarantee.

        If they guarantee none, a starving grant reserves the room that is likeliest to empty, and any other gets None.
        """
        if entry.demand.resumes:
            return self._own_gpus.reservation(entry, now)
        timelines = self._timelines(entry, now)
        opening = self._earliest(entry, timelines, now, known_ends_only=True)
        if not opening and self.is_starving(entry, now):
            opening = self._likeliest(entry, timelines, now)
        if not opening:
            return None
        # The opening may have been cached for another grant with the same demand.
        return opening.reservation._replace(grant=entry.grant, starts_at=max(now, opening.reservation.starts_at))

    def survives(self, reservation: Reservation, other: GrantAccount, plan: GangAssignment, now: float) -> bool:
        """Whether the reservation's grant would still fit in time if `other` started as in `plan` and never ended."""
        entry = self._accounts.entries[reservation.grant.id]
        changed = {choice.host.name: choice.host for choice in plan}
        timelines = [timeline for timeline in self._timelines(entry, now) if timeline.host.name not in changed]
        with QuotaTransaction(self._accounts) as transaction:
            transaction.allocate_all(plan, other.demand)
            timelines += [self._timeline(host, tuple(entry.demand.counts), now) for host in changed.values()]
            moment = _Moment(unknown=False, time=reservation.starts_at, position=0)
            timelines = [timeline for timeline in timelines if timeline.fits_at and timeline.fits_at[0] <= moment]
            return bool(timelines) and self._attempt(entry, timelines, moment, now) is not None

    def _likeliest(self, entry: GrantAccount, timelines: list[_Timeline], now: float) -> _Opening | None:
        """Choose hosts to reserve when the work in the way has no time limit.

        So that the reservation does not hop about, keep the last choice until the grant's wait has doubled (at least
        60 s). Then keep it again if fewer slots are in the way; otherwise choose afresh.
        """
        choice = self.host_choices.get(entry.grant.id)
        opening = None
        if choice:
            on_chosen_hosts = [timeline for timeline in timelines if timeline.host.name in choice.hosts]
            opening = self._earliest(entry, on_chosen_hosts, now, known_ends_only=False)
            if opening and now < choice.review_at:
                return opening
        is_emptying = choice and opening and opening.slots_in_the_way < choice.slots_in_the_way
        if not is_emptying:
            opening = self._earliest(entry, timelines, now, known_ends_only=False)
        if opening:
            self.host_choices[entry.grant.id] = HostChoice(
                hosts=frozenset(slot.host for slot in opening.reservation.slots),
                review_at=now + max(_MIN_REVIEW_INTERVAL_S, now - entry.grant.waits_since),
                slots_in_the_way=opening.slots_in_the_way,
            )
        return opening

    def _earliest(
        self, entry: GrantAccount, timelines: list[_Timeline], now: float, *, known_ends_only: bool
    ) -> _Opening | None:
        """Return the opening at the first moment at which the grant fits, by exponential and then binary search."""
        has_other_obstacles = entry.limits or self._future.active or self._accounts.booked
        if timelines and len(entry.demand.members) == 1 and not has_other_obstacles:
            # Nothing but room matters to this grant, so only the hosts that have room first need be looked at.
            first = min([timeline.fits_at[0] for timeline in timelines])
            timelines = [timeline for timeline in timelines if timeline.fits_at[0] == first]
        upcoming: Iterator[_Moment] = iter(heapq.merge(*(timeline.fits_at for timeline in timelines)))
        if known_ends_only:
            upcoming = takewhile(lambda moment: not moment.unknown, upcoming)
        moments: list[_Moment] = []  # It is filled from `upcoming` only as far as the search gets.
        low = -1  # The grant does not fit at `moments[low]`.
        high = 0  # After the first loop, it fits at `moments[high]`.
        while True:
            moments += islice(upcoming, high + 1 - len(moments))
            high = min(high, len(moments) - 1)
            if high == low:
                return None
            if opening := self._cached_attempt(entry, timelines, moments[high], now):
                break
            low = high
            high = 2 * high + 1
        while high - low > 1:
            middle = (low + high) // 2
            if earlier := self._cached_attempt(entry, timelines, moments[middle], now):
                high = middle
                opening = earlier
            else:
                low = middle
        return opening

    def _cached_attempt(
        self, entry: GrantAccount, timelines: list[_Timeline], moment: _Moment, now: float
    ) -> _Opening | None:
        """Return `_attempt`'s answer, from a cache whose key holds all that the answer depends on."""
        timelines = [timeline for timeline in timelines if timeline.fits_at[0] <= moment]
        # Room under a limit is capped at the most that the grant could be charged, since more makes no difference.
        rooms = tuple(min(BILLION * entry.demand.gpus, counter.room(soon=True)) for counter in entry.limits)
        future = self._future
        future_key = (future.version, future.plan_version, entry.max_hold, now) if future.active else None
        booked = self._accounts.booked
        booked_key = (booked.version, entry.booking_terms, entry.max_hold, now) if booked else None
        versions = tuple([(timeline.version, timeline.only_at) for timeline in timelines])
        key = entry.demand, rooms, moment, versions, future_key, booked_key
        if key not in self._attempt_cache:
            if len(self._attempt_cache) > _MAX_CACHED_ATTEMPTS:
                self._attempt_cache.clear()
            self._attempt_cache[key] = self._attempt(entry, timelines, moment, now)
        return self._attempt_cache[key]

    def _attempt(self, entry: GrantAccount, timelines: list[_Timeline], moment: _Moment, now: float) -> _Opening | None:
        """Return an opening on the timelines' hosts as they will be at `moment`, or None if the grant will not fit."""
        host_index = self._state.host_index
        host_index.sync()
        hosts = np.zeros(len(host_index.hosts), bool)
        hosts[[host_index.rows[timeline.host.name] for timeline in timelines]] = True
        with QuotaTransaction(self._accounts) as transaction:
            transaction.release_idle_quota(entry)
            for timeline in timelines:
                self._add_nominated_slots(transaction, timeline.host)
                for ends_at, slot in timeline.ends:
                    if ends_at > moment:
                        break
                    transaction.evict(timeline.host, slot)
            if self._future.active:
                own_end = inf if moment.unknown else max(now, moment.time) + entry.max_hold
                future = self._future.against(entry, starving=self.is_starving(entry, now))
                book_reservations(transaction, self._state, (each for each in future if each.starts_at < own_end))
            plan = self._place(entry, hosts, now if moment.unknown else max(now, moment.time))
        return None if plan is None else _opening(entry, plan, timelines, moment, now)

    def _place(self, entry: GrantAccount, hosts: Array, start: float) -> GangAssignment | None:
        accounts, budget = self._accounts, Budget(_SEARCH_BUDGET)
        if exceeded_limit(entry, accounts.min_charge(entry), soon=True):
            # The grant waits for its limits too. `ReservedQuota.reservation_under_limits` accounts for that wait.
            with accounts.booked.outside(accounts.booked.closed_to(entry.grant, start), hosts) as unbooked:
                return self._solver.place(entry.demand, budget, unbooked)
        plan = place_within_limits(accounts, self._solver, entry, budget, hosts, soon=True, start=start)
        return plan if isinstance(plan, list) else None

    def _timelines(self, entry: GrantAccount, now: float) -> list[_Timeline]:
        """Return the timelines of the hosts on which a member of the grant will fit at some time."""
        needs = tuple(entry.demand.shapes)
        if self._future_version != self._future.version:  # Replicas may now end at other times.
            self._future_version = self._future.version
            self._timeline_cache = {}
        cached = self._timeline_cache.pop(needs, {})
        self._timeline_cache[needs] = cached
        if len(self._timeline_cache) > _MAX_CACHED_SHAPES:
            del self._timeline_cache[next(iter(self._timeline_cache))]
        timelines = []
        for name, host in self._state.hosts.items():
            timeline = cached.get(name)
            if timeline is None or timeline.version != host.version or timeline.only_at not in (None, now):
                timeline = cached[name] = self._timeline(host, needs, now)
            if timeline.fits_at:
                timelines.append(timeline)
        return timelines

    def _timeline(self, host: Host, needs: Collection[SlotDemand], now: float) -> _Timeline:
        """Compute a host's timeline, by evicting its slots in order until one of the members fits."""
        needs = [need for need in needs if not (filters.check_schedulable(host) or filters.check_selector(host, need))]
        if not needs:
            return _Timeline(host, host.version, [], [])
        with Transaction(None) as transaction:
            self._add_nominated_slots(transaction, host)
            ends = self._ends_in_order(host, now)
            moments = [_NOW, *(moment for moment, _ in ends)]
            for ended in range(len(moments)):
                if ended:
                    _, slot = ends[ended - 1]
                    transaction.evict(host, slot)
                idle_gpus = sum([not gpu.devices for gpu in host.gpus])
                if any(filters.fits(host, need) for need in needs if not need.whole or idle_gpus >= need.gpus):
                    only_at = now if self._any_end_moves(ends, now) else None
                    return _Timeline(host, host.version, ends, moments[ended:], only_at)
        return _Timeline(host, host.version, [], [])

    def _any_end_moves(self, ends: list[tuple[_Moment, Slot]], now: float) -> bool:
        """Whether any of the known ends that lie ahead would be later if it were asked for later."""
        ahead = ((moment.time, slot) for moment, slot in ends if not moment.unknown and moment.time > now)
        return any(self._accounts.expected_end(slot, end) > end for end, slot in ahead)

    def _ends_in_order(self, host: Host, now: float) -> list[tuple[_Moment, Slot]]:
        keyed = []
        for slot in host.slots.values():
            if slot.phase == "suspended" and slot.running:
                # It cannot end before it has resumed. A grant that reserved its GPU meanwhile would wait for ever.
                continue
            end = self._accounts.expected_end(slot, now)
            if end < inf:
                keyed.append((False, end, slot.id, slot))
            else:
                keyed.append((True, -self._started_at(slot, now), slot.id, slot))
        keyed.sort()  # The ids differ, so slots are never compared.
        return [
            (_Moment(unknown, time, position if unknown else 0), slot)
            for position, (unknown, time, _, slot) in enumerate(keyed)
        ]

    def _started_at(self, slot: Slot, now: float) -> float:
        grant = self._state.grants.get(self._state.owners.get(slot.id, ""))
        return grant.started_at if grant and grant.started_at is not None else now

    def _add_nominated_slots(self, transaction: Transaction, host: Host) -> None:
        for slot, _ in self._state.nominations.get(host.name, {}).values():
            transaction.add_slot(host, slot)


def _opening(
    entry: GrantAccount, plan: GangAssignment, timelines: list[_Timeline], moment: _Moment, now: float
) -> _Opening:
    """Turn a placement that is possible at `moment` into a reservation."""
    slots = tuple(choice.slot("", member.need) for choice, member in zip(plan, entry.demand.members, strict=True))
    hosts = {slot.host for slot in slots}
    in_the_way = [
        (ends_at, slot)
        for timeline in timelines
        if timeline.host.name in hosts
        for ends_at, slot in timeline.ends
        if ends_at <= moment
    ]
    known_ends = [(ends_at.time, slot) for ends_at, slot in in_the_way if not ends_at.unknown]
    starts_at = moment.time
    if moment.unknown:
        # Only the work on the reserved GPUs themselves is sure to hold the grant up until that work's time limit.
        gpus = {device.gpu for slot in slots for device in slot.devices}
        known_ends = [(end, slot) for end, slot in known_ends if any(device.gpu in gpus for device in slot.devices)]
        starts_at = max((end for end, _ in known_ends), default=now)
    leaving = frozenset(slot.id for _, slot in known_ends)
    reservation = Reservation(entry.grant, slots, starts_at, start_known=not moment.unknown, leaving=leaving)
    return _Opening(reservation, len(in_the_way))
