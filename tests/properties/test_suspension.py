"""Suspendable work under random use, with agents that answer late or refuse, checked against the oracles."""

import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from gpuslice_placer.engine.handlers import hosts, suspension, suspension_reports
from gpuslice_placer.engine.lifecycle.idling import mark_idle
from gpuslice_placer.engine.model.records import replace
from gpuslice_placer.engine.preemption.worth import earliest_worth_it, worth_it_at
from gpuslice_placer.engine.shadow.snapshot import Shadow, Snapshot
from gpuslice_shared.base.errors import Blocked
from gpuslice_shared.protocol.messages import SlotStatus
from tests.properties.placement_oracle import mib
from tests.properties.test_queues import anything, check_bounds, confirm_all, fleet, picture, tree
from tests.properties.test_shadow import submissions_of
from tests.support.offline import Bench, node, places
from tests.support.seeds import seed_count

SEEDS = range(seed_count(4))
GPU_MIB = 10240


class Scenario:
    """A fleet under random use. It keeps its own notes of what the agents have answered and the owners have asked."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.queues, self.requests = tree(chance), {}
        for queue in self.queues.values():
            queue |= {"min_runtime": chance.choice([0, 0, "50s"]), "per_user_limit": chance.choice([None, None, 3])}
        self.host_mib = 1024 * chance.choice([24, 512])
        self.specs = [node(gpus, name, memory=f"{self.host_mib}M") for name, gpus in fleet(chance).items()]
        self.bench = Bench(*self.specs, queues=self.queues, reserve_after="200s")
        self.off_gpu = set()  # The ids of the slots whose processes are in host memory.
        self.first_devices = {}  # By slot id.
        self.held_by_owner = set()  # Slot ids.
        self.clocks = {}  # By slot id and revision, the running time and the GPU time of suspended work.

    def steps(self):
        engine, chance = self.bench.engine, self.chance
        acts = [self._submit, self._release, self._wait, self._toggle_host, self._by_hand, self._idle, self._answer]
        for _ in range(80):
            chance.choices(acts, (20, 12, 10, 3, 8, 3, 40))[0]()
            engine.reconcile()
            yield self.bench

    def request(self):
        chance = self.chance
        fields = anything(chance) | {"host_memory": f"{chance.choice([0, 0, 4])}G"}
        if chance.random() < 0.6 and fields.get("isolation") != "mps":
            fields |= {"gpus": 1, "members": 1, "suspendable": True, "preemptible": chance.random() < 0.4}
        return fields | {"requeue": fields["requeue"] and fields["preemptible"]}

    def _submit(self):
        named = {f"g{len(self.requests) + at}": self.request() for at in range(self.chance.choice([1, 1, 3]))}
        self.requests |= named
        self.bench.engine.acquire(submissions_of(named))

    def _some(self, wanted=lambda grant: True):
        grants = [grant for grant in self.bench.state.grants.values() if wanted(grant)]
        return [self.chance.choice(grants)] if grants else []

    def _release(self):
        for grant in self._some():
            self.bench.engine.lifecycle.release(grant)

    def _wait(self):
        self.bench.engine.advance(self.bench.engine.now + self.chance.choice([1, 60, 300]))

    def _toggle_host(self):
        host = self.chance.choice(list(self.bench.state.hosts.values()))
        self.chance.choice([hosts.mark_up, hosts.mark_up, hosts.mark_down])(self.bench.engine, host)

    def _by_hand(self):
        for grant in self._some(lambda grant: grant.request.suspendable and grant.under_way):
            if self.chance.random() < 0.5:
                self.held_by_owner.discard(grant.slots[0].id)
                suspension.resume(self.bench.engine, grant)
                continue
            with suppress(Blocked):
                suspension.suspend(self.bench.engine, grant, grant.user)
                self.held_by_owner.add(grant.slots[0].id)

    def _idle(self):
        for grant in self._some(lambda grant: grant.request.suspendable and grant.state == "active"):
            mark_idle(self.bench.engine.lifecycle, grant, 0)

    def _answer(self):
        engine, done = self.bench.engine, {"preparing": "ready", "ending": "ended"}
        slots = [slot for host in engine.state.hosts.values() if host.up for _, slot in sorted(host.slots.items())]
        slots = [slot for slot in slots if self.chance.random() < 0.7]
        for slot in slots:
            if slot.state != "ready" or slot.phase not in ("suspending", "resuming"):
                continue
            # An agent may fail to suspend only processes that it has on the GPU.
            if slot.suspending and (slot.id in self.off_gpu or self.chance.random() < 0.8):
                self.off_gpu.add(slot.id)
            else:
                self.off_gpu.discard(slot.id)
                self.held_by_owner.discard(slot.id)
            phase = "suspended" if slot.id in self.off_gpu else "running"
            status = SlotStatus(id=slot.id, state="ready", phase=phase, revision=slot.revision)
            suspension_reports.apply_status(engine, slot, status)
        engine.lifecycle.confirm([replace(slot, state=done[slot.state]) for slot in slots if slot.state in done])

    def check_room(self):
        """Check the quotas, and that the GPUs and the hosts' memory hold what the agents really have on them."""
        check_bounds(self.bench, self.specs, self.queues, self.requests)
        used = Counter()
        for grant in self.bench.state.grants.values():
            for slot in (slot for slot in grant.slots if slot.state != "ended"):
                devices = self.first_devices.setdefault(slot.id, slot.devices)
                assert slot.devices == devices or (not slot.devices and slot.id in self.off_gpu)
                has_copy = slot.id in self.off_gpu or slot.phase != "running"
                used[slot.host] += mib({"memory": self.requests[grant.name]["host_memory"]})
                used[slot.host] += has_copy * sum(device.memory_mib for device in devices)
                if slot.id in self.held_by_owner and grant.under_way:
                    assert grant.phase in ("suspending", "suspended")
        assert all(each <= self.host_mib for each in used.values())

    def check_clocks(self):
        """Check that no time limit and no charge has run for work that was off its GPU at the last check too."""
        engine, last, self.clocks = self.bench.engine, self.clocks, {}
        for grant in self.bench.state.grants.values():
            key = grant.slots and (grant.slots[0].id, grant.slots[0].revision)
            assert grant.outcome != "expired" or key not in last
            if grant.phase == "suspended":
                self.clocks[key] = grant.time_run(engine.now), engine.lifecycle.gpu_seconds(grant, grant.slots)
                assert self.clocks[key] == pytest.approx(last.get(key, self.clocks[key]))


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_overbooked_the_fleet_settles_and_all_suspended_work_comes_back(seed):
    scenario = Scenario(seed)
    for _ in scenario.steps():
        scenario.check_room()
        scenario.check_clocks()

    bench = scenario.bench
    confirm_all(bench)
    before = picture(bench)
    assert not bench.state.nominations
    assert all(bench[grant.name].reason for grant in bench.state.grants.values() if grant.state == "suspended")
    bench.state.freed_hosts |= bench.state.hosts.keys()  # Every waiter is tried afresh.
    bench.reconcile()
    assert picture(bench) == before

    for grant in list(bench.state.grants.values()):
        if grant.state == "suspended":
            suspension.resume(bench.engine, grant)
        else:
            bench.engine.lifecycle.release(grant)
    bench.reconcile()
    while bench.active():
        bench.release(bench.active()[0])
    assert not bench.state.grants


