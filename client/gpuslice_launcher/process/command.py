"""A user's command and its process context, and how the command enters a slot."""

import os
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpuslice._agent import SlotHandle
from gpuslice_launcher.process import containers, sglang
from gpuslice_shared.base.agent_socket import ATTACHED_VARIABLE
from gpuslice_shared.base.errors import Error
from gpuslice_shared.base.inference_engines import SGLANG, VLLM
from gpuslice_shared.base.slot_env import advice, fitted, fitted_command, outside_slot
from gpuslice_shared.base.stderr import say

# Python ignores these signals, and a command would inherit that unless they are reset.
IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

# These are the exit codes that a shell gives.
_EXIT_NOT_RUNNABLE = 126
_EXIT_NOT_FOUND = 127


class Command(NamedTuple):
    """A command line to run in a slot.

    It is stored in job files and sent to processes of other releases, so the fields' names and order must not change.
    """

    words: list[str]  # The program and its arguments.
    indices: bool  # Whether CUDA_VISIBLE_DEVICES should name the devices by number instead of by UUID.

    def enter_slot(self, handle: SlotHandle, *, supervises: bool) -> tuple[list[str], dict[str, str]]:
        """Attach this process to the slot, and return the arguments and environment with which to start the command.

        `supervises` tells the agent that this process stays as the command's parent, and will release the grant.
        """
        answer = handle.ask("attach", supervises=supervises)
        env = fitted(handle.environment_after(answer), os.environ) | {ATTACHED_VARIABLE: handle.slot}
        for message in advice(env):
            say(message)
        env |= self._device_number_variables(answer.get("indices"), env)
        return sglang.sized_command(fitted_command(self.words, env), env), env

    def _device_number_variables(self, numbers: list[int] | None, env: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that name the devices by number, if the user asked for that or the program needs it."""
        if self.indices and numbers is None:
            raise Error(
                "--indices: this slot's devices have no sure numbers, as with several MIG instances, "
                "or with MIG on a host without scopes"
            )
        # vLLM and SGLang look the numbers up in NVML. Under MPS they keep the UUID, because CUDA calls an MPS share
        # number 0, whatever NVML calls its GPU.
        is_engine = VLLM.is_started_by(self.words) or SGLANG.is_started_by(self.words)
        program_needs_numbers = is_engine and "CUDA_MPS_PIPE_DIRECTORY" not in env
        if numbers is not None and (self.indices or program_needs_numbers):
            return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, numbers)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        if VLLM.is_started_by(self.words) and "MIG-" in env.get("CUDA_VISIBLE_DEVICES", ""):
            say(
                "vLLM takes a MIG instance's index for a GPU's, so it may read another GPU's properties, or fail; "
                "on a host with scopes, a slot with one instance avoids this"
            )
        return {}

    def exec_in_slot(self, handle: SlotHandle) -> int:
        """Enter the slot and replace this process with the command. Return an exit code only if it cannot start."""
        words, env = self.enter_slot(handle, supervises=False)
        containers.warn_if_escaping(words)
        for number in IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvpe(words[0], words, env)
        except OSError as error:
            return report_exec_failure(words[0], error.strerror)


class ProcessContext(NamedTuple):
    """What a command inherits from its caller, captured so that another process or host can start the command.

    It is stored in job files and sent to processes of other releases, so the fields' names and order must not change.
    """

    folder: str  # The working directory.
    env: dict[str, str]  # The caller's environment, without the variables of any slot that the caller was in.
    umask: int

    @classmethod
    def capture(cls) -> "ProcessContext":
        """Return this process's context."""
        umask = os.umask(0o077)  # The umask can be read only by setting it.
        os.umask(umask)
        try:
            return cls(str(Path.cwd()), outside_slot(os.environ), umask)
        except FileNotFoundError:
            raise Error("the folder that you are in has been deleted") from None

    def apply(self) -> None:
        """Give this process the context. Variables that the context does not name keep their values."""
        os.environ.update(self.env)
        os.umask(self.umask)
        try:
            os.chdir(self.folder)
        except OSError as error:
            raise Error(
                f"the folder {self.folder} cannot be entered on {os.uname().nodename}: {error.strerror}"
            ) from None


def report_exec_failure(program: str, cause: str | None, search_path: str | None = None) -> int:
    """Tell the user why the program cannot be started, and return the exit code that a shell would give."""
    exists = shutil.which(program, path=search_path) is not None or ("/" in program and Path(program).exists())
    if not exists:
        say(f"{program}: command not found")
        return _EXIT_NOT_FOUND
    say(f"{program}: {cause}")
    return _EXIT_NOT_RUNNABLE
