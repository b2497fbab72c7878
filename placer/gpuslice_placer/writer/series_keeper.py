"""The task behind the time series: it loads them, has them sampled, stores them and prunes them."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import TypeVar

from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.store.series import Series
from gpuslice_placer.store.store import SeriesRow, Store
from gpuslice_placer.writer.recorder import SAMPLE_S, SPANS, FleetKey, GrantTrack, Recorder, new_grant_series
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import Unavailable

log = logging.getLogger(__name__)
T = TypeVar("T")
S = TypeVar("S", bound=Series)
MAX_ENDED_GRANTS = 50_000  # The database keeps the series of so many ended grants.
SAVE_S = 300  # A crash loses the samples of at most so many seconds.
_MAX_UNSAVED_GRANTS = 5000  # So many ended grants' series are held while the database refuses them.
_BATCH_ROWS = 32  # A commit may have to wait for one batch.
_PAUSE_FACTOR = 4  # After a batch, the store's thread is left to commits for so many times as long.
_LONGEST_SPAN_S = max(span.step * span.buckets for span in SPANS.values())


class SeriesKeeper:
    """Keeps a `Recorder` and the database in step. Series are written in small transactions, apart from commits."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.recorder = Recorder(writer.engine)
        self._loaded = False  # Nothing is sampled before, since a new series would overwrite the stored one.
        writer.listeners.append(self.recorder.on_changes)

    async def run(self) -> None:
        """Sample and store the series, until the task is cancelled. A slow database does not hold up the samples."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_sampling())
            tasks.create_task(self._keep_storing())

    async def _keep_sampling(self) -> None:
        clock = self._writer.clock
        while True:
            # Samples are taken just after the start of a bucket, so that a late one leaves no bucket empty.
            await asyncio.sleep(SAMPLE_S - clock.now() % SAMPLE_S + 0.05)
            if self._loaded and not self._writer.engine.timers.clock_in_doubt:
                # After a stall of the placer, this may come before the tick that finds the reports to be old.
                self._writer.apply(lambda engine: hosts.mark_overdue(engine, cut_off=clock.cut_off))
                await self._writer.pacer.run(self.recorder.sample(clock.now()))
            else:
                self.recorder.skip_sample()

    async def _keep_storing(self) -> None:
        saved_at = time.monotonic()
        while True:
            try:
                if not self._loaded:
                    await self.load()
                await self.save_ended()
                if time.monotonic() >= saved_at + SAVE_S and not self._writer.engine.timers.clock_in_doubt:
                    saved_at = time.monotonic()
                    await self.save_all()
                    await self.prune()
            except Unavailable as error:
                log.warning("%s; the history of use is stored later", error)
            await asyncio.sleep(SAMPLE_S)

    async def load(self) -> None:
        """Give the recorder the stored series of the live grants and of the fleet."""
        reader, pacer = self._writer.reader, self._writer.pacer
        async for name, stored in reader.fleet_series():
            span, has_queue, queue = name.partition("/")
            key = FleetKey(span, queue if has_queue else None)
            if span in SPANS:
                self.recorder.fleet[key] = _decoded(key.new_series(), name, stored)
        live = self._writer.engine.state.grants.values()
        have_run = [grant.id for grant in live if grant.slots or grant.requeued_at is not None]
        for batch in _batches(iter(have_run)):
            async for grant_id, stored in pacer.paced(await reader.grant_series(batch)):
                self.recorder.grants[grant_id] = GrantTrack.resumed(_decoded(new_grant_series(), grant_id, stored))
        self._loaded = True

    async def series_of(self, grant_id: str) -> Series:
        """Return a grant's series, whether it is live or has ended. It is empty if none was recorded."""
        if track := self.recorder.grants.get(grant_id):
            return track.series
        rows = await self._writer.reader.grant_series([grant_id])
        return _decoded(new_grant_series(), *rows[0]) if rows else new_grant_series()

    async def save_ended(self) -> None:
        """Store the series of the grants that have ended, and drop them from memory."""
        await self._writer.wait_stored_or_undone()
        tracks, live = self.recorder.grants, self._writer.engine.state.grants
        ended = [grant_id for grant_id in tracks if grant_id not in live]
        try:
            for batch in _batches(iter(ended)):
                await self._write(partial(Store.put_series, of_grants=list(self._grant_rows(batch))))
                for grant_id in batch:
                    if grant_id not in live:  # A failed commit may have undone its end.
                        del tracks[grant_id]
        except Unavailable:
            for grant_id in ended[:-_MAX_UNSAVED_GRANTS]:
                tracks.pop(grant_id, None)
            raise

    async def save_all(self) -> None:
        """Store every series that is in memory."""
        for rows in _batches(self._fleet_rows()):
            await self._write(partial(Store.put_series, of_fleet=rows))
        for rows in _batches(self._grant_rows(list(self.recorder.grants))):
            await self._write(partial(Store.put_series, of_grants=rows))

    @contextmanager
    def saving_at_exit(self, store: Store) -> Iterator[None]:
        """Store every series when the block ends, if the database allows. The writer must have stopped by then."""
        try:
            yield
        finally:
            if self._loaded and not self._writer.engine.timers.clock_in_doubt:
                with suppress(Unavailable):
                    store.put_series(list(self._grant_rows(list(self.recorder.grants))), list(self._fleet_rows()))

    async def prune(self) -> None:
        """Delete the oldest ended grants' series beyond the bound, and those of queues that are long gone.

        This follows `save_all`, so the live grants' rows are the newest.
        """
        too_old = self._writer.clock.now() - _LONGEST_SPAN_S
        for key in [key for key, series in self.recorder.fleet.items() if series.end < too_old]:
            del self.recorder.fleet[key]
        oldest_kept = await self._writer.reader.grant_series_saved_at(MAX_ENDED_GRANTS + len(self.recorder.grants))
        while await self._write(partial(Store.prune_series, grants_before=oldest_kept, fleet_before=too_old)):
            pass

    def _grant_rows(self, grant_ids: list[str]) -> Iterator[SeriesRow]:
        for grant_id in grant_ids:
            yield SeriesRow(grant_id, self._writer.clock.now(), self.recorder.grants[grant_id].series.encode())

    def _fleet_rows(self) -> Iterator[SeriesRow]:
        """Yield the fleet's rows. Each has the time of its last bucket, so that a removed queue's rows grow old."""
        for (span, queue), series in list(self.recorder.fleet.items()):
            yield SeriesRow(span if queue is None else f"{span}/{queue}", series.end, series.encode())

    async def _write(self, write: Callable[[Store], T]) -> T:
        """Run one batch in the store's thread, behind the commits that are due, and then leave that thread alone."""
        await self._writer.wait_stored_or_undone()
        began = time.monotonic()
        result = await self._writer.in_store(write)
        await asyncio.sleep(_PAUSE_FACTOR * (time.monotonic() - began))
        return result


def _batches(items: Iterator[T]) -> Iterator[list[T]]:
    while batch := list(islice(items, _BATCH_ROWS)):
        yield batch


def _decoded(empty: S, name: str, stored: bytes) -> S:
    """Return the series with its stored buckets, or still empty if those are damaged."""
    try:
        return empty.load(stored)
    except ValueError as error:
        log.warning("the stored history of %s is damaged (%s), and is left out", name, error)
        return empty
