"""Where the placer is, and the token to show it."""

import os
from pathlib import Path
from typing import NamedTuple

from gpuslice_shared.errors import BadInput, Unavailable
from gpuslice_shared.yamlfile import read_mapping

_KEYS = ("placer", "token", "agents")


class ClientConfig(NamedTuple):
    placer: str
    token: str
    agents: dict[str, Path]  # the socket of each host that `up` runs here


def default_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gpuslice"


def find() -> Path:
    if named := os.environ.get("GPUSLICE_CONFIG"):
        if not Path(named).expanduser().exists():
            raise Unavailable(f"GPUSLICE_CONFIG names {named}, which does not exist; is `gpuslice up` running?")
        return Path(named).expanduser()
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "gpuslice"
    for folder in (default_dir(), own, Path("/etc/gpuslice")):
        if os.access(folder / "client.yaml", os.F_OK):
            return folder / "client.yaml"
    raise Unavailable("no client.yaml was found; start `gpuslice up`, or name one in GPUSLICE_CONFIG")


def load(path: Path | None = None) -> ClientConfig:
    path = path or find()
    content = read_mapping(path)
    for key in content.keys() - _KEYS:
        raise BadInput(f"{path}: {key}: no such field; the fields are {', '.join(_KEYS)}")
    for key in ("placer", "token"):
        if not (isinstance(content.get(key), str) and content[key].strip()):
            raise BadInput(f"{path}: {key}: is required, as text")
    agents = content.get("agents") or {}
    if not (isinstance(agents, dict) and all(isinstance(socket, str) for socket in agents.values())):
        raise BadInput(f"{path}: agents: must map each host's name to the path of its socket")
    return ClientConfig(
        content["placer"].strip(), content["token"].strip(), {host: Path(at) for host, at in agents.items()}
    )
