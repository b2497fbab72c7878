"""Keeps the page of `top` up to date. Calls run in a thread, so that the keys work while the placer is hung."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from gpuslice._models import Overview
from gpuslice_shared.base.errors import BadInput, Unavailable

# A call that takes longer is reported, but it stays open, so that a placer that is only slow is still heard.
_PATIENCE_S = 3.0

Choice = tuple[object, ...]  # What a page was asked for with: the view, and then the filter and the like.


class Feed:
    """The placer's last page, and the call that fetches the next. It is readable, for `select`, when a call ends."""

    def __init__(self, page: Overview, choice: Choice, interval: float) -> None:
        self.page = page
        self.choice = choice  # What `page` is the answer to.
        self.received_at = time.time()
        self.problem: str | None = None  # Why `page` is out of date, as a sentence.
        self._interval = interval
        self._call: Future[Overview] | None = None
        self._asked = choice
        self._due = time.monotonic() + interval  # When the next call is to start, or the open one is overdue.
        self._thread = ThreadPoolExecutor(1)
        self._readable, self._writable = os.pipe()

    def fileno(self) -> int:
        return self._readable

    def close(self) -> None:
        """Wait for the open call. Close its client first, which ends it."""
        self._thread.shutdown()
        os.close(self._readable)
        os.close(self._writable)

    def advance(self, choice: Choice, fetch: Callable[[], Overview]) -> float | None:
        """Take an answer that has come, and call `fetch` if it is time or the choice is new.

        Return the seconds after which to advance again, or None if only the call's end is awaited.
        """
        if self._call and self._call.done():
            self._take(self._call)
        now = time.monotonic()
        if not self._call and (choice != self._asked or now >= self._due):
            self._asked = choice
            self._due = now + _PATIENCE_S
            self._call = self._thread.submit(fetch)
            self._call.add_done_callback(lambda _: os.write(self._writable, b"."))
        if now < self._due:
            return self._due - now
        self.problem = "The placer is not answering."
        return None

    def _take(self, call: Future[Overview]) -> None:
        os.read(self._readable, 1)
        self._call = None
        self._due = time.monotonic() + self._interval
        try:
            self.page = call.result()
        except (Unavailable, BadInput) as error:
            message = str(error).rstrip(".")
            self.problem = f"{message[:1].upper()}{message[1:]}."
        else:
            self.choice, self.received_at, self.problem = self._asked, time.time(), None
