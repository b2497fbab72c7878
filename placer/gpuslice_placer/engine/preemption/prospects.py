"""The tests, in arrays, of which pending grants a search for room might help. A cycle tries no others."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

import numpy as np

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.preemption.candidates import CandidateIndex
from gpuslice_placer.engine.preemption.clearable import ClearableGpus
from gpuslice_placer.engine.preemption.deferrals import MIN_REVIEW_S, next_review, searches_are_costly
from gpuslice_placer.engine.preemption.eligibility import Eligibility
from gpuslice_placer.engine.preemption.policies import reclaimable_by_queue
from gpuslice_placer.engine.preemption.resume_prospects import search_times
from gpuslice_placer.engine.queues.capacity import SLACK
from gpuslice_placer.engine.queues.guarantee import borrowers_by_queue, unused_quota_by_queue
from gpuslice_placer.engine.queues.tree import UNBOUNDED


class Prospects(NamedTuple):
    """Masks over the `PendingIndex` of the grants that a search might help. They mark too many, never too few."""

    evictions: Array  # By reclaiming or preempting.
    moves: Array  # By consolidating.


class ProspectFinder:
    """Marks the pending grants that are worth a search. Its masks are over the `PendingIndex`."""

    def __init__(
        self,
        admission: Admission,
        candidates: CandidateIndex,
        eligibility: Eligibility,
        wake_by: Callable[[float], None],
    ) -> None:
        """`wake_by` is told when a grant that is skipped now will be worth a search."""
        self._admission = admission
        self._accounts = admission.accounts
        self._candidates = candidates
        self._eligibility = eligibility
        self._wake_by = wake_by
        self._clearable = ClearableGpus(admission.accounts.state, by_preempting=True)
        self._clearable_if_idle = ClearableGpus(admission.accounts.state, by_preempting=False)

    def may_displace(self) -> Array | None:
        """Mark the pending grants that might fit in place of idle ones, or return None if no grant is idle."""
        pending = self._admission.pending
        if not self._accounts.idle:
            return None
        mask = pending.within_limits() & ~(pending.nominated | pending.left_out)
        mask &= pending.charge <= self._eligibility.free_soon() + SLACK
        if most_needed := int(pending.whole_gpus[mask].max(initial=0)):
            mask &= pending.whole_gpus <= self._clearable_if_idle.most_on_one_host(enough=most_needed)
        return np.asarray(mask)

    def due(self, now: float) -> Prospects | None:
        """Mark the grants for which `Preemptor.find_plan` is worth calling now. Return None if nothing may be evicted.

        That is `at_any_time` less the moves that `put_off_moves` has put off, and less the suspended grants for which
        it is too early.
        """
        prospects = self.at_any_time(now)
        pending = self._admission.pending
        if prospects is None or not pending.suspended.any():
            return prospects
        put_off = prospects.moves & (pending.moves_retry_at > now)
        self._wake_by(float(pending.moves_retry_at[put_off].min(initial=inf)))
        prospects.moves[put_off] = False
        rows = np.flatnonzero((prospects.evictions | prospects.moves) & pending.suspended)
        if len(rows):
            times = search_times(self._admission, self._candidates, rows, prospects.moves, now)
            too_early = times > now
            # Times are rounded up to the second, so that one cycle serves all the grants that fall due in it.
            self._wake_by(float(np.ceil(times[too_early].min(initial=inf))))
            prospects.evictions[rows[too_early]] = prospects.moves[rows[too_early]] = False
        return prospects

    def put_off_moves(self, mask: Array, now: float) -> None:
        """Leave moves out of the marked grants' searches for a while, since a search with moves has just failed.

        That is only done while suspended grants wait. They reserve the GPUs that come free for them, so the fleet
        often seems to have room for moves and seldom has.
        """
        pending = self._admission.pending
        if searches_are_costly(self._candidates) and pending.suspended.any():
            mask = mask & (pending.moves_retry_at <= now)
            retry_at = next_review(pending.since[mask], now)
            # Times are rounded up, so that one cycle serves many grants.
            pending.moves_retry_at[mask] = np.ceil(retry_at / MIN_REVIEW_S) * MIN_REVIEW_S

    def at_any_time(self, now: float) -> Prospects | None:
        """Mark the grants for which a search might find victims, even if it would then put their stop off."""
        pending, candidates = self._admission.pending, self._candidates
        if not candidates.sync():
            return None
        unprotected = self._eligibility.without_recent_preemptors(candidates.alive)
        lowest = candidates.lowest_priorities(unprotected)
        evictions = pending.priority > lowest.take(pending.queue)
        for scope in self._scopes_above_share(lowest < UNBOUNDED, now):
            evictions |= pending.charge <= reclaimable_by_queue(self._accounts.table, scope).take(pending.queue)
        table = self._accounts.table
        with_candidates = candidates.queue[candidates.alive]
        if len(self._accounts.tree.queues) > 1 and borrowers_by_queue(table).take(with_candidates).any():
            evictions |= pending.charge <= unused_quota_by_queue(table).take(pending.queue)
        if self._admission.future.protected_services:
            evictions |= pending.replica
        may_preempt = pending.allowed & pending.waits & ~pending.nominated
        # A cordoned host counts for what runs on it. Each suspension there thus changes the fleet's capacity, which
        # ends the protection of recent preemptors, so two grants could suspend each other for ever.
        may_preempt &= ~pending.suspended_on_closed_hosts()
        # Moves free neither capacity nor quota in total, so there must be enough of both already.
        moves = may_preempt & (pending.charge <= self._eligibility.free_soon() + SLACK)
        if moves.any() and (candidates.movable & unprotected).any():
            moves &= pending.within_limits()
        else:
            moves[:] = False
        evictions &= may_preempt
        if most_needed := int(pending.whole_gpus[evictions | moves].max(initial=0)):
            might_fit = pending.whole_gpus <= self._clearable.most_on_one_host(enough=most_needed)
            return Prospects(evictions & might_fit, moves & might_fit)
        return Prospects(evictions, moves)

    def _scopes_above_share(self, leaves: Array, now: float) -> list[int]:
        """Return the quota scopes in which any of the marked queues uses more than its fair share."""
        tree = self._accounts.tree
        if len(tree.queues) <= 1:
            return []
        self._admission.fair_share.update(now)
        table = self._accounts.table
        above_share = (table.use > table.share + SLACK) & leaves
        return [scope for scope, queues in enumerate(above_share) if queues.any()]
