"""How bookings and maintenance bear on who starts, who is stopped, and what a waiter is told."""

import random
from dataclasses import replace
from math import inf

import pytest

from gpuslice_placer.api.explanation import explanation
from gpuslice_placer.engine.handlers import grants as operations
from gpuslice_placer.engine.model.booked_room import BookedGpu, Room
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_shared.base.errors import Blocked
from gpuslice_shared.spec.request import Request, Update
from tests.support.offline import SOFT, Bench, node, outcome, places
from tests.support.seeds import seed_count
from tests.support.serving import Stage, hosts_of
from tests.support.shadow import Shadowed

HOUR = 3600
DAY = 24 * HOUR
NO_QUOTA = {"default": {"quota": 0}, "lab": {"quota": 8, "min_runtime": "1d"}}
BOB = {"user": "bob"}


def book(state, name="b", start=2 * HOUR, length=2 * HOUR, host="n", **fields):
    """Book a host, or its first `gpus` GPUs, by default for ann."""
    if not fields.keys() & {"maintenance", "queue", "user"}:
        fields["user"] = "ann"
    gpus = sorted(BookedGpu(host, gpu.uuid) for gpu in state.hosts[host].gpus[: fields.get("gpus")])
    state.put_booking(name, replace(Booking(name, start, length, hosts=(host,), **fields), room=Room(tuple(gpus))))


def booked(gpus=2, settings=None, **booking):
    bench = Bench(node(gpus), **settings or {})
    book(bench.state, **booking)
    bench.reconcile()
    return bench


def fails(bench, name, message, **terms):
    with pytest.raises(Blocked, match=message):
        operations.update(bench.engine, bench[name], Update.parse(terms), may_delay=True)


# Other work.


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"time_limit": "2h"}, "active"),
        ({"time_limit": "7201s"}, "refused/booked"),
        ({"time_limit": "2h", "grace": "1m"}, "refused/booked"),
        ({"time_limit": "119m", "grace": "1m"}, "active"),
        ({}, "refused/booked"),
        ({"memory": "1GiB"}, "refused/booked"),
        ({"members": 2}, "refused/booked"),
        ({"gpus": 0, "cpus": 1}, "refused/booked"),
        ({"preemptible": True}, "active"),
    ],
)
def test_other_work_must_end_first_or_be_preemptible(fields, expected):
    assert outcome(booked().acquire(**BOB, **fields)) == expected


def test_the_reason_names_the_booking_and_a_time_limit_that_would_start():
    bench = booked()
    bench.at(601)
    grant = bench.acquire("long", **BOB, wait=True, grace="1m")
    assert grant.reason.message == (
        "It fits, but the room is booked for ann (booking b) in 1h49m; "
        "with a time limit of 1h48m it would start now, and as preemptible it could borrow the room."
    )
    assert explanation(bench.engine, grant)["summary"] == grant.reason.message
    assert outcome(bench.acquire(**BOB, time_limit="1h48m", grace="1m")) == "active"


def test_the_advice_is_for_the_room_that_is_booked_last():
    bench = Bench(node(1, "x"), node(1, "y"))
    book(bench.state, "soon", HOUR, host="x")
    book(bench.state, "late", 5 * HOUR, host="y", maintenance=True)
    assert bench.acquire(**BOB).reason.message == (
        "It fits, but the room is booked for maintenance (booking late) in 5h; "
        "with a time limit of 5h it would start now."
    )


def test_a_dry_run_sets_no_timer_for_the_grant_that_gets_its_id():
    bench = Bench(node(1))
    book(bench.state, maintenance=True)
    due = bench.engine.next_due()
    assert bench.batch({"preemptible": True, "grace": "2m"}, dry_run=True)[0].state == "active"
    assert bench.engine.next_due() == due
    bench.state.put_booking("b", None)
    bench.acquire("firm")
    book(bench.state, maintenance=True)
    bench.until(3 * HOUR)
    assert bench["firm"].state == "active"


def test_a_blocked_request_does_not_hide_shorter_or_preemptible_ones():
    bench = booked(gpus=3)
    bench.acquire("first", **BOB, gpus=3, time_limit="10m")
    for name, fields in {"long": {}, "short": {"time_limit": "1h"}, "soft": SOFT, "own": {"user": "ann"}}.items():
        bench.acquire(name, **BOB | {"wait": True} | fields)
    bench.until(601)
    assert bench.active() == ["own", "short", "soft"]


