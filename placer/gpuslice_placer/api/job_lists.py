"""The pages of a user's or a sweep's jobs. Only the rows on a page are built in full.

In a user's list each sweep is one row, and its jobs are left out.
"""

from contextlib import aclosing
from math import inf, nextafter
from typing import Annotated, Literal

from pydantic import Field

from gpuslice_placer.api.inputs import Fields, result_named
from gpuslice_placer.api.live import LiveReader
from gpuslice_placer.api.names import NameResolver
from gpuslice_placer.api.paging import page_of_grants, page_of_live_rows, page_token
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.engine.model.sweep import Sweep, sweep_key
from gpuslice_placer.engine.scheduler.listed_reasons import ListedReasons
from gpuslice_placer.permissions import Caller
from gpuslice_placer.store.history import EndedFilter, GrantPosition
from gpuslice_placer.views.grants import View, grant_view, oldest_first
from gpuslice_placer.views.sweeps import sweep_view
from gpuslice_placer.writer.pacer import Steps, filtered, mapped
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.states import LIVE_STATES, STATES
from gpuslice_shared.base.sweeps import NAME_TAG
from gpuslice_shared.base.units import DAY
from gpuslice_shared.spec.fields import AnyCase, InputModel, Name, Text

_RECENT_S = 3 * DAY  # A user's ended jobs are listed for this long, which covers a weekend and bounds the search.
_END_STATES = [state for state in STATES if state not in LIVE_STATES]

_Row = Grant | Sweep


class _Query(InputModel):
    """The fields of the message `JobsRequest`."""

    phase: Annotated[Literal["running", "waiting", "ended"], AnyCase] = "running"
    user: Name | None = None
    sweep: Text | None = None
    result: Text | None = None
    page_size: Annotated[int, Field(ge=1, le=200)] = 25
    page_token: str = ""


class JobListApi:
    """Lists jobs a page at a time. Every role may call it."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._live = LiveReader(writer)
        self._names = NameResolver(writer)

    async def page(self, caller: Caller, fields: Fields) -> View:
        """Return the message `JobList` for the fields of a `JobsRequest`."""
        query = _Query.parse(fields)
        if query.user and query.sweep:
            raise BadInput("give a user or a sweep, but not both")
        if query.result and not (query.sweep and query.phase == "ended"):
            raise BadInput("result: applies only to a sweep's ended jobs")
        owner = await self._names.resolve_sweep(caller.user, query.sweep) if query.sweep else query.user or caller.user
        view = await (self._ended_page if query.phase == "ended" else self._live_page)(owner, query)
        return view | {"at": self._writer.engine.now}

    async def _live_page(self, owner: Sweep | str, query: _Query) -> View:
        """Return a page of the running or the waiting jobs: the sweeps, and then the grants, each oldest first."""
        offset = page_of_live_rows(query.page_token)

        def build(engine: Engine, grants: list[Grant]) -> Steps[View]:
            rows = yield from _live_rows(engine, grants, owner, waiting=query.phase == "waiting")
            start = offset if offset < len(rows) else max(0, len(rows) - query.page_size)
            end = start + query.page_size
            reasons = ListedReasons(engine.scheduler, len(rows[start:end]))
            current = yield from mapped(
                lambda row: reasons.with_reason(row) if isinstance(row, Grant) else row, rows[start:end]
            )
            jobs = [_row_view(engine, row) for row in current]
            return {"jobs": jobs, "total": len(rows), "next_page_token": str(end) if end < len(rows) else None}

        view = await self._live.view(build)
        of_grants = [job for job in view["jobs"] if "grant" in job]
        for job, grant in zip(of_grants, await self._live.with_forecast([j["grant"] for j in of_grants]), strict=True):
            job["grant"] = grant
        return view

    async def _ended_page(self, owner: Sweep | str, query: _Query) -> View:
        """Return a page of the ended jobs, the last to end first."""
        writer = self._writer
        after: GrantPosition = page_of_grants(0, 0, query.page_token).after
        count = query.page_size + 1  # The extra row tells whether another page follows.
        rows: list[_Row] = []
        await writer.wait_stored_or_undone()
        if isinstance(owner, Sweep):
            results = [result_named("result", query.result)] if query.result else None
            tags = {NAME_TAG: owner.name}
            wanted = EndedFilter(_END_STATES, owner.user, tags=tags, since=owner.created_at, results=results)
            if owner.ended_at is not None:  # A later sweep may have the same name.
                after = min(after, (nextafter(owner.ended_at, inf), ""))
        else:
            since = writer.engine.now - _RECENT_S
            wanted = EndedFilter(_END_STATES, owner, since=since, without_tag=NAME_TAG)
            rows += await writer.reader.ended_sweeps_of(owner, since, after, count)
        grants: list[Grant] = []
        async with aclosing(writer.reader.ended_grants(wanted, after)) as stored:
            async for _, grant in stored:
                grants.append(grant)
                if len(grants) == count:
                    break
        rows = sorted([*rows, *grants], key=_position, reverse=True)
        shown = rows[: query.page_size]
        return {
            "jobs": await writer.pacer.run(mapped(lambda row: _row_view(writer.engine, row), shown)),
            "next_page_token": page_token(0, _position(shown[-1])) if len(rows) > len(shown) else None,
        }


def _live_rows(engine: Engine, grants: list[Grant], owner: Sweep | str, *, waiting: bool) -> Steps[list[_Row]]:
    """Return all of the owner's rows in one phase. A sweep counts as running if any of its jobs has slots."""
    state = engine.state
    sweeps: list[Sweep] = []
    if isinstance(owner, Sweep):
        jobs = state.sweep_jobs.get(owner.key) if owner.id in state.sweeps else None
        own = list(jobs.grants.values()) if jobs else []
    else:
        own = yield from filtered(lambda grant: grant.user == owner and sweep_key(grant) is None, grants)
        sweeps = yield from filtered(
            lambda sweep: sweep.user == owner and _only_waits(engine, sweep) == waiting, list(state.sweeps.values())
        )
    in_phase = yield from filtered(lambda grant: (grant.state == "pending") == waiting, own)
    return [*sorted(sweeps, key=lambda sweep: sweep.created_at), *(yield from oldest_first(in_phase))]


def _only_waits(engine: Engine, sweep: Sweep) -> bool:
    jobs = engine.state.sweep_jobs.get(sweep.key)
    return jobs is None or jobs.states["pending"] == len(jobs.grants)


def _position(row: _Row) -> GrantPosition:
    return row.ended_at or 0, row.id


def _row_view(engine: Engine, row: _Row) -> View:
    if isinstance(row, Grant):
        return {"grant": grant_view(engine.state, row)}
    return {"sweep": sweep_view(engine.state, engine.state.sweeps.get(row.id, row))}
