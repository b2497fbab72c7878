"""The user's private record of the command and folder that each grant ran, for `show` and `rerun`.

Each record is the file `commands/GRANT_ID.json` in the user's state folder. The placer never sees it, since every
viewer can read a grant. It has no environment, which may hold secrets. Records are kept apart from the logs, so that a
large log does not push them out.
"""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuslice._config import default_dir
from gpuslice_shared.base.errors import Error
from gpuslice_shared.base.stderr import say

KEPT_DAYS = 90
_FORMAT = 1
_DAY_S = 86400


class CommandRecord(NamedTuple):
    """What `run` started, and how. The fields' names are the keys of the record's file."""

    words: list[str]  # The program and its arguments.
    folder: str  # The working directory.
    indices: bool  # As `run --indices`.
    anywhere: bool  # As `run --anywhere`.
    log_limit_mib: int | None  # None for a command that ran in the foreground, which has no log.


def _folder() -> Path:
    return default_dir() / "commands"


def save(records: Mapping[str, CommandRecord]) -> None:
    """Store the records, which are keyed by grant id. A failure is only reported, since a job runs without one."""
    try:
        folder = _folder()
        for each in (folder.parent, folder):
            each.mkdir(0o700, parents=True, exist_ok=True)
        for grant_id, record in records.items():
            descriptor = os.open(folder / f"{grant_id}.json", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with os.fdopen(descriptor, "w") as file:
                file.write(json.dumps({"format": _FORMAT} | record._asdict()))
        _prune_daily(folder)
    except (OSError, RuntimeError) as error:  # The second means that the user has no home folder.
        say(f"the command is not recorded for `show` and `rerun`: {error}")


def load(grant_id: str) -> CommandRecord | None:
    """Return the grant's record, or None if this user has none here. Raise Error if it cannot be read."""
    try:
        path = _folder() / f"{grant_id}.json"
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, RuntimeError):
        return None
    except OSError as error:
        raise Error(f"the record of its command cannot be read: {error}") from None
    with suppress(ValueError, KeyError, TypeError):
        fields = json.loads(data)
        if fields["format"] > _FORMAT:
            raise Error(f"{path} is from a newer gpuslice; upgrade it on this host")
        record = CommandRecord(*(fields[key] for key in CommandRecord._fields))
        if _is_sound(record):
            return record
    raise Error(f"the record of its command, {path}, is damaged")


def _is_sound(record: CommandRecord) -> bool:
    if not (isinstance(record.words, list) and record.words):
        return False
    has_texts = all(isinstance(text, str) and "\0" not in text for text in (*record.words, record.folder))
    return has_texts and (record.log_limit_mib is None or record.log_limit_mib > 0)


def _prune_daily(folder: Path) -> None:
    """Delete the records that are too old, unless that was done within the last day."""
    now = time.time()
    marker = folder / "pruned"
    if marker.exists() and marker.stat().st_mtime > now - _DAY_S:
        return
    marker.touch(0o600)
    for path in folder.glob("*.json"):
        with suppress(FileNotFoundError):  # Another `run` may be pruning too.
            if path.stat().st_mtime < now - KEPT_DAYS * _DAY_S:
                path.unlink()
