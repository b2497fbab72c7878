"""The quota that a suspended grant reserves once it has been passed over for its GPU.

While its GPU is busy, later work of its own queue may start on other GPUs and fill the quota. The grant would then
borrow, so other queues' requests inside their quotas get its GPU first, and that could go on for ever. So once this has
happened to a starving grant, its queue's later requests must leave room for it in the quota. It is not done sooner,
because it keeps the queue from borrowing.
"""

import numpy as np

from gpuslice_placer.engine.admission.own_gpu import is_on_gpu
from gpuslice_placer.engine.admission.pending import PendingIndex
from gpuslice_placer.engine.admission.starvation import is_starving
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.fair_share import below_common_ancestor
from gpuslice_placer.engine.queues.tree import Queue


def passed_over(leaf: Queue, accounts: Accounts, pending: PendingIndex, starving: Array) -> list[GrantAccount]:
    """Return those of the queue's starving suspended grants, which `starving` marks, that reserve quota."""
    rows = np.flatnonzero(starving & (pending.queue == leaf.index) & (pending.charge <= leaf.quota[0]))
    entries = (pending.entries[row] for row in rows.tolist())
    return [entry for entry in entries if _was_passed_over(entry, accounts) and _fits_beside_earlier(entry, accounts)]


def is_later(entry: GrantAccount, suspended: GrantAccount) -> bool:
    """Whether a grant of the suspended one's queue has a lower priority, or the same and a later request."""
    mine, theirs = entry.grant, suspended.grant
    return (-mine.request.priority, mine.number) > (-theirs.request.priority, theirs.number)


def _was_passed_over(entry: GrantAccount, accounts: Accounts) -> bool:
    """Whether another queue's work got the grant's GPU while it starved, though that queue's priority is no higher."""
    state, grant = accounts.state, entry.grant
    uuid = entry.demand.members[0].need.resumes_on
    for slot in state.hosts[grant.slots[0].host].slots.values():
        holder = accounts.entries.get(state.owners.get(slot.id, "")) if is_on_gpu(slot, uuid) else None
        if holder is None or holder.leaf is entry.leaf:
            continue
        own_side = below_common_ancestor(entry.leaf, holder.leaf)[-1]
        other_side = below_common_ancestor(holder.leaf, entry.leaf)[-1]
        waited = holder.grant.runs_since(np.inf) - grant.waits_since  # It is infinite while the holder prepares.
        if other_side.spec.priority <= own_side.spec.priority and is_starving(waited, accounts.config):
            return True
    return False


def _fits_beside_earlier(entry: GrantAccount, accounts: Accounts) -> bool:
    """Whether the grant would be inside its quota but for later work. Otherwise holding that back would not help."""
    placed = (accounts.entries[grant_id] for grant_id in set(accounts.state.owners.values()))
    later = sum(other.use[0] for other in placed if other.leaf is entry.leaf and is_later(other, entry))
    return entry.leaf.total[0].use - later + entry.requested[0] <= entry.leaf.quota[0]
