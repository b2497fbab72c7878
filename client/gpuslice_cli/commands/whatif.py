"""The `whatif` command: the effect of losing hosts on the services, or of another fleet on the past."""

from importlib import import_module
from pathlib import Path
from typing import Any

import click

from gpuslice_cli import options
from gpuslice_cli.commands.report import parse_time
from gpuslice_cli.commands.services import print_losses
from gpuslice_shared.base.errors import BadInput


@click.command()
@click.option(
    "--since", callback=parse_time, metavar="WHEN", help="Replay the history from then: a date, or an age such as 30d."
)
@click.option("--until", callback=parse_time, metavar="WHEN", help="[default: now]")
@click.option("--add", multiple=True, metavar="like=HOST,count=N", help="With N more hosts like that one.")
@click.option("--remove", multiple=True, callback=options.items, metavar="HOST,...", help="Without those hosts.")
@click.option("--queues", type=click.Path(path_type=Path), metavar="FILE", help="With the `queues` of that file.")
@click.option("--policy", type=click.Choice(["fragmentation", "best-fit", "spread"], False), help="With that policy.")
@click.option(
    "--lose",
    multiple=True,
    callback=options.items,
    metavar="LABEL[=VALUE]",
    help="Such as host=dgx-1 or rack=r1; several are lost together. With host or rack alone, each in turn.",
)
@options.as_json
def whatif(lose: list[str] | None, as_json: bool, **replay: Any) -> None:
    """Replay the history on a changed fleet; or tell what losing hosts would do to the services. Changes nothing."""
    if lose:
        if given := [name for name, value in replay.items() if value not in (None, (), [])]:
            raise BadInput(f"--lose is about the present, and does not go with --{given[0]}")
        print_losses(lose, as_json=as_json)
    elif replay["since"] is None:
        raise BadInput("give --since, such as --since 30d, to replay the history; or --lose, to try a loss of hosts")
    else:
        # A replay needs the engine, which the light client lacks. `run_command` then says what to install.
        import_module("gpuslice_admin.commands.whatif").compare(**replay, as_json=as_json)
