"""Preemption, reclaim and consolidation, and their choice of victims."""

import pytest

from gpuslice_placer.engine.handlers import grants, hosts
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.engine.model.records import replace
from gpuslice_placer.engine.preemption.policies import Consolidate
from gpuslice_placer.views.queues import defrag_view
from tests.support.offline import SOFT, Bench, node, outcome, places

TWO = {"a": {"quota": 4}, "b": {"quota": 4}}


def stopped(bench):
    return sorted(name for name, grant in bench.grants.items() if grant.preemptions)


def test_the_least_work_is_stopped_then_the_fewest_grants_then_the_smaller():
    def victims(wanted, *running):
        bench = Bench(node(sum(gpus for _, gpus in running)))
        for at, gpus in running:
            bench.at(at)
            bench.acquire(f"{gpus} since {at}", gpus=gpus, preemptible=True)
        bench.at(100)
        assert bench.acquire(gpus=wanted, priority=60, wait=True).state == "active"
        return stopped(bench)

    assert victims(2, (0, 3), (98, 1), (99, 1)) == ["1 since 98", "1 since 99"]
    assert victims(2, (50, 1), (60, 2), (70, 1)) == ["2 since 60"]
    assert victims(2, (0, 2), (60, 4), (70, 8)) == ["4 since 60"]
    assert victims(2, (0, 2), (50, 4)) == ["2 since 0"]
    assert victims(5, (0, 4), (10, 3), (20, 2), (30, 1)) == ["2 since 20", "3 since 10"]


@pytest.mark.parametrize("hosts_count", [2, 60])
def test_victims_are_on_the_one_host_where_fewest_will_do(hosts_count):
    bench = Bench(node(4, count=hosts_count))
    bench.many("pair", 2, gpus=2, hosts="n-2", preemptible=True)
    bench.many("one", 4 * hosts_count - 4, preemptible=True)
    assert places(bench.acquire(gpus=4, priority=60, wait=True))[0][0] == "n-2"
    assert stopped(bench) == ["pair0", "pair1"]


def test_no_victims_are_sought_while_work_that_cannot_be_stopped_is_on_every_host():
    bench = Bench(node(4, count=2))
    for host in ("n-1", "n-2"):
        bench.acquire(f"firm on {host}", fraction=0.1, hosts=host)
    bench.many("one", 6, preemptible=True)
    assert bench.acquire("large", gpus=4, priority=60, wait=True).state == "pending"
    prospects = bench.engine.scheduler.preemptor.prospects.due(bench.engine.now)
    assert not (prospects.evictions | prospects.moves).any()
    bench.release("firm on n-2")
    assert places(bench["large"])[0][0] == "n-2"
    assert bench.preemptions() == 3


def test_shares_and_instances_are_stopped_on_one_gpu():
    bench = Bench(node(8))
    bench.many("tenth", 70, fraction=0.1, preemptible=True)
    bench.many("fifth", 5, fraction=0.2, preemptible=True)
    assert bench.acquire(priority=60, wait=True).state == "active"
    assert stopped(bench) == [f"fifth{n}" for n in range(5)]
    bench = Bench({"name": "n", "gpu": "H100-80GB"})
    bench.many("small", 7, mig_profile="1g.10gb", preemptible=True)
    assert bench.acquire(mig_profile="3g.40gb", priority=60, wait=True).state == "active"
    assert bench.preemptions() == 3


def test_work_that_holds_the_cpus_is_stopped_for_them():
    bench = Bench(node(2, cpus=8))
    bench.acquire("cpus", gpus=0, cpus=8, preemptible=True)
    bench.acquire("gpu", preemptible=True)
    assert bench.acquire(cpus=1, priority=60, wait=True).state == "active"
    assert stopped(bench) == ["cpus"]


