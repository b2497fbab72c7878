"""The scheduler: it decides when a cycle is due, and applies a cycle's decisions to the records."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil, inf
from typing import NamedTuple

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.admission.backfill import HostChoice
from gpuslice_placer.engine.admission.idle_room import Displacement
from gpuslice_placer.engine.admission.pending import PendingIndex
from gpuslice_placer.engine.admission.pending_reasons import PendingReasons
from gpuslice_placer.engine.admission.round_robin import SavedTurns, UserRoundRobin
from gpuslice_placer.engine.admission.suspended_reasons import out_of_line
from gpuslice_placer.engine.explain.explainer import Explainer, Explanation
from gpuslice_placer.engine.lifecycle import suspension
from gpuslice_placer.engine.lifecycle.idling import give_way
from gpuslice_placer.engine.lifecycle.lifecycle import MAX_OBSERVED_MEMBERS, Lifecycle
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.engine.model.demand import Demand
from gpuslice_placer.engine.model.records import Grant, Reason, Replica, replace
from gpuslice_placer.engine.model.steps import OutOfSteps
from gpuslice_placer.engine.placement.exact_search import GangAssignment
from gpuslice_placer.engine.placement.learner import Learner
from gpuslice_placer.engine.placement.solver import PlacementSolver
from gpuslice_placer.engine.preemption import suspending, wide_work
from gpuslice_placer.engine.preemption.deferrals import Deferrals
from gpuslice_placer.engine.preemption.preemptor import Preemptor
from gpuslice_placer.engine.preemption.turnover import Turnover
from gpuslice_placer.engine.preemption.victim_search import PreemptionPlan
from gpuslice_placer.engine.preemption.worth import describe
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.booking_windows import BookingWindows
from gpuslice_placer.engine.queues.future import FutureReservations
from gpuslice_placer.engine.queues.usage_history import UsageHistory
from gpuslice_placer.engine.scheduler.booking_owners import serve_owners
from gpuslice_placer.engine.scheduler.cycle import Cycle
from gpuslice_placer.engine.scheduler.idle_resumes import IdleResumes
from gpuslice_placer.engine.scheduler.nominated import start_nominated
from gpuslice_shared.spec.request import Request

# A cycle makes at most this many searches for victims, so that it cannot hold up the placer for long. If more are
# needed, a further cycle goes on with them after the pause.
_MAX_SEARCHES = 32
_SEARCH_PAUSE_S = 0.05


class Decision(NamedTuple):
    """A pending grant, with the free capacity on which it started or the victims that were stopped for it."""

    grant: Grant
    plan: GangAssignment | PreemptionPlan


class SavedState(NamedTuple):
    """The scheduling state that does not follow from the records. It passes between the live and a shadow engine."""

    turns: SavedTurns
    usage_history: UsageHistory
    weights: dict[tuple[str, int], int]
    recent_preemptors: set[str]
    deferrals: Deferrals
    turnover: Turnover
    move_retries: dict[str, float]
    host_choices: dict[str, HostChoice]
    unschedulable: list[GrantAccount]
    preemption_failed: list[GrantAccount]
    cycle_is_due: bool
    preemptor_wake_at: float
    resume_searches_at: float
    restart_searches: bool


class Scheduler:
    """Starts pending grants in fair order, and keeps the accounts and indexes in step with the records.

    An engine has one scheduler for its whole life, so other parts may keep a reference to it. They must not keep its
    `accounts`, `pending`, `admission` or `preemptor`, which `reconfigure` replaces. `reconfigure` must be called once
    before anything else: its `future` is built on top of the scheduler, and so cannot be passed to the constructor.

    A suspended grant that is in line to resume counts as pending here, and its start is its resume.

    A cycle runs when grants are pending and one of these triggers has fired:

    - `_inputs_changed`: a grant's charges or terms, the fleet's capacity, or the future reservations have changed.
    - `State.freed_hosts` is not empty: capacity has been freed.
    - `Preemptor.wake_at` has come: a possible victim has lost its protection, a stop that was put off is due, or a
      booking has come too near for a grant that holds a reservation.
    - `_resume_searches_at` has come: the last cycle used up its searches for victims.

    A cycle that takes more than `steps_for_cycle` is stopped, and has *overrun*. No other runs here until a shadow
    engine has run it and `end_overrun` has been called. Triggers gather meanwhile.
    """

    def __init__(
        self, lifecycle: Lifecycle, solver: PlacementSolver, explainer: Explainer, learner: Learner | None
    ) -> None:
        """`learner` is None under a placement policy whose prices are fixed."""
        self.lifecycle = lifecycle
        self.state = lifecycle.state
        self.clock = lifecycle.clock
        self.solver = solver
        self.explainer = explainer
        self._learner = learner
        self.usage_history = UsageHistory(None)
        self.round_robin = UserRoundRobin()
        self.booked = BookingWindows(self.state, self.clock)
        self._owners_served_at: object = None  # The inputs of the last `serve_owners`.
        self.config_version = 0  # Rises with each `reconfigure`.
        self.steps_for_cycle: float = inf  # Only an owner who runs the overrun cycles may lower this.
        self.steps_for_victims: float = inf  # See `Cycle`.
        self.overrun = False
        self.decisions: list[Decision] | None = None  # A shadow engine logs its decisions here.

    def reconfigure(self, config: SchedulerConfig, future: FutureReservations) -> None:
        """Rebuild all that depends on the config.

        Only the users' round robin, the usage history and the protection of recent preemptors are kept.
        """
        is_same_work = self.config_version > 0 and self._workload() == self._last_workload
        protected = self.preemptor.eligibility.recent_preemptors if is_same_work else None
        self.config = config
        self.config_version += 1
        self.future = future
        self.usage_history = self.usage_history.carried_over(config.usage_half_life, self.clock.now)
        self.booked.config = config
        self.accounts = Accounts(self.state, config, self.usage_history, future, self.booked)
        self.pending = PendingIndex(self.accounts, self.round_robin)
        self.admission = Admission(self.accounts, self.pending, self.solver, future)
        self.preemptor: Preemptor = Preemptor(self.admission)
        self._reasons = PendingReasons(self.admission, self.explainer)
        self._idle_resumes = IdleResumes(self.admission)
        self.unanswered: dict[str, None] = {}  # The ids, in order, of the pending grants that have no reason yet.
        self._inputs_changed = True
        self._last_workload: object = None  # What `_workload` returned before the last cycle.
        self._resume_searches_at = inf  # It is finite while a series of searches is spread over several cycles.
        self._restart_searches = False  # A trigger fired during that series, so its early failures may be outdated.
        if protected:
            self.sync()  # Opening the accounts anew must not count as work that has come.
            self._last_workload = self._workload()
            self.preemptor.eligibility.recent_preemptors = protected

    @property
    def wake_at(self) -> float:
        """The time at which `schedule_pending` is due even if nothing else happens, or infinity."""
        if self.overrun or not self.pending:
            return inf
        return min(self.preemptor.wake_at, self._resume_searches_at, self._idle_resumes.wake_at)

    def wake(self) -> None:
        """Make a cycle due, because the day plan has changed."""
        self._inputs_changed = True
        self.pending.unschedulable[:] &= ~self.pending.planned  # Planned jobs may have been given other hosts.

    def sync(self) -> None:
        """Bring the accounts, the indexes and the future reservations up to date with the records."""
        if self.future.refresh_bookings():
            self._inputs_changed = True
            self.pending.unschedulable[:] = False
        while True:
            for old, new in self.accounts.sync(self.clock.now):
                self.state.steps.count()
                self._on_account_change(old, new)
            if not self.state.dirty_grants:  # Handling a change can change a grant again.
                break
        if self.pending or self.accounts.nominated:
            self.accounts.capacity.sync()
        with self.state.steps.limit(inf):  # Every decision depends on the forecast, so it is never put off.
            self._inputs_changed |= self.future.refresh()

    def _on_account_change(self, old: GrantAccount | None, new: GrantAccount | None) -> None:
        """Tell every index that a grant's account was opened (`old` is None), replaced, or closed (`new` is None)."""
        entry = new or old
        assert entry
        grant = entry.grant
        self.pending.on_change(old, new)
        self._idle_resumes.on_change(old, new)
        if grant.replica:
            self.state.mark_service_dirty(grant.replica.service)
        self.future.account_changed(old, new)
        self.preemptor.candidates.on_change(grant.id, new)
        self.preemptor.turnover.on_change(old, new, self.clock.now)
        if old and new and old.grant.checkpointed_at != grant.checkpointed_at and grant.request.preemptible:
            self.preemptor.deferrals.review_all()
            self._inputs_changed = True
        if not self._inputs_changed:
            self._inputs_changed = not (old and new and _scheduling_inputs(old) == _scheduling_inputs(new))
        is_pending = new is not None and grant.in_line
        # A grant that does not wait is nominated only in place of idle work. It gets no reason, so its call lasts.
        if is_pending and grant.reason is None and (grant.waits or not grant.promised):
            self.unanswered[grant.id] = None
        else:
            self.unanswered.pop(grant.id, None)
        if not is_pending:
            self.admission.backfill.forget(grant.id)
            self.preemptor.deferrals.forget(grant.id)
        elif not (grant.request.time_limit or grant.suspension) and self.config.max_time_limit_of(grant.request.queue):
            self._give_time_limit(grant)

    def _give_time_limit(self, grant: Grant) -> None:
        """Give a time limit to a grant that was queued before its queue had a maximum, or it would wait for ever."""
        self.lifecycle.put(grant.with_terms(time_limit=self.config.default_time_limit_of(grant.request.queue)))

    def start(self, entry: GrantAccount, plan: GangAssignment) -> None:
        """Start a pending grant on free capacity."""
        self.start_unsynced(entry, plan)
        self.sync()

    def start_unsynced(self, entry: GrantAccount, plan: GangAssignment) -> None:
        """Start a grant, and leave its account to the next `sync`."""
        if self.decisions is not None:
            self.decisions.append(Decision(entry.grant, plan))
        self.take_turn(entry)
        if entry.grant.suspension:
            suspension.resume(self.lifecycle, entry.grant)
        else:
            self.lifecycle.start(entry.grant, entry.demand, plan)

    def displace_for(self, entry: GrantAccount, found: Displacement) -> None:
        """Have idle grants give way, and nominate the pending grant for the capacity that they leave."""
        self._nominate(entry, PreemptionPlan(found.idle, found.plan, moves=[]))

    def preempt_for(self, entry: GrantAccount, found: PreemptionPlan) -> None:
        """Evict or move the plan's victims, and nominate the pending grant for the capacity that they leave."""
        self.preemptor.eligibility.recent_preemptors.add(entry.grant.id)
        self._nominate(entry, found)

    def _nominate(self, entry: GrantAccount, found: PreemptionPlan) -> None:
        if self.decisions is not None:
            self.decisions.append(Decision(entry.grant, found))
        self.take_turn(entry)
        self.lifecycle.nominate(entry.grant, entry.demand, found.plan)
        self.evict(found, entry.grant.name)

    def evict(self, found: PreemptionPlan, cause: str) -> None:
        """Tell the plan's victims to leave, and nominate each moved one for its new place. Users see `cause`."""
        # The copies are booked first, so that a victim for whose copy no memory is left can be told so.
        for victim in sorted(found.evicted, key=lambda victim: victim.grant.id not in found.suspended):
            if victim.grant.gives_way:
                give_way(self.lifecycle, victim.grant, cause)
            elif victim.grant.id in found.suspended:
                message = f"It was suspended to make room for {cause}."
                suspension.suspend(self.lifecycle, victim.grant, "preempted", message)
            else:
                suspending.stop(self.lifecycle, victim.grant, cause)
        for victim, plan in found.moves:
            grant = self.lifecycle.preempt(victim.grant, f"It was moved to make room for {cause}.")
            self.lifecycle.nominate(grant, victim.demand, plan)
        self.sync()

    def leave_running(self, entry: GrantAccount, grant_ids: tuple[str, ...]) -> None:
        """Tell the grants that would make room for a pending one, but cannot be suspended, why they run on."""
        for grant in map(self.state.grants.get, grant_ids):
            if grant and grant.state == "active":
                suspending.tell_that_it_runs_on(self.lifecycle, grant, entry.grant.name)
        self.sync()

    def take_turn(self, entry: GrantAccount) -> None:
        """Send the grant's user to the back of its queue's round robin. A resume takes no further turn."""
        if entry.grant.suspension:
            return
        self.pending.take_turn(entry, self.round_robin.take(entry.leaf.name, entry.grant.user, self.clock.now))

    def enqueue(self, request: Request, user: str, replica: Replica) -> Grant:
        """Add a pending grant for a service's replica."""
        grant = replace(self.lifecycle.new_grant(request, user), replica=replica)
        self.learn_from(self.accounts.demand(request, user))
        return self.lifecycle.put(grant)

    def learn_from(self, demand: Demand) -> None:
        """Add a demand to the history from which placement prices are learned. A large gang adds an even sample."""
        if self._learner is not None:
            stride = ceil(len(demand.members) / MAX_OBSERVED_MEMBERS)
            for member in demand.members[::stride]:
                self._learner.observe(member.need)

    def explain(self, grant: Grant, *, search: bool = False) -> Explanation | None:
        """Return why the grant waits now, or None if it is neither pending nor suspended.

        A stop that is put off is mentioned if the last cycle found it. With `search`, it is looked for afresh.
        """
        if grant.suspension and grant.phase and not grant.in_line:
            reason = Reason(suspension.SUSPENDED, f"{grant.suspension.message} {out_of_line(grant)}")
            return Explanation(reason, (), None, None)
        if not grant.in_line:
            return None
        self.sync()
        entry = self.accounts.entries.get(grant.id)
        if entry is None or not entry.grant.in_line:
            return None
        now, preemptor = self.clock.now, self.preemptor
        found = self._reasons.explain(entry, now)
        deferral = preemptor.deferral_of(entry, now) if search else preemptor.deferrals.current.get(grant.id)
        sentences = (
            found.reason.message,
            wide_work.describe(entry, self.admission, preemptor.candidates),
            describe(deferral, grant.request.queue, now) if deferral else None,
        )
        message = " ".join(filter(None, sentences))
        return replace(found, reason=replace(found.reason, message=message))

    def with_current_reason(self, grant: Grant) -> Grant:
        """Return the grant with the reason why it waits now. The stored reason says why it first did.

        The stored reason also stands if working out the present one would take more steps than a cycle may.
        """
        if grant.state not in ("pending", "suspended"):
            return grant
        self.sync()
        try:
            with self.state.steps.limit(self.steps_for_cycle):
                found = self.explain(grant)
        except OutOfSteps:
            return grant
        return replace(grant, reason=found.reason) if found else grant

    @contextmanager
    def checkpoint(self) -> Iterator[None]:
        """Restore, on exit, the scheduling state that does not follow from the records.

        The caller must undo its changes to the records before the exit, as a nested `Lifecycle.checkpoint` does.
        """
        with (
            self.accounts.checkpoint(),
            self.preemptor.checkpoint(),
            self.admission.backfill.checkpoint(),
            self.pending.checkpoint(),
            self.admission.fair_share.checkpoint(),
        ):
            yield
            self.sync()
        self._last_workload = self._workload()

    def schedule_pending(self) -> None:
        """Start the pending grants that now may, and give each new one that stays behind a reason or a refusal."""
        self.future.tick()
        self.sync()
        self._idle_resumes.note_freed(self.state.freed_hosts)
        self._serve_owners()
        if self.overrun:
            start_nominated(self.lifecycle, self.accounts, self.sync)  # This needs no search.
        elif self.pending:
            try:
                with self.state.steps.limit(self.steps_for_cycle):
                    self._schedule_and_answer()
            except OutOfSteps:
                self.overrun = True
                # The cycle has taken the freed hosts, without trying all the grants that might now fit there.
                self.pending.unschedulable[:] = False
                self.sync()
        else:
            self.state.freed_hosts.clear()
        self._resume_on_free_room()
        self.future.set_alarm()

    def _resume_on_free_room(self) -> None:
        """Give the room that the cycle has left to the grants that were suspended while idle.

        That waits for an overrun cycle to be adopted, and is no part of what a shadow engine proposes.
        """
        if self.overrun or self.decisions is not None:
            return
        with self.state.steps.limit(inf):
            for entry in self._idle_resumes.ready(self.clock.now):
                suspension.resume(self.lifecycle, entry.grant)
                self.sync()

    def _serve_owners(self) -> bool:
        """Give bookings' owners their room, if anything has changed since the last time. Return whether any got some.

        This goes on during an overrun, since its searches are small and a booking must begin on time.
        """
        if not (self.booked.current and self.pending):
            return False
        inputs = self.config_version, self.accounts.version, self.state.version, self.booked.version
        if inputs == self._owners_served_at:
            return False
        self._owners_served_at = inputs
        with self.state.steps.limit(inf):
            return serve_owners(self, self.admission, self.clock.now)

    def begin_shadow_cycle(self) -> None:
        """Clear the triggers that have fired so far, since a shadow engine is about to run a cycle for them."""
        self.sync()
        self._check_triggers(self.clock.now)
        self._inputs_changed = False
        self.state.freed_hosts.clear()

    def end_overrun(self, saved: SavedState | None) -> None:
        """End an overrun with what the shadow engine has learned. With None, its cycle must be run again."""
        self.sync()
        self.overrun = False
        if saved is None:
            self._inputs_changed = True
            return
        pending = self.pending
        pending.unschedulable[:] = pending.mask_of(saved.unschedulable)
        choices = {grant_id: choice for grant_id, choice in saved.host_choices.items() if grant_id in pending.rows}
        self.admission.backfill.host_choices |= choices
        self._restore_searches(saved)
        for grant_id, deferral in list(saved.deferrals.current.items()):
            if deferral.running_on and grant_id in pending.rows:
                self.leave_running(self.accounts.entries[grant_id], deferral.running_on)

    def saved_state(self) -> SavedState:
        """Return a copy of the state that another engine needs, beside the records, to decide as this one would."""
        pending = self.pending
        is_searching = self._resume_searches_at < inf
        return SavedState(
            turns=self.round_robin.copy(),
            usage_history=self.usage_history.copy(),
            weights=self.admission.fair_share.saved_weights(),
            recent_preemptors=set(self.preemptor.eligibility.recent_preemptors),
            deferrals=self.preemptor.deferrals.copy(),
            turnover=self.preemptor.turnover.copy(),
            move_retries=pending.saved_move_retries(),
            host_choices=dict(self.admission.backfill.host_choices),
            unschedulable=pending.marked(pending.unschedulable),
            preemption_failed=pending.marked(pending.preemption_failed) if is_searching else [],
            cycle_is_due=self.overrun or self._inputs_changed or bool(self.state.freed_hosts),
            preemptor_wake_at=self.preemptor.wake_at,
            resume_searches_at=self._resume_searches_at,
            restart_searches=self._restart_searches,
        )

    def restore_state(self, saved: SavedState) -> None:
        """Take over the live engine's saved state. This engine must hold the same records, and be in sync with them."""
        self.pending.restore_turns(saved.turns)
        self.usage_history.restore(saved.usage_history)
        self.admission.fair_share.restore_weights(saved.weights)
        self.admission.backfill.host_choices = saved.host_choices
        self.preemptor.eligibility.recent_preemptors = saved.recent_preemptors
        self.preemptor.turnover = saved.turnover
        # A grant that is known not to fit takes no turn in fair order. That knowledge is old once a cycle is due.
        self.pending.unschedulable[:] = False if saved.cycle_is_due else self.pending.mask_of(saved.unschedulable)
        self._restore_searches(saved)
        # Loading the records has fired triggers that the live engine never saw.
        self._last_workload = self._workload()
        self.state.freed_hosts.clear()
        # A series of searches goes on as if its pause had ended. A new trigger would have it start over afterwards.
        is_searching = saved.resume_searches_at < inf
        self._inputs_changed = saved.cycle_is_due and not is_searching
        if saved.cycle_is_due and is_searching:
            self._resume_searches_at = self.clock.now

    def _restore_searches(self, saved: SavedState) -> None:
        self.pending.preemption_failed[:] = self.pending.mask_of(saved.preemption_failed)
        self.preemptor.wake_at = saved.preemptor_wake_at
        self.preemptor.deferrals = saved.deferrals
        self.pending.restore_move_retries(saved.move_retries)
        self._resume_searches_at = saved.resume_searches_at
        self._restart_searches = saved.restart_searches

    def _schedule_and_answer(self) -> None:
        # A request with `wait=False` is pending only during this call, yet raises its queue's fair share meanwhile.
        # Start or refuse those first, with preemption off, so that nothing is evicted for demand that will vanish.
        transient = [grant_id for grant_id in self.unanswered if not self.state.grants[grant_id].waits]
        if transient:
            self._run_cycles(preemption=False)
            self.answer([grant_id for grant_id in transient if grant_id in self.unanswered])
        self._run_cycles(preemption=True)
        if self._serve_owners():  # The cycle may have withdrawn a nomination, or started one for a borrower.
            self._run_cycles(preemption=True)
        if self.unanswered:
            self.answer(list(self.unanswered))

    def answer(self, grant_ids: list[str]) -> None:
        """Store why each of these pending grants has not started, and refuse those that will not wait."""
        now = self.clock.now
        entries = [self.accounts.entries[grant_id] for grant_id in grant_ids]
        # All are explained first, so that each explanation sees the same state.
        reasons = []
        for entry in entries:
            self.state.steps.take(2)
            reasons.append(self._reasons.explain(entry, now, expected=False).reason)
        for entry, reason in zip(entries, reasons, strict=True):
            self.state.steps.count()
            grant = entry.grant
            # A request that no host matches is refused, but one that was requeued or held waits for such a host.
            if grant.waits and (reason.code != "unmatched" or grant.restarts or grant.eligible_at is not None):
                self.lifecycle.put(replace(grant, reason=reason, failures=0))
            else:
                self.lifecycle.refuse(grant, reason)
        self.sync()

    def _run_cycles(self, *, preemption: bool) -> None:
        """Run a cycle if one is due, and further ones for as long as a cycle asks for a retry."""
        self.sync()
        now = self.clock.now
        if not self.pending:
            self.state.freed_hosts.clear()
            return
        if not self._check_triggers(now):
            return
        self.pending.compact()
        retry_starts = retry_preemption = True
        while self.pending and (retry_starts or retry_preemption):
            start_nominated(self.lifecycle, self.accounts, self.sync)
            if retry_preemption and self._resume_searches_at == inf:  # A new series of searches begins.
                self.pending.preemption_failed[:] = False
                self.preemptor.wake_at = inf
                self.preemptor.deferrals.begin_series(now)
            max_searches = _MAX_SEARCHES if preemption and retry_preemption else 0
            result = Cycle(
                self,
                self.admission,
                self.preemptor,
                now,
                max_searches=max_searches,
                steps_for_victims=self.steps_for_victims,
            ).run()
            retry_starts = result.retry_starts
            retry_preemption = False
            if max_searches:
                self._schedule_further_searches(now, finished=result.searches_left > 0)
                retry_preemption = result.retry_preemption and self._resume_searches_at == inf
        self._inputs_changed = not preemption  # After cycles without preemption, one with it is still due.

    def _check_triggers(self, now: float) -> bool:
        """Take note of the triggers that have fired, and return whether a cycle is due."""
        workload = self._workload()
        if workload != self._last_workload:
            self._last_workload = workload
            self._inputs_changed = True
            self.preemptor.eligibility.recent_preemptors.clear()
        if now >= self.preemptor.wake_at:
            # A time that has passed would call for cycles without end while a series of searches lasts.
            self.preemptor.wake_at = inf
            self._inputs_changed = True
        if self._inputs_changed or self.state.freed_hosts:
            self._restart_searches = self._resume_searches_at < inf
            return True
        return now >= self._resume_searches_at

    def _workload(self) -> object:
        """Return a value that changes when work comes or goes, or when the fleet's capacity changes."""
        return self.accounts.workload_version, tuple(self.accounts.capacity.total)

    def _schedule_further_searches(self, now: float, *, finished: bool) -> None:
        """Set when the searches for victims go on. `finished` says that the last cycle had searches to spare.

        A series is finished before it starts over. Otherwise frequent triggers would spend every cycle's searches on
        the same first grants.
        """
        if not finished:
            self._resume_searches_at = now + _SEARCH_PAUSE_S
        elif self._restart_searches:
            self._restart_searches = False
            self.pending.preemption_failed[:] = False
            self.preemptor.deferrals.begin_series(now)
            self._resume_searches_at = now + _SEARCH_PAUSE_S
        else:
            self._resume_searches_at = inf


def _scheduling_inputs(entry: GrantAccount) -> tuple[object, ...]:
    """Return the parts of an account whose change may let a pending grant start."""
    amounts = entry.use, entry.ending, entry.requested, entry.nominated
    can_suspend = (
        entry.grant.suspends_for_others and entry.grant.state == "active" and entry.grant.slots[0].resize_to_mib is None
    )
    marks = entry.grant.gives_way, entry.grant.awaited, can_suspend
    return entry.grant.request, entry.grant.in_line, amounts, marks, entry.planned, entry.deferred
