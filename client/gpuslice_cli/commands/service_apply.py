"""The command `service apply`."""

import time
from pathlib import Path

import click

from gpuslice._models import Service
from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.app import REFUSED
from gpuslice_cli.render.services import print_service
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.stderr import say

_POLL_INTERVAL_S = 0.2


@click.command()
@click.argument("file", type=click.Path(path_type=Path), required=False)
@click.option("-f", "--file", "file_flag", type=click.Path(path_type=Path), hidden=True)
@click.option("--wait", is_flag=True, help="Return once it is ready; exit 3 if it fails or is stuck.")
@options.as_json
def apply(file: Path | None, file_flag: Path | None, wait: bool, as_json: bool) -> int:
    """Make or change the service that FILE describes."""
    path = file or file_flag
    if not path:
        raise BadInput("give the service's file")
    with Client() as client:
        current = client.apply_service(path)
        if wait:
            current = _wait_for_rollout(client, current)
    print_service(current, as_json)
    if current.state == "halted" or (wait and current.state not in ("ready", "idle")):
        return REFUSED
    return 0


def _wait_for_rollout(client: Client, current: Service) -> Service:
    """Return the service once it has finished changing, or has a problem. Meanwhile, print what its replicas report."""
    last_message = None
    while current.state in ("short", "updating") and not current.problem:
        message = next((replica.message for replica in current.replicas if replica.message), None)
        if message and message != last_message:
            say(message)
            last_message = message
        time.sleep(_POLL_INTERVAL_S)
        current = client.service(current.name)
    return current
