"""The replays behind `gpuslice whatif`: a history on a fleet and on a changed copy, and how well the first matches."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from gpuslice_placer.engine.model.config import DEFAULT_QUEUE
from gpuslice_placer.engine.model.records import HOURS_ONLY, Run
from gpuslice_placer.views.accounting import UsageReport
from gpuslice_shared.base.errors import Error
from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay.events import Event
from gpuslice_sim.replay.replay import Replay
from gpuslice_sim.replay.workloads import ReplayRequest

Figures = dict[str, Any]  # A row of the usage report, with `not_started`.
_NO_USE: Figures = {"gpu_hours": 0.0, "starts": 0, "completions": 0, "expirations": 0, "preemptions": 0}
_NO_USE |= {"lost_gpu_hours": 0.0, "wait_p50_seconds": None, "wait_p90_seconds": None, "wait_p99_seconds": None}


@dataclass(frozen=True)
class Outcome:
    """What came of a history on one fleet."""

    gpus: int
    queues: dict[str, Figures]
    total: Figures
    starts: dict[str, float]  # By name, when each request first started.
    unknown_queues: list[str]  # The history's queues that the fleet lacks. Their requests went to the default queue.
    errors: list[str]  # Why requests could not even be submitted.


def parse_events(lines: Iterable[str]) -> list[Event]:
    return [Event.parse(json.loads(line)) for line in lines]


def figures(row: Mapping[str, Any]) -> Figures:
    """Return those figures of a usage report's row that a comparison shows."""
    return {key: row.get(key, default) for key, default in _NO_USE.items()}


def outcome_of(
    fleet: Fleet, events: Sequence[Event], since: float, until: float, on_event: Callable[[], None] = lambda: None
) -> Outcome:
    """Replay an exported history, whose requests all have different names, and account for the period."""
    runs: list[Run] = []
    replay = Replay(fleet, runs, check_members=False)  # The placer has already let each request into its queue.
    queue_of: dict[str, str] = {}
    unknown_queues = set()
    errors = []

    def in_known_queue(request: ReplayRequest) -> ReplayRequest:
        if request.queue != DEFAULT_QUEUE and request.queue not in fleet.queues:
            unknown_queues.add(request.queue)
            request = request.model_copy(update={"queue": DEFAULT_QUEUE})
        queue_of[request.name or ""] = request.queue
        return request

    for event in events:
        requests = tuple(map(in_known_queue, event.requests or ()))
        errors += _apply(replay, event.model_copy(update={"requests": requests}) if requests else event)
        replay.learn()
        on_event()

    # Only work counts as use, as in the exported history. Booked hours that nobody used do not.
    runs = [run for run in runs if run.outcome not in HOURS_ONLY] + replay.engine.lifecycle.runs()
    starts = {run.name: run.started_at for run in sorted(runs, key=lambda run: -run.started_at)}
    not_started = Counter(queue for name, queue in queue_of.items() if name not in starts)
    report = UsageReport(runs, ["queue"], since, until)
    rows = {row["queue"]: row for row in report.finish()}
    return Outcome(
        gpus=sum(len(host.gpus) for host in replay.engine.state.hosts.values()),
        queues={
            queue: figures(rows.get(queue, {})) | {"not_started": not_started[queue]}
            for queue in sorted(set(queue_of.values()))
        },
        total=figures(report.summary()["total"]) | {"not_started": not_started.total()},
        starts=starts,
        unknown_queues=sorted(unknown_queues),
        errors=errors,
    )


def _apply(replay: Replay, event: Event) -> list[str]:
    """Apply an event, and return its errors. A bad request must not take the others of its event with it."""
    try:
        replay.apply(event, explain=False)
    except Error as error:
        requests = event.requests or ()
        if len(requests) <= 1:
            return [str(error)]
        singles = [event.model_copy(update={"requests": (request,)}) for request in requests]
        return [message for single in singles for message in _apply(replay, single)]
    return []


def closeness(actual_starts: Mapping[str, float], actual_total: Mapping[str, Any], replayed: Outcome) -> Figures:
    """Return how far the replay on the unchanged fleet is from what really happened."""
    errors = sorted(abs(replayed.starts[name] - at) for name, at in actual_starts.items() if name in replayed.starts)
    actual_hours = actual_total["gpu_hours"]
    return {
        "starts": len(actual_starts),
        "starts_replayed": len(errors),
        "start_error_mean_seconds": fmean(errors) if errors else None,
        "start_error_p50_seconds": errors[(len(errors) - 1) // 2] if errors else None,
        "start_error_p90_seconds": errors[(90 * len(errors) - 1) // 100] if errors else None,
        "gpu_hours_error": replayed.total["gpu_hours"] / actual_hours - 1 if actual_hours else None,
    }
