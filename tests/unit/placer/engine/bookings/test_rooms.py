"""Which GPUs a booking gets, when it moves, and what its owner hears."""

import pytest

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import agent_reports, bookings, hosts, recovery
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.store.kinds import BOOKING
from gpuslice_shared.base.errors import Blocked, Denied
from gpuslice_shared.base.units import DAY
from gpuslice_sim.replay.inventory import idle_report
from tests.support.bookings import book, held, told
from tests.support.offline import SOFT, Bench, node, places

HOUR = 3600


def sizes(bench, name, at=None):
    return {host: len(indices) for host, indices in held(bench, name, at).items()}


def down(bench, host):
    hosts.mark_down(bench.engine, bench.state.hosts[host])
    bench.engine.reconcile()


def configure(bench, *entries):
    bench.engine.reconfigure(SchedulerConfig.parse({"bookings": entries}))
    assert not bookings.follow_config(bench.engine)
    bench.engine.reconcile()


def test_whole_hosts_are_held_with_all_their_gpus():
    bench = Bench(node(2, "a"), node(4, "b"), node(1, "c"))
    book(bench, "paper", hosts=["a", "c"])
    assert held(bench, "paper") == {"a": [0, 1], "c": [0]}


@pytest.mark.parametrize(("gpus", "expected"), [(2, {"a": 2}), (3, {"b": 3}), (8, {"c": 8}), (10, {"a": 2, "c": 8})])
def test_a_count_takes_the_fewest_hosts_and_spares_the_large_ones(gpus, expected):
    bench = Bench(node(2, "a"), node(4, "b"), node(8, "c"))
    book(bench, "paper", gpus=gpus)
    assert sizes(bench, "paper") == expected


def test_a_count_keeps_to_its_models_its_hosts_and_its_queues_pool():
    a100 = {"gpu": "A100-80GB", "gpus": 2}
    bench = Bench(
        node(2, "a"),
        *({"name": name, "labels": {"rack": name}, **a100} for name in "bcd"),
        queues={"q": {"pool": {"rack": "d"}}},
    )
    book(bench, "model", gpus=2, models="a100")
    book(bench, "host", gpus=1, models="a100", hosts=["a", "c"])
    book(bench, "pool", gpus=1, queue="q")
    assert [sizes(bench, name) for name in ("model", "host", "pool")] == [{"b": 2}, {"c": 1}, {"d": 1}]


def test_a_count_on_several_hosts_is_of_one_model():
    bench = Bench(node(2, "a"), {"name": "b", "gpu": "A100-80GB", "gpus": 2}, node(2, "c"))
    book(bench, "paper", gpus=4)
    assert sizes(bench, "paper") == {"a": 2, "c": 2}


def test_a_count_gets_gpus_that_nvlink_joins():
    bench = Bench(node(4, "a"))
    inventory = bench.state.hosts["a"].inventory
    links = tuple(tuple("NV4" if {a, b} in ({0, 2}, {1, 3}) else "SYS" for b in range(4)) for a in range(4))
    bench.report("a", inventory=inventory.model_copy(update={"links": links, "id": "bridged"}))
    book(bench, "one", gpus=1)
    book(bench, "pair", gpus=2)
    assert held(bench, "pair")["a"] in ([0, 2], [1, 3])


def test_gpus_that_will_be_free_in_time_are_preferred():
    bench = Bench(*(node(1, name) for name in "abcd"))
    bench.acquire("open", user="bob", hosts=["a"])
    bench.acquire("long", user="ann", hosts=["b"], time_limit="2h")
    bench.acquire("short", user="bob", hosts=["c"], time_limit="30m")
    bench.acquire("soft", user="bob", hosts=["d"], **SOFT)
    booking = book(bench, "paper", gpus=2)
    assert sizes(bench, "paper") == {"c": 1, "d": 1}
    assert bench.engine.booking_reconciler.in_the_way(booking) == []


