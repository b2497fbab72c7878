"""The use cases for sweeps.

A sweep's name is resolved by the same steps as a grant's, which are in `names.py`.
"""

import asyncio
from collections.abc import Sequence
from functools import partial

from gpuslice_placer.api.bulk import MAX_BULK, BulkApi
from gpuslice_placer.api.grants import GrantApi
from gpuslice_placer.api.inputs import Fields
from gpuslice_placer.api.names import NameResolver
from gpuslice_placer.api.paging import Parts
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.permissions import Caller
from gpuslice_placer.views.grants import View, oldest_first
from gpuslice_placer.views.sweeps import sweep_view
from gpuslice_placer.writer.pacer import mapped
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import BadInput, Blocked, Error
from gpuslice_shared.spec.request import SweepUpdate

_UPDATES_PER_GROUP = 16  # They take the placer a few milliseconds, and share a commit.


class SweepApi:
    """Looks up, changes and cancels sweeps."""

    def __init__(self, writer: Writer, grants: GrantApi) -> None:
        self._writer = writer
        self._grants = grants
        self._bulk = BulkApi(writer, grants)
        self._names = NameResolver(writer)

    async def get(self, caller: Caller, name: str) -> View:
        """Return a sweep, live or ended."""
        while True:
            sweep = await self._names.resolve_sweep(caller.user, name)
            if not sweep.live:
                return sweep_view(self._writer.engine.state, sweep)
            if view := await self._writer.apply_durably(partial(_live_view, sweep.id)):
                return view
            name = sweep.id  # It has just ended.

    async def list_all(self, caller: Caller, ended_since: float | None) -> Parts:
        """Return the live sweeps, and with `ended_since` also those that ended at that time or later."""

        async def parts() -> Parts:
            writer = self._writer
            listed = set()
            async for sweep_id in writer.pacer.paced(list(writer.engine.state.sweeps)):
                if view := _live_view(sweep_id, writer.engine):
                    listed.add(sweep_id)
                    yield {"sweeps": [view]}
            await writer.wait_stored_or_undone()
            ended = [] if ended_since is None else await writer.reader.sweeps_ended_since(ended_since)
            async for sweep in writer.pacer.paced(ended):
                if sweep.id not in listed:
                    yield {"sweeps": [sweep_view(writer.engine.state, sweep)]}

        return parts()

    async def update(self, caller: Caller, name: str, fields: Fields) -> View:
        """Change a live sweep's cap, or the terms of all its live jobs. `fields` are those of a `SweepUpdate`."""
        update = SweepUpdate.parse(fields)
        terms = {field: value for field, value in fields.items() if field != "max_running"}
        caller.require_writer()
        caller.require_priority(update.priority)
        found = await self._names.resolve_sweep(caller.user, name)

        def change(engine: Engine) -> list[Grant]:
            sweep = engine.state.sweeps.get(found.id)
            if sweep is None:
                raise Blocked(f"the sweep {found.name} has ended")
            jobs = engine.state.sweep_jobs.get(sweep.key)
            if jobs is None:
                raise Blocked(f"the sweep {found.name} has no live job, and waits for the rest to be submitted")
            # The cap bears on the jobs that wait, so the right to change the next of them is what counts.
            caller.require_owner(jobs.first_pending() or next(iter(jobs.grants.values())), engine.config)
            if update.max_running is not None:
                engine.sweeps.set_cap(sweep, update.max_running)
                self._writer.audit(caller, "update", sweep.id, f"{sweep.name}: max_running {update.max_running}")
            return list(jobs.grants.values()) if terms else []

        await self._update_jobs(caller, await self._writer.apply_durably(change), terms)
        return await self.get(caller, found.id)

    async def cancel(self, caller: Caller, name: str) -> View:
        """End a sweep's live jobs with the result `cancelled`. It waits for no agent, and a repeat does no harm."""
        caller.require_writer()
        found = await self._names.resolve_sweep(caller.user, name)

        def live_jobs(engine: Engine) -> list[Grant]:
            # Once the sweep has ended, its name may belong to a new one, whose jobs must be left alone.
            jobs = engine.state.sweep_jobs.get(found.key) if found.id in engine.state.sweeps else None
            return list(jobs.grants.values()) if jobs else []

        pacer = self._writer.pacer
        jobs = await pacer.run(oldest_first(await self._writer.apply_durably(live_jobs)))
        await pacer.run(mapped(lambda job: caller.require_owner(job, self._writer.engine.config), jobs))
        # The pending jobs go first, and the last of them before the others. Otherwise each would start in the room that
        # the one before it gave up.
        jobs.sort(key=lambda job: job.state == "pending")
        ids = [job.id for job in reversed(jobs)]
        # A large sweep takes seconds, and a caller who hangs up meanwhile must not leave a part of it to run on.
        await asyncio.shield(self._cancel_jobs(caller, ids))
        return await self.get(caller, found.id)

    async def _cancel_jobs(self, caller: Caller, ids: Sequence[str]) -> None:
        for start in range(0, len(ids), MAX_BULK):
            await self._bulk.release(caller, ids[start : start + MAX_BULK], "cancelled")

    async def _update_jobs(self, caller: Caller, jobs: Sequence[Grant], terms: Fields) -> None:
        """Give the terms to each job that is not ending. If some cannot take them, say so after trying them all."""
        refusals: list[Error] = []

        async def update(job: Grant) -> None:
            try:
                await self._grants.update(caller, job.id, terms)
            except (BadInput, Blocked) as error:
                latest = self._writer.engine.state.grants.get(job.id)
                if latest and not latest.ending:
                    refusals.append(error)

        # The oldest go first, so that a raised priority lets no job pass an earlier one meanwhile.
        ordered = await self._writer.pacer.run(oldest_first(list(jobs)))
        async for start in self._writer.pacer.paced(range(0, len(ordered), _UPDATES_PER_GROUP)):
            group = ordered[start : start + _UPDATES_PER_GROUP]
            for outcome in await asyncio.gather(*map(update, group), return_exceptions=True):
                if outcome is not None:
                    raise outcome
        if refusals:
            raise Blocked(f"{len(refusals):,} of the sweep's {len(jobs):,} live jobs kept their terms; {refusals[0]}")


def _live_view(sweep_id: str, engine: Engine) -> View | None:
    sweep = engine.state.sweeps.get(sweep_id)
    return sweep_view(engine.state, sweep) if sweep else None
