"""Measures a release, with the start that it allows, in a long chain and a large capped sweep, and in short ones."""

import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks.overhead import verdict
from gpuslice_shared.spec.request import MAX_BATCH
from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay.replay import Event, Replay

FEW, CAP, RELEASES, ROUNDS = 100, 8, 90, 5
Job = Callable[[int], dict[str, Any]]


def _link(number: int) -> dict[str, Any]:
    return {"after": f"j{number - 1}"} if number else {}


def _sweep_job(_: int) -> dict[str, Any]:
    return {"tags": {"sweep": "grid"}, "max_running": CAP}


class Jobs:
    """So many jobs on a fleet that has room to spare, so that only the chain or the cap holds them back."""

    def __init__(self, job: Job, count: int, running: int) -> None:
        hosts = [{"name": "n", "count": 8, "gpu": {"model": "X", "memory": "16GiB"}, "gpus": 8}]
        self._replay = Replay(Fleet.parse({"hosts": hosts}))
        self._running = running
        self.cpu_seconds = 0.0
        requests = [{"name": f"j{number}", "wait": True} | job(number) for number in range(count)]
        for first in range(0, count, MAX_BATCH):
            self._replay.apply(Event.parse({"op": "acquire", "requests": requests[first : first + MAX_BATCH]}))
        self._replay.learn()

    def release_one(self) -> None:
        """Let the oldest running job succeed, and check that one other has started in its place."""
        engine = self._replay.engine
        oldest = next(iter(engine.state.owners.values()))
        event = Event.parse({"op": "release", "name": oldest, "exit_code": 0, "at": engine.now + 1})
        began = time.process_time()
        self._replay.apply(event)
        self.cpu_seconds += time.process_time() - began
        if len(engine.state.owners) != self._running:
            raise RuntimeError(f"{len(engine.state.owners)} jobs run after a release, and {self._running} should")


def _compare(name: str, job: Job, count: int, running: int) -> bool:
    rounds = []
    for _ in range(ROUNDS):
        pair = Jobs(job, FEW, running), Jobs(job, count, running)
        for _ in range(RELEASES):
            for jobs in pair:
                jobs.release_one()
        rounds.append([1000 * jobs.cpu_seconds / RELEASES for jobs in pair])
    few, many = (min(column) for column in zip(*rounds, strict=True))
    return verdict(f"{name} of {count:,}", many / few, 3, "x", f"{many:.2f} ms, and {few:.2f} ms for {FEW}")


def main() -> bool:
    held = [_compare("a chain", _link, 1000, 1), _compare("a capped sweep", _sweep_job, 10_000, CAP)]
    return all(held)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
