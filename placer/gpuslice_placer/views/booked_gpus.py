"""Views of the GPUs that are booked now or soon."""

from gpuslice_placer.engine.cluster.host import Host
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.queues.booking_windows import Window
from gpuslice_placer.views.grants import View
from gpuslice_placer.writer.pacer import Steps
from gpuslice_shared.base.units import DAY


def windows_by_host(engine: Engine) -> Steps[dict[str, list[Window]]]:
    """Return, by host and in order, the windows that are under way, begin within a day, or already keep work out."""
    horizon = engine.now + max(DAY, engine.config.booking_lead)
    found: dict[str, list[Window]] = {}
    for window in engine.scheduler.booked.windows:
        if window.ends_at > engine.now and window.starts_at <= horizon:
            for name in window.gpus:
                found.setdefault(name, []).append(window)
        yield
    return found


def booked_now(windows: dict[str, list[Window]], now: float) -> Steps[set[str]]:
    """Return the UUIDs of the GPUs whose booking is under way, given the result of `windows_by_host`."""
    uuids: set[str] = set()
    for name, of_host in windows.items():
        uuids.update(*(window.gpus[name] for window in of_host if window.starts_at <= now))
        yield
    return uuids


def booked_gpus(host: Host, windows: list[Window]) -> list[View]:
    """Return the host's messages `BookedGpus`. Each GPU is only in the first of the windows that holds it."""
    views = []
    seen: set[str] = set()
    for window in windows:
        uuids = window.gpus[host.name] - seen
        seen |= uuids
        if indices := [gpu.info.index for gpu in host.gpus if gpu.uuid in uuids]:
            booking = window.booking
            view: View = {"host": host.name, "gpus": indices, "booking": booking.name}
            view |= {"user": booking.user, "queue": booking.queue, "maintenance": booking.maintenance}
            views.append(view | {"starts_at": window.starts_at, "ends_at": window.ends_at})
    return views
