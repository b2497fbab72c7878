"""Checkpoints and grace in the engine: what counts as lost, and what others must plan around."""

import pytest

from gpuslice_placer.engine.handlers import services
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.protocol.messages import CAN_GIVE_GRACE, SlotStatus
from gpuslice_shared.spec.service import ServiceSpec
from tests.support.history import report
from tests.support.offline import SOFT, Bench, node, outcome


def env(bench, name):
    return bench.view(name)["slots"][0]["env"]


def test_only_work_since_the_last_checkpoint_is_lost_and_a_restart_forgets_it():
    bench = Bench(node(2))
    bench.acquire("a", gpus=2, time_limit="3h", **SOFT)
    assert (env(bench, "a")["GPUSLICE_RESTARTS"], env(bench, "a")["GPUSLICE_ENDS_AT"]) == ("0", "10800")
    bench.at(3600)
    lifecycle = bench.engine.lifecycle
    lifecycle.note_saved(bench["a"], 1800)
    assert lifecycle.note_saved(bench["a"], 900).unsaved_since(3600) == 1800
    (slot,) = lifecycle.preempt(bench["a"], "").slots
    bench.report("n", slots=(SlotStatus(id=slot.id, state="ended"),))
    total = report(bench.state.changes.runs, [], 0, 3600)["total"]
    assert (total["gpu_hours"], total["lost_gpu_hours"]) == (2, 1)
    bench.reconcile()
    assert (bench["a"].checkpointed_at, bench["a"].saved_gpu_seconds) == (None, 0)
    assert (env(bench, "a")["GPUSLICE_RESTARTS"], env(bench, "a")["GPUSLICE_ENDS_AT"]) == ("1", "14400")
    assert lifecycle.note_saved(bench.acquire(wait=True), 3600).checkpointed_at is None


def test_a_members_checkpoint_counts_for_its_gang_by_its_age_and_only_once():
    bench = Bench(node(2))
    slot = bench.acquire("a", members=2).slots[1]
    assert "GPUSLICE_ENDS_AT" not in env(bench, "a")

    def report(now, host_time, stamp):
        bench.at(now)
        status = SlotStatus(id=slot.id, state="ready", uuids=slot.uuids, checkpointed_at=stamp)
        bench.report("n", time=host_time, slots=(status,))
        return bench["a"].checkpointed_at

    assert report(100, host_time=5000, stamp=4990) == 90
    assert report(200, host_time=5000, stamp=4990) == 90  # The host's clock was set back.
    assert report(300, host_time=5100, stamp=9999) == 300


def test_a_grace_is_bounded_by_the_queue_and_its_ancestors():
    queues = {"long": {"quota": 4, "max_grace": "10m"}, "child": {"parent": "long", "quota": 4, "max_grace": "1h"}}
    bench = Bench(node(8), queues=queues | {"default": {"quota": 2}, "none": {"quota": 1, "max_grace": 0}})
    asked = [("default", "2m"), ("default", "121s"), ("child", "10m"), ("child", "11m")]
    grants = [bench.acquire(queue=queue, grace=grace, wait=True) for queue, grace in asked]
    assert [outcome(grant) for grant in grants] == ["active", "refused/quota"] * 2
    assert grants[1].reason.message == "Queue default allows a grace of at most 2m, which is its max_grace."
    assert bench.acquire(queue="none").request.grace == 0
    spec = ServiceSpec.parse({"name": "s", "command": ["serve"], "replica": {"memory": "1GiB", "grace": "3m"}})
    with pytest.raises(BadInput, match=r"replica\.grace: queue default allows"):
        services.check_apply(bench.engine, spec, "ann")


def test_reservations_and_backfill_count_a_grace_after_the_time_limit():
    bench = Bench(node(4))
    bench.acquire("a", gpus=2, time_limit="1h", grace="1m")
    assert bench.acquire("wide", gpus=4, wait=True).reason.starts_at == 3660
    late = bench.acquire("late", time_limit="1h", grace="2m", wait=True)
    assert late.reason.message.endswith("with a time limit of 59m it would start now.")
    assert outcome(bench.acquire(time_limit="59m", grace="2m", wait=True)) == "active"
    assert outcome(bench.acquire(time_limit="1h", wait=True)) == "active"
    bench.until(3600)
    assert bench["a"].state == "expired"


def test_an_expected_start_allows_for_the_grace_of_work_that_drains():
    bench = Bench(node(1))
    bench.acquire("a", grace="2m")
    bench.at(100)
    bench.engine.lifecycle.end(bench["a"], "released")
    bench.submit("next", wait=True)
    assert bench["next"].reason.starts_at == 220


@pytest.mark.parametrize(("capabilities", "codes"), [((), ["grace"]), ((CAN_GIVE_GRACE,), [])])
def test_a_user_is_told_if_the_agent_is_too_old_for_a_grace(capabilities, codes):
    bench = Bench(node(2))
    inventory = bench.state.hosts["n"].inventory.model_copy(update={"id": "other", "capabilities": capabilities})
    slots = bench.submit("a", members=2, grace="1m").slots
    statuses = tuple(SlotStatus(id=slot.id, state="ready", uuids=(slot.devices[0].gpu,)) for slot in slots)
    bench.report("n", inventory=inventory, slots=statuses)
    assert (bench["a"].state, [notice.code for notice in bench["a"].notices]) == ("active", codes)
