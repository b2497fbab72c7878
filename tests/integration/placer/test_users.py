"""Removing a user and allowing them again, on a real store."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from gpuslice_placer.agent_link import AgentLink
from gpuslice_placer.api.inputs import RawRequest
from gpuslice_placer.api.tokens import Tokens
from gpuslice_placer.api.use_cases import UseCases
from gpuslice_placer.engine.handlers import agent_reports
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.permissions import Caller, Permits, Token
from gpuslice_placer.writer import searcher
from gpuslice_shared.base import tokens
from gpuslice_shared.base.errors import BadInput, Blocked, Denied, Unavailable
from gpuslice_sim.replay.inventory import idle_report
from tests.support.history import whole
from tests.support.writer import HOST, StoreLocation, config_for, opened

ROOT = Caller("root", "admin", Permits(), "test")
SCHEDULER = Caller("hub", "scheduler", Permits(), "test")
ANNS_VOUCHER = tokens.Voucher(host="n", user="ann", until=100).signed("key")


def waiting(name, user="ann"):
    return RawRequest({"name": name, "user": user, "gpus": 2, "wait": True}.copy, 0)


@pytest.fixture
def location(tmp_path):
    return StoreLocation(tmp_path / "gpuslice.db")


@asynccontextmanager
async def placer(location, configured=()):
    """Yield the use cases and the writer. The config has a token for each of `configured`, whose secret is the name."""
    listed = tuple(Token(sha256=tokens.digest(user), user=user) for user in configured)
    config = config_for(location, location.where.parent).model_copy(update={"local_users": Permits(), "tokens": listed})
    async with opened(location, with_host=False) as writer:
        writer.clock.broker_heard()
        report = idle_report(HOST).model_copy(update={"voucher_key": "key", "uptime": 1})
        await writer.apply_durably(lambda engine: agent_reports.apply_report(engine, "n", HOST, report))
        known = Tokens(writer, config, await writer.in_store(lambda store: store.tokens()))
        link = AgentLink(writer, config.broker)
        yield UseCases(writer, link, known, max_pending=100, config_problem=lambda: None), writer


async def actions(api):
    return [entry["action"] for entry in (await whole(api.reports.audit(ROOT, 0, "root", None)))["entries"]]


def goes_on(writer):
    return {grant.user for grant in writer.engine.state.grants.values() if not grant.ending}


async def test_a_removal_ends_all_that_is_the_users_and_nothing_else(location):
    async with placer(location, ["ann", "bob"]) as (api, writer):
        made = await api.tokens.create(ROOT, {"user": "ann"})
        await api.bulk.acquire(SCHEDULER, [waiting(f"a{n}") for n in range(40)], count=40, attempt="a")
        await api.grants.acquire(SCHEDULER, waiting("b", "bob"), timeout=0)
        await api.services.apply(ROOT, {"name": "chat", "replica": {"user": "ann"}})
        removal = await api.users.remove(ROOT, "ann")
        assert (len(removal["tokens"]), removal["grants"], removal["services"]) == (2, 40, ["chat"])
        assert goes_on(writer) == {"bob"}
        assert (await api.grants.get(ROOT, "a39")).result == "cancelled"
        for secret in ("ann", made["secret"], ANNS_VOUCHER):
            with pytest.raises(Denied, match=r"revoked|removed"):
                api.tokens.authenticate(secret)
        assert api.tokens.authenticate("bob").user == "bob"
        audited = await actions(api)
        assert [audited.count(each) for each in ("user remove", "token revoke", "release")] == [1, 2, 40]
        again = await api.users.remove(ROOT, "ann")
        assert [key for key, value in again.items() if value] == ["user"]
        assert await actions(api) == audited


async def test_a_removal_deletes_the_users_bookings_and_names_those_of_the_config(location):
    async with placer(location) as (api, writer):
        state = writer.engine.state
        for day, (name, user) in enumerate([("paper", "ann"), ("standing", "ann"), ("thesis", "bob")], 1):
            booking = Booking(name, writer.engine.now + day * 86_400, 60, user, gpus=1, configured=name == "standing")
            await writer.apply_durably(lambda _, booking=booking: state.put_booking(booking.name, booking))
        removal = await api.users.remove(ROOT, "ann")
        assert (removal["bookings"], removal["configured_bookings"]) == (["paper"], ["standing"])
        assert set(state.bookings) == {"standing", "thesis"}


async def test_the_bar_outlasts_a_restart_until_the_user_is_allowed(location):
    async with placer(location) as (api, _):
        secret = (await api.tokens.create(ROOT, {"user": "ann"}))["secret"]
        await api.users.remove(ROOT, "ann")
    async with placer(location, ["ann"]) as (api, _):
        assert await api.users.list_removed(ROOT) == {"users": ["ann"]}
        for barred in ("ann", ANNS_VOUCHER):
            with pytest.raises(Denied, match="removed"):
                api.tokens.authenticate(barred)
        assert [(await api.users.allow(ROOT, "ann"))["was_removed"] for _ in range(2)] == [True, False]
        assert (await actions(api)).count("user allow") == 1
    async with placer(location) as (api, _):
        assert api.tokens.authenticate(ANNS_VOUCHER).user == "ann"
        with pytest.raises(Denied, match="revoked"):
            api.tokens.authenticate(secret)


async def test_nobody_can_act_for_a_removed_user(location):
    async with placer(location) as (api, _):
        stream = api.fleet.watch(lambda: api.tokens.authenticate(ANNS_VOUCHER), "")
        await anext(stream)
        await api.users.remove(ROOT, "ann")
        await api.grants.acquire(SCHEDULER, waiting("b", "bob"), timeout=0)
        for call in (
            anext(stream),
            api.grants.acquire(SCHEDULER, waiting("a")),
            api.grants.acquire_batch(SCHEDULER, [waiting("a")], count=1),
            api.bulk.acquire(SCHEDULER, [waiting("a")], count=1, attempt="a"),
            api.services.apply(ROOT, {"name": "chat", "replica": {"user": "ann"}}),
            api.bookings.create(ROOT, {"name": "paper", "user": "ann", "gpus": 1, "from": "tue 14:00", "for": "1h"}),
            api.tokens.create(ROOT, {"user": "ann"}),
        ):
            with pytest.raises(Denied, match="ann has been removed"):
                await call


@pytest.mark.parametrize("steps", [searcher.STEPS_FOR_CALL, 0], ids=["live", "shadow"])
async def test_calls_under_way_leave_the_user_nothing(location, monkeypatch, steps):
    monkeypatch.setattr(searcher, "STEPS_FOR_CALL", steps)
    async with placer(location) as (api, writer):
        calls = [api.grants.acquire(SCHEDULER, waiting(f"a{n}"), timeout=0) for n in range(8)]
        calls.append(api.bulk.acquire(SCHEDULER, [waiting(f"m{n}") for n in range(80)], count=80, attempt="a"))
        *_, many, _ = await asyncio.gather(*calls, api.users.remove(ROOT, "ann"), return_exceptions=True)
        assert isinstance(many, Denied)
        assert goes_on(writer) == set()


async def test_a_removal_that_fails_half_way_is_finished_by_the_next(location):
    async with placer(location) as (api, writer):
        await api.grants.acquire(SCHEDULER, waiting("a"), timeout=0)
        with location.full(), pytest.raises(Unavailable):
            await api.users.remove(ROOT, "ann")
        assert (await api.users.remove(ROOT, "ann"))["grants"] == 1
        assert goes_on(writer) == set()


async def test_the_last_admin_stays(location):
    async with placer(location) as (api, _):
        for user in ("ann", "ann", "bob"):
            await api.tokens.create(ROOT, {"user": user, "role": "admin"})
        outcomes = await asyncio.gather(*(api.users.remove(ROOT, u) for u in ("bob", "ann")), return_exceptions=True)
        assert isinstance(outcomes[1], Blocked)
        assert await api.users.list_removed(ROOT) == {"users": ["bob"]}
        for name in ("", "a\0b"):
            with pytest.raises(BadInput, match="user"):
                await api.users.remove(ROOT, name)
