"""What becomes of a shadow engine's proposals when the live engine has changed meanwhile."""

from gpuslice_placer.engine.handlers import grants as handlers
from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.engine.model.records import replace
from gpuslice_placer.engine.shadow.snapshot import Snapshot
from tests.support.offline import SOFT, Bench, node, outcome, places
from tests.support.shadow import Shadowed


def overrunning(bench):
    """Have every cycle of the bench overrun from now on."""
    bench.engine.scheduler.steps_for_cycle = 0
    return Shadowed(bench)


def test_a_batch_is_packed_as_on_the_live_engine():
    requests = [{"name": f"r{at}", "memory": f"{size}G"} for at, size in enumerate([3, 3, 4, 6, 7, 7, 9])]
    theirs, ours = Shadowed(Bench(node(3))).batch(*requests), Bench(node(3)).batch(*requests)
    assert [(outcome(grant), places(grant)) for grant in theirs] == [(outcome(grant), places(grant)) for grant in ours]
    assert "refused" in {grant.state for grant in ours}


def test_a_request_whose_place_was_taken_is_tried_again():
    bench = Bench(node(2))
    grants = Shadowed(bench).batch({"name": "a"}, meanwhile=lambda: bench.acquire("quick"))
    assert [grant.state for grant in grants] == ["active"]
    assert bench.active() == ["a", "quick"] and bench["a"].id != bench["quick"].id


def test_a_request_whose_room_was_taken_is_refused_or_waits():
    bench = Bench(node(2))
    requests = {"name": "a"}, {"name": "b", "wait": True}
    grants = Shadowed(bench).batch(*requests, meanwhile=lambda: bench.acquire("quick", gpus=2))
    assert [outcome(grant) for grant in grants] == ["refused/capacity", "pending/capacity"]


def test_a_request_whose_name_was_taken_is_refused():
    bench = Bench(node(2))
    (grant,) = Shadowed(bench).batch({"name": "a"}, meanwhile=lambda: bench.acquire("a", priority=7))
    assert grant.state == "refused" and "took its name" in grant.reason.message
    assert bench["a"].request.priority == 7 and bench.active() == ["a"]


def test_nothing_starts_on_a_host_that_went_down():
    bench = Bench(node(1))
    (grant,) = Shadowed(bench).batch(
        {"name": "a", "wait": True}, meanwhile=lambda: hosts.mark_down(bench.engine, bench.state.hosts["n"])
    )
    assert grant.state == "pending"


def test_during_an_overrun_new_requests_are_answered_and_waiters_keep_their_turn():
    bench = Bench(node(1, "a"), node(1, "b"))
    bench.acquire("old", hosts=["a"])
    bench.acquire("first", hosts=["a"], wait=True)
    shadowed = overrunning(bench)
    bench.release("old")
    assert bench.engine.scheduler.overrun and bench.active() == []
    assert bench.acquire("elsewhere", hosts=["b"], wait=True).state == "active"
    assert bench.acquire("second", hosts=["a"], wait=True).state == "pending"
    assert bench.acquire("no-room", hosts=["b"]).state == "refused"
    shadowed.settle()
    assert bench.active() == ["elsewhere", "first"]


def test_room_that_is_freed_during_a_shadow_cycle_is_used_afterwards():
    bench = Bench(node(2))
    bench.many("old", 2)
    bench.many("new", 2, wait=True)
    shadowed = overrunning(bench)
    bench.release("old0")
    shadowed.cycle(meanwhile=lambda: bench.release("old1"))
    shadowed.settle()
    assert bench.active() == ["new0", "new1"]


def reclaiming():
    """Return a bench on which queue b is to reclaim one of queue a's two GPUs, in a cycle that has overrun."""
    bench = Bench(node(2), queues={"a": {"quota": 1}, "b": {"quota": 1}})
    bench.many("a", 2, queue="a", **SOFT)
    shadowed = overrunning(bench)
    assert bench.acquire("b", queue="b", wait=True).state == "pending"
    return bench, shadowed


def test_a_preemption_is_adopted():
    bench, shadowed = reclaiming()
    shadowed.settle()
    assert bench.active() == ["a0", "b"] and bench.preemptions() == 1


def test_nobody_is_stopped_for_a_grant_that_has_come_to_fit():
    bench, shadowed = reclaiming()
    assert shadowed.cycle(meanwhile=lambda: bench.release("a0")).decisions
    shadowed.settle()
    assert bench.active() == ["a1", "b"] and bench.preemptions() == 0


def test_nobody_is_stopped_for_a_grant_that_has_been_released():
    bench, shadowed = reclaiming()
    assert shadowed.cycle(meanwhile=lambda: bench.release("b")).decisions
    shadowed.settle()
    assert bench.active() == ["a0", "a1"] and bench.preemptions() == 0


def test_moves_are_adopted_only_while_their_places_are_free():
    for taken in (False, True):
        bench = Bench(node(2))
        for name in "abcd":
            bench.acquire(name, memory="5G", **SOFT)
        bench.release("a")
        bench.release("d")
        found = handlers.defrag(Shadowed(bench).shadow.load(Snapshot(bench.engine)), apply=False)
        assert len(found.moves) == 1
        if taken:
            bench.many("late", 2, memory="5G")
        assert handlers.begin_defrag(bench.engine, found) is not taken
        bench.reconcile()
        assert (places(bench["b"]) == places(bench["c"])) is not taken


def test_a_cordon_does_not_charge_every_waiter_again():
    bench = Bench(node(1))
    bench.many("w", 50, wait=True)
    accounts = dict(bench.engine.scheduler.accounts.entries)
    host = bench.state.hosts["n"]
    bench.state.put_host("n", replace(host.record, cordoned=True))
    bench.reconcile()
    assert all(bench.engine.scheduler.accounts.entries[grant.id] is accounts[grant.id] for grant in bench.pending())
