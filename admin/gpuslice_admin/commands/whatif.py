"""`gpuslice whatif --since`: fetches the history, replays it outside the placer, and prints the comparison."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import click

from gpuslice._sync import Client
from gpuslice_cli.render.fleet import draw_table
from gpuslice_cli.render.text import print_json
from gpuslice_shared.base.errors import Blocked
from gpuslice_shared.base.progress import Progress
from gpuslice_shared.base.units import counted, format_duration, some
from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay import fleet_changes, side_by_side
from gpuslice_sim.replay.comparison import Figures, Outcome, closeness, figures, parse_events
from gpuslice_sim.replay.events import Event

_HEADERS = ("Queue", "", "Wait p50", "p90", "p99", "GPU-hours", "GPU-hours lost", "Preempted", "Expired", "Not started")
_MAX_NAMED = 5


def compare(
    *,
    since: float,
    until: float | None,
    add: Sequence[str],
    remove: Sequence[str] | None,
    queues: Path | None,
    policy: str | None,
    as_json: bool,
) -> None:
    """Print the figures of the real history, of its replay, and of its replay on the changed fleet."""
    additions = [fleet_changes.Addition.from_flag(text) for text in add]
    settings = fleet_changes.read_settings(queues) if queues else {}
    if policy:
        settings["policy"] = policy
    with Client() as client:
        exported = client.export_fleet()
        if not exported["hosts"]:
            raise Blocked("the cluster has no hosts, so there is nothing to replay on")
        fleets = {"before": Fleet.parse(exported)}
        if additions or remove or settings:
            fleets["after"] = fleet_changes.changed(fleets["before"], additions, remove or (), settings)
        history = client.export_events(since=since, until=until)

    actual = history.actual
    events = parse_events(history.events)
    outcomes = _replay(fleets, events, actual.since, actual.until)
    answer: dict[str, Any] = {
        "since": actual.since,
        "until": actual.until,
        "requests": sum(len(event.requests or ()) for event in events),
        "estimated": history.estimated,
        "actual": {
            "queues": {row.queue: figures(asdict(row)) for row in actual.rows},
            "total": figures(asdict(actual.total)),
        },
        "after": None,
        "closeness": closeness(history.actual_starts, asdict(actual.total), outcomes["before"]),
    }
    for name, outcome in outcomes.items():
        answer[name] = {key: value for key, value in vars(outcome).items() if key != "starts"}
    if as_json:
        print_json(answer)
    else:
        _print_comparison(answer)


def _replay(fleets: dict[str, Fleet], events: list[Event], since: float, until: float) -> dict[str, Outcome]:
    """Replay the events on each fleet. A terminal gets a progress bar, and a log gets a line now and then."""
    total = len(fleets) * len(events)
    replay = partial(side_by_side.outcomes, fleets["before"], fleets.get("after"), events, (since, until))
    if not sys.stderr.isatty():
        with Progress("replaying", total) as progress:
            return replay(progress.advance)
    with click.progressbar(length=total, label="Replaying", file=sys.stderr, update_min_steps=total // 200 + 1) as bar:
        return replay(lambda: bar.update(1))


def _print_comparison(answer: dict[str, Any]) -> None:
    since, until = (datetime.fromtimestamp(answer[key]) for key in ("since", "until"))
    click.echo(f"From {since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M}: {counted(answer['requests'], 'request')}")
    if not answer["requests"]:
        return
    cases = {name: answer[name] for name in ("actual", "before", "after") if answer[name]}
    rows = []
    for queue in [*sorted({queue for case in cases.values() for queue in case["queues"]}), None]:
        for number, (name, case) in enumerate(cases.items()):
            row = case["total"] if queue is None else case["queues"].get(queue, figures({}))
            rows.append(["" if number else queue or "Total", name, *_cells(row)])
    draw_table(_HEADERS, rows)
    hours = (answer["until"] - answer["since"]) / 3600
    for name, case in cases.items():
        if name == "actual":
            continue
        used = case["total"]["gpu_hours"] / (case["gpus"] * hours or 1)
        line = f"{name.title()}: {counted(case['gpus'], 'GPU')}, {used:.0%} used."
        if case["unknown_queues"]:
            line += f" The work of {some(case['unknown_queues'], _MAX_NAMED)} went to the queue default."
        if errors := case["errors"]:
            line += f" {counted(len(errors), 'event')} could not be replayed, the first because of {errors[0]}."
        click.echo(line)
    click.echo(_describe_closeness(answer["closeness"]))
    if answer["estimated"]:
        click.echo(f"The running time is a guess for {counted(answer['estimated'], 'request')} that never finished.")


def _duration(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(round(seconds, 1 if seconds < 10 else 0))


def _cells(row: Figures) -> list[str]:
    return [
        *(_duration(row[f"wait_p{percent}_seconds"]) for percent in (50, 90, 99)),
        f"{row['gpu_hours']:,.2f}",
        f"{row['lost_gpu_hours']:,.2f}",
        f"{row['preemptions']:,}",
        f"{row['expirations']:,}",
        f"{row['not_started']:,}" if "not_started" in row else "-",
    ]


def _describe_closeness(close: Figures) -> str:
    text = f"With no change, the replay starts {close['starts_replayed']:,} of the {close['starts']:,} that really did"
    if close["starts_replayed"]:
        half, most = _duration(close["start_error_p50_seconds"]), _duration(close["start_error_p90_seconds"])
        text += f": half within {half} of their real start, and 90% within {most}"
    if close["gpu_hours_error"] is not None:
        text += f". Its GPU-hours are off by {close['gpu_hours_error']:+.1%}"
    return f"{text}."
