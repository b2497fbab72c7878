"""The use cases that report on the past: accounting, waste and the audit log."""

import math
import re
from calendar import timegm
from collections.abc import Sequence
from contextlib import aclosing

from gpuslice_placer.api.inputs import list_limit
from gpuslice_placer.api.paging import Parts, page_of_audit_log
from gpuslice_placer.engine.model.records import HOURS_ONLY, Grant, Run
from gpuslice_placer.permissions import Caller
from gpuslice_placer.store.history import NEWEST_GRANT, EndedFilter
from gpuslice_placer.views import holdings, waste
from gpuslice_placer.views.accounting import KEYS, UsageReport
from gpuslice_placer.views.grants import View
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base import report_csv
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.local_zone import local_zone
from gpuslice_shared.base.states import LIVE_STATES, STATES
from gpuslice_shared.base.time_zones import from_wall_time
from gpuslice_shared.base.units import DAY

_DEFAULT_WASTE_PERIOD_S = 7 * DAY
_MAX_ENDED_GRANTS = 20_000  # The waste report looks at only so many, the newest.
_MEASURED_END_STATES = [state for state in STATES if state not in (*LIVE_STATES, "refused")]


class ReportApi:
    """Reads history. Each answer is made in paced slices, so a long one delays no other call."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def audit(
        self,
        caller: Caller,
        since: float,
        user: str | None,
        limit: int | None,
        page_size: int = 0,
        page_token: str = "",
    ) -> Parts:
        """Return the newest `limit` audit records, newest first."""
        caller.require_admin()
        page = page_of_audit_log(list_limit(limit), page_size, page_token)
        await self._writer.wait_stored_or_undone()
        records = self._writer.reader.audit_records(since, user, page.after)
        return page.parts(records, lambda record: {"entries": [record._asdict()]})

    async def report(
        self,
        caller: Caller,
        by: Sequence[str],
        since: float,
        until: float | None,
        queue: str | None = None,
        month: str | None = None,
    ) -> Parts:
        """Return the use of the fleet in a period and its cost, grouped by queue, user, name, service or model.

        `queue` keeps only that queue and those below it. `month` gives the period, in the placer's time zone.
        """
        meters = self._writer.booking_meters
        live, now = await self._writer.apply_durably(lambda engine: (engine.open_runs() + meters.runs(), engine.now))
        by = [key.lower() for key in by]
        for key in by:
            if key not in KEYS:
                raise BadInput(f"by: {key!r} is not queue, user, name, service or model")
        if month is not None:
            if since or until is not None:
                raise BadInput("month: give a month, or since and until, not both")
            since, until = _month(month, now)
        until = now if until is None else min(until, now)
        _check_period(since, until)
        queues = None if queue is None else await self._with_children(queue, live)
        live = [run for run in live if queues is None or run.queue in queues]
        report = UsageReport(live, by, since, until, self._writer.price_history.stored)
        pacer = self._writer.pacer
        # A meter may store its run with an end that is not after `now`, while the report is being made.
        metered = {_identity(run) for run in live if run.outcome in HOURS_ONLY}

        async def parts() -> Parts:
            # The store is read only up to `now`, since a run that has ended after that is among the live ones.
            async with aclosing(self._writer.reader.runs(since, now, report.keys, queues)) as batches:
                async for runs in batches:
                    async for row in pacer.paced(report.add(run for run in runs if _identity(run) not in metered)):
                        yield {"rows": [row]}
            async for row in pacer.paced(report.finish()):
                yield {"rows": [row]}
            yield report.summary() | {"time_zone": local_zone()}

        return parts()

    async def _with_children(self, queue: str, live: Sequence[Run]) -> set[str]:
        """Return the queue and those below it. A name that is not in the config will do if it has any history."""
        config = self._writer.engine.config
        try:
            config.require_queue(queue)
        except BadInput:
            if not any(run.queue == queue for run in live):
                async with aclosing(self._writer.reader.runs(0, math.inf, (), [queue])) as batches:
                    if await anext(batches, None) is None:
                        raise
        return {queue, *(name for name in config.queues if queue in dict(config.lineage(name)))}

    async def waste(self, caller: Caller, since: float | None, until: float | None) -> Parts:
        """Return the grants of a period that used much less than they held, worst first, and the noisy neighbours."""
        state = self._writer.engine.state
        live, now = await self._writer.apply_durably(lambda engine: (dict(state.grants), engine.now))
        end = now if until is None else min(until, now)
        start = max(0, end - _DEFAULT_WASTE_PERIOD_S) if since is None else since
        _check_period(start, end)
        pacer = self._writer.pacer
        rows: list[View] = []

        def examine(grant: Grant) -> None:
            if grant.started_at is not None and grant.started_at <= end:
                rows.extend(waste.wasteful(state, [grant]))

        async for grant in pacer.paced(live.values()):
            examine(grant)
        wanted = EndedFilter(_MEASURED_END_STATES, since=start)
        count = 0
        async for (ended_at, _), grant in self._writer.reader.ended_grants(wanted, NEWEST_GRANT):
            if grant.id not in live:
                examine(grant)
            count += 1
            if count == _MAX_ENDED_GRANTS:
                start = ended_at  # The limit has cut the period short, so the answer says how far back it reaches.
                break
        rows.sort(key=lambda row: -row["wasted_gpu_hours"])

        async def parts() -> Parts:
            yield {"since": start, "until": end}
            async for holding in pacer.paced(await pacer.run(holdings.noisy(state))):
                yield {"noisy": [holding]}
            async for row in pacer.paced(rows):
                yield {"grants": [row]}

        return parts()

    async def report_csv(
        self,
        caller: Caller,
        by: Sequence[str],
        since: float,
        until: float | None,
        queue: str | None = None,
        month: str | None = None,
    ) -> str:
        """Return the rows of `report` as CSV."""
        parts = await self.report(caller, by, since, until, queue, month)
        columns = report_csv.usage_columns(by)
        lines = [report_csv.line(columns, row) async for part in parts for row in part.get("rows", ())]
        return report_csv.header(columns) + "".join(lines)

    async def waste_csv(self, caller: Caller, since: float | None, until: float | None) -> str:
        """Return the grants of `waste` as CSV."""
        parts = await self.waste(caller, since, until)
        columns = report_csv.WASTE_COLUMNS
        rows = (report_csv.waste_row(grant) async for part in parts for grant in part.get("grants", ()))
        return report_csv.header(columns) + "".join([report_csv.line(columns, row) async for row in rows])


def _identity(run: Run) -> tuple[object, ...]:
    return run.outcome, run.user, run.name, run.started_at, *(interval.model for interval in run.intervals)


def _month(text: str, now: float) -> tuple[float, float]:
    """Return the first moments of a month such as 2027-01 and of the next one, in the placer's time zone."""
    found = re.fullmatch(r"(2[0-9]{3})-(0?[1-9]|1[0-2])", text.strip())
    if not found:
        raise BadInput(f"month: {text!r} is not a month; write it like 2027-01")
    year, month = int(found[1]), int(found[2])
    zone = local_zone()
    start = from_wall_time(timegm((year, month, 1, 0, 0, 0)), zone)
    if start >= now:
        raise BadInput(f"month: {text.strip()} has not begun in the placer's time zone, {zone}")
    return start, from_wall_time(timegm((year + month // 12, month % 12 + 1, 1, 0, 0, 0)), zone)


def _check_period(since: float, until: float) -> None:
    if not 0 <= since < until:
        raise BadInput("since, until: the period must begin in the past and end later; a date means its first moment")
