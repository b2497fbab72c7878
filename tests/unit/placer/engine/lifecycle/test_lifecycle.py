"""A grant's states, names and timers."""

import pytest

from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.records import replace
from gpuslice_placer.views.grants import host_view
from gpuslice_shared.base.errors import Blocked, Conflict
from gpuslice_shared.protocol.messages import DeviceSpec, SlotSpec, SlotStatus
from tests.support.offline import TEN, Bench, device, outcome, places

ONE = {"name": "n", "gpu": TEN}


def test_a_name_is_an_idempotency_key_among_live_grants():
    bench = Bench(ONE)
    first = bench.acquire("a", memory="1GiB")
    assert bench.acquire("a", memory="1024MiB", gpus=1, user="ann", isolation="timeslice").id == first.id
    with pytest.raises(Conflict, match="differs in memory"):
        bench.acquire("a", memory="2GiB")
    (bobs,) = bench.engine.acquire([Submission(first.request, "bob")])
    assert bobs.id != first.id
    bench.engine.lifecycle.end(bobs, "released")
    bench.reconcile()
    bench.release("a")
    assert bench.acquire("a", memory="2GiB").id != first.id


def test_capacity_returns_only_when_the_agent_confirms():
    bench = Bench(ONE)
    bench.acquire("a")
    bench.acquire("b", wait=True)
    (slot,) = bench.engine.lifecycle.end(bench["a"], "released").slots
    bench.report("n", slots=(SlotStatus(id=slot.id, state="ending"),))
    assert (bench["a"].state, bench["b"].state) == ("draining", "pending")
    bench.report("n", slots=(SlotStatus(id=slot.id, state="ended"),))
    assert bench["b"].state == "preparing"


def test_waiters_start_by_priority_then_arrival():
    bench = Bench(ONE)
    holder = bench.acquire("first").name
    for name, priority in (("late", 50), ("later", 50), ("urgent", 90)):
        bench.acquire(name, wait=True, priority=priority)
    for expected in ("urgent", "late", "later"):
        bench.release(holder)
        assert bench[expected].state == "active"
        holder = expected


def test_renewal_puts_off_the_ttl_but_not_the_time_limit():
    bench = Bench({"name": "n", "gpu": TEN, "gpus": 3})
    bench.acquire("forgotten", ttl="30s")
    bench.acquire("renewed", ttl="30s", time_limit="70s")
    attended = bench.acquire("attended", ttl="30s")
    for now in (29, 58, 69):
        bench.at(now)
        bench.engine.lifecycle.renew(bench["renewed"])
        bench.report("n", slots=(SlotStatus(id=attended.slots[0].id, state="ready", attended=True),))
        assert bench["forgotten"].state == ("active" if now < 30 else "expired")
    assert bench["renewed"].state == "active"
    bench.at(70)
    assert "time limit of 1m10s" in bench["renewed"].reason.message
    assert bench["attended"].state == "active"


def test_a_time_limit_counts_from_the_start():
    bench = Bench(ONE)
    bench.acquire("a", time_limit="100s")
    bench.acquire("b", wait=True, time_limit="50s")
    bench.at(100)
    bench.at(149)
    assert bench["b"].state == "active"


def test_a_gpu_that_fails_is_backed_off_for_longer_each_time():
    bench = Bench({"name": "n", "gpu": TEN, "gpus": 2})
    first = bench.submit("a")
    bench.engine.lifecycle.slot_failed(first.slots[0], device(first).gpu, "it broke")
    bench.reconcile()
    assert bench["a"].state == "active"
    assert places(bench["a"]) != places(first)
    assert "it broke" in bench.acquire("b", wait=True).reason.message
    bench.engine.advance(10)
    bench.engine.reconcile()
    bench.engine.lifecycle.slot_failed(bench["b"].slots[0], device(first).gpu, "again")
    bench.at(29)
    assert bench["b"].state == "pending"
    bench.at(30)
    assert bench["b"].state == "active"


def test_a_failure_that_is_no_gpus_fault_fails_the_grant_alone():
    bench = Bench(ONE)
    bench.engine.lifecycle.slot_failed(bench.submit("a").slots[0], None, "ann has no account")
    bench.reconcile()
    assert (bench["a"].state, bench["a"].reason.message) == ("failed", "On n, ann has no account.")
    assert bench.acquire().state == "active"


