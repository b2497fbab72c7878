"""The use cases on a real store, with two users' work and no agent."""

import asyncio
from contextlib import asynccontextmanager

from gpuslice_placer.agent_link import AgentLink
from gpuslice_placer.api.inputs import RawRequest
from gpuslice_placer.api.sign_in import DashboardAddress
from gpuslice_placer.api.tokens import Tokens
from gpuslice_placer.api.use_cases import UseCases
from gpuslice_placer.engine.handlers import agent_reports
from gpuslice_placer.permissions import Caller, Permits
from gpuslice_placer.writer.writer import Writer
from gpuslice_sim.replay.inventory import idle_report
from tests.support.writer import HOST, StoreLocation, config_for

EVERYONE = ("admin", "scheduler", "user", "viewer")
WRITERS = ("admin", "scheduler", "user")
FOR_OTHERS = ("admin", "scheduler")
ADMINS = ("admin",)
ROOT = Caller("root", "admin", Permits(), "test")
DASHBOARD = DashboardAddress("https://gpus.example.org/", at_placers_host=False)
# No agent runs here, so a request for the whole host waits behind the grant `running`, and needs no answer from one.
WAITS = {"gpus": 2, "wait": True}


def raw(size=0, **fields):
    return RawRequest(fields.copy, size)


def service(name, user=None):
    return {"name": name, "tensor_parallel": 2, "replica": {"user": user}}


def booking(name, user, start):
    return {"name": name, "user": user, "gpus": 1, "from": start, "for": "1h"}


@asynccontextmanager
async def placer_parts(folder, location=None):
    """Yield the use cases, their writer and their link to the agents. The one host is partly taken."""
    location = location or StoreLocation(folder / "db")
    config = config_for(location, folder).model_copy(update={"local_users": Permits()})
    store = location.open()
    writer = Writer(store)
    link = AgentLink(writer, config.broker)
    writer.clock.broker_heard()
    api = UseCases(
        writer, link, Tokens(writer, config, ()), max_pending=100, config_problem=lambda: None, dashboard=DASHBOARD
    )
    commits = asyncio.create_task(writer.run())
    report = idle_report(HOST).model_copy(update={"voucher_key": "key", "uptime": 1})
    await writer.apply_durably(lambda engine: agent_reports.apply_report(engine, "n", HOST, report))
    await api.grants.acquire(ROOT, raw(name="running", wait=True, preemptible=False), timeout=0)
    for user in ("ann", "bob"):
        await api.grants.acquire(ROOT, raw(name=user, user=user, tags={"sweep": user}, **WAITS), attempt="key")
        await api.services.apply(ROOT, service(f"{user}s", user))
        await api.bookings.create(ROOT, booking(user, user, "30d"))
    try:
        yield api, writer, link
    finally:
        commits.cancel()
        await asyncio.wait([commits])
        store.close()


@asynccontextmanager
async def placer(folder, location=None):
    async with placer_parts(folder, location) as (api, _, _):
        yield api
