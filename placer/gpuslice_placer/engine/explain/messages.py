"""The sentences that tell a user why a request does not fit, and why a slot is where it is."""

from collections.abc import Sequence

from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.cluster.host import Gpu, Host
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.explain.filter_counts import FilterCounts, Miss
from gpuslice_placer.engine.model.demand import Demand, GpuModel, SlotDemand
from gpuslice_placer.engine.model.records import Rationale, Slot
from gpuslice_placer.engine.model.rejections import PHRASES, Rejection
from gpuslice_placer.engine.model.topology import link_name
from gpuslice_shared.base.units import counted, format_size, some
from gpuslice_shared.protocol import unmanaged

_POLICIES = {
    "fragmentation": "it costs least of the room that requests like the recent ones can use",
    "best-fit": "it is the tightest fit",
    "spread": "it has the most room",
    "stranding": "its CPUs and memory strand the fewest free GPUs here",
}


def unlinked(need: SlotDemand) -> str:
    """Say that no free set of GPUs has the link that the need asks for."""
    return f"No free set of {need.gpus} GPUs {'is joined by NVLink' if need.link == 'nvlink' else 'shares a NUMA node'}"


def unmatched(need: SlotDemand, counts: FilterCounts, hosts: list[Host]) -> str:
    """Say why no host could hold the need even if it were empty."""
    if not hosts:
        return "No host has joined the fleet yet"
    subject = "No host that offers suspension" if Rejection.NO_SUSPENSION in counts.removed else "No host"
    facts = f"{subject} could hold {need} even if empty"
    rejection = counts.nearest.why if counts.nearest else None
    if rejection == Rejection.MODEL:
        # The rules about hosts come first, so they may have removed every GPU of that model.
        for host in hosts:
            gpu = next((gpu for gpu in host.gpus if need.takes(gpu.traits)), None)
            if gpu and (why := filters.check_selector(host, need)):
                return f"{facts}: the nearest of that model is {describe(Miss(why, host, gpu), need)}"
        models = sorted({gpu.info.model for host in hosts for gpu in host.gpus})
        return f"{facts}: no GPU is of that model; the fleet has {', '.join(models[:8])}"
    if need.hosts and need.hosts.isdisjoint(host.name for host in hosts):
        return f"No host is named {' or '.join(sorted(need.hosts)[:3])}"
    if rejection == Rejection.NO_SUSPENSION:
        subject = "No matching host" if need.hosts or need.labels else "No host"
        return f"{subject} offers suspension, which a host does once `gpuslice selftest` has passed with its driver"
    if rejection == Rejection.LABELS:
        subject = "No named host" if need.hosts else "No host"
        return f"{subject} has the labels {', '.join(map('='.join, need.labels))}"
    return f"{facts}: {_nearest(counts, need)}"


def shortfall(need: SlotDemand, counts: FilterCounts) -> str:
    """Say that there is no room for the need now, with how much is free or else the nearest miss."""
    facts = f"No room for {need}: "
    nearest = counts.nearest
    host_is_short = nearest and nearest.why in (Rejection.CPUS, Rejection.HOST_MEMORY)
    if not need.gpus or not counts.least_mib or host_is_short:
        return facts + _nearest(counts, need) + intrusion(counts)
    if need.whole:
        facts += f"{counted(counts.idle, 'matching GPU')} {'is' if counts.idle == 1 else 'are'} idle"
        if counts.idle:
            facts += f", at most {counts.most_fitting} usable on one host"
    else:
        facts += f"{format_size(counts.free_mib)} is free in total"
        facts += f", at most {format_size(counts.most_free_mib)} on one GPU"
        gpu = nearest.gpu if nearest else None
        if gpu and need.modes[0] not in gpu.info.modes:
            facts += f"; {gpu.info.model} offers no {need.modes[0]} here, so it needs a stronger mode or an idle GPU"
    return facts + obstacle(need, counts)


def obstacle(need: SlotDemand, counts: FilterCounts) -> str:
    """Return a remark in parentheses on the nearest miss that the free amounts do not explain, if there is one."""
    if counts.intruded:
        return intrusion(counts)
    for miss in reversed(counts.misses):
        if miss.why < Rejection.HOST_DOWN:
            continue  # That GPU could never serve the need.
        full = miss.why in (Rejection.MEMORY, Rejection.IN_USE, Rejection.TOO_FEW)
        unified = miss.why == Rejection.MEMORY and miss.gpu is not None and miss.gpu.unified
        if not full or unified or _unmanaged_processes(miss.gpu):
            return f" ({describe(miss, need)})"
    return ""


