"""The queue of one destination: its bounds, its rate limit and its retries. It does no I/O, and reads no clock."""

from collections import Counter
from dataclasses import dataclass, field
from math import inf
from time import localtime, strftime
from typing import NamedTuple

from gpuslice_placer.destinations import Destination
from gpuslice_placer.engine.model.notifications import OutboxEntry

MAX_WAITING = 2000  # For one destination.
MAX_WAITING_PER_USER = 200  # The admins' events count as one user's, so that no user can crowd them out.
RETRY_PAUSES_S = (2.0, 10.0, 60.0, 300.0, 1800.0)
# An address may get a burst of messages at once, and earns one more with each interval.
BURST = 10
INTERVAL_S = 60.0
_MAX_IN_DIGEST = 200


@dataclass
class _Address:
    """What waits for one recipient, and when they may next get a message."""

    waiting: list[OutboxEntry] = field(default_factory=list)
    dropped: int = 0  # The notifications that found the queue full since the last message.
    rested_at: float = -inf  # When it will have its whole burst again.
    retry_at: float = -inf

    @property
    def ready_at(self) -> float:
        return max(self.retry_at, self.rested_at - (BURST - 1) * INTERVAL_S)

    def allowance(self, now: float) -> float:
        """Return how many messages it may get now."""
        return BURST - max(0.0, self.rested_at - now) / INTERVAL_S


class Message(NamedTuple):
    """What is sent in one go: one notification, or a digest of several."""

    user: str  # The name that stands for {user}. It is empty if the destination has only one address.
    entries: list[OutboxEntry]
    dropped: int
    destination: Destination  # As it was when the message was taken.

    @property
    def subject(self) -> str:
        others = len(self.entries) - 1
        return self.entries[0].notification.subject + (f", and {others} more" if others else "")

    @property
    def body(self) -> str:
        parts = [
            f"{each.notification.body}\n{strftime('%Y-%m-%d %H:%M:%S %Z', localtime(each.notification.at))}"
            for each in self.entries
        ]
        if self.dropped:
            parts.append(f"Too many notifications were waiting, so {self.dropped} more had to be dropped.")
        return "\n\n".join(parts)


class Channel:
    """The notifications that wait for one destination, by address. Each address gets its own in order."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._addresses: dict[str, _Address] = {}
        self._waiting_by_user: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()  # By entry id.

    def reconfigure(self, destination: Destination) -> None:
        """Take a reloaded URL. If it has changed, it may have been corrected, so the retries need not wait."""
        if destination != self.destination:
            self.destination = destination
            for address in self._addresses.values():
                address.retry_at = -inf

    def waiting(self) -> list[OutboxEntry]:
        return [entry for address in self._addresses.values() for entry in address.waiting]

    def split_by_room(self, entries: list[OutboxEntry]) -> tuple[list[OutboxEntry], list[OutboxEntry]]:
        """Return those of the entries that would fit, and the rest. Nothing is added."""
        by_user = self._waiting_by_user.copy()
        room = MAX_WAITING - by_user.total()
        fit: list[OutboxEntry] = []
        rest = []
        for entry in entries:
            user = entry.notification.user
            if by_user[user] < MAX_WAITING_PER_USER and (len(fit) < room or not user):
                by_user[user] += 1
                fit.append(entry)
            else:
                rest.append(entry)
        return fit, rest

    def add(self, entry: OutboxEntry) -> None:
        self._address_of(entry).waiting.append(entry)
        self._waiting_by_user[entry.notification.user] += 1

    def note_dropped(self, entry: OutboxEntry) -> None:
        """Count an entry for which there was no room, so that its recipient's next message can say so."""
        self._address_of(entry).dropped += 1

    def next_at(self) -> float:
        """Return when `take` will next have a message, or infinity."""
        return min((address.ready_at for address in self._addresses.values() if address.waiting), default=inf)

    def take(self, now: float) -> Message | None:
        """Return a message that may be sent now, or None. Its entries keep waiting until `settle` removes them.

        If more wait for an address than its rate allows, they go together as a digest.
        """
        user = next((user for user, each in self._addresses.items() if each.waiting and each.ready_at <= now), None)
        if user is None:
            return None
        address = self._addresses[user] = self._addresses.pop(user)  # It goes to the back, so that users take turns.
        count = 1 if len(address.waiting) <= address.allowance(now) else _MAX_IN_DIGEST
        address.rested_at = max(address.rested_at, now) + INTERVAL_S
        return Message(user, address.waiting[:count], address.dropped, self.destination)

    def settle(self, message: Message, now: float, *, delivered: bool) -> list[OutboxEntry]:
        """Note a try's outcome, and return the entries that are done with: delivered, or out of retries."""
        address = self._addresses[message.user]
        if delivered:
            address.dropped -= message.dropped
            done = message.entries
        elif message.destination != self.destination:
            done = []  # A reload came during the try, and the old URL's failure says nothing of the new one.
        else:
            self._failures.update(entry.id for entry in message.entries)
            done = [entry for entry in message.entries if self._failures[entry.id] > len(RETRY_PAUSES_S)]
            if not done:
                address.retry_at = now + RETRY_PAUSES_S[self._failures[message.entries[0].id] - 1]
        del address.waiting[: len(done)]  # The oldest have had the most tries, so those that are done come first.
        for entry in done:
            del self._failures[entry.id]
        self._waiting_by_user -= Counter(entry.notification.user for entry in done)
        return done

    def _address_of(self, entry: OutboxEntry) -> _Address:
        return self._addresses.setdefault(entry.notification.user if self.destination.per_user else "", _Address())
