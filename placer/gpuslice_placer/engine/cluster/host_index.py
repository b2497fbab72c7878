"""The scheduler's cache: the fleet mirrored as arrays, so that ranking can look at all hosts at once.

The arrays have a row for each host and a column for each GPU position. They decide nothing themselves: what they say
of a GPU comes from the rules in `filters`.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.cluster.host import Gpu, Host
from gpuslice_placer.engine.model.demand import Demand, SlotDemand, Traits
from gpuslice_placer.engine.model.steps import StepCounter
from gpuslice_placer.engine.model.topology import island_loss
from gpuslice_shared.protocol.messages import MAX_SLOTS_PER_HOST, Profile

Array = NDArray[Any]
CELLS = 1000  # Prices are tabulated by thousandths of a GPU, which are called cells.
# The least demanding share and whole GPU. The filters are asked about them to learn what a GPU could serve at all.
_ANY_SHARE = SlotDemand(gpus=1, modes=("timeslice",), memory_mib=1)
_ANY_WHOLE = SlotDemand(gpus=1, modes=("exclusive",))
# Of unified memory, a whole GPU without a size needs half, so one that names a size can be less demanding.
_ANY_WHOLE_UNIFIED = _ANY_WHOLE._replace(memory_mib=1)
_PER_GPU_STEPS = 3  # What one call of `HostIndex.per_gpu` usually costs, as for MIG or MPS.
_MAX_CACHED_COLUMNS = 256
_NEVER = 2**40  # A size in MiB that no GPU has.
_SEVERAL_QUEUES = 2**40  # A queue number that no queue has.


class Kind(NamedTuple):
    """A kind of GPU: the hardware facts that a request can select by. GPUs of one kind have the same prices."""

    words: frozenset[str]  # The words of the model's name.
    usable_mib: int
    capability: int
    profiles: tuple[Profile, ...]
    unified: bool = False

    @property
    def traits(self) -> Traits:
        """The facts that `SlotDemand.takes` checks."""
        return self.words, self.usable_mib, self.capability


class Extent(NamedTuple):
    """The dimensions that price tables must have in order to cover the fleet."""

    kinds: int
    gpus_per_host: int  # Of the host that has the most, and at least 1.


class HostColumn(IntEnum):
    """The position of each of a host's figures, in `HostArrays.figures` and in `HostIndex.plain_figures`."""

    MILLICORES = 0  # Free CPU.
    MEMORY_MIB = 1  # Free host memory.
    IDLE = 2  # The number of GPUs that could be granted whole.
    COUNT = 3  # The number of GPUs.
    KIND = 4  # The kind of the first GPU, or 0 without GPUs.
    LARGEST_SHARE_MIB = 5  # The largest time-slice share that one GPU could add, or -1.
    OPEN = 6  # 1 if the host is schedulable and below its limit of slots, else 0.


class GpuFigures(NamedTuple):
    """One GPU's figures as Python numbers. Each field means the same as its namesake in `HostArrays`."""

    kind: int
    cell: int
    share_mib: int
    whole_mib: int
    mig_enabled: bool
    queue_mark: int = 0


_UNFILLED_GPU = GpuFigures(kind=0, cell=0, share_mib=-1, whole_mib=-1, mig_enabled=False)


