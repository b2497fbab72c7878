"""The agent's end of the NVML worker. A worker that hangs or dies is replaced."""

import asyncio
import json
from contextlib import suppress
from typing import Any, Literal

from gpuslice_agent.machine import Failure, Machine
from gpuslice_shared.wire import GpuInfo, Part


class Hang(Failure):
    pass


class Facts(GpuInfo):
    named: bool  # the profiles' names are the driver's own


class SeenProcess(Part):
    pid: int
    kind: Literal["compute", "graphics"]
    memory_mib: int | None
    instance: int | None


class SeenInstance(Part):
    id: int
    memory_mib: int
    sms: int
    uuid: str | None = None
    name: str | None = None
    profile_id: int | None = None
    start: int | None = None
    size: int | None = None


class Sample(Part):
    used_mib: int | None = None
    utilization: int | None = None
    mig_enabled: bool | None = None
    mig_pending: bool | None = None
    compute_mode: int | None = None
    processes: tuple[SeenProcess, ...] = ()
    instances: tuple[SeenInstance, ...] = ()
    instances_known: bool = False  # without root, only those with a compute instance show, and not their place


class Driver:
    def __init__(self, machine: Machine, timeout: float) -> None:
        self._machine, self._timeout = machine, timeout
        self._worker: asyncio.subprocess.Process | None = None
        self._killed: asyncio.subprocess.Process | None = None
        self._lock = asyncio.Lock()

    async def call(self, name: str, *args: object) -> Any:
        async with self._lock:
            try:
                async with asyncio.timeout(self._timeout):
                    answer = await self._exchange(json.dumps([name, *args]))
            except TimeoutError:
                self._abandon()
                raise Hang(f"the driver did not answer within {self._timeout:g} s") from None
            except (OSError, ValueError):
                self._abandon()
                raise Failure("the process that calls the driver died") from None
            except asyncio.CancelledError:
                self._abandon()  # its answer would be taken for the next call's
                raise
        if "error" in answer:
            raise Failure(answer["error"])
        return answer["result"]

    def _abandon(self) -> None:
        """Without waiting: a process that is stuck in the driver may never exit."""
        if self._worker:
            with suppress(ProcessLookupError):
                self._worker.kill()
            self._killed, self._worker = self._worker, None

    async def aclose(self) -> None:
        self._abandon()
        if self._killed:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._killed.wait(), 1)

    async def _exchange(self, line: str) -> dict[str, Any]:
        if self._worker is None or self._worker.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._worker = await asyncio.create_subprocess_exec(
                *self._machine.nvml_worker, stdin=pipe, stdout=pipe, limit=2**22
            )
        assert self._worker.stdin and self._worker.stdout
        self._worker.stdin.write(line.encode() + b"\n")
        answer: dict[str, Any] = json.loads(await self._worker.stdout.readline())
        return answer
