"""One host's state: it takes desired states, watches the cards, and makes reports."""

import asyncio
import logging
import time

from gpuslice_agent.card import Card
from gpuslice_agent.config import AgentConfig
from gpuslice_agent.driver import Driver
from gpuslice_agent.hardware import Hardware
from gpuslice_agent.journal import Journal
from gpuslice_agent.machine import Failure, Machine
from gpuslice_agent.slots import Slots, Spawn
from gpuslice_agent.usage import status_of
from gpuslice_shared.wire import Desired, GpuStatus, Report, Stamp

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, config: AgentConfig, machine: Machine, driver: Driver, spawn: Spawn) -> None:
        self._config, self._machine, self._spawn = config, machine, spawn
        self._journal = Journal(config.state_dir, machine.boot_id)
        self.changed = asyncio.Event()  # the placer should hear of something now
        self.hardware = Hardware(config, machine, self._journal, driver)
        self.slots = Slots(self.hardware, self._journal, machine, config.grace, spawn, self.changed)
        self._obeyed: Stamp | None = None
        self._stranger: str | None = None
        self._statuses: dict[str, tuple[object, GpuStatus]] = {}

    async def start(self) -> None:
        await self.hardware.discover()
        self.slots.resume()
        for card in self.hardware.cards.values():
            self._spawn(self._tend(card))

    def obey(self, desired: Desired) -> None:
        if not self._accepts(desired.stamp) or desired.boot_id != self._machine.boot_id:
            return
        lasting = self._journal.lasting
        if (lasting.cluster_id, lasting.term, lasting.pins) != (
            desired.stamp.cluster_id,
            desired.stamp.term,
            desired.pins,
        ):
            lasting.cluster_id, lasting.term, lasting.pins = desired.stamp.cluster_id, desired.stamp.term, desired.pins
            self._journal.save_lasting()
            for card in self.hardware.cards.values():
                if card.pin != desired.pins.get(card.uuid):
                    self._spawn(self._tend(card))
        self._obeyed = desired.stamp
        self.slots.obey(desired)

    def report(self, connection: str) -> Report:
        lasting = self._journal.lasting
        problems = [*self.hardware.problems, *filter(None, [self._journal.problem])]
        if self._stranger:
            problems.append(
                f"it obeys another cluster; to join this one, set accept_cluster: {self._stranger} in its config"
            )
        obeyed = self._obeyed
        if obeyed is None and lasting.cluster_id:
            obeyed = Stamp(cluster_id=lasting.cluster_id, term=lasting.term, generation=-1)
        return Report(
            boot_id=self._machine.boot_id,
            sequence=time.monotonic_ns(),  # rises through a restart of the agent too
            connection=connection,
            inventory_id=self.hardware.inventory().id,
            obeyed=obeyed,
            cluster_id=self._config.accept_cluster or lasting.cluster_id,
            problems=tuple(problems),
            gpus=tuple(map(self.status, self.hardware.cards.values())),
            slots=self.slots.statuses(),
        )

    def status(self, card: Card) -> GpuStatus:
        # Counting reads /proc, so it is done once per sample and change, not once per report.
        key = (
            card.sample,
            card.problem,
            tuple(card.claims),
            card.pin,
            card.pin_error,
            len(card.stuck),
            *card.record.made,
        )
        cached = self._statuses.get(card.uuid)
        if cached is None or cached[0] != key:
            cached = self._statuses[card.uuid] = key, status_of(card, self.slots.attribution)
        return cached[1]

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(self._config.poll)
            if self._journal.problem:
                self._journal.save()
            for card in list(self.hardware.cards.values()):
                if not card.lock.locked():
                    await self._poll(card)
            self.slots.attribution.keep_only(
                p.pid for card in self.hardware.cards.values() for p in card.sample.processes
            )
            if self.hardware.due_for_discovery():
                try:
                    await self.hardware.discover()
                except Failure as error:
                    log.warning("the driver cannot be read: %s", error)
                self.changed.set()

    async def _poll(self, card: Card) -> None:
        before = self._statuses[card.uuid][1] if card.uuid in self._statuses else None
        await card.refresh()
        if card.sample.processes:
            self._statuses.pop(card.uuid, None)  # one may have attached since
        if before is None or _urgent(before) != _urgent(self.status(card)):
            self.changed.set()
        if not (card.problem or card.lock.locked()):
            self.slots.fail_those_without_instances(card)
            if self.hardware.partitioners[card.uuid].needs_tending():
                self._spawn(self._tend(card))

    async def _tend(self, card: Card) -> None:
        async with card.lock:
            await self.hardware.partitioners[card.uuid].tend()
        self.changed.set()

    def _accepts(self, stamp: Stamp) -> bool:
        lasting = self._journal.lasting
        if (self._config.accept_cluster or lasting.cluster_id) not in (None, stamp.cluster_id):
            if self._stranger != stamp.cluster_id:
                log.error(
                    "a placer of another cluster is ignored; to obey it, set accept_cluster: %s", stamp.cluster_id
                )
                self._stranger = stamp.cluster_id
                self.changed.set()
            return False
        self._stranger = None
        if stamp.cluster_id != lasting.cluster_id:
            return True
        last = (self._obeyed.term, self._obeyed.generation) if self._obeyed else (lasting.term, -1)
        return (stamp.term, stamp.generation) > last


def _urgent(status: GpuStatus) -> tuple[object, ...]:
    """What the placer decides by. The rest can wait for the heartbeat."""
    pids = sorted((process.pid, process.slot or "") for process in status.processes)
    return status.problem, status.outside_mib, status.outside_compute, status.instances, status.mig_enabled, pids
