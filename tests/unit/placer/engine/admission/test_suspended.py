"""Suspended grants in line: their place, their GPU, their reasons, and the commands that suspend and resume them."""

from functools import partial

import pytest

from gpuslice_placer.engine.handlers import cordons, hosts, pins
from gpuslice_placer.engine.handlers import suspension as commands
from gpuslice_placer.engine.lifecycle import suspension
from gpuslice_placer.engine.model.booked_room import BookedGpu, Room
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.views.forecast import with_forecast
from gpuslice_shared.base.errors import Blocked
from gpuslice_shared.protocol.messages import SlotStatus
from tests.support.offline import Bench, device, node, outcome, places
from tests.support.shadow import Shadowed

JOB = {"suspendable": True, "wait": True}


def suspend(bench, name):
    commands.suspend(bench.engine, bench[name], "ann")
    bench.reconcile()


def resume(bench, name):
    commands.resume(bench.engine, bench[name])
    bench.reconcile()


def suspend_idle(bench, name):
    """Suspend the grant as if it had given way while idle, and leave the reconciling to the caller."""
    suspension.suspend(bench.engine.lifecycle, bench[name], "idle", "It was idle.")


def behind(bench, name, *others):
    """Put the grant in line for its GPU, behind requests that start while it is suspended."""
    suspend(bench, name)
    for fields in others:
        assert outcome(bench.acquire(**fields)) == "active"
    resume(bench, name)
    assert bench[name].in_line


def without_suspension(bench, host):
    bench.report(host, inventory=bench.state.hosts[host].inventory.model_copy(update={"capabilities": (), "id": "old"}))


def test_suspendable_work_goes_only_to_hosts_that_offer_suspension():
    bench = Bench(node(1, "a"), node(1, "b"))
    without_suspension(bench, "a")
    assert places(bench.acquire("first", **JOB)) == [("b", 0)]
    assert outcome(bench.acquire("second", **JOB)) == "pending/capacity"
    assert ("on a host that does not offer suspension", 1) in bench.engine.scheduler.explain(bench["second"]).filters
    assert places(bench.acquire()) == [("a", 0)]
    without_suspension(bench, "b")
    assert bench.acquire(**JOB).reason.message.startswith("No host offers suspension, which a host does once `gpusl")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (JOB | {"models": "h100"}, "the nearest of that model is GPU 0 of big, on a host that does not offer suspen"),
        (JOB | {"memory": "60GiB"}, "No host that offers suspension could hold 60 GiB even if empty"),
        ({"models": "h100", "hosts": "n"}, "of that model is GPU 0 of big, on a host that the request does not name"),
        ({"models": "h200", "hosts": "n"}, "No host could hold 1 whole GPU even if empty: no GPU is of that model"),
    ],
)
def test_a_refusal_does_not_deny_the_gpus_of_a_host_that_is_ruled_out(fields, message):
    bench = Bench(node(1), node(1, "big", gpu="H100-80GB"))
    without_suspension(bench, "big")
    assert message in bench.acquire(**fields).reason.message


def test_a_suspendable_share_never_gets_mps():
    bench = Bench(node(1))
    assert device(bench.acquire(memory="2GiB", isolation="mps")).isolation == "mps"
    assert outcome(bench.acquire(memory="2GiB", suspendable=True)).startswith("refused")
    assert device(bench.acquire(memory="2GiB")).isolation == "mps"


def test_what_its_owner_suspended_stays_so_until_resumed():
    bench = Bench(node(1))
    before = bench.acquire("job", **JOB).slots[0]
    suspend(bench, "job")
    suspend(bench, "job")
    bench.until(86400)
    assert bench["job"].reason.message == "It was suspended by ann. It stays so until `gpuslice resume`."
    resume(bench, "job")
    resume(bench, "job")
    after = bench["job"].slots[0]
    assert (outcome(bench["job"]), after.id, after.devices) == ("active", before.id, before.devices)


def test_a_grant_may_be_resumed_while_suspending_and_suspended_while_in_line():
    bench = Bench(node(1))
    bench.copying(suspend_time=30, resume_time=30)
    bench.acquire("job", **JOB)
    suspend(bench, "job")
    resume(bench, "job")
    bench.until(60)
    assert outcome(bench["job"]) == "active"
    bench.copying()
    behind(bench, "job", {"name": "other"})
    suspend(bench, "job")
    bench.release("other")
    assert bench["job"].phase == "suspended"


