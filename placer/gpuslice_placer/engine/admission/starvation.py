"""The definition of a starving grant.

Starvation has these effects:

- The grant goes before smaller requests of other queues that are no more entitled (`Admission.first`).
- It gets a reservation even where the work in its way has no time limit (`BackfillPlanner.reservation`).
- It may pass the reservations of planned jobs, and those jobs must respect its own (`Admission.reservations_against`).
  Planned jobs that have a deadline are an exception (`yields_to_deadlines`).
- If it is suspended, and other queues' work is still given its GPU, it reserves room in its quota (`passed_over.py`).
- If it is larger than its queue's fair share, it is protected from most reclaims for a while after it starts
  (`Preemptor`).
"""

from typing import overload

from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.engine.model.records import Grant
from gpuslice_shared.base.units import DAY

MAX_YIELD_S = DAY  # After this wait a grant yields to no deadline, since a stream of them could pass it for ever.


@overload
def is_starving(waited: float, config: SchedulerConfig) -> bool: ...


@overload
def is_starving(waited: Array, config: SchedulerConfig) -> Array: ...


def is_starving(waited: float | Array, config: SchedulerConfig) -> bool | Array:
    """Whether a grant is starving after waiting this many seconds since its request, or since it was last requeued."""
    return waited >= config.reserve_after


def yields_to_deadlines(grant: Grant, now: float) -> bool:
    """Whether a pending grant can as well run later, and so goes after planned jobs that have a deadline."""
    if grant.replica or grant.deadline is not None:
        return False
    return now - max(grant.waits_since, grant.earliest or grant.waits_since) < MAX_YIELD_S
