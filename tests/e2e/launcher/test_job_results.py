"""Results as users meet them: in `wait`, `run`, `list` and the Python client."""

import pytest

from gpuslice import BadInput
from testkit.cluster import BURN, GPUSLICE
from testkit.waiting import until

SMALL = "--memory", "1GiB"
SAVES = "sh", "-c", "trap 'exit 0' TERM; echo up; while :; do sleep 0.05; done"


def test_wait_fails_for_a_cancelled_job_that_saves_and_exits_with_0(cluster):
    cluster.cli("run", "--detach", "--name", "half", *SMALL, "--", *SAVES)
    until(lambda: cluster.cli("logs", "half").stdout == "up\n")
    cluster.cli("cancel", "half")
    assert cluster.cli("wait", "half", code=1).stdout == "half is released, with exit code 0; its result is cancelled\n"
    listed = cluster.cli("list", "--result", "cancelled").stdout
    assert "half" in listed and "Result" in listed
    assert "half" not in cluster.cli("list", "--result", "succeeded,failed").stdout
    assert "not one of succeeded" in cluster.cli("list", "--result", "fine", code=2).stderr


@pytest.mark.parametrize("how", ["release", "kill"])
def test_a_foreground_run_exits_as_its_command_did_and_says_that_it_was_cut_short(cluster, how):
    run = cluster.spawn(*GPUSLICE, "run", "--name", how, *SMALL, "--", *SAVES)
    assert run.stdout.readline() == "up\n"
    if how == "kill":
        run.terminate()
    else:
        cluster.client.release(how)
    assert f"{how} was cut short: its result is cancelled" in run.communicate(timeout=30)[1]
    assert run.returncode == 0
    assert cluster.client.get(how).result == "cancelled"


def test_a_command_that_the_memory_watch_stops_is_out_of_memory(cluster):
    run = cluster.spawn(*GPUSLICE, "run", "--name", "big", *SMALL, "--isolation", "timeslice", "--", *BURN, "4GiB")
    assert "its result is out_of_memory" in run.communicate(timeout=30)[1]


def test_grants_without_a_command(cluster):
    client = cluster.client
    request = {"memory": "1GiB", "tags": {"kind": "bare"}}
    with client.hold(name="done", **request):
        pass
    with pytest.raises(KeyError), client.hold(name="raised", **request):
        raise KeyError
    client.acquire(name="unwanted", **request)
    with pytest.raises(BadInput, match="give the exit code 0"):
        client.release("unwanted", result="succeeded")
    cluster.cli("cancel", "unwanted")
    client.release(client.acquire(name="late", **request).id)
    client.release("late", exit_code=4)
    cluster.cli("wait", "late")
    client.release(client.acquire(name="told", **request).id, exit_code=1, result="out_of_memory")

    def names(result):
        return {grant.name for grant in client.grants(results=[result], tags=request["tags"])}

    assert names("succeeded") == {"done", "late"}
    assert names("failed") == {"raised"}
    assert names("cancelled") == {"unwanted"}
    assert names("out_of_memory") == {"told"}


def test_a_release_before_the_command_of_a_run_has_entered_its_slot_is_no_success(cluster):
    silent_ssh = cluster.env | {"GPUSLICE_SSH": "sh -c 'echo up; exec cat >/dev/null' ssh"}
    run = cluster.spawn(*GPUSLICE, "run", "--anywhere", "--name", "early", *SMALL, "--", "true", env=silent_ssh)
    assert run.stdout.readline() == "up\n"
    assert cluster.client.release("early").result == "cancelled"
    run.terminate()
