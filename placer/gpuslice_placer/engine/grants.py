"""A grant's life, from the request to its end."""

from collections.abc import Iterable, Sequence

from gpuslice_placer.engine.batch import Batcher
from gpuslice_placer.engine.explain import Explainer
from gpuslice_placer.engine.learning import Learner
from gpuslice_placer.engine.names import Order, check_names
from gpuslice_placer.engine.need import Ask, ask_of
from gpuslice_placer.engine.plan import Planner, fixed_prices
from gpuslice_placer.engine.records import EndState, Grant, Reason, Slot, replace
from gpuslice_placer.engine.search import Plan, budget_for
from gpuslice_placer.engine.state import Changes, State
from gpuslice_placer.engine.timers import Timers
from gpuslice_placer.engine.trial import Trial
from gpuslice_shared.errors import BadInput, Blocked
from gpuslice_shared.fields import Policy
from gpuslice_shared.request import Request

_MOST_OBSERVED = 64  # members of one gang, so that it cannot push all else out of the history
MOST_FAILURES = 32


class Engine:
    def __init__(self, id_prefix: str, now: float = 0.0, policy: Policy = "fragmentation") -> None:
        """The prefix must differ between runs, so that no id is ever used twice."""
        self.state = State()
        table = self.state.table
        self.learner = Learner(table)
        self._learns = policy == "fragmentation"
        self.planner = Planner(table, (lambda: self.learner.prices) if self._learns else fixed_prices(table, policy))
        self.explainer = Explainer(self.state, self.planner)
        self.timers = Timers(self.state)
        self.now = now
        self._prefix, self._count, self._slot_count = id_prefix, 0, 0

    def remember(self, grant: Grant) -> None:
        """Learn from a request of an earlier run. Give the oldest first."""
        self._observe(ask_of(grant.request, grant.user))
        if not grant.live:
            self.learner.departed(len(grant.slots))

    def restore(self, grant: Grant) -> Grant:
        """Take in a grant that was made elsewhere. Its ttl starts afresh: nobody could renew it meanwhile."""
        self.timers.watch(grant, self.now)
        return self.state.put(grant)

    def undo(self, *changes: Changes) -> None:
        """Forget changes that could not be stored. Give the oldest first."""
        for change in reversed(changes):
            self.state.undo(change)
            for before, after in change.grants.values():
                if before:
                    self.timers.watch(before, self.now)
                else:
                    self.timers.forget(after)

    def new_grant(self, request: Request, user: str, attempt: str = "") -> Grant:
        self._count += 1
        grant_id = f"gs-{self._prefix}-{self._count}"
        return Grant(grant_id, request.name or grant_id, user, request, self.now, self._count, attempt=attempt)

    def acquire(self, orders: Sequence[Order], *, dry_run: bool = False) -> list[Grant]:
        """Plan the requests together. A dry run answers as if, and changes nothing."""
        known = check_names(self.state, orders)
        fresh = [order for at, order in enumerate(orders) if known[at] is None]
        asks = [ask_of(order.request, order.user) for order in fresh]
        plans = Batcher(self.planner).place_many(asks, [order.request.priority for order in fresh]) if fresh else []
        made = iter(self._pretend(fresh, asks, plans) if dry_run else self._grant(fresh, asks, plans))
        grants: list[Grant] = []
        for found in known:
            grants.append(
                next(made) if found is None else grants[found] if isinstance(found, int) else self.current(found)
            )
        return grants

    def renew(self, grant: Grant) -> None:
        self.timers.renew(grant, self.now)

    def end(self, grant: Grant, outcome: EndState, reason: Reason | None = None) -> Grant:
        """Start to drain. The first cause of an end is the one that stays."""
        if grant.state == "draining":
            return grant
        return self._progress(replace(grant, state="draining", outcome=outcome, reason=reason, slots=_ending(grant)))

    def check_member(self, grant: Grant, member: int) -> None:
        if grant.state in ("pending", "preparing"):
            raise Blocked(f"{grant.name} is {grant.state}, so no member of it can have finished")
        if not 0 <= member < len(grant.slots):
            raise BadInput(f"member: {grant.name} has members 0 to {len(grant.slots) - 1}")

    def finish(self, grant: Grant, member: int) -> Grant:
        """One member is done. Its room returns, and the others run on under their ranks."""
        self.check_member(grant, member)
        if grant.slots[member].state != "ready":
            return grant
        if sum(slot.state == "ready" for slot in grant.slots) == 1:
            return self.end(grant, "released")
        slot = replace(grant.slots[member], state="ending")
        return self._progress(_with(grant, {slot.id: slot}))

    def current(self, grant: Grant) -> Grant:
        """With the reason why it waits now, not why it first did."""
        if grant.state != "pending":
            return grant
        return replace(grant, reason=self.explainer.explain(ask_of(grant.request, grant.user)).reason)

    def confirm(self, slots: Iterable[Slot]) -> None:
        """Take in slots that have become ready or ended. All at once, since each change walks the whole gang."""
        by_grant: dict[str, dict[str, Slot]] = {}
        for slot in slots:
            host = self.state.hosts[slot.host]
            if slot.id not in host.slots or (slot.state == "ready" and host.slots[slot.id].state != "preparing"):
                continue
            for device in slot.devices if slot.state == "ready" else ():
                self.timers.prepared(device.gpu)
            if slot.id in self.state.owners:
                by_grant.setdefault(self.state.owners[slot.id], {})[slot.id] = slot
            else:
                left = tuple(other for other in host.record.abandoned if other.id != slot.id)
                self.state.put_host(slot.host, replace(host.record, abandoned=left))
        for grant_id, changed in by_grant.items():
            self._progress(_with(self.state.grants[grant_id], changed))

    def slot_failed(self, slot: Slot, gpu: str | None, error: str) -> None:
        if slot.state == "ending":
            return
        grant = self.state.grants[self.state.owners[slot.id]]
        if gpu:
            self.timers.back_off(slot.host, gpu, error, self.now)
        if gpu and grant.state == "preparing" and grant.failures < MOST_FAILURES:
            self.place_again(grant)
        else:
            self.end(grant, "failed", Reason("failed", f"On {slot.host}, {error}."))

    def place_again(self, grant: Grant) -> None:
        """Give up a placement that is being prepared; the next is made once its slots have ended."""
        self._progress(replace(grant, slots=_ending(grant), failures=grant.failures + 1))

    def advance(self, now: float) -> None:
        self.now = now
        for grant, cause in self.timers.expired(now):
            self.end(grant, "expired", Reason("expired", cause))

    def excuse(self, seconds: float) -> None:
        """The placer itself was away this long, which counts against no ttl and as no host's silence."""
        self.timers.excuse(seconds)
        for host in self.state.hosts.values():
            host.heard_at += seconds

    def settle(self) -> None:
        """Start the waiters that now fit."""
        if not self.state.freed:
            return
        self.state.freed = False
        hopeless = set()
        budget = budget_for([])  # one for all, so that waiting gangs cannot make each release slow
        for grant in sorted(self.state.pending.values(), key=lambda g: (-g.request.priority, g.created_at, g.number)):
            ask = ask_of(grant.request, grant.user)
            if ask not in hopeless:
                if plan := self.planner.place(ask, budget):
                    self._put(self._placed(grant, ask, plan))
                else:
                    hopeless.add(ask)

    def _grant(self, orders: list[Order], asks: list[Ask], plans: list[Plan | None]) -> list[Grant]:
        grants = [self.new_grant(order.request, order.user, order.attempt) for order in orders]
        for at, (ask, plan) in enumerate(zip(asks, plans, strict=True)):
            self._observe(ask)
            self.timers.watch(grants[at], self.now)
            if plan:
                grants[at] = self._put(self._placed(grants[at], ask, plan))
        # Afterwards, so that each reason is true of the fleet as the batch leaves it.
        return [
            grant if grant.slots else self._put(self._unplaced(grant, ask))
            for grant, ask in zip(grants, asks, strict=True)
        ]

    def _pretend(self, orders: list[Order], asks: list[Ask], plans: list[Plan | None]) -> list[Grant]:
        grants = [Grant("", order.request.name or "", order.user, order.request, self.now, 0) for order in orders]
        with Trial(self.state.table) as trial, self.explainer.supposing():
            for at, (ask, plan) in enumerate(zip(asks, plans, strict=True)):
                if plan:
                    trial.book_all(plan, ask)
                    slots = tuple(
                        choice.slot("", need, role) for choice, (role, need) in zip(plan, ask.members, strict=True)
                    )
                    grants[at] = replace(grants[at], state="active", slots=slots)
            return [
                grant if grant.slots else self._unplaced(grant, ask) for grant, ask in zip(grants, asks, strict=True)
            ]

    def _observe(self, ask: Ask) -> None:
        if self._learns:
            for member in ask.members[:: -(-len(ask.members) // _MOST_OBSERVED)]:
                self.learner.observe(member.need)

    def _placed(self, grant: Grant, ask: Ask, plan: Plan) -> Grant:
        slots = []
        for choice, (role, need) in zip(plan, ask.members, strict=True):
            self._slot_count += 1
            slots.append(choice.slot(f"{self._prefix}-s{self._slot_count}", need, role))
        return replace(grant, state="preparing", reason=None, slots=tuple(slots))

    def _unplaced(self, grant: Grant, ask: Ask) -> Grant:
        reason = self.explainer.explain(ask).reason
        if grant.request.wait and reason.code != "unmatched":
            return replace(grant, state="pending", reason=reason, failures=0)
        return replace(grant, state="refused", reason=reason, ended_at=self.now)

    def _progress(self, grant: Grant) -> Grant:
        """Store the grant, moved on as far as its slots allow."""
        states = {slot.state for slot in grant.slots}
        if grant.state in ("active", "draining") and states <= {"ended"}:
            self.learner.departed(min(len(grant.slots), _MOST_OBSERVED))
            return self._put(replace(grant, state=grant.outcome or "released", ended_at=self.now))
        if grant.state == "preparing" and states == {"ready"}:
            grant = replace(grant, state="active", started_at=self.now)
            if grant.request.time_limit:
                self.timers.watch(grant, self.now)
        elif grant.state == "preparing" and states <= {"ending", "ended"}:
            left = [slot for slot in grant.slots if slot.state == "ending"]
            if not any(self.state.hosts[slot.host].up for slot in left):
                grant = self._put(replace(grant, slots=()))
                for slot in left:
                    record = self.state.hosts[slot.host].record
                    self.state.put_host(slot.host, replace(record, abandoned=(*record.abandoned, slot)))
                ask = ask_of(grant.request, grant.user)
                grant = (
                    self._placed(grant, ask, plan) if (plan := self.planner.place(ask)) else self._unplaced(grant, ask)
                )
        return self._put(grant)

    def _put(self, grant: Grant) -> Grant:
        if not grant.live:
            self.timers.forget(grant)
        return self.state.put(grant)


def _with(grant: Grant, changed: dict[str, Slot]) -> Grant:
    return replace(grant, slots=tuple([changed.get(slot.id, slot) for slot in grant.slots]))


def _ending(grant: Grant) -> tuple[Slot, ...]:
    return tuple(slot if slot.state == "ended" else replace(slot, state="ending") for slot in grant.slots)
