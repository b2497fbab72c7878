"""Queues under random requests while running grants turn idle and busy, checked against the oracles."""

import pytest

from gpuslice_placer.engine.cluster.host_bits import EVERY_HOST
from gpuslice_placer.engine.lifecycle.idling import mark_busy, mark_idle
from tests.properties.placement_oracle import Oracle
from tests.properties.queue_oracle import Fairness
from tests.properties.test_queues import busy, confirm_all, picture
from tests.support.seeds import seed_count

SEEDS = range(seed_count(4))


def reservations(bench):
    found = bench.engine.scheduler.admission.reservations(EVERY_HOST, bench.engine.now)
    return [(each.grant.name, sorted(slot.host for slot in each.slots)) for each in found]


def with_idle_work(seed):
    """Yield what `busy` does, after marking some of the active grants as idle and others as busy."""
    for bench, chance, specs, queues, requests in busy(seed):
        for name in bench.active():
            if (draw := chance.random()) < 0.2:
                mark_idle(bench.engine.lifecycle, bench.state.names[name], chance.randint(0, 3))
            elif draw < 0.25:
                mark_busy(bench.engine.lifecycle, bench.state.names[name])
        bench.engine.reconcile()
        yield bench, specs, queues, requests


@pytest.mark.parametrize("seed", SEEDS)
def test_idle_work_stays_within_every_bound_and_busy_work_is_never_displaced(seed):
    for bench, specs, queues, requests in with_idle_work(seed):
        grants, fairness, oracle = list(bench.state.grants.values()), Fairness(queues, {}), Oracle(*specs)
        assert oracle.legal(oracle.bookings(grants, requests))
        guaranteed = [grant for grant in grants if not grant.request.preemptible]
        for name, queue in queues.items():
            assert fairness.use(name, grants) <= fairness.limit(name)
            assert fairness.use(name, guaranteed) <= queue["quota"]
            for user in ("ann", "bob"):
                assert fairness.use(name, [g for g in grants if g.user == user]) <= (queue["per_user_limit"] or 99)
        assert all(grant.idle for grant in guaranteed if grant.outcome == "preempted")


# In seed 222, a small request is tried before the larger one whose reservation keeps it off a free GPU.
@pytest.mark.parametrize("seed", sorted({*SEEDS, 222}))
def test_nobody_waits_for_idle_work(seed):
    """Once the fleet has settled, ending all idle grants lets no waiter start, unless a reservation then moves."""
    for step, (bench, *_) in enumerate(with_idle_work(seed)):
        if step % 10 < 9:
            continue
        confirm_all(bench)
        assert not bench.state.nominations
        idle = [grant for grant in bench.state.grants.values() if grant.idle]
        expected = {name: seen for name, seen in picture(bench).items() if not bench.state.names[name].idle}
        reserved = reservations(bench)
        for grant in idle:
            bench.engine.lifecycle.end(grant, "released")
        bench.fleet._confirm_slots(set(bench.state.hosts))
        bench.engine.scheduler.sync()
        admission = bench.engine.scheduler.admission
        if reservations(bench) != reserved:  # Of places that are equally early, either may be reserved.
            continue
        for name, (state, *_) in expected.items():
            if state == "pending":
                entry = admission.accounts.entries[bench.state.names[name].id]
                fits = isinstance(admission.try_place(entry, bench.engine.now), list)
                assert not fits or admission.accounts.is_forbidden(entry), name
