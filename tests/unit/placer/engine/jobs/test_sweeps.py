"""A sweep's cap, its counts, and its place among its user's other requests."""

import random

import pytest

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import grants as handlers
from gpuslice_placer.engine.handlers import recovery
from gpuslice_placer.engine.jobs import sweeps
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.records import Hold, replace
from gpuslice_placer.engine.shadow import batch
from gpuslice_placer.engine.shadow.snapshot import Shadow, Snapshot
from gpuslice_placer.notifications import user_events
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.spec.request import Request, Update
from tests.support.offline import Bench, node, outcome


def job(sweep="grid", **fields):
    return {"tags": {"sweep": sweep}, "wait": True, **fields}


def record(bench, name="grid", user="ann"):
    return bench.state.sweep_names[user, name]


def set_cap(bench, cap):
    bench.engine.sweeps.set_cap(record(bench), cap)
    bench.reconcile()


@pytest.mark.parametrize("together", [True, False])
def test_a_cap_limits_what_runs_and_the_rest_is_no_demand(together):
    bench = Bench(node(8))
    if together:
        bench.many("g", 5, **job(max_running=2))
    else:
        for number in range(5):
            bench.acquire(f"g{number}", **job(max_running=2))
    assert (bench.active(), outcome(bench["g2"])) == (["g0", "g1"], "pending/sweep")
    assert len(bench.engine.scheduler.pending) == 0
    bench.release("g0")
    assert bench.active() == ["g1", "g2"]


def test_an_update_raises_lowers_and_lifts_the_cap_and_a_later_job_does_not_undo_it():
    bench = Bench(node(8))
    bench.many("g", 7, **job(max_running=1))
    set_cap(bench, 3)
    bench.acquire("g7", **job(max_running=1))
    assert (bench.active(), record(bench).max_running) == (["g0", "g1", "g2"], 3)
    set_cap(bench, 1)
    bench.release("g0")
    bench.release("g1")
    assert bench.active() == ["g2"]
    set_cap(bench, 0)
    assert len(bench.active()) == 6


def test_a_job_that_will_not_wait_is_refused_at_the_cap():
    bench = Bench(node(8))
    grants = bench.many("g", 2, **job(max_running=1, wait=False))
    assert [outcome(grant) for grant in grants] == ["active", "refused/sweep"]
    assert record(bench).results == {"failed": 1}


def test_a_cap_needs_a_sweep():
    with pytest.raises(BadInput, match="max_running: caps a sweep"):
        Request.parse({"max_running": 2})


def test_a_name_is_per_user_and_begins_a_new_sweep_once_all_jobs_have_ended():
    bench = Bench(node(8))
    bench.many("a", 3, **job(max_running=2))
    bench.many("b", 3, **job(user="bob"))
    assert bench.active() == ["a0", "a1", "b0", "b1", "b2"]
    first = record(bench)
    bench.release("a2")
    bench.engine.lifecycle.end(replace(bench["a0"], exit_code=3), "released")
    bench.reconcile()
    assert record(bench).results == {"cancelled": 1, "failed": 1}
    bench.release("a1")
    assert first.id not in bench.state.sweeps

    bench.many("a", 3, **job())
    assert (record(bench).results, len(bench.active("a"))) == ({}, 3)
    assert record(bench).id != first.id


@pytest.mark.parametrize("cap", [None, 1, 3])
@pytest.mark.parametrize("seconds", [0, 10])
def test_a_later_single_request_goes_before_the_sweeps_next_job(cap, seconds):
    bench = Bench(node(1))
    bench.many("g", 5, **job(max_running=cap))
    bench.at(seconds)
    bench.acquire("single", wait=True)
    bench.at(2 * seconds)
    bench.release("g0")
    assert bench.active() == ["single"]
    bench.at(3 * seconds + 1)
    bench.acquire("later", wait=True)
    bench.release("single")
    assert bench.active() == ["g1"]


def test_two_sweeps_of_one_user_take_turns_and_priority_still_goes_first():
    bench = Bench(node(1))
    bench.many("a", 3, **job("a"))
    bench.many("b", 3, **job("b"))
    bench.acquire("low", wait=True, priority=1)
    order = []
    while active := bench.active():
        order += active
        bench.at(len(order))
        bench.release(active[0])
    assert order == ["a0", "b0", "a1", "b1", "a2", "b2", "low"]


