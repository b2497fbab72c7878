"""The part of a scenario in which an admin books GPUs and maintenance, deletes them, and cordons hosts under them.

A restored backup has forgotten bookings and messages, so there only the rooms are checked.
"""

import asyncio
from contextlib import suppress

from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.engine.model.records import BOOKED
from gpuslice_shared.base.errors import BadInput, Blocked, NotFound
from tests.properties import booking_oracle as rules

HORIZON_S = 4 * 3600


def any_booking(name, random, user):
    """Return a booking's fields. The users' jobs may run for an hour, so they fit only within a long one."""
    fields = {"name": name, "from": f"{random.randint(1, 15)}s", "for": random.choice(("3s", "10s", "2h"))}
    fields |= {"every": "3h"} if random.random() < 0.3 else {}
    host, count = {"hosts": [random.choice("ab")]}, {"gpus": random.choice((1, 1, 2, 3))}
    if random.random() < 0.25:
        return fields | host | {"maintenance": True}
    return fields | {"user": random.choice((user, user, "someone-else"))} | random.choice((count, count, host))


class Bookings:
    """Makes bookings during the storm, and checks every commit."""

    def __init__(self, world, caller):
        self._world, self._caller = world, caller
        self._acknowledged = set()  # The names of those that were created, and that nobody has tried to delete.
        self._warned = set()  # The names of those whose owner's last message said that they cannot be kept.
        self._charged_until = {}  # By name, the end of the last run of unused time.
        self._latest = 0  # The latest time that any placer has gone by.

    async def run(self):
        """Return once the storm is over, and nothing is booked or cordoned any more."""
        world, random, names = self._world, self._world.random_for("bookings"), []
        while world.stormy:
            await asyncio.sleep(random.uniform(0, 4))
            if random.random() < 0.25:
                await self._cordon(random.choice("ab"), random.random() < 0.5)
            elif self._acknowledged and random.random() < 0.3:
                await self._delete(random.choice(sorted(self._acknowledged)))
            else:
                names.append(f"b{len(names)}")
                await self._create(any_booking(names[-1], random, self._caller.user))
        for name in names:  # A restored backup may have brought deleted ones back.
            await self._delete(name)
        for name in world.hosts:
            await self._cordon(name, False)

    async def _create(self, fields):
        placer = self._world.placer
        try:
            await placer.call_api(lambda _: placer.bookings.create(self._caller, fields))
            self._acknowledged.add(fields["name"])
        except (Blocked, BadInput) as refusal:
            self._world.seen["clash"] += "clashes" in str(refusal)

    async def _delete(self, name):
        placer = self._world.placer
        self._acknowledged.discard(name)
        with suppress(NotFound):
            await placer.call_api(lambda _: placer.bookings.delete(self._caller, name))

    async def _cordon(self, name, cordoned):
        placer = self._world.placer
        with suppress(NotFound):  # The host has not joined yet, or a repair has taken its row out.
            await placer.call_api(lambda _: placer.writer.apply_durably(lambda e: hosts.cordon(e, name, cordoned)))

    def check(self, changes):
        """Check a commit, which the store has already applied."""
        world, engine = self._world, self._world.placer.writer.engine
        stored = world.placer.store.bookings
        assert all(booking.room for booking in stored.values()), "a booking was stored without a room"
        found = rules.windows(stored.values(), engine.now, engine.now + HORIZON_S)
        # A clock that is set back revives bookings whose GPUs others have taken since. They move once the hosts have
        # reported, which may be stored only after this commit.
        self._latest = max(self._latest, engine.now)
        if engine.now == self._latest:
            rules.check_rooms_are_apart(found)
        elif not engine.booking_reconciler._awaits_hosts:
            rooms = rules.windows(engine.state.bookings.values(), engine.now, engine.now + HORIZON_S)
            rules.check_rooms_are_apart(rooms)
        # A commit may hold several events, so a start may have come before a change of a booking.
        unchanged = [window for window in found if window[0].name not in changes.bookings]
        for before, grant in changes.grants.values():
            if grant.state == "preparing" and not (before and before.slots):
                lead = engine.config.booking_lead
                world.seen["start in booked room"] += rules.check_start(grant, unchanged, engine.now, lead)
        for before, booking in changes.bookings.values():
            world.seen["moved booking"] += bool(before and booking and before.room.usual != booking.room.usual)
        if not world.restores:
            assert self._acknowledged <= stored.keys(), "an acknowledged booking was lost"
            self._check_messages(changes, stored)
            self._check_charges(changes)

    def _check_messages(self, changes, stored):
        # A repeated call makes a booking anew if the first one is over by then, perhaps within one commit.
        for name, (before, booking) in changes.bookings.items():
            if before and booking and before.created_at != booking.created_at:
                self._warned.discard(name)
        for message in changes.notifications:
            if message.subject == "A booking cannot be kept":
                name = message.body.split()[2]
                assert name not in self._warned, "an owner was told twice"
                self._warned.add(name)
                self._world.seen["booking that cannot be kept"] += 1
            elif message.subject == "A booking can be kept again":
                self._warned.remove(message.body.split()[2])
        self._warned &= {name for name, booking in stored.items() if booking.room.told}
        assert {name for name, booking in stored.items() if booking.problem} <= self._warned, "an owner was not told"

    def _check_charges(self, changes):
        for run in changes.runs:
            if run.outcome == BOOKED and run.gpu_seconds:
                assert run.started_at >= self._charged_until.get(run.name, 0), "booked time was charged twice"
                self._charged_until[run.name] = run.ended_at
                self._world.seen["charge for booked time"] += 1
