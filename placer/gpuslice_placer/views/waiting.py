"""The rows of the overview's list of waiters. A row is one pending grant, or the pending jobs of one sweep."""

from collections.abc import Sequence

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.engine.model.sweep import sweep_key
from gpuslice_placer.engine.scheduler.listed_reasons import ListedReasons
from gpuslice_placer.views.grants import View, grant_view, oldest_first
from gpuslice_placer.views.sweeps import sweep_view
from gpuslice_placer.writer.pacer import Steps

Row = dict[str, Grant]  # Its grants by id, oldest first.


def rows_of(pending: list[Grant], *, fold_sweeps: bool) -> Steps[list[Row]]:
    """Return the rows, oldest first. A folded sweep stands where its oldest job would."""
    rows: dict[object, Row] = {}
    for grant in (yield from oldest_first(pending)):
        key = sweep_key(grant) if fold_sweeps else None
        rows.setdefault(key or grant.id, {})[grant.id] = grant
        yield
    return list(rows.values())


def waiting_view(engine: Engine, rows: Sequence[Row], *, fold_sweeps: bool) -> Steps[View]:
    """Return the overview's `waiting` and `waiting_sweeps`. A sweep is shown by the job that is to start next."""
    state = engine.state
    reasons = ListedReasons(engine.scheduler, len(rows))
    view: View = {"waiting": [], "waiting_sweeps": []}
    for row in rows:
        shown = oldest = next(iter(row.values()))
        key = sweep_key(oldest) if fold_sweeps else None
        if key and (sweep := state.sweep_names.get(key)):
            whole = sweep_view(state, sweep)
            shown = row.get(whole["next_job"], oldest)  # The filter may have left that job out.
            folded = {"sweep": whole, "job": shown.id, "waiting": len(row), "since": oldest.created_at}
            view["waiting_sweeps"].append(folded)
        view["waiting"].append(grant_view(state, reasons.with_reason(shown)))
        yield
    return view
