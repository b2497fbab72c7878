"""Random graphs of dependencies, with slices and failed commits, against the plain meaning of `after`."""

import random

import pytest

from gpuslice_placer.engine.model.records import replace
from tests.support.offline import Bench, node


def random_requests(rng):
    """Return requests, and the names of the jobs that each name of a grant or sweep stands for."""
    requests, members = [], {}
    for number in range(12):
        name = f"n{number}"
        needs = {field: rng.sample(list(members), min(number, rng.randrange(3))) for field in ("after", "after_any")}
        if rng.random() < 0.3:
            members[name] = [f"{name}-{job}" for job in range(3)]
            needs |= {"tags": {"sweep": name}, "max_running": 2}
        else:
            members[name] = [name]
        requests += [{"name": job, "wait": True, **needs} for job in members[name]]
    rng.shuffle(requests)
    return requests, members


@pytest.mark.parametrize("seed", range(30))
def test_a_job_runs_exactly_if_and_only_when_its_dependencies_allow(seed):
    rng = random.Random(seed)
    requests, members = random_requests(rng)
    bench = Bench(node(3))
    engine = bench.engine
    stored = {grant.id: grant for grant in bench.batch(*requests)}
    engine.chains.slice_size = 2

    def jobs_of(names):
        wanted = {job for name in names for job in members[name]}
        return [grant for grant in stored.values() if grant.name in wanted]

    for _ in range(2000):
        if not bench.state.grants:
            break
        for predecessor_id in list(engine.chains.missing):
            engine.chains.recall(predecessor_id, stored[predecessor_id])
        if active := bench.active():
            engine.lifecycle.release(bench.state.find(rng.choice(active)), int(rng.random() < 0.15))
        slots = [slot for grant in bench.state.grants.values() for slot in grant.slots if slot.state != "ready"]
        engine.lifecycle.confirm([replace(s, state="ended" if s.state == "ending" else "ready") for s in slots])
        engine.reconcile()
        changes = engine.take_changes()
        if rng.random() < 0.3:
            engine.undo(changes)
            engine.take_changes()
            continue
        stored |= {key: record for key, (_, record) in (changes.grants | changes.sweeps).items()}
        for grant in bench.state.grants.values():
            if grant.slots:
                assert all(job.result == "succeeded" for job in jobs_of(grant.request.after))
                assert not any(job.live for job in jobs_of(grant.request.after_any))

    assert not bench.state.grants
    for grant in jobs_of(members):
        has_failed_dependency = any(job.result != "succeeded" for job in jobs_of(grant.request.after))
        assert (grant.state == "refused") == has_failed_dependency
