"""Queues and preemption, on a running cluster."""

import csv
import io
import os
import signal
import sys
import time

import pytest

from gpuslice import BadInput, Blocked
from gpuslice_admin.commands.daemons import _load_scheduler_config
from testkit.cluster import GPUSLICE, Cluster
from testkit.waiting import until

FLEET = {
    "hosts": [{"name": "n", "gpu": {"model": "T4", "memory": "10GiB"}, "gpus": 2}],
    "queues": {"vision": {"quota": 2, "max_time_limit": "1d"}, "=speech": {}},
}
# Takes a second to save its work when it is told to stop, and ends by itself the second time.
SAVER = """
import os, signal, sys, time
def note(word):
    with open(sys.argv[1], "a") as log:
        print(word, file=log)
def save(*_):
    note("told")
    time.sleep(1)
    note("saved")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
again = os.path.exists(sys.argv[1])
note("started")
sys.exit(7) if again else time.sleep(600)
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("up"), FLEET) as cluster:
        yield cluster


def borrower(cluster, log, *flags):
    flags = "--name", "borrower", "--queue", "=speech", "--gpus", "2", "--preemptible", *flags
    process = cluster.spawn(*GPUSLICE, "run", *flags, "--", sys.executable, "-c", SAVER, log)
    until(lambda: log.exists() and log.read_text())
    return process


def test_a_preempted_process_exits_in_its_grace_and_only_then_is_replaced(cluster, tmp_path):
    log = tmp_path / "log"
    process = borrower(cluster, log)
    cluster.cli("run", "--queue", "vision", "--name", "owner", "--", "sh", "-c", 'echo replaced >> "$0"', log)
    assert log.read_text().split() == ["started", "told", "saved", "replaced"]
    assert "borrower is preempted: It was stopped to make room for owner." in process.communicate(timeout=30)[1]
    assert (process.returncode, cluster.client.get("borrower").preemptions) == (0, 1)


def test_run_starts_a_requeued_command_again(cluster, tmp_path):
    log = tmp_path / "log"
    process = borrower(cluster, log, "--requeue")
    cluster.client.acquire(name="owner", queue="vision", wait=True)
    speech = next(queue for queue in cluster.client.queues().queues if queue.name == "=speech")
    assert (speech.waiting, speech.waiting_gpus, speech.users[0].waiting) == (1, 2, 1)
    cluster.kill("placer")
    cluster.client.release("owner")
    assert "its command starts again" in process.communicate(timeout=60)[1]
    assert (process.returncode, log.read_text().split()) == (7, ["started", "told", "saved", "started"])
    assert cluster.client.get("borrower").state == "released"


@pytest.mark.parametrize("how", ["signal", "release"])
def test_a_requeued_run_that_is_ended_while_it_waits_does_not_come_back(cluster, tmp_path, how):
    process = borrower(cluster, tmp_path / "log", "--requeue")
    cluster.client.acquire(queue="vision", wait=True)
    assert "starts again" in process.stderr.readline()
    process.terminate() if how == "signal" else cluster.client.release("borrower")
    assert process.wait(30) == (143 if how == "signal" else 3)
    assert cluster.client.get("borrower").state == "released"


def test_run_warns_before_its_time_ends_and_update_gives_it_more(cluster):
    process = cluster.spawn(
        *GPUSLICE, "run", "--queue", "vision", "--name", "my job", "--time-limit", "4s", "--", "sleep", "60"
    )
    until(lambda: cluster.client.grants(states="active", queue="vision"))
    cluster.client.update("my job", time_limit="6s")
    assert "`gpuslice update 'my job' --time-limit`" in process.stderr.readline()
    assert process.wait(30) == 143
    grant = cluster.client.get("my job")
    assert (grant.state, grant.ended_at - grant.started_at >= 6) == ("expired", True)
    with pytest.raises(Blocked, match="is expired"):
        cluster.client.update("my job", priority=1)


def test_every_read_gives_a_waiter_its_place_and_expected_start(cluster):
    wide = {"queue": "vision", "gpus": 2, "wait": True, "time_limit": "1h"}
    first = cluster.client.acquire(name="first", **wide)
    for name in ("second", "third"):
        cluster.client.submit(name=name, **wide)
    third = until(lambda: (grant := cluster.client.get("third")).expected_start and grant)
    assert (third.place_in_line, third.expected_start) == (2, pytest.approx(first.started_at + 7200, abs=0.01))
    assert [grant.place_in_line for grant in cluster.client.grants()] == [None, 1, 2]
    assert [grant.place_in_line for grant in cluster.client.status().grants] == [None, 1, 2]
    assert cluster.json("show", "third")["place_in_line"] == 2
    for command in ("show", "explain"):
        assert "Place in line: 2" in cluster.cli(command, "third").stdout
    for command in ("list", "status"):
        assert "number 2 in line" in cluster.cli(command).stdout
    told = cluster.cli("run", "--detach", "--queue", "vision", "--gpus", "2", "--", "true").stderr
    assert "It is number 3 in line, expected to start at" in told


def test_explain_gives_the_expected_start(cluster):
    first = cluster.client.acquire(name="first", queue="vision", time_limit="1h")
    cluster.client.submit(name="wide", queue="vision", gpus=2, wait=True)
    assert cluster.json("explain", "wide")["grant"]["expected_start"] == pytest.approx(first.started_at + 3600)
    assert (
        time.strftime("Expected start: %Y", time.localtime(first.started_at + 3600))
        in cluster.cli("explain", "wide").stdout
    )
    assert cluster.client.capacity(queue="vision").reason.code == "reserved"
    assert "at most 1d" in cluster.cli("update", "first", "--time-limit", "2d", code=3).stderr
    assert "give a time_limit" in cluster.cli("update", "first", code=2).stderr
    assert (
        "priority 9 and a time limit of 30m"
        in cluster.cli("update", "first", "--time-limit", "30m", "--priority", 9).stdout
    )


def test_a_class_is_chosen_by_flag_file_or_keyword(cluster, tmp_path):
    (tmp_path / "r.yaml").write_text("class: experiment\nmemory: 1GiB\n")
    assert cluster.json("acquire", "-f", tmp_path / "r.yaml")["priority"] == 20
    assert cluster.json("acquire", "--class", "experiment", "--memory", "1G")["preemptible"]
    assert cluster.client.acquire(class_="batch", memory="1G").requeue


def test_defrag_moves_work_only_on_request(cluster):
    pad = cluster.client.acquire(queue="vision", memory="7GiB")
    for name in "ab":
        cluster.client.acquire(name=name, memory="3GiB", preemptible=True, requeue=True)
    cluster.client.release(pad.id)
    assert "1 move would free 1 GPU: n GPU" in cluster.cli("defrag").stdout
    (move,) = cluster.json("defrag", "--apply")["moves"]
    moved = cluster.client.wait(move["name"], timeout=30)
    assert (moved.state, moved.preemptions, moved.slots[0].devices[0].gpu) == ("active", 1, move["target"][0]["gpu"])


def test_the_report_comes_as_a_table_json_and_csv(cluster):
    began = time.time()
    cluster.client.release(cluster.client.acquire(queue="=speech", preemptible=True, user="[bold]x,y").id)
    (row,) = cluster.client.report(since=began).rows
    assert (row.queue, row.user, row.completions, 0 < row.gpu_hours < 0.01) == ("=speech", "[bold]x,y", 1, True)
    assert "[bold]x,y" in cluster.cli("report", "--since", "1h").stdout
    assert cluster.json("report", "--by", "queue", "--until", "2001-01-01")["rows"] == []
    rows = list(csv.DictReader(io.StringIO(cluster.cli("report", "--csv").stdout)))
    assert ("'=speech", "[bold]x,y", "1") in [(row["queue"], row["user"], row["completions"]) for row in rows]
    assert "neither a date" in cluster.cli("report", "--since", "soon", code=2).stderr
    with pytest.raises(BadInput, match="by: 'host'"):
        cluster.client.report(by="host")


def test_a_reload_takes_a_good_file_whole_and_a_bad_one_not_at_all(cluster):
    path = cluster.folder / "placer.yaml"
    original = path.read_text()

    def reload(text):
        path.write_text(text)
        os.kill(cluster.pid("placer"), signal.SIGHUP)

    cluster.client.release(cluster.client.acquire(name="old", queue="vision").id)
    cluster.client.acquire(queue="vision")
    waiter = cluster.client.submit(queue="=speech", wait=True)
    changed = original.replace("=speech: {}", "=speech: {quota: 1}")
    reload(changed + "reserve_after: soon\n")
    until(lambda: cluster.client.queues().problem)
    assert "placer.yaml:" in cluster.cli("queues").stderr
    assert "reserve_after" in cluster.cli("placer", "--check", "--config", path, code=2).stderr
    assert cluster.client.get(waiter.id).reason.code == "quota"
    reload(changed + "history: 1s\n")
    assert cluster.client.wait(waiter.id, timeout=30).state == "active"
    assert cluster.client.queues().problem is None
    until(lambda: not cluster.client.grants(states="released"))
    assert any(entry.action == "release" for entry in cluster.client.audit())
    reload(changed + "audit_history: 1s\n")
    until(lambda: not any(entry.action == "release" for entry in cluster.client.audit()))
    reload(original)


def test_up_takes_queues_from_a_file_of_their_own(tmp_path):
    rules = tmp_path / "queues.yaml"
    rules.write_text("queues: {lab: {quota: 1.5}}")
    with Cluster(tmp_path, FLEET, flags=["--queues", rules]) as cluster:
        assert {queue.name: queue.quota for queue in cluster.client.queues().queues} == {"default": 0, "lab": 1.5}


def test_up_takes_notifications_from_that_file_too(tmp_path):
    rules = tmp_path / "queues.yaml"
    rules.write_text("notify: [{on: requested, to: 'json://localhost/{user}'}]")
    assert _load_scheduler_config(rules) == {"notify": [{"on": ["requested"], "to": "json://localhost/{user}"}]}
