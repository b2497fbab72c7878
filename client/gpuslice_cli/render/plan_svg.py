"""The chart of a day plan, and its drawing as SVG: one or more rows for each GPU, and time from left to right."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from itertools import groupby
from typing import NamedTuple
from zlib import crc32

_MINUTE = 60
_HOUR = 3600
_DAY = 86_400
_TICK_INTERVALS_S = (_MINUTE, 10 * _MINUTE, 30 * _MINUTE, _HOUR, 3 * _HOUR, 6 * _HOUR)
_MAX_TICKS = 8

# These sizes are in pixels.
_PLOT_WIDTH = 960
_LEFT_MARGIN = 150
_TOP_MARGIN = 24
_IMAGE_WIDTH = _LEFT_MARGIN + _PLOT_WIDTH + 10
_FONT_SIZE = 11
_CHARACTER_WIDTH = 7


class Bar(NamedTuple):
    """A job or a service on some GPUs of one host, for a stretch of time."""

    name: str
    kind: str  # This is "planned", "service", "running", "booked" or "maintenance".
    host: str
    gpus: Sequence[int]
    # The start and end are shares of the chart's width, from 0 to 1.
    start: float
    end: float


class Chart(NamedTuple):
    """A day plan in the form in which it is drawn, as SVG or in the terminal."""

    hosts: Mapping[str, Sequence[int]]  # The indices of each host's GPUs.
    bars: Sequence[Bar]
    ticks: Sequence[tuple[float, str]]  # Each tick's position, as a share of the chart's width, and its label.


class Layout(NamedTuple):
    """The rows of a chart. A GPU has as many as it takes for no bar to cover another."""

    rows: list[tuple[str, int]]  # The host and GPU of each row, from the top.
    bar_rows: list[list[int]]  # The rows of each bar, from the top. A GPU that the chart does not show is left out.


def lay_out(chart: Chart, extent: Callable[[Bar], tuple[float, float]]) -> Layout:
    """Give each bar the first row of each of its GPUs that is free. `extent` says where a bar is drawn from and to."""
    # For each GPU, the bars in each of its rows, by their positions in the chart.
    lanes: dict[tuple[str, int], list[list[int]]] = {
        (host, gpu): [[]] for host, gpus in chart.hosts.items() for gpu in gpus
    }
    extents = [extent(bar) for bar in chart.bars]
    for number in sorted(range(len(extents)), key=lambda number: extents[number][0]):
        bar = chart.bars[number]
        for gpu_lanes in (lanes[bar.host, gpu] for gpu in bar.gpus if (bar.host, gpu) in lanes):
            free = next((lane for lane in gpu_lanes if not lane or extents[lane[-1]][1] <= extents[number][0]), None)
            if free is None:
                gpu_lanes.append([number])
            else:
                free.append(number)

    layout = Layout([], [[] for _ in chart.bars])
    for gpu, gpu_lanes in lanes.items():
        for lane in gpu_lanes:
            for number in lane:
                layout.bar_rows[number].append(len(layout.rows))
            layout.rows.append(gpu)
    return layout


def ticks(first: float, seconds: float) -> list[tuple[float, str]]:
    """Return the ticks of a time axis that is `seconds` long, and begins `first` seconds after midnight."""
    interval = _tick_interval(seconds)
    spans_days = seconds > _DAY
    result = []
    for at in range(math.ceil(first / interval) * interval, int(first + seconds), interval):
        label = f"{at // _HOUR % 24:02}:{at // _MINUTE % 60:02}"
        if spans_days and at % _DAY == 0:
            label = f"{at // _DAY}d"
        result.append(((at - first) / seconds, label))
    return result


def _tick_interval(seconds: float) -> int:
    """Return the shortest round interval that gives at most eight ticks. Above six hours, it is whole days."""
    for interval in _TICK_INTERVALS_S:
        if seconds / interval <= _MAX_TICKS:
            return interval
    return _DAY * (int(seconds // (_MAX_TICKS * _DAY)) + 1)


def svg(chart: Chart) -> str:
    """Return the chart as an SVG document."""
    rows, bar_rows = lay_out(chart, _pixels)
    row_height = max(1.5, min(16, 900 / max(1, len(rows))))  # The rows share 900 pixels, within these bounds.
    image_height = _TOP_MARGIN + row_height * len(rows) + 6
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_IMAGE_WIDTH} {image_height:g}"',
        f'font-family="sans-serif" font-size="{_FONT_SIZE}">',
        '<title>The day plan</title><rect width="100%" height="100%" fill="#fff"/>',
    ]
    for bar, its_rows in zip(chart.bars, bar_rows, strict=True):
        lines += _bar_elements(bar, its_rows, row_height)
    lines += _host_elements(rows, row_height)
    lines += _tick_elements(chart)
    lines.append("</svg>")
    return "\n".join(lines) + "\n"


def _pixels(bar: Bar) -> tuple[float, float]:
    """Return the left and right edges of a bar. Even the shortest is a pixel wide."""
    left = round(_LEFT_MARGIN + _PLOT_WIDTH * bar.start, 1)
    return left, max(left + 1, round(_LEFT_MARGIN + _PLOT_WIDTH * bar.end, 1))


def _colour(bar: Bar) -> str:
    """Return a blue for a service, grey for running work, violet for a booking, and red to green for a planned job."""
    name_hash = crc32(bar.name.encode())  # Unlike `hash`, this gives a name the same colour in every run.
    if bar.kind == "service":
        return f"hsl({200 + name_hash % 40},45%,72%)"
    if bar.kind == "running":
        return "#d0d0d0"
    if bar.kind in ("booked", "maintenance"):
        return "#d9c2f0" if bar.kind == "booked" else "#a98bc4"
    return f"hsl({name_hash % 150},65%,72%)"


def _adjacent_runs(rows: list[int]) -> Iterator[list[int]]:
    """Split sorted rows into runs of adjacent ones. Within a run, a row less its position in the list is constant."""
    for _, run in groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
        yield [row for _, row in run]


def _bar_elements(bar: Bar, rows: list[int], row_height: float) -> Iterator[str]:
    """Yield a rectangle for each run of the bar's adjacent rows, with as much of the bar's name as fits."""
    x, right = _pixels(bar)
    width = right - x
    label = bar.name[: int(width / _CHARACTER_WIDTH)]
    style = f'fill="{_colour(bar)}" stroke="#fff" stroke-width="0.5"'
    for run in _adjacent_runs(rows):
        y = _TOP_MARGIN + row_height * run[0]
        height = row_height * len(run)
        box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
        yield f"<rect {box} {style}><title>{escape(bar.name)}</title></rect>"
        if label and height >= _FONT_SIZE:
            yield f'<text x="{x + 2:.1f}" y="{y + height / 2 + 4:.1f}">{escape(label)}</text>'


def _host_elements(rows: list[tuple[str, int]], row_height: float) -> Iterator[str]:
    """Yield a line above each host's rows, and the host's name and each GPU's index where they fit."""
    y = float(_TOP_MARGIN)
    for host, host_rows in groupby(rows, lambda row: row[0]):
        heights = [(gpu, row_height * len(list(same))) for (_, gpu), same in groupby(host_rows)]
        yield f'<path d="M0 {y:.1f}H{_IMAGE_WIDTH}" stroke="#555" stroke-width="0.5"/>'
        if sum(height for _, height in heights) >= _FONT_SIZE:
            yield f'<text x="2" y="{y + 10:.1f}">{escape(host[:20])}</text>'
        for gpu, height in heights:
            if height >= _FONT_SIZE:
                yield f'<text x="{_LEFT_MARGIN - 3}" y="{y + 10:.1f}" text-anchor="end">{gpu}</text>'
            y += height


def _tick_elements(chart: Chart) -> Iterator[str]:
    for position, label in chart.ticks:
        x = _LEFT_MARGIN + _PLOT_WIDTH * position
        yield f'<path d="M{x:.1f} 8V{_TOP_MARGIN}" stroke="#555"/><text x="{x + 3:.1f}" y="17">{label}</text>'
