"""Requests about grants, other than to acquire or release one: new terms, defragmentation, dry runs and capacity."""

from math import inf
from typing import NamedTuple

from gpuslice_placer.engine.cluster.host_bits import EVERY_HOST
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import resize
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.records import Grant, Reason, replace
from gpuslice_placer.engine.placement.capacity import capacity as slots_by_host
from gpuslice_placer.engine.preemption import consolidation
from gpuslice_placer.engine.preemption.victim_search import PreemptionPlan
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.reservation import Reservation, book_reservations, nominations
from gpuslice_placer.engine.queues.transaction import QuotaTransaction
from gpuslice_placer.engine.shadow.adoption import adopt_moves
from gpuslice_shared.base.errors import BadInput, Blocked
from gpuslice_shared.base.units import format_duration
from gpuslice_shared.spec.request import Request, Update

_DEFRAG_CAUSE = "whole GPUs"  # Users read that their grant was moved to make room for this.


class Capacity(NamedTuple):
    """How many copies of one request could start now."""

    slots: int  # The total, within the queue's limits.
    hosts: dict[str, int]  # The number for which each host has room, whatever the limits.
    reason: Reason | None  # Why not even one could start, if that is so.


def check_update(engine: Engine, grant: Grant, update: Update, now: float) -> None:
    """Raise an error if the new terms are not valid for the grant. `update` also checks their effect on others."""
    if grant.ending:
        raise Blocked(f"{grant.name} is draining")
    if update.memory:
        resize.check(engine, grant)
    limit = update.time_limit
    if not limit:
        return
    longest, queue = engine.config.max_time_limit_of(grant.request.queue) or (inf, "")
    if limit > longest:
        raise Blocked(f"time_limit: queue {queue} allows at most {format_duration(longest)}")
    if grant.started_at is None:
        soonest_start = max(now, grant.earliest or now)
        if grant.deadline is not None and soonest_start + limit > grant.deadline:
            raise Blocked(f"time_limit: {grant.name} could then no longer end by its deadline")
    elif grant.under_way and limit <= grant.time_run(now):
        raise BadInput(
            f"time_limit: it counts from the start, and {grant.name} has run for "
            f"{format_duration(grant.time_run(now))}; to end it, release it"
        )
    if limit > (grant.request.time_limit or inf) and (grant.running or grant.promised):
        _check_bookings(engine, grant, grant.with_terms(time_limit=limit))


def _check_bookings(engine: Engine, grant: Grant, longer: Grant) -> None:
    """Raise Blocked if more time would take a placed grant into another's booking, or out of its own without quota.

    This holds for admins too, who can delete the booking instead.
    """
    engine.scheduler.sync()
    accounts, now = engine.scheduler.accounts, engine.now
    start = grant.start(now) + grant.time_suspended(now)

    def most(end: float) -> str:
        return f"{format_duration(int(max(end - start, grant.request.time_limit or 0)))} is the most"

    places = [slot for slot in (*grant.slots, *grant.promised) if slot.running]
    if window := accounts.booked.overlapped_by(longer, places):
        must_end_at = window.starts_at - (grant.request.grace or 0)
        raise Blocked(f"time_limit: that would run into booking {window.booking.name}; {most(must_end_at)}")
    entry = accounts.entries[grant.id]
    if not entry.in_booking:
        return
    quotas = [counter for counter in accounts.blank_account(longer).limits if counter not in entry.counters]
    if any(entry.use[counter.scope] > counter.room_beside_idle() for counter in quotas):
        own = max(accounts.booked.owned_by(grant), key=lambda each: (each.starts_at <= now, each.ends_at))
        raise Blocked(
            f"time_limit: it would outlast booking {own.booking.name}, and its queue's quota has no room for it; "
            f"{most(own.ends_at)}"
        )


