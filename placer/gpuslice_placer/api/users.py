"""The use cases that remove a person from the cluster, and let them back in."""

import asyncio
from collections.abc import Sequence
from functools import partial

from gpuslice_placer.api.tokens import Tokens
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import bookings, services
from gpuslice_placer.permissions import Caller
from gpuslice_placer.views.grants import View
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.spec.fields import InputModel, Name

_GRANTS_PER_COMMIT = 32


class _User(InputModel):
    user: Name


class UserApi:
    """Removes and allows users. Only admins may call it."""

    def __init__(self, writer: Writer, tokens: Tokens) -> None:
        self._writer = writer
        self._tokens = tokens
        # Without this lock, a removal under way could end what the user has asked for since being allowed again.
        self._changing = asyncio.Lock()

    async def remove(self, caller: Caller, user: str) -> View:
        """Bar a user, revoke their tokens, and end all that they own. Return what this call has revoked and ended.

        The bar is stored first, so that nothing new can come while the rest is ended. Repeating a call that failed
        half way finishes its work.
        """
        caller.require_admin()
        user = _User.parse({"user": user}).user
        # A caller who hangs up must not leave the work half done.
        return await asyncio.shield(self._remove(caller, user))

    async def allow(self, caller: Caller, user: str) -> View:
        """Lift a user's bar, if there is one. Their tokens stay revoked."""
        caller.require_admin()
        user = _User.parse({"user": user}).user
        async with self._changing:
            return {"user": user, "was_removed": await self._tokens.unbar(caller, user)}

    async def list_removed(self, caller: Caller) -> View:
        """Return the names of the removed users, in order."""
        caller.require_admin()
        return {"users": sorted(self._writer.removed_users)}

    async def _remove(self, caller: Caller, user: str) -> View:
        writer = self._writer
        async with self._changing:
            tokens = await self._tokens.bar(caller, user)
            await writer.searcher.wait_for_submissions()
            deleted = await writer.apply_durably(partial(self._delete_services, caller, user))
            # Replicas end with their service. Waiting grants go first, newest first, so that none starts because
            # another has gone.
            owned = [grant for grant in writer.engine.state.grants.values() if grant.user == user and not grant.replica]
            ids = [grant.id for grant in sorted(owned, key=lambda grant: (grant.state != "pending", -grant.created_at))]
            released = 0
            async for start in writer.pacer.paced(range(0, len(ids), _GRANTS_PER_COMMIT)):
                released += await writer.apply_durably(
                    partial(self._release, caller, ids[start : start + _GRANTS_PER_COMMIT])
                )
            booked = await writer.apply_durably(partial(self._delete_bookings, caller, user))
        return {"user": user, "tokens": tokens, "grants": released, "services": deleted, **booked}

    def _delete_services(self, caller: Caller, user: str, engine: Engine) -> list[str]:
        names = sorted(name for name, each in engine.state.services.items() if each.user == user and not each.deleted)
        for name in names:
            services.delete(engine, name)
            self._writer.audit(caller, "service delete", name, f"{user} is removed")
        return names

    def _delete_bookings(self, caller: Caller, user: str, engine: Engine) -> View:
        """Delete the user's bookings that are not over. One from the config would come back, so it is only named."""
        owned = [each for each in engine.state.bookings.values() if each.user == user and each.ends_at > engine.now]
        names = sorted(each.name for each in owned if not each.configured)
        for name in names:
            bookings.delete(engine, name)
            self._writer.audit(caller, "booking delete", name, f"{user} is removed")
        return {"bookings": names, "configured_bookings": sorted(each.name for each in owned if each.configured)}

    def _release(self, caller: Caller, grant_ids: Sequence[str], engine: Engine) -> int:
        """Cancel those of the grants that are not ending for good already, and return their number."""
        released = 0
        for grant_id in grant_ids:
            grant = engine.state.grants.get(grant_id)
            if grant and not grant.ending:
                engine.lifecycle.release(grant, stopped_as="cancelled")
                self._writer.audit(caller, "release", grant.id, f"{grant.name}: {grant.user} is removed")
                released += 1
        return released
