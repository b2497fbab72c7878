"""Idle replicas that are suspended when they give way, and resumed by requests."""

import pytest

from gpuslice_placer.engine.handlers import services
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.records import replace
from gpuslice_placer.engine.model.serving_config import ServingSettings
from gpuslice_placer.engine.serving.heartbeats import RunnerReport
from gpuslice_placer.views.services import service_view
from gpuslice_shared.spec.request import Request
from gpuslice_shared.spec.service import Scale
from gpuslice_sim.replay.fake_runners import FakeRunners
from gpuslice_sim.replay.fake_suspender import Copying
from tests.support.bookings import book
from tests.support.routed import RoutedBench

SCALING = {"min": 0, "suspend": True}
BURSTY = SCALING | {"max": 2, "concurrency": 1}


def make_idle(bench, name="s", uses=1, **spec):
    """Have a new service called `uses` times, ten minutes apart, and leave its replica idle."""
    bench.apply(name, **{"scaling": SCALING, "startup": 30} | spec)
    bench.report(name=name, requests=1, waiting=1)
    let_go(bench)
    bench.until(bench.engine.now + 30)
    bench.report(name=name, on={1: 0})
    for _ in range(uses - 1):
        bench.until(bench.engine.now + 600)
        bench.report(name=name, requests=1, on={1: 1})
        bench.report(name=name, on={1: 0})
    assert bench.states(bench.engine.now + 200, name) == {1: "idle"}


def let_go(bench):
    for name in list(bench.engine.state.services):
        if leaving := [number for number, state in bench.states(name=name).items() if state == "leaving"]:
            bench.report(name=name, let_go=leaving)
            bench.report(name=name)


def submit(bench, name="job", **fields):
    bench.engine.acquire([Submission(Request.parse({"name": name, "gpus": 1, **fields}), "bob")])
    bench.fleet.reconcile()
    let_go(bench)
    return bench.engine.state.find(name)


def release(bench, name="job"):
    bench.engine.lifecycle.release(bench.engine.state.find(name))
    bench.fleet.reconcile()


def suspended_by_a_job(bench=None):
    bench = bench or RoutedBench(gpus=1)
    bench.fleet.suspender.default = Copying(resume_time=3)
    make_idle(bench)
    assert submit(bench).state == "active"
    assert bench.states() == {1: "suspended"}
    return bench


def ends(bench):
    """Return a dict that gathers the message of each grant that ends from now on, by its name."""
    messages = {}
    bench.engine.lifecycle.end_observers.append(
        lambda grant: messages.update({grant.name: grant.reason and grant.reason.message})
    )
    return messages


def test_a_replica_is_suspended_only_after_its_last_request_and_frees_its_gpu_only_after_the_copy():
    bench = RoutedBench(gpus=1)
    bench.fleet.suspender.default = Copying(suspend_time=5)
    make_idle(bench)
    bench.engine.acquire([Submission(Request.parse({"name": "job"}), "bob")])
    bench.report(on={1: 1}, let_go=[1])  # A request has raced with the eviction.
    assert bench.states(bench.engine.now + 5)[1] == "leaving"
    bench.report(let_go=[1])
    assert bench.states(bench.engine.now + 4)[1] == "suspending"
    assert bench.engine.state.find("job").state == "pending"
    assert bench.states(bench.engine.now + 2)[1] == "suspended"
    assert bench.engine.state.find("job").state == "active"


def test_a_request_resumes_the_replica_which_otherwise_stays_suspended():
    bench = suspended_by_a_job()
    release(bench)
    assert bench.states(bench.engine.now + 300) == {1: "suspended"}
    view = service_view(bench.engine, bench.engine.state.services["s"])
    (replica,) = view["replicas"]
    assert (view["state"], view["endpoints"], replica["state"], len(replica["gpus"])) == ("idle", [], "suspended", 1)
    assert replica["message"] == "It was idle, and gave way to job. It resumes when its service needs it."
    bench.report(requests=1, waiting=1)
    assert bench.states() == {1: "resuming"}
    assert bench.states(bench.engine.now + 3) == {1: "busy"}


@pytest.mark.parametrize("restart", [False, True])
def test_two_services_take_turns_on_one_gpu_within_a_budget_of_one_copy(restart):
    bench = RoutedBench(gpus=1, serving={"suspend_memory": "15GiB"})
    make_idle(bench)
    make_idle(bench, "t")
    for woken, other in ("st", "ts", "st"):
        if restart:
            bench.restart_placer()
            bench.until(bench.engine.now + 15)
        bench.report(name=woken, requests=1, waiting=1)
        let_go(bench)
        assert (bench.states(name=woken), bench.states(name=other)) == ({1: "busy"}, {1: "suspended"})
        bench.report(name=woken, on={1: 0})
        bench.until(bench.engine.now + 130)


