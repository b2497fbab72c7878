"""The values for the day plan and for bookings."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import TypedDict

from gpuslice._grant_models import Reason


@dataclass(frozen=True, kw_only=True)
class PlanHost:
    """A host in the day plan, with its GPUs' indices."""

    name: str
    gpus: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Block:
    """One member's GPUs for a span of time in the day plan."""

    name: str
    kind: str
    host: str
    gpus: tuple[int, ...]
    start: float
    end: float
    grant_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class LeftOut:
    """A pending job for which the day plan has no place, and why."""

    name: str
    reason: Reason
    grant_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Shortfall:
    """Replicas that a service's curve will add, and that have no room."""

    service: str
    at: float
    replicas: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The plan for the next 24 hours: running work, the services' curves, and the jobs that are planned."""

    planning: bool
    at: float
    hosts: tuple[PlanHost, ...]
    blocks: tuple[Block, ...]
    left_out: tuple[LeftOut, ...]
    shortfall: tuple[Shortfall, ...]
    bookings: tuple[Block, ...] = ()


class BookingFields(TypedDict, total=False):
    """The keyword arguments of `create_booking`. docs/bookings.md explains each."""

    user: str | None
    queue: str | None
    maintenance: bool
    gpus: int | None
    models: Sequence[str]
    hosts: Sequence[str]
    from_: str | float | date
    for_: str | timedelta
    every: str | timedelta | None
    until: str | float | date | None
    note: str
    time_zone: str | None
    dry_run: bool


@dataclass(frozen=True, kw_only=True)
class Occurrence:
    """One stretch of time for which a booking holds its GPUs."""

    starts_at: float
    ends_at: float
    hosts: tuple[PlanHost, ...]


@dataclass(frozen=True, kw_only=True)
class WorkInTheWay:
    """A running grant that is not preemptible, and may still hold booked GPUs when they are due."""

    id: str
    name: str
    user: str
    hosts: tuple[str, ...]
    ends_at: float | None


@dataclass(frozen=True, kw_only=True)
class Booking:
    """GPUs that are held for a user, for a queue or for maintenance, once or repeatedly."""

    name: str
    state: str
    user: str | None
    queue: str | None
    maintenance: bool
    gpus: int | None
    models: tuple[str, ...]
    hosts: tuple[str, ...]
    starts_at: float
    duration_seconds: float
    every_seconds: float | None
    until: float | None
    time_zone: str
    note: str
    created_at: float
    created_by: str | None
    configured: bool
    problem: str | None
    occurrences: tuple[Occurrence, ...]
    in_the_way: tuple[WorkInTheWay, ...]


@dataclass(frozen=True, kw_only=True)
class BookedGpus:
    """Some GPUs of one host, with the occurrence of a booking that holds them now or next."""

    host: str
    gpus: tuple[int, ...]
    booking: str
    user: str | None
    queue: str | None
    maintenance: bool
    starts_at: float
    ends_at: float
