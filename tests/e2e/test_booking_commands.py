"""Bookings through the commands and both clients, on a running cluster."""

import json
import os
import signal
import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from gpuslice import AsyncClient, BadInput, Conflict, Error, NotFound
from gpuslice_shared.base.yaml_files import read_mapping
from testkit.cluster import Cluster
from testkit.waiting import until

PSU = {"name": "psu", "maintenance": True, "hosts": ["n"], "from": "5h", "for": "1h", "note": "[b]Power[/b]"}
FLEET = {"hosts": [{"name": "n", "gpu": "A100-40GB", "gpus": 2}], "queues": {"course": {"quota": 2}}, "bookings": [PSU]}
NEW_YORK = ZoneInfo("America/New_York")


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("up"), FLEET) as cluster:
        yield cluster


def test_a_booking_is_made_in_its_callers_zone_and_survives_a_restart(up):
    env = up.env | {"TZ": "America/New_York", "COLUMNS": "200"}
    flags = "--queue course --gpus 2 --model a100 --from 2099-03-03T14:00 --for 2h --every week --until 2099-03-17"
    tried = up.cli("booking", "create", "course", *flags.split(), "--dry-run", env=env)
    assert "n GPU 0,1" in tried.stdout and "nothing was booked" in tried.stderr
    assert [each.name for each in up.client.bookings()] == ["psu"]
    assert "Tue 2099-03-10 14:00 to 16:00" in up.cli("booking", "create", "course", *flags.split(), env=env).stdout
    up.cli("booking", "create", "course", *flags.split(), env=env)
    before = [(each.name, each.starts_at, each.created_at) for each in up.client.bookings()]
    up.configure()
    assert [(each.name, each.starts_at, each.created_at) for each in up.client.status().bookings] == before

    (course,) = up.json("booking", "list", "--from", "2099-03-04", "--until", "2099-12-31")
    starts = [datetime(2099, 3, day, 14, tzinfo=NEW_YORK).timestamp() for day in (10, 17)]
    assert [each["starts_at"] for each in course["occurrences"]] == starts
    status = up.cli("status", env=env).stdout
    assert "queue course" in status
    assert "[b]Power[/b]" in status
    assert "is deleted" in up.cli("booking", "delete", "course").stdout
    assert "no booking is named" in up.cli("booking", "show", "course", code=2).stderr
    audited = [entry.action for entry in up.client.audit() if entry.target == "course"]
    assert sorted(audited) == ["booking create", "booking delete"]


async def test_the_async_client_takes_pythons_own_times(up):
    start = datetime(2099, 7, 1, 9, tzinfo=NEW_YORK)
    async with AsyncClient(up.config) as client:
        made = await client.create_booking("mine", hosts="n", from_=start, for_=timedelta(hours=1), every="hour")
        assert (made.starts_at, made.time_zone, made.user) == (start.timestamp(), NEW_YORK.key, made.created_by)
        assert len((await client.booking("mine")).occurrences) == 10
        with pytest.raises(Conflict, match="delete it first"):
            await client.create_booking("mine", gpus=1, from_="1d", for_="1h")
        with pytest.raises(BadInput, match="over 10,000 occurrences"):
            await client.bookings(until=10**11)
        with pytest.raises(BadInput, match="would have ended"):
            await client.create_booking("late", gpus=1, from_=time.time() - 7200, for_="1h")
        with pytest.raises(NotFound, match="typo"):
            await client.create_booking("lost", hosts="typo", from_="1d", for_="1h")
        await client.delete_booking("mine")
        assert [each.name for each in await client.bookings()] == ["psu"]


def test_a_booking_of_the_config_is_in_the_plan_and_goes_with_a_reload(up):
    (block,) = up.client.plan().bookings
    assert (block.name, block.kind, block.host, block.gpus) == ("psu", "maintenance", "n", (0, 1))
    assert "! psu: maintenance from" in up.cli("plan").stdout
    assert "in the placer's config" in up.cli("booking", "delete", "psu", code=3).stderr

    path = up.folder / "placer.yaml"
    path.write_text(json.dumps(read_mapping(path) | {"bookings": []}))
    os.kill(up.pid("placer"), signal.SIGHUP)
    until(lambda: not up.client.bookings())


def test_create_lists_work_in_the_way_and_show_says_why_a_booking_cannot_be_kept(tmp_path):
    with Cluster(tmp_path, {"hosts": FLEET["hosts"]}) as cluster:
        cluster.client.acquire(name="training")
        create = ["booking", "create", "--user", "ann", "--host", "n", "--from", "2h", "--for", "1h"]
        assert "with no time limit" in cluster.cli(*create, "paper").stdout
        assert [work.name for work in cluster.client.booking("paper").in_the_way] == ["training"]
        with pytest.raises(Error, match="clashes with the booking paper of ann"):
            cluster.client.create_booking("other", gpus=1, from_="2h", for_="1h")
        cluster.cli("host", "cordon", "n")
        assert "it has 0 of its 2 GPUs, since n is cordoned" in cluster.client.booking("paper").problem
        assert "cannot be kept" in cluster.cli("booking", "show", "paper").stdout


def test_a_booking_that_names_no_queue_says_who_pays(up):
    made = up.cli("booking", "create", "solo", "--user", "ann", "--gpus", "1", "--from", "2098-01-01", "--for", "1h")
    up.client.delete_booking("solo")
    assert "billed to ann alone" in made.stdout
