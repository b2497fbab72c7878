"""Restarts and rollbacks, as the controller carries them out."""

import pytest

from gpuslice_placer.engine.handlers import rollouts
from gpuslice_shared.base.errors import Blocked
from tests.support.offline import node
from tests.support.serving import Stage, revisions


def apply(stage, version, startup="10s"):
    return stage.apply(command=version, startup=startup, scaling={"min": 2})


def restart(stage):
    rollouts.restart(stage.engine, stage.state.services["s"], None)


def roll_back(stage):
    service = stage.state.services["s"]
    rollouts.roll_back(stage.engine, service, rollouts.earlier_spec(service), None)


def settle(stage):
    """Run for five minutes, in which the service must not fall short. Return what it then runs."""
    assert min(stage.readies(int(stage.engine.now) + 300)) >= 2
    service = stage.show()
    assert revisions(service) == [(service["revision"], "ready")] * 2
    return service["spec"]["command"][0]


def names(stage):
    return {each["name"] for each in stage.show()["replicas"]}


@pytest.fixture
def stage():
    stage = Stage(node(3, "a"))
    apply(stage, "one")
    stage.show(60)
    apply(stage, "two")
    assert settle(stage) == "two"
    return stage


def test_a_restart_replaces_every_replica_though_the_file_is_applied_meanwhile(stage):
    before = names(stage)
    restart(stage)
    assert apply(stage, "two")["revision"] == 3
    assert settle(stage) == "two" and not names(stage) & before


def test_a_rollback_passes_over_a_restart_and_a_second_one_undoes_it(stage):
    restart(stage)
    settle(stage)
    for expected in ("one", "two"):
        roll_back(stage)
        assert settle(stage) == expected


def test_a_rollback_calls_off_a_restart(stage):
    before = names(stage)
    restart(stage)
    stage.show(int(stage.engine.now) + 5)
    roll_back(stage)
    assert settle(stage) == "two" and names(stage) == before


def test_a_rollback_never_returns_to_a_revision_that_failed(stage):
    before = names(stage)
    apply(stage, "broken", startup="1h")
    assert stage.show(int(stage.engine.now) + 1000)["state"] == "halted"
    roll_back(stage)
    assert settle(stage) == "two" and names(stage) == before
    roll_back(stage)
    assert settle(stage) == "one"


@pytest.mark.parametrize("command", [restart, roll_back])
def test_neither_revives_a_service_that_is_being_deleted(stage, command):
    stage.do("service_delete", service="s")
    with pytest.raises(Blocked, match="being deleted"):
        command(stage)
