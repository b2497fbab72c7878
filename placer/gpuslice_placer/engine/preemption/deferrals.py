"""The stops that have been put off, by the pending grant that they would make room for."""

import numpy as np

from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.preemption.candidates import CandidateIndex
from gpuslice_placer.engine.preemption.worth import Deferral

_MAX_ROWS_ALWAYS_SEARCHED = 24
_REVIEW_PART = 0.25
MIN_REVIEW_S = 5.0


def searches_are_costly(candidates: CandidateIndex) -> bool:
    """Whether there are too many candidates for a search that stopped nothing to be repeated at each event."""
    return len(candidates.rows) > _MAX_ROWS_ALWAYS_SEARCHED


def next_review(since: float | Array, now: float) -> Array:
    """Return when a costly search is *reviewed*, or repeated: once the wait that began then has grown by a part."""
    return np.asarray(now + np.maximum(MIN_REVIEW_S, _REVIEW_PART * (now - since)))


class Deferrals:
    """What the latest searches for victims have put off. It serves explanations, and saves repeating those searches."""

    def __init__(self) -> None:
        self.current: dict[str, Deferral] = {}  # By grant id, from the present series of searches.
        self._earlier: dict[str, Deferral] = {}  # From the series before it.
        # For a grant whose cheapest victims were within their `min_runtime`: the deferral that awaits the end of that.
        self.protected: dict[str, Deferral] = {}

    def copy(self) -> "Deferrals":
        """Return a copy that shares nothing which can change."""
        copy = Deferrals()
        copy.current, copy._earlier, copy.protected = dict(self.current), dict(self._earlier), dict(self.protected)
        return copy

    def begin_series(self, now: float) -> None:
        """Take note that the searches start over. A deferral that none of them confirms is dropped."""
        self._earlier = self.current
        self.current = {}
        self.protected = {grant_id: each for grant_id, each in self.protected.items() if now < each.until}

    def standing(self, grant_id: str, now: float) -> Deferral | None:
        """Return the grant's last deferral, unless it is due for review."""
        deferral = self.current.get(grant_id) or self._earlier.get(grant_id)
        return deferral if deferral and now < deferral.review_at else None

    def review_all(self) -> None:
        """Have every search repeated, because a checkpoint has made a stop cheaper."""
        self.current = {}
        self._earlier = {}

    def forget(self, grant_id: str) -> None:
        """Drop what is known of a grant that is no longer pending."""
        for deferrals in (self.current, self._earlier, self.protected):
            deferrals.pop(grant_id, None)