def test_a_silent_host_keeps_its_grants_and_what_it_was_preparing_goes_elsewhere():
    bench = Bench({"name": "a", "gpu": TEN, "gpus": 2}, {"name": "b", "gpu": TEN})
    bench.acquire("running", hosts=["a"])
    bench.acquire("filler", hosts=["b"])
    (slot,) = bench.submit("moved").slots
    bench.engine.lifecycle.end(bench["filler"], "released")
    bench.engine.lifecycle.confirm([replace(bench["filler"].slots[0], state="ended")])
    bench.engine.advance(21)
    bench.report("b")
    hosts.mark_silent(bench.engine, 20)
    bench.reconcile()
    assert (bench["running"].state, places(bench["moved"])) == ("active", [("b", 0)])
    bench.report("a")
    assert bench.submit("next", wait=True).state == "pending"
    bench.report("a", slots=(SlotStatus(id=slot.id, state="ended"),))
    assert bench["next"].state == "preparing"


def test_a_reboot_loses_the_slots_and_a_report_from_before_it_is_ignored():
    bench = Bench(ONE)
    bench.acquire("a")
    bench.report("n", boot_id="second")
    assert bench.acquire("b").state == "active"
    assert outcome(bench["a"]) == "lost/lost"
    bench.report("n", boot_id="boot")
    assert bench["b"].state == "active"


def test_a_slot_that_the_placer_does_not_know_is_kept_and_counted():
    bench = Bench(ONE)
    uuid = bench.state.hosts["n"].gpus[0].uuid
    spec = SlotSpec(id="old-1", user="bob", devices=(DeviceSpec(gpu=uuid, isolation="timeslice", memory_mib=8192),))
    for _ in range(2):
        bench.report("n", slots=(SlotStatus(id="old-1", state="ready", uuids=(uuid,), spec=spec),))
    (grant,) = bench.state.grants.values()
    assert (grant.state, grant.user, outcome(bench.acquire(memory="3GiB"))) == ("active", "bob", "refused/capacity")
    bench.release(grant.name)
    assert bench.acquire().state == "active"


def test_cordon_drain_and_remove():
    bench = Bench({"name": "n", "gpu": TEN, "gpus": 2})
    bench.acquire("a")
    hosts.drain(bench.engine, "n", force=False)
    assert "cordoned" in bench.acquire("b", wait=True).reason.message
    hosts.cordon(bench.engine, "n", False)
    bench.reconcile()
    assert bench["a"].state == bench["b"].state == "active"
    with pytest.raises(Blocked, match="is up"):
        hosts.remove(bench.engine, "n")
    hosts.mark_down(bench.engine, bench.state.hosts["n"])
    bench.release("b")
    hosts.remove(bench.engine, "n")
    assert {grant.name: grant.state for _, grant in bench.state.take_changes().grants.values()} == {
        "a": "lost",
        "b": "released",
    }
    assert not (bench.state.hosts or bench.state.grants or bench.state.owners)


def test_a_ttl_stands_still_while_its_holder_cannot_renew():
    bench = Bench({"name": "n", "gpu": TEN, "gpus": 2})
    bench.submit("a", ttl="30s")
    bench.at(40)
    bench.engine.timers.add_outage(100)
    bench.at(169)
    hosts.mark_down(bench.engine, bench.state.hosts["n"])
    bench.at(1000)
    bench.at(1029)
    bench.report("n")
    bench.at(1058)
    assert bench["a"].state == "active"
    bench.at(1059)
    assert bench["a"].state == "expired"


def test_a_name_that_is_draining_cannot_be_had_yet():
    bench = Bench(ONE)
    bench.engine.lifecycle.end(bench.acquire("a"), "released")
    with pytest.raises(Blocked, match="still draining on n"):
        bench.submit("a")


def test_another_machine_under_the_same_name_is_ignored_and_shown():
    bench = Bench(ONE)
    bench.acquire("a")
    bench.report("n", inventory=Bench({"name": "clone", "gpu": TEN}).state.hosts["clone"].inventory, boot_id="other")
    assert bench["a"].state == "active"
    assert "other GPUs" in host_view(bench.state.hosts["n"])["problems"][0]


def test_a_recovered_run_expires_once_its_command_has_ended():
    bench = Bench(ONE)
    spec = SlotSpec(id="old-1", user="bob", devices=())
    bench.report("n", slots=(SlotStatus(id="old-1", state="ready", spec=spec, attended=True),))
    assert bench.state.grants
    bench.at(30)
    assert not bench.state.grants
