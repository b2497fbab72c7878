"""Retries in the engine: what is retried, when, at what size and where."""

import pytest

from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.engine.model.records import replace
from gpuslice_shared.base.errors import BadInput
from gpuslice_sim.replay import memory_use
from tests.support.offline import SOFT, Bench, device, node, outcome, places


def finish(bench, code, name="a", stopped_as=None):
    bench.engine.lifecycle.release(bench.state.find(name), code, stopped_as)
    bench.reconcile()


def run_out_of_memory(bench, name="a"):
    """Have the grant's first member killed for its memory, and wait for the next attempt."""
    bench.engine.lifecycle.put_slot(replace(bench[name].slots[0], out_of_memory=True))
    finish(bench, 137, name)
    bench.until(bench.engine.now + 600)
    assert bench[name].state == "active"


def test_a_failure_is_retried_under_one_id_after_longer_pauses_until_the_retries_are_used_up():
    bench = Bench(node(1))
    first = bench.acquire("a", retries=3)
    for attempt, pause in enumerate((2, 4, 8), 1):
        env = bench.view("a")["slots"][0]["env"]
        assert (env["GPUSLICE_ATTEMPT"], env["GPUSLICE_RESTARTS"]) == (str(attempt), str(attempt - 1))
        finish(bench, 7)
        failed_at, view = bench.engine.now, bench.view("a")
        assert (view["attempts"], view["retrying"], view["exit_code"]) == (attempt, True, None)
        assert outcome(bench["a"]) == "pending/retry"
        assert f"Attempt {attempt} of 4 failed with exit code 7." in bench["a"].reason.message
        bench.until(failed_at + 100)
        assert (bench["a"].id, bench["a"].started_at) == (first.id, failed_at + pause)
    finish(bench, 9)
    assert (bench["a"].result, bench["a"].exit_code, bench["a"].attempts) == ("failed", 9, 4)


def test_a_pause_leaves_the_room_to_others_and_each_attempt_is_accounted_by_itself():
    bench = Bench(node(1))
    bench.acquire("a", retries=1)
    bench.at(10)
    bench.engine.lifecycle.release(bench["a"], 1)
    bench.engine.lifecycle.confirm([replace(slot, state="ended") for slot in bench["a"].slots])
    assert [(run.started_at, run.gpu_seconds) for run in bench.state.changes.runs] == [(0, 10)]
    assert bench.acquire("b").state == "active"
    bench.until(20)
    assert outcome(bench["a"]) == "pending/capacity"  # It did not ask to wait, but a retry does.
    bench.release("b")
    bench.at(25)
    assert [(run.started_at, run.gpu_seconds) for run in bench.engine.lifecycle.runs()] == [(20, 5)]
    finish(bench, 0)
    assert (bench["a"].result, bench["a"].attempts) == ("succeeded", 2)


def test_a_repeated_exit_code_does_not_end_the_next_attempt():
    bench = Bench(node(1))
    bench.acquire("a", retries=1)
    for _ in range(2):
        bench.engine.lifecycle.release(bench["a"], 1)
    bench.reconcile()
    finish(bench, 1)
    bench.at(2)
    assert (bench["a"].state, bench["a"].attempts) == ("active", 2)


@pytest.mark.parametrize("when", ["active", "draining", "pausing"])
@pytest.mark.parametrize(("code", "stopped_as"), [(None, None), (130, "cancelled")])
def test_a_cancelled_job_is_never_retried(when, code, stopped_as):
    bench = Bench(node(1))
    bench.acquire("a", retries=5, tags={"detached": "n"})
    if when != "active":
        bench.engine.lifecycle.release(bench["a"], 1)
    if when == "pausing":
        bench.reconcile()
    finish(bench, code, stopped_as=stopped_as)
    assert (bench["a"].state, bench["a"].result, bench["a"].attempts) == ("released", "cancelled", 1)


@pytest.mark.parametrize(("retry_on", "attempts"), [([], 1), (["timed_out"], 3)])
def test_a_time_limit_is_retried_only_if_asked_and_a_late_exit_code_changes_nothing(retry_on, attempts):
    bench = Bench(node(1))
    bench.acquire("a", retries=2, retry_on=retry_on, time_limit="1m")
    bench.engine.advance(60)
    finish(bench, 0)
    bench.until(1000)
    assert (bench["a"].result, bench["a"].attempts) == ("timed_out", attempts)


def test_no_retry_is_made_that_could_not_meet_the_deadline():
    bench = Bench(node(1))
    bench.acquire("a", retries=2, time_limit="1h", deadline="90m", wait=True)
    bench.until(3000)
    finish(bench, 1)
    assert (bench["a"].result, bench["a"].exit_code) == ("failed", 1)


@pytest.mark.parametrize(("fields", "attempts"), [(SOFT, 1), ({"preemptible": True, "retry_on": ["preempted"]}, 2)])
def test_a_preemption_uses_up_a_retry_only_without_requeue(fields, attempts):
    bench = Bench(node(1))
    bench.acquire("a", retries=1, **fields)
    bench.acquire("urgent", priority=99, wait=True)
    bench.until(1000)
    bench.release("urgent")
    assert (bench["a"].state, bench["a"].attempts, bench["a"].restarts) == ("active", attempts, 1)


