"""Reservations for pending grants, and the work that may backfill around them."""

import pytest

from gpuslice_placer.engine.handlers import grants as operations
from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_shared.base.errors import BadInput, Blocked
from gpuslice_shared.spec.request import Request, Update
from tests.support.offline import SOFT, Bench, node, outcome, places


def waiting_for_an_hour(**settings):
    bench = Bench(node(4), **settings)
    bench.acquire("a", gpus=2, time_limit="1h")
    bench.acquire("wide", gpus=4, wait=True)
    return bench


def test_only_work_that_ends_in_time_may_use_reserved_room():
    bench = waiting_for_an_hour()
    bench.at(600)
    assert bench["wide"].reason.starts_at == 3600
    assert bench["wide"].reason.message.endswith("It is expected to start in 50m.")
    assert bench.acquire(time_limit="51m").reason.message == (
        "It fits, but the room is held for wide, which is expected to start in 50m; "
        "with a time limit of 50m it would start now."
    )
    assert [outcome(bench.acquire(time_limit=limit)) for limit in (None, "50m")] == ["refused/reserved", "active"]
    assert outcome(bench.acquire(priority=51, time_limit="9h")) == "active"


def test_long_work_may_use_what_the_waiter_will_not_need():
    bench = Bench(node(4))
    bench.acquire("a", gpus=3, time_limit="1h")
    bench.acquire("wide", gpus=3, wait=True)
    assert outcome(bench.acquire()) == "active"
    bench = Bench(node(1, cpus=8))
    bench.acquire("a", memory="5GiB", cpus=4, time_limit="1h")
    bench.acquire("big", memory="8GiB", cpus=6, wait=True)
    asked = [{"memory": "3GiB"}, {"memory": "1GiB", "cpus": 3}, {"memory": "2GiB", "cpus": 2}]
    assert [outcome(bench.acquire(**each)) for each in asked] == ["refused/reserved", "refused/reserved", "active"]
    bench.until(3600)
    assert bench["big"].state == "active"


def test_a_mig_waiter_reserves_only_its_slices():
    bench = Bench({"name": "n", "gpu": "H100-80GB"})
    bench.acquire("a", mig_profile="4g.40gb", time_limit="1h")
    bench.acquire("same", mig_profile="4g.40gb", wait=True)
    assert outcome(bench.acquire("b", mig_profile="3g.40gb")) == "active"
    bench.release("b")
    bench.acquire("all", mig_profile="7g.80gb", wait=True, priority=60)
    assert outcome(bench.acquire(mig_profile="3g.40gb")) == "refused/reserved"


def test_the_earliest_room_is_reserved_and_an_early_end_brings_it_forward():
    bench = Bench(node(2, count=3))
    for n, limit in enumerate(("3h", "2h", "5h"), 1):
        bench.acquire(f"r{n}", hosts=f"n-{n}", time_limit=limit)
    bench.acquire("gang", members=2, gpus=2, wait=True)
    assert bench["gang"].reason.starts_at == 3 * 3600
    assert places(bench.acquire("long"))[0][0] == "n-3"
    bench.release("long")
    bench.release("r3")
    assert bench["gang"].reason.starts_at == 2 * 3600


def test_held_off_work_starts_when_the_waiter_leaves():
    bench = waiting_for_an_hour()
    bench.acquire("long", wait=True)
    bench.release("wide")
    assert bench["long"].state == "active"


def test_a_batch_does_not_pass_its_own_first_waiter():
    bench = Bench(node(4))
    bench.acquire("a", gpus=2, time_limit="1h")
    grants = bench.batch(*({"wait": True, **each} for each in ({"gpus": 4}, {}, {"time_limit": "1m"})))
    assert [grant.state for grant in grants] == ["pending", "pending", "active"]


