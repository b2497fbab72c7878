"""The live hosts and scheduling settings as a fleet file, which `gpuslice replay` and `gpuslice up` read."""

from collections.abc import Collection

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.engine.model.config import DEFAULT_QUEUE, SchedulerConfig
from gpuslice_placer.views.grants import View
from gpuslice_shared.protocol.messages import GpuInfo, Inventory


def settings_of(engine: Engine) -> View:
    """Return the scheduling settings and the bookings. The address and files of Prometheus are not among them."""
    config = engine.config
    settings = config.model_dump(
        mode="json",
        include=set(SchedulerConfig.model_fields) - {"bookings"},
        exclude={"serving": {"prometheus"}},
        exclude_unset=True,
    )
    bookings = [
        _booking_entry(booking, engine.state.hosts, config.queues)
        for _, booking in sorted(engine.state.bookings.items())
    ]
    if any(bookings):
        settings["bookings"] = [entry for entry in bookings if entry]
    return settings


def _booking_entry(booking: Booking, hosts: Collection[str], queues: Collection[str]) -> View | None:
    """Return a booking's entry, with times in seconds since 1970. Return None if its hosts or its queue have gone."""
    remaining = [name for name in booking.hosts if name in hosts]
    if (booking.hosts and not remaining) or booking.queue not in (None, DEFAULT_QUEUE, *queues):
        return None
    entry = {
        "name": booking.name,
        "user": booking.user,
        "queue": booking.queue,
        "maintenance": booking.maintenance,
        "gpus": booking.gpus,
        "models": list(booking.models),
        "hosts": remaining,
        "from": f"{booking.starts_at:.3f}",
        "for": f"{booking.duration:.3f}s",
        "every": booking.every and f"{booking.every:.3f}s",
        "until": booking.until and f"{booking.until:.3f}",
        "time_zone": booking.time_zone,
        "note": booking.note,
    }
    return {key: value for key, value in entry.items() if value}


def host_entry(name: str, inventory: Inventory) -> View:
    """Return a host's entry. It leaves out the GPUs that are Slurm's, and those whose memory could not be read."""
    positions = [at for at, gpu in enumerate(inventory.gpus) if gpu.allocator == "placer" and gpu.usable_mib]
    gpus = [inventory.gpus[at] for at in positions]
    cards = [_card(gpu) for gpu in gpus]
    entry: View = {"name": name, "cpus": inventory.millicores / 1000, "memory": f"{inventory.memory_mib}MiB"}
    if inventory.labels:
        entry["labels"] = inventory.labels
    if inventory.cached_models:
        # A fleet file names models only by their Hugging Face ids.
        entry["cached_models"] = [model for model in inventory.cached_models if not model.startswith("/")]
    if not gpus:
        return entry | {"gpus": 0}
    if all(card == cards[0] for card in cards):
        entry |= {"gpu": cards[0], "gpus": len(cards)}
    else:
        entry["cards"] = cards
    if gpus[0].clique:
        entry["clique"] = gpus[0].clique
    links = [
        ["X" if row == column else inventory.links[row][column] or "SYS" for column in positions] for row in positions
    ]
    entry["topology"] = {"links": links, "numa": [-1 if gpu.numa is None else gpu.numa for gpu in gpus]}
    return entry


def _card(gpu: GpuInfo) -> View:
    card: View = {"model": gpu.model, "memory": f"{gpu.usable_mib}MiB"}
    if gpu.compute_capability:
        card["compute_capability"] = gpu.compute_capability
    if gpu.unified_memory:
        card["unified_memory"] = True
    if gpu.profiles and "mig" in gpu.modes:
        card["mig_profiles"] = [profile.model_dump(mode="json") for profile in gpu.profiles]
    return card
