"""The `dashboard` command."""

from urllib.parse import urlsplit

import click

from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.render.text import print_json
from gpuslice_shared.base.stderr import say
from gpuslice_shared.base.tokens import SESSION_S, SIGN_IN_CODE_S

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


@click.command()
@options.as_json
def dashboard(as_json: bool) -> None:
    """Print a short-lived link that signs your browser in to the dashboard, with your rights."""
    with Client() as client:
        link = client.sign_in_link()
    if as_json:
        print_json(link)
        return
    click.echo(link.url)
    say(
        f"this link works once, within {SIGN_IN_CODE_S // 60} minutes; "
        f"whoever opens it is signed in as you for {SESSION_S // 3600} hours"
    )
    url = urlsplit(link.url)
    if url.port and url.hostname in _LOOPBACK:
        forward = f"{url.port}:{url.netloc}"
        say(f"for a browser on another machine than the placer's, first run `ssh -L {forward} PLACER_HOST` there")
