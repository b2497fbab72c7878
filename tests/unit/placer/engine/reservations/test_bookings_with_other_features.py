"""Where bookings meet reloads, graces, growing memory, defrag, retries, starving grants and curves."""

from gpuslice_placer.engine.handlers import grants
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_shared.protocol.messages import SlotStatus
from tests.support.bookings import book, held, told
from tests.support.offline import SOFT, Bench, device, node, outcome, places
from tests.support.serving import HOUR, Stage


def test_work_without_a_grace_leaves_in_time_for_its_agents_default():
    bench = Bench(node(2))
    book(bench, "psu", maintenance=True, hosts="n")
    bench.acquire("default", **SOFT)
    bench.acquire("own", grace="1m", **SOFT)
    bench.report("n", inventory=bench.state.hosts["n"].inventory.model_copy(update={"grace": 300.0, "id": "slow"}))
    bench.until(HOUR - 301)
    assert bench.active() == ["default", "own"]
    bench.until(HOUR - 300)
    assert (bench.active(), outcome(bench["default"])) == (["own"], "pending/booked")
    bench.until(HOUR - 60)
    assert bench.active() == []


def test_growth_up_to_max_memory_goes_on_in_booked_room_since_a_refusal_would_end_the_job():
    bench = Bench(node(1))
    (slot,) = bench.acquire("a", user="bob", memory="2GiB", max_memory="8GiB").slots
    book(bench, "paper", gpus=1)
    bench.until(HOUR + 60)
    status = SlotStatus(id=slot.id, state="ready", uuids=slot.uuids, held_mib=(6144,), revision=slot.revision)
    bench.report("n", slots=(status,))
    assert (device(bench["a"]).memory_mib, bench["a"].slots[0].refused_growth) == (6144, {})


def test_defrag_moves_nothing_onto_a_host_whose_maintenance_has_begun():
    bench = Bench(node(1, "x"), node(1, "y"))
    bench.acquire("firm", memory="1GiB", hosts="x")
    bench.acquire("filler", memory="8GiB", hosts="x")
    bench.acquire("soft", memory="3GiB", **SOFT)
    bench.release("filler")
    book(bench, "psu", maintenance=True, hosts="x")
    assert len(grants.defrag(bench.engine, apply=False).moves) == 1
    bench.until(HOUR)
    assert not grants.defrag(bench.engine, apply=False).moves


def test_a_retry_that_would_run_into_a_booking_waits_until_it_is_over():
    bench = Bench(node(1))
    book(bench, "paper", gpus=1)
    bench.acquire("a", user="bob", retries=1, time_limit="50m")
    bench.until(HOUR / 2)
    bench.engine.lifecycle.release(bench["a"], 1)
    bench.reconcile()
    bench.until(2 * HOUR - 1)
    assert outcome(bench["a"]) == "pending/booked"
    bench.until(2 * HOUR)
    assert (bench["a"].state, bench["a"].started_at) == ("active", 2 * HOUR)


def test_a_starving_grant_does_not_delay_a_booking_and_starts_at_its_end():
    bench = Bench(node(2))
    book(bench, "paper", start="30h", gpus=1)
    bench.acquire("large", user="bob", gpus=2, wait=True)
    bench.until(30 * HOUR)
    bench.acquire("owner", time_limit="1h", wait=True)
    assert places(bench["owner"]) == [("n", *held(bench, "paper")["n"])]
    bench.acquire("small", user="cat", time_limit="5h", wait=True)
    bench.until(31 * HOUR + 1)
    assert bench.active() == ["large"]


def test_a_curve_lacks_the_room_that_is_booked():
    stage = Stage(node(3))
    scaling = {"min": 0, "max": 9, "safe_rate": 1, "lead": 0, "curve": {"08:00": 3, "20:00": 1}}
    stage.apply(scaling=scaling, drain=0, replica={"preemptible": False})
    assert not stage.do("plan")["plan"]["shortfall"]
    book(stage, "psu", start="7h", length="3h", maintenance=True, gpus=1)
    assert stage.do("plan")["plan"]["shortfall"]


def test_a_booking_whose_queue_has_left_the_config_says_so():
    bench = Bench(node(1), queues={"lab": {"quota": 1}})
    book(bench, "course", queue="lab", gpus=1)
    config = bench.engine.config
    bench.engine.reconfigure(SchedulerConfig())
    ((user, body),) = told(bench)
    assert user == "root" and "Its queue lab is no longer in the config" in body
    bench.engine.reconfigure(config)
    bench.reconcile()
    assert bench.state.bookings["course"].problem is None
