"""Creating, deleting and pruning bookings, and keeping those of the config in line with it."""

from dataclasses import replace

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers.hosts import host_named
from gpuslice_placer.engine.model.booking import Booking, booking_of
from gpuslice_shared.base.errors import BadInput, Blocked, Conflict, NotFound
from gpuslice_shared.base.time_zones import format_time
from gpuslice_shared.base.units import DAY
from gpuslice_shared.spec.booking import MAX_BOOKINGS, BookingSpec

MAX_PER_USER = 100  # The most bookings that are not over, of those that one user has made for themselves.
KEEP_PAST_S = 30 * DAY  # For so long a booking that is over can still be shown.


def named(engine: Engine, name: str) -> Booking:
    """Return the booking of that name, or raise NotFound."""
    if booking := engine.state.bookings.get(name):
        return booking
    raise NotFound(f"no booking is named {name!r}; `gpuslice booking list` shows them")


def repeated(engine: Engine, spec: BookingSpec, created_by: str) -> Booking | None:
    """Return the booking that an equal call has made, if it is not over. Raise Conflict if another has its name."""
    existing = engine.state.bookings.get(spec.name)
    if existing is None or (existing.ends_at <= engine.now and not existing.configured):
        return None
    if (existing.spec, existing.created_by) != (spec.canonical, created_by):
        remedy = "change it in the placer's config" if existing.configured else "delete it first"
        raise Conflict(f"name: another booking is named {spec.name!r}; {remedy}, or choose another name")
    return existing


def create(engine: Engine, booking: Booking, *, by_admin: bool = True, dry_run: bool = False) -> Booking:
    """Check a new booking and store it, in place of any of its name that is over. A refusal changes nothing.

    A dry run returns the record that would be stored.
    """
    if booking.queue:
        engine.config.require_queue(booking.queue)
    for name in booking.hosts:
        host_named(engine, name)
    if booking.ends_at <= engine.now:
        raise BadInput(f"from: the booking would have ended on {format_time(booking.ends_at, booking.time_zone)}")
    current = [other for other in engine.state.bookings.values() if other.ends_at > engine.now]
    if len(current) >= MAX_BOOKINGS:
        raise Blocked(f"the cluster has {MAX_BOOKINGS:,} bookings, which is the limit; one that repeats counts once")
    if not by_admin and sum(other.created_by == booking.created_by for other in current) >= MAX_PER_USER:
        raise Blocked(f"{booking.created_by} has made {MAX_PER_USER} bookings, which is the limit for one user")
    if dry_run:
        return engine.booking_reconciler.preview(booking, self_service=not by_admin)
    return engine.booking_reconciler.admit(booking, self_service=not by_admin)


def delete(engine: Engine, name: str) -> Booking:
    """Remove a booking with all its repeats, and return it. Work that runs in its room goes on."""
    booking = named(engine, name)
    if booking.configured:
        raise Blocked(f"booking {name!r} is in the placer's config; take it out there, and reload the placer")
    engine.state.put_booking(name, None)
    return booking


def prune(engine: Engine) -> None:
    """Remove the bookings that have long been over, and the oldest of those that are over if there are too many.

    One of the config stays, since its `from` may be relative, and would then be read anew.
    """
    past = [each for each in engine.state.bookings.values() if each.ends_at <= engine.now and not each.configured]
    past.sort(key=lambda booking: booking.ends_at, reverse=True)
    for rank, booking in enumerate(past):
        if rank >= MAX_BOOKINGS or booking.ends_at < engine.now - KEEP_PAST_S:
            engine.state.put_booking(booking.name, None)


def follow_config(engine: Engine, default_zone: str = "UTC") -> list[str]:
    """Add, change and remove bookings to match the config in force. Return a sentence for each entry that is unusable.

    An unchanged entry keeps its record, so neither a reload nor a restart moves a time such as `tue 14:00`.
    """
    state = engine.state
    specs = {spec.name: spec for spec in engine.config.bookings}
    for name in [name for name, booking in state.bookings.items() if booking.configured and name not in specs]:
        state.put_booking(name, None)
    problems = []
    for name, spec in specs.items():
        old = state.bookings.get(name)
        zone = spec.time_zone or default_zone
        if old and old.configured and (old.spec, old.time_zone) == (spec.canonical, zone):
            continue
        try:
            state.put_booking(name, _from_config(spec, old, engine.now, zone))
        except BadInput as error:
            problems.append(f"bookings: {name}: {error}")
            continue
        if old and not old.configured and old.ends_at > engine.now:
            body = f"The placer's config now has a booking named {name}, which has replaced yours of that name."
            state.notify_user(old.user or old.created_by, engine.now, "A booking was replaced", body)
    return problems


def _from_config(spec: BookingSpec, old: Booking | None, now: float, zone: str) -> Booking:
    """Return an entry's record. If `from` is as before, a booking that is not over keeps its first start."""
    is_edit = old is not None and old.configured and old.ends_at > now and old.time_zone == zone
    if old is None or not is_edit or BookingSpec.model_validate_json(old.spec).from_ != spec.from_:
        return booking_of(spec, now, zone)
    new = booking_of(spec.model_copy(update={"from_": f"{old.starts_at:f}"}), now, zone)
    new = replace(new, room=old.room and replace(old.room, outdated=True))  # It keeps the GPUs that still suit it.
    return replace(
        new, starts_at=old.starts_at, wall_start=old.wall_start, created_at=old.created_at, spec=spec.canonical
    )
