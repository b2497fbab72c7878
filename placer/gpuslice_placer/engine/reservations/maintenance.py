"""The departure of preemptible work and replicas from room under maintenance, and of idle work from booked room."""

import heapq
from math import inf

from gpuslice_placer.engine.lifecycle.idling import give_way
from gpuslice_placer.engine.model.records import Grant, Reason
from gpuslice_placer.engine.queues.booking_windows import REPLICA_NOTICE_S, Window, leave_by
from gpuslice_placer.engine.scheduler.scheduler import Scheduler
from gpuslice_placer.engine.serving import replica_status
from gpuslice_placer.engine.serving.replica_status import ReplacementCause

_MOVING = ReplacementCause.MAINTENANCE.value


class Departures:
    """Has replicas replaced ahead of maintenance, and stops preemptible work in time for its grace.

    An idle grant gives way to another's booking once its GPUs are closed to new work like it, since it could
    otherwise become busy and stay. Other work is left alone, even if it is in the way.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._state = scheduler.state
        self._due: dict[str, float] = {}  # When each grant must next be looked at, by its id.
        # A heap of those times. An entry that differs is out of date, and is dropped when it comes to the top.
        self._timers: list[tuple[float, str]] = []

    @property
    def wake_at(self) -> float:
        """The next time at which `tick` may have something to do."""
        return self._timers[0][0] if self._timers and not self._scheduler.lifecycle.timers.clock_in_doubt else inf

    def watch(self, grant: Grant) -> None:
        """Set the timer of a grant whose account has changed, in place of any that it had."""
        self._set_timer(grant.id, self._due_at(grant))

    def forget(self, grant: Grant) -> None:
        """Drop the timer of a grant whose account has been closed. After a dry run, its id is given out again."""
        self._set_timer(grant.id, inf)

    def _set_timer(self, grant_id: str, due: float) -> None:
        if due == self._due.get(grant_id, inf):
            return
        if due == inf:
            del self._due[grant_id]
        else:
            self._due[grant_id] = due
            heapq.heappush(self._timers, (due, grant_id))
        while self._timers and self._due.get(self._timers[0][1]) != self._timers[0][0]:
            heapq.heappop(self._timers)

    def tick(self) -> None:
        """Take the steps that are due. Nothing is stopped while the placer's clock may be wrong.

        A timer only says when to look, since a record or a booking may have changed since it was set.
        """
        now = self._scheduler.clock.now
        while self.wake_at <= now:
            _, grant_id = self._timers[0]
            self._set_timer(grant_id, inf)
            if grant := self._state.grants.get(grant_id):
                self.watch(self._step(grant) if self._due_at(grant) <= now else grant)

    def _due_at(self, grant: Grant) -> float:
        """Return the time of the grant's next step, or infinity. This alone decides which grants have to leave."""
        booked = self._scheduler.booked
        is_moving = grant.replica is not None and grant.replica.cause == _MOVING
        # A suspended grant still has its processes on the host.
        if not ((booked or is_moving) and (grant.running or grant.state == "suspended")):
            return inf
        due = inf
        if grant.gives_way and (window := booked.others_window_for(grant)):
            due = window.starts_at - booked.config.booking_lead
        if (grant.replica or grant.request.preemptible) and (window := booked.maintenance_for(grant)):
            return min(due, self._next_step_at(grant, window))
        return min(due, booked.now) if is_moving else due

    def _next_step_at(self, grant: Grant, window: Window) -> float:
        """Return when the grant is next to be marked for replacement, taken out of its endpoints, or stopped."""
        stop_at = leave_by(grant, window)
        replica = grant.replica
        if replica is None or replica.leaves_at is not None:
            return stop_at
        service = self._state.services.get(replica.service)
        drain = service.spec.drain if service else 0
        return stop_at - drain - (0 if replica.cause == _MOVING else REPLICA_NOTICE_S)

    def _step(self, grant: Grant) -> Grant:
        """Take the step that is due, and return the grant as it then is."""
        lifecycle, now = self._scheduler.lifecycle, self._scheduler.clock.now
        booked = self._scheduler.booked
        others = booked.others_window_for(grant) if grant.gives_way else None
        if others and others.starts_at - booked.config.booking_lead <= now:
            return give_way(lifecycle, grant, f"booking {others.booking.name}")
        replica = grant.replica
        window = booked.maintenance_for(grant)
        if window is None:  # The maintenance for which the replica was moving has been deleted or has moved.
            return replica_status.amend(lifecycle, grant, cause=None)
        message = f"It was stopped for maintenance (booking {window.booking.name})."
        if replica is None:
            return lifecycle.preempt(grant, message)
        if now >= leave_by(grant, window):
            return lifecycle.end(grant, "released", Reason("retired", message))
        if replica.cause != _MOVING:
            return replica_status.amend(lifecycle, grant, cause=_MOVING)
        return replica_status.amend(lifecycle, grant, leaves_at=leave_by(grant, window), cause=message)
