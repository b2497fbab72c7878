"""The warning for a pending request that its queue's present settings could never admit, and what would work."""

from dataclasses import replace
from itertools import islice
from math import inf
from shlex import quote

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.demand import BILLION
from gpuslice_placer.engine.model.membership import QueueAccess
from gpuslice_placer.engine.model.records import Grant
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.spec.request import Request

_MAX_QUEUES_NAMED = 3
_MAX_GPUS_TRIED = 16
_Change = tuple[str, dict[str, object]]  # Flags as the user would type them, and the fields that they set.


def never_admitted(engine: Engine, grant: Grant, access: QueueAccess) -> str | None:
    """Return the warning, or None unless the grant is pending in a queue that would refuse it on an idle fleet."""
    if grant.state != "pending" or grant.promised or not engine.config.queues:
        return None
    if not _is_ruled_out(engine, grant) or _could_use_a_booking(engine, grant):
        return None
    if flags := _flags_that_work(engine, grant, access):
        advice = " or ".join(f"`{each}`" for each in flags) + " would work"
    else:
        advice = f"no other queue that {grant.user} may use could either, so ask for less, or ask an admin"
    return f"With its present settings, queue {grant.request.queue} could never admit this request; {advice}."


def _is_ruled_out(engine: Engine, grant: Grant) -> bool:
    """Whether a limit of the grant's queue is too low for it, or the queue's pool has no host that could hold it."""
    accounts = engine.scheduler.accounts
    entry = accounts.entries.get(grant.id) or accounts.blank_account(grant)
    if engine.explainer.could_ever_fit(entry.demand):
        return accounts.is_forbidden(entry)
    return any(spec.pool for _, spec in engine.config.lineage(grant.request.queue))


def _could_use_a_booking(engine: Engine, grant: Grant) -> bool:
    """Whether its user or queue has a booking that is long and large enough for it. There it needs no quota."""
    request, accounts = grant.request, engine.scheduler.accounts
    if request.time_limit is None:
        return False
    gpus = accounts.min_charge(accounts.blank_account(grant))[0] / BILLION
    for booking in engine.state.bookings.values():
        is_owner = booking.is_for(engine.config, grant.user, request.queue)
        is_enough = request.time_limit <= booking.duration and gpus <= (booking.gpus or inf)
        if is_owner and is_enough and booking.next_occurrence(engine.now + request.time_limit):
            return _could_be_admitted(engine, grant, request.model_copy(update={"preemptible": True}))
    return False


def _flags_that_work(engine: Engine, grant: Grant, access: QueueAccess) -> list[str]:
    """Return alternatives with which the request could be admitted. Those that change the least are preferred."""
    asked = grant.asked or grant.request
    own = grant.request.queue
    others = [queue for queue in access.usable() if queue != own]

    def works(fields: dict[str, object]) -> bool:
        return _could_be_admitted(engine, grant, asked.model_copy(update=fields))

    def first_change(queue: str) -> str | None:
        return next(
            (flags for flags, fields in _changes(engine, asked, queue) if works(fields | {"queue": queue})), None
        )

    admitting = (queue for queue in others if works({"queue": queue}))
    found = [f"--queue {quote(queue)}" for queue in islice(admitting, _MAX_QUEUES_NAMED)]
    if access.may_use(own) and (flags := first_change(own)):
        found.append(flags)
    if found:
        return found
    for queue in others[:_MAX_QUEUES_NAMED]:
        if flags := first_change(queue):
            return [f"--queue {quote(queue)} {flags}"]
    return []


def _changes(engine: Engine, request: Request, queue: str) -> list[_Change]:
    """Return the changes to try in a queue: a shorter time limit, being preemptible, and then fewer GPUs."""
    changes: list[_Change] = [("", {}), ("--preemptible", {"preemptible": True})]
    if not request.roles:
        counts = range(min(request.gpus - 1, _MAX_GPUS_TRIED), 0, -1)
        changes += [(f"--gpus {count}", {"gpus": count}) for count in counts]
        changes += [(f"--preemptible --gpus {count}", {"preemptible": True, "gpus": count}) for count in counts]
    longest = engine.config.max_time_limit_of(queue)
    if longest and (request.time_limit or 0) > longest[0]:
        flag = f"--time-limit {_exact_duration(longest[0])}"
        return [(f"{flag} {flags}".strip(), fields | {"time_limit": longest[0]}) for flags, fields in changes]
    return changes[1:]


def _exact_duration(seconds: float) -> str:
    """Return a duration in the largest unit that divides it. A rounded one might be above the queue's maximum."""
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds % length == 0:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.12g}s"


def _could_be_admitted(engine: Engine, grant: Grant, request: Request) -> bool:
    if engine.config.grace_problem(request):
        return False
    try:
        complete = engine.config.complete(request)
    except BadInput:  # Its queue or class has left the config.
        return False
    accounts = engine.scheduler.accounts
    entry = accounts.blank_account(replace(grant, request=complete))
    return engine.explainer.could_ever_fit(entry.demand) and not accounts.is_forbidden(entry)
