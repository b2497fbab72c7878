"""The agent suspends and resumes real processes on the simulated driver, whatever fails and whenever it crashes."""

import asyncio
import errno
import os
import signal

import pytest

from gpuslice_agent import journal, suspension_pass
from gpuslice_agent.journal import LoanRecord
from gpuslice_agent.slots import suspension
from gpuslice_shared.base import procs
from gpuslice_shared.protocol.messages import CAN_SUSPEND, KnownSlot, TakeUp
from gpuslice_sim import cuda
from gpuslice_sim.state import HANG, ProcessState, process_state
from testkit.waiting import eventually
from tests.support.agent import on_drivers, share

pytestmark = on_drivers(580)
UNKNOWN = 999  # A CUresult.
BIG = 60_000  # Two shares of this size do not fit on one GPU.


async def start(rig, *sizes, isolation="timeslice", **settings):
    """Start an agent that offers suspension, with the slot "a". Return a process in it for each size."""
    await rig.build(gpus=1).start(**settings)
    suspension_pass.record(rig.folder, rig.inventory.driver_version)
    mib = BIG if isolation == "timeslice" else rig.inventory.gpus[0].usable_mib
    slot = await rig.add("a", share(mib, isolation=isolation))
    return [rig.hold(slot.uuids[0], mib, slot="a") for mib in sizes]


def order(rig, *, suspended, copy_mib=BIG):
    spec = rig.slots["a"]
    changes = {"suspended": suspended, "copy_mib": copy_mib, "revision": spec.revision + 1}
    rig.slots["a"] = spec.model_copy(update=changes)
    rig.agent.apply_desired(rig.desired())


async def settled(rig):
    await eventually(lambda: rig.slot("a").phase in ("running", "suspended") or rig.slot("a").state == "failed")
    return rig.slot("a")


async def suspend(rig, **fields):
    order(rig, suspended=True, **fields)
    return await settled(rig)


async def resume(rig):
    order(rig, suspended=False)
    return await settled(rig)


def states(rig, processes):
    assert [process.poll() for process in processes] == [None] * len(processes)
    return {process_state(rig.sim.read(), process.pid) for process in processes}


def pause_at(monkeypatch, call, *, after):
    """Hold the agent just before or after that call of the driver. Return the events that say so, and let it go on."""
    reached, go_on = asyncio.Event(), asyncio.Event()
    real = suspension.call_driver

    async def call_driver(machine, name, *arguments):
        if name != call or reached.is_set():
            return await real(machine, name, *arguments)
        outcome = await real(machine, name, *arguments) if after else None
        reached.set()
        await go_on.wait()
        return outcome or await real(machine, name, *arguments)

    monkeypatch.setattr(suspension, "call_driver", call_driver)
    return reached, go_on


async def test_suspension_is_offered_only_for_the_driver_that_passed_the_selftest(rig):
    await start(rig)
    assert CAN_SUSPEND in rig.inventory.capabilities
    suspension_pass.record(rig.folder, "570.1")
    assert CAN_SUSPEND not in rig.inventory.capabilities
    assert "selftest" in (await suspend(rig)).suspension_error


async def test_the_room_is_free_only_while_suspended_and_a_resume_waits_for_it(rig):
    processes = await start(rig, 20_000, 30_000)
    order(rig, suspended=True)
    assert (rig.slot("a").phase, rig.slot("a").revision) == ("suspending", 1)
    assert (await rig.add("early", share(BIG))).state == "failed"
    assert (await settled(rig)).phase == "suspended"
    assert (states(rig, processes), rig.gpu().processes) == ({ProcessState.CHECKPOINTED}, ())

    tenant = await rig.add("b", share(BIG))
    order(rig, suspended=False)
    await eventually(lambda: "already granted" in (rig.slot("a").suspension_error or ""))
    outsider = rig.hold(tenant.uuids[0], 40_000)
    await rig.end("b")
    await eventually(lambda: "outside any slot" in (rig.slot("a").suspension_error or ""))
    assert (rig.slot("a").phase, states(rig, processes)) == ("resuming", {ProcessState.CHECKPOINTED})

    assert (await suspend(rig)).phase == "suspended"
    outsider.kill()
    outsider.wait()
    rig.want("late", share(BIG))
    status = await resume(rig)
    assert (status.phase, status.suspension_error, rig.slot("late").state) == ("running", None, "failed")
    assert states(rig, processes) == {ProcessState.RUNNING}
    assert [process.memory_mib for process in rig.gpu().processes] == [30_000, 20_000]


