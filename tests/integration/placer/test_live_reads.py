"""Reads of the live state give way to other calls, and survive whatever those do between two slices."""

import asyncio
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from google.protobuf.json_format import MessageToDict

from gpuslice_placer.api import live
from gpuslice_placer.api.fleet import FleetApi
from gpuslice_placer.api.watch import ChangeStream
from gpuslice_placer.engine.handlers import agent_reports
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.permissions import Caller, Permits
from gpuslice_placer.transport.grpc_encoding import encode
from gpuslice_shared.spec.request import Request
from gpuslice_shared.v1 import placer_pb2 as pb
from gpuslice_sim.fleet import HostSpec
from gpuslice_sim.replay.inventory import idle_report, inventory
from tests.support.history import whole
from tests.support.writer import StoreLocation, acquire, opened

VIEWER = Caller("vic", "viewer", Permits(), "test")
WAITERS = 16
READS = {
    "status": lambda api: whole(api.status(None)),
    "queues": lambda api: whole(api.queues(None)),
    "plan": lambda api: whole(api.day_plan(None)),
    **{
        f"top {part}": lambda api, part=part: api.overview(VIEWER, {"part": part, "limit": 200})
        for part in ("hosts", "queues", "waiting", "services", "plan", "noisy")
    },
    "top fits": lambda api: api.overview(VIEWER, {"fits": "1GiB"}),
    "top idle": lambda api: api.overview(VIEWER, {"idle": True}),
}


@pytest.fixture
async def writer(tmp_path, monkeypatch):
    """A writer with a full host and waiters. Its pacer's clock runs so fast that each slice has only one step."""
    monkeypatch.setattr("gpuslice_placer.writer.pacer.time", SimpleNamespace(monotonic=count(0, 0.0006).__next__))
    monkeypatch.setattr("gpuslice_placer.engine.scheduler.listed_reasons._MAX_EXPLAINED", 1)
    async with opened(StoreLocation(tmp_path / "db")) as writer:
        await acquire(writer, "holder", gpus=2)
        requests = [Request.parse({"name": f"w{n}", "memory": f"{5000 + n}MiB", "wait": True}) for n in range(WAITERS)]
        await writer.apply_durably(lambda engine: engine.acquire([Submission(each, "ann") for each in requests]))
        yield writer


def fleet_api(writer):
    return FleetApi(writer, ChangeStream(writer), lambda: None)


def add_host(engine, name):
    host = inventory(name, HostSpec.parse({"name": name, "gpu": {"model": "T4", "memory": "4GiB"}, "gpus": 1}))
    agent_reports.apply_report(engine, name, host, idle_report(host))


@pytest.mark.parametrize("read", READS.values(), ids=READS)
async def test_hosts_grants_and_the_config_may_change_between_any_two_slices(writer, read):
    await writer.apply_durably(lambda engine: [add_host(engine, name) for name in ("h0", "a", "b", "c", "d")])
    reading = asyncio.create_task(read(fleet_api(writer)))

    def churn(engine, turn):
        add_host(engine, f"h{turn + 1}")
        engine.state.put_host(f"h{turn}", None)
        if waiter := engine.state.find(f"w{turn}"):
            engine.lifecycle.end(waiter, "released")
        engine.reconfigure(SchedulerConfig.parse({"queues": {"default": {"quota": 9}, f"q{turn}": {}}}))

    for turn in range(8):
        await asyncio.sleep(0)
        writer.apply(lambda engine, turn=turn: churn(engine, turn))
        if turn == 0:
            assert not reading.done()
        await writer.wait_durable()
    assert await reading


async def test_a_snapshots_hosts_agree_with_its_grants_if_one_changes_after_it_was_read(writer):
    await writer.apply_durably(lambda engine: [add_host(engine, f"t{number}") for number in range(5)])
    request = Request.parse({"name": "early", "memory": "1GiB", "hosts": "t0"})
    with patch.object(live, "host_view", wraps=live.host_view) as host_view:
        reading = asyncio.create_task(whole(fleet_api(writer).status(None)))
        while not any(call.args[0].name == "t0" for call in host_view.call_args_list):  # noqa: ASYNC110
            await asyncio.sleep(0)
    writer.apply(lambda engine: engine.acquire([Submission(request, "ann")]))
    snapshot = await reading
    names = [grant["name"] for grant in snapshot["grants"]]
    assert names == ["holder", *(f"w{n}" for n in range(WAITERS)), "early"]
    modes = {host["name"]: host["gpus"][0]["mode"] for host in snapshot["hosts"]}
    assert modes["t0"] == "timeslice" and modes["t2"] is None


@pytest.mark.parametrize("part", ["hosts", "queues", "waiting", "plan"])
async def test_a_page_in_parts_is_the_same_message_as_in_one_piece(writer, part):
    view = await fleet_api(writer).overview(VIEWER, {"part": part})
    encoded = await encode(pb.Overview, live.LiveReader(writer).parts(view))
    assert MessageToDict(pb.Overview.FromString(encoded)) == MessageToDict(pb.Overview(**view))
