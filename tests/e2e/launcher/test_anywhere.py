"""`gpuslice run --anywhere`, through a real sshd."""

import json
import shlex
import signal
import subprocess
import sys

import pytest

from gpuslice_shared.base import procs
from testkit.cluster import GPUSLICE
from testkit.waiting import until
from tests.support.ssh import sshd

pytestmark = pytest.mark.ssh
ONE = "run", "--anywhere", "--memory", "1GiB"
GANG = *ONE, "--name", "gang", "--members", "2", "--spread", "host"
AWKWARD = ["two words", "it's", 'say "hi"', "$HOME `id` ; * \\", "", "line\nbreak", "--é"]
# As torch.distributed does it: rank 0 listens at the master's address, and the others call.
RENDEZVOUS = """
import json, os, socket, sys, time
env = os.environ
at, mine = (env["MASTER_ADDR"], int(env["MASTER_PORT"])), [env["RANK"], os.getcwd(), env["MINE"], sys.argv[1:]]
assert env["SSH_CONNECTION"].startswith("127.0.0.1") and env["GPUSLICE_ATTACHED"] == env["GPUSLICE_SLOT"]
if env["RANK"] == "0":
    print(json.dumps([mine, json.load(socket.create_server(at).accept()[0].makefile())]))
else:
    while (sock := socket.socket()).connect_ex(at):
        time.sleep(0.05)
    sock.sendall(json.dumps(mine).encode())
"""


@pytest.fixture(scope="module", autouse=True)
def server(running, tmp_path_factory):
    with sshd(tmp_path_factory.mktemp("ssh")) as env:
        running.env |= env
        yield


def test_two_members_meet_with_exact_arguments_and_the_callers_folder_and_environment(cluster, tmp_path):
    (folder := tmp_path / "a folder").mkdir()
    env = cluster.env | {"MINE": "a 'b'", "SSH_CONNECTION": "the caller's own"}
    done = cluster.cli(*GANG, "--", sys.executable, "-c", RENDEZVOUS, *AWKWARD, cwd=folder, env=env)
    assert json.loads(done.stdout) == [[rank, str(folder), "a 'b'", AWKWARD] for rank in "01"]
    grant = cluster.client.get("gang")
    assert (grant.state, grant.exit_code, {slot.host for slot in grant.slots}) == ("released", 0, {"big", "small"})


def test_if_one_member_fails_all_end(cluster, tmp_path):
    script = (
        "if [ $RANK = 0 ]; then echo $$; touch up; exec sleep 600; fi; until [ -e up ]; do sleep 0.05; done; exit 5"
    )
    done = cluster.cli(*GANG, "--", "sh", "-c", script, cwd=tmp_path, code=5)
    assert "it exited with 5; the others are ended" in done.stderr
    assert procs.find(int(done.stdout)) is None and cluster.client.get("gang").exit_code == 5


def test_a_member_that_finishes_returns_its_room_and_ctrl_c_ends_the_rest(cluster):
    script = "[ $RANK = 0 ] || { trap 'echo saved; exit' TERM; echo up; sleep 600 & wait; }"
    run = cluster.spawn(*GPUSLICE, *GANG, "--", "sh", "-c", script)
    assert run.stdout.readline() == "up\n"
    until(lambda: [slot.state for slot in cluster.client.get("gang").slots] == ["ended", "ready"])
    run.send_signal(signal.SIGINT)
    assert (run.communicate(timeout=30)[0], run.returncode) == ("saved\n", -signal.SIGINT)
    assert cluster.client.grants() == []


def test_input_passes_and_what_the_command_leaves_behind_holds_nothing_up(cluster):
    said = cluster.cli(*ONE, "--", "sh", "-c", "cat; sleep 600 & echo $!; kill -9 $$", input="hello\n", code=137).stdout
    assert said.startswith("hello\n") and procs.find(int(said.split()[1])) is None


def test_what_a_member_starts_in_its_grace_may_finish_and_be_heard(cluster):
    script = "sleep 600 & trap '(sleep 0.$((RANK * 9)); echo saved $RANK) & exit' TERM; echo up; wait"
    run = cluster.spawn(*GPUSLICE, *GANG, "--grace", "1m", "--", "sh", "-c", script)
    assert run.stdout.readline() + run.stdout.readline() == "up\nup\n"
    cluster.client.release("gang")
    assert sorted(run.communicate(timeout=30)[0].splitlines()) == ["saved 0", "saved 1"]


def test_a_reader_that_leaves_ends_the_command(cluster):
    run = cluster.spawn(*GPUSLICE, *ONE, "--", "yes")
    run.stdout.readline()
    run.stdout.close()
    assert run.wait(30) == 128 + signal.SIGPIPE


def test_each_failure_to_start_is_named_and_leaks_nothing(cluster):
    assert "no-such: command not found" in cluster.cli(*ONE, "--", "no-such", code=127).stderr
    refused = cluster.env | {"GPUSLICE_SSH": cluster.env["GPUSLICE_SSH"] + " -o PubkeyAuthentication=no"}
    assert "ssh failed" in cluster.cli(*ONE, "--", "true", env=refused, code=255).stderr
    assert cluster.client.grants() == []


def test_a_detached_gang_is_requeued_whole(cluster):
    soft = "--preemptible", "--requeue", "--priority", "1"
    cluster.cli(*GANG, "--detach", *soft, "--", "sh", "-c", "echo up $RANK; sleep 600")
    until(lambda: cluster.cli("logs", "gang").stdout.count("up ") == 2)
    with cluster.client.hold(hosts=["small"], priority=90, wait=True):
        pass
    until(lambda: cluster.cli("logs", "gang").stdout.count("up ") == 4)
    cluster.cli("cancel", "gang")
    cluster.cli("wait", "gang", code=143)


def test_a_command_that_finishes_just_as_it_is_preempted_has_succeeded(cluster):
    # What it leaves behind keeps the grant draining, and ssh returns only then.
    script = "trap '' TERM; sleep 600 >/dev/null 2>&1 &"
    slow_ssh = "sh", "-c", f'{cluster.env["GPUSLICE_SSH"]} "$@"; echo done; cat >/dev/null; exit 0', "ssh"
    soft = "--name", "just", "--host", "small", "--preemptible", "--requeue", "--priority", "1", "--grace", "3s"
    env = {"GPUSLICE_SSH": shlex.join(slow_ssh)}
    run = cluster.spawn(*GPUSLICE, *ONE, *soft, "--", "sh", "-c", script, env=env, stdin=subprocess.PIPE)
    assert run.stdout.readline() == "done\n"
    urgent = cluster.client.submit(hosts=["small"], priority=90, wait=True)
    until(lambda: cluster.client.get("just").state == "draining")
    errors = run.communicate(timeout=30)[1]
    cluster.client.release(urgent.id)
    assert "had finished before it was stopped" in errors
    assert (run.returncode, cluster.client.get("just").result) == (0, "succeeded")
