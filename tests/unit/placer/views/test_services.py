"""What a service's view says of a replica that no runner has reported on."""

from tests.support.offline import node
from tests.support.serving import Stage


def test_a_runner_is_missed_only_once_it_has_had_time_to_report(monkeypatch):
    monkeypatch.setattr("gpuslice_sim.replay.fake_runners.FakeRunners.report", lambda _: False)
    stage = Stage(node(1, "a"))
    stage.apply(command=["serve"])
    [new] = stage.show(at=4)["replicas"]
    assert (new["state"], new.get("message")) == ("starting", None)
    [unheard] = stage.show(at=5)["replicas"]
    assert unheard["state"] == "silent"
    assert "No `gpuslice service run" in unheard["message"]
