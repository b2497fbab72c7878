"""What `top` says beside and below a host's bars: free memory, where a size fits, bookings, idle grants and tags."""

from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from gpuslice._models import BookedGpus, Gpu, Host, Overview
from gpuslice_cli.render.freshness import UNKNOWN
from gpuslice_cli.render.text import local_time
from gpuslice_shared.base.units import format_duration


def describe_room(gpu: Gpu) -> str:
    """Return the GPU's free memory and its size, as in "27 of 79 GiB free". Both are rounded down."""
    if gpu.usable_mib is None:
        return "size unknown"
    free = "?" if gpu.free_mib is None or gpu.freshness == UNKNOWN else gpu.free_mib // 1024
    return f"{free} of {gpu.usable_mib // 1024} GiB free"


def describe_tags(tags: Mapping[str, str]) -> list[str]:
    """Return each tag as KEY=VALUE, which is how the filter finds it."""
    return [f"{key}={value}" for key, value in tags.items()]


def host_notes(page: Overview, host: Host) -> Iterator[Text]:
    """Yield a line for where the size fits on the host, for each booking, and for each idle or tagged holder."""
    for fitting in page.fitting:
        if fitting.name == host.name and fitting.gpus:
            yield Text(f"  It fits on {_name_gpus(fitting.gpus)}", "green")
    for booked in page.booked:
        if booked.host == host.name:
            yield Text(f"  {_name_gpus(booked.gpus)}: {_describe_booking(booked, page.at)}", "yellow")
    present = {(holding.name, holding.user) for holding in page.holdings if holding.host == host.name}
    for holder in page.holders:
        if (holder.name, holder.user) in present and (holder.idle_seconds or holder.tags):
            idle = f" idle for {format_duration(holder.idle_seconds)}" if holder.idle_seconds else ""
            tags = "".join(f" {tag}" for tag in describe_tags(holder.tags))
            yield Text.assemble(f"  {holder.name} ({holder.user}):", (idle, "yellow"), (tags, "dim"))


def _name_gpus(indices: Sequence[int]) -> str:
    return f"{'GPU' if len(indices) == 1 else 'GPUs'} {', '.join(map(str, indices))}"


def _describe_booking(booked: BookedGpus, now: float) -> str:
    owner = "maintenance" if booked.maintenance else booked.user or f"the queue {booked.queue}"
    start = f" from {local_time(booked.starts_at)}" if booked.starts_at > now else ""
    return f"booked for {owner} ({booked.booking}){start} until {local_time(booked.ends_at)}"
