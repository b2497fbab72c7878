"""A booking as people write it: in a config or a fleet file, on the command line, or over gRPC."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpuslice_shared.base.calendar_times import calendar_time
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.time_zones import checked_zone
from gpuslice_shared.base.units import DAY, format_duration
from gpuslice_shared.spec.fields import Duration, HostName, InputModel, KeyProblem, Many, Name, Text, duration

MAX_BOOKINGS = 1000  # The most that are not over yet, in a cluster or in a file.
_MIN_PERIOD_S = 3600
_PERIODS = {"hour": 3600, "hourly": 3600, "day": DAY, "daily": DAY, "week": 7 * DAY, "weekly": 7 * DAY}
_WEEKS = re.compile(r"([0-9]{1,3}) ?(?:w|weeks?)")


def _time(value: object) -> str:
    """Return a time as text, once it is known to parse. Only the placer's clock can say which moment it means."""
    text = str(value).strip()  # Another YAML reader, or a program, may give a date or a number.
    calendar_time(text, 0, "UTC")
    return text


def _period(value: object) -> str:
    """Return the time between repeats as a duration in seconds, such as `86400s`."""
    text = str(value).strip().lower()
    if weeks := _WEEKS.fullmatch(text):
        text = f"{7 * int(weeks[1])}d"
    try:
        seconds = _PERIODS.get(text) or duration(text)
    except BadInput:
        raise BadInput(f"{value!r} is not a period; write day, week, or a duration such as 14d") from None
    if seconds < _MIN_PERIOD_S:
        raise BadInput("must be at least 1h")
    return f"{seconds:f}s"


_Time = Annotated[str, Field(max_length=64), BeforeValidator(_time)]


class BookingSpec(InputModel):
    """GPUs that are held for a later time. docs/bookings.md explains each key."""

    name: Name
    user: Name | None = None
    queue: Name | None = None  # With `user`, the booking is that user's, and counts against this queue.
    maintenance: bool = False
    gpus: Annotated[int, Field(ge=1, le=10**6)] | None = None  # None books the hosts whole.
    models: Annotated[Many[Name], Field(max_length=64)] = ()
    hosts: Annotated[Many[HostName], Field(max_length=4096)] = ()
    from_: _Time = Field(alias="from")
    for_: Duration = Field(alias="for")
    every: Annotated[Duration, BeforeValidator(_period)] | None = None
    until: _Time | None = None
    note: Text = ""
    time_zone: Annotated[Name, AfterValidator(checked_zone)] | None = None  # None means the placer's.

    @property
    def canonical(self) -> str:
        """The spec as JSON, which is equal for equal specs."""
        return self.model_dump_json(exclude_defaults=True)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.maintenance and (self.user or self.queue):
            raise KeyProblem("maintenance", "is for nobody, so leave out user and queue")
        if not (self.maintenance or self.user or self.queue):
            raise KeyProblem("user", "is required, unless the booking is for a queue or for maintenance")
        if self.gpus is None and not self.hosts:
            raise KeyProblem("gpus", "is required, unless hosts are named to be booked whole")
        if self.gpus is None and self.models:
            raise KeyProblem("models", "needs gpus, since without a count the hosts are booked whole")
        if self.until and not self.every:
            raise KeyProblem("until", "ends the repeats, so it needs every; the length of a booking is its `for`")
        if self.every and self.for_ > self.every:
            raise KeyProblem("for", f"is longer than the {format_duration(self.every)} between repeats")
        return self
