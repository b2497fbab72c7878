"""The `plan` command, which shows a day plan: one solved from a file, or the one that the placer follows."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpuslice_cli import options
from gpuslice_cli.render import plan_svg
from gpuslice_cli.render.plan_chart import draw_chart, live_chart, live_notes
from gpuslice_cli.render.plan_svg import Bar, Chart
from gpuslice_cli.render.text import print_json
from gpuslice_shared.base.errors import BadInput, Unavailable
from gpuslice_shared.base.progress import Progress
from gpuslice_shared.base.units import counted, parse_duration

if TYPE_CHECKING:
    from gpuslice._models import Plan
    from gpuslice_placer.dayfile import Hardware

_TITLES = {"plan": "This plan", "fifo_curve": "FIFO, following the curve", "fifo_peak": "FIFO, with the peak reserved"}


@click.command()
@click.argument("file", type=click.Path(path_type=Path), required=False)
@click.option("--budget", type=parse_duration, metavar="DURATION", help="How long to improve the plan.  [default: 2s]")
@click.option("--iterations", type=click.IntRange(0), help="Or how often, which makes it repeatable.")
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--svg", type=click.Path(path_type=Path, dir_okay=False), help="Also draw the day in this file.")
@options.as_json
def plan(
    file: Path | None, budget: float | None, iterations: int | None, seed: int | None, svg: Path | None, as_json: bool
) -> None:
    """Plan the day that FILE describes. Without one, show the next day as the placer plans it."""
    if budget is not None and iterations is not None:
        raise BadInput("give --budget or --iterations, not both")
    if file is None and (budget, iterations, seed) != (None, None, None):
        raise BadInput("--budget, --iterations and --seed go with a FILE")
    day_plan: Any
    if file:
        day_plan = _solve_file(file, 2 if budget is None else budget, iterations, seed or 0)
        chart = _chart(day_plan)
    else:
        day_plan = _live_plan()
        chart = live_chart(day_plan)
    if svg:
        svg.write_text(plan_svg.svg(chart), "utf-8")
    if as_json:
        print_json(day_plan)
    elif file:
        _print_solved(day_plan, draw_chart(chart))
    else:
        _print_live(day_plan, draw_chart(chart))


def _solve_file(path: Path, budget: float, iterations: int | None, seed: int) -> dict[str, Any]:
    """Solve the day that a file describes, and return the plan as its JSON view."""
    from gpuslice_placer import dayfile
    from gpuslice_shared.spec import files

    described = files.load(dayfile.DayFile, path)
    try:
        day = described.day(_live_hardware() if described.hosts is None else None)
    except Unavailable as error:
        raise Unavailable(f"{path} has no hosts, so the live fleet is needed: {error}") from None
    with Progress("planning"):
        return dayfile.plan_view(dayfile.solve(day, budget, iterations, seed), described.step)


def _live_hardware() -> "dict[str, Hardware]":
    """Return each host's GPUs that the placer could grant whole, as if nothing ran on them."""
    from gpuslice._sync import Client
    from gpuslice_placer.dayfile import Hardware

    with Client() as client:
        hosts = [host for host in client.status().hosts if host.state == "up" and not host.cordoned]
    fleet = {}
    for host in hosts:
        gpus = {
            position: gpu
            for position, gpu in enumerate(host.gpus)
            if "exclusive" in gpu.modes and gpu.allocator != "slurm" and not (gpu.problem or gpu.pinned or gpu.cordoned)
        }
        links = tuple(tuple(gpu.links[position] for position in gpus) for gpu in gpus.values())
        indices = [gpu.index for gpu in gpus.values()]
        models = [gpu.model for gpu in gpus.values()]
        numa = tuple(gpu.numa for gpu in gpus.values())
        fleet[host.name] = Hardware(indices, models, links, numa, host.labels)
    return fleet


def _live_plan() -> "Plan":
    from gpuslice._sync import Client

    with Client() as client:
        return client.plan()


def _chart(view: dict[str, Any]) -> Chart:
    """Return the chart of a solved plan. Each bar's start and end are fractions of the day."""
    steps = view["steps"]
    bars = []
    for job in view["jobs"]:
        start = job["start"] / steps
        end = (job["start"] + job["steps"]) / steps
        bars += [Bar(job["name"], "planned", slot["host"], slot["gpus"], start, end) for slot in job["slots"]]
    for name, gpus_by_step in view["services"].items():
        steps_by_gpu: dict[tuple[str, int], list[int]] = {}
        for step, gpus in enumerate(gpus_by_step):
            for host, gpu in gpus:
                steps_by_gpu.setdefault((host, gpu), []).append(step)
        for (host, gpu), held_steps in steps_by_gpu.items():
            for first, last in _consecutive_runs(held_steps):
                bars.append(Bar(name, "service", host, [gpu], first / steps, (last + 1) / steps))
    return Chart(view["hosts"], bars, plan_svg.ticks(0, steps * view["step_seconds"]))


def _consecutive_runs(steps: list[int]) -> Iterator[tuple[int, int]]:
    """Yield the first and last step of each run of consecutive steps."""
    # Within a run, each step differs from its position in the list by the same amount.
    for _, pairs in groupby(enumerate(steps), lambda pair: pair[1] - pair[0]):
        run = [step for _, step in pairs]
        yield run[0], run[-1]


def _print_solved(view: dict[str, Any], letters: dict[str, str]) -> None:
    """Print a solved plan's jobs, and how it compares with FIFO. `letters` has each job's letter in the chart."""
    click.echo()
    for job in view["jobs"]:
        where = "; ".join(f"{slot['host']} GPU {','.join(map(str, slot['gpus']))}" for slot in job["slots"])
        steps = f"from step {job['start']} for {job['steps']}"
        click.echo(f"{letters.get(job['name'], '')} {job['name']}: {steps}, on {where}".lstrip())
    for each in view["left_out"]:
        click.echo(f"Left out: {each['name']} ({each['reason']['code']}): {each['reason']['message']}")
    for name, lacks in view["shortfall"].items():
        by_step = ", ".join(f"{lack} at step {step}" for step, lack in enumerate(lacks) if lack)
        click.echo(f"Service {name} is short of GPUs: {by_step}.")
    click.echo(f"\n{'':<29}{'Jobs':>6}{'Utilisation':>13}{'Value':>12}")
    for key, row in view["comparison"].items():
        click.echo(f"{_TITLES[key]:<29}{row['jobs']:>6,}{row['utilization']:>13.1%}{row['value']:>12,.10g}")
    effort = f"{counted(sum(view['moves']), 'service move')}, {counted(view['iterations'], 'iteration')}"
    click.echo(f"No plan is worth more than {view['bound']:,.10g}. {effort}.")


def _print_live(day_plan: "Plan", letters: dict[str, str]) -> None:
    click.echo()
    for line in live_notes(day_plan, letters):
        click.echo(line)
