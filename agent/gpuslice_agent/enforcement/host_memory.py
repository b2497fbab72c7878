"""Tells a slot's user, and through that the placer, when the kernel has killed one of its processes for host memory."""

import re
from contextlib import suppress

from gpuslice_agent.enforcement.notices import Notices
from gpuslice_agent.journal import SlotRecord
from gpuslice_agent.system import containers, scopes
from gpuslice_shared.base.units import format_size

_KILLS = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


def report_kill(slot: SlotRecord, notices: Notices) -> bool:
    """Send a notice if the slot's cgroups have had their first OOM kill. Return whether one was sent.

    systemd removes a scope, and its counters with it, once it is empty. A `gpuslice run` keeps its slot's scope alive
    until it has given the agent the exit code, so this must be called then.
    """
    if slot.host_oom_told or not _has_kill(slot):
        return False
    slot.host_oom_told = True
    message = "The kernel killed a process of the slot, since host memory ran out."
    if slot.spec.host_memory_mib:
        message += f" The slot was granted {format_size(slot.spec.host_memory_mib)}; `--host-memory` asks for more."
    notices.tell([slot.spec.id], "out_of_memory", message)
    return True


def _has_kill(slot: SlotRecord) -> bool:
    units = [scopes.unit_of(slot.spec.id)] if slot.attached else []
    if slot.contained:
        units.append(containers.parent_for(slot.spec.id).lstrip("/"))
    for unit in units:
        version_2 = scopes.CGROUPS / scopes.SLICE / unit / "memory.events"
        version_1 = scopes.CGROUPS / "memory" / scopes.SLICE / unit / "memory.oom_control"
        for counters in (version_2, version_1):
            with suppress(OSError):
                if any(map(int, _KILLS.findall(counters.read_text()))):
                    return True
    return False
