"""The policy that ends idle grants."""

from itertools import count

from gpuslice_placer.engine.handlers import agent_reports
from gpuslice_shared.protocol.messages import DeviceUse, SlotStatus, Use
from gpuslice_sim.replay.inventory import idle_report
from tests.support.offline import node
from tests.support.serving import Stage

SEQUENCE = count(1)


def report(stage, at, **idle):
    """By host: for how long each of its slots has been idle."""
    stage.do("tick", at=at)
    for name, seconds in idle.items():
        host, use = (
            stage.state.hosts[name],
            Use(seconds=at, idle_seconds=seconds, devices=[DeviceUse(peak_mib=1, mean_mib=1)]),
        )
        slots = [SlotStatus(id=slot.id, state="ready", uuids=slot.uuids, use=use) for slot in host.slots.values()]
        said = idle_report(host.inventory).model_copy(update={"slots": slots, "sequence": next(SEQUENCE)})
        agent_reports.apply_report(stage.engine, name, host.inventory, said)
    return {name: (grant.state, len(grant.notices)) for name, grant in stage.state.names.items()}


def test_an_idle_grant_is_warned_and_then_ended_unless_its_queue_is_exempt_or_it_is_a_replica():
    queues = {
        "default": {"quota": 9},
        "kept": {"quota": 9, "release_idle_after": 0},
        "child": {"parent": "kept", "quota": 1},
    }
    stage = Stage(node(3, "a"), release_idle_after="1h", queues=queues)
    stage.acquire("idle"), stage.acquire("exempt", queue="child"), stage.apply()
    safe = {"exempt": ("active", 0), "s.1": ("active", 0)}
    assert report(stage, 2000, a=2000) == {"idle": ("active", 0), **safe}
    assert report(stage, 9000, a=9000) == {"idle": ("active", 1), **safe}  # however long, the warning comes first
    assert report(stage, 9899, a=9899) == {"idle": ("active", 1), **safe}
    assert report(stage, 9900, a=9900) == {"idle": ("draining", 1), **safe}
    assert (stage.state.names["idle"].outcome, stage.state.names["idle"].reason.code) == ("expired", "idle")


def test_the_limit_of_a_class_wins_over_that_of_the_queue():
    classes = {"experiment": {"release_idle_after": "100s"}, "kept": {"release_idle_after": "off"}, "plain": {}}
    stage = Stage(node(3, "a"), classes=classes, queues={"default": {"quota": 9, "release_idle_after": "1h"}})
    for name in ("Experiment", "kept", "plain"):
        stage.acquire(name, **{"class": name})
    assert report(stage, 80, a=80) == {"Experiment": ("active", 1), "kept": ("active", 0), "plain": ("active", 0)}
    assert report(stage, 3000, a=3000) == {"Experiment": ("draining", 1), "kept": ("active", 0), "plain": ("active", 1)}


def test_work_starts_the_count_again_and_a_gang_is_idle_only_as_a_whole():
    stage = Stage(node(1, "a"), node(1, "b"), release_idle_after="100s")
    stage.acquire("gang", members=2)
    assert report(stage, 500, a=500, b=10) == {"gang": ("active", 0)}
    assert report(stage, 570, a=570, b=80) == {"gang": ("active", 1)}
    assert report(stage, 700, b=99, a=700) == {"gang": ("active", 2)}
