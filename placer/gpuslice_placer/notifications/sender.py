"""The task that sends one destination's messages, with each blocking call in a thread."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from math import inf

from gpuslice_placer.destinations import Destination
from gpuslice_placer.engine.model.notifications import OutboxEntry
from gpuslice_placer.notifications.channel import Channel
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import Unavailable

log = logging.getLogger(__name__)
# Apprise has time-outs for its sockets, but a server that sends a byte now and then would outlast them.
SEND_TIMEOUT_S = 60.0
_MAX_THREADS = 4  # For one destination. A thread cannot be stopped, so one that has timed out still counts.
_GAP_S = 0.1  # Between two messages to one destination, whoever they are for.


class Sender:
    """Sends what waits in one channel, a message at a time. It shares no thread with another, or with the store."""

    def __init__(self, entry: int, destination: Destination) -> None:
        self.entry = entry  # Its position in the config.
        self.channel = Channel(destination)
        self.wake = asyncio.Event()  # Set when the channel has changed.
        self._threads = threading.Semaphore(_MAX_THREADS)

    @property
    def name(self) -> str:
        """What the log calls the destination."""
        return f"notify[{self.entry}] ({self.channel.destination.scheme})"

    async def run(self, writer: Writer, on_done: Callable[[list[OutboxEntry], str], None]) -> None:
        """Send until the task is cancelled. `on_done` gets the entries that are done with, and "sent" or "failed"."""
        while True:
            self.wake.clear()
            pause = self.channel.next_at() - time.monotonic()
            if pause > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if pause == inf else pause):
                        await self.wake.wait()
                continue
            # This raises unless the placer is known to lead. If another has taken over, the outbox is now that one's.
            with suppress(Unavailable):
                await writer.wait_stored_or_undone()
                await self._send_next(on_done)
            await asyncio.sleep(_GAP_S)

    async def _send_next(self, on_done: Callable[[list[OutboxEntry], str], None]) -> None:
        message = self.channel.take(time.monotonic())
        if message is None:
            return
        error = await self.send(message.user, message.subject, message.body)
        done = self.channel.settle(message, time.monotonic(), delivered=not error)
        if error:
            sequel = "it is given up" if done else "it will be tried again"
            log.warning("%s: %r was not sent, since %s; %s", self.name, message.subject, error, sequel)
        on_done(done, "failed" if error else "sent")

    async def send(self, user: str, subject: str, body: str) -> str | None:
        """Try once to send a message, and return why that failed, or None."""
        if not self._threads.acquire(blocking=False):
            return "earlier messages to it still hang"
        destination = self.channel.destination
        outcome: Future[str | None] = Future()
        outcome.set_running_or_notify_cancel()

        def call() -> None:
            try:
                outcome.set_result(destination.send(user, f"gpuslice: {subject}", body))
            finally:
                self._threads.release()

        # Python waits for an executor's threads when it exits, so a hanging server would keep the placer from stopping.
        threading.Thread(target=call, name="notify", daemon=True).start()
        try:
            async with asyncio.timeout(SEND_TIMEOUT_S):
                return await asyncio.wrap_future(outcome)
        except TimeoutError:
            return "the server did not answer in time"
