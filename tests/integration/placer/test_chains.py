"""Chains on a real store: dependencies in the history, pruning, restarts and long cascades."""

import asyncio

import pytest

from gpuslice_placer.permissions import Caller, Permits
from gpuslice_placer.store.store import Store
from gpuslice_shared.base.errors import BadInput, NotFound
from tests.integration.placer.test_use_cases import WAITS, placer, raw

ANN, BOB, EVE = (Caller(name, "user", Permits(), "test") for name in ("ann", "bob", "eve"))


def submit(api, name, caller=ANN, dry_run=False, **fields):
    """Submit a request that waits for room that never comes, so that it needs no agent."""
    return api.grants.acquire(caller, raw(name=name, **WAITS, **fields), dry_run=dry_run)


def prune(api):
    writer = api.grants._writer
    return writer.in_store(lambda store: Store.prune(store, writer.engine.now + 1))


async def code_once_settled(api, name):
    async with asyncio.timeout(20):
        while (grant := await api.grants.get(ANN, name)).held:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return f"{grant.state}/{grant.reason.code}"


@pytest.mark.parametrize("name", ["prep", "grid"])
async def test_a_dependency_that_has_ended_is_found_in_the_history(tmp_path, name):
    async with placer(tmp_path) as api:
        await submit(api, "prep", tags={"sweep": "grid"})
        await api.grants.release(ANN, "prep")
        for dry_run in (True, False):
            refused = await submit(api, "train", after=[name], dry_run=dry_run)
            assert (refused.state, refused.reason.code) == (
                "refused",
                "after",
            ) and "cancelled" in refused.reason.message
            assert (await submit(api, "tidy", after_any=[name], dry_run=dry_run)).reason.code == "capacity"
        assert await api.grants.explain(ANN, "train") | {"grant": None} == {
            "grant": None,
            "summary": refused.reason.message,
        }


async def test_a_result_outlasts_pruning_and_a_restart(tmp_path):
    async with placer(tmp_path) as api:
        for name in ("a", "b"):
            await submit(api, name)
        waiter = await submit(api, "c", after_any=["a", "b"])
        await api.grants.release(ANN, "a")
        await prune(api)
        with pytest.raises(NotFound, match="after: no grant or sweep is named 'a'"):
            await submit(api, "d", after=["a"])
    async with placer(tmp_path) as api:
        repeat = await submit(api, "c", after_any=["a", "b"])
        assert (repeat.id, repeat.reason.message) == (waiter.id, "It waits for b to end.")
        await api.grants.release(ANN, "b")
        assert await code_once_settled(api, "c") == "pending/capacity"


async def test_a_name_means_the_users_own_grant_first(tmp_path):
    async with placer(tmp_path) as api:
        bobs = await submit(api, "prep", BOB)
        assert (await submit(api, "x", EVE, after=["prep"])).dependencies[0].id == bobs.id
        anns = await submit(api, "prep")
        with pytest.raises(BadInput, match=f"after: several users .* {bobs.id}"):
            await submit(api, "y", EVE, after=["prep"])
        await api.grants.release(ANN, "prep")
        assert (await submit(api, "z", after_any=["prep"])).dependencies[0].id == anns.id


@pytest.mark.parametrize("name", ["prep", "grid"])
@pytest.mark.parametrize("pruned", [False, True])
async def test_a_restart_between_an_end_and_its_dependants_loses_nothing(tmp_path, name, pruned):
    async with placer(tmp_path) as api:
        await submit(api, "prep", tags={"sweep": "grid"})
        await submit(api, "train", after=[name])
        await submit(api, "tidy", after_any=[name])
        api.grants._writer.engine.chains.slice_size = 0
        await api.grants.release(ANN, "prep")
        assert (await api.grants.get(ANN, "train")).held
        if pruned:
            await prune(api)
    async with placer(tmp_path) as api:
        assert await code_once_settled(api, "train") == "refused/after"
        assert await code_once_settled(api, "tidy") == "pending/capacity"
        assert ("no record" if pruned else "cancelled") in (await api.grants.get(ANN, "train")).reason.message


async def test_a_long_chain_is_refused_over_several_commits_without_further_calls(tmp_path):
    async with placer(tmp_path) as api:
        api.grants._max_pending = 1000
        requests = [raw(name=f"c{n}", after=[f"c{n - 1}"] if n else [], **WAITS) for n in reversed(range(400))]
        last, *_ = await api.grants.acquire_batch(ANN, requests, count=len(requests))
        assert last.reason.message == "It waits for c398 to succeed."
        sizes = []
        api.grants._writer.listeners.append(lambda changes: sizes.append(len(changes.grants)) or (lambda: None))
        waiting = asyncio.create_task(api.grants.wait(ANN, "c399", timeout=20))
        await api.grants.release(ANN, "c0")
        assert (await waiting).reason.message == "It needed c398 to succeed, but c0 ended as cancelled."
        assert sum(sizes) == 400 and max(sizes) < 300
