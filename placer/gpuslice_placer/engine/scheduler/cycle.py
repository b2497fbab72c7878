"""One scheduling cycle: a pass over the pending grants that starts each, or else preempts for it."""

from typing import NamedTuple, Protocol

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.admission.blocker import Blocker
from gpuslice_placer.engine.admission.idle_room import Displacement
from gpuslice_placer.engine.cluster.host_bits import EVERY_HOST
from gpuslice_placer.engine.placement.exact_search import GangAssignment, budget_for
from gpuslice_placer.engine.preemption.preemptor import NoPlan, Preemptor
from gpuslice_placer.engine.preemption.victim_search import PreemptionPlan
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.guarantee import borrowers_by_queue, may_be_inside_quota
from gpuslice_placer.engine.queues.reservation import Reservation
from gpuslice_placer.engine.scheduler.candidates import Candidate, Candidates


class Actions(Protocol):
    """The decisions that a cycle makes. `Scheduler` applies them to the records."""

    def start(self, entry: GrantAccount, plan: GangAssignment) -> None:
        """Start a pending grant on free capacity."""

    def displace_for(self, entry: GrantAccount, found: Displacement) -> None:
        """Have idle grants give way, and nominate the pending grant for the capacity that they leave."""

    def preempt_for(self, entry: GrantAccount, found: PreemptionPlan) -> None:
        """Evict or move the plan's victims, and nominate the pending grant for the capacity that they leave."""

    def leave_running(self, entry: GrantAccount, grant_ids: tuple[str, ...]) -> None:
        """Tell the grants that would make room for a pending one, but cannot be suspended, why they run on."""


class CycleResult(NamedTuple):
    """What a cycle leaves for a later one. A grant that failed early in a cycle may succeed after what came later."""

    retry_starts: bool  # A reservation that blocked a grant has since moved or gone.
    retry_preemption: bool  # A search for victims that failed might now succeed.
    searches_left: int


class Cycle:
    """One pass over the pending grants in fair order. An instance is run once.

    Starting and preempting are interleaved. If all starts came first, a grant that is later in fair order could take
    the free capacity that an earlier one needs in addition to its victims'.
    """

    def __init__(
        self,
        actions: Actions,
        admission: Admission,
        preemptor: Preemptor,
        now: float,
        *,
        max_searches: int,
        steps_for_victims: float,
    ) -> None:
        """`max_searches` bounds the searches for victims. With 0, nothing is preempted.

        No further search begins once the cycle has taken `steps_for_victims` steps.
        """
        self._steps = admission.accounts.state.steps
        self._last_search_at = self._steps.used + steps_for_victims
        self._actions = actions
        self._admission = admission
        self._preemptor = preemptor
        self._now = now
        self._candidates = Candidates(admission, preemptor.prospects, now)
        self._searches_left = max_searches
        # All placements share one budget, so that many pending gangs cannot make each release slow.
        self._placement_budget = budget_for([])
        # The reservations that have blocked a grant since the last start or preemption, and those that did before it.
        self._blocking: list[Reservation] = []
        self._blocked_earlier: list[Reservation] = []
        self._search_failed = False
        self._quota_search_failed = False  # One of the failed searches was for a grant that may be inside its quota.
        self._new_victims_possible = False  # Something that happened after a failed search may change its result.

    def run(self) -> CycleResult:
        """Try every candidate in fair order: allocate, or else displace idle grants, or else preempt."""
        while candidate := self._candidates.next(preemption=self._searches_left > 0):
            self._steps.take(self._admission.pending.steps_to_choose)
            started = candidate.may_start and self._allocate(candidate)
            if started or (candidate.may_displace and self._displace(candidate)):
                self._note_success()
            elif candidate.may_preempt:
                if self._preempt(candidate):
                    self._note_success()
                if self._steps.used > self._last_search_at:
                    self._searches_left = 0
        self._preemptor.wake_by(self._admission.accounts.booked.next_lapse(self._blocked_earlier + self._blocking))
        return self._result()

    def _allocate(self, candidate: Candidate) -> bool:
        """Start the grant on free capacity, or record why it cannot start. Return whether it started."""
        entry = candidate.entry
        found = self._admission.try_place(entry, self._now, self._placement_budget)
        if isinstance(found, Blocker):
            self._candidates.failed_to_fit(candidate, found)
            if found.reservation:
                self._blocking.append(found.reservation)
            return False
        self._actions.start(entry, found)
        self._note_new_use(entry)
        return True

    def _displace(self, candidate: Candidate) -> bool:
        """Give the grant the room of idle grants, or record why it cannot have it. Return whether it got some."""
        found = self._preemptor.idle_room.try_place(candidate.entry, self._now)
        if isinstance(found, Blocker):
            self._candidates.failed_to_displace(candidate, found)
            if found.reservation:
                self._blocking.append(found.reservation)
            return False
        self._actions.displace_for(candidate.entry, found)
        self._note_new_use(candidate.entry)
        return True

    def _note_new_use(self, entry: GrantAccount) -> None:
        if self._search_failed and self._admission.fair_share.is_above_share(entry.leaf, self._now):
            self._new_victims_possible = True  # This queue may now be reclaimed from.
        if self._quota_search_failed and borrowers_by_queue(self._admission.accounts.table)[entry.leaf.index]:
            self._new_victims_possible = True

    def _preempt(self, candidate: Candidate) -> bool:
        """Make room for the grant, or record that no victims would help. Return whether room was made."""
        if reservation := self._admission.reserved_quota.against(candidate.entry, self._now):
            self._candidates.behind_reserved_quota(candidate, reservation)
            self._blocking.append(reservation)
            self._search_failed = True
            return False
        found = self._preemptor.find_plan(candidate.entry, self._now, may_move=candidate.may_move)
        if not isinstance(found, NoPlan) or found.searched:
            self._searches_left -= 1
        if isinstance(found, NoPlan):
            running_on = found.deferral.running_on if found.deferral else ()
            if running_on:
                self._actions.leave_running(candidate.entry, running_on)
                self._preemptor.candidates.sync()  # The notices have replaced accounts that the next search reads.
            if found.deferral and not running_on:
                self._candidates.deferred(candidate)
            else:
                self._candidates.failed_to_preempt(candidate, found.reservations)
            self._blocking += found.reservations
            self._search_failed = True
            self._quota_search_failed |= may_be_inside_quota(candidate.entry)
            return False
        self._actions.preempt_for(candidate.entry, found)
        if self._search_failed:
            self._new_victims_possible = True  # The victims may free more than this grant takes.
        return True

    def _note_success(self) -> None:
        self._candidates.invalidate()
        self._blocked_earlier += self._blocking
        self._blocking = []

    def _result(self) -> CycleResult:
        moved = self._blocking_reservation_moved()
        return CycleResult(
            retry_starts=moved,
            retry_preemption=self._new_victims_possible or (moved and self._search_failed),
            searches_left=self._searches_left,
        )

    def _blocking_reservation_moved(self) -> bool:
        """Whether a reservation that blocked a grant no longer stands. Each start can change who is first in order."""
        if not self._blocked_earlier:
            return False
        current = [(each.grant.id, each.slots) for each in self._admission.reservations(EVERY_HOST, self._now)]
        return any((each.grant.id, each.slots) not in current for each in self._blocked_earlier)
