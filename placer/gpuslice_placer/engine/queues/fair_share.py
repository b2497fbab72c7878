"""Fair share, and the order among queues that follows from it."""

import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from math import inf
from typing import NamedTuple

from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.capacity import SLACK
from gpuslice_placer.engine.queues.future import FutureReservations
from gpuslice_placer.engine.queues.tree import Queue, QuotaScope

# A pending grant's standing in a queue: whether the queue, with that grant started, would be within its quota, within
# its fair share, or above both. The lower standing goes first.
WITHIN_QUOTA, WITHIN_SHARE, ABOVE_SHARE = range(3)


class Rank(NamedTuple):
    """The sort key of sibling queues, each with its first pending grant. The least goes first."""

    standing: int
    minus_priority: int  # Of the queue.
    share_used: float  # The queue's use as a fraction of its fair share.
    created_at: float  # Of the grant.
    number: int


def divide(
    total: int, queues: list[Queue], scope: int, caps: dict[Queue, int], weights: dict[Queue, int]
) -> dict[Queue, int]:
    """Divide `total` among sibling queues, giving none more than its cap, and return their fair shares.

    Each queue first gets its quota. The surplus goes to the highest priority first, and within a priority by weight.
    What a queue cannot take goes to the others.
    """
    shares = {queue: min(queue.quota[scope], caps[queue]) for queue in queues}
    surplus = max(0, total - sum(shares.values()))
    unsatisfied = [queue for queue in queues if caps[queue] > shares[queue] and weights[queue]]
    # Within a priority, the queues that reach their caps soonest come first, so that one pass hands on what they leave.
    unsatisfied.sort(key=lambda queue: (-queue.spec.priority, (caps[queue] - shares[queue]) / weights[queue]))
    for _, group in groupby(unsatisfied, lambda queue: queue.spec.priority):
        equals = list(group)
        weight_left = sum(weights[queue] for queue in equals)
        for queue in equals:
            given = min(caps[queue] - shares[queue], surplus * weights[queue] // weight_left)
            shares[queue] += given
            surplus -= given
            weight_left -= weights[queue]
    return shares


class FairShare:
    """Computes each queue's fair share."""

    def __init__(self, accounts: Accounts, future: FutureReservations) -> None:
        self._accounts = accounts
        self._future = future
        self._shares_key: object = None  # The inputs, but for the accounts, of the last division.
        self._weights_key: object = None  # The same for the weights.
        self._weights: dict[Queue, int] = {}
        self._accounts_version = -1
        self._caps: list[dict[Queue, int]] = [{} for _ in accounts.tree.scopes]  # Those of the last division, by scope.

    def update(self, now: float) -> None:
        """Bring each queue's `share`, and the `QueueTable`, up to date.

        If only accounts have changed, a share is divided again only where a cap has changed. A start mostly changes
        none, since it turns demand into as much use.
        """
        accounts, tree, table = self._accounts, self._accounts.tree, self._accounts.table
        accounts.capacity.sync()
        table.sync()
        capacity = tuple(accounts.capacity.total)
        shares_key = self._future.version, capacity, len(tree.nodes)
        all_stale = shares_key != self._shares_key
        if not all_stale and accounts.version == self._accounts_version:
            return
        self._shares_key = shares_key
        self._accounts_version = accounts.version
        # Weights are renewed only when work comes or goes, so that the mere passing of time evicts nothing.
        workload = accounts.workload_version if accounts.usage_history.half_life else None
        if (workload, len(tree.nodes)) != self._weights_key:
            self._weights_key = workload, len(tree.nodes)
            self._weights = self._effective_weights(_parents_first(tree.root), capacity[0], now)
            all_stale = True
        stale = table.take_changed()
        if all_stale:
            stale = set(tree.nodes[1:])
            self._caps = [{} for _ in tree.scopes]
        # Scope 0 comes last, because a queue's share of its pool caps its share of all GPUs.
        for scope in reversed(range(len(tree.scopes))):
            table.set_share(tree.root, scope, capacity[scope])
            changed = self._divide_again(self._renew_caps(stale, scope), scope)
            if tree.scopes[scope].pool:
                stale.update(each for queue in changed for each in queue.path)

    def _renew_caps(self, stale: set[Queue], scope: int) -> set[Queue]:
        """Work out the caps of these queues, children first. Return the parents of those whose caps have changed."""
        caps = self._caps[scope]
        parents = set()
        for queue in sorted(stale, key=lambda queue: -queue.index):
            cap = self._cap(queue, scope, caps)
            if cap != caps.get(queue) and queue.parent:
                caps[queue] = cap
                parents.add(queue.parent)
        return parents

    def _divide_again(self, parents: set[Queue], scope: int) -> list[Queue]:
        """Divide these queues' shares, and any share below that changes. Return the queues whose shares changed."""
        changed = []
        due = sorted(parent.index for parent in parents)  # A heap, in which a parent comes before its children.
        while due:
            parent = self._accounts.tree.nodes[heapq.heappop(due)]
            shares = divide(parent.share[scope], parent.children, scope, self._caps[scope], self._weights)
            for queue, share in shares.items():
                if share != queue.share[scope]:
                    self._accounts.table.set_share(queue, scope, share)
                    changed.append(queue)
                    if queue.children and queue not in parents:
                        heapq.heappush(due, queue.index)
        return changed

    @contextmanager
    def checkpoint(self) -> Iterator[None]:
        """Restore the queues' weights on exit, and have the shares divided again."""
        saved = self._weights_key, self._weights
        yield
        self._weights_key, self._weights = saved
        self._shares_key = None

    def saved_weights(self) -> dict[tuple[str, int], int]:
        """Return the weights that past use has lowered, by each queue's name and depth. It is empty if none hold."""
        accounts = self._accounts
        if self._weights_key != (accounts.workload_version, len(self._weights)):
            return {}
        return {(queue.name, len(queue.path)): weight for queue, weight in self._weights.items()}

    def restore_weights(self, saved: dict[tuple[str, int], int]) -> None:
        """Use the weights of another engine with the same queues and grants, until work comes or goes."""
        self._shares_key = None
        if saved:
            queues = _parents_first(self._accounts.tree.root)
            self._weights = {queue: saved.get((queue.name, len(queue.path)), queue.weight) for queue in queues}
            self._weights_key = self._accounts.workload_version, len(queues)

    def _cap(self, queue: Queue, scope: int, caps: dict[Queue, int]) -> int:
        """Return the most that the queue could use now: its demand, less what its limits would not admit.

        `caps` must hold its children's caps already.
        """
        counter = queue.total[scope]
        unmeetable = queue.guaranteed[scope].unmeetable
        if scope == 0 and queue.users:
            over = [user.unmeetable for user in queue.users.values() if user.use + user.requested > user.limit]
            unmeetable = max(unmeetable, sum(over))
        cap = min(counter.limit, counter.use + counter.requested - unmeetable)
        reserved = self._future.reserved_quota(counter) if queue.quota[scope] else 0
        if reserved:  # Quota that a service's curve will need is no other queue's surplus.
            cap = max(cap, min(queue.quota[scope], counter.use + reserved))
        elif queue.children:
            cap = min(cap, sum(caps[child] for child in queue.children))
        if queue.pool and scope == 0:
            pool_scope = self._accounts.tree.scopes.index(QuotaScope(pool=queue.pool))
            cap = min(cap, queue.share[pool_scope])
        return cap

    def _effective_weights(self, queues: list[Queue], capacity: int, now: float) -> dict[Queue, int]:
        """Return each queue's weight, lowered for past use as in Slurm's classic fair-share factor.

        The result is `weight * 2 ** -(used / allotted)`. `used` is the decayed mean of the use of the queue and its
        descendants. `allotted` is what it would get if the fleet were divided by the configured weights alone.
        """
        history = self._accounts.usage_history
        weights = {queue: queue.weight for queue in queues}
        if not history.half_life:
            return weights
        used: dict[Queue, float] = {}
        for queue in reversed(queues):
            if queue.children:
                used[queue] = sum(used[child] for child in queue.children)
            else:
                used[queue] = history.mean(queue.name, now)
        allotted = {self._accounts.tree.root: float(capacity)}
        for parent in queues:
            total_weight = sum(child.weight for child in parent.children)
            for queue in parent.children:
                allotted[queue] = allotted[parent] * queue.weight / max(1, total_weight)
                if allotted[queue]:
                    weights[queue] = max(1, round(queue.weight * 0.5 ** (used[queue] / allotted[queue])))
        return weights

    def is_above_share(self, queue: Queue, now: float) -> bool:
        """Whether the queue or an ancestor uses more than its fair share, in any scope."""
        self.update(now)
        return any(counter.use > each.share[counter.scope] + SLACK for each in queue.path for counter in each.total)


def below_common_ancestor(leaf: Queue, other: Queue) -> list[Queue]:
    """Return the leaf and its ancestors, upwards, without those that it shares with `other`."""
    return [queue for queue in leaf.path if queue not in other.path]


def is_oversized(leaf: Queue, amount: int) -> bool:
    """Whether a grant is larger than its queue's whole fair share. It can then get that share only by taking turns."""
    return amount - SLACK > leaf.share[0] > 0


def is_within_quota(entry: GrantAccount) -> bool:
    """Whether the pending grant fits in the quota of its queue, or of an ancestor."""
    return any(_standing(queue, entry) == WITHIN_QUOTA for queue in entry.leaf.path)


def rank(queue: Queue, entry: GrantAccount) -> Rank:
    """Return the queue's rank among its siblings, if `entry` is the first pending grant in it or below it."""
    use = queue.total[0].use - entry.nominated[0]
    share_used = use / queue.share[0] if queue.share[0] else inf
    if entry.grant.suspension:  # Other work can take the next free GPU anywhere, and a suspended grant only its own.
        share_used = -inf
    return Rank(_standing(queue, entry), -queue.spec.priority, share_used, entry.grant.created_at, entry.grant.number)


def _standing(queue: Queue, entry: GrantAccount) -> int:
    """Return the grant's standing in the queue. It is within quota if it is so in any one scope that it counts in.

    A suspended grant counts as within its share. Work that passed it would soon have to be suspended for it in turn.
    """
    if entry.grant.promised:  # A nominated grant is part of the queue's use already.
        amounts = entry.nominated
        use_after = [counter.use for counter in queue.total]
    else:
        amounts = entry.requested
        use_after = [counter.use + amounts[counter.scope] for counter in queue.total]
    for scope, quota in enumerate(queue.quota):
        if use_after[scope] <= quota and (scope == 0 or amounts[scope]):
            return WITHIN_QUOTA
    within_share = use_after[0] <= queue.share[0] + SLACK or entry.grant.suspension
    return WITHIN_SHARE if within_share else ABOVE_SHARE


def _parents_first(root: Queue) -> list[Queue]:
    """Return all queues in breadth-first order."""
    queues = [root]
    for queue in queues:
        queues += queue.children
    return queues
