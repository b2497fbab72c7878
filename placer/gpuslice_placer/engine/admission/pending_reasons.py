"""Why a pending grant waits. This adds limits and reservations to what `Explainer` says about capacity."""

from collections.abc import Hashable
from dataclasses import replace

from gpuslice_placer.engine.admission.admission import Admission
from gpuslice_placer.engine.admission.blocker import Blocker
from gpuslice_placer.engine.admission.booking_reasons import explain_all_booked, explain_booked, with_own_booking
from gpuslice_placer.engine.admission.idle_room import IdleRoom
from gpuslice_placer.engine.admission.own_gpu import is_on_gpu
from gpuslice_placer.engine.admission.suspended_reasons import own_gpu_obstacle, who_may_pass
from gpuslice_placer.engine.cluster.host_bits import EVERY_HOST
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.explain.explainer import Explainer, Explanation
from gpuslice_placer.engine.lifecycle.suspension import SUSPENDED
from gpuslice_placer.engine.model.demand import BILLION
from gpuslice_placer.engine.model.records import Reason
from gpuslice_placer.engine.model.sweep import sweep_key
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.reservation import Reservation
from gpuslice_placer.engine.queues.tree import Amounts, QuotaCounter
from gpuslice_shared.base.units import format_duration, format_gpus, some

_MAX_HOSTS_NAMED = 3