async def test_a_whole_gpu_returns_from_another_mode(rig):
    processes = await start(rig, 70_000, isolation="exclusive")
    assert (await suspend(rig, copy_mib=70_000)).phase == "suspended"
    assert (await rig.add("b", share(10_000, isolation="mps"))).state == "ready"
    await rig.end("b")
    assert ((await resume(rig)).phase, states(rig, processes)) == ("running", {ProcessState.RUNNING})


@pytest.mark.parametrize(
    ("step", "code", "effect", "cause"),
    [
        ("GetState", UNKNOWN, "none", "cuCheckpointProcessGetState returned"),
        ("Lock", HANG, "none", "CUDA_ERROR_NOT_READY"),
        ("Checkpoint", UNKNOWN, "none", "cuCheckpointProcessCheckpoint returned"),
        ("Checkpoint", HANG, "done", "did not finish within 2 s"),
    ],
)
async def test_a_failed_suspension_is_rolled_back_for_all_processes(rig, step, code, effect, cause):
    processes = await start(rig, 1000, 2000, suspend_timeout="2s" if code == HANG else "1m")
    rig.sim.inject_checkpoint(step, code, effect=effect, pid=processes[1].pid)
    status = await suspend(rig)
    assert (status.state, status.phase, states(rig, processes)) == ("ready", "running", {ProcessState.RUNNING})
    assert cause in status.suspension_error
    rig.sim.heal_checkpoints()
    await rig.polls()
    assert rig.slot("a") == status  # The agent does not try again by itself.


async def test_what_cannot_be_suspended_is_refused_with_the_reason(rig):
    (process,) = await start(rig, 1000)
    assert "1,000 MiB of host memory, and 999 MiB are booked" in (await suspend(rig, copy_mib=999)).suspension_error
    with rig.sim.change() as state:
        state.memory_mib = 500
    assert "500 MiB are available" in (await suspend(rig)).suspension_error
    process.send_signal(signal.SIGSTOP)
    assert "is stopped" in (await suspend(rig)).suspension_error
    rig.hold(rig.slot("a").uuids[0], 10, slot="a", kind="graphics")
    assert "graphics" in (await suspend(rig)).suspension_error
    assert states(rig, [process]) == {ProcessState.RUNNING}


@pytest.mark.parametrize(("step", "effect"), [("Checkpoint", "broken"), ("Restore", "none")])
async def test_a_process_that_cannot_come_back_fails_its_slot(rig, step, effect):
    (process,) = await start(rig, 1000)
    rig.sim.inject_checkpoint(step, UNKNOWN, effect=effect)
    status = await suspend(rig)
    if step == "Restore":
        status = await resume(rig)
    assert status.state == "failed"
    assert f"process {process.pid}" in status.error
    assert (await rig.add("b", share(BIG))).state == "failed"
    await rig.end("a")
    assert process.poll() is not None


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
async def test_an_agent_that_crashes_at_each_step_goes_on_from_there(rig, monkeypatch, after):
    processes = await start(rig, 1000)
    for call, next_order in (("Lock", True), ("Checkpoint", None), ("Restore", False), ("Unlock", None)):
        reached, _ = pause_at(monkeypatch, call, after=after)
        if call == "Restore":
            assert ((await settled(rig)).phase, states(rig, processes)) == ("suspended", {ProcessState.CHECKPOINTED})
        if next_order is not None:
            order(rig, suspended=next_order)
        await reached.wait()
        await rig.start()
        assert rig.agent.inventory.gpus[rig.gpu().uuid].claims.memory_mib == BIG
        if call in ("Lock", "Checkpoint"):  # A resume goes on even while the placer is away.
            rig.agent.apply_desired(rig.desired())
    assert ((await settled(rig)).phase, states(rig, processes)) == ("running", {ProcessState.RUNNING})


async def test_a_process_that_comes_during_or_after_a_suspension_is_suspended_too(rig, monkeypatch):
    processes = await start(rig, 1000)
    uuid = rig.slot("a").uuids[0]
    reached, go_on = pause_at(monkeypatch, "Checkpoint", after=True)
    order(rig, suspended=True)
    await reached.wait()
    processes.append(rig.hold(uuid, 2000, slot="a"))
    go_on.set()
    assert ((await settled(rig)).phase, states(rig, processes)) == ("suspended", {ProcessState.CHECKPOINTED})

    # The next one must not count against the same user's slot that now has the GPU.
    await rig.add("b", share(1000))
    tenant = rig.hold(uuid, 1000, slot="b")
    processes.append(rig.hold(uuid, 3000, slot="a"))
    await eventually(lambda: states(rig, processes) == {ProcessState.CHECKPOINTED})

    doomed = rig.process(env={"GPUSLICE_SLOT": "a"})
    rig.sim.inject_checkpoint("Checkpoint", UNKNOWN, pid=doomed.pid)
    cuda.hold(rig.sim, [uuid], 100, pid=doomed.pid)
    await eventually(lambda: doomed.poll() is not None)
    assert "while the slot was suspended" in rig.notices("a")[0][1]
    assert ((await resume(rig)).phase, states(rig, [*processes, tenant])) == ("running", {ProcessState.RUNNING})