@dataclass(frozen=True, slots=True)
class HostArrays:
    """The arrays for one layout of the fleet. They are updated in place, and replaced together when the layout changes.

    Below, H is the number of hosts and G the most GPUs on one host. A host with fewer GPUs is padded with kind 0.
    """

    # Shape (len(HostColumn), H). It is one block so that ranking fetches all of a host's figures in one step.
    figures: Array

    # Shape (H,): views of `figures`, which `HostColumn` explains.
    millicores: Array
    memory_mib: Array
    idle: Array
    count: Array
    open: Array

    # Shape (H,).
    all_rows: Array  # The numbers from 0 to H - 1.
    row_starts: Array  # The index at which each row begins in a flattened array of shape (H, G).
    stamp: Array  # The index's `clock` when the row was last filled.
    host_rejection: Array  # The `Rejection` for a host that is down or cordoned, or 0.
    slots_left: Array  # How many more slots the host may hold.
    island_loss: Array  # What its NVLink islands would lose if one idle GPU were taken, in GPUs.

    # Shape (H, G).
    kind: Array  # An index into `HostIndex.kinds`.
    signature: Array  # `Gpu.signature()`, which is equal for GPUs that every filter treats alike.
    hardware: Array  # `Gpu.hardware`, which is equal for GPUs that are alike when empty.
    free_mib: Array
    cell: Array  # The index of the GPU's kind and free thousandths in the flattened `Prices.values`.
    share_mib: Array  # The MiB that a time-slice share could have, or -1 if there can be none.
    whole_mib: Array  # The MiB that a whole grant would have, or -1 if there can be none.
    queue_mark: Array  # The number of the queue that has shares on it, negated if any is separate; 0 without shares.
    mig_enabled: Array  # Boolean.
    carvable: Array  # Boolean: the GPU is in no mode, or in MPS or MIG mode, so it may offer such a device.
    has_unmanaged_use: Array  # Boolean.

    @classmethod
    def unfilled(cls, hosts: int, gpus_per_host: int) -> Self:
        """Return arrays of the given size, in which no host has anything to offer."""
        by_gpu = (hosts, gpus_per_host)
        figures = np.zeros((len(HostColumn), hosts), np.int64)
        return cls(
            figures=figures,
            millicores=figures[HostColumn.MILLICORES],
            memory_mib=figures[HostColumn.MEMORY_MIB],
            idle=figures[HostColumn.IDLE],
            count=figures[HostColumn.COUNT],
            open=figures[HostColumn.OPEN],
            all_rows=np.arange(hosts),
            row_starts=np.arange(hosts) * gpus_per_host,
            stamp=np.zeros(hosts, np.int64),
            host_rejection=np.zeros(hosts, np.int64),
            slots_left=np.zeros(hosts, np.int64),
            island_loss=np.zeros(hosts),
            kind=np.zeros(by_gpu, np.int64),
            signature=np.zeros(by_gpu, np.int64),
            hardware=np.zeros(by_gpu, np.int64),
            free_mib=np.zeros(by_gpu, np.int64),
            cell=np.zeros(by_gpu, np.int64),
            share_mib=np.full(by_gpu, -1, np.int64),
            whole_mib=np.full(by_gpu, -1, np.int64),
            queue_mark=np.zeros(by_gpu, np.int64),
            mig_enabled=np.zeros(by_gpu, bool),
            carvable=np.zeros(by_gpu, bool),
            has_unmanaged_use=np.zeros(by_gpu, bool),
        )


def admits(queue_mark: Any, own: int, *, separate: bool) -> Any:
    """Whether queue number `own` may share a GPU with that `queue_mark`. Given an array of marks, it returns an array.

    Two queues may share a GPU only if neither is separate.
    """
    if separate:
        return (queue_mark == 0) | (abs(queue_mark) == own)
    return (queue_mark >= 0) | (queue_mark == -own)


