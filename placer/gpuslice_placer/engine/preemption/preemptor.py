"""The choice among consolidation, reclaim and preemption: the cheapest plan of any, and whether it is due."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

import numpy as np

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.admission.idle_room import IdleRoom
from gpuslice_placer.engine.preemption.candidates import CandidateIndex
from gpuslice_placer.engine.preemption.costs import cost_of_less_work
from gpuslice_placer.engine.preemption.deferrals import Deferrals, next_review, searches_are_costly
from gpuslice_placer.engine.preemption.eligibility import Attempt, Eligibility
from gpuslice_placer.engine.preemption.plan_search import PlanSearch, cost_of
from gpuslice_placer.engine.preemption.policies import Preempt, PreemptionContext
from gpuslice_placer.engine.preemption.prospects import ProspectFinder
from gpuslice_placer.engine.preemption.suspending import why_not_suspended
from gpuslice_placer.engine.preemption.turnover import Turnover
from gpuslice_placer.engine.preemption.victim_search import PreemptionPlan, copy_times
from gpuslice_placer.engine.preemption.worth import Deferral, lost_work, worth_it_at
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.reservation import Reservation
from gpuslice_placer.engine.queues.transaction import QuotaTransaction


class NoPlan(NamedTuple):
    """The result of a search that found no victims, or none that may be stopped yet."""

    reservations: list[Reservation]  # Those that the incoming grant had to respect. They may be the cause.
    deferral: Deferral | None = None
    searched: bool = True  # It is False if the deferral was known without a search.


class Preemptor:
    """Finds the victims that make room for a pending grant. Its masks are over the `CandidateIndex`, unless stated."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._accounts = admission.accounts
        self.candidates = CandidateIndex(admission.accounts, admission.pending.gpu_numbers)
        self.idle_room = IdleRoom(admission)
        self.wake_at = inf  # When a candidate loses its protection, a deferral ends, or a reservation may lapse.
        self.eligibility = Eligibility(admission, self.candidates, self.wake_by)
        self._search = PlanSearch(admission, self.candidates, self.eligibility)
        self.prospects = ProspectFinder(admission, self.candidates, self.eligibility, self.wake_by)
        self.deferrals = Deferrals()
        self.turnover = Turnover()

    def wake_by(self, time: float) -> None:
        """Make a cycle due by that time. The request lasts until the next series of searches begins."""
        self.wake_at = min(self.wake_at, time)

    @contextmanager
    def checkpoint(self) -> Iterator[None]:
        """Restore, on exit, the deferrals, the turnover, and which grants have just preempted others."""
        saved = set(self.eligibility.recent_preemptors), self.deferrals.copy(), self.turnover.copy()
        yield
        self.eligibility.recent_preemptors, self.deferrals, self.turnover = saved

    def find_plan(self, incoming: GrantAccount, now: float, *, may_move: bool) -> PreemptionPlan | NoPlan:
        """Return the plan that loses the least work among all the actions, if its victims may be stopped now."""
        grant_id = incoming.grant.id
        standing = self.deferrals.standing(grant_id, now)
        found = self._choose(incoming, now, may_move, standing)
        self.deferrals.current.pop(grant_id, None)
        if isinstance(found, NoPlan) and (deferral := found.deferral):
            self.deferrals.current[grant_id] = deferral
            # If the search was skipped, something may have changed, so it must be made up for at the review.
            self.wake_by(deferral.review_at if deferral is standing else deferral.until)
        return found if isinstance(found, NoPlan) else self._with_idle_grants(incoming, found) or NoPlan([])

    def _with_idle_grants(self, incoming: GrantAccount, found: PreemptionPlan) -> PreemptionPlan | None:
        """Add the idle grants in the plan's way to its victims. Searches take all of them to be gone.

        Return None if only idle grants are in the way. That is for `IdleRoom`, which has found a cause against it.
        Also return None if there is no memory for their copies.
        """
        if not self._accounts.idle:
            return found
        if not (found.victims or self._accounts.leaving):
            return None
        placements = [(incoming, found.plan), *found.moves]
        idle = self.idle_room.in_the_way(placements, found.victims, found.suspended)
        if not self.idle_room.has_room_for_copies(placements, found.victims + idle, found.suspended):
            return None
        return found._replace(evicted=found.evicted + idle)

    def deferral_of(self, incoming: GrantAccount, now: float) -> Deferral | None:
        """Search for the stop that is put off for the grant, if there is one. This changes nothing."""
        wake_at = self.wake_at
        try:
            prospects, row = self.prospects.at_any_time(now), self._admission.pending.rows[incoming.grant.id]
            if not (prospects and (prospects.evictions[row] or prospects.moves[row])):
                return None
            with self.checkpoint():
                found = self._choose(incoming, now, bool(prospects.moves[row]))
        finally:
            self.wake_at = wake_at
        return found.deferral if isinstance(found, NoPlan) else None

    def confirm(self, incoming: GrantAccount, proposed: PreemptionPlan, now: float) -> PreemptionPlan | None:
        """Return a plan with the same busy victims as one that was found earlier, if all the rules still allow it."""
        busy = [entry for entry in proposed.evicted if not entry.grant.idle]
        found = self._confirm_victims(incoming, proposed._replace(evicted=busy), now)
        return self._with_idle_grants(incoming, found) if found else None

    def _confirm_victims(self, incoming: GrantAccount, proposed: PreemptionPlan, now: float) -> PreemptionPlan | None:
        self.candidates.sync()
        if not all(entry.grant.id in self.candidates.rows for entry in proposed.victims):
            return None
        rows = np.array([row for entry in proposed.victims for row in self.candidates.rows[entry.grant.id]], np.int64)
        context, attempts = self._open_actions(incoming, now)
        suspends = np.zeros_like(self.candidates.alive)
        suspends[[self.candidates.rows[grant_id][0] for grant_id in proposed.suspended]] = True
        if (suspends & ~self.candidates.can_suspend).any():
            return None
        with self.candidates.suspending(suspends):
            chosen = self.candidates.victims(rows, now)
        with self._looking_ahead(context, now):
            if without_victims := self._plan_without_victims(context):
                return None if incoming.planned else without_victims
            # Any plan may stand in for a costlier one that is immediate. Finding that one again would take a search.
            is_due = worth_it_at(incoming, [each.entry for each in chosen], copy_times(chosen), now) <= now
            if not (chosen and (is_due or any(attempt.immediate for attempt in attempts))):
                return None
            if proposed.moves:
                attempts = self.eligibility.moving_attempts(context, attempts, may_move=True)
            for attempt in attempts:
                policy, eligible = attempt.policy, attempt.eligible
                allowed = self.eligibility.past_min_runtime(eligible, now)[rows].all() and policy.allows(chosen)
                if allowed and (plan := policy.preemption_plan(chosen)):
                    return self._search.with_fewest_stops(policy, plan, now)
        return None

    def _choose(
        self, incoming: GrantAccount, now: float, may_move: bool, standing: Deferral | None = None
    ) -> PreemptionPlan | NoPlan:
        """Compare the actions that are open to the grant. `standing` is a deferral that is not yet due for review."""
        patient_until = incoming.grant.waits_since + incoming.leaf.reclaim_after
        if incoming.leaf.reclaim_after and now < patient_until:
            return NoPlan([], Deferral("reclaim_after", patient_until, review_at=now), searched=False)
        must_wait = standing and (standing.cause != "worth" or not self.eligibility.may_stop_at_once(incoming))
        if must_wait and not self._is_room_coming_free():
            return NoPlan([], standing, searched=False)
        context, evictions = self._open_actions(incoming, now)
        immediate = [attempt for attempt in evictions if attempt.immediate]
        if not (evictions or may_move):
            return NoPlan([])
        with self._looking_ahead(context, now):
            if without_victims := self._plan_without_victims(context):
                return NoPlan(context.reservations) if incoming.planned else without_victims
            immediate_plan = self._search.cheapest(incoming, immediate, now)
            if standing and not immediate_plan:
                return NoPlan(context.reservations, standing)
            others = self.eligibility.moving_attempts(context, evictions, may_move=may_move)
            others += [attempt for attempt in evictions if not attempt.immediate]
            plan = self._search.cheapest(incoming, others, now, immediate_plan)
            due = worth_it_at(incoming, plan.victims, plan.suspended, now) if plan else inf
            if plan and due <= now:
                return self._unless_put_off_for_turnover(context, plan, now)
            # Protecting young work must not shift the stop to older work, so such a stop must be worth it too.
            if immediate_plan or not plan:
                protection = self._protection(incoming, immediate + others if plan else immediate, plan, now)
                if protection:
                    until = min(due, protection.until)
                    # Without any plan, each event is looked at, since it may bring a victim that is not protected.
                    review_at = self._review_at(incoming, until, now) if plan else now
                    return NoPlan(context.reservations, protection._replace(until=until, review_at=review_at))
            in_the_way = () if plan else self._search.not_suspended(context, evictions, now)
            if not (plan or in_the_way) and (holders := self._search.not_stopped(incoming, evictions, now)):
                return NoPlan(context.reservations, _cannot_stop(holders, now))
        if plan is None:
            return NoPlan(context.reservations, self._cannot_suspend(incoming, in_the_way, now))
        if immediate_plan:
            return self._unless_put_off_for_turnover(context, plan, now)
        review_at = self._review_at(incoming, due, now)
        lost = lost_work(plan.victims, plan.suspended, now)
        deferral = Deferral("worth", due, review_at, len(plan.victims), lost, plan.only_suspends)
        return NoPlan(context.reservations, deferral)

    def _is_room_coming_free(self) -> bool:
        """Whether any leaving work may free room. A suspension frees none if its whole GPU is promised to a request."""
        nominations = self._accounts.state.nominations
        for entry in self._accounts.leaving.values():
            slot = entry.grant.slots[0]
            if not slot.suspending:
                return True
            promised = (device for each, _ in nominations.get(slot.host, {}).values() for device in each.devices)
            if not any(device.gpu == slot.devices[0].gpu and device.isolation == "exclusive" for device in promised):
                return True
        return False

    def _unless_put_off_for_turnover(
        self, context: PreemptionContext, plan: PreemptionPlan, now: float
    ) -> PreemptionPlan | NoPlan:
        """Return a plan that is otherwise due, unless the rule of turnover puts it off.

        That may be for the grant's own sake, or because a request ahead of it is waiting to take the same victims.
        """
        incoming, pending = context.incoming, self._admission.pending
        usable_hosts = pending.usable_hosts(pending.rows[incoming.grant.id])
        host_rows = self._accounts.state.host_index.rows

        def may_use(host: str) -> bool:
            return host in host_rows and bool(usable_hosts >> host_rows[host] & 1)

        victims = tuple(entry.grant.id for entry in plan.victims)
        until = self.turnover.put_off_until(incoming, plan, may_use)
        if until > now:
            review_at = until if searches_are_costly(self.candidates) else now
            deferral = Deferral("turnover", until, review_at, len(victims), suspends=plan.only_suspends, spared=victims)
        elif (until := self._spared_until(incoming, victims)) > now:
            deferral = Deferral("earlier_request", until, now, len(victims), suspends=plan.only_suspends)
        else:
            return plan
        return NoPlan(context.reservations, deferral)

    def _spared_until(self, incoming: GrantAccount, victims: tuple[str, ...]) -> float:
        """Return until when the rule of turnover spares any of these victims for another request, or minus infinity.

        A series of searches goes in fair order, so its deferrals so far are of requests that are ahead. Only those that
        arrived no later count, so that a stream of new ones cannot prolong the wait.
        """
        entries, since = self._accounts.entries, incoming.grant.waits_since
        until = -inf
        for grant_id, deferral in self.deferrals.current.items():
            other = entries.get(grant_id) if any(each in victims for each in deferral.spared) else None
            if other and other is not incoming and other.grant.waits_since <= since:
                until = max(until, deferral.until)
        return until

    def _cannot_suspend(
        self, incoming: GrantAccount, in_the_way: tuple[GrantAccount, ...], now: float
    ) -> Deferral | None:
        """Return the deferral that explains a wait behind grants which cannot be suspended, if there are any."""
        if not in_the_way:
            return None
        rows, can_suspend = self.candidates.rows, self.candidates.can_suspend
        grant = min(in_the_way, key=lambda entry: bool(can_suspend[rows[entry.grant.id][0]])).grant
        cause = why_not_suspended(self._accounts.state, grant, incoming.grant.name, now)
        obstacle = f"{grant.name} cannot be suspended: {cause}"
        ids = tuple(entry.grant.id for entry in in_the_way)
        return Deferral("cannot_suspend", inf, review_at=now, victims=len(ids), obstacle=obstacle, running_on=ids)

    def _review_at(self, incoming: GrantAccount, until: float, now: float) -> float:
        """Return when to repeat a search whose stop is put off until that time."""
        if not searches_are_costly(self.candidates):
            return now
        return min(until, float(next_review(incoming.grant.waits_since, now)))

    def _open_actions(self, incoming: GrantAccount, now: float) -> tuple[PreemptionContext, list[Attempt]]:
        """Return the context for the grant's search, and the attempts to evict that are open to it."""
        self._admission.fair_share.update(now)
        context = PreemptionContext(
            self._accounts, self._admission.solver, incoming, self.candidates.check_suspensions(now)
        )
        return context, self.eligibility.eviction_attempts(context, now)

    @contextmanager
    def _looking_ahead(self, context: PreemptionContext, now: float) -> Iterator[None]:
        """Give the context its reservations, and put the hosts as they will be without ending and idle work."""
        admission, incoming = self._admission, context.incoming
        usable_hosts = admission.pending.usable_hosts(admission.pending.rows[incoming.grant.id])
        context.reservations = admission.reservations_against(incoming, usable_hosts, now)
        with QuotaTransaction(self._accounts) as transaction:
            transaction.look_ahead()
            transaction.evict_idle_grants()
            yield

    def _plan_without_victims(self, context: PreemptionContext) -> PreemptionPlan | None:
        """Return a plan that only nominates the grant, if the work that is ending anyway makes enough room.

        A planned job then needs no plan at all, since its hosts are reserved already.
        """
        may_fit = self._accounts.leaving or self._accounts.idle or context.incoming.planned
        return Preempt(context).preemption_plan([]) if may_fit else None

    def _protection(
        self, incoming: GrantAccount, attempts: list[Attempt], plan: PreemptionPlan | None, now: float
    ) -> Deferral | None:
        """Return a deferral if victims that lose less than those of `plan` are, or were, within their `min_runtime`.

        It lasts until their protection ends. If they leave before that, the stop still does not pass to older work.
        """
        awaited = self.deferrals.protected.get(incoming.grant.id)
        if awaited and now < awaited.until:
            return awaited
        protected_until = self.candidates.protected_until(now)
        bound = cost_of_less_work(cost_of(plan, now)) if plan else inf
        for attempt in attempts:
            if not (attempt.eligible & (protected_until > now)).any():
                continue
            if cheaper := self._search.below(incoming, now, attempt, attempt.eligible, bound):
                until = max(entry.grant.runs_since(now) + entry.leaf.min_runtime for entry in cheaper.victims)
                if until > now:
                    deferral = Deferral("min_runtime", until, now, len(cheaper.victims), suspends=cheaper.only_suspends)
                    self.deferrals.protected[incoming.grant.id] = deferral
                    return deferral
        return None


def _cannot_stop(holders: tuple[GrantAccount, ...], now: float) -> Deferral:
    """Return the deferral that explains a wait for CPUs or host memory that suspendable grants would keep."""
    obstacle = f"{holders[0].grant.name} may only be suspended, which frees no CPUs or host memory"
    ids = tuple(entry.grant.id for entry in holders)
    return Deferral("cannot_stop", inf, review_at=now, victims=len(ids), obstacle=obstacle, running_on=ids)
