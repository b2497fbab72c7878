"""The values for reports of usage and waste, and for time series."""

from dataclasses import dataclass

from gpuslice._fleet_models.hosts import Holding
from gpuslice._grant_models import MeasuredUse


@dataclass(frozen=True, kw_only=True)
class Usage:
    """One row of a report: the GPU hours, waits and outcomes of a queue, a user or a grant."""

    queue: str | None
    user: str | None
    gpu_hours: float
    starts: int
    wait_p50_seconds: float | None
    wait_p90_seconds: float | None
    wait_p99_seconds: float | None
    completions: int
    expirations: int
    preemptions: int
    lost_gpu_hours: float
    outside_gpu_hours: float = 0.0
    name: str | None = None
    model: str | None = None
    cost: float | None = None
    unpriced_gpu_hours: float = 0.0
    unused_booked_gpu_hours: float = 0.0
    service: str | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """The usage of the fleet in a period."""

    since: float
    until: float
    rows: tuple[Usage, ...]
    total: Usage
    unpriced_models: tuple[str, ...] = ()
    time_zone: str = ""


@dataclass(frozen=True, kw_only=True)
class EventExport:
    """The history of a period as a replay's input, and the facts to compare a replay with."""

    events: tuple[str, ...]  # The lines of an events file.
    actual: Report  # The real usage of the exported work, by queue.
    actual_starts: dict[str, float]  # By name, when each request really first started, if in the period.
    estimated: int  # The number of requests whose running time is a guess, since they never finished.


@dataclass(frozen=True, kw_only=True)
class WastefulGrant:
    """A grant that is idle or uses much less than it holds, with a smaller size to ask for."""

    id: str
    name: str
    user: str
    queue: str
    state: str
    devices: int
    memory_mib: int
    use: MeasuredUse
    idle: bool
    wasted_gpu_hours: float
    suggested_memory_mib: int | None
    suggested_mig_profile: str | None
    suggested_gpus: int | None
    advice: str
    suggested_max_memory_mib: int | None = None


@dataclass(frozen=True, kw_only=True)
class Waste:
    """The wasteful grants of a period, and the devices that now take more than their share of a GPU."""

    since: float
    until: float
    grants: tuple[WastefulGrant, ...]
    noisy: tuple[Holding, ...]


@dataclass(frozen=True, kw_only=True)
class GrantPoint:
    """A grant's memory and activity during one step of its history."""

    at: float
    granted_mib: float | None = None
    used_mib: float | None = None
    peak_used_mib: float | None = None
    utilization: float | None = None
    peak_utilization: float | None = None


@dataclass(frozen=True, kw_only=True)
class GrantHistory:
    """A grant's use over its life."""

    id: str
    step_seconds: float
    points: tuple[GrantPoint, ...]


@dataclass(frozen=True, kw_only=True)
class FleetPoint:
    """The fleet's use during one step of its history."""

    at: float
    hosts_down: float | None = None
    gpus: float | None = None
    granted_gpus: float | None = None
    peak_granted_gpus: float | None = None
    utilization: float | None = None
    peak_utilization: float | None = None
    usable_mib: float | None = None
    granted_mib: float | None = None
    used_mib: float | None = None
    peak_used_mib: float | None = None


@dataclass(frozen=True, kw_only=True)
class WaitPoint:
    """A queue's waits during one step of its history."""

    at: float
    waiting: float | None = None
    peak_waiting: float | None = None
    mean_wait_seconds: float | None = None
    longest_wait_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class FleetHistory:
    """The fleet's use and a queue's waits over a day, a week or a month."""

    span: str
    step_seconds: float
    use: tuple[FleetPoint, ...]
    queue: str
    waits: tuple[WaitPoint, ...]
    queues: tuple[str, ...]
