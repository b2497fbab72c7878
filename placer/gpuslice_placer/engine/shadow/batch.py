"""New requests that take too many steps on the live engine, such as a large batch or a gang that is hard to place."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.demand import Demand
from gpuslice_placer.engine.model.records import Grant, Reason, replace
from gpuslice_placer.engine.model.sweep import Sweep, SweepKey, sweep_key
from gpuslice_placer.engine.placement.exact_search import GangAssignment
from gpuslice_placer.engine.preemption.victim_search import PreemptionPlan
from gpuslice_placer.engine.shadow import adoption
from gpuslice_placer.engine.shadow.snapshot import Snapshot


class BatchProposal(NamedTuple):
    """What a shadow engine has made of some submissions."""

    grants: list[Grant]  # One for each submission, as it ended up there. A repeat has the grant that it repeats.
    new: dict[str, Demand]  # The demand of each grant that the submissions made, by its id.
    starts: list[tuple[Grant, GangAssignment]]  # In order. Grants that were pending already may be among them.
    sweeps: dict[SweepKey, Sweep]  # The sweeps that are live there.


def begin(live: Engine, count: int) -> Snapshot:
    """Return the snapshot for `count` submissions. The live engine skips the grant ids that they may take."""
    snapshot = Snapshot(live)
    live.lifecycle.ids = snapshot.ids._replace(grants=snapshot.ids.grants + count)
    return snapshot


def search(shadow: Engine, submissions: Sequence[Submission]) -> BatchProposal:
    """Submit the requests to the shadow engine. This raises the errors that the live engine would."""
    scheduler = shadow.scheduler
    decisions = scheduler.decisions = []
    last_number = shadow.lifecycle.ids.grants
    scheduler.schedule_pending()  # Grants that are pending already get the first chance at free room.
    existing = set(shadow.state.grants)
    grants = shadow.submitter.submit(submissions)
    shadow.take_changes()
    new = {}
    for grant in grants:
        shadow.state.steps.count()
        if grant.number > last_number and grant.id not in existing:
            new[grant.id] = scheduler.accounts.demand(grant.request, grant.user)
    # Preemptions are left to the live engine's next cycle, which sees the whole batch as demand.
    starts = [(grant, plan) for grant, plan in decisions if not isinstance(plan, PreemptionPlan)]
    return BatchProposal(grants, new, starts, shadow.state.sweep_names.copy())


def adopt(live: Engine, proposal: BatchProposal) -> Iterator[Grant | None]:
    """Store the new grants, and yield each as it is stored. Other events may be applied wherever this yields.

    The grants that start come first. One whose place has been taken since the snapshot is stored as pending, so the
    scheduler tries it again by itself.
    """
    unstored = {grant.id: grant for grant in proposal.grants if grant.id in proposal.new}
    starts = proposal.starts
    # A sweep's id comes from its first job, and here another one may be stored first.
    sweep_ids: dict[str, str] = {}

    def stored(grant: Grant) -> Grant:
        key = sweep_key(grant)
        if key and key in proposal.sweeps and key in live.state.sweep_names:
            sweep_ids[proposal.sweeps[key].id] = live.state.sweep_names[key].id
        return grant

    # A slot may rely on the mode that a later one gives its GPU, so the starts that fail get a second try.
    for _ in range(2):
        failed = []
        for grant, plan in starts:
            if grant.id not in unstored:
                adoption.adopt_start(live, grant, plan)
                yield None
            elif started := _start(live, grant, proposal.new[grant.id], plan):
                del unstored[grant.id]
                yield stored(started)
            else:
                failed.append((grant, plan))
                yield None
        starts = failed
    for grant in sorted(unstored.values(), key=attrgetter("number")):  # Dependencies come before their dependants.
        live.scheduler.learn_from(proposal.new[grant.id])
        dependencies = tuple(replace(each, id=sweep_ids.get(each.id, each.id)) for each in grant.dependencies)
        yield stored(_queue_or_refuse(live, replace(grant, dependencies=dependencies)))


def _start(live: Engine, grant: Grant, demand: Demand, plan: GangAssignment) -> Grant | None:
    """Start a new grant as in `plan` and return it, or return None if that is no longer possible."""
    scheduler = live.scheduler
    scheduler.sync()
    entry = scheduler.accounts.blank_account(grant)
    # A reload may have given the grant's queue another pool, and so the grant another demand.
    if live.state.names.of(grant.user, grant.name) or entry.demand != demand:
        return None
    if not live.sweeps.has_room_for(grant):
        return None
    checked = adoption.check_start(live, entry, plan)
    if checked is None:
        return None
    live.timers.watch(grant, live.now)
    scheduler.learn_from(demand)
    scheduler.start(entry, checked)
    return live.state.grants[grant.id]


def _queue_or_refuse(live: Engine, grant: Grant) -> Grant:
    if live.state.names.of(grant.user, grant.name) and grant.live:
        reason = Reason("unmatched", "Another call took its name while it was being placed.")
        grant = replace(grant, state="refused", reason=reason, slots=(), promised=())
    if grant.state == "refused":
        return live.lifecycle.put(replace(grant, ended_at=live.now))
    if grant.slots or grant.promised:
        grant = replace(grant, state="pending", slots=(), promised=(), reason=None)
    return live.lifecycle.restore(grant)
