"""Backups, restores and the move to PostgreSQL. A backup is an SQLite file, whichever database it is of."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from gpuslice_placer.config import PlacerConfig
from gpuslice_placer.engine.model.records import AuditRecord
from gpuslice_placer.store import live_records, schema
from gpuslice_placer.store.database import Database
from gpuslice_shared.base import atomic_files
from gpuslice_shared.base.errors import BadInput, Blocked, Error

_BATCH_ROWS = 2000


class DatabaseHealth(NamedTuple):
    """What `gpuslice doctor` learns of a database."""

    name: str
    revision: str | None
    damage: str | None  # What SQLite's integrity check has found.
    turned_off: list[str]  # PostgreSQL's settings that are off, and without which a commit may not survive a crash.
    damaged_rows: list[str]  # What is wrong with each row that `gpuslice db repair` would remove.


def where(config: PlacerConfig) -> Path | str:
    """Return the configured database: a PostgreSQL URL, or the path of an SQLite file."""
    return config.database.get_secret_value() if config.database else config.sqlite_file


def backup(source: Path | str, path: Path) -> None:
    """Copy a database, as of one instant, into a new SQLite file. The placer may be running.

    The source is not migrated, since an older placer may be using it.
    """
    if path.exists():
        raise BadInput(f"{path} exists; name a new file")
    if not path.parent.is_dir():
        raise BadInput(f"{path.parent}: no such folder")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, "partial")
        partial.touch(0o600)
        with opened(source) as (origin, reading), opened(partial) as (target, writing):
            if (revision := revision_of(reading)) is None:
                raise BadInput(f"{origin.name} holds no gpuslice database")
            target.migrate(writing, revision)
            _copy(reading, writing)
        partial.rename(path)


def restore(config: PlacerConfig, path: Path, by: str, *, force: bool) -> Path | None:
    """Replace the configured database with a backup. Return the copy of what it held before, if it held anything."""
    with exclusive_access(config):
        record = AuditRecord(time.time(), by, "command", "restore", str(path.absolute()))
        return _replace_database(config, path, record, force=force)


def move(config: PlacerConfig, by: str, *, force: bool = False) -> Path:
    """Copy the SQLite database into the configured PostgreSQL one, and return the file's new path.

    The file is renamed, so that no placer starts on it by mistake.
    """
    source = config.sqlite_file
    if not config.database:
        raise BadInput("database: put the PostgreSQL URL in the placer's config first")
    with exclusive_access(config):
        _replace_database(config, source, AuditRecord(time.time(), by, "command", "move", str(source)), force=force)
        return source.rename(source.with_name(f"{source.name}.moved-{time.strftime('%Y%m%d-%H%M%S')}"))


def examine(place: Path | str) -> DatabaseHealth:
    """Check a database without changing it."""
    with opened(place) as (database, db):
        damage, off = None, []
        if isinstance(place, Path):
            verdict = db.scalar(sa.text("PRAGMA quick_check(1)"))
            damage = None if verdict == "ok" else verdict
        else:
            off = [name for name in ("fsync", "synchronous_commit") if db.scalar(sa.text(f"SHOW {name}")) == "off"]
        revision = revision_of(db)
        rows = live_records.damaged_rows(db) if revision == schema.REVISION and not damage else []
        return DatabaseHealth(database.name, revision, damage, off, list(map(str, rows)))


def revision_of(db: sa.Connection) -> str | None:
    """Return the revision of the database's tables, or None if it has none."""
    if not sa.inspect(db).has_table("alembic_version"):
        return None
    revision: str | None = db.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return revision