def test_work_without_a_time_limit_is_kept_off_only_within_the_lead():
    bench = booked(start=10 * DAY)
    assert [outcome(bench.acquire(**BOB, time_limit=limit)) for limit in ("11d", None)] == ["refused/booked", "active"]
    bench.at(3 * DAY)
    assert outcome(bench.acquire(**BOB)) == "refused/booked"
    assert outcome(booked(settings={"booking_lead": "1h"}).acquire(**BOB)) == "active"


def test_a_waiter_starts_when_the_booking_ends_or_is_deleted_and_the_forecast_knows():
    bench = booked()
    waiter = bench.acquire("long", **BOB, wait=True)
    assert bench.fleet.forecast().starts == {waiter.id: 4 * HOUR}
    bench.until(5 * HOUR)
    assert bench["long"].started_at == 4 * HOUR
    book(bench.state, "again", 6 * HOUR)
    assert outcome(bench.acquire("next", **BOB, wait=True)) == "pending/booked"
    bench.state.put_booking("again", None)
    bench.reconcile()
    assert outcome(bench["next"]) == "active"


def test_every_repeat_is_kept_and_the_forecast_gives_up_on_work_that_never_fits_between_them():
    bench = booked(every=DAY)
    bench.at(40 * DAY + 5 * HOUR)
    assert outcome(bench.acquire(**BOB, time_limit="21h")) == "active"
    assert outcome(bench.acquire(**BOB, time_limit="23h", wait=True)) == "pending/booked"
    assert bench.fleet.forecast().starts == {}


def test_a_batch_and_the_capacity_leave_booked_gpus_out():
    bench = Bench(node(4))
    book(bench.state, gpus=3)
    counts = [operations.capacity(bench.engine, Request.parse(r), "bob").slots for r in ({}, {"time_limit": "1h"})]
    assert counts == [1, 4]
    grants = bench.batch(BOB, BOB, BOB | {"time_limit": "1h"})
    assert [outcome(grant) for grant in grants] == ["active", "refused/booked", "active"]


def test_nothing_is_preempted_for_room_that_is_booked():
    bench = booked(gpus=1)
    bench.acquire("soft", **BOB, **SOFT, priority=1)
    assert bench.acquire(**BOB, wait=True, priority=90).reason.message == (
        "The room that it needs is not free, and is booked for ann (booking b) in 2h; "
        "to start before that, it would have to end within 2h."
    )
    assert bench.preemptions() == 0


def test_a_nomination_is_withdrawn_once_it_would_run_into_a_booking():
    bench = booked(gpus=1)
    bench.acquire("soft", **BOB, **SOFT, priority=1)
    assert bench.submit("urgent", **BOB, wait=True, priority=90, time_limit="2h").promised
    bench.at(5)
    assert (bench["urgent"].state, bench["soft"].state) == ("pending", "active")


def test_neither_more_time_nor_more_memory_may_take_booked_room():
    bench = booked(start=DAY)
    bench.acquire("job", **BOB, time_limit="1h", memory="1GiB")
    fails(bench, "job", "would run into booking b; 1d is the most", time_limit="25h")
    operations.update(bench.engine, bench["job"], Update.parse({"time_limit": "1d"}), may_delay=False)
    book(bench.state, "sooner", HOUR)
    fails(bench, "job", "kept for booking sooner", memory="2GiB")


def test_a_shadow_engine_follows_bookings_and_adoption_checks_new_ones():
    bench = Bench(node(2))
    shadowed = Shadowed(bench)
    requests = [{"name": name, "wait": True, **BOB} for name in "xy"]
    grants = shadowed.batch(*requests, meanwhile=lambda: book(bench.state, gpus=1))
    assert sorted(grant.state for grant in grants) == ["active", "pending"]
    assert outcome(shadowed.batch({"name": "z", **BOB})[0]) == "refused/booked"


def test_the_day_plan_works_around_a_booking_and_leaves_its_owner_to_use_it():
    bench = booked(gpus=1, settings={"planning": {"enabled": True}})
    bench.acquire("job", **BOB, time_limit="3h", wait=True)
    bench.acquire("own", time_limit="2h", earliest="2h", wait=True)
    bench.until(5 * HOUR)
    assert [bench[name].started_at for name in ("own", "job")] == [2 * HOUR, 4 * HOUR]


# Owners.


def test_an_owner_goes_beyond_quota_only_within_the_booking():
    bench = booked(gpus=3, settings={"queues": NO_QUOTA})
    book(bench.state, gpus=2)
    assert bench.acquire("early", time_limit="2h", wait=True).reason.message.endswith("Booking b begins in 2h.")
    bench.until(3 * HOUR)
    assert bench["early"].started_at == 2 * HOUR
    too_long = bench.acquire(time_limit="61m").reason
    assert too_long.code == "quota"
    assert too_long.message.endswith("With a time limit of at most 1h it could use booking b.")
    assert operations.capacity(bench.engine, Request.parse({"time_limit": "1h"}), "ann").slots == 1
    assert [outcome(bench.acquire(time_limit="1h")) for _ in range(2)] == ["active", "refused/quota"]
    fails(bench, "early", "would outlast booking b", time_limit="3h")


