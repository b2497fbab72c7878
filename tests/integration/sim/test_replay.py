"""`gpuslice replay`: its events, answers and errors."""

import json
import os
import pty
import subprocess

import pytest

from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay.replay import Replay
from testkit.cluster import GPUSLICE
from testkit.paths import REPOSITORY
from tests.support.offline import TEN

FLEET = {"hosts": [{"name": "n", "gpu": TEN}]}
EXAMPLES = REPOSITORY / "examples"


@pytest.fixture
def send():
    replay = Replay(Fleet.parse(FLEET))

    def send(line=None, **event):
        answer = replay.answer(line or json.dumps(event).encode())
        return answer.get("error") or [(grant["name"], grant["state"]) for grant in answer["grants"]]

    return send


def test_a_drain_by_a_time_requeues_then_and_a_gpu_can_be_cordoned(send):
    send(op="acquire", requests=[{"name": "a", "requeue": True}])
    assert "has passed" in send(op="host_drain", host="n", by=50, at=60)
    assert send(op="host_drain", host="n", by=100, note="Fans", at=10) == send(op="tick", at=99) == []
    assert send(op="tick", at=100) == [("a", "pending")]
    assert send(op="host_resume", host="n") == [("a", "active")]
    assert send(op="host_cordon", host="n", gpu=0) == []
    assert send(op="host_drain", host="n", force=True) == [("a", "pending")]
    assert send(op="host_resume", host="n", gpu=0) == []


def test_an_answer_has_what_was_named_and_what_changed(send):
    assert send(op="acquire", requests=[{"name": "a"}]) == [("a", "active")]
    assert send(op="acquire", requests=[{"name": "b", "wait": True}, {"name": "a"}]) == [
        ("b", "pending"),
        ("a", "active"),
    ]
    assert send(op="tick", at=5) == send(op="host_down", host="n") == []
    assert send(op="release", name="a") == [("a", "draining")]
    assert send(op="host_up", host="n") == [("a", "released"), ("b", "active")]
    assert send(op="release", name="a") == [("a", "released")]
    assert send(op="acquire", requests=[{"name": "c"}], dry_run=True) == [("c", "refused")]
    assert send(op="show") == [("b", "active")]


def test_a_name_that_several_users_have_means_the_default_users_grant_or_is_an_error(send):
    small = {"name": "a", "memory": "1GiB"}
    assert len(send(op="acquire", requests=[small | {"user": "ann"}, small | {"user": "bob"}])) == 2
    assert "several users" in send(op="release", name="a")
    send(op="acquire", requests=[small])
    assert send(op="release", name="a", at=1) == send(op="release", name="a") == [("a", "released")]
    assert send(op="show") == [("a", "active")] * 2


def test_timers_fire_at_their_own_times(send):
    for name in "abc":
        send(op="acquire", requests=[{"name": name, "wait": True, "time_limit": "10s"}])
    assert send(op="tick", at=25) == [("a", "expired"), ("b", "expired"), ("c", "active")]
    assert send(op="acquire", at=30, requests=[{"name": "c", "memory": "1G", "ttl": "5s"}]) == [
        ("c", "expired"),
        ("c", "active"),
    ]
    send(op="renew", at=34, name="c")
    assert send(op="tick", at=38) == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{", "the line is not JSON"),
        (b"\xff", "the line is not JSON"),
        (b"[]", "must be a mapping"),
        (b'{"at": 1' + b"0" * 5000 + b"}", "the line is not JSON"),
        (b'{"at": 1, "op": "tick"}', "at: 1 is before 5"),
        (b'{"at": NaN, "op": "tick"}', "at: "),
        (b'{"at": 99, "at": 98, "op": "tick"}', "at: is given twice"),
        (b'{"at": 99, "op": "dance"}', "op: must be"),
        (b'{"at": 99, "op": "release"}', "name: is required"),
        (b'{"at": 99, "op": "tick", "name": "a"}', "name: does not go with tick"),
        (b'{"at": 99, "op": "release", "name": "never"}', "name: no grant"),
        (b'{"at": 9, "op": "release", "name": "a", "member": 3}', "member: "),
        (b'{"at": 99, "op": "host_down", "host": "x"}', "host: no host"),
        (
            b'{"at": 99, "op": "acquire", "requests": [{"name": "ok", "gpus": 0}, {"memory": 4}]}',
            "requests[1].memory: ",
        ),
        (b'{"at": 9, "op": "acquire", "requests": [{"name": "ok", "gpus": 0}, {"name": "a"}]}', "name: the live grant"),
    ],
)
def test_a_bad_line_changes_nothing_not_even_the_time(send, line, message):
    send(op="acquire", at=5, requests=[{"name": "a", "ttl": "30s"}])
    assert send(line).startswith(message)
    assert send(op="show", at=6) == [("a", "active")]


def test_a_name_is_judged_as_of_the_lines_time_while_pending_grants_start(send):
    send(op="acquire", requests=[{"name": "a", "time_limit": "10s"}])
    send(op="acquire", requests=[{"name": "b", "time_limit": "10s", "wait": True}])
    send(op="acquire", requests=[{"name": "c", "wait": True}])
    send(op="acquire", requests=[{"name": "d", "wait": True}])
    assert send(op="acquire", at=100, requests=[{"name": "c", "gpus": 0}]).startswith("name: the live grant")
    assert send(op="show") == [("a", "active"), ("b", "pending"), ("c", "pending"), ("d", "pending")]
    send(op="acquire", at=100, requests=[{"name": "b", "gpus": 0}])
    assert send(op="show") == [("c", "active"), ("d", "pending"), ("b", "active")]


