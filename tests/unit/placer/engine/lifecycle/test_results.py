"""The result of a grant, for each way in which it can end, and for each order in which the news can come."""

import pytest

from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.engine.lifecycle.results import with_exit_code, with_result
from gpuslice_placer.engine.model.records import Reason, replace
from gpuslice_shared.protocol.messages import Notice, SlotStatus
from tests.support.offline import SOFT, Bench, node

STOPPED = "The slot holds 9 MiB on GPU 0, and was granted 8 MiB, so gpuslice stopped process 7 ('python', 9 MiB)."
WARNED = "The slot holds 9 MiB on GPU 0, and was granted 8 MiB; process 7 should use less, and runs on."


class Job:
    """An active grant, whose agent says only what the test tells it to."""

    def __init__(self, **fields):
        self.bench = Bench(node(2))
        self.bench.sequence = 1000
        self.lifecycle = self.bench.engine.lifecycle
        self.id = self.bench.acquire("job", **fields).id

    @property
    def grant(self):
        return self.bench.state.grants.get(self.id) or self.bench.state.changes.grants[self.id][1]

    def report(self, state, *members, notice=None):
        slots = self.grant.slots
        statuses = [
            SlotStatus(id=slot.id, state=state, uuids=slot.uuids, **fields)
            for slot, fields in zip(slots, members or [{}] * len(slots), strict=True)
        ]
        notices = [Notice(number=1, slots=(slots[0].id,), code=notice[0], message=notice[1])] if notice else []
        self.bench.report("n", slots=tuple(statuses), notices=tuple(notices))
        return self.grant


STOPS = {
    "cancel": ("cancelled", lambda job: job.lifecycle.release(job.grant, stopped_as="cancelled")),
    "drain": ("drained", lambda job: hosts.drain(job.bench.engine, "n", force=True)),
    "preempt": ("preempted", lambda job: job.lifecycle.preempt(job.grant, "It was stopped.")),
    "time limit": ("timed_out", lambda job: job.bench.engine.advance(3601)),
    "idle": ("timed_out", lambda job: job.lifecycle.end(job.grant, "expired", Reason("idle", "It did no work."))),
    "run died": ("lost", lambda job: job.report("ready", {"deserted": True})),
    "slot failed": ("failed", lambda job: job.report("failed", {"error": "its GPU fell off the bus"})),
}


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("code", [0, 143])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_command_that_was_stopped_has_not_succeeded_whatever_its_code_and_whenever_that_comes(stop, code, is_late):
    job = Job(time_limit="1h")
    result, cause = STOPS[stop]
    cause(job)
    assert (job.grant.state, job.grant.result) == ("draining", None)
    if not is_late:
        job.lifecycle.release(job.grant, code)
    ended = with_exit_code(job.report("ended"), code)
    assert (ended.result, ended.exit_code) == (result, code)


@pytest.mark.parametrize("stop", STOPS)
def test_a_command_that_had_exited_with_0_before_the_stop_reached_its_agent_has_succeeded(stop):
    job = Job(time_limit="1h")
    STOPS[stop][1](job)
    ended = job.report("ended", {"exit_code": 0, "had_command": True})
    assert (ended.result, ended.exit_code) == ("succeeded", 0)


@pytest.mark.parametrize(("code", "result"), [(0, "succeeded"), (3, "failed")])
@pytest.mark.parametrize("through_agent", [False, True])
def test_the_exit_code_decides_for_a_command_that_ends_by_itself(code, result, through_agent):
    job = Job()
    if through_agent:
        job.report("ready", {"exit_code": code, "deserted": True})
    else:
        job.lifecycle.release(job.grant, code)
    ended = job.report("ended", {"had_command": True})
    assert (ended.state, ended.result, ended.exit_code) == ("released", result, code)


@pytest.mark.parametrize(
    ("tags", "status", "result"),
    [({}, {}, "succeeded"), ({}, {"had_command": True}, "cancelled"), ({"detached": "n"}, {}, "cancelled")],
)
def test_a_release_without_a_code_cancels_only_a_grant_in_which_something_ran(tags, status, result):
    job = Job(tags=tags)
    job.lifecycle.release(job.grant)
    assert job.report("ended", status).result == result


def test_a_released_agent_tells_of_a_command_through_its_attendance():
    job = Job()
    job.lifecycle.release(job.grant)
    job.report("ending", {"attended": True})
    assert job.report("ended").result == "cancelled"


