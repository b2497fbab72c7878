"""Hosts whose GPU uses the host's memory book both from one pool."""

import random
from itertools import product

import pytest

from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.placement.capacity import capacity
from gpuslice_placer.views.grants import host_view
from tests.support.offline import SOFT, Bench, device, need_of, node, outcome
from tests.support.seeds import seed_count

SEEDS = range(seed_count(60))
GIB, POOL = 1024, 100
SPARK = {"name": "spark", "gpu": "DGX-Spark", "memory": f"{POOL}G"}


def free(bench):
    view = host_view(bench.state.hosts["spark"])
    return view["gpus"][0]["free_mib"] / GIB, view["free_memory_mib"] / GIB


def booked(host):
    return sum(slot.host_memory_mib + sum(each.memory_mib for each in slot.devices) for slot in host.slots.values())


def some_member(chance):
    share = {"memory": f"{chance.randint(5, 60)}G"}
    size = chance.choice([share, share, share | {"isolation": "exclusive"}, {}, {"gpus": 0}])
    return size | {"host_memory": f"{chance.choice([0, 10, 30, 55])}G"}


def least_for_a_whole_gpu(member):
    return 0 if "memory" in member else (POOL - int(member["host_memory"][:-1])) * GIB // 2


def oracle_fits(members, hosts):
    """By brute force. `hosts` gives for each its free MiB, and whether its GPU is idle, shared or taken."""

    def holds(here, free_mib, state):
        on_gpu = [member for member in here if member.get("gpus", 1)]
        whole = [member for member in on_gpu if "isolation" in member or "memory" not in member]
        if (on_gpu and state == "taken") or (whole and (state != "idle" or len(on_gpu) > 1)):
            return False
        sizes = [int(member[key][:-1]) * GIB for member in here for key in ("memory", "host_memory") if key in member]
        return sum(sizes) + sum(least_for_a_whole_gpu(member) for member in whole) <= free_mib

    return any(
        all(holds([m for m, to in zip(members, way, strict=True) if to == at], *host) for at, host in enumerate(hosts))
        for way in product(range(len(hosts)), repeat=len(members))
    )


def as_it_stands(bench):
    states = {None: "idle", "timeslice": "shared", "exclusive": "taken"}
    return [(POOL * GIB - booked(host), states[host.gpus[0].mode]) for host in bench.state.hosts.values()]


def test_the_pool_is_never_overbooked_and_what_the_oracle_fits_is_granted():
    for seed in SEEDS:
        chance = random.Random(seed)
        bench = Bench(SPARK | {"count": 2}, policy=chance.choice(["fragmentation", "best-fit", "spread"]))
        for _ in range(8):
            members = [some_member(chance) for _ in range(chance.choice([1, 1, 2, 3]))]
            need, hosts = need_of(members[0]), bench.state.hosts.values()
            assert bench.engine.solver.ranker.fitting(need).tolist() == [filters.fits(host, need) for host in hosts], (
                seed
            )
            expected = oracle_fits(members, as_it_stands(bench))
            grant = bench.acquire(roles={f"r{at}": member for at, member in enumerate(members)})
            assert (grant.state == "active") == expected, seed
            if not expected:
                assert (grant.reason.code != "unmatched") == oracle_fits(members, [(POOL * GIB, "idle")] * 2), seed
            assert all(booked(host) <= POOL * GIB for host in bench.state.hosts.values()), seed
            if bench.active() and chance.random() < 0.4:
                bench.release(chance.choice(bench.active()))


def test_the_pool_is_never_overbooked_by_batches_stops_or_backfill():
    for seed in SEEDS[::15]:
        chance, bench = random.Random(seed), Bench(SPARK | {"count": 2})
        for step in range(10):
            terms = ({"priority": chance.choice([10, 50]), "time_limit": chance.choice(["5m", "1h"])} for _ in range(3))
            bench.batch(*(some_member(chance) | each | chance.choice([SOFT, {"wait": True}]) for each in terms))
            assert all(booked(host) <= POOL * GIB for host in bench.state.hosts.values()), seed
            bench.until(400 * step)
        bench.until(10**6)
        assert not bench.state.grants, seed


