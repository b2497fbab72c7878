"""The test, in arrays, of which suspended grants a search for victims might help now.

A suspended grant needs its own GPU, so one's failed search says nothing of another's. Without this test, each of them
would need a search at every event. The test errs towards searching, with one exception. It takes the time of a copy,
and whether one is possible, from the last search, so a change in those can delay a search by ten such times.
"""

from math import inf

import numpy as np

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.preemption import wide_work
from gpuslice_placer.engine.preemption.candidates import CandidateIndex
from gpuslice_placer.engine.preemption.worth import earliest_worth_it
from gpuslice_placer.engine.queues.capacity import SLACK
from gpuslice_placer.engine.queues.guarantee import borrowers_by_queue, unused_quota_by_queue


def search_times(admission: Admission, candidates: CandidateIndex, rows: Array, may_move: Array, now: float) -> Array:
    """Return the earliest time at which a search may help, for each of these suspended rows of the `PendingIndex`.

    The times hold until the next event. `may_move` marks the rows for which other work might be moved.
    """
    accounts, pending = admission.accounts, admission.pending
    admission.fair_share.update(now)
    table = accounts.table
    gpus = pending.own_gpu.take(rows)
    # The arrays below have one element for each pair of a suspended grant and a candidate on its GPU.
    positions, holders = candidates.holders.on(gpus)
    waiters = rows.take(positions)
    queue, own_queue = candidates.queue.take(holders), pending.queue.take(waiters)
    priority = pending.priority.take(waiters)

    is_own = queue == own_queue
    borrowing = borrowers_by_queue(table).take(queue)
    above_share = (table.use > table.share + SLACK).any(0).take(queue)
    reclaimable = (borrowing | above_share) & ~is_own
    # Lower priorities in its own queue, wherever they run, may bring a grant inside its quota.
    for_quota = pending.charge.take(waiters) <= unused_quota_by_queue(table).take(own_queue)
    for_quota |= priority > candidates.lowest_priorities(candidates.alive).take(own_queue)
    reclaimable &= for_quota | above_share
    reclaimable[reclaimable] = ~wide_work.is_spared(candidates, table, holders[reclaimable])
    at_once = (is_own & (candidates.priority.take(holders) < priority)) | (reclaimable & for_quota)
    once_worth_it = (reclaimable & above_share) | (candidates.movable.take(holders) & may_move.take(waiters))

    due = earliest_worth_it(candidates, holders, pending.since.take(waiters), pending.charge.take(waiters), now)
    times = np.full(len(rows), inf)
    np.minimum.at(times, positions, np.where(at_once, now, np.where(once_worth_it, due, inf)))

    # Two kinds of grant need a search whoever is on their GPU. For one that a limit holds back, victims on other GPUs
    # may free that limit. One whose GPU has leaving work may be nominated without victims.
    leaving = [pending.gpu_numbers[device.gpu] for slot in accounts.ending_slots() for device in slot.devices]
    times[~pending.within_limits().take(rows) | (gpus[:, None] == leaving).any(1)] = now
    if admission.future.protected_services:  # Their replicas may take any job.
        times[pending.replica.take(rows)] = now
    return times