def _replace_database(config: PlacerConfig, source: Path, record: AuditRecord, *, force: bool) -> Path | None:
    """Fill the configured database from `source`, and audit that. Return the copy of its old contents, if any."""
    destination = where(config)
    kept = None
    with tempfile.TemporaryDirectory(dir=config.state_dir) as folder:
        # The source may need migrating, and must not be changed, so the work is done on a copy.
        copy = Path(folder, "copy")
        backup(source, copy)
        with opened(copy) as (database, db):
            database.migrate(db)
            # A token that was revoked after the backup stays revoked.
            if revoked := _revoked_tokens(destination):
                db.execute(database.upsert(schema.tokens), revoked)
            # Likewise, a user who was removed after it stays removed.
            for name in _removed_users(destination) - live_records.read_removed_users(db):
                db.execute(schema.removed_users.insert(), {"name": name})
        if isinstance(destination, Path):
            kept = _replace_file(copy, destination, force=force)
        with opened(destination) as (target, writing):
            target.migrate(writing)
            term = live_records.newest_term(writing)
            if isinstance(destination, str):
                if term:
                    _require_force(force, target.name)
                    kept = _replaced_path(config.sqlite_file)
                    backup(destination, kept)
                for table in schema.metadata.sorted_tables:
                    writing.execute(table.delete())
                with opened(copy) as (_, reading):
                    _copy(reading, writing)
            # The new term is above that of both databases, so that no earlier leader can write any more.
            term = max(term, live_records.newest_term(writing)) + 1
            writing.execute(schema.cluster.update().values(term=term))
            writing.execute(schema.audit.insert(), {"term": term, "number": 0, **record._asdict()})
    return kept


def _revoked_tokens(place: Path | str) -> list[dict[str, str]]:
    """Return the rows of a database's revoked tokens, or no rows if it is missing or too damaged to read."""
    with suppress(Error), opened(place) as (_, db):
        revoked = (token for token in live_records.read_tokens(db)[0] if token.revoked_at is not None)
        return [{"sha256": token.sha256, "record": token.model_dump_json()} for token in revoked]
    return []


def _removed_users(place: Path | str) -> set[str]:
    """Return a database's removed users, or none if it is missing or too damaged to read."""
    with suppress(Error), opened(place) as (_, db):
        return live_records.read_removed_users(db)
    return set()


def _replace_file(copy: Path, path: Path, *, force: bool) -> Path | None:
    """Move `copy` to `path`, and return where the old file went. That is renamed, as it may be too damaged to open."""
    kept = None
    if path.exists():
        _require_force(force, str(path))
        kept = _replaced_path(path)
    for ending in ("", "-wal", "-shm"):
        if (part := Path(f"{path}{ending}")).exists():
            part.rename(f"{kept or _replaced_path(path)}{ending}")
    shutil.move(copy, path)
    return kept


def _require_force(force: bool, name: str) -> None:
    if not force:
        raise Blocked(f"{name} holds a cluster already; --force replaces it, and keeps a copy")


def _replaced_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.replaced-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


def _copy(reading: sa.Connection, writing: sa.Connection) -> None:
    """Copy the rows of each of our tables that the source has. Both databases must be at the same revision."""
    present = set(sa.inspect(reading).get_table_names())
    for name in present & schema.metadata.tables.keys():
        # The columns have no types, so that the values in a damaged row are copied as they are.
        table = sa.table(name, *(sa.column(column["name"]) for column in sa.inspect(writing).get_columns(name)))
        for rows in reading.execute(sa.select(table).execution_options(yield_per=_BATCH_ROWS)).mappings().partitions():
            writing.execute(table.insert(), [dict(row) for row in rows])


@contextmanager
def opened(place: Path | str) -> Iterator[tuple[Database, sa.Connection]]:
    """Open a database in one transaction, which sees it as of one instant."""
    if isinstance(place, Path) and not place.is_file():
        raise BadInput(f"{place}: no such file")
    database = Database(place)
    try:
        with database.errors(), database.engine.connect() as db:
            if isinstance(place, str):
                db.execution_options(isolation_level="REPEATABLE READ")
            with db.begin():
                yield database, db
    finally:
        database.engine.dispose()


@contextmanager
def exclusive_access(config: PlacerConfig) -> Iterator[None]:
    """Hold the locks that a placer would hold, so that none runs meanwhile. Fail if one is running."""
    config.state_dir.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as held:
        held.callback(_restore_ownership, config.state_dir)
        held.enter_context(atomic_files.lock(config.state_dir / "lock", "placer"))
        if config.database:
            from gpuslice_placer.store.postgres import Election

            election = held.enter_context(closing(Election(config.database.get_secret_value())))
            lock = election.try_lead(depose=False)
            if lock is None:
                raise Blocked("a placer is using the database; stop every placer first, standbys included")
            held.enter_context(closing(lock))
        yield


def _restore_ownership(folder: Path) -> None:
    """Give the folder's files to its owner, since root may have made some in the folder of the placer's user."""
    owner = folder.stat()
    if os.geteuid() == 0:
        for path in folder.iterdir():
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
