"""Admission: whether a pending grant may start on free capacity now."""

import numpy as np

from gpuslice_placer.engine.admission.backfill import BackfillPlanner
from gpuslice_placer.engine.admission.blocker import Blocker
from gpuslice_placer.engine.admission.own_gpu import is_on_gpu
from gpuslice_placer.engine.admission.pending import PendingIndex
from gpuslice_placer.engine.admission.reserved_quota import ReservedQuota
from gpuslice_placer.engine.admission.starvation import yields_to_deadlines
from gpuslice_placer.engine.admission.tournament import Tournament
from gpuslice_placer.engine.cluster.host_bits import bits_of
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.placement.exact_search import Budget, GangAssignment
from gpuslice_placer.engine.placement.gpu_models import flaws
from gpuslice_placer.engine.placement.solver import PlacementSolver
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.fair_share import FairShare
from gpuslice_placer.engine.queues.future import FutureReservations
from gpuslice_placer.engine.queues.guarantee import may_be_inside_quota, passes_reservation_of
from gpuslice_placer.engine.queues.reservation import Reservation, book_reservations, is_leaving, nominations
from gpuslice_placer.engine.queues.transaction import QuotaTransaction, amounts_of, place_within_limits

_MAX_RESERVATIONS = 16  # One decision looks at no more pending grants than this for reservations.


