"""Sweeps in the store: their records outlive a placer, and are rebuilt where they are missing."""

import pytest

from gpuslice_placer.api.names import NameResolver
from gpuslice_placer.store import repair
from gpuslice_shared.base.errors import Conflict, Error, NotFound, Unavailable
from tests.support.writer import StoreLocation, acquire, config_for, opened

# It waits, so that it ends without an agent.
JOB = {"tags": {"sweep": "grid", "sweep_size": "3"}, "wait": True, "earliest": "1h", "max_running": 1}


def release(writer, name):
    return writer.apply_durably(lambda engine: engine.lifecycle.end(engine.state.find(name), "released"))


async def submit(writer, ended):
    for number in range(3):
        await acquire(writer, f"grid-{number}", **JOB)
    for number in range(ended):
        await release(writer, f"grid-{number}")
    return await NameResolver(writer).resolve_sweep("ann", "grid")


async def test_counts_and_an_updated_cap_survive_a_restart_and_a_failed_commit(tmp_path):
    location = StoreLocation(tmp_path / "db")
    async with opened(location) as writer:
        sweep = await submit(writer, ended=1)
        sweep = await writer.apply_durably(lambda engine: engine.sweeps.set_cap(sweep, 2))
        with location.full(), pytest.raises(Unavailable):
            await release(writer, "grid-1")
        assert writer.engine.state.sweeps == {sweep.id: sweep}
    async with opened(location) as writer:
        assert writer.engine.state.sweeps == {sweep.id: sweep}
        assert (sweep.max_running, sweep.results) == (2, {"cancelled": 1})


async def test_a_name_means_the_newest_sweep_and_ended_ones_are_pruned(tmp_path):
    location = StoreLocation(tmp_path / "db")
    async with opened(location) as writer:
        names = NameResolver(writer)
        first, second = await submit(writer, ended=3), await submit(writer, ended=0)
        assert (first.results, first.live, second.results, second.live) == ({"cancelled": 3}, False, {}, True)
        assert (await names.resolve_sweep("bob", "grid"), await names.resolve_sweep("ann", first.id)) == (second, first)
        await writer.in_store(lambda store: store.prune(1e12))
        with pytest.raises(NotFound):
            await names.resolve_sweep("ann", first.id)

        await acquire(writer, "bobs", **JOB, user="bob")
        assert (await names.resolve_sweep("bob", "grid")).user == "bob"
        with pytest.raises(Conflict, match=second.id):
            await names.resolve_sweep("cid", "grid")


@pytest.mark.parametrize("damaged", [False, True])
async def test_a_sweep_without_a_usable_row_is_counted_from_the_history(tmp_path, damaged):
    location = StoreLocation(tmp_path / "gpuslice.db")
    async with opened(location) as writer:
        await submit(writer, ended=3)
        await submit(writer, ended=2)
    if damaged:
        location.sql("UPDATE sweeps SET record = '{'")
        with location.store() as store, pytest.raises(Error, match="ann's sweep 'grid'"):
            store.load()
        assert len(repair.repair(config_for(location, tmp_path), "root").removals) == 1
    else:
        location.sql("DELETE FROM sweeps")  # Release 0.3.0 stored none.
    async with opened(location) as writer:
        (sweep,) = writer.engine.state.sweeps.values()
        assert (sweep.results, sweep.max_running) == ({"cancelled": 2}, 1)
