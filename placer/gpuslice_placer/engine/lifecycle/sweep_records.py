"""The changes to a sweep's record that follow from those of its jobs. Both are stored, or undone, together."""

from math import inf, nextafter

from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.records import Grant, replace
from gpuslice_placer.engine.model.sweep import new_sweep, sweep_key, with_result_of
from gpuslice_shared.base.sweep_reruns import REPLACES_TAG, earlier_counts, without_replaced


def follow_job(state: State, old: Grant | None, grant: Grant, now: float) -> None:
    """Begin, count in or end the grant's sweep, if it has one. `grant` has just been stored in place of `old`."""
    key = sweep_key(grant)
    if key is None:
        return
    stored = state.sweep_names.get(key)
    if old is None and not grant.live and not (stored and grant.state == "refused"):
        return  # It had ended before and is only amended, or it is refused and there is no sweep to count it.
    tags = grant.request.tags
    sweep = stored or replace(new_sweep(key, grant), results=earlier_counts(tags))
    if old is None and REPLACES_TAG in tags:
        sweep = replace(sweep, results=without_replaced(sweep.results, tags))
    asked = grant.request.max_running
    if old is None and grant.live and asked and asked != sweep.asked_max_running:
        sweep = replace(sweep, max_running=asked, asked_max_running=asked)
    if old is None and not set(grant.request.notify) <= set(sweep.notify):
        sweep = replace(sweep, notify=tuple(sorted({*sweep.notify, *grant.request.notify})))
    if _is_placed(old) != _is_placed(grant):
        # The turn comes just after `now`, so that a request of the same instant goes first too.
        sweep = replace(sweep, turn_at=nextafter(now, inf))
    if sweep.started_at is None and grant.started_at is not None:
        sweep = replace(sweep, started_at=grant.started_at)
    if not grant.live:
        sweep = replace(sweep, results=with_result_of(sweep, grant))
        if key not in state.sweep_jobs and not sweep.missing_jobs:
            sweep = replace(sweep, ended_at=now)
    if sweep is not stored:
        state.put_sweep(sweep)


def _is_placed(grant: Grant | None) -> bool:
    return grant is not None and grant.live and grant.state != "pending"
