"""The rule by which a suspended grant spares *wide* work, which is work with more than one GPU.

Say a queue is over its quota only because small jobs started after a wide one. A pending request would reclaim one of
those small jobs, which loses less. A suspended grant cannot choose, since it needs its own GPU. So if the wide job has
that GPU, the grant waits. Otherwise any small job of a queue could bring about the stop of its largest and oldest one.

That wait has no time limit, as behind any work inside its quota. But it is for that one job, whose successors get the
GPU only by fair order.
"""

import numpy as np

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.model.demand import BILLION
from gpuslice_placer.engine.preemption.candidates import CandidateIndex
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.fair_share import below_common_ancestor
from gpuslice_placer.engine.queues.guarantee import is_borrowing
from gpuslice_placer.engine.queues.table import QueueTable


def is_spared(candidates: CandidateIndex, table: QueueTable, rows: Array) -> Array:
    """Mark those of the rows whose grants are wide, and would be inside their quotas but for newer work."""
    table.sync()
    spared: Array = candidates.size.take(rows) > BILLION
    if spared.any():
        wide, positions = np.unique(rows[spared], return_inverse=True)
        queue = candidates.queue.take(wide)
        use_without_newer = table.use[0].take(queue) - candidates.charge_started_after(wide)
        within_total = use_without_newer <= table.quota[0].take(queue)
        within_models_and_pools = ((table.use[1:] <= table.quota[1:]) | (table.quota[1:] == 0)).all(0).take(queue)
        spared[spared] = (within_total & within_models_and_pools).take(positions)
    return spared


def spared_by(incoming: GrantAccount, admission: Admission, candidates: CandidateIndex) -> list[GrantAccount]:
    """Return the candidates on the waiting grant's own GPU that it spares. There are none unless it is suspended."""
    if not incoming.grant.suspension:
        return []
    pending = admission.pending
    _, rows = candidates.holders.on(pending.own_gpu[[pending.rows[incoming.grant.id]]])
    return [candidates.entries[row] for row in rows[is_spared(candidates, admission.accounts.table, rows)].tolist()]


def describe(incoming: GrantAccount, admission: Admission, candidates: CandidateIndex) -> str | None:
    """Return the sentence that names the borrowing work which a suspended grant spares, if there is any."""
    if not incoming.grant.suspension or incoming.grant.promised:
        return None
    candidates.sync()
    for entry in spared_by(incoming, admission, candidates):
        if entry.leaf is not incoming.leaf and is_borrowing(entry, below_common_ancestor(entry.leaf, incoming.leaf)):
            return (
                f"It does not reclaim from {entry.grant.name}, which has several GPUs and would be inside its quota "
                f"but for newer work in queue {entry.leaf.name}."
            )
    return None