def test_the_commands_say_why_they_refuse():
    bench = Bench(node(2, memory="4GiB"))
    bench.acquire("plain")
    bench.acquire("large", **JOB)
    bench.acquire("waiter", **JOB)
    refusals = {"plain": "does not say `suspendable`", "large": "the copy needs", "waiter": "is pending"}
    for name, message in refusals.items():
        with pytest.raises(Blocked, match=message):
            suspend(bench, name)
    with pytest.raises(Blocked, match="only suspended work"):
        resume(bench, "waiter")


def test_it_waits_for_its_own_gpu_and_needs_no_further_cpus():
    bench = Bench(node(2, cpus=4))
    bench.acquire("neighbour")
    own = places(bench.acquire("job", cpus=4, **JOB))
    behind(bench, "job", {"name": "other", "time_limit": "1h"})
    bench.release("neighbour")
    reason = bench["job"].reason
    assert (reason.code, reason.starts_at) == ("suspended", 3600)
    assert f"It waits for GPU {own[0][1]} of n, in use; held by other" in reason.message
    assert reason.message.endswith("It is expected to resume in 1h.")
    assert outcome(bench.acquire()) == "active"  # The other GPU is of no use to it.
    bench.until(3600)
    assert (outcome(bench["job"]), places(bench["job"])) == ("active", own)


def test_it_goes_before_newer_work_of_users_who_have_had_no_turn():
    bench = Bench(node(1))
    bench.acquire("job", **JOB)
    behind(bench, "job", {"name": "other"})
    bench.at(10)
    bench.acquire("newer", user="bob", wait=True)
    bench.acquire("urgent", user="bob", wait=True, priority=60)
    bench.release("other")
    assert bench.active() == ["urgent"]
    bench.release("urgent")
    assert bench.active() == ["job"]


@pytest.mark.parametrize("queues", [{}, {"default": {}, "b": {}}])
def test_a_stream_of_small_shares_cannot_keep_any_of_a_hosts_suspended_grants_off_its_gpu(queues):
    bench = Bench(node(2), **({"queues": queues} if queues else {}))
    soft = {"preemptible": True}
    for name in "xy":
        bench.acquire(name, **JOB)
    for name in "xy":
        behind(bench, name, {"name": f"on-{name}", "memory": "6GiB", **soft})
    bench.at(10)
    bench.acquire("wide", gpus=2, wait=True, priority=40, **soft)
    small = bench.acquire("small", memory="1GiB", user="bob", wait=True, **soft)
    assert outcome(small) == "pending/reserved"
    assert "which is suspended and can resume only there" in small.reason.message
    bench.release("on-y")
    bench.release("on-x")
    assert bench.active() == ["x", "y"]


def test_short_work_backfills_on_its_gpu_and_so_does_work_that_fits_beside_it():
    bench = Bench(node(1))
    bench.acquire("job", memory="6GiB", **JOB)
    behind(bench, "job", {"memory": "7GiB", "time_limit": "1h"})
    assert outcome(bench.acquire("short", memory="2GiB", time_limit="1h")) == "active"
    bench.release("short")
    assert outcome(bench.acquire(memory="2GiB")) == "active"
    bench = Bench(node(1))
    bench.acquire("job", memory="9GiB", **JOB)
    behind(bench, "job", {"memory": "7GiB", "time_limit": "1h"})
    assert [outcome(bench.acquire(memory="2GiB", time_limit=each)) for each in ("2h", "1h")] == [
        "refused/reserved",
        "active",
    ]


@pytest.mark.parametrize(("ran", "resumes"), [(3600, False), (3 * 3600, True)])
def test_it_backfills_with_what_is_left_of_its_time_limit(ran, resumes):
    bench = Bench(node(2))
    bench.acquire("job", time_limit="4h", **JOB)
    bench.at(ran)
    bench.acquire("other", time_limit="2h")
    suspend(bench, "job")
    bench.acquire("wide", gpus=2, wait=True, priority=60)
    bench.acquire("blocker", priority=70)
    resume(bench, "job")
    bench.release("blocker")
    assert (bench["job"].state == "active") == resumes
    if not resumes:
        assert "the room is held for wide" in bench["job"].reason.message
        assert outcome(bench.acquire(time_limit="1h")) == "active"  # Its GPU does not stand empty meanwhile.


def test_a_waiter_for_its_cpus_does_not_keep_it_from_resuming():
    bench = Bench(node(1, cpus=4))
    bench.acquire("job", cpus=4, **JOB)
    suspend(bench, "job")
    bench.acquire("hungry", cpus=4, wait=True, priority=60)
    bench.until(10 * 86400)
    resume(bench, "job")
    assert bench.active() == ["job"]


