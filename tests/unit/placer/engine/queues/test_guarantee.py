"""The guarantee of a quota: work inside it reclaims from borrowers, whatever the fair shares say."""

import pytest

from gpuslice_placer.engine.handlers import hosts
from tests.support.offline import SOFT, Bench, node, outcome, places

OWNER = {"guest": {}, "owner": {"quota": 4}}


def stopped(bench):
    return sorted(name for name, grant in bench.grants.items() if grant.preemptions)


def take_out(bench, host, how):
    if how == "drained":
        hosts.drain(bench.engine, host, force=False)
    else:
        hosts.mark_down(bench.engine, bench.state.hosts[host])
    bench.reconcile()


@pytest.mark.parametrize("how", ["drained", "down"])
def test_a_sibling_gives_way_although_a_host_is_out(how):
    queues = {"dept": {"quota": 6}, "team": {"parent": "dept", "quota": 4}, "guest": {"parent": "dept"}}
    bench = Bench(node(2, count=5), queues=queues | {"other": {"quota": 4}})
    take_out(bench, "n-5", how)
    bench.acquire("other", queue="other", gpus=2, members=2)
    bench.many("guest", 2, queue="guest", gpus=2, **SOFT)
    assert bench.acquire(queue="team", gpus=2, wait=True).state == "active"
    assert bench.preemptions() == 1


@pytest.mark.parametrize("gpus", [0, 1])
@pytest.mark.parametrize("held", [{"cpus": 16}, {"host_memory": "64GiB"}])
def test_cpus_and_host_memory_are_reclaimed(held, gpus):
    bench = Bench(node(4, cpus=16, memory="64GiB"), queues=OWNER)
    bench.acquire("guest", queue="guest", gpus=gpus, **held, **SOFT)
    assert bench.acquire(queue="owner", cpus=4, host_memory="8GiB", wait=True).state == "active"
    bench.until(10**6)
    assert (bench["guest"].state, bench.preemptions()) == ("pending", 1)


def test_cpus_are_not_reclaimed_from_work_inside_its_quota():
    bench = Bench(node(4, cpus=16), queues={"a": {"quota": 1}, "b": {"quota": 3}})
    bench.acquire(queue="a", cpus=16, **SOFT)
    assert bench.acquire(queue="b", cpus=4, wait=True).state == "pending"
    assert not bench.preemptions()


def test_a_gang_reclaims_although_gpus_that_nobody_can_use_are_idle():
    bench = Bench(node(2, count=2), {"name": "t", "gpu": "L4", "gpus": 8}, queues=OWNER)
    bench.many("guest", 4, queue="guest", models="X", **SOFT)
    assert bench.acquire(queue="owner", models="X", gpus=2, members=2, wait=True).state == "active"


def test_a_siblings_borrowing_neither_voids_a_quota_nor_is_stopped_in_vain():
    queues = {"dept": {"quota": 2}, "team": {"parent": "dept", "quota": 2}, "sibling": {"parent": "dept"}, "guest": {}}
    bench = Bench(node(2), {"name": "t", "gpu": "L4", "gpus": 8}, queues=queues)
    bench.acquire("sibling", queue="sibling", gpus=4, models="L4", **SOFT)
    bench.acquire("guest", queue="guest", gpus=2, models="X", **SOFT)
    assert bench.acquire(queue="team", gpus=2, models="X", wait=True).state == "active"
    assert stopped(bench) == ["guest"]


def test_a_queue_over_its_quota_for_one_model_gives_way_although_within_its_total():
    queues = {"a": {"models": {"X": 1, "L4": 4}}, "b": {"quota": 1}}
    bench = Bench(node(2), {"name": "t", "gpu": "L4", "gpus": 4}, queues=queues)
    bench.many("a", 2, queue="a", models="X", **SOFT)
    take_out(bench, "t", "drained")
    assert bench.acquire(queue="b", wait=True).state == "active"
    assert len(bench.active("a")) == 1


def test_a_borrowing_gang_gives_way_although_one_of_its_hosts_is_down():
    bench = Bench(node(2, count=2), queues=OWNER)
    bench.acquire("guest", queue="guest", gpus=2, members=2, **SOFT)
    take_out(bench, "n-2", "down")
    assert places(bench.acquire(queue="owner", wait=True)) == [("n-1", 0)]
    assert bench["guest"].state == "draining"


