"""Queues' `groups` and `users` in `gpuslice replay`."""

import json

from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay.comparison import outcome_of
from gpuslice_sim.replay.events import Event
from gpuslice_sim.replay.replay import Replay
from tests.support.offline import node

QUEUES = {"vision": {"quota": 4, "groups": "vision"}, "speech": {"quota": 4, "users": "sue"}}


def test_replay_chooses_and_refuses_queues_as_the_placer_does():
    replay = Replay(Fleet.parse({"hosts": [node(8)], "queues": QUEUES}))

    def queue(request, **keys):
        answer = replay.answer(json.dumps({"op": "acquire", "requests": [request], **keys}).encode())
        return answer.get("error") or answer["grants"][0]["queue"]

    assert queue({"user": "sue"}) == "speech"
    assert queue({"user": "ann"}) == "default"
    assert queue({"user": "ann"}, groups=["vision"]) == queue({"user": "ann", "queue": "vision"}) == "vision"
    assert "only for group vision" in queue({"user": "ann", "queue": "vision"}, groups=[], at=50)
    assert "only for user sue" in queue({"user": "ann", "queue": "speech"})
    assert "several queues" in queue({"user": "sue"}, groups="vision")
    assert replay.engine.now == 0


def test_a_comparison_keeps_the_past_work_of_someone_who_has_left_a_queue():
    event = Event.parse({"op": "acquire", "at": 1, "requests": [{"name": "old", "user": "ann", "queue": "speech"}]})
    outcome = outcome_of(Fleet.parse({"hosts": [node(8)], "queues": QUEUES}), [event], 0, 100)
    assert not outcome.errors and outcome.starts == {"old": 1}
