"""Retries: which attempts are followed by another, after what pause, at what size, and away from which GPUs.

A grant that is retried drains as any other, is accounted for that attempt, and is then pending again under two holds.
One is the pause. The other is lifted by a renewal: only the grant's holder can start the command again, and it may
have been lost with its host, so the next attempt takes no room until the holder has shown that it is there.
"""

from gpuslice_placer.engine.jobs.larger_size import larger_terms
from gpuslice_placer.engine.lifecycle.lifecycle import RENEWAL_HOLD
from gpuslice_placer.engine.lifecycle.results import result_of
from gpuslice_placer.engine.model.demand import SlotDemand
from gpuslice_placer.engine.model.records import Grant, Hold, replace
from gpuslice_placer.engine.scheduler.scheduler import Scheduler
from gpuslice_shared.base.backoff import backoff_s
from gpuslice_shared.base.states import DETACHED_TAG, Result
from gpuslice_shared.base.units import format_duration, format_size

_ALWAYS_RETRIED: tuple[Result, ...] = ("failed", "out_of_memory", "lost")
_FIRST_PAUSE_S = 2.0
_MAX_PAUSE_S = 600.0
_MAX_FAULTED_GPUS = 64  # A grant avoids only the GPUs of its latest faults.
_HAS_FAILED: dict[Result, str] = {
    "failed": "failed",
    "out_of_memory": "ran out of memory",
    "lost": "was lost",
    "timed_out": "timed out",
    "preempted": "was preempted",
    "drained": "was stopped by a drain",
}
_AWAITS_RENEWAL = Hold(RENEWAL_HOLD, "Its next attempt waits for a renewal, which shows that its holder is there.")


class Retries:
    """The lifecycle's `RetryPolicy`. It keeps no state: all that it knows is in the grant's record."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def wants_retry(self, grant: Grant) -> bool:
        """Whether a draining grant is to have another attempt, going by what is known of this one so far."""
        request = grant.request
        if grant.started_at is None or len(grant.earlier_results) >= request.retries:
            return False
        if grant.outcome == "preempted" and request.requeue:
            return False  # It starts again anyway, and that uses up no retry.
        if grant.outcome == "released" and grant.reason is None and grant.exit_code is None:
            return False  # It was given back, whatever had happened in it.
        start = self._scheduler.clock.now + _pause_s(grant)
        if grant.deadline is not None and start + (request.time_limit or 0) > grant.deadline:
            return False
        result = result_of(grant)
        if grant.outcome == "expired" and result == "lost" and DETACHED_TAG not in request.tags:
            return False  # Its holder is gone. Only a detached job has a dispatcher that outlives the holder.
        return result in _ALWAYS_RETRIED or result in request.retry_on

    def next_attempt(self, drained: Grant, pending: Grant) -> tuple[Grant, str]:
        """Return the record with which a grant waits for its next attempt, and a message that tells its user why.

        `drained` is the record at the end of the last attempt, and `pending` is that record made pending again.
        """
        result = result_of(drained)
        message = _what_happened(drained, result)
        if result == "out_of_memory" and (terms := larger_terms(self._scheduler, drained)):
            pending = pending.with_terms(**terms)
            needs = self._scheduler.accounts.demand(pending.request, pending.user).counts
            message += f" It now asks for {'; '.join(dict.fromkeys(map(_size_of, needs)))}."
        pause = _pause_s(drained)
        message += f" The next follows a pause of {format_duration(pause)}."

        faulted = tuple(dict.fromkeys((*drained.faulted_gpus, *self._faulted_gpus(drained))))
        earlier_results = (*drained.earlier_results, result)
        pending = replace(pending, earlier_results=earlier_results, faulted_gpus=faulted[-_MAX_FAULTED_GPUS:])
        pending = pending.with_hold(Hold("retry", message, until=self._scheduler.clock.now + pause))
        return pending.with_hold(_AWAITS_RENEWAL) if pending.request.ttl else pending, message

    def _faulted_gpus(self, grant: Grant) -> list[tuple[str, str]]:
        """Return the host and UUID of each of the grant's GPUs that has had a fault during this attempt."""
        since = grant.started_at or 0.0
        told_by = {notice.host for notice in grant.notices if notice.code == "unhealthy" and notice.at >= since}
        faulted = []
        for slot in grant.slots:
            host = self._scheduler.state.hosts.get(slot.host)
            if host is None:
                continue
            gpus = [host.by_uuid[device.gpu] for device in slot.devices if device.gpu in host.by_uuid]
            blamed = [gpu for gpu in gpus if gpu.problem or gpu.uuid in host.backed_off]
            if not blamed and slot.host in told_by:
                blamed = gpus  # The fault is over, and its notice does not say in a field which GPU had it.
            faulted += [(slot.host, gpu.uuid) for gpu in blamed]
        return faulted


def _pause_s(grant: Grant) -> float:
    """Return the pause that follows the grant's present attempt."""
    return backoff_s(len(grant.earlier_results) + 1, _FIRST_PAUSE_S, _MAX_PAUSE_S)


def _size_of(need: SlotDemand) -> str:
    return f"{need} and {format_size(need.host_memory_mib)} of host memory" if need.host_memory_mib else str(need)


def _what_happened(grant: Grant, result: Result) -> str:
    text = f"Attempt {len(grant.earlier_results) + 1} of {grant.request.retries + 1} {_HAS_FAILED[result]}"
    if result == "failed" and grant.exit_code:
        text += f" with exit code {grant.exit_code}"
    return f"{text}. {grant.reason.message}" if grant.reason else f"{text}."
