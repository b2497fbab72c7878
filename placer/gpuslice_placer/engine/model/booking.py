"""The stored record of a booking, and its occurrences."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import NamedTuple

from gpuslice_placer.engine.model.booked_room import BookedGpus, Room
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_shared.base.calendar_times import calendar_time, end_of
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.time_zones import format_time, from_wall_time
from gpuslice_shared.base.units import DAY
from gpuslice_shared.spec.booking import BookingSpec

_LAST_START = 32_503_680_000  # The year 3000, where repeats without an end stop, so that each has a date.


# Whom a booking is for: a user's name and None, or None and a queue's name. It is a plain tuple, since the scheduler
# makes several for each grant that it tries.
Owner = tuple[str | None, str | None]
NO_OWNER: Owner = (None, None)  # That of maintenance. No work has it.


def owners_of(config: SchedulerConfig, user: str, queue: str) -> set[Owner]:
    """Return the owners whose bookings a user's work in a queue may use: the user, the queue, and its ancestors."""
    return {(user, None), *((None, name) for name, _ in config.lineage(queue))}


class Occurrence(NamedTuple):
    """One stretch of time for which a booking holds its GPUs. It includes its start, and not its end."""

    number: int  # The booking's first is 0.
    starts_at: float
    ends_at: float


@dataclass(frozen=True)
class Booking:
    """GPUs that are held for a user, for a queue or for maintenance, once or repeatedly.

    Like the records in `records.py`, it is stored as JSON. It stays in the state for a while after it is over.
    """

    name: str  # It is unique in the cluster.
    starts_at: float  # The start of its first occurrence.
    duration: float  # The length of each occurrence, in elapsed seconds.
    user: str | None = None  # Its owner, if that is one person.
    queue: str | None = None  # Its owner if it has no user, and otherwise the queue that it counts against.
    maintenance: bool = False  # Whether nobody may use it. It then has neither user nor queue.
    gpus: int | None = None  # None means that it holds `hosts` whole.
    models: tuple[str, ...] = ()  # With `gpus`, the models that will do. Empty means any.
    hosts: tuple[str, ...] = ()  # With `gpus`, the hosts that will do. Empty means any.
    every: float | None = None  # The seconds between repeats. Whole days are counted on the clocks of `time_zone`.
    until: float | None = None  # No repeat starts after this.
    time_zone: str = "UTC"
    wall_start: float | None = None  # `starts_at` as a wall time, which repeats keep. None means as in UTC.
    note: str = ""
    created_at: float = 0.0
    created_by: str = ""  # Empty for one from a file.
    configured: bool = False  # Whether it comes from the config or a fleet file, and so changes only with that.
    spec: str = ""  # Its `BookingSpec` as JSON, by which a repeated call or an unchanged config entry is recognised.
    room: Room | None = None  # The GPUs that it holds. The engine gives a new booking its room at the next `reconcile`.

    def gpus_in(self, occurrence: Occurrence) -> BookedGpus:
        """Return the GPUs that it holds in an occurrence that is not over. They may be fewer than were booked."""
        return self.room.gpus_in(occurrence.number) if self.room else ()

    @property
    def owner(self) -> Owner:
        """Its user, or else its queue."""
        return (self.user, None) if self.user else (None, self.queue)

    def is_for(self, config: SchedulerConfig, user: str, queue: str) -> bool:
        """Whether that user's work in that queue may use it."""
        return self.owner in owners_of(config, user, queue)

    @property
    def problem(self) -> str | None:
        """Why it cannot be kept, as a sentence for people, or None."""
        return self.room.problem if self.room else None

    @cached_property
    def ends_at(self) -> float:
        """The end of its last occurrence, which is infinite if it repeats for ever."""
        if self.every is None:
            return self.starts_at + self.duration
        if self.until is None:
            return inf
        number = int((self.until - self.starts_at + DAY) // self.every)
        while number > 0 and self._start(number) > self.until:
            number -= 1
        return self._occurrence(number).ends_at

    def occurrences(self, since: float, before: float = inf) -> Iterator[Occurrence]:
        """Yield, in order, the occurrences that end after `since` and start before `before`. None overlaps another.

        The first costs the same however far off it is. Without `before`, there may be no end to them.
        """
        if self.every is None:
            if since < self.ends_at and self.starts_at < before:
                yield Occurrence(0, self.starts_at, self.ends_at)
            return
        last_start = _LAST_START if self.until is None else self.until
        if since >= min(self.ends_at, _LAST_START):
            return
        # A change of the clocks moves a start by up to a day.
        slack = 0 if self.every % DAY else DAY
        number = int(max(0.0, since - self.starts_at - self.duration - slack) // self.every)
        while (found := self._occurrence(number)).starts_at < before and found.starts_at <= last_start:
            if found.ends_at > max(since, found.starts_at):
                yield found
            number += 1

    def next_occurrence(self, now: float) -> Occurrence | None:
        """Return the occurrence that is under way, or else the next one, or None if the booking is over."""
        return next(self.occurrences(now), None)

    def _start(self, number: int) -> float:
        every = self.every or 0.0
        if number == 0 or every % DAY or self.wall_start is None:
            return self.starts_at + number * every
        return from_wall_time(self.wall_start + number * every, self.time_zone)

    def _occurrence(self, number: int) -> Occurrence:
        """Return a repeat. On a day of 23 or 25 hours, it neither overlaps the next nor leaves a gap that is new."""
        start, following = self._start(number), self._start(number + 1)
        end = following if self.duration == self.every else min(start + self.duration, following)
        return Occurrence(number, start, end)


def booking_of(spec: BookingSpec, now: float, default_zone: str = "UTC", created_by: str | None = None) -> Booking:
    """Return the record for a spec, with its times as they are meant at `now`. With no creator, it is from a file."""
    zone = spec.time_zone or default_zone
    key = "from"
    try:
        start = calendar_time(spec.from_, now, zone)
        key = "until"
        until = _last_start(spec.until, now, start.at, zone) if spec.until else None
    except BadInput as error:
        raise BadInput(f"{key}: {error}") from None
    return Booking(
        name=spec.name,
        starts_at=start.at,
        duration=spec.for_,
        user=spec.user,
        queue=spec.queue,
        maintenance=spec.maintenance,
        gpus=spec.gpus,
        models=spec.models,
        hosts=tuple(dict.fromkeys(spec.hosts)),
        every=spec.every,
        until=until,
        time_zone=zone,
        wall_start=start.wall,
        note=spec.note,
        created_at=now,
        created_by=created_by or "",
        configured=created_by is None,
        spec=spec.canonical,
    )


def _last_start(text: str, now: float, first_start: float, zone: str) -> float:
    """Return the latest start that `until` allows. A day without a time counts whole."""
    until = end_of(calendar_time(text, now, zone), zone)
    if until < first_start:
        raise BadInput(f"{text!r} is before the first start, which is {format_time(first_start, zone)}")
    return until
