"""What the pages of a grant, a sweep, a host and a user are made from, and the calls behind their actions."""

import asyncio

import pytest

from gpuslice_shared.base.errors import BadInput, NotFound
from gpuslice_shared.v1 import placer_pb2 as pb
from tests.integration.placer.test_use_cases import ROOT, WAITS, bob, placer, raw

BOB = bob("user")


@pytest.fixture
async def api(tmp_path):
    async with placer(tmp_path) as use_cases:
        yield use_cases


@pytest.fixture
async def api_on_each_database(tmp_path, location):
    async with placer(tmp_path, location) as use_cases:
        yield use_cases


async def submit(api, name, sweep=None, **fields):
    return await api.grants.acquire(BOB, raw(name=name, tags={"sweep": sweep} if sweep else {}, **WAITS, **fields))


async def pages(api, **fields):
    """The names on each page of a list."""
    found, token = [], ""
    while True:
        page = pb.JobList(**await api.job_lists.page(BOB, fields | {"page_token": token}))
        found.append([row.grant.name or f"sweep {row.sweep.name}" for row in page.jobs])
        if not (token := page.next_page_token):
            return found


async def test_a_sweeps_jobs_come_in_pages_and_a_later_sweep_of_its_name_is_kept_apart(api_on_each_database):
    api = api_on_each_database
    for number in range(5):
        await submit(api, f"j{number}", "grid")
    first = (await api.sweeps.get(BOB, "grid"))["id"]
    assert await pages(api, sweep=first, phase="waiting", page_size=2) == [["j0", "j1"], ["j2", "j3"], ["j4"]]
    assert await pages(api, sweep=first, phase="running") == [[]]
    assert (await api.sweeps.cancel(BOB, first))["results"] == {"cancelled": 5}

    later = await submit(api, "later", "grid")
    await api.sweeps.cancel(BOB, first)
    assert (await api.grants.get(BOB, later.id)).state == "pending"
    assert await pages(api, sweep=first, phase="waiting") == [[]]
    assert (await api.details.get(BOB, grant="j3"))["sweep"]["id"] == first

    second = (await api.sweeps.cancel(BOB, "grid"))["id"]
    ended = await pages(api, sweep=first, phase="ended", page_size=3)
    assert [len(page) for page in ended] == [3, 2]
    assert sorted(ended[0] + ended[1]) == ["j0", "j1", "j2", "j3", "j4"]
    assert await pages(api, sweep=first, phase="ended", result="failed") == [[]]
    assert await pages(api, sweep=second, phase="ended", result="cancelled") == [["later"]]
    assert (await api.details.get(BOB, grant="later"))["sweep"]["id"] == second


async def test_a_sweep_is_cancelled_whole_even_if_the_caller_hangs_up(api):
    last = [await submit(api, f"j{number}", "grid") for number in range(80)][-1]
    call = asyncio.create_task(api.sweeps.cancel(BOB, "grid"))
    await api.grants.wait(BOB, last.id)  # It is the first to be cancelled.
    assert call.cancel()
    assert (await api.grants.wait(BOB, "j0", timeout=10)).result == "cancelled"


async def test_a_users_lists_have_one_row_for_each_sweep(api_on_each_database):
    api = api_on_each_database
    for name, sweep in [("a", None), ("g0", "grid"), ("g1", "grid"), ("b", None)]:
        await submit(api, name, sweep)
    (waiting,) = await pages(api, phase="waiting")
    assert [name for name in waiting if not name.startswith("bobs")] == ["sweep bob", "sweep grid", "a", "b"]
    await api.grants.release(BOB, "a")
    await api.sweeps.cancel(BOB, "grid")
    await api.grants.release(BOB, "b")
    assert await pages(api, phase="ended", page_size=1) == [["b"], ["sweep grid"], ["a"]]
    assert await pages(api, phase="ended", user="ann") == [[]]
    assert await pages(api, phase="running", user="root") == [["running"]]


async def test_actions_follow_the_callers_rights_and_the_state(api):
    async def actions(role, **subject):
        return list(pb.Detail(**await api.details.get(bob(role), **subject)).actions)

    await submit(api, "timed", time_limit="1h")
    assert await actions("user", grant="timed") == ["cancel", "extend"]
    assert await actions("viewer", grant="timed") == []
    for subject in ({"grant": "ann"}, {"sweep": "ann"}):
        assert [await actions(role, **subject) for role in ("user", "scheduler")] == [[], ["cancel"]]
    await api.grants.release(BOB, "timed")
    assert await actions("admin", grant="timed") == []

    assert [await actions(role, host="n") for role in ("scheduler", "admin")] == [[], ["cordon", "drain"]]
    # The host never empties, since no agent runs here.
    assert (await api.hosts.manage(ROOT, "n", "drain", force=False, timeout=0))["cordoned"]
    detail = pb.Detail(**await api.details.get(ROOT, host="n"))
    assert (detail.draining, detail.actions) == (True, ["drain", "resume"])
    assert [grant.name for grant in detail.grants] == ["running"]


async def test_bad_input_is_named(api):
    for fields, message in [
        ({"phase": "soon"}, "phase"),
        ({"page_size": 201}, "page_size"),
        ({"page_token": "-1"}, "page_token"),
        ({"phase": "ended", "page_token": "7"}, "page_token"),
        ({"user": "ann", "sweep": "ann"}, "not both"),
        ({"result": "failed"}, "result"),
    ]:
        with pytest.raises(BadInput, match=message):
            await api.job_lists.page(BOB, fields)
    with pytest.raises(BadInput, match="exactly one"):
        await api.details.get(BOB, grant="ann", host="n")
    with pytest.raises(NotFound):
        await api.details.get(BOB, host="gone")
