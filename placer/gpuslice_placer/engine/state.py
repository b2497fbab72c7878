"""The records and their bookings. Every lasting change goes through `put` or `put_host`, and can be undone."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gpuslice_placer.engine.cluster import Host
from gpuslice_placer.engine.records import Grant, HostRecord, Slot
from gpuslice_placer.engine.table import Table


@dataclass
class Changes:
    """Records as (before, after), and the hosts that agents or watchers should hear about."""

    grants: dict[str, tuple[Grant | None, Grant]] = field(default_factory=dict)
    hosts: dict[str, tuple[HostRecord | None, HostRecord | None]] = field(default_factory=dict)
    commanded: set[str] = field(default_factory=set)
    announced: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.grants or self.hosts or self.commanded or self.announced)


class State:
    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        self.grants: dict[str, Grant] = {}  # the live ones, by id
        self.names: dict[str, Grant] = {}
        self.pending: dict[str, Grant] = {}
        self.owners: dict[str, str] = {}  # slot id to grant id
        self.table = Table(self.hosts)
        self.changes = Changes()
        self.freed = False  # something happened that may let a waiter start
        self.version = 0
        self.records_version = 0  # rises when a host's record changes
        self._gpu_hosts: dict[str, list[str]] = {}

    def find(self, name_or_id: str) -> Grant | None:
        return self.grants.get(name_or_id) or self.names.get(name_or_id)

    def put(self, grant: Grant) -> Grant:
        old = self.grants.get(grant.id)
        self.changes.grants[grant.id] = (self.changes.grants.get(grant.id, (old,))[0], grant)
        self._swap(old, grant if grant.live else None)
        return grant

    def put_host(self, name: str, record: HostRecord | None) -> None:
        old = self.hosts[name].record if name in self.hosts else None
        self.changes.hosts[name] = (self.changes.hosts.get(name, (old,))[0], record)
        self._swap_host(name, record)

    def touch(self, host: Host, *, freed: bool = False) -> None:
        """Note that what the host can serve has changed."""
        self.version += 1
        self.freed |= freed
        self.table.mark(host.name)

    def take_changes(self) -> Changes:
        taken, self.changes = self.changes, Changes()
        return taken

    def undo(self, changes: Changes) -> None:
        for grant_id in changes.grants:
            self._swap(self.grants.get(grant_id), None)
        for name, (record, _) in changes.hosts.items():
            self._swap_host(name, record)
        for grant, _ in changes.grants.values():
            self._swap(None, grant)

    def _swap(self, old: Grant | None, new: Grant | None) -> None:
        if old:
            del self.grants[old.id], self.names[old.name]
            self.pending.pop(old.id, None)
            for slot in old.slots:
                self.owners.pop(slot.id, None)
        if new:
            self.grants[new.id] = self.names[new.name] = new
            if new.state == "pending":
                self.pending[new.id] = new
            for slot in new.slots:
                if slot.state != "ended":
                    self.owners[slot.id] = new.id
        self._rebook(old.slots if old else (), new.slots if new else ())

    def _rebook(self, old: Iterable[Slot], new: Iterable[Slot]) -> None:
        before = {slot.id: slot for slot in old if slot.state != "ended"}
        for slot in new:
            if slot.state == "ended":
                continue
            host, was = self.hosts[slot.host], before.pop(slot.id, None)
            if was is None:
                host.book(slot)
                self.touch(host)
            host.slots[slot.id] = slot
            if was is None or (slot.state == "ending") != (was.state == "ending"):
                self.changes.commanded.add(host.name)
        for slot in before.values():
            host = self.hosts[slot.host]
            host.unbook(slot)
            self.touch(host, freed=True)
            self.changes.commanded.add(host.name)

    def _swap_host(self, name: str, record: HostRecord | None) -> None:
        old = self.hosts.get(name)
        if record is None:
            self.hosts.pop(name, None)
        else:
            host = self.hosts[name] = Host(name, record)
            if old:
                host.take_over(old)
            self._rebook(old.record.abandoned if old else (), record.abandoned)
            self.touch(host, freed=True)
        self._claim(name, old, self.hosts.get(name))
        self.changes.commanded.add(name)
        self.changes.announced.add(name)
        self.table.mark(name)
        self.records_version += 1
        self.version += 1

    def _claim(self, name: str, old: Host | None, new: Host | None) -> None:
        """A card that two hosts report, as after a renaming, is granted by neither."""
        for uuid in old.by_uuid if old else ():
            self._gpu_hosts[uuid].remove(name)
        for uuid in new.by_uuid if new else ():
            self._gpu_hosts.setdefault(uuid, []).append(name)
        for uuid in {*(old.by_uuid if old else ()), *(new.by_uuid if new else ())}:
            claimants = self._gpu_hosts[uuid]
            for host in map(self.hosts.__getitem__, claimants):
                if others := [other for other in claimants if other != host.name]:
                    host.disowned[uuid] = f"host {others[0]} has the same GPU; remove the host that is gone"
                elif not host.disowned.pop(uuid, None):
                    continue
                self.touch(host, freed=True)
