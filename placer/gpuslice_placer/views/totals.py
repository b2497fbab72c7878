"""The fleet's totals, which head every page of the dashboard and of `top`.

Each open page asks for them every two seconds. So each host's part is kept until that host changes.
"""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.cluster.host import Gpu, Host
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.views import freshness
from gpuslice_placer.views.grants import View
from gpuslice_placer.writer.pacer import Steps, mapped

GPU_STATES = ("free", "in_use", "unhealthy", "closed", "slurm")


class HostTotals(NamedTuple):
    """One host's part of the totals. The first two fields have an entry for each GPU."""

    states: tuple[tuple[str, str], ...]  # The UUID, and one of `GPU_STATES`.
    freshness: tuple[freshness.Freshness, ...]
    largest_gpu_mib: int
    usable_mib: int
    granted_mib: int
    used_mib: int
    measured_mib: int


# Each host's last totals, with the inputs from which they were computed.
_cache: WeakKeyDictionary[Host, tuple[object, HostTotals]] = WeakKeyDictionary()


def gpu_state(gpu: Gpu) -> str:
    """Return which of `GPU_STATES` a GPU is in. It is `closed` if its host is down, or is idle and takes no work."""
    if gpu.problem or gpu.uuid in gpu.host.duplicate_gpus or gpu.uuid in gpu.host.backed_off:
        return "unhealthy" if gpu.host.up else "closed"
    if gpu.withheld:
        return "slurm"
    if not gpu.host.up:
        return "closed"
    if gpu.devices or gpu.outside_compute:
        return "in_use"
    return "closed" if gpu.cordoned or filters.check_schedulable(gpu.host) else "free"


def totals(state: State, booked: Container[str] = ()) -> Steps[View]:
    """Return the message `Totals`. Memory counts only on hosts that are up.

    A GPU whose UUID is in `booked` counts as `booked` instead of `free`, since most users cannot have it.
    """
    pending = sum(state.pending_by_user.values())
    hosts = list(state.hosts.values())
    view: View = {
        "hosts": len(hosts),
        "hosts_down": sum(not host.up for host in hosts),
        "simulated": any(host.inventory.simulated for host in hosts),
        "grants": len(state.grants) - pending,
        "waiting": pending + state.awaiting_resume,
    }
    parts = yield from mapped(host_totals, hosts)
    states = (each for part in parts for each in part.states)
    view["gpus"] = Counter(["booked" if name == "free" and uuid in booked else name for uuid, name in states])
    yield
    view["freshness"] = Counter([each for part in parts for each in part.freshness])
    yield
    return view | {
        "largest_gpu_mib": max((part.largest_gpu_mib for part in parts), default=0),
        "usable_mib": sum(part.usable_mib for part in parts),
        "granted_mib": sum(part.granted_mib for part in parts),
        "used_mib": sum(part.used_mib for part in parts),
        "measured_mib": sum(part.measured_mib for part in parts),
    }


def host_totals(host: Host) -> HostTotals:
    """Return the host's part of the totals, which is computed only if the host has changed."""
    # A change to the host's record makes a new `Host`, and one to its slots raises `version`. Whatever else the totals
    # read must be listed here. The reference to the report is weak, so that an old one does not stay in memory.
    report = ref(host.report) if host.report else None
    inputs = host.version, report, host.up, host.overdue, *host.backed_off, *host.duplicate_gpus
    cached = _cache.get(host)
    if cached is None or cached[0] != inputs:
        cached = _cache[host] = inputs, _compute(host)
    return cached[1]


def _compute(host: Host) -> HostTotals:
    freshnesses = tuple(map(freshness.of_gpu, host.gpus))
    usable = granted = used = measured = 0
    for gpu, age in zip(host.gpus, freshnesses, strict=True):
        if age != "unknown" and gpu.status and gpu.status.used_mib is not None:
            used += gpu.status.used_mib
            measured += gpu.usable_mib
    if host.up:
        slurm_jobs = host.report.slurm_jobs if host.report else ()
        usable = sum(gpu.usable_mib for gpu in host.gpus)
        granted = sum(gpu.granted_mib for gpu in host.gpus)
        granted += sum(device.memory_mib for job in slurm_jobs for device in job.devices)
    largest = max((gpu.usable_mib for gpu in host.gpus), default=0)
    states = tuple((gpu.uuid, gpu_state(gpu)) for gpu in host.gpus)
    return HostTotals(states, freshnesses, largest, usable, granted, used, measured)
