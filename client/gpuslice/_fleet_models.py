"""The values for hosts, queues, services, plans and reports. Import them from `_models`, which loads them on demand."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import Any, Literal, TypedDict

from gpuslice._grant_models import Device, Grant, Isolation, MeasuredUse, Reason


@dataclass(frozen=True, kw_only=True)
class MigProfile:
    """A size of MIG instance that a GPU can make, such as 3g.40gb."""

    name: str
    memory_mib: int
    sms: int
    max_count: int
    slices: int
    starts: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class MigInstance:
    """A MIG instance that exists on a GPU."""

    uuid: str | None
    profile: str
    start: int | None
    slices: int | None
    memory_mib: int
    fixed: bool  # The agent found it there, and never destroys it.
    problem: str | None = None
    cap_minors: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Process:
    """A process that the driver lists on a GPU."""

    pid: int
    user: str | None
    kind: str
    memory_mib: int | None
    slot: str | None
    exempt: bool = False


@dataclass(frozen=True, kw_only=True)
class Loan:
    """The loan of a GPU to the placer by the Slurm job that holds it."""

    job: str
    user: str
    seconds_left: float | None
    returning: bool


@dataclass(frozen=True, kw_only=True)
class SlurmJob:
    """A job that Slurm runs on a host's GPUs."""

    id: str
    user: str
    slot: str
    devices: tuple[Device, ...]


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A physical GPU: what it is, what is granted of it, and what is measured on it."""

    index: int
    uuid: str
    usable_mib: int | None
    free_mib: int | None
    model: str
    mode: Isolation | None
    modes: tuple[Isolation, ...]
    pinned: bool
    slice_length: str | None
    used_mib: int | None
    outside_mib: int  # Memory in use that no grant covers.
    utilization: int | None
    mig_enabled: bool | None
    mig_profiles: tuple[MigProfile, ...]
    mig_instances: tuple[MigInstance, ...]
    processes: tuple[Process, ...]
    minor: int | None
    compute_capability: str | None
    numa: int | None
    clique: str | None
    links: tuple[str, ...]
    problem: str | None
    pci_id: str | None = None
    allocator: str = "placer"
    loan: Loan | None = None
    may_reset: bool = False
    unified_memory: bool = False
    pci_subsystem_id: str | None = None
    cordoned: bool = False  # This GPU takes no new work, whether or not its host is cordoned.
    note: str | None = None  # Why this GPU is cordoned.
    freshness: str | None = None  # One of live, old or unknown. A placer of release 0.3.0 gives None.
    last_read_at: float | None = None  # Given unless it is live.


@dataclass(frozen=True, kw_only=True)
class Host:
    """A machine that runs an agent, with its GPUs."""

    name: str
    state: Literal["up", "down"]
    gpus: tuple[Gpu, ...]
    cordoned: bool
    simulated: bool
    labels: dict[str, str]
    cpus: float
    free_cpus: float
    memory_mib: int
    free_memory_mib: int
    driver_version: str | None
    problems: tuple[str, ...]
    agent_version: str | None = None
    cached_models: tuple[str, ...] = ()
    slurm_jobs: tuple[SlurmJob, ...] = ()
    slurm_node: str | None = None
    note: str | None = None  # Why the host is cordoned.
    drain_by: float | None = None  # When its drain will be forced.
    freshness: str | None = None  # One of live, old or unknown. A placer of release 0.3.0 gives None.
    last_heard_at: float | None = None  # Given unless it is live.


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Every host and every live grant, at one moment."""

    hosts: tuple[Host, ...]
    grants: tuple[Grant, ...]
    bookings: "tuple[Booking, ...]" = ()
    warnings: tuple[Reason, ...] = ()  # Why figures are old or unknown, or nothing can start.


@dataclass(frozen=True, kw_only=True)
class Change:
    """One event of `Client.watch`. Exactly one field besides the cursor is set."""

    cursor: str
    snapshot: Snapshot | None
    grant: Grant | None
    host: Host | None
    removed_host: str | None


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """How many slots of some shape fit now, in all and on each host."""

    slots: int
    hosts: dict[str, int]
    reason: Reason | None
    warnings: tuple[Reason, ...] = ()  # Why figures are old or unknown, or nothing can start.


@dataclass(frozen=True, kw_only=True)
class Filter:
    """One rule that ruled GPUs out for a request, and how many it removed."""

    why: str
    gpus: int


@dataclass(frozen=True, kw_only=True)
class Score:
    """One of the scores by which a host was chosen for a service's replica."""

    member: int
    name: str
    value: float
    weight: float


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Why a grant waits, was refused, or was placed where it is."""

    grant: Grant
    summary: str
    filters: tuple[Filter, ...]
    nearest: str | None
    help: str | None
    scores: tuple[Score, ...] = ()


@dataclass(frozen=True, kw_only=True)
class QueueModel:
    """A queue's quota and usage of one GPU model, in GPUs."""

    model: str
    quota: float
    limit: float | None
    used: float


