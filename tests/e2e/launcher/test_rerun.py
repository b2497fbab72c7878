"""What `show` and `rerun` remember of a job, and whose job or sweep a name means on the command line."""

import json
import socket

import pytest

from gpuslice import Client
from gpuslice_shared.base.yaml_files import read_mapping
from tests.e2e.launcher.test_detach import SMALL, no_helper_stays  # noqa: F401


def test_a_foreground_command_is_shown_to_its_owner_and_runs_again_in_its_folder(cluster, tmp_path):
    words = ["sh", "-c", 'echo "$PWD $1 $SECRET"; exit 3', "sh", "it's é\x1b[2J"]
    env = cluster.env | {"SECRET": "hunter2"}
    cluster.cli("run", "--name", "fg", *SMALL, "--tag", "a=1", "--", *words, code=3, cwd=tmp_path, env=env)
    shown = cluster.json("show", "fg")
    assert (shown["command"], shown["folder"], shown["request"]["memory"]) == (words, str(tmp_path), "1024MiB")
    text = cluster.cli("show", "fg").stdout
    assert f"Folder: {tmp_path}\n" in text and "Command: sh -c 'echo" in text and "memory: 1024MiB" in text
    assert "\x1b" not in text
    record = cluster.folder / f"home/gpuslice/commands/{shown['id']}.json"
    assert "hunter2" not in record.read_text() and record.stat().st_mode & 0o077 == 0

    again = cluster.cli("rerun", "fg", "--fraction", "0.1", "--tag", "b=2", "--env", "SECRET=new", code=3)
    assert again.stdout == f"{tmp_path} {words[-1]} new\n"
    grant = cluster.client.get("fg")
    assert grant.id != shown["id"] and grant.tags == {"a": "1", "b": "2"}
    assert grant.request["fraction"] == 0.1 and "memory" not in grant.request

    (cluster.folder / f"home/gpuslice/commands/{grant.id}.json").write_text("{")
    assert "is damaged" in cluster.cli("show", "fg").stderr
    assert "is damaged" in cluster.cli("rerun", "fg", code=1).stderr


def test_only_the_failed_jobs_of_a_sweep_run_again(cluster, tmp_path):
    script = "echo $0 >> ran; test $0 != b || test -e fixed"
    cluster.cli("run", "--name", "grid", *SMALL, "--each=a", "--each=b", "--", "sh", "-c", script, cwd=tmp_path)
    first = cluster.json("wait", "grid", code=1)["grants"]
    assert cluster.json("show", "grid-2")["command"][-1] == "b"
    (tmp_path / "fixed").touch()
    assert cluster.cli("rerun", "grid", "--failed", "--memory", "2GiB").stdout == "grid\n"
    second = cluster.json("wait", "grid")["grants"]
    assert second[0]["id"] == first[0]["id"] and second[1]["request"]["memory"] == "2048MiB"
    assert "nothing has failed" in cluster.cli("rerun", "grid", "--failed").stderr
    assert sorted((tmp_path / "ran").read_text().split()) == ["a", "b", "b"]

    cluster.cli("rerun", "grid", "--name", "copy")
    assert [grant["name"] for grant in cluster.json("wait", "copy")["grants"]] == ["copy-1", "copy-2"]


def test_a_sweep_succeeds_only_once_all_its_failed_jobs_have_run_again(cluster, tmp_path):
    cluster.cli("run", "--name", "part", *SMALL, "--each=a", "--each=b", "--", "test", "-e", cwd=tmp_path)
    cluster.cli("wait", "part", code=1)
    (tmp_path / "a").touch()
    cluster.cli("rerun", "part-1")
    cluster.cli("wait", "part-1")
    assert cluster.client.sweep("part").results == {"succeeded": 1, "failed": 1}
    assert "(1 failed)" in cluster.cli("run", *SMALL, "--after", "part", "--", "true", code=3).stderr

    (tmp_path / "b").touch()
    cluster.cli("rerun", "part", "--failed")
    cluster.cli("run", *SMALL, "--after", "part", "--", "true")
    assert cluster.client.sweep("part").results == {"succeeded": 2}


def test_a_job_from_another_host_says_where_its_command_is(cluster):
    grant = cluster.client.acquire(name="far", memory="1GiB", tags={"detached": "gpu7"})
    assert socket.gethostname() != "gpu7"
    assert f"gpuslice show --via gpu7 {grant.id}" in cluster.cli("show", "far").stdout
    assert "--via gpu7" in cluster.cli("rerun", "far", code=2).stderr


@pytest.fixture
def bob(cluster, tmp_path):
    path = tmp_path / "bob.yaml"
    path.write_text(json.dumps(read_mapping(cluster.config) | {"token": cluster.client.create_token("bob").secret}))
    with Client(path) as client:
        yield client


def submit_sweep(client, name, **fields):
    tags = {"sweep": name, "sweep_size": "2"}
    return [client.acquire(name=f"{name}-{number}", memory="1GiB", tags=tags, **fields) for number in (1, 2)]


def test_an_admins_own_ended_sweep_or_job_shields_anothers_of_that_name(cluster, bob):
    for grant in (*submit_sweep(cluster.client, "mine"), cluster.client.acquire(name="solo", memory="1GiB")):
        cluster.client.release(grant.id)
    bobs = [bob.acquire(name="mine", memory="1GiB"), *submit_sweep(bob, "mine"), *submit_sweep(bob, "solo")]
    cancelled = cluster.json("cancel", "mine", "solo")["grants"]
    assert [grant["name"] for grant in cancelled] == ["mine-1", "mine-2", "solo"]
    assert all(bob.get(grant.id).live for grant in bobs)


def test_anothers_sweep_is_meant_only_while_nobody_else_has_a_live_one(cluster, bob, tmp_path):
    path = tmp_path / "eve.yaml"
    path.write_text(json.dumps(read_mapping(cluster.config) | {"token": cluster.client.create_token("eve").secret}))
    with Client(path) as eve:
        bobs, eves = submit_sweep(bob, "theirs"), submit_sweep(eve, "theirs")
    assert "bob" in cluster.cli("cancel", "theirs", code=2).stderr
    assert all(bob.get(grant.id).live for grant in bobs + eves)
