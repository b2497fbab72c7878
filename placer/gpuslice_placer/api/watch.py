"""The stream of durable changes. It feeds the log, watchers, and calls that wait for a grant."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import contextmanager

from gpuslice_placer.api.backlog import Backlog
from gpuslice_placer.api.live import LiveReader
from gpuslice_placer.engine.cluster.state import Changes
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.views.grants import View, grant_view, host_view
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.units import counted, format_size

log = logging.getLogger(__name__)


class ChangeStream:
    """Keeps the latest durable changes to grants and hosts for watchers."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._live = LiveReader(writer)
        self._backlog: Backlog[Grant | View] = Backlog()
        self._subscribers: dict[str, list[asyncio.Queue[Grant]]] = {}  # By grant id.
        writer.listeners.append(self._on_changes)

    @contextmanager
    def subscribe(self, grant_ids: Collection[str]) -> Iterator[asyncio.Queue[Grant]]:
        """Give a queue that receives each new durable state of those grants while the block runs."""
        queue: asyncio.Queue[Grant] = asyncio.Queue()
        for grant_id in grant_ids:
            self._subscribers.setdefault(grant_id, []).append(queue)
        try:
            yield queue
        finally:
            for grant_id in grant_ids:
                self._subscribers[grant_id].remove(queue)
                if not self._subscribers[grant_id]:
                    del self._subscribers[grant_id]

    async def watch(self, cursor: str) -> AsyncIterator[View]:
        """Yield each change after `cursor`, for ever, with the cursor from which a watcher can resume.

        A watcher gets a snapshot instead whenever its cursor is empty, comes from another process, or has fallen out
        of the backlog. The snapshot is given as `Parts`.
        """
        backlog = self._backlog
        seen = backlog.number_in(cursor)
        while True:
            if seen is None or (missed := await backlog.after(seen)) is None:
                # The count is read first, so a change that comes while the snapshot is made is not missed.
                seen = backlog.count
                yield {"cursor": backlog.cursor(seen), "snapshot": self._live.snapshot()}
            else:
                for item in missed:
                    seen += 1
                    change = {"grant": grant_view(self._writer.engine.state, item)} if isinstance(item, Grant) else item
                    yield {"cursor": backlog.cursor(seen), **change}

    def _on_changes(self, changes: Changes) -> Callable[[], None]:
        """Return a function that publishes a commit's changes. Hosts are mutable, so their views are taken now."""
        hosts = self._writer.engine.state.hosts
        views: list[View] = [
            {"host": host_view(hosts[name])} if name in hosts else {"removed_host": name}
            for name in changes.hosts_to_publish
        ]

        def announce() -> None:
            _log_changes(changes, views)
            grants = [grant for _, grant in changes.grants.values()]
            for grant in grants:
                for queue in self._subscribers.get(grant.id, ()):
                    queue.put_nowait(grant)
            self._backlog.extend([*views, *grants])

        return announce


def _log_changes(changes: Changes, host_views: list[View]) -> None:
    """Write a commit's changes to the placer's log."""
    for view in host_views:
        if host := view.get("host"):
            state = "overdue" if host["freshness"] == "old" else host["state"]
            log.info("host %s is %s%s", host["name"], state, ", cordoned" if host["cordoned"] else "")
    for name, (old, new) in changes.services.items():
        if new and new.halted and not (old and old.halted):
            log.warning("service %s has halted revision %d: %s", name, new.revision, new.halted)
        elif new and (old is None or old.wanted != new.wanted):
            log.info("service %s wants %s", name, counted(new.wanted, "replica"))
    for before, grant in changes.grants.values():
        if before is None or before.state != grant.state:
            transient = grant.state in ("preparing", "draining") and not grant.will_requeue
            level = logging.DEBUG if transient else logging.INFO
            if log.isEnabledFor(level):
                log.log(level, _log_line(grant))
        for notice in grant.notices:
            if before and notice not in before.notices:
                log.warning("grant %r of %s, on %s: %s", grant.name, grant.user, notice.host, notice.message)


def _log_line(grant: Grant) -> str:
    start = f"grant {grant.name!r} of {grant.user} is {grant.state}"
    if grant.reason:
        return f"{start}: {grant.reason.message}"
    devices = (
        f"{s.host} GPU {d.index} ({d.isolation}, {format_size(d.memory_mib)})" for s in grant.slots for d in s.devices
    )
    return f"{start}: {', '.join(devices)}" if grant.state == "active" and grant.slots[0].devices else start