@dataclass(frozen=True, kw_only=True)
class QueueUser:
    """One user's usage and pending requests within a queue."""

    name: str
    used: float
    waiting: int
    waiting_gpus: float


@dataclass(frozen=True, kw_only=True)
class Queue:
    """A team's entitlement and its usage. Amounts are in GPUs, and include the queue's children."""

    name: str
    parent: str | None
    quota: float | None
    limit: float | None
    weight: float
    priority: int
    fair_share: float
    used: float
    borrowed: float
    waiting: int
    waiting_gpus: float
    pool: dict[str, str]
    models: tuple[QueueModel, ...]
    users: tuple[QueueUser, ...]


@dataclass(frozen=True, kw_only=True)
class QueueList:
    """All the queues, each parent before its children."""

    queues: tuple[Queue, ...]
    gpus: float
    problem: str | None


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
class GpuRef:
    """The host, index and UUID of a GPU."""

    host: str
    gpu: int
    uuid: str


@dataclass(frozen=True, kw_only=True)
class Move:
    """The move of a preemptible grant to other GPUs, where it starts again."""

    name: str
    user: str
    source: tuple[GpuRef, ...]
    target: tuple[GpuRef, ...]


@dataclass(frozen=True, kw_only=True)
class DefragPlan:
    """Moves that would free whole GPUs, and the GPUs that they would free."""

    moves: tuple[Move, ...]
    freed: tuple[GpuRef, ...]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The MIG instances of one GPU, each written as in 3g.40gb@4."""

    gpu: int
    mig: bool
    instances: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """The outcome of a test message to one entry under `notify` in the placer's config."""

    entry: int
    scheme: str
    on: tuple[str, ...]
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Info:
    """The placer's version and term, and the user and role that it takes the caller for."""

    version: str
    cluster_id: str
    term: int
    time: float
    user: str
    role: str
    problems: tuple[str, ...]
    capabilities: tuple[str, ...] = ()  # What it can do that older placers cannot.


@dataclass(frozen=True, kw_only=True)
class SignInLink:
    """A link that signs one browser in to the dashboard."""

    url: str
    expires_at: float
    at_placers_host: bool  # If so, `url` has the host name by which this client reaches the placer.


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Who the placer takes the caller for, and what they may use."""

    user: str
    role: str
    host: str | None  # The host whose agent vouches for them. None for a token.
    groups: tuple[str, ...]
    groups_known: bool  # False for a voucher from an agent of release 0.3.0.
    queues: tuple[str, ...]
    default_queue: str | None  # Where a request that names no queue goes.
    queue_problem: str | None  # Why such a request would be refused.
    max_priority: int | None
    http_api: bool = False  # Whether the placer serves the HTTP API.
    max_booking: dict[str, float] = field(default_factory=dict)  # GPU-hours, for each queue in which they may book.


@dataclass(frozen=True, kw_only=True)
class Token:
    """A token's user and bounds, without its secret."""

    id: str
    user: str
    role: str
    queues: tuple[str, ...]
    max_priority: int | None
    note: str
    created_at: float | None
    expires_at: float | None
    revoked_at: float | None
    groups: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class NewToken:
    """A token that has just been created, with the secret that is given only this once."""

    token: Token
    secret: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class UserRemoval:
    """What the removal of a user has revoked and ended. `grants` is a count, without the services' replicas."""

    user: str
    tokens: tuple[str, ...]
    grants: int
    services: tuple[str, ...]
    bookings: tuple[str, ...]
    configured_bookings: tuple[str, ...]  # These stay until they leave the placer's config.


@dataclass(frozen=True, kw_only=True)
class AllowedUser:
    """A user who is not barred, and whether they were until now."""

    user: str
    was_removed: bool


@dataclass(frozen=True, kw_only=True)
class AuditEntry:
    """One entry of the audit log: who did what, when and from where."""

    at: float
    user: str
    via: str
    action: str
    target: str
    detail: str


@dataclass(frozen=True, kw_only=True)
class Replica:
    """One running or pending copy of a service, which is a grant."""

    name: str
    grant_id: str
    revision: int
    state: str
    gpus: tuple[GpuRef, ...]
    endpoint: str | None
    restarts: int
    message: str | None


@dataclass(frozen=True, kw_only=True)
class Service:
    """A set of replicas that the placer keeps at a wanted count."""

    name: str
    user: str
    state: str
    revision: int
    wanted: int
    need: int  # The wanted count, without headroom.
    ready: int
    manual: bool
    scaling_reason: str
    figures: dict[str, float]  # The metrics' latest values.
    problem: str | None
    endpoints: tuple[str, ...]
    replicas: tuple[Replica, ...]
    created_at: float
    spec: dict[str, Any]  # In the form that a file would have.


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """A member of a replica that a service's runner is to run on its host."""

    grant: Grant
    member: int
    spec: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class AssignmentList:
    """The placer's answer to a runner's heartbeat."""

    user: str | None
    assignments: tuple[Assignment, ...]


