"""The use cases for bookings. Every role may read them."""

from itertools import islice
from typing import Annotated

from pydantic import Field

from gpuslice_placer.api.inputs import Fields
from gpuslice_placer.api.paging import Parts
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import bookings
from gpuslice_placer.engine.model.booking import Booking, Occurrence, booking_of
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.permissions import Caller
from gpuslice_placer.views.bookings import booking_view, in_the_way_view
from gpuslice_placer.views.grants import View
from gpuslice_placer.writer.pacer import Steps
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import BadInput, Denied
from gpuslice_shared.base.local_zone import local_zone
from gpuslice_shared.base.time_zones import format_time
from gpuslice_shared.base.units import DAY
from gpuslice_shared.spec.booking import BookingSpec
from gpuslice_shared.spec.fields import InputModel, Name

_SHOWN_OCCURRENCES = 10
_DEFAULT_SPAN_S = 7 * DAY
_MAX_OCCURRENCES = 10_000  # In one listing.
_Moment = Annotated[float, Field(ge=0, le=10**11, allow_inf_nan=False)]


class _Query(InputModel):
    """The fields of a `ListBookingsRequest`."""

    user: Name | None = None
    queue: Name | None = None
    since: _Moment | None = None
    until: _Moment | None = None


class BookingApi:
    """Creates, shows and deletes bookings."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def create(self, caller: Caller, fields: Fields, *, dry_run: bool = False) -> View:
        """Create a booking. `fields` are those of a `BookingSpec`, but one that names no owner is the caller's.

        A dry run has the same answer or refusal, and stores nothing.
        """
        if not any(fields.get(key) for key in ("user", "queue", "maintenance")):
            fields = {**fields, "user": caller.user}
        asked = BookingSpec.parse(fields)
        caller.require_writer()
        is_admin = caller.role == "admin"

        def change(engine: Engine) -> View:
            spec = asked if is_admin else _for_caller(asked, caller, engine.config)
            if is_admin and spec.queue:
                caller.queue_access(engine.config).require(spec.queue)
            booking = bookings.repeated(engine, spec, caller.user)
            for user in filter(None, (caller.user, spec.user)):
                self._writer.require_not_removed(user)
            if booking is None:
                booking = booking_of(spec, engine.now, local_zone(), caller.user)
                booking = bookings.create(engine, booking, by_admin=is_admin, dry_run=dry_run)
                if not dry_run:
                    self._writer.audit(caller, "booking create", booking.name, _summary(booking))
            return _detailed_view(engine, booking)

        return await self._writer.apply_durably(change)

    async def get(self, caller: Caller, name: str) -> View:
        """Return a booking, with its next occurrences and the work that is in its way."""
        return await self._writer.apply_durably(lambda engine: _detailed_view(engine, bookings.named(engine, name)))

    async def list_all(self, caller: Caller, fields: Fields) -> Parts:
        """Return the bookings that are not over, or those with occurrences in a span of time, the earliest first."""
        query = _Query.parse(fields)
        writer = self._writer
        now, records = await writer.apply_durably(lambda engine: (engine.now, list(engine.state.bookings.values())))
        listed = await writer.pacer.run(_select(records, query, now))

        async def parts() -> Parts:
            async for booking, occurrences in writer.pacer.paced(listed):
                yield {"bookings": [booking_view(writer.engine.state, booking, now, occurrences)]}

        return parts()

    async def delete(self, caller: Caller, name: str) -> View:
        """Delete a booking. An admin may delete any, and a user their own."""
        caller.require_writer()

        def change(engine: Engine) -> View:
            booking = bookings.named(engine, name)
            _require_owner(caller, booking)
            view = booking_view(engine.state, booking, engine.now)
            bookings.delete(engine, name)
            self._writer.audit(caller, "booking delete", name, _summary(booking))
            return view

        return await self._writer.apply_durably(change)


def _for_caller(spec: BookingSpec, caller: Caller, config: SchedulerConfig) -> BookingSpec:
    """Return the spec of someone who is no admin as their own booking, in a queue and on hosts that they may use."""
    if spec.maintenance or spec.user not in (None, caller.user):
        caller.require_admin()
    access = caller.queue_access(config)
    queue = spec.queue or access.choose()
    config.require_queue(queue)
    access.require(queue)
    if caller.host and set(spec.hosts) - {caller.host}:
        raise Denied(f"hosts: the agent vouches for you on {caller.host} only; others need your own token")
    hosts = (caller.host,) if caller.host else spec.hosts
    return spec.model_copy(update={"user": caller.user, "queue": queue, "hosts": hosts})


def _require_owner(caller: Caller, booking: Booking) -> None:
    if caller.role == "admin":
        return
    if booking.user != caller.user:
        who = f"{booking.user} or an admin" if booking.user else "an admin"
        raise Denied(f"only {who} may delete the booking {booking.name!r}")
    if caller.host and booking.hosts != (caller.host,):
        raise Denied(f"booking {booking.name!r} is not on {caller.host} alone; deleting it needs your own token")


def _select(records: list[Booking], query: _Query, now: float) -> Steps[list[tuple[Booking, list[Occurrence]]]]:
    """Return the bookings that match, each with the occurrences to list."""
    has_span = query.since is not None or query.until is not None
    since = now if query.since is None else query.since
    until = since + _DEFAULT_SPAN_S if query.until is None else query.until
    if until < since:
        raise BadInput("until: the span ends before it begins")
    listed, count = [], 0
    for booking in records:
        if query.user not in (None, booking.user) or query.queue not in (None, booking.queue):
            continue
        occurrences = []
        for occurrence in booking.occurrences(since, until) if has_span else islice(booking.occurrences(now), 1):
            occurrences.append(occurrence)
            count += 1
            if count > _MAX_OCCURRENCES:
                raise BadInput(f"the span has over {_MAX_OCCURRENCES:,} occurrences, the limit; ask for a shorter one")
            yield
        if occurrences:
            listed.append((booking, occurrences))
    return sorted(listed, key=lambda entry: (entry[1][0].starts_at, entry[0].name))


def _detailed_view(engine: Engine, booking: Booking) -> View:
    since = engine.now if booking.ends_at > engine.now else booking.ends_at - 1  # One that is over shows its last.
    view = booking_view(engine.state, booking, engine.now, islice(booking.occurrences(since), _SHOWN_OCCURRENCES))
    in_the_way = engine.booking_reconciler.in_the_way(booking)
    return view | {"in_the_way": [in_the_way_view(grant, engine.now) for grant in in_the_way]}


def _summary(booking: Booking) -> str:
    """Return the detail of an audit record. It has the first start, since the spec's may be relative."""
    return f"from {format_time(booking.starts_at, booking.time_zone)}: {booking.spec}"
