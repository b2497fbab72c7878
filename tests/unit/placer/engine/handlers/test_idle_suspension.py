"""`suspend_idle_after`: idle suspendable grants give way, keep their state, and come back."""

from math import inf

import pytest

from gpuslice_placer.engine.handlers import resets, suspension
from gpuslice_placer.engine.lifecycle import idling
from gpuslice_shared.base.errors import Blocked
from gpuslice_shared.protocol.messages import DeviceUse, SlotStatus, Use
from gpuslice_sim.replay.fake_suspender import Copying
from tests.support.bookings import book
from tests.support.offline import Bench, node

LIMIT = 600


def notebooks(count=1, gpus=1, host=None, **fields):
    bench = Bench(node(gpus, **host or {}), queues={"default": {"quota": gpus, "suspend_idle_after": "10m"}})
    bench.many("book", count, **{"suspendable": True, "priority": 90} | fields)
    return bench


def report(bench, now, idle, peak_mib=1024):
    """Have the host report that all its slots have been idle for so long."""
    bench.until(now)
    use = Use(seconds=now, idle_seconds=idle, devices=(DeviceUse(peak_mib=peak_mib, mean_mib=peak_mib),))
    slots = bench.state.hosts["n"].slots.values()
    statuses = [SlotStatus(id=s.id, state="ready", revision=s.revision, phase=s.phase, use=use) for s in slots]
    bench.report("n", slots=tuple(statuses))
    bench.reconcile()


def test_an_idle_grant_gives_way_to_any_request_and_comes_back():
    bench = notebooks()
    report(bench, LIMIT - 1, LIMIT - 1)
    assert bench.acquire(priority=1).state == "refused"
    report(bench, LIMIT, LIMIT)
    assert bench["book0"].state == "active"
    assert bench.acquire("job", priority=1, preemptible=True).state == "active"
    assert bench["book0"].suspension.message == "It was idle, and was suspended to make room for job."
    bench.acquire("next", priority=1, wait=True)
    bench.release("job")
    assert (bench["next"].state, bench["book0"].state) == ("active", "suspended")
    bench.release("next")
    assert (bench["book0"].state, bench["book0"].started_at) == ("active", 0)


def test_work_takes_the_mark_off_and_only_suspendable_grants_get_one():
    bench = notebooks(gpus=2)
    bench.acquire("plain")
    report(bench, LIMIT, LIMIT)
    assert (bench["book0"].gives_way, bench["plain"].gives_way) == (True, False)
    report(bench, LIMIT + 5, 0)
    assert bench.acquire().state == "refused"


def test_its_owner_gets_it_back_in_line_and_then_has_the_whole_time_again():
    bench = notebooks()
    report(bench, LIMIT, LIMIT)
    bench.acquire("job", priority=1, suspendable=True)
    suspension.resume(bench.engine, bench["book0"])
    bench.reconcile()
    assert (bench["book0"].state, bench["job"].state) == ("active", "suspended")
    report(bench, 2 * LIMIT - 1, 2 * LIMIT - 1)
    assert bench["book0"].state == "active"
    report(bench, 2 * LIMIT, 2 * LIMIT)
    assert (bench["book0"].state, bench["job"].state) == ("suspended", "active")


def test_one_that_came_back_unasked_blocks_nobody_and_is_not_copied_for_each_gap():
    bench = notebooks()
    report(bench, LIMIT, LIMIT)
    bench.acquire("first")
    bench.release("first")
    report(bench, LIMIT + 10, 10)
    assert bench.acquire("second").state == "active"
    bench.release("second")
    report(bench, 2 * LIMIT + 9, 0)
    assert bench["book0"].state == "suspended"
    assert "so it stays away" in bench.engine.scheduler.explain(bench["book0"]).reason.message
    report(bench, 2 * LIMIT + 10, 0)
    assert bench["book0"].state == "active"
    report(bench, 2 * LIMIT + 200, 100)  # It has worked since it came back.
    assert not (bench["book0"].gives_way or bench["book0"].resumed_unasked)


def test_what_its_owner_suspends_during_that_pause_stays_so():
    bench = notebooks()
    for now, name in ((LIMIT, "first"), (LIMIT + 10, "second")):
        report(bench, now, LIMIT)
        bench.acquire(name)
        bench.release(name)
    suspension.suspend(bench.engine, bench["book0"], "ann")
    report(bench, 10 * LIMIT, 0)
    assert bench["book0"].state == "suspended"


def test_two_idle_grants_do_not_displace_each_other():
    bench = notebooks()
    report(bench, LIMIT, LIMIT)
    bench.acquire("other", suspendable=True)
    report(bench, 2 * LIMIT, LIMIT)
    assert (bench["book0"].state, bench["other"].gives_way) == ("suspended", True)


def test_only_the_shares_in_the_way_are_suspended():
    bench = notebooks(4, memory="2GiB")
    report(bench, LIMIT, LIMIT)
    assert bench.acquire(memory="5GiB").state == "active"
    assert len(bench.active("book")) == 2


