"""The actions that are open to a pending grant, and the candidates that each may take."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

import numpy as np

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.admission.starvation import is_starving
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.preemption import wide_work
from gpuslice_placer.engine.preemption.candidates import CandidateIndex
from gpuslice_placer.engine.preemption.consolidation import Vacancies
from gpuslice_placer.engine.preemption.policies import (
    Consolidate,
    EvictAndMove,
    Preempt,
    PreemptionContext,
    Reclaim,
    ReclaimQuota,
    reclaimable,
)
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.capacity import SLACK
from gpuslice_placer.engine.queues.fair_share import below_common_ancestor, is_oversized, is_within_quota
from gpuslice_placer.engine.queues.guarantee import (
    borrowers_by_queue,
    is_borrowing,
    is_guaranteed,
    may_be_inside_quota,
    unused_quota,
)
from gpuslice_placer.engine.queues.reservation import book_reservations, reserved_on_idle_gpus
from gpuslice_placer.engine.queues.transaction import QuotaTransaction
from gpuslice_placer.engine.queues.tree import Queue

_MAX_ROWS_FOR_CHAINS = 12  # With no more movable candidates than this, moved grants may take each other's places.


class Attempt(NamedTuple):
    """One action to try."""

    policy: Preempt
    eligible: Array  # A mask over the `CandidateIndex`. It includes the candidates within their `min_runtime`.
    fleet_wide: bool = False  # Victims may be needed on hosts that the incoming grant will not run on.
    immediate: bool = False  # It reclaims a quota or preempts by priority, so the rule of worth does not apply.
    last_resort: bool = False  # It is tried only if the attempts before it have found no plan.


class Eligibility:
    """Decides which candidates a pending grant may take. Its masks are over the `CandidateIndex`."""

    def __init__(self, admission: Admission, candidates: CandidateIndex, wake_by: Callable[[float], None]) -> None:
        """`wake_by` is told when a candidate that is left out will lose its protection."""
        self._admission = admission
        self._accounts = admission.accounts
        self._candidates = candidates
        self._wake_by = wake_by
        # The ids of grants that have preempted others. So that grants cannot evict each other in a loop, these are
        # protected until work comes or goes, when the scheduler clears the set. `_quota_attempts` has the one
        # exception.
        self.recent_preemptors: set[str] = set()

    def unprotected(self, mask: Array, now: float) -> Array:
        """Return the mask without the candidates that are within their `min_runtime` or have just preempted others."""
        return self.without_recent_preemptors(self.past_min_runtime(mask, now))

    def without_recent_preemptors(self, mask: Array) -> Array:
        """Return the mask without the candidates that have just preempted others."""
        mask = mask.copy()
        for grant_id in self.recent_preemptors:
            mask[self._candidates.rows.get(grant_id, [])] = False
        return mask

    def past_min_runtime(self, mask: Array, now: float) -> Array:
        """Return the mask without the candidates that are within their `min_runtime`.

        It also asks for a cycle at the time at which the first of those `min_runtime`s ends.
        """
        protected_until = self._candidates.protected_until(now)
        too_young = mask & (protected_until > now)
        if too_young.any():
            self._wake_by(float(protected_until[too_young].min()))
        return np.asarray(mask & ~too_young)

    def await_retries(self, mask: Array, now: float) -> None:
        """Ask for a cycle at the time when the first of these candidates whose suspension failed may be tried again."""
        retry_at = self._candidates.retry_at[mask]
        self._wake_by(float(retry_at[retry_at > now].min(initial=inf)))

    def eviction_attempts(self, context: PreemptionContext, now: float) -> list[Attempt]:
        """Return the attempts that have eligible candidates, in order: reclaim, preempt, and both together.

        The order breaks ties. Queues above their fair shares come before those that are only over their quotas. A
        victim that was within its share may go on to reclaim that share, and so cause a second stop.
        """
        lower_priority = self._lower_priority(context.incoming)
        nothing = np.zeros_like(lower_priority)
        attempts = self._reclaim_attempts(context, nothing, now) + self._quota_attempts(context, nothing)
        if lower_priority.any():
            attempts.append(Attempt(Preempt(context), lower_priority, immediate=True))
            attempts += self._reclaim_attempts(context, lower_priority, now)
            attempts += self._quota_attempts(context, lower_priority)
        if self._is_protected_replica(context.incoming):
            # The day plan has given the service's troughs to jobs of any queue, so it may take them back from any.
            jobs = self._candidates.alive & ~self._candidates.replica
            if jobs.any():
                attempts.append(Attempt(Preempt(context), jobs, immediate=True, last_resort=True))
        return attempts

    def _is_protected_replica(self, incoming: GrantAccount) -> bool:
        """Whether the grant may preempt any job. It is not preemptible itself, so that cannot begin a loop."""
        grant = incoming.grant
        protected = self._admission.future.protected_services
        return grant.replica is not None and grant.replica.service in protected and not grant.request.preemptible

    def _lower_priority(self, incoming: GrantAccount) -> Array:
        """Mark the candidates that the incoming grant may preempt in its own queue."""
        candidates = self._candidates
        mask = candidates.in_queues([incoming.leaf]) & (candidates.priority < incoming.grant.request.priority)
        mask = self.without_recent_preemptors(mask)
        if incoming.planned:
            # The day plan has already weighed this job against replicas and against all work with a time limit. So the
            # job preempts only other work, and only if the plan found no room for it.
            left_out = self._admission.future.is_left_out(incoming)
            for row in mask.nonzero()[0].tolist():
                entry = candidates.entries[row]
                mask[row] = left_out and entry.time_limit == inf and not entry.grant.replica
        return mask

    def _reclaim_attempts(self, context: PreemptionContext, own: Array, now: float) -> list[Attempt]:
        """Return an attempt for each quota scope in which the incoming grant may reclaim: all GPUs, a model or a pool.

        `own` marks candidates in its own queue that may be evicted as well, which raises what the queue may reclaim.
        """
        incoming = context.incoming
        own_size = int(self._candidates.size[own].sum())
        attempts = []
        for scope, amount in enumerate(incoming.requested):
            uses_scope = scope == 0 or amount > 0
            if not uses_scope or amount > reclaimable(incoming.leaf, scope) + own_size:
                continue
            policy = Reclaim(context, scope, self._candidates.leaves)
            eligible, over_share = self._reclaim_candidates(incoming, scope, policy.leaves_above_share(), own_size, now)
            if eligible.any():
                for_quota = all(
                    is_guaranteed(incoming.leaf, incoming.requested, leaf) for leaf in self._leaves_of(eligible)
                )
                attempts.append(Attempt(policy, eligible | own, fleet_wide=over_share, immediate=for_quota))
        return attempts

    def _quota_attempts(self, context: PreemptionContext, own: Array) -> list[Attempt]:
        """Return the attempt to reclaim the incoming grant's quota from any borrower, if the grant may be inside it.

        `own` is as in `_reclaim_attempts`. The walk up from the grant's queue is as in `_reclaim_candidates`.

        Having just preempted others does not protect a borrower, unless the incoming grant has done so too. A grant
        thus passes that protection at most once until work comes or goes, which still rules out a loop.
        """
        incoming, candidates = context.incoming, self._candidates
        eligible = np.zeros_like(own)
        guaranteed = fleet_wide = False
        for queue in incoming.leaf.path:
            if not (guaranteed and queue.covers_children):
                overshoot = incoming.requested[0] - unused_quota(queue)
                guaranteed = queue.quota[0] > 0 and overshoot <= candidates.size[eligible | own].sum()
                fleet_wide |= guaranteed and overshoot > 0
            if guaranteed:
                eligible |= self._borrowers_beside(queue)
                if incoming.grant.id in self.recent_preemptors:
                    eligible = self.without_recent_preemptors(eligible)
        self._unmark_spared_wide_work(eligible, incoming)
        if not eligible.any():
            return []
        return [Attempt(ReclaimQuota(context), eligible | own, fleet_wide=fleet_wide, immediate=True)]

    def _borrowers_beside(self, queue: Queue) -> Array:
        """Mark the candidates under the queue's siblings that are borrowing at every level up to those siblings."""
        assert queue.parent
        candidates, table = self._candidates, self._accounts.table
        level = len(queue.path) - 1
        may_borrow = borrowers_by_queue(table)
        branch = table.ancestors[level].take(candidates.queue)
        mask: Array = candidates.alive & (branch >= 0) & (branch != queue.index)
        mask &= table.parent.take(branch) == queue.parent.index
        for ancestors in table.ancestors[level:].take(candidates.queue, 1):
            mask &= (ancestors < 0) | may_borrow.take(ancestors)
        if len(self._accounts.tree.scopes) > 1:  # It then depends on which GPUs a candidate holds.
            for row in mask.nonzero()[0].tolist():
                entry = candidates.entries[row]
                mask[row] = is_borrowing(entry, below_common_ancestor(entry.leaf, queue))
        return mask

    def _leaves_of(self, mask: Array) -> list[Queue]:
        """Return the queues of the marked candidates."""
        return [self._accounts.tree.nodes[index] for index in np.unique(self._candidates.queue[mask]).tolist()]

    def _reclaim_candidates(
        self, incoming: GrantAccount, scope: int, leaves: list[Queue], own_size: int, now: float
    ) -> tuple[Array, bool]:
        """Mark the candidates of `leaves`, which are above their shares, that the incoming grant may reclaim.

        Also return whether the grant would take its queue or an ancestor above its share. Victims inside that queue
        must then make up for it, on whichever hosts they run.

        The walk goes up from the grant's queue. At each level it adds the queues that branch off there, but only if
        the candidates found so far could bring the grant's own branch back within its share.
        """
        candidates = self._candidates
        by_height: dict[int, list[Queue]] = {}
        for leaf in leaves:
            by_height.setdefault(len(below_common_ancestor(incoming.leaf, leaf)), []).append(leaf)
        eligible = np.zeros_like(candidates.alive)
        evictable = own_size
        overshoot = 0
        for height, queue in enumerate(incoming.leaf.path, 1):
            overshoot = max(overshoot, incoming.requested[scope] - reclaimable(queue, scope))
            if overshoot > evictable:
                break
            if height in by_height:
                mask = self.without_recent_preemptors(candidates.in_queues(by_height[height]))
                if not is_within_quota(incoming):
                    self._unmark_starved(mask, now)
                self._unmark_not_borrowed(mask, scope)
                self._unmark_spared_wide_work(mask, incoming)
                eligible |= mask
                evictable = own_size + int(candidates.size[eligible].sum())
        return eligible, overshoot > 0

    def _unmark_starved(self, mask: Array, now: float) -> None:
        """Protect each oversized grant that started after starving, for as long as it had waited.

        Such a grant puts its queue above its share all by itself, so it would otherwise be reclaimed at once.
        """
        candidates = self._candidates
        shares = np.array([leaf.share[0] for leaf in candidates.leaves]).take(candidates.leaf)
        for row in (mask & (candidates.size > shares)).nonzero()[0].tolist():
            entry = candidates.entries[row]
            started = entry.grant.start(now)
            waited = started - entry.grant.waits_since
            protected_until = started + waited
            starved = is_starving(waited, self._accounts.config)
            if starved and is_oversized(entry.leaf, entry.use[0]) and now < protected_until:
                mask[row] = False
                self._wake_by(protected_until)

    def _unmark_not_borrowed(self, mask: Array, scope: int) -> None:
        """Leave marked only the candidates that hold borrowed GPUs of this scope.

        For a model or a pool, those are the candidates that use it. For all GPUs, a candidate is spared if it uses a
        model for which its queue is within its quota, however much else the queue uses.
        """
        model_scopes = [index for index, each in enumerate(self._accounts.tree.scopes) if each.model]
        if scope == 0 and not model_scopes:
            return
        for row in mask.nonzero()[0].tolist():
            entry = self._candidates.entries[row]
            leaf = entry.leaf
            if scope:
                mask[row] = entry.use[scope] > 0
            elif any(entry.use[model] and leaf.total[model].use <= leaf.quota[model] for model in model_scopes):
                mask[row] = False

    def _unmark_spared_wide_work(self, mask: Array, incoming: GrantAccount) -> None:
        """If the incoming grant is suspended, unmark the work on its GPU that it spares. See `wide_work.py`."""
        for entry in wide_work.spared_by(incoming, self._admission, self._candidates):
            mask[self._candidates.rows[entry.grant.id]] = False

    def _has_capacity_for_moves(self, context: PreemptionContext) -> bool:
        """Whether the fleet has enough free in total for the incoming grant and the reservations."""
        spare = self.free_soon() + SLACK - context.incoming.requested[0]
        return spare >= reserved_on_idle_gpus(self._accounts.state, context.reservations)

    def _might_repack(self, incoming: GrantAccount, movable: set[GrantAccount]) -> bool:
        """Whether the idle GPUs and those of the movable grants might hold all of them and the incoming grant.

        A member's GPUs are on one host. So for each size of member, the hosts must have as many groups of that size as
        the members take. Where they have not, no set of moves helps, and a search would try them all at each event.
        """
        host_index = self._accounts.state.host_index
        host_index.sync()
        room = host_index.arrays.idle.copy()
        for entry in movable:
            for name, charge_by_gpu in self._accounts.places(entry).items():
                room[host_index.rows[name]] += len(charge_by_gpu)
        members = [need.gpus for need, count in incoming.demand.counts.items() if need.whole for _ in range(count)]
        members += [member.need.gpus for entry in movable for member in entry.demand.members if member.need.whole]
        return all(sum(gpus // size for gpus in members) <= (room // size).sum() for size in set(members) if size)

    def moving_attempts(self, context: PreemptionContext, evictions: list[Attempt], *, may_move: bool) -> list[Attempt]:
        """Return the attempts that move candidates: alone if `may_move`, and together with the widest of `evictions`.

        Of many candidates, only those that fit in what is free now may be moved.
        """
        accounts, candidates = self._accounts, self._candidates
        evictions = [attempt for attempt in evictions if not attempt.last_resort]
        movable = self.without_recent_preemptors(candidates.movable)
        may_move = may_move and self._has_capacity_for_moves(context)
        if context.incoming.planned or not movable.any():  # The day plan moves nothing.
            return []
        attempts = []
        if may_move and movable.sum() <= _MAX_ROWS_FOR_CHAINS:
            if self._might_repack(context.incoming, candidates.marked(movable)):
                attempts.append(Attempt(Consolidate(context, vacancies=None), movable, fleet_wide=True))
            may_move = False
        movable = movable & (candidates.size <= self.free_soon() + SLACK)
        if not ((may_move or evictions) and movable.any()):
            return attempts
        shapes = list(candidates.shapes)
        present = np.bincount(candidates.shape[movable]).nonzero()[0].tolist()
        with QuotaTransaction(accounts) as transaction:
            book_reservations(transaction, accounts.state, context.reservations)
            vacancies = Vacancies(accounts, context.incoming, {shapes[key].need for key in present})
        has_room = np.zeros(len(shapes), bool)
        has_room[present] = [vacancies.has_room(shapes[key].need, shapes[key].members) for key in present]
        movable &= has_room.take(candidates.shape)
        if may_move:
            attempts.append(Attempt(Consolidate(context, vacancies), movable))
        if evictions and movable.any():
            widest = max(reversed(evictions), key=lambda attempt: attempt.eligible.sum())
            policy = EvictAndMove(
                widest.policy, candidates.marked(widest.eligible), candidates.marked(movable), vacancies
            )
            attempts.append(Attempt(policy, widest.eligible | movable))
        return attempts

    def may_stop_at_once(self, incoming: GrantAccount) -> bool:
        """Whether the grant might be inside a quota, or outrank work in its queue. The test is quick and optimistic."""
        if self._is_protected_replica(incoming):
            return True
        return may_be_inside_quota(incoming) or bool(self._lower_priority(incoming).any())

    def free_soon(self) -> int:
        """Return the fleet's free capacity without ending and idle work, once the nominated grants have started."""
        accounts = self._accounts
        ending = sum(entry.ending[0] for entry in accounts.leaving.values())
        nominated = sum(entry.nominated[0] for entry in accounts.nominated.values())
        return accounts.capacity.free + ending + accounts.idle_charge - nominated
