"""A service and its replicas, as the `service` commands print them."""

import click

from gpuslice._models import Service
from gpuslice_cli.render.fleet import draw_table
from gpuslice_cli.render.text import describe_gpus, print_json


def print_service(current: Service, as_json: bool) -> None:
    """Print a service's state, and a table of its replicas."""
    if as_json:
        print_json(current)
        return
    counts = f"{current.ready} of {current.wanted} ready"
    click.echo(f"{current.name} is {current.state}: {counts}, at revision {current.revision}.")
    if current.scaling_reason:
        click.echo(current.scaling_reason)
    if current.problem:
        click.echo(current.problem)
    rows = [
        (each.name, str(each.revision), each.state, describe_gpus(each.gpus), each.endpoint or "", each.message or "")
        for each in current.replicas
    ]
    if rows:
        draw_table(("Replica", "Revision", "State", "Where", "Endpoint", ""), rows)
    if current.endpoints:
        click.echo(f"Ready endpoints: {' '.join(current.endpoints)}")
    if (failed := current.failed_replica) and failed.last_lines:
        click.echo(f"The last lines of {failed.name}, on {failed.host}:")
        for line in failed.last_lines:
            click.echo(f"  {line}")