class PendingReasons:
    """Explains pending grants. Answers are cached while nothing changes, since many grants often wait for one cause."""

    def __init__(self, admission: Admission, explainer: Explainer) -> None:
        self._admission = admission
        self._accounts = admission.accounts
        self._future = admission.future
        self._explainer = explainer
        self._idle_room = IdleRoom(admission)
        # The three caches are valid while `_cache_key` is current.
        self._cache_key: object = None
        self._reservations: dict[str, Reservation] | None = None  # By grant id.
        self._blockers: dict[Hashable, tuple[GrantAccount, Blocker]] = {}  # By terms, with the grant that was tried.
        self._first_under_limits: dict[object, GrantAccount | None] = {}

    def explain(self, entry: GrantAccount, now: float, *, expected: bool = True) -> Explanation:
        """Return the first cause that applies. With `expected`, add the grant's expected start if it has reserved."""
        if entry.grant.suspension:
            return self._explain_suspended(entry, now, expected=expected)
        if not self._explainer.could_ever_fit(entry.demand):
            return self._explainer.explain(entry.demand)
        if found := self._explain_own_state(entry):
            return found
        found = self.explain_blocker(entry, now)
        # A grant that fits but is held back starts only after another one has, so its own reservation tells nothing.
        if expected and entry.grant.waits and found.reason.code != "reserved":
            reservation = self._own_reservation(entry, now)
            if reservation:
                found = replace(found, reason=_with_expected_start(found.reason, reservation, now))
        return with_own_booking(self._admission, entry, found, now) if self._accounts.booked else found

    def _explain_suspended(self, entry: GrantAccount, now: float, *, expected: bool) -> Explanation:
        """Say why the grant was suspended, and what it waits for. The reason's code is the same whatever that is."""
        assert entry.grant.suspension
        sentence, may_have_reserved = self._wait_of_suspended(entry, now)
        reason = Reason(SUSPENDED, f"{entry.grant.suspension.message} {sentence}")
        if expected and may_have_reserved and (reservation := self._own_reservation(entry, now)):
            reason = _with_expected_start(reason, reservation, now)
        return Explanation(reason, (), None, None)

    def _wait_of_suspended(self, entry: GrantAccount, now: float) -> tuple[str, bool]:
        """Return the sentence on what a suspended grant waits for, and whether its own reservation tells how long."""
        if entry.grant.promised:
            return "Its GPU is held for it; it resumes once the work that was told to stop has left.", False
        if counter := self._exceeded_limit(entry):
            return self._explain_limit(entry, counter).reason.message, True
        if obstacle := own_gpu_obstacle(self._accounts, entry):
            return obstacle + who_may_pass(self._accounts, entry), True
        if booked := explain_booked(self._admission, entry, now):
            return _without_advice(booked), False
        found = self._admission.try_place(entry, now)
        if isinstance(found, Blocker) and found.reservation:
            grace = entry.grant.request.grace or 0
            return _without_advice(_explain_reservation(found.reservation, found.counter, now, grace)), False
        if isinstance(found, Blocker) and found.counter:
            return self._explain_limit(entry, found.counter).reason.message, True
        return "It is about to resume.", False

    def explain_without_search(self, entry: GrantAccount) -> Explanation | None:
        """Return the first cause that applies and needs no look at the fleet, or None if there is no such cause."""
        if found := self._explain_own_state(entry):
            return found
        counter = self._exceeded_limit(entry)
        return self._explain_limit(entry, counter) if counter else None

    def reservations(self, now: float) -> dict[str, Reservation]:
        """Return the backfill reservations of the whole fleet, by grant id."""
        self._refresh_caches(now)
        if self._reservations is None:
            self._reservations = {each.grant.id: each for each in self._admission.reservations(EVERY_HOST, now)}
        return self._reservations

    def _explain_own_state(self, entry: GrantAccount) -> Explanation | None:
        """Explain a nomination, a time limit that is too long, or a start that is yet to come."""
        if entry.grant.promised:
            return _explain_nomination(self._accounts.state, entry)
        if too_long := self._check_time_limit(entry):
            return too_long
        if deferred := self._future.reason(entry):
            return Explanation(deferred, (), None, None)
        return None

    def _min_charge(self, entry: GrantAccount) -> Amounts:
        """Return the least that the grant can be charged. Its account has that already, if it counts as demand."""
        return entry.requested if any(entry.requested) else self._accounts.min_charge(entry)

    def _exceeded_limit(self, entry: GrantAccount) -> QuotaCounter | None:
        """Return the first limit that the grant would exceed, even if all idle grants gave way."""
        charge = self._min_charge(entry)
        return next((counter for counter in entry.limits if charge[counter.scope] > counter.room()), None)

    def _refresh_caches(self, now: float) -> None:
        key = self._admission.inputs(now)
        if key != self._cache_key:
            self._cache_key = key
            self._reservations = None
            self._blockers = {}
            self._first_under_limits = {}

    def explain_blocker(self, entry: GrantAccount, now: float) -> Explanation:
        """Explain the limit, reservation or lack of room that keeps a grant with these terms from starting."""
        self._refresh_caches(now)
        counter = self._exceeded_limit(entry)
        if counter or not self._explainer.fits(entry.demand):
            blocker = Blocker(counter) if counter or not self._accounts.idle else self._admission_blocker(entry, now)
            if blocker == Blocker() and (booked := explain_all_booked(self._admission, entry, now)):
                return booked
        else:
            blocker = self._admission_blocker(entry, now)
            if blocker == Blocker() and (booked := explain_booked(self._admission, entry, now)):
                return booked
        if blocker.reservation:
            return _explain_reservation(blocker.reservation, blocker.counter, now, entry.grant.request.grace or 0)
        if blocker.counter:
            return self._explain_limit(entry, blocker.counter)
        outcome = "would fit now" if self._is_contested(now) else "would start now"
        found = self._explainer.explain(entry.demand, outcome)
        if not self._accounts.idle_charge:
            return found
        held = format_gpus(self._accounts.idle_charge / BILLION)
        message = f"{found.reason.message} Idle work holds {held} and would give way, but that does not make room."
        return replace(found, reason=replace(found.reason, message=message))

    def _is_contested(self, now: float) -> bool:
        """Whether a request that fits might still not start, because of a limit or a reservation."""
        accounts, pending = self._accounts, self._admission.pending
        if accounts.config.queues or accounts.nominated or self._future.active or accounts.booked:
            return True
        return len(pending) > 1 and bool(accounts.timed_grants or (pending.alive & pending.starving(now)).any())

    def _admission_blocker(self, entry: GrantAccount, now: float) -> Blocker:
        """Return what keeps a grant from starting, on free capacity or in place of idle grants.

        Grants with equal terms stand in the fair order by age. So what blocks one also blocks those that are younger,
        but an older one may be ahead of the reservation.
        """
        terms = terms_of(entry)
        if terms in self._blockers:
            tried, blocker = self._blockers[terms]
            if (tried.grant.created_at, tried.grant.number) <= (entry.grant.created_at, entry.grant.number):
                return blocker
        found = self._admission.try_place(entry, now)
        if not isinstance(found, Blocker):
            return Blocker()
        if self._accounts.idle and not found.reservation:
            without_idle = self._idle_room.try_place(entry, now)
            if isinstance(without_idle, Blocker) and without_idle != Blocker():
                found = without_idle
        self._blockers[terms] = entry, found
        return found

    def _own_reservation(self, entry: GrantAccount, now: float) -> Reservation | None:
        """Return the reservation that the grant holds, if it is first for its hosts and under its limits."""
        admission, pending = self._admission, self._admission.pending
        blocking = [counter for counter in entry.limits if entry.requested[counter.scope] > counter.room()]
        if not blocking and entry.grant.suspension:
            host = pending.usable_hosts(pending.rows[entry.grant.id])
            ahead = admission.reservations(host, now, before=entry)
            uuid = entry.demand.members[0].need.resumes_on
            is_first = not any(is_on_gpu(slot, uuid) for each in ahead for slot in each.slots)
            return admission.backfill.reservation(entry, now) if is_first else None
        if not blocking:
            return self.reservations(now).get(entry.grant.id)
        if self._accounts.is_forbidden(entry) or not self._is_first_under(blocking, entry, now):
            return None
        if admission.reservations(pending.usable_hosts(pending.rows[entry.grant.id]), now, before=entry):
            return None
        return admission.reserved_quota.reservation_under_limits(entry, now)

    def _is_first_under(self, counters: list[QuotaCounter], entry: GrantAccount, now: float) -> bool:
        key = *counters, entry.grant.user
        if key not in self._first_under_limits:
            self._first_under_limits[key] = self._admission.reserved_quota.first_under_limits(counters, now, entry)
        first = self._first_under_limits[key]
        return first is not None and first.grant.id == entry.grant.id

    def _check_time_limit(self, entry: GrantAccount) -> Explanation | None:
        """Return an explanation if the grant's time limit is above its queue's maximum."""
        longest = self._accounts.config.max_time_limit_of(entry.grant.request.queue)
        if longest is None:
            return None
        maximum, queue = longest
        if entry.time_limit <= maximum:
            return None
        advice = "`gpuslice update --time-limit` changes a waiter's" if entry.grant.waits else None
        return _explanation("quota", f"Queue {queue} allows a time limit of at most {format_duration(maximum)}", advice)

    def _explain_limit(self, entry: GrantAccount, counter: QuotaCounter) -> Explanation:
        """Explain which limit the grant would exceed, and by what."""
        accounts, queue = self._accounts, counter.queue
        if queue.name not in (*accounts.config.queues, "default"):
            return _explanation("quota", f"Queue {queue.name} is no longer in the config", None)
        if counter.room() < 0:
            return _explanation("quota", f"Queue {queue.name} has a {counter.kind} of 0, and admits nothing", None)
        charge = self._min_charge(entry)
        facts = f"Queue {queue.name} has a {counter.kind} of {format_gpus(counter.limit / BILLION)}"
        if model := accounts.tree.scopes[counter.scope].model:
            facts += f" of model {model}"
        subject = {
            "quota": "work that is not preemptible uses",
            "limit": "it uses",
            "per_user_limit": f"{entry.grant.user} uses",
        }[counter.kind]
        # A nominated grant takes the place of work that is ending, so the two are not both counted.
        used = counter.use + max(0, counter.ending - counter.nominated)
        facts += f": {subject} {format_gpus(used / BILLION)}, and "
        if charge[counter.scope] > counter.room():
            facts += f"this needs {format_gpus(charge[counter.scope] / BILLION)}"
        else:
            facts += "where there is room, this needs more"
        if queue.name == "default" and not counter.limit:
            other_queues = sorted(accounts.config.queues.keys() - {"default"})
            if other_queues:
                facts += f"; `queue` can name another: {some(other_queues, 5)}"
        only_quotas_block = counter.kind == "quota" and all(
            other.kind == "quota" or charge[other.scope] <= other.room() for other in entry.limits
        )
        may_borrow = only_quotas_block and "preemptible" not in entry.grant.given_fields
        return _explanation("quota", facts, "as preemptible it could borrow" if may_borrow else None)


