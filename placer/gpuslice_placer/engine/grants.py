"""A grant's life, from the request to its end."""

from dataclasses import replace

from gpuslice_placer.engine.explain import Explainer
from gpuslice_placer.engine.need import need_of
from gpuslice_placer.engine.rank import choose
from gpuslice_placer.engine.records import EndState, Grant, Reason, Slot
from gpuslice_placer.engine.state import Changes, State
from gpuslice_placer.engine.timers import Timers
from gpuslice_shared.errors import Blocked, Conflict
from gpuslice_shared.request import Request

MOST_FAILURES = 32


class Engine:
    def __init__(self, id_prefix: str, now: float = 0.0) -> None:
        """The prefix must differ between runs, so that no id is ever used twice."""
        self.state = State()
        self.explainer = Explainer(self.state)
        self.now = now
        self._prefix, self._count = id_prefix, 0
        self.timers = Timers(self.state)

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

    def new_grant(self, request: Request, user: str) -> Grant:
        self._count += 1
        grant_id = f"gs-{self._prefix}-{self._count}"
        return Grant(grant_id, request.name or grant_id, user, request, self.now, self._count)

    def acquire(self, request: Request, user: str, attempt: str = "", *, must_be_new: bool = False) -> Grant:
        if existing := self._existing(request, user):
            if must_be_new and not (attempt and existing.attempt == attempt):
                raise Conflict(f"name: {existing.name!r} is a live grant; choose another name")
            return existing
        grant = replace(self.new_grant(request, user), attempt=attempt)
        self.timers.watch(grant, self.now)
        return self._put(self._decide(grant))

    def dry_run(self, request: Request, user: str) -> Grant:
        if existing := self._existing(request, user):
            return existing
        grant = self._decide(Grant("", request.name or "", user, request, self.now, 0))
        if not grant.slots:
            return grant
        return replace(grant, state="active", slots=tuple(replace(slot, id="") for slot in grant.slots))

    def renew(self, grant: Grant) -> None:
        self.timers.renew(grant, self.now)

    def end(self, grant: Grant, outcome: EndState, reason: Reason | None = None) -> Grant:
        """Start to drain. The first cause of an end is the one that stays."""
        if grant.state == "draining":
            return grant
        return self._progress(replace(grant, state="draining", outcome=outcome, reason=reason, slots=_ending(grant)))

    def current(self, grant: Grant) -> Grant:
        """With the reason why it waits now, not why it first did."""
        if grant.state != "pending":
            return grant
        return replace(grant, reason=self.explainer.explain(need_of(grant.request, grant.user)).reason)

    def slot_ready(self, slot: Slot, uuids: tuple[str, ...], env: dict[str, str]) -> None:
        if slot.state == "preparing":
            for device in slot.devices:
                self.timers.prepared(device.gpu)
            self._progress(self._with(replace(slot, state="ready", uuids=uuids, env=env)))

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

    def slot_ended(self, slot: Slot) -> None:
        if slot.id in self.state.owners:
            self._progress(self._with(replace(slot, state="ended")))
            return
        record = self.state.hosts[slot.host].record
        self.state.put_host(slot.host, replace(record, abandoned=tuple(s for s in record.abandoned if s.id != slot.id)))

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
        for grant in sorted(self.state.pending.values(), key=lambda g: (-g.request.priority, g.created_at, g.number)):
            need = need_of(grant.request, grant.user)
            if need not in hopeless:
                if placed := self._place(grant):
                    self._put(placed)
                else:
                    hopeless.add(need)

    def _existing(self, request: Request, user: str) -> Grant | None:
        grant = self.state.names.get(request.name or "")
        if grant is None:
            return None
        if grant.user != user:
            raise Conflict(f"name: {grant.name!r} is another user's live grant; choose another name")
        if grant.state == "draining":
            hosts = ", ".join(sorted({slot.host for slot in grant.slots if slot.state != "ended"}))
            raise Blocked(f"name: {grant.name!r} is still draining on {hosts}; choose another name, or ask again later")
        if differing := request.differences(grant.request):
            raise Conflict(
                f"name: the live grant {grant.name!r} differs in {', '.join(differing)}; choose another name"
            )
        return self.current(grant)

    def _place(self, grant: Grant) -> Grant | None:
        need = need_of(grant.request, grant.user)
        choice = choose(self.state.hosts.values(), need)
        if choice is None:
            return None
        self._count += bool(grant.id)
        return replace(
            grant, state="preparing", reason=None, slots=(choice.slot(f"{self._prefix}-s{self._count}", need),)
        )

    def _decide(self, grant: Grant) -> Grant:
        if placed := self._place(grant):
            return placed
        reason = self.explainer.explain(need_of(grant.request, grant.user)).reason
        if grant.request.wait and reason.code != "unmatched":
            return replace(grant, state="pending", reason=reason, failures=0)
        return replace(grant, state="refused", reason=reason, ended_at=self.now)

    def _with(self, slot: Slot) -> Grant:
        grant = self.state.grants[self.state.owners[slot.id]]
        return replace(grant, slots=tuple(slot if other.id == slot.id else other for other in grant.slots))

    def _progress(self, grant: Grant) -> Grant:
        """Store the grant, moved on as far as its slots allow."""
        states = {slot.state for slot in grant.slots}
        if grant.state == "draining" and states <= {"ended"}:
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
                grant = self._decide(grant)
        return self._put(grant)

    def _put(self, grant: Grant) -> Grant:
        if not grant.live:
            self.timers.forget(grant)
        return self.state.put(grant)


def _ending(grant: Grant) -> tuple[Slot, ...]:
    return tuple(slot if slot.state == "ended" else replace(slot, state="ending") for slot in grant.slots)