def test_work_in_the_way_is_listed_and_the_booking_moves_once_other_gpus_are_free():
    bench = Bench(node(1, "a"), node(1, "b"))
    jobs = {places(bench.acquire(name, user="bob"))[0][0]: name for name in ("one", "two")}
    booking = book(bench, "paper", gpus=1)
    (host,) = held(bench, "paper")
    assert [grant.name for grant in bench.engine.booking_reconciler.in_the_way(booking)] == [jobs.pop(host)]
    ((other_host, other_job),) = jobs.items()
    bench.at(60)
    bench.release(other_job)
    bench.at(120)
    assert sizes(bench, "paper") == {other_host: 1}


def test_work_without_gpus_is_in_the_way_of_maintenance_alone():
    bench = Bench(node(1))
    bench.acquire("cpu", user="bob", gpus=0, cpus=1)
    paper, psu = book(bench, "paper", hosts="n"), book(bench, "psu", "5h", maintenance=True, hosts="n")
    assert [[grant.name for grant in bench.engine.booking_reconciler.in_the_way(each)] for each in (paper, psu)] == [
        [],
        ["cpu"],
    ]


@pytest.mark.parametrize(
    ("first", "second", "when"),
    [
        ({}, {"start": "90m"}, "1970-01-01 01:30"),
        ({"every": "week"}, {"start": f"{700 * 24 + 1}h"}, "1971-12-02 01:00"),
        ({"start": "15d"}, {"start": "1d", "every": "week"}, "1970-01-16 00:00"),
        ({"every": "100d"}, {"start": "25h", "every": "99d"}, "1970-04-11 01:00"),
        ({"every": "100d"}, {"start": f"{24 * 50 + 1}h", "every": "99d"}, "1983-09-10 01:00"),
    ],
)
def test_a_clash_in_any_occurrence_is_refused_and_changes_nothing(first, second, when):
    bench = Bench(node(2))
    kept = book(bench, "first", gpus=1, **first)
    with pytest.raises(Blocked, match=f"clashes with the booking first of ann: on ... {when} UTC it would have 1 of"):
        book(bench, "second", gpus=2, **second)
    assert bench.state.bookings == {"first": kept}


def test_bookings_that_only_touch_do_not_clash():
    bench = Bench(node(1))
    book(bench, "first", gpus=1, every="2h")
    assert not book(bench, "second", "2h", gpus=1, every="2h").problem


def test_repeats_clash_in_the_weeks_when_only_one_zone_has_changed_its_clocks():
    bench = Bench(node(1))
    bench.at(1_798_761_600)  # 2027-01-01
    book(bench, "berlin", "2027-01-05 15:00", gpus=1, every="week", time_zone="Europe/Berlin")
    with pytest.raises(Blocked, match="on Tue 2027-03-16 10:00 EDT"):
        book(bench, "york", "2027-01-05 10:00", gpus=1, every="week", time_zone="America/New_York")


def test_more_than_the_fleet_has_is_refused():
    with pytest.raises(Blocked, match="it is for 2 GPUs of the model h100, and the fleet has none"):
        book(Bench(node(4)), "paper", gpus=2, models="h100")


def test_a_chain_of_bookings_moves_to_let_a_new_one_fit():
    bench = Bench(*(node(1, name) for name in "abc"))
    book(bench, "ab", gpus=1, hosts=["a", "b"])
    book(bench, "bc", gpus=1, hosts=["b", "c"])
    book(bench, "a", hosts="a")
    assert [list(held(bench, name)) for name in ("a", "ab", "bc")] == [["a"], ["b"], ["c"]]
    assert told(bench) == []


def test_no_booking_is_moved_onto_work_that_would_be_in_its_way_or_from_under_its_owner():
    bench = Bench(node(1, "a"), node(1, "b"))
    bench.acquire("open", user="bob", hosts=["b"])
    book(bench, "first", gpus=1)
    with pytest.raises(Blocked, match="clashes"):
        book(bench, "second", hosts="a", user="cy")
    bench.release("open")
    bench.at(HOUR)
    bench.acquire("mine", hosts=["a"], time_limit="30m")
    with pytest.raises(Blocked, match="clashes"):
        book(bench, "second", "now", hosts="a", user="cy")


