"""How a suspended grant gets its GPU back: whom it goes before, whom it may stop, and how seldom it searches."""

from unittest.mock import patch

import pytest

from gpuslice_placer.engine.handlers import suspension as commands
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.shadow.snapshot import Snapshot
from gpuslice_shared.spec.request import Request
from tests.support.bookings import book
from tests.support.offline import SOFT, Bench, node
from tests.support.shadow import Shadowed

JOB = {"suspendable": True, "wait": True}


def suspend(bench, *names):
    for name in names:
        commands.suspend(bench.engine, bench[name], "ann")
    bench.reconcile()


def resume(bench, *names):
    for name in names:
        commands.resume(bench.engine, bench[name])
    bench.reconcile()


@pytest.mark.parametrize(("quota", "first"), [(0, "job"), (1, "other")])
def test_of_other_queues_only_a_request_inside_its_quota_takes_its_gpu_when_that_comes_free(quota, first):
    bench = Bench(node(2), queues={"a": {"quota": 0}, "b": {"quota": quota, "reclaim_after": "1h"}, "c": {"quota": 1}})
    bench.acquire("neighbour", queue="a", **JOB)
    bench.acquire("job", queue="a", **JOB)
    suspend(bench, "job")
    bench.acquire("holder", queue="c")
    resume(bench, "job")
    bench.acquire("other", queue="b", **SOFT)  # It is within its share, and the suspended grant is not.
    bench.release("holder")
    assert bench.active() == sorted([first, "neighbour"])


def behind_wide_work(own_quota, other_quota):
    """Return a fleet in which work with 2 GPUs has had those of `job` for an hour, and its queue has 2 newer GPUs."""
    bench = Bench(node(2, "x"), node(2, "y"), queues={"a": {"quota": own_quota}, "b": {"quota": other_quota}})
    bench.acquire("job", queue="a", hosts="x", **JOB)
    suspend(bench, "job")
    bench.acquire("wide", queue="b", hosts="x", gpus=2, **SOFT)
    bench.at(3600)
    bench.many("newer", 2, queue="b", **SOFT)
    resume(bench, "job")
    return bench


def test_its_quota_stops_wide_work_that_borrows_at_once():
    assert behind_wide_work(own_quota=1, other_quota=1).active("job") == ["job"]


def test_it_waits_for_wide_work_that_only_newer_work_has_taken_over_its_quota():
    bench = behind_wide_work(own_quota=1, other_quota=2)
    bench.until(86400)
    assert (bench["job"].state, bench.preemptions()) == ("suspended", 0)
    assert bench["job"].reason.message.endswith(
        "It does not reclaim from wide, which has several GPUs and would be inside its quota "
        "but for newer work in queue b."
    )
    assert bench.acquire(queue="a", wait=True).state == "active"  # The quota is still there for other work.
    assert bench.active("wide") == ["wide"]
    assert "queue a is in use, so requests inside other queues' quotas go first." in bench["job"].reason.message


def test_for_a_fair_share_the_stop_of_wide_work_counts_in_full():
    bench = Bench(node(2), queues={"a": {"quota": 0}, "b": {"quota": 0}})
    bench.acquire("job", queue="a", **JOB)
    suspend(bench, "job")
    bench.acquire("wide", queue="b", gpus=2, **SOFT)
    bench.at(10)
    resume(bench, "job")
    bench.until(12 * 3600 + 9)
    assert bench.active() == ["wide"]
    bench.until(12 * 3600 + 10)
    assert bench.active() == ["job"]


def passed_over_once(older=0, **queue_b):
    """Return a fleet in which newer work has filled the quota of `job`, whose GPU went to queue b after an hour."""
    queues = {"a": {"quota": 1}, "b": {"quota": 1, **queue_b}}
    bench = Bench(node(1, "x"), node(3, "y"), queues=queues)
    bench.many("older", older, queue="a", hosts="y", **SOFT)
    bench.acquire("job", queue="a", hosts="x", **JOB)
    suspend(bench, "job")
    bench.acquire("b0", queue="b", hosts="x")
    resume(bench, "job")
    assert bench.acquire("a0", queue="a", hosts="y", **SOFT).state == "active"
    bench.at(3600)
    bench.acquire("b1", queue="b", hosts="x", wait=True)
    bench.release("b0")
    assert (bench["b1"].state, bench["job"].state) == ("active", "suspended")
    return bench


