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
        self._timers: list[tuple[float, str]] = []  # A heap of those times. An entry that differs is out of date.

    @property
    def wake_at(self) -> float:
        """The next time at which `tick` may have something to do."""
        return self._timers[0][0] if self._timers and not self._scheduler.lifecycle.timers.clock_in_doubt else inf

    def watch(self, grant: Grant) -> None:
        """Set the timer of a grant whose account has changed."""
        booked = self._scheduler.booked
        if booked and grant.gives_way and (window := booked.others_window_for(grant)):
            self._look_at(grant, max(booked.now, window.starts_at - booked.config.booking_lead))
        is_moving = grant.replica is not None and grant.replica.cause == _MOVING
        if not (_may_have_to_leave(grant) and (is_moving or (booked and (grant.replica or grant.request.preemptible)))):
            return
        if window := booked.maintenance_for(grant):
            due = self._next_step_at(grant, window)
        else:
            due = booked.now if is_moving else inf
        self._look_at(grant, due)

    def _look_at(self, grant: Grant, due: float) -> None:
        if due < self._due.get(grant.id, inf):
            self._due[grant.id] = due
            heapq.heappush(self._timers, (due, grant.id))

    def tick(self) -> None:
        """Take the steps that are due. Nothing is stopped while the placer's clock may be wrong."""
        while self.wake_at <= self._scheduler.clock.now:
            due, grant_id = heapq.heappop(self._timers)
            if self._due.get(grant_id) != due:
                continue
            del self._due[grant_id]
            if (grant := self._state.grants.get(grant_id)) and _may_have_to_leave(grant):
                self.watch(self._step(grant))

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
        """Take the grant's next step if it is due, and return the grant as it then is."""
        lifecycle, now = self._scheduler.lifecycle, self._scheduler.clock.now
        booked = self._scheduler.booked
        others = booked.others_window_for(grant) if grant.gives_way else None
        if others and others.starts_at - booked.config.booking_lead <= now:
            return give_way(lifecycle, grant, f"booking {others.booking.name}")
        replica = grant.replica
        # A timer may outlive its cause: the grant was idle then, or a dry run's grant had the same id.
        if replica is None and not grant.request.preemptible:
            return grant
        window = booked.maintenance_for(grant)
        if window is None:  # The maintenance was deleted or has moved.
            was_moving = replica and replica.cause == _MOVING
            return replica_status.amend(lifecycle, grant, cause=None) if was_moving else grant
        if now < self._next_step_at(grant, window):
            return grant
        message = f"It was stopped for maintenance (booking {window.booking.name})."
        if replica is None:
            return lifecycle.preempt(grant, message)
        if now >= leave_by(grant, window):
            return lifecycle.end(grant, "released", Reason("retired", message))
        if replica.cause != _MOVING:
            return replica_status.amend(lifecycle, grant, cause=_MOVING)
        return replica_status.amend(lifecycle, grant, leaves_at=leave_by(grant, window), cause=message)


def _may_have_to_leave(grant: Grant) -> bool:
    """Whether the grant runs, or is suspended. That still has its processes on the host."""
    return grant.running or grant.state == "suspended"
