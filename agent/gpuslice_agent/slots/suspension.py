"""Suspends a ready slot's processes into host memory, and resumes them, as `SlotSpec.suspended` asks.

These are the values of `SuspensionRecord.step`. Each is journalled before it begins and is safe to repeat, so an agent
that starts again goes on from the step that it finds. An unfinished suspension first waits for a desired state.

    lock         Every process of the slot on the GPU is locked, before any is copied.
    checkpoint   Each is copied to host memory. The step ends once the driver lists none of them on the GPU.
    suspended    The slot has no claim on the GPU. In every other step it has.
    claim        The slot has its claim again, and waits until the driver shows the memory free.
    restore      Each process is copied back.
    unlock       Each is unlocked, and the record is dropped.

A suspension that fails or is called off goes on at `restore` or `unlock`. A process that cannot be brought back fails
its slot. The processes' CPU threads run on throughout, so one may first use the GPU while its slot is suspended. It is
then suspended too, or stopped, since the memory is another slot's by then.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from gpuslice_agent.config import AgentConfig
from gpuslice_agent.enforcement.attribution import Attribution
from gpuslice_agent.enforcement.growth_limits import GrowthLimits
from gpuslice_agent.enforcement.memory_limit import TERM_TO_KILL_S, stop
from gpuslice_agent.enforcement.metering import UsageMeter
from gpuslice_agent.enforcement.notices import Notices
from gpuslice_agent.gpu.checkpoint_client import Call, Outcome, call_driver
from gpuslice_agent.gpu.gpu import NOT_SHOWN, Gpu
from gpuslice_agent.gpu.inventory import GpuInventory
from gpuslice_agent.journal import CudaProcess, Journal, SlotRecord, SuspensionRecord, SuspensionStep
from gpuslice_agent.machine import Failure, Machine, Spawn, cause_of
from gpuslice_agent.slots.suspension_memory import SuspensionMemory
from gpuslice_shared.base import procs
from gpuslice_shared.base.procs import Proc
from gpuslice_shared.base.users import uid_for
from gpuslice_shared.protocol.messages import SlotSpec, SuspensionPhase

log = logging.getLogger(__name__)
_MAX_WORKERS = 8  # A slot's processes are handled side by side, up to this many.
_MAX_ROUNDS = 4  # A suspension fails if processes are still on the GPU after this many rounds of checkpoints.
_MAX_TRIES = 3  # A process is given up once a restore or an unlock has failed this often.
_Action = Callable[[SlotRecord, Gpu, SuspensionRecord], Awaitable[None]]


class Suspender:
    """Runs one task for each slot whose processes are not where its spec wants them."""

    def __init__(
        self,
        inventory: GpuInventory,
        journal: Journal,
        machine: Machine,
        config: AgentConfig,
        attribution: Attribution,
        notices: Notices,
        growth_limits: GrowthLimits,
        meter: UsageMeter,
        spawn: Spawn,
        changed: asyncio.Event,
    ) -> None:
        self._inventory = inventory
        self._journal = journal
        self._machine = machine
        self._config = config
        self._notices = notices
        self._growth_limits = growth_limits
        self._meter = meter
        self._spawn = spawn
        self._changed = changed
        self._memory = SuspensionMemory(machine, attribution, inventory.scopes)
        self._busy: set[str] = set()  # The slots that have a task.
        self._waits: dict[str, str] = {}  # Why a slot's task cannot go on yet, by the slot's id.
        self.placer_heard = asyncio.Event()  # Set once this process has applied a desired state.

    def apply(self, slot: SlotRecord, spec: SlotSpec) -> None:
        """Act on a newer revision of the slot's spec. The caller saves the journal."""
        slot.spec = slot.spec.model_copy(update={"suspended": spec.suspended, "copy_mib": spec.copy_mib})
        slot.suspension_failure = None
        if slot.suspension and slot.is_suspended and not spec.suspended:
            with suppress(Failure):  # It comes before the new slots of the same message. Its task tries again.
                self._claim(slot, self._gpu_of(slot), slot.suspension)
        self._follow(slot)

    def check(self) -> None:
        """Start whatever is due: after a restart, or for a process that has come onto a suspended slot's GPU."""
        for slot in self._journal.boot.slots.values():
            if slot.suspension or slot.spec.suspended:
                self._follow(slot)

    def error_of(self, slot: SlotRecord) -> str | None:
        """Return why the slot's resume or rollback waits, or, once it runs again, why its suspension failed."""
        return self._waits.get(slot.spec.id) or (None if slot.suspension else slot.suspension_failure)

    def _follow(self, slot: SlotRecord) -> None:
        if slot.spec.id not in self._busy and self._has_work(slot):
            self._busy.add(slot.spec.id)
            self._spawn(self._converge(slot))

    def _has_work(self, slot: SlotRecord) -> bool:
        record = slot.suspension
        if slot.state != "ready":
            return False
        if record is None:
            return _is_wanted(slot)
        if record.unverified or not (slot.is_suspended and _is_wanted(slot)):
            return True
        gpu = self._inventory.gpus.get(slot.spec.devices[0].gpu)
        return gpu is not None and bool(self._newcomers(slot, gpu))

    async def _converge(self, slot: SlotRecord) -> None:
        """Take steps until the slot is as its spec says. A step that raises is tried again after a poll."""
        slot_id = slot.spec.id
        if self._awaits_placer(slot):
            log.info("slot %s was being suspended, and that goes on once the placer has repeated its order", slot_id)
        try:
            while self._has_work(slot):
                try:
                    await self._take_step(slot)
                    self._note_wait(slot_id, None)
                except Exception as error:
                    self._note_wait(slot_id, cause_of(error, f"slot {slot_id}"))
                    await asyncio.sleep(self._config.poll)
            if slot.state == "ending" and slot.suspension and slot.suspension.step in ("lock", "unlock"):
                await self._call("Unlock", slot, slot.suspension.alive())  # They can then save their work in the grace.
        finally:
            self._busy.discard(slot_id)
            self._waits.pop(slot_id, None)

    def _awaits_placer(self, slot: SlotRecord) -> bool:
        """Whether the slot's unfinished suspension rests only on the journal of an earlier agent.

        That order may be void. On a full disk its failure is reported without being saved, and the placer then takes
        the work to be running.
        """
        is_unfinished = slot.suspension is None or slot.suspension.step in ("lock", "checkpoint")
        return _is_wanted(slot) and is_unfinished and not self.placer_heard.is_set()

    async def _take_step(self, slot: SlotRecord) -> None:
        record = slot.suspension
        if self._awaits_placer(slot):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.placer_heard.wait(), self._config.poll)
            return
        if record is None:
            await self._begin(slot)
            return
        actions: dict[SuspensionStep, _Action] = {
            "lock": self._suspend,
            "checkpoint": self._suspend,
            "suspended": self._stay_or_claim,
            "claim": self._wait_for_room,
            "restore": self._restore,
            "unlock": self._unlock,
        }
        action = self._verify if record.unverified else actions[record.step]
        await action(slot, self._gpu_of(slot), record)

    # Suspending.

    async def _begin(self, slot: SlotRecord) -> None:
        """Refuse the suspension if it is seen to be impossible before any process is touched, or else begin it."""
        record = SuspensionRecord(step="lock", copy_mib=slot.spec.copy_mib)
        try:
            self._require_suspendable(slot)
            gpu = self._gpu_of(slot)
            await gpu.refresh()
            self._memory.require_all_freed(slot, gpu)
            self._add_listed(slot, gpu, record)
            _require_not_stopped(record.alive())
            _require(await self._call("GetState", slot, record.alive()), "running", "locked")
        except Exception as error:
            self._note_failure(slot, error)
            self._save_and_report()
            return
        if slot.state == "ready" and _is_wanted(slot):
            slot.suspension = record
            self._meter.forget_activity(slot.spec.id)

    def _require_suspendable(self, slot: SlotRecord) -> None:
        if [device.isolation for device in slot.spec.devices] not in (["exclusive"], ["timeslice"]):
            raise Failure("only one whole GPU or one time-slice share can be suspended")
        if not self._inventory.offers_suspension:
            raise Failure("`gpuslice selftest` has not passed its check of suspension with this host's driver")
        if self._gpu_of(slot).facts.unified_memory:
            raise Failure("its GPU's memory is the host's, so a suspension would free none")
        if not self._machine.privileged and os.geteuid() != uid_for(slot.spec.user):
            raise Failure("the agent needs root to suspend another user's processes")

    async def _suspend(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord) -> None:
        """Take the slot off its GPU, or turn back if that fails or is no longer wanted."""
        try:
            is_off_gpu = await self._empty_gpu(slot, gpu, record)
        except Exception as error:
            self._note_failure(slot, error)
            is_off_gpu = False
        if is_off_gpu:
            await self._give_up_claim(slot, gpu, record)
        else:
            # A rollback goes ahead even on a full disk. The step that is saved leads to the same end.
            record.step = "unlock" if record.step == "lock" else "restore"
            self._save_and_report()

    async def _empty_gpu(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord) -> bool:
        """Checkpoint the slot's processes until the driver lists none. Return False if that is called off."""
        for _ in range(_MAX_ROUNDS):
            if not _goes_on(slot):
                return False
            await self._lock(slot, gpu, record, record.alive())
            self._memory.require_all_freed(slot, gpu)
            if not _goes_on(slot):
                return False
            if self._add_listed(slot, gpu, record):
                continue  # A process has come meanwhile, and all are locked before any is copied.
            record.step = "checkpoint"
            await self._checkpoint(slot, gpu, record, record.alive())
            # The driver's list, and not the call's result, is the proof that the memory is free.
            self._memory.require_all_freed(slot, gpu)
            if not self._memory.on_gpu(slot, gpu):
                return True
            if not self._add_listed(slot, gpu, record):
                await asyncio.sleep(self._config.poll)
        raise Failure(f"the driver still lists its processes on {gpu}")

    async def _lock(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord, processes: list[Proc]) -> None:
        """Lock these processes of the record, and take a sample, in which their sizes are final."""
        record.copy_mib = max(record.copy_mib, slot.spec.copy_mib)
        self._memory.require_host_memory(slot, gpu, record)
        self._journal.save_or_raise()
        await self._memory.allow_copy(slot, record, record.copy_mib)
        _require(await self._call("Lock", slot, processes), "locked", "checkpointed")
        await gpu.refresh()

    async def _checkpoint(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord, processes: list[Proc]) -> None:
        """Copy these locked processes of the record to host memory, and take a sample."""
        self._memory.require_host_memory(slot, gpu, record)
        self._journal.save_or_raise()
        _require(await self._call("Checkpoint", slot, processes), "checkpointed")
        await gpu.refresh()

    def _add_listed(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord) -> bool:
        """Put the slot's processes on the GPU into the record, with their sizes. Return whether any was new."""
        sizes = {each.process: each.mib for each in record.processes if each.process.alive()}
        known = len(sizes)
        for seen in self._memory.on_gpu(slot, gpu):
            if seen.process and seen.process.alive():
                sizes[seen.process] = max(sizes.get(seen.process, 0), seen.memory_mib or 0)
        record.processes = [CudaProcess(process=process, mib=mib) for process, mib in sizes.items()]
        return len(sizes) > known

    async def _give_up_claim(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord) -> None:
        record.step = "suspended"
        gpu.claims.pop(slot.spec.id, None)
        self._save_and_report()
        log.info("slot %s is suspended", slot.spec.id)
        async with gpu.lock:
            await self._inventory.partitioners[gpu.uuid].reconcile()

    def _note_failure(self, slot: SlotRecord, error: Exception) -> None:
        cause = cause_of(error, f"slot {slot.spec.id}")
        log.warning("slot %s is not suspended: %s", slot.spec.id, cause)
        if slot.spec.suspended:
            slot.suspension_failure = cause

    # While suspended.

    async def _stay_or_claim(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord) -> None:
        """Claim the GPU if the slot is to resume. For as long as it has no claim, keep its processes off the GPU."""
        try:
            if not _is_wanted(slot):
                self._claim(slot, gpu, record)
        finally:
            if slot.is_suspended and self._newcomers(slot, gpu):
                await self._suspend_newcomers(slot, gpu, record)

    def _newcomers(self, slot: SlotRecord, gpu: Gpu) -> list[Proc]:
        """Return the live processes that a suspended slot has on the GPU, less those that have been killed."""
        listed = [] if gpu.problem else [seen.process for seen in self._memory.on_gpu(slot, gpu)]
        return [process for process in listed if process and process.alive() and process not in slot.doomed]

    async def _suspend_newcomers(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord) -> None:
        await gpu.refresh()
        newcomers = self._newcomers(slot, gpu)
        if not newcomers:
            return
        try:
            self._add_listed(slot, gpu, record)
            _require_not_stopped(newcomers)
            await self._lock(slot, gpu, record, newcomers)
            self._add_listed(slot, gpu, record)
            await self._checkpoint(slot, gpu, record, newcomers)
            if set(newcomers) & set(self._newcomers(slot, gpu)):
                await asyncio.sleep(self._config.poll)
                await gpu.refresh()
            if set(newcomers) & set(self._newcomers(slot, gpu)):
                raise Failure(f"the driver still lists it on {gpu}")
        except Exception as error:
            names = " and ".join(_name(process) for process in newcomers)
            cause = cause_of(error, f"slot {slot.spec.id}")
            message = f"gpuslice stopped {names}, which began to use {gpu} while the slot was suspended: {cause}."
            self._notices.tell([slot.spec.id], "overrun", message)
            await asyncio.gather(*(stop(gpu, process, TERM_TO_KILL_S) for process in newcomers))
            slot.doomed = slot.doomed | set(newcomers)
        self._changed.set()

    # Resuming.

    def _claim(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord) -> None:
        """Claim the slot's device again, as a new slot would."""
        try:
            gpu.admit(slot.spec.devices[0], slot.spec.user, multi_user=self._inventory.multi_user)
        except Failure as error:
            raise Failure(f"{gpu} cannot take it back yet: {error}") from None
        record.step = "claim"
        gpu.claim_from([slot])

    async def _wait_for_room(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord) -> None:
        """Put the GPU into the slot's mode, and go on to the restore if the driver shows the room free."""
        if _is_wanted(slot):  # The resume was called off, and nothing has been restored.
            await self._give_up_claim(slot, gpu, record)
            return
        self._journal.save_or_raise()
        async with gpu.lock:
            if slot.state != "ready":
                return
            await self._growth_limits.update(gpu)  # No neighbour may still be able to grow into the claim.
            await self._inventory.partitioners[gpu.uuid].prepare(slot.spec.devices[0], None)
            await gpu.refresh()
        self._memory.require_share_free(slot, gpu)
        self._memory.require_gpu_memory(slot, gpu, record)
        _require_not_stopped(record.alive())
        if not _is_wanted(slot):
            record.step = "restore"
            self._journal.save()

    async def _restore(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord) -> None:
        await gpu.refresh()
        self._memory.require_gpu_memory(slot, gpu, record)
        if await self._bring_back("Restore", slot, record, "locked", "running"):
            record.step = "unlock"
            record.tries = 0
            self._journal.save()

    async def _unlock(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord) -> None:
        if not await self._bring_back("Unlock", slot, record, "running"):
            return
        try:
            await self._memory.allow_copy(slot, record, 0)
        except Failure as error:
            log.warning("slot %s keeps the memory limit that allowed for its copy: %s", slot.spec.id, error)
        await gpu.refresh()  # The report that confirms the resume then shows the processes too.
        slot.suspension = None
        self._waits.pop(slot.spec.id, None)
        self._save_and_report()
        log.info("slot %s runs again", slot.spec.id)

    async def _bring_back(self, call: Call, slot: SlotRecord, record: SuspensionRecord, *goals: str) -> bool:
        """Make a call on each process, and return whether all are then in one of the states `goals`.

        If one is not, this raises `Failure` so that the step is tried again, or in the end fails the slot.
        """
        _require_not_stopped(record.alive())
        if slot.state != "ready":
            return False
        outcomes = await self._call(call, slot, record.alive())
        left = {process: each for process, each in outcomes.items() if not (each.state in goals or each.is_not_cuda)}
        if not left:
            return True
        process = max(left, key=lambda process: left[process].state == "failed")
        outcome = left[process]
        # Neither of these says anything about the process's GPU state, and either can pass.
        if not (outcome.cuda_unusable or procs.is_stopped(process.pid)):
            record.tries += 1
        if outcome.state != "failed" and record.tries < _MAX_TRIES:
            raise Failure(_describe(process, outcome))
        if slot.state == "ready":
            slot.state = "failed"
            slot.error = f"its work cannot go on after its suspension: {_describe(process, outcome)}"
            self._notices.tell([slot.spec.id], "unhealthy", f"The slot has failed, since {slot.error}.")
            self._changed.set()
        return False

    async def _verify(self, slot: SlotRecord, gpu: Gpu, record: SuspensionRecord) -> None:
        """Drop the processes that do not use CUDA from a record that was inferred after the loss of the journal."""
        outcomes = await self._call("GetState", slot, record.alive())
        for process, outcome in outcomes.items():
            if outcome.state is None and not outcome.is_not_cuda:
                raise Failure(_describe(process, outcome))
        uses_cuda = {process for process, outcome in outcomes.items() if outcome.state}
        record.processes = [each for each in record.processes if each.process in uses_cuda]
        record.unverified = False
        self._journal.save()

    # Shared by the steps.

    async def _call(self, call: Call, slot: SlotRecord, processes: list[Proc]) -> dict[Proc, Outcome]:
        """Make a call on each process, and return the outcomes of those that have not exited.

        The calls run side by side, since a process that works with others may not answer while one of those is locked.
        """
        workers = asyncio.Semaphore(_MAX_WORKERS)
        gpu_uuid = slot.spec.devices[0].gpu

        async def call_on(process: Proc) -> Outcome:
            async with workers:
                return await call_driver(self._machine, call, process, gpu_uuid, self._config.suspend_timeout)

        outcomes = await asyncio.gather(*map(call_on, processes))
        return {process: outcome for process, outcome in zip(processes, outcomes, strict=True) if process.alive()}

    def _gpu_of(self, slot: SlotRecord) -> Gpu:
        gpu = self._inventory.gpus.get(slot.spec.devices[0].gpu)
        if gpu is None:
            raise Failure(f"its GPU cannot be used: {NOT_SHOWN}")
        return gpu

    def _note_wait(self, slot_id: str, cause: str | None) -> None:
        if self._waits.get(slot_id) == cause:
            return
        if cause is None:
            del self._waits[slot_id]
        else:
            log.info("slot %s waits: %s", slot_id, cause)
            self._waits[slot_id] = cause
        self._changed.set()

    def _save_and_report(self) -> None:
        self._journal.save()
        self._changed.set()


