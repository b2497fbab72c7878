"""The pending grants that are still worth trying in one scheduling cycle."""

from math import inf
from typing import NamedTuple

import numpy as np

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.admission.blocker import Blocker
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.model.demand import BILLION
from gpuslice_placer.engine.preemption.prospects import ProspectFinder, Prospects
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.guarantee import unused_quota, unused_quota_by_queue
from gpuslice_placer.engine.queues.reservation import Reservation

_MIN_FAILURES = 2  # Most cycles end after one failure, and need not look at every host.


class Candidate(NamedTuple):
    """A pending grant, and what is worth trying for it."""

    entry: GrantAccount
    row: int  # Its row in the `PendingIndex`.
    may_start: bool  # It might fit on free capacity.
    may_displace: bool  # It might fit in place of idle grants.
    may_preempt: bool  # A search for victims might succeed.
    may_move: bool  # That search should include moving other grants.


class _Masks(NamedTuple):
    """The masks that hold until the next start or preemption."""

    fits_freed_host: Array  # The grant might fit on a host where capacity was freed since the last cycle.
    startable: Array
    may_displace: Array | None
    prospects: Prospects | None


class Candidates:
    """Hands out pending grants in fair order, and skips those that are sure to fail.

    A failure also rules out the larger requests of the same shape: if 2 GPUs do not fit, then 4 GPUs under the same
    constraints do not either. So a cycle costs about one attempt for each shape, however many grants are pending.
    Where the cause of the failure is a quota or a reservation, only grants to which that cause applies are ruled out.

    Every mask has one element for each row of the `PendingIndex`.
    """

    def __init__(self, admission: Admission, finder: ProspectFinder, now: float) -> None:
        """Take over, and reset, the state's set of hosts on which capacity has been freed."""
        self._admission = admission
        self._finder = finder
        self._pending = admission.pending
        self._now = now
        state = admission.accounts.state
        self._host_count = len(state.hosts)
        self._freed_hosts = self._pending.host_set(state.freed_hosts)
        state.freed_hosts = set()
        self._untried = self._pending.alive.copy()  # No failure has ruled out a start on free capacity.
        self._idle_untried = self._pending.alive.copy()  # No failure has ruled out displacing idle grants.
        self._moves_untried = self._pending.alive.copy()  # No failure has ruled out moving others.
        self._no_room = np.zeros(len(self._pending.alive), bool)  # A start failed for lack of capacity alone.
        self._masks: _Masks | None = None
        self._failures = 0  # The starts that have failed for lack of capacity since every host was last looked at.

    def next(self, *, preemption: bool) -> Candidate | None:
        """Return the first candidate in fair order, or None. The caller must report what became of it.

        With `preemption` off, only grants that might start on free or idle capacity are candidates. When no candidate
        is left, the grants that found no room are flagged as unschedulable, so that later cycles skip them too.
        """
        pending = self._pending
        if not pending:
            return None
        if self._masks is None:
            self._masks = self._compute_masks(preemption=preemption)
        prospects = self._masks.prospects if preemption else None
        may_start = self._masks.startable & self._untried
        worth_trying = may_start
        may_displace = None if self._masks.may_displace is None else self._masks.may_displace & self._idle_untried
        if may_displace is not None:
            worth_trying = worth_trying | may_displace
        if prospects:
            may_move = prospects.moves & self._moves_untried
            may_preempt = (prospects.evictions | may_move) & ~pending.preemption_failed
            worth_trying = worth_trying | may_preempt
        entry = self._admission.first(worth_trying, self._now)
        if entry is None:
            pending.unschedulable[:] = self._no_room | (pending.unschedulable & ~self._masks.fits_freed_host)
            return None
        row = pending.rows[entry.grant.id]
        displaces = may_displace is not None and bool(may_displace[row])
        if not prospects:
            return Candidate(entry, row, bool(may_start[row]), displaces, may_preempt=False, may_move=False)
        return Candidate(entry, row, bool(may_start[row]), displaces, bool(may_preempt[row]), bool(may_move[row]))

    def invalidate(self) -> None:
        """Take note that a grant has started or preempted, which changes what the others can do."""
        self._masks = None

    def failed_to_fit(self, candidate: Candidate, blocker: Blocker) -> None:
        """Rule out a start for the candidate, and for every grant that the same blocker would stop."""
        ruled_out = self._stopped_by(candidate, blocker)
        self._untried &= ~ruled_out
        self._untried[candidate.row] = False
        if blocker == Blocker():
            self._no_room |= ruled_out
            self._rule_out_the_too_large()

    def failed_to_displace(self, candidate: Candidate, blocker: Blocker) -> None:
        """Rule out the room of idle grants for the candidate, and for every grant that the same blocker would stop."""
        if not candidate.entry.grant.replica:  # A replica is tried only where its service has runners.
            self._idle_untried &= ~self._stopped_by(candidate, blocker)
        else:
            self._idle_untried &= ~self._pending.mask_of(self._pending_peers(candidate.entry))
        self._idle_untried[candidate.row] = False

    def _pending_peers(self, entry: GrantAccount) -> list[GrantAccount]:
        """Return the accounts of the pending replicas that have this one's service, revision and size."""
        accounts, replica = self._admission.accounts, entry.grant.replica
        assert replica
        ids = accounts.state.replicas[replica.service].keys() & self._pending.rows.keys()
        return [accounts.entries[key] for key in ids if accounts.entries[key].demand == entry.demand]

    def _stopped_by(self, candidate: Candidate, blocker: Blocker) -> Array:
        """Mark the grants that are sure to meet the blocker that the candidate has met."""
        pending, entry, row = self._pending, candidate.entry, candidate.row
        stopped = pending.no_smaller(row)
        if self._admission.future.hosts_of(entry):
            stopped[:] = False  # It may have been tried only on its reserved hosts, which says nothing of others.
        if blocker.counter:
            stopped &= pending.same_limits(row)
        if blocker.reservation:
            stopped &= self._blocked_alike(entry, blocker.reservation)
        return stopped

    def _rule_out_the_too_large(self) -> None:
        """Rule out the grants for which no host has room, once the failures have cost as much as looking would.

        Shares of different users or queues differ in shape, so each of them would otherwise have to fail by itself.
        """
        pending = self._pending
        self._failures += 1
        if self._failures < _MIN_FAILURES or self._failures * pending.steps_to_choose < self._host_count:
            return
        self._failures = 0
        too_large = pending.alive & ~pending.might_fit_anywhere()
        self._no_room |= too_large
        self._untried &= ~too_large

    def failed_to_preempt(self, candidate: Candidate, reservations: list[Reservation]) -> None:
        """Rule out preemption for the candidate, and for every grant whose search would fail too.

        `reservations` are those that the search had to respect. A grant that ends before one of them starts is free of
        that one, and so is not ruled out.
        """
        pending, entry, row = self._pending, candidate.entry, candidate.row
        last_start = max([reservation.starts_at for reservation in reservations], default=-inf)
        ruled_out = pending.no_smaller(row) & (self._now + pending.max_hold > last_start)
        largest_charge = entry.demand.gpus * BILLION
        if any(counter.room(soon=True) < largest_charge for counter in entry.limits):
            ruled_out &= pending.same_limits(row)  # A quota or limit may have been the cause.
        ruled_out &= self._bound_alike(entry)
        if candidate.may_move and not entry.planned:
            self._moves_untried &= ~ruled_out  # What may be moved depends on neither queue nor priority.
            ruled_out[row] = True
            self._finder.put_off_moves(ruled_out, self._now)
        ruled_out &= (pending.planned == entry.planned) & (pending.replica == pending.replica[row])
        ruled_out &= (pending.leaf == pending.leaf[row]) & (pending.priority <= pending.priority[row])
        ruled_out &= ~self._with_more_victims(entry)
        ruled_out[row] = True
        pending.preemption_failed[:] |= ruled_out

    def deferred(self, candidate: Candidate) -> None:
        """Rule out preemption for a candidate that has not waited long enough, and for its equals that came later."""
        pending, row = self._pending, candidate.row
        ruled_out = pending.no_smaller(row) & (pending.charge == pending.charge[row])
        ruled_out &= (pending.leaf == pending.leaf[row]) & (pending.priority <= pending.priority[row])
        ruled_out &= (pending.since >= pending.since[row]) & (pending.planned == candidate.entry.planned)
        ruled_out &= self._bound_alike(candidate.entry) & ~self._with_more_victims(candidate.entry)
        ruled_out[row] = True
        pending.preemption_failed[:] |= ruled_out

    def behind_reserved_quota(self, candidate: Candidate, reservation: Reservation) -> None:
        """Rule out preemption for the candidate, and for every grant that the same reserved quota holds back."""
        pending, row = self._pending, candidate.row
        ruled_out = pending.no_smaller(row) & pending.same_limits(row) & (pending.priority <= pending.priority[row])
        ruled_out &= self._blocked_alike(candidate.entry, reservation)
        ruled_out[row] = True
        pending.preemption_failed[:] |= ruled_out

    def _compute_masks(self, *, preemption: bool) -> _Masks:
        pending = self._pending
        fits_freed_host = pending.might_fit(self._freed_hosts)
        startable = pending.within_limits() & (fits_freed_host | ~pending.unschedulable) & ~pending.left_out
        prospects = self._finder.due(self._now) if preemption else None
        return _Masks(fits_freed_host, startable, self._finder.may_displace(), prospects)

    def _bound_alike(self, entry: GrantAccount) -> Array:
        """Mark the grants that must leave room for the protected services' max, or all grants if `entry` need not."""
        pending = self._pending
        if self._admission.future.held_for_max(entry.grant):
            return np.asarray(~(pending.may_borrow | pending.replica))
        return pending.alive

    def _with_more_victims(self, entry: GrantAccount) -> Array:
        """Mark the grants that may preempt jobs which `entry` may not, as replicas of a protected service."""
        pending, replica = self._pending, entry.grant.replica
        protected = self._admission.future.protected_services
        if not protected or (replica and replica.service in protected):
            return np.zeros_like(pending.alive)
        return pending.replica

    def _blocked_alike(self, entry: GrantAccount, reservation: Reservation) -> Array:
        """Mark the grants that must respect the reservation just as `entry` had to."""
        pending = self._pending
        blocked: Array = self._now + pending.max_hold > reservation.starts_at
        blocked &= ~(pending.nominated | pending.planned | pending.replica)  # Other rules apply to these.
        blocked &= self._bound_alike(entry)
        if reservation.kind == "quota":
            return np.asarray(blocked & pending.later_in_its_queue(pending.rows[entry.grant.id]))
        if reservation.kind != "pending":
            # A shorter grant may leave a curve other room, and an older one may be starving and pass a planned job.
            blocked &= (pending.max_hold >= entry.max_hold) & (pending.since >= entry.grant.waits_since)
        owner_row = pending.rows.get(reservation.grant.id)
        if owner_row is not None:
            blocked[owner_row] = False
            owner = pending.entries[owner_row]
            may_borrow = any(owner.requested[0] > unused_quota(queue) for queue in owner.leaf.path)
            if may_borrow and not owner.grant.promised:  # Other queues' grants pass it, if inside their quotas.
                unused = unused_quota_by_queue(self._admission.accounts.table).take(pending.queue)
                blocked &= (pending.charge > unused) | (pending.queue == entry.leaf.index)
        return blocked
