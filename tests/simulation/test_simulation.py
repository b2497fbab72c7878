"""Placer, agents and a faulty network in virtual time. `world` checks the invariants as each scenario runs."""

import asyncio
import re
from collections import Counter

import pytest

from tests.simulation import world
from tests.support.seeds import seed_count

SEEDS = seed_count(50)
BATCH = min(SEEDS, 200)  # Each batch must reach every rare step, so a soak of many batches needs large ones.
STEPS = {
    *(f"{when} {step}" for when in ("before", "after") for step in ("commit", "publish", "the journal")),
    *(f"{when} {step}" for when in ("before", "within", "after") for step in ("create", "destroy")),
    *("before an MPS command", "after an MPS command", "before signal"),
    *(f"{when} {call}" for when in ("before", "after") for call in ("Lock", "Checkpoint", "Restore", "Unlock")),
}


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_nothing_is_overbooked_lost_or_destroyed_and_all_converges(first):
    seen = Counter()
    for seed in range(first, first + BATCH):
        try:
            seen += world.run(seed)
        except BaseException as error:
            error.add_note(f"in seed {seed}")
            raise
    assert {f"crash {step}" for step in STEPS} | {"full disk", "preemption", "recovered"} <= seen.keys()
    assert {"truncated journal", "garbled journal", "deleted journal"} <= seen.keys()
    assert {"corrected clock", "repaired row"} <= seen.keys()
    assert {"booked growth", "growth without room", "shrunk", "enlarged"} <= seen.keys()
    assert {"start after a dependency", "refusal after a failure", "sweep at its cap"} <= seen.keys()
    assert {"retry", "cancelled with retries left"} <= seen.keys()
    assert {"clash", "moved booking", "booking that cannot be kept"} <= seen.keys()
    assert {"start in booked room", "charge for booked time"} <= seen.keys()
    assert {"suspension of cause owner", "suspension of cause preempted", "back after the storm"} <= seen.keys()
    assert {"from suspending to active", "from suspended to draining"} <= seen.keys()
    assert any(event.endswith("that breaks its process") for event in seen)  # For any one call it is too rare.
    assert seen["exit code through the agent"]
    assert seen["grant"] > 5 * BATCH


def test_a_seed_repeats_its_scenario():
    assert [world.run(seed) for seed in range(6)] == [world.run(seed) for seed in range(6)]


def fail_with_the_commit(writer, event, failure):
    raise failure


def admit_every_job(sweeps):
    for grant in list(sweeps._state.grants.values()):
        if any(hold.code == "sweep" for hold in grant.holds):
            sweeps._lifecycle.lift_hold(grant, "sweep")
    return False


def retry_every_failure(retries, grant):
    return bool(grant.exit_code) and grant.name.startswith("p")


async def leave_locked(suspender, slot, *_):
    slot.suspension = None


async def skip_the_copy(*_):
    return True


def trust_the_database(engine, *_):
    while engine.timers.unverified:
        engine.timers.watch(engine.state.grants[engine.timers.unverified.pop()], engine.now)


@pytest.mark.parametrize(
    ("name", "fault", "complaint"),
    [
        ("gpuslice_agent.gpu.gpu.Gpu.claim_from", lambda *_: None, "instance|granted card|under a grant|signalled"),
        ("gpuslice_agent.slots.manager.end_processes", lambda *_: asyncio.sleep(0), "processes ran|busy"),
        ("gpuslice_agent.slots.take_up.JournalRebuilder._take_up_instance", lambda *_: None, "Timeout"),
        ("gpuslice_placer.engine.handlers.recovery.verify", trust_the_database, "time limit|signalled"),
        ("gpuslice_placer.writer.writer.Writer._answer_without_commit", fail_with_the_commit, "on a full disk"),
        ("gpuslice_placer.engine.model.dependencies.hold", lambda *_: None, "before its dependency"),
        ("gpuslice_placer.engine.jobs.sweeps.Sweeps.settle", admit_every_job, "passed its cap"),
        ("gpuslice_placer.engine.jobs.retries.Retries.wants_retry", retry_every_failure, "too many attempts"),
        ("gpuslice_placer.engine.bookings.allocation.ever_overlap", lambda *_: False, "one GPU at one time"),
        ("gpuslice_placer.engine.bookings.owner_messages.OwnerMessages._send", lambda *_: None, "was not told"),
    ],
)
def test_the_scenarios_find_a_planted_fault(monkeypatch, name, fault, complaint):
    monkeypatch.setattr(name, fault)
    assert re.search(complaint, first_failure(range(BATCH)))


@pytest.mark.parametrize(
    ("name", "fault", "complaint"),
    [
        ("_unlock", leave_locked, "the placer does not know|Timeout"),
        ("_empty_gpu", skip_the_copy, "freed with a process on it"),
    ],
)
def test_the_scenarios_find_a_planted_fault_in_suspension(monkeypatch, name, fault, complaint):
    monkeypatch.setattr(f"gpuslice_agent.slots.suspension.Suspender.{name}", fault)
    assert re.search(complaint, first_failure(range(0, BATCH, 3)))


def first_failure(seeds):
    with pytest.raises((AssertionError, ExceptionGroup, TimeoutError)) as caught:
        for seed in seeds:
            world.run(seed)
    return repr(caught.value)
