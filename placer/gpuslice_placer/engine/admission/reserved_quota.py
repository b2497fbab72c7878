"""Reserved quota: the room under a quota or limit that is kept for a waiting grant or for a service.

A large grant can starve for lack of quota just as for lack of GPUs, so quota is reserved as capacity is.
"""

from collections.abc import Callable, Sequence
from math import inf

from gpuslice_placer.engine.admission.backfill import BackfillPlanner
from gpuslice_placer.engine.admission.blocker import Blocker
from gpuslice_placer.engine.admission.passed_over import must_leave_room, passed_over
from gpuslice_placer.engine.admission.pending import PendingIndex
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.future import FutureReservations
from gpuslice_placer.engine.queues.guarantee import passes_reservation_of
from gpuslice_placer.engine.queues.reservation import Reservation
from gpuslice_placer.engine.queues.tree import Queue, QuotaCounter


class ReservedQuota:
    """Decides whether a charge that is within its limits would take quota that others are waiting for."""

    def __init__(
        self,
        accounts: Accounts,
        pending: PendingIndex,
        future: FutureReservations,
        backfill: BackfillPlanner,
        first: Callable[[Array, float], GrantAccount | None],
        inputs: Callable[[float], object],
    ) -> None:
        """`first` and `inputs` are the methods of `Admission` with those names."""
        self._accounts = accounts
        self._pending = pending
        self._future = future
        self._backfill = backfill
        self._first = first
        self._inputs = inputs
        # The two caches are valid while `_cache_key` is current.
        self._cache_key: object = None
        self._against: dict[GrantAccount, Reservation | None] = {}
        self._passed_over: dict[Queue, list[GrantAccount]] = {}

    def _refresh_caches(self, now: float) -> None:
        key = self._inputs(now), len(self._pending.alive)
        if key != self._cache_key:
            self._cache_key = key
            self._against = {}
            self._passed_over = {}

    def check(self, entry: GrantAccount, amounts: list[int], now: float) -> Blocker | None:
        """Return a blocker if charging `amounts` would take quota that is reserved for a curve or an earlier grant."""
        if shortage := self._future.short_of_quota(entry, amounts):
            return Blocker(*shortage)
        if for_suspended := self._check_for_suspended(entry, amounts, now):
            return for_suspended
        # A limit is contested if it cannot admit this grant together with all the others that are pending under it.
        contested = [
            counter
            for counter in entry.limits
            if counter.requested - entry.requested[counter.scope] + amounts[counter.scope] > counter.room()
        ]
        first = self.first_under_limits(contested, now, entry) if contested else None
        if first is None or first is entry:
            return None

        def needed_by_both(counter: QuotaCounter) -> int:
            return first.requested[counter.scope] + amounts[counter.scope]

        too_small = [
            counter
            for counter in contested
            if counter in first.counters and amounts[counter.scope] and needed_by_both(counter) > counter.room()
        ]
        if not too_small:
            return None
        reservation = self.reservation_under_limits(first, now)
        if reservation is None or now + entry.max_hold <= reservation.starts_at:
            return None
        for counter in too_small:
            released = sum(amount for end, amount in self._releases(counter, now) if end <= reservation.starts_at)
            if needed_by_both(counter) > counter.limit - counter.use + released:
                return Blocker(counter, reservation)
        return None

    def _check_for_suspended(self, entry: GrantAccount, amounts: Sequence[int], now: float) -> Blocker | None:
        """Return a blocker if charging `amounts` would leave a `passed_over` grant no room in a quota that they share.

        A short time limit is no exception. The work on that grant's GPU may end early, and if the quota were full just
        then, the grant would be passed over again.
        """
        grant, pending = entry.grant, self._pending
        if not (amounts[0] and grant.state == "pending" and pending.suspended.any()):
            return None
        if grant.promised or (self._accounts.booked and self._accounts.booked.usable_by(grant, now)):
            return None
        self._refresh_caches(now)
        for queue in entry.leaf.path:
            if not queue.quota[0]:
                continue
            if queue not in self._passed_over:
                may_reserve = pending.suspended & pending.allowed & pending.waits & ~pending.nominated
                starving = may_reserve & pending.starving(now)
                self._passed_over[queue] = passed_over(queue, self._accounts, pending, starving)
            room = queue.quota[0] - queue.total[0].use - amounts[0]
            for suspended in self._passed_over[queue]:
                is_in_the_way = suspended.requested[0] > room and must_leave_room(entry, amounts, suspended)
                if is_in_the_way and (reservation := self._backfill.reservation_if_quota_allows(suspended, now)):
                    from_now = reservation._replace(kind="quota", starts_at=now, start_known=False)
                    return Blocker(queue.guaranteed[0], from_now)
        return None

    def check_for_max(self, entry: GrantAccount, amounts: list[int]) -> Blocker | None:
        """Return a blocker if a job that cannot be stopped would take quota that a service needs at its max.

        This holds for a planned job too, since other work may have taken quota after the plan was made.
        """
        if entry.grant.promised or not self._future.held_for_max(entry.grant):
            return None
        shortage = self._future.short_of_quota(entry, amounts)
        return Blocker(*shortage) if shortage and shortage[1].kind == "max" else None

    def against(self, entry: GrantAccount, now: float) -> Reservation | None:
        """Return an earlier grant's or a service's reservation of quota that this grant would otherwise have room in.

        The grant cannot start then, wherever there is room. So it neither reserves room nor has others stopped.
        """
        if entry.limits and (for_max := self.check_for_max(entry, list(entry.requested))):
            return for_max.reservation
        if entry.over_limit() or (self._future.active and self._future.hosts_of(entry)):
            return None
        if for_suspended := self._check_for_suspended(entry, entry.requested, now):
            return for_suspended.reservation
        if not entry.limits:
            return None
        self._refresh_caches(now)
        if entry not in self._against:
            blocker = self.check(entry, list(entry.requested), now)
            reservation = blocker.reservation if blocker else None
            self._against[entry] = reservation if reservation and reservation.kind == "pending" else None
        return self._against[entry]

    def first_under_limits(self, counters: list[QuotaCounter], now: float, entry: GrantAccount) -> GrantAccount | None:
        """Return the first pending grant in fair order that competes with `entry` under one of these limits.

        That may be `entry` itself, if it is pending. A grant is skipped if it is blocked by a limit that `entry` does
        not share, since holding `entry` back would not help it. So is a would-be borrower, if `entry` is inside its
        quota.
        """
        pending = self._pending
        own_row = pending.rows.get(entry.grant.id)
        mask = pending.allowed & pending.waits & ~(pending.nominated | pending.planned)
        mask &= pending.charged_to_any(counters)
        mask &= pending.within_user_limits() | pending.same_user_key(entry)
        while True:
            if own_row is not None:
                mask[own_row] = True
            first = self._first(mask, now)
            if first is None or first is entry:
                return first
            other_limits = (counter for counter in first.limits if counter not in entry.counters)
            admitted = all(first.requested[counter.scope] <= counter.room() for counter in other_limits)
            if admitted and not passes_reservation_of(entry, first):
                return first
            # The same holds for every grant with the same quota key that is at least as large.
            row = pending.rows[first.grant.id]
            alike = (pending.quota_key == pending.quota_key[row]) & (pending.charge >= pending.charge[row])
            if admitted:  # Queues without limits of their own share a quota key, but not their quotas.
                alike &= pending.leaf == pending.leaf[row]
            mask &= ~alike

    def reservation_under_limits(self, entry: GrantAccount, now: float) -> Reservation | None:
        """Return the grant's backfill reservation, postponed until its limits will let it start.

        If time limits do not say when that will be, only a starving grant gets a reservation.
        """
        admitted_at = max([now, *(self._admitted_at(entry, counter, now) for counter in entry.limits)])
        if admitted_at == inf and not self._backfill.is_starving(entry, now):
            return None
        reservation = self._backfill.reservation_if_quota_allows(entry, now)
        if reservation is None:
            return None
        if admitted_at == inf:
            return reservation._replace(start_known=False)
        return reservation._replace(starts_at=max(admitted_at, reservation.starts_at))

    def _admitted_at(self, entry: GrantAccount, counter: QuotaCounter, now: float) -> float:
        """Return when enough work will have ended for the grant to fit under this limit, or infinity if unknown."""
        requested = entry.requested[counter.scope]
        missing = requested - (counter.limit - counter.use)
        if not requested or missing <= 0:
            return now
        for end, amount in sorted(self._releases(counter, now)):
            missing -= amount
            if missing <= 0:
                return end
        return inf

    def _releases(self, counter: QuotaCounter, now: float) -> list[tuple[float, int]]:
        """Return, for each placed grant that counts against the limit, its latest end and the amount that it frees.

        The end is unknown while one of the grant's hosts is down, since that host confirms no exit.
        """
        accounts = self._accounts
        releases = []
        for grant_id in {*accounts.state.owners.values(), *accounts.nominated}:
            entry = accounts.entries[grant_id]
            if counter in entry.counters:
                grant = entry.grant
                end = now + entry.max_hold if grant.promised else grant.frees_at(now)
                confirms = all(accounts.state.hosts[slot.host].up for slot in grant.slots if slot.holds_resources)
                releases.append((end if confirms else inf, entry.use[counter.scope]))
        return releases
