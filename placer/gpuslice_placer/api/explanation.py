"""The account that `explain` gives of a grant."""

from contextlib import suppress

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.explain.messages import holders, why_placed
from gpuslice_placer.engine.handlers import grants as handlers
from gpuslice_placer.engine.model.dependencies import AFTER
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.views.grants import View
from gpuslice_shared.base.errors import BadInput


def explanation(engine: Engine, grant: Grant) -> View:
    """Explain where a grant was placed or, if it has a reason, what stands in its way now."""
    demand = engine.scheduler.accounts.demand(grant.request, grant.user)
    if grant.reason is None:
        places = why_placed(engine.state, grant.slots, demand)
        scores = []
        for member, slot in enumerate(grant.slots):
            if slot.rationale:
                scores += [{"member": member, **score._asdict()} for score in slot.rationale.scores]
        return {"summary": "\n".join(places) or f"It is {grant.state}.", "scores": scores}

    if grant.reason.code == AFTER:  # The fleet has no part in it.
        return {"summary": grant.reason.message}
    found = engine.scheduler.explain(grant, search=True)
    summary = (found.reason if found else grant.reason).message
    if grant.state == "refused":
        if not engine.explainer.fits(demand):
            # The filters' counts would not explain a refusal by a quota, a reservation or a booking.
            found = None if grant.reason.code in ("quota", "reserved", "booked") else engine.explainer.explain(demand)
        elif _would_start(engine, grant):
            return {"summary": grant.reason.message, "help": "asked again, it would start now"}
    if found is None:
        return {"summary": grant.reason.message}
    filters = [{"why": why, "gpus": count} for why, count in found.filters]
    nearest = found.nearest and found.nearest + holders(engine.state, found.nearest_gpu)
    return {"summary": summary, "filters": filters, "nearest": nearest, "help": found.help}


def _would_start(engine: Engine, grant: Grant) -> bool:
    """Whether the grant's request would start at once if it were submitted again."""
    with suppress(BadInput):  # Its queue or class may have left the config.
        return handlers.dry_run(engine, grant.asked or grant.request, grant.user).state == "active"
    return False