@pytest.mark.parametrize("preemptible", [False, True])
@pytest.mark.parametrize("wanted", [{"gpus": 2}, {"cpus": 2}, {"host_memory": "8GiB"}])
def test_none_gives_way_where_its_cpus_or_the_copies_would_leave_no_room(wanted, preemptible):
    bench = notebooks(2, gpus=2, host={"memory": "15GiB", "cpus": 4}, cpus=2, preemptible=preemptible)
    report(bench, LIMIT, LIMIT)
    assert bench.acquire(wait=True, **wanted).state == "pending"
    assert bench.active() == ["book0", "book1"]


def test_one_whose_copy_finds_no_memory_is_told_once_and_loses_its_mark():
    bench = notebooks(2, gpus=2, host={"memory": "15GiB"})
    report(bench, LIMIT, LIMIT)
    assert bench.acquire().state == "active"
    assert bench.acquire().state == "refused"
    for later in (5, 10):
        report(bench, LIMIT + later, LIMIT)
    (notice,) = bench["book1"].notices
    assert "the copy needs 10 GiB of host memory" in notice.message
    assert not bench["book1"].gives_way


@pytest.mark.parametrize("preemptible", [False, True])
def test_one_that_the_driver_refuses_keeps_its_state_and_is_left_alone(preemptible):
    bench = notebooks(preemptible=preemptible)
    bench.fleet.suspender.default = Copying(suspend_fails=True)
    report(bench, LIMIT, LIMIT)
    bench.acquire("job", wait=True)
    report(bench, LIMIT + 60, LIMIT + 60)
    assert (bench["book0"].state, len(bench["book0"].notices), bench["job"].state) == ("active", 1, "pending")


def test_idle_and_busy_grants_are_suspended_together():
    bench = notebooks(gpus=2)
    report(bench, LIMIT, LIMIT)
    bench.acquire("busy", suspendable=True, priority=1)
    assert bench.acquire(gpus=2, wait=True).state == "active"
    assert (bench["book0"].suspension.cause, bench["busy"].suspension.cause) == ("idle", "preempted")


def test_the_cost_of_a_suspension_follows_the_measured_memory():
    bench = notebooks(gpus=2, priority=1)
    bench.at(100)
    bench.acquire("young", preemptible=True, priority=1)
    report(bench, 103, 0, peak_mib=2560)
    bench.acquire(wait=True)
    assert (bench["book0"].state, bench["young"].state) == ("suspended", "active")


@pytest.mark.parametrize(("queue", "state"), [({"suspend_idle_after": "10m"}, "active"), ({}, "expired")])
def test_release_idle_after_spares_a_grant_that_gives_way_by_suspension(queue, state):
    bench = Bench(node(2), queues={"default": {"quota": 2, "release_idle_after": "5m", **queue}})
    bench.acquire("book", suspendable=True)
    bench.acquire("plain")
    for now in (LIMIT, 2 * LIMIT):
        report(bench, now, now)
    assert (bench["book"].state, bench["plain"].state) == (state, "expired")


@pytest.mark.parametrize(
    ("memory", "grown_mib", "suspended"), [("1GiB", 2048, 0), ("3GiB", 4096, 1), ("8GiB", 6144, 2)]
)
def test_a_share_grows_only_into_the_quota_of_idle_grants_whose_copies_fit(memory, grown_mib, suspended):
    bench = Bench(node(1, memory=memory), queues={"default": {"quota": 0.6, "limit": 0.6}})
    (slot,) = bench.acquire("job", memory="2GiB", max_memory="8GiB").slots
    for name in ("first", "second"):
        idling.mark_idle(bench.engine.lifecycle, bench.acquire(name, memory="2GiB", suspendable=True), 0)
    bench.report("n", slots=(SlotStatus(id=slot.id, state="ready", uuids=slot.uuids, held_mib=(6144,)),))
    bench.reconcile()
    assert bench["job"].slots[0].devices[0].memory_mib == grown_mib
    assert [bench[name].state for name in ("first", "second")].count("suspended") == suspended


def test_the_gpu_of_a_suspended_grant_is_not_reset():
    bench = notebooks()
    inventory = bench.state.hosts["n"].inventory
    gpus = tuple(gpu.model_copy(update={"may_reset": True}) for gpu in inventory.gpus)
    bench.report("n", inventory=inventory.model_copy(update={"gpus": gpus, "id": "resettable"}))
    suspension.suspend(bench.engine, bench["book0"], "ann")
    bench.reconcile()
    assert bench["book0"].phase == "suspended"
    with pytest.raises(Blocked, match="has live grants: book0"):
        resets.begin(bench.state, bench.state.hosts["n"].gpus[0], "r1")


def test_it_comes_back_as_soon_as_maintenance_is_too_near_for_the_grant_that_had_reserved_its_gpu():
    bench = Bench(node(2), reserve_after="1m")
    bench.acquire("endless", gpus=1, preemptible=True)
    idling.mark_idle(bench.engine.lifecycle, bench.acquire("notebook", suspendable=True, time_limit="10m"), 0)
    bench.acquire("job", gpus=1)
    bench.acquire("wide", gpus=2, time_limit="30m", wait=True)
    bench.until(120)
    bench.release("job")
    book(bench, "repair", start="1h", hosts="n", maintenance=True)
    bench.until(1919)
    assert bench["notebook"].state == "suspended"
    bench.until(1922)
    assert (bench["notebook"].state, bench.engine.scheduler.wake_at) == ("active", inf)