def test_it_preempts_only_what_is_on_its_gpu():
    bench = Bench(node(2))
    bench.acquire("elsewhere", priority=10, preemptible=True)
    own = places(bench.acquire("job", **JOB))
    suspend(bench, "job")
    bench.acquire("in-the-way", priority=20, preemptible=True)
    resume(bench, "job")
    assert (bench.active(), places(bench["job"])) == (["elsewhere", "job"], own)


def test_its_limit_is_kept_for_it_against_newer_work():
    bench = Bench(node(4), queues={"default": {"quota": 4, "limit": 1}})
    bench.acquire("job", **JOB)
    behind(bench, "job", {"name": "other", "memory": "5GiB"})
    assert "has a limit of 1" in bench["job"].reason.message
    assert outcome(bench.acquire("newer", memory="2GiB", wait=True)) == "pending/reserved"
    bench.release("other")
    assert bench.active() == ["job"]


def test_it_resumes_on_a_draining_host_so_that_the_drain_can_end():
    bench = Bench(node(1))
    bench.acquire("job", **JOB)
    behind(bench, "job", {"name": "other"})
    hosts.drain(bench.engine, "n", force=False)
    bench.reconcile()
    bench.release("other")
    assert bench.active() == ["job"]


def test_it_waits_for_a_gpu_that_is_cordoned_faulty_or_gone():
    bench = Bench(node(1))
    inventory = bench.state.hosts["n"].inventory
    bench.acquire("job", **JOB)
    suspend(bench, "job")
    cordons.apply_change(bench.engine, "n", cordons.HostChange(action="cordon", gpu="0", note="it is hot"))
    resume(bench, "job")
    assert bench["job"].reason.message.endswith("It waits for GPU 0 of n, cordoned: it is hot.")
    slots = {"slots": (SlotStatus(id=bench["job"].slots[0].id, state="ready", revision=1, phase="suspended"),)}
    bench.report("n", gpus={0: {"problem": "Xid 79"}}, **slots)
    cordons.apply_change(bench.engine, "n", cordons.HostChange(action="resume"))
    bench.reconcile()
    assert bench["job"].reason.message.endswith("out of service: Xid 79.")
    bench.report("n", inventory=inventory.model_copy(update={"gpus": (), "links": (), "id": "less"}), **slots)
    assert "which n no longer reports" in bench["job"].reason.message
    bench.report("n", inventory=inventory, **slots)
    bench.reconcile()
    assert bench.active() == ["job"]


def test_a_grant_that_was_idle_comes_back_only_when_no_other_work_wants_its_room():
    bench = Bench(node(1))
    bench.acquire("notebook", **JOB)
    bench.acquire("first", wait=True)
    bench.acquire("second", wait=True, priority=1)
    suspend_idle(bench, "notebook")
    bench.reconcile()
    for name in ("first", "second"):
        assert bench.active() == [name]
        bench.release(name)
    assert bench.active() == ["notebook"]


def test_a_grant_that_was_idle_comes_back_once_its_limit_has_room():
    bench = Bench(node(1, "a"), node(1, "b"), queues={"default": {"quota": 2, "limit": 1}})
    bench.acquire("notebook", hosts=["a"], **JOB)
    bench.acquire("other", hosts=["b"], wait=True)
    suspend_idle(bench, "notebook")
    bench.reconcile()
    assert bench.active() == ["other"]
    bench.release("other")
    assert bench.active() == ["notebook"]


def test_a_grant_that_was_idle_leaves_reserved_room_alone():
    bench = Bench(node(2))
    bench.acquire("notebook", **JOB)
    bench.acquire("other", time_limit="1h")
    bench.acquire("wide", gpus=2, wait=True)
    suspend_idle(bench, "notebook")
    bench.reconcile()
    assert bench.active() == ["other"]
    bench.release("wide")
    assert bench.active() == ["notebook", "other"]


def book(bench, start, length, **fields):
    room = Room(tuple(BookedGpu("n", gpu.uuid) for gpu in bench.state.hosts["n"].gpus))
    bench.state.put_booking("b", Booking("b", start, length, hosts=("n",), room=room, **fields))
    bench.reconcile()


def test_it_does_not_resume_into_maintenance_and_leaves_its_gpu_to_shorter_work():
    bench = Bench(node(1))
    bench.acquire("job", time_limit="2h", **JOB)
    suspend(bench, "job")
    book(bench, 3600, 3600, maintenance=True)
    resume(bench, "job")
    assert "the room is booked for maintenance (booking b) in 1h." in bench["job"].reason.message
    assert outcome(bench.acquire(time_limit="30m")) == "active"
    bench.until(7199)
    assert bench["job"].in_line
    bench.until(7200)
    assert bench.active() == ["job"]


