"""Puts the processes and containers of the host's users into their slots, as pam_slurm_adopt does for Slurm."""

from contextlib import suppress

from gpuslice_agent.enforcement import host_memory
from gpuslice_agent.enforcement.attribution import tag_for
from gpuslice_agent.journal import Journal, SlotRecord
from gpuslice_agent.machine import Failure
from gpuslice_agent.slots.confinement import Confinement
from gpuslice_agent.slots.manager import SlotManager
from gpuslice_agent.system import containers
from gpuslice_shared.base import procs
from gpuslice_shared.base.errors import Denied
from gpuslice_shared.base.procs import Proc
from gpuslice_shared.base.users import uid_for, user_name

_NOT_READY = "that slot is not ready on this host"


class SlotAttacher:
    """Checks that a caller may enter a slot, and journals the entry. Every refusal is a `Denied`.

    The `uid` of each method is the caller's, as the kernel gives it.
    """

    def __init__(self, journal: Journal, slots: SlotManager, confinement: Confinement) -> None:
        self._journal = journal
        self._notices = slots.notices
        self._attribution = slots.attribution
        self._confinement = confinement

    async def attach(self, slot_id: str, pid: int, uid: int, *, supervises: bool) -> None:
        """Put one process into its user's ready slot. `supervises` marks a `gpuslice run`. It is safe to repeat."""
        slot = self._require_ready(slot_id, uid)
        process = procs.find(pid)
        if process is None or uid != procs.uid_of(pid):
            raise Denied(f"{user_name(uid)} has no process {pid} on this host")
        if (process, supervises) in slot.attached and procs.tag_of(pid) == tag_for(slot_id):
            return
        try:
            await self._confinement.confine(slot, process)
            if slot.state != "ready":  # The slot began to end while the process was being moved.
                raise Denied(_NOT_READY)
            self._record(slot, process, supervises)
        except Failure as error:
            raise Denied(f"the agent cannot take the process into its slot: {error}") from None
        procs.set_tag(pid, tag_for(slot_id))
        self._attribution.forget(pid)
        self._notices.open(slot_id)

    async def adopt(self, slot_id: str, pid: int, uid: int) -> None:
        """Attach a process that is already running, with its descendants. Root may do this for the slot's user."""
        owner = self._acting_uid(slot_id, uid)
        if self._attribution.named_elsewhere(pid, slot_id):
            raise Denied(f"process {pid} was started with the environment of another slot that is still live")
        if self._is_supervisor(pid):
            raise Denied(f"process {pid} is a `gpuslice run`, which has a slot of its own")
        old_tag = procs.tag_of(pid)
        await self.attach(slot_id, pid, owner, supervises=False)
        for child in procs.descendants(pid):
            # A descendant with another tag or another slot's environment is in a slot of its own.
            if procs.tag_of(child) == old_tag and not self._attribution.named_elsewhere(child, slot_id):
                with suppress(Denied):  # The child has exited, or is another user's.
                    await self.attach(slot_id, child, owner, supervises=False)

    async def contain(self, slot_id: str, uid: int) -> str:
        """Return the cgroup parent under which containers count to the slot, making it if need be."""
        slot = self._require_ready(slot_id, self._acting_uid(slot_id, uid))
        parent = containers.parent_for(slot_id)
        try:
            slot.contained = True
            self._journal.save_or_raise()
            await self._confinement.start_container_parent(slot, parent)
        except Failure as error:
            raise Denied(f"the agent cannot make a cgroup for the slot's containers: {error}") from None
        return parent

    def record_exit(self, slot_id: str, uid: int, code: int | None) -> None:
        """Journal the exit code of the slot's command, which each report then carries. The first code stays."""
        slot = self._require_ready(slot_id, uid)
        host_memory.report_kill(slot, self._notices)
        if slot.exit_code is None:
            slot.exit_code = code
        try:
            self._journal.save_or_raise()
        except Failure as error:
            raise Denied(str(error)) from None

    async def shelter(self, pid: int, uid: int) -> None:
        """Let the caller, which dispatches detached commands, outlive its login."""
        try:
            await self._confinement.shelter(pid, uid)
        except Failure as error:
            raise Denied(f"the agent cannot move it out of its login: {error}") from None

    def _acting_uid(self, slot_id: str, uid: int) -> int:
        """The user for whom the caller acts: root acts for the slot's user, and everyone else for themselves."""
        slot = self._journal.boot.slots.get(slot_id)
        if slot and uid == 0:
            return uid_for(slot.spec.user) or 0
        return uid

    def _is_supervisor(self, pid: int) -> bool:
        slots = self._journal.boot.slots.values()
        return any(process.pid == pid and supervises for slot in slots for process, supervises in slot.attached)

    def _require_ready(self, slot_id: str, uid: int) -> SlotRecord:
        slot = self._journal.boot.slots.get(slot_id)
        if slot is None or slot.state != "ready":
            raise Denied(_NOT_READY)
        if uid != uid_for(slot.spec.user):
            raise Denied(f"that slot is {slot.spec.user}'s, and you are {user_name(uid)}")
        return slot

    def _record(self, slot: SlotRecord, process: Proc, supervises: bool) -> None:
        """Journal the process as attached, and drop those that have exited, with two exceptions.

        The oldest stays, since its start time bounds the search of /proc for the slot's processes. An exited
        supervisor stays until a new one attaches, since that is how the slot is reported as deserted.
        """
        before = sorted(slot.attached, key=lambda entry: entry[0].start)
        kept = before[:1]
        for other, is_supervisor in before[1:]:
            if other.alive() or (is_supervisor and not supervises):
                kept.append((other, is_supervisor))
        slot.attached = [*kept, (process, supervises)]
        try:
            self._journal.save_or_raise()
        except Failure:
            slot.attached = before
            raise
