"""A bounded table of short-lived secrets, which holds the dashboard's sign-in codes or its sessions."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from gpuslice_placer.permissions import Caller
from gpuslice_shared.base import tokens

MAX_PER_CALLER = 20
_MAX_IN_ALL = 5000


class _Entry(NamedTuple):
    caller: Caller
    expires_at: float


class ExpiringSecrets:
    """Random secrets that each stand for a caller for `lifetime` seconds. Only their hashes are kept, in memory.

    A new secret past a bound displaces the oldest: first of the same caller, so that a script in a loop signs nobody
    else out. Only the event loop may use the table.
    """

    def __init__(self, prefix: str, lifetime: float, now: Callable[[], float]) -> None:
        self.prefix = prefix
        self._lifetime = lifetime
        self._now = now
        self._entries: dict[str, _Entry] = {}  # By hash, the oldest first.

    def issue(self, caller: Caller) -> tuple[str, float]:
        """Return a new secret for the caller, and the time at which it expires."""
        theirs = [digest for digest, entry in self._entries.items() if _is_same(entry.caller, caller)]
        if len(theirs) >= MAX_PER_CALLER:
            del self._entries[theirs[0]]
        elif len(self._entries) >= _MAX_IN_ALL:
            del self._entries[next(iter(self._entries))]
        secret = self.prefix + secrets.token_hex(20)
        entry = _Entry(caller, self._now() + self._lifetime)
        self._entries[tokens.digest(secret)] = entry
        return secret, entry.expires_at

    def get(self, secret: str) -> Caller | None:
        """Return whom the secret was issued to, or None if it is unknown or has expired."""
        entry = self._entries.get(tokens.digest(secret))
        return entry.caller if entry and self._now() < entry.expires_at else None

    def discard(self, secret: str) -> None:
        self._entries.pop(tokens.digest(secret), None)

    def discard_user(self, user: str) -> None:
        self._entries = {digest: entry for digest, entry in self._entries.items() if entry.caller.user != user}


def _is_same(one: Caller, other: Caller) -> bool:
    return (one.user, one.credential) == (other.user, other.credential)
