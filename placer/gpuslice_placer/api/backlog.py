"""The latest changes of a stream, and the cursors from which its watchers resume."""

import asyncio
import secrets
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Generic, TypeVar

MAX_BACKLOG = 10_000
Item = TypeVar("Item")


class Backlog(Generic[Item]):
    """Numbers changes from 1, and keeps the last `MAX_BACKLOG` of them. A cursor has the form `RUN:NUMBER`."""

    def __init__(self) -> None:
        self.count = 0  # Of all changes so far, including those that are no longer kept.
        self._run_id = secrets.token_hex(4)  # Tells these cursors from those of any other stream or process.
        self._items: deque[Item] = deque(maxlen=MAX_BACKLOG)
        self._grown = asyncio.Event()  # Set, and replaced by a new event, when changes are added.

    def extend(self, items: Sequence[Item]) -> None:
        """Add changes, and wake those who wait for one."""
        self._items.extend(items)
        self.count += len(items)
        self._grown.set()
        self._grown = asyncio.Event()

    def cursor(self, number: int) -> str:
        """Return the cursor of a watcher that has seen the change with this number."""
        return f"{self._run_id}:{number}"

    def number_in(self, cursor: str) -> int | None:
        """Return the number of the change that a cursor names, or None if the cursor is not from this backlog."""
        run, _, number = cursor.partition(":")
        return int(number) if run == self._run_id and number.isdecimal() else None

    async def after(self, seen: int) -> list[Item] | None:
        """Return the changes after that number, waiting until there is one. Return None if not all are kept."""
        while seen == self.count:
            await self._grown.wait()
        behind = self.count - seen
        if not 0 < behind <= len(self._items):
            return None
        return list(islice(reversed(self._items), behind))[::-1]
