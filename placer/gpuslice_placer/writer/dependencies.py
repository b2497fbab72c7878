"""Fetches from the history the results of the dependencies that the engine has forgotten."""

import asyncio
import logging
from collections.abc import Iterable

from gpuslice_placer.engine.model.dependencies import Predecessor
from gpuslice_placer.engine.model.records import Dependency
from gpuslice_placer.writer.reader import Reader
from gpuslice_shared.base.errors import Error, Unavailable

log = logging.getLogger(__name__)
_PAUSE_AFTER_FAILURE_S = 0.5


async def stored_predecessors(reader: Reader, missing: Iterable[Dependency]) -> dict[str, Predecessor | None]:
    """Return, by id, the stored grant or sweep of each dependency, or None if the history has no usable record.

    While the database does not answer, ids are left out, so that they stay missing and are asked for again.
    """
    found: dict[str, Predecessor | None] = {}
    for dependency in missing:
        try:
            if dependency.is_sweep:
                sweeps = await reader.sweeps_named("", dependency.id)
                found[dependency.id] = next((sweep for sweep in sweeps if sweep.id == dependency.id), None)
            else:
                found[dependency.id] = await reader.find(dependency.id)
        except Unavailable as error:
            log.error("%s", error)
            await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)
            break
        except Error as error:
            log.warning("%s", error)
            found[dependency.id] = None
    return found
