"""Bookings and maintenance among random requests and faults, checked against plain rules."""

import random
from collections import Counter
from itertools import combinations, product

import pytest

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import bookings, hosts, recovery
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.records import replace
from gpuslice_placer.engine.shadow.snapshot import Shadow, Snapshot
from gpuslice_shared.base.errors import Blocked
from gpuslice_shared.spec.request import Request
from tests.properties import booking_oracle as rules
from tests.properties.placement_oracle import Oracle
from tests.properties.test_queues import anything, confirm_all, picture
from tests.support.bookings import book
from tests.support.offline import Bench, node, places
from tests.support.seeds import seed_count

SEEDS = range(seed_count(6))
LEAD = 3000
HORIZON = 20 * 3600  # Beyond this, the repeats below make no new pattern.
LENGTHS = [300, 1500, 3600]
QUOTA = 3
QUEUES = {name: {"quota": QUOTA, "max_booking": 3} for name in "abcd"}


def any_booking(chance, names):
    fields = {"start": f"{chance.choice([1, 200, 600, 2000, 5000])}s", "length": f"{chance.choice(LENGTHS)}s"}
    if chance.random() < 0.35:
        fields |= {"every": chance.choice(["1h", "2h", "3h"])} | chance.choice([{}, {"until": "7h"}])
    if chance.random() < 0.25:
        return fields | {"maintenance": True, "hosts": [chance.choice(names)]}
    fields |= chance.choice([{"user": "ann"}, {"user": "bob"}, {"queue": "a"}, {"by": "ann", "queue": "b"}])
    some_hosts = {"hosts": chance.sample(names, chance.randint(1, 2))}
    count = {"gpus": chance.choice([1, 1, 2, 3, 5])}
    return fields | chance.choice([count, count, count | some_hosts, some_hosts])


