"""Retries, as the users of `run` and of the Python client see them."""

import pytest

from testkit.cluster import GPUSLICE
from testkit.waiting import until
from tests.e2e.launcher.test_detach import helpers
from tests.support.ssh import sshd

RETRIED = "--memory", "1GiB", "--retries", "2"


def test_a_foreground_command_runs_again_and_a_signal_ends_it_for_good(cluster):
    script = "echo $GPUSLICE_ATTEMPT; [ $GPUSLICE_ATTEMPT = 1 ] && exit 5; exec sleep 600"
    run = cluster.spawn(*GPUSLICE, "run", *RETRIED, "--name", "twice", "--", "sh", "-c", script)
    assert [run.stdout.readline(), run.stdout.readline()] == ["1\n", "2\n"]

    late = cluster.client.release("twice", exit_code=5, attempt_number=1)
    assert (late.state, late.exit_code) == ("active", None)

    run.terminate()
    _, errors = run.communicate(timeout=30)
    assert "Attempt 1 of 3 failed with exit code 5." in errors
    grant = cluster.client.get("twice")
    assert (run.returncode, grant.result, grant.attempts) == (143, "cancelled", 2)


def test_a_detached_job_outlives_a_reboot_and_keeps_one_log(cluster):
    script = "echo try $GPUSLICE_ATTEMPT; [ $GPUSLICE_ATTEMPT = 2 ] || exec sleep 600"
    cluster.cli("run", "--detach", *RETRIED, "--name", "again", "--host", "small", "--", "sh", "-c", script)
    until(lambda: "try 1" in cluster.cli("logs", "again").stdout)
    with cluster.stopped("agent-small"):
        # A simulated reboot kills only what uses a GPU. A real one also takes the dispatcher and all below it.
        (dispatcher,) = helpers(cluster, "detached.dispatcher")
        for process in [dispatcher, *dispatcher.children(recursive=True)]:
            process.kill()
        cluster.sim("small").reboot()
        cluster.kill("agent-small")
    until(lambda: (reason := cluster.client.get("again").reason) and reason.code == "renewal")
    cluster.cli("wait", "again")
    lines = cluster.cli("logs", "again").stdout.splitlines()
    assert lines[0] == "try 1" and lines[-2:] == ["gpuslice: again: attempt 2 of 3 starts", "try 2"]
    assert cluster.client.get("again").attempts == 2


@pytest.mark.ssh
def test_a_gang_is_retried_whole(cluster, tmp_path):
    script = '[ $GPUSLICE_ATTEMPT = 2 ] && exec echo "done $RANK"; [ $RANK = 1 ] && exit 3; exec sleep 600'
    flags = "--anywhere", "--members", "2", "--spread", "host"
    with sshd(tmp_path) as env:
        done = cluster.cli("run", *RETRIED, *flags, "--", "sh", "-c", script, env=cluster.env | env)
    assert sorted(done.stdout.splitlines()) == ["done 0", "done 1"]


def test_a_detached_job_that_cuda_denies_memory_gets_twice_as_much(cluster):
    script = 'echo "CUDA out of memory. Tried to allocate 2.00 GiB"; [ $GPUSLICE_ATTEMPT = 2 ]'
    cluster.cli("run", "--detach", *RETRIED, "--name", "denied", "--", "sh", "-c", script)
    cluster.cli("wait", "denied")
    assert "Attempt 1 of 3 ran out of memory. It now asks for" in cluster.cli("logs", "denied").stdout
    grant = cluster.client.get("denied")
    assert (grant.result, grant.attempts) == ("succeeded", 2)