def test_maintenance_moves_only_the_occurrences_that_it_must():
    bench = Bench(node(2, "a"), node(2, "b"))
    book(bench, "course", gpus=2, every="week")
    book(bench, "psu-a", "7d", "1d", maintenance=True, hosts="a")
    book(bench, "psu-b", "14d", "1d", maintenance=True, hosts="b")
    assert [sizes(bench, "course", at) for at in (7 * DAY, 14 * DAY)] == [{"b": 2}, {"a": 2}]
    assert bench.state.bookings["course"].problem is None


def test_repeats_stay_apart_long_after_they_were_made():
    bench = Bench(node(1, "a"), node(1, "b"))
    book(bench, "daily", gpus=1, every="day")
    book(bench, "a", "1d", "2h", maintenance=True, hosts="a", every="week")
    book(bench, "b", "2d", "2h", maintenance=True, hosts="b", every="week")
    bench.at(7 * 300 * DAY)
    assert [list(held(bench, "daily", bench.engine.now + days * DAY)) for days in (1, 2)] == [["b"], ["a"]]


def test_maintenance_that_would_break_a_booking_is_refused_but_may_overlap_other_maintenance():
    bench = Bench(node(2))
    book(bench, "paper", gpus=1)
    with pytest.raises(Blocked, match=r"clashes with the booking paper.*or delete paper first"):
        book(bench, "psu", maintenance=True, hosts="n")
    book(bench, "psu", "5h", maintenance=True, hosts="n")
    assert not book(bench, "fans", "5h", maintenance=True, hosts="n").problem
    with pytest.raises(Blocked, match="clashes with the maintenance"):
        book(bench, "late", "5h", gpus=1)


def test_maintenance_in_the_config_wins_and_the_owner_is_told():
    bench = Bench(node(2))
    book(bench, "course", gpus=1, every="day")
    configure(bench, {"name": "psu", "maintenance": True, "hosts": "n", "from": "1d", "for": "4h"})
    ((user, body),) = told(bench)
    assert user == "ann"
    assert "On Fri 1970-01-02 01:00 UTC it has 0 of its 1 GPU, since the maintenance psu holds" in body
    assert [sizes(bench, "course", days * DAY) for days in range(3)] == [{"n": 1}, {}, {"n": 1}]
    bench.at(2 * DAY)
    assert bench.state.bookings["course"].problem is None


def test_an_edit_in_the_config_keeps_the_gpus():
    bench = Bench(node(1, "a"), node(1, "b"))
    entry = {"name": "paper", "user": "ann", "gpus": 1, "from": "1h", "for": "1h"}
    down(bench, "a")
    configure(bench, entry)
    bench.report("a")
    configure(bench, entry | {"for": "2h"})
    assert sizes(bench, "paper") == {"b": 1}
    configure(bench, entry | {"gpus": 2})
    assert sizes(bench, "paper") == {"a": 1, "b": 1}


def remove(bench, host):
    hosts.mark_down(bench.engine, bench.state.hosts[host])
    hosts.remove(bench.engine, host)


FAULTS = {
    "a is down": down,
    "a is cordoned": lambda bench, host: hosts.cordon(bench.engine, host, True),
    "GPU 0 of a is out of service": lambda bench, host: bench.report(host, {0: {"problem": "fell off the bus"}}),
    "the booking other of bob holds": remove,
}


@pytest.mark.parametrize("fault", FAULTS.values())
def test_a_count_moves_whole_after_a_fault(fault):
    bench = Bench(node(2, "a"), node(2, "b"))
    book(bench, "paper", gpus=2)
    fault(bench, "a")
    assert told(bench) == []
    assert sizes(bench, "paper") == {"b": 2}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_booking_that_cannot_be_kept_takes_from_no_other_and_tells_its_owner_once(cause):
    bench = Bench(node(2, "a"), node(2, "b"))
    book(bench, "paper", gpus=2)
    book(bench, "other", gpus=2, hosts="b", user="bob")
    FAULTS[cause](bench, "a")
    ((user, body),) = told(bench)
    assert user == "ann"
    assert cause in bench.state.bookings["paper"].problem in body
    assert sizes(bench, "other") == {"b": 2}
    bench.engine.advance(1000)
    assert told(bench) == []
    bookings.delete(bench.engine, "other")
    bench.engine.reconcile()
    assert (sizes(bench, "paper"), bench.state.bookings["paper"].problem) == ({"b": 2}, None)


