"""Keeps every booking's room up to date, admits new bookings, and tells owners of those that cannot be kept."""

from math import inf

from gpuslice_placer.engine.bookings import allowance, problems
from gpuslice_placer.engine.bookings.allocation import Allocation
from gpuslice_placer.engine.bookings.fleet import BookableFleet, is_unheard
from gpuslice_placer.engine.bookings.overlaps import WINDOW_STEP_S
from gpuslice_placer.engine.bookings.owner_messages import OwnerMessages, next_message_at
from gpuslice_placer.engine.bookings.running_work import RunningWork
from gpuslice_placer.engine.model.booked_room import Room
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.engine.model.records import Grant, replace
from gpuslice_placer.engine.scheduler.scheduler import Scheduler
from gpuslice_shared.base.errors import Blocked

_AWAIT_HOSTS_S = 30.0  # Hosts get so long to report after the placer's start.
_REVIEW_EVERY_S = 10.0  # While work starts and ends, rooms are checked for work in the way at most this often.


class BookingReconciler:
    """Changes bookings' rooms when the bookings or the fleet change. All that it must remember is in their records."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._state = scheduler.state
        self._clock = scheduler.clock
        self._timers = scheduler.lifecycle.timers
        self._fleet = BookableFleet(self._state)
        self.frozen = False  # Set on a shadow engine, which takes the rooms as the live one has them.
        self.wake_at = inf  # The next time at which `reconcile` has something to do.
        # The next start or end of an occurrence. It sets no timer, or repeats would keep a replay going for ever.
        self._next_boundary = inf
        self._timer_at = inf  # See `_next_timer`.
        # The names of the bookings that have yet to be checked since the last change, as an ordered set. A failure that
        # hits many is mended over several events, so that none holds up the placer.
        self._to_mend: dict[str, None] = {}
        self._awaits_hosts = True
        self._bookings_version = 0  # That of the state at the end of the last pass.
        self._fleet_changed = False  # Since the last pass.
        self._reviewed = (-inf, -1)  # The time and `State.version` of the last pass.
        self._window = -1.0  # The window of `overlaps` in which the rooms were last checked for conflicts.

    def reconcile(self) -> None:
        """Give new bookings a room, and move those that need it."""
        state, now = self._state, self._clock.now
        if self.frozen or not state.bookings:
            self.wake_at = inf
            self._to_mend.clear()
            return
        self._sync_fleet()
        changed = self._fleet_changed or state.bookings_version != self._bookings_version
        changed |= now >= min(self._timer_at, self._next_boundary)
        reviewed_at, reviewed_version = self._reviewed
        needs_review = state.version != reviewed_version and now >= reviewed_at + _REVIEW_EVERY_S
        if not (changed or needs_review or self._to_mend):
            return

        allocation = Allocation(state, self._scheduler.config, self._fleet, now)
        for booking in allocation.bookings.values():
            if booking.room is None or booking.room.outdated:
                allocation.assign(booking)
        reword = changed or bool(self._to_mend)
        if not self._awaits_hosts:
            self._move_rooms(allocation, retry=changed)
        self._store(allocation, reword=reword)
        self._fleet_changed = False
        self._bookings_version = state.bookings_version
        self._reviewed = now, state.version
        self._timer_at = self._next_timer(allocation)
        self.wake_at = now if self._to_mend else self._timer_at
        boundaries = (each.starts_at if each.starts_at > now else each.ends_at for each in allocation.next.values())
        self._next_boundary = min(boundaries, default=inf)

    def admit(self, booking: Booking, *, self_service: bool = False) -> Booking:
        """Store a new booking that is not over, move others to make it fit, and return its record.

        It is refused, with nothing changed, if it clashes with another or the fleet lacks its hardware. One whose GPUs
        are merely out of service is stored with that problem. `self_service` holds it to what a user may book.
        """
        self._store(self._allocation_with(booking, self_service=self_service), reword=False)
        return self._state.bookings[booking.name]

    def preview(self, booking: Booking, *, self_service: bool = False) -> Booking:
        """Return the record that `admit` would store, or raise its refusal. Neither it nor any move is stored."""
        allocation = self._allocation_with(booking, self_service=self_service)
        room = allocation.rooms[booking.name]
        problem = self._problem(allocation, allocation.bookings[booking.name])
        return replace(booking, room=Room(room.usual, room.exceptions, (), problem))

    def _allocation_with(self, booking: Booking, *, self_service: bool) -> Allocation:
        """Return the rooms of all bookings with a new one among them, or raise the error that refuses it."""
        self.reconcile()
        self._sync_fleet()
        config, now = self._scheduler.config, self._clock.now
        booking = replace(booking, room=None)
        allocation = Allocation(self._state, config, self._fleet, now, booking)
        if self_service:
            allowance.check_hours(config, allocation, booking, now)
        if lack := problems.lack_of_hardware(self._state, self._fleet, booking):
            raise Blocked(f"{booking.name} cannot be booked: {lack}")

        before = {name: allocation.shortfall(other) for name, other in allocation.bookings.items()}
        allocation.assign(booking)
        if allocation.shortfall(booking).missing:
            raise Blocked(f"{booking.name} cannot be booked: {problems.clash(allocation, booking, now)}")
        for name, other in allocation.bookings.items():
            if other is not booking and allocation.shortfall(other) > before[name]:  # Only maintenance can do that.
                lack = problems.lack_of_room(allocation, self._fleet, other, now)
                raise Blocked(
                    f"{booking.name} cannot be booked: it clashes with the booking {name}, which could not be kept "
                    f"({lack}); choose another time, or delete {name} first"
                )
        if self_service:
            allowance.check_quota(config, self._fleet, allocation, booking, now)
        return allocation

    def in_the_way(self, booking: Booking) -> list[Grant]:
        """Return the running grants that are not preemptible, and may still be on the booking's GPUs at its start."""
        return RunningWork(self._state, self._scheduler.config, booking, self._clock.now).in_the_way()

    def _sync_fleet(self) -> None:
        """Read the fleet. Every host is down when the placer starts, so rooms stay put until they report."""
        if self._awaits_hosts:
            since = self._timers.connected_time(self._clock.now) - _AWAIT_HOSTS_S
            hosts = self._state.hosts.values()
            self._awaits_hosts = any(is_unheard(host) and host.heard_at > since for host in hosts)
            self._awaits_hosts |= self._timers.clock_in_doubt
        self._fleet_changed |= self._fleet.sync(self._scheduler.config, trusts_unheard=self._awaits_hosts)

    def _move_rooms(self, allocation: Allocation, *, retry: bool) -> None:
        """Move the rooms that must or should move. `retry` says that those which lack GPUs may now find some."""
        window = self._clock.now // WINDOW_STEP_S
        if window != self._window:  # Overlaps have come into view that no room has allowed for.
            self._window = window
            for booking in reversed(allocation.bookings.values()):
                if allocation.in_conflict(booking):
                    allocation.assign(booking)
        if retry:
            self._to_mend |= dict.fromkeys(allocation.bookings)
        for name in list(self._to_mend):
            if name not in allocation.bookings:
                del self._to_mend[name]
            elif not allocation.is_half_spent or allocation.holds_lost_gpus(allocation.bookings[name]):
                del self._to_mend[name]
                allocation.mend(allocation.bookings[name])
        for booking in sorted(allocation.bookings.values(), key=lambda each: allocation.next[each.name].starts_at):
            allocation.improve(booking)

    def _store(self, allocation: Allocation, *, reword: bool) -> None:
        """Store the rooms that have changed. With `reword`, the problems of the others are brought up to date too."""
        messages = OwnerMessages(self._state, self._scheduler.config, self._clock.now)
        for name, booking in allocation.bookings.items():
            room = allocation.rooms[name]
            if room is booking.room and (self._awaits_hosts or not reword or name in self._to_mend):
                continue
            out_of_service = tuple(sorted(gpu.uuid for gpu in room.all_gpus & self._fleet.out_of_service))
            problem = self._problem(allocation, booking)
            room = messages.tell_of(booking, Room(room.usual, room.exceptions, out_of_service, problem))
            if room != booking.room:
                self._state.put_booking(name, replace(booking, room=room))

    def _problem(self, allocation: Allocation, booking: Booking) -> str | None:
        """Return the sentence that says why a booking cannot be kept, or None if it can."""
        clause = problems.lack_of_queue(self._scheduler.config, booking)
        clause = clause or problems.lack_of_hardware(self._state, self._fleet, booking)
        clause = clause or problems.lack_of_room(allocation, self._fleet, booking, self._clock.now)
        return f"{clause[0].upper()}{clause[1:]}." if clause else None

    def _next_timer(self, allocation: Allocation) -> float:
        """Return when the hosts have had their time to report, or a message to an owner is due."""
        now = self._clock.now
        times = [now + _AWAIT_HOSTS_S] if self._awaits_hosts else []
        times += [next_message_at(self._state.bookings[name]) for name in allocation.bookings]
        return min((at for at in times if at > now), default=inf)
