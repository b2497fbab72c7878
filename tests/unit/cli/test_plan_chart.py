"""The day plan in the terminal and as SVG: no bar covers another."""

import time
from itertools import combinations
from xml.etree import ElementTree

import click

from gpuslice import Plan, PlanHost
from gpuslice_cli.render.plan_chart import draw_chart, live_chart
from gpuslice_cli.render.plan_svg import Bar, Chart, svg

BARS = [
    Bar("course", "booked", "n", [0, 1], 0.25, 0.5),
    Bar("endless", "running", "n", [0], 0, 1),
    Bar("first", "planned", "n", [0], 0.5, 0.75),
    Bar("second", "planned", "n", [0], 0.5, 0.75),
    Bar("brief", "planned", "n", [1], 0.5, 0.5001),
    Bar("next", "planned", "n", [1], 0.5001, 0.75),
]


def lines_of(chart):
    lines = []
    draw_chart(chart, lines.append)
    return [click.unstyle(line) for line in lines[1:-1]]


def test_bars_that_share_a_gpu_or_a_column_get_a_row_each_in_the_terminal():
    assert lines_of(Chart({"n": [0, 1, 2]}, BARS, [])) == [
        "n 0 " + "=" * 72,
        "n 0 " + "." * 18 + "~" * 18 + "a" * 18 + "." * 18,
        "n 0 " + "." * 36 + "b" * 18 + "." * 18,
        "n 1 " + "." * 18 + "~" * 18 + "c" + "." * 35,
        "n 1 " + "." * 36 + "d" * 18 + "." * 18,
        "n 2 " + "." * 72,
    ]


def test_a_shared_gpu_counts_once_in_the_shade_of_a_large_fleet():
    def shaded(sharers):
        return lines_of(Chart({"n": range(72)}, [Bar("share", "running", "n", [0], 0, 1)] * sharers, []))

    assert shaded(5) == shaded(1) != shaded(0)


def test_no_rectangle_of_the_svg_covers_another():
    drawn = ElementTree.fromstring(svg(Chart({"n": [0, 1]}, BARS, []))).findall("{*}rect[@x]")
    assert {each.find("{*}title").text for each in drawn} == {bar.name for bar in BARS}
    boxes = [[float(each.get(key)) for key in ("x", "y", "width", "height")] for each in drawn]
    assert min(width for _, _, width, _ in boxes) >= 1
    for (x, y, width, height), (other_x, other_y, other_width, other_height) in combinations(boxes, 2):
        across = min(x + width, other_x + other_width) - max(x, other_x)
        down = min(y + height, other_y + other_height) - max(y, other_y)
        assert min(across, down) < 0.01


def test_the_hours_follow_the_clocks_across_daylight_saving(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Europe/Berlin")
        time.tzset()
        evening = time.mktime((2027, 3, 27, 21, 0, 0, 0, 0, -1))
        hosts = (PlanHost(name="n", gpus=(0,)),)
        chart = live_chart(Plan(planning=True, at=evening, hosts=hosts, blocks=(), left_out=(), shortfall=()))
    time.tzset()
    assert [label for _, label in chart.ticks[:4]] == ["21:00", "00:00", "04:00", "07:00"]