class Admission:
    """Applies the limits, fair order and reservations to pending grants.

    The scheduler and the explanations both ask `try_place`, so a stated reason cannot differ from the decision.
    """

    def __init__(
        self, accounts: Accounts, pending: PendingIndex, solver: PlacementSolver, future: FutureReservations
    ) -> None:
        self.accounts = accounts
        self.pending = pending
        self.solver = solver
        self.future = future
        self.fair_share = FairShare(accounts, future)
        self._tournament = Tournament(pending, accounts.table)
        self.backfill = BackfillPlanner(accounts, solver, future)
        self.reserved_quota = ReservedQuota(accounts, pending, future, self.backfill, self.first, self.inputs)
        # The caches of `reservations`. They are valid while `_cache_key` is current.
        self._cache_key: object = None
        self._may_reserve: Array = np.zeros(0, bool)
        self._may_reserve_own_gpu: Array = np.zeros(0, bool)
        self._starving: Array = np.zeros(0, bool)
        self._first_by_mask: dict[bytes, GrantAccount | None] = {}
        self._reservation_of: dict[GrantAccount, Reservation | None] = {}

    def inputs(self, now: float) -> object:
        """Return a value that changes whenever an answer might: with the accounts, the fleet or the fair order."""
        accounts = self.accounts
        future = self.future.version, accounts.booked.version
        return accounts.version, accounts.state.version, future, self.pending.turns_version, now

    # Fair order.

    def first(self, mask: Array, now: float) -> GrantAccount | None:
        """Return the first of the marked grants in fair order."""
        self.accounts.state.steps.count()
        entries = self.pending.entries
        heads = self.pending.head_rows(mask.nonzero()[0])
        if len(heads) < 2:
            return entries[heads[0]] if len(heads) else None
        self.fair_share.update(now)
        return entries[self._tournament.first(heads, now)]

    # Placement.

    def try_place(self, entry: GrantAccount, now: float, budget: Budget | None = None) -> GangAssignment | Blocker:
        """Return where the grant may start now, or what blocks it. Nothing is allocated.

        If the day plan or a curve has reserved hosts for the grant, those are tried first. A planned job goes nowhere
        else. A replica does, unless work on its hosts is ending and so is about to make room.
        """
        own_hosts = self.future.hosts_of(entry) if self.future.active else None
        if own_hosts:
            found = self._try_place(entry, now, budget, self.accounts.state.host_index.mask_of(own_hosts))
            if not isinstance(found, Blocker) or entry.planned or self._has_ending_slot(own_hosts):
                return found
        return self._try_place(entry, now, budget, None)

    def _has_ending_slot(self, names: set[str]) -> bool:
        state, hosts = self.accounts.state, self.accounts.state.hosts
        return any(is_leaving(state, slot) for name in names & hosts.keys() for slot in hosts[name].slots.values())

    def _try_place(
        self, entry: GrantAccount, now: float, budget: Budget | None, own_hosts: Array | None
    ) -> GangAssignment | Blocker:
        """Check room and limits, then reserved quota, then reserved capacity. `own_hosts` restricts the placement."""
        accounts = self.accounts
        with QuotaTransaction(accounts) as transaction:
            if entry.grant.promised:  # Its nomination is charged already, and must not count twice.
                transaction.charge(entry, (-amount for amount in entry.nominated))
            plan = place_within_limits(accounts, self.solver, entry, budget, own_hosts)
            if not isinstance(plan, list):
                return Blocker(counter=plan)
            nothing_is_reserved = len(self.pending) == 1 and not (accounts.state.nominations or self.future.active)
            if nothing_is_reserved:
                return plan
            if not entry.grant.promised and own_hosts is None:  # Otherwise quota is set aside for this very grant.
                blocker = self.reserved_quota.check(entry, amounts_of(accounts, plan), now)
                if blocker:
                    return blocker
            elif blocker := self.reserved_quota.check_for_max(entry, amounts_of(accounts, plan)):
                return blocker
            return self._place_beside_reservations(entry, plan, now, budget, own_hosts)

    def _place_beside_reservations(
        self, entry: GrantAccount, plan: GangAssignment, now: float, budget: Budget | None, own_hosts: Array | None
    ) -> GangAssignment | Blocker:
        """Return a placement that delays no reservation. `plan` is the best placement without regard to them.

        The choices are, in order: `plan`, if nothing is reserved on its hosts; a placement that leaves all reserved
        capacity alone; and `plan` after all, if the reservations on its hosts could be met elsewhere in time.
        """
        accounts = self.accounts
        reservations = self._reservations_where_it_fits(entry, now, on_own_hosts=own_hosts is not None)
        hosts = {choice.host.name for choice in plan}
        on_same_hosts = [each for each in reservations if any(slot.host in hosts for slot in each.slots)]
        if not on_same_hosts:
            return plan
        with QuotaTransaction(accounts) as transaction:
            book_reservations(transaction, accounts.state, reservations)
            beside = place_within_limits(accounts, self.solver, entry, budget, own_hosts)
        if not isinstance(beside, list):
            return self.check_delay(entry, plan, on_same_hosts, now) or plan
        # A gang keeps its different GPUs and its one model, if the reservations there could be met elsewhere in time.
        plan_is_better = flaws(entry.demand, plan) < flaws(entry.demand, beside)
        if plan_is_better and not self.check_delay(entry, plan, on_same_hosts, now):
            return plan
        return beside

    def _reservations_where_it_fits(self, entry: GrantAccount, now: float, *, on_own_hosts: bool) -> list[Reservation]:
        """Return the nominations and reservations that the grant must respect on hosts with room for a member."""
        state = self.accounts.state
        has_room = np.logical_or.reduce([self.solver.ranker.fitting(need) for need in entry.demand.counts])
        if entry.grant.replica and on_own_hosts:
            reserved = []  # A replica that takes up its curve's reservation yields only to nominations.
        else:
            reserved = self.reservations_against(entry, bits_of(has_room), now)
        nominated_hosts = [name for name in state.nominations if has_room[state.host_index.rows[name]]]
        return nominations(state, now, nominated_hosts, entry.grant) + reserved

    def check_delay(
        self, entry: GrantAccount, plan: GangAssignment, reservations: list[Reservation], now: float
    ) -> Blocker | None:
        """Return a blocker with the first of the reservations that starting the grant as in `plan` would delay."""
        curves = []
        for reservation in reservations:
            if reservation.kind in ("curve", "max"):
                curves.append(reservation)
                continue
            if reservation.grant.suspension:  # It reserves one GPU and nothing else, and can be met nowhere else.
                if any(is_on_gpu(reservation.slots[0], device.gpu) for choice in plan for device in choice.devices):
                    return Blocker(reservation=reservation)
                continue
            # Only a backfill reservation with a known start can be moved to other capacity.
            movable = reservation.kind == "pending" and reservation.start_known and not reservation.grant.promised
            if not (movable and self.backfill.survives(reservation, entry, plan, now)):
                return Blocker(reservation=reservation)
        if not curves or self.future.survives(entry, plan):
            return None
        # The curves are tested all together. For the explanation, name one that has reserved one of the plan's GPUs.
        gpus = {device.gpu for choice in plan for device in choice.devices}
        for reservation in curves:
            if any(device.gpu in gpus for slot in reservation.slots for device in slot.devices):
                return Blocker(reservation=reservation)
        return Blocker(reservation=curves[0])

    # Reserved capacity.

    def reservations_against(self, entry: GrantAccount, hosts: int, now: float) -> list[Reservation]:
        """Return the reservations that the grant must respect on any of these hosts, which are given as bits.

        They are those of grants that come before it in fair order, of curves, and of planned jobs. A reservation that
        starts only after the grant's time limit has passed is left out.
        """
        found = self.reservations(hosts, now, before=entry)
        if found and any(queue.model_quotas for queue in entry.leaf.path):
            found = [each for each in found if not self._passes_by_model_quota(entry, each)]
        replica = entry.grant.replica
        if replica and replica.service in self.future.protected_services:
            # Jobs only have this service's room while it does not need it, so a waiting job cannot hold that room.
            found = [each for each in found if each.grant.replica]
        if entry.planned:  # The day plan leaves room only for starving grants.
            entries = self.accounts.entries
            found = [each for each in found if self.backfill.is_starving(entries[each.grant.id], now)]
            if entry.grant.deadline is not None:
                found = [each for each in found if not yields_to_deadlines(each.grant, now)]
        if self.future.active:
            future = self.future.against(entry, starving=self.backfill.is_starving(entry, now))
            rows = self.accounts.state.host_index.rows
            found += [each for each in future if any(hosts >> rows[slot.host] & 1 for slot in each.slots)]
        return [each for each in found if now + entry.max_hold > each.starts_at]

    def _passes_by_model_quota(self, entry: GrantAccount, reservation: Reservation) -> bool:
        """Whether the grant would be inside a model's quota on the reserved GPUs, and their waiter would borrow.

        A grant that takes any model is charged for none until it is placed. A gang might then get several models.
        """
        if len(entry.demand.members) > 1 or entry.grant.promised or entry.grant.suspension:
            return False
        accounts = self.accounts
        by_slot = [
            accounts.capacity.amounts(accounts.state.hosts[each.host], each.devices) for each in reservation.slots
        ]
        reserved = [sum(in_scope) for in_scope in zip(*by_slot, strict=True)]
        # The grant would be charged in full to each scope that covers all the reserved GPUs, and to no other.
        amounts = [entry.requested[0] if 0 < amount == reserved[0] else 0 for amount in reserved]
        return bool(reserved[0]) and passes_reservation_of(entry, accounts.entries[reservation.grant.id], amounts)

    def reservations(
        self, hosts: int, now: float, before: GrantAccount | None = None, among: Array | None = None
    ) -> list[Reservation]:
        """Return the reservations of pending and suspended grants for these hosts, which are given as bits.

        With `before`, they are only those of the grants that come before that one in fair order. Would-be borrowers
        reserve nothing against it if it is inside its quota. With `among`, only the marked grants are considered.
        """
        if not self.pending:
            return []
        self._refresh_caches(now)
        found = self._backfill_reservations(hosts, now, before, among)
        if not self._may_reserve_own_gpu.any():
            return found
        suspended = self._may_reserve_own_gpu & self.pending.could_use(hosts)
        rows = np.flatnonzero(suspended if among is None else suspended & among)
        if before and len(rows):
            rows = self._not_passed_by(before, self._ahead_of(before, rows, now))
        entries = [self.pending.entries[row] for row in rows.tolist()]
        found = found + [each for entry in entries if (each := self._own_gpu_reservation(entry, found, now))]
        if before and found and (before.grant.suspension or any(each.grant.suspension for each in found)):
            led = self._hosts_led_by(before, {slot.host for each in found for slot in each.slots}, now)
            found = [each for each in found if led.isdisjoint(slot.host for slot in each.slots)]
        return found

    def _hosts_led_by(self, entry: GrantAccount, hosts: set[str], now: float) -> set[str]:
        """Return those of the hosts on which the grant is the first that holds a reservation. It yields to none there.

        Fair order is not transitive, since a queue's standing depends on the size of its request. Compared only in
        pairs, three grants could each wait for the next for ever.
        """
        pending, rows = self.pending, self.accounts.state.host_index.rows
        row = pending.rows[entry.grant.id]
        if not (self._may_reserve[row] or self._may_reserve_own_gpu[row]):
            return set()
        own = self._cached_reservation(entry, now)
        led = set()
        for name in hosts.intersection(slot.host for slot in own.slots) if own else ():
            holders = np.zeros(len(pending.alive), bool)
            for each in self.reservations(1 << rows[name], now):
                holders[pending.rows[each.grant.id]] = any(slot.host == name for slot in each.slots)
            if holders[row] and self._cached_first(holders, now) is entry:
                led.add(name)
        return led

    def _cached_reservation(self, entry: GrantAccount, now: float) -> Reservation | None:
        """Return the grant's reservation, or None if it has none or if the quota that it needs is another's."""
        if entry not in self._reservation_of:
            held_back = self.reserved_quota.against(entry, now)
            self._reservation_of[entry] = None if held_back else self.backfill.reservation_if_quota_allows(entry, now)
        return self._reservation_of[entry]

    def _ahead_of(self, entry: GrantAccount, suspended: Array, now: float) -> Array:
        """Return those of the suspended grants' rows that come before `entry` in fair order."""
        pending = self.pending
        self.accounts.state.steps.count()
        row = pending.rows[entry.grant.id]
        ahead = np.zeros(len(suspended), bool)
        same_queue = pending.leaf.take(suspended) == pending.leaf[row]
        if same_queue.any():
            ahead[same_queue] = pending.before_in_its_queue(row, suspended[same_queue])
        if not same_queue.all():
            self.fair_share.update(now)
            ahead[~same_queue] = self._tournament.suspended_before(row, suspended[~same_queue], now)
        return suspended.compress(ahead)

    def _not_passed_by(self, entry: GrantAccount, rows: Array) -> Array:
        """Return the rows without those whose reservations the grant passes because it is inside its quota."""
        if not (entry.grant.promised or may_be_inside_quota(entry)):
            return rows
        others = [self.pending.entries[row] for row in rows.tolist()]
        kinds = {(other.leaf, other.requested): other for other in others}
        passes = {kind: passes_reservation_of(entry, other) for kind, other in kinds.items()}
        return rows.compress([not passes[other.leaf, other.requested] for other in others])

    def _own_gpu_reservation(self, entry: GrantAccount, others: list[Reservation], now: float) -> Reservation | None:
        """Return a suspended grant's reservation. `others` are the backfill reservations of pending grants.

        A grant that fits now, and is held back by another's reservation, leaves its GPU to backfill until that begins.
        """
        own = self._cached_reservation(entry, now)
        if own is None or own.leaving or not own.start_known:
            return own
        uuid = entry.demand.members[0].need.resumes_on
        if self.future.active:
            others = others + self.future.against(entry, starving=True)
        for other in others:
            is_on_its_gpu = any(is_on_gpu(slot, uuid) for slot in other.slots)
            if not (is_on_its_gpu and own.starts_at < other.starts_at < now + entry.max_hold):
                continue
            row = np.array([self.pending.rows[entry.grant.id]])
            if other.kind != "pending" or not len(self._ahead_of(self.accounts.entries[other.grant.id], row, now)):
                return own._replace(starts_at=other.starts_at, start_known=False)
        return own

    def _backfill_reservations(
        self, hosts: int, now: float, before: GrantAccount | None, among: Array | None
    ) -> list[Reservation]:
        """Return the reservations of the grants that have yet to start. The arguments are those of `reservations`.

        The first grant in fair order that could use any of the hosts gets a reservation. Every host that it could use
        is then spoken for, and the search goes on with the other hosts. It ends on reaching the grant `before`.
        """
        pending = self.pending
        found: list[Reservation] = []
        starving = self._starving
        eligible = self._may_reserve.copy()
        if among is not None:
            eligible &= among
        for _ in range(_MAX_RESERVATIONS):
            if not (hosts and eligible.any()):
                break
            if before:
                eligible[pending.rows[before.grant.id]] = True
            first = self._cached_first(eligible & pending.could_use(hosts), now)
            if first is None or first is before:
                break
            row = pending.rows[first.grant.id]
            if before and passes_reservation_of(before, first):
                eligible &= (pending.leaf != pending.leaf[row]) | (pending.charge < pending.charge[row])
                continue
            if held := self.reserved_quota.against(first, now):
                alike = pending.later_in_its_queue(row) if held.kind == "quota" else pending.same_limits(row)
                eligible &= ~(alike & pending.no_smaller(row))
                eligible[row] = False
                continue
            if reservation := self._cached_reservation(first, now):
                found.append(reservation)
                hosts &= ~pending.usable_hosts(row)
            elif starving[row] or self.accounts.booked.closed_to(first.grant):
                eligible &= ~pending.no_smaller(row)  # Nothing can be reserved for it, nor for a larger one.
            else:
                eligible &= starving  # The first grant's start is unknown, so only starving ones may reserve after it.
        return found

    def _refresh_caches(self, now: float) -> None:
        """Work out again which grants may reserve, and forget cached answers, if anything has changed."""
        pending, accounts = self.pending, self.accounts
        key = self.inputs(now), len(pending.alive)
        if key == self._cache_key:
            return
        self._cache_key = key
        self._starving = pending.starving(now)
        self._may_reserve = pending.within_limits() & pending.waits & ~(pending.nominated | pending.planned)
        self._may_reserve_own_gpu = self._may_reserve & pending.suspended
        self._may_reserve &= ~pending.suspended
        any_end_is_known = accounts.timed_grants or accounts.leaving or self.future.has_expected_ends
        if not any_end_is_known:
            self._may_reserve &= self._starving
        self._first_by_mask = {}
        self._reservation_of = {}

    def _cached_first(self, mask: Array, now: float) -> GrantAccount | None:
        key = mask.tobytes()
        if key not in self._first_by_mask:
            self._first_by_mask[key] = self.first(mask, now)
        return self._first_by_mask[key]
