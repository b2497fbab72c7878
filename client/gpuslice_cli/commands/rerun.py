"""The `rerun` command: submits a job or a sweep again.

Each request comes from the placer, and each command and folder from the user's record on this host.
"""

import contextlib
import json
import os
import shutil
import sys
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Any, NoReturn

import click

from gpuslice import _config
from gpuslice._agent import local_agents
from gpuslice._models import Grant
from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.commands import run
from gpuslice_cli.commands.via import arrival, destination, hand_over, via_option
from gpuslice_launcher.detached import logs, submit, sweep
from gpuslice_launcher.detached.spool import DetachedJob
from gpuslice_launcher.process import command_records
from gpuslice_launcher.process.command import Command, ProcessContext, report_exec_failure
from gpuslice_launcher.process.command_records import CommandRecord
from gpuslice_launcher.process.pipes import unnamed_file
from gpuslice_shared.base.errors import BadInput, Blocked, Error, NotFound, Unavailable
from gpuslice_shared.base.slot_env import allowance
from gpuslice_shared.base.states import DETACHED_TAG, STATES
from gpuslice_shared.base.stderr import say
from gpuslice_shared.base.sweep_reruns import EARLIER_TAG, REPLACES_TAG, format_counts
from gpuslice_shared.base.sweeps import NAME_TAG, SIZE_TAG
from gpuslice_shared.base.units import parse_duration

_SIZES = ("memory", "fraction", "mig_profile")


class _Elsewhere(NotFound):
    """A job can be submitted again only from another host."""


@click.command()
@click.argument("job", metavar="NAME")
@click.option("--failed", is_flag=True, help="Only the jobs that have ended and did not succeed.")
@options.request
@click.option("-d", "--detach", is_flag=True, help="Detach a command that ran in the foreground.")
@via_option
@run.env_option
def rerun(job: str, failed: bool, detach: bool, via: str | None, env: dict[str, str], **flags: Any) -> int:
    """Submit a job or a sweep again, with the same request, command and folder, and your present environment.

    Flags change the request. One with an empty value, such as --deadline '', removes its field.
    """
    config_path = _config.find().absolute() if via is None else None
    host = destination(via)
    if host is not None and not (config_path and _config.load(config_path).placers):
        return hand_over(host)
    try:
        return _rerun_here(job, options.given(flags), env, only_failed=failed, detach=detach or bool(arrival()))
    except _Elsewhere:
        if host is None:
            raise
        return hand_over(host)


def _rerun_here(name: str, flags: dict[str, Any], env: dict[str, str], *, only_failed: bool, detach: bool) -> int:
    """Submit the jobs that the name stands for from this host, and return the exit code."""
    allowance(os.environ | env)
    config_path = _config.find().absolute()
    config = _config.load(config_path)
    new_name = flags.pop("name", None)
    with Client(config_path) as client:
        grants = sweep.resolve_names(client, [name])
        is_sweep = name not in (grants[0].name, grants[0].id)
        name = new_name or (grants[0].tags[NAME_TAG] if is_sweep else grants[0].name)
        sweep_jobs = [] if new_name else grants if is_sweep else _jobs_of_its_sweep(client, grants[0])
        grants = _failed(grants) if only_failed else grants
        if not grants:
            return 0
        records = [_record_of(client, grant) for grant in grants]
    if not new_name and (live := next((grant for grant in grants if grant.live), None)):
        raise Blocked(f"{live.name} is still {live.state}; cancel it first, or give the new one another --name")

    detach = detach or is_sweep or records[0].log_limit_mib is not None
    if code := _check_commands(records, env):
        return code
    if detach and any(record.anywhere for record in records):
        run.check_anywhere(config)
    agents = {} if all(record.anywhere for record in records) else _agents_for(grants[0], config)
    requests = []
    for grant, record in zip(grants, records, strict=True):
        request = _changed_request(grant, flags, detach=detach)
        requests.append(request if record.anywhere else _on_this_host(request, agents, keep_hosts="hosts" in flags))
    if new_name:
        requests = _renamed(requests, new_name, is_sweep=is_sweep)
    elif len(grants) < len(sweep_jobs):
        _tag_as_replacements(requests, grants, sweep_jobs)

    first = records[0]
    if not detach:
        _exec_run(config_path, requests[0], first, env)
    explain_wait = partial(
        run.tell_of_wait, request=requests[0], asked_hosts=flags.get("hosts"), anywhere=first.anywhere
    )
    jobs = list(zip(requests, _detached_jobs(records, env), strict=True))
    return run.submit_detached(config_path, name, jobs, explain_wait, is_sweep=is_sweep, must_be_free=bool(new_name))


