"""The stops that have been put off, by the pending grant that they would make room for."""

from gpuslice_placer.engine.preemption.worth import Deferral

# With more candidates than this, a search that stopped nothing is not repeated at each event. It is *reviewed* only
# once the wait has grown by the given part, or by the given time if that is more.
MAX_ROWS_ALWAYS_SEARCHED = 24
REVIEW_PART = 0.25
MIN_REVIEW_S = 5.0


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
