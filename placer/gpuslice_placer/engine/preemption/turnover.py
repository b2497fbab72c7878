"""The record of when running work last ended by itself, from which the rule of turnover follows.

A suspension frees its GPU only once the copy is out. On a busy fleet other work mostly ends sooner, so that the request
starts there and the copy was for nothing. A request therefore first waits for as long as the suspension would take, if
work of its size has ended within that time. On a quiet fleet none has, and it does not wait.
"""

from math import inf

from gpuslice_placer.engine.preemption.victim_search import PreemptionPlan
from gpuslice_placer.engine.queues.account import GrantAccount


class Turnover:
    """The latest end of work of each size."""

    def __init__(self) -> None:
        # Charges and times. An end replaces those of smaller work, so the charges fall as the times rise.
        self._ends: list[tuple[int, float]] = []

    def copy(self) -> "Turnover":
        """Return a copy that shares nothing which can change."""
        copy = Turnover()
        copy._ends = list(self._ends)
        return copy

    def on_change(self, old: GrantAccount | None, new: GrantAccount | None, now: float) -> None:
        """Note the end of a grant that ran, unless it was stopped to make room."""
        if old is None or old.grant.state != "active":
            return
        if new and not (new.grant.ending and new.grant.preemptions == old.grant.preemptions):
            return
        while self._ends and self._ends[-1][0] <= old.use[0]:
            self._ends.pop()
        self._ends.append((old.use[0], now))

    def suspends_at(self, incoming: GrantAccount, plan: PreemptionPlan) -> float:
        """Return the time from which the plan's victims may be suspended for the pending grant.

        A suspended grant has no use for room elsewhere, and a replica may have requests waiting, so neither waits.
        """
        grant = incoming.grant
        if not plan.suspended or grant.suspension or grant.replica:
            return -inf
        copy_s = max(plan.suspended.values())
        last_end = next((at for charge, at in reversed(self._ends) if charge >= incoming.requested[0]), -inf)
        return grant.waits_since + copy_s if last_end > grant.waits_since - copy_s else -inf
