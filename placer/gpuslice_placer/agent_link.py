"""The placer's end of MQTT: it takes in agents' reports, and sends each host its desired state.

A desired state lists everything that the placer wants on one host, and a report everything that the host has. Each is
complete, so a lost message is made up for by the next one.

**Fencing.** Each desired state has a stamp: the cluster's id, the placer's term, and a generation that rises with each
stamp. An agent applies a state only if it is of its own cluster and its (term, generation) is higher than that of the
last one. So it ignores both a delayed message and a placer that has been deposed. Each report names the last stamp that
the agent applied, in `obeyed`, and the placer compares that with its own:

| The agent's stamp           | How that comes about                     | What the placer does                       |
|-----------------------------|------------------------------------------|--------------------------------------------|
| is the one last sent        | The agent is up to date.                 | Nothing.                                   |
| is older                    | A message was lost, or is on its way.    | Sends the same state again.                |
| has a higher term           | The database was restored from a backup. | Stores a yet higher term, and stamps anew. |
| has only a later generation | The same, and the term was used before.  | Jumps past it, and stamps anew.            |
| is impossibly high          | The host is faulty, or lies.             | Keeps its own stamps, and sends nothing.   |

A deposed placer cannot use this to take over again, since storing a term is itself a fenced write.

**Take-up.** An agent that has no journal of its boot puts a `take_up_id` into its reports. The placer answers with a
`TakeUp` in the desired state, from which the agent rebuilds the journal.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import aiomqtt

from gpuslice_placer.engine.cluster.host import Host
from gpuslice_placer.engine.cluster.state import Changes, State
from gpuslice_placer.engine.handlers import agent_reports, hosts, resets
from gpuslice_placer.engine.model.records import Grant, Slot
from gpuslice_placer.writer.clock_check import ClockCheck
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import Unavailable
from gpuslice_shared.protocol import topics
from gpuslice_shared.protocol.messages import (
    Desired,
    DeviceSpec,
    Extension,
    Hello,
    Inventory,
    KnownSlot,
    Offline,
    Report,
    SlotSpec,
    Stamp,
    TakeUp,
)
from gpuslice_shared.runtime.mqtt import BrokerConfig, Connection, Dropped, UnknownVersion, decode, unless_cancelled
from gpuslice_shared.spec.fields import host_name

log = logging.getLogger(__name__)
_PROBE_EVERY_S = 0.5
# A report may raise the term and the generation only up to these. They are far above any real value, and far enough
# below the integers' limits that a host which lies cannot use the numbers up.
_MAX_TERM = 2**30
_MAX_GENERATION = 2**52


class _GrantSpecs(NamedTuple):
    """The specs of one grant's slots on one host, and the record that they were built from."""

    grant: Grant
    by_slot: dict[str, SlotSpec]


class _Outbox:
    """The desired states that wait to be published on one broker."""

    def __init__(self) -> None:
        self.unsent: dict[str, Desired] = {}  # By host. A newer state replaces one that is still unsent.
        self.wake = asyncio.Event()
        self.quiet = True  # Whether no message has come from this broker since the last probe.


