"""Says what stands in a request's way, and what would help."""

from dataclasses import dataclass

from gpuslice_placer.engine import fit
from gpuslice_placer.engine.cluster import Gpu, Host
from gpuslice_placer.engine.need import Need
from gpuslice_placer.engine.records import Reason
from gpuslice_placer.engine.state import State
from gpuslice_placer.engine.survey import Survey, survey
from gpuslice_placer.engine.why import PHRASES, Why
from gpuslice_shared.units import counted, format_size


@dataclass(frozen=True)
class Explanation:
    reason: Reason
    filters: tuple[tuple[str, int], ...]
    nearest: str | None
    help: str | None


class Explainer:
    def __init__(self, state: State) -> None:
        self._state = state
        self._version = -1
        self._known: dict[Need, Explanation] = {}

    def explain(self, need: Need) -> Explanation:
        """Why `need` fits nowhere just now."""
        if self._version != self._state.version or len(self._known) > 1024:
            self._version, self._known = self._state.version, {}
        if need not in self._known:
            self._known[need] = self._explain(need)
        return self._known[need]

    def _explain(self, need: Need) -> Explanation:
        hosts = list(self._state.hosts.values())
        blanks = [host.blank for host in hosts]
        if not any(fit.fits(blank, need) for blank in blanks):
            seen = survey(blanks, need)
            return _explanation(
                "unmatched", _unmatched(need, seen, hosts), seen, need, _help(blanks, need, seen, "could fit")
            )
        seen = survey(hosts, need)
        if seen.removed[Why.LINK]:
            code, facts = "topology", f"No free set of {need.gpus} GPUs {_LINKED[need.link]}"
        else:
            code, facts = "fragmented" if _enough_in_total(need, seen, hosts) else "capacity", _shortfall(need, seen)
        return _explanation(code, facts, seen, need, _help(hosts, need, seen, "would start now"))


def _help(hosts: list[Host], need: Need, seen: Survey, outcome: str) -> str | None:
    """The smallest change to the request with which it would be placed."""
    for change, words in _concessions(need, seen):
        if any(fit.fits(host, change) for host in hosts):
            return f"{words} {outcome}"
    return None


_LINKED = {"nvlink": "is joined by NVLink", "numa": "shares a NUMA node", "any": "is linked"}


def _concessions(need: Need, seen: Survey) -> list[tuple[Need, str]]:
    changes = []
    if need.link != "any":
        changes.append((need._replace(link="any"), "with link: any it"))
    if seen.nearest and seen.nearest[0] in (Why.CPUS, Why.HOST_MEMORY):
        host = seen.nearest[1]
        cpus, memory = min(need.millicores, host.free_millicores), min(need.host_memory_mib, host.free_memory_mib)
        words = [f"{cpus / 1000:g} CPUs"] * (cpus < need.millicores)
        words += [f"{format_size(memory)} of host memory"] * (memory < need.host_memory_mib)
        changes.append((need._replace(millicores=cpus, host_memory_mib=memory), f"with {' and '.join(words)} it"))
    if 0 < seen.most_fitting < need.gpus:
        changes.append((need._replace(gpus=seen.most_fitting), counted(seen.most_fitting, "GPU")))
    gpu = seen.nearest[2] if seen.nearest else None
    if gpu and gpu.free_mib and not need.whole:
        changes += [(smaller, smaller.size()) for smaller in _smaller(need, gpu)]
    if need.gpus and need.modes[0] != "timeslice" and gpu and gpu.free_mib:
        mib = min(seen.least_mib or gpu.free_mib, need.mib_on(gpu.usable_mib) or gpu.free_mib, gpu.free_mib)
        shared = need._replace(modes=("timeslice",), memory_mib=mib, billionths=0, mig_profile=None, compute=None)
        changes.append((shared, f"{format_size(mib)} with isolation: timeslice"))
    if need.models:
        changes.append((need._replace(models=()), "on another GPU model it"))
    if need.labels or need.hosts:
        changes.append((need._replace(labels=(), hosts=frozenset()), "on another host it"))
    return changes


def _smaller(need: Need, gpu: Gpu) -> list[Need]:
    if need.modes[0] != "mig" and gpu.mode != "mig":
        return [need._replace(memory_mib=gpu.free_mib, billionths=0)]
    sizes = {p.name: p.memory_mib for p in gpu.info.profiles} | {i.profile: i.memory_mib for i in gpu.found}
    most = sizes.get(need.mig_profile or "") or need.mib_on(gpu.usable_mib) or gpu.usable_mib
    names = sorted((name for name in sizes if sizes[name] <= most), key=lambda name: (-sizes[name], len(name)))
    return [need._replace(modes=("mig",), mig_profile=name, memory_mib=0, billionths=0) for name in names]


