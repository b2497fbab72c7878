"""Measures how much each long call delays an unrelated acquire and release, and how its cost grows with its input."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import psutil

from benchmarks.long_calls import CALLS, READS_HISTORY, TAGS, Target
from benchmarks.overhead import verdict
from gpuslice_placer.engine.cluster.state import Changes
from gpuslice_placer.engine.model.records import Grant, Reason, Run, replace
from gpuslice_placer.store.store import Store
from gpuslice_shared.base.yaml_files import read_mapping
from gpuslice_shared.spec.request import Request
from testkit.cluster import Cluster
from testkit.waiting import until

WAITERS, ENDED, QUEUES, USERS = 10_000, 200_000, 1_000, 200
# The unrelated acquire has a small GPU to itself, since no other request fits there.
FLEET = {
    "hosts": [
        {"name": "busy", "count": 2, "gpu": "H100-80GB", "gpus": 8},
        {"name": "spare", "gpu": {"model": "T4", "memory": "4GiB"}, "gpus": 1},
    ]
}
PROBE = {"memory": "1GiB", "hosts": "spare", "queue": "probe"}
PROBES = 200  # A call is repeated until so many acquires have run beside it, or for `BESIDE_S`.
BESIDE_S = 5.0
LATER_PAUSE_S = 0.1  # Between further acquires. Without it they would take half of the placer from a very long call.
ALONE_S = 1.0  # CPU time is counted in steps of 10 ms, so a quick call is repeated for this long.
TIMEOUT_S = 90.0
QUIET_PERCENT = 25  # Of one core.


class Scene:
    """A cluster with its waiters, history and queues, and a process that makes long calls on it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._target = Target(cluster.folder, cluster.env, cluster.client.create_token("ann", role="viewer").secret)
        self._start_caller()

    def _start_caller(self) -> None:
        # A real caller has a machine of its own, so here it yields the cores to the daemons.
        self._caller = multiprocessing.get_context("spawn").Pool(1, os.nice, [10])
        self._caller_pid = self._caller.apply(os.getpid)

    def close(self) -> None:
        """End the caller, with any command that it is still running."""
        for command in psutil.Process(self._caller_pid).children():
            command.kill()
        self._caller.terminate()

    def _call(self, name: str, size: int) -> None:
        """Make the call. If it takes too long, end it by restarting both sides, and raise `TimeoutError`."""
        try:
            self._caller.apply_async(CALLS[name].make, [self._target, size]).get(TIMEOUT_S)
        except multiprocessing.TimeoutError:
            self.close()
            self._cluster.configure()
            self._start_caller()
            raise TimeoutError from None

    def _release_its_grants(self, name: str) -> None:
        if CALLS[name].size:
            for grant in self._cluster.client.grants(tags=TAGS):
                self._cluster.client.release(grant.id)

    def probe_ms(self) -> float:
        """Return the time of one unrelated acquire with its release."""
        began = time.perf_counter()
        self._cluster.client.release(self._cluster.client.acquire(**PROBE).id)
        return 1000 * (time.perf_counter() - began)

    def cpu_ms(self, name: str, size: int) -> float:
        """Return the placer's mean CPU time for the call, when no other call runs."""
        placer = psutil.Process(self._cluster.pid("placer"))
        # A start forecast that an earlier call has set off runs on, and must not be counted to this one.
        until(lambda: placer.cpu_percent(interval=0.5) < QUIET_PERCENT, TIMEOUT_S)
        spent, ends = [], time.monotonic() + ALONE_S
        while time.monotonic() < ends:
            before = sum(placer.cpu_times()[:2])
            self._call(name, size)
            spent.append(sum(placer.cpu_times()[:2]) - before)
            self._release_its_grants(name)
        return 1000 * statistics.mean(spent)

    def probes_beside(self, name: str, size: int) -> list[float]:
        """Return the times of the unrelated acquires that began while the call ran."""

        def probe_until(done: threading.Event) -> None:
            while not done.is_set():
                times.append(self.probe_ms())
                done.wait(LATER_PAUSE_S if len(times) >= PROBES else 0)

        times: list[float] = []
        ends = time.monotonic() + BESIDE_S
        with ThreadPoolExecutor(1) as thread:
            while len(times) < PROBES and time.monotonic() < ends:
                done = threading.Event()
                probing = thread.submit(probe_until, done)
                try:
                    self._call(name, size)
                finally:
                    done.set()
                probing.result()
                self._release_its_grants(name)
        return times


def _waiters(count: int, queues: int, *, distinct: bool) -> Changes:
    changes, now = Changes(), time.time()
    for number in range(count):
        size = f"{30_000 + (number if distinct else 0)}MiB"
        request = Request.parse({"name": f"w-{number}", "memory": size, "queue": f"q{number % queues}", "wait": True})
        grant = Grant(f"gs-0-{number}", f"w-{number}", f"u{number % USERS}", request, now, number)
        changes.grants[grant.id] = None, replace(grant, reason=Reason("capacity", f"No room for {size}."))
    return changes


