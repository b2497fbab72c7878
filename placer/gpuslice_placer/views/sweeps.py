"""Views of sweeps."""

from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.sweep import Sweep
from gpuslice_placer.views.grants import View


def sweep_view(state: State, sweep: Sweep) -> View:
    """Return a sweep as the message `Sweep`. A live one must be the state's present record."""
    jobs = state.sweep_jobs.get(sweep.key) if sweep.live else None
    states = dict(+jobs.states) if jobs else {}
    next_job = jobs.first_pending() if jobs else None
    return {
        "id": sweep.id,
        "name": sweep.name,
        "user": sweep.user,
        "max_running": sweep.max_running,
        "jobs": sum(states.values()) + sum(sweep.results.values()),
        "states": states,
        "results": sweep.results,
        "next_job": next_job.id if next_job else None,
        "created_at": sweep.created_at,
        "ended_at": sweep.ended_at,
    }