@pytest.mark.parametrize("preemptible", [False, True])
def test_newer_work_of_its_queue_cannot_keep_it_outside_its_quota_for_ever(preemptible):
    bench = passed_over_once()
    bench.acquire("a1", queue="a", hosts="y", wait=True, preemptible=preemptible)
    bench.release("a0")
    assert bench["a1"].reason.message == (
        "It fits, but what is left of the quota of queue a is held for job, which is suspended."
    )
    bench.acquire("b2", queue="b", hosts="x", wait=True)
    bench.release("b1")
    assert bench.active() == ["a1", "job"]


def test_its_room_in_the_quota_is_used_as_soon_as_maintenance_is_too_near_for_it():
    bench = passed_over_once()
    bench.acquire("a1", queue="a", hosts="y", wait=True)
    bench.release("a0")
    repair = book(bench, "repair", start="30d", hosts="x", maintenance=True)
    lapses_at = repair.starts_at - bench.engine.config.booking_lead
    bench.until(lapses_at - 1)
    assert bench["a1"].state == "pending"
    bench.until(lapses_at + 2)
    assert bench["a1"].state == "active"


def test_its_room_in_the_quota_is_not_held_against_higher_priorities_or_other_queues():
    bench = passed_over_once()
    assert bench.acquire(queue="a", **SOFT).state == "pending"
    assert bench.acquire(queue="a", priority=60, hosts="y", **SOFT).state == "active"
    assert bench.acquire(queue="b", **SOFT).state == "active"


@pytest.mark.parametrize("cause", [{"older": 1}, {"priority": 100}])
def test_its_queue_goes_on_borrowing_if_holding_that_back_would_not_help(cause):
    assert passed_over_once(**cause).acquire(queue="a", **SOFT).state == "active"


ORGANISATION = {"org": {"quota": 1}, "a": {"parent": "org"}, "sibling": {"parent": "org"}}


def among_streams(queues, later, other):
    """Return a fleet after 6 hours in which requests with these fields kept coming, and each ran for half an hour.

    The `later` ones run beside the GPU of `job`. The `other` ones are of queue b, inside its quota, and need that GPU.
    """
    bench = Bench(node(2, "x"), node(3, "y"), queues=queues | {"b": {"quota": 2}})
    bench.acquire("job", queue="a", hosts="x", **JOB)
    suspend(bench, "job")
    other = {"queue": "b", "hosts": "x", "gpus": 2, "wait": True} | other
    later = {"queue": "a", "hosts": "y", **SOFT} | later
    bench.acquire("other", **other)
    bench.acquire("later", **later)
    resume(bench, "job")
    for number in range(1, 13):
        bench.until(1800 * number)
        # No request of queue b is ever the first to end, so the quota of `job` comes free while its GPU is busy.
        for prefix, fields in (("later", later), ("other", other)):
            running = bench.active(prefix)
            bench.acquire(f"{prefix}{number}", **fields)
            for name in running:
                bench.release(name)
    return bench


@pytest.mark.parametrize(
    ("queues", "later", "other"),
    [
        ({"a": {"quota": 1}}, {}, {}),
        ({"a": {"quota": 1}}, {"time_limit": "1h"}, {"time_limit": "1d"}),
        (ORGANISATION, {}, {}),
        (ORGANISATION, {"queue": "sibling"}, {}),
    ],
    ids=["own quota", "holders that end early", "parent's quota", "sibling's borrowing"],
)
def test_streams_of_newer_work_do_not_keep_it_from_running(queues, later, other):
    bench = among_streams(queues | {"a": queues["a"] | {"min_runtime": "1d"}}, later, other)
    assert bench["job"].state == "active"


def test_its_room_in_a_parents_quota_is_not_held_against_a_siblings_own_quota():
    queues = {"org": {"quota": 2}, "a": {"parent": "org", "quota": 1}, "sibling": {"parent": "org", "quota": 1}}
    bench = Bench(node(1, "x"), node(4, "y"), queues=queues | {"b": {"quota": 1}})
    bench.acquire("job", queue="a", hosts="x", **JOB)
    suspend(bench, "job")
    bench.acquire("b0", queue="b", hosts="x")
    resume(bench, "job")
    bench.many("later", 2, queue="a", **SOFT)
    bench.at(3600)
    bench.acquire("b1", queue="b", hosts="x", wait=True)
    bench.release("b0")
    assert "The quota of queue a is in use" in bench["job"].reason.message
    assert bench.acquire(queue="sibling", **SOFT).state == "active"
    assert bench.acquire(queue="sibling", time_limit="1m", **SOFT).reason.message == (
        "It fits, but what is left of the quota of queue org is held for job, which is suspended."
    )


