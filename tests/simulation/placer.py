"""The placer's real writer, agent link and grant API, on a store in memory."""

import asyncio
from collections import defaultdict

from gpuslice_placer.agent_link import AgentLink
from gpuslice_placer.api.bookings import BookingApi
from gpuslice_placer.api.grants import GrantApi
from gpuslice_placer.api.watch import ChangeStream
from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.store.history import Namesakes
from gpuslice_placer.store.store import Loaded
from gpuslice_placer.writer.clock import WallClock
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import Unavailable
from gpuslice_shared.runtime.mqtt import BrokerConfig
from tests.simulation.loop import CURRENT, Daemon

CONFIG = SchedulerConfig.parse({})


class Store:
    """A store in memory. The placer may crash before or after a commit, and the disk may be full."""

    def __init__(self, world):
        self._world, self.term, self.hosts, self.grants, self.sweeps = world, 0, {}, {}, {}
        self.bookings, self.meters = {}, {}
        self.history = self

    def backup(self):
        other = Store(self._world)
        other.term, other.hosts, other.grants = self.term, dict(self.hosts), dict(self.grants)
        other.sweeps, other.bookings, other.meters = dict(self.sweeps), self.bookings, self.meters
        return other

    def repair(self, random):
        """Take out a host's or a live grant's row as damaged, with the grants that need it, as `db repair` does."""
        rows = [*self.hosts, *(key for key, grant in self.grants.items() if grant.live)]
        damaged = random.choice(rows) if rows else None
        self.hosts = {name: record for name, record in self.hosts.items() if name != damaged}
        self.grants = {
            key: grant
            for key, grant in self.grants.items()
            if key != damaged and not any(s.host == damaged and s.holds_resources for s in grant.slots + grant.promised)
        }
        self._world.seen["repaired row"] += bool(rows)

    def booking_meters(self):
        return self.meters

    def price_lists(self):
        return []

    def removed_users(self):
        return set()

    def next_term(self, at_least=0):
        self.term = max(self.term + 1, at_least)
        return "cluster", self.term

    def load(self):
        grants, sweeps = ([each for each in rows.values() if each.live] for rows in (self.grants, self.sweeps))
        return Loaded(self.hosts, grants, [], sweeps, list(self.bookings.values()))

    def require_lead(self):
        pass

    def recent(self, count):
        return list(self.grants.values())[-count:]

    def runs(self, since, until):
        return []

    async def find(self, name):
        """Stand in for the writer's `Reader`, whose threads would run outside virtual time."""
        await CURRENT.get().pause()
        return next((grant for grant in reversed(self.grants.values()) if name in (grant.id, grant.name)), None)

    async def namesakes(self, user, names, max_others):
        """The scenarios have only one user."""
        return [Namesakes(await self.find(name), []) for name in names]

    async def sweeps_named(self, user, name):
        await CURRENT.get().pause()
        return [sweep for sweep in reversed(self.sweeps.values()) if name in (sweep.id, sweep.name)]

    def commit(self, changes):
        CURRENT.get().step("before commit")
        if self._world.disk_is_full("placer"):
            raise Unavailable("the placer cannot use its database: disk is full")
        self.hosts = self.hosts | {name: record for name, (_, record) in changes.hosts.items()}
        self.grants |= {key: grant for key, (_, grant) in changes.grants.items()}
        self.sweeps |= {key: sweep for key, (_, sweep) in changes.sweeps.items() if sweep}
        bookings = self.bookings | {name: booking for name, (_, booking) in changes.bookings.items()}
        self.bookings = {name: booking for name, booking in bookings.items() if booking}
        self.meters = {name: meter for name, meter in (self.meters | changes.booking_meters).items() if meter}
        self._world.committed(changes)
        CURRENT.get().step("after commit")

    def amend(self, ended):
        self.grants[ended.id] = ended

    def booked(self):
        devices = defaultdict(list)
        slots = [slot for grant in self.grants.values() for slot in grant.slots if slot.state != "ended"]
        for slot in [*slots, *(slot for record in self.hosts.values() for slot in record.abandoned)]:
            for device in slot.devices:
                devices[device.gpu].append(device)
        return devices.values()


class Placer:
    """The placer's daemon, which is started again some time after each crash."""

    def __init__(self, world):
        self._world, self._random = world, world.random_for("placer")
        self.store, self.daemon, self.service = Store(world), None, None
        self._clock = None  # A corrected clock, for the next start alone.

    async def keep_running(self):
        while True:
            self.daemon = Daemon(self._world, self._random)
            self.daemon.spawn(self._serve(self.daemon), checked=True)
            await self.daemon.dead.wait()
            self.service = None
            if not self._clock:
                await asyncio.sleep(self._world.outage(self._random))

    async def _serve(self, daemon):
        self.writer = writer = Writer(self.store, "best-fit", CONFIG, self._clock or self._clock_at_boot())
        self._clock = None
        writer.reader = self.store
        self.bookings = BookingApi(writer)
        link, self.service = (
            AgentLink(writer, BrokerConfig(username="u", password="p")),
            GrantApi(writer, ChangeStream(writer), 100),
        )
        daemon.spawn(writer.run(), checked=True)
        daemon.spawn(link.run(), checked=True)
        while not link.clock_check.correction:
            writer.apply(lambda engine: hosts.mark_silent(engine, 10))
            await asyncio.sleep(1)
            link.clock_check.tick()
        self._world.seen["corrected clock"] += 1
        self._clock = writer.clock.corrected(link.clock_check.correction)
        daemon.kill()

    def _clock_at_boot(self):
        """Return the machine's clock. In some seeds it may be a day ahead of the hosts', once there is work to harm."""
        may_be_wrong = self._world.wrong_dates and self._world.jobs and self._world.stormy
        return WallClock(86_400 if may_be_wrong and self._world.random_for("dates").random() < 0.5 else 0)

    async def call_api(self, call, needs_commit=True):
        """Call the grant API as a client does: again and again, until there is an answer."""
        while True:
            if service := self.service:
                task = self.daemon.spawn(_started(call, service))
                await asyncio.wait([task])
                if not task.cancelled() and not isinstance(task.exception(), Unavailable):
                    return task.result()
                assert needs_commit or task.cancelled(), "a call that changes nothing failed on a full disk"
            await asyncio.sleep(0.7)


async def _started(call, service):
    return await call(service)
