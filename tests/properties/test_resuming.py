"""Under random events, no suspended grant waits without a cause, and each one that is to resume does so in the end."""

import random

import numpy as np
import pytest

from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.engine.handlers import suspension as commands
from gpuslice_placer.engine.lifecycle import suspension
from gpuslice_placer.engine.preemption.preemptor import NoPlan
from gpuslice_placer.engine.scheduler.idle_resumes import IdleResumes
from gpuslice_shared.base.errors import Blocked
from tests.support.offline import Bench, node
from tests.support.seeds import seed_count

QUEUES = {"a": {"quota": 1, "limit": 3}, "b": {"quota": 2}, "default": {"quota": 1, "per_user_limit": 2}}


def random_request(rng, queues):
    size = rng.choice([{}, {}, {"memory": "3GiB"}, {"memory": "6GiB"}, {"gpus": 2}])
    return size | {
        "suspendable": "gpus" not in size and rng.random() < 0.7,
        "preemptible": rng.random() < 0.3,
        "queue": rng.choice(list(queues) or ["default"]),
        "user": rng.choice(["ann", "bob", "cy"]),
        "priority": rng.choice([40, 50, 50, 60]),
        "cpus": rng.choice([0, 1, 3]),
        "time_limit": rng.choice([None, "20m", "2h"]),
        "wait": True,
    }


def random_event(bench, rng, queues):
    engine = bench.engine
    grant = rng.choice(list(bench.state.grants.values()) or [None])
    action = rng.choice(["acquire"] * 4 + ["wait", "wait", "release", "suspend", "resume", "resume", "idle", "cordon"])
    if action == "acquire" or grant is None:
        bench.submit(**random_request(rng, queues))
    elif action == "wait":
        bench.until(engine.now + rng.choice([10, 600, 3600]))
    elif action == "release":
        engine.lifecycle.end(grant, "released")
    elif action == "cordon":
        hosts.cordon(engine, "x", not bench.state.hosts["x"].record.cordoned)
    else:
        try:
            changed = commands.resume(engine, grant) if action == "resume" else commands.suspend(engine, grant, "ann")
        except Blocked:
            return
        if action == "idle":
            suspension.set_resumes(engine.lifecycle, changed, "on_free_room")


def check_that_none_could_resume(bench):
    scheduler, now = bench.engine.scheduler, bench.engine.now
    fresh = IdleResumes(scheduler.admission)
    for entry in list(scheduler.accounts.entries.values()):
        fresh.on_change(None, entry)
        if entry.grant.suspension and entry.grant.in_line:
            assert "about to resume" not in scheduler.explain(entry.grant).reason.message
    assert not list(fresh.ready(now))
    assert all(gpu.granted_mib <= gpu.usable_mib for host in bench.state.hosts.values() for gpu in host.gpus)


def check_the_shortcuts(bench):
    """Check the order of each pair against `first`, and that no search which is skipped would have found victims."""
    scheduler, now = bench.engine.scheduler, bench.engine.now
    admission, pending, preemptor = scheduler.admission, scheduler.pending, scheduler.preemptor
    suspended, every_row = np.flatnonzero(pending.suspended), np.arange(len(pending.alive))
    for row in pending.rows.values():
        entry = pending.entries[row]
        others = suspended[suspended != row]
        ahead = [other for other in others if admission.first(np.isin(every_row, [row, other]), now) is not entry]
        assert admission._ahead_of(entry, suspended, now).tolist() == ahead
    if possible := preemptor.prospects.at_any_time(now):
        searched = preemptor.prospects.due(now)
        for row in np.flatnonzero((possible.evictions | possible.moves) & ~(searched.evictions | searched.moves)):
            with preemptor.checkpoint():
                found = preemptor.find_plan(pending.entries[row], now, may_move=bool(possible.moves[row]))
            assert isinstance(found, NoPlan) or not found.victims


# With seed 35, fair order among three holders of reservations is a circle. With 51, two grants on a cordoned host
# each have a claim against the other.
@pytest.mark.parametrize("seed", sorted({*range(seed_count(10)), 35, 51}))
def test_suspended_grants_resume_whenever_they_may(seed):
    rng = random.Random(seed)
    queues = QUEUES if seed % 2 else {}
    bench = Bench(node(2, "x", cpus=8), node(2, "y", cpus=8), **({"queues": queues} if queues else {}))
    bench.copying(suspend_time=rng.choice([0, 30]), resume_time=rng.choice([0, 30]))
    for _ in range(80):
        random_event(bench, rng, queues)
        bench.reconcile()
        check_that_none_could_resume(bench)
        check_the_shortcuts(bench)
    # All work ends in turn. No waiter and suspended grant may then be left waiting for each other.
    for _ in range(200):
        bench.until(bench.engine.now + 3600)
        if active := bench.active():
            bench.release(active[0])
        elif not any(grant.phase in ("suspending", "resuming") for grant in bench.state.grants.values()):
            break
    assert not [grant.name for grant in bench.state.grants.values() if grant.awaits_resume]
