"""Backing up, restoring and moving the placer's database."""

import stat
from pathlib import Path

import pytest

from gpuslice_placer.engine.cluster.state import Changes
from gpuslice_placer.engine.model.records import AuditRecord, Run
from gpuslice_placer.permissions import StoredToken
from gpuslice_placer.store import backup as transfer
from gpuslice_placer.writer import leadership
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base import atomic_files
from gpuslice_shared.base.errors import BadInput, Blocked, Error
from tests.support.history import audit_log, stored_runs
from tests.support.writer import StoreLocation, acquire, config_for, opened


async def filled(location):
    async with opened(location) as writer:
        await acquire(writer, "a", mig_profile="3g.40gb", tags={"k": "zoë"})
        await acquire(writer, "no", gpus=99)
    with location.store() as store:
        store.commit(Changes(runs=[Run("q", "ann", 1.25, 2, 1.7e9 + 0.123456, 4, "released")]))
        store.put_token(StoredToken(sha256="b" * 64, user="bob"), AuditRecord(1, "ann", "test", "token create", "b"))
    return contents(location)


def contents(location):
    with location.store() as store:
        acts = [act for act in audit_log(store) if act.via != "command"]
        return store.next_term()[0], store.load(), store.history.find("no"), stored_runs(store), store.tokens(), acts


async def test_a_backup_made_under_a_running_placer_restores_whole(location, tmp_path):
    before, config = await filled(location), config_for(location, tmp_path)
    async with opened(location, with_host=False) as writer:
        transfer.backup(location.where, backup := tmp_path / "backup")
        await acquire(writer, "later", wait=True)
        term = writer.term
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    with pytest.raises(BadInput, match="exists"):
        transfer.backup(location.where, backup)
    with pytest.raises(Blocked, match="--force"):
        transfer.restore(config, backup, "ann", force=False)
    kept = transfer.restore(config, backup, "ann", force=True)
    assert contents(location) == before
    with location.store() as store, StoreLocation(kept).store() as replaced:
        assert store.next_term()[1] > term and audit_log(store)[-1].action == "restore"
        assert replaced.history.find("later")


async def test_nothing_is_restored_under_a_placer_or_from_junk(location, tmp_path):
    before, config = await filled(location), config_for(location, tmp_path)
    transfer.backup(location.where, backup := tmp_path / "backup")
    with (
        atomic_files.lock(tmp_path / "lock", "") if location.is_file else location.store(),
        pytest.raises(Error, match="placer is using"),
    ):
        transfer.restore(config, backup, "ann", force=True)
    for junk in ("", "not a database" * 100):
        backup.write_text(junk)
        with pytest.raises(Error, match=r"no gpuslice database|not a database"):
            transfer.restore(config, backup, "ann", force=True)
    assert contents(location) == before


@pytest.mark.postgres
async def test_sqlite_moves_to_postgresql_and_no_placer_starts_on_the_wrong_one(server, tmp_path):
    file, postgres = StoreLocation(tmp_path / "gpuslice.db"), StoreLocation(server.new_database())
    before = await filled(file)
    with pytest.raises(Error, match="gpuslice db move"):
        await leadership.open_store(config_for(postgres, tmp_path))
    transfer.move(config_for(postgres, tmp_path), "ann")
    assert contents(postgres) == before
    with pytest.raises(Error, match="has moved to PostgreSQL"):
        await leadership.open_store(config_for(file, tmp_path))


@pytest.mark.parametrize("revision", "23")
def test_an_earlier_database_is_backed_up_as_it_is_and_opens_whole(tmp_path, revision):
    old = StoreLocation(tmp_path / "old")
    old.sql((Path(__file__).parent / "data" / f"revision{revision}.sql").read_text())
    transfer.backup(old.where, tmp_path / "backup")
    assert transfer.examine(old.where).revision == transfer.examine(tmp_path / "backup").revision == revision
    with StoreLocation(tmp_path / "backup").store() as store:
        names = Writer(store).engine.state.names
        assert {name: grant.state for name, grant in names.items()} == {"running": "active", "waiting": "pending"}
        assert [run.outcome for run in stored_runs(store)] == ["released"]


async def test_a_restore_keeps_a_later_revocation(location, tmp_path):
    await filled(location)
    transfer.backup(location.where, tmp_path / "backup")
    with location.store() as store:
        revoked = store.tokens()[0].model_copy(update={"revoked_at": 5})
        store.put_token(revoked, AuditRecord(5, "ann", "test", "token revoke", "b", "a host's words, with a \0"))
        store.bar_user("eve", [], [])
    transfer.restore(config_for(location, tmp_path), tmp_path / "backup", "ann", force=True)
    with location.store() as store:
        assert store.tokens() == [revoked]
        assert store.removed_users() == {"eve"}


@pytest.mark.parametrize("password", ["Sup3r/S3cret", "Sup3r@S3cret", "123/S3cret", "S3cret%zz"])
def test_a_password_that_spoils_the_url_is_not_shown(password):
    with pytest.raises(BadInput, match="write / as %2F") as refusal:
        transfer.examine(f"postgresql://ann:{password}@127.0.0.1:1/db")
    assert "S3cret" not in str(refusal.value)