def test_once_it_has_resumed_newer_work_of_its_queue_can_make_it_a_borrower_again():
    bench = passed_over_once()
    bench.acquire("a1", queue="a", hosts="y", **SOFT)
    bench.release("a0")
    bench.acquire("b2", queue="b", hosts="x", wait=True)
    bench.release("b1")
    assert bench.active() == ["a1", "job"]
    bench.until(3700)
    assert bench.active() == ["a1", "b2"]


def test_after_spared_wide_work_no_newer_wide_work_of_that_queue_gets_its_gpu():
    bench = behind_wide_work(own_quota=1, other_quota=2)
    bench.acquire("next", queue="b", hosts="x", gpus=2, **SOFT)
    bench.until(86400)
    bench.release("newer0")
    bench.release("newer1")
    bench.release("wide")
    bench.until(90000)
    assert bench.active() == ["job"]


def searches_during_events(bench):
    preemptor = bench.engine.scheduler.preemptor
    with patch.object(preemptor, "find_plan", wraps=preemptor.find_plan) as find_plan:
        for _ in range(5):
            bench.acquire("event", gpus=0, cpus=1, queue="a", preemptible=True)
            bench.release("event")
    return find_plan.call_count


def test_events_cause_no_search_for_grants_whose_gpus_cannot_be_taken():
    bench = Bench(node(8, "x"), node(1, "y"), queues={"a": {"quota": 8}, "b": {"quota": 8}, "c": {"quota": 0}})
    bench.acquire("borrower", queue="c", hosts="y", preemptible=True)
    names = [grant.name for grant in bench.many("job", 8, queue="a", **JOB)]
    suspend(bench, *names)
    bench.many("holder", 8, queue="b", **JOB)
    resume(bench, *names)
    assert (searches_during_events(bench), bench.active("job")) == (0, [])


def with_no_possible_move():
    """Return a fleet with a suspended grant in line, and a request for 2 GPUs whose search for moves has failed."""
    bench = Bench(node(8, count=4), node(1, "x"), node(1, "y"), queues={"a": {"quota": 34}})
    bench.acquire("job", queue="a", hosts="x", **JOB)
    suspend(bench, "job")
    bench.acquire("holder", queue="a", hosts="x")
    resume(bench, "job")
    for number in range(1, 5):
        bench.acquire(f"firm{number}", queue="a", hosts=f"n-{number}")
        bench.many(f"on{number}-", 7 - (number == 1), queue="a", hosts=f"n-{number}", **SOFT)
    bench.acquire("wide", queue="a", gpus=2, wait=True)  # Two GPUs are free, but nothing may leave its host.
    return bench


def test_a_failed_search_for_moves_is_repeated_only_after_a_while():
    bench = with_no_possible_move()
    assert searches_during_events(bench) == 0
    assert bench.engine.scheduler.wake_at == 5


def test_a_shadow_engine_knows_which_moves_are_put_off():
    bench = with_no_possible_move()
    shadow = Shadowed(bench).shadow.load(Snapshot(bench.engine))
    assert shadow.scheduler.pending.saved_move_retries() == {bench["wide"].id: 5}


def test_a_dry_run_puts_off_no_moves():
    bench = with_no_possible_move()
    bench.at(3600)
    before = bench.engine.scheduler.pending.saved_move_retries()
    bench.engine.advance(7200)
    bench.engine.acquire([Submission(Request.parse({"queue": "a", "gpus": 2, "wait": True}), "ann")], dry_run=True)
    assert bench.engine.scheduler.pending.saved_move_retries() == before


def test_old_suspendable_work_counts_as_a_copy_even_before_any_search_has_looked_at_it():
    bench = Bench(node(2), queues={"a": {"quota": 0}, "b": {"quota": 0}})
    bench.acquire("job", queue="a", **JOB)
    suspend(bench, "job")
    bench.many("old", 2, queue="b", **JOB)
    bench.at(3600)
    resume(bench, "job")
    assert bench["job"].reason.message.endswith("lose 8s of GPU time; its wait will be worth that in 1m20s.")
    bench.until(3680)
    assert bench.active("job") == ["job"]
