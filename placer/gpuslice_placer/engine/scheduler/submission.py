"""New requests: deduplicate, validate, start at once if nothing competes, and otherwise queue or refuse."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuslice_placer.engine.lifecycle.clock import Clock
from gpuslice_placer.engine.lifecycle.idempotency import Submission, check_names
from gpuslice_placer.engine.model.demand import Demand
from gpuslice_placer.engine.model.records import Grant, Reason, replace
from gpuslice_placer.engine.model.steps import OutOfSteps
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.transaction import place_within_limits
from gpuslice_placer.engine.scheduler.batch_start import start_together
from gpuslice_placer.engine.scheduler.binding import Binder
from gpuslice_placer.engine.scheduler.overrun import start_new_grants
from gpuslice_placer.engine.scheduler.scheduler import Scheduler
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.times import check_range, is_time_of_day, moment
from gpuslice_shared.base.units import format_duration
from gpuslice_shared.spec.request import Request

_STEPS_PER_REQUEST = 8  # What a request costs apart from its searches: its records, its account and its reason.


class Validated(NamedTuple):
    """A call's submissions, sorted into repeats and new requests."""

    # For each submission: the live grant that it repeats, the index of an earlier one that it repeats, or None.
    repeats: list[Grant | int | None]
    # The submissions that repeat nothing, each with its request completed by its class's and queue's defaults.
    new: list[tuple[Submission, Request]]