def _exec_run(config: Path, request: dict[str, Any], record: CommandRecord, env: Mapping[str, str]) -> NoReturn:
    """Replace this process with a foreground `run`, which reads the request from an unnamed file.

    `run` must block its signals before gRPC starts any thread, and this process has called the placer already.
    """
    request_file = unnamed_file(json.dumps(request, ensure_ascii=False).encode())
    flags = [flag for flag, is_set in (("--indices", record.indices), ("--anywhere", record.anywhere)) if is_set]
    if os.environ.get("GPUSLICE_CONFIG"):
        os.environ["GPUSLICE_CONFIG"] = str(config)  # A relative path would be wrong in the command's folder.
    os.environ.update({"PWD": record.folder, **env})
    os.chdir(record.folder)
    arguments = ["run", f"--file={request_file}", *flags, "--", *record.words]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "gpuslice", *arguments])


def _failed(grants: list[Grant]) -> list[Grant]:
    """Return the grants that have ended without success, and tell the user how many there are."""
    failed = [grant for grant in grants if not grant.live and grant.result != "succeeded"]
    counts = Counter(grant.result or grant.state for grant in failed)
    summary = ", ".join(f"{count:,} {result}" for result, count in counts.most_common())
    say(f"to run again: {summary}" if failed else "nothing has failed, so nothing was submitted")
    return failed


def _jobs_of_its_sweep(client: Client, grant: Grant) -> list[Grant]:
    """Return the latest run of each job of the grant's sweep, or nothing if `run` did not submit it in one."""
    if NAME_TAG not in grant.tags or SIZE_TAG not in grant.tags:
        return []
    tags = {key: grant.tags[key] for key in (NAME_TAG, SIZE_TAG)}
    tagged = client.grants(states=STATES, user=grant.user, tags=tags, limit=2 * sweep.MAX_JOBS)
    return list({job.name: job for job in sorted(tagged, key=lambda job: job.created_at)}.values())


def _tag_as_replacements(requests: list[dict[str, Any]], replaced: list[Grant], sweep_jobs: list[Grant]) -> None:
    """Tag the requests for a part of a sweep, so that the sweep goes on counting its other jobs."""
    earlier = format_counts(Counter(job.result for job in sweep_jobs if job.result))
    latest = {job.name: job.result for job in sweep_jobs}
    for request, grant in zip(requests, replaced, strict=True):
        if result := latest.get(grant.name):
            request["tags"] |= {EARLIER_TAG: earlier, REPLACES_TAG: result}


def _record_of(client: Client, grant: Grant) -> CommandRecord:
    """Return the record of the grant's command, or raise an error that says where it may be."""
    if grant.request is None:
        raise Error("the placer is of an older release, which does not tell a grant's request; upgrade it")
    try:
        record = command_records.load(grant.id)
    except Error as error:
        raise Error(f"{grant.name}: {error}") from None
    if record:
        return record
    if grant.user != client.info().user:
        raise NotFound(f"name: {grant.name} is {grant.user}'s, and only they have its command")
    host = _host_of(grant)
    if host in (None, os.uname().nodename):
        raise NotFound(
            f"name: {grant.name} has no command on record here; `gpuslice run` keeps one for "
            f"{command_records.KEPT_DAYS} days, on the host where it is typed"
        )
    raise _Elsewhere(f"name: {grant.name} has no command on record here; {_go_to(host)}")


