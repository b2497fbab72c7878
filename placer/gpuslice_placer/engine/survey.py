"""Counts, for one need, which rule removes each GPU. It asks the rules that placement asks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpuslice_placer.engine import fit
from gpuslice_placer.engine.cluster import Gpu, Host
from gpuslice_placer.engine.need import Need
from gpuslice_placer.engine.why import Why


@dataclass
class Survey:
    removed: Counter[Why] = field(default_factory=Counter)
    # Of GPUs that could hold the device when empty, and are in service:
    free_mib: int = 0
    idle: int = 0
    least_mib: int = 0  # the smallest device that would do
    most_free_mib: int = 0
    most_fitting: int = 0  # on one host
    misses: dict[Why, tuple[Why, Host, Gpu | None]] = field(default_factory=dict)  # for each rule, the roomiest

    @property
    def nearest(self) -> tuple[Why, Host, Gpu | None] | None:
        return self.misses[max(self.misses)] if self.misses else None


def gpu_verdict(gpu: Gpu, need: Need) -> Why | None:
    """None if it offers a device in some mode; otherwise its nearest miss."""
    nearest = Why.OTHER_HOST
    for mode in need.modes:
        answer = fit.offers(gpu, need, mode)
        if not isinstance(answer, Why):
            return None
        nearest = max(nearest, answer)
    return nearest


def least_mib(gpu: Gpu, need: Need) -> int:
    """What the device would take of this GPU, were it empty."""
    for mode in need.modes:
        if not isinstance(devices := fit.offers(gpu, need, mode), Why):
            spot = devices[0].placement
            return gpu.usable_mib * spot.size // gpu.slices if spot else devices[0].memory_mib
    return 0


def survey(hosts: Iterable[Host], need: Need) -> Survey:
    result = Survey()
    most_room: dict[Why, int] = {}
    for host in hosts:
        verdicts = _verdicts(host, need, result)
        result.removed.update(why for why, gpu in verdicts if gpu)
        for why, gpu in verdicts:
            room = gpu.free_mib if gpu else host.free_millicores
            if why not in most_room or room > most_room[why]:
                most_room[why], result.misses[why] = room, (why, host, gpu)
    return result


def _verdicts(host: Host, need: Need, result: Survey) -> list[tuple[Why, Gpu | None]]:
    unnamed, closed = fit.unnamed(host, need), fit.closed(host)
    if not need.gpus:
        why = unnamed or closed or fit.crowded(host, need)
        return [(why, None)] if why else []
    verdicts: list[tuple[Why, Gpu | None]] = []
    fitting = []
    for gpu, blank in zip(host.gpus, host.blank.gpus, strict=True):
        why = unnamed or gpu_verdict(blank, need) or closed or fit.unwell(gpu)
        if not why:
            result.free_mib += gpu.free_mib
            result.idle += not (gpu.devices or gpu.outside_compute)
            result.most_free_mib = max(result.most_free_mib, gpu.free_mib)
            result.least_mib = min(result.least_mib or 2**31, least_mib(blank, need))
            why = gpu_verdict(gpu, need)
        if why:
            verdicts.append((why, gpu))
        else:
            fitting.append(gpu)
    crowded = fit.crowded(host, need)
    if not crowded:
        result.most_fitting = max(result.most_fitting, len(fitting))
    if fitting and fit.fits(host, need):
        return verdicts
    why = crowded or fit.unlinked(host, need, sum(1 << gpu.position for gpu in fitting)) or Why.TOO_FEW
    return verdicts + [(why, gpu) for gpu in fitting]
