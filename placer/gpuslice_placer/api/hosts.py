"""The use cases for hosts and GPUs."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from gpuslice_placer.agent_link import AgentLink
from gpuslice_placer.api.inputs import check_timeout
from gpuslice_placer.engine.cluster.host import Gpu
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import cordons, grants, hosts, pins, resets
from gpuslice_placer.engine.preemption.consolidation import Defrag
from gpuslice_placer.notifications.notifier import Notifier
from gpuslice_placer.permissions import Caller
from gpuslice_placer.views.grants import View, host_view, layout_view
from gpuslice_placer.views.queues import defrag_view
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import BadInput, Blocked, Unavailable
from gpuslice_shared.base.units import format_duration
from gpuslice_shared.protocol.messages import Id, Pin
from gpuslice_shared.release import CAPABILITIES, NOTIFIES_CALLER, RELEASE
from gpuslice_shared.spec.fields import InputModel

RESET_TIMEOUT_S = 120.0
_DEFRAG_TRIES = 3  # Other calls go on while moves are planned, and may take the places that they need.


class _ResetAttempt(InputModel):
    attempt: Id | None = None


class HostApi:
    """Changes hosts and their GPUs. Every change needs an admin."""

    def __init__(self, writer: Writer, link: AgentLink, notifier: Notifier | None = None) -> None:
        self._notifier = notifier
        self._writer = writer
        self._link = link

    async def partition(
        self, caller: Caller, name: str, gpu_name: str, mode: str, instances: Sequence[str], slice_length: str
    ) -> View:
        """Pin a GPU to a mode or a MIG layout, or unpin it with mode `auto`. Return once its agent has done so."""
        caller.require_admin()
        mode = mode.lower()
        length = slice_length.lower() or None
        await self._pin(caller, name, {gpu_name: lambda gpu: pins.plan_pin(gpu, mode, instances, length)})
        return await self._view(name)

    async def lay_out(
        self, caller: Caller, name: str, counts: Mapping[str, Mapping[str, int] | None], *, dry_run: bool
    ) -> list[View]:
        """Give GPUs exactly these counts of MIG instances, by profile. None turns a GPU's MIG off."""
        caller.require_admin()
        plans = {gpu_name: partial(pins.plan_counts, counts=wanted) for gpu_name, wanted in counts.items()}
        planned = await self._pin(caller, name, plans, dry_run=dry_run)
        return [layout_view(gpu, pin) for gpu, pin in planned.items()]

    async def _pin(
        self, caller: Caller, name: str, plans: Mapping[str, Callable[[Gpu], Pin | None]], *, dry_run: bool = False
    ) -> dict[Gpu, Pin | None]:
        """Plan a pin for each named GPU, set them all, and wait for the agent.

        Every pin is planned before any is set. If the agent fails on one GPU, all get their old pins back.
        """

        def set_pins(engine: Engine, chosen: Mapping[Gpu, Pin | None], action: str) -> None:
            pins.set_pins(engine.state, name, {gpu.uuid: pin for gpu, pin in chosen.items()})
            words = (f"GPU {gpu.info.index}: {_describe_pin(pin)}" for gpu, pin in chosen.items())
            self._writer.audit(caller, action, name, "; ".join(words))

        def plan(engine: Engine) -> dict[Gpu, Pin | None]:
            host = hosts.host_named(engine, name)
            gpus = [pins.gpu_named(host, gpu_name) for gpu_name in plans]
            for gpu in gpus:
                if gpu.info.allocator == "slurm":
                    raise Blocked(
                        f"GPU {gpu.info.index} of {name} is Slurm's; its layout is `mig` in its agent's config"
                    )
            planned = {gpu: planner(gpu) for gpu, planner in zip(gpus, plans.values(), strict=True)}
            if any(planned.values()) and not host.up:
                raise Blocked(f"host {name} is down")
            if not dry_run:
                set_pins(engine, planned, "partition")
            return planned

        planned = await self._writer.apply_durably(plan)
        if dry_run:
            return planned
        errors = {gpu: await self._wait_for_pin(name, gpu.uuid, pin) for gpu, pin in planned.items()}
        failed = next((gpu for gpu, error in errors.items() if error), None)
        if failed is None:
            return planned

        # Storing a host's record builds new `Gpu` objects, so those in `planned` still have their old pins.
        await self._writer.apply_durably(
            lambda engine: set_pins(engine, {gpu: gpu.pin for gpu in planned}, "partition undo")
        )
        for gpu in planned:
            await self._wait_for_pin(name, gpu.uuid, gpu.pin)
        if len(planned) == 1:
            raise Blocked(f"{errors[failed]}; the GPU is left as it was")
        raise Blocked(f"GPU {failed.info.index}: {errors[failed]}; every GPU is left as it was")

    async def _wait_for_pin(self, name: str, uuid: str, pin: Pin | None) -> str | None:
        """Wait for the agent to act on a pin, and return its error, if any."""
        sent = self._link.stamp_of(name)
        while True:
            host = hosts.host_named(self._writer.engine, name)
            gpu = pins.gpu_named(host, uuid)
            if not host.up and pin:
                raise Unavailable(f"host {name} went down; it will take the pin when it is back")
            if not host.up or gpu.pin != pin:
                return None  # A host that is down has nothing to undo, or a later call has replaced the pin.
            obeyed = host.report.obeyed if host.report else None
            caught_up = obeyed and sent and (obeyed.term, obeyed.generation) >= (sent.term, sent.generation)
            if caught_up and gpu.status and gpu.status.pin == pin:
                return gpu.status.pin_error
            await self._next_report()

    async def manage(
        self,
        caller: Caller,
        name: str,
        action: str,
        *,
        force: bool,
        by: str | None = None,
        note: str | None = None,
        gpu: str | None = None,
        timeout: float | None = None,
    ) -> View:
        """Cordon, drain, resume or remove a host.

        A drain returns once the host is empty or `timeout` has passed. One that has a time `by` returns at once.
        """
        caller.require_admin()
        check_timeout(timeout)
        action = action.lower()
        if action not in ("cordon", "drain", "resume", "remove"):
            raise BadInput("action: must be cordon, drain, resume or remove")
        change = cordons.HostChange.parse({"action": action, "force": force, "by": by, "note": note, "gpu": gpu})

        def apply(engine: Engine) -> None:
            cordons.apply_change(engine, name, change)
            self._writer.audit(caller, f"host {action}", name, str(change))

        if action == "remove":
            view = await self._view(name)
            await self._writer.apply_durably(apply)
            return view
        await self._writer.apply_durably(apply)
        if action == "drain" and not by:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._wait_until_empty(name)
        return await self._view(name)

    async def _wait_until_empty(self, name: str) -> None:
        host = hosts.host_named(self._writer.engine, name)
        while host.slots and host.record.cordoned:
            await self._next_report()
            host = hosts.host_named(self._writer.engine, name)
        if host.slots:
            raise Blocked(f"host {name} was resumed before it was empty")

    async def reset_gpu(self, caller: Caller, name: str, gpu_name: str, attempt: str | None) -> View:
        """Have a host's agent reset an empty GPU. A call that repeats an `attempt` gets that reset's outcome."""
        caller.require_admin()
        writer = self._writer
        reset_id = _ResetAttempt.parse({"attempt": attempt or None}).attempt or secrets.token_hex(8)

        def begin(engine: Engine) -> Gpu:
            host = hosts.host_named(engine, name)
            gpu = pins.gpu_named(host, gpu_name)
            if host.record.resets.get(gpu.uuid) == reset_id:
                engine.request_sync(name)  # The reset was withdrawn when the first call ended, so send it again.
            elif not resets.result_of(host, gpu.uuid, reset_id):
                resets.begin(engine.state, gpu, reset_id)
                writer.audit(caller, "host reset", name, f"GPU {gpu.info.index}")
            return gpu

        with self._link.sending_reset(name, reset_id):
            gpu = await writer.apply_durably(begin)
            error = await self._wait_for_reset(name, gpu.uuid, reset_id)
        if error:
            await writer.apply_durably(
                lambda _: writer.audit(caller, "host reset failed", name, f"GPU {gpu.info.index}: {error}")
            )
            # The error is never `Unavailable`, because clients answer that by calling again.
            raise Blocked(f"the reset of GPU {gpu.info.index} of {name} failed: {error}")
        return await self._view(name)

    async def _wait_for_reset(self, name: str, uuid: str, reset_id: str) -> str | None:
        """Wait for the agent to try a reset. Return its error, or why it gave no answer, or None on success."""
        give_up_at = time.monotonic() + RESET_TIMEOUT_S
        unknown = "the reset is withdrawn, but may have begun, so the GPU takes no work until the agent answers"
        while True:
            host = hosts.host_named(self._writer.engine, name)
            if result := resets.result_of(host, uuid, reset_id):
                return result.error
            if host.record.resets.get(uuid) != reset_id:
                return "the host restarted meanwhile"
            if not host.up:
                return f"the host went down; {unknown}"
            if time.monotonic() >= give_up_at:
                return f"its agent gave no outcome within {format_duration(RESET_TIMEOUT_S)}; {unknown}"
            await self._next_report()

    async def defrag(self, caller: Caller, *, apply: bool) -> View:
        """Return the moves that would free whole GPUs. Anyone may see them, and an admin may apply them."""
        if apply:
            caller.require_admin()

        def begin(found: Defrag, engine: Engine) -> bool:
            begun = grants.begin_defrag(engine, found)
            if begun:
                self._writer.audit(caller, "defrag", "fleet", ", ".join(entry.grant.name for entry, _ in found.moves))
            return begun

        for _ in range(_DEFRAG_TRIES):
            found = await self._writer.searcher.ask(lambda engine: grants.defrag(engine, apply=False))
            if not (apply and found.moves) or await self._writer.apply_durably(partial(begin, found)):
                return defrag_view(found)
        raise Blocked("the fleet changed each time that the moves were planned, so nothing was moved; ask again")

    async def info(self, caller: Caller) -> View:
        """Return the placer's version, term and time, who the caller is, and the hosts that it cannot understand."""
        writer = self._writer
        await writer.wait_stored_or_undone()
        facts = {"version": RELEASE, "cluster_id": writer.cluster_id, "term": writer.term, "time": time.time()}
        problems = [f"host {name} {words}" for name, words in self._link.version_problems.items()]
        capabilities = list(CAPABILITIES)
        if self._notifier and self._notifier.reaches(caller.user):
            capabilities.append(NOTIFIES_CALLER)
        return facts | {"user": caller.user, "role": caller.role, "problems": problems, "capabilities": capabilities}

    async def _view(self, name: str) -> View:
        return await self._writer.apply_durably(lambda engine: host_view(hosts.host_named(engine, name)))

    async def _next_report(self) -> None:
        """Wait for the next report from any host, or for a second, so that the caller can check its condition again."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._link.report_arrived.wait(), 1)


def _describe_pin(pin: Pin | None) -> str:
    if pin is None:
        return "auto"
    return " ".join(filter(None, [pin.mode, *(f"{s.profile}@{s.start}" for s in pin.instances), pin.slice_length]))