@pytest.mark.parametrize(("woken", "other"), ["st", "ts"])
def test_a_replica_resumes_if_the_work_on_its_gpu_falls_idle_at_the_moment_of_the_request(woken, other):
    bench = RoutedBench(gpus=1)
    make_idle(bench, woken)
    make_idle(bench, other)
    bench.report(name=other, requests=1, on={1: 1})
    bench.report(name=other, on={1: 0})
    bench.until(bench.engine.now + 5)
    assert bench.states(name=other) == {1: "busy"}
    bench.engine.advance(bench.engine.now + 2)
    bench.report(name=woken, requests=1, waiting=1)
    let_go(bench)
    assert (bench.states(name=woken), bench.states(name=other)) == ({1: "busy"}, {1: "suspended"})


def test_a_new_replica_starts_elsewhere_while_the_suspended_ones_gpu_is_busy():
    bench = RoutedBench(gpus=2)
    submit(bench, "first")
    suspended_by_a_job(bench)
    release(bench, "first")
    bench.report(requests=1, waiting=1)
    assert bench.states() == {1: "suspended", 2: "loading"}


def test_without_any_room_the_suspended_replica_gets_its_gpu_before_a_new_one():
    bench = suspended_by_a_job()
    bench.report(requests=1, waiting=1)
    assert bench.states(bench.engine.now + 20) == {1: "suspended", 2: "pending"}
    release(bench)
    assert bench.states() == {1: "resuming"}


def test_a_replica_leaves_the_line_when_its_requests_have_given_up():
    bench = suspended_by_a_job()
    bench.report(requests=1, waiting=1)
    bench.report()
    bench.until(bench.engine.now + 70)
    release(bench)
    assert bench.states() == {1: "suspended"}
    assert bench.engine.state.find("s.1").gives_way


@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"serving": {"suspend_memory": "15GiB"}}, "serving.suspend_memory, 15 GiB on n, had no room for its copy"),
        ({"serving": {"suspend_memory": "1TiB"}, "host": {"memory": "15GiB"}}, "n had too little free memory"),
    ],
)
@pytest.mark.parametrize("popular", ["s", "t"])
def test_the_replica_that_is_least_likely_to_be_needed_is_ended(config, why, popular):
    bench = RoutedBench(gpus=1, **config)
    ended = ends(bench)
    for name in "st":
        make_idle(bench, name, uses=2 if name == popular else 1)
    submit(bench)
    let_go(bench)  # It may have had to wait for the other's memory.
    assert bench.engine.state.find("job").state == "active"
    assert bench.states(name=popular) == {1: "suspended"}
    if popular == "s":
        assert why in ended["t.1"]
    else:
        assert ended == {"s.1": "It was suspended, and was retired since its host memory was wanted for t.1."}


@pytest.mark.parametrize("wanted", [{"host_memory": "505GiB"}, {"cpus": 8}])
@pytest.mark.parametrize("is_suspended", [False, True])
def test_work_that_wants_the_hosts_memory_or_cpus_gets_them(wanted, is_suspended):
    bench = RoutedBench(gpus=1, host={"cpus": 8})
    make_idle(bench, replica={"cpus": 1})
    if is_suspended:
        submit(bench, "small")
        release(bench, "small")
        assert bench.states() == {1: "suspended"}
    assert submit(bench, **wanted).state == "active"
    assert bench.states() == {}


def test_a_lowered_budget_applies_at_once():
    bench = suspended_by_a_job()
    bench.engine.reconfigure(bench.engine.config.model_copy(update={"serving": ServingSettings(suspend_memory="1GiB")}))
    bench.fleet.reconcile()
    assert bench.states() == {}


def test_a_replica_that_the_driver_will_not_suspend_is_ended():
    bench = RoutedBench(gpus=1)
    bench.fleet.suspender.default = Copying(suspend_fails=True)
    ended = ends(bench)
    make_idle(bench)
    assert submit(bench).state == "active"
    assert ended == {"s.1": "It was idle, and gave way to job. It could not be suspended (the driver refused)."}


def test_a_replica_that_does_not_resume_in_time_is_replaced():
    bench = RoutedBench(gpus=1)
    bench.fleet.suspender.default = Copying(resume_time=1000)
    make_idle(bench, ready_timeout="40s")
    submit(bench)
    release(bench)
    bench.report(requests=1, waiting=1)
    assert bench.states(bench.engine.now + 39) == {1: "resuming"}
    assert bench.states(bench.engine.now + 2) == {2: "loading"}


def test_a_service_runs_where_no_host_offers_suspension():
    bench = RoutedBench(gpus=1, host={"driver": "535"})
    ended = ends(bench)
    make_idle(bench)
    assert submit(bench).state == "active"
    assert "n does not offer suspension" in ended["s.1"]


