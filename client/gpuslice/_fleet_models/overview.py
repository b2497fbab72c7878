"""The values for the whole fleet's present state, and for the dashboard's pages."""

from dataclasses import dataclass, field

from gpuslice._fleet_models.hosts import Holding, Host
from gpuslice._fleet_models.jobs import Explanation, Sweep
from gpuslice._fleet_models.queues import Queue
from gpuslice._fleet_models.schedule import BookedGpus, Booking, Plan, PlanHost
from gpuslice._fleet_models.services import Service, ServiceList
from gpuslice._grant_models import Grant, Reason


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Every host and every live grant, at one moment."""

    hosts: tuple[Host, ...]
    grants: tuple[Grant, ...]
    bookings: tuple[Booking, ...] = ()
    warnings: tuple[Reason, ...] = ()  # Why figures are old or unknown, or nothing can start.


@dataclass(frozen=True, kw_only=True)
class Change:
    """One event of `Client.watch`. Exactly one field besides the cursor is set."""

    cursor: str
    snapshot: Snapshot | None
    grant: Grant | None
    host: Host | None
    removed_host: str | None
    # These come only from `watch(services=True)`.
    service_snapshot: ServiceList | None = None
    service: Service | None = None
    removed_service: str | None = None


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """How many slots of some shape fit now, in all and on each host."""

    slots: int
    hosts: dict[str, int]
    reason: Reason | None
    warnings: tuple[Reason, ...] = ()  # Why figures are old or unknown, or nothing can start.


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Counts for the whole fleet. Memory is that of the hosts that are up."""

    hosts: int
    hosts_down: int
    simulated: bool
    gpus: dict[str, int]
    usable_mib: int
    granted_mib: int
    used_mib: int
    grants: int
    waiting: int
    largest_gpu_mib: int = 0
    freshness: dict[str, int] = field(default_factory=dict)  # The count of GPUs that are live, old or unknown.
    measured_mib: int | None = None  # The usable memory of the GPUs that `used_mib` covers.


@dataclass(frozen=True, kw_only=True)
class Holder:
    """A grant or Slurm job that has devices. Its holdings have the same name and user."""

    name: str
    user: str
    grant_id: str | None
    tags: dict[str, str]
    idle_seconds: int | None  # It is set once the holder has done no GPU work for ten minutes.


@dataclass(frozen=True, kw_only=True)
class WaitingSweep:
    """The waiting jobs of a sweep that match an overview's filter."""

    sweep: Sweep
    job: str  # The id of the job that stands for them in the overview's `waiting`.
    waiting: int
    since: float  # When the oldest was submitted.


@dataclass(frozen=True, kw_only=True)
class Overview:
    """One page of the dashboard. Only the fields of the part that was asked for are filled."""

    at: float
    totals: Totals
    matching: int
    offset: int
    hosts: tuple[Host, ...]
    holdings: tuple[Holding, ...]
    queues: tuple[Queue, ...]
    waiting: tuple[Grant, ...]
    services: tuple[Service, ...]
    plan: Plan | None
    holders: tuple[Holder, ...] = ()
    booked: tuple[BookedGpus, ...] = ()
    fitting: tuple[PlanHost, ...] = ()
    waiting_sweeps: tuple[WaitingSweep, ...] = ()
    warnings: tuple[Reason, ...] = ()  # Why figures are old or unknown, or nothing can start.
    month: str = ""  # The present month in the placer's time zone, such as 2027-01.


@dataclass(frozen=True, kw_only=True)
class Detail:
    """One grant, sweep or host. Only the fields of the kind that was asked for are filled."""

    at: float
    actions: tuple[str, ...]  # What suits its state, and the caller's rights allow.
    explanation: Explanation | None
    earlier_results: tuple[str, ...]
    sweep: Sweep | None
    host: Host | None
    draining: bool
    holdings: tuple[Holding, ...]
    grants: tuple[Grant, ...]
    holders: tuple[Holder, ...]
    booked: tuple[BookedGpus, ...]
