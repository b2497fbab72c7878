"""The values for a request and its grant. Import them from `_models`, which says how they are filled in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict

from gpuslice_shared.base.errors import Refusal
from gpuslice_shared.base.states import LIVE_STATES

Isolation = Literal["timeslice", "mps", "mig", "exclusive"]


class RoleFields(TypedDict, total=False):
    """The fields of one role of a gang. docs/requests.md gives their meanings. None is the same as left out."""

    members: int | None
    memory: str | None
    fraction: float | str | None
    mig_profile: str | None
    max_memory: str | None
    gpus: int | None
    compute: int | str | None
    isolation: Isolation | None
    cpus: float | None
    host_memory: str | None
    models: Sequence[str] | None
    min_compute_capability: str | None
    labels: Mapping[str, str] | None
    hosts: Sequence[str] | None
    link: Literal["any", "numa", "nvlink"] | None


class RequestFields(RoleFields, total=False):
    """The fields of a request, which the client's methods take as keyword arguments."""

    name: str | None
    tags: Mapping[str, str] | None
    roles: Mapping[str, RoleFields] | None
    spread: str | None
    together: str | None
    queue: str | None
    class_: str | None  # Files, flags and gRPC call this `class`.
    separate: bool | None
    user: str | None
    priority: int | None
    preemptible: bool | None
    suspendable: bool | None
    requeue: bool | None
    retries: int | None
    retry_on: str | Sequence[str] | None
    wait: bool | None
    time_limit: str | timedelta | None
    ttl: str | timedelta | None
    grace: str | timedelta | None
    earliest: str | float | datetime | None
    deadline: str | float | datetime | None
    max_running: int | None
    after: Sequence[str] | None
    after_any: Sequence[str] | None
    notify: str | Sequence[str] | None


@dataclass(frozen=True, kw_only=True)
class Reason:
    """Why a grant waits, was refused or was ended: a code for programs, and a sentence for people."""

    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Notice:
    """A message for a grant's holder, such as a warning that the grant is over its memory."""

    at: float
    host: str
    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Dependency:
    """A grant or a sweep that another grant comes after, with its result once that is known."""

    id: str
    name: str
    needs_success: bool  # True for `after`, and false for `after_any`.
    is_sweep: bool
    result: str | None


@dataclass(frozen=True, kw_only=True)
class Device:
    """One device of a slot: a whole GPU, a MIG instance, an MPS share or a time-slice share."""

    gpu: int  # The GPU's index on its host.
    uuid: str  # What CUDA sees: the MIG instance once it exists, or else the GPU.
    isolation: Isolation
    memory_mib: int
    mig_profile: str | None
    mig_start: int | None
    compute: int | None
    gpu_uuid: str
    enforced_by: str | None = None
    max_memory_mib: int | None = None  # How far `memory_mib` may grow with its use, if it may.
    resize_to_mib: int | None = None  # The size that an update has asked for, until the agent has answered.


@dataclass(frozen=True, kw_only=True)
class Slot:
    """One member's part of a grant: a host, its devices, and the variables to run with."""

    id: str
    host: str
    role: str | None
    env: dict[str, str]
    devices: tuple[Device, ...]
    simulated: bool
    state: str
    suspended_devices: tuple[Device, ...] = ()  # What it has given up for a suspension. It then has no `devices`.


@dataclass(frozen=True, kw_only=True)
class MeasuredUse:
    """What a grant has been measured to use since it last started. Memory is that of one device."""

    seconds: int
    idle_seconds: int
    peak_mib: int
    mean_mib: int
    mean_utilization: int | None


@dataclass(frozen=True, kw_only=True)
class Grant:
    """A request and its state: pending, preparing, active, suspended, draining, and then an end state."""

    id: str
    name: str
    state: str
    user: str
    queue: str
    preemptions: int
    reason: Reason | None
    slots: tuple[Slot, ...]
    tags: dict[str, str]
    created_at: float
    started_at: float | None
    ended_at: float | None
    ttl_seconds: float | None
    time_limit_seconds: float | None
    priority: int = 50
    preemptible: bool = False
    requeue: bool = False
    expected_start: float | None = None
    notices: tuple[Notice, ...] = ()
    exit_code: int | None = None
    service: str | None = None
    earliest: float | None = None
    deadline: float | None = None
    grace_seconds: float | None = None
    checkpointed_at: float | None = None
    gives_way: bool = False  # Any work may take its room: it is an idle replica, or is past `suspend_idle_after`.
    suspendable: bool = False
    suspension: str | None = None  # One of suspending, suspended or resuming. Only the second frees its GPU.
    suspended_at: float | None = None  # When its present suspension began.
    suspended_seconds: float = 0  # The length of the suspensions that have ended since it last started.
    dependencies: tuple[Dependency, ...] = ()
    attempts: int = 0  # How many attempts at its work have started.
    retries: int = 0
    retrying: bool = False  # Its last attempt has gone wrong, and the next has yet to start. It may still be draining.
    place_in_line: int | None = field(default=None, compare=False)  # Not compared, since only reads give it.
    # The fields that it was submitted with, as `submit` takes them. A placer of release 0.3.0 gives None.
    request: dict[str, Any] | None = None
    use: MeasuredUse | None = field(default=None, compare=False)  # Not compared, since it changes all the time.
    result: str | None = None  # How its work went, once it has ended. A placer of release 0.3.0 gives none.
    # That its queue's present settings could never admit it, and what would work. Only `get` and `explain` give this.
    never_admitted: str | None = field(default=None, compare=False)
    # Whether `use` is live, old or unknown, and why. Only `get` and `explain` give these.
    freshness: str | None = field(default=None, compare=False)
    warnings: tuple[Reason, ...] = field(default=(), compare=False)

    @property
    def live(self) -> bool:
        """Whether the grant has not yet reached an end state."""
        return self.state in LIVE_STATES


class Refused(Refusal):
    """The grant did not become active. `grant.state` and `grant.reason` say why."""

    def __init__(self, grant: Grant) -> None:
        super().__init__(grant)
        self.grant = grant

    def __str__(self) -> str:
        grant = self.grant
        if grant.reason:
            return f"{grant.name} is {grant.state} ({grant.reason.code}): {grant.reason.message}"
        return f"{grant.name} is {grant.state}"
