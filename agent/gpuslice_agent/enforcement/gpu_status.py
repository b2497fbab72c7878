"""Builds a GPU's status for the report, dividing its memory between slots and unmanaged processes."""

from collections import Counter
from collections.abc import Container
from typing import Literal

from gpuslice_agent.enforcement.attribution import Attribution
from gpuslice_agent.enforcement.exemptions import Exemptions
from gpuslice_agent.gpu.gpu import Gpu
from gpuslice_agent.gpu.nvml_client import SeenInstance, SeenProcess
from gpuslice_shared.base import procs
from gpuslice_shared.base.users import user_name
from gpuslice_shared.protocol.messages import GpuStatus, Instance, Loan, Process

NOISE_MIB = 256  # Up to this much unlisted memory is taken to be the driver's own.
HIDDEN_PROCESS_MIB = 1024  # More than this is taken to be a process that the agent cannot see.
_MAX_LISTED = 256


def unlisted_mib(gpu: Gpu) -> int:
    """Return the memory in use that no listed process accounts for. Under MIG this is taken to be 0."""
    sample = gpu.sample
    listed = sum(seen.memory_mib or 0 for seen in sample.processes)
    return 0 if sample.mig_enabled else max(0, (sample.used_mib or 0) - listed)


def status_of(
    gpu: Gpu, attribution: Attribution, unused: Container[str] = (), exemptions: Exemptions | None = None
) -> GpuStatus:
    """Build the GPU's status from its last sample. `unused` has the slots that nothing can be running in yet.

    `outside_mib` is all that no grant covers: unmanaged processes, slots' overruns, and hidden processes.
    """
    sample = gpu.sample
    loan = gpu.loan
    stale = gpu.is_stale
    processes = [_process(gpu, seen, attribution, exemptions) for seen in sample.processes]
    mib_by_slot: Counter[str | None] = Counter()
    unmanaged = []
    busy_instances = set()
    for seen, process in zip(sample.processes, processes, strict=True):
        mib_by_slot[process.slot] += process.memory_mib or 0
        if process.slot is None and process.kind != "mps_server":
            unmanaged.append(process)
            busy_instances.add(seen.instance)

    outside_mib = sum(process.memory_mib or 0 for process in unmanaged)
    for slot_id, claim in gpu.claims.items():
        outside_mib += max(0, mib_by_slot[slot_id] - claim.device.memory_mib)
    hidden_mib = _update_hidden_mib(gpu, mib_by_slot, unused)
    if hidden_mib > NOISE_MIB:
        outside_mib += hidden_mib

    processes.sort(key=lambda process: -(process.memory_mib or 0))
    return GpuStatus(
        uuid=gpu.uuid,
        problem="it is being reset" if gpu.resetting else gpu.trouble,
        used_mib=None if stale else sample.used_mib,
        utilization=None if stale else sample.utilization,
        stale=stale,
        last_read_at=gpu.sampled_at if stale else None,
        mig_enabled=sample.mig_enabled,
        mig_pending=sample.mig_pending,
        outside_mib=outside_mib,
        outside_compute=any(process.kind == "compute" for process in unmanaged) or hidden_mib > HIDDEN_PROCESS_MIB,
        processes=tuple(processes[:_MAX_LISTED]),
        instances=tuple(_instance(gpu, seen, busy=seen.id in busy_instances) for seen in sample.instances),
        pin=gpu.pin,
        pin_error=gpu.pin_error,
        withheld=gpu.withheld,
        reset=None if gpu.resetting else gpu.record.reset,
        loan=Loan(job=loan.job, user=loan.user, until=loan.until, returning=loan.recalled) if loan else None,
    )


def _update_hidden_mib(gpu: Gpu, mib_by_slot: Counter[str | None], unused: Container[str]) -> int:
    """Return the unlisted memory that cannot be any slot's, and remember how much was there before the slots.

    Where the driver hides processes, a slot that shows none may still be using its whole grant. It cannot account
    for memory that was in use before it came, though.
    """
    unlisted = unlisted_mib(gpu)
    maybe_of_slots = sum(
        claim.device.memory_mib
        for slot_id, claim in gpu.claims.items()
        if not mib_by_slot[slot_id] and slot_id not in unused
    )
    gpu.record.hidden_mib = min(gpu.record.hidden_mib, unlisted) if maybe_of_slots else unlisted
    return max(gpu.record.hidden_mib, unlisted - maybe_of_slots)


def _process(gpu: Gpu, seen: SeenProcess, attribution: Attribution, exemptions: Exemptions | None) -> Process:
    server = gpu.mps is not None and gpu.mps.is_server(seen.pid)
    slot = None if server else attribution.slot_of(seen)
    claim = gpu.claims.get(slot or "")
    # A slot's process that strays onto another device counts as unmanaged there.
    if claim is None or not gpu.covers(claim.device, seen):
        slot = None
    uid = procs.uid_of(seen.pid) if seen.process and seen.process.alive() else None
    return Process(
        pid=seen.pid,
        user=None if uid is None else user_name(uid),
        kind="mps_server" if server else seen.kind,
        memory_mib=seen.memory_mib,
        slot=slot,
        exempt=bool(exemptions and not (slot or server) and (gpu.is_unmanaged or exemptions.is_exempt(seen))),
    )


def _instance(gpu: Gpu, seen: SeenInstance, *, busy: bool) -> Instance:
    placement = gpu.own_placement(seen)
    origin: Literal["found", "stuck", "made"] = "found"
    if placement is not None:
        origin = "stuck" if placement in gpu.stuck else "made"
    names = {profile.id: profile.name for profile in gpu.facts.profiles}
    return Instance(
        uuid=seen.uuid,
        profile=names.get(-1 if seen.profile_id is None else seen.profile_id) or seen.name or "unknown",
        profile_id=seen.profile_id,
        start=seen.start,
        size=seen.size,
        memory_mib=seen.memory_mib,
        sms=seen.sms,
        origin=origin,
        busy=busy,
        problem=gpu.health.fault(seen.id),
        cap_minors=gpu.capabilities(seen),
    )
