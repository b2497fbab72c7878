"""The choice of the first grant in fair order among the first grants of several queues.

It runs before every start, so it works on arrays. `fair_share.rank` is the same order for one queue at a time.
"""

from math import inf

import numpy as np

from gpuslice_placer.engine.admission.columns import precedes
from gpuslice_placer.engine.admission.pending import PendingIndex
from gpuslice_placer.engine.cluster.host_index import Array
from gpuslice_placer.engine.queues.capacity import SLACK
from gpuslice_placer.engine.queues.fair_share import ABOVE_SHARE, WITHIN_QUOTA, WITHIN_SHARE
from gpuslice_placer.engine.queues.table import QueueTable


class Tournament:
    """Compares pending grants of different queues, given by their rows. The shares and the table must be current."""

    def __init__(self, pending: PendingIndex, table: QueueTable) -> None:
        self._pending = pending
        self._table = table

    def first(self, heads: Array, now: float) -> int:
        """Return the row that goes first.

        A starving grant goes before a smaller request of another queue, unless that one is more entitled, or is
        suspended and older.
        """
        pending = self._pending
        winner = self._winner(heads)
        size = pending.requested[0, winner]
        larger = heads.compress(pending.requested[0].take(heads) > size)
        if pending.suspended[winner]:
            larger = larger.compress(pending.created.take(larger) < pending.created[winner])
        if not (size and len(larger)):
            return winner
        starving = larger.compress(pending.starving(now).take(larger))
        passing = starving.compress(~self._outranks(winner, starving)) if len(starving) else starving
        return int(passing[pending.since.take(passing).argmin()]) if len(passing) else winner

    def suspended_before(self, row: int, suspended: Array, now: float) -> Array:
        """Mark those of the suspended grants, all of other queues, that `first` would put before the one in `row`."""
        pending = self._pending
        own = np.full(len(suspended), row)
        own_queues, their_queues = self._rivals(row, suspended)
        wins = precedes(self._rank(their_queues, suspended), self._rank(own_queues, own))
        # As in `first`, the loser of a pair still passes the winner if it is larger and starving.
        winner, loser = np.where(wins, suspended, own), np.where(wins, own, suspended)
        size = pending.requested[0].take(winner)
        passes = (size > 0) & (pending.requested[0].take(loser) > size) & pending.starving(now).take(loser)
        passes &= ~pending.suspended.take(winner) | (pending.created.take(loser) < pending.created.take(winner))
        if passes.any():
            winning, losing = np.where(wins, their_queues, own_queues), np.where(wins, own_queues, their_queues)
            passes &= ~self._stays_ahead(winner, winning, loser, losing)
        return np.asarray(wins ^ passes)

    def _winner(self, rows: Array) -> int:
        """Go up the tree: sibling queues are compared, and the winner's grant then stands for the parent."""
        table = self._table
        queues = self._pending.queue.take(rows)
        for depth in range(len(table.ancestors), 1, -1):
            playing = table.depth.take(queues) == depth
            if playing.any():
                winners, parents = self._best_of_siblings(rows.compress(playing), queues.compress(playing))
                rows = np.concatenate((rows.compress(~playing), winners))
                queues = np.concatenate((queues.compress(~playing), parents))
        winners, _ = self._best_of_siblings(rows, queues)
        return int(winners[0])

    def _best_of_siblings(self, rows: Array, queues: Array) -> tuple[Array, Array]:
        """Return the row with the least `Rank` under each parent of these queues, and those parents."""
        table = self._table
        parents = table.parent.take(queues)
        one_parent = parents.min() == parents.max()
        best = np.arange(len(rows))
        for key in self._rank(queues, rows):
            values = key if len(best) == len(rows) else key.take(best)
            least = values.min()
            if least == values.max():
                continue
            if not one_parent:
                groups = parents.take(best)
                by_parent = np.full(len(table), values.max())
                np.minimum.at(by_parent, groups, values)
                least = by_parent.take(groups)
            best = best.compress(values == least)
        return rows.take(best), parents.take(best)

    def _rank(self, queues: Array, rows: Array) -> tuple[Array, ...]:
        """Return the fields of each grant's `Rank` in the queue that is given for it."""
        pending, table = self._pending, self._table
        share = table.share[0].take(queues)
        use = table.use[0].take(queues) - pending.held[0].take(rows)
        share_used = np.divide(use, share, out=np.full(len(rows), inf), where=share != 0)
        standing, priority = self._standing(queues, rows), table.priority.take(queues)
        share_used[pending.suspended.take(rows)] = -inf  # `fair_share.rank` gives the reason.
        return standing, -priority, share_used, pending.created.take(rows), pending.number.take(rows)

    def _standing(self, queues: Array, rows: Array) -> Array:
        """Return each grant's standing in the queue that is given for it."""
        pending, table = self._pending, self._table
        requested = pending.requested.take(rows, 1)  # It is 0 if nominated, since that is part of the use already.
        use_after = table.use.take(queues, 1) + requested
        within_quota = use_after <= table.quota.take(queues, 1)
        if len(within_quota) > 1:
            within_quota[1:] &= (requested + pending.held.take(rows, 1))[1:] != 0
        within_share = (use_after[0] <= table.share[0].take(queues) + SLACK) | pending.suspended.take(rows)
        standing = np.where(within_share, WITHIN_SHARE, ABOVE_SHARE)
        return np.where(within_quota.any(0), WITHIN_QUOTA, standing)

    def _rivals(self, row: int, others: Array) -> tuple[Array, Array]:
        """Return the queues in which the grant in `row` meets each other one: those just below the common ancestor."""
        pending, table = self._pending, self._table
        leaves = pending.queue.take(others)
        own_path = table.ancestors[:, pending.queue[row]]
        level = (table.ancestors.take(leaves, 1) != own_path[:, None]).argmax(0)
        return own_path.take(level), table.ancestors[level, leaves]

    def _outranks(self, row: int, starving: Array) -> Array:
        """Mark the starving grants of which the grant in `row` stays ahead."""
        own_queues, their_queues = self._rivals(row, starving)
        return self._stays_ahead(np.full(len(starving), row), own_queues, starving, their_queues)

    def _stays_ahead(self, rows: Array, own_queues: Array, starving: Array, their_queues: Array) -> Array:
        """Mark the rows that stay ahead of the starving grant which is given for each.

        Only a better standing or a higher queue priority counts; merely using less of its share does not. An oversized
        grant counts as within its share, since it could never be so otherwise.
        """
        pending, table = self._pending, self._table
        own = self._standing(own_queues, rows)
        theirs = self._standing(their_queues, starving)
        share = table.share[0].take(pending.queue.take(starving))
        oversized = (pending.requested[0].take(starving) - SLACK > share) & (share > 0)
        theirs = np.where(oversized, np.minimum(theirs, WITHIN_SHARE), theirs)
        higher_priority = table.priority.take(own_queues) > table.priority.take(their_queues)
        return np.asarray((own < theirs) | ((own == theirs) & higher_priority))