def test_a_failure_that_hits_many_bookings_is_mended_in_slices_without_a_false_alarm(monkeypatch):
    bench = Bench(node(8, "a"), node(8, "b"))
    for number in range(8):
        book(bench, f"b{number}", gpus=1)
    monkeypatch.setattr("gpuslice_placer.engine.bookings.allocation._MAX_EFFORT", 100)
    down(bench, "a")
    assert bench.engine.next_due() == bench.engine.now
    messages = [message for _ in range(8) for message in told(bench)]
    assert (messages, bench.engine.next_due()) == ([], None)
    assert [list(held(bench, name)) for name in bench.state.bookings] == [["b"]] * 8


def test_a_problem_names_its_present_cause():
    bench = Bench(node(1))
    book(bench, "paper", gpus=1)
    hosts.cordon(bench.engine, "n", True)
    bench.engine.reconcile()
    down(bench, "n")
    assert "n is down" in bench.state.bookings["paper"].problem


def test_a_flapping_host_is_one_message_and_its_recovery_another():
    bench = Bench(node(1))
    book(bench, "paper", "1d", hosts="n")
    messages = []
    for minute in range(3):
        bench.engine.advance(60 * minute)
        down(bench, "n")
        bench.report("n")
        messages += told(bench)
    assert len(messages) == 1
    bench.engine.advance(bench.engine.booking_reconciler.wake_at)
    assert (bench.engine.now, len(told(bench))) == (720, 1)
    down(bench, "n")
    assert len(told(bench)) == 1


def test_an_owner_hears_once_of_work_on_the_gpus_that_the_booking_had_to_move_to():
    bench = Bench(node(1, "a"), node(1, "b"))
    bench.acquire("open", user="bob", hosts=["b"])
    book(bench, "paper", gpus=1)
    down(bench, "a")
    ((user, body),) = told(bench)
    assert (user, "open of bob" in body) == ("ann", True)
    bench.engine.advance(HOUR)
    assert told(bench) == []


def test_an_owner_hears_of_work_that_is_still_in_the_way_at_the_start():
    bench = Bench(node(1))
    bench.acquire("open", user="bob")
    book(bench, "paper", gpus=1)
    assert told(bench) == []
    bench.engine.advance(HOUR)
    assert len(told(bench)) == 1


def test_a_booking_in_the_config_waits_for_its_hosts_to_join_before_it_complains():
    bench = Bench(node(1))
    configure(bench, {"name": "paper", "user": "ann", "hosts": "typo", "from": "1h", "for": "1h"})
    assert (bench.state.bookings["paper"].problem, told(bench)) == ("No host is named typo.", [])
    bench.engine.advance(bench.engine.next_due())
    assert len(told(bench)) == 1


def test_a_queues_booking_tells_its_creator_and_its_users():
    bench = Bench(node(1), queues={"course": {"users": ["ann", "bob"]}})
    book(bench, "class", gpus=1, queue="course")
    down(bench, "n")
    assert [user for user, _ in told(bench)] == ["root", "ann", "bob"]


def test_gpus_that_are_out_of_service_are_booked_only_once():
    bench = Bench(node(1))
    down(bench, "n")
    assert "n is down" in book(bench, "paper", gpus=1).problem
    with pytest.raises(Blocked, match="clashes"):
        book(bench, "other", gpus=1)


def test_the_owners_running_work_keeps_its_gpus_when_others_are_replaced():
    bench = Bench(node(2, "a"), node(2, "b"))
    book(bench, "paper", "now", gpus=2)
    ((_, index),) = places(bench.acquire("mine", hosts=["a"], time_limit="30m"))
    bench.report("a", {1 - index: {"problem": "fell off the bus"}})
    assert sizes(bench, "paper") == {"a": 1, "b": 1}


def test_a_later_occurrence_moves_while_the_owner_fills_the_room_and_all_other_gpus_are_busy():
    bench = Bench(node(1, "a"), node(1, "b"))
    bench.acquire("open", user="bob", hosts=["b"])
    book(bench, "course", "now", gpus=1, every="day")
    bench.acquire("mine", time_limit="30m")
    book(bench, "psu", "1d", maintenance=True, hosts="a")
    assert [sizes(bench, "course", at) for at in (0, DAY)] == [{"a": 1}, {"b": 1}]


