"""The guarantee of a quota: which work is inside its quota, and which is borrowing.

One test serves both sides of a reclaim. So a grant that has reclaimed its quota is not borrowing afterwards, and its
victims cannot take the room back by the same rule. Fair shares play no part here.
"""

from collections.abc import Sequence

import numpy as np

from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.fair_share import below_common_ancestor
from gpuslice_placer.engine.queues.table import QueueTable
from gpuslice_placer.engine.queues.tree import Queue


def is_inside_quota(queue: Queue, amounts: Sequence[int], use: Sequence[int]) -> bool:
    """Whether work with this charge is inside the queue's quota. `use` is the queue's, and includes the work.

    The queue must be within its quota for each model that the work uses. It must be within its total quota too, unless
    one model's quota covers all of the work. A quota of 0 guarantees nothing, not even to work without GPUs.
    """
    models = [scope for scope in queue.model_quotas if amounts[scope]]
    if any(use[scope] > queue.quota[scope] for scope in models):
        return False
    if any(amounts[scope] == amounts[0] for scope in models):
        return True
    return queue.quota[0] > 0 and use[0] <= queue.quota[0]


def use_of(queue: Queue) -> list[int]:
    """Return the queue's use in each scope."""
    return [counter.use for counter in queue.total]


def is_borrowing(entry: GrantAccount, queues: Sequence[Queue]) -> bool:
    """Whether a running grant is outside the quota of each of these queues, which are on its path."""
    return not any(is_inside_quota(queue, entry.use, use_of(queue)) for queue in queues)


def is_guaranteed(leaf: Queue, amounts: Sequence[int], against: Queue) -> bool:
    """Whether a quota entitles new work in `leaf` to this charge, against borrowers in the leaf `against`.

    The quota that counts is that of the queue just below the two leaves' common ancestor. A quota further down counts
    too if the quotas above it cover their children's, so that a sibling's borrowing does not void the guarantee.
    """
    guaranteed = False
    for queue in below_common_ancestor(leaf, against):
        use_after = [counter.use + amounts[counter.scope] for counter in queue.total]
        guaranteed = (guaranteed and queue.covers_children) or is_inside_quota(queue, amounts, use_after)
    return guaranteed


def passes_reservation_of(entry: GrantAccount, other: GrantAccount, amounts: Sequence[int] | None = None) -> bool:
    """Whether `entry` is pending inside its quota, while the pending grant `other` would borrow from its queue.

    Nothing is reserved for `other` against `entry` then, even if it is ahead in fair order. If it ran, `entry` could
    reclaim from it. `amounts` is the charge of `entry`, by default the least that it can be.
    """
    amounts = amounts or (entry.nominated if entry.grant.promised else entry.requested)
    return (
        entry.grant.in_line
        and is_guaranteed(entry.leaf, amounts, other.leaf)
        and not is_guaranteed(other.leaf, other.requested, entry.leaf)
    )


def unused_quota(queue: Queue) -> int:
    """Return an upper bound on the charge of new work that is inside the queue's quota. It is negative if none is."""
    scopes = [scope for scope in (0, *queue.model_quotas) if queue.quota[scope]]
    return max([queue.quota[scope] - queue.total[scope].use for scope in scopes], default=-1)


def may_be_inside_quota(entry: GrantAccount) -> bool:
    """Whether a pending grant might be inside the quota of its queue or of an ancestor. The test is optimistic."""
    return any(entry.requested[0] <= unused_quota(queue) for queue in entry.leaf.path)


def unused_quota_by_queue(table: QueueTable) -> Array:
    """Return, by `Queue.index`, an upper bound on the `unused_quota` of each queue and of its ancestors."""
    table.sync()
    own = np.where(table.quota > 0, table.quota - table.use, -1).max(0)
    return np.asarray(np.where(table.ancestors >= 0, own.take(table.ancestors), -1).max(0))


def borrowers_by_queue(table: QueueTable) -> Array:
    """Mark, by `Queue.index`, the queues whose work may be borrowing. It marks too many, never too few."""
    table.sync()
    return np.asarray((table.use > table.quota).any(0) | (table.quota[0] == 0))
