"""The placer's records, the allocations that follow from them, and the log of changes.

Every lasting change goes through `put`, `put_host`, `put_service`, `put_sweep` or `put_booking`, and can be undone.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from gpuslice_placer.engine.cluster.host import Host
from gpuslice_placer.engine.cluster.host_index import HostIndex
from gpuslice_placer.engine.cluster.names import NameIndex
from gpuslice_placer.engine.cluster.sweep_jobs import SweepJobs
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.engine.model.booking_meter import BookingMeter
from gpuslice_placer.engine.model.gpu_hour_prices import PriceList
from gpuslice_placer.engine.model.notifications import Notification, OutboxEntry
from gpuslice_placer.engine.model.records import AuditRecord, Grant, HostRecord, Run, Service, Slot
from gpuslice_placer.engine.model.steps import StepCounter
from gpuslice_placer.engine.model.sweep import Sweep, SweepKey, sweep_key

_Record = TypeVar("_Record")
_After = TypeVar("_After")

# The kinds of record, in the order in which an undo puts them back. Each has a log of the same name in `Changes`, an
# entry in `State._kinds`, and one in the store's `STORED_KINDS`.
RecordKind = Literal["hosts", "grants", "services", "sweeps", "bookings"]
RECORD_KINDS: tuple[RecordKind, ...] = get_args(RecordKind)


class _Kind(NamedTuple):
    """How the state holds one kind of record."""

    get: Callable[[str], Any]  # Returns the live record with a key, or None.
    swap: Callable[[str, Any], None]  # Replaces that record, or with None removes it, and updates the indexes.


@dataclass
class Changes:
    """What has changed since the last `State.take_changes`: what to store, and whom to tell.

    Each record is a pair (before, after), in which None means that the record does not exist.
    """

    grants: dict[str, tuple[Grant | None, Grant]] = field(default_factory=dict)
    hosts: dict[str, tuple[HostRecord | None, HostRecord | None]] = field(default_factory=dict)
    services: dict[str, tuple[Service | None, Service | None]] = field(default_factory=dict)
    sweeps: dict[str, tuple[Sweep | None, Sweep]] = field(default_factory=dict)
    bookings: dict[str, tuple[Booking | None, Booking | None]] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)  # The runs that have ended.
    price_lists: list[PriceList] = field(default_factory=list)  # Those that have come into force.
    booking_meters: dict[str, BookingMeter | None] = field(default_factory=dict)  # By name. None removes one.
    audit_records: list[AuditRecord] = field(default_factory=list)
    notifications: list[Notification] = field(default_factory=list)  # Those that do not follow from a record.
    outbox: list[OutboxEntry] = field(default_factory=list)  # `Notifier` fills this just before the commit.
    hosts_to_sync: set[str] = field(default_factory=set)  # Their agents need a new desired state.
    hosts_to_publish: set[str] = field(default_factory=set)  # Their watchers need an update.
    verified: set[str] = field(default_factory=set)  # The ids that have left `Timers.unverified`, for an undo.

    def __bool__(self) -> bool:
        return bool(self.hosts_to_sync or self.hosts_to_publish or self.verified) or self.to_store

    @property
    def to_store(self) -> bool:
        """Whether anything must be written to the store."""
        accounting = self.runs or self.price_lists or self.booking_meters
        appended = accounting or self.audit_records or self.notifications or self.outbox
        return any(map(self.log, RECORD_KINDS)) or bool(appended)

    @property
    def alerts(self) -> list[str]:
        """The names of the alerts that these changes raise."""
        return [notification.alert for notification in self.notifications if notification.alert]

    def log(self, kind: RecordKind) -> dict[str, tuple[Any, Any]]:
        """Return the changed records of one kind, by their keys."""
        log: dict[str, tuple[Any, Any]] = getattr(self, kind)
        return log

    def extend(self, later: "Changes") -> None:
        """Add the changes that were made after these."""
        for kind in RECORD_KINDS:
            for key, (before, after) in later.log(kind).items():
                _log(self.log(kind), key, before, after)
        self.runs += later.runs
        self.price_lists += later.price_lists
        self.booking_meters |= later.booking_meters
        self.audit_records += later.audit_records
        self.notifications += later.notifications
        self.hosts_to_sync |= later.hosts_to_sync
        self.hosts_to_publish |= later.hosts_to_publish
        self.verified |= later.verified


class State:
    """All live records, with the indexes and the allocations on hosts that follow from them.

    The engine's caches learn of changes in two ways. A counter only rises, so any number of readers can compare it with
    the value that they last saw. A dirty set has one consumer, which empties it.

    Counter            Raised by                                  Read by
    -----------------  -----------------------------------------  ------------------------------------------------------
    version            `mark_host_dirty`; `put_host`; a `put` of  `Explainer`, `Admission`, the pending reasons and
                       a grant that has slots on a host           `CurveReservations`, to drop cached answers
    Host.version       The same, for the one host                 `BackfillPlanner`, to keep that host's timeline, and
                                                                  `ClearableGpus`, to keep its count
    records_version    `put_host`                                 `Explainer`, `Accounts`, `FleetCapacity`,
                                                                  `ServiceController`, `CurveReservations` and
                                                                  `PlannedJobs`, since the hardware may have changed
    bookings_version   `put_booking`                              Whatever is derived from the bookings
    HostIndex.clock    A `HostIndex.sync` that has work to do     `Ranker`, to score only the hosts that changed
    HostIndex.layout   A `sync` that assigns the rows anew        `Ranker` and `PendingIndex`, to drop what is by row

    Dirty set          Filled by                                  Emptied by
    -----------------  -----------------------------------------  ------------------------------------------------------
    dirty_hosts        `mark_host_dirty`; `put_host`              `FleetCapacity`, which counts those hosts again
    freed_hosts        `mark_host_dirty(freed=True)`, as when a   `Scheduler`, which retries the pending grants that
                       slot ends or a host's record changes       could use those hosts
    dirty_grants       `put`; `put_host` for the host's grants;   `Accounts`, which computes their charges again
                       `mark_grant_dirty`
    dirty_services     `put_service`; `mark_service_dirty`        `ServiceController`, which reconciles them
    dirty_sweeps       `put_sweep`; `put` of a sweep's job        `Sweeps`, which holds and admits their jobs
    services_changed   `put_service` (it is a flag)               `ServiceController`
    HostIndex's own    `mark_host_dirty`; `put_host`; every       `HostIndex.sync`, which fills those rows again
                       change in a `Transaction`
    changes            The `put` methods; the                     `take_changes`, for the writer to store and publish
                       handlers, for what is not a record

    `undo` raises and fills them as the `put` methods do. A `Transaction` marks only the host index, so its changes
    raise none of this class's counters.
    """

    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}  # By name.
        self.grants: dict[str, Grant] = {}  # The live grants, by id.
        self.services: dict[str, Service] = {}  # By name.
        self.sweeps: dict[str, Sweep] = {}  # The live sweeps, by id.
        self.bookings: dict[str, Booking] = {}  # By name. Some may be over.
        # Replay makes deep copies of the engine, in which a lambda or `self.grants.get` would still read the original.
        self._kinds: dict[RecordKind, _Kind] = {
            "hosts": _Kind(self._host_record, self._swap_host),
            "grants": _Kind(partial(dict.get, self.grants), self._swap_grant),
            "services": _Kind(partial(dict.get, self.services), self._swap_service),
            "sweeps": _Kind(partial(dict.get, self.sweeps), self._swap_sweep),
            "bookings": _Kind(partial(dict.get, self.bookings), self._swap_booking),
        }

        self.names = NameIndex()  # The live grants, by name and user.
        self.owners: dict[str, str] = {}  # The grant's id, by the id of each of its slots that holds resources.
        self.pending_by_user: Counter[str] = Counter()  # The number of pending grants.
        self.awaiting_resume = 0  # The number of grants with `awaits_resume`.
        self.replicas: dict[str, dict[str, Grant]] = {}  # By service and grant id.
        self.sweep_names: dict[SweepKey, Sweep] = {}  # The live sweeps, by user and name.
        self.sweep_jobs: dict[SweepKey, SweepJobs] = {}  # Their live jobs.
        self.nominations: dict[str, dict[str, tuple[Slot, Grant]]] = {}  # `Grant.promised`, by host and slot id.
        # Each is called with a live grant's old and new record, where None means that it is not live. An undo and a
        # load call them too, so an index that they keep follows from the records. They must change no record.
        self.grant_observers: list[Callable[[Grant | None, Grant | None], None]] = []
        self.sweep_observers: list[Callable[[Sweep], None]] = []  # Each is called with a record from `put_sweep`.
        self.steps = StepCounter()
        self.host_index = HostIndex(self.hosts, self.steps)
        self._gpu_hosts: dict[str, list[str]] = {}  # The names of the hosts that report each GPU, by its UUID.

        self.version = 0
        self.records_version = 0
        self.bookings_version = 0
        self.dirty_hosts: set[str] = set()
        self.freed_hosts: set[str] = set()  # The hosts on which a pending grant may now fit.
        self.dirty_grants: dict[str, None] = {}  # An ordered set of ids.
        self.dirty_services: set[str] = set()
        self.dirty_sweeps: dict[SweepKey, None] = {}  # An ordered set.
        self.services_changed = False
        self.changes = Changes()

    def find(self, name_or_id: str) -> Grant | None:
        """Return the live grant with that id, or else with that name, or None. Raise Conflict if several have it."""
        return self.grants.get(name_or_id) or self.names.get(name_or_id)

    def notify_user(self, user: str, at: float, subject: str, body: str) -> None:
        """Send a user plain text, once this event is durable. Text that a user chose belongs only in the body."""
        self.changes.notifications.append(Notification("requested", at, subject, body, user))

    def grant_of(self, slot_id: str) -> Grant:
        """Return the grant that owns a slot which holds resources."""
        return self.grants[self.owners[slot_id]]

    def on_known_hosts(self, slots: Iterable[Slot]) -> tuple[Slot, ...]:
        """Return the slots whose hosts still exist. A live grant keeps an ended slot even on a removed host."""
        return tuple(slot for slot in slots if slot.host in self.hosts)

    def nominated_slots(self) -> list[Slot]:
        """Return the slots that are set aside for nominated grants, on all hosts."""
        return [slot for promised in self.nominations.values() for slot, _ in promised.values()]

    def put(self, grant: Grant) -> Grant:
        """Add or replace a grant, allocate and free its slots to match, and return it. An ended grant is dropped."""
        self._put("grants", grant.id, grant)
        return grant

    def put_host(self, name: str, record: HostRecord | None) -> None:
        """Add or replace a host's record, or with None remove it. This replaces the `Host` object too."""
        self._put("hosts", name, record)

    def put_service(self, name: str, service: Service | None) -> None:
        """Add or replace a service, or with None remove it."""
        self._put("services", name, service)

    def put_sweep(self, sweep: Sweep) -> None:
        """Add or replace a sweep. One that has ended is dropped."""
        self._put("sweeps", sweep.id, sweep)
        for observe in self.sweep_observers:
            observe(sweep)

    def put_booking(self, name: str, booking: Booking | None) -> None:
        """Add or replace a booking, or with None remove it."""
        self._put("bookings", name, booking)

    def _host_record(self, name: str) -> HostRecord | None:
        return self.hosts[name].record if name in self.hosts else None

    def _put(self, kind: RecordKind, key: str, record: object) -> None:
        get, swap = self._kinds[kind]
        _log(self.changes.log(kind), key, get(key), record)
        swap(key, record)

    def mark_host_dirty(self, host: Host, *, freed: bool = False) -> None:
        """Note that what the host can serve has changed. `freed` says that it may now serve more."""
        host.version = self.version = self.version + 1
        self.dirty_hosts.add(host.name)
        if freed:
            self.freed_hosts.add(host.name)
        self.host_index.mark_dirty(host.name)

    def mark_grant_dirty(self, grant_id: str) -> None:
        """Have the grant's account computed again at the scheduler's next `sync`."""
        self.dirty_grants[grant_id] = None

    def mark_grants_dirty(self, grant_ids: Iterable[str]) -> None:
        """Mark several grants dirty. Their accounts are computed in the order in which they were first marked."""
        self.dirty_grants.update(dict.fromkeys(grant_ids))

    def mark_service_dirty(self, name: str) -> None:
        """Have the service reconciled at the engine's next `reconcile`."""
        self.dirty_services.add(name)

    def mark_services_dirty(self, names: Iterable[str]) -> None:
        """Have all these services reconciled at the engine's next `reconcile`."""
        self.dirty_services.update(names)

    def take_changes(self) -> Changes:
        """Return the log of changes, and begin a new one."""
        taken, self.changes = self.changes, Changes()
        return taken

    def undo(self, changes: Changes) -> None:
        """Put back the records as they were before those changes."""
        # All changed grants are removed first, so that no old grant meets a new one that has its name or its room.
        for grant_id in changes.grants:
            self.steps.count()
            self._swap_grant(grant_id, None)
        for kind in RECORD_KINDS:
            for key, (before, _) in changes.log(kind).items():
                self._kinds[kind].swap(key, before)

    def _swap_service(self, name: str, service: Service | None) -> None:
        if service:
            self.services[name] = service
        else:
            self.services.pop(name, None)
        self.dirty_services.add(name)
        self.services_changed = True

    def _swap_booking(self, name: str, booking: Booking | None) -> None:
        if booking:
            self.bookings[name] = booking
        else:
            self.bookings.pop(name, None)
        self.bookings_version += 1

    def _swap_sweep(self, sweep_id: str, sweep: Sweep | None) -> None:
        old = self.sweeps.pop(sweep_id, None)
        if old and self.sweep_names.get(old.key) is old:  # An undo may have given its name back to an earlier sweep.
            del self.sweep_names[old.key]
        if sweep and sweep.live:
            self.sweeps[sweep_id] = self.sweep_names[sweep.key] = sweep
            self.dirty_sweeps[sweep.key] = None
            jobs = self.sweep_jobs.get(sweep.key)
            if jobs and jobs.queued and not (old and old.turn_at == sweep.turn_at):
                self.mark_grant_dirty(jobs.queued[-1].grant_id)  # The pending index reads the turn with any job.

    def _index_replica(self, old: Grant | None, new: Grant | None) -> None:
        if new and new.replica:
            self.replicas.setdefault(new.replica.service, {})[new.id] = new
        elif old and old.replica:
            del self.replicas[old.replica.service][old.id]
            if not self.replicas[old.replica.service]:
                del self.replicas[old.replica.service]

    def _index_sweep_job(self, old: Grant | None, new: Grant | None) -> None:
        grant = new or old
        if grant is None or (key := sweep_key(grant)) is None:
            return
        jobs = self.sweep_jobs.get(key) or self.sweep_jobs.setdefault(key, SweepJobs())
        if old:
            jobs.remove(old)
        if new:
            jobs.add(new)
        if not jobs.grants:
            del self.sweep_jobs[key]
        self.dirty_sweeps[key] = None

    def _swap_grant(self, grant_id: str, record: Grant | None) -> None:
        """Replace a grant in the indexes and on the hosts, without logging the records."""
        old = self.grants.get(grant_id)
        new = record if record and record.live else None
        if old:
            self._unindex(old)
        if new:
            self._index(new)
        self._index_replica(old, new)
        self._index_sweep_job(old, new)
        for observe in self.grant_observers:
            observe(old, new)
        self._reallocate(old.slots if old else (), new.slots if new else ())

    def _unindex(self, grant: Grant) -> None:
        del self.grants[grant.id]
        self.names.remove(grant)
        self.dirty_grants[grant.id] = None
        if grant.state == "pending":
            self.pending_by_user[grant.user] -= 1
        self.awaiting_resume -= grant.awaits_resume
        for slot in grant.slots:
            # An ended slot may have been lost and found again, and its id may now belong to another grant.
            if slot.holds_resources:
                self.owners.pop(slot.id, None)
        for slot in grant.promised:
            del self.nominations[slot.host][slot.id]
            if not self.nominations[slot.host]:
                del self.nominations[slot.host]
            if host := self.hosts.get(slot.host):
                self.mark_host_dirty(host)

    def _index(self, grant: Grant) -> None:
        self.grants[grant.id] = grant
        self.names.add(grant)
        self.dirty_grants[grant.id] = None
        if grant.state == "pending":
            self.pending_by_user[grant.user] += 1
        self.awaiting_resume += grant.awaits_resume
        for slot in grant.slots:
            if slot.holds_resources:
                self.owners[slot.id] = grant.id
        for slot in grant.promised:
            self.nominations.setdefault(slot.host, {})[slot.id] = slot, grant
            self.mark_host_dirty(self.hosts[slot.host])

    def _reallocate(self, old: Iterable[Slot], new: Iterable[Slot]) -> None:
        """Allocate the slots that have begun to hold resources, free those that no longer do, and rebook the changed.

        A slot that is in both lists must be on the same host in both.
        """
        before = {slot.id: slot for slot in old if slot.holds_resources}
        for slot in new:
            if not slot.holds_resources:
                continue
            host = self.hosts[slot.host]
            was = before.pop(slot.id, None)
            if was is None:
                host.allocate(slot)
                self.mark_host_dirty(host)
            elif slot is not was and _resources(slot) != _resources(was):
                host.deallocate(was)
                host.allocate(slot)
                self.mark_host_dirty(host, freed=True)
                self.changes.hosts_to_sync.add(host.name)
            else:
                # The allocation is the same, but the time at which it ends may have changed.
                host.version = self.version = self.version + 1
            host.slots[slot.id] = slot
            if was is None or slot.running != was.running or slot.revision != was.revision:
                self.changes.hosts_to_sync.add(host.name)
        for slot in before.values():
            host = self.hosts[slot.host]
            host.deallocate(slot)
            self.mark_host_dirty(host, freed=True)
            self.changes.hosts_to_sync.add(host.name)

    def _swap_host(self, name: str, record: HostRecord | None) -> None:
        """Build the host anew from the record, with its old slots and report, or remove it."""
        old = self.hosts.get(name)
        if record is None:
            self.hosts.pop(name, None)
        else:
            host = self.hosts[name] = Host(name, record)
            if old:
                host.take_over(old)
                self.dirty_grants |= {self.owners[slot]: None for slot in old.slots if slot in self.owners}
            self._reallocate(old.record.abandoned if old else (), record.abandoned)
            self.mark_host_dirty(host, freed=True)
        self._mark_duplicate_gpus(name, old, self.hosts.get(name))
        self.changes.hosts_to_sync.add(name)
        self.changes.hosts_to_publish.add(name)
        self.host_index.mark_dirty(name)
        self.dirty_hosts.add(name)
        self.records_version += 1
        self.version += 1

    def _mark_duplicate_gpus(self, name: str, old: Host | None, new: Host | None) -> None:
        """Take a GPU out of service on every host while two hosts report it, as they do after a host is renamed."""
        old_uuids = list(old.by_uuid) if old else []
        new_uuids = list(new.by_uuid) if new else []
        for uuid in old_uuids:
            self._gpu_hosts[uuid].remove(name)
        for uuid in new_uuids:
            self._gpu_hosts.setdefault(uuid, []).append(name)
        for uuid in {*old_uuids, *new_uuids}:
            reporters = self._gpu_hosts[uuid]
            for reporter in reporters:
                host = self.hosts[reporter]
                others = [other for other in reporters if other != reporter]
                if others:
                    host.duplicate_gpus[uuid] = f"host {others[0]} has the same GPU; remove the host that is gone"
                    self.mark_host_dirty(host, freed=True)
                elif uuid in host.duplicate_gpus:
                    del host.duplicate_gpus[uuid]
                    self.mark_host_dirty(host, freed=True)


def _resources(slot: Slot) -> tuple[object, ...]:
    return slot.devices, slot.millicores, slot.host_memory_mib


def _log(log: dict[str, tuple[_Record | None, _After]], key: str, old: _Record | None, new: _After) -> None:
    """Log a change as (before, after). If the record has changed already, its first `before` is kept."""
    before = log[key][0] if key in log else old
    log[key] = before, new
