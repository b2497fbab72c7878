"""Opening the store as the leader. On PostgreSQL, that means standing by until no other placer leads."""

import asyncio
import logging
from contextlib import closing, suppress
from itertools import count

from gpuslice_placer.config import PlacerConfig
from gpuslice_placer.store.store import Store
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import Error, Unavailable
from gpuslice_shared.runtime import daemon

log = logging.getLogger(__name__)
_PING_EVERY_S = 0.5
_PINGS_PER_WRITE = 8


async def open_store(config: PlacerConfig) -> Store:
    """Return the configured store, once this placer may write to it."""
    file = config.sqlite_file
    if not config.database:
        moved = None if file.exists() else next(config.state_dir.glob(f"{file.name}.moved-*"), None)
        if moved:
            raise Error(f"{moved} says that this cluster has moved to PostgreSQL; set `database`, or restore a backup")
        return Store(file)
    if file.exists():  # Going on could begin a new cluster in PostgreSQL, which no agent would obey.
        raise Error(
            f"`database` is set, and {file} is still there; "
            "run `gpuslice db move`, or rename the file if PostgreSQL has the cluster already"
        )
    from gpuslice_placer.store import postgres  # psycopg is slow to import, and SQLite does not need it.

    logged = None
    with closing(postgres.Election(config.database.get_secret_value())) as election:
        while True:
            try:
                if lock := await asyncio.to_thread(election.try_lead):
                    break
                state = "another placer leads"
            except Unavailable as error:
                state = str(error)
            if state != logged:
                logged = state
                log.info("stands by: %s", state)
                daemon.notify(f"READY=1\nSTATUS=Stands by: {state}")
            await asyncio.sleep(postgres.HEARTBEAT_S)
        # A standby has told systemd that it is ready, so the watchdog must be fed during a long migration.
        return await asyncio.to_thread(Store, lock)


async def keep_connection_alive(writer: Writer) -> None:
    """Ping the database twice a second, and every few seconds check that it can be written.

    Poolers and proxies close an idle connection, which would lose the leader's lock. And an SQLite file that has been
    deleted can be rescued only while the placer lives.

    Without the write, an idle placer would learn of a full disk only from the next request, which would fail. Only the
    leader runs this. The write is fenced like any other, so a leader that has been replaced stops at it.
    """
    for pings in count(1):
        with suppress(Unavailable):  # The store records the loss, and the placer then stops.
            await writer.in_store(Store.ping)
        if pings % _PINGS_PER_WRITE == 0:
            await writer.check_store()
        await asyncio.sleep(_PING_EVERY_S)
