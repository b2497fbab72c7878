"""The rules that give a grant its result: whether its work succeeded, and if not, why not.

A state says how a grant gave up its room, and an exit code says what its command returned. Neither is enough, since a
command that is stopped may save its work and exit with 0. The first of these rules that applies decides:

1. The work was stopped from outside before it had succeeded. The result names the cause.
2. A process was killed for using too much memory. As in Slurm, the exit code does not matter then.
3. The exit code decides. A grant that had no command, and that its holder gave back, has succeeded.

An agent takes a command's exit code only until it begins to end the slot, and repeats it when it confirms the end. So a
code in a slot proves that the command exited by itself, and all the facts are in once the last slot has ended.
"""

from gpuslice_placer.engine.model.records import Grant, replace
from gpuslice_shared.base.states import DETACHED_TAG, Result

# The grants that expire share one reason code, so the start of the message tells the causes apart.
# Stored grants have these words, so they must not change.
AT_TIME_LIMIT = "It reached its time limit"
TOO_LATE_TO_START = "It did not start in time"
WITHDRAWN = "It was withdrawn"
_EXPIRIES: dict[str, Result] = {AT_TIME_LIMIT: "timed_out", TOO_LATE_TO_START: "timed_out", WITHDRAWN: "cancelled"}


def result_of(grant: Grant) -> Result:
    """Return the result of a grant's last run, once its slots have ended. The grant may still be draining."""
    out_of_memory = _ran_out_of_memory(grant)
    stop = _stop_of(grant)
    if stop and not commands_succeeded(grant):
        return "out_of_memory" if stop == "failed" and out_of_memory else stop
    if out_of_memory:
        return "out_of_memory"
    return "failed" if grant.exit_code else "succeeded"


def with_result(grant: Grant) -> Grant:
    """Return the grant with its result, if it has ended. Records from release 0.3.0 were stored without one."""
    return grant if grant.live or grant.result else replace(grant, result=result_of(grant))


def with_exit_code(grant: Grant, code: int | None) -> Grant:
    """Return the grant with an exit code that a client reports. Only one that has started takes one, and only once.

    The result of an ended grant stays, since its dependants, its sweep and its notifications have acted on it.
    """
    if code is None or grant.exit_code is not None or grant.started_at is None:
        return grant
    if grant.state == "draining":  # The command was still running when the grant was told to end.
        return replace(grant, exit_code=code, stopped_as=_stop_of(grant) or "cancelled")
    return replace(grant, exit_code=code)


def commands_succeeded(grant: Grant) -> bool:
    """Whether the agents have seen every member's command exit with 0 by itself."""
    return bool(grant.slots) and all(slot.exit_code == 0 and not slot.out_of_memory for slot in grant.slots)


def is_memory_kill(code: str, message: str) -> bool:
    """Whether an agent's notice says that a process was killed for its memory. An overrun may be a mere warning."""
    return code == "out_of_memory" or (code == "overrun" and ", so gpuslice stopped " in message)


def _ran_out_of_memory(grant: Grant) -> bool:
    if any(slot.out_of_memory for slot in grant.slots):
        return True
    # Release 0.3.0 kept only the notice. One from before the last start is about an earlier run.
    since = grant.started_at
    return since is not None and any(
        notice.at > since and is_memory_kill(notice.code, notice.message) for notice in grant.notices
    )


def _stop_of(grant: Grant) -> Result | None:
    """Return the result that follows from what ended the grant, or None if its work came to an end by itself."""
    if grant.stopped_as:
        return grant.stopped_as
    outcome = grant.outcome if grant.live else grant.state
    match outcome:
        case "refused" | "failed":
            return "failed"
        case "preempted" | "lost":
            return outcome
        case "expired":
            return _expiry_of(grant)
    if grant.reason:
        return "drained" if grant.reason.code == "drained" else "cancelled"
    if grant.started_at is None or (grant.exit_code is None and _had_command(grant)):
        return "cancelled"
    return None


def _expiry_of(grant: Grant) -> Result:
    """Return the result of a grant that has expired. It is lost if its holder is: no renewal came, or `run` died."""
    if grant.reason is None:
        return "lost"
    if grant.reason.code == "idle":
        return "timed_out"
    message = grant.reason.message
    return next((result for start, result in _EXPIRIES.items() if message.startswith(start)), "lost")


def _had_command(grant: Grant) -> bool:
    """Whether something ran in the grant that would have brought an exit code, had it come to its end."""
    if grant.replica or grant.awaits_exit_code or DETACHED_TAG in grant.request.tags:
        return True
    return any(slot.had_command or slot.exit_code is not None for slot in grant.slots)
