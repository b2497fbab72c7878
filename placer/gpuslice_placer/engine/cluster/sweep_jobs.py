"""The index of one sweep's live jobs. It follows from their records, and no change to it looks at all of them."""

from bisect import bisect_left, insort
from collections import Counter
from typing import NamedTuple

from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.engine.model.sweep import SWEEP_HOLD


class Rank(NamedTuple):
    """A job's place in its sweep's order. The greatest goes first: the highest priority, and then the oldest.

    A job with an `earliest` counts as submitted then, so that it keeps no job that can run from its place.
    """

    priority: int
    minus_ready_at: float
    minus_number: int
    grant_id: str


class SweepJobs:
    """A sweep's live jobs, and the order of those that wait.

    A job is *admitted* if the sweep does not hold it. Only admitted jobs can start, so the cap limits their number.
    """

    def __init__(self) -> None:
        self.grants: dict[str, Grant] = {}  # By id.
        self.states: Counter[str] = Counter()  # The number of jobs in each state.
        self.admitted = 0
        # Both lists are sorted, with the first job at the end, from where it is cheap to remove.
        self.queued: list[Rank] = []  # The pending jobs that have neither a hold nor a nomination.
        self.ready: list[Rank] = []  # The jobs that the sweep holds, and nothing else does.
        self.paused: dict[str, None] = {}  # The ids of the admitted jobs that something else holds.

    def add(self, grant: Grant) -> None:
        self.grants[grant.id] = grant
        self.states[grant.state] += 1
        if _is_admitted(grant):
            self.admitted += 1
            if grant.held:
                self.paused[grant.id] = None
        if (ranks := self._list_of(grant)) is not None:
            insort(ranks, _rank(grant))

    def remove(self, grant: Grant) -> None:
        del self.grants[grant.id]
        self.states[grant.state] -= 1
        self.admitted -= _is_admitted(grant)
        self.paused.pop(grant.id, None)
        if (ranks := self._list_of(grant)) is not None:
            del ranks[bisect_left(ranks, _rank(grant))]

    def first_pending(self) -> Grant | None:
        """Return the job that is to start next. If each pending one has another hold or is nominated, return any."""
        if ranks := self.queued or self.ready:
            return self.grants[ranks[-1].grant_id]
        return next((grant for grant in self.grants.values() if grant.state == "pending"), None)

    def _list_of(self, grant: Grant) -> list[Rank] | None:
        if grant.state != "pending" or grant.promised:
            return None
        if not grant.holds:
            return self.queued
        return self.ready if len(grant.holds) == 1 and grant.holds[0].code == SWEEP_HOLD else None


def _is_admitted(grant: Grant) -> bool:
    return not (grant.held and any(hold.code == SWEEP_HOLD for hold in grant.holds))


def _rank(grant: Grant) -> Rank:
    ready_at = max(grant.created_at, grant.earliest or grant.created_at)
    return Rank(grant.request.priority, -ready_at, -grant.number, grant.id)