def _host_of(grant: Grant) -> str | None:
    """Return the host where a detached job was submitted or, for any other grant, where it ran."""
    return grant.tags.get(DETACHED_TAG) or next((slot.host for slot in grant.slots), None)


def _go_to(host: str | None) -> str:
    return f"if it was submitted on {host}, log in there, or add `--via {quote(host)}`" if host else "add `--via HOST`"


def _agents_for(grant: Grant, config: _config.ClientConfig) -> Mapping[str, Path]:
    """Return the local agents. A host that has none can still have the record, in a shared home folder."""
    try:
        return local_agents(config.agents)
    except Unavailable as error:
        raise _Elsewhere(f"{error}; {_go_to(_host_of(grant))}") from None


def _check_commands(records: list[CommandRecord], env: Mapping[str, str]) -> int:
    """Raise if a folder has gone. Return a shell's exit code if a program cannot be started, and otherwise 0."""
    for folder, program, anywhere in dict.fromkeys((each.folder, each.words[0], each.anywhere) for each in records):
        try:
            with contextlib.chdir(folder):
                if not anywhere and not shutil.which(program, path=env.get("PATH")):
                    return report_exec_failure(program, "Permission denied", env.get("PATH"))
        except OSError as error:
            raise BadInput(
                f"its folder {folder} cannot be entered on {os.uname().nodename}: {error.strerror}"
            ) from None
    return 0


def _changed_request(grant: Grant, flags: Mapping[str, Any], *, detach: bool) -> dict[str, Any]:
    """Return the grant's request with the flags laid over it. Tags are added to the old ones; other flags replace."""
    request = dict(grant.request or {})
    if any(size in flags for size in _SIZES):  # A request has only one kind of size.
        request = {key: value for key, value in request.items() if key not in _SIZES}
    kept = {key: value for key, value in request.get("tags", {}).items() if key not in (EARLIER_TAG, REPLACES_TAG)}
    tags = kept | flags.get("tags", {})
    if detach:
        # The default ttl of a foreground command is too short for one that a dispatcher renews.
        if DETACHED_TAG not in grant.tags and grant.ttl_seconds == parse_duration(run.FOREGROUND_TTL):
            request["ttl"] = submit.TTL
        tags[DETACHED_TAG] = os.uname().nodename
    request |= {**flags, "tags": tags}
    return {key: value for key, value in request.items() if value not in ("", [""])}


def _renamed(requests: list[dict[str, Any]], name: str, *, is_sweep: bool) -> list[dict[str, Any]]:
    """Return the requests as a new sweep of that name, numbered from 1, or as one job that is in no sweep."""
    if is_sweep:
        numbered = zip(requests, sweep.request_fields(name, len(requests), {}), strict=True)
        return [request | fields | {"tags": request["tags"] | fields["tags"]} for request, fields in numbered]
    (request,) = requests
    tags = {key: value for key, value in request["tags"].items() if key not in (NAME_TAG, SIZE_TAG)}
    alone = {key: value for key, value in request.items() if key != "max_running"}
    return [alone | {"name": name, "tags": tags}]


def _on_this_host(request: dict[str, Any], agents: Mapping[str, Path], *, keep_hosts: bool) -> dict[str, Any]:
    """Return the request limited to this host, in place of the host to which an earlier `run` had tied it."""
    if not keep_hosts and agents.keys().isdisjoint(request.get("hosts", ())):
        request = {key: value for key, value in request.items() if key != "hosts"}
    return run.restrict_to_this_host(request, agents)


def _detached_jobs(records: list[CommandRecord], env: Mapping[str, str]) -> list[DetachedJob]:
    cpus = sorted(os.sched_getaffinity(0))
    here = ProcessContext.capture()
    folders = {record.folder for record in records}  # A large sweep shares one copy of the environment.
    contexts = {folder: here._replace(folder=folder, env={**here.env, "PWD": folder, **env}) for folder in folders}
    return [
        DetachedJob(
            Command(record.words, record.indices),
            contexts[record.folder],
            record.anywhere,
            record.log_limit_mib or logs.DEFAULT_LIMIT_MIB,
            cpus,
        )
        for record in records
    ]
