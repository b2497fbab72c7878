"""The use cases that export the fleet and its history as a replay's files. Every role may call them."""

import json
from contextlib import aclosing

from gpuslice_placer.api.paging import Parts
from gpuslice_placer.engine.model.records import HOURS_ONLY
from gpuslice_placer.permissions import Caller
from gpuslice_placer.store.history import NEWEST_GRANT, EndedFilter
from gpuslice_placer.views import fleet_file
from gpuslice_placer.views.accounting import UsageReport
from gpuslice_placer.views.grants import View
from gpuslice_placer.views.replay_events import EventExport
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.states import LIVE_STATES, STATES

_MAX_RECORDS = 100_000  # Of ended grants, and of runs. An export holds them in the placer's memory, to sort them.
_END_STATES = [state for state in STATES if state not in LIVE_STATES]


class ExportApi:
    """Makes each export in paced slices, so a long one delays no other call."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def fleet(self, caller: Caller) -> View:
        """Return the present hosts, settings and bookings as a fleet file in JSON."""
        settings, inventories = await self._writer.apply_durably(
            lambda engine: (
                fleet_file.settings_of(engine),
                {name: host.record.inventory for name, host in engine.state.hosts.items()},
            )
        )
        hosts = [
            json.dumps(fleet_file.host_entry(name, inventories[name]))
            async for name in self._writer.pacer.paced(sorted(inventories))
        ]
        return {"settings": json.dumps({"policy": self._writer.searcher.policy} | settings), "hosts": hosts}

    async def events(self, caller: Caller, since: float, until: float | None) -> Parts:
        """Return the work of a period as a replay's events, and what really came of that work."""
        writer = self._writer
        live, live_runs, now = await writer.apply_durably(
            lambda engine: (dict(engine.state.grants), engine.lifecycle.runs(), engine.now)
        )
        end = now if until is None else min(until, now)
        if not 0 <= since < end:
            raise BadInput("since, until: the period must begin in the past and end later")
        export = EventExport(writer.engine.config, since, end)
        await self._add_runs(export, since, now)
        async for run in writer.pacer.paced(live_runs):
            export.add_run(run)
        async for grant in writer.pacer.paced(live.values()):
            export.add_grant(grant)
        count = 0
        async for _, grant in writer.reader.ended_grants(EndedFilter(_END_STATES, since=since), NEWEST_GRANT):
            if grant.id not in live and grant.created_at <= end:
                count += 1
                _check_count(count)
                export.add_grant(grant)
        return self._parts(export, end)

    async def _add_runs(self, export: EventExport, since: float, now: float) -> None:
        count = 0
        async with aclosing(self._writer.reader.runs(since, now, ())) as batches:
            async for runs in batches:
                count += sum(run.outcome not in HOURS_ONLY for run in runs)
                _check_count(count)
                for run in runs:
                    export.add_run(run)

    async def _parts(self, export: EventExport, until: float) -> Parts:
        paced = self._writer.pacer.paced
        async for event in paced(export.events()):
            yield {"events": [json.dumps(event)]}
        async for name, at in paced(export.actual_starts.items()):
            yield {"actual_starts": {name: at}}
        since = export.since
        report = UsageReport(export.actual_runs, ["queue"], since, until)
        async for row in paced(report.finish()):
            yield {"actual": {"rows": [row]}}
        yield {"actual": report.summary(), "estimated": export.estimated}


def _check_count(count: int) -> None:
    if count > _MAX_RECORDS:
        raise BadInput(f"since: an export takes at most {_MAX_RECORDS:,} runs or ended grants; choose a later time")