@pytest.mark.parametrize("isolation", ["timeslice", "mps"])
def test_gpu_and_host_memory_count_against_each_other(isolation):
    bench, share = Bench(SPARK), {"memory": "20G", "host_memory": "15G", "isolation": isolation}
    assert capacity(bench.state.host_index, need_of(share)) == {"spark": 2}
    bench.acquire(**share)
    bench.acquire("cpu", gpus=0, host_memory="40G")
    assert (free(bench), bench.acquire(**share).state) == ((25, 25), "refused")
    bench.release("cpu")
    bench.report("spark", {0: {"outside_mib": 5 * GIB}})
    assert free(bench) == (60, 60)


def test_a_whole_gpu_gets_what_is_left_and_frameworks_are_told_so():
    bench = Bench(SPARK)
    bench.acquire(gpus=0, host_memory="30G")
    assert (device(bench.acquire("g", host_memory="20G")).memory_mib, free(bench)) == (50 * GIB, (0, 0))
    assert float(bench.view("g")["slots"][0]["env"]["GPUSLICE_MEMORY_FRACTION"]) <= 0.5


@pytest.mark.parametrize(("others", "state"), [("40G", "active"), ("41G", "refused")])
def test_a_whole_gpu_needs_half_of_what_its_own_host_memory_leaves(others, state):
    bench = Bench(SPARK)
    bench.acquire(gpus=0, host_memory=others)
    assert bench.acquire(host_memory="20G").state == state


def test_a_batch_grants_a_whole_gpu_beside_work_without_gpus():
    assert {grant.state for grant in Bench(SPARK).batch({}, {"gpus": 0, "host_memory": "30G"})} == {"active"}


def test_other_hosts_keep_two_pools():
    bench = Bench(node(1, memory="10G"))
    assert device(bench.acquire(host_memory="10G")).memory_mib == 10 * GIB


@pytest.mark.parametrize(
    ("request_", "code", "words"),
    [
        (
            {"memory": "30G", "host_memory": "20G"},
            "capacity",
            "40 GiB; GPU and host memory are one pool there, of which it needs 50 GiB); with 10 GiB of host memory it",
        ),
        ({"gpus": 0, "host_memory": "50G"}, "capacity", "40 GiB of 50 GiB, as GPU and host memory are one pool"),
        ({"memory": "60G", "host_memory": "60G"}, "unmatched", "one pool there, of which it needs 120 GiB"),
    ],
)
def test_a_refusal_names_the_pool(request_, code, words):
    bench = Bench(SPARK)
    bench.acquire(memory="60G")
    reason = bench.acquire(**request_).reason
    assert reason.code == code
    assert words in reason.message


@pytest.mark.parametrize(
    ("victim", "waiter"),
    [
        ({"gpus": 0, "host_memory": "60G"}, {"memory": "50G"}),
        ({"gpus": 0, "host_memory": "60G"}, {"memory": "50G", "isolation": "exclusive", "host_memory": "10G"}),
        ({"memory": "60G"}, {"gpus": 0, "host_memory": "50G"}),
    ],
)
def test_work_is_stopped_for_either_kind_of_memory(victim, waiter):
    bench = Bench(SPARK)
    for _ in range(6):
        bench.acquire(gpus=0, cpus=1, priority=1, **SOFT)
    bench.acquire("victim", priority=1, **victim, **SOFT)
    assert (bench.acquire(wait=True, **waiter).state, bench["victim"].state, bench.preemptions()) == (
        "active",
        "pending",
        1,
    )


@pytest.mark.parametrize("isolation", ["timeslice", "exclusive"])
def test_host_memory_does_not_take_what_is_reserved_for_a_gpu(isolation):
    bench = Bench(SPARK)
    bench.acquire(memory="50G", time_limit="1h")
    bench.acquire("big", memory="90G", isolation=isolation, wait=True)
    assert outcome(bench.acquire(gpus=0, host_memory="20G")) == "refused/reserved"
    assert bench.acquire(gpus=0, host_memory="20G", time_limit="30m").state == "active"
    assert bench.acquire(gpus=0, host_memory="10G").state == "active"
    bench.until(3601)
    assert bench["big"].state == "active"


def test_a_whole_gpu_with_a_size_fits_in_less_than_half_of_the_pool():
    bench = Bench(SPARK)
    bench.acquire(gpus=0, host_memory="55G")
    assert bench.acquire().state == "refused"
    assert bench.acquire(memory="18G", isolation="exclusive", host_memory="10G").state == "active"
