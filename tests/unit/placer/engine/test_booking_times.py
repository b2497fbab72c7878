"""A booking's times: how they are typed, how they repeat, and how they follow the config."""

import random
from dataclasses import replace
from datetime import date, datetime
from itertools import islice, pairwise
from pathlib import Path
from zoneinfo import TZPATH

import pytest

from gpuslice_placer.config import PlacerConfig
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import bookings
from gpuslice_placer.engine.model.booked_room import BookedGpu, Room
from gpuslice_placer.engine.model.booking import booking_of
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.local_zone import local_zone
from gpuslice_shared.base.time_zones import format_time
from gpuslice_shared.base.units import DAY
from gpuslice_shared.spec.booking import BookingSpec

BERLIN = "Europe/Berlin"
NOW = datetime.fromisoformat("2027-01-05T12:00+01:00").timestamp()  # A Tuesday.


def fields(start="tue 14:00", length="2h", **more):
    return {"name": "b", "user": "ann", "gpus": 1, "from": start, "for": length} | more


def booking(*args, zone=BERLIN, now=NOW, **more):
    return booking_of(BookingSpec.parse(fields(*args, **more)), now, zone)


def starts(record, count=9):
    return [format_time(each.starts_at, record.time_zone)[9:] for each in islice(record.occurrences(0), count)]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("tue 14:00", "01-05 14:00"),
        ("tue 9:00", "01-12 09:00"),
        (" Wednesday,  at 08:30", "01-06 08:30"),
        ("thurs", "01-07 00:00"),
        ("tomorrow 7:00", "01-06 07:00"),
        ("11:00", "01-06 11:00"),
        ("now", "01-05 12:00"),
        ("8h from now", "01-05 20:00"),
        ("2027-01-09", "01-09 00:00"),
        (date(2027, 1, 9), "01-09 00:00"),
        (datetime(2027, 1, 9, 8), "01-09 08:00"),
        ("2027-01-09T08:00Z", "01-09 09:00"),
        ("2027-01-09 08:00:00 -05:00", "01-09 14:00"),
        (NOW + 60, "01-05 12:01"),
    ],
)
def test_a_time_is_read_as_people_type_it(typed, meant):
    assert starts(booking(typed)) == [f"{meant} CET"]


def test_a_small_number_is_a_time_only_in_replay():
    assert booking(7200, now=0).starts_at == 7200
    with pytest.raises(BadInput, match="from: '7200' is not a time"):
        booking(7200)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"from": "soon"}, "from: 'soon' is not a time"),
        ({"from": "2027-02-30"}, "from: '2027-02-30' is not a time"),
        ({"from": "9999-12-31"}, "between 1970 and 2999"),
        ({"for": "2"}, "for: '2' needs a unit"),
        ({"every": "month"}, "every: 'month' is not a period"),
        ({"every": "5m", "for": "1m"}, "every: must be at least 1h"),
        ({"every": "day", "for": "2d"}, "for: is longer"),
        ({"until": "2027-04-01"}, "until: .* needs every"),
        ({"every": "week", "until": "2027-01-04"}, "until: .* before the first start"),
        ({"maintenance": True}, "maintenance: is for nobody"),
        ({"user": None}, "user: is required"),
        ({"gpus": None}, "gpus: is required"),
        ({"time_zone": "Europe"}, "time_zone: 'Europe' is not a time zone"),
        ({"time_zone": "AAA99"}, "is not a time zone"),
    ],
)
def test_a_bad_spec_names_its_fault(changed, message):
    with pytest.raises(BadInput, match=message):
        booking(**changed)


@pytest.mark.parametrize("zone", [BERLIN, "CET-1CEST,M3.5.0,M10.5.0/3"])
def test_repeats_keep_their_time_of_day_through_gaps_and_folds(zone):
    spring = booking("2027-03-28T02:30", every="week", until="2027-04-04", zone=zone)
    assert starts(spring) == ["03-28 03:30 CEST", "04-04 02:30 CEST"]
    autumn = booking("2027-10-30T02:30", every="day", until="2027-11-01", zone=zone)
    assert starts(autumn) == ["10-30 02:30 CEST", "10-31 02:30 CEST", "11-01 02:30 CET"]
    assert {each.ends_at - each.starts_at for each in autumn.occurrences(0)} == {7200}


