"""The task that keeps the config's bookings stored, and prunes those that are over."""

import asyncio
import logging

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import bookings
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.local_zone import local_zone

log = logging.getLogger(__name__)
_EVERY_S = 60.0


def follow_config(engine: Engine) -> None:
    """Put the bookings of a config that has just been loaded in force, and log those that cannot be."""
    for problem in bookings.follow_config(engine, local_zone()):
        log.error("%s; this entry is ignored", problem)


async def run(writer: Writer) -> None:
    """Run until the task is cancelled. The config is followed again and again, since a failed commit undoes that."""
    writer.apply(follow_config)
    while True:
        await asyncio.sleep(_EVERY_S)
        writer.apply(lambda engine: bookings.follow_config(engine, local_zone()))
        if not writer.engine.timers.clock_in_doubt:  # A clock that is far ahead would make all bookings look old.
            writer.apply(bookings.prune)
