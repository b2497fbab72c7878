"""Requests that come `after` other grants and sweeps."""

import pytest

from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.records import replace
from gpuslice_placer.engine.shadow import batch
from gpuslice_placer.engine.shadow.snapshot import Shadow
from gpuslice_shared.base.errors import BadInput, Conflict, NotFound
from gpuslice_shared.spec.request import Request
from tests.support.offline import SOFT, Bench, node, outcome


def finish(bench, name, exit_code=0):
    bench.engine.lifecycle.release(bench.state.find(name), exit_code)
    bench.reconcile()


def end_without_reconcile(bench, name, exit_code=0):
    """End a grant and confirm its slot, so that the change log has that and nothing else."""
    grant = bench.engine.lifecycle.release(bench.state.find(name), exit_code)
    bench.engine.lifecycle.confirm([replace(slot, state="ended") for slot in grant.slots])


def jobs(sweep, count, first=0, **fields):
    return [{"name": f"{sweep}-{n}", "tags": {"sweep": sweep}, "wait": True, **fields} for n in range(first, count)]


def chain(length):
    return [{"name": f"c{n}", "after": [f"c{n - 1}"] if n else []} for n in range(length)]


def test_a_request_holds_nothing_until_all_its_dependencies_have_ended():
    bench = Bench(node(3))
    bench.batch({"name": "a"}, {"name": "b"}, {"name": "c", "after": "a", "after_any": "b", "time_limit": "1h"})
    assert (outcome(bench["c"]), bench["c"].reason.message) == (
        "pending/after",
        "It waits for a to succeed, and for b to end.",
    )
    assert not bench.engine.scheduler.pending
    bench.at(50_000)
    finish(bench, "b", 1)
    assert bench["c"].reason.message == "It waits for a to succeed."
    finish(bench, "a")
    assert (bench["c"].state, bench["c"].waits_since) == ("active", 50_000)
    assert [each.result for each in bench["c"].dependencies] == ["succeeded", "failed"]


def test_a_failure_refuses_a_long_chain_in_slices_and_names_the_job_that_failed():
    bench = Bench(node(1))
    bench.batch(*chain(1200), {"name": "tidy", "after_any": "c1199"})
    bench.engine.chains.slice_size = 100
    end_without_reconcile(bench, "c0", 3)
    bench.engine.reconcile()
    assert len(bench.state.grants) == 1100 and bench.engine.chains.has_work
    bench.reconcile()
    assert outcome(bench["c1199"]) == "refused/after"
    assert bench["c1199"].reason.message == "It needed c1198 to succeed, but c0 ended as failed."
    assert bench.active() == ["tidy"]


def test_a_name_stays_bound_when_it_is_used_again():
    bench = Bench(node(3))
    bench.batch({"name": "a"}, {"name": "b"}, {"name": "c", "after": "a,b"})
    finish(bench, "a")
    bench.acquire("a")
    finish(bench, "a", 1)
    finish(bench, "b")
    assert bench["c"].state == "active"


def test_a_dependency_that_is_requeued_is_still_awaited():
    bench = Bench(node(1))
    bench.batch({"name": "a", **SOFT}, {"name": "b", "after_any": "a"})
    bench.acquire("urgent", priority=90, wait=True)
    assert (bench["a"].state, outcome(bench["b"])) == ("pending", "pending/after")
    finish(bench, "urgent")
    finish(bench, "a")
    assert bench["b"].state == "active"


def test_a_batch_may_name_later_requests_and_a_dry_run_agrees_and_keeps_nothing():
    bench = Bench(node(1))
    bench.acquire("busy")
    bench.acquire("waiter", wait=True)
    requests = (
        {"name": "last", "after": "middle"},
        {"name": "middle", "after": "no-room"},
        {"name": "no-room"},
        {"name": "next", "after": "busy"},
        {"name": "hasty", "after": "busy", "wait": False},
    )
    expected = ["refused/after", "refused/after", "refused/capacity", "pending/after", "refused/after"]
    assert [outcome(grant) for grant in bench.batch(*requests, dry_run=True)] == expected
    assert len(bench.state.grants) == 2 and not bench.engine.chains.has_work
    assert [outcome(grant) for grant in bench.batch(*requests)] == expected
    assert bench["last"].reason.message == "It needed middle to succeed, but no-room was refused."


