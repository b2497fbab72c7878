"""The views of `gpuslice top`. Each turns one page of the placer's overview into things that rich can draw.

Users' text is always wrapped in `Text`, since rich would read a plain string such as "[red]" as markup.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from rich.console import RenderableType
from rich.text import Text

from gpuslice._models import Gpu, Grant, Holding, Overview, Totals, WaitingSweep
from gpuslice_cli.render.fleet import COLOURS, cells_of_span, describe_mode, host_heading, host_problems, make_table
from gpuslice_cli.render.freshness import UNKNOWN, freshness_of
from gpuslice_cli.render.plan_chart import draw_chart, live_chart, live_notes
from gpuslice_cli.render.reflow import Phrases, TableOrCards
from gpuslice_cli.render.tables import NOBODY_NOISY, noisy_table, queue_table, service_row
from gpuslice_cli.render.top_notes import describe_room, describe_tags, host_notes
from gpuslice_shared.base.units import counted, format_duration

Renderables = Iterator[RenderableType]

_BAR_WIDTH = 28  # That of the fleet's largest GPU.
_MIN_BAR_WIDTH = 4
# These characters fill the parts of a GPU's bar.
_FREE = "."
_USED = "#"
_GRANTED = "="
_UNMANAGED = "!"
_UNKNOWN = "?"


def summary(totals: Totals) -> Text:
    """Return the line at the top of every view, with the whole fleet's totals."""
    free_gpus = totals.gpus.get("free", 0)
    unhealthy_gpus = totals.gpus.get("unhealthy", 0)

    line = Text()
    line.append(counted(totals.hosts, "simulated host" if totals.simulated else "host"))
    line.append(f", {free_gpus:,} of {counted(sum(totals.gpus.values()), 'GPU')} free")
    if booked_gpus := totals.gpus.get("booked"):
        line.append(f", {booked_gpus:,} booked")
    if totals.hosts_down:
        line.append(f", {totals.hosts_down:,} down", "red")
    if unhealthy_gpus:
        line.append(f", {unhealthy_gpus:,} unhealthy", "red")
    if old_gpus := totals.freshness.get("old"):
        line.append(f", {old_gpus:,} with old figures", "yellow")
    line.append(f"; {_describe_memory(totals)}")
    line.append(f"; {counted(totals.grants, 'grant')}, {totals.waiting:,} waiting")
    return line


def _describe_memory(totals: Totals) -> str:
    """Return the shares of memory that are granted and used. Only GPUs that are measured count for the second."""
    if not totals.usable_mib:
        return "memory unknown"
    # A placer of release 0.3.0 does not say what it has measured.
    measured_mib = totals.usable_mib if totals.measured_mib is None else totals.measured_mib
    used = f"{totals.used_mib / measured_mib:.0%} used" if measured_mib else "use unknown"
    return f"memory {totals.granted_mib / totals.usable_mib:.0%} granted, {used}"


def warning_lines(page: Overview) -> list[Text]:
    """Return a line for each of the placer's warnings, which stand below the summary in every view."""
    return [Text(f"Warning: {warning.message}", "bold red") for warning in page.warnings]


def _with_colours(holdings: Sequence[Holding]) -> Iterator[tuple[Holding, str]]:
    """Yield each of a GPU's holdings with the colour of its part of the bar. A noisy neighbour is red."""
    for holding, colour in zip(holdings, cycle(COLOURS)):
        yield holding, "red" if holding.noisy else colour


def _bar(gpu: Gpu, holdings: Sequence[Holding], largest_mib: int) -> Text:
    """Return a GPU's bar, which shows how much of each holding's memory is really used.

    A MIG instance lies at its own slices. Other holdings, and memory that no slot covers, are stacked from the left.
    """
    scale = gpu.usable_mib / largest_mib if gpu.usable_mib and largest_mib else 1
    bar_width = max(_MIN_BAR_WIDTH, round(scale * _BAR_WIDTH))
    cells = [(_UNKNOWN if gpu.freshness == UNKNOWN else _FREE, "dim")] * bar_width
    total_slices = max((profile.slices for profile in gpu.mig_profiles), default=0)
    usable_mib = gpu.usable_mib or 1
    stacked = 0.0
    for holding, colour in _with_colours(holdings):
        if total_slices and holding.mig_start is not None and holding.mig_slices:
            start = holding.mig_start / total_slices
            length = holding.mig_slices / total_slices
        else:
            start = stacked
            length = holding.memory_mib / usable_mib
        stacked += length
        first, width = cells_of_span(start, length, bar_width)
        used_share = holding.used_mib / max(1, holding.memory_mib)
        used_cells = min(width, round(used_share * width))
        if used_share > 0:  # Any use at all is shown.
            used_cells = max(1, used_cells)
        cells[first : first + width] = [(_USED, colour)] * used_cells + [(_GRANTED, colour)] * (width - used_cells)
    if gpu.outside_mib and not gpu.mig_enabled:
        first, width = cells_of_span(stacked, gpu.outside_mib / usable_mib, bar_width)
        cells[first : first + width] = [(_UNMANAGED, "red")] * width
    return Text.assemble(*cells, " " * (_BAR_WIDTH - bar_width), no_wrap=True)


