"""A held grant is pending, but the scheduler does not see it until its last hold is lifted."""

from gpuslice_placer.engine.model.records import Hold
from tests.support.offline import Bench, node, outcome


def holding(*holds, gpus=1):
    """Return a bench that puts those holds on each new grant that is named "held"."""
    bench = Bench(node(gpus))

    def gate(grant):
        for hold in holds if grant.name == "held" else ():
            grant = grant.with_hold(hold)
        return grant

    bench.engine.submitter.gates.append(gate)
    return bench


def test_a_held_grant_takes_no_room_and_is_no_demand():
    bench = holding(Hold("one", "First."), Hold("two", "Second."))
    assert outcome(bench.acquire("held")) == "pending/one"
    assert (len(bench.engine.scheduler.pending), bench.queue("default")["used"]) == (0, 0)
    assert bench.acquire("other").state == "active"

    bench.at(100)
    bench.engine.lifecycle.lift_hold(bench["held"], "one")
    assert outcome(bench["held"]) == "pending/two"
    bench.engine.lifecycle.lift_hold(bench["held"], "two")
    bench.reconcile()
    assert (outcome(bench["held"]), bench["held"].waits_since) == ("pending/capacity", 100)
    bench.release("other")
    assert bench["held"].state == "active"


def test_a_timed_hold_is_lifted_by_itself_and_again_after_an_undo():
    bench = holding(Hold("pause", "It pauses.", until=30))
    bench.acquire("held")
    bench.until(29)
    assert bench["held"].held
    bench.engine.advance(30)
    bench.engine.undo(bench.engine.take_changes())
    assert bench["held"].held
    bench.until(31)
    assert bench["held"].state == "active"


def test_a_waiting_grant_can_be_held_and_still_expires():
    bench = holding()
    bench.acquire("first")
    bench.engine.lifecycle.hold(bench.acquire("late", wait=True, ttl="1m"), Hold("one", "First."))
    bench.release("first")
    assert outcome(bench["late"]) == "pending/one"
    bench.until(61)
    assert (bench["late"].state, bench["late"].holds) == ("expired", ())
