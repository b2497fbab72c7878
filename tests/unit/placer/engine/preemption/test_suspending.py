"""Suspension in place of a stop: its cost, the memory for the copies, and what happens when it cannot be done."""

import random

import pytest

from gpuslice_placer.engine.lifecycle import idling
from gpuslice_placer.engine.model.booked_room import BookedGpu, Room
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_sim.replay.fake_suspender import Copying
from tests.support.offline import SOFT, Bench, node, outcome
from tests.support.seeds import seed_count
from tests.support.shadow import Shadowed

URGENT = {"priority": 60, "wait": True}
BOTH = {"suspendable": True, "preemptible": True}


def states(bench, *names):
    return [bench[name].state for name in names]


def notices(bench, name):
    return [notice.message for notice in bench[name].notices]


@pytest.mark.parametrize("terms", [{"suspendable": True}, BOTH, BOTH | SOFT])
def test_a_higher_priority_suspends_and_starts_once_the_gpu_is_free(terms):
    bench = Bench(node(1))
    bench.fleet.suspender.default = Copying(suspend_time=30)
    bench.acquire("job", **terms)
    assert bench.acquire("urgent", **URGENT).state == "pending"
    assert (bench["job"].phase, bench.state.hosts["n"].booked_memory_mib) == ("suspending", 10240)
    assert "the work in its way has been suspended" in bench["urgent"].reason.message
    bench.until(30)
    assert states(bench, "job", "urgent") == ["suspended", "active"]
    bench.release("urgent")
    assert (bench["job"].state, bench["job"].started_at, notices(bench, "job")) == ("active", 0, [])


def test_suspendable_work_borrows_and_gives_a_quota_back():
    bench = Bench(node(2), queues={"a": {"quota": 0}, "b": {"quota": 2}})
    assert outcome(bench.acquire("firm", queue="a")) == "refused/quota"
    bench.many("job", 2, queue="a", suspendable=True)
    assert bench.acquire(queue="b", wait=True).state == "active"
    assert states(bench, "job0", "job1") == ["active", "suspended"]


@pytest.mark.parametrize(("age", "expected"), [(9, ["suspended", "active"]), (7, ["active", "preempted"])])
def test_a_suspension_costs_the_time_to_copy_out_and_in(age, expected):
    bench = Bench(node(2))
    bench.acquire("old", suspendable=True)
    bench.at(1000)
    bench.acquire("young", preemptible=True)
    bench.at(1000 + age)  # Copying 10 GiB out and in is taken to last 8 s.
    bench.acquire(**URGENT)
    assert states(bench, "old", "young") == expected


@pytest.mark.parametrize("started_at", [0, 9_999])
def test_a_fair_share_waits_until_the_copy_is_worth_it_whatever_the_victims_age(started_at):
    bench = Bench(node(2), queues={"a": {"quota": 0}, "b": {"quota": 0}})
    bench.at(started_at)
    bench.many("job", 2, queue="a", suspendable=True)
    bench.at(10_000)
    waiting = bench.acquire("other", queue="b", **SOFT)
    assert "Suspending 1 grant would make room, but lose 8s of GPU time" in waiting.reason.message
    bench.until(10_079)
    assert bench["other"].state == "pending"
    bench.until(10_080)
    assert states(bench, "job1", "other") == ["suspended", "active"]


def test_the_copies_of_all_victims_must_fit_together_and_the_youngest_is_stopped():
    bench = Bench(node(3, memory="25GiB"))
    for at in range(3):
        bench.at(100 * at)
        bench.acquire(f"job{at}", **BOTH)
    bench.at(300)
    assert bench.acquire("wide", gpus=3, **URGENT).state == "active"
    assert states(bench, "job0", "job1", "job2") == ["suspended", "suspended", "preempted"]
    cause = "the copy needs 10 GiB of host memory, and n has 5 GiB free"
    assert notices(bench, "job2") == [f"It could not be suspended ({cause}), so it is stopped instead."]


