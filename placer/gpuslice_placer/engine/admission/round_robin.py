"""The round robin among the users of a queue."""

from math import inf, nextafter
from typing import NamedTuple


class SavedTurns(NamedTuple):
    """The whole state of a `UserRoundRobin`."""

    stamps: dict[tuple[str, str], float]  # By queue and user.
    latest: float  # The last stamp given. Without it, a new turn in the same instant could come before earlier ones.


class UserRoundRobin:
    """Records when each user last had a grant started in each queue. At equal priority, the oldest stamp goes next."""

    def __init__(self) -> None:
        self._stamps: dict[tuple[str, str], float] = {}
        self._latest = -inf

    def last(self, queue: str, user: str) -> float:
        """Return the stamp of the user's last turn, or minus infinity if there was none."""
        return self._stamps.get((queue, user), -inf)

    def take(self, queue: str, user: str, now: float) -> float:
        """Record a turn, and return its stamp. Stamps rise strictly, so turns in one instant are ordered too."""
        self._latest = self._stamps[queue, user] = max(now, nextafter(self._latest, inf))
        return self._latest

    def remember(self, queue: str, user: str, started_at: float) -> None:
        """Record a start from before the placer's restart."""
        self._stamps[queue, user] = max(started_at, self.last(queue, user))

    def copy(self) -> SavedTurns:
        """Return the present state, for `restore`."""
        return SavedTurns(dict(self._stamps), self._latest)

    def restore(self, saved: SavedTurns) -> None:
        self._stamps, self._latest = saved
