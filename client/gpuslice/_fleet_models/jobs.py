"""The values for explanations, sweeps and lists of jobs."""

from dataclasses import dataclass

from gpuslice._grant_models import Grant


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
