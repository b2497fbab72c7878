"""The use case behind the dashboard's page of one grant, sweep or host."""

from math import inf

from gpuslice_placer.api.grants import GrantApi
from gpuslice_placer.api.sweeps import SweepApi
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.engine.model.sweep import sweep_key
from gpuslice_placer.permissions import Caller
from gpuslice_placer.views.actions import grant_actions, host_actions, sweep_actions
from gpuslice_placer.views.booked_gpus import booked_gpus, windows_by_host
from gpuslice_placer.views.grants import View, grant_view, host_view
from gpuslice_placer.views.holders import holders
from gpuslice_placer.views.holdings import holdings
from gpuslice_placer.writer.pacer import Steps
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import BadInput


class DetailApi:
    """Reads one grant, sweep or host, with what the caller may do to it. Every role may call it."""

    def __init__(self, writer: Writer, grants: GrantApi, sweeps: SweepApi) -> None:
        self._writer = writer
        self._grants = grants
        self._sweeps = sweeps

    async def get(self, caller: Caller, *, grant: str = "", sweep: str = "", host: str = "") -> View:
        """Return the message `Detail` for the one of the three that is named."""
        if sum(map(bool, (grant, sweep, host))) != 1:
            raise BadInput("give exactly one of grant, sweep and host")
        if grant:
            view = await self._grant(caller, grant)
        elif sweep:
            view = await self._sweep(caller, sweep)
        else:
            view = await self._writer.pacer.run(_host(self._writer.engine, caller, host))
            await self._writer.wait_stored_or_undone()
        return view | {"at": self._writer.engine.now}

    async def _grant(self, caller: Caller, name: str) -> View:
        grant = await self._grants.get(caller, name)
        sweep_id = await self._sweep_id_of(grant)
        return {
            "explanation": await self._grants.explain_found(caller, grant),
            "sweep": await self._sweeps.get(caller, sweep_id) if sweep_id else None,
            "earlier_results": grant.earlier_results,
            "actions": grant_actions(self._writer.engine, caller, grant),
        }

    async def _sweep(self, caller: Caller, name: str) -> View:
        view = await self._sweeps.get(caller, name)
        return {"sweep": view, "actions": sweep_actions(self._writer.engine, caller, view["id"])}

    async def _sweep_id_of(self, grant: Grant) -> str | None:
        """Return the id of the grant's sweep. Sweeps of one name follow each other, so the times tell which it is."""
        key = sweep_key(grant)
        if key is None:
            return None
        live = self._writer.engine.state.sweep_names.get(key)
        if live and (grant.live or live.created_at <= grant.created_at):
            return live.id
        for sweep in await self._writer.reader.sweeps_named(key.user, key.name):
            if sweep.key == key and sweep.created_at <= grant.created_at <= (sweep.ended_at or inf):
                return sweep.id
        return None


def _host(engine: Engine, caller: Caller, name: str) -> Steps[View]:
    windows = yield from windows_by_host(engine)
    host = hosts.host_named(engine, name)
    return {
        "booked": booked_gpus(host, windows.get(name, [])),
        "host": host_view(host),
        "draining": host.record.draining,
        "holdings": holdings(engine.state, host),
        "grants": [grant_view(engine.state, grant) for grant in hosts.grants_on(engine, host)],
        "actions": host_actions(caller, host),
        "holders": (yield from holders(engine.state, [host])),
    }
