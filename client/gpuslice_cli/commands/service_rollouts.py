"""The commands `service restart` and `service rollback`."""

import click

from gpuslice._models import Service
from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.app import REFUSED
from gpuslice_cli.commands.service_apply import has_failed, wait_for_rollout
from gpuslice_cli.render.services import print_service

_wait_option = click.option("--wait", is_flag=True, help="Return once that is done; exit 3 if it fails or is stuck.")


@click.command()
@click.argument("name")
@_wait_option
@options.as_json
def restart(name: str, wait: bool, as_json: bool) -> int:
    """Replace a service's replicas, one at a time."""
    with Client() as client:
        return _report(client, client.restart_service(name), wait=wait, as_json=as_json)


@click.command()
@click.argument("name")
@_wait_option
@options.as_json
def rollback(name: str, wait: bool, as_json: bool) -> int:
    """Return a service to the revision before."""
    with Client() as client:
        return _report(client, client.roll_back_service(name), wait=wait, as_json=as_json)


def _report(client: Client, current: Service, *, wait: bool, as_json: bool) -> int:
    """Print the service, with `wait` once its rollout has ended or has a problem, and return the exit code."""
    if wait:
        current = wait_for_rollout(client, current)
    print_service(current, as_json)
    return REFUSED if has_failed(current, waited=wait) else 0
