"""A local copy of the placer's services, which a thread keeps up to date from `Watch`."""

import threading
import time
from collections.abc import Mapping
from typing import Self

from gpuslice._internal import watch_services_until_outage
from gpuslice._models import Service
from gpuslice._operations import RETRY_PAUSE_S, Unsupported
from gpuslice._sync import Client
from gpuslice_shared.base.errors import Error, Unavailable

_POLL_INTERVAL_S = 0.5  # This is for a placer of release 0.3.0, whose `Watch` has no services.
_REFUSED_PAUSE_S = 2.0
_QUIET_OUTAGE_S = 5.0  # A restart, or the search for the leader, is over within this time, and is no problem.


class ServiceFeed:
    """Follows the placer's services for the length of a `with` block. It tries again after every error."""

    def __init__(self, client: Client) -> None:
        self._client = client
        # By name, or None before the first snapshot. It is replaced, never changed, since another thread reads it.
        self.services: Mapping[str, Service] | None = None
        self.problem: Error | None = None  # Why `services` may be out of date.
        self._failing_since: float | None = None
        self._changed = threading.Event()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._follow, name="watch", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()  # A thread that waits for a change ends when the client is closed.

    def wait(self, timeout: float) -> None:
        """Wait until `services` has changed since the last call, but for at most `timeout` seconds."""
        if self._changed.wait(timeout):
            self._changed.clear()

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                try:
                    self._watch()
                except Unsupported:
                    self._poll()
            except Unavailable as error:
                self._failing_since = self._failing_since or time.monotonic()
                if time.monotonic() - self._failing_since >= _QUIET_OUTAGE_S:
                    self.problem = error
            except Exception as error:  # If this thread died, its readers would go by old endpoints for ever.
                self.problem = error if isinstance(error, Error) else Error(f"the watch has failed: {error!r}")
                self._closed.wait(_REFUSED_PAUSE_S)
            self._closed.wait(RETRY_PAUSE_S)

    def _watch(self) -> None:
        services: dict[str, Service] = {}
        for change in watch_services_until_outage(self._client):
            if change.service_snapshot:
                services = {each.name: each for each in change.service_snapshot.services}
            elif change.service:
                services[change.service.name] = change.service
            elif change.removed_service:
                services.pop(change.removed_service, None)
            self._publish(services.copy())

    def _poll(self) -> None:
        while not self._closed.is_set():
            self._publish({each.name: each for each in self._client.services()})
            self._closed.wait(_POLL_INTERVAL_S)

    def _publish(self, services: Mapping[str, Service]) -> None:
        self.services = services
        self.problem = None
        self._failing_since = None
        self._changed.set()
