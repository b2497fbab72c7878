"""Finds the slot that a process belongs to.

No single marker is enough, since a process can shed its environment or its parent, and not every host has scopes. So
these are tried in order: the container's cgroup, the slot named in its environment, its scope, its inherited tag or
variable, an attached ancestor, and its Slurm job. A user can forge most of them, so those count only for processes of
the slot's own user.
"""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from math import inf

from gpuslice_agent.gpu.gpu import Gpu
from gpuslice_agent.gpu.nvml_client import SeenProcess
from gpuslice_agent.journal import SlotRecord
from gpuslice_agent.system import containers, scopes, slurm_procs
from gpuslice_shared.base import procs
from gpuslice_shared.base.agent_socket import ATTACHED_VARIABLE, SLOT_VARIABLE
from gpuslice_shared.base.procs import Proc
from gpuslice_shared.base.users import uid_for


def tag_for(slot_id: str) -> int:
    """Return the number with which a slot's processes are tagged. Children inherit it; see `procs.set_tag`."""
    return 2**56 + int.from_bytes(hashlib.sha256(slot_id.encode()).digest()[:7])


class _SlotMarkers:
    """Reads each kind of marker that leads from a process to one of these slots."""

    def __init__(self, slots: Mapping[str, SlotRecord]) -> None:
        self._ids = set(slots)
        self._tags = {tag_for(slot_id): slot_id for slot_id, slot in slots.items() if slot.attached}
        self._jobs = {slot.job: slot_id for slot_id, slot in slots.items() if slot.job}
        self.attached = {process: slot_id for slot_id, slot in slots.items() for process, _ in slot.attached}

    def named(self, pid: int) -> str | None:
        """The slot that the user's own launcher named in the process's environment.

        A name that `run` or `exec` set does not count here, since the process may have been attached elsewhere since.
        """
        slot_id = procs.variable(pid, SLOT_VARIABLE)
        return slot_id if slot_id in self._ids and slot_id != procs.variable(pid, ATTACHED_VARIABLE) else None

    def inherited(self, pid: int) -> str | None:
        """The slot whose scope, tag or variable the process has from an attached process. Any may be missing."""
        for slot_id in (scopes.slot_of(pid), self._tags.get(procs.tag_of(pid) or 0)):
            if slot_id in self._ids:
                return slot_id
        slot_id = procs.variable(pid, ATTACHED_VARIABLE)
        return slot_id if slot_id in self._ids else None

    def job(self, pid: int) -> str | None:
        """The slot of the Slurm job that the process is in."""
        return self._jobs.get(slurm_procs.job_of(pid) or "") if self._jobs else None

    def descent(self, pid: int) -> str | None:
        """The slot of the process's nearest attached ancestor, or its own if it is attached."""
        while self.attached and (found := procs.with_parent(pid)):
            if found[0] in self.attached:
                return self.attached[found[0]]
            pid = found[1]
        return None


class Attribution:
    """Maps the processes on GPUs to slots, and remembers each answer."""

    def __init__(self, slots: Mapping[str, SlotRecord]) -> None:
        self._slots = slots
        # Each known process and its slot, by pid. An answer holds even if the parent goes, or if the process has exited
        # and the driver still lists it.
        self._known: dict[int, tuple[Proc, str]] = {}

    def slot_of(self, seen: SeenProcess) -> str | None:
        """Return the id of the slot that a process on a GPU belongs to, or None if it is unmanaged."""
        pid = seen.pid
        process = seen.process
        if pid in self._known:
            known_process, known_slot = self._known[pid]
            if process in (None, known_process) and known_slot in self._slots:
                return known_slot
        if not (process and self._slots):
            return None
        slot_id = self.slots_of([pid])[pid]
        # The process must still be alive, or what was read may have been another's under the same pid.
        if not (slot_id and process.alive()):
            return None
        self._known[pid] = process, slot_id
        return slot_id

    def slots_of(self, pids: Iterable[int]) -> dict[int, str | None]:
        """Return the slot of each process, whether or not it is on a GPU. The answers are not remembered."""
        markers = _SlotMarkers(self._slots)
        return {pid: containers.slot_of(pid, self._slots) or self._by_markers(pid, markers) for pid in pids}

    def _by_markers(self, pid: int, markers: _SlotMarkers) -> str | None:
        slot_id = markers.named(pid) or markers.inherited(pid) or markers.descent(pid) or markers.job(pid)
        if slot_id and procs.uid_of(pid) == uid_for(self._slots[slot_id].spec.user):
            return slot_id
        # A process of another user, as after sudo, counts only if it is in the slot's own scope.
        slot_id = scopes.verified_slot_of(pid)
        return slot_id if slot_id in self._slots else None

    def charged_slot(self, gpu: Gpu, slot_id: str, seen: SeenProcess) -> str | None:
        """Return the slot whose memory a process of the slot `slot_id` counts against.

        That is its own slot, if that has this device; else its user's largest slot on the device; else None. The
        fallback is for launchers that pass on the device's name but not the slot's id.
        """
        user = self._slots[slot_id].spec.user
        theirs = [key for key, claim in gpu.claims.items() if claim.user == user and gpu.covers(claim.device, seen)]
        return max(theirs, key=lambda key: (key == slot_id, gpu.claims[key].device.memory_mib), default=None)

    def is_job(self, slot_id: str) -> bool:
        """Whether the slot stands for a Slurm job."""
        return self._slots[slot_id].job is not None

    def named_elsewhere(self, pid: int, slot_id: str) -> bool:
        """Whether the process's environment names another slot that still exists."""
        return _SlotMarkers(self._slots).named(pid) not in (None, slot_id)

    def forget(self, pid: int) -> None:
        """Drop the remembered slot of a process that has just been attached."""
        self._known.pop(pid, None)

    def known_in(self, slot_id: str) -> list[Proc]:
        """Return the processes that have been seen on a GPU and attributed to the slot."""
        return [process for process, known in self._known.values() if known == slot_id]

    def keep_only(self, pids: Iterable[int]) -> None:
        """Forget every process but these, which are those that the driver still lists."""
        self._known = {pid: self._known[pid] for pid in pids if pid in self._known}