def _gpu_line(gpu: Gpu, holdings: Sequence[Holding], largest_mib: int, freshness: str) -> Phrases:
    """Return a GPU's index, room, mode, bar and utilisation, and then each holder's used and granted GiB."""
    utilization = "" if gpu.utilization is None else f"{gpu.utilization}%"
    if freshness == UNKNOWN:
        utilization = _UNKNOWN
    phrases = [
        Text(f"{gpu.index:>3} {describe_room(gpu):>19}  {describe_mode(gpu):<9}"),
        Text.assemble(_bar(gpu, holdings, largest_mib), f" {utilization:>4}"),
    ]
    if freshness == "old":
        phrases.append(Text("(old)"))
    for holding, colour in _with_colours(holdings):
        used = _UNKNOWN if UNKNOWN in (freshness, holding.freshness) else f"{holding.used_mib / 1024:.0f}"
        phrases.append(Text(f"{holding.name} ({holding.user}) {used}/{holding.memory_mib / 1024:.0f}", colour))
    if freshness != "live":
        for phrase in phrases:
            phrase.stylize("dim")
    return Phrases(phrases, indent=4)


def _gpus_view(page: Overview) -> Renderables:
    for host in page.hosts:
        yield host_heading(host)
        for gpu in host.gpus:
            holdings = [each for each in page.holdings if each.host == host.name and each.gpu == gpu.index]
            yield _gpu_line(gpu, holdings, page.totals.largest_gpu_mib, freshness_of(host, gpu))
        yield from host_problems(host)
        yield from host_notes(page, host)
    yield Text(
        "# used, = granted, ! outside any slot, ? unknown; bars are to scale; then the SMs, and used/granted GiB", "dim"
    )


def _links_view(page: Overview) -> Renderables:
    """Yield each host's matrix of links between GPUs, like that of `nvidia-smi topo -m`."""
    for host in page.hosts:
        yield host_heading(host)
        indices = [str(gpu.index) for gpu in host.gpus]
        rows = [(str(gpu.index), *gpu.links, "-" if gpu.numa is None else str(gpu.numa)) for gpu in host.gpus]
        yield make_table(("GPU", *indices, "NUMA"), rows)


def _queues_view(page: Overview) -> Renderables:
    yield TableOrCards(*queue_table(page.queues))


def _waiting_view(page: Overview) -> Renderables:
    sweeps = {folded.job: folded for folded in page.waiting_sweeps}
    rows = [_waiting_row(grant, sweeps.get(grant.id), page.at) for grant in page.waiting]
    yield TableOrCards(("Request", "User", "Queue", "Place", "Waited", "Starts", "Why"), rows)


def _waiting_row(grant: Grant, folded: WaitingSweep | None, now: float) -> tuple[str, ...]:
    """Return the row of a waiter, or of the sweep whose next job it is."""
    name, since, why = grant.name, grant.created_at, grant.reason.message if grant.reason else ""
    if folded:
        name = f"{folded.sweep.name} (sweep: {folded.waiting:,} of {counted(folded.sweep.jobs, 'job')})"
        since, why = folded.since, f"{grant.name}: {why}"
    request = "\n".join([name, *describe_tags(grant.tags)])
    place = f"{grant.place_in_line:,}" if grant.place_in_line else "-"
    starts = "unknown"
    if grant.expected_start:
        starts = f"in {format_duration(max(0, round(grant.expected_start - now)))}"
    return request, grant.user, grant.queue, place, format_duration(max(0, round(now - since))), starts, why


def _services_view(page: Overview) -> Renderables:
    yield TableOrCards(("Service", "User", "State", "Ready", "Why"), [service_row(each) for each in page.services])


def _plan_view(page: Overview) -> Renderables:
    assert page.plan
    lines: list[str] = []
    letters = draw_chart(live_chart(page.plan), lines.append)
    for line in lines:
        yield Text.from_ansi(line, no_wrap=True)
    for note in live_notes(page.plan, letters):
        yield Text(note)


def _noisy_view(page: Overview) -> Renderables:
    yield TableOrCards(*noisy_table(page.holdings))


class View(NamedTuple):
    """One of the screens of `top`."""

    part: str  # The part of the overview to ask the placer for.
    render: Callable[[Overview], Renderables]
    empty_message: str  # What is shown if that part has no items.


_NO_HOSTS = "No host has joined yet."
# The number keys choose among the views in this order.
VIEWS = {
    "gpus": View("hosts", _gpus_view, _NO_HOSTS),
    "links": View("hosts", _links_view, _NO_HOSTS),
    "queues": View("queues", _queues_view, "There are no queues."),
    "waiting": View("waiting", _waiting_view, "No request waits."),
    "services": View("services", _services_view, "There are no services."),
    "plan": View("plan", _plan_view, _NO_HOSTS),
    "noisy": View("noisy", _noisy_view, NOBODY_NOISY),
}
