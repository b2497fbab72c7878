"""Suspension on real daemons, through the commands and the client."""

import asyncio
import json
import os

import pytest

import gpuslice
from gpuslice_launcher.detached.logs import JobLog
from testkit.cluster import BURN, GPUSLICE, Cluster
from testkit.waiting import until
from tests.compatibility import release

FLEET = {"hosts": [{"name": "node", "gpu": {"model": "T4", "memory": "10GiB"}, "gpus": 1, "suspension_tested": True}]}
CUDA_ERROR_NOT_SUPPORTED = 801
# As `sitecustomize`, this holds a detached job's supervisor at its start, until the test removes its file.
SLOW_SUPERVISOR = """
import os, sys, time
if "gpuslice_launcher.detached.supervisor" in sys.orig_argv:
    open(__file__ + ".held", "w").close()
    while os.path.exists(__file__ + ".held"):
        time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("up"), FLEET) as cluster:
        yield cluster


def start_job(cluster, *flags):
    """Run `job`, which holds 6 GiB of the only GPU, in the foreground."""
    run = cluster.spawn(*GPUSLICE, "run", "--name", "job", "--suspendable", *flags, "--", *BURN, "6GiB")
    assert "holding" in run.stdout.readline()
    return run


def pids_on_gpu(cluster):
    return [process.proc[0] for process in cluster.sim("node").read().processes]


def test_a_job_gives_way_to_urgent_work_and_goes_on_as_the_same_process(cluster):
    client = cluster.client
    run = start_job(cluster, "--ttl", "3s", "--time-limit", "1h")
    pids = pids_on_gpu(cluster)
    urgent = client.acquire(priority=99, wait=True)
    job = client.get("job")
    assert (job.state, job.suspension, job.live, pids_on_gpu(cluster)) == ("suspended", "suspended", True, [])
    assert job.slots[0].devices == () and job.slots[0].suspended_devices[0].uuid == urgent.slots[0].devices[0].uuid
    assert "job is suspended" in run.stderr.readline()
    assert client.wait("job", timeout=0.1).state == "suspended"
    waiting = client.resume("job")
    assert waiting.state == "suspended" and urgent.name in waiting.reason.message
    assert client.get("job").place_in_line == 1
    assert [grant.name for grant in client.overview("waiting").waiting] == ["job"]
    assert [queue.waiting for queue in client.queues().queues] == [1]

    client.release(urgent.id)
    job = client.wait("job")
    assert (job.state, job.suspension, pids_on_gpu(cluster)) == ("active", None, pids) and job.suspended_seconds > 0
    assert "job has been resumed" in run.stderr.readline()
    assert cluster.metrics()["gpuslice_suspensions_total", "suspended"] >= 1


def test_what_its_owner_suspended_stays_so_until_it_is_resumed(cluster):
    client = cluster.client
    run = start_job(cluster, "--memory", "8GiB")
    assert "to resume on GPU 0: timeslice, 8 GiB" in cluster.cli("suspend", "job").stdout
    assert client.suspend("job").suspension == "suspended"
    client.release(client.acquire().id)
    assert client.detail(grant="job").actions == ("cancel", "resume")
    assert "gpuslice resume" in client.explain("job").summary
    with pytest.raises(gpuslice.Blocked, match="`gpuslice resume --wait job`"):
        client.attach("job", run.pid)
    assert cluster.json("resume", "job")["state"] == "active" and pids_on_gpu(cluster)
    actions = [entry.action for entry in client.audit() if entry.target == client.resume("job").id]
    assert (actions.count("suspend"), actions.count("resume")) == (1, 1)

    async def suspend():
        async with gpuslice.AsyncClient(cluster.config) as other:
            return await other.suspend("job")

    assert asyncio.run(suspend()).suspension == "suspended"
    assert client.release("job").state == "released"
    run.wait(30)
    with pytest.raises(gpuslice.Blocked, match="job is released"):
        client.resume("job")


def test_resume_with_wait_returns_when_the_grant_runs_or_ends(cluster):
    client = cluster.client
    client.acquire(name="job", suspendable=True)

    def wait_behind_other_work():
        client.suspend("job")
        other = client.acquire(time_limit="1h")
        resume = cluster.spawn(*GPUSLICE, "resume", "--wait", "job")
        assert "number 1 in line, expected to resume at" in resume.stderr.readline()
        return other, resume

    other, resume = wait_behind_other_work()
    client.release(other.id)
    assert resume.wait(30) == 0 and "job is active" in resume.stdout.read()

    _, resume = wait_behind_other_work()
    client.release("job")
    assert resume.wait(30) == 3 and "to resume on" not in resume.stdout.read()


def test_a_detached_job_that_is_suspended_before_its_command_starts_runs_after_the_resume(tmp_path, cluster):
    (tmp_path / "sitecustomize.py").write_text(SLOW_SUPERVISOR)
    held = tmp_path / "sitecustomize.py.held"
    env = cluster.env | {"PYTHONPATH": os.fspath(tmp_path), "XDG_STATE_HOME": os.fspath(tmp_path)}
    cluster.cli("run", "--detach", "--name", "job", "--suspendable", "--", "echo", "ran", env=env)
    until(held.exists)
    job = cluster.client.suspend("job")
    held.unlink()
    log = JobLog(tmp_path / "gpuslice" / "jobs" / job.id)
    until(lambda: not log.has_writer)

    cluster.client.resume("job")
    until(lambda: held.exists() or not cluster.client.get("job").live)
    held.unlink(missing_ok=True)
    assert cluster.cli("logs", "--follow", "job", env=env).stdout == "ran\n"


def test_a_suspension_that_the_driver_refuses_is_an_error_and_the_job_runs_on(cluster):
    start_job(cluster)
    cluster.sim("node").inject_checkpoint("Checkpoint", CUDA_ERROR_NOT_SUPPORTED, times=1)
    with pytest.raises(gpuslice.Blocked, match=r"could not be suspended .* runs on"):
        cluster.client.suspend("job")
    assert cluster.client.get("job").state == "active" and pids_on_gpu(cluster)
    until(lambda: cluster.metrics()["gpuslice_suspensions_total", "failed"] == 1)


@pytest.mark.skipif(not release.is_in_clone(), reason=f"commit {release.COMMIT} is not in this clone")
def test_a_client_of_the_last_release_works_beside_a_suspended_grant(cluster, tmp_path):
    release.install_release(tmp_path / "site")
    env = cluster.env | {"PYTHONPATH": os.fspath(tmp_path / "site")}
    cluster.client.suspend(cluster.client.acquire(name="job", suspendable=True).id)
    listed = json.loads(cluster.cli("list", "--all", "--json", env=env, cwd=tmp_path).stdout)["grants"][0]
    assert (listed["name"], listed["state"], "suspension" in listed) == ("job", "suspended", False)
    assert "suspended" in cluster.cli("run", "--", *GPUSLICE, "status", env=env, cwd=tmp_path).stdout
    assert "job is released" in cluster.cli("release", "job", env=env, cwd=tmp_path).stdout
