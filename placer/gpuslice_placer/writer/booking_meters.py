"""Accounting for the booked hours that their owners do not use."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.booking import Booking, Occurrence
from gpuslice_placer.engine.model.booking_meter import BookingMeter
from gpuslice_placer.engine.model.records import BOOKED, Run
from gpuslice_placer.engine.reservations.unused_room import UnusedRoom

_NOBODY = f"({BOOKED})"  # Stands for the queue or the user of a booking that names none.


class BookingMeters:
    """Keeps a meter for each booking that has unused GPUs now, and stores it as a run whenever that amount changes.

    No decision depends on the meters, so only the live engine has them. They are stored with its changes.
    """

    def __init__(self, engine: Engine, stored: Mapping[str, BookingMeter]) -> None:
        self._engine = engine
        self._room = UnusedRoom(engine.state)
        self._stored = dict(stored)  # By the booking's name.
        self._meters = dict(stored)  # The same, with the changes that wait for a commit.
        self._current: list[tuple[Booking, Occurrence]] = []  # The occurrences under way.
        self._hosts: list[str] = []  # The hosts of their GPUs.
        self._next_edge = inf  # When the next occurrence begins or ends.
        self._bookings_version: int | None = None  # That of `_current`. None means that it must be found anew.
        self._versions: list[int] = []  # Those of the config and of `_hosts`, when the meters were last set.

    def runs(self) -> list[Run]:
        """Return the runs that are not stored yet."""
        return [meter.run(name, self._engine.now) for name, meter in self._meters.items()]

    def pass_time(self, now: float) -> None:
        """Begin and end the occurrences that are due, each at its own time. Call this before the engine advances."""
        while self._next_edge <= now and not self._engine.timers.clock_in_doubt:
            edge = self._next_edge
            self._find_current(edge)
            self._set_meters(edge)

    def follow_event(self) -> None:
        """Set the meters anew if an event has changed a booking, its hosts or its owner's work."""
        engine = self._engine
        if engine.timers.clock_in_doubt:
            return
        changed = self._room.owners_changed(engine.config, self._current)
        if self._bookings_version != engine.state.bookings_version:
            self._find_current(engine.now)
            changed = True
        if changed or (self._current and self._versions != self._present_versions()):
            self._set_meters(engine.now)

    def committed(self, changed: Mapping[str, BookingMeter | None]) -> None:
        """Note that these changes are durable."""
        if changed:
            self._stored = {name: meter for name, meter in {**self._stored, **changed}.items() if meter}

    def undo(self) -> None:
        """Go back to the stored meters, since the runs that were made of them could not be stored."""
        self._meters = dict(self._stored)
        self._bookings_version = None
        self._next_edge = inf

    def _find_current(self, at: float) -> None:
        state = self._engine.state
        self._bookings_version = state.bookings_version
        self._current = []
        self._next_edge = inf
        for _, booking in sorted(state.bookings.items()):
            occurrence = None if booking.maintenance else booking.next_occurrence(at)
            if occurrence is None:
                continue
            if occurrence.starts_at <= at:
                self._current.append((booking, occurrence))
            edge = occurrence.ends_at if occurrence.starts_at <= at else occurrence.starts_at
            self._next_edge = min(self._next_edge, edge)
        self._hosts = list({gpu.host for booking, occurrence in self._current for gpu in booking.gpus_in(occurrence)})

    def _present_versions(self) -> list[int]:
        hosts = self._engine.state.hosts
        versions = [hosts[name].version if name in hosts else -1 for name in self._hosts]
        return [self._engine.scheduler.config_version, *versions]

    def _set_meters(self, at: float) -> None:
        """Store as runs the meters that no longer hold at that time, and begin new ones."""
        self._versions = self._present_versions()
        unused = self._room.unused(self._engine.config, self._current)
        wanted = {}
        for booking, occurrence in self._current:
            if amounts := tuple(sorted(unused[booking.name].items())):
                queue, user = booking.queue or _NOBODY, booking.user or _NOBODY
                wanted[booking.name] = BookingMeter(queue, user, amounts, at, occurrence.ends_at)
        changes = self._engine.state.changes
        for name in sorted(self._meters.keys() | wanted.keys()):
            old, new = self._meters.get(name), wanted.get(name)
            if old and replace(old, since=at) == new:
                continue
            if old and (run := old.run(name, at)).gpu_seconds:
                changes.runs.append(run)
            changes.booking_meters[name] = new
            if new:
                self._meters[name] = new
            else:
                del self._meters[name]