def test_each_answer_comes_before_the_next_line_is_read():
    command = [*GPUSLICE, "replay", EXAMPLES / "fleet.yaml", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as replay:
        for line, key in ((b'\xef\xbb\xbf{"op": "tick"}\r\n', "grants"), (b'\n{"\\ud800": 1}\n', "error")):
            replay.stdin.write(line)
            assert list(json.loads(replay.stdout.readline())) == [key]
    assert replay.returncode == 0


def test_a_file_gets_a_progress_bar_and_a_summary():
    leader, follower = pty.openpty()
    command = [*GPUSLICE, "replay", EXAMPLES / "fleet.yaml", EXAMPLES / "events.jsonl", "--summary"]
    summary = subprocess.check_output(command, stderr=follower, text=True)
    assert b"100%" in os.read(leader, 2**16)
    os.close(leader)
    os.close(follower)
    assert summary.splitlines() == [
        "4 requests: 2 active, 1 refused (unmatched), 1 released",
        "14 GPUs: 35.71% allocated at the end, 64.29% at most, 50.00% on average over 2m",
        "Waits of those that started: mean 20s, p99 59s",
    ]


@pytest.mark.parametrize(("gpus", "peak"), [(1, "100.00%"), (4, "25.00%")])
def test_the_peak_never_counts_a_victim_together_with_the_grant_that_replaces_it(gpus, peak):
    replay = Replay(Fleet.parse({"hosts": [{"name": "n", "gpu": TEN, "gpus": gpus, "cpus": 1}]}))
    for request in ({"preemptible": True, "priority": 1}, {"wait": True}):
        replay.answer(json.dumps({"op": "acquire", "requests": [{"cpus": 1, **request}]}).encode())
    assert "1 active, 1 preempted" in str(replay.summary)
    assert f"{peak} allocated at the end, {peak} at most" in str(replay.summary)


def test_a_name_clashes_only_if_it_is_still_live_at_the_lines_time(send):
    for name in "ab":
        send(op="acquire", requests=[{"name": name, "wait": True, "time_limit": "10s"}])
    assert send(op="acquire", at=100, requests=[{"name": "b", "time_limit": "5s"}])[-2:] == [
        ("b", "active"),
        ("a", "expired"),
    ]
    send(op="host_down", host="n")
    assert "still draining" in send(op="acquire", at=200, requests=[{"name": "b"}])
    assert send(op="show", at=101) == [("b", "active")]


def test_queues_updates_and_defrag_are_replayed():
    replay = Replay(
        Fleet.parse({"hosts": [{"name": "n", "gpu": TEN, "gpus": 2}], "queues": {"a": {"max_time_limit": "1h"}}})
    )

    def send(**event):
        return replay.answer(json.dumps(event).encode())

    terms = {"queue": "a", "preemptible": True, "requeue": True}
    for name, memory in (("x", "3G"), ("gap", "7G"), ("y", "3G")):
        send(op="acquire", requests=[{"name": name, "memory": memory, **terms}])
    send(op="release", name="gap")
    assert send(op="queues")["queues"][0]["borrowed"] == 0.6
    assert "at most 1h" in send(op="update", name="x", time_limit="2h", at=50)["error"]
    assert send(op="update", name="x", priority=7, at=10)["grants"][0]["priority"] == 7
    planned = send(op="defrag", dry_run=True)
    assert (len(planned["moves"]), len(planned["freed"]), planned["grants"]) == (1, 1, [])
    assert [(grant["state"], grant["preemptions"]) for grant in send(op="defrag")["grants"]] == [("active", 1)]
    assert send(op="defrag")["moves"] == []


def test_capacity_counts_what_fits_and_a_bare_request_is_shown_its_place(send):
    answer = Replay(Fleet.parse(FLEET)).answer(b'{"op": "capacity", "request": {"memory": "4GiB"}}')
    assert answer["capacity"] == {"slots": 2, "hosts": {"n": 2}, "reason": None}
    assert '"requests": [{' in send(op="acquire", memory="4GiB")


def test_a_sweep_is_capped_updated_and_counted():
    replay = Replay(Fleet.parse(FLEET))

    def send(**event):
        return replay.answer(json.dumps(event).encode())

    job = {"memory": "1GiB", "wait": True, "tags": {"sweep": "grid"}, "max_running": 1}
    grants = send(op="acquire", requests=[job | {"name": name} for name in "abc"])["grants"]
    assert [grant["state"] for grant in grants] == ["active", "pending", "pending"]
    answer = send(op="update", name="grid", max_running=2)
    assert ([grant["name"] for grant in answer["grants"]], answer["sweeps"][0]["max_running"]) == (["b"], 2)
    send(op="release", name="a", exit_code=1)
    (sweep,) = send(op="sweeps")["sweeps"]
    assert (sweep["jobs"], sweep["states"], sweep["results"]) == (3, {"active": 2}, {"failed": 1})
    assert "no live sweep" in send(op="update", at=5, name="b", max_running=2)["error"]
    assert replay.engine.now == 0


def test_a_releases_exit_code_and_a_use_past_the_grant_decide_the_result():
    replay = Replay(Fleet.parse(FLEET))

    def answer(**event):
        return replay.answer(json.dumps(event).encode())

    answer(op="acquire", requests=[{"name": name, "memory": "1GiB"} for name in "abcd"])
    assert "not a member" in str(answer(op="release", name="a", member=0, exit_code=1)["error"])
    ends = [
        answer(op="release", name="a"),
        answer(op="release", name="b", exit_code=0),
        answer(op="release", name="c", exit_code=2),
        answer(op="use", name="d", memory="2GiB"),
    ]
    assert [end["grants"][0]["result"] for end in ends] == ["succeeded", "succeeded", "failed", "out_of_memory"]
