"""Prices and booked hours in reports, on a real store and with a clock that the tests set."""

import asyncio
import random
from calendar import timegm
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import pairwise

import pytest

from gpuslice_placer.api.reports import ReportApi
from gpuslice_placer.engine.cluster.state import Changes
from gpuslice_placer.engine.handlers import agent_reports, bookings, hosts
from gpuslice_placer.engine.model.booking import booking_of
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.engine.model.records import Run
from gpuslice_placer.permissions import Caller, Permits
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.protocol.messages import GpuStatus, Process
from gpuslice_shared.spec.booking import BookingSpec
from gpuslice_sim.fleet import HostSpec
from gpuslice_sim.replay.inventory import idle_report, inventory
from tests.support.history import whole
from tests.support.writer import StoreLocation, acquire

START = timegm((2027, 1, 31, 20, 0, 0))  # Four hours before February, in UTC.
HOSTS = {
    name: inventory(name, HostSpec.parse({"name": name, "gpu": gpu, "gpus": 2}))
    for name, gpu in (("h", "H100-80GB"), ("t", {"model": "T4", "memory": "16GiB"}))
}
H100, T4 = (each.gpus[0].model for each in HOSTS.values())
ROOT = Caller("root", "admin", Permits(), "test")
PRICES = {"h100": 2, "t4": 0.5}
QUEUES = {"default": {"quota": 4}, "lab": {"quota": 4}, "course": {"parent": "lab", "quota": 2}, "other": {"quota": 2}}


class Lab:
    """A placer's writer with two hosts. Its times are hours from `START`."""

    def __init__(self, location):
        self.location = location
        self.hour = 0
        self.sequence = 0

    def now(self):
        return START + 3600 * self.hour

    def read(self):
        return self.now(), 0

    @asynccontextmanager
    async def running(self, prices=PRICES):
        with self.location.store() as store:
            self.writer = Writer(store, config=SchedulerConfig.parse({"queues": QUEUES, "prices": prices}), clock=self)
            task = asyncio.create_task(self.writer.run())
            if not self.writer.engine.state.grants:  # An idle host's report would end them.
                for name in HOSTS:
                    await self.hear(name)
            await self.at(self.hour)
            yield self
            task.cancel()
            await asyncio.wait([task])

    def at(self, hour, event=lambda _: None):
        self.hour = hour
        return self.writer.apply_durably(event)

    def hear(self, name, **first_gpu):
        self.sequence += 1
        idle = idle_report(HOSTS[name])
        gpus = (GpuStatus(uuid=idle.gpus[0].uuid, **first_gpu), *idle.gpus[1:]) if first_gpu else idle.gpus
        report = idle.model_copy(update={"sequence": self.sequence, "gpus": gpus})
        return self.at(self.hour, lambda engine: agent_reports.apply_report(engine, name, HOSTS[name], report))

    def confirm(self):
        def event(engine):
            following = {"preparing": "ready", "ending": "ended"}
            slots = [slot for host in engine.state.hosts.values() for slot in host.slots.values()]
            engine.lifecycle.confirm([replace(s, state=following[s.state]) for s in slots if s.state in following])

        return self.at(self.hour, event)

    async def start(self, hour, name, **fields):
        self.hour = hour
        assert (await acquire(self.writer, name, **fields)).state == "preparing"
        await self.confirm()

    async def stop(self, hour, name):
        await self.at(hour, lambda engine: engine.lifecycle.release(engine.state.names[name]))
        await self.confirm()

    def set_prices(self, hour, prices):
        config = SchedulerConfig.parse({"queues": QUEUES, "prices": prices})
        return self.at(hour, lambda engine: engine.reconfigure(config))

    def book(self, name, start, length, **fields):
        spec = BookingSpec.parse({"name": name, "from": str(START + 3600 * start), "for": f"{length}h", **fields})
        return self.at(self.hour, lambda engine: bookings.create(engine, booking_of(spec, engine.now, "UTC", "root")))

    def report(self, *by, since=0, until=None, **filters):
        return whole(ReportApi(self.writer).report(ROOT, by, since, until, **filters))

    async def figures(self, key, *figures, **filters):
        rows = (await self.report(key, **filters)).get("rows", [])
        return {row[key]: tuple(row[figure] for figure in figures) for row in rows}

    def booked(self, key="user"):
        return self.figures(key, "gpu_hours", "unused_booked_gpu_hours", "cost")


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    return Lab(StoreLocation(tmp_path / "db"))


async def test_each_hour_keeps_the_price_of_its_time_through_reloads_and_restarts(location):
    lab = Lab(location)
    async with lab.running({}):
        await lab.start(0, "a", gpus=1, models="h100")
        await lab.at(1)
        assert "cost" not in (await lab.report())["total"]
        await lab.set_prices(1, {"h100": 2})
        await lab.set_prices(2, {"h100": 10})
        await lab.at(3)
        before = await lab.report(until=lab.now())
        assert (before["total"]["cost"], before["total"]["unpriced_gpu_hours"]) == (12, 1)
    lab.hour = 5
    async with lab.running({"h100": 100}):
        await lab.stop(6, "a")
        await lab.set_prices(7, {})
        assert await lab.report(until=before["until"]) == before
        assert await lab.figures("model", "gpu_hours", "cost") == {H100: (6, 2 + 3 * 10 + 100)}
        assert before["unpriced_models"] == [H100]


