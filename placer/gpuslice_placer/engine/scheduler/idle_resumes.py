"""The return of grants that were suspended while idle. They are not in line, and get only room that nobody wants."""

from collections.abc import Iterable, Iterator
from math import inf

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.cluster.host_bits import bits
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.reservation import book_reservations, nominations
from gpuslice_placer.engine.queues.transaction import QuotaTransaction, amounts_of, place_within_limits
from gpuslice_placer.engine.queues.tree import QuotaCounter


class IdleResumes:
    """Finds the suspended grants that resume on free room, and now may. It runs after the pending grants' cycle.

    They reserve nothing, and displace and preempt nobody. Each is tried again only when what stopped it has changed.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._accounts = admission.accounts
        self._by_host: dict[str, set[str]] = {}  # The ids of all of them.
        self._untried: set[str] = set()
        # By limit, the ids of those that it has stopped, with the least room that any of them needs under it.
        self._over_limit: dict[QuotaCounter, tuple[int, set[str]]] = {}
        self._held_back: set[str] = set()  # Those that fit, but whose room or quota is reserved or booked.
        self._held_back_at: object = None  # The inputs under which they were last tried.
        self.wake_at = inf  # When a reservation that holds one of them back may lapse.

    def on_change(self, old: GrantAccount | None, new: GrantAccount | None) -> None:
        """Note that a grant's account was opened, replaced or closed."""
        if old and _waits_for_free_room(old.grant):
            name = old.grant.slots[0].host
            self._by_host[name].remove(old.grant.id)
            if not self._by_host[name]:
                del self._by_host[name]
        if new and _waits_for_free_room(new.grant):
            self._by_host.setdefault(new.grant.slots[0].host, set()).add(new.grant.id)
            self._untried.add(new.grant.id)

    def note_freed(self, hosts: Iterable[str]) -> None:
        """Note the hosts on which capacity has been freed."""
        for name in hosts if self._by_host else ():
            self._untried.update(self._by_host.get(name, ()))

    def ready(self, now: float) -> Iterator[GrantAccount]:
        """Yield those that may resume, the oldest first. The caller resumes each, and syncs, before taking the next."""
        if not self._by_host:
            self._untried, self._held_back, self._over_limit = set(), set(), {}
            self.wake_at = inf
            return
        accounts = self._accounts
        for counter, (needed, grant_ids) in list(self._over_limit.items()):
            if needed <= counter.room_beside_idle():
                self._untried |= grant_ids
                del self._over_limit[counter]
        inputs = accounts.version, accounts.booked.version, self._admission.future.version
        if inputs != self._held_back_at or now >= self.wake_at:
            self._held_back_at, self.wake_at = inputs, inf
            self._untried |= self._held_back
            self._held_back = set()
        entries = [accounts.entries[grant_id] for grant_id in self._untried if grant_id in accounts.entries]
        self._untried = set()
        for entry in sorted(entries, key=lambda entry: (entry.grant.created_at, entry.grant.number)):
            if _waits_for_free_room(entry.grant) and self._try(entry, now):
                yield entry

    def _try(self, entry: GrantAccount, now: float) -> bool:
        """Return whether the grant may resume now. If it may not, note what must change first."""
        accounts, admission, state = self._accounts, self._admission, self._accounts.state
        plan = admission.solver.place(entry.demand)
        if plan is None:
            return False
        amounts = amounts_of(accounts, plan)
        for counter in entry.limits:
            if amounts[counter.scope] > counter.room_beside_idle():
                needed, grant_ids = self._over_limit.get(counter, (amounts[counter.scope], set()))
                grant_ids.add(entry.grant.id)
                self._over_limit[counter] = min(needed, amounts[counter.scope]), grant_ids
                return False
        name = plan[0].host.name
        reserved = nominations(state, now, [name], entry.grant) + admission.future.against(entry, starving=False)
        reserved += admission.reservations(bits([state.host_index.rows[name]]), now)
        with QuotaTransaction(accounts) as transaction:
            book_reservations(transaction, state, reserved, only=state.hosts[name])
            fits = isinstance(place_within_limits(accounts, admission.solver, entry, None), list)
        if fits:
            blocker = admission.reserved_quota.check(entry, amounts, now)
            if blocker is None:
                return True
            reserved = [blocker.reservation] if blocker.reservation else []
        self.wake_at = min(self.wake_at, accounts.booked.next_lapse(reserved))
        self._held_back.add(entry.grant.id)
        return False


def _waits_for_free_room(grant: Grant) -> bool:
    return grant.awaits_resume and not grant.in_line
