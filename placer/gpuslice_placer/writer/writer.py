"""The single writer. It runs events through the engine, and lets nobody hear of a change before it is durable."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from prometheus_client import Counter, Histogram

from gpuslice_placer.engine.cluster.state import Changes
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import recovery
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.engine.model.records import HOURS_ONLY, Dependency
from gpuslice_placer.engine.placement.learner import WINDOW
from gpuslice_placer.permissions import Caller
from gpuslice_placer.store.store import Store
from gpuslice_placer.writer.audit import placer_audit_records
from gpuslice_placer.writer.booking_meters import BookingMeters
from gpuslice_placer.writer.clock import StoredTimes, WallClock
from gpuslice_placer.writer.dependencies import stored_predecessors
from gpuslice_placer.writer.forecaster import Forecaster
from gpuslice_placer.writer.pacer import Pacer
from gpuslice_placer.writer.price_history import PriceHistory
from gpuslice_placer.writer.reader import Reader
from gpuslice_placer.writer.searcher import Searcher
from gpuslice_shared.base.errors import Denied, Unavailable
from gpuslice_shared.spec.fields import Policy

log = logging.getLogger(__name__)
T = TypeVar("T")
# A listener is called before each commit, while the engine is exactly as the changes leave it. It returns a function
# that is called once they are durable, and never if the commit fails.
Listener = Callable[[Changes], Callable[[], None]]
_HALF_LIVES = 10  # Older usage would count for less than a thousandth, so it is not loaded.
_PAUSE_AFTER_FAILURE_S = 0.5
# On a disk that is nearly full small writes still succeed, so a refusal counts for this long whatever follows it.
_REFUSAL_COUNTS_S = 10.0
# With this many callers at once, a commit is put off in steps, for as long as each step brings another caller.
_GROUP_CALLERS = 4
_GROUP_STEP_S = 0.002
_MAX_GROUP_STEPS = 10
_SERVICE_SLICE = 128  # See `ServiceController`.
_CHAIN_SLICE = 128  # See `Chains`.
_HOSTS_PER_COMMIT = 32  # Watchers hear of at most so many hosts with one commit, since a host's view is large.


class _Waiter(NamedTuple):
    """A caller who waits for a commit."""

    future: asyncio.Future[Any]
    result: Any  # The caller's answer if the commit succeeds.
    event: Callable[[Engine], Any] | None  # The event that gave that result, if it may be run again.


class Writer:
    """Owns the engine and the store, and keeps them in step.

    Events are applied at once, on the event loop. Their changes gather while a commit is under way in the store's
    thread, and the next commit stores them together. If a commit fails, the engine is rolled back to what is stored,
    and everyone who waits gets `Unavailable`, except those whose events need no change to the stored state. So reads
    and renewals work on a full disk, even though the changes that timers make fail again and again.
    """

    def __init__(
        self,
        store: Store,
        policy: Policy = "fragmentation",
        config: SchedulerConfig | None = None,
        clock: WallClock | None = None,
    ) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "store")
        self.clock = clock or WallClock()
        self.started_at = self.clock.now()
        self._last_refusal: tuple[float, str] | None = None  # When the store last refused a write, and why.
        self.cluster_id, self.term = store.next_term()
        self.engine = Engine(secrets.token_hex(4), self.clock.now(), policy, config)
        self.engine.clock.utc_offset = lambda at: time.localtime(at).tm_gmtoff
        self.engine.controller.slice_size = _SERVICE_SLICE
        self.engine.chains.slice_size = _CHAIN_SLICE
        self._unpublished_hosts: dict[str, None] = {}  # Those that are left for later commits, the oldest first.
        self.listeners: list[Listener] = []
        self.failed_commits = Counter("gpuslice_failed_commits", "Commits that the store refused", registry=None)
        self.commit_seconds = Histogram("gpuslice_commit_seconds", "Commits to the store", registry=None)
        self._wake = asyncio.Event()  # Set when there are changes to commit.
        # The callers who wait for the next commit, and those who wait for the one under way, if there is one.
        self._next_waiters: list[_Waiter] = []
        self._commit_waiters: list[_Waiter] | None = None
        self.pacer = Pacer(others_are_busy=lambda: self._commit_waiters is not None)
        self.reader = Reader(store.history, self.pacer)
        self.searcher = Searcher(self, policy)
        self.forecaster = Forecaster(self, self.searcher)
        self.removed_users = store.removed_users()  # `Tokens` changes this, once the change is stored.
        self.price_history = PriceHistory(store.price_lists())
        self._load(store)
        self.booking_meters = BookingMeters(self.engine, store.booking_meters())

    def _load(self, store: Store) -> None:
        """Give the engine the live records, and the history from which it derives prices and fair share."""
        hosts, grants, services, sweeps, bookings = store.load()
        recovery.load(self.engine, hosts, grants, services, sweeps, bookings)
        recent = store.recent(WINDOW)
        self.stored_times = StoredTimes.of(grants, recent)
        for grant in recent:
            self.engine.remember(grant)
        if half_life := self.engine.scheduler.usage_history.half_life:
            now = self.engine.now
            stored = chain.from_iterable(store.history.runs(now - _HALF_LIVES * half_life, now))
            for run in chain(stored, self.engine.lifecycle.runs()):
                if run.outcome not in HOURS_ONLY:
                    self.engine.scheduler.usage_history.remember(run, now)

    def apply(self, event: Callable[[Engine], T]) -> T:
        """Run an event at the present time. Its result must not leave the placer before `wait_durable` returns."""
        now, outage = self.clock.read()
        self.engine.timers.add_outage(outage)
        self.booking_meters.pass_time(now)
        self.engine.advance(now)
        try:
            return event(self.engine)
        finally:
            self.price_history.follow_config(self.engine)
            self.engine.reconcile()
            self.booking_meters.follow_event()
            if self.engine.scheduler.overrun:
                self.searcher.cycle_overran.set()
            if self.engine.state.changes or self.engine.chains.missing:
                self._wake.set()

    async def wait_durable(self) -> None:
        """Wait until all that the engine now holds is stored. If it cannot be, raise `Unavailable`."""
        await self._after_commit(None, None)

    async def wait_stored_or_undone(self) -> None:
        """Wait until all that the engine now holds is stored or undone. This is for callers who only read."""
        await self._after_commit(None, lambda _: None)

    async def _after_commit(self, result: T, event: Callable[[Engine], T] | None) -> T:
        """Return `result` once the engine's present state is stored, or else what `event` makes of the stored state."""
        self._store.require_lead()  # A deposed placer's state may be out of date, so it answers nobody.
        waiters = self._next_waiters if self.engine.state.changes else self._commit_waiters
        if waiters is None:
            return result
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        waiters.append(_Waiter(future, result, event))
        return await future

    def audit(self, caller: Caller, action: str, target: str, detail: str = "") -> None:
        """Add an audit record. Call this within an event, so that it is stored with its change or not at all."""
        self.engine.state.changes.audit_records.append(caller.audit_record(self.engine.now, action, target, detail))

    def require_not_removed(self, user: str) -> None:
        """Raise `Denied` if an admin has removed the user. Call this within each event that gives a user something."""
        if user in self.removed_users:
            raise Denied(f"user: {user} has been removed from this cluster; an admin's `gpuslice user allow` undoes it")

    async def apply_durably(self, event: Callable[[Engine], T]) -> T:
        """Run an event, and return its result once all that it saw or changed is durable.

        If the commit fails, the event is run once more, on the stored state. That result stands if it changes nothing.
        """
        return await self._after_commit(self.apply(event), event)

    async def in_store(self, query: Callable[[Store], T]) -> T:
        """Run a write in the store's thread, which alone may use the store's main connection. Reads go to `reader`."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, query, self._store)

    @property
    def store_problem(self) -> str | None:
        """Why the store has refused a write, if it has done so in the last few seconds."""
        if self._last_refusal is None:
            return None
        at, cause = self._last_refusal
        return cause if self.clock.now() - at < _REFUSAL_COUNTS_S else None

    async def check_store(self) -> None:
        """Try a write, so that `store_problem` is right even while there is nothing to commit."""
        try:
            await self.in_store(Store.try_write)
        except Unavailable as error:
            if not self.store_problem:
                log.error("%s", error)
            self._last_refusal = self.clock.now(), str(error)

    async def run(self) -> None:
        """Commit changes as they come, until the task is cancelled."""
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                answered = len(self._next_waiters)
                # These ended before this commit, so the history has their ends once it is over.
                missing = list(self.engine.chains.missing.values())
                await self._commit()
                if missing or self.engine.chains.has_work:
                    await self._continue_chains(missing)
                if self._next_waiters and answered + len(self._next_waiters) >= _GROUP_CALLERS:
                    await self._wait_for_more_callers()
                if self._unpublished_hosts:
                    await asyncio.sleep(0)  # A commit with nothing to store never gives way by itself.
                    self._wake.set()
        finally:
            self._thread.shutdown()

    async def _continue_chains(self, missing: list[Dependency]) -> None:
        """Give the engine the results that it lacks, and let it settle the next slice of dependants."""
        await self.pacer.give_way()
        for predecessor_id, stored in (await stored_predecessors(self.reader, missing)).items():
            self.engine.chains.recall(predecessor_id, stored)
        self.apply(lambda _: None)

    async def _wait_for_more_callers(self) -> None:
        """Put off the next commit while callers keep joining it, as PostgreSQL's `commit_delay` does.

        gRPC hands over one call at a time, so on a fast disk even a crowd of callers would get a commit each. A group
        shares the commit, and also the desired state and the report of each host that it is placed on.
        """
        for _ in range(_MAX_GROUP_STEPS):
            before = len(self._next_waiters)
            await asyncio.sleep(_GROUP_STEP_S)
            if len(self._next_waiters) == before:
                return

    async def _commit(self) -> None:
        """Store the engine's changes, and then tell the listeners and the waiting callers. On failure, undo them."""
        changes = self.engine.take_changes()
        waiters = self._commit_waiters = self._next_waiters
        self._next_waiters = []
        self._unpublished_hosts |= dict.fromkeys(sorted(changes.hosts_to_publish))
        changes.hosts_to_publish = set(islice(self._unpublished_hosts, _HOSTS_PER_COMMIT))
        announcements = [listener(changes) for listener in self.listeners]
        changes.audit_records.extend(placer_audit_records(changes, self.engine.now))
        try:
            if changes.to_store:
                with self.commit_seconds.time():
                    await self.in_store(lambda store: store.commit(changes))
        except Unavailable as error:
            log.error("%s; the changes are undone", error)
            self.failed_commits.inc()
            self._last_refusal = self.clock.now(), str(error)
            # Later changes were built on these, so they go too.
            self.engine.undo(changes, self.engine.take_changes())
            self.price_history.undo()
            self.booking_meters.undo()
            waiters = waiters + self._next_waiters
            self._next_waiters = []
            self._commit_waiters = None
            self.engine.take_changes()  # The undoing is logged as changes too, but the store needs none of them.
            for waiter in waiters:
                if not waiter.future.done():
                    try:
                        waiter.future.set_result(self._answer_without_commit(waiter.event, error))
                    except Exception as refusal:  # It belongs to the caller, as it would if `apply` had raised it.
                        waiter.future.set_exception(refusal)
            await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)
            return
        self._commit_waiters = None
        self.price_history.committed(changes.price_lists)
        self.booking_meters.committed(changes.booking_meters)
        for name in changes.hosts_to_publish:
            del self._unpublished_hosts[name]
        for announce in announcements:
            announce()
        for waiter in waiters:
            if not waiter.future.done():
                waiter.future.set_result(waiter.result)

    def _answer_without_commit(self, event: Callable[[Engine], T] | None, failure: Unavailable) -> T:
        """Run an event on the stored state. If it needs a commit, undo it and raise `Unavailable`."""
        if event is None:
            raise Unavailable(str(failure))
        self._store.require_lead()
        self.engine.paused = True
        try:
            result = event(self.engine)
        finally:
            self.engine.paused = False
            changes = self.engine.take_changes()
            self.engine.undo(changes)
            self.engine.take_changes()
        if changes.to_store:
            raise Unavailable(str(failure))
        return result
