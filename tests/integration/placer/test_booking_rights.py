"""What someone who is no admin may book and delete, and the limits on the number of bookings."""

import pytest

from gpuslice_placer.engine.handlers import bookings
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.views.identity import identity_view
from gpuslice_shared.base.errors import Blocked, Denied
from tests.integration.placer.test_use_cases import ROOT, bob, placer

QUEUES = {"lab": {"quota": 2, "max_booking": 100, "users": "bob"}, "other": {"max_booking": 100, "users": "ann"}}


def asked(name="mine", start="1d", **more):
    return {"name": name, "gpus": 1, "from": start, "for": "1h"} | more


@pytest.fixture
async def api(tmp_path):
    async with placer(tmp_path) as use_cases:
        use_cases.bookings._writer.apply(lambda engine: engine.reconfigure(SchedulerConfig.parse({"queues": QUEUES})))
        yield use_cases.bookings


async def test_a_user_books_only_for_themselves_in_their_own_queue(api):
    for beyond in ({"user": "ann"}, {"maintenance": True}, {"queue": "other"}, {"queue": "default"}):
        with pytest.raises(Denied):
            await api.create(bob("user"), asked(**beyond))
    made = await api.create(bob("user"), asked())
    assert (made["user"], made["queue"]) == ("bob", "lab")
    assert await api.create(bob("user"), asked(queue="lab")) == made


async def test_a_local_user_books_and_deletes_only_on_their_own_host(api):
    local = bob("user")._replace(host="n")
    with pytest.raises(Denied, match="vouches for you on n only"):
        await api.create(local, asked(hosts=["m"]))
    assert (await api.create(local, asked()))["hosts"] == ["n"]
    await api.delete(local, "mine")
    with pytest.raises(Denied, match="needs your own token"):
        await api.delete(local, "bob")


async def test_the_number_of_bookings_is_limited_for_a_user_and_for_the_cluster(api, monkeypatch):
    monkeypatch.setattr(bookings, "MAX_PER_USER", 1)
    monkeypatch.setattr(bookings, "MAX_BOOKINGS", 4)  # The placer starts with two.
    await api.create(bob("user"), asked())
    with pytest.raises(Blocked, match="limit for one user"):
        await api.create(bob("user"), asked("second", "2d"))
    await api.create(ROOT, asked("second", "2d"))
    with pytest.raises(Blocked, match="the cluster has 4 bookings"):
        await api.create(ROOT, asked("third", "3d"))
    await api.create(bob("user"), asked())  # A repeat is no new booking.


async def test_a_dry_run_answers_and_refuses_as_the_call_would_and_stores_nothing(api):
    before = dict(api._writer.engine.state.bookings)
    tried = await api.create(bob("user"), asked(start="2040-01-01"), dry_run=True)
    with pytest.raises(Blocked, match="max_booking of queue lab"):
        await api.create(bob("user"), asked(**{"for": "101h"}), dry_run=True)
    assert api._writer.engine.state.bookings == before
    made = await api.create(bob("user"), asked(start="2040-01-01"))
    assert made["occurrences"][0]["hosts"] and tried | {"created_at": 0} == made | {"created_at": 0}


def test_whoami_names_the_queues_in_which_the_caller_may_book():
    below = {"small": {"parent": "lab", "max_booking": 5}, "none": {"parent": "lab", "max_booking": 0}}
    config = SchedulerConfig.parse({"queues": QUEUES | below})
    assert identity_view(bob("user"), config, None)["max_booking"] == {"lab": 100, "small": 5}
    assert identity_view(bob("viewer"), config, None)["max_booking"] == {}