def test_a_failure_that_is_reported_after_the_end_changes_no_result():
    job = Job()
    job.lifecycle.release(job.grant)
    ended = with_exit_code(job.report("ended"), 2)
    assert (ended.result, ended.exit_code) == ("succeeded", 2)


def test_a_member_that_has_failed_is_no_success_even_if_a_release_overtakes_its_code():
    job = Job(members=2)
    job.lifecycle.release(job.grant)
    assert job.report("ended", {"exit_code": 0}, {"exit_code": 3}).result == "cancelled"


@pytest.mark.parametrize(
    ("notice", "code", "result"),
    [
        (("overrun", STOPPED), 143, "out_of_memory"),
        (("overrun", STOPPED), 0, "out_of_memory"),
        (("out_of_memory", "The kernel killed a process."), 137, "out_of_memory"),
        (("overrun", WARNED), 1, "failed"),
        (("overrun", WARNED), 0, "succeeded"),
    ],
)
def test_a_kill_for_memory_counts_even_if_the_release_overtakes_its_notice(notice, code, result):
    job = Job()
    job.lifecycle.release(job.grant, code)
    assert job.report("ended", {"exit_code": code}, notice=notice).result == result


@pytest.mark.parametrize(("second", "result"), [(0, "succeeded"), (None, "drained"), (1, "drained")])
def test_a_stopped_gang_has_succeeded_only_if_every_member_had(second, result):
    job = Job(members=2)
    hosts.drain(job.bench.engine, "n", force=True)
    assert job.report("ended", {"exit_code": 0}, {"exit_code": second}).result == result


@pytest.mark.parametrize(("code", "result"), [(0, "preempted"), (None, "cancelled")])
def test_a_release_of_a_grant_that_was_to_be_requeued_is_no_success(code, result):
    job = Job(**SOFT)
    job.lifecycle.preempt(job.grant, "It was stopped.")
    job.lifecycle.release(job.grant, code)
    assert job.report("ended").result == result


def test_a_command_that_finished_as_it_was_preempted_is_not_run_again():
    job = Job(**SOFT)
    job.lifecycle.preempt(job.grant, "It was stopped.")
    ended = job.report("ended", {"exit_code": 0})
    assert (ended.state, ended.result) == ("released", "succeeded")


def test_a_requeued_grant_is_not_blamed_for_the_memory_of_its_earlier_run():
    job = Job(**SOFT)
    job.bench.at(1)
    job.lifecycle.preempt(job.grant, "It was stopped.")
    assert job.report("ended", notice=("overrun", STOPPED)).result is None
    job.bench.at(2)
    job.lifecycle.release(job.grant, 1)
    assert job.report("ended").result == "failed"


def test_grants_that_never_started_and_grants_whose_holder_or_host_is_gone():
    bench = Bench(node(2))
    bench.acquire("unrenewed", ttl="1m")
    bench.acquire("rebooted")
    bench.acquire("refused")
    bench.acquire("withdrawn", wait=True)
    bench.release("withdrawn")
    bench.at(61)
    hosts.lose_slots(bench.engine, bench.state.hosts["n"], "Host n restarted.")
    bench.reconcile()
    results = {name: bench[name].result for name in bench.grants}
    assert results == {"unrenewed": "lost", "rebooted": "lost", "refused": "failed", "withdrawn": "cancelled"}


@pytest.mark.parametrize(
    ("state", "reason", "code", "result"),
    [
        ("released", None, None, "succeeded"),
        ("released", None, 0, "succeeded"),
        ("released", None, 1, "failed"),
        ("released", Reason("drained", "An admin drained host n."), 0, "drained"),
        ("released", Reason("retired", "Its revision was halted."), None, "cancelled"),
        ("expired", Reason("expired", "It reached its time limit of 1h."), 0, "timed_out"),
        ("expired", Reason("expired", "It did not start in time to end by its deadline."), None, "timed_out"),
        ("expired", Reason("expired", "It was not renewed within 1m."), None, "lost"),
        ("preempted", Reason("preempted", "It was stopped."), 0, "preempted"),
    ],
)
def test_a_record_that_was_stored_without_a_result_gets_one(state, reason, code, result):
    stored = replace(Job().grant, state=state, reason=reason, exit_code=code)
    assert with_result(stored).result == result