def _enough_in_total(need: Need, seen: Survey, hosts: list[Host]) -> bool:
    if need.gpus:
        return seen.least_mib > 0 and seen.free_mib >= need.gpus * seen.least_mib
    usable = [host for host in hosts if not (fit.unnamed(host, need) or fit.closed(host))]
    cpus, memory = sum(host.free_millicores for host in usable), sum(host.free_memory_mib for host in usable)
    return bool(usable) and cpus >= need.millicores and memory >= need.host_memory_mib


def _unmatched(need: Need, seen: Survey, hosts: list[Host]) -> str:
    if not hosts:
        return "No host has joined the fleet yet"
    facts = f"No host could hold {need} even if empty"
    if seen.nearest and seen.nearest[0] == Why.MODEL:
        models = sorted({gpu.info.model for host in hosts for gpu in host.gpus})
        return f"{facts}: no GPU is of that model; the fleet has {', '.join(models[:8])}"
    return f"{facts}: {_tally(seen, need)}"


def _shortfall(need: Need, seen: Survey) -> str:
    facts = f"No room for {need}: "
    if not (need.gpus and seen.least_mib):
        return facts + _tally(seen, need)
    if need.whole:
        facts += f"{counted(seen.idle, 'matching GPU')} {'is' if seen.idle == 1 else 'are'} idle"
        facts += f", at most {seen.most_fitting} usable on one host" if seen.idle else ""
    else:
        facts += f"{format_size(seen.free_mib)} is free in total, at most {format_size(seen.most_free_mib)} on one GPU"
    # The figures say enough of GPUs that are simply full; anything else in the way is named.
    for why, host, gpu in sorted(seen.misses.values(), key=lambda miss: -miss[0]):
        if why >= Why.HOST_DOWN and (why not in (Why.MEMORY, Why.IN_USE, Why.TOO_FEW) or _outsiders(gpu)):
            return f"{facts} ({_miss(why, host, gpu, need)})"
    return facts


def _tally(seen: Survey, need: Need) -> str:
    if seen.nearest is None:
        return "the fleet has no GPU"
    return f"the nearest miss is {_miss(*seen.nearest, need)}"


def _outsiders(gpu: Gpu | None) -> str:
    processes = gpu.status.processes if gpu and gpu.status else ()
    outside = sorted((p for p in processes if not p.slot and p.kind == "compute"), key=lambda p: -(p.memory_mib or 0))
    return ", ".join(
        f"pid {p.pid} of {p.user or 'an unknown user'}"
        + (f" holds {format_size(p.memory_mib)}" if p.memory_mib else "")
        for p in outside[:3]
    )


def _miss(why: Why, host: Host, gpu: Gpu | None, need: Need) -> str:
    place = host.name if gpu is None else f"GPU {gpu.info.index} of {host.name}"
    phrase = PHRASES[why] if gpu else PHRASES[why].removeprefix("on ")
    details = {
        Why.CPUS: f"{host.free_millicores / 1000:g} of the {need.millicores / 1000:g} asked for",
        Why.HOST_MEMORY: f"{format_size(max(0, host.free_memory_mib))} of {format_size(need.host_memory_mib)}",
    }
    if gpu:
        outsiders = _outsiders(gpu)
        profiles = dict.fromkeys([p.name for p in gpu.info.profiles] + [i.profile for i in gpu.found])
        details |= {
            Why.MODEL: gpu.info.model,
            Why.UNSUPPORTED: f"it offers {', '.join(gpu.info.modes) or 'no mode'}",
            Why.NO_PROFILE: f"it has {', '.join(profiles)}",
            Why.TOO_SMALL: f"{format_size(gpu.usable_mib)} usable",
            Why.OUT_OF_SERVICE: gpu.problem or host.disowned.get(gpu.uuid, ""),
            Why.BACKED_OFF: host.backed_off.get(gpu.uuid, ""),
            Why.OTHER_MODE: gpu.mode or "",
            Why.OUTSIDERS: outsiders,
            Why.MEMORY: format_size(gpu.free_mib) + (f", and outside any slot {outsiders}" if outsiders else ""),
        }
    return f"{place}, {phrase}" + (f": {details[why]}" if details.get(why) else "")


def _explanation(code: str, facts: str, seen: Survey, need: Need, help_: str | None) -> Explanation:
    return Explanation(
        Reason(code, facts + (f"; {help_}." if help_ else ".")),
        tuple((PHRASES[why], count) for why, count in sorted(seen.removed.items())),
        _miss(*seen.nearest, need) if seen.nearest else None,
        help_,
    )
