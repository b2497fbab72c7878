"""The room that bookings hold, and the rules for who may run in it."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

from gpuslice_placer.engine.cluster.filters import Assignment
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.cluster.transaction import Transaction
from gpuslice_placer.engine.lifecycle.clock import Clock
from gpuslice_placer.engine.model.booking import NO_OWNER, Booking, Owner, owners_of
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.engine.model.records import Grant, Slot
from gpuslice_placer.engine.queues.reservation import Reservation

# A replica is replaced this long before it must leave for maintenance, so that its replacement can load its model.
REPLICA_NOTICE_S = 900.0
# A time limit counts from when the slots are ready. Work stays in its booking if that took no longer than this.
START_SLACK_S = 60.0
# Work may end just as a window begins, so the window is closed only a moment after the last such start.
_CLOSING_MARGIN_S = 1.0


class Window(NamedTuple):
    """One occurrence of a booking, with the GPUs that it holds."""

    booking: Booking
    starts_at: float
    ends_at: float
    gpus: Mapping[str, frozenset[str]]  # The UUIDs, by host.
    default_grace: float  # For maintenance, the longest grace that its hosts' agents give to work that names none.

    @property
    def whole_hosts(self) -> bool:
        """Whether it holds all of its hosts, so that it also bears on slots without GPUs."""
        return self.booking.gpus is None

    def touches(self, places: Iterable[Slot | Assignment]) -> bool:
        """Whether any of these slots or assignments is in its room."""
        for place in places:
            held = self.gpus.get(_host_name(place))
            if held is not None and (self.whole_hosts or any(device.gpu in held for device in place.devices)):
                return True
        return False


class BookingWindows:
    """The bookings' present and coming windows, and what they mean for each grant.

    A window is *closed* to a grant that may not start in it. A grant is *in its booking* if it belongs to the owner,
    is placed wholly in windows that have begun, and ends with them. Without windows, the object is false, and callers
    skip it.
    """

    def __init__(self, state: State, clock: Clock) -> None:
        self._state = state
        self._clock = clock
        self.config = SchedulerConfig()  # The scheduler sets it.
        self.windows: list[Window] = []  # Those that have not ended, by their starts.
        self.current: list[Window] = []  # Those that have begun, and have an owner.
        self.version = 0  # It rises when the windows change, and when one begins or ends.
        self._longest_default_grace = 0.0  # Of all the windows.
        self.changes_at = inf  # When the next window begins or ends.
        self._owners: frozenset[Owner] = frozenset()  # Those of all the windows.

    def __bool__(self) -> bool:
        return bool(self.windows)

    @property
    def now(self) -> float:
        """The engine's time."""
        return self._clock.now

    def update(self, windows: Iterable[Window]) -> None:
        """Put these windows in force as of now, and mark dirty the grants whose accounts may change with that."""
        state, now = self._state, self.now
        before = self.windows, self._owners
        hosts = self._watched_hosts()
        self.windows = sorted((each for each in windows if each.ends_at > now), key=lambda each: each.starts_at)
        self.current = [each for each in self.windows if each.starts_at <= now and not each.booking.maintenance]
        self.changes_at = min(
            (each.starts_at if each.starts_at > now else each.ends_at for each in self.windows), default=inf
        )
        self._owners = frozenset(each.booking.owner for each in self.windows)
        self._longest_default_grace = max((each.default_grace for each in self.windows), default=0.0)
        if not (self.windows or before[0]):
            return
        self.version += 1
        for name in sorted((hosts | self._watched_hosts()) & state.hosts.keys()):
            state.mark_grants_dirty(state.owners[slot] for slot in state.hosts[name].slots if slot in state.owners)
            state.mark_grants_dirty(grant.id for _, grant in state.nominations.get(name, {}).values())
        for name in sorted(gpus_by_host(self.windows).keys() & state.hosts.keys()):
            owners = (state.grant_of(slot) for slot in state.hosts[name].slots if slot in state.owners)
            state.mark_grants_dirty(grant.id for grant in owners if grant.idle)
        if self._owners != before[1]:
            state.mark_grants_dirty(grant.id for grant in state.grants.values() if grant.in_line)

    def _watched_hosts(self) -> set[str]:
        """Return the hosts whose running work may be in a booking, or may have to leave for maintenance."""
        maintenance = (each for each in self.windows if each.booking.maintenance)
        return {name for each in (*self.current, *maintenance) for name in each.gpus}

    # Owners.

    def _owners_of(self, grant: Grant) -> set[Owner]:
        return owners_of(self.config, grant.user, grant.request.queue)

    @property
    def has_owners(self) -> bool:
        """Whether any present or coming window is for someone, rather than for maintenance."""
        return bool(self._owners - {NO_OWNER})

    def has_booking(self, grant: Grant) -> bool:
        """Whether any present or coming window is for the grant's user or queue."""
        return bool(self.windows) and not self._owners.isdisjoint(self._owners_of(grant))

    def owned_by(self, grant: Grant) -> list[Window]:
        """Return the present and coming windows that are for the grant's user or queue."""
        owners = self._owners_of(grant)
        return [each for each in self.windows if each.booking.owner in owners]

    def usable_by(self, grant: Grant, start: float) -> list[Window]:
        """Return the grant's own windows that have begun, and within which its time limit ends if it starts then."""
        end = start + grant.time_to_run
        owners = self._owners_of(grant)
        return [each for each in self.current if end <= each.ends_at and each.booking.owner in owners]

    def is_in_booking(self, grant: Grant, places: Sequence[Slot | Assignment] | None = None) -> bool:
        """Whether the grant is in its booking: where it is placed or nominated, or else at `places`."""
        if not self.current:
            return False
        if places is None:
            held = () if grant.phase == "suspended" else grant.slots
            places = [slot for slot in (*held, *grant.promised) if slot.holds_resources]
        # Each suspension has put off the end of its time limit.
        start = self.now if grant.suspension else grant.start(self.now) + grant.suspended_seconds
        gpus = gpus_by_host(self.usable_by(grant, start - START_SLACK_S))
        return bool(places) and all(
            _host_name(place) in gpus and all(device.gpu in gpus[_host_name(place)] for device in place.devices)
            for place in places
        )

    def terms(self, grant: Grant) -> Hashable:
        """Return all that decides which windows are closed to a grant, apart from the length of its time limit."""
        if not self.windows:
            return None
        request = grant.request
        owners = self._owners & self._owners_of(grant)
        borrowing = request.preemptible, grant.may_borrow
        return owners, borrowing, grant.replica is not None, request.time_limit is None, request.grace

    # Other work.

    def closed_to(self, grant: Grant, start: float | None = None, *, last_resort: bool = False) -> list[Window]:
        """Return the windows that the grant must keep out of if it starts at `start`, which by default is now.

        A replica can be moved before maintenance, so as a `last_resort` it may go where that is not yet imminent.
        """
        if not self.windows:
            return []
        start = self.now if start is None else start
        end = start + grant.max_hold
        # Work without a time limit would overlap every window, however far off.
        horizon = end if end < inf else start + self.config.booking_lead
        last_start = max(horizon, start + (grant.request.grace or 0) + self._longest_default_grace + REPLICA_NOTICE_S)
        owners = self._owners_of(grant)
        closed = []
        for window in self.windows:
            if window.starts_at >= end or window.starts_at > last_start:
                break
            if window.ends_at <= start:
                continue
            if not window.booking.maintenance:
                is_welcome = grant.may_borrow or window.booking.owner in owners
                is_closed = not is_welcome and window.starts_at <= horizon
            elif grant.replica:
                is_imminent = leave_by(grant, window) - REPLICA_NOTICE_S <= start
                is_closed = is_imminent or (window.starts_at <= horizon and not last_resort)
            elif grant.request.preemptible:
                is_closed = leave_by(grant, window) <= start
            else:
                is_closed = window.starts_at <= horizon
            if is_closed:
                closed.append(window)
        return closed

    def next_lapse(self, reservations: Iterable[Reservation]) -> float:
        """Return when a window may next come too near for a waiting grant with one of these reservations, or infinity.

        That grant then gives up its room and quota without any event, so whoever it has blocked must be tried again.
        """
        if not self.windows:
            return inf
        waiting = {each.grant.id: each.grant for each in reservations if each.kind in ("pending", "quota")}
        return min(map(self._next_closing, waiting.values()), default=inf)

    def _next_closing(self, grant: Grant) -> float:
        """Return the next time by which `closed_to` may have another window for a start then, or infinity."""
        reach = grant.max_hold if grant.max_hold < inf else self.config.booking_lead
        times = [window.starts_at - reach for window in self.windows]
        if grant.replica or grant.request.preemptible:
            notice = REPLICA_NOTICE_S if grant.replica else 0.0
            times += [leave_by(grant, window) - notice for window in self.windows if window.booking.maintenance]
        return min((time + _CLOSING_MARGIN_S for time in times if time + _CLOSING_MARGIN_S > self.now), default=inf)

    def in_the_way(self, grant: Grant, places: Sequence[Slot | Assignment]) -> Window | None:
        """Return the first window that forbids the grant to start now at these places, if any does."""
        return next((each for each in self.closed_to(grant, last_resort=True) if each.touches(places)), None)

    def overlapped_by(self, grant: Grant, places: Sequence[Slot]) -> Window | None:
        """Return the first window at these places that a placed grant would run into, and could not leave."""
        if grant.request.preemptible:
            return None
        end = grant.frees_at(self.now)
        horizon = end if end < inf else self.now + self.config.booking_lead
        owners = self._owners_of(grant)
        for window in self.windows:
            # A suspended grant stays on its host, so that is no way to leave for maintenance.
            can_leave = grant.replica if window.booking.maintenance else grant.may_borrow
            is_foreign = window.booking.owner not in owners and not can_leave
            if window.starts_at < horizon and is_foreign and window.touches(places):
                return window
        return None

    def others_window_for(self, grant: Grant) -> Window | None:
        """Return the first window of someone else that a running grant would run into, unless it may borrow there."""
        if grant.may_borrow:
            return None
        end, owners = grant.frees_at(self.now), self._owners_of(grant)
        for window in self.windows:
            is_foreign = not window.booking.maintenance and window.booking.owner not in owners
            if is_foreign and window.starts_at < end and window.touches(grant.slots):
                return window
        return None

    def maintenance_for(self, grant: Grant) -> Window | None:
        """Return the first maintenance that a running grant would run into. A suspended one may stay for any time."""
        end = inf if grant.suspension else grant.frees_at(self.now)
        slots = [slot for slot in grant.slots if slot.running]
        for window in self.windows:
            if window.booking.maintenance and window.starts_at < end and window.touches(slots):
                return window
        return None

    # Placement.

    @contextmanager
    def outside(self, windows: Sequence[Window], only: Array | None = None) -> Iterator[Array | None]:
        """Block the windows' GPUs, and yield the mask `only` without the hosts that they hold whole."""
        state = self._state
        whole = {name for each in windows if each.whole_hosts for name in each.gpus}
        if whole:
            others = ~state.host_index.mask_of(whole)
            only = others if only is None else only & others
        with Transaction(state.host_index) as transaction:
            for name, uuids in gpus_by_host(windows).items():
                for gpu in state.hosts[name].gpus if name in state.hosts and name not in whole else ():
                    if gpu.uuid in uuids:
                        transaction.block_gpu(gpu)
            yield only

    @contextmanager
    def inside(self, windows: Sequence[Window]) -> Iterator[Array]:
        """Yield the mask of the windows' hosts, on which all other GPUs are blocked meanwhile."""
        state = self._state
        gpus = gpus_by_host(windows)
        with Transaction(state.host_index) as transaction:
            for name, uuids in gpus.items():
                for gpu in state.hosts[name].gpus if name in state.hosts else ():
                    if gpu.uuid not in uuids:
                        transaction.block_gpu(gpu)
            yield state.host_index.mask_of(gpus)


def leave_by(grant: Grant, maintenance: Window) -> float:
    """Return when the grant must be told to stop, so that its grace is over when the maintenance begins."""
    grace = grant.request.grace
    return maintenance.starts_at - (maintenance.default_grace if grace is None else grace)


def gpus_by_host(windows: Iterable[Window]) -> dict[str, frozenset[str]]:
    """Return the UUIDs of the GPUs that any of the windows holds, by host."""
    found: dict[str, frozenset[str]] = {}
    for window in windows:
        for name, uuids in window.gpus.items():
            found[name] = found.get(name, uuids) | uuids
    return found


def _host_name(place: Slot | Assignment) -> str:
    return place.host if isinstance(place, Slot) else place.host.name
