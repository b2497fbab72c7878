"""Sweeps: one command over a list of arguments, like a job array in Slurm.

The sweep NAME is the grants NAME-1, NAME-2 and so on, with tags that give the sweep's name and size. A program may also
make a sweep of any grants, by the first of those tags alone.
"""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from gpuslice import _models
from gpuslice._bulk import Bulk
from gpuslice._models import Grant
from gpuslice._operations import Unsupported
from gpuslice._sync import Client
from gpuslice_shared.base.errors import BadInput, Conflict, NotFound
from gpuslice_shared.base.namesakes import meant_by
from gpuslice_shared.base.progress import Progress
from gpuslice_shared.base.shell_words import BadLine, ends_row, split_rows
from gpuslice_shared.base.states import STATES
from gpuslice_shared.base.sweeps import NAME_TAG, SIZE_TAG
from gpuslice_shared.base.units import MIB, some

MAX_JOBS = 50_000
MAX_FILE_BYTES = 16 * MIB
_MAX_LINE_LENGTH = 2**17  # Linux allows one argument of a command no more bytes than this.
_MAX_USERS_NAMED = 10
_PLACEHOLDER = "{}"
_SIZE = re.compile(r"[0-9]{1,6}")  # Anyone can set that tag, so a huge size is not believed.

_Found = TypeVar("_Found")


class _UnrecordedSweep(NamedTuple):
    """A sweep that is known only by its jobs, since it ran under a placer of release 0.3.0."""

    id: str
    user: str
    created_at: float
    ended_at: float | None
    jobs: list[Grant]


def parse(data: bytes, file_name: str) -> list[list[str]]:
    """Return the words of each job in a sweep file: those of one line, and of the lines that it continues on."""
    if len(data) > MAX_FILE_BYTES:
        raise BadInput(f"{file_name}: a sweep's file may have {MAX_FILE_BYTES // MIB} MiB, and this one has more")
    not_text = BadInput(f"{file_name}: this is not UTF-8 text; save it as that")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:  # UTF-16 without a byte order mark can decode as UTF-8, with NULs between the letters.
        raise not_text
    lines = re.sub(r"(?<!\r)\r++\n", "\n", text).splitlines()
    # Splitting is slow, so the limits are checked first.
    jobs = sum(map(ends_row, lines))
    check_size(jobs, file_name)
    for number, line in enumerate(lines, 1):
        if len(line) > _MAX_LINE_LENGTH and not line.lstrip().startswith("#"):
            raise BadInput(
                f"{file_name}:{number}: a line may have {_MAX_LINE_LENGTH:,} characters, and this one has {len(line):,}"
            )
    try:
        with Progress(f"reading {file_name}", jobs) as progress:
            rows = list(progress.each(split_rows("\n".join(lines))))
    except BadLine as error:
        raise BadInput(f"{file_name}:{error.number}: {error}") from None
    if not rows:
        raise BadInput(f"{file_name}: it has no line of arguments")
    check_size(len(rows), file_name)
    return rows


def check_size(jobs: int, source: str) -> None:
    """Raise BadInput if a sweep has too many jobs. `source` is the file or flag that they come from."""
    if jobs > MAX_JOBS:
        raise BadInput(f"{source}: a sweep may have {MAX_JOBS:,} jobs, and this one has {jobs:,}; split it")


def expand(command: Sequence[str], row: Sequence[str]) -> list[str]:
    """Return the command with the row's words in place of each `{}`, or at its end if it has no `{}`."""
    if not any(_PLACEHOLDER in word for word in command):
        return [*command, *row]
    expanded: list[str] = []
    for word in command:
        if word == _PLACEHOLDER:
            expanded += row
        elif _PLACEHOLDER in word and len(row) > 1:
            raise BadInput(f"{word!r} has room for one word, and {shlex.join(row)!r} has {len(row)}; quote them as one")
        else:
            expanded.append(word.replace(_PLACEHOLDER, row[0]))
    return expanded


def request_fields(name: str, size: int, tags: dict[str, str]) -> list[dict[str, object]]:
    """Return the name and tags of each of a new sweep's requests."""
    tags = tags | {NAME_TAG: name, SIZE_TAG: str(size)}
    return [{"name": f"{name}-{number}", "tags": tags} for number in range(1, size + 1)]


def require_free_name(client: Client, name: str, user: str | None = None) -> None:
    """Raise Conflict if the user's sweep of that name still has a live grant. The default user is the caller."""
    if live := client.grants(user=user or client.info().user, tags={NAME_TAG: name}):
        raise Conflict(f"name: {live[0].name} of the sweep {name!r} is still {live[0].state}; choose another name")


def resolve_names(client: Client, names: Iterable[str]) -> list[Grant]:
    """Return the grants that the names stand for, each once. A name may be a grant's or a sweep's."""
    caller = client.info().user
    by_id = {grant.id: grant for name in names for grant in _resolve_name(client, caller, name)}
    return list(by_id.values())


def look_up(find: Callable[[str], _Found], name: str) -> _Found | Conflict | None:
    """Return what `find` finds by the name, or the error if several users have it, or None if nobody does."""
    try:
        return find(name)
    except (NotFound, Unsupported):
        return None
    except Conflict as error:
        return error


