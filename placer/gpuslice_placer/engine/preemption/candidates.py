"""The index of the running grants that could be stopped or suspended."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from math import inf
from typing import NamedTuple

import numpy as np

from gpuslice_placer.engine.admission.columns import ColumnTable, Numbered, column
from gpuslice_placer.engine.cluster.host import Host
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.lifecycle import suspension
from gpuslice_placer.engine.model.demand import SlotDemand
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.engine.preemption.costs import COUNT_SHIFT, WORK_SHIFT, Victim, copy_seconds, victim
from gpuslice_placer.engine.preemption.gpu_holders import GpuHolders
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.capacity import SLACK
from gpuslice_placer.engine.queues.copy_room import CopyRoom
from gpuslice_placer.engine.queues.tree import UNBOUNDED, Queue
from gpuslice_shared.protocol.messages import MAX_SLOTS_PER_HOST

_ROUNDING = 1e-9  # Work in arrays is a float. A lower bound is shrunk by this part, lest rounding lift it too high.
_CHEAPEST_ROWS = 4  # `CandidateIndex.cheapest` returns the candidates of this many rows, and those tied with them.


def _is_candidate(grant: Grant) -> bool:
    return grant.can_be_preempted and not (grant.idle or grant.awaited)


class MemberShape(NamedTuple):
    """One kind of member in a grant, and how many of that kind the grant has."""

    need: SlotDemand
    members: int


class CandidateIndex(ColumnTable):
    """The running grants that may be preempted, in parallel arrays, so that a search looks at only a few hosts.

    A grant has one row for each host that it runs on. A mask over the rows is valid until the next `sync`.
    """

    alive = column(bool)  # The row is in use.
    movable = column(bool)  # The grant can be restarted elsewhere.
    replica = column(bool)  # It is a replica of a service.
    stoppable = column(bool)  # It is preemptible.
    suspendable = column(bool)  # It has asked to be suspended rather than stopped.
    can_suspend = column(bool)  # Nothing keeps it from that, as of the last `check_suspensions`.
    retry_at = column(float)  # When it may be suspended again after a failure.
    copy_s = column(float)  # The time to copy its GPU state out and in, as of that same call. It is 0 before one.
    _suspends = column(bool)  # See `suspending`.
    memory_left = column(np.int64)  # What its host would have to spare, in MiB, beside the copies of all its rows.
    crowded = column(bool)  # Its host has so many slots that their number might keep work off it.
    _has_obstacle = column(bool)
    leaf = column(np.int64)  # Its queue, as numbered by `leaves`.
    queue = column(np.int64)  # The `Queue.index` of that queue.
    shape = column(np.int64)  # Its first kind of member, as numbered by `shapes`. It is 0 unless the grant requeues.
    priority = column(np.int64)
    size = column(np.int64)  # The charge of the whole grant.
    _host = column(np.int64)  # As numbered by `_hosts`.
    _size_on_host = column(np.int64)  # The part of the charge that is on that host.
    _started = column(float)  # Infinite while the grant is being prepared.
    unsaved_since = column(float)  # Likewise.
    _min_runtime = column(float)

    def __init__(self, accounts: Accounts, gpu_numbers: Numbered[str]) -> None:
        self._accounts = accounts
        self._gpu_numbers = gpu_numbers
        self.holders = GpuHolders()
        self._reset_columns()
        self.rows: dict[str, list[int]] = {}  # By grant id.
        self.entries: list[GrantAccount] = []  # By row. That of a row which is not alive means nothing.
        self.leaves = Numbered[Queue]()
        self.shapes = Numbered[MemberShape]()
        self._hosts = Numbered[str]()
        self._spare_rows: list[int] = []
        self._suspendable_on: dict[str, set[int]] = {}  # The rows that are suspendable, by host name.
        self._checked: dict[str, object] = {}  # By host name, the facts from which those rows were last checked.
        self._changes: dict[str, GrantAccount | None] = {}  # By grant id, since the last `sync`. None removes a grant.

    def on_change(self, grant_id: str, entry: GrantAccount | None) -> None:
        """Note a grant's new account for the next `sync`. Most grants come and go without one in between."""
        if entry and _is_candidate(entry.grant):
            self._changes[grant_id] = entry
        elif grant_id in self.rows:
            self._changes[grant_id] = None
        else:
            self._changes.pop(grant_id, None)

    def sync(self) -> bool:
        """Apply the noted changes, and return whether there is any candidate."""
        for grant_id, entry in self._changes.items():
            for row in self.rows.pop(grant_id, ()):
                self.alive[row] = False
                self.movable[row] = False
                self.holders.remove(row)
                if self.suspendable[row]:
                    self._forget_suspendable(row)
                self._spare_rows.append(row)
            if entry:
                self._add(entry)
        self._changes.clear()
        return bool(self.rows)

    def _add(self, entry: GrantAccount) -> None:
        grant = entry.grant
        places = self._accounts.places(entry)
        hosts = self._accounts.state.hosts
        running = [slot.running for slot in grant.slots]
        if not any(running):
            return
        shape = 0
        if grant.request.requeue:
            need, members = next(iter(entry.demand.shapes.items()))
            shape = self.shapes[MemberShape(need, members)]
        # A gang with a finished member would restart larger than it is. A grant that its queue now forbids would not
        # restart at all.
        movable = grant.request.requeue and all(running) and not self._accounts.is_forbidden(entry)
        movable = movable and not entry.in_booking  # Its owner has booked that very place.
        # A host that is down confirms no exit. A gang still frees its other hosts, but cannot restart meanwhile.
        movable = movable and all(hosts[name].up for name in places)
        # A share that has grown would restart at its first size, perhaps where it cannot grow again and is stopped.
        movable = movable and not self._has_grown(entry)
        movable = movable and not grant.suspends_for_others  # A move would lose the state that it has asked to keep.
        for name, charge_by_gpu in places.items():
            if not hosts[name].up:
                continue
            row = self._take_row(entry)
            self.alive[row] = True
            self.holders.add(row, (self._gpu_numbers[gpu.uuid] for gpu in charge_by_gpu))
            self.movable[row] = movable
            self.replica[row] = grant.replica is not None
            self.leaf[row] = self.leaves[entry.leaf]
            self.queue[row] = entry.leaf.index
            self.shape[row] = shape
            self.priority[row] = grant.request.priority
            self.size[row] = entry.use[0]
            self._host[row] = self._hosts[name]
            self._size_on_host[row] = sum(charge_by_gpu.values())
            self._started[row] = grant.runs_since(inf)
            self.unsaved_since[row] = grant.unsaved_since(inf)
            self._min_runtime[row] = entry.leaf.min_runtime
            self.stoppable[row] = grant.request.preemptible
            if grant.suspends_for_others:
                self.suspendable[row] = True
                self.retry_at[row] = suspension.retry_at(grant)
                self.copy_s[row] = 0
                self._suspendable_on.setdefault(name, set()).add(row)
                self._checked.pop(name, None)

    def _forget_suspendable(self, row: int) -> None:
        name = self.entries[row].grant.slots[0].host
        self.suspendable[row] = self.can_suspend[row] = False
        self._suspendable_on[name].remove(row)
        if not self._suspendable_on[name]:
            del self._suspendable_on[name]
            self._checked.pop(name, None)

    def check_suspensions(self, now: float) -> CopyRoom:
        """Update `can_suspend` and the times to copy, and return the memory for copies. No transaction may be open."""
        state = self._accounts.state
        room = CopyRoom(state, self._suspendable_on)
        for name, rows in self._suspendable_on.items():
            host, spare_mib = state.hosts[name], room.spare_mib[name]
            crowded = len(host.slots) > MAX_SLOTS_PER_HOST // 2
            facts = host.record, host.up, host.report, spare_mib, crowded
            if facts == self._checked.get(name):
                continue
            self._checked[name] = facts
            slots = {row: self.entries[row].grant.slots[0] for row in rows}
            self.memory_left[list(rows)] = spare_mib - sum(slot.copy_needs_mib for slot in slots.values())
            for row, slot in slots.items():
                self.crowded[row] = crowded
                self._has_obstacle[row] = slot.copy_needs_mib > spare_mib or bool(suspension.obstacle(host, slot))
                self.copy_s[row] = copy_seconds(host, slot)
        self.can_suspend[:] = self.suspendable & ~self._has_obstacle & (self.retry_at <= now)
        return room

    def suspendable_on(self, test: Callable[[Host], object]) -> Array:
        """Mark the suspendable candidates whose hosts pass the test."""
        hosts = self._accounts.state.hosts
        mask = np.zeros_like(self.alive)
        mask[[row for name, rows in self._suspendable_on.items() if test(hosts[name]) for row in rows]] = True
        return mask

    @contextmanager
    def suspending(self, mask: Array) -> Iterator[None]:
        """Give the marked candidates the cost of a suspension, and return them as victims that are suspended."""
        self._suspends[:] = mask
        try:
            yield
        finally:
            self._suspends[:] = False

    def suspended_form(self, entry: GrantAccount, now: float) -> Victim | None:
        """Return the candidate as a victim that is suspended, or None if it cannot be."""
        row = self.rows[entry.grant.id][0]
        return victim(entry, now, float(self.copy_s[row])) if self.can_suspend[row] else None

    def _has_grown(self, entry: GrantAccount) -> bool:
        """Whether any of the grant's devices has grown beyond the size that its request asks for."""
        for member, slot in zip(entry.demand.members, entry.grant.slots, strict=False):
            gpus = self._accounts.state.hosts[slot.host].by_uuid
            for device in slot.devices if slot.max_memory_mib else ():
                if device.gpu in gpus and device.memory_mib > member.need.mib_on(gpus[device.gpu].usable_mib):
                    return True
        return False

    def _take_row(self, entry: GrantAccount) -> int:
        """Give the grant a spare row, and double the table if there is none."""
        if not self._spare_rows:
            count = len(self.alive)
            self._resize(count + max(16, count))
            self._spare_rows = list(reversed(range(count, len(self.alive))))
            self.entries += [entry] * len(self._spare_rows)
        row = self._spare_rows.pop()
        self.rows.setdefault(entry.grant.id, []).append(row)
        self.entries[row] = entry
        return row

    def lowest_priorities(self, mask: Array) -> Array:
        """Return, by `Queue.index`, the lowest priority among the marked candidates, or `UNBOUNDED` for none."""
        lowest = np.full(len(self._accounts.tree.nodes), UNBOUNDED)
        np.minimum.at(lowest, self.queue[mask], self.priority[mask])
        return lowest

    def charge_started_after(self, rows: Array) -> Array:
        """Return, for each of these rows, the charge of its queue's candidates that started or resumed after it."""
        queue, started = self.queue.take(rows)[:, None], self._started.take(rows)[:, None]
        return np.asarray(((self.queue == queue) & (self._started > started)) @ (self._size_on_host * self.alive))

    def in_queues(self, leaves: list[Queue]) -> Array:
        """Mark the candidates of these queues."""
        wanted = np.zeros(len(self.leaves), bool)
        wanted[[self.leaves[leaf] for leaf in leaves if leaf in self.leaves]] = True
        return np.asarray(self.alive & wanted.take(self.leaf))

    def marked(self, mask: Array) -> set[GrantAccount]:
        """Return the grants that the mask marks."""
        return set(compress(self.entries, mask.tolist()))

    def protected_until(self, now: float) -> Array:
        """Return when each row's `min_runtime` ends. A grant that is being prepared counts as starting now."""
        return np.asarray(np.minimum(now, self._started) + self._min_runtime)

    def victims(self, rows: Array, now: float) -> list[Victim]:
        """Return the grants in these rows, each once, with their costs."""
        suspended = rows[self._suspends.take(rows)].tolist()
        copy_s = {self.entries[row]: float(self.copy_s[row]) for row in suspended}
        entries = dict.fromkeys(self.entries[row] for row in rows.tolist())
        return [victim(entry, now, copy_s.get(entry)) for entry in entries]

    def cheaper_than(self, rows: Array, cost: float, now: float) -> Array:
        """Return the rows without those whose lost work alone is sure to cost more than `cost`."""
        return rows[self._work(rows, now) * (1 - _ROUNDING) <= cost / (1 << WORK_SHIFT)]

    def cheapest(self, rows: Array, now: float) -> list[Victim]:
        """Return the few grants in these rows that would lose the least work, the cheapest first."""
        work = self._work(rows, now)
        last = min(_CHEAPEST_ROWS, len(work)) - 1
        threshold = np.partition(work, last)[last]
        return sorted(self.victims(rows[work <= threshold], now), key=lambda victim: victim.cost)

    def by_host(self, rows: Array, needed: int, now: float) -> Iterator[tuple[int, str, list[Victim]]]:
        """Yield each host on which evicting some of these rows could leave `needed` free, the most promising first.

        An item is a lower bound on the cost of doing that, the host's name, and its candidates. The bound on the
        lost work is the greater of two. One takes the fewest victims that could free enough, and the least work that so
        many could lose. The other takes the victims that lose the least for what they free, the last one only in part.
        """
        names = list(self._hosts)
        free_soon = self._accounts.free_soon()
        deficit = needed - SLACK - np.array([free_soon.get(name, 0) for name in names])
        host = self._host.take(rows)
        size = self._size_on_host.take(rows)
        if not (np.bincount(host, size, len(names)) >= deficit).take(host).any():
            return  # This is the usual case on a full fleet, and is known without sorting anything.
        work = self._work(rows, now)

        # All orders group the rows by host, so that a host's group has the same positions in each.
        largest_first = np.lexsort((-size, host))
        least_work_first = np.lexsort((work, host))
        best_value_first = np.lexsort((work / np.maximum(size, 1), host))
        size_by_value = size.take(best_value_first)
        host = host.take(largest_first)
        size = size.take(largest_first)
        group_size = np.bincount(host, minlength=len(names))
        group_start = group_size.cumsum() - group_size

        def missing_before(sizes: Array) -> Array:
            """Return what each row's host still lacks once the earlier rows of its group have been evicted."""
            freed = sizes.cumsum() - sizes
            return np.asarray(deficit.take(host) - freed + freed.take(group_start.take(host)))

        # The fewest victims are those that fall short, and one more.
        fewest = np.bincount(host, size < missing_before(size), len(names)).astype(np.int64) + 1
        position_in_group = np.arange(len(host)) - group_start.take(host)
        counted = position_in_group < fewest.take(host)
        least_work = np.bincount(host, work.take(least_work_first) * counted, len(names))
        part_needed = (missing_before(size_by_value) / np.maximum(size_by_value, 1)).clip(0, 1) * (size_by_value > 0)
        least_work = np.maximum(least_work, np.bincount(host, work.take(best_value_first) * part_needed, len(names)))

        feasible = np.flatnonzero(fewest <= group_size)
        for key in feasible[np.lexsort((fewest[feasible], least_work[feasible]))].tolist():
            bound = (int(least_work[key] * (1 - _ROUNDING)) << WORK_SHIFT) + (int(fewest[key]) << COUNT_SHIFT)
            group = least_work_first[group_start[key] : group_start[key] + group_size[key]]
            yield bound, names[key], self.victims(rows[group], now)

    def _work(self, rows: Array, now: float) -> Array:
        """Return the work that each row's grant would lose, in the same unit as `victim` uses."""
        unsaved_s = np.maximum(0, now - self.unsaved_since.take(rows))
        lost_s = np.where(self._suspends.take(rows), self.copy_s.take(rows), unsaved_s)
        return np.asarray(self.size.take(rows) * np.floor(1000 * lost_s))
