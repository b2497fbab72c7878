"""The stored record of a sweep, and the rule that says which grants are its jobs."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gpuslice_placer.engine.model.records import Grant
from gpuslice_shared.base.sweeps import NAME_TAG

SWEEP_HOLD = "sweep"  # The code of the hold, and so of the reason, of a job that waits for its turn in its sweep.


class SweepKey(NamedTuple):
    """What the jobs of one sweep have in common. At most one live sweep has a given key."""

    user: str
    name: str


@dataclass(frozen=True)
class Sweep:
    """A user's grants that have the same tag `sweep`. It begins with the first, and ends when none of them is live.

    The record holds only what the live grants do not tell. Like the others in `records.py`, it is stored as JSON.
    """

    id: str  # It is unique for good.
    name: str  # It is unique among its user's live sweeps.
    user: str  # The user of its jobs.
    created_at: float  # When its first job was submitted.
    max_running: int | None = None  # The most jobs that may hold slots at once.
    asked_max_running: int | None = None  # The last cap in a job's request. A repeat of it does not undo an update.
    results: dict[str, int] = field(default_factory=dict)  # The number of its ended jobs, by result.
    notify: tuple[str, ...] = ()  # All that any of its jobs has asked to be notified of.
    turn_at: float = 0.0  # When one of its jobs last got slots or gave them up. The others queue as of then.
    started_at: float | None = None  # When its first job became active.
    ended_at: float | None = None  # When its last job ended.

    @property
    def key(self) -> SweepKey:
        return SweepKey(self.user, self.name)

    @property
    def live(self) -> bool:
        """Whether any of its jobs has yet to end."""
        return self.ended_at is None

    @property
    def can_succeed(self) -> bool:
        """Whether every job that has ended so far has succeeded."""
        return self.results.keys() <= {"succeeded"}


def sweep_key(grant: Grant) -> SweepKey | None:
    """Return the key of the sweep that the grant is a job of, if any. A service's replica is never one."""
    name = grant.request.tags.get(NAME_TAG)
    return SweepKey(grant.user, name) if name and not grant.replica else None


def new_sweep(key: SweepKey, first_job: Grant) -> Sweep:
    """Return the record of a sweep that begins with this job."""
    return Sweep(f"sw-{first_job.id.removeprefix('gs-')}", key.name, key.user, first_job.created_at)


def with_result_of(sweep: Sweep, ended: Grant) -> dict[str, int]:
    """Return the sweep's counts with one more ended job. A job without a result counts under its state."""
    result = ended.result or ended.state
    return sweep.results | {result: sweep.results.get(result, 0) + 1}
