"""The placer's clock, which also measures the placer's own outages."""

import time
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from gpuslice_placer.engine.model.records import Grant

# The daemon ticks each second, and probes a quiet broker. A longer gap means that one of the two has stalled.
_MAX_GAP_S = 2.5


class StoredTimes(NamedTuple):
    """What the stored grants tell of the previous placer's clock."""

    passed: float  # A time that it has shown. Without any grant this is infinite, so no earlier time is believed.
    host_epochs: dict[str, float]  # By host, its time less that host's uptime.

    @classmethod
    def of(cls, live: Sequence[Grant], recent: Sequence[Grant]) -> "StoredTimes":
        # Starts count first, since a grant can be submitted before any host has confirmed the clock.
        starts = (grant.started_at for grant in recent if grant.started_at is not None)
        passed = max(starts, default=min((grant.created_at for grant in recent), default=inf))
        slots = (slot for grant in live for slot in grant.slots if slot.holds_resources)
        return cls(passed, {slot.host: slot.host_epoch for slot in slots if slot.host_epoch is not None})


class WallClock:
    """Tells the time, and for how long the placer was stalled or cut off from its brokers.

    The engine leaves such outages out of ttls and host time-outs, since nobody could have been heard during them.
    """

    def __init__(self, offset: float = 0.0, *, confirmed: bool = False) -> None:
        """The clock starts `offset` seconds ahead of the machine's. `confirmed` says that the hosts agree with it."""
        self.confirmed = confirmed
        # The clock starts at wall time and is monotonic from then on, so setting the system's clock expires nothing.
        self._epoch = time.time() + offset - time.monotonic()
        self._read_at = self.now()
        self._counted_until = self._read_at  # Outages up to this time are counted, so none is counted twice.
        self._broker_heard_at = inf  # It stays infinite in a placer without a link, which is never cut off.
        self._connected = True
        self._outage = 0.0  # Seconds that `read` has not yet returned.

    def now(self) -> float:
        return self._epoch + time.monotonic()

    def machine_lead(self) -> float:
        """Return the seconds by which the machine's clock is now ahead of this one."""
        return time.time() - self.now()

    def corrected(self, seconds: float) -> "WallClock":
        """Return a new clock that is `seconds` ahead of this one, even if the machine's has been set meanwhile."""
        return WallClock(seconds - self.machine_lead(), confirmed=True)

    @property
    def cut_off(self) -> bool:
        """Whether no broker is connected, or none has answered lately."""
        return not self._connected or self.now() - self._broker_heard_at > _MAX_GAP_S

    @property
    def cut_off_for(self) -> float:
        """The seconds since a broker last answered, or since the placer first tried to reach one."""
        return max(0.0, self.now() - self._broker_heard_at)

    def broker_heard(self) -> None:
        """Note that a broker has just answered."""
        self._broker_heard_at = self._count_outage()
        self._connected = True

    def broker_lost(self) -> None:
        """Note that no broker is connected."""
        self._broker_heard_at = min(self._broker_heard_at, self._count_outage())
        self._connected = False

    def read(self) -> tuple[float, float]:
        """Return the time, and the seconds of outage that have been found since the last call."""
        now = self._count_outage()
        outage = self._outage
        self._outage = 0.0
        return now, outage

    def _count_outage(self) -> float:
        """Add any outage that is not yet counted, and return the time."""
        now = self.now()
        since = inf  # When the present outage began, if there is one.
        if self.cut_off:
            since = self._broker_heard_at
        if now - self._read_at > _MAX_GAP_S:
            since = min(since, self._read_at)
        if since <= now:
            self._outage += now - max(since, self._counted_until)
            self._counted_until = now
        self._read_at = now
        return now