async def test_a_price_that_cannot_be_stored_is_not_in_force_until_it_is(lab, monkeypatch):
    monkeypatch.setattr("gpuslice_placer.writer.writer._PAUSE_AFTER_FAILURE_S", 0)
    async with lab.running():
        await lab.start(0, "a", gpus=1, models="h100")
        lab.location.sql("CREATE TRIGGER no BEFORE INSERT ON price_lists BEGIN SELECT RAISE(ABORT, 'full'); END")
        await lab.set_prices(1, {"h100": 10})
        await lab.at(2)
        assert (await lab.report())["total"]["cost"] == 4
        lab.location.sql("DROP TRIGGER no")
        await lab.at(2)
        await lab.at(3)
        assert (await lab.report())["total"]["cost"] == 14


async def test_a_gang_is_priced_by_each_members_model_and_time(lab):
    async with lab.running():
        roles = {"big": {"gpus": 2, "models": "h100"}, "small": {"gpus": 1, "models": "t4"}}
        await lab.start(0, "gang", roles=roles)
        await lab.start(0, "cpu", gpus=0, cpus=1)
        await lab.at(1, lambda engine: engine.lifecycle.finish_member(engine.state.names["gang"], 0))
        await lab.confirm()
        await lab.stop(6, "gang")
        found = await lab.figures("model", "gpu_hours", "cost", "starts")
        assert found == {"(none)": (0, 0, 1), H100: (2, 4, 1), T4: (6, 3, 0)}
        assert await lab.figures("user", "gpu_hours", "cost", month="2027-02") == {"ann": (2, 1)}


async def test_any_cuts_of_a_much_resized_share_add_up_to_the_whole(lab):
    rng = random.Random(1)
    expected = 0
    async with lab.running():
        await lab.start(0, "a", memory="1GiB", models="t4")
        usable_mib = lab.writer.engine.state.hosts["t"].gpus[0].usable_mib
        for _ in range(150):
            mib, hours = rng.randrange(100, 9000), rng.random()
            grant = lab.writer.engine.state.names["a"]
            slot = replace(grant.slots[0], devices=(replace(grant.slots[0].devices[0], memory_mib=mib),))
            lab.writer.apply(lambda engine, grant=grant, slot=slot: engine.lifecycle.change_slots(grant, [slot]))
            lab.hour += hours
            expected += 0.5 * hours * mib / usable_mib
        assert len(lab.writer.engine.state.names["a"].intervals) <= 64
        total = (await lab.report())["total"]
        assert (total["cost"], total["starts"]) == (pytest.approx(expected, rel=1e-7), 1)
        cuts = [START, *sorted(rng.uniform(START, lab.now()) for _ in range(9)), lab.now()]
        parts = [await lab.report(since=since, until=until) for since, until in pairwise(cuts)]
        assert sum(part["total"]["cost"] for part in parts) == pytest.approx(total["cost"], rel=1e-14)


async def test_a_gpu_that_drops_out_keeps_its_past_hours(lab):
    async with lab.running():
        await lab.start(0, "a", gpus=2, models="h100")
        smaller = HOSTS["h"].model_copy(update={"id": "smaller", "gpus": HOSTS["h"].gpus[:1]})
        await lab.at(1, lambda engine: agent_reports._update_record(engine, "h", smaller, idle_report(HOSTS["h"])))
        await lab.at(2)
        assert await lab.figures("model", "gpu_hours") == {H100: (3,)}


async def test_unmanaged_use_is_priced_by_model_and_cut_at_a_change_of_price(lab):
    process = Process(pid=1, user="eve", kind="compute", slot=None, memory_mib=10**6)
    async with lab.running():
        for minute in range(4):
            lab.hour = minute / 60
            await lab.hear("t", outside_compute=True, processes=(process,) * (1 + minute))
            if minute == 1:
                await lab.set_prices(lab.hour, {"t4": 60})
        found = await lab.figures("model", "outside_gpu_hours", "cost")
        assert found == {T4: pytest.approx((6 / 60, 0.5 / 60 + 2 + 3))}


async def test_hours_stored_by_release_0_3_0_have_no_model_and_no_price(lab):
    with lab.location.store() as store:
        store.commit(Changes(runs=[Run("gone", "bob", 0, START - 7200, START, 3 * 3600, "released")]))
    async with lab.running({"nvidia": 1}):
        await lab.start(0, "a", gpus=1, models="t4")
        # Of a member that has ended, that release kept only the sum.
        await lab.at(1, lambda engine: engine.state.put(replace(engine.state.names["a"], gpu_seconds=1800.0)))
        assert await lab.figures("model", "unpriced_gpu_hours", "cost") == {"(unknown)": (3.5, 0), T4: (0, 1)}
        assert await lab.figures("user", "gpu_hours", queue="gone") == {"bob": (3,)}


