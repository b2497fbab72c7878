"""The messages to a booking's owner. The room records what was said, so that no restart repeats one."""

from math import inf

from gpuslice_placer.engine.bookings.running_work import RunningWork
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.booked_room import Room
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.engine.model.records import replace
from gpuslice_shared.base.time_zones import format_time
from gpuslice_shared.base.units import some

_HOSTS_JOIN_S = 30.0  # A new placer reads its config's bookings before any host has joined.
_MENDED_AFTER_S = 600.0  # A problem that returns within this time is the same one, so a flapping host is one message.
_MAX_NAMED = 8  # The most grants that a message lists.


def next_message_at(booking: Booking) -> float:
    """Return when a message that was put off is due, or infinity."""
    room = booking.room
    if room and room.problem and not room.told:
        return booking.created_at + _HOSTS_JOIN_S
    return inf if room is None or room.mended_at is None else room.mended_at + _MENDED_AFTER_S


class OwnerMessages:
    """Sends the messages of one moment."""

    def __init__(self, state: State, config: SchedulerConfig, now: float) -> None:
        self._state = state
        self._config = config
        self._now = now

    def tell_of(self, booking: Booking, room: Room) -> Room:
        """Send the messages that the booking's new room calls for, and return the room with a note of them."""
        return self._tell_of_work(booking, self._tell_of_problem(booking, room))

    def _tell_of_problem(self, booking: Booking, room: Room) -> Room:
        now, old = self._now, booking.room
        told = old is not None and old.told
        if room.problem:
            was_kept = old is not None and old.problem is None
            if not told and (was_kept or not booking.configured or now >= booking.created_at + _HOSTS_JOIN_S):
                self._send(booking, "A booking cannot be kept", f"cannot be kept. {room.problem}")
                told = True
            return replace(room, told=told)
        if old is None or not told:
            return room
        mended_at = now if old.mended_at is None else old.mended_at
        if now < mended_at + _MENDED_AFTER_S:
            return replace(room, told=True, mended_at=mended_at)
        self._send(booking, "A booking can be kept again", "has all its GPUs again.")
        return room

    def _tell_of_work(self, booking: Booking, room: Room) -> Room:
        """Tell of work in the way, once for each occurrence: when the booking moves there, or else at its start.

        What is in the way of a new booking is in the answer to its creator.
        """
        old, occurrence = booking.room, booking.next_occurrence(self._now)
        if old is None or occurrence is None:
            return room
        gpus = room.gpus_in(occurrence.number)
        is_under_way = occurrence.starts_at <= self._now
        added = set(gpus) - set(old.gpus_in(occurrence.number))
        is_news = is_under_way or (added and occurrence.starts_at <= self._now + self._config.booking_lead)
        if is_news and old.obstructed != occurrence.number:
            work = RunningWork(self._state, self._config, booking, self._now)
            if grants := work.in_the_way_of(gpus if is_under_way else added, occurrence):
                names = some(sorted(f"{grant.name} of {grant.user}" for grant in grants.values()), _MAX_NAMED)
                start = format_time(occurrence.starts_at, booking.time_zone)
                predicate = f"of {start} has GPUs with work that is not preemptible, and is not ended for it: {names}."
                self._send(booking, "Running work is in the way of a booking", predicate)
                return replace(room, obstructed=occurrence.number)
        return replace(room, obstructed=old.obstructed)

    def _send(self, booking: Booking, subject: str, predicate: str) -> None:
        """Tell a booking's user, or else its creator and the users that its queue names.

        If nobody is known, the message goes to the destinations that are not for one user.
        """
        queue = self._config.queues.get(booking.queue or "")
        users = [booking.user] if booking.user else [booking.created_by, *((queue and queue.users) or ())]
        body = f"The booking {booking.name} {predicate} See `gpuslice booking show {booking.name}`."
        for user in dict.fromkeys(filter(None, users)) or [""]:
            self._state.notify_user(user, self._now, subject, body)
