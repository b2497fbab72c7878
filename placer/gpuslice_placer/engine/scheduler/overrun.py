"""New requests that arrive while a cycle has overrun. They are tried at once, so no caller waits for that cycle."""

import numpy as np

from gpuslice_placer.engine.admission.blocker import Blocker
from gpuslice_placer.engine.admission.idle_room import Displacement
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.model.records import Reason, replace
from gpuslice_placer.engine.placement.exact_search import GangAssignment
from gpuslice_placer.engine.scheduler.scheduler import Scheduler

_BEHIND_OTHERS = Reason("capacity", "It fits, but requests that came earlier may need that room, and are being tried.")


def start_new_grants(scheduler: Scheduler, grant_ids: list[str]) -> None:
    """Start those of these new grants that fit on free capacity, and answer the others. Nothing is preempted.

    Limits, nominations and reservations hold as in a cycle. A grant that waits is left to the next cycle if an older
    one might use the same hosts. One that does not wait takes the room, since it would otherwise have to be refused.
    For the same reason, it alone displaces idle grants here.
    """
    admission, pending, now = scheduler.admission, scheduler.pending, scheduler.clock.now
    new = np.zeros(len(pending.alive), bool)
    new[[pending.rows[grant_id] for grant_id in grant_ids if grant_id in pending.rows]] = True
    untried = new & pending.allowed & ~(pending.left_out | pending.nominated)
    while entry := admission.first(untried, now):
        untried[pending.rows[entry.grant.id]] = False
        found = admission.try_place(entry, now)
        if isinstance(found, Blocker):
            idle = None if entry.grant.waits else scheduler.preemptor.idle_room.try_place(entry, now)
            if isinstance(idle, Displacement):
                scheduler.displace_for(entry, idle)
            continue
        if entry.grant.waits and _is_contested(scheduler, found, ~new):
            scheduler.lifecycle.put(replace(entry.grant, reason=_BEHIND_OTHERS))
            scheduler.sync()
        else:
            scheduler.start(entry, found)
    scheduler.answer([grant_id for grant_id in grant_ids if grant_id in scheduler.unanswered])


def _is_contested(scheduler: Scheduler, plan: GangAssignment, older: Array) -> bool:
    """Whether any of the `older` grants might start on one of the plan's hosts."""
    pending = scheduler.pending
    rivals = older & pending.might_fit(pending.host_set({assignment.host.name for assignment in plan}))
    return bool(rivals.any() and (rivals & pending.within_limits()).any())
