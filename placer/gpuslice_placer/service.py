"""What the API does with grants, free of gRPC."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import get_args

from gpuslice_placer.auth import acting_as, require_owner
from gpuslice_placer.config import Token
from gpuslice_placer.engine.capacity import capacity
from gpuslice_placer.engine.grants import Engine
from gpuslice_placer.engine.need import need_of
from gpuslice_placer.engine.records import LIVE_STATES, EndState, Grant
from gpuslice_placer.feed import Feed
from gpuslice_placer.ledger import Ledger
from gpuslice_placer.store import Store
from gpuslice_placer.views import View, grant_view
from gpuslice_shared.errors import BadInput, NotFound
from gpuslice_shared.request import Request

_DRAIN_PATIENCE_S = 15.0


class Service:
    def __init__(self, ledger: Ledger, feed: Feed) -> None:
        self._ledger, self._feed = ledger, feed

    def view(self, grant: Grant) -> View:
        return grant_view(self._ledger.engine.state, grant)

    async def dry_run(self, caller: Token, request: Request) -> Grant:
        return await self._ledger.ask(lambda engine: engine.dry_run(request, acting_as(caller, request.user)))

    async def acquire(
        self, caller: Token, request: Request, patience: float | None, attempt: str, *, must_be_new: bool
    ) -> Grant:
        user = acting_as(caller, request.user)
        # A name that is draining is about to be free; asking again then makes a new grant.
        old = self._ledger.engine.state.names.get(request.name or "")
        if old and old.state == "draining" and old.user == user:
            await self._while(
                old, ("draining",), _DRAIN_PATIENCE_S if patience is None else min(patience, _DRAIN_PATIENCE_S)
            )
        grant = self._ledger.apply(lambda engine: engine.acquire(request, user, attempt, must_be_new=must_be_new))
        return await self._while(grant, ("preparing",), patience)

    async def get(self, name: str) -> Grant:
        return await self._with_live(name, lambda engine, grant: engine.current(grant), (), None)

    async def wait(self, name: str, patience: float | None) -> Grant:
        grant = await self._with_live(name, lambda _, grant: grant, ("pending", "preparing"), patience)
        return self._ledger.engine.current(grant)

    async def renew(self, caller: Token, name: str) -> Grant:
        def renew(engine: Engine, grant: Grant) -> Grant:
            require_owner(caller, grant)
            engine.renew(grant)
            return engine.current(grant)

        return await self._with_live(name, renew, (), None)

    async def release(self, caller: Token, name: str, patience: float | None, attempt: str) -> Grant:
        def release(engine: Engine, grant: Grant) -> Grant:
            if attempt and attempt != grant.attempt:
                return grant
            require_owner(caller, grant)
            return engine.end(grant, "released")

        return await self._with_live(name, release, ("draining",), patience)

    async def explain(self, name: str) -> View:
        grant = await self.get(name)
        summary = grant.reason.message if grant.reason else f"It is {grant.state}."
        view: View = {"grant": self.view(grant), "summary": summary}
        if grant.state == "pending":
            found = await self._ledger.ask(lambda engine: engine.explainer.explain(need_of(grant.request, grant.user)))
            filters = [{"why": why, "gpus": count} for why, count in found.filters]
            view |= {"filters": filters, "nearest": found.nearest, "help": found.help}
        return view

    async def capacity(self, caller: Token, request: Request) -> View:
        need = need_of(request, acting_as(caller, request.user))

        def count(engine: Engine) -> View:
            if hosts := capacity(engine.state, need):
                return {"slots": sum(hosts.values()), "hosts": hosts}
            reason = engine.explainer.explain(need).reason
            return {"reason": {"code": reason.code, "message": reason.message}}

        return await self._ledger.ask(count)

    async def search(
        self, states: Sequence[str], user: str | None, host: str | None, tags: Mapping[str, str], limit: int
    ) -> list[Grant]:
        every = LIVE_STATES + get_args(EndState)
        if unknown := [state for state in states if state not in every]:
            raise BadInput(f"states: {unknown[0]!r} is not one of {', '.join(every)}")
        if limit < 0:
            raise BadInput("limit: must not be negative")

        def matches(grant: Grant) -> bool:
            return (
                grant.state in (states or LIVE_STATES)
                and user in (None, grant.user)
                and (host is None or any(slot.host == host for slot in grant.slots))
                and all(grant.request.tags.get(key) == value for key, value in tags.items())
            )

        def past(store: Store) -> list[Grant]:
            with closing(store.ended(ended, user)) as grants:
                return list(islice(filter(matches, grants), limit))

        found = await self._ledger.ask(
            lambda engine: [engine.current(g) for g in engine.state.grants.values() if matches(g)]
        )
        found.sort(key=lambda grant: (grant.created_at, grant.number))
        ended = [state for state in states if state not in LIVE_STATES]
        return found + (await self._ledger.read(past) if ended else [])

    async def _with_live(
        self, name: str, event: Callable[[Engine, Grant], Grant], states: Sequence[str], patience: float | None
    ) -> Grant:
        """Apply the event if the grant is live; one that has ended is returned as it is."""
        if grant := self._ledger.apply(lambda engine: (live := engine.state.find(name)) and event(engine, live)):
            return await self._while(grant, states, patience)
        await self._ledger.durable()
        if ended := await self._ledger.read(lambda store: store.find(name)):
            return ended
        raise NotFound(f"name: no grant is named {name!r}")

    async def _while(self, grant: Grant, states: Sequence[str], patience: float | None) -> Grant:
        """The grant once it is durable and in none of `states`, or when patience runs out."""
        with self._feed.follow(grant.id) as changes:
            await self._ledger.durable()
            # What is queued by now ends with the state that was just stored, or a later one.
            while not changes.empty():
                grant = changes.get_nowait()
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    while grant.state in states:
                        grant = await changes.get()
        return grant
