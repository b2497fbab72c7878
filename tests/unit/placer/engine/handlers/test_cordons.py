"""Drains that have a time, forced drains, and cordons of single GPUs."""

from datetime import datetime, timedelta, timezone

import pytest

from gpuslice_placer.engine.handlers import cordons, grants, recovery
from gpuslice_placer.views.grants import host_view
from gpuslice_placer.writer.audit import placer_audit_records
from gpuslice_shared.base.errors import Error
from gpuslice_shared.base.times import format_moment
from gpuslice_shared.spec.request import Request
from tests.support.offline import Bench, node


def change(bench, action, host="a", **options):
    """Carry out a command, and return the notifications that it sent."""
    cordons.apply_change(bench.engine, host, cordons.HostChange.parse({"action": action, **options}))
    sent = list(bench.state.changes.notifications)
    bench.reconcile()
    return sent


def test_a_drain_tells_each_owner_once_and_is_forced_at_its_time():
    bench = Bench(node(3, "a"))
    bench.acquire("x"), bench.acquire("y"), bench.acquire("z", user="bob")
    sent = change(bench, "drain", by="1h", note="New fans")
    assert [each.user for each in sent] == ["ann", "bob"]
    assert all(words in sent[0].body for words in ("1970-01-01 01:00:00 UTC", "New fans", "x, y"))
    assert change(bench, "drain", by="3600") == change(bench, "cordon") == []
    assert [notice.code for notice in bench["x"].notices] == ["drain"]
    bench.until(3599)
    assert bench.active() == ["x", "y", "z"]
    bench.until(9000)
    assert (bench["x"].result, bench["x"].ended_at) == ("drained", 3600)
    assert "New fans" in bench["x"].reason.message
    view = host_view(bench.state.hosts["a"])
    assert (view["cordoned"], view["drain_by"], view["note"]) == (True, None, "New fans")


def test_resume_calls_a_drain_off_and_says_so():
    bench = Bench(node(1, "a"))
    bench.acquire("x")
    change(bench, "drain", by="1h", note="New fans")
    assert [each.subject for each in change(bench, "resume")] == ["The drain of host a is called off"]
    bench.until(9000)
    assert (bench.active(), bench.state.hosts["a"].record.note) == (["x"], "")


def test_a_drain_waits_for_a_confirmed_clock_is_audited_and_is_forced_again_after_an_undo():
    bench = Bench(node(1, "a"))
    engine = bench.engine
    bench.acquire("x")
    change(bench, "drain", by="1h")
    engine.timers.clock_in_doubt = True
    bench.until(5000)
    bench.at(5000)
    assert bench.active() == ["x"]
    recovery.confirm_clock(engine)
    engine.advance(5001)
    changes = engine.take_changes()
    assert [record.action for record in placer_audit_records(changes, 5001)] == ["host drain"]
    engine.undo(changes)
    assert (bench.active(), engine.next_due()) == (["x"], 3600)
    bench.at(5002)
    assert bench["x"].result == "drained"


def test_a_forced_drain_requeues_a_whole_gang_at_no_retry_and_its_chain_waits_on():
    bench = Bench(node(1, "a"), node(1, "b"))
    bench.acquire("gang", members=2, requeue=True, retries=1, retry_on=["drained"])
    bench.acquire("next", after=["gang"])
    change(bench, "drain", force=True)
    gang = bench["gang"]
    assert (gang.state, gang.result, gang.earlier_results, bench["next"].held) == ("pending", None, (), True)
    assert [notice.code for notice in gang.notices] == ["drained"]
    change(bench, "resume")
    assert bench.active() == ["gang"]
    bench.engine.lifecycle.release(bench["gang"], 0)
    bench.reconcile()
    assert (bench["gang"].result, bench.active()) == ("succeeded", ["next"])


def test_work_that_may_not_requeue_is_drained_for_good_and_fails_its_chain():
    bench = Bench(node(1, "a"), node(1, "b"))
    bench.acquire("x", hosts=["a"], preemptible=True)
    bench.acquire("next", after=["x"])
    change(bench, "drain", force=True)
    assert (bench["x"].result, bench["next"].state) == ("drained", "refused")


@pytest.mark.parametrize(("code", "result"), [(0, "drained"), (None, "cancelled")])
def test_a_release_during_the_requeue_is_no_success(code, result):
    bench = Bench(node(1, "a"))
    bench.acquire("x", requeue=True)
    bench.engine.drains.force("a")
    bench.engine.lifecycle.release(bench["x"], code)
    bench.reconcile()
    assert bench["x"].result == result


