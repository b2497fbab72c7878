"""The environment variables of a slot, and the settings that keep each ML framework within the slot's memory.

The placer builds the slot's own variables with `slot_variables` and `gang_variables`. Whatever starts a process in the
slot then calls `fitted`, which adds the frameworks' settings. Those are derived from the *budget*: the granted memory
less an *allowance* for the CUDA context, which counts against the grant but which no framework's setting covers.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from gpuslice_shared.base.agent_socket import ATTACHED_VARIABLE, CHECKPOINTED_VARIABLE, GRANT_VARIABLE, SLOT_VARIABLE
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.inference_engines import VLLM
from gpuslice_shared.base.units import parse_size

ALLOWANCE_VARIABLE = "GPUSLICE_CONTEXT_MEMORY"
LIMITED_VARIABLE = "GPUSLICE_MEMORY_LIMITED"  # It is set where the driver itself limits the process's GPU memory.
RESTARTS_VARIABLE = "GPUSLICE_RESTARTS"  # How often the job has been started before.
ATTEMPT_VARIABLE = "GPUSLICE_ATTEMPT"  # The number of this attempt, from 1. It is set for a job with retries.
ENDS_AT_VARIABLE = "GPUSLICE_ENDS_AT"  # When its time limit is reached, in whole seconds since 1970.
_MAX_MIB = "GPUSLICE_MEMORY_MAX_MIB"  # These two are set where the slot's memory may grow.
_MAX_FRACTION = "GPUSLICE_MEMORY_MAX_FRACTION"
CONTEXT_MIB = 1024  # The default allowance.
_PARTS = 10_000  # Fractions are rounded down to this many parts of a device.
_TORCH = "PYTORCH_ALLOC_CONF"
_TORCH_OLD = "PYTORCH_CUDA_ALLOC_CONF"
_TORCH_OPTION = "per_process_memory_fraction"
_SETTINGS = (
    ALLOWANCE_VARIABLE,
    _TORCH,
    _TORCH_OLD,
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "TF_FORCE_GPU_ALLOW_GROWTH",
    "TF_PER_DEVICE_MEMORY_LIMIT_MB",
)
_RENDEZVOUS = ("NODE_RANK", "NNODES", "MASTER_ADDR", "MASTER_PORT")


class _Budget(NamedTuple):
    """The memory that a framework may take on each of the slot's devices."""

    mib: int
    fraction: float  # The same, as a share of what CUDA reports as the device's total.


def slot_variables(
    grant: str, slot_id: str, uuids: Sequence[str], sizes: Sequence[tuple[int, int]], max_mib: int = 0
) -> dict[str, str]:
    """Return the variables that name a slot's devices and their memory.

    `sizes` has a pair for each device: its granted MiB, and the total MiB that CUDA shows on it. `max_mib` is how
    far each device may grow, or 0.
    """
    env = {"CUDA_VISIBLE_DEVICES": ",".join(uuids), GRANT_VARIABLE: grant, SLOT_VARIABLE: slot_id}
    if sizes:
        # Frameworks take one figure for all devices, so the smallest is the safe one.
        env["GPUSLICE_MEMORY_MIB"] = str(min(mib for mib, _ in sizes))
        env["GPUSLICE_MEMORY_FRACTION"] = _least_fraction(sizes)
    if sizes and max_mib:
        largest = [(min(max(mib, max_mib), shown), shown) for mib, shown in sizes]
        env[_MAX_MIB] = str(min(mib for mib, _ in largest))
        env[_MAX_FRACTION] = _least_fraction(largest)
    return env