class Submitter:
    """Turns submissions into grants, each of which has started, is pending, or is refused."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._lifecycle = scheduler.lifecycle
        self._state = scheduler.state
        self._clock = scheduler.clock
        # Each gets a new grant before it is stored, and returns it, perhaps with a hold; or a reason to refuse it.
        self.gates: list[Callable[[Grant], Grant | Reason]] = []
        # What the engine does about holds after an event. A dry run must do it before it is undone.
        self.settle_holds: Callable[[], None] = scheduler.schedule_pending

    def validate(self, submissions: Sequence[Submission]) -> Validated:
        """Find the repeats and complete the new requests, or raise the error that `submit` would. Nothing changes."""
        repeats = check_names(self._state, submissions)
        new = []
        for submission, repeated in zip(submissions, repeats, strict=True):
            self._state.steps.take()
            if repeated is None:
                new.append((submission, self._scheduler.config.complete(submission.request)))
        for _, request in new:
            self._state.steps.count()
            _start_window(request, self._clock)
            _check_max_memory(request)
        Binder(self._state, [submission for submission, _ in new])  # This checks the names of dependencies.
        return Validated(repeats, new)

    def submit(self, submissions: Sequence[Submission], *, dry_run: bool = False) -> list[Grant]:
        """Return a grant for each submission, in order. The new requests are placed together.

        If the caller has set a limit of steps, this may raise `OutOfSteps`. No record has then changed.
        """
        self._state.steps.take(_STEPS_PER_REQUEST * len(submissions))
        repeats, new = self.validate(submissions)
        created = iter(self._dry_run(new) if dry_run else self._create_or_undo(new))
        grants: list[Grant] = []
        for repeated in repeats:
            if repeated is None:
                grants.append(next(created))
            elif isinstance(repeated, int):
                grants.append(grants[repeated])
            else:
                grants.append(self._scheduler.with_current_reason(self._latest(repeated)))
        return grants

    def _dry_run(self, new: list[tuple[Submission, Request]]) -> list[Grant]:
        """Really submit the requests and then undo that, so that the answer cannot differ from a real one."""
        scheduler = self._scheduler
        answers = None
        scheduler.sync()
        saved = scheduler.saved_state()
        # The scheduler's checkpoint restores nothing if an exception passes through it.
        with scheduler.checkpoint(), self._lifecycle.checkpoint(), suppress(OutOfSteps):
            grants, _ = self._create_grants(new)
            if any(grant.held for grant in grants):
                self.settle_holds()
            answers = [self._dry_run_answer(self._latest(grant)) for grant in grants]
        if not (saved.cycle_is_due or scheduler.overrun):
            # Undoing the records has made a cycle due. That must not run: time has passed since the last cycle, so it
            # might start or stop real work, and a dry run is to change nothing.
            scheduler.restore_state(saved)
        if answers is None:
            raise OutOfSteps
        return answers

    def _dry_run_answer(self, grant: Grant) -> Grant:
        self._state.steps.take()
        if grant.promised and (not grant.waits or self._waits_only_for_idle_work(grant)):
            grant = replace(grant, state="preparing", reason=None, slots=grant.promised, promised=())
        return _without_ids(self._scheduler.with_current_reason(grant))

    def _waits_only_for_idle_work(self, grant: Grant) -> bool:
        """Whether all that is leaving the nominated grant's hosts and limits was idle, so that it starts in moments."""
        accounts = self._scheduler.accounts
        hosts, limits = {slot.host for slot in grant.promised}, set(accounts.entries[grant.id].limits)
        nearby = [entry.grant for entry in accounts.leaving.values() if entry.is_on_or_under(hosts, limits)]
        return bool(nearby) and all(each.idle for each in nearby)

    def _create_or_undo(self, new: list[tuple[Submission, Request]]) -> list[Grant]:
        """Make the grants and learn from their demands, or leave the records as they were if the steps run out."""
        state = self._state
        earlier = state.take_changes()
        try:
            grants, demands = self._create_grants(new)
        except OutOfSteps:
            self._lifecycle.undo(state.take_changes())
            state.take_changes()  # The undoing is logged too, but the store has seen none of it.
            raise
        finally:
            if earlier:
                earlier.extend(state.changes)
                state.changes = earlier
        for demand in demands:
            state.steps.count()
            self._scheduler.learn_from(demand)
        return grants

    def _create_grants(self, new: list[tuple[Submission, Request]]) -> tuple[list[Grant], list[Demand]]:
        """Make a grant for each request, and schedule those that were queued. Also return the demands to learn from."""
        scheduler, now = self._scheduler, self._clock.now
        binder = Binder(self._state, [submission for submission, _ in new])
        demands = []
        queued = []
        grants: dict[int, Grant] = {}
        for index in binder.order:
            self._state.steps.take()
            submission, request = new[index]
            grant = self._new_grant(submission, request)
            if request.after or request.after_any:
                grant = replace(grant, dependencies=binder.dependencies(index, lambda each: self._latest(grants[each])))
            grants[index] = grant
            if reason := _missed_deadline(grant, now):
                self._lifecycle.refuse(grant, reason)
                continue
            if problem := scheduler.config.grace_problem(submission.request):
                self._lifecycle.refuse(grant, Reason("quota", f"Queue {problem}."))
                continue
            gated = self._through_gates(grant)
            if isinstance(gated, Reason):
                self._lifecycle.refuse(grant, gated)
                continue
            grant = gated
            entry = scheduler.accounts.blank_account(grant)
            if len(new) == 1 and not grant.held and self._nothing_competes(entry):
                is_queued = self._start_or_queue(entry)
            else:
                is_queued = self._queue_or_refuse(entry)
            if is_queued and not grant.held:
                queued.append(grant.id)
            if grant.id in self._state.grants:
                self._lifecycle.timers.watch(grant, now)
            demands.append(entry.demand)
        if len(queued) > 1:
            start_together(scheduler, queued, now)
        if queued:
            scheduler.schedule_pending()
            if scheduler.overrun:
                start_new_grants(scheduler, queued)
        return [self._latest(grants[index]) for index in range(len(new))], demands

    def _new_grant(self, submission: Submission, request: Request) -> Grant:
        asked = None if request is submission.request else submission.request
        grant = self._lifecycle.new_grant(request, submission.user, submission.attempt, asked)
        if submission.reports_exit_code:
            grant = replace(grant, awaits_exit_code=True)
        if submission.submitted_by:
            grant = replace(grant, submitted_by=submission.submitted_by)
        if request.earliest or request.deadline:
            earliest, deadline = _start_window(request, self._clock)
            grant = replace(grant, earliest=earliest, deadline=deadline)
        return grant

    def _through_gates(self, grant: Grant) -> Grant | Reason:
        for gate in self.gates:
            gated = gate(grant)
            if isinstance(gated, Reason):
                return gated
            grant = gated
        return grant

    def _nothing_competes(self, entry: GrantAccount) -> bool:
        """Whether no other grant, reservation or time bears on the grant's start, so that it needs no cycle."""
        scheduler, request = self._scheduler, entry.grant.request
        if scheduler.pending or scheduler.accounts.nominated or scheduler.future.active or scheduler.booked:
            return False
        return not (request.earliest or request.deadline or scheduler.future.is_planned(entry))

    def _start_or_queue(self, entry: GrantAccount) -> bool:
        """Start a grant with which nothing competes, or else queue or refuse it. Return whether it was queued."""
        scheduler, grant = self._scheduler, entry.grant
        found = None
        if not scheduler.accounts.is_forbidden(entry):
            found = place_within_limits(scheduler.accounts, scheduler.solver, entry, None)
        if isinstance(found, list):
            scheduler.start_unsynced(entry, found)
            return False
        # Where a queue's limits may be the cause, even a refusal goes through the scheduler, which can explain those.
        # Only the scheduler displaces idle grants.
        if grant.request.wait or found is not None or scheduler.config.queues or scheduler.accounts.idle:
            return self._queue_or_refuse(entry)
        self._lifecycle.refuse(grant, scheduler.explainer.explain(entry.demand).reason)
        return False

    def _queue_or_refuse(self, entry: GrantAccount) -> bool:
        """Queue the grant, unless it would not fit even on an empty fleet. Return whether it was queued."""
        explainer = self._scheduler.explainer
        if not explainer.could_ever_fit(entry.demand):
            self._lifecycle.refuse(entry.grant, explainer.explain(entry.demand).reason)
            return False
        self._lifecycle.put(entry.grant)
        return True

    def _latest(self, grant: Grant) -> Grant:
        """Return the grant's newest record. Once it has ended, that is only in the change log."""
        return self._state.grants.get(grant.id) or self._state.changes.grants[grant.id][1]


