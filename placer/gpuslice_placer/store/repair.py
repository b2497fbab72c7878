"""`gpuslice db repair`: takes out the damaged rows that keep a placer from starting."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from gpuslice_placer.config import PlacerConfig
from gpuslice_placer.engine.model.records import AuditRecord
from gpuslice_placer.store import backup, live_records, schema
from gpuslice_placer.store.database import Database
from gpuslice_placer.store.kinds import STORED_KINDS
from gpuslice_placer.store.live_records import DamagedRow
from gpuslice_placer.store.rows import without_nul
from gpuslice_shared.base import atomic_files

_CONSEQUENCES = {kind.table.name: kind.after_removal for kind in STORED_KINDS.values()} | {
    "tokens": "The token stays revoked; create another.",
}


class Repair(NamedTuple):
    """What a repair has done."""

    removals: list[str]  # For each row, what was wrong with it and what follows from its removal.
    kept: Path | None  # The file that holds the removed rows, if there were any.


def repair(config: PlacerConfig, by: str) -> Repair:
    """Move the damaged rows of live records and tokens to a file, and audit that."""
    with backup.exclusive_access(config), backup.opened(backup.where(config)) as (database, db):
        database.migrate(db)
        damaged = live_records.damaged_rows(db)
        if not damaged:
            return Repair([], None)
        kept = config.state_dir / f"damaged-rows-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json"
        rows = [{"table": each.table.name, "cause": each.cause, "row": _columns(each)} for each in damaged]
        atomic_files.write_private(kept, json.dumps(rows, indent=2, default=repr))
        term = live_records.newest_term(db) + 1
        db.execute(schema.cluster.update().values(term=term))
        for number, each in enumerate(damaged):
            _remove(database, db, each)
            record = AuditRecord(time.time(), by, "command", "repair", each.table.name, without_nul(str(each)))
            db.execute(schema.audit.insert(), {"term": term, "number": number, **record._asdict()})
    return Repair([f"Removed: {each}. {_CONSEQUENCES[each.table.name]}" for each in damaged], kept)


def _columns(damaged: DamagedRow) -> dict[str, object]:
    return {column.name: getattr(damaged.row, column.name) for column in damaged.table.columns}


def _remove(database: Database, db: sa.Connection, damaged: DamagedRow) -> None:
    table = damaged.table
    db.execute(table.delete().where(live_records.locator(db, table) == damaged.row.locator))
    if table is schema.tokens and (revoked := live_records.revoked_in_place_of(damaged.row)):
        db.execute(database.upsert(table), {"sha256": revoked.sha256, "record": revoked.model_dump_json()})
