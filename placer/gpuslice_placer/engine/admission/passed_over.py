"""The quota that a suspended grant reserves once it has been passed over for its GPU.

A grant is *passed over* if its GPU goes to another queue's work while it is starving. While its GPU is busy, later work
may start on other GPUs and fill its quota. The grant would then borrow, so other queues' requests inside their quotas
get its GPU first, and that could go on for ever. So once this has happened, that later work must leave room for it in
the quota. It is not done sooner, because it keeps the queue from borrowing.

The quota is that of the queue which stands for the grant in fair order against the work that passed it: its own queue,
or the ancestor just below the two queues' common one. Nothing is stored, since the work on the GPU shows what happened.
The reservation thus ends with the resume, and later work may then make the grant a borrower again.
"""

from collections.abc import Sequence

import numpy as np

from gpuslice_placer.engine.admission.own_gpu import is_on_gpu
from gpuslice_placer.engine.admission.pending import PendingIndex
from gpuslice_placer.engine.admission.starvation import is_starving
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.fair_share import below_common_ancestor
from gpuslice_placer.engine.queues.guarantee import is_borrowing, is_guaranteed
from gpuslice_placer.engine.queues.tree import Queue


def passed_over(queue: Queue, accounts: Accounts, pending: PendingIndex, starving: Array) -> list[GrantAccount]:
    """Return those of the starving suspended grants, which `starving` marks, that reserve room in the queue's quota."""
    rows = np.flatnonzero(starving & (pending.charge <= queue.quota[0]))
    accounts.table.sync()
    ancestors = accounts.table.ancestors[len(queue.path) - 1].take(pending.queue.take(rows))
    entries = (pending.entries[row] for row in rows.compress(ancestors == queue.index).tolist())
    found = [entry for entry in entries if _was_passed_over(entry, queue, accounts)]
    if not any(_excess(entry, queue) > 0 for entry in found):
        return found
    # This is the only pass over the placed grants. It is needed only until later work has left the room.
    placed = (accounts.entries[grant_id] for grant_id in set(accounts.state.owners.values()))
    placed_in_queue = [other for other in placed if queue in other.leaf.path]
    return [entry for entry in found if _later_work_covers(_excess(entry, queue), placed_in_queue, entry)]


def must_leave_room(entry: GrantAccount, amounts: Sequence[int], suspended: GrantAccount) -> bool:
    """Whether a request with this charge yields to a `passed_over` grant. It keeps its own queue's guarantee."""
    return _is_later(entry, suspended) and not is_guaranteed(entry.leaf, amounts, suspended.leaf)


def _is_later(entry: GrantAccount, suspended: GrantAccount) -> bool:
    """Whether a grant has a lower priority than the suspended one, or the same and a later request.

    Between two queues, the priorities are those of the queues.
    """
    mine, theirs = entry.grant.request.priority, suspended.grant.request.priority
    if entry.leaf is not suspended.leaf:
        mine, theirs = (queue.spec.priority for queue in _rivals(entry, suspended))
    return (-mine, entry.grant.number) > (-theirs, suspended.grant.number)


def _rivals(one: GrantAccount, other: GrantAccount) -> tuple[Queue, Queue]:
    """Return the queues that stand for two grants of different queues in fair order."""
    return below_common_ancestor(one.leaf, other.leaf)[-1], below_common_ancestor(other.leaf, one.leaf)[-1]


def _was_passed_over(entry: GrantAccount, queue: Queue, accounts: Accounts) -> bool:
    """Whether a rival of the queue got the grant's GPU while it starved, though that rival's priority is no higher."""
    state, grant = accounts.state, entry.grant
    uuid = entry.demand.members[0].need.resumes_on
    for slot in state.hosts[grant.slots[0].host].slots.values():
        holder = accounts.entries.get(state.owners.get(slot.id, "")) if is_on_gpu(slot, uuid) else None
        if holder is None or holder.leaf is entry.leaf:
            continue
        own_side, other_side = _rivals(entry, holder)
        waited = holder.grant.runs_since(np.inf) - grant.waits_since  # It is infinite while the holder prepares.
        is_rival = own_side is queue and other_side.spec.priority <= queue.spec.priority
        if is_rival and is_starving(waited, accounts.config):
            return True
    return False


def _excess(entry: GrantAccount, queue: Queue) -> int:
    """Return by how much the suspended grant would take the queue over its total quota."""
    return queue.total[0].use + entry.requested[0] - queue.quota[0]


def _later_work_covers(excess: int, placed: list[GrantAccount], suspended: GrantAccount) -> bool:
    """Whether the placed work that would yield to the grant uses that much. If not, holding it back would not help."""
    for other in placed:
        if excess <= 0:
            break
        if _is_later(other, suspended) and is_borrowing(other, below_common_ancestor(other.leaf, suspended.leaf)):
            excess -= other.use[0]
    return excess <= 0
