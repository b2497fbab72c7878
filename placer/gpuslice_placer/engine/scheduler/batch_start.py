"""Joint placement of requests that arrive together. They pack better so, but none passes another in fair order."""

import numpy as np

from gpuslice_placer.engine.admission.fair_order import in_fair_order
from gpuslice_placer.engine.cluster.host_bits import EVERY_HOST
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.placement.batch import Batcher
from gpuslice_placer.engine.placement.exact_search import GangAssignment
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.booking_windows import gpus_by_host
from gpuslice_placer.engine.queues.capacity import SLACK
from gpuslice_placer.engine.queues.reservation import book_reservations, nominations
from gpuslice_placer.engine.queues.transaction import QuotaTransaction, amounts_of, exceeded_limit
from gpuslice_placer.engine.scheduler.scheduler import Scheduler


def start_together(scheduler: Scheduler, grant_ids: list[str], now: float) -> None:
    """Start as many of these pending grants as one joint placement can. The next cycle tries the rest one by one."""
    scheduler.sync()
    accounts, admission, pending = scheduler.accounts, scheduler.admission, scheduler.pending
    entries = [accounts.entries[grant_id] for grant_id in grant_ids]
    booked = accounts.booked
    # Owners go to their booked room, which `serve_owners` sees to.
    entries = [entry for entry in entries if not (entry.planned or (booked and booked.usable_by(entry.grant, now)))]
    if not entries:
        return
    batch = np.zeros(len(pending.alive), bool)
    batch[[pending.rows[entry.grant.id] for entry in entries]] = True
    order = _in_fair_order(scheduler, entries, batch, now)
    reservations = nominations(accounts.state, now, accounts.state.nominations, entries[0].grant)
    reservations += admission.reservations(EVERY_HOST, now, among=~batch)
    reservations += scheduler.future.reservations
    # The batch is placed jointly, so what is held against any of its grants is held against all.
    reservations += next((held for entry in entries if (held := scheduler.future.held_for_max(entry.grant))), [])
    with QuotaTransaction(accounts) as transaction:
        book_reservations(transaction, accounts.state, reservations)
        _block_booked_gpus(scheduler, transaction, order)
        plans = _place_jointly(scheduler, order) if order else []
    for entry, plan in zip(order, plans, strict=False):
        accounts.state.steps.take()
        if not plan or booked.in_the_way(entry.grant, plan):
            continue
        amounts = amounts_of(accounts, plan)
        if not exceeded_limit(entry, amounts) and not admission.reserved_quota.check(entry, amounts, now):
            scheduler.start(entry, plan)


def _block_booked_gpus(scheduler: Scheduler, transaction: QuotaTransaction, order: list[GrantAccount]) -> None:
    """Block the GPUs of the bookings that have begun, or are closed to any of the grants. The cycle fills those."""
    booked, hosts = scheduler.booked, scheduler.state.hosts
    if not booked:
        return
    unlike = {(entry.booking_terms, entry.max_hold): entry.grant for entry in order}
    closed = [window for grant in unlike.values() for window in booked.closed_to(grant)]
    for name, uuids in gpus_by_host([*closed, *booked.current]).items():
        for gpu in hosts[name].gpus if name in hosts else ():
            if gpu.uuid in uuids:
                transaction.block_gpu(gpu)


def _place_jointly(scheduler: Scheduler, order: list[GrantAccount]) -> list[GangAssignment | None]:
    """Return placements for the grants in `order`, or for a leading part of them. None stands for no room."""
    batcher = Batcher(scheduler.admission.solver)
    demands = [entry.demand for entry in order]
    if not _order_matters(scheduler, order):
        return batcher.place_many(demands, [entry.grant.request.priority for entry in order])
    # Only a prefix may start. Try the longest that the free capacity could hold, and then, once more, the part of it
    # before the first grant that found no room.
    running_totals = np.cumsum([entry.requested[0] for entry in order])
    count = max(1, int(np.searchsorted(running_totals, scheduler.accounts.capacity.free + SLACK, "right")))
    for _ in range(2):
        plans = batcher.place_many(demands[:count], [0] * count)
        if all(plans):
            return plans
        count = plans.index(None)
        if not count:
            break
    return plans[:count]


def _order_matters(scheduler: Scheduler, order: list[GrantAccount]) -> bool:
    """Whether fair order, rather than the best packing, must decide which grants are left out.

    It must if the grants are of several queues, or if one that is left out could reserve capacity or preempt others.
    """
    requests = [entry.grant.request for entry in order]
    could_reserve_or_preempt = any(request.wait for request in requests) and (
        scheduler.accounts.timed_grants > 0
        or scheduler.preemptor.candidates.sync()
        or any(entry.grant.request.time_limit or entry.grant.may_borrow for entry in order)
    )
    return could_reserve_or_preempt or len({entry.leaf for entry in order}) > 1


def _in_fair_order(scheduler: Scheduler, entries: list[GrantAccount], batch: Array, now: float) -> list[GrantAccount]:
    """Return the grants in the order in which they would start if all fitted, less those that a limit would block."""
    pending = scheduler.pending
    one_queue_and_user = len({(entry.leaf, entry.grant.user) for entry in entries}) == 1
    if one_queue_and_user and not any(entry.limits for entry in entries):
        allowed = [entry for entry in entries if pending.allowed[pending.rows[entry.grant.id]]]
        return sorted(allowed, key=lambda entry: -entry.grant.request.priority)
    # Each start changes its queue's usage and its user's turn, and so who is next. Simulate both, and roll back.
    order = []
    with QuotaTransaction(scheduler.accounts) as transaction, pending.checkpoint():
        for entry in in_fair_order(scheduler.admission, batch & pending.allowed, now):
            if not exceeded_limit(entry, entry.requested):
                transaction.charge(entry, entry.requested)
                scheduler.take_turn(entry)
                order.append(entry)
    return order