def test_without_memory_work_that_is_not_preemptible_runs_on_until_there_is_some():
    bench = Bench(node(1, memory="16GiB"))
    bench.acquire("hog", gpus=0, host_memory="8GiB")
    bench.acquire("job", suspendable=True)
    message = bench.acquire("urgent", **URGENT).reason.message
    assert "job cannot be suspended: the copy needs 10 GiB of host memory, and n has 8 GiB free" in message
    bench.acquire("second", **URGENT)
    (notice,) = notices(bench, "job")
    assert notice.startswith("It could not be suspended for urgent (the copy needs")
    bench.release("hog")
    assert states(bench, "job", "urgent") == ["suspended", "active"]


@pytest.mark.parametrize("needs", [{"cpus": 6}, {"host_memory": "10GiB"}])
@pytest.mark.parametrize(("preemptible", "expected"), [(True, ["preempted", "active"]), (False, ["active", "pending"])])
def test_a_suspension_frees_neither_cpus_nor_host_memory(needs, preemptible, expected):
    bench = Bench(node(1, cpus=8, memory="16GiB"))
    bench.acquire("job", suspendable=True, preemptible=preemptible, cpus=4)
    bench.acquire("urgent", **URGENT, **needs)
    assert states(bench, "job", "urgent") == expected
    (notice,) = notices(bench, "job")
    assert notice.endswith("so it is stopped instead." if preemptible else "so it runs on.")


def test_a_request_that_needs_the_cpus_of_suspendable_work_is_told_so():
    bench = Bench(node(1, cpus=8))
    bench.acquire("job", suspendable=True, cpus=4)
    waiting = bench.acquire("urgent", cpus=6, **URGENT)
    assert (
        "Stopping 1 grant would make room, but job may only be suspended, which frees no CPUs" in waiting.reason.message
    )


def test_memory_that_a_stopped_victim_has_yet_to_free_holds_no_copy():
    bench = Bench(node(2, memory="16GiB"))
    bench.acquire("large", preemptible=True, host_memory="12GiB")
    bench.acquire("job", suspendable=True)
    bench.acquire("wide", gpus=2, **URGENT)
    assert states(bench, "large", "job", "wide") == ["active", "active", "pending"]


def test_another_host_is_used_where_one_has_no_memory():
    bench = Bench(node(1, "small", memory="8GiB"), node(1, "large"))
    bench.acquire("kept", hosts="large", suspendable=True)
    bench.acquire("cheap", hosts="small", suspendable=True)
    bench.acquire(**URGENT)
    assert states(bench, "kept", "cheap") == ["suspended", "active"]


def test_after_a_refusal_preemptible_work_is_stopped():
    bench = Bench(node(1))
    bench.fleet.suspender.default = Copying(suspend_fails=True)
    bench.acquire("job", **BOTH)
    bench.acquire("urgent", **URGENT)
    assert states(bench, "job", "urgent") == ["preempted", "active"]


def test_after_a_refusal_other_work_runs_on_and_is_tried_again_much_later():
    bench = Bench(node(1))
    bench.fleet.suspender.default = Copying(suspend_time=5, suspend_fails=True)
    bench.acquire("job", suspendable=True)
    bench.acquire("urgent", **URGENT)
    bench.until(1800)
    assert notices(bench, "job") == ["It could not be suspended (the driver refused), so it runs on."]
    assert "its last suspension failed" in bench["urgent"].reason.message
    bench.fleet.suspender.default = Copying()
    bench.until(1805)
    assert states(bench, "job", "urgent") == ["suspended", "active"]


def test_min_runtime_counts_afresh_from_a_resume():
    bench = Bench(node(1), queues={"default": {"quota": 1, "min_runtime": "100s"}})
    bench.acquire("job", suspendable=True)
    bench.at(100)
    bench.acquire("first", **URGENT)
    bench.at(200)
    bench.release("first")
    bench.acquire("second", **URGENT)
    bench.until(299)
    assert bench["job"].state == "active"
    bench.until(300)
    assert states(bench, "job", "second") == ["suspended", "active"]