def _resolve_name(client: Client, caller: str, name: str) -> list[Grant]:
    """Return the grant, or the jobs of the sweep, that the name means to the caller."""
    grant = look_up(client.get, name)
    if isinstance(grant, Grant) and grant.id == name:
        return [grant]
    record = look_up(client.sweep, name)
    unrecorded = None
    if not (isinstance(record, _models.Sweep) and (record.id == name or record.user == caller)):
        unrecorded = look_up(lambda name: _unrecorded_sweep(client, caller, name, only_own=record is not None), name)
    found: list[Grant | _models.Sweep | _UnrecordedSweep | Conflict | None] = [grant, record, unrecorded]
    meant = meant_by(caller, name, found)
    if isinstance(meant, Grant):
        return [meant]
    if isinstance(meant, _UnrecordedSweep):
        return meant.jobs
    if meant and (jobs := _jobs_of(client, meant, name)):
        return jobs
    raise NotFound(f"name: no grant or sweep is named {name!r}")


def _jobs_of(client: Client, sweep: "_models.Sweep", name: str) -> list[Grant]:
    """Return the jobs of a recorded sweep. `name` is what the caller gave, which is its name or its id."""
    if name == sweep.id:
        return _jobs_by_tag(client, sweep)
    first = look_up(client.get, f"{name}-1")
    is_tagged = isinstance(first, Grant) and (first.user, first.tags.get(NAME_TAG)) == (sweep.user, name)
    if isinstance(first, Grant) and is_tagged and is_job_of(sweep, first):
        return _numbered_jobs(client, name, first) or _jobs_by_tag(client, sweep)
    jobs = _jobs_by_tag(client, sweep)
    return (_numbered_jobs(client, name, jobs[-1]) or jobs) if jobs else []


def _unrecorded_sweep(client: Client, caller: str, name: str, *, only_own: bool) -> _UnrecordedSweep | None:
    """Return the sweep of that name as its jobs' names and tags show it."""
    sample = _find_any_of_sweep(client, caller, name, only_own=only_own)
    if sample is None:
        return None
    jobs = _numbered_jobs(client, name, sample) or [sample]
    ended_at = None if any(job.live for job in jobs) else max(job.ended_at or job.created_at for job in jobs)
    return _UnrecordedSweep(sample.id, sample.user, sample.created_at, ended_at, jobs)


def is_job_of(sweep: "_models.Sweep", grant: Grant) -> bool:
    """Whether a grant with the sweep's user and tag is of this sweep, and not of an earlier or later one."""
    if grant.ended_at is None:
        return sweep.ended_at is None
    return sweep.created_at <= grant.ended_at and (sweep.ended_at is None or grant.ended_at <= sweep.ended_at)


def _find_any_of_sweep(client: Client, caller: str, name: str, *, only_own: bool) -> Grant | None:
    """Return one grant of the caller's newest sweep of that name, or else of the only other user's."""
    first = ambiguity = None
    try:
        candidates = (_find_grant(client, f"{name}-{number}") for number in (1, 2))
        first = next((grant for grant in candidates if grant and grant.tags.get(NAME_TAG) == name), None)
    except Conflict as error:
        ambiguity = error
    if first and first.user == caller:
        return first
    # The first jobs may have left the history, or their names may have been used again.
    live = {grant.user: grant for grant in client.grants(tags={NAME_TAG: name})}
    if caller in live or only_own:
        return live.get(caller)
    if len(live) > 1:
        users = some(sorted(live), _MAX_USERS_NAMED)
        raise Conflict(f"name: {users} each have a sweep named {name!r}; see `gpuslice list --user USER` for its ids")
    if ambiguity and not live:
        raise ambiguity
    return first or next(iter(live.values()), None)


def _numbered_jobs(client: Client, name: str, sample: Grant) -> list[Grant]:
    """Return the grants NAME-1, NAME-2 and so on of the sweep that `sample` belongs to, if it has a size.

    They are fetched by name, since a search by tag through all ended grants is slow. So a job that its user has run
    again, under the same name, counts as the sweep's. The search is left for names that other users have too.
    """
    size_tag = sample.tags.get(SIZE_TAG, "")
    if not _SIZE.fullmatch(size_tag):
        return []
    size = int(size_tag)
    names = [f"{name}-{number}" for number in range(1, size + 1)]
    with suppress(Conflict), Progress(f"looking up {name}", size) as progress:
        found = list(progress.each(Bulk(client).get(names)))
        if all(grant.user == sample.user for grant in found):
            return found
    tagged = client.grants(states=STATES, user=sample.user, tags={NAME_TAG: name}, limit=2 * MAX_JOBS)
    newest = {grant.name: grant for grant in sorted(tagged, key=lambda grant: grant.created_at)}
    return [newest[each] for each in names if each in newest]


def _jobs_by_tag(client: Client, sweep: "_models.Sweep") -> list[Grant]:
    """Return the jobs of a sweep, whatever their names, oldest first."""
    tagged = client.grants(states=STATES, user=sweep.user, tags={NAME_TAG: sweep.name}, limit=2 * MAX_JOBS)
    return sorted((job for job in tagged if is_job_of(sweep, job)), key=lambda job: job.created_at)


def _find_grant(client: Client, name: str) -> Grant | None:
    with suppress(NotFound):
        return client.get(name)
    return None