def _check_max_memory(request: Request) -> None:
    """Raise BadInput if a `max_memory` would have no effect. The isolation may have come from the request's class."""
    for role in request.parts().values():
        if role.max_memory and role.weakest != "timeslice" and not request.retries:
            raise BadInput(
                f"max_memory: only a time-slice share can grow, and the isolation is {role.weakest}; "
                "with retries, it would limit the size of the next attempts"
            )


def _start_window(request: Request, clock: Clock) -> tuple[float | None, float | None]:
    """Return the request's earliest start and its deadline as times, or raise BadInput."""
    earliest = _parse_time("earliest", request.earliest, clock, after=0)
    deadline = _parse_time("deadline", request.deadline, clock, after=earliest or 0)
    if request.deadline and not request.time_limit:
        raise BadInput("deadline: needs a time_limit, which must end by then")
    if earliest and request.earliest and request.deadline and is_time_of_day(request.earliest):
        # A daily window, such as 22:00 to 06:00, may be open already. If the job still fits in it, it starts now.
        next_deadline = moment(request.deadline, clock.now, clock.utc_offset)
        if is_time_of_day(request.deadline) and clock.now + (request.time_limit or 0) <= next_deadline < earliest:
            return None, next_deadline
    return earliest, deadline


def _parse_time(field: str, text: str | None, clock: Clock, *, after: float) -> float | None:
    if not text:
        return None
    try:
        return check_range(text, moment(text, clock.now, clock.utc_offset, after))
    except BadInput as error:
        raise BadInput(f"{field}: {error}") from None


def _missed_deadline(grant: Grant, now: float) -> Reason | None:
    """Return why the grant cannot end by its deadline, however soon it starts, or None if it can."""
    start = max(now, grant.earliest or now)
    limit = grant.request.time_limit or 0
    if grant.deadline is None or start + limit <= grant.deadline:
        return None
    left = grant.deadline - start
    if left <= 0:
        return Reason(
            "deadline", "Its deadline has passed." if start == now else "Its deadline is not after its earliest start."
        )
    return Reason(
        "deadline",
        f"Its time limit is {format_duration(limit)}, and only {format_duration(left)} is left until its deadline.",
    )


def _without_ids(grant: Grant) -> Grant:
    """Return the grant without its ids, which will be given out again, and as active if it was placed."""
    slots = tuple(replace(slot, id="") for slot in grant.slots)
    grant = replace(grant, dependencies=tuple(replace(each, id="") for each in grant.dependencies))
    return replace(
        grant, id="", name=grant.request.name or "", number=0, state="active" if slots else grant.state, slots=slots
    )
