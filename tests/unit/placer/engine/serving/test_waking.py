"""A service that is woken from zero serves before it falls back."""

import pytest

from gpuslice_placer.engine.serving.autoscaler import Autoscaler
from tests.support.offline import node
from tests.support.serving import Stage

SCALING = {"min": 0, "max": 2, "safe_rate": 10, "stale_after": "24h"}


def wake(stage, startup="8m", rate=1):
    """Give the service load from 0 s to 15 s."""
    stage.apply(command="serve", startup=startup, scaling=SCALING)
    stage.scale(rate=rate)
    stage.scale(at=15, rate=0)
    return stage


@pytest.mark.parametrize(("startup", "rate"), [(480, 1), (310, 1), (890, 1), (480, 20)])
def test_one_replica_loads_and_then_serves_for_a_window(startup, rate):
    stage = wake(Stage(node(2)), f"{startup}s", rate)
    assert [stage.show(startup + later)["ready"] for later in (-1, 0, 299, 300)] == [0, 1, 1, 0]


def test_the_service_says_why_the_replica_is_kept():
    stage = wake(Stage(node(1)))
    assert "none is ready yet" in stage.show(400)["scaling_reason"]
    assert "kept to serve" in stage.show(500)["scaling_reason"]


def test_it_waits_for_room_but_only_for_ready_timeout():
    freed, full = Stage(node(1)), Stage(node(1))
    for stage in (freed, full):
        stage.acquire("job")
        wake(stage)
    freed.do("release", at=800, name="job")
    assert freed.show(800 + 480)["ready"] == 1
    assert [full.show(at)["wanted"] for at in (914, 915)] == [1, 0]


def test_a_replica_that_never_loads_is_not_tried_again_without_load():
    stage = wake(Stage(node(1)), "1h")
    assert [stage.show(at)["wanted"] for at in (899, 900, 5000)] == [1, 0, 0]
    assert stage.replay.summary.services["s"].starts == 1


def test_a_replica_that_is_lost_within_the_window_is_replaced_and_waited_for():
    stage = wake(Stage(node(1)))
    stage.do("release", at=100, name="s.1")
    assert stage.show(590)["ready"] == 1


def test_replacements_do_not_keep_an_idle_service_up():
    stage = wake(Stage(node(2), queues={"default": {"quota": 2, "max_time_limit": "2m"}}), "10s")
    assert stage.show(315)["wanted"] == 0


def test_a_new_placer_keeps_the_replica_too():
    stage = wake(Stage(node(1)), "14m")
    stage.engine.controller.runtime("s").autoscaler = Autoscaler()
    stage.state.mark_service_dirty("s")
    stage.show(20)
    stage.scale(at=30, rate=0)
    assert stage.show(850)["ready"] == 1


@pytest.mark.parametrize(
    "stop",
    [
        lambda stage: stage.scale(replicas=0),
        lambda stage: stage.apply(command="serve", startup="8m", scaling=SCALING | {"max": 0}),
        lambda stage: stage.do("service_delete", service="s"),
    ],
)
def test_an_operator_can_stop_it_at_once(stop):
    stage = wake(Stage(node(1)))
    stage.show(400)
    stop(stage)
    stage.show(401)
    assert not stage.state.grants
