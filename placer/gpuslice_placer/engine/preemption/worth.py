"""The rule of worth: how long a request must have waited before work may be stopped for it.

It applies to every stop but those that reclaim a quota or preempt by priority. docs/benchmarks.md has the measurements
behind the factor.
"""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Literal, NamedTuple

import numpy as np

from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.model.demand import BILLION
from gpuslice_placer.engine.preemption.candidates import CandidateIndex
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_shared.base.units import counted, format_duration

_WAIT_FACTOR = 10  # The request's GPU time of waiting, for each unit of GPU time that the stop would lose.
_LONGEST_WAIT_S = 12 * 3600.0  # After this, any stop is worth it.
_ROUNDING = 1e-9  # A lower bound is shrunk by this part, lest rounding lift it too high.


class Deferral(NamedTuple):
    """A stop that would make room for a pending grant, and that is put off."""

    cause: Literal[
        "worth", "min_runtime", "reclaim_after", "turnover", "earlier_request", "cannot_suspend", "cannot_stop"
    ]
    until: float  # When the stop is made, if nothing changes.
    review_at: float  # Until then, no search for a stop that must be worth it is repeated.
    victims: int = 0
    lost: float = 0  # In GPU-seconds, when the victims were found.
    suspends: bool = False  # Whether all of them would be suspended.
    obstacle: str = ""  # For `cannot_suspend` and `cannot_stop`, a clause that says why.
    running_on: tuple[str, ...] = ()  # For the same two, the ids of the grants that would have made room.
    spared: tuple[str, ...] = ()  # For `turnover`, the ids of the victims, which no later request may take meanwhile.


def lost_work(victims: Sequence[GrantAccount], copy_s: Mapping[str, float], now: float) -> float:
    """Return the GPU-seconds that these victims would lose. `copy_s` is as in `PreemptionPlan.suspended`."""
    return sum(
        victim.use[0] / BILLION * copy_s.get(victim.grant.id, now - victim.grant.unsaved_since(now))
        for victim in victims
    )


def worth_it_at(
    incoming: GrantAccount, victims: Sequence[GrantAccount], copy_s: Mapping[str, float], now: float
) -> float:
    """Return `now` if stopping the victims for the pending grant is worth it, and else a time by which it will be.

    A victim counts for no more than the time between its start, or its last checkpoint, and the start of the wait.
    Otherwise the work to be lost would grow faster than the wait, which could then never catch up.

    That cap has two exceptions. A victim that is suspended counts for its whole `copy_s`, since the copy takes as long
    however young it is. And if the pending grant is itself suspended, a victim with several GPUs counts for all its
    unsaved work. Such a grant has no choice of victims, and would often cost the fleet far more than it gains.
    """
    since = incoming.grant.waits_since
    gpus = incoming.requested[0] / BILLION or 1  # A request without GPUs counts as one for a whole GPU.
    counted_now = counted_at_most = 0.0
    for victim in victims:
        if victim.grant.id in copy_s:
            so_far = longest = copy_s[victim.grant.id]
        else:
            unsaved_since = victim.grant.unsaved_since(now)
            in_full = incoming.grant.suspension and victim.use[0] > BILLION
            longest = inf if in_full else abs(since - unsaved_since)
            so_far = min(longest, now - unsaved_since)
        counted_now += victim.use[0] / BILLION * so_far
        counted_at_most += victim.use[0] / BILLION * longest

    def due(work: float) -> float:
        return since + min(_WAIT_FACTOR * work / gpus, _LONGEST_WAIT_S)

    return now if due(counted_now) <= now else due(counted_at_most)


def earliest_worth_it(candidates: CandidateIndex, rows: Array, since: Array, charge: Array, now: float) -> Array:
    """Return a lower bound on `worth_it_at` for each row's candidate as a victim of a suspended grant.

    `since` and `charge` are those of the suspended grants, with one element for each of the rows. A suspendable
    candidate counts as the cheaper of a stop and a suspension, unless the last search found that it can be suspended.

    It restates the rule for single victims in arrays, since each cycle asks it about all suspended grants. A bound that
    is too late delays resumes, so a property test compares the two functions.
    """
    size, unsaved_since = candidates.size.take(rows), np.minimum(now, candidates.unsaved_since.take(rows))
    is_wide = size > BILLION
    stop_s = np.minimum(now - unsaved_since, np.where(is_wide, inf, abs(since - unsaved_since)))
    suspend_s = np.where(candidates.suspendable.take(rows), candidates.copy_s.take(rows), inf)
    lost_s = np.where(candidates.can_suspend.take(rows), suspend_s, np.minimum(stop_s, suspend_s))
    wait_s = _WAIT_FACTOR * lost_s * size / np.maximum(charge, 1)
    # A wide victim's unsaved work grows faster than the wait, so a stop that is not yet worth it will not become so.
    wait_s[is_wide & (since + wait_s * (1 - _ROUNDING) > now)] = inf
    return np.asarray(since + np.minimum(wait_s, _LONGEST_WAIT_S) * (1 - _ROUNDING))


def describe(deferral: Deferral, queue: str, now: float) -> str:
    """Return the sentence that tells a user of `queue` why nothing has been stopped yet, and when it will be."""
    if deferral.cause in ("cannot_suspend", "cannot_stop"):
        verb = "Stopping" if deferral.cause == "cannot_stop" else "Suspending"
        return f"{verb} {counted(deferral.victims, 'grant')} would make room, but {deferral.obstacle}."
    left = format_duration(max(1, deferral.until - now))
    if deferral.cause == "reclaim_after":
        return f"Nothing is stopped for it for another {left}, because of the reclaim_after of queue {queue}."
    action = f"{'Suspending' if deferral.suspends else 'Stopping'} {counted(deferral.victims, 'grant')}"
    if deferral.cause == "min_runtime":
        return f"{action} would make room, but a min_runtime puts that off for {left}."
    if deferral.cause == "turnover":
        return f"{action} would make room, but other work is likely to end sooner, so that is put off for {left}."
    if deferral.cause == "earlier_request":
        return f"{action} would make room, but an earlier request may need that room, so that is put off for {left}."
    lost = f"{format_duration(max(1, deferral.lost))} of GPU time"
    return f"{action} would make room, but lose {lost}; its wait will be worth that in {left}."