def intrusion(counts: FilterCounts) -> str:
    """Return a remark in parentheses on a GPU that only its unmanaged use rules out, or an empty string."""
    gpu = counts.intruded
    if not gpu:
        return ""
    who = unmanaged.named(gpu.status)
    cause = f"processes outside any slot: {who}" if who else f"{format_size(gpu.outside_mib)} that no grant covers"
    return f" (GPU {gpu.info.index} of {gpu.host.name} would do but for {cause})"


def _nearest(counts: FilterCounts, need: SlotDemand) -> str:
    return f"the nearest miss is {describe(counts.nearest, need)}" if counts.nearest else "the fleet has no GPU"


def _unmanaged_processes(gpu: Gpu | None) -> str:
    """Name the GPU's unmanaged processes if one of them computes, or return an empty string."""
    return unmanaged.named(gpu.status) if gpu and gpu.outside_compute else ""


def _instance_problem(gpu: Gpu | None) -> str:
    """Say which of the GPU's MIG instances is out of service and why, or return an empty string."""
    instances = gpu.status.instances if gpu and gpu.status else ()
    return next((f"its {each.profile} is out of service, as {each.problem}" for each in instances if each.problem), "")


def describe(miss: Miss, need: SlotDemand) -> str:
    """Say where a miss is and why it was rejected, with the figures for that rejection."""
    why, host, gpu = miss
    place = host.name if gpu is None else f"GPU {gpu.info.index} of {host.name}"
    phrase = PHRASES[why] if gpu else PHRASES[why].removeprefix("on ")
    details = {
        Rejection.CORDONED: host.record.note,
        Rejection.CPUS: f"{max(0, host.free_millicores) / 1000:g} of the {need.millicores / 1000:g} asked for",
        Rejection.HOST_MEMORY: f"{format_size(max(0, host.free_memory_mib))} of {format_size(need.host_memory_mib)}",
    }
    if gpu:
        who = _unmanaged_processes(gpu)
        profiles = dict.fromkeys([p.name for p in gpu.info.profiles] + [i.profile for i in gpu.found])
        details |= {
            Rejection.MODEL: gpu.info.model,
            Rejection.CAPABILITY: f"{gpu.info.compute_capability or 'unknown'}, and {need.capability / 10} is needed",
            Rejection.UNSUPPORTED: f"it offers {', '.join(gpu.info.modes) or 'no mode'}",
            Rejection.NO_PROFILE: f"it has {', '.join(profiles)}",
            Rejection.TOO_SMALL: f"{format_size(gpu.usable_mib)} usable",
            Rejection.GPU_CORDONED: host.record.cordoned_gpus.get(gpu.uuid, ""),
            Rejection.OUT_OF_SERVICE: gpu.outage or "",
            Rejection.BACKED_OFF: host.backed_off.get(gpu.uuid, ""),
            Rejection.OTHER_MODE: gpu.mode or "",
            Rejection.OUTSIDERS: who,
            Rejection.SLICES: _instance_problem(gpu),
            Rejection.MEMORY: format_size(gpu.free_mib) + (f", and outside any slot {who}" if who else ""),
        }
    if why == Rejection.HOST_MEMORY and host.unified_gpu:
        details[why] += ", as GPU and host memory are one pool"
    elif why in (Rejection.MEMORY, Rejection.TOO_SMALL) and gpu and gpu.unified:
        needed = format_size(need.mib_taken(gpu.usable_mib, unified=True))
        details[why] += f"; GPU and host memory are one pool there, of which it needs {needed}"
    detail = details.get(why)
    return f"{place}, {phrase}: {detail}" if detail else f"{place}, {phrase}"


def holders(state: State, gpu: Gpu | None) -> str:
    """Return a clause that names the grants on the GPU, with the largest first, or an empty string."""
    if gpu is None:
        return ""
    held = []
    for slot in gpu.host.slots.values():
        if slot.id in state.owners:
            held += [(device.memory_mib, state.grant_of(slot.id)) for device in slot.devices if device.gpu == gpu.uuid]
    if not held:
        return ""
    held.sort(key=lambda each: -each[0])
    names = [f"{grant.name} ({grant.user}, {format_size(mib)})" for mib, grant in held]
    return f"; held by {some(names, 3)}"


