"""The records of sweeps that have live jobs and no row: those begun under release 0.3.0, or whose row was damaged."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from gpuslice_placer.engine.model.records import Grant, replace
from gpuslice_placer.engine.model.sweep import Sweep, SweepKey, new_sweep, sweep_key, with_result_of
from gpuslice_placer.store.history import NEWEST_GRANT, EndedFilter, History, parse_grant
from gpuslice_shared.base.errors import Error
from gpuslice_shared.base.states import STATES
from gpuslice_shared.base.sweeps import NAME_TAG, SIZE_TAG


def rebuild(history: History, live_grants: Sequence[Grant], recorded: Sequence[Sweep]) -> list[Sweep]:
    """Return a record for each sweep of these grants, oldest first, that is not among the recorded ones."""
    known = {sweep.key for sweep in recorded}
    jobs: dict[SweepKey, list[Grant]] = {}
    for grant in live_grants:
        if (key := sweep_key(grant)) and key not in known:
            jobs.setdefault(key, []).append(grant)
    return [_rebuilt(history, key, live) for key, live in jobs.items()]


def _rebuilt(history: History, key: SweepKey, live: list[Grant]) -> Sweep:
    """Return the sweep of these live jobs, with the results of its ended ones.

    An earlier sweep of the same name gave its jobs the same names. So only the newest job of each name counts.
    """
    cap = live[-1].request.max_running
    notify = tuple(sorted({occasion for grant in live for occasion in grant.request.notify}))
    sweep = replace(new_sweep(key, live[0]), max_running=cap, asked_max_running=cap, notify=notify)
    tags = {tag: value for tag, value in live[0].request.tags.items() if tag in (NAME_TAG, SIZE_TAG)}
    names = {grant.name for grant in live}
    for ended in _newest_first(history, EndedFilter(STATES, key.user, tags=tags)):
        if ended.name not in names:
            names.add(ended.name)
            sweep = replace(
                sweep, results=with_result_of(sweep, ended), created_at=min(sweep.created_at, ended.created_at)
            )
    return sweep


def _newest_first(history: History, wanted: EndedFilter) -> Iterator[Grant]:
    position = NEWEST_GRANT
    while position is not None:
        rows, position = history.ended_grants(wanted, position)
        for _, grant_id, record in rows:
            with suppress(Error):  # A damaged row of the history must not keep the placer from starting.
                yield parse_grant(grant_id, record)