def terms_of(entry: GrantAccount) -> Hashable:
    """Return all that decides whether a pending grant may start, apart from its age."""
    request = entry.grant.request
    planned_id = entry.grant.id if entry.planned else None  # Each planned job has hosts of its own.
    sweep = sweep_key(entry.grant)  # Only within one sweep is the fair order that of age.
    hold = request.time_limit, request.grace
    return entry.demand, request.priority, hold, entry.grant.may_borrow, planned_id, sweep, entry.booking_terms


def _explain_nomination(state: State, entry: GrantAccount) -> Explanation:
    hosts = sorted({slot.host for slot in entry.grant.promised})
    where = ", ".join(hosts[:_MAX_HOSTS_NAMED])
    if len(hosts) > _MAX_HOSTS_NAMED:
        where += " and others"
    until = "the work that was told to stop has exited"
    if any(slot.suspending for host in hosts if host in state.hosts for slot in state.hosts[host].slots.values()):
        until = "the work in its way has been suspended or has exited"
    return _explanation("capacity", f"Room is held for it on {where}; it starts once {until}", None)


def _explain_reservation(
    reservation: Reservation, counter: QuotaCounter | None, now: float, grace: float
) -> Explanation:
    """Explain for whom the capacity is reserved or, with a counter, the rest of that limit."""
    owner = reservation.grant
    room = f"what is left of the {counter.kind} of queue {counter.queue.name}" if counter else "the room"
    starts_in = reservation.starts_at - now
    whole_seconds = int(starts_in)
    if reservation.kind == "max":
        facts = (
            f"It fits, but {room} is held for service {owner.name}, whose traffic may need up to its max at any time"
        )
        return _explanation("reserved", facts, "only preemptible jobs may use that room")
    if reservation.kind == "curve":
        when = f"in {format_duration(starts_in)}" if whole_seconds > 0 else "now"
        holder = f"service {owner.name}, whose curve needs it {when}"
    elif owner.suspension:
        holder = f"{owner.name}, which is suspended and can resume only there"
        if counter:
            holder = f"{owner.name}, which is suspended"
    elif owner.promised:
        holder = f"{owner.name}, which starts once other work has exited"
    elif reservation.start_known:
        holder = f"{owner.name}, which is expected to start in {format_duration(max(1, starts_in))}"
    else:
        holder = f"{owner.name}, which has waited {format_duration(now - owner.waits_since)}"
    longest = int(starts_in - grace)  # The waiter's own grace must be over by then too.
    advice = f"with a time limit of {format_duration(longest)} it would start now" if longest > 0 else None
    return _explanation("reserved", f"It fits, but {room} is held for {holder}", advice)


def _without_advice(found: Explanation) -> str:
    """Return the explanation's sentence without its advice, which is meant for work that has not started."""
    return found.reason.message.replace(f"; {found.help}.", ".")


def _with_expected_start(reason: Reason, own: Reservation, now: float) -> Reason:
    if not own.start_known:
        return Reason(reason.code, f"{reason.message} Room is being held for it.")
    if own.starts_at <= now:  # Work that is ending, or a grant that is ahead, is in the way. Neither gives a time.
        return reason
    verb = "resume" if own.grant.suspension else "start"
    message = f"{reason.message} It is expected to {verb} in {format_duration(max(1, own.starts_at - now))}."
    return Reason(reason.code, message, own.starts_at)


def _explanation(code: str, facts: str, advice: str | None) -> Explanation:
    """Make an explanation of one sentence: the facts and, if there is any, what the user could change."""
    message = f"{facts}; {advice}." if advice else f"{facts}."
    return Explanation(Reason(code, message), (), None, advice)
