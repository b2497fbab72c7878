"""Service events in `Watch`, on a real store."""

import asyncio

import pytest

from gpuslice_placer.engine.handlers import agent_reports
from gpuslice_shared.base.errors import Unavailable
from gpuslice_sim.replay.inventory import idle_report
from tests.support.use_cases import ROOT, placer, placer_parts, raw, service
from tests.support.writer import HOST, StoreLocation


def watch(api, cursor="", services=True):
    return api.fleet.watch(lambda: ROOT, cursor, services=services)


async def names_in(change):
    return [view["name"] async for part in change["service_snapshot"] for view in part["services"]]


async def test_each_watcher_gets_only_the_kind_that_it_asked_for(tmp_path):
    async with placer(tmp_path) as api:
        changes, plain = watch(api), watch(api, services=False)
        assert await names_in(await anext(changes)) == ["anns", "bobs"]
        await anext(plain)

        await api.grants.acquire(ROOT, raw(name="job", gpus=2, wait=True), timeout=0)
        await api.services.apply(ROOT, service("new"))
        assert [each["name"] for each in (await anext(changes))["service"]["replicas"]] == ["new.1"]
        await api.services.delete(ROOT, "new")
        assert (await anext(changes))["removed_service"] == "new"
        assert [(await anext(plain))["grant"]["name"] for _ in range(3)] == ["job", "new.1", "new.1"]


async def test_a_resumed_watcher_gets_the_latest_state_of_what_it_missed(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuslice_placer.api.backlog.MAX_BACKLOG", 4)
    async with placer(tmp_path) as api:
        start = (await anext(watch(api)))["cursor"]
        for name, replicas in ("anns", 2), ("bobs", 2), ("anns", 3):
            await api.services.scale(ROOT, name, {"replicas": replicas})
        first = await anext(watch(api, start))
        second = await anext(watch(api, first["cursor"]))
        seen = [(each["service"]["name"], each["service"]["wanted"]) for each in (first, second)]
        assert seen == [("bobs", 2), ("anns", 3)]

        for replicas in 4, 5:
            await api.services.scale(ROOT, "anns", {"replicas": replicas})
        assert (await anext(watch(api, second["cursor"])))["service"]["wanted"] == 5
        for useless in start, (await anext(watch(api, services=False)))["cursor"], "nonsense":
            assert await names_in(await anext(watch(api, useless))) == ["anns", "bobs"]


async def test_a_change_to_a_replicas_host_is_a_change_to_its_service(tmp_path):
    async with placer_parts(tmp_path) as (api, writer, _):
        await api.services.apply(ROOT, {"name": "placed"})
        assert writer.engine.state.names["placed.1"].slots
        cursor = (await anext(watch(api)))["cursor"]
        moved = HOST.model_copy(update={"id": "moved", "address": "192.0.2.7"})
        report = idle_report(moved).model_copy(update={"sequence": 1})
        await writer.apply_durably(lambda engine: agent_reports.apply_report(engine, "n", moved, report))
        async with asyncio.timeout(10):
            async for change in watch(api, cursor):
                if change["service"]["name"] == "placed":
                    break


async def test_a_change_that_is_undone_is_never_shown(tmp_path):
    location = StoreLocation(tmp_path / "db")
    async with placer(tmp_path, location) as api:
        changes = watch(api)
        await anext(changes)
        await api.services.scale(ROOT, "anns", {"replicas": 2})
        with location.full():
            refused = asyncio.create_task(api.services.scale(ROOT, "anns", {"replicas": 3}))
            assert (await anext(changes))["service"]["wanted"] == 2
            with pytest.raises(Unavailable):
                await refused