async def test_a_suspended_slot_is_not_metered_and_ends_without_gpu_memory(rig):
    (process,) = await start(rig, 50_000)
    await eventually(lambda: rig.use("a"))
    await suspend(rig)
    use = rig.use("a")
    tenant = rig.hold((await rig.add("b", share(BIG))).uuids[0], BIG, slot="b")
    await rig.polls()
    assert (rig.use("a"), use.idle_seconds) == (use, 0)
    await rig.end("a")
    assert (process.poll(), tenant.poll()) == (-signal.SIGTERM, None)


@pytest.mark.parametrize("call", ["Lock", "Checkpoint", "Restore"])
async def test_an_agent_without_its_journal_finds_the_processes_that_it_had_locked(rig, monkeypatch, call):
    processes = await start(rig, 1000)
    rig.process(env={"GPUSLICE_SLOT": "a"})  # This one does not use CUDA.
    reached, _ = pause_at(monkeypatch, call, after=True)
    order(rig, suspended=True)
    if call == "Restore":
        await settled(rig)
        order(rig, suspended=False)
    await reached.wait()
    known = KnownSlot(spec=rig.slots["a"], was_ready=True, uuids=rig.slot("a").uuids)
    await rig.stop()
    for path in rig.folder.glob("boot-*.json"):
        path.unlink()
    await rig.start()
    take_up = TakeUp(id=rig.agent.report("").take_up_id, slots=(known,))
    rig.agent.apply_desired(rig.desired().model_copy(update={"offers_take_up": True, "take_up": take_up}))
    if call != "Restore":
        assert ((await settled(rig)).phase, states(rig, processes)) == ("suspended", {ProcessState.CHECKPOINTED})
        order(rig, suspended=False)
    assert ((await settled(rig)).phase, states(rig, processes)) == ("running", {ProcessState.RUNNING})


async def test_the_gpu_of_a_suspended_slot_is_not_reset(rig):
    await start(rig, 1000)
    await suspend(rig)
    assert "it has suspended slots" in await rig.reset("r1")
    assert (rig.card().epoch, (await resume(rig)).phase) == (0, "running")


async def test_mig_is_not_turned_on_under_a_suspended_slot(rig):
    await start(rig, 1000)
    await suspend(rig)
    assert "a suspended slot needs the GPU back" in (await rig.add("b", rig.mig("1g.10gb", 0))).error
    assert not rig.gpu().mig_enabled


async def test_the_recall_of_a_loan_ends_a_suspended_slot_and_returns_the_gpu(rig):
    await rig.build(gpus=1).start(allocator="slurm", lenders="*")
    suspension_pass.record(rig.folder, rig.inventory.driver_version)
    loans, gpu = rig.agent.slurm.loans, rig.agent.inventory.gpus[rig.card().uuid]
    loans._set([gpu], LoanRecord(job="7", user="ann", boot_id=rig.sim.read().boot_id, lender=procs.find(os.getpid())))
    process = rig.hold((await rig.add("a", share(BIG))).uuids[0], 1000, slot="a")
    assert (await suspend(rig)).phase == "suspended"
    loans.recall([gpu], "job 7 is about to end", hurry=False)
    order(rig, suspended=False)  # The placer has not heard of the recall yet.
    await eventually(lambda: rig.gpu().loan is None and rig.slot("a").state == "ended")
    assert "returns to Slurm" in rig.slot("a").recalled
    assert (process.poll(), rig.gpu().processes) == (-signal.SIGTERM, ())


async def test_an_order_whose_failure_a_full_disk_kept_from_the_journal_is_not_carried_out_later(rig, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    processes = await start(rig, 1000)
    with monkeypatch.context() as patch:
        reached, go_on = pause_at(patch, "GetState", after=True)
        order(rig, suspended=True)
        await reached.wait()
        patch.setattr(journal, "write_private", refuse)
        go_on.set()
        assert "No space left" in (await settled(rig)).suspension_error
        await rig.stop()
    reached, _ = pause_at(monkeypatch, "GetState", after=False)
    await rig.start()
    await rig.polls()
    assert not reached.is_set()
    order(rig, suspended=False)
    assert ((await settled(rig)).phase, states(rig, processes)) == ("running", {ProcessState.RUNNING})
