"""aiomqtt's client, with a shorter path for each message.

aiomqtt spends four turns of the event loop and a task on each message that it sends or receives, and every grant waits
for two of each. The overrides here use aiomqtt's private names, which is why its major version is pinned.
"""

import asyncio
from typing import Any, Self

import aiomqtt


class Client(aiomqtt.Client):
    """An aiomqtt client that writes a packet at once if it can, and hands a message straight to its reader."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._news = asyncio.Event()  # Set when a message has arrived, or the connection has ended.

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._disconnected.add_done_callback(lambda _: self._news.set())
        return self

    async def next_message(self) -> aiomqtt.Message:
        """Return the next message. Raise MqttError once the connection has ended and none is left."""
        if not self._queue.empty():
            await asyncio.sleep(0)  # A backlog must not keep the event loop from other work.
        while self._queue.empty():
            if self._disconnected.done():
                raise aiomqtt.MqttError("Disconnected during message iteration") from self._disconnected.exception()
            self._news.clear()
            await self._news.wait()
        return self._queue.get_nowait()

    @property
    def messages(self) -> aiomqtt.MessagesIterator:
        """The incoming messages, for one reader."""
        return _Messages(self)

    def _on_message(self, *arguments: Any, **named: Any) -> None:
        super()._on_message(*arguments, **named)
        self._news.set()

    # An answer may arrive after its caller has timed out or was cancelled. aiomqtt would log that with a traceback.

    def _on_subscribe(self, client: Any, userdata: Any, mid: int, *arguments: Any, **named: Any) -> None:
        if mid in self._pending_subscribes:
            super()._on_subscribe(client, userdata, mid, *arguments, **named)

    def _on_unsubscribe(self, client: Any, userdata: Any, mid: int, *arguments: Any, **named: Any) -> None:
        if mid in self._pending_unsubscribes:
            super()._on_unsubscribe(client, userdata, mid, *arguments, **named)

    def _on_socket_register_write(self, client: Any, userdata: Any, sock: Any) -> None:
        """Write the packet that paho has just queued, and leave to the event loop only what the socket cannot take.

        paho calls this only if no earlier packet is queued. So nobody waits for `on_publish` yet, and paho can be
        spared building its costly arguments. Until the broker has answered, the caller is the thread that connects.
        """
        if self._connected.done():
            client.on_publish = None
            try:
                client.loop_write()
            finally:
                client.on_publish = self._on_publish
        if client.want_write() and client.socket():
            super()._on_socket_register_write(client, userdata, sock)

    def _on_socket_close(self, *arguments: Any, **named: Any) -> None:
        # The socket of a client that was cancelled while it was connecting is closed only at exit, after the loop.
        if not self._loop.is_closed():
            super()._on_socket_close(*arguments, **named)


class _Messages(aiomqtt.MessagesIterator):
    _client: Client

    async def __anext__(self) -> aiomqtt.Message:
        return await self._client.next_message()
