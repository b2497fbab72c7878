"""Plans gangs and batches: greedily where that places everything, by search where it does not."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from gpuslice_placer.engine import fit
from gpuslice_placer.engine.cluster import Host
from gpuslice_placer.engine.need import Ask, Need
from gpuslice_placer.engine.prices import Prices, unlearned
from gpuslice_placer.engine.rank import Ranker
from gpuslice_placer.engine.repair import repair
from gpuslice_placer.engine.room import least_mib, possible_groups, room
from gpuslice_placer.engine.search import DEEPEST, Budget, Item, Plan, search, total_value
from gpuslice_placer.engine.table import Array, Table
from gpuslice_placer.engine.trial import Trial
from gpuslice_shared.fields import Policy

SMALL = 12  # members, up to which a search gets the larger budget
_SMALL_BUDGET, _LARGE_BUDGET, _INNER_BUDGET = 60_000, 12_000, 400
_GROUPS_TRIED = 32


def fixed_prices(table: Table, policy: Policy) -> Callable[[], Prices]:
    for_kinds = cache(lambda _: unlearned(table.kinds, policy))
    return lambda: for_kinds(len(table.kinds))


def budget_for(asks: Sequence[Ask]) -> Budget:
    return Budget(_SMALL_BUDGET if sum(len(ask.members) for ask in asks) <= SMALL else _LARGE_BUDGET)


class Planner:
    """No method leaves anything booked."""

    def __init__(self, table: Table, prices: Callable[[], Prices]) -> None:
        self.table, self.ranker = table, Ranker(table, prices)
        # Where the policy's own choices leave a member out, tighter or looser ones often do not.
        self._rankers = [self.ranker, *(Ranker(table, fixed_prices(table, name)) for name in ("best-fit", "spread"))]

    def place(self, ask: Ask, budget: Budget | None = None) -> Plan | None:
        """All members or none. After None, `budget.exact` tells whether it is certain."""
        if ask.simple:
            choice = self.ranker.choose(ask.members[0].need)
            return [choice] if choice else None
        budget = budget or budget_for([ask])
        groups = possible_groups(self.table, ask)
        budget.exact &= len(groups) <= _GROUPS_TRIED
        # The tightest groups waste least, and the loosest are the likeliest to fit.
        groups = (
            groups if len(groups) <= _GROUPS_TRIED else groups[: _GROUPS_TRIED // 2] + groups[-_GROUPS_TRIED // 2 :]
        )
        for ranker in self._rankers:
            for within in groups:
                if plan := self._greedy_gang(ranker, ask, within, budget):
                    return plan
        return next(filter(None, (self._search_gang(ask, within, budget) for within in groups)), None)

    def place_many(self, asks: Sequence[Ask], priorities: Sequence[int]) -> list[Plan | None]:
        """Higher priorities first; within one, the most GPU memory, and then the most requests."""
        if len(asks) == 1:
            return [self.place(asks[0])]
        levels = {priority: 2 ** (80 * level) for level, priority in enumerate(sorted(set(priorities)))}
        least = self._least({need for ask in asks for need in ask.counts})
        items = [
            Item(ask, levels[priority], {n: least[n] for n in ask.counts})
            for ask, priority in zip(asks, priorities, strict=True)
        ]
        return self._joint(items, budget_for(asks))

    def most_members(self, ask: Ask) -> int:
        """How many of a gang's members can be placed together, as far as a greedy try shows."""
        table = self.table
        table.sync()
        within = None
        if ask.together:
            groups, fitting = table.groups(ask.together), sum(map(partial(room, table), ask.counts))
            within = groups == np.bincount(groups[groups >= 0], np.asarray(fitting)[groups >= 0], 1).argmax()
        return max(
            len(self._greedy(self.ranker, ask, order, within, skip=True))
            for order in (ask.hardest_first, ask.hardest_first[::-1])
        )

    def _greedy(
        self, ranker: Ranker, ask: Ask, order: list[int], within: Array | None, *, skip: bool = False
    ) -> dict[int, fit.Choice]:
        placed: dict[int, fit.Choice] = {}
        hopeless = set()
        if ask.spread:
            groups = self.table.groups(ask.spread)
            within = groups >= 0 if within is None else within & (groups >= 0)
        with Trial(self.table) as trial:
            for member in order:
                need = ask.members[member].need
                if need in hopeless or (choice := ranker.choose(need, within)) is None:
                    if not skip:
                        break
                    hopeless.add(need)
                    continue
                trial.book(choice, need)
                placed[member] = choice
                if ask.spread:
                    within = within & (groups != groups[self.table.rows[choice.host.name]])
        return placed

    def _greedy_gang(self, ranker: Ranker, ask: Ask, within: Array | None, budget: Budget) -> Plan | None:
        """A role that finds no room goes first in the next try."""
        order, promoted = ask.hardest_first, set()
        while True:
            placed = self._greedy(ranker, ask, order, within)
            if len(placed) == len(order):
                return [placed[member] for member in range(len(order))]
            stuck = ask.members[order[len(placed)]].need
            if stuck in promoted or stuck == ask.members[order[0]].need or not budget.spend(len(placed)):
                return None
            promoted.add(stuck)
            order = sorted(order, key=lambda member: ask.members[member].need != stuck)

    def _search_gang(self, ask: Ask, within: Array | None, budget: Budget) -> Plan | None:
        least = self._least(set(ask.counts))
        if len(ask.members) <= DEEPEST:
            share = Budget(budget.left if len(ask.members) <= SMALL or ask.spread or ask.together else budget.left // 4)
            before = share.left
            plans = search(self.table, [Item(ask, 1, least)], self._hosts_for(list(ask.counts), within), 0, share)
            budget.spend(before - max(0, share.left))
            if plans or share.exact:
                return plans[0] if plans else None
        budget.exact = False
        if ask.spread or ask.together:
            return None
        # Members that are not tied to each other are a batch that has to fit whole.
        singles = self._joint(
            [Item(Ask((member,)), 1, {member.need: least[member.need]}) for member in ask.members], budget
        )
        return [plan[0] for plan in singles if plan] if all(singles) else None

    def _joint(self, items: list[Item], budget: Budget) -> list[Plan | None]:
        order = sorted(range(len(items)), key=lambda i: (-items[i].weight, items[i].ask.difficulty))
        best: list[Plan | None] = [None] * len(items)
        wanted = order
        for ranker in self._rankers:
            plans = self._greedy_batch(ranker, items, order, budget)
            if ranker is self.ranker:  # what does not fit even alone is no reason to search
                alone = cache(lambda ask: self.place(ask, budget) is not None)
                wanted = [i for i in order if plans[i] or alone(items[i].ask)]
            best = max(best, plans, key=partial(total_value, items))
            if all(best[i] for i in wanted):
                return best
        if sum(len(items[i].ask.members) for i in wanted) > SMALL:
            return repair(self.table, items, best, wanted, budget)
        hosts = self._hosts_for([need for i in wanted for need in items[i].ask.counts], None)
        if found := search(self.table, [items[i] for i in wanted], hosts, total_value(items, best), budget):
            for i, plan in zip(wanted, found, strict=True):
                best[i] = plan
        return best

    def _greedy_batch(self, ranker: Ranker, items: list[Item], order: list[int], budget: Budget) -> list[Plan | None]:
        plans: list[Plan | None] = [None] * len(items)
        hopeless = set()
        with Trial(self.table) as trial:
            for i in order:
                ask = items[i].ask
                if ask in hopeless:
                    continue
                if ask.simple:
                    plans[i] = [choice] if (choice := ranker.choose(ask.members[0].need)) else None
                else:
                    plans[i] = self.place(ask, Budget(_INNER_BUDGET))
                trial.book_all(plans[i], ask)
                if not plans[i]:
                    hopeless.add(ask)
        return plans

    def _hosts_for(self, needs: list[Need], within: Array | None) -> list[Host]:
        """Those where any of the needs fits, the roomiest first."""
        marked = np.logical_or.reduce([self.ranker.fitting(need) for need in set(needs)])
        rows = np.flatnonzero(marked if within is None else marked & within)
        return [self.table.hosts[row] for row in rows[np.argsort(-self.table.free_mib[rows].sum(1), kind="stable")]]

    def _least(self, needs: set[Need]) -> dict[Need, int]:
        table = self.table
        table.sync()
        return {need: least_mib(table, need) for need in needs}
