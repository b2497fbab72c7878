"""The command line that `--via` rebuilds for another host."""

import click
import pytest

from gpuslice_cli import options
from gpuslice_cli.commands.run import run
from gpuslice_cli.commands.via import command_line
from gpuslice_launcher.detached.via import is_host_name

OPTIONS = [each for each in run.params if isinstance(each, click.Option) and each.name not in ("via", "file", "sweep")]


def uses(option):
    """Return a few ways to type the option."""
    if option.is_flag:
        return [[flag] for flag in (*option.opts, *option.secondary_opts)]
    if isinstance(option.type, click.Choice):
        values = list(option.type.choices)[:1]
    elif option.type != click.STRING:
        values = ["0", "2"]
    elif option.callback is options.pairs or option.name == "env":
        values = ["a=1,2,b=--c", "d="]
    else:
        values = ["--a 'b', c", ""]
    return [[word for value in values for word in (option.opts[0], value)]]


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.name)
def test_every_flag_of_run_reaches_the_other_host_with_its_value(option):
    for typed in uses(option):
        here = run.make_context("run", [*typed, "--via", "gpu1", "--", "-x", "--", ""])
        name, *arguments = command_line(here)
        assert run.make_context(name, arguments).params == here.params | {"via": None}


def test_only_a_plain_name_counts_as_a_host():
    assert all(map(is_host_name, ["gpu1", "gpu-1.lab.example", "10.0.0.1"]))
    assert not any(map(is_host_name, ["", "-V", "ann@gpu1", "a b", "a\n", "$(id)", "ssh://a", "a%h", "é"]))