class AgentLink(Connection):
    """The placer's connections to its brokers."""

    def __init__(self, writer: Writer, config: BrokerConfig) -> None:
        super().__init__(config, f"gpuslice-placer-{writer.cluster_id}", [topics.FROM_ALL])
        self._writer = writer
        self.clock_check = ClockCheck(writer)
        self.report_arrived = asyncio.Event()  # Set, and replaced by a new event, after each report.
        self._generation = _random_jump()
        self._desired: dict[str, Desired] = {}  # Each host's last durable state, which is safe to send again.
        self._specs: dict[str, dict[str, _GrantSpecs]] = {}  # The last that were built, by host and grant id.
        self._inventories: dict[str, Inventory] = {}  # Those that have arrived and that no report has named yet.
        self._outboxes: dict[aiomqtt.Client, _Outbox] = {}  # One for each broker that is connected.
        self._routes: dict[str, _Outbox] = {}  # By host, the broker that its last report came through.
        self._take_up_ids: dict[str, str | None] = {}  # By host, the `take_up_id` of its last report.
        # By host, the boot id and sequence of its last report that `_has_forgotten_its_work`. The engine never sees
        # such a report, and so cannot tell that those before it are stale.
        self._take_up_asked: dict[str, tuple[str, int]] = {}
        self.version_problems: dict[str, str] = {}  # By host, why its agent's protocol version is not understood.
        # The ids of resets that a caller is waiting for. Only these are sent, so none outlives its call or this placer.
        self._awaited_resets: list[str] = []
        writer.listeners.append(self._on_changes)
        writer.clock.broker_lost()  # Until the first connection is made.

    async def run(self) -> None:
        """Stay connected to every broker at once, so that each agent may choose any."""
        async with asyncio.TaskGroup() as tasks:
            for address in dict.fromkeys(self._config.address):
                tasks.create_task(self._stay_connected([address]), name=f"MQTT link to {address}")

    def stamp_of(self, name: str) -> Stamp | None:
        """Return the stamp of the host's last durable desired state, if it has one."""
        return self._desired[name].stamp if name in self._desired else None

    @contextmanager
    def sending_reset(self, name: str, reset_id: str) -> Iterator[None]:
        """Include a reset in the host's desired state while this block runs, if the host's record has that reset."""
        self._awaited_resets.append(reset_id)
        try:
            yield
        finally:
            self._awaited_resets.remove(reset_id)
            self._request_sync(name)

    async def send(self, client: aiomqtt.Client) -> None:
        """Ask every agent for a report, and then publish desired states for as long as this connection lasts."""
        outbox = self._outboxes.setdefault(client, _Outbox())
        self._writer.clock.broker_heard()
        self._writer.apply(hosts.await_reports)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._probe(client, outbox), name="MQTT probe")
                await client.publish(topics.HELLO, Hello().model_dump_json())
                while True:
                    while unless_cancelled() and outbox.unsent:
                        name = next(iter(outbox.unsent))
                        await client.publish(topics.desired(name), outbox.unsent.pop(name).model_dump_json())
                    outbox.wake.clear()
                    await outbox.wake.wait()
        finally:
            del self._outboxes[client]
            if self._outboxes:
                self._writer.apply(hosts.await_reports)  # This broker's hosts need time to turn to another.
            else:
                self._writer.clock.broker_lost()

    async def _probe(self, client: aiomqtt.Client, outbox: _Outbox) -> None:
        """Check that a quiet broker still answers, to tell a broker that hangs from hosts that are silent.

        The probe unsubscribes from a topic that was never subscribed to, which needs no rights and changes nothing.
        """
        while unless_cancelled():
            outbox.quiet = True
            await asyncio.sleep(_PROBE_EVERY_S)
            if outbox.quiet:
                await client.unsubscribe(topics.HELLO)
                self._writer.clock.broker_heard()

    async def receive(self, client: aiomqtt.Client, topic: str, payload: bytes) -> None:
        """Handle an agent's message. The topic alone names the sender, since that is what the broker's ACL checks."""
        self._writer.clock.broker_heard()
        try:
            name, kind = topics.sender(topic)
            host_name(name)
        except ValueError:
            raise Dropped("malformed", "the topic names no host") from None
        host = self._writer.engine.state.hosts.get(name)
        if outbox := self._outboxes.get(client):
            outbox.quiet = False
            if kind == "report":
                self._routes[name] = outbox
        try:
            await self._dispatch(name, kind, host, payload)
        except UnknownVersion as error:
            if name not in self.version_problems:
                log.error("host %s %s", name, error)
            self.version_problems[name] = str(error)
            if host:
                host.complaints = (f"its agent {error}",)
            raise
        if self.version_problems.pop(name, None) and host:
            host.complaints = ()

    async def _dispatch(self, name: str, kind: str, host: Host | None, payload: bytes) -> None:
        """Decode a message and act on it by its kind. An `offline` from an earlier connection is ignored."""
        if kind == "report":
            await self._on_report(name, host, decode(Report, payload))
        elif kind == "inventory":
            self._inventories[name] = decode(Inventory, payload)
        elif kind == "offline":
            connection = decode(Offline, payload).connection
            if host and host.report and host.report.connection == connection:
                self._writer.apply(lambda engine: hosts.mark_down(engine, host))
        else:
            raise Dropped("malformed", "no such kind of message")

    async def _on_report(self, name: str, host: Host | None, report: Report) -> None:
        """Apply a host's report to the engine, and send its desired state again if the agent does not have it."""
        if host and agent_reports.is_stale(host, report):
            return
        # A delayed report could end a slot that the agent has since taken up again, and its room would be given twice.
        boot_id, sequence = self._take_up_asked.get(name, (None, 0))
        if report.boot_id == boot_id and report.sequence < sequence:
            return
        if not self.clock_check.admits(name, report):
            self._announce_report()
            return
        inventory = self._find_inventory(name, host, report.inventory_id)
        if inventory is None:
            # A state that names no boot commands nothing. It only makes the agent send its inventory.
            self._publish(name, Desired(stamp=self._next_stamp(), boot_id=None, inventory_id=None))
            return
        obedient = report.cluster_id in (None, self._writer.cluster_id)
        self._take_up_ids[name] = report.take_up_id if obedient else None
        if obedient and host and _has_forgotten_its_work(host, report):
            self._take_up_asked[name] = report.boot_id, report.sequence
        else:
            self._inventories.pop(name, None)
            self._writer.apply(
                lambda engine: agent_reports.apply_report(engine, name, inventory, report, obedient=obedient)
            )
            self._close_finished_resets(name)
        self._announce_report()

        agent_generation = await self._get_ahead_of(report.obeyed)
        desired = self._desired.get(name)
        if desired is None or self._is_outdated(desired, agent_generation) or self._lacks_take_up(name, desired):
            self._request_sync(name)
        elif obedient and report.obeyed != desired.stamp:
            self._publish(name, desired)

    def _announce_report(self) -> None:
        self.report_arrived.set()
        self.report_arrived = asyncio.Event()

    def _find_inventory(self, name: str, host: Host | None, inventory_id: str) -> Inventory | None:
        """Return the inventory that a report names, if it has just arrived or is the host's stored one."""
        for inventory in (self._inventories.get(name), host.inventory if host else None):
            if inventory and inventory.id == inventory_id:
                return inventory
        return None

    async def _get_ahead_of(self, obeyed: Stamp | None) -> int:
        """Raise this placer's term or generation, if need be, so that its next stamp is higher than `obeyed`.

        Return the generation that the agent has reached in this placer's term, or -1 if it has obeyed none in it.
        """
        writer = self._writer
        if obeyed is None or obeyed.cluster_id != writer.cluster_id:
            return -1
        if obeyed.term > max(_MAX_TERM, writer.term) or obeyed.generation > max(_MAX_GENERATION, self._generation):
            raise Dropped("malformed", "no placer has given the command that it says it obeys")
        if obeyed.term > writer.term:
            await self._raise_term_above(obeyed.term)
        if obeyed.term != writer.term:
            return -1
        # After a restore from a backup, an earlier placer may have had this very term, and got further in it.
        if obeyed.generation > self._generation:
            self._generation = obeyed.generation + _random_jump()
        return obeyed.generation

    def _is_outdated(self, desired: Desired, agent_generation: int) -> bool:
        """Whether a desired state must be built anew, because sending it again would not do."""
        if desired.stamp.term != self._writer.term or desired.stamp.generation < agent_generation:
            return True  # The agent would ignore its stamp.
        # A reset that nobody awaits is still listed if its withdrawal was lost with a commit that failed.
        return desired.resets != self._only_awaited(desired.resets)

    def _lacks_take_up(self, name: str, desired: Desired) -> bool:
        """Whether the host's agent waits for a `TakeUp` that this desired state does not have."""
        return self._take_up_ids[name] not in (None, desired.take_up and desired.take_up.id)

    def _request_sync(self, name: str) -> None:
        """Have the host's desired state built anew, with a new stamp, and sent after the next commit."""
        self._writer.apply(lambda engine: engine.request_sync(name))

    def _only_awaited(self, resets_by_gpu: dict[str, str]) -> dict[str, str]:
        return {uuid: reset_id for uuid, reset_id in resets_by_gpu.items() if reset_id in self._awaited_resets}

    def _close_finished_resets(self, name: str) -> None:
        """Reopen the host's GPUs whose reset has an outcome, or can no longer begin.

        An agent that has obeyed a state without a reset ignores all older states, so it can never begin that reset.
        """
        host = self._writer.engine.state.hosts.get(name)
        desired = self._desired.get(name)
        if host is None or not host.record.resets:
            return
        withdrawn: set[str] = set()
        if desired and host.report and host.report.obeyed == desired.stamp:
            withdrawn = set(host.record.resets.values()) - {*desired.resets.values(), *self._awaited_resets}
        self._writer.apply(lambda engine: resets.close_finished(engine.state, name, withdrawn))

    async def _raise_term_above(self, term: int) -> None:
        """Store a term above `term`. If the store refuses, the agent's next report leads here again."""
        try:
            _, self._writer.term = await self._writer.in_store(lambda store: store.next_term(term + 1))
        except Unavailable as error:
            log.error("%s", error)

    def _on_changes(self, changes: Changes) -> Callable[[], None]:
        """Build the desired states that a commit changes, and return a function that sends them once it is durable."""
        known = self._writer.engine.state.hosts
        wanted = {
            name: self._build_desired(known[name]) if name in known else None for name in sorted(changes.hosts_to_sync)
        }

        def announce() -> None:
            for name, desired in wanted.items():
                if desired is None:
                    self._desired.pop(name, None)
                    self._specs.pop(name, None)
                else:
                    if desired.resets:  # A caller may have left during the commit.
                        desired = desired.model_copy(update={"resets": self._only_awaited(desired.resets)})
                    self._desired[name] = desired
                    self._publish(name, desired)

        return announce

    def _publish(self, name: str, desired: Desired) -> None:
        """Queue a state on the host's broker. If that broker has gone, the host's next report has it sent again."""
        if outbox := self._routes.get(name):
            outbox.unsent[name] = desired
            outbox.wake.set()

    def _next_stamp(self) -> Stamp:
        self._generation += 1
        return Stamp(cluster_id=self._writer.cluster_id, term=self._writer.term, generation=self._generation)

    def _wanted_specs(self, host: Host) -> tuple[SlotSpec, ...]:
        """Return the specs of the host's slots that are not ending. Only those of changed grants are built again."""
        state = self._writer.engine.state
        earlier = self._specs.get(host.name, {})
        by_grant: dict[str, list[Slot]] = {}
        wanted = [slot for slot in host.slots.values() if slot.state != "ending"]
        for slot in wanted:
            by_grant.setdefault(state.owners[slot.id], []).append(slot)
        current = {}
        for grant_id, slots in by_grant.items():
            grant = state.grants[grant_id]
            # A record is immutable and includes its slots, so the same object gives the same specs.
            if grant_id in earlier and earlier[grant_id].grant is grant:
                current[grant_id] = earlier[grant_id]
            else:
                current[grant_id] = _GrantSpecs(grant, _specs_of_members(grant, slots))
        self._specs[host.name] = current
        return tuple(current[state.owners[slot.id]].by_slot[slot.id] for slot in wanted)

    def _build_desired(self, host: Host) -> Desired:
        specs = self._wanted_specs(host)
        take_up_id = self._take_up_ids.get(host.name)
        return Desired(
            stamp=self._next_stamp(),
            boot_id=host.record.boot_id,
            inventory_id=host.inventory.id,
            slots=specs,
            ending=tuple(slot.id for slot in host.slots.values() if slot.state == "ending"),
            pins=host.record.pins,
            resets=self._only_awaited(host.record.resets),
            offers_take_up=True,
            reads_groups=True,
            take_up=_take_up(self._writer.engine.state, host, take_up_id, specs) if take_up_id else None,
        )


