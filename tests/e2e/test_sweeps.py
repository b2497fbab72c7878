"""Sweeps as users see them: the cap, the commands that take a sweep's name, and its row in listings."""

import pytest

from gpuslice import Blocked
from testkit.waiting import until

SMALL = "--memory", "1GiB"


@pytest.fixture(autouse=True)
def nothing_stays(cluster):
    yield
    cluster.reset()


def lines(cluster, *arguments):
    return [" ".join(line.split()) for line in cluster.cli(*arguments).stdout.splitlines()]


def test_a_capped_sweep_is_shown_explained_folded_and_updated(cluster):
    client = cluster.client
    script = "'exit 0'\n'exit 3'\n" + "'exec sleep 60'\n" * 3
    cluster.cli("run", "--name", "grid", *SMALL, "--max-running", "1", "--sweep", "-", "--", "sh", "-c", input=script)
    until(lambda: client.get("grid-3").state == "active")

    counts = "1 active, 2 pending, 1 succeeded, 1 failed"
    assert lines(cluster, "show", "grid")[0] == f"grid is a sweep of 5 jobs, of which at most 1 may run: {counts}"
    assert "grid-4 is pending (sweep): It waits for its turn in the sweep grid. Its max_running is 1." in lines(
        cluster, "explain", "grid"
    )
    for command in ("list", "status"):
        (row,) = [line for line in lines(cluster, command) if line.startswith("grid")]
        assert counts in row
    assert len(cluster.json("list")["grants"]) == 3
    assert [line.split()[0] for line in lines(cluster, "list", "--state", "pending") if "grid-" in line] == [
        "grid-4",
        "grid-5",
    ]

    assert cluster.json("update", "grid", "--max-running", "2", "--priority", "40")["max_running"] == 2
    until(lambda: client.sweep("grid").states == {"active": 2, "pending": 1})
    assert {grant.priority for grant in client.grants()} == {40}
    assert "no sweep is named 'grid-5'" in cluster.cli("update", "grid-5", "--max-running", "2", code=2).stderr
    cluster.cli("cancel", "grid")
    assert cluster.json("show", "grid")["results"] == {"succeeded": 1, "failed": 1, "cancelled": 3}
    with pytest.raises(Blocked, match="has ended"):
        client.update_sweep("grid", max_running=1)


def test_tags_alone_make_a_sweep_and_a_reused_name_gets_a_row_of_its_own(cluster):
    client = cluster.client
    for name in ("old-1", "old-2"):
        client.acquire(name=name, gpus=0, tags={"sweep": "[red]"})
    for name in ("old-1", "old-2"):
        client.release(name)
    client.acquire(name="new-1", gpus=0, tags={"sweep": "[red]"})
    rows = [line for line in lines(cluster, "list", "--all") if line.startswith("[red]")]
    assert ["1 active" in rows[0], "2 succeeded" in rows[1], len(rows)] == [True, True, 2]


def test_a_live_grant_keeps_its_name_beside_a_sweep(cluster):
    cluster.client.acquire(name="job", gpus=0, tags={"sweep": "same"})
    cluster.client.acquire(name="same", gpus=0)
    assert lines(cluster, "show", "same")[0] == "same is active"
    cluster.client.release("same")
    assert lines(cluster, "show", "same")[0] == "same is a sweep of 1 job: 1 active"
    assert "caps a sweep" in cluster.cli("run", "--max-running", "2", "--", "true", code=2).stderr


def test_cancel_and_wait_take_a_sweep_that_a_program_made(cluster):
    for names in ("ab", "cd"):
        for name in names:
            cluster.client.acquire(name=name, gpus=0, tags={"sweep": "trials"})
        assert [grant["name"] for grant in cluster.json("cancel", "trials")["grants"]] == list(names)
    waited = cluster.json("wait", "trials", code=1)["grants"]
    assert [grant["name"] for grant in waited] == ["c", "d"]


def test_a_name_that_several_users_sweeps_have_lists_their_ids(cluster):
    job = {"memory": "1GiB", "wait": True, "earliest": "1h", "tags": {"sweep": "shared"}}
    for user in ("cy", "di"):
        cluster.client.submit(user=user, **job)
    ids = [sweep.id for sweep in cluster.client.sweeps() if sweep.name == "shared"]
    error = cluster.cli("cancel", "shared", code=2).stderr
    assert len(ids) == 2 and all(each in error for each in ids)
    for each in ids:
        cluster.cli("cancel", each)
    assert not cluster.client.grants(tags=job["tags"])


def test_cancel_prefers_the_callers_ended_sweep_to_a_live_one_of_another_user(cluster):
    job = {"memory": "1GiB", "wait": True, "earliest": "1h", "tags": {"sweep": "mine"}}
    cluster.client.submit(name="own", **job)
    cluster.client.submit(name="theirs", user="cy", **job)
    cluster.client.release("own")
    cluster.cli("cancel", "mine")
    assert cluster.client.get("theirs").live
    assert [grant["name"] for grant in cluster.json("wait", "mine", code=1)["grants"]] == ["own"]
    cluster.client.release("theirs")
