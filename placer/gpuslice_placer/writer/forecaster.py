"""Keeps the start forecast for readers. No event causes one: it is computed only when somebody asks."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial
from math import inf

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.shadow import forecast
from gpuslice_placer.engine.shadow.forecast import Forecast
from gpuslice_placer.engine.shadow.snapshot import Snapshot
from gpuslice_placer.writer.searcher import Events, Searcher
from gpuslice_shared.base.errors import Unavailable

log = logging.getLogger(__name__)
_PATIENCE_S = 1.0  # A reader waits at most this long for a new forecast.
_REST_FACTOR = 2  # After a forecast, the next begins no sooner than this many times its duration later.
_FRESH_S = 30.0  # While nothing changes, a forecast is used for this long.
_USABLE_S = 300.0  # An older forecast is not shown, even while the next is being computed.


class Forecaster:
    """Computes one forecast at a time, and shares it among all readers."""

    def __init__(self, writer: Events, searcher: Searcher) -> None:
        self._writer = writer
        self._searcher = searcher
        self._forecast = Forecast()
        self._task: asyncio.Task[None] | None = None
        self._snapshots = 0  # The number of snapshots that have been taken.
        # These describe the last forecast that was finished. Times are on the monotonic clock.
        self._snapshot_number = 0
        self._inputs: object = None
        self._finished_at = -inf
        self._duration = 0.0

    async def read(self) -> Forecast:
        """Return a forecast of the present state, or the latest there is if that would take too long."""
        age = time.monotonic() - self._finished_at
        if age < _FRESH_S and self._inputs == forecast.inputs(self._writer.engine):
            return self._forecast
        if age > _USABLE_S and self._task is None:
            self._forecast = Forecast()
        wanted = self._snapshots + 1  # One that is under way may have missed what the reader has just done.
        task = self._refreshing()
        if self._forecast.places and self._rest_left() + self._duration > _PATIENCE_S:
            return self._forecast
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                await asyncio.wait([task])
                if self._snapshot_number < wanted:
                    await asyncio.wait([self._refreshing()])
        return self._forecast

    def _rest_left(self) -> float:
        return max(0, self._finished_at + _REST_FACTOR * self._duration - time.monotonic())

    def _refreshing(self) -> asyncio.Task[None]:
        """Return the task that computes the next forecast, which goes on when its readers have given up."""
        if self._task is None:
            self._task = asyncio.create_task(self._refresh())
        return self._task

    async def _refresh(self) -> None:
        try:
            await asyncio.sleep(self._rest_left())
            self._snapshots += 1
            snapshot, inputs = await self._writer.apply_durably(_snapshot_and_inputs)
            began_at = time.monotonic()
            try:
                await self._searcher.simulate(snapshot, partial(forecast.compute, forecast=self._forecast))
            except Exception:  # The grants are worth listing even without a forecast.
                log.exception("the start forecast failed")
                self._forecast = Forecast()
            self._snapshot_number, self._inputs = self._snapshots, inputs
            self._finished_at = time.monotonic()
            self._duration = self._finished_at - began_at
        except Unavailable:
            pass  # The placer no longer leads, which the readers' own calls will tell them.
        finally:
            self._task = None


def _snapshot_and_inputs(engine: Engine) -> tuple[Snapshot, object]:
    return Snapshot(engine), forecast.inputs(engine)
