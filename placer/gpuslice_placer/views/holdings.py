"""Views of holdings. A holding is one device of a slot or a Slurm job, with what its holder really uses of it."""

from collections import Counter
from collections.abc import Iterator

from gpuslice_placer.engine.cluster.host import Host
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.records import Device
from gpuslice_placer.views import freshness
from gpuslice_placer.views.grants import View
from gpuslice_placer.writer.pacer import Steps
from gpuslice_shared.base.units import format_size
from gpuslice_shared.protocol.messages import DeviceUse, Use

_SLACK_PERCENT = 10  # Utilisation may exceed the share by this many points before it counts as noisy.


def holdings(state: State, host: Host) -> list[View]:
    """Return a host's holdings, each with a sentence in `noisy` if it takes more than its share."""
    used = Counter[tuple[str | None, str]]()  # MiB, by slot id and GPU.
    for gpu in host.gpus:
        if gpu.status and freshness.of_gpu(gpu) != "unknown":
            for process in gpu.status.processes:
                used[process.slot, gpu.uuid] += process.memory_mib or 0
    views = []
    shared: dict[str, list[View]] = {}  # By GPU, the holdings that share its SMs.
    for slot_id, name, user, device, use in _held_devices(state, host):
        instance = device.placement or device.fixed
        view = {"name": name, "user": user, "host": host.name, "gpu": device.index, "isolation": device.isolation}
        view |= {"memory_mib": device.memory_mib, "used_mib": used[slot_id, device.gpu], "share": device.compute}
        held = host.by_uuid.get(device.gpu)
        is_read = held is not None and not freshness.is_unread(held)
        view |= {"utilization": use.utilization if use and is_read else None, "noisy": None}
        view["freshness"] = freshness.of_holding(held, slot_id, used[slot_id, device.gpu]) if held else "unknown"
        view["grant_id"] = state.owners.get(slot_id)
        if instance:
            view |= {"mig_profile": instance.profile, "mig_start": instance.start, "mig_slices": instance.size}
        if device.isolation in ("timeslice", "mps"):
            shared.setdefault(device.gpu, []).append(view)
        views.append(view)
    for neighbours in shared.values():
        _flag_noisy(neighbours)
    return views


def _held_devices(state: State, host: Host) -> Iterator[tuple[str, str, str, Device, DeviceUse | None]]:
    """Yield the slot id, holder's name, user, device and measured use of each device that is held on a host."""

    def device_use(use: Use | None, at: int) -> DeviceUse | None:
        return use.devices[at] if use and host.up and at < len(use.devices) else None

    for slot in host.slots.values():
        grant = state.grants.get(state.owners.get(slot.id, ""))
        for at, device in enumerate(slot.devices):
            yield slot.id, grant.name if grant else slot.id, slot.user, device, device_use(host.use_of(slot.id), at)
    if host.report:
        for job in host.report.slurm_jobs:
            for at, held in enumerate(host.devices_of(job)):
                if held:
                    yield job.slot, job.slot, job.user, held, device_use(job.use, at)


def _flag_noisy(neighbours: list[View]) -> None:
    """Fill in `share` and `noisy` for the holdings of one shared GPU that have memory in use on it.

    A holding's share of the SMs is its `compute`, or else its part of the memory that is granted to those holdings.
    """
    present = [each for each in neighbours if each["used_mib"]]
    granted_mib = max(1, sum(each["memory_mib"] for each in present))
    for each in present:
        each["share"] = each["share"] or round(100 * each["memory_mib"] / granted_mib)
        faults = []
        if each["used_mib"] > each["memory_mib"]:
            faults.append(f"holds {format_size(each['used_mib'])} of its {format_size(each['memory_mib'])}")
        if len(present) > 1 and (each["utilization"] or 0) > each["share"] + _SLACK_PERCENT:
            faults.append(f"takes {each['utilization']}% of the SMs, and its share is {each['share']}%")
        each["noisy"] = f"It {'; it '.join(faults)}." if faults else None


def noisy(state: State) -> Steps[list[View]]:
    """Return the fleet's noisy holdings. Only hosts with a shared GPU or a Slurm job can have any."""
    found = []
    for _, host in sorted(state.hosts.items()):
        if (host.report and host.report.slurm_jobs) or any(gpu.mode in ("timeslice", "mps") for gpu in host.gpus):
            found += [each for each in holdings(state, host) if each["noisy"]]
        yield
    return found