def test_without_time_limits_room_is_held_only_after_the_wait():
    bench = Bench(node(4), reserve_after="10m")
    bench.acquire("a", gpus=2)
    bench.acquire("wide", gpus=4, wait=True)
    bench.at(599)
    assert outcome(bench.acquire("early")) == "active"
    bench.at(600)
    assert (
        bench.acquire(time_limit="1s").reason.message == "It fits, but the room is held for wide, which has waited 10m."
    )
    assert (bench["wide"].reason.starts_at, bench["wide"].reason.message[-26:]) == (None, "Room is being held for it.")


def test_a_waiter_that_cannot_start_for_a_host_that_is_down_holds_nothing():
    bench = Bench(node(2, count=2), reserve_after=0)
    hosts.mark_down(bench.engine, bench.state.hosts["n-2"])
    bench.acquire("all", members=4, wait=True)
    assert outcome(bench.acquire("a")) == "active"
    bench.acquire("pair", gpus=2, wait=True)
    assert "held for pair" in bench.acquire().reason.message


def test_the_first_waiter_of_each_host_has_its_reservation():
    bench = Bench(node(2, count=2))
    for host in ("n-1", "n-2"):
        bench.acquire(hosts=host, time_limit="1h")
        bench.acquire(f"for {host}", hosts=host, gpus=2, wait=True)
    assert outcome(bench.acquire()) == "refused/reserved"


def test_work_within_a_quota_passes_a_borrowers_reservation():
    bench = Bench(node(4), queues={"a": {}, "b": {"quota": 1}})
    bench.acquire(queue="a", gpus=2, time_limit="1h", **SOFT)
    bench.acquire(queue="a", gpus=4, **SOFT)
    bench.at(1800)
    assert [outcome(bench.acquire(queue=queue, preemptible=True)) for queue in "ab"] == ["refused/reserved", "active"]


STREAMS = {
    "one user": ({}, lambda n: {}, {}),
    "time limits": ({}, lambda n: {"time_limit": "1h"}, {}),
    "ever new users": ({}, lambda n: {"user": f"u{n}"}, {}),
    "shares": ({}, lambda n: {"fraction": 0.7}, {}),
    "a gang": ({}, lambda n: {}, {"gpus": 1, "members": 6}),
    "another queue": ({"default": {"quota": 99}, "b": {"quota": 99}}, lambda n: {"queue": "b"}, {}),
    "the quota": ({"default": {"quota": 5}}, lambda n: {}, {}),
    "the quota, with time limits": ({"default": {"quota": 5}}, lambda n: {"time_limit": "1h"}, {}),
    "the user's limit": ({"default": {"quota": 9, "per_user_limit": 5}}, lambda n: {}, {}),
}


@pytest.mark.parametrize(("queues", "small", "large"), STREAMS.values(), ids=STREAMS)
def test_no_stream_of_small_requests_starves_a_large_one(queues, small, large):
    bench = Bench(node(4, count=3), queues=queues)
    bench.acquire("for ever", hosts="n-1")
    for minute in range(180):
        bench.until(60 * minute)
        for name in bench.active("s"):
            if bench.engine.now - bench[name].started_at >= 60 * (10 + int(name[1:]) % 7):
                bench.release(name)
        if len(bench.pending()) < 6:
            bench.acquire(f"s{minute}", wait=True, **small(minute))
        if minute == 30:
            assert bench.acquire("large", wait=True, **{"gpus": 4} | large).state == "pending"
        if minute > 30 and bench["large"].state == "active":
            return
    pytest.fail(bench["large"].reason.message)


def update(bench, name, admin=False, **fields):
    operations.update(bench.engine, bench.state.find(name), Update.parse(fields), may_delay=admin)
    bench.reconcile()


def test_a_new_priority_reorders_and_may_preempt():
    bench = Bench(node(1))
    bench.acquire("a", preemptible=True)
    bench.acquire("b", wait=True)
    update(bench, "b", priority=51)
    assert bench.active() == ["b"]
    assert bench.acquire("b", wait=True).request.priority == 51


