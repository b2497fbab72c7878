"""The answer of admission for a grant that may not start."""

from typing import NamedTuple

from gpuslice_placer.engine.queues.reservation import Reservation
from gpuslice_placer.engine.queues.tree import QuotaCounter


class Blocker(NamedTuple):
    """What keeps a grant from starting.

    With only a counter, the grant would exceed that limit. With only a reservation, it fits but would delay that
    reservation. With both, what is left under the limit is reserved. With neither, there is no room.
    """

    counter: QuotaCounter | None = None
    reservation: Reservation | None = None
