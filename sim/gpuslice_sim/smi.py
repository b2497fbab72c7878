"""Stands in for nvidia-smi, as far as gpuslice and a curious admin use it."""

import os
import sys
from pathlib import Path

from gpuslice_sim.host import HOST_VARIABLE, SimHost, profile_of

# nvidia-smi's exit statuses.
_INVALID_ARGUMENT, _NOT_AVAILABLE, _NO_PERMISSION, _NOT_FOUND = 2, 3, 4, 6


def _list(host: SimHost) -> int:
    for index, gpu in enumerate(host.read().gpus):
        print(f"GPU {index}: {gpu.product} (UUID: {gpu.uuid})")
        devices = [(profile_of(gpu, each.profile_id), inner) for each in gpu.instances for inner in each.inner]
        for number, (profile, inner) in enumerate(devices):
            print(f"  MIG {profile.name if profile else '':11} Device {number:2}: (UUID: {inner.uuid})")
    return 0


def _set_time_slice(host: SimHost, name: str, value: int) -> int:
    with host.change() as state:
        gpu = next((gpu for index, gpu in enumerate(state.gpus) if name in (gpu.uuid, str(index))), None)
        if gpu is None:
            print("No devices were found")
            return _NOT_FOUND
        if gpu.mig or not state.privileged:
            print(f"Failed to set timeslice policy: {'Not Supported' if gpu.mig else 'Insufficient Permissions'}")
            return _NOT_AVAILABLE if gpu.mig else _NO_PERMISSION
        gpu.time_slice = value
    return 0


def main() -> int:
    host = SimHost(Path(os.environ[HOST_VARIABLE]))
    match sys.argv[1:]:
        case [] | ["-L"]:
            return _list(host)
        case ["compute-policy", "-i", name, "--set-timeslice", "0" | "1" | "2" | "3" as value]:
            return _set_time_slice(host, name, int(value))
    print("Invalid combination of input arguments.")
    return _INVALID_ARGUMENT


if __name__ == "__main__":
    sys.exit(main())