def test_a_new_time_limit_counts_from_the_start_and_stays_within_the_queues():
    bench = Bench(node(2), queues={"default": {"quota": 2, "max_time_limit": "2h"}})
    bench.many("r", 2, time_limit="1h")
    bench.at(600)
    with pytest.raises(Blocked, match="at most 2h"):
        update(bench, "r0", time_limit="3h")
    with pytest.raises(BadInput, match="has run for 10m"):
        update(bench, "r0", time_limit="5m")
    update(bench, "r0", time_limit="20m")
    update(bench, "r1", time_limit="2h")
    assert outcome(bench.acquire("greedy", time_limit="3h", wait=True)) == "pending/quota"
    update(bench, "greedy", time_limit="1h")
    bench.until(9000)
    assert [bench[name].ended_at for name in ("r0", "r1", "greedy")] == [1200, 7200, 4800]


def test_backfilled_work_cannot_be_extended_past_the_reservation():
    bench = waiting_for_an_hour()
    bench.acquire("short", time_limit="10m")
    update(bench, "short", time_limit="30m")
    with pytest.raises(Blocked, match=r"would delay wide.*; 1h is the most"):
        update(bench, "short", time_limit="2h")
    assert (bench["short"].request.time_limit, bench["wide"].reason.starts_at) == (1800, 3600)
    update(bench, "short", admin=True, time_limit="2h")
    assert bench["wide"].reason.starts_at == 7200


def test_capacity_counts_what_could_start():
    def slots(bench, **fields):
        return operations.capacity(bench.engine, Request.parse(fields), "ann")[0]

    bench = waiting_for_an_hour()
    assert (slots(bench), slots(bench, time_limit="1h")) == (0, 2)
    bench = Bench(node(4), queues={"a": {"quota": 1}})
    assert (slots(bench, queue="a", fraction=0.25), slots(bench, queue="a", preemptible=True)) == (4, 4)


def test_backfilled_work_cannot_be_extended_past_a_reservation_of_quota():
    bench = Bench(node(4), queues={"default": {"quota": 2}})
    bench.acquire(time_limit="100s")
    bench.acquire("wide", gpus=2, wait=True, user="bob")
    bench.acquire("short", time_limit="30s")
    update(bench, "short", time_limit="90s")
    with pytest.raises(Blocked, match="would delay wide"):
        update(bench, "short", time_limit="10h")
    assert bench["wide"].reason.starts_at == 100


@pytest.mark.parametrize(("quota", "gets_a_turn"), [(0, True), (4, False)])
def test_a_request_larger_than_its_share_gets_a_turn_unless_that_breaks_a_guarantee(quota, gets_a_turn):
    bench = Bench(node(4), queues={"small": {"quota": quota}, "large": {}})
    ran = 0
    for minute in range(120):
        bench.until(60 * minute)
        if minute % 10 == 0:
            bench.acquire(f"s{minute}", queue="small", time_limit="1000s", **SOFT)
        if minute == 1:
            bench.acquire("large", queue="large", gpus=4, **SOFT)
        ran += bench.active() == ["large"]
    if gets_a_turn:  # A share beyond the quota comes back only once stopping the large grant is worth it.
        bench.until(14 * 3600)
    assert (ran >= 30, bench["s60"].started_at is not None) == (gets_a_turn, True)


def test_a_reservation_moves_on_while_the_work_in_its_way_is_still_being_prepared():
    bench = Bench(node(2))
    bench.submit("slow", time_limit="1h")
    bench.submit("wide", gpus=2, wait=True)
    assert bench["wide"].reason.starts_at == 3600
    bench.engine.advance(600)
    assert bench["wide"].reason.starts_at == 4200
    assert outcome(bench.submit("short", time_limit="55m", wait=True)) == "preparing"


def test_a_dry_run_among_waiters_makes_no_cycle_due():
    bench = waiting_for_an_hour()
    (answer,) = bench.engine.acquire([Submission(Request.parse({"time_limit": "10m"}), "bob")], dry_run=True)
    assert answer.state == "active"
    assert not bench.engine.scheduler.saved_state().cycle_is_due
    bench.release("a")
    assert bench.active() == ["wide"]
