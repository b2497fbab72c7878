"""The use cases that act on many grants in one call, such as the jobs of a sweep."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from gpuslice_placer.api.grants import GrantApi
from gpuslice_placer.api.inputs import RawRequest, stop_result
from gpuslice_placer.api.names import NameResolver, made_by_attempt, own_live
from gpuslice_placer.api.tokens import LapsedToken
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.lifecycle.results import WITHDRAWN
from gpuslice_placer.engine.model.records import Grant, Reason
from gpuslice_placer.permissions import Caller
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.states import Result

T = TypeVar("T")
_Change = Callable[[Engine, Grant], Grant]

MAX_BULK = 1000  # The most grants in one call.
# The sizes of the groups. Each takes the placer a few milliseconds.
_ACQUIRES_PER_GROUP = 4
_CHANGES_PER_GROUP = 16
# An attempt stands in for a valid token only if it is too long to guess. The client's are 16 hexadecimal digits.
_MIN_SECRET_ATTEMPT = 16


class BulkApi:
    """Acquires, looks up, renews and releases many grants, each as the call for one grant would.

    The work is done in small groups, and each group is stored before the next begins, so other calls run in between.
    A call that fails has therefore done part of its work. Repeating it does no harm, if every request has a name.

    No call waits for an agent. Names that no grant has are skipped, and a pending grant has the reason for which it
    first waited, since working out the present one is costly.
    """

    def __init__(self, writer: Writer, grants: GrantApi) -> None:
        self._writer = writer
        self._grants = grants
        self._names = NameResolver(writer)

    async def acquire(self, caller: Caller, requests: Iterable[RawRequest], *, count: int, attempt: str) -> list[Grant]:
        """Submit `count` requests in order. Each must make a new grant, unless `attempt` has made it already."""
        _check_count("requests", count)
        acquire = partial(self._grants.acquire, caller, timeout=0, attempt=attempt, must_be_new=True)
        grants = []
        async for group in self._groups("requests", list(requests), _ACQUIRES_PER_GROUP):
            # The whole group is awaited even after an error, so that no grant is made once the caller has its answer.
            for outcome in await asyncio.gather(*map(acquire, group), return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                grants.append(outcome)
        return grants

    async def get(self, caller: Caller, names: Sequence[str]) -> list[Grant]:
        """Return the grants, live or ended."""
        return await self._change_each(caller, names, lambda _, grant: grant)

    async def renew(self, caller: Caller, names: Sequence[str]) -> list[Grant]:
        """Start the grants' ttls again."""

        def renew(engine: Engine, grant: Grant) -> Grant:
            caller.require_owner(grant, engine.config)
            engine.lifecycle.renew(grant)
            return grant

        return await self._change_each(caller, names, renew)

    async def release(self, caller: Caller, names: Sequence[str], result: str | None = None) -> list[Grant]:
        """End the grants, in order. `result` says what has cut their work short, if anything has."""
        stopped_as = stop_result(result)
        return await self._change_each(
            caller, names, lambda engine, grant: self._end(engine, caller, grant, stopped_as)
        )

    async def withdraw(self, caller: Caller | LapsedToken, names: Sequence[str], attempt: str) -> list[Grant]:
        """End those of the named live grants that `attempt` made, and return only them.

        This is the one thing that a revoked or expired token may do. Otherwise its holder's waiting grants would
        start, and hold slots that nobody can use. A thief of the token gains nothing, since only the client that made
        a grant knows its attempt.
        """
        reason = None
        if isinstance(caller, LapsedToken):
            if len(attempt) < _MIN_SECRET_ATTEMPT:
                raise caller
            reason = Reason("expired", f"{WITHDRAWN}, since its holder's token {caller.problem}.")
        owner = caller.caller if isinstance(caller, LapsedToken) else caller
        if not attempt:
            raise BadInput("attempt: is needed")

        def withdraw_group(group: Sequence[str], engine: Engine) -> list[Grant]:
            live = (made_by_attempt(engine.state, name, attempt) for name in group)
            return [self._end(engine, owner, grant, "cancelled", reason) for grant in live if grant]

        withdrawn = []
        async for group in self._groups("names", names, _CHANGES_PER_GROUP):
            withdrawn += await self._writer.apply_durably(partial(withdraw_group, group))
        return withdrawn

    def _end(
        self, engine: Engine, caller: Caller, grant: Grant, stopped_as: Result | None, why_expired: Reason | None = None
    ) -> Grant:
        """Release the grant or, given a reason for that, end it as expired."""
        caller.require_owner(grant, engine.config)
        if why_expired:
            changed = engine.lifecycle.end(grant, "expired", why_expired)
        else:
            changed = engine.lifecycle.release(grant, stopped_as=stopped_as)
        if changed is not grant:
            self._writer.audit(caller, "release", grant.id, grant.name)
        return changed

    async def _change_each(self, caller: Caller, names: Sequence[str], change: _Change) -> list[Grant]:
        """Apply `change` to each of the grants that is live, and return them all, with the ended ones as they are."""

        def change_group(group: Sequence[str], engine: Engine) -> list[Grant | None]:
            live = (own_live(engine.state, caller.user, name) for name in group)
            return [change(engine, grant) if grant else None for grant in live]

        async def change_others(group: Sequence[str]) -> list[Grant | None]:
            """Do the same for names that are neither the ids of live grants nor those of the caller's own."""
            meant = await self._names.resolve_each(caller.user, group)
            live_ids = [grant.id for grant in meant if grant and grant.live and grant.id not in group]
            changed = {grant.id: grant for grant in await self._change_each(caller, live_ids, change)}
            return [changed.get(grant.id, grant) if grant else None for grant in meant]

        grants: list[Grant] = []
        async for group in self._groups("names", names, _CHANGES_PER_GROUP):
            changed = await self._writer.apply_durably(partial(change_group, group))
            left = [name for name, grant in zip(group, changed, strict=True) if grant is None]
            others = iter(await change_others(left) if left else ())
            grants += filter(None, [grant or next(others) for grant in changed])
        return grants

    async def _groups(self, field: str, items: Sequence[T], size: int) -> AsyncIterator[Sequence[T]]:
        """Yield the items in groups of `size`, and let other calls run between the groups."""
        _check_count(field, len(items))
        async for start in self._writer.pacer.paced(range(0, len(items), size)):
            yield items[start : start + size]


def _check_count(field: str, count: int) -> None:
    if count > MAX_BULK:
        raise BadInput(f"{field}: a call may have {MAX_BULK:,}, and this one has {count:,}")
