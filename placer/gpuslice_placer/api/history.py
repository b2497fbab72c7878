"""The use cases that read the time series: a grant's use, the fleet's use and the queues' waits."""

from gpuslice_placer.api.names import NameResolver
from gpuslice_placer.permissions import Caller
from gpuslice_placer.views import history
from gpuslice_placer.views.grants import View
from gpuslice_placer.writer.recorder import SPANS
from gpuslice_placer.writer.series_keeper import SeriesKeeper
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import BadInput


class HistoryApi:
    """Reads what the recorder has sampled. Every role may."""

    def __init__(self, writer: Writer, keeper: SeriesKeeper) -> None:
        self._writer = writer
        self._keeper = keeper
        self._names = NameResolver(writer)

    async def of_grant(self, caller: Caller, name: str) -> View:
        """Return a grant's memory and activity over its life, whether it is live or has ended."""
        grant = await self._names.resolve(caller.user, name)
        return history.grant_history(grant.id, await self._keeper.series_of(grant.id))

    async def of_fleet(self, caller: Caller, span: str, queue: str) -> View:
        """Return the fleet's use over a span, which is a day if it is empty, and the waits of a queue or of all."""
        chosen = span.lower() or "day"
        if chosen not in SPANS:
            raise BadInput(f"span: {span!r} is not one of {', '.join(SPANS)}")
        recorder = self._keeper.recorder
        # A queue that has left the config can be asked for as long as it has a history.
        if queue and queue not in history.queues(recorder):
            self._writer.engine.config.require_queue(queue)
        await self._writer.wait_stored_or_undone()
        return await self._writer.pacer.run(history.fleet_history(recorder, chosen, queue, self._writer.clock.now()))