def cell(mib: int, usable_mib: int) -> int:
    """Return `mib` in thousandths of a GPU of that size, rounded down."""
    return min(CELLS, mib * CELLS // usable_mib) if usable_mib else 0


class HostIndex:
    """A mirror of the hosts that is brought up to date on demand.

    Whoever changes a host calls `mark_dirty`, and whoever reads the mirror calls `sync` first. Hosts keep their rows
    until one joins, leaves, or changes its inventory or its standing MIG instances. Then `layout` rises, and row
    numbers and masks from before are void. A mask is an array with one boolean for each host.
    """

    def __init__(self, hosts: Mapping[str, Host], steps: StepCounter | None = None) -> None:
        self.steps = steps or StepCounter()  # Every search over these hosts counts its steps here.
        self._source = hosts
        self.clock = 0  # It rises with each `sync` that has anything to do.
        self.layout = 0  # It rises whenever the rows are assigned anew.

        # Kinds and queues keep their numbers for good. Kind 0 stands for no GPU, and queue 0 for no queue.
        self.kinds = [Kind(words=frozenset(), usable_mib=0, capability=0, profiles=())]
        self._kind_numbers: dict[Kind, int] = {}
        self._queue_numbers: dict[str, int] = {}
        self.has_separate = False  # Whether any GPU has ever held a share that was separate.

        # `_rebuild` replaces everything from here on.
        self._dirty: set[str] = set()  # The names of the hosts whose rows are out of date.
        self.hosts: list[Host] = []  # By row.
        self.rows: dict[str, int] = {}  # By host name.
        self.range = Extent(kinds=1, gpus_per_host=1)
        self.linked = False  # Whether links matter: some host has NVLink, or not all pairs of GPUs are linked alike.
        self.mixed = False  # Whether some host has GPUs of two kinds.
        self.has_mig = False  # Whether some GPU has MIG profiles or instances.
        self.arrays = HostArrays.unfilled(hosts=0, gpus_per_host=1)
        # These two repeat the arrays as Python numbers, which are much quicker to read one at a time.
        self.plain_figures: list[tuple[int, ...]] = []  # By row and `HostColumn`. Each refill makes a new tuple.
        self.gpu_figures: list[list[GpuFigures]] = []  # By row and GPU position.
        self._signatures: list[list[int]] = []  # By row and GPU position, to skip the GPUs that have not changed.
        self._idle_gpus: list[int] = []  # By row, as a bit mask of GPU positions.
        self._by_recency: OrderedDict[int, int] = OrderedDict()  # Each row's stamp, with the latest last.
        self._cached_columns: dict[Hashable, Array] = {}  # Values by host that depend only on the layout.

    def use_kinds(self, kinds: list[Kind]) -> None:
        """Number the kinds as another index does, so that its prices hold here. Call this before adding any host."""
        self.kinds = list(kinds)
        self._kind_numbers = {kind: number for number, kind in enumerate(kinds) if number}

    def mark_dirty(self, name: str) -> None:
        """Note that the host has changed, joined or left."""
        self._dirty.add(name)

    def sync(self) -> None:
        """Bring the mirror up to date with the hosts."""
        if self.layout and not self._dirty:
            return
        self.clock += 1
        if not self.layout or any(map(self._changes_layout, self._dirty)):
            self._rebuild()
        for name in self._dirty:
            self._fill(self._source[name])
        self._dirty.clear()

    def sync_some(self, most_hosts: int) -> bool:
        """Do a part of `sync`, for a caller that must not take long. Return whether the mirror is now up to date."""
        if self.layout and not self._dirty:
            return True
        self.clock += 1
        names = list(islice(self._dirty, most_hosts))
        if not self.layout or any(map(self._changes_layout, names)):
            self._rebuild()
            return False
        for name in names:
            self._fill(self._source[name])
        self._dirty.difference_update(names)
        return not self._dirty

    def few_changed(self, since: int, limit: int) -> list[int] | None:
        """Return the rows that were filled after `clock` was `since`, or None if there are more than `limit`."""
        rows: list[int] = []
        for row, stamp in reversed(self._by_recency.items()):
            if stamp <= since:
                break
            if len(rows) == limit:
                return None
            rows.append(row)
        return rows

    def mask_of(self, names: Iterable[str]) -> Array:
        """Return the mask of the named hosts. Unknown names are ignored."""
        self.sync()
        marked = np.zeros(len(self.hosts), bool)
        marked[[self.rows[name] for name in names if name in self.rows]] = True
        return marked

    def selector_rejections(self, need: SlotDemand) -> Array:
        """Return, for each host, the `Rejection` that `filters.check_selector` gives it, or 0."""
        return self._per_host(
            need.host_constraints, lambda: [filters.check_selector(host, need) or 0 for host in self.hosts]
        )

    def bias(self, need: SlotDemand) -> Array:
        """Return a cost for each host: infinite if the need's hosts, labels or GPU constraints rule it out, else 0."""

        def compute() -> Array:
            allowed = self.selector_rejections(need) == 0
            if need.gpus:
                allowed &= (self.sizes(need)[self.arrays.kind] < _NEVER).any(1)
            return np.where(allowed, 0, np.inf)

        return self._per_host((need.host_constraints, need.gpu_constraints, not need.gpus), compute)

    def groups(self, label: str) -> Array:
        """Return, for each host, a number that stands for its value of the label, or -1 if it lacks the label."""

        def compute() -> list[int]:
            numbers: dict[str | None, int] = {None: -1}
            return [numbers.setdefault(host.label(label), len(numbers) - 1) for host in self.hosts]

        return self._per_host(label, compute)

    def resolve_labels(self, demand: Demand) -> Demand:
        """Return the demand with `spread: gpu` and `together: model` read as rules about GPUs.

        Either stays a host label if some host has a label of that name.
        """
        if demand.spread == "gpu" and not self._has_label("gpu"):
            demand = replace(demand, spread=None, sharing="forbidden")
        if demand.together == "model" and not self._has_label("model"):
            demand = replace(demand, together=None, model_mixing="forbidden")
        return demand

    def resources_per_gpu(self) -> Array:
        """Return, for each host, its millicores and its MiB of host memory for each of its GPUs, or 0 without GPUs."""

        def compute() -> Array:
            totals = np.array([(host.inventory.millicores, host.inventory.memory_mib) for host in self.hosts])
            gpus = self.arrays.count[:, None]
            return np.where(gpus > 0, totals / np.maximum(gpus, 1), 0)

        return self._per_host(("resources per GPU",), compute)

    def per_gpu(
        self, rows: Array, where: Array, query: Callable[[Gpu], Any], default: Any, keys: Array | None = None
    ) -> Array:
        """Return `query(gpu)` for each GPU that `where` marks, and `default` for the others.

        `where`, `keys` and the result have one row for each of `rows`. The query runs only once for all GPUs with the
        same key, which by default is their signature.
        """
        at_rows, at_columns = np.nonzero(where)
        result = np.empty((*where.shape, *np.shape(default)), np.asarray(default).dtype)
        result[...] = default
        if len(at_rows):
            self.steps.count(_PER_GPU_STEPS)
            if keys is None:
                keys = self.arrays.signature[rows]
            _, first, sample_of = np.unique(keys[at_rows, at_columns], return_index=True, return_inverse=True)
            samples = zip(rows[at_rows[first]].tolist(), at_columns[first].tolist(), strict=True)
            answers = np.array([query(self.hosts[row].gpus[column]) for row, column in samples])
            result[at_rows, at_columns] = answers[sample_of]
        return result

    def sizes(self, need: SlotDemand) -> Array:
        """Return, for each kind, the MiB that must be free for one of the need's devices.

        For a kind that the need does not accept, the size is more than any GPU has.
        """
        sizes = [
            need.mib_taken(kind.usable_mib, unified=kind.unified) if need.takes(kind.traits) else _NEVER
            for kind in self.kinds[1:]
        ]
        return np.array([_NEVER, *sizes])

    def queue_number(self, queue: str) -> int:
        """Return the positive number that stands for the queue in `queue_mark`."""
        return self._queue_numbers.setdefault(queue, len(self._queue_numbers) + 1)

    def share_for(self, need: SlotDemand, rows: Array | None = None) -> Array:
        """Return `share_mib` for the rows (by default all), with -1 where a separate queue rules the need out."""
        arrays = self.arrays
        share = arrays.share_mib if rows is None else arrays.share_mib.take(rows, 0)
        if not (need.separate or (need.queue and self.has_separate)):
            return share
        queue_mark = arrays.queue_mark if rows is None else arrays.queue_mark.take(rows, 0)
        return np.where(admits(queue_mark, self.queue_number(need.queue), separate=need.separate), share, -1)

    def kind_of(self, gpu: Gpu) -> int:
        """Return the GPU's index in `kinds`."""
        return self.gpu_figures[self.rows[gpu.host.name]][gpu.position].kind

    def _has_label(self, label: str) -> bool:
        self.sync()
        return bool((self.groups(label) >= 0).any())

    def _per_host(self, key: Hashable, compute: Callable[[], list[int] | Array]) -> Array:
        """Return `compute()` as an array by host, which is cached under `key` until the layout changes."""
        if key not in self._cached_columns:
            if len(self._cached_columns) >= _MAX_CACHED_COLUMNS:
                self._cached_columns.clear()
            self._cached_columns[key] = np.asarray(compute()) if self.hosts else np.zeros(0, np.int64)
        return self._cached_columns[key]

    def _changes_layout(self, name: str) -> bool:
        """Whether the host has joined, has left, or has changed in a way that can alter its labels or its kinds."""
        host = self._source.get(name)
        if host is None or name not in self.rows:
            return True
        old = self.hosts[self.rows[name]]
        return host is not old and (host.inventory is not old.inventory or host.record.found != old.record.found)

    def _rebuild(self) -> None:
        """Assign the rows anew and mark them all dirty, for `sync` to fill."""
        hosts = self.hosts = list(self._source.values())
        self.rows = {host.name: row for row, host in enumerate(hosts)}
        self._dirty = set(self.rows)
        self.layout += 1

        gpus_per_host = max([1, *(len(host.gpus) for host in hosts)])
        self.arrays = HostArrays.unfilled(len(hosts), gpus_per_host)
        kind = self.arrays.kind
        # Looking up a kind hashes all its MIG profiles, which is slow, whereas each GPU keeps its `hardware`.
        by_hardware: dict[int, int] = {}
        for row, host in enumerate(hosts):
            for gpu in host.gpus:
                if gpu.hardware not in by_hardware:
                    by_hardware[gpu.hardware] = self._kind_number(gpu)
                kind[row, gpu.position] = by_hardware[gpu.hardware]
        self.range = Extent(len(self.kinds), gpus_per_host)
        link_levels = {level for host in hosts for level in host.topology.levels}
        self.linked = len(link_levels) > 1 or any(host.topology.has_nvlink for host in hosts)
        self.mixed = bool(((kind != kind[:, :1]) & (kind > 0)).any())
        self.has_mig = any(gpu.info.profiles or gpu.found for host in hosts for gpu in host.gpus)

        self.plain_figures = [()] * len(hosts)
        self.gpu_figures = [[_UNFILLED_GPU] * len(host.gpus) for host in hosts]
        self._signatures = [[0] * len(host.gpus) for host in hosts]
        self._idle_gpus = [0] * len(hosts)
        self._by_recency = OrderedDict()
        self._cached_columns = {}

    def _kind_number(self, gpu: Gpu) -> int:
        """Return the index of the GPU's kind, and add the kind if it is new."""
        words, usable_mib, capability = gpu.traits
        kind = Kind(words, usable_mib, capability, gpu.info.profiles, gpu.unified)
        number = self._kind_numbers.setdefault(kind, len(self.kinds))
        if number == len(self.kinds):
            self.kinds.append(kind)
        return number

    def _fill(self, host: Host) -> None:
        """Write the host's present figures into its row. GPUs whose signature has not changed are skipped."""
        arrays = self.arrays
        row = self.rows[host.name]
        self.hosts[row] = host
        arrays.stamp[row] = self._by_recency[row] = self.clock
        self._by_recency.move_to_end(row)

        signatures = self._signatures[row]
        gpus = self.gpu_figures[row]
        idle = self._idle_gpus[row]
        for column, gpu in enumerate(host.gpus):
            signature = gpu.signature()
            if signatures[column] != signature:
                signatures[column] = arrays.signature[row, column] = signature
                gpus[column] = self._fill_gpu((row, column), gpu)
                if gpus[column].whole_mib >= 0:
                    idle |= 1 << column
                else:
                    idle &= ~(1 << column)
        if idle != self._idle_gpus[row]:
            self._idle_gpus[row] = idle
            arrays.island_loss[row] = island_loss(host.topology, idle, 1, "any")

        rejection = filters.check_schedulable(host)
        slots_left = max(0, MAX_SLOTS_PER_HOST - len(host.slots))
        arrays.host_rejection[row] = rejection or 0
        arrays.slots_left[row] = slots_left
        arrays.figures[:, row] = self.plain_figures[row] = (
            max(0, host.free_millicores),  # HostColumn.MILLICORES
            max(0, host.free_memory_mib),  # HostColumn.MEMORY_MIB
            idle.bit_count(),  # HostColumn.IDLE
            len(gpus),  # HostColumn.COUNT
            gpus[0].kind if gpus else 0,  # HostColumn.KIND
            max([each.share_mib for each in gpus]) if gpus else -1,  # HostColumn.LARGEST_SHARE_MIB
            slots_left > 0 and not rejection,  # HostColumn.OPEN
        )

    def _fill_gpu(self, at: tuple[int, int], gpu: Gpu) -> GpuFigures:
        """Write one GPU's figures into the arrays at (row, column), and return them."""
        arrays = self.arrays
        mode = gpu.mode
        free = gpu.free_mib
        kind = arrays.kind.item(at)
        any_whole = _ANY_WHOLE_UNIFIED if gpu.unified else _ANY_WHOLE
        offers_whole = mode is None and filters.check_device(gpu, any_whole, "exclusive") is None
        offers_share = mode != "exclusive" and filters.check_device(gpu, _ANY_SHARE, "timeslice") is None
        # A GPU that takes no work is priced as if it were full.
        free_cells = 0 if filters.check_gpu_health(gpu) else cell(free, gpu.usable_mib)

        arrays.cell[at] = price_cell = kind * (CELLS + 1) + free_cells
        arrays.share_mib[at] = share_mib = free if offers_share else -1
        arrays.whole_mib[at] = whole_mib = free if offers_whole else -1
        arrays.queue_mark[at] = queue_mark = self._queue_mark(gpu)
        arrays.mig_enabled[at] = gpu.mig_enabled
        arrays.free_mib[at] = free
        arrays.hardware[at] = gpu.hardware
        arrays.carvable[at] = mode in (None, "mps", "mig")
        arrays.has_unmanaged_use[at] = gpu.has_unmanaged_use
        return GpuFigures(kind, price_cell, share_mib, whole_mib, gpu.mig_enabled, queue_mark)

    def _queue_mark(self, gpu: Gpu) -> int:
        """Return the GPU's `queue_mark`. If several queues share the GPU, the number is one that matches no queue."""
        if not gpu.queues or gpu.mode == "exclusive":
            return 0
        (queue, separate), *others = gpu.queues
        number = self.queue_number(queue)
        for other, other_separate in others:
            if other != queue:
                number = _SEVERAL_QUEUES
            separate |= other_separate
        self.has_separate |= separate
        return -number if separate else number