def update(engine: Engine, grant: Grant, update: Update, *, may_delay: bool) -> Grant:
    """Give a grant new terms, such as another time limit, and return it.

    Unless `may_delay` is set, as for an admin, more time is refused where it would delay a reservation. Otherwise a
    user could jump the queue, by being backfilled with a short time limit and then raising it.
    """
    check_update(engine, grant, update, engine.now)
    resized = resize.resized_slots(engine, grant, update.memory, may_delay=may_delay) if update.memory else []
    # The request takes a new memory only once an agent has carried it out.
    changed = grant.with_terms(**{field: value for field, value in update if value is not None and field != "memory"})
    if update.time_limit is not None:
        changed = replace(changed, revision=grant.revision + 1)
    is_extension = (update.time_limit or 0) > (grant.request.time_limit or inf)
    must_not_delay = is_extension and bool(grant.slots or grant.promised) and not may_delay

    # The new terms are applied first, and taken back if the reservations then turn out worse than these.
    reservations = []
    if must_not_delay:
        reservations = [*_backfill_reservations(engine), *_reservations_under_same_limits(engine, grant)]
    shortfall = sum(engine.calendar.curves.forecast.shortfalls.values())
    engine.calendar.invalidate()
    engine.lifecycle.restore(changed)
    engine.scheduler.sync()
    if must_not_delay:
        _undo_if_delaying(engine, grant, reservations, shortfall)
    if resized:
        changed = resize.store(engine, changed, resized)

    for slot in grant.slots:
        if slot.holds_resources:
            engine.request_sync(slot.host)
    return changed


def _undo_if_delaying(engine: Engine, original: Grant, reservations: list[Reservation], shortfall: int) -> None:
    """Put back the original grant and raise Blocked, if its new time limit delays a curve or a reservation.

    `reservations`, and the `shortfall` of room for the curves' replicas, are those from before the update.
    """
    if service := _delayed_curve(engine, original.id, shortfall):
        engine.lifecycle.put(original)
        engine.calendar.invalidate()
        raise Blocked(
            f"time_limit: that would keep room that the curve of service {service} needs, unless an admin asks"
        )
    scheduler = engine.scheduler
    for before in reservations:
        entry = scheduler.accounts.entries[before.grant.id]
        after = scheduler.admission.reserved_quota.reservation_under_limits(entry, engine.now)
        if after is None or after.starts_at > before.starts_at or after.start_known < before.start_known:
            engine.lifecycle.put(original)
            grace = original.request.grace or 0
            longest = max(before.starts_at - original.start(engine.now) - grace, original.request.time_limit or 0)
            raise Blocked(
                f"time_limit: that would delay {before.grant.name}, which waits for this room; "
                f"{format_duration(int(longest))} is the most, unless an admin asks"
            )


def _delayed_curve(engine: Engine, grant_id: str, earlier_shortfall: int) -> str | None:
    """Return the name of a service whose curve lacks room or quota because the grant now runs longer; or None."""
    shortfalls = engine.calendar.curves.forecast.shortfalls
    if sum(shortfalls.values()) > earlier_shortfall:
        service, _ = next(iter(shortfalls))
        return service
    if short := engine.calendar.short_of_quota(engine.scheduler.accounts.entries[grant_id], None):
        _, reservation = short
        return reservation.grant.name
    return None


def defrag(engine: Engine, *, apply: bool) -> consolidation.Defrag:
    """Return moves of running grants that would free whole GPUs. With `apply`, begin them too."""
    scheduler = engine.scheduler
    reservations = _backfill_reservations(engine) + engine.calendar.reservations
    preemptor = scheduler.preemptor
    scheduler.accounts.capacity.sync()
    preemptor.candidates.sync()
    may_move = preemptor.eligibility.unprotected(preemptor.candidates.movable, engine.now)
    movable = preemptor.candidates.victims(may_move.nonzero()[0], engine.now)
    found = consolidation.defrag(scheduler.accounts, engine.solver, movable, reservations)
    if apply:
        scheduler.evict(PreemptionPlan([], [], found.moves), _DEFRAG_CAUSE)
    return found


