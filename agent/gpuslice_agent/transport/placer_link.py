"""The agent's MQTT connection to the placer: desired state comes in, and inventories and reports go out.

No message is acknowledged. Each report describes the whole host and is repeated at every heartbeat, so a lost one costs
only time. The inventory is large and rarely changes, so reports name it by id, and it is sent only when the placer may
lack it.
"""

import asyncio
import logging
import secrets
from contextlib import suppress

import aiomqtt

from gpuslice_agent.agent import Agent
from gpuslice_agent.config import AgentConfig
from gpuslice_shared.protocol import topics
from gpuslice_shared.protocol.messages import Desired, Hello, Offline
from gpuslice_shared.runtime.mqtt import Connection, Dropped, UnknownVersion, decode, unless_cancelled

log = logging.getLogger(__name__)


class PlacerLink(Connection):
    """The agent's side of the protocol. `Connection` reconnects, and calls `will`, `receive` and `send`."""

    def __init__(self, agent: Agent, config: AgentConfig) -> None:
        super().__init__(config.broker, f"gpuslice-agent-{config.host}", [topics.desired(config.host), topics.HELLO])
        self._agent = agent
        self._host = config.host
        self._heartbeat = config.heartbeat
        # Each session has a random id, so that the placer can ignore the late will of an earlier session.
        self._connection = ""
        self._sent_inventory: str | None = None  # The id of the inventory that the placer should have.

    def will(self) -> aiomqtt.Will:
        """Begin a new session, and return the message that the broker is to publish if it breaks."""
        self._connection = secrets.token_hex(8)
        return aiomqtt.Will(*self._offline_message())

    async def receive(self, client: aiomqtt.Client, topic: str, payload: bytes) -> None:
        """Handle one message from the placer."""
        if topic == topics.HELLO:  # A placer has connected, and wants every host's report.
            decode(Hello, payload)
            self._agent.changed.set()
        elif topic == topics.desired(self._host):
            desired = self._decode_desired(payload)
            if desired.inventory_id is None:  # The placer lacks this host's inventory.
                self._sent_inventory = None
                self._agent.changed.set()
            self._agent.apply_desired(desired)
        else:
            raise Dropped("malformed", "it is not for this host")

    async def send(self, client: aiomqtt.Client) -> None:
        """Publish a report at each change and each heartbeat, for as long as the session lasts."""
        self._sent_inventory = None
        try:
            while unless_cancelled():
                self._agent.changed.clear()  # It is cleared first, so that a change during the publish is not lost.
                await self._publish_report(client)
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._heartbeat):
                        await self._agent.changed.wait()
        except asyncio.CancelledError:
            # The broker sends no will after a clean disconnection, so the agent sends that message itself.
            with suppress(aiomqtt.MqttError):
                await client.publish(*self._offline_message(), timeout=0.5)
            raise

    async def _publish_report(self, client: aiomqtt.Client) -> None:
        report = self._agent.report(self._connection)
        if self._sent_inventory != report.inventory_id:
            inventory = self._agent.inventory.describe()  # No await lies between the two, so the report names this one.
            self._sent_inventory = inventory.id
            await client.publish(topics.from_host(self._host, "inventory"), inventory.model_dump_json())
        await client.publish(topics.from_host(self._host, "report"), report.model_dump_json())

    def _decode_desired(self, payload: bytes) -> Desired:
        """Parse a desired state. One of an unknown protocol version is logged once, and shown in reports."""
        try:
            desired = decode(Desired, payload)
        except UnknownVersion as error:
            if self._agent.protocol_problem is None:
                log.error("the placer %s", error)
                self._agent.protocol_problem = f"its placer {error}"
                self._agent.changed.set()
            raise
        self._agent.protocol_problem = None
        return desired

    def _offline_message(self) -> tuple[str, str]:
        """The topic and payload that tell the placer that this session has ended."""
        return topics.from_host(self._host, "offline"), Offline(connection=self._connection).model_dump_json()
