"""The rule of turnover: on a busy fleet, a request waits for one copy's time before work is suspended for it."""

import pytest

from tests.support.offline import Bench, node
from tests.support.shadow import Shadowed

URGENT = {"priority": 60, "wait": True}


def after_an_end(at, **terms):
    """Return a full host on which work of one GPU ended at that time. It is 100 s, and a suspension counts as 8 s."""
    bench = Bench(node(2))
    bench.many("job", 2, **terms or {"suspendable": True})
    bench.at(at)
    bench.release("job1")
    bench.acquire("next", **terms or {"suspendable": True})
    bench.at(100)
    return bench


def test_a_request_takes_the_gpu_of_work_that_ends_within_a_copys_time():
    bench = after_an_end(95)
    message = bench.acquire("urgent", **URGENT).reason.message
    assert message.endswith("would make room, but other work is likely to end sooner, so that is put off for 8s.")
    bench.until(107)
    bench.release("next")
    assert (bench.active(), bench["job0"].slots[0].revision) == (["job0", "urgent"], 0)


def test_it_waits_no_longer_than_that_however_much_work_ends():
    bench = after_an_end(95)
    bench.acquire("urgent", **URGENT)
    bench.acquire("ahead", priority=70, wait=True)
    bench.until(107)
    bench.release("next")
    assert bench.active() == ["ahead", "job0"]
    bench.until(108)
    assert bench.active() == ["ahead", "urgent"]


@pytest.mark.parametrize(("ended_at", "gpus"), [(92, 1), (99, 2)])
def test_it_does_not_wait_if_no_work_of_its_size_has_ended_lately(ended_at, gpus):
    assert after_an_end(ended_at).acquire(gpus=gpus, **URGENT).state == "active"


def test_a_stop_is_not_put_off():
    assert after_an_end(95, preemptible=True).acquire(**URGENT).state == "active"


def test_work_that_was_stopped_to_make_room_does_not_count_as_ended():
    bench = Bench(node(2))
    bench.acquire("job", suspendable=True)
    bench.acquire("young", preemptible=True)
    bench.acquire("first", **URGENT)
    bench.acquire("second", **URGENT)
    assert bench.active() == ["first", "second"]


def test_a_shadow_engine_waits_too():
    bench = after_an_end(95)
    bench.engine.scheduler.steps_for_cycle = 0
    bench.acquire("urgent", **URGENT)
    Shadowed(bench).settle()
    assert bench.active() == ["job0", "next"]


@pytest.mark.parametrize(("hosts", "state"), [("x", "active"), ("x,y", "pending")])
def test_only_ends_on_hosts_that_it_may_use_count(hosts, state):
    bench = Bench(node(1, "x"), node(1, "y"))
    bench.acquire("job", hosts="x", suspendable=True)
    bench.acquire("short")
    bench.release("short")
    bench.acquire("next")
    assert bench.acquire(hosts=hosts.split(","), **URGENT).state == state


def test_it_does_not_wait_for_room_that_its_limit_would_keep_it_from():
    bench = Bench(node(2), queues={"a": {"quota": 1, "limit": 1}, "b": {"quota": 1}})
    bench.acquire("job", queue="a", suspendable=True)
    bench.acquire("short", queue="b")
    bench.release("short")
    assert bench.acquire(queue="a", **URGENT).state == "active"


def test_a_later_request_does_not_take_its_victim_meanwhile():
    bench = after_an_end(95)
    bench.release("next")
    bench.acquire("firm")
    bench.at(106)
    bench.acquire("urgent", priority=90, wait=True)
    bench.at(110)  # The last end is now too long ago for a new request to wait by itself.
    message = bench.acquire("later", memory="5GiB", **URGENT).reason.message
    assert message.endswith("but an earlier request may need that room, so that is put off for 4s.")
    bench.until(114)
    assert bench.active() == ["firm", "urgent"]


def test_the_reason_counts_the_victims_that_would_be_stopped_too():
    bench = Bench(node(2))
    bench.acquire("short", gpus=2)
    bench.release("short")
    bench.acquire("job", suspendable=True)
    bench.acquire("soft", preemptible=True)
    assert "Stopping 2 grants would make room" in bench.acquire(gpus=2, **URGENT).reason.message
