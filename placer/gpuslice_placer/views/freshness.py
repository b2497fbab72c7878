"""How far the measured figures of a host, a GPU or a grant can be trusted.

| Freshness | When                                               | What answers hold     |
|-----------|----------------------------------------------------|-----------------------|
| live      | The host reports on time.                          | The last figures      |
| old       | Its report is overdue, or the broker is silent.    | The last figures      |
| unknown   | The host is down, or its agent cannot read the GPU | No figures of its use |
"""

from collections.abc import Iterator
from typing import Literal

from gpuslice_placer.engine.cluster.host import Gpu, Host
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.records import Grant

Freshness = Literal["live", "old", "unknown"]
FRESHNESSES: tuple[Freshness, ...] = ("live", "old", "unknown")
_HIDDEN_PROCESS_MIB = 1024  # More memory than this in no listed process means that the driver hides some.


def of_host(host: Host) -> Freshness:
    """Return the freshness of the host's last report."""
    if not host.up:
        return "unknown"
    return "old" if host.overdue else "live"


def of_gpu(gpu: Gpu) -> Freshness:
    """Return the freshness of the GPU's measured use."""
    return "unknown" if is_unread(gpu) else of_host(gpu.host)


def of_holding(gpu: Gpu, slot_id: str, listed_mib: int) -> Freshness:
    """Return the freshness of a slot's use of a GPU. It is also unknown where the driver does not tell who uses what.

    `listed_mib` is the memory of the slot's listed processes.
    """
    if not listed_mib and (status := gpu.status):
        is_unsized = any(each.slot == slot_id and each.memory_mib is None for each in status.processes)
        unlisted_mib = (status.used_mib or 0) - sum(each.memory_mib or 0 for each in status.processes)
        if is_unsized or unlisted_mib > _HIDDEN_PROCESS_MIB:
            return "unknown"
    return of_gpu(gpu)


def is_unread(gpu: Gpu) -> bool:
    """Whether the host's last report had no present figures of the GPU."""
    status = gpu.status
    if status is None or status.stale:
        return True
    # An agent of release 0.3.0 shows this only by a problem without any figure.
    return status.problem is not None and status.used_mib is None and status.utilization is None


def last_read_at(gpu: Gpu) -> float | None:
    """Return when the GPU's figures were last read, on the placer's clock, or None if that is not known."""
    host = gpu.host
    if not is_unread(gpu):
        return host.reported_at
    read_at = gpu.status.last_read_at if gpu.status else None
    uptime = host.report.uptime if host.report else None
    if read_at is None or uptime is None or host.reported_at is None:
        return None
    return host.reported_at - (uptime - read_at)


def gpus_of(state: State, grant: Grant) -> Iterator[Gpu]:
    """Yield the GPUs that the grant holds now."""
    for slot in grant.slots:
        if slot.holds_resources and (host := state.hosts.get(slot.host)):
            yield from (host.by_uuid[device.gpu] for device in slot.devices if device.gpu in host.by_uuid)


def of_grant(state: State, grant: Grant) -> Freshness | None:
    """Return the freshness of the least fresh GPU that the grant holds, or None if it holds none."""
    return max(map(of_gpu, gpus_of(state, grant)), key=FRESHNESSES.index, default=None)