@pytest.mark.parametrize(
    ("requests", "error", "message"),
    [
        ([{"after_any": "typo"}], NotFound, "after_any: no grant or sweep is named 'typo'"),
        ([{"name": "a", "after": "a"}], BadInput, "cannot wait for itself"),
        (jobs("grid", 1, after="grid"), BadInput, "cannot wait for itself"),
        ([{"name": "a", "after": "b"}, {"name": "b", "after_any": "a"}], BadInput, "wait for each other"),
        ([{"name": "a", "after": "grid"}, *jobs("grid", 2, after="a")], BadInput, "the sweep grid"),
    ],
)
def test_unknown_names_and_cycles_are_errors_that_make_no_grant(requests, error, message):
    bench = Bench(node(1))
    with pytest.raises(error, match=message):
        bench.batch({"name": "fine"}, *requests)
    assert not bench.state.grants


def test_a_late_job_cannot_close_a_cycle_through_its_sweep():
    bench = Bench(node(1))
    bench.batch(*jobs("one", 1), *jobs("two", 2, after="one"), {"name": "sum", "after_any": "two"})
    (late,) = bench.batch(*jobs("one", 2, first=1, after="sum"))
    assert outcome(late) == "refused/after" and "its own sweep" in late.reason.message


def test_a_repeat_finds_its_grant_after_its_dependency_is_forgotten():
    bench = Bench(node(2))
    bench.batch({"name": "a"}, {"name": "b"})
    first = bench.acquire("c", after="a,b")
    finish(bench, "a")
    assert bench.acquire("c", after=["b", "a"]).id == first.id
    with pytest.raises(Conflict, match="differs in after"):
        bench.acquire("c", after="b")


def test_a_sweep_is_awaited_with_the_jobs_that_join_it_later():
    bench = Bench(node(4))
    bench.batch(*jobs("grid", 1))
    assert bench.acquire("sum", after="grid").reason.message == "It waits for the sweep grid to succeed."
    bench.batch(*jobs("grid", 3, first=1))
    for name in ("grid-0", "grid-1", "grid-2"):
        assert bench["sum"].held
        finish(bench, name)
    assert bench["sum"].state == "active"


def test_one_failed_job_refuses_after_at_once_and_after_any_awaits_the_rest():
    bench = Bench(node(4))
    bench.batch({"name": "sum", "after": "grid"}, {"name": "tidy", "after_any": "grid"}, *jobs("grid", 2))
    finish(bench, "grid-0", 1)
    assert (
        bench["sum"].reason.message
        == "It needed the sweep grid to succeed, but the sweep grid has jobs that did not (1 failed)."
    )
    assert outcome(bench.acquire("late", after="grid")) == "refused/after"
    assert bench["tidy"].held
    finish(bench, "grid-1")
    assert bench["tidy"].state == "active"


def test_a_sweep_after_a_sweep_changes_its_jobs_once_and_keeps_its_cap():
    bench = Bench(node(4))
    bench.batch(*jobs("one", 3), *jobs("two", 50, after="one", max_running=2))
    before = bench["two-7"]
    finish(bench, "one-0")
    finish(bench, "one-1")
    assert bench["two-7"] is before
    finish(bench, "one-2")
    assert bench.active() == ["two-0", "two-1"]


def test_a_held_grant_lapses_unless_it_is_renewed_and_its_dependants_hear_of_it():
    bench = Bench(node(1))
    bench.batch({"name": "a"}, {"name": "b", "after": "a", "ttl": "1m"}, {"name": "c", "after": "b"})
    bench.until(50)
    bench.engine.lifecycle.renew(bench["b"])
    bench.until(100)
    assert bench["b"].held
    bench.until(111)
    assert (bench["b"].state, outcome(bench["c"])) == ("expired", "refused/after")


