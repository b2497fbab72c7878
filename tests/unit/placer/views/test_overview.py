"""The overview's sizes, fits, idle grants, tags, bookings and folded sweeps, and how `top` draws them."""

import re
from unittest.mock import patch

import pytest
from rich.console import Console, Group

from gpuslice._models import from_message
from gpuslice_cli.commands.top import _Screen
from gpuslice_cli.render.top_screens import summary
from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.handlers.grants import capacity
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.spec.request import Request
from gpuslice_shared.v1 import placer_pb2 as pb
from tests.support.bookings import book
from tests.support.mixed_fleet import GIB, mixed_fleet, page_of, report_idle
from tests.support.offline import Bench, node


@pytest.fixture(scope="module")
def fleet():
    return mixed_fleet()


def host_names(page):
    return [host["name"] for host in page["hosts"]]


def drawn(page, view="gpus", **chosen):
    console = Console(width=200)
    with console.capture() as captured:
        console.print(Group(*_Screen(view, "", **chosen).body(from_message(pb.Overview(**page)))))
    return captured.get()


@pytest.mark.parametrize(
    ("user", "size", "expected"),
    [
        ("ann", "10GiB", {"big": [0], "small": [0, 1]}),
        ("ann", "20GiB", {"big": [0]}),
        ("ann", "40GiB", {}),
        ("bob", "40GiB", {"big": [3]}),  # The booking is his.
    ],
)
def test_a_size_fits_on_the_hosts_on_which_a_request_for_it_would_start(fleet, user, size, expected):
    page = page_of(fleet, user, fits=size)
    assert {each["name"]: each["gpus"] for each in page["fitting"]} == expected
    assert host_names(page) == list(expected) == list(capacity(fleet.engine, Request.parse({"memory": size}), user)[1])


@pytest.mark.parametrize("size", ["lots", "0GiB", "-1GiB"])
def test_a_bad_size_is_refused(fleet, size):
    with pytest.raises(BadInput, match="fits"):
        page_of(fleet, fits=size)


def test_the_filters_are_asked_only_about_the_hosts_on_the_page():
    bench = Bench(*(node(1, f"n{number}") for number in range(50)))
    page_of(bench, fits="1GiB")
    with patch.object(filters, "host_offers", wraps=filters.host_offers) as asked:
        assert page_of(bench, fits="1GiB", limit=2)["matching"] == 50
    assert {call.args[0].name for call in asked.call_args_list} == {"n0", "n1"}


def test_only_a_grant_that_has_been_idle_for_ten_minutes_is_marked_and_found(fleet):
    idle = {holder["name"]: holder["idle_seconds"] for holder in page_of(fleet)["holders"]}
    assert idle == {"train": None, "forgotten": 3 * 3600, "notebook": None}
    assert host_names(page_of(fleet, idle=True)) == ["big"]


def test_a_gang_is_idle_only_while_all_its_members_are():
    bench = Bench(node(1, "a"), node(1, "b"))
    bench.acquire("gang", members=2)
    report_idle(bench, "a", gang=900), report_idle(bench, "b")
    assert host_names(page_of(bench, idle=True)) == []
    report_idle(bench, "b", gang=700)
    page = page_of(bench, idle=True)
    assert host_names(page) == ["a", "b"] and [holder["idle_seconds"] for holder in page["holders"]] == [700]


@pytest.mark.parametrize(
    ("words", "host"), [("project=<b>apollo", "big"), ("xid 79", "big"), ("fans", "old"), ("booked bob", "big")]
)
def test_the_filter_finds_tags_notes_and_bookings(fleet, words, host):
    assert host_names(page_of(fleet, filter=words)) == [host]


def test_the_filter_finds_a_noisy_neighbour_by_its_tags():
    bench = Bench(node(1))
    grants = [bench.acquire(name, memory="1GiB", tags={"team": f"{name}s"}) for name in ("cat", "dog")]
    greedy = {"pid": 7, "user": "ann", "kind": "compute", "memory_mib": 2 * GIB}
    processes = [greedy | {"slot": grant.slots[0].id} for grant in grants]
    bench.report("n", {0: {"processes": processes}})
    assert [each["name"] for each in page_of(bench, part="noisy", filter="team=dogs")["holdings"]] == ["dog"]