def test_a_gang_is_not_stopped_for_a_limit_that_its_member_on_a_down_host_would_still_fill():
    queues = {"dept": {"quota": 4, "limit": 4}, "team": {"parent": "dept", "quota": 4}, "guest": {"parent": "dept"}}
    bench = Bench(node(2, count=2), node(4, "wide"), queues=queues)
    bench.acquire("guest", queue="guest", gpus=2, members=2, hosts=["n-1", "n-2"], **SOFT)
    take_out(bench, "n-2", "down")
    assert bench.acquire(queue="team", gpus=4, wait=True).state == "pending"
    assert not bench.preemptions()


def test_a_starving_borrower_reserves_nothing_against_a_quota():
    queues = {"dept": {"quota": 2}, "team": {"parent": "dept", "quota": 2}, "sibling": {"parent": "dept"}}
    queues |= {"guest": {}, "firm": {"quota": 1}}
    bench = Bench(node(2), {"name": "t", "gpu": "L4", "gpus": 8}, queues=queues)
    bench.acquire(queue="firm", models="X")
    bench.acquire(queue="sibling", gpus=4, models="L4", **SOFT)
    bench.acquire("wide", queue="guest", gpus=2, models="X", **SOFT)
    bench.until(3600)
    assert outcome(bench.acquire(queue="sibling", models="X", **SOFT)) == "pending/reserved"
    assert bench.acquire(queue="team", models="X", wait=True).state == "active"


def test_having_just_preempted_does_not_protect_a_borrower_from_a_quota():
    bench = Bench(node(1), queues={"guest": {}, "owner": {"quota": 1}})
    bench.acquire("mine", queue="owner", earliest="1h", wait=True)
    bench.acquire("low", queue="guest", priority=1, **SOFT)
    assert bench.acquire("high", queue="guest", priority=90, **SOFT).state == "active"
    bench.until(3601)
    assert bench["mine"].state == "active"


def test_two_quotas_that_cannot_both_be_met_do_not_reclaim_in_a_loop():
    bench = Bench(node(8, cpus=8, memory="8GiB"), queues={"a": {"quota": 1}, "b": {"quota": 1}})
    bench.acquire("a-small", queue="a", cpus=8, host_memory="1GiB", **SOFT)
    bench.acquire("a-large", queue="a", gpus=2, host_memory="1GiB", **SOFT)
    bench.acquire("b-large", queue="b", gpus=2, cpus=1, **SOFT)
    bench.acquire("b-small", queue="b", cpus=1, host_memory="8GiB", **SOFT)
    stops = bench.preemptions()
    bench.until(10**6)
    assert 0 < stops == bench.preemptions()


def test_a_waiter_behind_reserved_quota_is_promised_no_start_and_reserves_no_room():
    bench = Bench(node(5), queues={"q": {"quota": 5, "limit": 5}, "other": {}})
    bench.acquire("running", queue="q", gpus=4)
    bench.acquire("wide", queue="q", gpus=4, wait=True)
    bench.until(2000)
    bench.acquire("small", queue="q", wait=True)
    bench.until(9000)
    assert (outcome(bench["small"]), bench["small"].reason.starts_at) == ("pending/reserved", None)
    assert "expected" not in bench["small"].reason.message
    assert bench.acquire(queue="other", **SOFT).state == "active"


def test_no_start_is_promised_by_the_time_limit_of_work_on_a_host_that_is_down():
    bench = Bench(node(1, count=2), queues={"q": {"quota": 1}})
    (slot,) = bench.acquire(queue="q", time_limit="1h").slots
    assert bench.acquire("next", queue="q", wait=True).reason.starts_at == 3600
    take_out(bench, slot.host, "down")
    assert bench["next"].reason.starts_at is None


@pytest.mark.parametrize(("model", "expected"), [("X", "active"), ("Y", "pending/reserved")])
def test_a_request_for_any_model_passes_a_borrowers_reservation_on_the_model_of_its_quota(model, expected):
    other = {"name": "y", "gpu": {"model": "Y", "memory": "10GiB"}, "gpus": 1}
    queues = {"guest": {"priority": 1}, "firm": {"quota": 1}, "owner": {"quota": 1, "models": {model: 1}}}
    bench = Bench(node(3, "x"), other, queues=queues)
    bench.acquire("firm", queue="firm", hosts="x", time_limit="1h")
    bench.acquire("first", queue="owner", hosts="y", time_limit="1h")
    bench.acquire("wide", queue="guest", gpus=3, time_limit="1h", **SOFT)
    assert outcome(bench.acquire("second", queue="owner", **SOFT)) == expected
