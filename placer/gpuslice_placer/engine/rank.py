"""Ranking: of the places where one slot fits, which lowers its host's worth least."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpuslice_placer.engine import fit, mig
from gpuslice_placer.engine.cluster import Gpu, Host
from gpuslice_placer.engine.fit import Choice
from gpuslice_placer.engine.links import NVLINK, best_level, best_set, island_loss, positions
from gpuslice_placer.engine.need import Need
from gpuslice_placer.engine.prices import Prices
from gpuslice_placer.engine.records import Device
from gpuslice_placer.engine.table import CELLS, Array, Table, cell
from gpuslice_placer.engine.why import Why
from gpuslice_shared.fields import Mode

MOST_CACHED = 256
# Charges, in GPUs.
_NEW_MODE = 2.0  # turning MIG on, or starting an MPS daemon: more than any loss on a GPU that is in the mode already
_MIG_OFF = 0.25
_ISLANDS = 0.1
_OFF_NVLINK = 1000.0
_PER_LINK_RANK = 0.002


@dataclass
class _Costs:
    by_host: Array  # infinite where it does not fit
    sizes: Array  # by kind
    least: int
    since: int = 0  # the table's clock when they were last brought up to date


class Ranker:
    """Keeps each recent shape's costs, and scores again only the hosts that have changed since."""

    def __init__(self, table: Table, prices: Callable[[], Prices]) -> None:
        self.table, self._current = table, prices
        self._cache: OrderedDict[Need, _Costs] = OrderedDict()
        self._prices, self._layout = prices(), -1

    def choose(self, need: Need, within: Array | None = None) -> Choice | None:
        """In the weakest mode that fits anywhere. `within` marks the hosts to look at."""
        for mode in need.modes:
            costs = self.costs(need, mode, within)
            if len(costs) and costs[row := int(costs.argmin())] < np.inf:
                return self._on_host(self.table.hosts[row], need, mode, int(np.count_nonzero(costs < np.inf)))
        return None

    def fitting(self, need: Need) -> Array:
        """Marks the hosts where it fits."""
        return np.asarray(np.minimum.reduce([self.costs(need, mode) for mode in need.modes]) < np.inf)

    def costs(self, need: Need, mode: Mode, within: Array | None = None) -> Array:
        table = self.table
        table.sync()
        if (prices := self._current()) is not self._prices or self._layout != table.layout:
            self._prices, self._layout = prices, table.layout
            self._values = prices.values.ravel()
            self._usable = np.array([max(1, kind.usable_mib) for kind in table.kinds])
            self._cache.clear()
        shape = need.shape(mode)
        if (known := self._cache.get(shape)) is None:
            sizes = table.sizes(need)
            known = self._cache[shape] = _Costs(np.empty(len(table.hosts)), sizes, sizes.min())
            if len(self._cache) > MOST_CACHED:
                self._cache.popitem(last=False)
        self._cache.move_to_end(shape)
        if known.since < table.clock:
            self._update(known, shape, mode, np.flatnonzero(table.stamp > known.since))
            known.since = table.clock
        if need.hosts or need.labels:
            named = table.unnamed(need) == 0
            within = named if within is None else named & within
        return known.by_host if within is None else np.where(within, known.by_host, np.inf)

    def _update(self, known: _Costs, need: Need, mode: Mode, rows: Array) -> None:
        table, prices = self.table, self._prices
        known.by_host[rows] = np.inf
        roomy = (table.millicores[rows] >= need.millicores) & (table.memory_mib[rows] >= need.host_memory_mib)
        roomy &= table.open[rows]
        if need.gpus and mode == "exclusive":
            roomy &= table.idle[rows] >= need.gpus
        elif need.gpus and mode == "timeslice":
            roomy &= table.most_share_mib[rows] >= known.least
        if need.gpus > table.kind.shape[1] or not len(rows := rows[roomy]):
            return
        values, idle = self._values[table.cell[rows]], table.idle[rows]
        gpu = values.sum(1)
        lost, charge, taken = self._take(need, mode, rows, values, known.sizes) if need.gpus else (0.0, 0.0, 0)
        kind, count = table.kind[rows, 0], table.count[rows]
        millicores, memory = table.millicores[rows], table.memory_mib[rows]
        before = prices.worth(gpu, millicores, memory, idle, count, kind)
        after = prices.worth(
            gpu - lost, millicores - need.millicores, memory - need.host_memory_mib, idle - taken, count, kind
        )
        # Rounded, so that equal hosts tie exactly and the first wins.
        known.by_host[rows] = ((before - after) * prices.scale[kind] + charge).round(10)

    def _take(self, need: Need, mode: Mode, rows: Array, values: Array, sizes: Array) -> tuple[Array, Array, Array]:
        """For each host: the value that its cheapest GPUs lose, the charges, and how many of them were idle."""
        table, prices = self.table, self._prices
        kind, whole = table.kind[rows], table.whole_mib[rows]
        if mode in ("mps", "mig"):
            both = table.per_gpu(
                rows, table.carvable[rows], lambda gpu: self._cheapest(gpu, need, mode)[:2], (0.0, np.inf)
            )
            lost, charge = both[..., 0], both[..., 1]
        else:
            size = sizes[kind]
            left = (whole if mode == "exclusive" else table.share_mib[rows]) - size
            lost, share = values, np.ones(len(sizes))
            if mode == "timeslice":
                lost = values - self._values[kind * (CELLS + 1) + np.maximum(left, 0) * CELLS // self._usable[kind]]
                share = np.minimum(1, sizes / self._usable)
            charge = (prices.scarcity * prices.scale * share)[kind] + _MIG_OFF * table.mig_enabled[rows]
            charge[left < 0] = np.inf
        total, index = lost * prices.scale[kind] + charge, np.arange(len(rows))
        if need.gpus == 1:
            at = index, total.argmin(1)
            taken = whole[at] >= 0
            islands = _ISLANDS * taken * table.island_loss[rows] if table.linked and prices.packs else 0
            return lost[at], charge[at] + islands, taken
        at = index[:, None], np.argsort(total, 1)[:, : need.gpus]
        charges = charge[at].sum(1)
        if table.linked or need.link != "any":
            masks = np.packbits(total < np.inf, 1, bitorder="little")
            for i in np.flatnonzero(charges < np.inf).tolist():
                charges[i] += self._link_charge(table.hosts[rows[i]], int.from_bytes(masks[i], "little"), need, mode)
        return lost[at].sum(1), charges, (whole[at] >= 0).sum(1)

    def _link_charge(self, host: Host, free: int, need: Need, mode: Mode) -> float:
        level = best_level(host.topology, free, need.gpus, need.link)
        if level is None or mode != "exclusive":
            return np.inf if level is None else 0.0
        islands = _ISLANDS * island_loss(host.topology, free, need.gpus, need.link) if self._prices.packs else 0
        return _OFF_NVLINK * (level <= NVLINK) - _PER_LINK_RANK * level + islands

    def _cheapest(self, gpu: Gpu, need: Need, mode: Mode) -> tuple[float, float, Device | None]:
        """The value that the GPU loses to its best device, the charges, and that device."""
        devices = fit.offers(gpu, need, mode)
        if isinstance(devices, Why):
            return 0.0, np.inf, None
        prices, kind, device = self._prices, self.table.kind_of(gpu), devices[0]
        if mode == "mig":
            lost, device = min(((mig.loss(gpu, each), each) for each in devices), key=lambda option: option[0])
            charge = _NEW_MODE * (not gpu.mig_enabled and gpu.mode is None)
            if not prices.packs:
                lost, charge = 1 - gpu.free_mib / max(1, gpu.usable_mib) + lost / 100, 0
        else:
            values, free = prices.values[kind], gpu.free_mib
            lost = values[cell(free, gpu.usable_mib)] - values[cell(max(0, free - device.memory_mib), gpu.usable_mib)]
            charge = _MIG_OFF * gpu.mig_enabled + _NEW_MODE * (prices.packs and mode == "mps" and gpu.mode is None)
        share = min(1, device.memory_mib / max(1, gpu.usable_mib))
        return lost, charge + prices.scarcity[kind] * prices.scale[kind] * share, device

    def _on_host(self, host: Host, need: Need, mode: Mode, rivals: int) -> Choice:
        costs: dict[int, float] = {}
        devices: dict[int, Device] = {}
        alike: dict[int, tuple[float, Device | None]] = {}
        for gpu, signature in zip(host.gpus, self.table.signatures(host), strict=True) if need.gpus else ():
            if signature not in alike:
                lost, charge, device = self._cheapest(gpu, need, mode)
                alike[signature] = round(float(lost * self._prices.scale[self.table.kind_of(gpu)] + charge), 9), device
            if alike[signature][1]:
                costs[gpu.position] = alike[signature][0]
        chosen = _pick(host, need, mode, costs)
        for position in chosen:
            device = self._cheapest(host.gpus[position], need, mode)[2]
            assert device
            devices[position] = device
        return fit.choice(host, tuple(devices.values()), self._prices.name, rivals)


def _pick(host: Host, need: Need, mode: Mode, costs: dict[int, float]) -> list[int]:
    """Of the GPUs that offer a device, which to take. For whole GPUs the link comes before the cost."""
    if not need.gpus:
        return []
    topology = host.topology
    limit = sorted(costs.values())[need.gpus - 1]
    free = sum(1 << position for position in costs)
    cheap = sum(1 << position for position, cost in costs.items() if cost <= limit)
    level = best_level(topology, cheap, need.gpus, need.link)
    if level is None or (mode == "exclusive" and level != best_level(topology, free, need.gpus, need.link)):
        cheap = free
    elif mode != "exclusive" and need.link == "any" and min(costs.values()) < limit:
        return sorted(sorted(costs, key=costs.__getitem__)[: need.gpus])
    return positions(best_set(topology, cheap, need.gpus, need.link) or 0)
