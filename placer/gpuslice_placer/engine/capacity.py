"""How many slots of one shape fit."""

from gpuslice_placer.engine import fit
from gpuslice_placer.engine.cluster import Host
from gpuslice_placer.engine.need import Need
from gpuslice_placer.engine.rank import choose
from gpuslice_placer.engine.records import Slot
from gpuslice_placer.engine.state import State


def capacity(state: State, need: Need) -> dict[str, int]:
    """By host, how many such requests in a row would be granted."""
    counts = {name: _fill(host, need) for name, host in state.hosts.items() if fit.fits(host, need)}
    return {name: count for name, count in counts.items() if count}


def _fill(host: Host, need: Need) -> int:
    slots: list[Slot] = []
    while choice := choose([host], need):
        slots.append(choice.slot(f"trial-{len(slots)}", need))
        host.book(slots[-1])
    for slot in slots:
        host.unbook(slot)
    return len(slots)
