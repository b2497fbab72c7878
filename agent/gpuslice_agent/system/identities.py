"""Looks up a user's name and Unix groups through NSS, which may ask LDAP or SSSD and so may be slow or hang."""

import asyncio
import ctypes
import grp
import pwd
import threading
from concurrent.futures import Future
from contextlib import suppress
from os import fsencode
from typing import NamedTuple

from gpuslice_shared.base.errors import Denied

_TIMEOUT_S = 8.0  # A client waits 10 s for the agent.
_KEEP_LATE_S = 60.0  # For how long an answer that came too late is kept for the user's next call.
_libc = ctypes.CDLL(None)


class Identity(NamedTuple):
    """A user's name and groups. A user or a group without a name is named by its number."""

    user: str
    groups: tuple[str, ...]


class Identities:
    """Runs each look-up in a thread of its own, with at most one at a time for each user.

    A hung directory thus blocks neither the event loop, nor a pool that other work needs, nor the agent's exit.
    """

    def __init__(self) -> None:
        self._lookups: dict[int, asyncio.Future[Identity]] = {}  # By uid.

    async def of(self, uid: int) -> Identity:
        """Return the user's identity. Raise `Denied` if NSS is too slow: a guess could charge the wrong queue."""
        lookup = self._lookups.get(uid) or self._start(uid)
        await asyncio.wait([lookup], timeout=_TIMEOUT_S)
        if not lookup.done():
            raise Denied(f"this host's name service has not told your groups within {_TIMEOUT_S:g} s; try again")
        self._forget(uid, lookup)
        return lookup.result()

    def _start(self, uid: int) -> asyncio.Future[Identity]:
        answer: Future[Identity] = Future()

        def run() -> None:
            try:
                answer.set_result(look_up(uid))
            except Exception as error:
                answer.set_exception(Denied(f"this host's name service could not tell your groups: {error}"))

        lookup = self._lookups[uid] = asyncio.wrap_future(answer)
        lookup.add_done_callback(lambda _: lookup.get_loop().call_later(_KEEP_LATE_S, self._forget, uid, lookup))
        threading.Thread(target=run, name="name-service", daemon=True).start()
        return lookup

    def _forget(self, uid: int, lookup: asyncio.Future[Identity]) -> None:
        if self._lookups.get(uid) is lookup:
            del self._lookups[uid]


def look_up(uid: int) -> Identity:
    """Return what `id USER` would show, with the primary group first. A uid without an account has no groups."""
    try:
        account = pwd.getpwuid(uid)
    except KeyError:
        return Identity(str(uid), ())
    gids = dict.fromkeys(_group_ids(account.pw_name, account.pw_gid))
    return Identity(account.pw_name, tuple(map(_group_name, gids)))


def _group_ids(user: str, primary: int) -> list[int]:
    """Call getgrouplist(3) through ctypes, which releases the GIL. `os.getgrouplist` holds it while LDAP answers."""
    count = ctypes.c_int(256)
    while True:
        gids = (ctypes.c_uint * count.value)()
        # If the array is too small, the call fails and sets the count that it needs.
        if _libc.getgrouplist(fsencode(user), ctypes.c_uint(primary), gids, ctypes.byref(count)) >= 0:
            return list(gids[: count.value])
        if count.value <= len(gids):
            raise OSError("getgrouplist failed")


def _group_name(gid: int) -> str:
    with suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return str(gid)
