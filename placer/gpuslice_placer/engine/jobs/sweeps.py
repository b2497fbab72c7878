"""The cap of a sweep: which of its pending jobs are held, and which the scheduler sees. Also its wait for jobs."""

from itertools import takewhile
from math import inf

from gpuslice_placer.engine.cluster.sweep_jobs import SweepJobs
from gpuslice_placer.engine.lifecycle.lifecycle import Lifecycle
from gpuslice_placer.engine.model.records import Grant, Hold, Reason, replace
from gpuslice_placer.engine.model.sweep import SWEEP_HOLD, Sweep, SweepKey, sweep_key

# The scheduler sees at most so many pending jobs of one sweep, whatever its cap. That bounds the work of a release and
# of a change to the cap. It is also how far a job that fits can pass earlier ones that do not.
MAX_QUEUED = 1000
# A sweep that has no live job, and fewer jobs than were announced, waits so long for the next.
AWAIT_JOBS_S = 300.0


class Sweeps:
    """Admits each sweep's jobs in order, as far as its cap allows, and holds the others.

    Only `settle` lifts a sweep's hold, and a job with any other hold gets the sweep's too. So the end of a dependency
    or of a retry's pause cannot take a sweep past its cap, and a job that waits for those takes no place under it.
    """

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._state = lifecycle.state
        # When each sweep without a live job stops waiting for more, the earliest first. A restart begins it anew.
        self._gives_up_at: dict[SweepKey, float] = {}

    @property
    def wake_at(self) -> float:
        """The next time at which a sweep stops waiting for its missing jobs."""
        return next(iter(self._gives_up_at.values()), inf)

    def gate(self, grant: Grant) -> Grant | Reason:
        """Hold a new job that must wait for its turn. One that will not wait is refused if the sweep is at its cap."""
        key = sweep_key(grant)
        if key is None:
            return grant
        if not (grant.held or grant.waits):
            if self.has_room_for(grant):
                return grant
            return Reason(SWEEP_HOLD, f"The sweep {key.name} is at its max_running of {self._cap_with(key, grant):,}.")
        jobs = self._state.sweep_jobs.get(key)
        is_behind_others = jobs is not None and (bool(jobs.ready) or len(jobs.queued) >= MAX_QUEUED)
        if grant.held or is_behind_others or not self.has_room_for(grant):
            return grant.with_hold(_hold(key))
        return grant

    def has_room_for(self, grant: Grant) -> bool:
        """Whether a grant that is not stored yet may be admitted under its sweep's cap, if it has one."""
        key = sweep_key(grant)
        jobs = self._state.sweep_jobs.get(key) if key else None
        return key is None or jobs is None or jobs.admitted < self._cap_with(key, grant)

    def set_cap(self, sweep: Sweep, max_running: int) -> Sweep:
        """Give a live sweep another cap, or with 0 none. Jobs that run go on, even if they are too many now."""
        changed = replace(sweep, max_running=max_running or None)
        self._state.put_sweep(changed)
        return changed

    def settle(self) -> bool:
        """Hold and admit the jobs of the sweeps that have changed. Return whether to schedule again."""
        state, now = self._state, self._lifecycle.clock.now
        if self.wake_at <= now:
            state.dirty_sweeps |= dict.fromkeys(takewhile(lambda key: self._gives_up_at[key] <= now, self._gives_up_at))
        changed = False
        while state.dirty_sweeps:
            key = next(iter(state.dirty_sweeps))
            sweep, jobs = state.sweep_names.get(key), state.sweep_jobs.get(key)
            if sweep and not jobs:
                changed |= self._wait_or_end(sweep, now)
            else:
                self._gives_up_at.pop(key, None)
            if sweep and jobs:
                changed |= self._settle(sweep, jobs)
            del state.dirty_sweeps[key]
        return changed

    def _wait_or_end(self, sweep: Sweep, now: float) -> bool:
        """End a sweep that has no live job, unless more may still come. Return whether it has ended.

        The jobs that never came count as lost, so that nothing starts on a part of the sweep's work. If none is
        missing, a repair of the database has removed the last ones.
        """
        if missing := sweep.missing_jobs:
            if now < self._gives_up_at.setdefault(sweep.key, now + AWAIT_JOBS_S):
                return False
            sweep = replace(sweep, results=sweep.results | {"lost": sweep.results.get("lost", 0) + missing})
        self._gives_up_at.pop(sweep.key, None)
        self._state.put_sweep(replace(sweep, ended_at=now))
        return True

    def _settle(self, sweep: Sweep, jobs: SweepJobs) -> bool:
        lifecycle, hold = self._lifecycle, _hold(sweep.key)
        cap = sweep.max_running or inf
        for grant_id in list(jobs.paused):
            lifecycle.hold(jobs.grants[grant_id], hold)
        while jobs.queued and (jobs.admitted > cap or len(jobs.queued) > MAX_QUEUED):
            lifecycle.hold(jobs.grants[jobs.queued[0].grant_id], hold)
        admitted = False
        while jobs.ready:
            if jobs.admitted >= cap or len(jobs.queued) >= MAX_QUEUED:
                if not jobs.queued or jobs.queued[0] > jobs.ready[-1]:
                    break
                # A job has come to be ahead of an admitted one, as by a higher priority, and takes its place.
                lifecycle.hold(jobs.grants[jobs.queued[0].grant_id], hold)
            lifecycle.lift_hold(jobs.grants[jobs.ready[-1].grant_id], SWEEP_HOLD)
            admitted = True
        return admitted

    def _cap_with(self, key: SweepKey, new_job: Grant) -> float:
        """Return the cap that the sweep has once the job has joined it."""
        sweep, asked = self._state.sweep_names[key], new_job.request.max_running
        return asked if asked and asked != sweep.asked_max_running else sweep.max_running or inf


def _hold(key: SweepKey) -> Hold:
    return Hold(SWEEP_HOLD, f"It waits for its turn in the sweep {key.name}.")