async def test_a_queue_comes_with_its_children_and_a_month_is_the_placers(lab, monkeypatch):
    async with lab.running():
        for queue in ("lab", "course", "other"):
            await lab.start(0, queue, gpus=1, queue=queue)
        await lab.stop(10, "course")
        assert await lab.figures("queue", "gpu_hours", queue="lab", month="2027-01") == {"course": (4,), "lab": (4,)}
        monkeypatch.setenv("TZ", "Europe/Berlin")
        for month, hours in (("2026-12", 0), ("2027-01", 3), ("2027-02", 7)):
            found = await lab.report(queue="course", month=month)
            assert (found["total"]["gpu_hours"], found["time_zone"]) == (hours, "Europe/Berlin")
        for fields, message in (
            ({"queue": "cours"}, "did you mean course"),
            ({"month": "2027-13"}, "write it like 2027-01"),
            ({"month": "2027-03"}, "has not begun"),
            ({"month": "2027-01", "since": 5}, "not both"),
        ):
            with pytest.raises(BadInput, match=message):
                await lab.report(**fields)


async def test_booked_hours_are_charged_once_whether_used_or_not(lab):
    async with lab.running():
        await lab.book("paper", 1, 4, user="ann", hosts="h")
        await lab.book("psu", 1, 4, maintenance=True, hosts="t")
        await lab.start(2, "own", gpus=1, models="h100", time_limit="2h")
        await lab.start(2, "lent", user="bob", gpus=1, models="h100", preemptible=True)
        await lab.stop(3, "own")
        assert await lab.booked() == {"ann": (4, 3, 8), "bob": (1, 0, 2)}
        await lab.stop(3, "lent")
        await lab.at(9)
        assert await lab.booked() == {"ann": (8, 7, 16), "bob": (1, 0, 2)}
        assert await lab.figures("user", "starts", "cost", month="2027-02") == {"ann": (0, 4)}


async def test_a_queues_booking_counts_its_childrens_work_on_any_gpu_that_would_do(lab):
    async with lab.running():
        await lab.book("class", 1, 2, queue="lab", gpus=1, every="day")
        await lab.at(1)
        (held,) = lab.writer.engine.state.bookings["class"].room.usual
        other = "t" if held.host == "h" else "h"
        await lab.start(1, "a", queue="course", gpus=1, hosts=other, time_limit="2h")
        await lab.stop(2, "a")
        await lab.at(60)
        found = await lab.figures("queue", "gpu_hours", "unused_booked_gpu_hours")
        assert found == {"course": (1, 0), "lab": (5, 5)}


async def test_room_that_could_not_be_kept_is_not_charged(lab):
    async with lab.running():
        await lab.start(0, "in-the-way", user="bob", gpus=1, models="h100")
        await lab.book("paper", 1, 9, user="ann", hosts="h")
        await lab.stop(2, "in-the-way")
        await lab.at(3, lambda engine: hosts.mark_down(engine, engine.state.hosts["h"]))
        lab.hour = 5
        await lab.hear("h", problem="it has fallen off the bus")
        await lab.at(6)
        assert (await lab.booked())["ann"] == (1 + 2 + 1, 4, 8)


async def test_an_owners_unmanaged_process_is_not_charged_twice(lab):
    process = Process(pid=1, user="ann", kind="compute", slot=None, memory_mib=10**6)
    async with lab.running():
        await lab.book("paper", 0, 9, user="ann", hosts="t")
        await lab.hear("t", outside_compute=True, processes=(process,))
        lab.hour = 1
        await lab.hear("t")
        assert await lab.booked() == {"ann": (2, 1, 1)}


async def test_booked_hours_outlast_a_restart_and_the_bookings_deletion(location):
    lab = Lab(location)
    async with lab.running():
        await lab.book("paper", 0, 9, user="ann", hosts="h")
        await lab.book("short", 0, 1, user="bob", hosts="t")
    lab.hour = 2
    async with lab.running({"h100": 10}):
        await lab.at(3, lambda engine: bookings.delete(engine, "paper"))
    lab.hour = 20
    async with lab.running():
        assert await lab.booked("name") == {"paper": (6, 6, 4 * 2 + 2 * 10), "short": (2, 2, 1)}


async def test_a_meter_that_is_stored_during_a_report_counts_once(lab):
    async with lab.running():
        await lab.book("paper", 0, 9, user="ann", hosts="h")
        lab.hour = 1
        parts = await ReportApi(lab.writer).report(ROOT, [], 0, None)
        await lab.at(1, lambda engine: bookings.delete(engine, "paper"))
        assert [part async for part in parts][-1]["total"]["gpu_hours"] == 2