def test_a_raised_priority_takes_the_place_of_an_admitted_job():
    bench = Bench(node(1))
    bench.acquire("other")
    bench.many("g", 4, **job(max_running=1))
    handlers.update(bench.engine, bench["g3"], Update(priority=60), may_delay=False)
    bench.reconcile()
    bench.release("other")
    assert bench.active() == ["g3"]


def test_a_job_with_another_hold_takes_no_place_and_cannot_pass_the_cap():
    bench = Bench(node(2))
    bench.acquire("other", gpus=2)
    bench.many("g", 2, **job(max_running=1))
    bench.engine.lifecycle.hold(bench["g0"], Hold("pause", "It pauses.", until=30))
    bench.release("other")
    assert (bench.active(), outcome(bench["g0"])) == (["g1"], "pending/pause")
    bench.until(31)
    assert (bench.active(), outcome(bench["g0"])) == (["g1"], "pending/sweep")


def test_a_restart_keeps_the_counts_and_an_updated_cap():
    bench = Bench(node(1))
    bench.many("g", 4, **job(max_running=1))
    bench.release("g0")
    set_cap(bench, 2)
    state, engine = bench.state, Engine("1", 5)
    hosts = {name: host.record for name, host in state.hosts.items()}
    recovery.load(engine, hosts, list(state.grants.values()), (), list(state.sweeps.values()))
    engine.reconcile()
    assert engine.state.sweeps == state.sweeps
    assert [grant.name for grant in engine.state.grants.values() if grant.held] == ["g3"]


def test_a_batch_from_a_shadow_engine_cannot_pass_a_cap_that_was_reached_meanwhile():
    bench = Bench(node(8))
    bench.acquire("first", **job(max_running=2))
    submissions = [Submission(Request.parse(job(name=f"g{number}")), "ann") for number in range(3)]
    shadow = Shadow(bench.engine, "fragmentation").load(batch.begin(bench.engine, 3))
    proposal = batch.search(shadow, submissions)
    assert [outcome(grant) for grant in proposal.grants] == ["preparing", "pending/sweep", "pending/sweep"]
    bench.acquire("second", **job())
    list(batch.adopt(bench.engine, proposal))
    bench.reconcile()
    assert bench.active() == ["first", "second"]


@pytest.mark.parametrize("cap", [None, 2])
def test_a_release_and_an_update_change_as_many_records_in_a_large_sweep_as_in_a_small_one(monkeypatch, cap):
    monkeypatch.setattr(sweeps, "MAX_QUEUED", 10)

    def changed(size):
        bench = Bench(node(2))
        bench.many("g", size, **job(max_running=cap))
        counts = [len(bench.engine.scheduler.pending)]
        bench.engine.lifecycle.end(bench["g0"], "released")
        counts.append(len(bench.fleet.reconcile()))
        for new_cap in (1, 10**6):
            bench.engine.sweeps.set_cap(record(bench), new_cap)
            counts.append(len(bench.fleet.reconcile()))
        return counts

    assert changed(30) == changed(600)


@pytest.mark.parametrize("seed", range(10))
def test_random_events_and_undos_keep_the_cap_and_the_counts(monkeypatch, seed):
    monkeypatch.setattr(sweeps, "MAX_QUEUED", 3)
    rng, bench = random.Random(seed), Bench(node(4))
    state, engine = bench.state, bench.engine
    shadow = Shadow(engine, "fragmentation")
    submitted = 0

    def event(step):
        if not state.grants or rng.random() < 0.45:
            bench.submit(f"g{step}", **job(max_running=2, priority=rng.choice([50, 60])))
            return 1
        if rng.random() < 0.8:
            engine.lifecycle.end(rng.choice(list(state.grants.values())), "released")
        else:
            engine.sweeps.set_cap(record(bench), rng.randrange(4))
        engine.reconcile()
        return 0

    for step in range(80):
        before, active_before = dict(state.sweeps), len(bench.active())
        added = event(step)
        if rng.random() < 0.2:
            engine.undo(engine.take_changes())
            engine.take_changes()
            assert state.sweeps == before
        else:
            submitted += added
        bench.reconcile()
        assert shadow.load(Snapshot(engine)).state.sweep_names == state.sweep_names
        if not state.grants:
            assert not (state.sweeps or state.sweep_jobs)
            submitted = 0
            continue
        sweep, active = record(bench), len(bench.active())
        assert sum(sweep.results.values()) + len(state.grants) == submitted
        wanted = min(sweep.max_running or 4, len(state.grants))
        assert wanted <= active <= max(wanted, active_before)


