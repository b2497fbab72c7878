"""Chains, capped sweeps and retries among the random events of `test_queues.py`, with commits that fail."""

import random
from collections import Counter

import pytest

from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.shadow.forecast import confirmed_slot
from gpuslice_placer.engine.shadow.snapshot import Shadow, Snapshot
from gpuslice_shared.spec.request import Request
from tests.properties.test_queues import anything, busy, check_bounds, confirm_all
from tests.support.seeds import seed_count

SEEDS = range(seed_count(5))


class Jobs:
    """Adds jobs and their ends to a busy fleet, and checks each stored change against what was asked for."""

    def __init__(self, seed, bench, requests):
        self._chance, self._requests = random.Random(f"jobs {seed}"), requests
        self._engine, self._state = bench.engine, bench.state
        self.latest = {}  # By name, the last record of each grant, ended or not.
        self._after = {}  # By name, the field and the names of the grants for which it waits.
        self._caps = {"s1": 1, "s2": 2}
        self._nominated = set()  # The jobs that were nominated when their cap was lowered. They still start.
        self._cancelled, self._starts = set(), Counter()
        self._put, self._state.put = self._state.put, self._checked_put

    def act(self):
        chance, engine = self._chance, self._engine
        active = [grant for grant in self._state.grants.values() if grant.state == "active"]
        kind = chance.random()
        if kind < 0.45:
            self._submit()
        elif kind < 0.8 and active:
            engine.lifecycle.release(chance.choice(active), chance.choice([0, 0, 7]), None)
        elif kind < 0.85 and self._state.grants:
            grant = chance.choice(list(self._state.grants.values()))
            self._cancelled.add(grant.name)
            engine.lifecycle.release(grant, None, "cancelled")
        elif kind < 0.9 and self._state.sweeps:
            sweep = chance.choice(list(self._state.sweeps.values()))
            self._caps[sweep.id] = chance.randint(1, 3)
            jobs = self._state.sweep_jobs.get(sweep.key)
            if jobs and jobs.admitted > self._caps[sweep.id]:
                self._nominated |= {grant.name for grant in jobs.grants.values() if grant.promised}
            engine.sweeps.set_cap(sweep, self._caps[sweep.id])
        elif active:
            self._end_and_undo(chance.choice(active))
        engine.reconcile()

    def _submit(self):
        chance, name = self._chance, f"j{len(self._requests)}"
        request = anything(chance) | {"wait": True, "retries": chance.choice([0, 1, 2]), "retry_on": ["timed_out"]}
        if chance.random() < 0.6:
            sweep = chance.choice(["s1", "s2"])
            request |= {"user": "ann", "tags": {"sweep": sweep}, "max_running": self._caps[sweep]}
        if self._state.grants and chance.random() < 0.4:
            earlier = chance.choices(list(self._state.grants.values()), k=chance.randint(1, 2))
            field = chance.choice(["after", "after_any"])
            self._after[name] = field, [grant.name for grant in earlier]
            request[field] = [grant.id for grant in earlier]
        self._requests[name] = request
        self._engine.acquire([Submission(Request.parse(request | {"name": name}), request["user"])])

    def _end_and_undo(self, grant):
        """End a job with all that follows from that, and then take it back, as after a commit that has failed."""
        engine, state = self._engine, self._state
        earlier, before = engine.take_changes(), (dict(state.grants), dict(state.sweeps))
        latest, starts = dict(self.latest), self._starts.copy()
        grant = engine.lifecycle.release(grant, self._chance.choice([0, 7]), None)
        engine.lifecycle.confirm([confirmed_slot(engine, slot) for slot in grant.slots if slot.state == "ending"])
        engine.reconcile()
        engine.undo(engine.take_changes())
        state.changes, self.latest, self._starts = earlier, latest, starts
        assert (state.grants, state.sweeps) == before

    def _checked_put(self, grant):
        old = self._state.grants.get(grant.id)
        if grant.slots and not (old and old.slots):
            self._check_placement(grant, is_past_the_cap=grant.name in self._nominated and bool(old.promised))
        if grant.state == "active" and old.state != "active":
            self._starts[grant.name] += 1
            assert self._starts[grant.name] <= 1 + grant.request.retries + grant.preemptions * grant.request.requeue
        if grant.state == "refused" and grant.reason.code == "after":
            field, names = self._after[grant.name]
            assert field == "after" and any(self.latest[name].result not in (None, "succeeded") for name in names)
        self.latest[grant.name] = grant
        return self._put(grant)

    def _check_placement(self, grant, is_past_the_cap):
        assert grant.name not in self._cancelled
        field, names = self._after.get(grant.name, (None, ()))
        for earlier in map(self.latest.get, names):
            assert earlier.result == "succeeded" if field == "after" else not earlier.live
        if (name := grant.request.tags.get("sweep")) and not is_past_the_cap:
            sweep = self._state.sweep_names.get(("ann", name))
            placed = [job for job in self._state.grants.values() if job.slots and job.request.tags.get("sweep") == name]
            assert len(placed) < self._caps.get(sweep and sweep.id, self._caps[name])


def busy_with_jobs(seed):
    jobs = None
    for bench, _, specs, queues, requests in busy(seed):
        jobs = jobs or Jobs(seed, bench, requests)
        jobs.act()
        check_bounds(bench, specs, queues, requests)
        yield bench, jobs


@pytest.mark.parametrize("seed", SEEDS)
def test_no_rule_is_broken_and_every_job_ends(seed):
    *_, (bench, _) = busy_with_jobs(seed)
    confirm_all(bench)
    for _ in range(500):
        bench.until(bench.engine.now + 600)
        unheld = [grant for grant in bench.state.grants.values() if not grant.held]
        if not unheld:
            break
        # Running jobs succeed. If none runs, a waiter that can never fit is given up.
        for grant in [grant for grant in unheld if grant.state == "active"] or unheld[:1]:
            bench.engine.lifecycle.release(grant, 0, None)
        bench.reconcile()
    assert not bench.state.grants and not bench.state.sweeps


@pytest.mark.parametrize("seed", SEEDS)
def test_a_shadow_engine_holds_the_same_jobs_and_every_waiter_has_a_place(seed):
    shadow = None
    for step, (bench, _) in enumerate(busy_with_jobs(seed)):
        if step % 10 < 9:
            continue
        shadow = shadow or Shadow(bench.engine, "fragmentation")
        engine = shadow.load(Snapshot(bench.engine))
        engine.reconcile()
        held = [{key for key, grant in each.state.grants.items() if grant.held} for each in (engine, bench.engine)]
        assert held[0] == held[1]
        assert bench.fleet.forecast().places.keys() == {grant.id for grant in bench.pending()}