def test_a_gpu_shows_only_its_next_booking_and_none_that_is_far_off():
    bench = Bench(node(1, "a"), node(1, "b"))
    book(bench, "daily", hosts=["a"], every="1d"), book(bench, "later", start="5h", hosts=["a"])
    book(bench, "far", start="60d", hosts=["b"])
    assert [(each["booking"], each["starts_at"]) for each in page_of(bench)["booked"]] == [("daily", 3600)]


def test_an_empty_gpu_stops_counting_as_free_when_its_booking_begins():
    bench = Bench(node(3, "a"))
    book(bench, "demo", gpus=1)
    assert page_of(bench)["totals"]["gpus"] == {"free": 3}
    bench.at(3600)
    page = page_of(bench, part="queues")
    assert page["totals"]["gpus"] == {"free": 2, "booked": 1}
    assert "2 of 3 GPUs free, 1 booked" in summary(from_message(pb.Overview(**page)).totals).plain


@pytest.mark.parametrize(("zone", "month"), [("Asia/Tokyo", "1970-01"), ("America/New_York", "1969-12")])
def test_the_month_is_that_of_the_placers_time_zone(monkeypatch, zone, month):
    monkeypatch.setenv("TZ", zone)
    assert page_of(Bench(node(1)))["month"] == month


def test_a_sweep_is_one_row_that_shows_its_next_job_but_only_on_request():
    bench = Bench(node(1))
    job = {"wait": True, "tags": {"sweep": "lr"}}
    bench.many("job", 30, **job)
    bench.acquire("alone", wait=True), bench.acquire("urgent", priority=90, **job)
    bench.acquire("other", user="bob", **job)
    assert page_of(bench, part="waiting")["matching"] == 32
    page = page_of(bench, part="waiting", fold_sweeps=True)
    assert page["matching"] == 3 and [grant["name"] for grant in page["waiting"]] == ["urgent", "alone", "other"]
    assert [(each["waiting"], each["sweep"]["jobs"]) for each in page["waiting_sweeps"]] == [(30, 31), (1, 1)]
    page["waiting"][0] |= {"place_in_line": 7, "expected_start": 7200}
    assert re.search(r"lr \(sweep: 30 of 31 jobs\) +ann +default +7 +0 ?s +in 2 ?h +urgent: ", drawn(page, "waiting"))
    filtered = page_of(bench, part="waiting", fold_sweeps=True, filter="sweep=lr job29")
    assert [grant["name"] for grant in filtered["waiting"]] == ["job29"]


def test_top_draws_gpus_to_scale_with_their_room_and_what_keeps_work_off_them(fleet):
    page = page_of(fleet)
    assert page["totals"]["largest_gpu_mib"] == 80 * GIB
    said = drawn(page)
    assert re.search(r"80 of 80 GiB free +idle +\.{28} ", said) and re.search(r"15 of 15 GiB free +idle +\.{5} ", said)
    for text in ("28 of 80 GiB free", "forgotten (ann): idle for 3", "project=<b>Apollo</b>", "cordoned (Xid 79)"):
        assert text in said
    assert "GPU 3: booked for bob (demo) from" in said and "cordoned (new fans), drained by force at" in said
    assert "It fits on GPUs 0, 1" in drawn(page_of(fleet, fits="10GiB"))
    assert "No host has room for 40GiB." in drawn(page_of(fleet, fits="40GiB"), fits="40GiB")


def test_top_asks_for_a_size_only_once_it_is_valid():
    screen = _Screen("gpus", "")
    for key in "if20q\n":
        assert screen.handle_key(key, 0)
    assert (screen.idle, screen.fits, screen.typed_size) == (True, None, "20q")
    for key in "\x7fGiB\n":
        screen.handle_key(key, 0)
    assert (screen.fits, screen.typed_size) == ("20GiB", None)