def test_a_gang_is_stopped_whole_and_one_stop_can_serve_a_whole_gang():
    bench = Bench(node(2, count=4))
    bench.acquire("gang", members=2, gpus=2, preemptible=True)
    bench.many("one", 4, preemptible=True)
    assert bench.acquire(members=3, priority=60, wait=True).state == "active"
    assert (stopped(bench), outcome(bench["gang"])) == (["gang"], "preempted/preempted")


def test_a_large_gang_stops_no_more_than_it_needs():
    bench = Bench(node(8, count=40), queues={"a": {"quota": 240}, "b": {}})
    bench.many("b", 320, queue="b", **SOFT)
    assert bench.acquire(queue="a", members=10, gpus=8, wait=True).state == "active"
    assert bench.preemptions() == 80


@pytest.mark.parametrize(
    "waiter", [{"priority": 50, "wait": True}, {"priority": 60}, {"priority": 60, "wait": True, "gpus": 2}]
)
def test_nothing_is_stopped_for_an_equal_for_one_that_will_not_wait_or_in_vain(waiter):
    bench = Bench(node(2))
    bench.batch({"name": "firm", "priority": 1}, {"name": "soft", "preemptible": True})
    assert bench.acquire(**waiter).state != "active"
    assert not bench.preemptions()


def test_priority_counts_only_within_a_queue():
    bench = Bench(node(8), queues=TWO)
    bench.many("a", 4, queue="a", priority=1, **SOFT)
    bench.many("b", 4, queue="b", priority=99, **SOFT)
    assert bench.acquire(queue="b", priority=99, **SOFT).state == "pending"
    assert not bench.preemptions()


def test_a_reclaim_stops_at_the_reclaimers_share_and_at_the_victims():
    bench = Bench(node(8), queues=TWO)
    bench.many("a", 8, queue="a", **SOFT)
    assert bench.acquire("wide", queue="b", gpus=5, **SOFT).state == "pending"
    bench.release("wide")
    bench.many("b", 8, queue="b", **SOFT)
    assert (len(bench.active("a")), len(bench.active("b")), bench.preemptions()) == (4, 4, 4)


def test_under_a_limit_work_is_stopped_although_gpus_are_free():
    queues = {"x": {"limit": 4}, "a": {"parent": "x"}, "b": {"parent": "x", "limit": 2}}
    bench = Bench(node(8, count=2), queues=queues)
    bench.many("a", 4, queue="a", **SOFT)
    bench.many("b", 2, queue="b", **SOFT)
    bench.acquire("urgent", queue="b", priority=60, **SOFT)
    assert (len(bench.active("a")), len(bench.active("b")), bench["urgent"].state) == (2, 1, "active")


def test_a_queue_in_a_department_within_its_share_is_safe_from_outsiders():
    queues = {"x": {"quota": 4}, "a": {"parent": "x", "min_runtime": "1h"}, "b": {"parent": "x"}, "c": {"quota": 4}}
    bench = Bench(node(8), queues=queues)
    bench.many("a", 4, queue="a", **SOFT)
    bench.many("c", 4, queue="c", **SOFT)
    bench.many("b", 2, queue="b", **SOFT)
    assert not bench.preemptions()
    bench.until(3600)
    assert [len(bench.active(queue)) for queue in "abc"] == [2, 2, 4]


@pytest.mark.parametrize("waiter", [{"queue": "b"}, {"queue": "a", "priority": 60}])
def test_min_runtime_is_waited_out(waiter):
    bench = Bench(node(1), queues={"a": {"min_runtime": "10m"}, "b": {"quota": 1}})
    bench.acquire("old", queue="a", preemptible=True)
    bench.acquire("new", **waiter, **SOFT)
    bench.until(599)
    assert (bench["new"].state, bench.engine.next_due()) == ("pending", 600)
    bench.until(700)
    assert bench["new"].started_at == 600


def exit_of(bench, name):
    bench.engine.lifecycle.confirm([replace(slot, state="ended") for slot in bench[name].slots])
    bench.engine.reconcile()