@pytest.mark.parametrize("fields", [{}, {"memory": "1GiB"}, {"memory": "1GiB", "isolation": "mps"}, {"gpus": 2}])
def test_a_cordoned_gpu_takes_no_work_and_its_note_explains_the_wait(fields):
    bench = Bench(node(2, "a"))
    if "gpus" not in fields:
        assert bench.acquire("other").slots[0].devices[0].index == 0
    change(bench, "cordon", gpu="1", note="Loud fan")
    waiter = bench.acquire("x", wait=True, **fields)
    assert waiter.state == "pending"
    assert "GPU 1 of a, cordoned: Loud fan" in waiter.reason.message
    change(bench, "resume", gpu="1")
    assert bench["x"].state == "active"


def test_the_note_of_a_host_explains_a_refusal():
    bench = Bench(node(1, "a"))
    change(bench, "cordon", note="New fans")
    assert "New fans" in bench.acquire("x").reason.message


def test_capacity_and_fair_share_leave_out_a_cordoned_gpu():
    bench = Bench(node(4, "a"), queues={"p": {"quota": 0}, "q": {"quota": 0}})
    change(bench, "cordon", gpu="0"), change(bench, "cordon", gpu="3")
    assert grants.capacity(bench.engine, Request.parse({"queue": "p", "preemptible": True}), "ann")[0] == 2
    for queue in "pq":
        bench.many(queue, 3, queue=queue, preemptible=True, wait=True)
    assert [bench.queue(queue)["fair_share"] for queue in "pq"] == [1, 1]
    change(bench, "resume")
    assert [bench.queue(queue)["fair_share"] for queue in "pq"] == [2, 2]


def test_work_on_a_cordoned_gpu_goes_on_and_is_not_preempted_for_room_that_is_of_no_use():
    bench = Bench(node(1, "a"))
    bench.acquire("soft", preemptible=True)
    change(bench, "cordon", gpu="0")
    assert (bench.acquire("hard", priority=90, wait=True).state, bench.active()) == ("pending", ["soft"])


def test_a_grant_does_not_start_on_a_gpu_that_was_cordoned_while_its_victim_left():
    bench = Bench(node(1, "a"))
    bench.acquire("soft", preemptible=True)
    assert bench.submit("hard", priority=90, wait=True).promised
    change(bench, "cordon", gpu="0")
    assert (bench["hard"].state, bench["hard"].promised) == ("pending", ())


def test_a_cordon_follows_its_gpu_to_another_index():
    bench = Bench(node(2, "a"))
    change(bench, "cordon", gpu="0")
    inventory = bench.state.hosts["a"].inventory
    swapped = tuple(gpu.model_copy(update={"index": at}) for at, gpu in enumerate(reversed(inventory.gpus)))
    bench.report("a", inventory=inventory.model_copy(update={"id": "swapped", "gpus": swapped}))
    assert [gpu["cordoned"] for gpu in host_view(bench.state.hosts["a"])["gpus"]] == [False, True]


@pytest.mark.parametrize(
    ("action", "options", "words"),
    [
        ("drain", {"by": "soon"}, "by: 'soon' is not a time"),
        ("drain", {"by": "0"}, "has passed"),
        ("drain", {"by": "2999-01-01"}, "366 days"),
        ("drain", {"by": "1h", "force": True}, "does not go with force"),
        ("drain", {"gpu": "0"}, "gpu: applies only to cordon and resume"),
        ("cordon", {"by": "1h"}, "by: applies only to drain"),
        ("cordon", {"gpu": "7"}, "has no GPU '7'"),
        ("cordon", {"note": "two\nlines"}, "note"),
        ("resume", {"note": "x"}, "note: applies only"),
    ],
)
def test_a_bad_command_is_named_and_changes_nothing(action, options, words):
    bench = Bench(node(1, "a"))
    record = bench.state.hosts["a"].record
    with pytest.raises(Error, match=words):
        change(bench, action, **options)
    assert bench.state.hosts["a"].record is record


@pytest.mark.parametrize("offset", [3600, -12600])
@pytest.mark.parametrize("at", [86400, 1709164800, 1798759800, 1798761600])
def test_a_time_is_written_as_the_standard_library_writes_it(at, offset):
    expected = datetime.fromtimestamp(at, timezone(timedelta(seconds=offset))).isoformat(" ")
    assert format_moment(at, lambda _: offset) == f"{expected[:-6]} {expected[-6:]}"


@pytest.mark.parametrize("by", ["fri 18:00", "Tomorrow 18:00"])
def test_a_drain_takes_a_day_by_name_in_the_placers_zone(by):
    bench = Bench(node(1, "a"))
    bench.engine.clock.utc_offset = lambda _: 3600
    change(bench, "drain", by=by)
    assert bench.state.hosts["a"].record.drain_by == (24 + 17) * 3600  # The clock starts on a Thursday.