def drain(bench):
    record = bench.engine.state.hosts["n"].record
    bench.engine.state.put_host("n", replace(record, cordoned=True, draining=True))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda bench: bench.apply(scaling=SCALING, env={"A": "1"}), "it is of another revision"),
        (lambda bench: bench.apply(scaling={"min": 0}), "scaling.suspend is off"),
        (lambda bench: services.delete(bench.engine, "s"), "its service is being deleted"),
        (lambda bench: services.scale(bench.engine, "s", Scale(replicas=0)), "the count was set by hand"),
        (drain, "host n is being drained"),
    ],
)
def test_a_suspended_replica_of_no_further_use_is_retired_without_a_replacement(change, why):
    bench = suspended_by_a_job()
    ended = ends(bench)
    change(bench)
    bench.fleet.reconcile()
    assert ended == {"s.1": f"It was suspended, and was retired since {why}."}
    assert bench.states() == {}


@pytest.mark.parametrize("state", ["failed", "waiting", None])
def test_a_suspended_replica_whose_command_or_runner_has_gone_is_retired(monkeypatch, state):
    bench = suspended_by_a_job()
    monkeypatch.setattr(FakeRunners, "report", lambda _: False)
    bench.engine.controller.runners.timeout = 10
    slot_id = bench.engine.state.find("s.1").slots[0].id
    services.apply_heartbeat(bench.engine, "s", "ann", "n", {slot_id: RunnerReport(state or "suspended")})
    assert bench.states(bench.engine.now + (1 if state else 120)) == {}
    assert bench.engine.controller.runtime("s").failures == 0


@pytest.mark.parametrize(("maintenance", "states"), [(True, {}), (False, {1: "suspended"})])
def test_a_suspended_replica_leaves_before_maintenance_but_stays_through_a_booking(maintenance, states):
    bench = suspended_by_a_job()
    release(bench)
    bench.state = bench.engine.state
    book(
        bench,
        "b",
        start="20m",
        **({"maintenance": True, "hosts": ["n"]} if maintenance else {"gpus": 1, "user": "bob"}),
    )
    assert bench.states(bench.engine.now + 1200) == states


@pytest.mark.parametrize(
    ("scaling", "seconds"), [({}, 60), ({"suspend": True}, 6), ({"suspend": True, "idle_after": "1m"}, 60)]
)
def test_a_replica_that_can_be_resumed_becomes_idle_sooner_by_default(scaling, seconds):
    bench = RoutedBench(gpus=1)
    make_idle(bench, scaling={"min": 0} | scaling)
    bench.restart_placer()
    bench.until(bench.engine.now + 15)
    bench.report(requests=1, on={1: 1})
    bench.report(on={1: 0})
    last_use = bench.engine.now
    assert bench.states(last_use + seconds - 1) == {1: "busy"}
    assert bench.states(last_use + seconds + 1) == {1: "idle"}


@pytest.mark.parametrize(("host", "states"), [({}, {1: "busy", 2: "loading"}), ({"driver": "535"}, {1: "busy"})])
def test_a_short_line_counts_at_once_only_where_replicas_can_be_suspended(host, states):
    bench = RoutedBench(gpus=2, host=host)
    make_idle(bench, scaling=BURSTY)
    bench.report(requests=2, waiting=1, on={1: 1})
    assert bench.states(bench.engine.now + 1) == states


def suspended_on_both_gpus():
    """Return a bench whose service has a suspended replica on each of two GPUs, which the jobs a and b hold."""
    bench = RoutedBench(gpus=2)
    bench.apply(scaling=BURSTY, startup=30)
    bench.report(requests=2, waiting=2)
    bench.until(bench.engine.now + 30)
    bench.report(on={1: 0, 2: 0})
    bench.until(bench.engine.now + 200)
    for name in "ab":
        assert submit(bench, name).state == "active"
    assert bench.states() == {1: "suspended", 2: "suspended"}
    return bench


@pytest.mark.parametrize("free", [1, 2])
def test_the_replica_whose_gpu_is_free_resumes_before_one_that_would_displace_another(free):
    bench = suspended_on_both_gpus()
    release(bench, holder(bench, 3 - free))
    make_idle(bench, "t")
    release(bench, holder(bench, free))
    bench.report(requests=1, waiting=1)
    assert (bench.states(), bench.states(name="t")) == ({free: "busy", 3 - free: "suspended"}, {1: "idle"})


def holder(bench, number):
    """Return the name of the job that has the GPU of a suspended replica."""
    state = bench.engine.state
    (device,) = state.find(f"s.{number}").slots[0].own_devices
    return next(name for name in "ab" if (job := state.find(name)) and job.slots[0].devices[0].gpu == device.gpu)


def test_a_request_that_comes_during_the_copy_out_resumes_the_replica_after_it():
    bench = RoutedBench(gpus=1)
    bench.fleet.suspender.default = Copying(suspend_time=5)
    make_idle(bench)
    submit(bench)
    release(bench)
    bench.report(requests=1, waiting=1)
    assert bench.states(bench.engine.now + 6) == {1: "busy"}