def test_the_bound_that_skips_searches_is_never_later_than_the_rule_of_worth():
    compared = 0
    for bench in (bench for seed in SEEDS for bench in Scenario(seed).steps()):
        scheduler, now = bench.engine.scheduler, bench.engine.now
        candidates = scheduler.preemptor.candidates
        candidates.sync()
        candidates.check_suspensions(now)
        rows = np.flatnonzero(candidates.alive)
        for entry in scheduler.pending.marked(scheduler.pending.suspended & ~scheduler.pending.nominated):
            since, charge = (np.full(len(rows), each) for each in (entry.grant.waits_since, entry.requested[0]))
            for row, bound in zip(rows, earliest_worth_it(candidates, rows, since, charge, now), strict=True):
                victim = candidates.entries[row]
                copy_s = {victim.grant.id: candidates.copy_s[row]} if candidates.can_suspend[row] else {}
                assert bound <= worth_it_at(entry, [victim], copy_s, now)
                compared += 1
    assert compared


@pytest.mark.parametrize("seed", range(seed_count(1)))
def test_a_shadow_engine_answers_as_the_live_one(seed):
    scenario, shadow = Scenario(seed), None
    for bench in scenario.steps():
        shadow = shadow or Shadow(bench.engine, "fragmentation")
        asked = submissions_of({"new": scenario.request()})
        (theirs,) = shadow.load(Snapshot(bench.engine)).acquire(asked, dry_run=True)
        (ours,) = bench.engine.acquire(asked, dry_run=True)
        bench.engine.reconcile()
        assert (places(theirs), theirs.state == "refused") == (places(ours), ours.state == "refused")


@pytest.mark.parametrize("seed", SEEDS)
def test_newer_work_of_the_same_rank_never_takes_the_room_that_suspended_work_needs(seed):
    chance = random.Random(seed)
    bench = Bench(node(2))
    bench.copying(suspend_time=chance.choice([0, 7]), resume_time=chance.choice([0, 7]))
    started = set()
    for number in range(60):
        size = chance.choice([{}, {"memory": "3G"}, {"memory": "6G"}])
        terms = {"priority": 90} if chance.random() < 0.3 else {"suspendable": True, "wait": True}
        waiting = [grant for grant in bench.state.grants.values() if grant.phase == "suspended"]
        if chance.random() < 0.5 and bench.active():
            bench.release(chance.choice(bench.active()))
        else:
            bench.acquire(f"g{number}", **size, **terms)
        bench.until(bench.engine.now + chance.randint(1, 20))
        newcomers = [grant for grant in bench.state.grants.values() if grant.slots and grant.id not in started]
        started |= {grant.id for grant in newcomers}
        for old in (old for old in waiting if bench[old.name].slots == old.slots):
            (needed,) = old.slots[0].suspended_devices
            for new in (new for new in newcomers if new.request.suspendable and new.number > old.number):
                (taken,) = new.slots[0].own_devices
                assert taken.gpu != needed.gpu or taken.memory_mib + needed.memory_mib <= GPU_MIB, (old.name, new.name)