def test_maintenance_stops_a_suspended_grant_only_if_it_is_preemptible():
    bench = Bench(node(2))
    bench.acquire("kept", time_limit="10m", **JOB)
    bench.acquire("stopped", time_limit="10m", preemptible=True, **JOB)
    suspend(bench, "kept")
    suspend(bench, "stopped")
    book(bench, 3600, 3600, maintenance=True)
    bench.until(3600)
    assert (bench["kept"].state, bench["stopped"].state) == ("suspended", "preempted")


def test_it_resumes_in_its_owners_booking_if_the_rest_of_its_time_limit_fits():
    bench = Bench(node(1))
    bench.acquire("job", time_limit="4h", **JOB)
    bench.at(3 * 3600)
    behind(bench, "job", {"name": "borrower", "user": "bob", "preemptible": True, "priority": 90})
    book(bench, 4 * 3600, 2 * 3600, user="ann")
    bench.until(4 * 3600)
    assert bench.active() == ["job"]
    assert bench.engine.scheduler.accounts.entries[bench["job"].id].in_booking


def test_its_gpu_cannot_be_pinned_to_another_mode():
    bench = Bench(node(1))
    bench.acquire("job", memory="2GiB", **JOB)
    suspend(bench, "job")
    (gpu,) = bench.state.hosts["n"].gpus
    assert pins.plan_pin(gpu, "timeslice", (), None).mode == "timeslice"
    with pytest.raises(Blocked, match="can resume only in timeslice mode"):
        pins.plan_pin(gpu, "mps", (), None)


def test_mig_is_not_turned_on_until_the_suspended_grant_has_gone():
    bench = Bench(node(1, gpu="h100-80gb"))
    bench.acquire("job", **JOB)
    suspend(bench, "job")
    assert outcome(bench.acquire("mig", mig_profile="1g.10gb", wait=True)) == "pending/capacity"
    assert ("kept out of MIG mode for suspended work", 1) in bench.engine.scheduler.explain(bench["mig"]).filters
    bench.release("job")
    assert bench.active() == ["mig"]


def test_mig_does_not_suspend_work_for_its_gpu():
    bench = Bench(node(1, gpu="h100-80gb"))
    bench.acquire("job", **JOB)
    bench.at(3600)
    bench.acquire("mig", mig_profile="1g.10gb", priority=50, wait=True)
    assert bench.active() == ["job"]


def test_the_forecast_has_its_place_and_its_resume_and_counts_only_the_rest_of_its_time_limit():
    bench = Bench(node(1))
    bench.acquire("job", time_limit="3h", **JOB)
    bench.at(3600)
    behind(bench, "job", {"time_limit": "1h"})
    bench.acquire("next", user="bob", wait=True)
    found = bench.fleet.forecast()
    views = [with_forecast(bench.view(name), found) for name in ("job", "next")]
    assert [(view["place_in_line"], view["expected_start"]) for view in views] == [(1, 2 * 3600), (2, 4 * 3600)]


def test_a_resume_that_a_shadow_engine_proposes_is_dropped_if_its_owner_has_suspended_it_meanwhile():
    for meanwhile, state in ((lambda _: None, "active"), (lambda bench: suspend(bench, "job"), "suspended")):
        bench = Bench(node(1))
        bench.acquire("job", **JOB)
        behind(bench, "job", {"name": "other"})
        bench.engine.scheduler.steps_for_cycle = 0
        bench.release("other")
        Shadowed(bench).cycle(partial(meanwhile, bench))
        bench.reconcile()
        assert bench["job"].state == state


def test_reclaim_after_counts_from_the_request_to_resume():
    bench = Bench(node(1), queues={"default": {"quota": 1, "reclaim_after": "10m"}})
    bench.acquire("job", **JOB)
    suspend(bench, "job")
    bench.acquire("lower", priority=10, preemptible=True)
    bench.until(3600)
    resume(bench, "job")
    bench.until(4199)
    assert bench.active() == ["lower"]
    bench.until(4200)
    assert bench.active() == ["job"]


def test_a_forced_drain_ends_it():
    bench = Bench(node(1))
    bench.acquire("job", **JOB)
    behind(bench, "job", {})
    hosts.drain(bench.engine, "n", force=True)
    bench.reconcile()
    assert outcome(bench["job"]) == "released/drained"
