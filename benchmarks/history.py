"""Measures what the time series add to a placer with 1,000 hosts, 8,000 running grants and 100 queues.

The targets are parts of the idle placer's own, which `load` checks: a sixth of its CPU, and a tenth of its memory.
"""

import asyncio
import gc
import random
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Awaitable
from contextlib import closing
from pathlib import Path

from benchmarks.crowd import SPEC
from benchmarks.overhead import verdict
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import agent_reports
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.store.series import Series
from gpuslice_placer.store.store import Store
from gpuslice_placer.writer.recorder import GRANT_BUCKETS, SAMPLE_S, SPANS, Recorder, new_grant_series
from gpuslice_placer.writer.samples import FleetSample, GrantSample, WaitSample
from gpuslice_placer.writer.series_keeper import SAVE_S, SeriesKeeper
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.protocol.messages import DeviceUse, GpuStatus, Process, SlotStatus, Use
from gpuslice_shared.spec.request import Request
from gpuslice_sim.replay.inventory import idle_report, inventory

HOSTS, GRANTS, QUEUES, ROUNDS = 1000, 8000, 100, 5


def populate(engine: Engine) -> None:
    """Give the engine its hosts and grants, and a report in which each grant has a process and measured use."""
    for name in (f"n-{number}" for number in range(HOSTS)):
        hardware = inventory(name, SPEC)
        agent_reports.apply_report(engine, name, hardware, idle_report(hardware))
    for number in range(GRANTS):
        engine.acquire([Submission(Request.parse({"memory": "60GiB", "queue": f"q{number % QUEUES}"}), "ann")])
    use = Use(seconds=60, idle_seconds=0, devices=[DeviceUse(peak_mib=50_000, mean_mib=40_000, utilization=70)])
    for name, host in list(engine.state.hosts.items()):
        gpus, slots = [], []
        for slot in host.slots.values():
            uuid = slot.devices[0].gpu
            process = Process(pid=1, user="ann", kind="compute", memory_mib=40_000, slot=slot.id)
            gpus.append(GpuStatus(uuid=uuid, used_mib=40_000, utilization=70, processes=[process]))
            slots.append(SlotStatus(id=slot.id, state="ready", uuids=[uuid], attended=True, use=use))
        report = idle_report(host.inventory).model_copy(update={"sequence": 9, "gpus": gpus, "slots": slots})
        agent_reports.apply_report(engine, name, host.inventory, report)
    assert sum(grant.state == "active" for grant in engine.state.grants.values()) == GRANTS


def full(series: Series, metrics: int, buckets: int, now: float) -> bytes:
    """Fill a series with random figures, which compress worst, up to the present, and return its stored form."""
    for age in reversed(range(buckets)):
        for _ in range(3):
            series.add(now - age * series.step, [random.uniform(0, 80_000) for _ in range(metrics)])
    return series.encode()


def fill(recorder: Recorder, now: float) -> None:
    """Bring every series to its largest size."""
    stored = full(new_grant_series(), len(GrantSample._fields), GRANT_BUCKETS, now)
    for track in recorder.grants.values():
        track.series.load(stored)
    forms = {}
    for key, series in recorder.fleet.items():
        metrics = len((FleetSample if key.queue is None else WaitSample)._fields)
        if (key.span, metrics) not in forms:
            forms[key.span, metrics] = full(key.new_series(), metrics, SPANS[key.span].buckets, now)
        series.load(forms[key.span, metrics])


async def cpu_seconds(work: Awaitable[object]) -> float:
    began = time.process_time()
    await work
    return time.process_time() - began


def longest_step(recorder: Recorder, at: float) -> float:
    """Take a sample, and return the most CPU time for which it could not give way."""
    longest, began = 0.0, time.thread_time()
    for _ in recorder.sample(at):
        now = time.thread_time()
        longest, began = max(longest, now - began), now
    return longest


async def measure(store: Store) -> bool:
    config = SchedulerConfig.parse({"queues": {f"q{number}": {"quota": 80} for number in range(QUEUES)}})
    writer = Writer(store, config=config)
    populate(writer.engine)
    writer.engine.take_changes()  # Only the series are to be stored.
    keeper, now = SeriesKeeper(writer), writer.clock.now()
    recorder = keeper.recorder
    gc.freeze()

    tracemalloc.start()
    await writer.pacer.run(recorder.sample(now))
    fill(recorder, now)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()

    sample = min([await cpu_seconds(writer.pacer.run(recorder.sample(now))) for _ in range(ROUNDS)])
    save = await cpu_seconds(keeper.save_all())
    load = await cpu_seconds(SeriesKeeper(writer).load())
    stored = len(next(iter(recorder.grants.values())).series.encode())
    step = longest_step(recorder, now + SAMPLE_S)  # Every grant's series is full, so this joins its buckets.

    times = f"a sample takes {sample:.3f} s, storing all {save:.2f} s, and loading all {load:.2f} s"
    return all(
        [
            verdict("history, CPU", 100 * (sample / SAMPLE_S + save / SAVE_S), 5, "% of a core", times),
            verdict("history, memory", held / 2**20, 50, " MiB", f"every series full; {stored:,} bytes stored a grant"),
            verdict("history, longest step", 100 * step / sample, 5, "% of a sample", f"{1000 * step:.1f} ms"),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, closing(Store(Path(folder, "db"))) as opened:
        sys.exit(0 if asyncio.run(measure(opened)) else 1)
