"""The outbox: notifications are stored with the change that causes them, and sent once that is durable."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count

import prometheus_client

from gpuslice_placer.config import PlacerConfig
from gpuslice_placer.destinations import Destination
from gpuslice_placer.engine.cluster.state import Changes
from gpuslice_placer.engine.model.notifications import Event, Notification, OutboxEntry
from gpuslice_placer.notifications import user_events
from gpuslice_placer.notifications.alerts import Alerts
from gpuslice_placer.notifications.sender import Sender
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import Unavailable

log = logging.getLogger(__name__)
_LOOK_EVERY_S = 1.0
_MAX_AGE_S = 86_400.0  # An older entry is stale, as after the restore of a backup, and is not loaded.


def _keyed(destinations: Sequence[Destination]) -> dict[str, Destination]:
    """Return the destinations by the keys under which their outbox entries are stored.

    A key holds nothing of the URL but its scheme, since even a hash would let a weak password be guessed. It also stays
    the same when a password is corrected, or when entries of other kinds come and go.
    """
    keyed = {}
    alike: Counter[str] = Counter()
    for each in destinations:
        kind = f"{each.scheme} {'user' if each.per_user else 'all'} {','.join(sorted(set(each.on)))}"
        alike[kind] += 1
        keyed[f"{kind} {alike[kind]}"] = each
    return keyed


class Notifier:
    """Fills the outbox at each commit, and runs a `Sender` for each destination.

    An entry is deleted only after it has been sent, so a crash can repeat a message but never lose one.
    """

    def __init__(self, writer: Writer, config: PlacerConfig, stored: tuple[list[OutboxEntry], list[str]]) -> None:
        entries, raised = stored
        self._writer = writer
        self._alerts = Alerts(raised, writer.engine.now, config.host_timeout)
        self._numbers = count()
        self._events: set[Event] = set()  # Those that some destination wants.
        self._wake = asyncio.Event()  # Set when the senders have changed, or there is something to delete.
        self._done_ids: set[str] = set()  # The entries that have yet to be deleted from the store.
        self._cleared: set[str] = set()  # Likewise, the alerts.
        self.senders: dict[str, Sender] = {}  # By key, in the config's order.
        self.outcomes = prometheus_client.Counter(
            "gpuslice_notifications", "Notifications that were sent, failed or were dropped", ["outcome"], registry=None
        )
        self.reconfigure(config.notify)
        for entry in entries:
            self._enqueue(entry)
        writer.listeners.append(self._before_commit)

    def reconfigure(self, destinations: Sequence[Destination]) -> None:
        """Put a config's destinations in force. What waits for one that has gone is dropped."""
        old, self.senders = self.senders, {}
        for position, (key, destination) in enumerate(_keyed(destinations).items()):
            sender = self.senders[key] = old.pop(key) if key in old else Sender(position, destination)
            sender.entry = position
            sender.channel.reconfigure(destination)
            sender.wake.set()
        for sender in old.values():
            if waiting := sender.channel.waiting():
                log.warning("%s has left the config, so %d notifications are dropped", sender.name, len(waiting))
                self._finish(waiting, "dropped")
        self._events = {event for destination in destinations for event in destination.on}
        self._wake.set()

    def reaches(self, user: str) -> bool:
        """Whether some destination takes the notifications that this user asks for."""
        destinations = (sender.channel.destination for sender in self.senders.values())
        return any("requested" in each.on and not each.refusal(user) for each in destinations)

    async def run(self) -> None:
        """Run the senders, look for alerts and delete what is done with, until the task is cancelled."""
        running: dict[Sender, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._look_for_alerts())
            while await self._wake.wait():
                self._wake.clear()
                for sender in running.keys() - self.senders.values():
                    running.pop(sender).cancel()
                for sender in self.senders.values() - running.keys():
                    running[sender] = tasks.create_task(sender.run(self._writer, self._finish))
                await self._delete_done()

    def _before_commit(self, changes: Changes) -> Callable[[], None]:
        """Add the commit's notifications to its outbox entries, and return the function that queues them."""
        notifications = changes.notifications
        if "requested" in self._events:
            notifications = [*notifications, *user_events.of_commit(self._writer.engine, changes)]
        if not notifications:
            return lambda: None
        no_room = []
        for sender, entries in self._addressed(notifications):
            fit, rest = sender.channel.split_by_room(entries)
            changes.outbox += fit
            no_room.append((sender, rest))

        def enqueue() -> None:
            self._alerts.note_raised(changes.alerts, self._writer.engine.now)
            self._cleared -= set(changes.alerts)
            for entry in changes.outbox:
                self._enqueue(entry)
            for sender, rest in no_room:
                for entry in rest:
                    sender.channel.note_dropped(entry)
                if rest:
                    log.warning("%s: too many notifications wait, so %d are dropped", sender.name, len(rest))
                    self.outcomes.labels("dropped").inc(len(rest))

        return enqueue

    def _addressed(self, notifications: list[Notification]) -> list[tuple[Sender, list[OutboxEntry]]]:
        """Return each sender with an entry for each notification that it is to send."""
        addressed = []
        for key, sender in self.senders.items():
            destination = sender.channel.destination
            entries = []
            for notification in notifications:
                if notification.event not in destination.on:
                    continue
                if refusal := destination.refusal(notification.user):
                    log.warning("%s: %s", sender.name, refusal)
                    self.outcomes.labels("dropped").inc()
                else:
                    entries.append(
                        OutboxEntry(f"{self._writer.term:019d}{next(self._numbers):012d}", key, notification)
                    )
            addressed.append((sender, entries))
        return addressed

    def _enqueue(self, entry: OutboxEntry) -> None:
        sender = self.senders.get(entry.destination)
        if sender and entry.notification.at > self._writer.engine.now - _MAX_AGE_S:
            sender.channel.add(entry)
            sender.wake.set()
        else:
            self._finish([entry], "dropped")

    def _finish(self, entries: list[OutboxEntry], outcome: str) -> None:
        if entries:
            self.outcomes.labels(outcome).inc(len(entries))
            self._done_ids.update(entry.id for entry in entries)
            self._wake.set()

    async def _delete_done(self) -> None:
        """Delete what is done with from the store. After a failure, `_look_for_alerts` has this called again."""
        ids, cleared = list(self._done_ids), list(self._cleared)
        if ids or cleared:
            with suppress(Unavailable):
                await self._writer.in_store(lambda store: store.delete_notifications(ids, cleared))
                self._done_ids.difference_update(ids)
                self._cleared.difference_update(cleared)

    async def _look_for_alerts(self) -> None:
        """Look at the hosts once a second. Their conditions are in no record, so no commit would show them."""
        writer = self._writer
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            if self._events - {"requested"}:
                await self._raise(await writer.pacer.run(self._alerts.look(writer.engine, self._events)))
            self._cleared.update(self._alerts.take_cleared(writer.engine.now))
            if self._done_ids or self._cleared:
                self._wake.set()

    async def _raise(self, alerts: list[Notification]) -> None:
        if alerts:
            with suppress(Unavailable):  # They are then not raised, and the next look finds them again.
                await self._writer.apply_durably(lambda engine: engine.state.changes.notifications.extend(alerts))
