"""`run --via`, and the commands that follow it from a laptop, through a real sshd."""

import json
import os
import shlex
import sys

import pytest

from gpuslice import Client
from gpuslice_shared.base import procs
from gpuslice_shared.base.yaml_files import read_mapping
from testkit.cluster import GPUSLICE
from testkit.waiting import until
from tests.support.manual import stand_ins
from tests.support.ssh import sshd

pytestmark = pytest.mark.ssh
AWKWARD = ["two words", "it's", "$HOME `id` ; * \\", "", "line\nbreak", "--via", "--é"]
REPORT = "import json, os, sys; print(json.dumps([os.getcwd(), sys.argv[1:], dict(os.environ)]))"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with sshd(tmp_path_factory.mktemp("ssh")) as env:
        yield env


@pytest.fixture
def laptop(cluster, server, tmp_path):
    """The environment of a machine with no client.yaml and no logs. Its ssh notes each host in the file `hosts`.

    A login has the cluster's config, and each host has a state folder of its own.
    """
    login = f"""cd {tmp_path}/login; export GPUSLICE_CONFIG={cluster.config} XDG_STATE_HOME={tmp_path}/$1
    echo $$ > {tmp_path}/pid; shift 2; exec {shlex.join(GPUSLICE)} "$@" """
    ssh = f"""echo "$3" >> {tmp_path}/hosts
    exec {server["GPUSLICE_SSH"]} "$1" "$2" "$3" "{tmp_path}/bin/login $3 $4" """
    stand_ins(tmp_path / "bin", login=login, ssh=ssh)
    (tmp_path / "login/a folder").mkdir(parents=True)
    (tmp_path / "hosts").touch()
    return {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GPUSLICE_SSH": f"{tmp_path}/bin/ssh"}


def configured(laptop, tmp_path, **keys):
    (tmp_path / "client.yaml").write_text(json.dumps(keys))
    return laptop | {"GPUSLICE_CONFIG": str(tmp_path / "client.yaml")}


def test_a_job_has_its_exact_arguments_and_the_logins_environment(cluster, laptop, tmp_path):
    (tmp_path / "request.yaml").write_text("memory: 2GiB\ntime_limit: 1h\ntags: {note: é}\n")
    flags = "-f", "request.yaml", "--name", "it's", "--chdir", "a folder", "--env", "A= $x,b=c", "--env", "SECRET"
    env = laptop | {"SECRET": "s", "PRIVATE": "p"}
    done = cluster.cli(
        "run", "-d", "--via", "gpu1", *flags, sys.executable, "-c", REPORT, *AWKWARD, env=env, cwd=tmp_path
    )
    assert done.stdout == "it's\n" and "gpuslice logs --via gpu1 --follow" in done.stderr

    folder, arguments, variables = json.loads(cluster.cli("logs", "--via", "gpu1", "-f", "it's", env=laptop).stdout)
    assert (folder, variables["PWD"], arguments) == (str(tmp_path / "login/a folder"), folder, AWKWARD)
    assert (variables["A"], variables["SECRET"], variables["GPUSLICE_MEMORY_MIB"]) == (" $x,b=c", "s", "2048")
    assert "SSH_CONNECTION" in variables and "PRIVATE" not in variables
    assert cluster.client.get("it's").tags["note"] == "é"


def test_a_laptop_with_only_via_runs_a_sweep_and_asks_about_it(cluster, laptop, tmp_path):
    env = configured(laptop, tmp_path, via="gpu1")
    sweep = "run", "--name", "grid", "--memory", "1GiB", "--sweep", "-", "sh", "-c", 'seq 3; echo "$0"; exit $1'
    cluster.cli(*sweep, input="\ufeff'a é' 0\r\nb 255\r\n", env=env)
    assert "ssh" not in cluster.cli("wait", "grid", env=env, code=255).stderr
    assert cluster.cli("logs", "--tail", 2, "grid", env=env).stdout == "==> grid-1 <==\n3\na é\n==> grid-2 <==\n3\nb\n"
    assert json.loads(cluster.cli("show", "grid-2", "--json", env=env).stdout)["exit_code"] == 255
    assert "add --detach" in cluster.cli("run", "true", env=env, code=2).stderr
    assert "do it on gpu1" in cluster.cli("acquire", env=env, code=2).stderr


def test_show_and_rerun_go_to_the_host_that_has_the_command(cluster, laptop, tmp_path):
    flags = "--via", "gpu1", "--name", "again", "--memory", "1GiB", "--chdir", "a folder"
    cluster.cli("run", "-d", *flags, "sh", "-c", 'echo "$A" >> ran', env=laptop)
    cluster.cli("wait", "again")
    assert "Command: sh -c" in cluster.cli("show", "--via", "gpu1", "again", env=laptop).stdout
    env = configured(laptop, tmp_path, via="gpu1")
    assert cluster.cli("rerun", "again", "--memory", "2GiB", "--env", "A=b", env=env).stdout == "again\n"
    assert cluster.json("wait", "again")["grants"][0]["request"]["memory"] == "2048MiB"
    assert (tmp_path / "login/a folder/ran").read_text() == "\nb\n"


def test_following_a_log_ends_on_the_host_when_the_laptop_goes_and_the_job_runs_on(cluster, laptop, tmp_path):
    env = configured(laptop, tmp_path, via="gpu1")
    cluster.cli("run", "-d", "--name", "long", "--memory", "1GiB", "sh", "-c", "echo up; exec sleep 600", env=env)
    follower = cluster.spawn(*GPUSLICE, "logs", "--follow", "long", env=env)
    assert follower.stdout.readline() == "up\n"
    remote_pid = int((tmp_path / "pid").read_text())
    follower.kill()
    until(lambda: procs.find(remote_pid) is None)
    assert cluster.client.get("long").state == "active"
    cluster.cli("cancel", "long", env=env)
    assert not cluster.client.get("long").live


def test_a_log_comes_from_the_host_in_the_tag_of_ones_own_grant_only(cluster, laptop, tmp_path):
    far = cluster.client.acquire(name="far", memory="1GiB", tags={"detached": "gpu2"})
    (folder := tmp_path / "gpu2/gpuslice/jobs" / far.id).mkdir(parents=True)
    (folder / "log.0").write_text("one\ntwo\n")
    cluster.client.acquire(name="option", memory="1GiB", tags={"detached": "-V"})
    with Client(cluster.config, token=cluster.client.create_token("bob").secret) as bob:
        bob.acquire(name="bobs", memory="1GiB", tags={"detached": "bobs-machine"})

    assert cluster.cli("logs", "--via", "gpu1", "far", env=laptop).stdout == "one\ntwo\n"
    with_token = configured(laptop, tmp_path, **read_mapping(cluster.config))
    assert cluster.cli("logs", "-n", 1, "far", env=with_token).stdout == "two\n"
    assert "on -V" in cluster.cli("logs", "option", env=with_token, code=2).stderr
    assert "bob's home folder" in cluster.cli("logs", "bobs", env=with_token, code=2).stderr
    assert (tmp_path / "hosts").read_text().split() == ["gpu1", "gpu2", "gpu2"]


def test_each_failure_names_its_cause_and_submits_nothing(cluster, laptop, server, tmp_path):
    def fails(code, *arguments, **env):
        return cluster.cli("run", "--memory", "1GiB", *arguments, env=laptop | env, cwd=tmp_path, code=code).stderr

    (tmp_path / "grid.txt").write_text("1\n'2\n")
    assert "add --detach" in fails(2, "--via", "gpu1", "true")
    assert "is not a host" in fails(2, "-d", "--via=-V", "true")
    assert "grid.txt:2: no closing quotation" in fails(2, "--via", "gpu1", "--sweep", "grid.txt", "true")
    assert (tmp_path / "hosts").read_text() == ""

    detached = "-d", "--via", "gpu1"
    assert "--chdir: nowhere cannot be entered" in fails(2, *detached, "--chdir", "nowhere", "true")
    assert "true: command not found" in fails(127, *detached, "--env", "PATH=/nowhere", "true")
    assert "GPUSLICE_REMOTE" in fails(1, *detached, "true", **server | {"GPUSLICE_REMOTE": "no-gpuslice"})
    refused = f"{server['GPUSLICE_SSH']} -o PubkeyAuthentication=no"
    assert "ssh to gpu1 failed" in fails(1, *detached, "true", GPUSLICE_SSH=refused)
    assert cluster.client.grants() == []