class ProcessScan:
    """One scan of /proc, from which the processes of any of the `ending` slots can be picked."""

    def __init__(self, ending: Collection[SlotRecord], slots: Mapping[str, SlotRecord]) -> None:
        self._markers = _SlotMarkers(slots)
        self._attached_to: dict[Proc, set[str]] = {}
        for slot_id, slot in slots.items():
            for process, _ in slot.attached:
                self._attached_to.setdefault(process, set()).add(slot_id)
        self._alive: set[Proc] = set()
        self._children: dict[int, list[Proc]] = {}  # By the parent's pid.
        self._contained: dict[str, set[Proc]] = {}  # By slot id, as is the next.
        self._marked: dict[str, list[Proc]] = {}

        earliest = min(map(_first_attached_start, ending))
        any_contained = any(slot.contained for slot in ending)
        for process, parent in procs.everyone().values():
            self._alive.add(process)
            self._children.setdefault(parent, []).append(process)
            if any_contained and (container_slot := containers.slot_of(process.pid, slots)):
                self._contained.setdefault(container_slot, set()).add(process)
            marked_slot = self._markers.inherited(process.pid) if process.start >= earliest else None
            if marked_slot and self._markers.named(process.pid) in (None, marked_slot):
                self._marked.setdefault(marked_slot, []).append(process)

    def members(self, slot: SlotRecord, known: Iterable[Proc]) -> set[Proc]:
        """Return every process to signal when the slot ends, whether or not it is on a GPU.

        These are the known, attached and marked processes, their descendants that are in no other slot, and the slot's
        containers. Supervisors are spared. Another user's process counts only if its cgroup proves it to be the slot's.
        """
        slot_id, markers = slot.spec.id, self._markers

        def is_attached_elsewhere(process: Proc) -> bool:
            return any(other != slot_id for other in self._attached_to.get(process, ()))

        earliest = _first_attached_start(slot)
        found = {*known, *(process for process, _ in slot.attached)} & self._alive
        found.update(process for process in self._marked.get(slot_id, ()) if process.start >= earliest)
        # A process that was attached to several slots, as after `exec` within one, is in the one that it joined last.
        found = {each for each in found if not is_attached_elsewhere(each) or markers.inherited(each.pid) == slot_id}

        unvisited = list(found)
        while unvisited:
            for child in self._children.get(unvisited.pop().pid, ()):
                if child in found or is_attached_elsewhere(child):
                    continue
                if (markers.named(child.pid) or markers.inherited(child.pid)) in (None, slot_id):
                    found.add(child)
                    unvisited.append(child)
        return _to_signal(slot, found, self._contained.get(slot_id, set()))


def _first_attached_start(slot: SlotRecord) -> float:
    """Return when the slot's oldest attached process started. No older process can have inherited a marker."""
    return min((process.start for process, _ in slot.attached), default=inf)


def _to_signal(slot: SlotRecord, found: set[Proc], contained: set[Proc]) -> set[Proc]:
    """Choose those of a slot's processes that the agent may signal. Without root, that is only the user's own."""
    uid = uid_for(slot.spec.user)
    supervisors = {process for process, supervises in slot.attached if supervises}
    own = {process for process in (found | contained) - supervisors if procs.uid_of(process.pid) == uid}
    if os.geteuid() != 0:
        return own
    of_other_users = found - supervisors - own
    in_scope = {process for process in of_other_users if scopes.verified_slot_of(process.pid) == slot.spec.id}
    return own | contained | in_scope
