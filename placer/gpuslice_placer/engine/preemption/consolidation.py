"""Consolidation: new placements for the grants that are moved, and the moves that would free whole GPUs."""

from typing import NamedTuple

from gpuslice_placer.engine.cluster.filters import share_a_gpu
from gpuslice_placer.engine.cluster.host import Gpu
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.model.demand import Demand, SlotDemand
from gpuslice_placer.engine.placement.capacity import room_for_each
from gpuslice_placer.engine.placement.exact_search import Budget, GangAssignment, Item, search
from gpuslice_placer.engine.placement.solver import PlacementSolver
from gpuslice_placer.engine.preemption.costs import Victim
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.reservation import Reservation, book_reservations
from gpuslice_placer.engine.queues.transaction import QuotaTransaction, amounts_of, exceeded_limit, place_within_limits

_PLACEMENT_BUDGET = 300  # Steps of the placement solver for one grant.
_JOINT_BUDGET = 60  # Steps of one joint search.
_MAX_JOINT_GRANTS = 4
_MAX_SHAPES_COUNTED = 64


class Defrag(NamedTuple):
    """A set of moves, and the GPUs that they would leave empty."""

    moves: list[tuple[GrantAccount, GangAssignment]]
    freed: list[Gpu]


def place_all(
    accounts: Accounts, solver: PlacementSolver, entries: list[GrantAccount], *, jointly: bool
) -> list[GangAssignment] | None:
    """Return a placement for every grant, within its limits, or None. Nothing stays allocated.

    The grants are placed one by one, the largest first. If that fails, those that bookings restrict most go first,
    since a borrower may have taken the only room that is open to them. With `jointly`, if that too fails for a few
    grants, an exact search over all of them follows.
    """
    if not _has_enough_in_total(accounts, entries):
        return None
    largest_first = sorted(entries, key=lambda entry: -accounts.min_charge(entry)[0])
    plans = _place_in_order(accounts, solver, largest_first)
    if 0 < len(plans) < len(entries) and accounts.booked:
        restricted_first = sorted(largest_first, key=lambda entry: -len(accounts.booked.closed_to(entry.grant)))
        if restricted_first != largest_first:
            plans = _place_in_order(accounts, solver, restricted_first)
    if len(plans) == len(entries):
        return [plans[entry] for entry in entries]
    # If even the first grant found no room, a joint search would find none for it either.
    # The exact search takes equal GPUs to be interchangeable, which they are not for a suspended grant.
    resumes = any(entry.demand.resumes for entry in entries)
    if jointly and plans and len(entries) <= _MAX_JOINT_GRANTS and not resumes:
        return _place_jointly(accounts, solver, entries)
    return None


def _place_in_order(
    accounts: Accounts, solver: PlacementSolver, entries: list[GrantAccount]
) -> dict[GrantAccount, GangAssignment]:
    """Return the placements of the grants before the first that finds no room."""
    plans = {}
    with QuotaTransaction(accounts) as transaction:
        for entry in entries:
            plan = place_within_limits(accounts, solver, entry, Budget(_PLACEMENT_BUDGET), soon=True)
            if not isinstance(plan, list) or (share_a_gpu(plan) and _runs_on_own_gpus(entry)):
                break
            transaction.start_grant(entry, plan)
            plans[entry] = plan
    return plans


def _has_enough_in_total(accounts: Accounts, entries: list[GrantAccount]) -> bool:
    """Whether the fleet has the idle GPUs, CPUs and host memory that the grants need. Most sets of moves fail this."""
    host_index = accounts.state.host_index
    host_index.sync()
    free = host_index.arrays
    gpus = millicores = memory_mib = 0
    for entry in entries:
        for need, count in entry.demand.counts.items():
            gpus += need.gpus * count if need.whole else 0
            if not need.resumes_on:  # A suspended slot has kept its CPUs and host memory.
                millicores += need.millicores * count
                memory_mib += need.host_memory_mib * count
    return bool(gpus <= free.idle.sum() and millicores <= free.millicores.sum() and memory_mib <= free.memory_mib.sum())


def _place_jointly(
    accounts: Accounts, solver: PlacementSolver, entries: list[GrantAccount]
) -> list[GangAssignment] | None:
    """Search for all the grants' places at once, outside every booking that is in use or closed to any of them."""
    booked = accounts.booked
    closed = [window for entry in entries for window in booked.closed_to(entry.grant)]
    with booked.outside([*closed, *booked.current]) as only:
        return _search_jointly(accounts, solver, entries, only)


def _search_jointly(
    accounts: Accounts, solver: PlacementSolver, entries: list[GrantAccount], only: Array | None
) -> list[GangAssignment] | None:
    least = {need: 0 for entry in entries for need in entry.demand.counts}
    hosts = solver.hosts_for(list(least), only)
    preferred = tuple(entry.demand.on_own_gpus for entry in entries)
    required = tuple(entry.demand.on_own_gpus if _runs_on_own_gpus(entry) else entry.demand for entry in entries)

    def search_jointly(demands: tuple[Demand, ...]) -> list[GangAssignment | None] | None:
        items = [Item(demand, 1, least) for demand in demands]
        return search(accounts.state.host_index, items, hosts, len(items) - 1, Budget(_JOINT_BUDGET))

    # Most sets of victims fit nowhere, so the preference for different GPUs is tried only for one that fits.
    joint = search_jointly(required)
    if not joint:
        return None
    if preferred != required:
        joint = search_jointly(preferred) or joint
    with QuotaTransaction(accounts) as transaction:
        for entry, found in zip(entries, joint, strict=True):
            if not found or exceeded_limit(entry, amounts_of(accounts, found), soon=True):
                return None
            transaction.charge(entry, amounts_of(accounts, found))
    return [plan for plan in joint if plan]