def _history(model: Grant, count: int, queues: int) -> Iterator[Changes]:
    """Yield copies of an ended grant, ten seconds apart, with their runs. Only the oldest has the tag x=y."""
    for first in range(0, count, 5000):
        changes = Changes()
        for number in range(first, min(count, first + 5000)):
            name, user, queue = f"e-{number}", f"u{number % USERS}", f"q{number % queues}"
            end = model.created_at - 10 * (count - number)
            terms = {"name": name, "queue": queue, "tags": {"x": str(number or "y")}}
            facts = {
                "id": f"gs-1-{number}",
                "name": name,
                "user": user,
                "request": model.request.model_copy(update=terms),
            }
            grant = replace(model, **facts, created_at=end - 70, started_at=end - 60, ended_at=end)
            changes.grants[grant.id] = None, grant
            changes.runs.append(Run(queue, user, end - 70, end - 60, end, 15.0, "released", name))
        yield changes


@contextmanager
def scene(scale: float, *, history: bool, distinct: bool = True) -> Iterator[Scene]:
    """Start a cluster whose 16 GPUs are too full for any waiter. The records are written straight to its database."""
    waiters, queues = round(WAITERS * scale), max(1, round(QUEUES * scale))
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), FLEET) as cluster:
        standing = cluster.client.submit_batch([{"memory": "60GiB"}] * 16)
        assert {grant.state for grant in standing} == {"active"}
        cluster.client.release(cluster.client.acquire(name="model", memory="1GiB").id)
        database = Path(read_mapping(cluster.folder / "placer.yaml")["state_dir"]) / "gpuslice.db"
        with cluster.stopped("placer"):
            with closing(Store(database)) as store:
                for changes in _history(store.history.find("model"), round(ENDED * scale) if history else 0, queues):
                    store.commit(changes)
                store.commit(_waiters(waiters, queues, distinct=distinct))
            quotas = {"default": 16, "probe": 1} | {f"q{number}": 1 for number in range(queues)}
            cluster.configure(queues={name: {"quota": quota} for name, quota in quotas.items()}, host_timeout="10min")
        until(lambda: cluster.client.overview().totals.waiting == waiters)
        with closing(Scene(cluster)) as made:
            yield made


def _p99(times: list[float]) -> float:
    return sorted(times)[int(0.99 * len(times))]


def _delays(name: str, beside: list[float], idle: list[float]) -> list[bool]:
    p99, slowest = _p99(beside), max(beside)
    detail = f"{p99:.0f} ms, over {len(beside)} acquires"
    return [
        verdict(f"{name}, p99 of an acquire", p99 / _p99(idle), 10, "x the idle p99", detail),
        verdict(f"{name}, slowest", slowest / statistics.median(idle), 100, "x the idle median", f"{slowest:.0f} ms"),
    ]


def _compare(what: str, cost: float, other: float, target: float) -> bool:
    return verdict(what, cost / other, target, "x", f"{cost:.0f} and {other:.0f} ms of the placer's CPU")


def main(names: list[str], scale: float, *, only_delays: bool) -> bool:
    held: list[bool] = []
    costs: dict[str, float] = {}  # Of the reads, which are compared with those on other clusters.
    history = not READS_HISTORY.isdisjoint(names)
    with scene(scale, history=history) as full:
        idle = [full.probe_ms() for _ in range(PROBES + 20)][20:]
        print(f"an idle acquire and release: median {statistics.median(idle):.1f} ms, p99 {_p99(idle):.1f} ms")
        for name in names:
            size = round(CALLS[name].size * scale)
            try:
                held += _delays(name, full.probes_beside(name, size), idle)
                if only_delays:
                    continue
                if size:
                    cost = partial(full.cpu_ms, name)
                    held.append(_compare(f"{name}, ten times the input", cost(size), cost(max(1, size // 10)), 12))
                else:
                    costs[name] = full.cpu_ms(name, 0)
            except TimeoutError:
                print(f"{name}: no answer in {TIMEOUT_S:g} s, MISSED")
                held.append(False)
    if costs:
        with scene(scale / 10, history=history) as tenth:
            for name, cost in costs.items():
                held.append(_compare(f"{name}, ten times the input", cost, tenth.cpu_ms(name, 0), 12))
    if "status" in costs:
        with scene(scale, history=False, distinct=False) as equal:
            held.append(_compare("status, distinct against equal", costs["status"], equal.cpu_ms("status", 0), 2))
    return all(held)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--call", action="append", choices=CALLS, help="measure only this call; may be repeated")
    parser.add_argument("--scale", type=float, default=1, help="multiply every count by this, such as 0.1")
    parser.add_argument("--only-delays", action="store_true", help="leave out the ratios of CPU time")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(0 if main(arguments.call or list(CALLS), arguments.scale, only_delays=arguments.only_delays) else 1)