def test_work_in_a_booking_leaves_the_quota_free_but_not_the_limit():
    bench = Bench(node(5), queues={"default": {"quota": 1, "limit": 4}})
    book(bench.state, start=0, gpus=2)
    assert [outcome(bench.acquire(time_limit="1h")) for _ in range(4)] == ["active"] * 3 + ["refused/quota"]
    bench = booked(start=0, settings={"queues": {"default": {"quota": 0, "per_user_limit": 1}}})
    assert [outcome(bench.acquire(time_limit="1h")) for _ in range(2)] == ["active", "refused/quota"]


def test_a_queues_booking_serves_its_children_and_waits_for_an_earliest_start():
    queues = {"course": {"quota": 0}, "tutors": {"parent": "course"}, "lab": {"quota": 2}}
    bench = booked(start=0, queue="course", settings={"queues": queues})
    bench.acquire("later", **BOB, queue="tutors", time_limit="1h", earliest="30m", wait=True)
    assert outcome(bench.acquire(**BOB, queue="lab", time_limit="1h")) == "refused/booked"
    bench.until(HOUR)
    assert bench["later"].started_at == 1800


def test_an_owners_longer_work_starts_if_it_fits_without_the_booking():
    bench = booked(start=0)
    assert outcome(bench.acquire()) == "active"
    bench.acquire("soft", **BOB, **SOFT)
    assert bench.acquire(wait=True).state == "pending"
    assert bench.preemptions() == 0


def test_lent_room_comes_back_whatever_quota_and_min_runtime_say_and_only_as_far_as_needed():
    bench = booked(gpus=3, settings={"queues": NO_QUOTA})
    for number in range(3):
        bench.at(number)
        bench.acquire(f"soft{number}", **BOB, **SOFT, queue="lab", priority=90)
    bench.until(2 * HOUR)
    assert bench.acquire(time_limit="1h").reason.message.endswith("only a request that waits takes lent room back.")
    assert bench.preemptions() == 0
    bench.acquire("own", time_limit="1h", wait=True, gpus=2)
    assert bench.active() == ["own", "soft0"]
    bench.until(3 * HOUR + 1)
    assert (bench.active(), bench.preemptions()) == (["soft0", "soft1", "soft2"], 2)


def test_a_borrower_does_not_reclaim_the_owners_preemptible_work():
    bench = booked(gpus=1, start=0, settings={"queues": NO_QUOTA})
    bench.acquire("own", **SOFT, time_limit="2h")
    bench.acquire("soft", **BOB, **SOFT, queue="lab")
    bench.until(HOUR)
    assert (bench.active(), bench.preemptions()) == (["own"], 0)


def test_no_borrower_is_stopped_while_the_owner_can_start_elsewhere():
    bench = Bench(node(1), node(1, "other"))
    book(bench.state, start=0)
    bench.acquire("soft", **BOB, **SOFT, hosts=["n"])
    bench.acquire("own", time_limit="1h", wait=True)
    assert bench.active() == ["own", "soft"]


@pytest.mark.parametrize("booking", [{}, {"maintenance": True}])
def test_work_that_is_not_preemptible_is_never_ended(booking):
    bench = Bench(node(2))
    bench.acquire("hard", **BOB)
    book(bench.state, **booking)
    bench.until(2 * HOUR)
    bench.acquire("own", time_limit="1h", wait=True, gpus=2)
    bench.until(5 * HOUR)
    assert bench.active() == ["hard"]


# Maintenance.


def test_preemptible_work_leaves_in_time_for_its_grace_and_comes_back():
    bench = booked(maintenance=True)
    bench.acquire("soft", **SOFT, grace="2m")
    bench.until(2 * HOUR - 121)
    assert bench.active() == ["soft"]
    bench.until(2 * HOUR - 120)
    assert outcome(bench["soft"]) == "pending/booked"
    assert outcome(bench.acquire(preemptible=True, time_limit="1m", grace="1m")) == "active"
    bench.until(5 * HOUR)
    assert (bench["soft"].started_at, bench.preemptions()) == (4 * HOUR, 1)


def test_maintenance_that_begins_at_once_stops_preemptible_work_at_once():
    bench = Bench(node(1))
    bench.acquire("soft", **SOFT)
    book(bench.state, start=0, maintenance=True)
    bench.reconcile()
    assert outcome(bench["soft"]) == "pending/booked"


