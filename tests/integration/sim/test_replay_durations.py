"""Requests in a replay that say how long their work runs, how often it saves, and how long it will wait."""

import json

import pytest

from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay.replay import Replay
from tests.support.offline import node

VICTIM = {"name": "a", "duration": "100s", "preemptible": True, "requeue": True, "priority": 1}


def runs_of(*events, until=1000):
    runs = []
    replay = Replay(Fleet.parse({"hosts": [node(1)]}), runs)
    for event in (*events, {"op": "tick", "at": until}):
        assert "error" not in replay.answer(json.dumps(event).encode())
    return [(run.name, run.started_at, run.ended_at, run.outcome) for run in runs]


def acquire(at, **request):
    return {"op": "acquire", "at": at, "requests": [{"wait": True} | request]}


def test_a_duration_counts_from_the_start_and_yields_to_the_time_limit():
    assert runs_of(
        acquire(0, name="a", duration="100s"),
        acquire(10, name="b", duration="50s", after="a"),
        acquire(20, name="c", duration="1h", time_limit="30s", after="b"),
    ) == [("a", 0, 100, "released"), ("b", 100, 150, "released"), ("c", 150, 180, "expired")]


@pytest.mark.parametrize(
    ("fields", "events", "end"),
    [({}, [], 180), ({"checkpoint_every": "30s"}, [], 120), ({}, [{"op": "checkpointed", "at": 45, "name": "a"}], 135)],
)
def test_a_preemption_loses_the_work_since_the_last_checkpoint(fields, events, end):
    runs = runs_of(acquire(0, **VICTIM, **fields), *events, acquire(70, name="b", duration="10s"))
    assert runs == [("a", 0, 70, "preempted"), ("b", 70, 80, "released"), ("a", 80, end, "released")]


def test_a_waiter_gives_up_only_if_it_has_not_started():
    assert runs_of(
        acquire(0, name="a", duration="100s"),
        acquire(1, name="b", duration="50s", max_wait="98s"),
        acquire(2, name="c", duration="50s", max_wait="99s"),
    ) == [("a", 0, 100, "released"), ("c", 100, 150, "released")]


def test_a_repeated_request_keeps_its_work():
    request = {"name": "a", "duration": "100s"}
    assert runs_of(acquire(0, **request), acquire(50, **request)) == [("a", 0, 100, "released")]


def test_the_summary_of_events_with_real_times_begins_at_the_first():
    replay = Replay(Fleet.parse({"hosts": [node(1)]}))
    for event in (acquire(1.8e9, duration="30m"), {"op": "tick", "at": 1.8e9 + 3600}):
        replay.answer(json.dumps(event).encode())
    assert "50.00% on average over 1h" in str(replay.summary)
