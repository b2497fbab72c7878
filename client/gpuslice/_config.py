"""Finds and reads client.yaml, which gives the placers' addresses, their CA and the user's token.

The file is checked by hand and not with pydantic, which would slow the start of every `gpuslice run`.
"""

import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from gpuslice_shared.base.errors import BadInput, Unavailable
from gpuslice_shared.base.yaml_files import line_of, parse_mapping, read_bytes

_KEYS = ("placer", "token", "ca", "agents", "via", "queue")
_IGNORED_PREFIXES = ("x-", ".", "$schema")  # Such keys hold YAML anchors, or are for an editor.
SITE = Path("/etc/gpuslice")
ADMIN_FILE = "admin.yaml"
_PEM_START = "-----BEGIN "
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----\s*?\n[A-Za-z0-9+/=\s]+\n-----END CERTIFICATE-----")


class ClientConfig(NamedTuple):
    """The content of a client.yaml."""

    placers: tuple[str, ...]
    token: str | None  # Without a token, this host's agent vouches for the user.
    ca: Path | str | None  # The file of the CA's certificate, or the certificate itself as PEM text.
    agents: dict[str, Path]  # The agent's socket for each host that `gpuslice up` runs here.
    via: str | None = None  # The host that takes detached jobs over ssh. With it, `placers` may be empty.
    queue: str | None = None  # The queue for requests that name none.

    def default_queue(self) -> tuple[str, str] | None:
        """Return the queue for requests that name none and where that is set, or None if the placer is to choose."""
        if named := os.environ.get("GPUSLICE_QUEUE", "").strip():
            if not named.isprintable():
                raise BadInput("GPUSLICE_QUEUE: must be printable text")
            return named, "GPUSLICE_QUEUE"
        return (self.queue, "client.yaml") if self.queue else None

    def __repr__(self) -> str:
        """Show only the addresses, so that the token stays out of tracebacks."""
        return f"ClientConfig({', '.join(self.placers)})"


class NoPlacer(BadInput):
    """client.yaml names no placer, only a host to go through. The command line can use that, but the library cannot."""

    def __init__(self, via: str) -> None:
        super().__init__(f"placer: client.yaml has only `via`, and this needs the placer; do it on {via}")
        self.via = via


def addresses(given: object) -> tuple[str, ...]:
    """Return the placers' addresses, from a list or from text with commas."""
    listed = given.split(",") if isinstance(given, str) else given
    if not (isinstance(listed, list | tuple) and listed and all(isinstance(a, str) and a.strip() for a in listed)):
        raise BadInput("placer: is required, as HOST:PORT or a list of such")
    return tuple(address.strip() for address in listed)


def certificates(ca: Path | str) -> str:
    """Return the certificates of a config's `ca` as PEM text, without anything else that its file holds."""
    text = read_bytes(ca).decode(errors="replace") if isinstance(ca, Path) else ca
    return "".join(f"{line}\n" for found in _CERTIFICATE.findall(text) for line in found.splitlines())


def default_dir() -> Path:
    """Return the user's state folder, which holds the files of `gpuslice up` and of detached jobs."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gpuslice"


def find() -> Path:
    """Return the path of the config to use: GPUSLICE_CONFIG, or else the first of the usual places that has one."""
    if named := os.environ.get("GPUSLICE_CONFIG"):
        path = Path(named).expanduser()
        if not path.exists():
            raise Unavailable(f"GPUSLICE_CONFIG names {named}, which does not exist; is `gpuslice up` running?")
        return path
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "gpuslice"
    for path in (default_dir() / "client.yaml", own / "client.yaml", SITE / ADMIN_FILE, SITE / "client.yaml"):
        # Only admins can read their file, so other users pass over it. Any other unreadable file is an error later.
        if os.access(path, os.R_OK if path.name == ADMIN_FILE else os.F_OK):
            return path
    raise Unavailable("no client.yaml was found; start `gpuslice up`, or name one in GPUSLICE_CONFIG")


def load(path: Path | None = None) -> ClientConfig:
    """Read the config at `path`, or else the one that `find` gives. A mistake raises BadInput with its line."""
    path = path or find()
    data = read_bytes(path)
    content = parse_mapping(data, path)

    def problem(key: str, message: str) -> BadInput:
        return BadInput(f"{path}:{line_of(data, [key])}: {key}: {message}")

    for key in map(str, content):
        if key not in _KEYS and not key.startswith(_IGNORED_PREFIXES):
            close = get_close_matches(key.lower(), _KEYS, 1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(_KEYS)}"
            raise problem(key, f"no such field; {hint}")
    for key in ("token", "ca", "via", "queue"):
        if key in content and not (isinstance(content[key], str) and content[key].strip()):
            raise problem(key, "must be text, or be left out")
    try:
        placers = () if "via" in content and "placer" not in content else addresses(content.get("placer"))
    except BadInput as error:
        raise problem("placer", str(error).removeprefix("placer: ")) from None
    agents = content.get("agents") or {}
    if not (isinstance(agents, dict) and all(isinstance(socket, str) for socket in agents.values())):
        raise problem("agents", "must map each host's name to the path of its socket")
    ca = content.get("ca", "").strip() or None
    if ca and _PEM_START not in ca:
        ca = path.parent / Path(ca).expanduser()
    elif ca and not _CERTIFICATE.search(ca):
        raise problem("ca", "the certificate is cut short or has lost its line breaks; write it whole, after `ca: |`")
    return ClientConfig(
        placers=placers,
        token=content.get("token", "").strip() or None,
        ca=ca,
        agents={host: Path(socket) for host, socket in agents.items()},
        via=content.get("via", "").strip() or None,
        queue=content.get("queue", "").strip() or None,
    )
