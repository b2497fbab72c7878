"""One GPU's MPS daemon. It outlives the agent, which finds it again by its pipe folder."""

import asyncio
import logging
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from gpuslice_agent.machine import Failure, Machine
from gpuslice_shared import procs
from gpuslice_shared.wire import DeviceSpec

log = logging.getLogger(__name__)
CONTROL = "nvidia-cuda-mps-control"
_PATIENCE_S = 15


class Mps:
    def __init__(self, machine: Machine, folder: Path, gpu: str, uid: int, *, multi_user: bool) -> None:
        self._machine, self._folder, self._multi_user = machine, folder, multi_user
        self.uid = uid
        self._env = {
            "CUDA_VISIBLE_DEVICES": gpu,
            "CUDA_MPS_PIPE_DIRECTORY": str(folder),
            "CUDA_MPS_LOG_DIRECTORY": str(folder),
        }
        self._daemon = self._from_pid_file()
        self._servers: set[procs.Proc] = set()

    def alive(self) -> bool:
        return self._daemon is not None and self._daemon.alive()

    def is_server(self, pid: int) -> bool:
        found = procs.with_parent(pid)
        if found and self._daemon and found[1] == self._daemon.pid:
            self._servers.add(found[0])
        return found is not None and found[0] in self._servers

    def client_env(self, device: DeviceSpec) -> dict[str, str]:
        # By ordinal: the daemon has one device, and a limit given by UUID can be silently ignored.
        env = {
            "CUDA_MPS_PIPE_DIRECTORY": str(self._folder),
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={device.memory_mib}M",
        }
        return env | {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(device.compute or 100)}

    async def start(self) -> None:
        if not self.alive():
            shutil.rmtree(self._folder, ignore_errors=True)
            try:
                self._folder.mkdir()
                self._folder.chmod(0o755 if self._multi_user else 0o700)
                os.chown(self._folder, self.uid, -1)
            except OSError as error:
                raise Failure(f"the MPS pipe folder {self._folder} could not be made: {error.strerror}") from None
            flags = ["-multiuser-server"] * self._multi_user
            await self._machine.run(CONTROL, "-d", *flags, env=self._env, uid=self.uid)
        # A client that finds no server runs without limits, so the server must hold the card first.
        try:
            async with asyncio.timeout(_PATIENCE_S):
                while not self.alive():
                    await asyncio.sleep(0.01)
                    self._daemon = self._from_pid_file()
                if not await self._server_pids():
                    await self._ask(f"start_server -uid {self.uid}")
                while not await self._server_pids():  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise Failure(f"the MPS server did not start within {_PATIENCE_S} s") from None

    async def terminate_client(self, pid: int) -> None:
        """A client that is killed with work in flight can take its neighbours along."""
        with suppress(Failure):
            for server in await self._server_pids():
                await self._ask(f"terminate_client {server} {pid}")

    async def stop(self) -> None:
        with suppress(Failure):
            await self._server_pids()
            await self._ask("quit")
        ours = [*self._servers, *([self._daemon] if self._daemon else [])]
        for patience in range(300):
            if not any(process.alive() for process in ours):
                break
            if patience == 200 or not self.alive():
                for process in ours:
                    if procs.uid_of(process.pid) == self.uid:
                        process.signal(signal.SIGKILL)
            await asyncio.sleep(0.01)
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _server_pids(self) -> list[int]:
        pids = [int(word) for word in (await self._ask("get_server_list")).split() if word.isdecimal()]
        self._servers |= {server for pid in pids if procs.uid_of(pid) == self.uid and (server := procs.find(pid))}
        return pids

    async def _ask(self, command: str) -> str:
        answer = await self._machine.run(CONTROL, env=self._env, uid=self.uid, stdin=command + "\n")
        if "Cannot find MPS control daemon" in answer:
            raise Failure("the MPS daemon does not answer")
        return answer

    def _from_pid_file(self) -> procs.Proc | None:
        """The folder is the user's, so the file may be anything."""
        with suppress(OSError, ValueError):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with os.fdopen(os.open(self._folder / f"{CONTROL}.pid", flags), "rb", buffering=0) as file:
                pid = int(file.read(32) or b"")
            if procs.uid_of(pid) == self.uid:
                return procs.find(pid)
        return None