def test_the_room_is_held_until_every_exit_is_confirmed_and_nobody_is_stopped_twice_for_it():
    bench = Bench(node(4))
    bench.many("low", 3, **SOFT)
    assert bench.submit("wide", gpus=3, priority=60, wait=True).state == "pending"
    assert [bench[f"low{n}"].state for n in range(3)] == ["active", "draining", "draining"]
    assert outcome(bench.submit(priority=99)) == "refused/reserved"
    exit_of(bench, "low1")
    assert [outcome(bench[name]) for name in ("wide", "low0", "low1")] == [
        "pending/capacity",
        "active",
        "pending/reserved",
    ]
    exit_of(bench, "low2")
    assert bench["wide"].state == "preparing"


def test_what_is_ending_anyway_is_waited_for():
    bench = Bench(node(2))
    bench.many("low", 2, preemptible=True)
    bench.engine.lifecycle.end(bench["low0"], "released")
    bench.submit("high", priority=60, wait=True)
    bench.reconcile()
    assert (bench["high"].state, bench.preemptions()) == ("active", 0)


def test_a_promise_ends_with_its_waiter_or_its_host():
    bench = Bench(node(1, count=2))
    bench.many("low", 2, **SOFT)
    (promised,) = bench.submit("high", priority=60, wait=True).promised
    hosts.mark_down(bench.engine, bench.state.hosts[promised.host])
    bench.reconcile()
    assert bench["high"].slots[0].host != promised.host
    bench = Bench(node(1))
    bench.acquire("low", **SOFT)
    bench.submit("high", priority=60, wait=True)
    bench.release("high")
    assert (bench["low"].state, bench.state.nominations) == ("active", {})


def test_a_requeued_grant_keeps_its_id_and_place_and_gets_its_time_afresh():
    bench = Bench(node(1))
    first = bench.acquire("low", preemptible=True, requeue=True, time_limit="100s")
    bench.at(10)
    bench.acquire("later", wait=True)
    bench.at(90)
    bench.acquire("high", priority=60, wait=True, time_limit="20s")
    bench.until(209)
    assert (bench["low"].id, bench["low"].state, bench["low"].preemptions) == (first.id, "active", 1)
    bench.until(210)
    assert bench["low"].state == "expired"


def test_a_release_while_it_is_being_stopped_cancels_the_requeue():
    bench = Bench(node(1))
    bench.acquire("low", **SOFT)
    bench.submit("high", priority=60, wait=True)
    bench.release("low")
    assert outcome(bench["low"]) == "released"


def test_a_dry_run_stops_nothing():
    bench = Bench(node(1))
    bench.acquire("low", preemptible=True)
    (answer,) = bench.batch({"priority": 60, "wait": True}, dry_run=True)
    assert (answer.state, bench["low"].state, bench["low"].preemptions) == ("pending", "active", 0)


def scattered(count=2, queues=None, **fields):
    """Each host has one grant on half of its GPUs."""
    bench = Bench(node(4, count=count), queues=queues)
    for n in range(count):
        bench.acquire(f"pad{n}", gpus=2, hosts=f"n-{n + 1}")
    bench.many("half", count, gpus=2, **fields)
    for n in range(count):
        bench.release(f"pad{n}")
    return bench


@pytest.mark.parametrize("count", [2, 30])
def test_work_of_any_priority_is_moved_if_it_finds_a_new_place(count):
    bench = scattered(count, priority=99, **SOFT)
    assert bench.acquire(gpus=4, priority=1, wait=True).state == "active"
    assert (len(bench.active("half")), bench.preemptions()) == (count, 1)


@pytest.mark.parametrize("fields", [{"preemptible": True}, {"requeue": True}, {"cpus": 40, **SOFT}])
def test_nothing_is_moved_that_may_not_be_or_would_find_no_place(fields):
    bench = scattered(**fields)
    assert outcome(bench.acquire(gpus=4, wait=True)) == "pending/fragmented"
    assert not bench.preemptions()


