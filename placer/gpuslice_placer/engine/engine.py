"""The engine: builds its parts, moves their time on, and runs them until nothing more can start."""

from collections.abc import Sequence
from math import inf

from gpuslice_placer.engine.bookings.reconciler import BookingReconciler
from gpuslice_placer.engine.cluster.state import Changes, State
from gpuslice_placer.engine.explain.explainer import Explainer
from gpuslice_placer.engine.jobs.chains import Chains
from gpuslice_placer.engine.jobs.retries import Retries
from gpuslice_placer.engine.jobs.sweeps import Sweeps
from gpuslice_placer.engine.lifecycle.clock import Clock
from gpuslice_placer.engine.lifecycle.drains import Drains
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.lifecycle.lifecycle import Lifecycle
from gpuslice_placer.engine.lifecycle.timers import Timers
from gpuslice_placer.engine.lifecycle.unmanaged_usage import UnmanagedUsageMeter
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.engine.model.records import Grant, Run
from gpuslice_placer.engine.placement.learner import Learner
from gpuslice_placer.engine.placement.solver import PlacementSolver, fixed_prices
from gpuslice_placer.engine.reservations.calendar import Calendar
from gpuslice_placer.engine.scheduler.scheduler import Scheduler
from gpuslice_placer.engine.scheduler.submission import Submitter
from gpuslice_placer.engine.serving.controller import ServiceController
from gpuslice_shared.spec.fields import Policy


class Engine:
    """The placer's decisions, without any I/O: events and a time go in, and changes come out.

    A caller handles an event in four steps. It calls `advance` with the time, applies the event, calls `reconcile`,
    and collects the result with `take_changes`. If it cannot store those changes, it passes them to `undo`.
    """

    def __init__(
        self, id_prefix: str, now: float = 0.0, policy: Policy = "fragmentation", config: SchedulerConfig | None = None
    ) -> None:
        """Build an engine with no hosts. `id_prefix` must differ between runs, so that no id is ever used twice."""
        self.clock = Clock(now)
        self.state = State()
        self.paused = False  # While this is set, `reconcile` does nothing.
        self.learner = Learner(self.state.host_index)
        self.timers = Timers(self.state)
        self.unmanaged_usage = UnmanagedUsageMeter(self.state)
        self.lifecycle = Lifecycle(self.state, self.clock, self.timers, self.learner, id_prefix)
        self.drains = Drains(self.lifecycle)

        # Only the default policy learns its prices from recent demand.
        learns = policy == "fragmentation"
        prices = (lambda: self.learner.prices) if learns else fixed_prices(self.state.host_index, policy)
        self.solver = PlacementSolver(self.state.host_index, prices)
        self.explainer = Explainer(self.state, self.solver)
        self.scheduler = Scheduler(self.lifecycle, self.solver, self.explainer, self.learner if learns else None)
        self.submitter = Submitter(self.scheduler)
        self.submitter.settle_holds = self._schedule
        self.chains = Chains(self.lifecycle)
        self.submitter.gates.append(self.chains.gate)
        self.sweeps = Sweeps(self.lifecycle)
        self.submitter.gates.append(self.sweeps.gate)  # It must be the last gate, since it looks at the others' holds.
        self.booking_reconciler = BookingReconciler(self.scheduler)
        self.controller = ServiceController(self.scheduler)
        self.calendar = Calendar(self.scheduler, self.controller)

        # Here lower layers get their only references to higher ones, each behind a protocol.
        self.lifecycle.retry_policy = Retries(self.scheduler)
        self.solver.replica_placer = self.controller.placement
        self.scheduler.reconfigure(config or SchedulerConfig(), self.calendar)

    @property
    def now(self) -> float:
        """The time of the last `advance`."""
        return self.clock.now

    @property
    def config(self) -> SchedulerConfig:
        """The scheduling config that is in force."""
        return self.scheduler.config

    def reconfigure(self, config: SchedulerConfig) -> None:
        """Put another config in force. Live grants stay, and are charged to the new queues."""
        self.scheduler.reconfigure(config, self.calendar)

    def advance(self, now: float) -> None:
        """Move the time on, end the grants that have expired by then, and force the drains that are due."""
        self.clock.now = now
        self.lifecycle.expire_due()
        self.drains.force_due()

    def acquire(self, submissions: Sequence[Submission], *, dry_run: bool = False) -> list[Grant]:
        """Return a grant for each submission. A dry run gives the same answer, and keeps none of its grants."""
        self.reconcile()  # Grants that are pending already get the first chance at free room.
        return self.submitter.submit(submissions, dry_run=dry_run)

    def reconcile(self) -> None:
        """Run the service controller and the scheduler until neither has anything left to do, or may do it now.

        Services go first, since the replicas that they ask for bear on who may start. They stand still while the clock
        is in doubt, since a wrong date would scale them by the wrong part of their curves, and retire their replicas.
        """
        if self.paused:
            return
        self.booking_reconciler.reconcile()  # No work may start before the bookings have their GPUs.
        has_services = bool(self.state.services or self.state.dirty_services) and not self.timers.clock_in_doubt
        if has_services:
            self.controller.begin_slice()
            self.controller.reconcile()
        self.chains.begin_slice()
        self._schedule()
        while has_services and self.controller.reconcile():
            self._schedule()

    def _schedule(self) -> None:
        """Lift the holds that have lost their cause, and run the scheduler, until neither leads to more."""
        self.chains.settle()
        self.sweeps.settle()
        self.scheduler.schedule_pending()
        while self.chains.settle() | self.sweeps.settle():
            self.scheduler.schedule_pending()

    def next_due(self) -> float | None:
        """Return the next time at which something may change without an event, if there is one."""
        due = min(self.scheduler.wake_at, self.controller.wake_at, self.calendar.wake_at, self.sweeps.wake_at)
        due = min(due, self.drains.wake_at, self.booking_reconciler.wake_at)
        if (timer := self.timers.next_due()) is not None:
            due = min(due, timer)
        return None if due == inf else due

    def open_runs(self) -> list[Run]:
        """Return the accounting records, up to now, of all that is not in the history yet."""
        return self.lifecycle.runs() + self.unmanaged_usage.runs()

    def request_sync(self, host: str) -> None:
        """Have the host's desired state sent to its agent after the next commit, even if no slot has changed."""
        self.state.changes.hosts_to_sync.add(host)

    def take_changes(self) -> Changes:
        """Return all that has changed since the last call, and begin a new change log."""
        return self.state.take_changes()

    def undo(self, *changes: Changes) -> None:
        """Take back changes that could not be stored. Give the oldest first."""
        for change in reversed(changes):
            self.lifecycle.undo(change)

    def remember(self, grant: Grant) -> None:
        """Learn prices and the users' round robin from a grant of an earlier run. Give the oldest first."""
        self.scheduler.learn_from(self.scheduler.accounts.demand(grant.request, grant.user))
        if grant.started_at is not None:
            self.scheduler.round_robin.remember(grant.request.queue, grant.user, grant.started_at)
        if not grant.live:
            self.learner.departed(len(grant.slots))