def _runs_on_own_gpus(entry: GrantAccount) -> bool:
    """Whether the grant's members run on different GPUs. A gang may depend on that, so a move must keep it so."""
    return bool(entry.grant.slots) and not share_a_gpu(entry.grant.slots)


class Vacancies:
    """Counts of how many slots of each shape fit in the free capacity. They rule out most sets of moves cheaply."""

    def __init__(self, accounts: Accounts, incoming: GrantAccount, shapes: set[SlotDemand]) -> None:
        self._host_index = accounts.state.host_index
        self._by_host: dict[SlotDemand, list[int]] = {}
        if len(shapes) <= _MAX_SHAPES_COUNTED:  # With more, counting costs more than it saves.
            counted = list(shapes)
            rooms = room_for_each(self._host_index, counted)
            self._by_host = {shape: room.tolist() for shape, room in zip(counted, rooms, strict=True)}
        self._total = {shape: sum(counts) for shape, counts in self._by_host.items()}
        wants_any_whole_gpus = all(need.whole and need.link == "any" for need in incoming.demand.counts)
        self._gpus_are_interchangeable = wants_any_whole_gpus and not self._host_index.mixed

    def has_room(self, shape: SlotDemand, count: int) -> bool:
        """Whether so many slots of the shape fit. A shape that was not counted is taken to fit."""
        return self._total.get(shape, count) >= count

    def might_hold(self, entries: list[GrantAccount]) -> bool:
        """Whether the free capacity might hold all these grants. Each shape is tested by itself."""
        needed: dict[SlotDemand, int] = {}
        hosts = set()
        for entry in entries:
            hosts.add(entry.grant.slots[0].host)
            for shape, count in entry.demand.shapes.items():
                needed[shape] = needed.get(shape, 0) + count
        # If any GPU of a host suits the incoming grant, moving whole GPUs within that host gains nothing.
        own_row = None
        if self._gpus_are_interchangeable and len(hosts) == 1:
            own_row = self._host_index.rows[hosts.pop()]
        for shape, count in needed.items():
            if shape not in self._total:
                continue
            available = self._total[shape]
            if own_row is not None and shape.whole:
                available -= self._by_host[shape][own_row]
            if count > available:
                return False
        return True


def defrag(
    accounts: Accounts, solver: PlacementSolver, movable: list[Victim], reservations: list[Reservation]
) -> Defrag:
    """Plan moves that empty shared GPUs, the cheapest first, into GPUs that stay in use. No grant moves twice."""
    on_gpu: dict[Gpu, list[Victim]] = {}
    for victim in movable:
        for charge_by_gpu in accounts.places(victim.entry).values():
            for gpu in charge_by_gpu:
                on_gpu.setdefault(gpu, []).append(victim)
    moves: dict[GrantAccount, GangAssignment] = {}
    with QuotaTransaction(accounts) as transaction:
        transaction.look_ahead()
        book_reservations(transaction, accounts.state, reservations)
        gpus = [gpu for host in accounts.state.hosts.values() for gpu in host.gpus]
        used = [gpu for gpu in gpus if gpu.devices]
        idle = [gpu for gpu in gpus if not gpu.devices]
        sources = [gpu for gpu in on_gpu if _might_empty(accounts, gpu, on_gpu[gpu])]
        sources.sort(key=lambda gpu: -sum(victim.cost for victim in on_gpu[gpu]))  # The costliest to empty is first.
        for gpu in sources + idle:  # Nothing may move onto a GPU that is empty, or is to be emptied.
            transaction.block_gpu(gpu)
        while sources:
            gpu = sources.pop()
            entries = [victim.entry for victim in on_gpu[gpu] if victim.entry not in moves]
            plans = _place_elsewhere(accounts, solver, entries)
            if plans is None and sources:
                # Give up on emptying the costliest GPU, if it can take these grants in.
                transaction.unblock_gpu(sources[0])
                plans = _place_elsewhere(accounts, solver, entries)
                if plans is None:
                    transaction.block_gpu(sources[0])
                else:
                    del sources[0]
            if plans is None:
                transaction.unblock_gpu(gpu)  # It stays in use, and so may take others in.
                continue
            for entry in entries:
                transaction.evict_grant(entry)
            for entry, plan in zip(entries, plans, strict=True):
                transaction.start_grant(entry, plan)
                moves[entry] = plan
        return Defrag(list(moves.items()), [gpu for gpu in used if not gpu.devices])


def _might_empty(accounts: Accounts, gpu: Gpu, victims: list[Victim]) -> bool:
    """Whether moving these victims would turn a shared GPU into one that can be granted whole."""
    movable = sum(accounts.places(victim.entry)[gpu.host.name][gpu] for victim in victims)
    return (
        movable == sum(map(gpu.charge, gpu.devices))
        and gpu.mode != "exclusive"
        and not (gpu.pin or gpu.found or gpu.outside_compute)
    )


def _place_elsewhere(
    accounts: Accounts, solver: PlacementSolver, entries: list[GrantAccount]
) -> list[GangAssignment] | None:
    with QuotaTransaction(accounts) as transaction:
        for entry in entries:
            transaction.evict_grant(entry)
        return place_all(accounts, solver, entries, jointly=True)