def phase_of(slot: SlotRecord) -> SuspensionPhase:
    """Return the phase that the slot's status carries."""
    if not slot.spec.suspended:
        return "resuming" if slot.suspension else "running"
    if slot.is_suspended:
        return "suspended"
    return "running" if slot.suspension_failure and not slot.suspension else "suspending"


def _is_wanted(slot: SlotRecord) -> bool:
    """Whether the slot is to be suspended. After a failure, it is not until the placer sends a new revision."""
    return slot.spec.suspended and slot.suspension_failure is None


def _goes_on(slot: SlotRecord) -> bool:
    """Whether a suspension that has begun is still wanted."""
    return slot.state == "ready" and _is_wanted(slot)


def _require(outcomes: dict[Proc, Outcome], *states: str) -> None:
    """Raise `Failure` unless each call has succeeded and left its process in one of these states."""
    for process, outcome in outcomes.items():
        if outcome.error or outcome.state not in states:
            raise Failure(_describe(process, outcome))


def _require_not_stopped(processes: Iterable[Proc]) -> None:
    """Raise `Failure` if a process is stopped. One of its own threads serves the driver's calls, so they would hang."""
    for process in processes:
        if procs.is_stopped(process.pid):
            raise Failure(f"{_name(process)} is stopped, as by Ctrl-Z or a debugger")


def _describe(process: Proc, outcome: Outcome) -> str:
    if outcome.state == "failed":
        return f"the driver has broken {_name(process)}" + (f" ({outcome.error})" if outcome.error else "")
    return f"for {_name(process)}, {outcome.error or f'the driver reports the state {outcome.state}'}"


def _name(process: Proc) -> str:
    return f"process {process.pid} ({procs.name_of(process.pid)!r})"
