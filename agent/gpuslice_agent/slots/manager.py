"""The lifecycle of the slots on this host.

    (new)      -> preparing   The placer lists the slot, and the GPU admits it.
    (new)      -> failed      The GPU refuses it.
    preparing  -> ready       Its devices are set up, and the journal has it.
    preparing  -> failed      Setting up failed, and was rolled back.
    (new)      -> ready       The journal was lost, and the placer lists the slot as one that was ready.
    ready      -> failed      Something else destroyed its MIG instance.
    ready      -> failed      A process cannot be brought back from a suspension. A suspended slot is `ready`.
    any state  -> ending      The placer lists it as ending, or the loan of its GPU is recalled.
    ending     -> (ended)     Its processes are gone and its devices released. The record is dropped.

Absence ends nothing. A slot that the placer does not list at all is an orphan: it runs on, and its status carries its
spec, so that the placer can count it.
"""

import asyncio
import logging
from collections import ChainMap
from functools import partial
from typing import Literal

from gpuslice_agent.config import AgentConfig
from gpuslice_agent.enforcement import host_memory
from gpuslice_agent.enforcement.attribution import Attribution
from gpuslice_agent.enforcement.driver_limits import DriverLimits
from gpuslice_agent.enforcement.growth_limits import GrowthLimits
from gpuslice_agent.enforcement.memory_limit import MemoryLimiter
from gpuslice_agent.enforcement.metering import UsageMeter
from gpuslice_agent.enforcement.notices import Notices
from gpuslice_agent.enforcement.resizing import Resizer, may_change
from gpuslice_agent.gpu.gpu import NOT_SHOWN, Gpu
from gpuslice_agent.gpu.inventory import GpuInventory
from gpuslice_agent.journal import Journal, SlotRecord
from gpuslice_agent.machine import Machine, Spawn, cause_of, surviving
from gpuslice_agent.slots.checkpoints import CheckpointFiles
from gpuslice_agent.slots.preparation import SlotPreparer
from gpuslice_agent.slots.suspension import Suspender, phase_of
from gpuslice_agent.slots.termination import ProcessFinder, end_processes, grace_left
from gpuslice_agent.system import containers, scopes
from gpuslice_shared.protocol.messages import Desired, SlotSpec, SlotStatus

log = logging.getLogger(__name__)
_MAX_ENDED = 256
_FIRST_RETRY_S = 0.1
_MAX_RETRY_S = 60.0
_GATHER_ENDS_S = 0.05  # An emptied slot waits this long for others that are ending, to share one save with them.


