"""Readers share one start forecast, which no event causes and which gives way to other calls."""

import asyncio
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from gpuslice_placer.api.grants import GrantApi
from gpuslice_placer.api.watch import ChangeStream
from gpuslice_placer.engine.shadow import forecast
from tests.support.history import whole
from tests.support.writer import StoreLocation, acquire, opened

JOB = {"gpus": 2, "wait": True, "time_limit": "1h"}


@pytest.fixture
async def writer(tmp_path, monkeypatch):
    """A writer with one running job and three waiters. Readers are patient, since the machine may be busy."""
    monkeypatch.setattr("gpuslice_placer.writer.forecaster._PATIENCE_S", 60)
    async with opened(StoreLocation(tmp_path / "db")) as writer:
        for number in range(4):
            await acquire(writer, f"j{number}", **JOB)
        yield writer


async def places(writer):
    listed = await whole(GrantApi(writer, ChangeStream(writer), 100).search(None))
    return {grant["name"]: grant["place_in_line"] for grant in listed["grants"] if "place_in_line" in grant}


async def test_only_a_read_after_a_change_computes_a_forecast(writer):
    with patch.object(forecast, "compute", wraps=forecast.compute) as compute:
        await acquire(writer, "j4", **JOB)
        assert compute.call_count == 0
        answers = [*await asyncio.gather(places(writer), places(writer)), await places(writer)]
        assert answers == [{"j1": 1, "j2": 2, "j3": 3, "j4": 4}] * 3
        assert compute.call_count == 1
        await acquire(writer, "urgent", **JOB, priority=90)
        assert await places(writer) == {"urgent": 1, "j1": 2, "j2": 3, "j3": 4, "j4": 5}


async def test_other_calls_go_on_during_a_forecast_and_a_later_read_sees_them(writer, monkeypatch):
    monkeypatch.setattr("gpuslice_placer.writer.pacer.time", SimpleNamespace(monotonic=count(0, 0.0006).__next__))
    resume, paused = asyncio.Event(), asyncio.Event()

    async def give_way():
        paused.set()
        await resume.wait()

    with patch.object(writer.pacer, "give_way", give_way):
        reading = asyncio.create_task(writer.forecaster.read())
        await paused.wait()
        new = await acquire(writer, "new", **JOB)
        assert not reading.done()
        resume.set()
        assert (await writer.forecaster.read()).places[new.id] == 4
        await reading


async def test_a_reader_gets_the_last_forecast_if_the_next_takes_too_long(writer, monkeypatch):
    before = await places(writer)
    await acquire(writer, "new", **JOB)
    monkeypatch.setattr("gpuslice_placer.writer.forecaster._PATIENCE_S", 0)
    assert len((await writer.forecaster.read()).places) == 3
    monkeypatch.setattr("gpuslice_placer.writer.forecaster._PATIENCE_S", 60)
    assert await places(writer) == before | {"new": 4}


async def test_a_forecast_that_fails_is_logged_and_fails_no_read(writer, caplog):
    with patch.object(forecast, "compute", side_effect=KeyError("planted")):
        assert await places(writer) == {}
    assert "the start forecast failed" in caplog.text


async def test_there_is_a_forecast_on_a_full_disk(writer, tmp_path):
    with StoreLocation(tmp_path / "db").full():
        assert await places(writer) == {"j1": 1, "j2": 2, "j3": 3}
