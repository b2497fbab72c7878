"""The search for the best plan of an attempt: whom it takes, and who of them is suspended rather than stopped."""

from math import inf

import numpy as np

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.preemption.candidates import CandidateIndex
from gpuslice_placer.engine.preemption.costs import Victim, cost_to_beat, victim
from gpuslice_placer.engine.preemption.eligibility import Attempt, Eligibility
from gpuslice_placer.engine.preemption.policies import (
    Consolidate,
    Preempt,
    PreemptionContext,
)
from gpuslice_placer.engine.preemption.suspending import suspend_where_possible
from gpuslice_placer.engine.preemption.victim_search import PreemptionPlan, VictimSearch
from gpuslice_placer.engine.queues.account import GrantAccount


class PlanSearch:
    """Runs the `VictimSearch`es that an attempt needs. The hosts must be as they will be without the leaving work."""

    def __init__(self, admission: Admission, candidates: CandidateIndex, eligibility: Eligibility) -> None:
        self._admission = admission
        self._accounts = admission.accounts
        self._candidates = candidates
        self._eligibility = eligibility

    def cheapest(
        self, incoming: GrantAccount, attempts: list[Attempt], now: float, best: PreemptionPlan | None = None
    ) -> PreemptionPlan | None:
        """Return the cheapest of `best` and the attempts' plans. In a tie a move wins, and else the earlier plan."""
        for attempt in attempts:
            if best and attempt.last_resort:
                continue
            is_move = isinstance(attempt.policy, Consolidate)
            bound = cost_to_beat(cost_of(best, now), ties_win=is_move) if best else inf
            best = (
                self.below(incoming, now, attempt, self._eligibility.past_min_runtime(attempt.eligible, now), bound)
                or best
            )
        return best

    def below(
        self, incoming: GrantAccount, now: float, attempt: Attempt, eligible: Array, bound: float
    ) -> PreemptionPlan | None:
        """Return the attempt's cheapest plan that is found among the marked candidates, if it is below `bound`.

        It first takes each candidate that can be suspended as suspended. If that finds no plan or one that stops work,
        it also tries stopping those that are preemptible, which frees more and needs no memory for copies.
        """
        can_suspend, stoppable = self._candidates.can_suspend, self._candidates.stoppable
        eligible = eligible & (can_suspend | stoppable)
        best = self._search_once(incoming, now, attempt, eligible, can_suspend, bound)
        if (best and best.only_suspends) or not self._stop_may_help(incoming, eligible & can_suspend & stoppable):
            return best
        bound = cost_of(best, now) if best else bound
        if stopping := self._search_once(incoming, now, attempt, eligible, can_suspend & ~stoppable, bound):
            plan = self.with_fewest_stops(attempt.policy, stopping, now)
            return plan if cost_of(plan, now) < bound else best
        return best

    def _stop_may_help(self, incoming: GrantAccount, mask: Array) -> bool:
        """Whether stopping any of the marked candidates might make room for the grant where suspending it does not.

        A stop also frees CPUs, host memory, a place among the host's slots, and the GPU for MIG. And it needs no copy.
        """
        if not mask.any():
            return False
        needs_more_than_gpus = any(
            need.millicores or need.host_memory_mib or "mig" in need.modes for need in incoming.demand.counts
        )
        candidates = self._candidates
        return needs_more_than_gpus or bool((mask & ((candidates.memory_left < 0) | candidates.crowded)).any())

    def with_fewest_stops(self, policy: Preempt, plan: PreemptionPlan, now: float) -> PreemptionPlan:
        """Return the plan with as many of its victims suspended as still leaves room."""

        def works(victims: list[Victim]) -> bool:
            nonlocal plan
            found = policy.preemption_plan(victims) if policy.allows(victims) else None
            plan = found or plan
            return found is not None

        suspend_where_possible(
            _victims(plan, now), lambda each: self._candidates.suspended_form(each.entry, now), works
        )
        return plan

    def _search_once(
        self, incoming: GrantAccount, now: float, attempt: Attempt, eligible: Array, suspends: Array, bound: float
    ) -> PreemptionPlan | None:
        """Search as `below` does, with the candidates that `suspends` marks suspended, and the others stopped."""
        with self._candidates.suspending(suspends):
            return self._search_rows(incoming, now, attempt, eligible, bound)

    def _search_rows(
        self, incoming: GrantAccount, now: float, attempt: Attempt, eligible: Array, bound: float
    ) -> PreemptionPlan | None:
        rows = self._candidates.cheaper_than(eligible.nonzero()[0], bound, now)
        if not len(rows):
            return None
        search = VictimSearch(self._accounts, incoming, attempt.policy, self._candidates, rows, now, bound)
        is_gang = len(incoming.demand.members) > 1
        over_limit = incoming.over_limit()
        if not is_gang:
            lacks_only_quota = over_limit and self._admission.solver.place(incoming.demand)
            if not lacks_only_quota:
                search.search_each_host()
        if over_limit:
            search.search_fleet(lambda entry: entry.charged_to(over_limit.counter), over_limit.amount)
        elif attempt.fleet_wide or is_gang:
            search.search_fleet(lambda entry: entry.use[0], incoming.requested[0] - self._eligibility.free_soon())
        return search.best

    def not_suspended(
        self, context: PreemptionContext, attempts: list[Attempt], now: float
    ) -> tuple[GrantAccount, ...]:
        """Return the grants that would be suspended if nothing kept them from it, and if copies took no memory."""
        candidates = self._candidates
        needed_mib = sum(member.need.host_memory_mib for member in context.incoming.demand.members)
        hindered = candidates.suspendable & (~candidates.can_suspend | (candidates.memory_left < needed_mib))
        if not hindered.any():
            return ()
        copy_room, context.copy_room = context.copy_room, None
        try:
            for attempt in attempts:
                eligible = self._eligibility.past_min_runtime(attempt.eligible, now)
                only_suspendable = eligible & hindered & ~candidates.stoppable
                if not only_suspendable.any():
                    continue
                self._eligibility.await_retries(only_suspendable, now)
                if plan := self._search_once(context.incoming, now, attempt, eligible, ~candidates.stoppable, inf):
                    return tuple(entry for entry in plan.evicted if entry.grant.id in plan.suspended)
        finally:
            context.copy_room = copy_room
        return ()

    def not_stopped(self, incoming: GrantAccount, attempts: list[Attempt], now: float) -> tuple[GrantAccount, ...]:
        """Return the grants that may only be suspended, and whose CPUs or host memory a single member would need."""
        candidates = self._candidates
        need = incoming.demand.members[0].need
        if len(incoming.demand.members) > 1 or not (need.millicores or need.host_memory_mib):
            return ()
        holders = candidates.suspendable_on(lambda host: filters.check_host_resources(host, need))
        holders &= ~candidates.stoppable
        for attempt in attempts if holders.any() else ():
            eligible = self._eligibility.past_min_runtime(attempt.eligible, now) & (holders | candidates.stoppable)
            if not (eligible & holders).any():
                continue
            if plan := self._search_once(incoming, now, attempt, eligible, np.zeros_like(eligible), inf):
                return tuple(entry for entry in plan.evicted if not entry.grant.request.preemptible)
        return ()


def _victims(plan: PreemptionPlan, now: float) -> list[Victim]:
    return [victim(entry, now, plan.suspended.get(entry.grant.id)) for entry in plan.victims]


def cost_of(plan: PreemptionPlan, now: float) -> int:
    """Return the sum of the costs of the plan's victims."""
    return sum(each.cost for each in _victims(plan, now))
