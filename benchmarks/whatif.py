"""Measures the CPU time of `gpuslice whatif`'s two replays, for a month of a lab with queues, preemption and a backlog.

The history has 15,000 submissions, each one event. In the daytime they often ask for more than the 64 GPUs.
With a number of days as its argument, it replays only so many, and scales the time up to a month.
"""

import json
import random
import sys
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.overhead import verdict
from gpuslice_shared.base.units import DAY
from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay.comparison import outcome_of, parse_events
from gpuslice_sim.replay.fleet_changes import Addition, changed

EVENTS, DAYS = 15_000, 30
TARGET_S = 60
START = 1_800_000_000
FLEET = {
    "hosts": [
        {"name": "h100", "count": 4, "gpu": "H100-80GB", "gpus": 8, "topology": "nvswitch-18"},
        {"name": "a100", "count": 6, "gpu": "A100-40GB", "gpus": 4},
        {"name": "old", "count": 2, "gpu": {"model": "RTX 4090", "memory": "24GiB"}, "gpus": 4},
    ],
    "queues": {"vision": {"quota": 24}, "language": {"quota": 24}, "course": {"quota": 16}},
}
SHAPES = [
    {"memory": "4GiB"},
    {"memory": "10GiB"},
    {"memory": "20GiB"},
    {"gpus": 1},
    {"gpus": 2},
    {"gpus": 4},
    {"gpus": 8},
]
WEIGHTS = [15, 15, 10, 42, 11, 5, 2]


def history(days: int) -> Iterator[dict[str, Any]]:
    """Yield the events of so many days. Four in five come in the twelve hours of daytime."""
    chance = random.Random(1)
    times = [
        START + DAY * (chance.randrange(days) + chance.random() * (0.5 if chance.random() < 0.6 else 1))
        for _ in range(EVENTS * days // DAYS - 1)
    ]
    for number, at in enumerate(sorted(times)):
        user = chance.randrange(30)
        seconds = round(min(DAY, chance.lognormvariate(8.25, 1.2))) + 1
        request = {"name": f"job{number}", "user": f"u{user}", "queue": list(FLEET["queues"])[user % 3], "wait": True}
        request |= chance.choices(SHAPES, WEIGHTS)[0] | {"duration": f"{seconds}s"}
        if chance.random() < 0.7:
            request["time_limit"] = f"{2 * seconds}s"
        if chance.random() < 0.5:
            request |= {"preemptible": True, "requeue": True, "priority": 40}
            if chance.random() < 0.5:
                request["checkpoint_every"] = "30m"
        yield {"op": "acquire", "at": at, "requests": [request]}
    yield {"op": "tick", "at": START + days * DAY}


def main(days: int = DAYS) -> bool:
    lines = [json.dumps(event) for event in history(days)]
    began = time.process_time()
    events = parse_events(lines)
    before = Fleet.parse(FLEET)
    for fleet in (before, changed(before, [Addition(like="a100-1")], [], {})):
        outcome = outcome_of(fleet, events, START, START + days * DAY)
        total = outcome.total
        print(
            f"{outcome.gpus} GPUs: {total['gpu_hours'] / outcome.gpus / days / 24:.0%} used, "
            f"wait p90 {total['wait_p90_seconds'] / 3600:.1f} h, {total['preemptions']:,} preemptions, "
            f"{total['not_started']} not started; {time.process_time() - began:.1f} s so far"
        )
    seconds = (time.process_time() - began) * DAYS / days
    return verdict(f"a month of {EVENTS:,} events, replayed twice", seconds, TARGET_S, " s", "CPU time")


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)
