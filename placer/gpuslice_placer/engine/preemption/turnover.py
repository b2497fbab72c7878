"""The rule of turnover: on a busy fleet, a request waits for one copy's time before work is suspended for it.

A suspension frees its GPU only once the copy is out. On a busy fleet other work mostly ends sooner, so that the request
starts there and the copy was for nothing. The fleet counts as busy for a request if work at least as large has ended,
on a host that the request may use, since one copy's time before its arrival.
"""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from gpuslice_placer.engine.preemption.victim_search import PreemptionPlan
from gpuslice_placer.engine.queues.account import GrantAccount


class _End(NamedTuple):
    """The end of a grant."""

    charge: int
    at: float


class Turnover:
    """The latest ends of work on each host. After a restart or a reload it has none, so no request waits."""

    def __init__(self) -> None:
        # By host name, with the host of the latest end last. Each host's ends are in the order of time. One that a
        # later and at least as large one follows is dropped, so a host has at most one for each size of work.
        self._ends: dict[str, tuple[_End, ...]] = {}

    def copy(self) -> "Turnover":
        """Return a copy that shares nothing which can change."""
        copy = Turnover()
        copy._ends = dict(self._ends)
        return copy

    def on_change(self, old: GrantAccount | None, new: GrantAccount | None, now: float) -> None:
        """Note the end of a grant that ran, unless it was stopped to make room."""
        if old is None or old.grant.state != "active":
            return
        if new and not (new.grant.ending and new.grant.preemptions == old.grant.preemptions):
            return
        end = _End(old.use[0], now)
        for host in dict.fromkeys(slot.host for slot in old.grant.slots):
            larger = [each for each in self._ends.pop(host, ()) if each.charge > end.charge]
            self._ends[host] = (*larger, end)

    def put_off_until(self, incoming: GrantAccount, plan: PreemptionPlan, may_use: Callable[[str], bool]) -> float:
        """Return the time before which the plan is not carried out, or minus infinity. `may_use` tests a host's name.

        A suspended grant has no use for room elsewhere, nor has a request that a limit holds back. A replica may have
        requests waiting. So none of them waits.
        """
        grant = incoming.grant
        if not plan.suspended or grant.suspension or grant.replica or incoming.over_limit():
            return -inf
        copy_s = max(plan.suspended.values())
        recent_from = grant.waits_since - copy_s
        for host, ends in reversed(self._ends.items()):
            if ends[-1].at <= recent_from:
                break
            if may_use(host) and any(end.at > recent_from and end.charge >= incoming.requested[0] for end in ends):
                return grant.waits_since + copy_s
        return -inf
