"""The `whoami` command."""

import click

from gpuslice import _config
from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.render.text import print_json


@click.command()
@options.as_json
def whoami(as_json: bool) -> None:
    """Show who the placer takes you for, your groups, and the queues that you may use."""
    with Client() as client:
        me = client.whoami()
    if as_json:
        print_json(me)
        return
    proof = f"vouched for by the agent of {me.host}, for that host only" if me.host else "by a token"
    groups = ", ".join(me.groups) or "none"
    if not me.groups_known:
        groups = "unknown, since this host's agent has not told them; it may need an upgrade"
    default_queue = me.default_queue or "none"
    if setting := _config.load().default_queue():
        _, source = setting
        default_queue += f", from {source}"
    lines = {
        "User": f"{me.user}, {proof}",
        "Role": me.role,
        "Groups": groups,
        "May use": ", ".join(me.queues) or "no queue",
        "Default queue": default_queue,
        "Priority": None if me.max_priority is None else f"at most {me.max_priority}",
        "Problem": me.queue_problem,
    }
    for label, text in lines.items():
        if text:
            click.echo(f"{label + ':':<15}{text}")
