"""The index of pending grants. It keeps them in arrays, so that a query costs little however many are pending."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import compress

import numpy as np

from gpuslice_placer.engine.admission.columns import ColumnTable, Numbered, column, doubled, precedes
from gpuslice_placer.engine.admission.demand_keys import constraints_of, shape_of
from gpuslice_placer.engine.admission.round_robin import SavedTurns, UserRoundRobin
from gpuslice_placer.engine.admission.starvation import is_starving
from gpuslice_placer.engine.cluster.host_bits import HostSet, bits, bits_of
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.model.demand import Demand, SlotDemand
from gpuslice_placer.engine.model.sweep import SweepKey, sweep_key
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.capacity import SLACK
from gpuslice_placer.engine.queues.tree import UNBOUNDED, Amounts, Queue, QuotaCounter

_MAX_HOSTS_TESTED = 4  # With more freed hosts than this, `might_fit` does not look at what each has free.
_QUEUES_PER_STEP = 16
_ROWS_PER_STEP = 1000

# The fields of `PendingIndex._sizes`. Each but the last is the least over a gang's members.
_SIZE_FIELDS = range(7)
_GPU_MIB, _GPUS, _MILLICORES, _HOST_MIB, _BILLIONTHS, _COMPUTE, _MEMBERS = _SIZE_FIELDS


class _KeyLimits(ColumnTable):
    """Which limits each quota key covers, with one row for each pair."""

    key = column(np.int64)
    position = column(np.int64)  # See `QueueTable.position`.

    def __init__(self) -> None:
        self._reset_columns()

    def add(self, key: int, position: int) -> None:
        self._resize(len(self.key) + 1)
        self.key[-1], self.position[-1] = key, position


class PendingIndex(ColumnTable):
    """Pending grants, one row each in parallel arrays.

    Queries return a mask: one boolean for each row. A grant that leaves only has its flags cleared, so a mask stays
    valid until a row is added or `compact` renumbers the rows.
    """

    # Each row has six keys. Rows with equal keys share a property, so a check of it runs once for each key.
    leaf = column(np.int64)  # Same queue. It is an index into `leaves`.
    user_key = column(np.int64)  # Same queue and user.
    _sweep_key = column(np.int64)  # Same sweep. It is 0 for a grant that is in none.
    quota_key = column(np.int64)  # Same quota counters, apart from the per-user ones.
    constraint_key = column(np.int64)  # Same host, label and model constraints.
    shape_key = column(np.int64)  # Same request but for its size, and the same standing with bookings.

    queue = column(np.int64)  # The `Queue.index` of its leaf.
    priority = column(np.int64)
    number = column(np.int64)  # `Grant.number`, which orders grants that were made in the same instant.
    charge = column(np.int64)  # The least that the whole grant can be charged.
    _device_charge = column(np.int64)  # The least that one of its devices can be charged.
    whole_gpus = column(np.int64)  # The most whole GPUs that one of its members needs.
    own_gpu = column(np.int64)  # For a suspended grant, the GPU that it needs, as numbered by `gpu_numbers`.
    _sizes = column(np.int64, fields=len(_SIZE_FIELDS))

    created = column(float)
    since = column(float)  # When its present wait began.
    time_limit = column(float)  # Infinite if it has none.
    max_hold = column(float)  # Its time limit and its grace. Infinite if it has no time limit.
    moves_retry_at = column(float)  # Its searches leave out moves until then. See `ProspectFinder.put_off_moves`.

    alive = column(bool)  # The row holds a pending grant.
    allowed = column(bool)  # Its time has come, and its queue would let it start if nothing else ran.
    waits = column(bool)  # It stays pending, rather than being refused, if it cannot start.
    nominated = column(bool)  # Capacity is held for it until other work has exited.
    planned = column(bool)  # The day plan decides when it starts.
    left_out = column(bool)  # The day plan gives it no room now, so it can start only by preempting.
    replica = column(bool)  # It is a replica of a service.
    suspended = column(bool)  # It has started before, and waits for its own GPU.
    may_borrow = column(bool)
    has_booking = column(bool)  # Its user or its queue has a present or coming booking.
    unschedulable = column(bool)  # It is known not to fit, unless on a host that has been freed since.
    preemption_failed = column(bool)  # The last search for victims found none that would help it.

    def __init__(self, accounts: Accounts, round_robin: UserRoundRobin) -> None:
        self._accounts = accounts
        self._round_robin = round_robin
        self.turns_version = 0  # It rises when the users' round robin changes, and with it the fair order.
        self.gpu_numbers = Numbered[str]()  # By UUID.
        self._clear()

    def _clear(self) -> None:
        self._reset_columns()
        self.rows: dict[str, int] = {}  # By grant id, for live rows only.
        self.entries: list[GrantAccount] = []  # By row, dead rows included.

        # Its account's `requested` and `nominated`, with a line for each scope. They may have more rows than the index.
        self.requested = np.zeros((len(self._accounts.tree.scopes), 0), np.int64)
        self.held = self.requested.copy()

        self._leaf_keys = Numbered[Queue]()
        self.leaves: list[Queue] = []

        self._user_keys = Numbered[tuple[str, str]]()
        self._user_keys_under: dict[QuotaCounter, list[int]] = {}  # By per-user limit.
        # These three are by user key: its per-user limits, the least room under them, and its last turn.
        self._user_limits: list[list[QuotaCounter]] = []
        self._user_room = np.zeros(0, np.int64)
        self._user_turn = np.zeros(0)

        self._sweep_keys = Numbered[SweepKey | None]({None: 0})
        self._sweep_turn = np.zeros(1)  # By sweep key: its `Sweep.turn_at`.

        self._quota_keys = Numbered[tuple[QuotaCounter, ...]]()
        self._key_limits = _KeyLimits()

        self._constraint_keys = Numbered[frozenset[SlotDemand]]()
        self._usable_hosts: list[int] = []  # By constraint key: the hosts that the constraints allow, as bits.
        self._host_layout = -1  # The `HostIndex.layout` to which those bits refer.

        self._shape_keys = Numbered[Hashable]()

    def __len__(self) -> int:
        return len(self.rows)

    # Keeping the index current.

    def on_change(self, old: GrantAccount | None, new: GrantAccount | None) -> None:
        """Add, rewrite or drop a grant's row after its account changed. Running grants are reported here too."""
        entry = new or old
        assert entry
        if new and new.grant.in_line:
            self._put(new, same_terms=old is not None and _terms(old) == _terms(new))
        elif entry.grant.id in self.rows:
            row = self.rows.pop(entry.grant.id)
            for flag in self._flags():
                flag[row] = False
        if (key := sweep_key(entry.grant)) in self._sweep_keys and key:
            sweep = self._accounts.state.sweep_names.get(key)
            self._sweep_turn[self._sweep_keys[key]] = sweep.turn_at if sweep else 0
        for counter in entry.counters:
            for user_key in self._user_keys_under.get(counter, ()):
                self._user_room[user_key] = _least_room(self._user_limits[user_key])

    def compact(self) -> None:
        """Drop the dead rows once they far outnumber the live ones. That renumbers the rows, and voids all masks."""
        if len(self.entries) <= 2 * len(self.rows) + 64:
            return
        kept = list(compress(self.entries, self.alive.tolist()))
        saved_flags = [flag[self.alive] for flag in self._flags()]
        self._clear()
        for entry in kept:
            self._accounts.state.steps.count()
            self.on_change(None, entry)
        for flag, saved in zip(self._flags(), saved_flags, strict=True):
            flag[:] = saved

    def take_turn(self, entry: GrantAccount, stamp: float) -> None:
        """Record the stamp that the round robin has just given to the grant's user."""
        self.turns_version += 1
        user_key = self._user_keys.get((entry.leaf.name, entry.grant.user))
        if user_key is not None:
            self._user_turn[user_key] = stamp

    @contextmanager
    def checkpoint(self) -> Iterator[None]:
        """Restore the users' round robin and `moves_retry_at` on exit, so that what was tried inside does not count."""
        turns, move_retries = self._round_robin.copy(), self.saved_move_retries()
        try:
            yield
        finally:
            self.restore_turns(turns)
            self.restore_move_retries(move_retries)

    @contextmanager
    def simulated_sweep_turns(self, now: float) -> Iterator[Callable[[SweepKey | None], None]]:
        """Yield a function that sends a sweep behind all that waits now. No grant may change until the exit undoes it.

        Real turns are in the sweeps' records, which change only when a job really starts or ends.
        """
        saved = self._sweep_turn.copy()
        stamp = max(now, saved.max())

        def take_turn(key: SweepKey | None) -> None:
            nonlocal stamp
            if key and key in self._sweep_keys:
                stamp = self._sweep_turn[self._sweep_keys[key]] = np.nextafter(stamp, np.inf)

        try:
            yield take_turn
        finally:
            self._sweep_turn = saved

    def restore_turns(self, saved: SavedTurns) -> None:
        """Put back the users' round robin as `UserRoundRobin.copy` gave it."""
        self.turns_version += 1
        self._round_robin.restore(saved)
        for (queue, user), user_key in self._user_keys.items():
            self._user_turn[user_key] = self._round_robin.last(queue, user)

    def saved_move_retries(self) -> dict[str, float]:
        """Return `moves_retry_at` by grant id, for the grants that have such a time."""
        rows = np.flatnonzero(self.alive & (self.moves_retry_at > -np.inf)).tolist()
        return {self.entries[row].grant.id: float(self.moves_retry_at[row]) for row in rows}

    def restore_move_retries(self, saved: dict[str, float]) -> None:
        """Put back `moves_retry_at` as `saved_move_retries` gave it."""
        self.moves_retry_at[:] = -np.inf
        for grant_id in saved.keys() & self.rows.keys():
            self.moves_retry_at[self.rows[grant_id]] = saved[grant_id]

    def marked(self, mask: Array) -> list[GrantAccount]:
        """Return the grants that the mask marks."""
        return list(compress(self.entries, mask.tolist()))

    def mask_of(self, entries: Iterable[GrantAccount]) -> Array:
        """Mark those of these grants that are pending on the same terms. They may be another engine's."""
        rows = []
        for entry in entries:
            row = self.rows.get(entry.grant.id)
            if row is not None and self.entries[row].grant.request is entry.grant.request:
                rows.append(row)
        mask = np.zeros(len(self.entries), bool)
        mask[rows] = True
        return mask

    # Order within a queue.

    @property
    def steps_to_choose(self) -> int:
        """The steps that it takes to find the first grant in fair order."""
        return 2 + len(self.leaves) // _QUEUES_PER_STEP + len(self.entries) // _ROWS_PER_STEP

    def heads_of(self, rows: Array) -> list[GrantAccount]:
        """Return each queue's first grant among those in these rows."""
        return [self.entries[row] for row in self.head_rows(rows).tolist()]

    def head_rows(self, rows: Array) -> Array:
        """Return each queue's first of these rows: by priority, then by whose turn it is, then by age.

        A sweep's jobs count as no older than its last turn, so that a later request waits for at most one of them. A
        suspended grant has had its turn, and takes no other, so no later request of its priority goes before it.
        """
        for key in self._order_keys():
            if len(rows) > 1:
                rows = self._least_in_each_queue(rows, key(rows))
        return rows

    def before_in_its_queue(self, row: int, others: Array) -> Array:
        """Mark those of the other rows, which are of this row's queue, that `head_rows` would put before it."""
        rows = np.append(others, row)
        keys = [key(rows) for key in self._order_keys()]
        return precedes([key[:-1] for key in keys], [key[-1:] for key in keys])

    def later_in_its_queue(self, row: int) -> Array:
        """Mark this row's grant, and the later requests of its queue that have no higher priority.

        Suspended grants are left out, and so are those that may have booked room.
        """
        later = (self.leaf == self.leaf[row]) & (self.number >= self.number[row]) & ~(self.suspended | self.has_booking)
        return np.asarray(later & (self.priority <= self.priority[row]))

    def _order_keys(self) -> list[Callable[[Array], Array]]:
        """Return the functions that give rows their keys for the order within a queue, in order of precedence."""
        keys: list[Callable[[Array], Array]] = [lambda rows: -self.priority.take(rows)]
        if len(self._user_keys) > len(self.leaves):
            keys.append(self._user_turns)
        if len(self._sweep_keys) > 1:
            keys.append(self._sweep_turns)
        return [*keys, self.created.take, self.number.take]

    def _user_turns(self, rows: Array) -> Array:
        # A user's last turn counts as no older than `reserve_after` before the request. Otherwise a stream of new
        # users, who have never had a turn, could keep the others waiting for ever.
        oldest_counted = self.created.take(rows) - self._accounts.config.reserve_after - 1
        last_turn = np.where(self.suspended.take(rows), -np.inf, self._user_turn.take(self.user_key.take(rows)))
        return np.asarray(np.maximum(last_turn, oldest_counted))

    def _sweep_turns(self, rows: Array) -> Array:
        sweep_turn = self._sweep_turn.take(self._sweep_key.take(rows))
        sweep_turn[self.suspended.take(rows)] = -np.inf
        return np.asarray(np.maximum(sweep_turn, self.created.take(rows)))

    def _least_in_each_queue(self, rows: Array, values: Array) -> Array:
        """Return those of the rows whose value is the least in their queue. Ties are all kept."""
        lowest = values.min()
        if len(self.leaves) == 1:
            return rows.compress(values == lowest)
        if lowest == values.max():
            return rows
        leaf = self.leaf.take(rows)
        least = np.full(len(self.leaves), UNBOUNDED, values.dtype)
        np.minimum.at(least, leaf, values)
        return rows.compress(values == least.take(leaf))

    def starving(self, now: float) -> Array:
        """Mark the starving grants. Dead rows may be marked too."""
        return is_starving(now - self.since, self._accounts.config)

    # Quotas and limits.

    def within_limits(self) -> Array:
        """Mark the grants that their queues would let start now. A nominated grant has been charged already."""
        if not self._accounts.config.queues:
            return self.allowed.copy()
        table, limits = self._accounts.table, self._key_limits
        table.sync()
        room = np.full(len(self._quota_keys), UNBOUNDED)
        np.minimum.at(room, limits.key, table.room.take(limits.position))
        within = (self.charge <= room.take(self.quota_key)) & self.within_user_limits()
        return np.asarray(self.allowed & (within | self.nominated))

    def within_user_limits(self) -> Array:
        """Mark the grants that no per-user limit blocks."""
        return np.asarray(self.charge <= self._user_room.take(self.user_key))

    def same_user_key(self, entry: GrantAccount) -> Array:
        """Mark the grants with the same queue and user as `entry`, which need not be pending."""
        return np.asarray(self.user_key == self._user_keys.get((entry.leaf.name, entry.grant.user), -1))

    def same_limits(self, row: int) -> Array:
        """Mark the grants that count against the same quotas and limits as the grant in this row."""
        return np.asarray((self.user_key == self.user_key[row]) & (self.quota_key == self.quota_key[row]))

    def charged_to_any(self, counters: list[QuotaCounter]) -> Array:
        """Mark the grants that count against any of these limits."""
        limits = self._key_limits
        by_quota_key = np.zeros(len(self._quota_keys), bool)
        by_user_key = np.zeros(len(self._user_keys), bool)
        for counter in counters:
            if counter.kind == "per_user_limit":
                by_user_key[self._user_keys_under.get(counter, [])] = True
            else:
                by_quota_key[limits.key.compress(limits.position == self._accounts.table.position(counter))] = True
        return np.asarray(by_quota_key.take(self.quota_key) | by_user_key.take(self.user_key))

    # Hosts and sizes.

    def host_set(self, names: set[str]) -> HostSet:
        """Return those of the hosts that still exist. The result holds until a host comes or goes."""
        state = self._accounts.state
        state.host_index.sync()  # One of the hosts may be new.
        known = [name for name in names if name in state.hosts]
        return HostSet(known, bits(state.host_index.rows[name] for name in known))

    def might_fit(self, hosts: HostSet) -> Array:
        """Mark the grants for which one of these hosts might have room for a member, and the fleet for all members.

        The test is quick and optimistic: it marks every grant that fits, and some that do not.
        """
        self._accounts.state.host_index.sync()
        if len(hosts.names) > _MAX_HOSTS_TESTED:
            mask = self.could_use(hosts.bits)
        else:
            mask = np.zeros(len(self.entries), bool)
            for name in hosts.names:
                mask |= self._might_fit_on(name)
        return np.asarray(mask & (self.suspended | (self.charge <= self._accounts.capacity.free + SLACK)))

    def might_fit_anywhere(self) -> Array:
        """Mark the grants for which some host might have room for a member. This looks at every host."""
        state = self._accounts.state
        state.host_index.sync()
        self._accounts.capacity.sync()
        mask = np.zeros(len(self.entries), bool)
        for name in state.hosts:
            state.steps.take()
            mask |= self._might_fit_on(name)
        return mask

    def _might_fit_on(self, name: str) -> Array:
        state = self._accounts.state
        host = state.hosts[name]
        capacity = self._accounts.capacity.by_host[name]
        # Element n is what the n-th emptiest GPU has free, which bounds each device of a member with n GPUs. The first
        # element admits members without GPUs, and the last refuses those that need more GPUs than have anything free.
        largest_device = np.array([UNBOUNDED, *capacity.free, -SLACK - 1]) + SLACK
        fits: Array = self._device_charge <= largest_device.take(self._sizes[_GPUS], mode="clip")
        if host.record.cordoned:  # Its capacity counts as none, but its suspended slots may resume.
            return np.asarray(self.suspended & self.could_use(1 << state.host_index.rows[name]))
        if fits.any():
            fits &= self._sizes[_GPU_MIB] <= capacity.max_device_mib
            fits &= self._sizes[_MILLICORES] <= max(0, host.free_millicores)
            fits &= self._sizes[_HOST_MIB] <= max(0, host.free_memory_mib)
            fits &= self.could_use(1 << state.host_index.rows[name])
        return fits

    def could_use(self, hosts: int) -> Array:
        """Mark the grants whose constraints allow any of the hosts, which are given as bits."""
        usable = self._usable_hosts_by_key()
        if len(usable) == 1:
            return self.alive & bool(usable[0] & hosts)
        by_key = np.array([bool(own & hosts) for own in usable])
        return np.asarray(self.alive & by_key.take(self.constraint_key))

    def suspended_on_closed_hosts(self) -> Array:
        """Mark the suspended grants whose hosts are cordoned or down."""
        if not self.suspended.any():
            return self.suspended.copy()
        host_index = self._accounts.state.host_index
        host_index.sync()
        closed = bits_of(host_index.arrays.host_rejection != 0)
        return np.asarray(self.suspended & self.could_use(closed)) if closed else np.zeros_like(self.suspended)

    def usable_hosts(self, row: int) -> int:
        """Return, as bits, the hosts that the constraints of the grant in this row allow."""
        return self._usable_hosts_by_key()[int(self.constraint_key[row])]

    def no_smaller(self, row: int) -> Array:
        """Mark the grants of this row's shape that are as large in every size. They can fit only where it does."""
        as_large = (self._sizes >= self._sizes[:, row, None]).all(0)
        if self._accounts.booked:  # Shorter work may fit before a booking.
            as_large &= self.max_hold >= self.max_hold[row]
        return np.asarray((self.shape_key == self.shape_key[row]) & as_large)

    def _usable_hosts_by_key(self) -> list[int]:
        host_index = self._accounts.state.host_index
        host_index.sync()
        if self._host_layout != host_index.layout:
            self._host_layout = host_index.layout
            self._usable_hosts = []
        if len(self._usable_hosts) < len(self._constraint_keys):
            for needs in list(self._constraint_keys)[len(self._usable_hosts) :]:
                allowed_for_any_member = np.minimum.reduce([host_index.bias(need) for need in needs]) == 0
                self._usable_hosts.append(bits_of(allowed_for_any_member))
        return self._usable_hosts

    # Writing a row.

    def _flags(self) -> tuple[Array, ...]:
        """Return the boolean columns. All are false in a dead row."""
        return (
            self.alive,
            self.allowed,
            self.waits,
            self.nominated,
            self.planned,
            self.left_out,
            self.replica,
            self.suspended,
            self.may_borrow,
            self.has_booking,
            self.unschedulable,
            self.preemption_failed,
        )

    def _put(self, entry: GrantAccount, *, same_terms: bool) -> None:
        """Add or update the grant's row. If its terms are the same, what is known of its failures is kept."""
        row = self.rows.setdefault(entry.grant.id, len(self.entries))
        if row == self.requested.shape[1]:
            self.requested, self.held = doubled(self.requested), doubled(self.held)
        self.requested[:, row], self.held[:, row] = entry.requested, entry.nominated
        if row < len(self.entries):
            self.entries[row] = entry
            if same_terms:
                return
        else:
            self.entries.append(entry)
            self._resize(len(self.entries))
        grant, demand = entry.grant, entry.demand
        estimate = self._accounts.capacity.estimate(demand)

        self.leaf[row] = self._register_leaf(entry.leaf)
        self.user_key[row] = self._register_user(entry)
        self._sweep_key[row] = self._sweep_keys[sweep_key(grant)]
        if len(self._sweep_keys) > len(self._sweep_turn):
            self._sweep_turn = doubled(self._sweep_turn)
        self.quota_key[row] = self._register_limits(entry, estimate.amounts)
        self.constraint_key[row] = self._constraint_keys[constraints_of(demand)]
        self.shape_key[row] = self._shape_keys[shape_of(demand), entry.booking_terms]

        self.queue[row] = entry.leaf.index
        self.priority[row] = grant.request.priority
        self.number[row] = grant.number
        self.charge[row] = estimate.amounts[0]
        self._device_charge[row] = min([estimate.devices.get(need, 0) for need in demand.counts])
        self.whole_gpus[row] = max([need.gpus if need.whole else 0 for need in demand.counts])
        if uuid := demand.members[0].need.resumes_on:
            self.own_gpu[row] = self.gpu_numbers[uuid]
        self._write_sizes(row, demand)

        self.created[row] = grant.created_at
        self.since[row] = grant.waits_since
        self.time_limit[row] = entry.time_limit
        self.max_hold[row] = entry.max_hold
        self.moves_retry_at[row] = -np.inf

        self.alive[row] = True
        self.allowed[row] = not (entry.deferred or self._accounts.is_forbidden(entry))
        self.waits[row] = grant.waits
        self.nominated[row] = bool(grant.promised)
        self.planned[row] = entry.planned
        self.left_out[row] = entry.left_out
        self.replica[row] = grant.replica is not None
        self.suspended[row] = grant.suspension is not None
        self.may_borrow[row] = grant.may_borrow
        self.has_booking[row] = self._accounts.booked.has_booking(grant)
        self.unschedulable[row] = False
        self.preemption_failed[row] = False

    def _write_sizes(self, row: int, demand: Demand) -> None:
        sizes, needs = self._sizes[:, row], demand.counts
        sizes[_GPU_MIB] = min([need.memory_mib for need in needs])
        sizes[_GPUS] = min([need.gpus for need in needs])
        sizes[_MILLICORES] = min([need.millicores for need in needs])
        sizes[_HOST_MIB] = min([need.host_memory_mib for need in needs])
        sizes[_BILLIONTHS] = min([need.billionths for need in needs])
        sizes[_COMPUTE] = min([need.compute or 0 for need in needs])
        sizes[_MEMBERS] = len(demand.members)

    def _register_leaf(self, leaf: Queue) -> int:
        key = self._leaf_keys[leaf]
        if key == len(self.leaves):
            self.leaves.append(leaf)
        return key

    def _register_user(self, entry: GrantAccount) -> int:
        """Return the grant's user key. For a new key, also record its per-user limits and its last turn."""
        queue, user = entry.leaf.name, entry.grant.user
        key = self._user_keys[queue, user]
        if key == len(self._user_limits):
            self._user_limits.append([counter for counter in entry.limits if counter.kind == "per_user_limit"])
            for counter in self._user_limits[key]:
                self._user_keys_under.setdefault(counter, []).append(key)
            if key == len(self._user_room):
                self._user_room = doubled(self._user_room)
                self._user_turn = doubled(self._user_turn)
            self._user_room[key] = _least_room(self._user_limits[key])
            self._user_turn[key] = self._round_robin.last(queue, user)
        return key

    def _register_limits(self, entry: GrantAccount, amounts: Amounts) -> int:
        """Return the grant's quota key. It covers only the limits against which the whole of `charge` counts."""
        limits = [
            counter
            for counter in entry.limits
            if counter.kind != "per_user_limit" and amounts[counter.scope] == amounts[0]
        ]
        is_new = tuple(limits) not in self._quota_keys
        key = self._quota_keys[tuple(limits)]
        if is_new:
            for counter in limits:
                self._key_limits.add(key, self._accounts.table.position(counter))
        return key


def _least_room(limits: list[QuotaCounter]) -> int:
    return min([counter.room() for counter in limits]) if limits else UNBOUNDED


def _terms(entry: GrantAccount) -> tuple[object, ...]:
    """Return the parts of an account whose change calls for a fresh row."""
    plan_flags = entry.planned, entry.deferred, entry.left_out
    return entry.grant.request, entry.grant.promised, entry.requested, plan_flags, entry.booking_terms