def test_after_a_lost_host_the_next_attempt_takes_no_room_until_its_holder_renews():
    bench = Bench(node(1, "n"), node(1, "m"))
    (host,) = (slot.host for slot in bench.acquire("a", retries=1, ttl="10m").slots)
    hosts.lose_slots(bench.engine, bench.state.hosts[host], "It restarted.")
    bench.until(500)
    assert outcome(bench["a"]) == "pending/renewal"
    bench.engine.lifecycle.renew(bench["a"])
    bench.reconcile()
    assert bench["a"].state == "active" and bench["a"].slots[0].host != host


def test_a_grant_whose_holder_is_gone_is_not_retried():
    bench = Bench(node(1))
    bench.acquire("a", retries=1, ttl="30s")
    bench.until(31)
    assert (bench["a"].state, bench["a"].result) == ("expired", "lost")


def test_a_dependent_waits_for_the_last_attempt():
    bench = Bench(node(2))
    first = bench.acquire("a", retries=1)
    bench.acquire("b", after=[first.id], wait=True)
    finish(bench, 1)
    bench.until(10)
    assert outcome(bench["b"]) == "pending/after"
    finish(bench, 0)
    assert bench["b"].state == "active"


def test_an_undone_retry_leaves_the_attempt_running():
    bench = Bench(node(1))
    before = bench.acquire("a", retries=1)
    with bench.engine.lifecycle.checkpoint():
        finish_slots = bench.engine.lifecycle.release(before, 1).slots
        bench.engine.lifecycle.confirm([replace(slot, state="ended") for slot in finish_slots])
        assert bench.state.grants[before.id].held
    bench.until(100)
    assert bench["a"] == before


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_gpu_that_has_faulted_is_used_again_only_if_no_other_has_room(gpus):
    bench = Bench(node(gpus))
    faulty = device(bench.acquire("a", retries=1)).index
    bench.report("n", {faulty: {"problem": "Xid 79"}})
    finish(bench, 1)
    bench.report("n")
    bench.until(10)
    assert places(bench["a"]) == [("n", (faulty + 1) % gpus)]


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({"memory": "1GiB", "max_memory": "3GiB"}, [2048, 3072, 3072]),
        ({"memory": "1GiB", "max_memory": "3GiB", "isolation": "mps"}, [2048, 3072, 3072]),
        ({"fraction": 0.1, "max_memory": "3GiB"}, [2048, 3072, 3072]),
        ({"fraction": 0.3}, [6144, 10240, 10240]),
        ({"memory": "2GiB"}, [4096, 8192, 10240, 10240]),
        ({}, [10240]),
    ],
)
def test_the_size_doubles_up_to_max_memory_or_the_largest_gpu(fields, sizes):
    bench = Bench(node(1))
    first = bench.acquire("a", retries=5, **fields)
    for size in sizes:
        run_out_of_memory(bench)
        assert device(bench["a"]).memory_mib == size
    assert bench.acquire("a", retries=5, **fields).id == first.id  # The first request still finds its grant.


def test_a_mig_instance_is_followed_by_a_larger_one():
    bench = Bench({"name": "n", "gpu": "a100-80gb", "gpus": 1})
    before = device(bench.acquire("a", retries=1, mig_profile="1g.10gb"))
    run_out_of_memory(bench)
    after = device(bench["a"])
    assert after.isolation == "mig" and 2 * before.memory_mib <= after.memory_mib < 3 * before.memory_mib


def test_host_memory_doubles_if_that_is_what_ran_out():
    bench = Bench(node(1))
    bench.acquire("a", retries=1, memory="1GiB", host_memory="2GiB")
    bench.at(1)
    bench.engine.lifecycle.notify(bench["a"], "n", "out_of_memory", "The kernel killed a process.")
    run_out_of_memory(bench)
    assert (device(bench["a"]).memory_mib, bench["a"].slots[0].host_memory_mib) == (1024, 4096)


def test_the_size_stays_within_the_queues_quota():
    bench = Bench(node(1), queues={"small": {"quota": 0.5}})
    bench.acquire("a", retries=1, memory="4GiB", queue="small")
    run_out_of_memory(bench)
    assert device(bench["a"]).memory_mib == 5120


def test_each_role_of_a_gang_doubles_its_own_size():
    bench = Bench(node(2))
    bench.acquire("a", retries=1, memory="1GiB", roles={"x": {}, "y": {"memory": "2GiB"}, "z": {"gpus": 0}})
    run_out_of_memory(bench)
    assert [[each.memory_mib for each in slot.devices] for slot in bench["a"].slots] == [[2048], [4096], []]


def test_replay_retries_a_job_that_uses_too_much_memory():
    bench = Bench(node(1))
    memory_use.apply(bench.engine, bench.acquire("a", retries=1, memory="2GiB"), 3000, None)
    bench.reconcile()
    assert "ran out of memory" in bench["a"].reason.message and "4 GiB" in bench["a"].reason.message


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"retries": -1}, "retries"),
        ({"retries": 1, "retry_on": ["cancelled"]}, "retry_on"),
        ({"retry_on": ["timed_out"]}, "needs retries"),
        ({"memory": "1GiB", "max_memory": "2GiB", "isolation": "mps"}, "with retries"),
    ],
)
def test_bad_requests_are_named(fields, message):
    with pytest.raises(BadInput, match=message):
        Bench(node(1)).acquire("a", **fields)
