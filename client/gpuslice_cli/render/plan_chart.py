"""A day plan as a chart in the terminal: one or more rows for each GPU, and time from left to right."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import cycle, groupby
from string import ascii_letters, digits

import click

from gpuslice._models import Plan
from gpuslice_cli.render import plan_svg
from gpuslice_cli.render.plan_svg import Bar, Chart, Layout
from gpuslice_cli.render.text import local_time
from gpuslice_shared.base.units import DAY, counted

_COLUMNS = 72
_MAX_GPU_ROWS = 64  # With more GPUs than this, each row sums up a group of them.
_MAX_GROUP_ROWS = 32
_GPUS_PER_HOST = 8  # A group is a multiple of this, so that it usually holds whole hosts.
_COLOURS = ("green", "yellow", "magenta", "cyan", "red")
_SHADES = " .:-=+*#%@"  # These run from idle to full.
# A planned job is marked with its letter instead.
_MARKS = {"service": "#", "running": "=", "booked": "~", "maintenance": "!"}


def live_chart(plan: Plan) -> Chart:
    """Return the chart of the placer's plan for the 24 hours from now."""
    bars = [
        Bar(
            name=block.name,
            kind=block.kind,
            host=block.host,
            gpus=block.gpus,
            start=(block.start - plan.at) / DAY,
            end=(block.end - plan.at) / DAY,
        )
        for block in (*plan.bookings, *plan.blocks)
    ]
    local_time_of_day = (plan.at + time.localtime(plan.at).tm_gmtoff) % DAY
    ticks = [
        (position, time.strftime("%H:%M", time.localtime(round(plan.at + position * DAY))))  # The clocks may change.
        for position, _ in plan_svg.ticks(local_time_of_day, DAY)
    ]
    return Chart({host.name: host.gpus for host in plan.hosts}, bars, ticks)


def live_notes(plan: Plan, letters: dict[str, str]) -> Iterator[str]:
    """Yield the lines that go below the chart: each job's letter and start, and what the plan has no room for."""
    starts = {block.name: block.start for block in plan.blocks if block.kind == "planned"}
    for name, start in starts.items():
        yield f"{letters.get(name, '')} {name}: from {local_time(start)}".lstrip()
    for name, kind, start in dict.fromkeys((block.name, block.kind, block.start) for block in plan.bookings):
        yield f"{_MARKS[kind]} {name}: {kind} from {local_time(start)}"
    for job in plan.left_out:
        yield f"Left out: {job.name} ({job.reason.code}): {job.reason.message}"
    for shortfall in plan.shortfall:
        replicas = counted(shortfall.replicas, "replica")
        yield f"Service {shortfall.service} has no room for {replicas} due at {local_time(shortfall.at)}."
    if not plan.planning:
        yield "Waiting jobs go by fair order; `planning: true` in the placer's config plans them too."


def draw_chart(chart: Chart, echo: Callable[[str], object] = click.echo) -> dict[str, str]:
    """Pass each line of the chart to `echo`, and return the letter that stands for each planned job.

    Bars that share a GPU get a row each.
    Above 64 GPUs, a row stands for a group of GPUs and is shaded by how busy they are. No job has a letter then.
    """
    job_names = dict.fromkeys(bar.name for bar in chart.bars if bar.kind == "planned")
    letters = dict(zip(job_names, cycle(ascii_letters + digits)))
    layout = plan_svg.lay_out(chart, _columns)
    cells = _paint_bars(chart, layout, letters)
    labels = [f"{host} {gpu}" for host, gpu in layout.rows]
    legend = "# a service, = running work, . idle; a letter is a job"
    if any(bar.kind in ("booked", "maintenance") for bar in chart.bars):
        legend += "; ~ booked, ! maintenance"
    if len(set(layout.rows)) > _MAX_GPU_ROWS:
        labels, cells = _one_row_for_each_gpu(labels, cells)
        group_size = _GPUS_PER_HOST * math.ceil(len(cells) / (_GPUS_PER_HOST * _MAX_GROUP_ROWS))
        cells = [_shade_group(cells[first : first + group_size]) for first in range(0, len(cells), group_size)]
        labels = [f"from {label}" for label in labels[::group_size]]
        legend = f"From idle to full: '{_SHADES}'"
        letters = {}

    label_width = max(map(len, labels), default=0)
    indent = " " * (label_width + 1)
    echo(indent + _time_axis(chart))
    for label, row in zip(labels, cells, strict=True):
        echo(f"{label:>{label_width}} " + "".join(cell or "." for cell in row))
    echo(indent + legend)
    return letters


def _columns(bar: Bar) -> tuple[int, int]:
    """Return a bar's first column, and the one after its last. Even the shortest bar has one."""
    first = min(_COLUMNS - 1, round(bar.start * _COLUMNS))
    return first, max(first + 1, round(bar.end * _COLUMNS))


def _paint_bars(chart: Chart, layout: Layout, letters: dict[str, str]) -> list[list[str]]:
    """Return the cells of each row. A cell is a coloured mark, or an empty string where the row has no bar."""
    colours = dict(zip(letters, cycle(_COLOURS)))
    cells = [[""] * _COLUMNS for _ in layout.rows]
    for bar, rows in zip(chart.bars, layout.bar_rows, strict=True):
        if bar.kind == "planned":
            mark = click.style(letters[bar.name], colours[bar.name])
        else:
            mark = click.style(_MARKS[bar.kind], "blue")
        first, after = _columns(bar)
        for row in rows:
            cells[row][first:after] = [mark] * (after - first)
    return cells


def _one_row_for_each_gpu(labels: list[str], cells: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """Merge the rows that have the same label. A merged cell is empty only if it was in all of them."""
    merged = {}
    for label, pairs in groupby(zip(labels, cells, strict=True), lambda pair: pair[0]):
        merged[label] = [max(column) for column in zip(*(row for _, row in pairs), strict=True)]
    return list(merged), list(merged.values())


def _shade_group(rows: list[list[str]]) -> list[str]:
    """Return one row whose cells show what share of these rows is busy in each column."""
    darkest = len(_SHADES) - 1
    shades = []
    for column in zip(*rows, strict=True):
        busy = sum(1 for cell in column if cell)
        shades.append(_SHADES[round(darkest * busy / len(column))])
    return shades


def _time_axis(chart: Chart) -> str:
    axis = [" "] * _COLUMNS
    for position, label in chart.ticks:
        column = round(position * _COLUMNS)
        axis[column : column + len(label)] = label
    return "".join(axis).rstrip()