def _least_fraction(sizes: Sequence[tuple[int, int]]) -> str:
    parts = min(max(1, mib * _PARTS // shown) if shown > mib else _PARTS for mib, shown in sizes)
    return f"{parts / _PARTS:g}"


def run_variables(restarts: int, ends_at: float) -> dict[str, str]:
    """Return the variables that tell a job whether to resume, and for how long it may run."""
    env = {RESTARTS_VARIABLE: str(restarts)}
    if ends_at < inf:
        env[ENDS_AT_VARIABLE] = str(int(ends_at))
    return env


def under_driver_limit(slot_env: Mapping[str, str]) -> dict[str, str]:
    """Return a slot's variables for a process whose GPU memory the driver limits.

    CUDA reports that limit as the device's total, so the slot's fraction of the total is 1.
    """
    env = {**slot_env, "GPUSLICE_MEMORY_FRACTION": "1", LIMITED_VARIABLE: "1"}
    if _MAX_FRACTION in env:
        env[_MAX_FRACTION] = "1"
    return env


def gang_variables(
    member: int, members: int, address: str, port: int, devices: int, role: str | None
) -> dict[str, str]:
    """Return the variables by which a gang's members find each other.

    torch.distributed reads the plain names, and torchrun reads those that begin with PET_.
    """
    env = dict(zip(_RENDEZVOUS, (member, members, address, port), strict=True))
    env |= {f"PET_{name}": value for name, value in env.items()}
    env |= {"PET_NPROC_PER_NODE": max(1, devices), "RANK": member, "WORLD_SIZE": members}
    if role:
        env["GPUSLICE_ROLE"] = role
    return {name: str(value) for name, value in env.items()}


def allowance(env: Mapping[str, str]) -> int | None:
    """Return the MiB that the user has set aside for the CUDA context, or None if they gave no figure."""
    try:
        return parse_size(env[ALLOWANCE_VARIABLE]) if env.get(ALLOWANCE_VARIABLE) else None
    except BadInput as error:
        raise BadInput(f"{ALLOWANCE_VARIABLE}: {error}") from None


def budget_of(env: Mapping[str, str], *, at_once: bool = False) -> _Budget | None:
    """Return the slot's budget, given its variables.

    Return None outside a slot, and where the slot has the whole device, since the frameworks' defaults fit that.
    Where the slot may grow, the budget reaches to its maximum. That is not so with `at_once`, which is for a program
    that takes its whole budget when it starts.
    """
    granted = int(env.get("GPUSLICE_MEMORY_MIB") or 0)
    share = float(env.get("GPUSLICE_MEMORY_FRACTION") or 1)
    if not granted or (share >= 1 and LIMITED_VARIABLE not in env):
        return None
    if _MAX_MIB in env and not at_once:
        granted = int(env[_MAX_MIB])
        share = float(env.get(_MAX_FRACTION) or 1)
    context_mib = allowance(env)
    if context_mib is None or context_mib >= granted:
        context_mib = min(CONTEXT_MIB, granted // 2)
    mib = granted - context_mib
    return _Budget(mib, max(1, int(_PARTS * share * mib / granted)) / _PARTS)


def _settings(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that hold JAX, TensorFlow and PyTorch to the slot's budget."""
    if (budget := budget_of(env)) is None:
        return {}
    settings = {
        "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{budget.fraction:g}",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_PER_DEVICE_MEMORY_LIMIT_MB": str(budget.mib),
        # Only the new name is set, because PyTorch before 2.10 fails on this option under the old name.
        _TORCH: f"{_TORCH_OPTION}:{budget.fraction:g}",
    }
    if _MAX_MIB in env:
        settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would otherwise grow to the maximum as it starts.
        if LIMITED_VARIABLE in env:  # The driver's limit moves, and a fraction of the first one would not.
            del settings[_TORCH]
    return settings


def advice(env: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each of the user's own settings that keeps one of ours from working."""
    if budget_of(env) is None:
        return
    if (allowance(env) or 0) >= int(env["GPUSLICE_MEMORY_MIB"]):
        yield f"{ALLOWANCE_VARIABLE} is not less than the grant, so it is ignored"
    if env.get(_TORCH_OLD) and _TORCH_OPTION not in env[_TORCH_OLD]:
        yield f"with {_TORCH_OLD} set, PyTorch gets no cap; from 2.10 name it {_TORCH}, or call gpuslice.fit_torch()"


def users_settings(env: Mapping[str, str]) -> dict[str, str]:
    """Return the frameworks' memory settings that the user has made, without those that a slot added."""
    return {key: value for key, value in outside_slot(env).items() if key in _SETTINGS}


def outside_slot(env: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without what a slot added to it, so that one slot's limits do not reach the next slot."""
    if SLOT_VARIABLE not in env:
        return dict(env)
    added = {SLOT_VARIABLE, ATTACHED_VARIABLE, GRANT_VARIABLE, "GPUSLICE_ROLE"}
    added |= {CHECKPOINTED_VARIABLE, RESTARTS_VARIABLE, ATTEMPT_VARIABLE, ENDS_AT_VARIABLE}
    # Users set RANK and its like too, so those go only if the whole set is there, as in a gang's slot.
    if all(name in env and f"PET_{name}" in env for name in _RENDEZVOUS):
        added.update(gang_variables(member=0, members=0, address="", port=0, devices=0, role=None))
    kept = {
        key: value
        for key, value in env.items()
        if not key.startswith(("CUDA_MPS_", "GPUSLICE_MEMORY_")) and key not in added
    }
    for key, ours in _settings(env).items():
        if kept.get(key) == ours:
            del kept[key]
        elif key in kept:  # `fitted` appends our PyTorch option to the user's list of options.
            kept[key] = kept[key].removesuffix(f",{ours}")
    return kept


def fitted(slot_env: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    """Return the whole environment for a process in a slot: `base`, the slot's variables and the frameworks' settings.

    A setting that the user has made in `base` is kept.
    """
    env = outside_slot(base) | dict(slot_env)
    settings = _settings(env)
    if env.get("XLA_CLIENT_MEM_FRACTION"):  # JAX refuses to have both names set.
        settings.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
    if settings and env.get(_TORCH_OLD) == "":  # Even when empty, the old name keeps PyTorch from reading the new one.
        del env[_TORCH_OLD]
    if env.get(_TORCH_OLD):  # PyTorch then ignores the new name.
        settings.pop(_TORCH, None)
    elif _TORCH in settings and env.get(_TORCH) and _TORCH_OPTION not in env[_TORCH]:
        env[_TORCH] = f"{env[_TORCH].rstrip(', ')},{settings[_TORCH]}"
    return env | {key: value for key, value in settings.items() if not env.get(key)}


def fitted_command(command: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Return the command, with the slot's share of the GPU added if it starts vLLM and sets no share of its own."""
    budget = budget_of(env, at_once=True) if VLLM.is_started_by(command) else None
    if budget and not VLLM.has_memory_flag(command):
        return [*command, f"{VLLM.memory_flags[0]}={budget.fraction:g}"]
    return list(command)


def engine_fraction(env: Mapping[str, str], asked_mib: int | None) -> float:
    """Return the share of each device that an inference engine should be told to take.

    On a shared device that is the budget. On a device of its own it is 0.9, or more if `asked_mib` needs more.
    """
    if budget := budget_of(env, at_once=True):
        return budget.fraction
    needed = ((asked_mib or 0) - (allowance(env) or CONTEXT_MIB)) / int(env["GPUSLICE_MEMORY_MIB"])
    return max(0.9, int(_PARTS * needed) / _PARTS)
