"""The `report` command: what was granted, what of it was wasted, and who takes more than their share of a GPU."""

import math
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from datetime import datetime

import click

from gpuslice._models import Holding, Report, Usage, Waste, WastefulGrant
from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.render.fleet import draw_table
from gpuslice_cli.render.tables import NOBODY_NOISY, noisy_table
from gpuslice_cli.render.text import print_json
from gpuslice_shared.base import report_csv
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.units import format_duration, format_size, parse_duration

_MAX_WASTE_ROWS = 50


def parse_time(_context: object, _parameter: object, text: str | None) -> float | None:
    """A click callback that turns an age such as 7d, or a local date and time, into a Unix time."""
    if text is None:
        return None
    with suppress(BadInput):
        return max(0, time.time() - parse_duration(text, most=math.inf))
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{text!r} is neither a date, such as 2026-01-31, nor an age, such as 7d") from None


@click.command()
@click.option(
    "--since", callback=parse_time, metavar="WHEN", help="A local date or time, or an age such as 7d.  [default: all]"
)
@click.option("--until", callback=parse_time, metavar="WHEN", help="[default: now]")
@click.option("--month", metavar="YYYY-MM", help="A calendar month, in the placer's time zone.")
@click.option("--queue", metavar="NAME", help="Only this queue and those below it.")
@click.option(
    "--by",
    multiple=True,
    callback=options.items,
    metavar="KEY,...",
    help="Of queue, user, name, service and model.  [default: queue,user]",
)
@click.option("--waste", is_flag=True, help="Name idle and oversized grants, and what would do.  [default period: 7d]")
@click.option("--noisy", is_flag=True, help="Name who takes more of a shared GPU than their share, now.")
@click.option("--events", is_flag=True, help="Print the history as events for `gpuslice replay`.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@options.as_json
def report(
    since: float | None,
    until: float | None,
    month: str | None,
    queue: str | None,
    by: list[str] | None,
    waste: bool,
    noisy: bool,
    events: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Report GPU-hours, cost, waits and preemptions by queue and user; or what is wasted."""
    if events:
        if any([month, queue, by, waste, noisy, as_csv, as_json]):
            raise BadInput("--events prints JSON Lines, and goes only with --since and --until")
        with Client() as client:
            click.echo("\n".join(client.export_events(since=since, until=until).events))
        return
    if as_csv and as_json:
        raise BadInput("give --csv or --json, not both")
    if sum([bool(by), waste, noisy]) > 1:
        raise BadInput("give one of --by, --waste and --noisy")
    if waste or noisy:
        if month is not None or queue is not None:
            raise BadInput("--month and --queue do not go with --waste or --noisy")
        with Client() as client:
            waste_report = client.waste(since=since, until=until)
        if noisy:
            _print_noisy(waste_report.noisy, as_csv=as_csv, as_json=as_json)
        else:
            _print_waste(waste_report, as_csv=as_csv, as_json=as_json)
        return
    keys = report_csv.usage_keys(by)
    with Client() as client:
        usage_report = client.report(since=since, until=until, by=keys, queue=queue, month=month)
    if month is not None and not (as_csv or as_json):
        click.echo(f"The month {month.strip()} in the placer's time zone, {usage_report.time_zone}")
    elif not (as_csv or as_json):
        click.echo(_describe_period(usage_report))
    _print_usage(usage_report, keys, as_csv=as_csv, as_json=as_json)


def _describe_period(period: Report | Waste) -> str:
    since = datetime.fromtimestamp(period.since)
    until = datetime.fromtimestamp(period.until)
    return f"From {since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M}"


def _print_usage(usage: Report, keys: list[str], *, as_csv: bool, as_json: bool) -> None:
    """Print the usage report. `keys` are the columns that its rows are grouped by."""
    if as_json:
        print_json(usage)
        return
    if as_csv:
        _print_csv(report_csv.usage_columns(keys), map(asdict, usage.rows))
        return
    headers = [key.title() for key in keys] + ["GPU-hours"]
    if usage.total.unused_booked_gpu_hours:
        headers.append("Booked, unused")
    if usage.unpriced_models:
        headers.append("No price")
    if usage.total.cost is not None:
        headers.append("Cost")
    headers += ["Starts", "Wait p50", "p90", "p99", "Completed", "Expired", "Preempted", "GPU-hours lost"]
    rows = [[getattr(row, key) for key in keys] + _bill_cells(row, usage) + _usage_cells(row) for row in usage.rows]
    blank_keys = [""] * (len(keys) - 1)
    rows.append(["Total", *blank_keys, *_bill_cells(usage.total, usage), *_usage_cells(usage.total)])
    draw_table(headers, rows)
    if usage.total.outside_gpu_hours:
        click.echo(f"{usage.total.outside_gpu_hours:,.2f} of the GPU-hours were used outside any slot.")
    if usage.unpriced_models:
        click.echo(
            f"{usage.total.unpriced_gpu_hours:,.2f} of the GPU-hours had no price at the time, and are not in the "
            f"cost: {', '.join(usage.unpriced_models)}."
        )


def _bill_cells(row: Usage, report: Report) -> list[str]:
    """Return a row's hours and cost. A column that says nothing in the whole report is left out."""
    figures = [row.gpu_hours]
    if report.total.unused_booked_gpu_hours:
        figures.append(row.unused_booked_gpu_hours)
    if report.unpriced_models:
        figures.append(row.unpriced_gpu_hours)
    if row.cost is not None:
        figures.append(row.cost)
    return [f"{figure:,.2f}" for figure in figures]


def _usage_cells(row: Usage) -> list[str]:
    def wait(seconds: float | None) -> str:
        return "-" if seconds is None else format_duration(round(seconds))

    return [
        f"{row.starts:,}",
        wait(row.wait_p50_seconds),
        wait(row.wait_p90_seconds),
        wait(row.wait_p99_seconds),
        f"{row.completions:,}",
        f"{row.expirations:,}",
        f"{row.preemptions:,}",
        f"{row.lost_gpu_hours:,.2f}",
    ]


def _print_waste(waste: Waste, *, as_csv: bool, as_json: bool) -> None:
    """Print the grants that were idle, or much larger than they needed."""
    if as_json:
        print_json(waste)
        return
    if as_csv:
        _print_csv(report_csv.WASTE_COLUMNS, (report_csv.waste_row(asdict(grant)) for grant in waste.grants))
        return
    click.echo(_describe_period(waste))
    if not waste.grants:
        click.echo("No grant that was measured is idle, or much larger than it needs.")
        return
    headers = ("Grant", "User", "Queue", "State", "Holds", "Peak", "Mean", "SMs", "GPU-hours wasted", "What would do")
    draw_table(headers, [_waste_row(grant) for grant in waste.grants[:_MAX_WASTE_ROWS]])
    total = f"{sum(grant.wasted_gpu_hours for grant in waste.grants):,.2f} GPU-hours were wasted."
    if len(waste.grants) > _MAX_WASTE_ROWS:
        total += f" --csv lists all {len(waste.grants):,}."
    click.echo(total)


def _waste_row(grant: WastefulGrant) -> tuple[str, ...]:
    holds = format_size(grant.memory_mib)
    if grant.devices > 1:
        holds = f"{grant.devices} x {holds}"
    return (
        grant.name,
        grant.user,
        grant.queue,
        grant.state,
        holds,
        format_size(grant.use.peak_mib),
        format_size(grant.use.mean_mib),
        "-" if grant.use.mean_utilization is None else f"{grant.use.mean_utilization}%",
        f"{grant.wasted_gpu_hours:,.2f}",
        grant.advice,
    )


def _print_noisy(noisy: Sequence[Holding], *, as_csv: bool, as_json: bool) -> None:
    """Print the noisy neighbours: the grants that now take more than their share of a shared GPU."""
    if as_json:
        print_json({"noisy": noisy})
    elif as_csv:
        _print_csv([field.name for field in fields(Holding)], map(asdict, noisy))
    elif noisy:
        draw_table(*noisy_table(noisy))
    else:
        click.echo(NOBODY_NOISY)


def _print_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    sys.stdout.write(report_csv.header(columns))
    sys.stdout.writelines(report_csv.line(columns, row) for row in rows)
