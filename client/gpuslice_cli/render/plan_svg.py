"""The chart of a day plan, and its drawing as SVG: a row for each GPU, and time from left to right."""

import math
from collections.abc import Iterator, Mapping, Sequence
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
_LEFT_MARGIN = 130
_TOP_MARGIN = 24
_IMAGE_WIDTH = _LEFT_MARGIN + _PLOT_WIDTH + 10
_FONT_SIZE = 11
_CHARACTER_WIDTH = 7

# The row of each GPU, by its host and index.
_Rows = dict[tuple[str, int], int]


class Bar(NamedTuple):
    """A job or a service on some GPUs of one host, for a stretch of time."""

    name: str
    kind: str  # This is "planned", "service", "running", "booked" or "maintenance".
    host: str
    gpus: Sequence[int]
    # The start and end are shares of the chart's width, from 0 to 1.
    start: float
    end: float

    def rows_in(self, rows: _Rows) -> list[int]:
        """Return the rows of the bar's GPUs, from the top. A GPU that the chart does not show is left out."""
        return sorted(rows[self.host, gpu] for gpu in self.gpus if (self.host, gpu) in rows)


class Chart(NamedTuple):
    """A day plan in the form in which it is drawn, as SVG or in the terminal."""

    hosts: Mapping[str, Sequence[int]]  # The indices of each host's GPUs.
    bars: Sequence[Bar]
    ticks: Sequence[tuple[float, str]]  # Each tick's position, as a share of the chart's width, and its label.

    @property
    def rows(self) -> _Rows:
        """The row of each GPU, by its host and index."""
        gpus = [(host, index) for host, indices in self.hosts.items() for index in indices]
        return {gpu: row for row, gpu in enumerate(gpus)}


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
    rows = chart.rows
    row_height = max(1.5, min(16, 900 / max(1, len(rows))))  # The rows share 900 pixels, within these bounds.
    image_height = _TOP_MARGIN + row_height * len(rows) + 6
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_IMAGE_WIDTH} {image_height:g}"',
        f'font-family="sans-serif" font-size="{_FONT_SIZE}">',
        '<title>The day plan</title><rect width="100%" height="100%" fill="#fff"/>',
    ]
    for bar in chart.bars:
        lines += _bar_elements(bar, rows, row_height)
    lines += _host_elements(chart, rows, row_height)
    lines += _tick_elements(chart)
    lines.append("</svg>")
    return "\n".join(lines) + "\n"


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


def _bar_elements(bar: Bar, rows: _Rows, row_height: float) -> Iterator[str]:
    """Yield a rectangle for each run of the bar's adjacent GPUs, with as much of the bar's name as fits."""
    x = _LEFT_MARGIN + _PLOT_WIDTH * bar.start
    width = _PLOT_WIDTH * (bar.end - bar.start)
    label = bar.name[: int(width / _CHARACTER_WIDTH)]
    style = f'fill="{_colour(bar)}" stroke="#fff" stroke-width="0.5"'
    for run in _adjacent_runs(bar.rows_in(rows)):
        y = _TOP_MARGIN + row_height * run[0]
        height = row_height * len(run)
        box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
        yield f"<rect {box} {style}><title>{escape(bar.name)}</title></rect>"
        if label and height >= _FONT_SIZE:
            yield f'<text x="{x + 2:.1f}" y="{y + height / 2 + 4:.1f}">{escape(label)}</text>'


def _host_elements(chart: Chart, rows: _Rows, row_height: float) -> Iterator[str]:
    """Yield a line above each host's rows, and the host's name if it fits."""
    for host, gpus in chart.hosts.items():
        if not gpus:
            continue
        y = _TOP_MARGIN + row_height * rows[host, gpus[0]]
        yield f'<path d="M0 {y:.1f}H{_IMAGE_WIDTH}" stroke="#555" stroke-width="0.5"/>'
        if row_height * len(gpus) >= _FONT_SIZE:
            yield f'<text x="2" y="{y + 10:.1f}">{escape(host[:20])}</text>'


def _tick_elements(chart: Chart) -> Iterator[str]:
    for position, label in chart.ticks:
        x = _LEFT_MARGIN + _PLOT_WIDTH * position
        yield f'<path d="M{x:.1f} 8V{_TOP_MARGIN}" stroke="#555"/><text x="{x + 3:.1f}" y="17">{label}</text>'