def test_a_replica_is_replaced_before_maintenance_without_a_gap():
    stage = Stage(node(1, "x"), node(1, "y"))
    stage.apply(startup="5m", command=["serve"])
    (first,) = hosts_of(stage.show(HOUR))
    book(stage.state, host=first, maintenance=True)
    assert all(stage.show(at)["ready"] >= 1 for at in range(HOUR + 1800, 2 * HOUR, 60))
    assert [replica["gpus"][0]["host"] for replica in stage.show(2 * HOUR)["replicas"]] == list({"x", "y"} - {first})


def test_a_replica_with_nowhere_else_to_go_serves_until_maintenance_and_after_it():
    stage = Stage(node(1))
    book(stage.state, maintenance=True)
    stage.apply()
    assert hosts_of(stage.show(2 * HOUR - 300)) == ["n"]
    stage.show(2 * HOUR)
    assert not stage.state.hosts["n"].slots
    assert hosts_of(stage.show(4 * HOUR + 60)) == ["n"]


@pytest.mark.parametrize("seed", range(seed_count(2)))
def test_under_random_work_booked_gpus_hold_only_owners_and_borrowers(seed):
    rng = random.Random(seed)
    bench = Bench(node(2, "x"), node(4, "y"), queues={"default": {"quota": 3}, "lab": {"quota": 3}})
    book(bench.state, "own", HOUR, HOUR, host="y", gpus=2, every=3 * HOUR)
    book(bench.state, "psu", 2 * HOUR, HOUR, host="x", maintenance=True, every=4 * HOUR)

    def request():
        size = rng.choice([{}, {"gpus": 2}, {"memory": "4GiB"}, {"members": 2}])
        kind = rng.choice([{"wait": True}, SOFT])
        who = {"user": rng.choice(["ann", "bob"]), "queue": rng.choice(["default", "lab"])}
        return {"time_limit": rng.choice(["10m", "30m", "2h"]), "priority": rng.choice([10, 50]), **size, **kind, **who}

    for now in range(0, 7 * HOUR, 1800):
        bench.until(now)
        bench.batch(*(request() for _ in range(rng.randint(1, 2))))
        for window in bench.engine.scheduler.booked.windows:
            for grant in bench.state.grants.values():
                if grant.running and window.touches(grant.slots):
                    leaves_at = grant.frees_at(now) if not grant.request.preemptible else inf
                    is_welcome = not window.booking.maintenance and grant.user == "ann"
                    can_leave = grant.request.preemptible and not (
                        window.booking.maintenance and window.starts_at <= now
                    )
                    assert is_welcome or can_leave or leaves_at <= window.starts_at


@pytest.mark.parametrize("size", [{}, {"memory": "4GiB"}])
def test_a_borrower_moves_into_booked_room_to_free_the_only_gpu_that_a_waiter_may_use(size):
    bench = Bench(node(1, "a"), node(1, "b"))
    assert places(bench.acquire("soft", **BOB, **SOFT)) == [("a", 0)]
    book(bench.state, start=0, host="b")
    bench.acquire("firm", wait=True, **BOB, **size)
    assert (places(bench["firm"]), places(bench["soft"])) == ([("a", 0)], [("b", 0)])


@pytest.mark.parametrize(("exit_at", "expected"), [(HOUR, "active"), (1.5 * HOUR, "pending/quota")])
def test_an_owner_needs_quota_if_its_borrower_exits_too_late_for_it_to_end_with_the_booking(exit_at, expected):
    bench = booked(1, {"queues": NO_QUOTA}, start=0)
    bench.acquire("soft", queue="lab", **BOB, preemptible=True)
    assert bench.submit("mine", time_limit="1h", wait=True).promised
    bench.at(exit_at)
    assert outcome(bench["mine"]) == expected


@pytest.mark.parametrize(
    ("wide", "lapses_at"),
    [({"time_limit": "1h"}, HOUR), ({}, 1.5 * HOUR), ({"preemptible": True, "grace": "2m"}, 2 * HOUR - 120)],
)
def test_room_is_used_as_soon_as_maintenance_is_too_near_for_the_grant_that_had_reserved_it(wide, lapses_at):
    bench = booked(settings={"reserve_after": "1m", "booking_lead": "30m"}, maintenance=True)
    bench.acquire("endless", gpus=1)
    bench.acquire("wide", gpus=2, wait=True, **wide)
    bench.until(120)
    bench.acquire("short", gpus=1, time_limit="30s", wait=True)
    bench.until(lapses_at - 1)
    assert bench["short"].state == "pending"
    bench.until(lapses_at + 2)
    assert bench["short"].state == "active"