def test_a_plan_from_a_shadow_engine_is_dropped_once_its_memory_is_gone():
    bench = Bench(node(1, memory="16GiB"), queues={"default": {"quota": 1, "reclaim_after": "100s"}})
    bench.acquire("job", suspendable=True)
    urgent = bench.acquire("urgent", **URGENT)
    preemptor, entry = bench.engine.scheduler.preemptor, bench.engine.scheduler.accounts.entries[urgent.id]
    preemptor.candidates.sync()
    plan = preemptor.find_plan(entry, 100, may_move=False)
    assert preemptor.confirm(entry, plan, 100).suspended == {bench["job"].id: 8}
    bench.acquire("hog", gpus=0, host_memory="8GiB")
    assert preemptor.confirm(entry, plan, 100) is None


def book(bench, start=0, **fields):
    gpus = tuple(sorted(BookedGpu("n", gpu.uuid) for gpu in bench.state.hosts["n"].gpus))
    bench.state.put_booking("b", Booking("b", start, 7200, hosts=("n",), room=Room(gpus), **fields))


@pytest.mark.parametrize(
    ("memory", "preemptible", "expected"),
    [
        ("20GiB", False, ["suspended", "suspended", "active"]),
        ("15GiB", True, ["suspended", "preempted", "active"]),
        ("15GiB", False, ["active", "active", "pending"]),
    ],
)
def test_a_bookings_owner_has_its_borrowers_suspended(memory, preemptible, expected):
    bench = Bench(node(2, memory=memory))
    book(bench, user="ann")
    for at in range(2):
        bench.at(100 * at)
        bench.acquire(f"job{at}", user="bob", suspendable=True, preemptible=preemptible)
    bench.acquire("own", gpus=2, time_limit="1h", wait=True)
    assert states(bench, "job0", "job1", "own") == expected


def test_work_that_can_only_be_suspended_keeps_out_of_maintenance():
    bench = Bench(node(1))
    book(bench, start=3600, maintenance=True)
    assert bench.acquire(suspendable=True).state == "refused"
    assert bench.acquire(**BOTH).state == "active"


def test_a_search_on_a_shadow_engine_tells_the_grant_that_runs_on():
    bench = Bench(node(1, memory="8GiB"))
    bench.acquire("job", suspendable=True)
    bench.engine.scheduler.steps_for_cycle = 0
    bench.acquire("urgent", **URGENT)
    Shadowed(bench).settle()
    (notice,) = notices(bench, "job")
    assert notice.endswith("so it runs on.")


@pytest.mark.parametrize("seed", range(seed_count(2)))
def test_under_random_work_copies_never_overbook_and_only_preemptible_work_is_stopped(seed):
    rng = random.Random(seed)
    queue = {"quota": 2, "limit": 4, "suspend_idle_after": "1m"}
    bench = Bench(node(2, "x", memory="24GiB", cpus=8), node(3, "y", memory="24GiB"), queues={"a": queue, "b": queue})
    bench.fleet.suspender.default = Copying(suspend_time=5, resume_time=5)
    for step in range(30):
        size = rng.choice([{}, {"memory": "3GiB"}, {"memory": "6GiB"}])
        kind = rng.choice([{"suspendable": True} | size, BOTH | size, SOFT | size, size, {"gpus": 2}])
        terms = {"queue": rng.choice("ab"), "priority": rng.choice([10, 50, 90]), "time_limit": "5m", "wait": True}
        bench.acquire(f"job{step}", cpus=rng.choice([0, 3]), host_memory=rng.choice(["1GiB", "4GiB"]), **kind | terms)
        idle = [grant for grant in bench.state.grants.values() if grant.suspends_for_others and rng.random() < 0.1]
        for grant in idle:
            idling.mark_idle(bench.engine.lifecycle, grant, 0)
        bench.until(20 * step + rng.choice([1, 19]))
        for host in bench.state.hosts.values():
            assert min(host.free_memory_mib, host.free_millicores) >= 0
            assert all(gpu.granted_mib <= gpu.usable_mib for gpu in host.gpus)
    bench.until(10_000)
    for paused in list(bench.state.grants.values()):  # No host reports here, and only a report ends such a pause.
        assert (paused.suspension.cause, paused.suspension.resumes) == ("idle", "on_request")
        bench.release(paused.name)
    assert all(grant.request.preemptible for grant in bench.grants.values() if grant.preemptions)
    assert any(grant.suspended_seconds for grant in bench.grants.values())
