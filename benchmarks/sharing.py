"""Replays a trace of several tenants' jobs through queues, beside strict FIFO and beside starting whatever fits."""

import argparse
import csv
import heapq
import random
import sys
import time
from collections import Counter, deque
from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.overhead import verdict
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.preemption.costs import mib_copied_in
from gpuslice_shared.spec.request import Request
from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay.fake_suspender import Copying
from gpuslice_sim.replay.offline_fleet import OfflineFleet

HOSTS, WIDTH = 144, 8
_ROUNDING_S = 1e-6


class Job(NamedTuple):
    """One job of the trace."""

    submitted: int
    tenant: str
    gpus: int
    seconds: int

    @property
    def parts(self) -> list[int]:
        """The GPUs of each member."""
        full, rest = divmod(self.gpus, WIDTH)
        return [WIDTH] * full + [rest] * bool(rest or not full)


class Result(NamedTuple):
    """When each job finished under one policy, and what preemption cost."""

    finished: list[float]  # by job
    preemptions: int = 0
    lost: Mapping[int, float] = {}  # by job, the GPU-seconds of work that stops undid
    first_started: list[float] | None = None  # by job, if that may differ from the start of its last run
    copies: int = 0  # of suspended jobs' GPU state, out or in


def read(path: Path) -> list[Job]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        return sorted(Job(int(r["submit_time"]), r["user"], int(r["num_gpu"]), int(r["duration"])) for r in rows)


def simple(jobs: list[Job], host_count: int, *, strict: bool) -> Result:
    """In order of arrival, each member on the fullest host that holds it. If strict, none passes one that waits."""
    free, finished = np.full(host_count, WIDTH), [0.0] * len(jobs)
    waiting: dict[int, deque[int]] = {}  # by size
    events: list[tuple[int, int, list[int] | None]] = [(job.submitted, at, None) for at, job in enumerate(jobs)]

    def place(job: Job) -> list[int] | None:
        left, hosts = free.copy(), []
        for gpus in job.parts:
            hosts.append(host := int(np.where(left >= gpus, left, WIDTH + 1).argmin()))
            left[host] -= gpus
            if left[host] < 0:
                return None
        free[:] = left
        return hosts

    while events:
        now, at, hosts = heapq.heappop(events)
        if hosts is None:
            waiting.setdefault(jobs[at].gpus, deque()).append(at)
        else:
            np.add.at(free, hosts, jobs[at].parts)
        fifos = [fifo for fifo in waiting.values() if fifo]
        while fifos:
            fifo = min(fifos, key=lambda fifo: fifo[0])
            if hosts := place(jobs[fifo[0]]):
                finished[fifo[0]] = end = now + jobs[fifo[0]].seconds
                heapq.heappush(events, (end, fifo.popleft(), hosts))
            elif strict:
                break
            fifos = [each for each in fifos if each and (hosts or each is not fifo)]
    return Result(finished)


def _request(number: int, job: Job, *, suspendable: bool) -> Request:
    parts = job.parts
    roles = {f"of{gpus}": {"gpus": gpus, "members": parts.count(gpus)} for gpus in parts}
    size = {"roles": roles} if len(roles) > 1 else next(iter(roles.values()))
    terms = {"wait": True, "preemptible": True, "requeue": True, "time_limit": f"{2 * job.seconds}s"}
    return Request.parse({"name": str(number), "queue": job.tenant, "suspendable": suspendable, **size, **terms})


def gpuslice(jobs: list[Job], host_count: int, settings: dict[str, str], copy_time: float | None = None) -> Result:
    """Every job may borrow. One that is stopped starts again from nothing.

    With `copy_time`, jobs of one GPU are suspendable too. Each copy, out or in, holds the GPU so long and does no work.
    The trace has no sizes, so the GPUs get the memory that the placer expects to be copied in that time.
    """
    tenants = sorted({job.tenant for job in jobs})
    queues = {tenant: {"quota": host_count * WIDTH / len(tenants), **settings} for tenant in tenants}
    gpu_mib = mib_copied_in(copy_time) if copy_time else 16 * 1024
    gpu = {"model": "P100", "memory": f"{gpu_mib}MiB"}
    hosts = [{"name": "n", "count": host_count, "gpu": gpu, "gpus": WIDTH, "memory": f"{4 * WIDTH * gpu_mib}MiB"}]
    fleet = OfflineFleet(Fleet.parse({"hosts": hosts, "queues": queues}))
    fleet.suspender.default = Copying(copy_time or 0, copy_time or 0)
    engine, finished, preemptions, lost = fleet.engine, [0.0] * len(jobs), 0, Counter[int]()
    first_started, copies = [inf] * len(jobs), 0
    # Each has a time, a job's index, and whether that is when the job ends if it runs on, and not when it arrives.
    events: list[tuple[float, int, bool]] = [(job.submitted, at, False) for at, job in enumerate(jobs)]
    while events or engine.state.grants:
        if (due := fleet.next_due()) < (events[0][0] if events else inf):
            engine.advance(max(due, engine.now))
        else:
            now, at, is_end = heapq.heappop(events)
            engine.advance(now)
            job, grant = jobs[at], engine.state.find(str(at))
            if not is_end:
                request = _request(at, job, suspendable=copy_time is not None and job.gpus == 1)
                engine.acquire([Submission(request, job.tenant)])
            elif grant and grant.state == "active" and grant.time_run(now) > job.seconds - _ROUNDING_S:
                finished[at] = now
                engine.lifecycle.end(grant, "released")
        for old, new in fleet.reconcile().values():
            at = int(new.name)
            job = jobs[at]
            same_run = old is not None and [slot.id for slot in old.slots] == [slot.id for slot in new.slots]
            if old is not None and new.preemptions > old.preemptions:
                preemptions += new.preemptions - old.preemptions
                lost[at] += job.gpus * old.time_run(engine.now)
            if new.slots:  # Here, only an order to suspend or resume raises a slot's revision.
                copies += new.slots[0].revision - (old.slots[0].revision if same_run else 0)
            if new.state == "active" and not (same_run and old.state == "active"):
                first_started[at] = min(first_started[at], engine.now)
                heapq.heappush(events, (engine.now + job.seconds - new.time_run(engine.now), at, True))
        while engine.learner.step():
            pass
    assert all(finished), "a job never finished"
    return Result(finished, preemptions, lost, first_started, copies)


