"""The look-up of the sweep that an event names."""

from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.sweep import Sweep, SweepKey
from gpuslice_shared.base.errors import Conflict, NotFound


def live_sweep(state: State, user: str, name: str) -> Sweep:
    """Return the live sweep with that id, or the user's of that name, or else the only one of that name."""
    if sweep := state.sweeps.get(name) or state.sweep_names.get(SweepKey(user, name)):
        return sweep
    namesakes = [sweep for sweep in state.sweeps.values() if sweep.name == name]
    if not namesakes:
        raise NotFound(f"name: no live sweep is named {name!r}")
    if len(namesakes) > 1:
        ids = ", ".join(sweep.id for sweep in namesakes)
        raise Conflict(f"name: several users have a sweep named {name!r}; give its id: {ids}")
    return namesakes[0]
