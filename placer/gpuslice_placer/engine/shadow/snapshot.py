"""A snapshot of the live engine, and the shadow engine that is brought into line with it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpuslice_placer.engine.cluster.host import Host
from gpuslice_placer.engine.cluster.state import Changes, RecordKind
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.records import HostRecord
from gpuslice_placer.engine.placement.ranker import Ranker
from gpuslice_shared.protocol.messages import Report
from gpuslice_shared.spec.fields import Policy

# After so many steps a cycle begins no further search for victims, so that the starts behind them are not kept waiting.
_STEPS_FOR_VICTIMS = 10_000


class _HostFacts(NamedTuple):
    """All that placement reads of a host, apart from its slots."""

    record: HostRecord
    report: Report | None
    up: bool
    backed_off: dict[str, str]
    mig_enabled: list[bool]  # By GPU position.


def _facts_of(host: Host) -> _HostFacts:
    return _HostFacts(host.record, host.report, host.up, dict(host.backed_off), [gpu.mig_enabled for gpu in host.gpus])


class Snapshot:
    """The live engine between two events. Records are immutable, so taking it copies only references to them."""

    def __init__(self, live: Engine) -> None:
        scheduler, state = live.scheduler, live.state
        scheduler.sync()
        state.host_index.sync()
        self.now = live.now
        self.outage = live.now - live.timers.connected_time(live.now)
        self.config = live.config
        self.epoch = scheduler.config_version, state.host_index.layout  # While it holds, a shadow can be reused.
        self.kinds = list(state.host_index.kinds)
        self.prices = live.learner.prices

        self.hosts = {name: _facts_of(host) for name, host in state.hosts.items()}
        self.grants = state.grants.copy()
        self.services = state.services.copy()
        self.sweeps = state.sweeps.copy()
        self.bookings = state.bookings.copy()

        self.ids = live.lifecycle.ids
        self.scheduler = scheduler.saved_state()
        self.forecast = live.calendar.curves.forecast
        self.day_plan = live.calendar.planned_jobs.saved()


@dataclass
class Shadow:
    """A shadow engine that is kept between searches, so that only what has changed must be loaded again."""

    live: Engine
    policy: Policy
    on_step: Callable[[], None] | None = None  # See `StepCounter.on_step`.

    def __post_init__(self) -> None:
        self._engine: Engine | None = None
        self._snapshot: Snapshot | None = None  # The one that was loaded last.

    def load(self, snapshot: Snapshot) -> Engine:
        """Return an engine in the snapshot's state. That undoes whatever the last search did to it.

        This takes steps, and so may be suspended. If it, or a search, is abandoned half way, drop the whole `Shadow`.
        """
        if self._engine is None or self._snapshot is None or self._snapshot.epoch != snapshot.epoch:
            self._engine = self._build(snapshot)
        self._snapshot = snapshot
        engine = self._engine
        engine.clock.now = snapshot.now
        engine.timers.add_outage(engine.timers.connected_time(snapshot.now) - (snapshot.now - snapshot.outage))
        engine.lifecycle.ids = snapshot.ids

        # Grants go first and come last, so that none meets another that has its name, its id or its room.
        _drop_changed_grants(engine, snapshot)
        for name, facts in snapshot.hosts.items():
            engine.state.steps.count()
            _load_host(engine, name, facts)
        _load_records(engine, "services", engine.state.services, snapshot.services)
        _load_records(engine, "sweeps", engine.state.sweeps, snapshot.sweeps)
        _load_records(engine, "bookings", engine.state.bookings, snapshot.bookings)
        engine.scheduler.sync()
        engine.calendar.planned_jobs.restore(snapshot.day_plan)
        _add_missing_grants(engine, snapshot)
        engine.calendar.curves.forecast = snapshot.forecast  # The new forecast keeps its hosts where it can.
        engine.calendar.invalidate()
        engine.calendar.tick()
        engine.scheduler.sync()
        engine.scheduler.restore_state(snapshot.scheduler)
        engine.take_changes()
        return engine

    def _build(self, snapshot: Snapshot) -> Engine:
        """Return an engine without records, which numbers the kinds of GPU and prices them as the live one does."""
        engine = Engine(self.live.lifecycle.id_prefix, snapshot.now, self.policy, snapshot.config)
        engine.clock.utc_offset = self.live.clock.utc_offset
        engine.state.steps.on_step = self.on_step
        engine.state.host_index.use_kinds(snapshot.kinds)
        if self.policy == "fragmentation":
            ranker = Ranker(engine.state.host_index, lambda: (self._snapshot or snapshot).prices)
            engine.solver.ranker = engine.solver.rankers[0] = ranker
        engine.booking_reconciler.frozen = True
        engine.controller.follow(self.live.controller)
        engine.scheduler.steps_for_victims = _STEPS_FOR_VICTIMS
        return engine


def _load_records(engine: Engine, kind: RecordKind, held: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    """Put the wanted records of a kind in place of those that the engine holds, as an undo would."""
    changes = Changes()
    for key in {**held, **wanted}:
        if held.get(key) is not wanted.get(key):
            changes.log(kind)[key] = wanted.get(key), held.get(key)
    engine.state.undo(changes)


def _drop_changed_grants(engine: Engine, snapshot: Snapshot) -> None:
    for grant in list(engine.state.grants.values()):
        if snapshot.grants.get(grant.id) is not grant:
            engine.lifecycle.undo(Changes(grants={grant.id: (None, grant)}))


def _add_missing_grants(engine: Engine, snapshot: Snapshot) -> None:
    for grant_id, grant in snapshot.grants.items():
        if grant_id not in engine.state.grants:
            # This puts back a state that the grant has reached elsewhere, and so is no transition.
            engine.state.undo(Changes(grants={grant_id: (grant, grant)}))


def _load_host(engine: Engine, name: str, facts: _HostFacts) -> None:
    state = engine.state
    if name not in state.hosts or state.hosts[name].record is not facts.record:
        state.put_host(name, facts.record)
    host = state.hosts[name]
    changed = facts.report is not None and facts.report is not host.report and host.observe(facts.report)
    if changed or _facts_of(host) != facts:
        host.up = facts.up
        host.backed_off = dict(facts.backed_off)
        for gpu, enabled in zip(host.gpus, facts.mig_enabled, strict=True):
            gpu.mig_enabled = enabled
        state.mark_host_dirty(host, freed=True)
        state.mark_grants_dirty(state.owners[slot] for slot in host.slots if slot in state.owners)
