"""Keeps a service's ready endpoints in a file, for a router such as nginx to read."""

import json
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuslice._sync import Client
from gpuslice_launcher.replicas.service_feed import ServiceFeed
from gpuslice_shared.base.errors import Error, Unavailable
from gpuslice_shared.base.stderr import say

_FILE_CHECK_INTERVAL_S = 0.5  # A file that someone has removed or changed is written again within this time.
_HOOK_RETRY_DELAY_S = 5.0


def _plain(endpoints: Sequence[str]) -> str:
    return "".join(f"{endpoint}\n" for endpoint in endpoints)


def _nginx(endpoints: Sequence[str]) -> str:
    servers = endpoints or ["127.0.0.1:1 down"]  # nginx refuses an upstream without servers.
    return "".join(f"server {server};\n" for server in servers)


def _prometheus(endpoints: Sequence[str]) -> str:
    return json.dumps([{"targets": list(endpoints)}]) + "\n"


# Each value of `--format` has a function that turns the endpoints into the file's text.
FORMATS: dict[str, Callable[[Sequence[str]], str]] = {"plain": _plain, "nginx": _nginx, "prometheus": _prometheus}


def write_if_changed(path: Path, text: str) -> bool:
    """Replace the file atomically, so that no reader sees half of it. Return False if it already had that text."""
    # `atomic_files.write_private` would not do: a router that runs as another user must be able to read the file. The
    # temporary file is hidden, so that a router which includes the whole folder does not read it.
    temporary = path.with_name(f".{path.name}.new")
    try:
        if path.exists() and path.read_bytes() == text.encode():
            return False
        temporary.write_text(text)
        temporary.replace(path)
    except OSError as error:
        raise Error(f"{path} cannot be written: {error.strerror}") from None
    return True


def run_hook(command: str | None) -> bool:
    """Run the user's `--on-change` command, if there is one. Return False if it fails."""
    if not command:
        return True
    code = subprocess.run(command, shell=True, check=False).returncode
    if code:
        say(f"--on-change exited with code {code}")
    return code == 0


def follow(client: Client, name: str, path: Path, file_format: str, hook: str | None) -> None:
    """Keep the file up to date, for ever. While the placer is away, or knows no such service, the file stays as it is.

    The hook runs once at the start, after each change, and every few seconds for as long as it fails.
    """
    hook_due_at = 0.0
    last_problem = None
    with ServiceFeed(client) as feed:
        while True:
            feed.wait(_FILE_CHECK_INTERVAL_S)
            error, services = feed.problem, feed.services
            if error and not isinstance(error, Unavailable):
                raise error
            changed = False
            problem = None
            if error:
                problem = str(error)
            elif services is None:
                continue
            elif name in services:
                changed = write_if_changed(path, FORMATS[file_format](services[name].endpoints))
            else:
                problem = f"no service is named {name!r}"
            if problem and problem != last_problem:
                say(f"{problem}; {path} stays as it is")
            last_problem = problem
            if (changed or time.monotonic() >= hook_due_at) and path.exists():
                hook_due_at = float("inf") if run_hook(hook) else time.monotonic() + _HOOK_RETRY_DELAY_S
