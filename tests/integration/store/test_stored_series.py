"""Storing, pruning and backing up the time series, on SQLite and on PostgreSQL."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from gpuslice_placer.api.history import HistoryApi
from gpuslice_placer.engine.handlers import agent_reports
from gpuslice_placer.permissions import Caller, Permits
from gpuslice_placer.store import backup
from gpuslice_placer.store.store import Store
from gpuslice_placer.writer import series_keeper
from gpuslice_placer.writer.series_keeper import SeriesKeeper
from gpuslice_shared.base.errors import BadInput, NotFound, Unavailable
from gpuslice_shared.protocol.messages import SlotStatus
from gpuslice_sim.replay.inventory import idle_report
from tests.support.writer import HOST, StoreLocation, acquire, config_for, opened

ANN = Caller("ann", "viewer", Permits(), "test")


class Placer:
    """A writer with its time series, whose samples the test takes."""

    def __init__(self, writer):
        self.writer, self.keeper, self.sequence = writer, SeriesKeeper(writer), 10
        self.api = HistoryApi(writer, self.keeper)

    async def sample(self, ahead=0):
        await self.writer.pacer.run(self.keeper.recorder.sample(self.writer.clock.now() + ahead))

    async def run_and_end(self, name):
        grant = await acquire(self.writer, name, memory="1GiB")
        await self.sample()
        self.sequence += 1
        ended = (SlotStatus(id=grant.slots[0].id, state="ended"),)
        report = idle_report(HOST).model_copy(update={"sequence": self.sequence, "slots": ended})
        self.writer.apply(lambda engine: engine.lifecycle.end(grant, "released"))
        await self.writer.apply_durably(lambda engine: agent_reports.apply_report(engine, "n", HOST, report))

    async def granted(self, name):
        return [point.get("granted_mib") for point in (await self.api.of_grant(ANN, name))["points"]]


@asynccontextmanager
async def placer_on(location):
    async with opened(location) as writer:
        placer = Placer(writer)
        await placer.keeper.load()
        yield placer


async def test_the_series_of_live_and_ended_grants_and_of_the_fleet_survive_a_restart_and_a_restore(location, tmp_path):
    async with placer_on(location) as placer:
        await acquire(placer.writer, "live", memory="2GiB")
        await placer.run_and_end("ended")
        await placer.keeper.save_ended()
        assert len(placer.keeper.recorder.grants) == 1
        await placer.keeper.save_all()
    backup.backup(location.where, tmp_path / "copy")
    restored = location if not location.is_file else StoreLocation(tmp_path / "restored" / "gpuslice.db")
    backup.restore(config_for(restored, tmp_path / "restored"), tmp_path / "copy", "root", force=True)
    async with placer_on(restored) as placer:
        week = await placer.api.of_fleet(ANN, "WEEK", "default")
        assert [point["granted_mib"] for point in week["use"] if "granted_mib" in point] == [3072]
        assert [point["waiting"] for point in week["waits"] if "waiting" in point] == [0]
        await placer.sample(ahead=60)
        assert await placer.granted("ended") == [1024]
        first, *silent, last = await placer.granted("live")
        assert (first, set(silent), last) == (2048, {None}, 2048)


async def test_pruning_keeps_the_live_grants_and_the_newest_ended_ones(location, monkeypatch):
    monkeypatch.setattr(series_keeper, "MAX_ENDED_GRANTS", 2)
    async with placer_on(location) as placer:
        await acquire(placer.writer, "live", memory="2GiB")
        for name in "abcd":
            await placer.run_and_end(name)
            await placer.keeper.save_ended()
        await placer.keeper.save_all()
        await placer.keeper.prune()
    async with placer_on(location) as placer:
        assert [name for name in ("live", *"abcd") if await placer.granted(name)] == ["live", "c", "d"]
        # The config's `history` takes a series together with its grant.
        await placer.writer.in_store(lambda store: store.prune(placer.writer.clock.now()))
        assert await placer.writer.reader.grant_series_saved_at(1) == 0


async def test_the_series_of_a_queue_go_once_their_last_sample_is_a_month_old(location):
    async with placer_on(location) as placer:
        await placer.sample(ahead=-31 * 86400)
        await placer.keeper.save_all()
        assert [row async for row in placer.writer.reader.fleet_series()]
        await placer.keeper.prune()
        assert not placer.keeper.recorder.fleet
        assert not [row async for row in placer.writer.reader.fleet_series()]


async def test_a_damaged_series_is_left_out_and_keeps_no_placer_from_starting(location, caplog):
    async with placer_on(location) as placer:
        await acquire(placer.writer, "live", memory="2GiB")
        await placer.sample()
        await placer.keeper.save_all()
    location.sql("UPDATE grant_series SET buckets = 'x'; UPDATE fleet_series SET buckets = 'x'")
    async with placer_on(location) as placer:
        assert await placer.granted("live") == []
        await placer.sample()
        assert await placer.granted("live") == [2048]
    assert "is damaged" in caplog.text


async def test_a_full_disk_holds_back_a_bounded_number_of_series_and_reads_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(series_keeper, "_MAX_UNSAVED_GRANTS", 1)
    location = StoreLocation(tmp_path / "db")
    async with placer_on(location) as placer:
        location.sql("CREATE TRIGGER full_ BEFORE INSERT ON grant_series BEGIN SELECT RAISE(ABORT, 'is full'); END")
        for name in "ab":
            await placer.run_and_end(name)
        with pytest.raises(Unavailable, match="is full"):
            await placer.keeper.save_ended()
        assert [await placer.granted(name) for name in "ab"] == [[], [1024]]
        location.sql("DROP TRIGGER full_")
        await placer.keeper.save_ended()
        assert not placer.keeper.recorder.grants
        assert await placer.granted("b") == [1024]


async def test_a_commit_waits_for_at_most_one_batch_of_series(tmp_path, monkeypatch):
    monkeypatch.setattr(series_keeper, "_BATCH_ROWS", 1)
    writes = []

    def noting(name):
        write = getattr(Store, name)
        monkeypatch.setattr(Store, name, lambda *args, **kwargs: (writes.append(name), write(*args, **kwargs)))

    async with placer_on(StoreLocation(tmp_path / "db")) as placer:
        await placer.sample()
        noting("commit")
        noting("put_series")
        await asyncio.gather(placer.keeper.save_all(), acquire(placer.writer, "urgent"))
    assert writes.index("commit") <= 1 < writes.count("put_series")


async def test_an_unknown_span_queue_or_grant_is_named(tmp_path):
    async with placer_on(StoreLocation(tmp_path / "db")) as placer:
        with pytest.raises(BadInput, match="span: 'year' is not one of day, week, month"):
            await placer.api.of_fleet(ANN, "year", "")
        with pytest.raises(BadInput, match="vision"):
            await placer.api.of_fleet(ANN, "", "vision")
        with pytest.raises(NotFound, match="nothing"):
            await placer.api.of_grant(ANN, "nothing")