def _has_forgotten_its_work(host: Host, report: Report) -> bool:
    """Whether the report is from an agent that has lost its journal, on a host with slots or pins.

    Such a report is not applied. It shows the slots' processes as unmanaged, and their MIG instances as free to grant.
    """
    has_work = bool(host.slots or host.record.pins)
    return report.take_up_id is not None and report.boot_id == host.record.boot_id and has_work


def _take_up(state: State, host: Host, take_up_id: str, wanted: Sequence[SlotSpec]) -> TakeUp:
    """Return what the placer knows of the host's slots and MIG instances. `wanted` lacks the slots that are ending."""
    specs = {spec.id: spec for spec in wanted}
    for slot in host.slots.values():
        if slot.id not in specs and slot.id in state.owners:  # An ending slot keeps its grace.
            specs[slot.id] = _slot_spec(slot, state.grant_of(slot.id), ())
    slots = tuple(
        KnownSlot(
            spec=_as_booked(specs.get(slot.id) or _slot_spec(slot, None, ()), slot),
            # The state of an ending slot no longer tells, but a slot gets the other two only by becoming ready.
            was_ready=slot.state == "ready" or bool(slot.uuids) or slot.host_epoch is not None,
            uuids=slot.uuids,
            env=slot.env,
            enforced_by=slot.enforced_by,
            noticed=slot.noticed,
        )
        for slot in host.slots.values()
    )
    found = tuple(instance.uuid for instances in host.record.found.values() for instance in instances if instance.uuid)
    return TakeUp(id=take_up_id, slots=slots, found=found)


