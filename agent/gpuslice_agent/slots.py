"""A slot's life on its host: admitted, prepared, attached to, and ended."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any

from gpuslice_agent.attribution import Attribution, members
from gpuslice_agent.card import Card
from gpuslice_agent.hardware import Hardware
from gpuslice_agent.journal import Journal, SlotRecord
from gpuslice_agent.machine import Failure, Machine
from gpuslice_agent.usage import status_of
from gpuslice_shared import procs
from gpuslice_shared.accounts import uid_for, user_name
from gpuslice_shared.errors import Denied
from gpuslice_shared.procs import Proc
from gpuslice_shared.wire import Desired, DeviceSpec, SlotSpec, SlotStatus

log = logging.getLogger(__name__)
_REPORT_FIRST_S = 0.002
Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class Slots:
    def __init__(
        self, hardware: Hardware, journal: Journal, machine: Machine, grace: float, spawn: Spawn, changed: asyncio.Event
    ) -> None:
        self._hardware, self._journal, self._machine = hardware, journal, machine
        self._grace, self._spawn, self._changed = grace, spawn, changed
        self.records = journal.boot.slots
        self.attribution = Attribution(self.records)
        self._preparing: dict[str, asyncio.Task[None]] = {}
        self._listed: set[str] | None = None
        self._told_to_end: set[str] = set()

    def resume(self) -> None:
        """Finish what a crash cut short."""
        for slot in self.records.values():
            if slot.state == "preparing":
                self._preparing[slot.spec.id] = self._spawn(self._prepare(slot))
            elif slot.state == "ending":
                self._spawn(self._end(slot))

    def obey(self, desired: Desired) -> None:
        self._told_to_end = set(desired.ending)
        self._listed = {spec.id for spec in desired.slots} | self._told_to_end
        ending = [slot for id_ in desired.ending if (slot := self.records.get(id_)) and slot.state != "ending"]
        for slot in ending:
            slot.state = "ending"
            self._spawn(self._end(slot))
        new = [spec for spec in desired.slots if spec.id not in self.records]
        for spec in new:
            self._admit(spec)
        if any(device.isolation in ("mig", "mps") for spec in new for device in spec.devices):
            self._journal.save()  # other slots change nothing before they are journalled as ready
        # Otherwise the next heartbeat will do, since a slot that is prepared or ended reports by itself.
        if self._listed != self.records.keys():
            self._changed.set()

    def attach(self, slot_id: str, pid: int, uid: int, *, supervises: bool) -> None:
        slot, process = self.records.get(slot_id), procs.find(pid)
        if slot is None or slot.state != "ready" or process is None:
            raise Denied("that slot is not ready on this host")
        if uid != uid_for(slot.spec.user):
            raise Denied(f"that slot is {slot.spec.user}'s, and you are {user_name(uid)}")
        # The first stays, dead or alive: no process of the slot is older.
        slot.attached = [*slot.attached[:1], *(a for a in slot.attached[1:] if a[0].alive()), (process, supervises)]
        self._journal.save()

    def fail_those_without_instances(self, card: Card) -> None:
        for slot_id, claim in card.claims.items():
            slot = self.records[slot_id]
            if slot.state == "ready" and claim.device.isolation == "mig" and not card.instance_of(claim.device):
                if any(self.attribution.slot_of(seen.pid) == slot_id for seen in card.sample.processes):
                    continue  # its process is on the card, so the instance is there, whatever the driver says
                slot.state, slot.error = "failed", f"its MIG instance on {card} was destroyed by something else"
                self._save()

    def statuses(self) -> tuple[SlotStatus, ...]:
        ended = (SlotStatus(id=slot_id, state="ended") for slot_id in self._told_to_end - self.records.keys())
        return (*map(self._status, self.records.values()), *ended)

    def _status(self, slot: SlotRecord) -> SlotStatus:
        return SlotStatus(
            id=slot.spec.id,
            state=slot.state,
            uuids=slot.uuids,
            env=slot.env,
            error=slot.error,
            failed_gpu=slot.failed_gpu,
            attended=any(supervises and process.alive() for process, supervises in slot.attached),
            spec=slot.spec if self._listed is not None and slot.spec.id not in self._listed else None,
        )

    def _admit(self, spec: SlotSpec) -> None:
        slot = self.records[spec.id] = SlotRecord(spec=spec)
        for device in spec.devices:
            if device.isolation == "mps" and self._daemon_uid(spec) is None:
                return self._fail(slot, None, f"{spec.user} has no account, and an MPS daemon runs as its user")
            try:
                card = self._card(device)
                card.admit(device, spec.user, multi_user=self._hardware.multi_user)
            except Failure as error:
                return self._fail(slot, device, str(error))
            card.claim_from([slot])
        self._preparing[spec.id] = self._spawn(self._prepare(slot))
        return None

    async def _prepare(self, slot: SlotRecord) -> None:
        uuids, env = [], dict(self._machine.slot_env)
        try:
            for device in slot.spec.devices:
                card = self._card(device)
                async with card.lock:
                    await self._check_outsiders(card, device, slot.spec.id)
                    uuid, variables = await self._hardware.partitioners[card.uuid].prepare(
                        device, self._daemon_uid(slot.spec)
                    )
                uuids.append(uuid)
                env |= variables
        except (Failure, OSError) as error:
            await self._vacate(slot)
            if slot.state == "preparing":
                self._fail(slot, device, str(error))
        else:
            if slot.state == "preparing":
                slot.state, slot.uuids, slot.env = "ready", tuple(uuids), env
                log.info("slot %s of %s is ready on %s", slot.spec.id, slot.spec.user, ", ".join(uuids) or "no GPU")
                # The caller need not wait for the disk: after a crash, preparing it again changes nothing.
                self._changed.set()
                await asyncio.sleep(_REPORT_FIRST_S)
                self._journal.save()
        finally:
            del self._preparing[slot.spec.id]

    async def _check_outsiders(self, card: Card, device: DeviceSpec, slot_id: str) -> None:
        """The placer decided on a report that may be a second old."""
        # A time-slice share locks nobody out, so a newer sample would only narrow a race that stays open anyway.
        if device.isolation != "timeslice":
            await card.refresh()
        status = status_of(card, self.attribution, slot_id)
        if status.problem:
            raise Failure(status.problem)
        if device.isolation == "mig":
            ours = card.instance_of(device)
            taken = ours is not None and any(i.busy and i.uuid == ours.uuid for i in status.instances)
        elif device.isolation == "exclusive" or (device.isolation == "mps" and not card.mps):
            taken = status.outside_compute
        else:
            granted = sum(claim.device.memory_mib for claim in card.claims.values())
            taken = granted + status.outside_mib > (card.facts.usable_mib or 0)
        if taken:
            raise Failure("a process outside any slot has taken the room")

    def _fail(self, slot: SlotRecord, device: DeviceSpec | None, error: str) -> None:
        if device:
            error = f"{self._hardware.cards.get(device.gpu, device.gpu)} could not be prepared: {error}"
        self._unclaim(slot)
        slot.state, slot.error, slot.failed_gpu = "failed", error, device.gpu if device else None
        log.warning("slot %s failed: %s", slot.spec.id, error)
        self._save()

    async def _end(self, slot: SlotRecord) -> None:
        if preparing := self._preparing.get(slot.spec.id):
            await preparing
        await self._end_processes(slot)
        await self._vacate(slot)
        del self.records[slot.spec.id]
        log.info("slot %s has ended", slot.spec.id)
        self._save()

    async def _end_processes(self, slot: SlotRecord) -> None:
        deadline, pause = time.monotonic() + self._grace, 0.005
        told: set[Proc] = set()
        while True:
            on_gpu = await self._gpu_pids(slot)
            known = {*told, *(process for pid in on_gpu if (process := procs.find(pid)))}
            others = [other for other in self.records.values() if other is not slot]
            alive = await asyncio.to_thread(members, slot, known, others) if known or slot.attached else set()
            if not (alive or on_gpu):
                return
            late = time.monotonic() > deadline
            for process in alive if late else alive - told:
                # A client that handles SIGTERM keeps its context for the grace period, so that it can save its work.
                if process.pid in on_gpu and (late or not procs.handles(process.pid, signal.SIGTERM)):
                    for mps in [card.mps for card in self._cards(slot) if card.mps]:
                        await mps.terminate_client(process.pid)
                process.signal(signal.SIGKILL if late else signal.SIGTERM)
                process.signal(signal.SIGCONT)
            told |= alive
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.25)

    async def _gpu_pids(self, slot: SlotRecord) -> set[int]:
        pids: set[int] = set()
        for card in self._cards(slot):
            await card.refresh()
            if not card.problem:
                listed = (seen.pid for seen in card.sample.processes if not (card.mps and card.mps.is_server(seen.pid)))
                pids.update(pid for pid in listed if self.attribution.slot_of(pid) == slot.spec.id)
        return pids

    async def _vacate(self, slot: SlotRecord) -> None:
        """Take away what was set up for the slot alone."""
        cards = self._cards(slot)
        self._unclaim(slot)
        for card in cards:
            async with card.lock:
                await self._hardware.partitioners[card.uuid].tend()

    def _unclaim(self, slot: SlotRecord) -> None:
        for card in self._cards(slot):
            del card.claims[slot.spec.id]
        slot.holds = False

    def _cards(self, slot: SlotRecord) -> list[Card]:
        return [card for card in self._hardware.cards.values() if slot.spec.id in card.claims]

    def _card(self, device: DeviceSpec) -> Card:
        if device.gpu not in self._hardware.cards:
            raise Failure("the driver does not show it")
        return self._hardware.cards[device.gpu]

    def _daemon_uid(self, spec: SlotSpec) -> int | None:
        if not any(device.isolation == "mps" for device in spec.devices):
            return None
        return self._machine.daemon_uid("root" if self._hardware.multi_user else spec.user)

    def _save(self) -> None:
        self._journal.save()
        self._changed.set()