def begin_defrag(engine: Engine, found: consolidation.Defrag) -> bool:
    """Begin moves that were planned earlier, perhaps on a shadow engine. Return False if they are out of date."""
    return adopt_moves(engine, found.moves, _DEFRAG_CAUSE)


def dry_run(engine: Engine, request: Request, user: str) -> Grant:
    """Return the grant that the request would get now, if it had no name or dependency and would not wait."""
    probe = request.model_copy(update={"name": None, "wait": False, "after": (), "after_any": ()})
    return engine.acquire([Submission(probe, user)], dry_run=True)[0]


def capacity(engine: Engine, request: Request, user: str) -> Capacity:
    """Count how many copies of a request for a single slot could start now, on free room or in place of idle work."""
    accounts = engine.scheduler.accounts
    probe = Grant(id="", name="", user=user, request=accounts.config.complete(request), created_at=engine.now, number=0)
    account = accounts.blank_account(probe)
    if not account.demand.simple:
        raise BadInput("members: capacity counts single slots; to see whether a gang fits, use a dry run")
    if reason := dry_run(engine, request, user).reason:
        return Capacity(0, {}, reason)
    overlapping = [
        reservation
        for reservation in _backfill_reservations(engine) + engine.calendar.reservations
        if engine.now + account.max_hold > reservation.starts_at
    ]
    overlapping += engine.calendar.held_for_max(probe)
    # The dry run has succeeded. So if nothing fits beside the reservations, the request is ahead of their owners.
    hosts = _room_beside(engine, account, overlapping) or _room_beside(engine, account, [])
    in_booking = 0
    if windows := accounts.booked.usable_by(probe, engine.now):
        with accounts.booked.inside(windows) as only:
            own = _room_beside(engine, account, [], only)
        in_booking = sum(own.values())
        hosts |= {name: max(count, hosts.get(name, 0)) for name, count in own.items()}
    slots = sum(hosts.values())
    min_charge = accounts.min_charge(account)
    for counter in account.limits:
        if min_charge[counter.scope]:
            beyond_quota = in_booking if counter.kind == "quota" else 0
            slots = min(slots, counter.room() // min_charge[counter.scope] + beyond_quota)
    return Capacity(slots, hosts, None)


def _room_beside(
    engine: Engine, account: GrantAccount, reservations: list[Reservation], only: Array | None = None
) -> dict[str, int]:
    """Return how many of the grant's slots each host could take, beside these reservations, nominations and bookings.

    `only` is a mask of the hosts to count.
    """
    state, booked = engine.state, engine.scheduler.booked
    with (
        QuotaTransaction(engine.scheduler.accounts) as transaction,
        booked.outside(booked.closed_to(account.grant), only) as usable,
    ):
        transaction.evict_idle_grants()
        nominated = nominations(state, engine.now, state.nominations, account.grant)
        book_reservations(transaction, state, nominated + reservations)
        counts = slots_by_host(state.host_index, account.demand.members[0].need)
    return {name: count for name, count in counts.items() if usable is None or usable[state.host_index.rows[name]]}


def _backfill_reservations(engine: Engine) -> list[Reservation]:
    """Return the pending grants' reservations, on all hosts."""
    engine.scheduler.sync()
    return engine.scheduler.admission.reservations(EVERY_HOST, engine.now)


def _reservations_under_same_limits(engine: Engine, grant: Grant) -> list[Reservation]:
    """Return the reservation of the first pending grant under each quota or limit that `grant` counts against."""
    admission = engine.scheduler.admission
    account = engine.scheduler.accounts.entries[grant.id]
    contested = [counter for counter in account.limits if counter.requested]
    firsts = dict.fromkeys(
        admission.reserved_quota.first_under_limits([counter], engine.now, account) for counter in contested
    )
    reservations = []
    for first in firsts:
        if first is None or first is account:
            continue
        if reservation := admission.reserved_quota.reservation_under_limits(first, engine.now):
            reservations.append(reservation)
    return reservations
