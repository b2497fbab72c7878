"""`gpuslice run --detach`, with its dispatcher, supervisors and logs."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from gpuslice_shared.base.yaml_files import read_mapping
from testkit.cluster import GPUSLICE
from testkit.site import ME
from testkit.waiting import until

SMALL = "--memory", "1GiB"
SCARCE = "--host", "small"


def helpers(cluster, kind="gpuslice_launcher.detached."):
    everyone = psutil.process_iter(["cmdline"])
    return [
        p for p in everyone if (words := " ".join(p.info["cmdline"] or ())).count(kind) and str(cluster.config) in words
    ]


@pytest.fixture(autouse=True)
def no_helper_stays(cluster):
    yield
    cluster.reset()
    until(lambda: not helpers(cluster))
    assert not list(cluster.folder.glob("home/gpuslice/waiting/*/*.json"))


def detach(cluster, name, *arguments, **options):
    done = cluster.cli("run", "--detach", "--name", name, *arguments, **options)
    assert done.stdout == f"{name}\n"
    return done


@pytest.mark.parametrize("hosts", [(), ("--hosts", "small,big")])
def test_a_waiter_is_told_of_room_on_other_hosts_that_it_would_accept(cluster, tmp_path, hosts):
    config = read_mapping(cluster.config)
    only_small = tmp_path / "client.yaml"
    only_small.write_text(json.dumps(config | {"agents": {"small": config["agents"]["small"]}}))
    cluster.client.acquire(hosts=["small"])
    env = cluster.env | {"GPUSLICE_CONFIG": str(only_small)}
    waiter = cluster.spawn(*GPUSLICE, "run", *hosts, "--", "true", env=env)
    assert "waits (capacity)" in waiter.stderr.readline()
    assert "there is room now on big" in waiter.stderr.readline()
    waiter.terminate()
    waiter.wait()


def test_it_waits_and_then_runs_with_its_callers_folder_and_environment_and_keeps_its_exit_code(cluster, tmp_path):
    blocker = cluster.client.acquire(hosts=["small"])
    script = 'pwd; umask; printf "%s|" "$MINE" "$GPUSLICE_GRANT" "$@"; cat; echo oops >&2; exit 7'
    words = "sh", "-c", script, "sh", "a b", "it's"
    done = detach(cluster, "job", *SCARCE, "--", *words, cwd=tmp_path, env=cluster.env | {"MINE": "é"}, umask=0o027)
    assert "job waits (capacity)" in done.stderr and "--anywhere" not in done.stderr
    follower = cluster.spawn(*GPUSLICE, "logs", "--follow", "job")
    assert "job is pending" in follower.stderr.readline()
    cluster.client.release(blocker.id)
    assert cluster.cli("wait", "job", code=7).stdout == "job is released, with exit code 7\n"
    said = f"{tmp_path}\n0027\né|job|a b|it's|oops\n"
    assert follower.communicate(timeout=30)[0] == said == cluster.cli("logs", "job").stdout
    assert cluster.json("show", "job")["exit_code"] == 7
    assert not any(path.stat().st_mode & 0o077 for path in (cluster.folder / "home/gpuslice").rglob("*"))


def test_200_waiting_commands_cost_one_process_and_are_cancelled_as_one(cluster):
    cluster.client.acquire(hosts=["small"])
    cluster.cli("run", "--name", "many", *SCARCE, "--sweep", "-", "--", "echo", input="x\n" * 199)
    detach(cluster, "more", *SCARCE, "--", "true")
    assert len(cluster.client.grants(states=["pending"])) == 200
    assert len(helpers(cluster)) == 1
    first = cluster.client.release("many-1")
    assert "many-2 of the sweep" in cluster.cli("run", "--name", "many", "--each", "x", "--", "echo", code=2).stderr
    assert cluster.client.get("many-1") == first
    assert {grant["state"] for grant in cluster.json("cancel", "many", "more")["grants"]} == {"released"}
    lines = cluster.cli("wait", "many", code=1).stdout.splitlines()
    assert len(lines) == 199 and lines[-1] == "many-199 is released; its result is cancelled"
    until(lambda: cluster.cli("logs", "more").stdout == "gpuslice: more is released\n")


def test_a_sweep_runs_each_once_as_room_comes(cluster):
    each = [word for value in ("0", "3", "0") for word in ("--each", value)]
    cluster.cli("run", "--name", "lr", *SCARCE, *each, "--", "sh", "-c", "echo got {}; exit {}")
    assert [grant["exit_code"] for grant in cluster.json("wait", "lr", code=3)["grants"]] == [0, 3, 0]
    assert cluster.cli("logs", "lr").stdout == "==> lr-1 <==\ngot 0\n==> lr-2 <==\ngot 3\n==> lr-3 <==\ngot 0\n"


def test_a_sweep_that_cannot_be_made_whole_starts_nothing(cluster, tmp_path):
    sweep = "run", "--name", "s", *SCARCE, "--each", "a", "--each", "b"
    assert "refused (capacity)" in cluster.cli(*sweep, "--no-wait", "--", "touch", cwd=tmp_path, code=3).stderr
    theirs = cluster.client.acquire(name="s-2", gpus=0)
    assert "s-2" in cluster.cli(*sweep, "--", "touch", cwd=tmp_path, code=2).stderr
    until(lambda: cluster.client.grants() == [theirs])
    assert not list(tmp_path.iterdir())
    assert "no log here" in cluster.cli("logs", "s-2", code=2).stderr
    assert "command not found" in cluster.cli("run", "-d", "--", "no-such", code=127).stderr


def test_cancel_ends_a_running_command_and_its_code_is_kept(cluster):
    detach(cluster, "long", *SMALL, "--", sys.executable, "-c", "print('up'); __import__('time').sleep(600)")
    until(lambda: cluster.cli("logs", "long").stdout == "up\n")
    cluster.cli("cancel", "long")
    assert cluster.json("wait", "long", code=143)["grants"][0]["exit_code"] == 143


def test_it_outlives_the_daemons_its_dispatcher_and_the_slot_that_it_was_submitted_from(cluster, tmp_path):
    script = "echo $GPUSLICE_MEMORY_MIB; until [ -e go ]; do sleep 0.05; done; exit 4"
    inner = *GPUSLICE, "run", "-d", "--name", "first", *SCARCE, "--", "sh", "-c", script
    cluster.cli("run", *SMALL, "--host", "big", "--", *inner, cwd=tmp_path)
    detach(cluster, "second", *SCARCE, "--", "echo", "next")
    until(lambda: cluster.cli("logs", "first").stdout == "10240\n")
    (dispatcher,) = helpers(cluster, "detached.dispatcher")
    dispatcher.kill()
    for daemon in ("agent-small", "broker"):
        cluster.kill(daemon)
    with cluster.stopped("placer"):
        (tmp_path / "go").touch()
        os.kill(cluster.pid("placer"), signal.SIGKILL)
    assert [grant["exit_code"] for grant in cluster.json("wait", "first", "second", code=4)["grants"]] == [4, 0]
    assert cluster.cli("logs", "first").stdout == "10240\n"


def test_a_preempted_command_waits_without_a_process_and_starts_again(cluster):
    detach(
        cluster,
        "soft",
        *SCARCE,
        "--preemptible",
        "--requeue",
        "--priority",
        "1",
        "--",
        "sh",
        "-c",
        "echo up; sleep 600",
    )
    until(lambda: cluster.cli("logs", "soft").stdout)
    with cluster.client.hold(hosts=["small"], priority=90, wait=True):
        until(lambda: not helpers(cluster, "detached.supervisor"))
    until(lambda: cluster.cli("logs", "soft").stdout.count("up\n") == 2)
    assert cluster.client.get("soft").exit_code is None


def test_a_command_whose_supervisor_is_killed_is_not_run_twice(cluster):
    detach(cluster, "once", *SMALL, "--", "sh", "-c", "echo up; sleep 600")
    until(lambda: cluster.cli("logs", "once").stdout)
    helpers(cluster, "detached.supervisor")[0].kill()
    cluster.cli("wait", "once", code=1)
    assert cluster.cli("logs", "once").stdout.count("up\n") == 1


def test_a_flood_of_output_is_bounded_and_a_missing_folder_is_named(cluster, tmp_path):
    blocker = cluster.client.acquire(hosts=["small"])
    (folder := tmp_path / "gone").mkdir()
    detach(cluster, "lost", *SCARCE, "--", "true", cwd=folder)
    folder.rmdir()
    cluster.client.release(blocker.id)
    detach(cluster, "loud", *SMALL, "--log-limit", "1MiB", "--", "seq", "1000000")
    cluster.cli("wait", "loud", "lost", code=1)
    said = cluster.cli("logs", "loud").stdout
    assert said.startswith("gpuslice: output was dropped") and said.endswith("\n1000000\n") and len(said) < 2**20 + 99
    assert f"the folder {folder} cannot be entered" in cluster.cli("logs", "lost").stdout


def test_a_command_that_was_released_before_it_began_has_not_succeeded(cluster):
    cluster.client.release(cluster.client.acquire(name="never", memory="1GiB", tags={"detached": "far away"}).id)
    cluster.cli("wait", "never", code=1)
    assert "home folder on far away" in cluster.cli("logs", "never", code=2).stderr


@pytest.mark.usefixtures("without_nohup")
def test_a_hangup_withdraws_a_half_made_sweep(cluster, tmp_path):
    (tmp_path / "list").write_text("x\n" * 5000)
    run = cluster.spawn(*GPUSLICE, "run", *SCARCE, "--sweep", tmp_path / "list", "--", "echo")
    until(cluster.client.grants)
    run.send_signal(signal.SIGHUP)
    assert run.wait(60) == 130
    until(lambda: not cluster.client.grants())


def test_a_later_command_has_the_new_token_and_nothing_of_the_first_callers(cluster, tmp_path):
    old, new = (cluster.client.create_token(ME) for _ in range(2))
    config = tmp_path / "client.yaml"
    env, settings = cluster.env | {"GPUSLICE_CONFIG": str(config)}, read_mapping(cluster.config)
    config.write_text(json.dumps(settings | {"token": old.secret}))
    first = (
        *GPUSLICE,
        "run",
        "-d",
        "--name",
        "first",
        *SMALL,
        "--",
        "sh",
        "-c",
        "echo; until [ -e go ]; do sleep 0.05; done",
    )
    cpu = min(os.sched_getaffinity(0))
    assert cluster.spawn("nohup", "taskset", "-c", str(cpu), *first, env=env, cwd=tmp_path).wait(30) == 0
    until(lambda: cluster.cli("logs", "first").stdout)
    config.write_text(json.dumps(settings | {"token": new.secret}))
    cluster.client.revoke_token(old.token.id)
    detach(
        cluster,
        "later",
        *SMALL,
        "--",
        "sh",
        "-c",
        "touch go; env -u OMP_NUM_THREADS nproc; kill -HUP $$",
        env=env,
        cwd=tmp_path,
    )
    assert [grant["exit_code"] for grant in cluster.json("wait", "first", "later", code=129)["grants"]] == [0, 129]
    assert int(cluster.cli("logs", "later").stdout) == len(os.sched_getaffinity(0))


def own_token(cluster, folder):
    """Return a new token, and the variables with which commands use it."""
    token = cluster.client.create_token(ME)
    (folder / "client.yaml").write_text(json.dumps(read_mapping(cluster.config) | {"token": token.secret}))
    return token.token, cluster.env | {"GPUSLICE_CONFIG": str(folder / "client.yaml")}


def test_jobs_whose_token_is_revoked_end_if_they_wait_and_keep_their_exit_code_if_they_run(cluster, tmp_path):
    token, env = own_token(cluster, tmp_path)
    script = "echo up; until [ -e go ]; do sleep 0.05; done; exit 5"
    detach(cluster, "runs", *SCARCE, "--", "sh", "-c", script, env=env, cwd=tmp_path)
    detach(cluster, "waits", *SCARCE, "--", "touch", "ran", env=env, cwd=tmp_path)
    foreground = cluster.spawn(*GPUSLICE, "run", "--name", "front", "--ttl", "1h", *SCARCE, "--", "true", env=env)
    assert "front waits" in foreground.stderr.readline()
    until(lambda: cluster.cli("logs", "runs").stdout)
    cluster.client.revoke_token(token.id)
    (tmp_path / "go").touch()
    until(lambda: not cluster.client.grants())
    runs, waits, front = (cluster.client.get(name) for name in ("runs", "waits", "front"))
    assert (runs.state, runs.exit_code) == ("released", 5)
    for grant in (waits, front):
        assert grant.state == "expired" and "token has been revoked" in grant.reason.message
    assert foreground.wait(30) == 1 and not (tmp_path / "ran").exists()
    until(lambda: "has been revoked" in cluster.cli("logs", "waits").stdout)


def test_a_job_file_of_a_newer_format_ends_its_job_and_the_log_says_so(cluster):
    blocker = cluster.client.acquire(hosts=["small"])
    detach(cluster, "newer", *SCARCE, "--", "true")
    (path,) = cluster.folder.glob("home/gpuslice/waiting/*/*.json")
    path.write_text('{"format": 2}')
    cluster.client.release(blocker.id)
    cluster.cli("wait", "newer", code=1)
    assert "format 2, from a newer gpuslice" in cluster.cli("logs", "newer").stdout


def test_the_exit_code_of_a_run_that_cannot_reach_the_placer_arrives_through_the_agent(cluster):
    script = "echo up; read line; exit 6"
    run = cluster.spawn(*GPUSLICE, "run", "--name", "away", *SMALL, "--", "sh", "-c", script, stdin=subprocess.PIPE)
    assert run.stdout.readline() == "up\n"
    with cluster.stopped("placer"):
        run.stdin.write("\n")
        run.stdin.flush()
        until(lambda: any('"exit_code":6' in path.read_text() for path in cluster.folder.glob("hosts/*/state/boot-*")))
        run.kill()
        os.kill(cluster.pid("placer"), signal.SIGKILL)  # It must not read a release that was already on its way.
    until(cluster.all_up)
    assert cluster.cli("wait", "away", code=6).stdout == "away is released, with exit code 6\n"


def test_an_exit_code_is_kept_once_even_after_the_end(cluster):
    grant = cluster.client.acquire(memory="1GiB")
    assert cluster.client.release(grant.id).exit_code is None
    for code in (9, 0):
        assert cluster.client.release(grant.id, exit_code=code).exit_code == 9
    assert cluster.client.get(grant.id).exit_code == 9