def test_a_job_that_is_retried_gives_up_its_place_meanwhile_and_is_counted_once():
    bench = Bench(node(2))
    bench.many("g", 3, **job(max_running=1, retries=1))
    bench.engine.lifecycle.release(bench["g0"], 1)
    bench.reconcile()
    bench.until(3600)
    assert (bench.active(), record(bench).results) == (["g1"], {})
    for name in ("g1", "g0"):
        bench.engine.lifecycle.release(bench[name], 0)
        bench.reconcile()
    assert (bench.active(), record(bench).results) == (["g2"], {"succeeded": 2})


def test_a_job_that_may_not_start_yet_leaves_its_place_to_one_that_may():
    bench = Bench(node(2))
    bench.acquire("late", **job(max_running=1, earliest="5h"))
    assert bench.acquire("now", **job()).state == "active"
    bench.release("now")
    bench.until(6 * 3600)
    assert bench["late"].started_at == 5 * 3600


def test_a_dry_run_that_raises_the_cap_answers_as_the_real_call_and_keeps_nothing():
    bench = Bench(node(4))
    bench.many("g", 2, **job(max_running=1))
    before = record(bench), dict(bench.state.grants)
    request = job(name="more", max_running=3)
    assert bench.batch(request, dry_run=True)[0].state == "active"
    assert (record(bench), bench.state.grants) == before
    assert bench.batch(request)[0].state == "active"


def test_a_sweeps_end_is_told_of_though_its_last_job_did_not_ask():
    bench = Bench(node(1))
    bench.acquire("asks", **job(notify="end"))
    bench.acquire("silent", **job())
    bench.release("asks")
    bench.engine.lifecycle.release(bench["silent"])
    bench.engine.lifecycle.confirm([replace(slot, state="ended") for slot in bench["silent"].slots])
    (notification,) = user_events.of_commit(bench.engine, bench.engine.take_changes())
    assert notification.subject == "Sweep grid has ended: 2 succeeded"


def first_of_two(**tags):
    """Return a bench on which one job of a sweep of two has succeeded, and a grant that comes after the sweep."""
    bench = Bench(node(2))
    bench.acquire("g0", tags={"sweep": "grid", "sweep_size": "2"} | tags, notify=["fail"])
    bench.acquire("report", after=["grid"], wait=True)
    bench.engine.lifecycle.release(bench["g0"], 0)
    bench.reconcile()
    return bench


def test_a_sweep_waits_for_the_jobs_that_were_announced():
    bench = first_of_two()
    bench.until(sweeps.AWAIT_JOBS_S - 1)
    bench.acquire("g1", tags={"sweep": "grid", "sweep_size": "2"})
    bench.until(3 * sweeps.AWAIT_JOBS_S)
    assert outcome(bench["report"]) == "pending/after"
    bench.release("g1")
    assert bench.active() == ["report"]


def test_a_sweep_whose_submitter_is_gone_ends_with_its_missing_jobs_lost():
    bench = first_of_two()
    assert bench.engine.next_due() == sweeps.AWAIT_JOBS_S
    bench.engine.advance(sweeps.AWAIT_JOBS_S)
    bench.engine.reconcile()
    (told,) = user_events.of_commit(bench.engine, bench.state.changes)
    assert told.subject == "Sweep grid has ended: 1 lost, 1 succeeded"
    bench.reconcile()
    assert outcome(bench["report"]) == "refused/after"
    assert (bench.state.sweeps, bench.engine.next_due()) == ({}, None)


@pytest.mark.parametrize("tags", [{"detached": "n"}, {"sweep_size": "many"}, {"sweep_size": "1"}])
def test_a_sweep_that_expects_no_more_jobs_ends_at_once(tags):
    assert first_of_two(**tags).active() == ["report"]
