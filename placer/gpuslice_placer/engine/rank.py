"""Ranking: of the places where a slot fits, which to take."""

from collections.abc import Iterable

from gpuslice_placer.engine.cluster import Host
from gpuslice_placer.engine.fit import Choice, host_offers
from gpuslice_placer.engine.links import NVLINK, best_set, positions
from gpuslice_placer.engine.need import Need
from gpuslice_shared.fields import Mode


def choose(hosts: Iterable[Host], need: Need) -> Choice | None:
    """Best fit, in the weakest mode that fits anywhere."""
    hosts = list(hosts)
    for mode in need.modes:
        choices = [choice for host in hosts if (choice := _on_host(host, need, mode))]
        if choices:
            return min(choices, key=_cost)
    return None


def _on_host(host: Host, need: Need, mode: Mode) -> Choice | None:
    offers = host_offers(host, need, mode)
    if offers is None:
        return None
    if need.gpus == 1 and mode != "exclusive":
        chosen = [min(offers, key=lambda position: (not host.gpus[position].pin, host.gpus[position].free_mib))]
    else:
        chosen = positions(best_set(host.topology, sum(1 << at for at in offers), need.gpus, need.link) or 0)
    return Choice(host, tuple(offers[position][0] for position in chosen))


def _cost(choice: Choice) -> tuple[bool, int, int]:
    host = choice.host
    gpus = [host.by_uuid[device.gpu] for device in choice.devices]
    off_nvlink = len(gpus) > 1 and host.topology.weakest(sum(1 << gpu.position for gpu in gpus)) <= NVLINK
    return off_nvlink, sum(gpu.free_mib for gpu in gpus), sum(gpu.free_mib for gpu in host.gpus)
