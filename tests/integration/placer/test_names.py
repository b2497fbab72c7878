"""Which grant a name means to a caller, live and in the history, on a real store."""

import pytest

from gpuslice_placer.api.names import NameResolver
from gpuslice_placer.permissions import Caller, Permits
from gpuslice_shared.base.errors import BadInput, Conflict, Denied
from tests.integration.placer.test_use_cases import WAITS, placer, raw

ANN, BOB, EVE = (Caller(name, "user", Permits(), "test") for name in ("ann", "bob", "eve"))
ADMIN = Caller("root", "admin", Permits(), "test")
SCHEDULER = Caller("flow", "scheduler", Permits(), "test")


def train(api, caller, attempt="", **fields):
    return api.grants.acquire(caller, raw(name="train", **WAITS, **fields), attempt=attempt)


async def meant(api, caller):
    """Return the id of the grant that `train` means, which single and bulk calls must agree on."""
    grant = await api.grants.get(caller, "train")
    assert [each.id for each in await api.bulk.get(caller, ["train"])] == [grant.id]
    return grant.id


async def test_each_user_has_their_own_name_live_after_a_restart_and_in_the_history(tmp_path):
    async with placer(tmp_path) as api:
        anns, bobs = await train(api, ANN), await train(api, BOB, priority=7)
        assert anns.id != bobs.id and (await train(api, BOB, priority=7)).id == bobs.id
    async with placer(tmp_path) as api:
        for _ in ("live", "ended"):
            assert (await meant(api, ANN), await meant(api, BOB)) == (anns.id, bobs.id)
            with pytest.raises(Conflict) as error:
                await api.grants.get(EVE, "train")
            assert f"{anns.id} (ann's" in str(error.value) and f"{bobs.id} (bob's" in str(error.value)
            assert (await api.grants.get(ANN, bobs.id)).id == bobs.id
            for caller in (ANN, BOB):
                await api.grants.release(caller, "train")


async def test_a_name_that_only_one_other_user_has_means_theirs(tmp_path):
    async with placer(tmp_path) as api:
        await api.grants.release(BOB, (await train(api, BOB)).id)
        await api.grants.release(ANN, (await train(api, ANN)).id)
        anns = await train(api, ANN)
        assert await meant(api, EVE) == anns.id
        with pytest.raises(Denied):
            await api.grants.release(EVE, "train")
        assert (await api.grants.release(ADMIN, "train")).id == anns.id


@pytest.mark.parametrize("submitter", [ANN, ADMIN])
async def test_an_admin_whose_own_grant_has_ended_does_not_release_anothers(tmp_path, submitter):
    async with placer(tmp_path) as api:
        own, anns = await train(api, ADMIN), await train(api, submitter, user="ann")
        for _ in range(2):
            assert (await api.grants.release(ADMIN, "train")).id == own.id
            assert [grant.id for grant in await api.bulk.release(ADMIN, ["train"])] == [own.id]
        assert (await api.grants.get(ADMIN, anns.id)).live


async def test_a_scheduler_names_what_it_submitted_for_others(tmp_path):
    async with placer(tmp_path) as api:
        await api.grants.release(SCHEDULER, (await train(api, SCHEDULER)).id)
        bobs, anns = await train(api, BOB), await train(api, SCHEDULER, user="ann")
        assert await meant(api, SCHEDULER) == await meant(api, ANN) == anns.id
        for _ in range(2):  # A repeat of the call must not go on to bob's.
            released = await api.grants.release(SCHEDULER, "train")
            assert (released.id, released.state) == (anns.id, "released")
        assert (await api.grants.get(BOB, bobs.id)).live


async def test_an_attempt_finds_its_grant_among_those_of_one_name(tmp_path):
    async with placer(tmp_path) as api:
        made = [await train(api, SCHEDULER, attempt=user, user=user) for user in ("ann", "bob", "eve")]
        with pytest.raises(Conflict):
            await api.grants.release(SCHEDULER, "train")
        assert (await api.grants.release(SCHEDULER, "train", attempt="bob")).id == made[1].id
        assert [grant.id for grant in await api.bulk.withdraw(SCHEDULER, ["train"], "eve")] == [made[2].id]
        assert (await api.grants.get(ANN, "train")).live


async def test_neither_a_grant_nor_a_sweep_may_be_named_like_a_sweeps_id(tmp_path):
    async with placer(tmp_path) as api:
        await api.grants.acquire(ANN, raw(name="sw-a-1", tags={"sweep": "sw-a"}, **WAITS))
        sweep_id = (await NameResolver(api.grants._writer).resolve_sweep("ann", "sw-a")).id
        for fields in ({"name": sweep_id}, {"tags": {"sweep": sweep_id}}):
            with pytest.raises(BadInput, match="has the form of a sweep's id"):
                await api.grants.acquire(BOB, raw(**fields, **WAITS))
        assert (await api.grants.acquire(BOB, raw(name="sw-20260101-1", **WAITS))).live
