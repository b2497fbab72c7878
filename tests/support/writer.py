"""The placer's writer on a real database, with one host."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

import psycopg

from gpuslice_placer.config import PlacerConfig
from gpuslice_placer.engine.handlers import agent_reports
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.store.postgres import Election
from gpuslice_placer.store.store import Store
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.spec.request import Request
from gpuslice_sim.fleet import HostSpec
from gpuslice_sim.replay.inventory import idle_report, inventory
from testkit.waiting import until

HOST = inventory("n", HostSpec.parse({"name": "n", "gpu": "H100-80GB", "gpus": 2}))


class StoreLocation:
    """Where a store is: a SQLite file, or a PostgreSQL URL."""

    def __init__(self, where):
        self.where, self.is_file = where, isinstance(where, Path)

    def open(self):
        return Store(self.where if self.is_file else until(Election(self.where).try_lead))

    def store(self):
        return closing(self.open())

    def sql(self, script):
        with closing(sqlite3.connect(self.where) if self.is_file else psycopg.connect(self.where)) as db:
            (db.executescript if self.is_file else db.execute)(script)
            db.commit()

    @contextmanager
    def full(self):
        """Make every attempt to store a grant fail for the length of the block, as on a full disk."""
        if self.is_file:
            self.sql("CREATE TRIGGER full_ BEFORE INSERT ON grants BEGIN SELECT RAISE(ABORT, 'disk is full'); END")
        else:
            self.sql('ALTER TABLE grants ADD CONSTRAINT "disk is full" CHECK (false) NOT VALID')
        yield
        self.sql("DROP TRIGGER full_" if self.is_file else 'ALTER TABLE grants DROP CONSTRAINT "disk is full"')


@asynccontextmanager
async def opened(location, with_host=True):
    """Yield a running writer on the store. If `with_host` is set, the host `HOST` has reported to it."""
    with location.store() as store:
        writer = Writer(store)
        task = asyncio.create_task(writer.run())
        if with_host:
            await writer.apply_durably(lambda engine: agent_reports.apply_report(engine, "n", HOST, idle_report(HOST)))
        yield writer
        task.cancel()
        await asyncio.wait([task])


def acquire(writer, name, user="ann", **fields):
    return writer.apply_durably(
        lambda engine: engine.acquire([Submission(Request.parse({"name": name, **fields}), user)])[0]
    )


def config_for(location, folder):
    """Return a placer's config for the store. For SQLite, the database is `gpuslice.db` in the folder."""
    login, token = {"username": "u", "password": "p"}, {"sha256": "a" * 64, "user": "ann"}
    database = None if location.is_file else location.where
    return PlacerConfig.parse({"broker": login, "tokens": [token], "state_dir": folder, "database": database})