def _inside_quota(jobs: list[Job], host_count: int, finished: list[float]) -> list[int]:
    """Return the jobs that, on arrival, fit their tenant's quota together with all its other live jobs."""
    quota = host_count * WIDTH / len({job.tenant for job in jobs})
    demand, inside = Counter[str](), []
    ends: list[tuple[float, int]] = []
    for at, job in enumerate(jobs):
        while ends and ends[0][0] <= job.submitted:
            ended = jobs[heapq.heappop(ends)[1]]
            demand[ended.tenant] -= ended.gpus
        heapq.heappush(ends, (finished[at], at))
        demand[job.tenant] += job.gpus
        if demand[job.tenant] <= quota:
            inside.append(at)
    return inside


def figures(jobs: list[Job], host_count: int, result: Result) -> dict[str, float]:
    """A wait is all the time to a job's end that its one whole run did not take."""
    submitted, gpus, seconds = (
        np.array([getattr(job, key) for job in jobs]) for key in ("submitted", "gpus", "seconds")
    )
    ends = np.array(result.finished)
    waits, large, last = ends - submitted - seconds, gpus >= WIDTH, submitted.max()
    useful = gpus @ (np.minimum(ends, last) - np.minimum(ends - seconds, last))
    first_waits = waits if result.first_started is None else np.array(result.first_started) - submitted
    return {
        "utilisation %": 100 * useful / (host_count * WIDTH * last),
        "mean wait": waits.mean(),
        "small mean": waits[~large].mean(),
        "small p99": np.percentile(waits[~large], 99),
        "large mean": waits[large].mean(),
        "large p99": np.percentile(waits[large], 99),
        "in quota p99": np.percentile(first_waits[_inside_quota(jobs, host_count, result.finished)], 99),
        "stops": result.preemptions,
        "work lost %": 100 * sum(result.lost.values()) / (gpus @ seconds),
    }


def parse_arguments(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, list[Job], int]:
    """Add the arguments that choose the jobs, and parse all. Return them with the jobs and the number of hosts."""
    parser.add_argument("trace", type=Path, help="a CSV file with submit_time, user, num_gpu and duration")
    parser.add_argument(
        "--part", type=float, default=1, help="a random part of the jobs, on as large a part of the hosts"
    )
    parser.add_argument("--seed", type=int, default=1, help="for choosing that part")
    arguments = parser.parse_args()
    host_count, chance = round(HOSTS * arguments.part), random.Random(arguments.seed)
    jobs = [job for job in read(arguments.trace) if chance.random() < arguments.part and job.gpus <= host_count * WIDTH]
    return arguments, jobs, host_count


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--min-runtime", default="0s", help="for every queue")
    parser.add_argument("--reclaim-after", default="0s", help="for every queue")
    arguments, jobs, host_count = parse_arguments(parser)
    settings = {"min_runtime": arguments.min_runtime, "reclaim_after": arguments.reclaim_after}
    began = time.process_time()
    ours = figures(jobs, host_count, gpuslice(jobs, host_count, settings))
    seconds = time.process_time() - began
    fifo, greedy = (figures(jobs, host_count, simple(jobs, host_count, strict=strict)) for strict in (True, False))
    print(f"{len(jobs):,} jobs; waits in seconds\n{'':<14}" + "".join(f"{key:>15}" for key in ours))
    for name, row in (("strict FIFO", fifo), ("whatever fits", greedy), ("gpuslice", ours)):
        print(f"{name:<14}" + "".join(f"{figure:>15,.1f}" for figure in row.values()))
    return all(
        [
            verdict("mean wait against strict FIFO", ours["mean wait"] / fifo["mean wait"], 1, "x", ""),
            verdict("large jobs' p99 against whatever fits", ours["large p99"] / greedy["large p99"], 1, "x", ""),
            verdict("work lost", ours["work lost %"], 6, "%", ""),
            verdict("p99 wait inside quota", ours["in quota p99"], 60, " s", ""),
            verdict("CPU time of the replay", seconds, 120, " s", ""),
        ]
    )


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