class SlotManager:
    """Follows the placer's list of slots, and owns the parts that prepare and watch them."""

    def __init__(
        self,
        inventory: GpuInventory,
        journal: Journal,
        machine: Machine,
        config: AgentConfig,
        spawn: Spawn,
        changed: asyncio.Event,
    ) -> None:
        self._inventory = inventory
        self._journal = journal
        self._finder = ProcessFinder(journal)
        self._grace = config.grace
        self._spawn = spawn
        self._changed = changed
        self.records = journal.boot.slots

        watched = ChainMap(self.records, journal.boot.job_slots)  # Slurm jobs' slots are watched like the placer's.
        self.attribution = Attribution(watched)
        self.notices = Notices(journal, config.runtime_dir)
        self.checkpoints = CheckpointFiles(journal, config.runtime_dir)
        stops = config.overrun == "stop"
        self._resizer = resizer = Resizer(inventory, journal, self.attribution, self.notices)
        self.driver_limits = DriverLimits(scopes.CGROUPS)
        self.growth_limits = GrowthLimits(self.records, resizer, self.driver_limits)
        self.limiter = MemoryLimiter(
            inventory.gpus, watched, self.attribution, self.notices, resizer, spawn, stops=stops
        )
        self.meter = UsageMeter(watched, self.attribution, config.poll)
        self.preparer = SlotPreparer(
            inventory, journal, machine, self.attribution, self.notices, self.growth_limits, spawn, changed
        )
        self.suspender = Suspender(
            inventory,
            journal,
            machine,
            config,
            self.attribution,
            self.notices,
            self.growth_limits,
            self.meter,
            spawn,
            changed,
        )

        self._final: dict[str, SlotStatus] = {}  # The final status of ended slots, kept until the placer has it.
        # Each slot's checkpoint as of the last check. An ended slot's is kept until the placer has it.
        self._checkpointed_at: dict[str, float] = {}
        self._emptying = 0  # How many ending slots still have processes or devices.
        self._emptied: list[SlotRecord] = []  # The ending slots that only wait for their records to be dropped.
        self._listed: set[str] | None = None  # Every slot in the last desired state. None before the first.
        self._told_to_end: set[str] = set()  # Each of these is reported as ended once it has no record.
        self._deserted: set[str] = set()  # The ready slots whose supervisor was dead at the last check.

    def resume(self) -> None:
        """Finish the transitions that a crash cut short."""
        self.preparer.resume()
        self.suspender.check()
        for slot in self.records.values():
            if slot.state == "ending":
                self._spawn(self._end(slot))

    def apply_desired(self, desired: Desired) -> None:
        """End the slots that the placer lists as ending, and admit those that are new."""
        must_save = self._note_endings(desired)
        self._note_listed(desired)
        for slot_id in desired.ending:
            slot = self.records.get(slot_id)
            if slot and slot.state != "ending":
                slot.state = "ending"
                self._spawn(self._end(slot))
        wanted = {spec.id: spec for spec in desired.slots if spec.id not in self._told_to_end}
        new = []
        resized: dict[Gpu, None] = {}
        for spec in wanted.values():
            if known := self.records.get(spec.id):
                if spec.revision > known.spec.revision and known.state == "ready":
                    resized |= dict.fromkeys(self._resizer.apply(known, spec))
                    self.suspender.apply(known, spec)
                    must_save = True
                    self._changed.set()
                must_save |= _extend(known, spec)
            else:
                new.append(spec)
                # Other kinds of slot change nothing on the GPU before they are journalled as ready.
                must_save |= any(device.isolation in ("mig", "mps") for device in spec.devices)
        self.suspender.placer_heard.set()
        # A share that has outgrown its claim gets the room before a new slot does, and refused growth is stopped.
        growing = [slot for slot in self.records.values() if slot.spec.max_memory_mib] if new else []
        for gpu in resized | {gpu: None for slot in growing for gpu in self.preparer.gpus_of(slot)}:
            with surviving(gpu):
                if self.limiter.inspect(gpu):
                    self._changed.set()
        for gpu in resized:
            self._spawn(self.update_driver_limits(gpu))
        if new:
            self.preparer.admit(new)
        if must_save:
            self._journal.save()
        # A slot reports by itself once it is prepared or has ended. Only an orphan, or a listed slot that has no
        # record, needs a report now.
        if self._listed != self.records.keys():
            self._changed.set()

    async def update_driver_limits(self, gpu: Gpu) -> None:
        """Bring the driver's limits of the GPU's growing and resized shares up to date."""
        if self.growth_limits.applies_to(gpu):
            async with gpu.lock:
                with surviving(gpu):
                    await self.growth_limits.update(gpu)

    def _note_endings(self, desired: Desired) -> bool:
        """Note which listed slots are to end or must stay ended. Return whether the journal must be saved now."""
        boot = self._journal.boot
        # A placer that was restored from a backup may list a slot that has ended, and any may list a recalled one.
        revived = [spec.id for spec in desired.slots if spec.id not in self.records and spec.id in boot.ended]
        recalled = [spec.id for spec in desired.slots if spec.id in boot.recalled]
        to_end = [*desired.ending, *revived, *recalled]
        new = [slot_id for slot_id in to_end if slot_id not in self._told_to_end and slot_id not in boot.ended]
        boot.ended[:] = [*boot.ended, *new][-_MAX_ENDED:]
        self._told_to_end = set(to_end)
        # A slot that never ran here is reported as ended at once. Unless that is saved first, a late message could
        # start it after a crash.
        return any(slot_id not in self.records for slot_id in new)

    def _note_listed(self, desired: Desired) -> None:
        """Note which slots the placer knows, and drop what was kept only until it had heard of a slot's end."""
        self._listed = {spec.id for spec in desired.slots} | self._told_to_end
        recalled = self._journal.boot.recalled
        for slot_id in recalled.keys() - self._listed - self.records.keys():
            del recalled[slot_id]
        self._final = {slot_id: status for slot_id, status in self._final.items() if slot_id in self._listed}
        for slot_id in self._checkpointed_at.keys() - self._listed - self.records.keys():
            del self._checkpointed_at[slot_id]

    def recall(self, gpu: Gpu, cause: str, *, hurry: bool) -> None:
        """End the GPU's slots without waiting for the placer, which may be away. `hurry` skips the grace period."""
        slots = [slot for slot in self.records.values() if gpu in self._gpus_of(slot)]
        for slot in slots:
            slot.hurried |= hurry
        not_yet_ending = [slot for slot in slots if slot.state != "ending"]
        if not not_yet_ending:
            return
        for slot in not_yet_ending:
            slot.state = "ending"
            self._journal.boot.recalled[slot.spec.id] = cause
            self._told_to_end.add(slot.spec.id)
            self._spawn(self._end(slot))
        self.notices.tell([slot.spec.id for slot in not_yet_ending], "recalled", cause)
        self._changed.set()

    def check(self) -> None:
        """Tell ready slots of changes in their devices' health, and the placer of checkpoints and dead supervisors."""
        for slot in self.records.values():
            self._read_checkpoint(slot)
        self.suspender.check()
        ready = [slot for slot in self.records.values() if slot.state == "ready"]
        for slot in ready:
            if slot.spec.host_memory_mib and host_memory.report_kill(slot, self.notices):
                self._changed.set()
        changes = self._update_troubles(ready)
        for (device_name, trouble), slot_ids in changes.items():
            if trouble:
                self.notices.tell(slot_ids, "unhealthy", f"{device_name} is out of service: {trouble}.")
            else:
                self.notices.tell(slot_ids, "recovered", f"{device_name} is back in service.")
        deserted = {slot.spec.id for slot in ready if _is_supervisor_alive(slot) is False}
        if changes or deserted - self._deserted:
            self._changed.set()
        self._deserted = deserted

    def _read_checkpoint(self, slot: SlotRecord) -> None:
        """Note when the slot's job last saved its work, and have a report sent if that has changed."""
        touched_at = self.checkpoints.touched_at(slot)
        if touched_at is not None and touched_at != self._checkpointed_at.get(slot.spec.id):
            self._checkpointed_at[slot.spec.id] = touched_at
            self._changed.set()

    def grace_left(self, slot_id: str) -> float | None:
        """Return the seconds until the slot's processes get SIGKILL, or None unless the slot is ending."""
        slot = self.records.get(slot_id)
        return grace_left(slot, self._grace_of(slot)) if slot and slot.state == "ending" else None

    def _gpus_of(self, slot: SlotRecord) -> list[Gpu]:
        """Return the GPUs on which the slot has a claim, or to which it would return from its suspension."""
        if slot.is_suspended:
            return [gpu for gpu in self._inventory.gpus.values() if gpu.uuid == slot.spec.devices[0].gpu]
        return self.preparer.gpus_of(slot)

    def _grace_of(self, slot: SlotRecord) -> float:
        return self._grace if slot.spec.grace is None else slot.spec.grace

    def _update_troubles(self, slots: list[SlotRecord]) -> dict[tuple[str, str | None], list[str]]:
        """Bring `slot.troubles` up to date. Return the ids of the slots that changed, by device name and trouble."""
        changes: dict[tuple[str, str | None], list[str]] = {}
        for slot in slots:
            for device in slot.spec.devices:
                gpu = self._inventory.gpus.get(device.gpu)
                trouble = gpu.trouble_of(device) if gpu else NOT_SHOWN
                if slot.troubles.pop(device.gpu, None) != trouble:
                    name = str(gpu or device.gpu)
                    if trouble and device.isolation == "mig" and not (gpu and gpu.trouble):
                        name = f"The MIG instance on {name}"
                    changes.setdefault((name, trouble), []).append(slot.spec.id)
                if trouble:
                    slot.troubles[device.gpu] = trouble
        return changes

    def fail_those_without_instances(self, gpu: Gpu) -> None:
        """Fail each ready slot whose MIG instance on the GPU was destroyed by something else."""
        for slot_id, claim in gpu.claims.items():
            slot = self.records.get(slot_id)
            if slot is None or slot.state != "ready" or claim.device.isolation != "mig":
                continue
            if gpu.instance_of(claim.device):
                continue
            if any(self.attribution.slot_of(seen) == slot_id for seen in gpu.sample.processes):
                continue  # Its process is on the GPU, so the instance is there, whatever the driver says.
            slot.state = "failed"
            slot.error = f"its MIG instance on {gpu} was destroyed by something else"
            self._save_and_report()

    def statuses(self) -> tuple[SlotStatus, ...]:
        """Return the status of every slot, including those that have ended while the placer still lists them."""
        statuses = [self._status(slot) for slot in self.records.values()]
        # Until the journal says that a slot has ended, a restart would bring it back, so its room is not yet free.
        state: Literal["ending", "ended"] = "ending" if self._journal.problem else "ended"
        for slot_id in sorted(self._told_to_end - self.records.keys()):
            status = self._final.get(slot_id) or SlotStatus(id=slot_id, state=state)
            current = {
                "state": state,
                "recalled": self._journal.boot.recalled.get(slot_id),
                "checkpointed_at": self._checkpointed_at.get(slot_id),
            }
            statuses.append(status.model_copy(update=current))
        return tuple(statuses)

    def _status(self, slot: SlotRecord) -> SlotStatus:
        supervised = _is_supervisor_alive(slot)
        is_orphan = self._listed is not None and slot.spec.id not in self._listed
        return SlotStatus(
            id=slot.spec.id,
            state=slot.state,
            uuids=slot.uuids,
            env=slot.env,
            error=slot.error,
            failed_gpu=slot.failed_gpu,
            attended=supervised is True,
            deserted=supervised is False,
            exit_code=slot.exit_code,
            had_command=_had_command(slot),
            enforced_by=tuple(self.limiter.enforcer(slot, device) for device in slot.spec.devices),
            extension=slot.spec.extension,
            revision=slot.spec.revision,
            held_mib=tuple(device.memory_mib for device in slot.spec.devices)
            if may_change(slot.spec) and slot.holds
            else (),
            use=self.meter.use_of(slot),
            recalled=self._journal.boot.recalled.get(slot.spec.id),
            spec=slot.spec if is_orphan else None,
            checkpointed_at=self._checkpointed_at.get(slot.spec.id),
            phase=phase_of(slot),
            suspension_error=self.suspender.error_of(slot),
        )

    async def _end(self, slot: SlotRecord) -> None:
        """End the slot's processes, release its devices, and drop its record.

        After an error the slot stays `ending`, and so keeps its room, until a later try succeeds.
        """
        self._emptying += 1
        await self.preparer.wait_for(slot)
        pause = _FIRST_RETRY_S
        while not await self._try_to_empty(slot):
            await asyncio.sleep(pause)
            pause = min(2 * pause, _MAX_RETRY_S)
        self._emptying -= 1
        self._emptied.append(slot)
        if self._emptying:
            await asyncio.sleep(_GATHER_ENDS_S)
        self._drop_emptied()

    def _drop_emptied(self) -> None:
        """Drop the records of all emptied slots, with one save, since a save takes time for each slot of the host."""
        if not self._emptied:
            return
        for slot in self._emptied:
            del self.records[slot.spec.id]
            self._final[slot.spec.id] = SlotStatus(
                id=slot.spec.id,
                state="ended",
                exit_code=slot.exit_code,
                had_command=_had_command(slot),
                use=self.meter.use_of(slot),
            )
            if slot.attached:
                self.notices.close(slot.spec.id)
            self._read_checkpoint(slot)  # A job that saved its work during the grace has lost none.
            self.checkpoints.remove(slot.spec.id)
            log.info("slot %s has ended", slot.spec.id)
        self._emptied.clear()
        self._save_and_report()

    async def _try_to_empty(self, slot: SlotRecord) -> bool:
        """End the slot's processes and release its devices. Return whether that was done, and tell its user if not."""
        # The slot's end is saved moments after a kill, together with that of the others that are killed with it.
        tell_of_kill = partial(self.notices.tell, [slot.spec.id], "killed", save=False)
        try:
            gpus = self._gpus_of(slot)
            await end_processes(slot, self._finder, gpus, self.attribution, self._grace_of(slot), tell_of_kill)
            if slot.contained:
                await containers.remove_parent(slot.spec.id, self._inventory.scopes)
            await self.preparer.release_devices(slot)
        except Exception as error:
            cause = cause_of(error, f"slot {slot.spec.id}")
            if slot.error is None:
                slot.error = cause
                self.notices.tell([slot.spec.id], "unhealthy", f"The slot cannot be ended yet: {cause}.")
                self._changed.set()
            return False
        return True

    def _save_and_report(self) -> None:
        self._journal.save()
        self._changed.set()


def _had_command(slot: SlotRecord) -> bool:
    """Whether the slot is ending, and had a `gpuslice run` or processes that had to be stopped."""
    return slot.state == "ending" and (bool(slot.doomed) or any(supervises for _, supervises in slot.attached))


def _extend(slot: SlotRecord, spec: SlotSpec) -> bool:
    """Take over the spec's time limit if that is newer than the slot's, and return whether it was."""
    known_revision = slot.spec.extension.revision if slot.spec.extension else 0
    if spec.extension is None or spec.extension.revision <= known_revision:
        return False
    # The rest stays as admitted: a scope's devices, and so CUDA's numbering, must not change under it.
    slot.spec = slot.spec.model_copy(update={"extension": spec.extension})
    return True


def _is_supervisor_alive(slot: SlotRecord) -> bool | None:
    """Whether the slot's `gpuslice run` is alive, or None if it never had one."""
    supervisors = [process for process, supervises in slot.attached if supervises]
    return any(process.alive() for process in supervisors) if supervisors else None