def restarted(bench):
    engine = Engine("1", bench.engine.now)
    stored = [BOOKING.validate_json(BOOKING.dump_json(booking)) for booking in bench.state.bookings.values()]
    recovery.load(engine, {name: host.record for name, host in bench.state.hosts.items()}, [], bookings=stored)
    engine.reconcile()
    return engine


def report(engine, host):
    inventory = engine.state.hosts[host].inventory
    agent_reports.apply_report(engine, host, inventory, idle_report(inventory))
    engine.reconcile()


def test_a_restart_moves_nothing_and_repeats_no_message():
    bench = Bench(node(2, "a"), node(2, "b"), node(1, "c"))
    book(bench, "paper", gpus=2)
    book(bench, "broken", hosts="c")
    down(bench, "c")
    engine = restarted(bench)
    for host in "ba":
        report(engine, host)
    engine.advance(100)
    engine.reconcile()
    assert engine.state.bookings == bench.state.bookings
    assert not engine.state.changes.notifications


def test_a_count_leaves_a_host_that_stays_silent_after_a_restart():
    bench = Bench(node(2, "a"), node(2, "b"))
    book(bench, "paper", gpus=2)
    engine = restarted(bench)
    report(engine, "b")
    engine.advance(engine.booking_reconciler.wake_at)
    engine.reconcile()
    assert {gpu.host for gpu in engine.state.bookings["paper"].room.usual} == {"b"}


def test_an_undone_move_is_made_and_told_again():
    bench = Bench(node(1))
    book(bench, "paper", gpus=1)
    bench.engine.take_changes()
    down(bench, "n")
    bench.engine.undo(bench.engine.take_changes())
    assert len(told(bench)) == 1


def test_users_book_up_to_max_booking_each():
    bench = Bench(node(8), queues={"lab": {"quota": 8, "max_booking": 10}, "sub": {"parent": "lab", "quota": 4}})
    book(bench, "gift", length="9h", gpus=2, user="ann", queue="lab")
    book(bench, "one", gpus=2, every="day", until="3d", queue="sub", by="ann")
    with pytest.raises(Blocked, match="5 GPU-hours, and ann has 6 booked already; the max_booking of queue lab is 10"):
        book(bench, "two", length="5h", gpus=1, queue="lab", by="ann")
    book(bench, "bobs", length="10h", gpus=1, queue="lab", by="bob")
    bench.at(1.5 * HOUR)
    book(bench, "two", length="5h", gpus=1, queue="lab", by="ann")
    with pytest.raises(Blocked, match="until: is required"):
        book(bench, "endless", gpus=1, every="week", queue="lab", by="cy")
    with pytest.raises(Blocked, match="16 GPU-hours"):
        book(bench, "whole", "9d", "2h", hosts="n", queue="lab", by="cy")
    with pytest.raises(Denied, match="only an admin may book this, since queue default has no max_booking"):
        book(bench, "elsewhere", gpus=1, queue="default", by="cy")


def test_users_bookings_stay_within_the_quota_at_every_moment():
    bench = Bench(node(8), queues={"lab": {"quota": 3, "max_booking": 100}})
    book(bench, "early", "1h", gpus=2, queue="lab", by="ann")
    book(bench, "late", "2h", gpus=2, queue="lab")
    book(bench, "across", "1h", "2h", gpus=1, queue="lab", by="bob")
    with pytest.raises(Blocked, match="02:30 UTC the bookings would hold 4 GPUs, and the quota of queue lab is 3 GPUs"):
        book(bench, "more", "150m", gpus=1, queue="lab", by="cy")


@pytest.mark.parametrize(
    ("settings", "bound"),
    [({"models": {"x": 1}}, "quota of queue lab for x"), ({"per_user_limit": 1}, "per_user_limit of queue lab")],
)
def test_users_bookings_stay_within_the_queues_other_bounds(settings, bound):
    bench = Bench(node(8), queues={"lab": {"quota": 4, "max_booking": 100, **settings}})
    with pytest.raises(Blocked, match=f"the {bound} is 1 GPU"):
        book(bench, "paper", gpus=2, queue="lab", by="ann")