def why_placed(state: State, slots: Sequence[Slot], demand: Demand) -> list[str]:
    """Return, for each of a grant's slots, a sentence on why it is where it is."""
    on_gpu: dict[str, list[int]] = {}
    for member, slot in enumerate(slots):
        for device in slot.devices:
            on_gpu.setdefault(device.gpu, []).append(member)
    on_models = _mixed_models(state, slots, demand)
    sentences = []
    for member, slot in enumerate(slots):
        sharers = {other for device in slot.devices for other in on_gpu[device.gpu]} - {member}
        sentence = why_there(slot, demand, member, state.hosts.get(slot.host), sorted(sharers))
        if models := on_models.get(demand.members[member].need):
            # A request has only one `together`, so the hint is for those that have none.
            hint = "" if demand.together else ", which `together: model` would rule out"
            sentence += (
                f" No one GPU model could take all members like it, so their models differ ({some(models, 3)}){hint}."
            )
        sentences.append(sentence)
    return sentences


def _mixed_models(state: State, slots: Sequence[Slot], demand: Demand) -> dict[SlotDemand, list[str]]:
    """Return, for each need whose alike members have several GPU models, the names of those models."""
    names: dict[SlotDemand, dict[GpuModel, str]] = {need: {} for need in demand.counts}
    for slot, member in zip(slots, demand.members, strict=False):
        host = state.hosts.get(slot.host)
        gpus = [host.by_uuid.get(device.gpu) for device in slot.devices] if host else []
        names[member.need] |= {gpu.words: gpu.info.model for gpu in gpus if gpu}
    mixed: dict[SlotDemand, list[str]] = {}
    for needs in demand.model_sets:
        models = {words: name for need in needs for words, name in names[need].items()}
        if len(models) > 1:
            mixed |= dict.fromkeys(needs, sorted(models.values()))
    return mixed


def why_there(slot: Slot, demand: Demand, member: int, host: Host | None, sharers: Sequence[int] = ()) -> str:
    """Say why one slot is where it is. `sharers` are the gang's other members that are on one of its GPUs."""
    rationale = slot.rationale
    devices = slot.devices
    place = f"GPU {','.join(str(device.index) for device in devices)} of {slot.host}" if devices else slot.host
    if rationale is None:
        return f"{place}: its agent had it when the placer learned of it."

    # Earlier members' GPUs were left out of the choice, unless the slot had to share one.
    spread_over_gpus = demand.spread == "gpu" and host is not None and "gpu" not in host.labels
    kept_apart = (demand.prefers_own_gpus or spread_over_gpus) and not sharers
    if demand.together or demand.spread:
        restriction = " that the gang's `together` or `spread` allowed"
    elif kept_apart:
        restriction = " away from the gang's other GPUs"
    else:
        restriction = ""
    parts = [_why_this_host(rationale, restriction)]

    weakest = demand.members[member].need.modes[0]
    if devices and devices[0].isolation != weakest:
        nowhere = "nowhere on a GPU of its own" if kept_apart else "nowhere"
        parts.append(f"it got {devices[0].isolation} because {weakest} fitted {nowhere}")
    if sharers:
        noun = "members" if len(sharers) > 1 else "member"
        others = some([str(other) for other in sharers], 3)
        hint = "" if "gpu" in (demand.spread, demand.together) else " and `spread: gpu` would rule out"
        parts.append(f"it shares a GPU with {noun} {others}, which NCCL refuses{hint}")
    if len(devices) == 1 and devices[0].isolation != "exclusive":
        condition = "already in that mode" if rationale.shared else "idle"
        parts.append(f"the GPU was {condition}, with {format_size(rationale.free_mib)} free")
    position = devices[0].placement if devices else None
    if position and rationale.policy != "joint":
        parts.append(f"{position.profile} at {position.start} keeps the most other placements open")
    if len(devices) > 1 and host and all(device.gpu in host.by_uuid for device in devices):
        parts.append(f"the weakest link among them is {link_name(host.weakest_link(devices))}")
    return f"{place}: {'; '.join(parts)}."


def _why_this_host(rationale: Rationale, restriction: str) -> str:
    """Say how the host was chosen. `restriction` qualifies "with room"."""
    if rationale.policy == "joint":
        return "it was planned with other slots, so that they fit together"
    if rationale.scores:
        terms = " + ".join(f"{each.name} {each.value:g} x {each.weight:g}" for each in rationale.scores)
        total = sum(each.value * each.weight for each in rationale.scores)
        text = f"of {counted(rationale.hosts, 'host')} with room{restriction}, it scored {total:.2f} ({terms})"
        if rationale.second:
            other_host, other_total = rationale.second
            text += f"; {other_host} scored {other_total:.2f}"
            if other_total > total + 0.02:
                text += ", but is spread less well"
        return text
    if rationale.hosts == 1:
        return f"this was the only host with room{restriction}"
    return f"of {rationale.hosts:,} hosts with room{restriction}, {_POLICIES.get(rationale.policy, rationale.policy)}"