def test_no_move_is_tried_where_the_idle_gpus_are_too_scattered_for_any(monkeypatch):
    tried = []
    monkeypatch.setattr(Consolidate, "preemption_plan", lambda _, victims: tried.append(victims))
    bench = Bench(node(4, count=3), policy="spread")
    bench.acquire("movable", gpus=4, **SOFT)
    bench.many("firm", 2)
    assert outcome(bench.acquire(gpus=4, wait=True)) == "pending/fragmented"
    assert not tried


def test_a_move_respects_min_runtime():
    bench = scattered(queues={"default": {"quota": 8, "min_runtime": "1m"}}, **SOFT)
    bench.acquire("wide", gpus=4, wait=True)
    bench.until(100)
    assert bench["wide"].started_at == 60


def test_moves_may_form_a_chain():
    bench = Bench(node(1, count=3), policy="spread")
    for name, gib in (("a", 6), ("b", 3), ("c", 7)):
        bench.acquire(name, memory=f"{gib}GiB", **SOFT)
    bench.acquire("d", memory="4GiB", **SOFT)
    assert bench.acquire(wait=True).state == "active"
    assert (len(bench.active()), bench.preemptions()) == (5, 2)


def test_defrag_shows_the_moves_and_makes_them_only_when_told():
    bench = Bench(node(5), policy="spread")
    bench.batch(*({"name": f"m{n}", "memory": "3GiB", **SOFT} for n in range(3)), {"name": "firm", "memory": "1GiB"})
    shown = defrag_view(grants.defrag(bench.engine, apply=False))
    bench.reconcile()
    assert (len(shown["moves"]), len(shown["freed"]), bench.preemptions()) == (3, 3, 0)
    assert defrag_view(grants.defrag(bench.engine, apply=True)) == shown
    bench.reconcile()
    assert {places(bench[name])[0] for name in bench.active()} == set(places(bench["firm"]))
    assert (len(bench.active()), bench.preemptions()) == (4, 3)
    assert not grants.defrag(bench.engine, apply=False).moves


def test_a_borrower_and_work_of_lower_priority_are_stopped_together_where_neither_is_enough():
    bench = Bench(node(2), queues={"a": {"quota": 2}, "b": {}})
    bench.acquire("borrower", queue="b", preemptible=True)
    bench.acquire("low", queue="a", priority=10, preemptible=True)
    assert outcome(bench.acquire(queue="a", gpus=2, priority=90, wait=True)) == "active"
    assert stopped(bench) == ["borrower", "low"]


def test_work_that_new_rules_would_not_start_again_is_not_moved_and_gets_a_time_limit_if_stopped():
    bench = Bench(node(2), policy="spread")
    bench.many("r", 2, memory="3GiB", **SOFT)
    assert grants.defrag(bench.engine, apply=False).moves
    bench.engine.reconfigure(SchedulerConfig.parse({"queues": {"default": {"quota": 2, "max_time_limit": "1d"}}}))
    assert not grants.defrag(bench.engine, apply=False).moves
    assert outcome(bench.acquire("urgent", priority=90, wait=True)) == "active"
    (name,) = stopped(bench)
    assert (bench[name].state, bench[name].request.time_limit) == ("active", 86400)


def test_a_reload_keeps_the_protection_of_a_grant_that_has_just_had_others_stopped():
    bench = Bench(node(1))
    bench.acquire("low", priority=10, **SOFT)
    high = bench.acquire("high", priority=50, **SOFT)
    bench.engine.reconfigure(SchedulerConfig.parse({"reserve_after": "1h"}))
    bench.reconcile()
    assert bench.engine.scheduler.saved_state().recent_preemptors == {high.id}
    bench.acquire("highest", priority=90, **SOFT)
    assert bench.active() == ["highest"]