def test_an_undone_end_holds_its_dependants_again():
    bench = Bench(node(2))
    bench.batch(*chain(3))
    end_without_reconcile(bench, "c0", 1)
    bench.engine.reconcile()
    assert not bench.state.grants
    bench.engine.undo(bench.engine.take_changes())
    bench.engine.take_changes()
    bench.reconcile()
    assert [outcome(bench[name]) for name in ("c0", "c1", "c2")] == ["active", "pending/after", "pending/after"]
    finish(bench, "c0")
    assert bench.active() == ["c1"]


@pytest.mark.parametrize(("in_history", "expected"), [(True, "active"), (False, "refused/after")])
def test_an_end_that_the_engine_has_forgotten_is_asked_for(in_history, expected):
    bench = Bench(node(2))
    first, *_ = bench.batch(*chain(2), {"name": "tidy", "after_any": "c0"})
    end_without_reconcile(bench, "c0")
    _, ended = bench.engine.take_changes().grants[first.id]
    bench.engine.reconcile()
    bench.engine.undo(bench.engine.take_changes())
    bench.reconcile()
    assert bench["c1"].held and list(bench.engine.chains.missing) == [first.id]
    bench.engine.chains.recall(first.id, ended if in_history else None)
    bench.reconcile()
    assert (outcome(bench["c1"]), bench["tidy"].state) == (expected, "active")


def test_a_batch_from_a_shadow_engine_waits_for_the_live_sweep():
    bench = Bench(node(4))
    requests = [{"name": "sum", "after": "grid"}, *jobs("grid", 2)]
    submissions = [Submission(Request.parse(each), "ann") for each in requests]
    shadow = Shadow(bench.engine, "fragmentation").load(batch.begin(bench.engine, len(submissions)))
    proposal = batch.search(shadow, submissions)
    bench.batch(*jobs("grid", 3, first=2))  # This begins the sweep, under another id than on the shadow engine.
    list(batch.adopt(bench.engine, proposal))
    bench.reconcile()
    for name in ("grid-0", "grid-1", "grid-2"):
        assert bench["sum"].held and not bench.engine.chains.missing
        finish(bench, name)
    assert bench["sum"].state == "active"


def test_a_chain_goes_on_in_a_copy_of_the_fleet_alone():
    bench = Bench(node(1))
    bench.batch({"name": "a", "time_limit": "1m"}, {"name": "b", "after_any": "a"})
    future = bench.fleet.copy()
    future.engine.advance(61)
    future.reconcile()
    assert [grant.state for grant in future.engine.state.grants.values()] == ["active"]
    assert bench.active() == ["a"] and bench["b"].held


def test_a_held_job_is_planned_only_once_it_is_free_and_its_deadline_applies_meanwhile():
    bench = Bench(node(2), planning={})
    later = {"after": "a", "time_limit": "1h"}
    bench.batch({"name": "a"}, {"name": "b", "deadline": "20h", **later}, {"name": "late", "deadline": "2h", **later})
    bench.until(7200)
    assert bench["late"].state == "expired" and not bench.engine.calendar.planned_jobs.pending
    finish(bench, "a")
    assert list(bench.engine.calendar.planned_jobs.pending) == [bench["b"].id]


def test_a_request_that_lost_its_hosts_while_it_was_held_waits_on_as_other_waiters_do():
    bench = Bench(node(1), node(1, "spare"))
    bench.batch({"name": "a", "hosts": "n"}, {"name": "b", "after": "a", "hosts": "spare"})
    bench.state.put_host("spare", None)
    bench.engine.take_changes()  # The offline fleet cannot follow a removal.
    finish(bench, "a")
    assert outcome(bench["b"]) == "pending/unmatched"


def test_only_the_last_attempt_of_a_dependency_counts():
    bench = Bench(node(2))
    bench.batch({"name": "a", "retries": 1}, {"name": "b", "after": "a"}, {"name": "tidy", "after_any": "a"})
    finish(bench, "a", 1)
    bench.until(600)
    assert bench.active() == ["a"] and bench["b"].held and bench["tidy"].held
    finish(bench, "a")
    assert bench.active() == ["b", "tidy"]
