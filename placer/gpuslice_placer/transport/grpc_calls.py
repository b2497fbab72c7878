"""The gRPC calls that are under way, so that a placer that stops can let them end."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakSet

import grpc

_END_TIMEOUT_S = 1.0


class OpenCalls(grpc.aio.ServerInterceptor):
    """Keeps the task of each call.

    `Server.stop` cancels the calls, but returns before their tasks have ended. If the event loop closes on one of
    them, gRPC logs that as an error with a traceback.
    """

    def __init__(self) -> None:
        self._tasks: WeakSet[asyncio.Task[Any]] = WeakSet()

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if task := asyncio.current_task():
            self._tasks.add(task)
        return await continuation(details)

    async def wait_ended(self) -> None:
        """Wait for the calls of a server that has been stopped."""
        if tasks := set(self._tasks):
            await asyncio.wait(tasks, timeout=_END_TIMEOUT_S)
