"""The store and the writer, on SQLite and on PostgreSQL."""

import asyncio

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gpuslice_placer.api.watch import ChangeStream
from gpuslice_placer.engine.cluster.state import Changes
from gpuslice_placer.engine.handlers import agent_reports
from gpuslice_placer.engine.model.demand import demand_of
from gpuslice_placer.engine.model.records import AuditRecord
from gpuslice_placer.permissions import StoredToken
from gpuslice_placer.store import backup, schema
from gpuslice_placer.store.database import Database
from gpuslice_placer.store.history import NEWEST_GRANT, EndedFilter
from gpuslice_placer.store.store import Store
from gpuslice_shared.base.errors import Error, Unavailable
from gpuslice_sim.replay.inventory import idle_report
from tests.support.history import audit_log
from tests.support.writer import HOST, acquire, opened


def test_the_migrations_make_the_schema(location):
    with location.store(), Database(location.where).engine.connect() as db:
        assert compare_metadata(MigrationContext.configure(db), schema.metadata) == []
        assert backup.revision_of(db) == schema.REVISION


def test_a_newer_database_is_refused(location):
    with location.store():
        location.sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(Error, match="newer gpuslice"):
        location.store()


def test_a_damaged_file_is_refused_and_left_alone(tmp_path):
    (tmp_path / "junk").write_text("not a database" * 100)
    with pytest.raises(Error, match="not a database"):
        Store(tmp_path / "junk")
    assert (tmp_path / "junk").read_text() == "not a database" * 100


async def test_a_restart_restores_every_grant_and_grants_nothing_until_the_host_is_heard(location):
    async with opened(location) as writer:
        await acquire(writer, "a", mig_profile="3g.40gb", tags={"k": "v'; DROP TABLE grants"}, ttl="1h", cpus=0.5)
        await acquire(writer, "b", gpus=2, wait=True)
        before, identity = dict(writer.engine.state.grants), (writer.cluster_id, writer.term + 1)
    async with opened(location, with_host=False) as writer:
        assert writer.engine.state.grants == before
        assert (writer.cluster_id, writer.term) == identity
        waiter = await acquire(writer, "c", wait=True)
        assert waiter.state == "pending"
        assert waiter.id not in before
        await writer.apply_durably(lambda engine: agent_reports.apply_report(engine, "n", HOST, idle_report(HOST)))
        assert (
            writer.engine.state.names["c"].slots[0].devices[0].gpu
            != writer.engine.state.names["a"].slots[0].devices[0].gpu
        )


async def test_a_failed_commit_is_undone_and_nobody_hears_of_it(location):
    async with opened(location) as writer:
        changes = ChangeStream(writer).watch("")
        await anext(changes)
        with location.full():
            results = await asyncio.gather(acquire(writer, "a"), acquire(writer, "b"), return_exceptions=True)
        assert all(isinstance(result, Unavailable) and "disk is full" in str(result) for result in results)
        assert not (writer.engine.state.grants or writer.engine.state.hosts["n"].slots)
        assert (await acquire(writer, "c", gpus=2)).state == "preparing"
        assert (await anext(changes))["grant"]["name"] == "c"


async def test_a_watcher_that_falls_too_far_behind_gets_a_new_snapshot(location, monkeypatch):
    monkeypatch.setattr("gpuslice_placer.api.backlog.MAX_BACKLOG", 2)
    async with opened(location) as writer:
        changes = ChangeStream(writer).watch("")
        await anext(changes)
        for name in "abc":
            await acquire(writer, name, memory="1GiB")
        assert sum(["grants" in part async for part in (await anext(changes))["snapshot"]]) == 3


async def test_what_was_learned_and_a_gangs_roles_survive_a_restart(location):
    def learned(writer):
        while writer.engine.learner.step():
            pass
        return writer.engine.learner.prices.values.tolist(), demand_of(writer.engine.state.names["g"].request, "ann")

    async with opened(location) as writer:
        await acquire(writer, "g", memory="2G", gpus=2, roles={"z": {"gpus": 1}, "a": {"gpus": 0}})
        for number in range(20):
            await acquire(writer, f"r{number}", fraction=0.47)
        before = learned(writer)
    async with opened(location) as writer:
        assert learned(writer) == before
        assert before[0][1][470] > 0.47**1.5


async def test_a_change_that_is_committed_with_the_snapshot_is_not_missed(location):
    async with opened(location) as writer:
        changes = ChangeStream(writer).watch("")

        async def snapshot():
            return [
                grant["name"] async for part in (await anext(changes))["snapshot"] for grant in part.get("grants", ())
            ]

        _, names, _ = await asyncio.gather(acquire(writer, "a"), snapshot(), acquire(writer, "b"))
        assert names in (["a"], ["a", "b"])
        assert [(await anext(changes))["grant"]["name"] for _ in range(2)] == ["a", "b"]


ACT = AuditRecord(1, "ann", "test", "acquire", "'; DROP TABLE audit")


@pytest.mark.parametrize(
    "write",
    [
        lambda store: store.commit(Changes(audit_records=[ACT])),
        lambda store: store.put_token(StoredToken(sha256="a" * 64, user="ann"), ACT),
        lambda store: store.prune(1e12),
        lambda store: store.prune_audit_log(1e12),
        lambda store: store.next_term(99),
        lambda store: store.try_write(),
        lambda store: store.put_series(),
        lambda store: store.prune_series(1e12, 1e12),
    ],
)
def test_every_write_is_fenced_by_the_term(location, write):
    with location.store() as store:
        store.next_term()
        location.sql("UPDATE cluster SET term = 7")
        with pytest.raises(Unavailable, match="another placer has taken the lead"):
            write(store)
        assert store.lost
    with location.store() as store:
        assert (audit_log(store), store.tokens(), store.next_term()[1]) == ([], [], 8)


def test_the_audit_log_keeps_its_order_whatever_the_clock_says(location):
    acts = [ACT._replace(at=at, user=user) for at, user in ((5, "ann"), (3, "bob"), (4, "ann"))]
    for some in (acts[:2], acts[2:]):
        with location.store() as store:
            store.commit(Changes(audit_records=some))
    with location.store() as store:
        assert (audit_log(store), audit_log(store, 4.5, "ann")) == (acts, acts[:1])


def test_a_question_with_a_nul_in_it_finds_nothing(location):
    with location.store() as store:
        wanted = EndedFilter(["released"], "\0", ["\0"], "\0", {"\0": "\0"})
        assert store.history.ended_grants(wanted, NEWEST_GRANT) == ([], None)
        assert (store.history.find("a\0"), audit_log(store, user="\0")) == (None, [])
