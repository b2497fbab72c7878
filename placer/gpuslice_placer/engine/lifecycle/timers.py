"""Timers: grants' ttls, time limits, deadlines and timed holds, and the back-off of GPUs on which a slot failed."""

import heapq
from collections.abc import Iterator
from math import inf

from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.lifecycle.results import AT_TIME_LIMIT, TOO_LATE_TO_START
from gpuslice_placer.engine.model.records import Grant
from gpuslice_shared.base.backoff import backoff_s
from gpuslice_shared.base.units import format_duration

FIRST_BACKOFF_S = 10.0
MAX_BACKOFF_S = 600.0
# A grant whose deadline leaves no slack after its earliest start gets this long for the placer to wake and start it.
_WAKE_GRACE_S = 2.0
# A grant that was placed in time for its deadline gets this long for its slots to be prepared.
_PREPARE_GRACE_S = 30.0


class Timers:
    """Tracks when each grant expires, and when each backed-off GPU may be tried again. None of this is stored."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._outage_seconds = 0.0
        self._renewed_at: dict[str, float] = {}  # For each grant with a ttl, its last renewal in connected time.
        # The ids of stored grants that no agent has confirmed yet. The database may be an old backup, or the clock may
        # have been set. So their time limits are not enforced, and one that is preparing may in truth have started.
        # Only `mark_verified` takes an id out.
        self.unverified: set[str] = set()
        # Whether the placer has yet to compare its clock with its hosts'. Until it has, no deadline is enforced.
        self.clock_in_doubt = False
        # A heap of (time, grant id). An entry may be early, as after a renewal, but never late. So nothing is removed
        # when a grant changes; its expiry is computed again when the entry's time comes.
        self._grant_timers: list[tuple[float, str]] = []
        self._hold_timers: list[tuple[float, str]] = []  # A heap of (time, grant id), likewise.
        self._backoff_timers: list[tuple[float, str, str]] = []  # A heap of (time, host name, GPU's UUID).
        self._gpu_failures: dict[str, int] = {}  # The failures in a row, by UUID.

    def connected_time(self, now: float) -> float:
        """Return `now` less all the time for which the placer was stalled or cut off from the broker.

        Ttls and host time-outs use this clock, so that the placer's own outage expires nobody.
        """
        return now - self._outage_seconds

    def add_outage(self, seconds: float) -> None:
        """Note that for so many seconds the placer could hear nobody."""
        self._outage_seconds += seconds

    def watch(self, grant: Grant, now: float) -> None:
        """Set the grant's timer. Call this again after any change that may make the grant expire sooner."""
        if grant.request.ttl:
            self._renewed_at.setdefault(grant.id, self.connected_time(now))
        for hold in grant.holds:
            if hold.until is not None:
                heapq.heappush(self._hold_timers, (hold.until, grant.id))
        if due := self.due(grant):
            live = self._state.grants
            if len(self._grant_timers) > 1024 + 4 * len(live):
                # Drop the entries of grants that have ended. A sorted list is a valid heap.
                self._grant_timers = sorted((at, grant_id) for at, grant_id in self._grant_timers if grant_id in live)
            heapq.heappush(self._grant_timers, (due[0], grant.id))

    def renew(self, grant: Grant, now: float) -> None:
        """Start the grant's ttl afresh, if it has one."""
        if grant.id in self._renewed_at:
            self._renewed_at[grant.id] = self.connected_time(now)

    def forget(self, grant: Grant) -> None:
        """Drop what is known of a grant that has ended."""
        self._renewed_at.pop(grant.id, None)
        self.mark_verified(grant)

    def mark_verified(self, grant: Grant) -> None:
        """Trust the grant's record from now on. That is logged, since an undo may bring back the doubtful record."""
        if grant.id in self.unverified:
            self.unverified.remove(grant.id)
            self._state.changes.verified.add(grant.id)

    def due(self, grant: Grant) -> tuple[float, str] | None:
        """Return the time at which the grant expires if nothing changes, and the message for that; or None."""
        ttl = grant.request.ttl
        limit = grant.request.time_limit
        expiries = []
        if ttl:
            lapses_at = self._renewed_at[grant.id] + self._outage_seconds + ttl
            expiries.append((lapses_at, f"It was not renewed within {format_duration(ttl)}."))
        if limit and grant.started_at is not None and not grant.suspension and grant.id not in self.unverified:
            ends_at = grant.ends_at(grant.started_at)
            expiries.append((ends_at, f"{AT_TIME_LIMIT} of {format_duration(limit)}."))
        if limit and grant.deadline is not None and grant.started_at is None and not self.clock_in_doubt:
            # The millisecond lets a pending grant start at the very last moment, instead of expiring at it.
            grace = _PREPARE_GRACE_S if grant.state == "preparing" else 1e-3
            too_late_at = max(grant.deadline - limit + grace, (grant.earliest or -inf) + _WAKE_GRACE_S)
            expiries.append((too_late_at, f"{TOO_LATE_TO_START} to end by its deadline."))
        return min(expiries, default=None)

    def next_due(self) -> float | None:
        """Return the time of the first timer, if there is one. It may turn out that nothing is due then."""
        heaps = self._grant_timers, self._hold_timers, self._backoff_timers
        return min((heap[0][0] for heap in heaps if heap), default=None)

    def holds_over(self, now: float) -> Iterator[tuple[Grant, str]]:
        """Yield each grant that has a hold whose time is over, with the code of that hold."""
        while self._hold_timers and self._hold_timers[0][0] <= now:
            _, grant_id = heapq.heappop(self._hold_timers)
            grant = self._state.grants.get(grant_id)
            for hold in grant.holds if grant else ():
                if hold.until is not None and hold.until <= now:
                    yield self._state.grants[grant_id], hold.code

    def expired(self, now: float) -> Iterator[tuple[Grant, str]]:
        """End the back-offs that are over, and yield each grant that has expired, with the message for that."""
        self._end_backoffs(now)
        while self._grant_timers and self._grant_timers[0][0] <= now:
            _, grant_id = heapq.heappop(self._grant_timers)
            grant = self._state.grants.get(grant_id)
            if grant is None or grant.state == "draining":
                continue
            if self._holder_cannot_renew(grant):
                self.renew(grant, now)
            due = self.due(grant)
            if due is None:
                continue
            expires_at, message = due
            if expires_at <= now:
                yield grant, message
            else:
                heapq.heappush(self._grant_timers, (expires_at, grant.id))

    def back_off(self, name: str, gpu: str, error: str, now: float) -> None:
        """Keep new work off a GPU of the host `name`, for a time that doubles with each failure in a row."""
        host = self._state.hosts[name]
        if gpu in host.backed_off:
            return
        self._gpu_failures[gpu] = self._gpu_failures.get(gpu, 0) + 1
        backoff = backoff_s(self._gpu_failures[gpu], FIRST_BACKOFF_S, MAX_BACKOFF_S)
        heapq.heappush(self._backoff_timers, (now + backoff, name, gpu))
        host.backed_off[gpu] = error
        self._state.mark_host_dirty(host)

    def reset_backoff(self, gpu: str) -> None:
        """Forget a GPU's failures, now that a slot has become ready on it."""
        self._gpu_failures.pop(gpu, None)

    def _end_backoffs(self, now: float) -> None:
        while self._backoff_timers and self._backoff_timers[0][0] <= now:
            _, name, gpu = heapq.heappop(self._backoff_timers)
            host = self._state.hosts.get(name)
            if host and gpu in host.backed_off:
                del host.backed_off[gpu]
                self._state.mark_host_dirty(host, freed=True)

    def _holder_cannot_renew(self, grant: Grant) -> bool:
        """Whether the grant's holder is still waiting for its answer, or may be cut off along with a silent host."""
        if grant.state == "preparing":
            return True
        return any(slot.holds_resources and not self._state.hosts[slot.host].up for slot in grant.slots)