def _as_booked(spec: SlotSpec, slot: Slot) -> SlotSpec:
    """Return the spec as of before an unanswered resize, so that the agent still checks the new size."""
    if slot.resize_to_mib is None:
        return spec
    pairs = zip(spec.devices, slot.devices, strict=True)
    devices = tuple(wanted.model_copy(update={"memory_mib": booked.memory_mib}) for wanted, booked in pairs)
    return spec.model_copy(update={"devices": devices, "revision": slot.revision - 1})


def _random_jump() -> int:
    """Return a random step for the generation, so that two placers with one term do not use the same stamps."""
    return int(secrets.token_hex(4), 16)


def _specs_of_members(grant: Grant, slots: Sequence[Slot]) -> dict[str, SlotSpec]:
    """Return, by id, the specs of a grant's slots on one host. Each names the further GPUs that the others have."""
    gpus = {device.gpu for slot in slots for device in slot.devices}
    return {
        slot.id: _slot_spec(slot, grant, tuple(sorted(gpus - {device.gpu for device in slot.devices})))
        for slot in slots
    }


def _slot_spec(slot: Slot, grant: Grant | None, peers: tuple[str, ...]) -> SlotSpec:
    """Return what the agent needs to know of a slot. One that is abandoned has no `grant`."""
    devices = tuple(
        DeviceSpec(
            gpu=device.gpu,
            isolation=device.isolation,
            memory_mib=slot.resize_to_mib or device.memory_mib,
            compute=device.compute,
            placement=device.placement,
            fixed=device.fixed.uuid if device.fixed else None,
        )
        for device in slot.own_devices
    )
    return SlotSpec(
        id=slot.id,
        user=slot.user,
        devices=devices,
        millicores=slot.millicores,
        host_memory_mib=slot.host_memory_mib - slot.copy_mib,
        extension=_extension(grant) if grant else None,
        peer_gpus=peers,
        grant=grant.name if grant else None,
        revision=slot.revision,
        max_memory_mib=slot.max_memory_mib,
        refused_growth=slot.refused_growth,
        grace=grant.request.grace if grant else None,
        suspended=slot.phase in ("suspending", "suspended"),
        copy_mib=slot.copy_mib,
    )


def _extension(grant: Grant) -> Extension | None:
    """Return what the agent is to remember of the grant's time limit, if that has changed since its submission."""
    if not (grant.revision and grant.request.time_limit):
        return None
    since = grant.suspension.since if grant.suspension else None
    return Extension(
        revision=grant.revision,
        time_limit=grant.request.time_limit,
        suspended_seconds=grant.suspended_seconds,
        suspended_after=None if since is None else max(0.0, since - grant.start(since)),
    )
