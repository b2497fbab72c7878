"""Opens the cluster of `gpuslice up` to the machine's other users, whom its agents then vouch for.

They may enter the folder and reach each agent's socket. They can write no file in it, and read none that has a secret.
"""

import os
import stat
from pathlib import Path
from typing import Any

from gpuslice_shared.base import atomic_files
from gpuslice_shared.base.stderr import say
from gpuslice_shared.base.yaml_files import as_yaml


def _obstacle(folder: Path) -> str | None:
    """Return why other users will not be able to use a cluster in the folder, or None."""
    if os.geteuid() != 0:
        return "only root's agents can run and end their work; start `up` as root"
    for parent in reversed(folder.resolve().parents):
        if not parent.stat().st_mode & stat.S_IXOTH:
            return f"they cannot enter {parent}; give a --dir outside it"
    return None


def open_folder(folder: Path, client_config: dict[str, Any]) -> None:
    """Let other users reach the hosts' folders, or warn that they cannot.

    This must come before the daemons start, since they inherit the umask.
    """
    if obstacle := _obstacle(folder):
        say(f"local_users: other users cannot use this cluster, since {obstacle}")
        return
    os.umask(0o022)
    for path in (folder, folder / "hosts"):
        _allow(path, 0o011)
    for socket in client_config["agents"].values():
        _allow(Path(socket).parent, 0o011)
        if (simulated_gpus := Path(socket).with_name("state.json")).exists():
            _allow(simulated_gpus, 0o044)


def write_configs(client_config: dict[str, Any]) -> None:
    """Write a client.yaml without a token for each host. Whoever uses it is as if logged in on that host."""
    for path, (host, socket) in zip(config_paths(client_config), client_config["agents"].items(), strict=True):
        atomic_files.write_private(path, as_yaml({"placer": client_config["placer"], "agents": {host: socket}}))
        _allow(path, 0o044)


def config_paths(client_config: dict[str, Any]) -> list[Path]:
    """Return the path of each host's client.yaml."""
    return [Path(socket).with_name("client.yaml") for socket in client_config["agents"].values()]


def _allow(path: Path, bits: int) -> None:
    path.chmod(stat.S_IMODE(path.stat().st_mode) | bits)
