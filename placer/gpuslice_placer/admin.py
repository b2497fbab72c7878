"""What the API does with hosts and GPUs, free of gRPC."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from gpuslice_placer.engine import hosts, pins
from gpuslice_placer.engine.grants import Engine
from gpuslice_placer.ledger import Ledger
from gpuslice_placer.link import Link
from gpuslice_placer.views import View, host_view
from gpuslice_shared.errors import BadInput, Blocked, Unavailable
from gpuslice_shared.wire import Pin


class Admin:
    def __init__(self, ledger: Ledger, link: Link) -> None:
        self._ledger, self._link = ledger, link

    async def partition(
        self, name: str, gpu_name: str, mode: str, instances: Sequence[str], slice_length: str | None
    ) -> View:
        def set_pin(engine: Engine) -> tuple[str, Pin | None, Pin | None]:
            host = hosts.host_named(engine, name)
            gpu = pins.gpu_named(host, gpu_name)
            pin = pins.plan_pin(gpu, mode, instances, slice_length)
            if pin and not host.up:
                raise Blocked(f"host {name} is down")
            pins.set_pin(engine.state, name, gpu.uuid, pin)
            return gpu.uuid, gpu.pin, pin

        uuid, before, pin = await self._ledger.ask(set_pin)
        if error := await self._outcome(name, uuid, pin):
            await self._ledger.ask(lambda engine: pins.set_pin(engine.state, name, uuid, before))
            await self._outcome(name, uuid, before)
            raise Blocked(f"{error}; the GPU is left as it was")
        return await self._view(name)

    async def _outcome(self, name: str, uuid: str, pin: Pin | None) -> str | None:
        """Wait for the agent to act on the pin. Its error, if any."""
        sent = self._link.stamp_of(name)
        while True:
            host = hosts.host_named(self._ledger.engine, name)
            gpu = pins.gpu_named(host, uuid)
            if not host.up and pin:
                raise Unavailable(f"host {name} went down; it will take the pin when it is back")
            if not host.up or gpu.pin != pin:
                return None
            obeyed = host.report.obeyed if host.report else None
            caught_up = obeyed and sent and (obeyed.term, obeyed.generation) >= (sent.term, sent.generation)
            if caught_up and gpu.status and gpu.status.pin == pin:
                return gpu.status.pin_error
            await self._next_report()

    async def manage(self, name: str, action: str, *, force: bool) -> View:
        if force and action != "drain":
            raise BadInput("force: applies only to drain")
        if action in ("cordon", "resume"):
            await self._ledger.ask(lambda engine: hosts.cordon(engine, name, action == "cordon"))
        elif action == "drain":
            await self._ledger.ask(lambda engine: hosts.drain(engine, name, force=force))
            while (host := hosts.host_named(self._ledger.engine, name)).slots and host.record.cordoned:
                await self._next_report()
            if host.slots:
                raise Blocked(f"host {name} was resumed before it was empty")
        elif action == "remove":
            view = await self._view(name)
            await self._ledger.ask(lambda engine: hosts.remove(engine, name))
            return view
        else:
            raise BadInput("action: must be cordon, drain, resume or remove")
        return await self._view(name)

    async def _view(self, name: str) -> View:
        return await self._ledger.ask(lambda engine: host_view(hosts.host_named(engine, name)))

    async def _next_report(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._link.heard.wait(), 1)
