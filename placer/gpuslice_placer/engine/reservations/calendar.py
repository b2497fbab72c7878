"""The calendar, which presents the reservations of all sources to the scheduler as one."""

import heapq
from math import inf

from gpuslice_placer.engine.admission.starvation import yields_to_deadlines
from gpuslice_placer.engine.model.records import Grant, Reason, Slot
from gpuslice_placer.engine.placement.exact_search import GangAssignment
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.reservation import Reservation
from gpuslice_placer.engine.queues.tree import QuotaCounter
from gpuslice_placer.engine.reservations.booking_calendar import BookingCalendar
from gpuslice_placer.engine.reservations.curves import CurveReservations
from gpuslice_placer.engine.reservations.maintenance import Departures
from gpuslice_placer.engine.reservations.max_counts import MaxReservations
from gpuslice_placer.engine.reservations.planned_jobs import PlannedJobs
from gpuslice_placer.engine.scheduler.scheduler import Scheduler
from gpuslice_placer.engine.serving.controller import ServiceController
from gpuslice_shared.base.units import format_duration


class Calendar:
    """Merges the reservations of the services' curves and of the day plan, and defers grants until their start.

    It implements `FutureReservations`, and that protocol documents the methods. It also keeps the bookings' time.
    """

    def __init__(self, scheduler: Scheduler, controller: ServiceController) -> None:
        self._scheduler = scheduler
        self._state = scheduler.state
        self._clock = scheduler.clock
        self.curves = CurveReservations(scheduler, controller)
        self._max_counts = MaxReservations(scheduler, controller, self.curves)
        self.planned_jobs = PlannedJobs(scheduler, self.curves, self._max_counts)
        self._bookings = BookingCalendar(scheduler)
        self._departures = Departures(scheduler)
        self._deferred: list[tuple[float, str]] = []  # A heap of the times at which grants may start, with their ids.

    @property
    def wake_at(self) -> float:
        """The next time at which `tick` has something to do."""
        next_start = self._deferred[0][0] if self._deferred else inf
        return min(next_start, self.planned_jobs.wake_at, self._bookings.wake_at, self._departures.wake_at)

    @property
    def active(self) -> bool:
        return bool(self.curves.reservations or self._max_counts.reservations or self.planned_jobs.planned)

    @property
    def has_expected_ends(self) -> bool:
        return bool(self.curves.forecast.ends)

    @property
    def reservations(self) -> list[Reservation]:
        return self.curves.reservations + self.planned_jobs.reservations()

    @property
    def version(self) -> int:
        return self.curves.version + self._max_counts.version

    @property
    def plan_version(self) -> int:
        return self.planned_jobs.version

    @property
    def protected_services(self) -> frozenset[str]:
        return self._max_counts.protected

    def account_changed(self, old: GrantAccount | None, new: GrantAccount | None) -> None:
        self.curves.account_changed(old, new)
        self._max_counts.account_changed(old, new)
        self.planned_jobs.account_changed(old, new)
        if new:
            self._departures.watch(new.grant)
        elif old:
            self._departures.forget(old.grant)

    def invalidate(self) -> None:
        self.curves.invalidate()
        self._max_counts.invalidate()

    def refresh_bookings(self) -> bool:
        changed = self._bookings.refresh()
        if changed:
            self.curves.invalidate()
        return changed

    def refresh(self) -> bool:
        changed = self.curves.refresh()
        return self._max_counts.refresh() or changed

    def set_alarm(self) -> None:
        self.planned_jobs.set_alarm()

    def is_planned(self, entry: GrantAccount) -> bool:
        return self.planned_jobs.covers(entry)

    def is_left_out(self, entry: GrantAccount) -> bool:
        return entry.grant.id in self.planned_jobs.left_out

    def expected_end(self, slot: Slot) -> float:
        return self.curves.forecast.ends.get(slot.id, inf)

    def reserved_quota(self, counter: QuotaCounter) -> int:
        return self.curves.reserved_quota(counter)

    def short_of_quota(self, entry: GrantAccount, amounts: list[int] | None) -> tuple[QuotaCounter, Reservation] | None:
        if self._max_counts.binds(entry.grant) and (shortage := self._max_counts.short_of_quota(entry, amounts)):
            return shortage
        return self.curves.short_of_quota(entry, amounts)

    def survives(self, entry: GrantAccount, plan: GangAssignment) -> bool:
        if self._max_counts.binds(entry.grant) and not self._max_counts.survives(entry, plan):
            return False
        return self.curves.survives(entry, plan)

    def held_for_max(self, grant: Grant) -> list[Reservation]:
        return self._max_counts.reservations if self._max_counts.binds(grant) else []

    def tick(self) -> None:
        while self._deferred and self._deferred[0][0] <= self._clock.now:
            _, grant_id = heapq.heappop(self._deferred)
            self._state.mark_grant_dirty(grant_id)
        self.planned_jobs.tick()
        if self._state.bookings:
            self._scheduler.sync()  # That sets the timers of the work that new maintenance bears on.
        self._departures.tick()

    def defers(self, entry: GrantAccount) -> bool:
        until = entry.grant.earliest or -inf
        if entry.planned:
            until = max(until, self.planned_jobs.start_of(entry))
        if until <= self._clock.now:
            return False
        if until < inf:  # A job that awaits its first plan is marked dirty when that plan is adopted.
            heapq.heappush(self._deferred, (until, entry.grant.id))
        return True

    def only_the_plan_defers(self, entry: GrantAccount) -> bool:
        return entry.grant.id in self.planned_jobs.planned and (entry.grant.earliest or -inf) <= self._clock.now

    def reason(self, entry: GrantAccount) -> Reason | None:
        if entry.planned and (reason := self.planned_jobs.reason(entry)):
            return reason
        grant = entry.grant
        now = self._clock.now
        if grant.earliest is not None and grant.earliest > now:
            hint = "" if grant.waits or "wait" in grant.given_fields else "; with wait it would stay until then"
            return Reason("earliest", f"Its earliest start is in {format_duration(grant.earliest - now)}{hint}.")
        return None

    def against(self, entry: GrantAccount, *, starving: bool) -> list[Reservation]:
        if replica := entry.grant.replica:
            if self.hosts_of(entry):  # The forecast has already fitted this replica among the other curves.
                return []
            # A replica goes before planned jobs, and may use its own service's reservations.
            return [each for each in self.curves.reservations if each.grant.name != replica.service]
        for_services = self.curves.reservations
        if for_max := self.held_for_max(entry.grant):  # These cover all that their services' curves need.
            for_services = for_max + [each for each in for_services if each.grant.name not in self.protected_services]
        # The plan has already fitted its jobs around each other, and a starving grant goes before most of them.
        if entry.planned or (starving and not yields_to_deadlines(entry.grant, self._clock.now)):
            return list(for_services)
        planned = self.planned_jobs.reservations()
        return for_services + [each for each in planned if not starving or each.grant.deadline is not None]

    def hosts_of(self, entry: GrantAccount) -> set[str]:
        if entry.planned:
            return self.planned_jobs.hosts_of(entry)
        if replica := entry.grant.replica:
            for reservation in self.curves.reservations:
                if reservation.grant.name == replica.service and reservation.starts_at <= self._clock.now:
                    return {slot.host for slot in reservation.slots}
        return set()