@dataclass(frozen=True, kw_only=True)
class Impact:
    """What a loss of hosts would do to one service. Counts are of replicas."""

    service: str
    need: int
    ready: int
    lost: int
    below_need: bool
    to_replace: int
    fit: int
    fit_by_stopping: int
    obstacle: str | None


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A set of hosts, and what losing them would do to the services."""

    lose: str
    hosts: tuple[str, ...]
    services: tuple[Impact, ...]


@dataclass(frozen=True, kw_only=True)
class PlanHost:
    """A host in the day plan, with its GPUs' indices."""

    name: str
    gpus: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Block:
    """One member's GPUs for a span of time in the day plan."""

    name: str
    kind: str
    host: str
    gpus: tuple[int, ...]
    start: float
    end: float
    grant_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class LeftOut:
    """A pending job for which the day plan has no place, and why."""

    name: str
    reason: Reason
    grant_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Shortfall:
    """Replicas that a service's curve will add, and that have no room."""

    service: str
    at: float
    replicas: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The plan for the next 24 hours: running work, the services' curves, and the jobs that are planned."""

    planning: bool
    at: float
    hosts: tuple[PlanHost, ...]
    blocks: tuple[Block, ...]
    left_out: tuple[LeftOut, ...]
    shortfall: tuple[Shortfall, ...]
    bookings: tuple[Block, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Holding:
    """One device of a grant or of a Slurm job, with its measured use."""

    name: str
    user: str
    host: str
    gpu: int
    isolation: Isolation
    memory_mib: int
    used_mib: int
    utilization: int | None
    share: int | None
    noisy: str | None
    mig_profile: str | None
    mig_start: int | None
    mig_slices: int | None
    freshness: str | None = None  # One of live, old or unknown. If it is unknown, `used_mib` means nothing.
    grant_id: str | None = None  # None for a Slurm job.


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
class BookedGpus:
    """Some GPUs of one host, with the occurrence of a booking that holds them now or next."""

    host: str
    gpus: tuple[int, ...]
    booking: str
    user: str | None
    queue: str | None
    maintenance: bool
    starts_at: float
    ends_at: float


@dataclass(frozen=True, kw_only=True)
class WaitingSweep:
    """The waiting jobs of a sweep that match an overview's filter."""

    sweep: "Sweep"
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


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A user's grants that have the same tag `sweep`. It begins with the first, and ends when none of them is live."""

    id: str
    name: str
    user: str
    max_running: int | None
    jobs: int
    states: dict[str, int]  # The number of its live jobs, by state.
    results: dict[str, int]  # The number of its ended jobs, by result.
    next_job: str | None  # The id of the pending job that is to start next.
    created_at: float
    ended_at: float | None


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


@dataclass(frozen=True, kw_only=True)
class JobRow:
    """A grant or, in a user's list, a sweep in place of all its jobs."""

    grant: Grant | None
    sweep: Sweep | None


@dataclass(frozen=True, kw_only=True)
class JobList:
    """One page of a user's or a sweep's jobs."""

    at: float
    jobs: tuple[JobRow, ...]
    total: int | None  # The number of rows on all pages. Ended jobs are not counted.
    next_page_token: str | None


class BookingFields(TypedDict, total=False):
    """The keyword arguments of `create_booking`. docs/bookings.md explains each."""

    user: str | None
    queue: str | None
    maintenance: bool
    gpus: int | None
    models: Sequence[str]
    hosts: Sequence[str]
    from_: str | float | date
    for_: str | timedelta
    every: str | timedelta | None
    until: str | float | date | None
    note: str
    time_zone: str | None
    dry_run: bool


@dataclass(frozen=True, kw_only=True)
class Occurrence:
    """One stretch of time for which a booking holds its GPUs."""

    starts_at: float
    ends_at: float
    hosts: tuple[PlanHost, ...]


@dataclass(frozen=True, kw_only=True)
class WorkInTheWay:
    """A running grant that is not preemptible, and may still hold booked GPUs when they are due."""

    id: str
    name: str
    user: str
    hosts: tuple[str, ...]
    ends_at: float | None


@dataclass(frozen=True, kw_only=True)
class Booking:
    """GPUs that are held for a user, for a queue or for maintenance, once or repeatedly."""

    name: str
    state: str
    user: str | None
    queue: str | None
    maintenance: bool
    gpus: int | None
    models: tuple[str, ...]
    hosts: tuple[str, ...]
    starts_at: float
    duration_seconds: float
    every_seconds: float | None
    until: float | None
    time_zone: str
    note: str
    created_at: float
    created_by: str | None
    configured: bool
    problem: str | None
    occurrences: tuple[Occurrence, ...]
    in_the_way: tuple[WorkInTheWay, ...]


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