def test_any_span_has_the_occurrences_that_a_walk_from_the_first_finds():
    rng = random.Random(1)
    for _ in range(40):
        record = booking(
            f"2027-03-{rng.randint(1, 28):02}T0{rng.randint(0, 3)}:30",
            rng.choice(["1h", "23h45m", "1d"]),
            every=rng.choice(["day", "week", "36h", "2w"]),
            until="2027-11-20",
            zone=rng.choice([BERLIN, "America/Santiago", "Australia/Lord_Howe"]),
        )
        every = list(record.occurrences(0))
        assert record.ends_at == every[-1].ends_at
        assert all(first.ends_at <= second.starts_at for first, second in pairwise(every))
        for since in (each.ends_at + rng.choice([-1, 0, 1]) for each in rng.sample(every, 10)):
            wanted = [each for each in every if each.ends_at > since and each.starts_at < since + 9 * DAY]
            assert list(record.occurrences(since, since + 9 * DAY)) == wanted


def test_the_local_zone_comes_from_a_name_a_link_or_a_copy(monkeypatch, tmp_path):
    original = next(path for folder in TZPATH if (path := Path(folder, BERLIN)).exists())
    (tmp_path / "link").symlink_to(original)
    (tmp_path / "copy").write_bytes(original.read_bytes())
    for setting, zone in [
        (f":{BERLIN}", BERLIN),
        (tmp_path / "link", BERLIN),
        (tmp_path / "copy", "CET-1CEST,M3.5.0,M10.5.0/3"),
        ("", "UTC"),
    ]:
        monkeypatch.setenv("TZ", str(setting))
        assert local_zone() == zone


def reload(engine, *entries):
    engine.reconfigure(SchedulerConfig.parse({"bookings": entries}))
    return bookings.follow_config(engine, BERLIN)


def test_a_reload_moves_only_a_start_that_was_edited():
    engine = Engine("t", NOW)
    reload(engine, fields(every="week"))
    engine.advance(NOW + 3 * 3600)  # The first occurrence is under way.
    room = Room(usual=(BookedGpu("n", "GPU-1"),))
    engine.state.put_booking("b", replace(engine.state.bookings["b"], room=room))
    for entry in (fields(every="week"), fields(every="week", note="Room 2")):
        assert reload(engine, entry) == []
        assert engine.state.bookings["b"].room.usual == room.usual
        assert starts(engine.state.bookings["b"], 1) == ["01-05 14:00 CET"]
    assert engine.state.bookings["b"].note == "Room 2"
    reload(engine, fields("tue 13:00"))
    assert starts(engine.state.bookings["b"]) == ["01-12 13:00 CET"]
    assert "bookings: b: from: '60' is not a time" in reload(engine, fields(60))[0]
    reload(engine)
    assert not engine.state.bookings


def test_a_config_refuses_a_doubled_name_and_an_unknown_queue():
    with pytest.raises(BadInput, match=r"bookings\[1\].name: two bookings"):
        SchedulerConfig.parse({"bookings": [fields(), fields()]})
    with pytest.raises(BadInput, match=r"bookings\[0\].queue: no queue is named 'lab'"):
        SchedulerConfig.parse({"bookings": [fields(queue="lab")]})


def test_a_past_booking_is_pruned_after_a_month_unless_it_is_in_the_config():
    engine = Engine("t", NOW)
    reload(engine, fields())
    engine.state.put_booking("old", booking_of(BookingSpec.parse(fields(name="old")), NOW, created_by="ann"))
    for days, left in [(29, {"b", "old"}), (31, {"b"})]:
        engine.advance(NOW + days * DAY)
        bookings.prune(engine)
        assert set(engine.state.bookings) == left


def placer_config(entry):
    broker = {"address": "127.0.0.1:1883", "username": "placer", "password": "secret"}
    return PlacerConfig.parse({"broker": broker, "tokens": [{"sha256": "0" * 64, "user": "root"}], "bookings": [entry]})


def test_a_placers_config_refuses_times_that_were_never_usable():
    with pytest.raises(BadInput, match=r"bookings\[0\].from: '7200' is not a time"):
        placer_config(fields(7200))
    with pytest.raises(BadInput, match=r"bookings\[0\].until: '2027-01-01' is before the first start"):
        placer_config(fields("2027-02-01", every="week", until="2027-01-01"))


def test_a_placers_config_only_warns_of_a_booking_that_is_over():
    assert list(placer_config(fields(every="week")).warnings()) == []
    (stale,) = placer_config(fields(every="week", until="2024-01-01")).warnings()
    (past,) = placer_config(fields("2024-01-01")).warnings()
    assert stale.startswith("booking b has no time left: until")
    assert past.startswith("booking b is over")