class Lab:
    """A fleet with bookings under random use, whose agents confirm late. `step` checks the invariants."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.specs = [node(chance.choice([2, 4]), f"h{number}") for number in range(chance.randint(2, 3))]
        self.bench = Bench(*self.specs, queues=QUEUES, reserve_after="200s", booking_lead=f"{LEAD}s")
        self.engine, self.state = self.bench.engine, self.bench.state
        self.inventories = {name: host.inventory for name, host in self.state.hosts.items()}
        self.requests, self.seen, self.warned, self.made = {}, Counter(), set(), 0

    def step(self):
        act = self.chance.choice([self.ask] * 5 + [self.confirm, self.book, self.wait] * 3 + [self.end, self.fail] * 2)
        self.engine.take_changes()
        act()
        self.reconcile()

    def reconcile(self):
        """Run the engine and check it. A failure that hits many bookings is mended in several events at one time."""
        self.engine.reconcile()
        while self.engine.booking_reconciler.wake_at <= self.engine.now:
            self.check(self.engine.take_changes(), is_mended=False)
            self.engine.reconcile()
        self.check(self.engine.take_changes())

    def ask(self):
        name, request = f"g{len(self.requests)}", anything(self.chance)
        request |= {"preemptible": self.chance.random() < 0.5, "grace": self.chance.choice([None, None, "60s"])}
        self.requests[name] = request
        self.engine.acquire([Submission(Request.parse(request | {"name": name}), request["user"])])

    def confirm(self):
        done = {"preparing": "ready", "ending": "ended"}
        slots = [slot for host in self.state.hosts.values() if host.up for _, slot in sorted(host.slots.items())]
        self.engine.lifecycle.confirm([replace(slot, state=done[slot.state]) for slot in slots if slot.state in done])

    def book(self):
        self.made += 1
        before, fields = dict(self.state.bookings), any_booking(self.chance, sorted(self.state.hosts))
        try:
            book(self.bench, f"b{self.made}", **fields)
        except Blocked:
            self.seen["refusal"] += 1
            assert self.state.bookings == before
        for name, old in before.items():
            assert old.problem or not self.state.bookings[name].problem, "a new booking broke an earlier one"

    def wait(self):
        """Let time pass, with each timer fired when it is due."""
        until = self.engine.now + self.chance.choice([1, 60, 300, 900])
        for due in self.bench.fleet.due_times(until):
            self.engine.advance(due)
            self.reconcile()

    def end(self):
        if self.state.bookings and self.chance.random() < 0.3:
            bookings.delete(self.engine, self.chance.choice(sorted(self.state.bookings)))
        elif self.state.names:
            self.engine.lifecycle.end(self.state.names[self.chance.choice(sorted(self.state.names))], "released")

    def fail(self):
        name, kind = self.chance.choice(sorted(self.inventories)), self.chance.randrange(8)
        host = self.state.hosts.get(name)
        if host and kind == 0:
            hosts.mark_down(self.engine, host)
        elif host and kind in (1, 2):
            hosts.cordon(self.engine, name, not host.record.cordoned)
        elif host and kind == 3 and len(self.state.hosts) > 2:
            hosts.mark_down(self.engine, host)
            hosts.remove(self.engine, name)
        else:
            self.bench.report(name, {0: {"problem": "x"}} if kind == 4 else {}, self.inventories[name])

    def windows(self, horizon=HORIZON):
        return rules.windows(self.state.bookings.values(), self.engine.now, self.engine.now + horizon)

    def matching(self, booking):
        named = [host for host in self.state.hosts.values() if host.name in (booking.hosts or self.state.hosts)]
        return {(host.name, gpu.uuid) for host in named for gpu in host.gpus}

    def in_service(self):
        up = [host for host in self.state.hosts.values() if host.up and not host.record.cordoned]
        return {(host.name, gpu.uuid) for host in up for gpu in host.gpus if not gpu.problem}

    def check(self, changes, is_mended=True):
        found, grants = self.windows(), list(self.state.grants.values())
        rules.check_rooms_are_apart(found)
        if is_mended:
            self.check_rooms(found)
        self.check_messages(changes)
        oracle = Oracle(*self.specs)
        assert oracle.legal(oracle.bookings(grants, self.requests))
        for before, grant in changes.grants.values():
            assert grant.request.preemptible or grant.outcome != "preempted"
            if grant.running and not (before and before.running):
                self.seen["start in a room"] += rules.check_start(grant, found, self.engine.now, LEAD)
                self.check_quota(grant, found)
        for (booking, occurrence, gpus), grant in product(found, grants):
            if booking.maintenance and occurrence.starts_at <= self.engine.now and grant.request.preemptible:
                assert not gpus & rules.gpus_of(slot for slot in grant.slots if slot.running)
        self.seen["move"] += any(
            old and new and old.room.usual != new.room.usual for old, new in changes.bookings.values()
        )

    def check_rooms(self, found):
        """Each room is what was booked, or else the booking says so, and no GPU that would do is to be had."""
        in_service, lacking = self.in_service(), set()
        # An occurrence that begins before the horizon may lack what is held by one that begins after it.
        holders = self.windows(HORIZON + max(LENGTHS))
        for booking, occurrence, gpus in found:
            matching = self.matching(booking)
            wanted = booking.gpus or len(matching)
            assert gpus <= matching
            assert len(gpus) <= wanted
            usable = matching if booking.maintenance else matching & in_service
            if len(gpus & usable) < wanted:
                taken = [theirs for _, other, theirs in holders if rules.at_once(occurrence, other)]
                assert usable <= set().union(*taken), f"{booking.name} lacks a GPU that nobody holds"
                lacking.add(booking.name)
            if not booking.gpus and set(booking.hosts) - self.state.hosts.keys():
                lacking.add(booking.name)
        assert lacking == {booking.name for booking, _, _ in found if booking.problem}

    def check_messages(self, changes):
        """An owner hears of a problem in the event that causes it, and not again until they have heard of its end."""
        for subject, name in sorted({(each.subject, each.body.split()[2]) for each in changes.notifications}):
            if "cannot be kept" in subject:
                assert name not in self.warned
                self.warned.add(name)
                self.seen["warning"] += 1
            elif "kept again" in subject:
                self.warned.remove(name)
        assert {name for name, booking in self.state.bookings.items() if booking.problem} <= self.warned

    def check_quota(self, grant, found):
        """Work that is not preemptible passes its quota only in its own room, where it must end with the booking."""
        now, request = self.engine.now, grant.request
        own = set()
        for booking, occurrence, gpus in found:
            ends_in_time = request.time_limit and now + request.time_limit <= occurrence.ends_at
            if rules.owns(grant, booking) and occurrence.starts_at <= now and ends_in_time:
                own |= gpus
        if not request.preemptible and not request.memory and len(rules.gpus_of(grant.slots)) > QUOTA:
            assert rules.gpus_of(grant.slots) <= own
            self.seen["start beyond the quota"] += 1

    def settle(self):
        confirm_all(self.bench)
        self.warned = {name for name, booking in self.state.bookings.items() if booking.room.told}


def used(seed, steps=70):
    lab = Lab(seed)
    for _ in range(steps):
        lab.step()
        yield lab


def test_rooms_stay_apart_and_work_keeps_out_of_their_way():
    seen = Counter()
    for seed in SEEDS:
        try:
            *_, lab = used(seed)
        except AssertionError as error:
            error.add_note(f"in seed {seed}")
            raise
        seen += lab.seen
    assert {"refusal", "move", "warning", "start in a room"} <= seen.keys()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_settled_fleet_stays_settled_and_no_owner_waits_for_room_that_is_only_lent(seed):
    for step, lab in enumerate(used(seed)):
        if step % 5 < 4:
            continue
        lab.settle()
        bench, now = lab.bench, lab.engine.now
        before = picture(bench)
        lab.state.freed_hosts |= lab.state.hosts.keys()  # Every waiter is tried afresh.
        bench.reconcile()
        assert picture(bench) == before
        for grant, (booking, occurrence, gpus) in product(bench.pending(), lab.windows()):
            request = grant.request
            is_plain = request.members == 1 and not request.cpus and not request.preemptible
            has_time = occurrence.starts_at <= now < occurrence.ends_at - (request.time_limit or 1e9) - 60
            if is_plain and has_time and rules.owns(grant, booking):
                stay = [each for each in lab.state.grants.values() if not each.request.preemptible]
                stay += [each for each in lab.state.grants.values() if rules.owns(each, booking)]
                taken = rules.gpus_of(slot for each in stay for slot in each.slots if slot.holds_resources)
                free = Counter(host for host, _ in (gpus & lab.in_service()) - taken)
                assert max(free.values(), default=0) < request.gpus, f"{grant.name} waits beside its own room"


# In seed 80, a grant that is not preemptible has the id of a dry run's, which had set a timer for maintenance.
@pytest.mark.parametrize("seed", sorted({*SEEDS[::2], 80}))
def test_a_shadow_engine_answers_as_the_live_one(seed):
    chance, shadow = random.Random(seed), None
    for lab in used(seed):
        shadow = shadow or Shadow(lab.engine, "fragmentation")
        request = anything(chance)
        asked = [Submission(Request.parse(request), request["user"])]
        (theirs,) = shadow.load(Snapshot(lab.engine)).acquire(asked)
        (ours,) = lab.engine.acquire(asked, dry_run=True)
        lab.engine.reconcile()
        assert (places(theirs), theirs.state == "refused") == (places(ours), ours.state == "refused")


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_restart_changes_no_room(seed):
    for step, lab in enumerate(used(seed)):
        if step % 10 < 9:
            continue
        old = lab.engine
        for _ in range(2):  # The live engine then reviews its rooms too, also for work that starts in the first round.
            old.advance(old.now + 60)
            old.state.version += 1
            lab.reconcile()
        new, state = Engine("1", old.now, config=old.config), old.state
        records = {name: host.record for name, host in state.hosts.items()}
        recovery.load(new, records, list(state.grants.values()), bookings=list(state.bookings.values()))
        for name, host in state.hosts.items():
            new.booking_reconciler.reconcile()
            new.state.hosts[name].observe(host.report)
            new.state.mark_host_dirty(new.state.hosts[name])
            if host.up:
                hosts.mark_up(new, new.state.hosts[name])
        new.booking_reconciler.reconcile()
        assert new.state.bookings == state.bookings
        assert not new.state.changes.notifications


@pytest.mark.parametrize("seed", range(seed_count(20)))
def test_bookings_for_one_time_are_refused_only_if_no_assignment_fits_them_all(seed):
    chance = random.Random(seed)
    sizes = {f"h{number}": chance.randint(1, 3) for number in range(4)}
    bench, accepted = Bench(*(node(gpus, name) for name, gpus in sizes.items())), []
    for number in range(10):
        names, gpus = chance.sample(sorted(sizes), chance.randint(1, 3)), chance.choice([None, 1, 1, 1, 2, 3])
        wanted = [*accepted, (set(names), gpus or sum(sizes[name] for name in names))]
        # By Hall's theorem, all fit unless some set of hosts has fewer GPUs than the bookings that are confined to it.
        fits = all(
            sum(count for allowed, count in wanted if allowed <= set(subset)) <= sum(sizes[name] for name in subset)
            for size in range(1, 5)
            for subset in combinations(sizes, size)
        )
        try:
            book(bench, f"b{number}", hosts=names, gpus=gpus)
            accepted = wanted
        except Blocked:
            assert not fits
        assert (accepted is wanted) == fits
