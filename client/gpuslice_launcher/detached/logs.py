"""The logs of detached jobs, with a limit on the size of each and on the size of all together.

Each job has a private folder, `jobs/GRANT_ID/` in the user's state directory. Processes of other releases use the same
folders, so these names must not change:

- `job.json` has the grant's name and creation time, so that a log can be found without the placer. It also has the
  key of the attempt that made the grant, with which the dispatcher can withdraw it.
- `lock` is locked by the job's supervisor for as long as that runs.
- `log.OFFSET` is a segment of the output. OFFSET is the count of bytes that came before it.
- `started.SLOT_ID` is the dispatcher's record that it has started the command in that slot.
"""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from gpuslice._config import default_dir
from gpuslice._models import Grant
from gpuslice_launcher.process.pipes import write_all
from gpuslice_shared.base.units import MIB

DEFAULT_LIMIT_MIB = 64
_SEGMENTS_PER_LOG = 4  # A log that is full drops its oldest segment whole.
_GAP_NOTICE = b"gpuslice: output was dropped here, since the log had reached its limit\n"

# These two limits apply to the logs of jobs that have ended.
_MAX_AGE_S = 30 * 86400
_MAX_TOTAL_BYTES = 1024 * MIB


def _root() -> Path:
    return default_dir() / "jobs"


def make_private_folder(path: Path) -> None:
    """Create the folder and the two above it, where they are missing, so that only this user can enter them."""
    for folder in (path.parent.parent, path.parent, path):
        folder.mkdir(0o700, parents=True, exist_ok=True)


def open_private(path: Path, flags: int = 0) -> int:
    """Open the file for appending, and return its descriptor. A new file is readable only by this user."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | flags, 0o600)


def try_lock(path: Path, kind: int = fcntl.LOCK_EX) -> IO[bytes] | None:
    """Lock the file without waiting. Return the open file, or None if another process holds the lock.

    The lock is held until the file is closed in every process that has inherited it.
    """
    file = os.fdopen(open_private(path), "ab")
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


class JobLog:
    """One job's output, stored as a few segment files. An instance either writes the log or reads it.

    Segments are named by their offset in the whole output, so that a reader keeps its place as old ones are deleted.
    """

    def __init__(self, folder: Path, limit_mib: int = DEFAULT_LIMIT_MIB) -> None:
        self.folder = folder
        self._segment_size = limit_mib * MIB // _SEGMENTS_PER_LOG
        self._position = 0  # The offset, in the whole output, of the next byte to write or read.
        self._segment_fd: int | None = None  # The segment that is being written.
        self._segment_start = 0  # The offset of that segment's first byte.

    @classmethod
    def with_id(cls, grant_id: str, limit_mib: int = DEFAULT_LIMIT_MIB) -> "JobLog":
        """Return the log of the grant's job. Its folder need not exist."""
        return cls(_root() / grant_id, limit_mib)

    @classmethod
    def create(cls, grant: Grant, attempt: str) -> "JobLog":
        """Create the folder of a new job's log."""
        log = cls.with_id(grant.id)
        make_private_folder(log.folder)
        metadata = {"format": 1, "name": grant.name, "created_at": grant.created_at, "attempt": attempt}
        with os.fdopen(open_private(log.folder / "job.json"), "w") as file:
            json.dump(metadata, file)
        return log

    @classmethod
    def named(cls, name: str) -> "JobLog | None":
        """Return the log of the newest job whose grant has that name or id, without asking the placer."""
        matches = []
        for path in _root().glob("*/job.json"):
            with suppress(OSError, ValueError):
                metadata = json.loads(path.read_bytes())
                if name in (metadata["name"], path.parent.name):
                    matches.append((metadata["created_at"], path.parent))
        if not matches:
            return None
        _, newest_folder = max(matches)
        return cls(newest_folder)

    def attempt(self) -> str | None:
        """Return the key of the attempt that made the job's grant. Release 0.3.0 did not keep it."""
        with suppress(OSError, ValueError):
            key: str | None = json.loads((self.folder / "job.json").read_bytes()).get("attempt")
            return key
        return None

    @property
    def lock(self) -> Path:
        """The file that the job's supervisor keeps locked."""
        return self.folder / "lock"

    def start_marker(self, slot_id: str) -> Path:
        """Return the file whose presence keeps the job's command from starting in that slot a second time."""
        return self.folder / f"started.{slot_id}"

    @property
    def has_writer(self) -> bool:
        """Whether a supervisor is running, and so may write more output."""
        if not self.lock.exists():
            return False
        probe = try_lock(self.lock, fcntl.LOCK_SH)
        if probe is None:
            return True
        probe.close()
        return False

    def write(self, data: bytes) -> None:
        """Append the command's output, starting new segments as needed. Only the job's supervisor calls this."""
        while data:
            if self._segment_fd is None or self._room_in_segment() <= 0:
                self._open_segment()
            assert self._segment_fd is not None
            written = os.write(self._segment_fd, data[: self._room_in_segment()])
            self._position += written
            data = data[written:]

    def close(self) -> None:
        """Close the segment that is being written."""
        if self._segment_fd is not None:
            os.close(self._segment_fd)
            self._segment_fd = None

    def note(self, message: str) -> None:
        """Append a line from a process other than the supervisor. A failure to write it is ignored."""
        with suppress(OSError):
            newest = self._segment_path(max(self._segment_starts(), default=0))
            with os.fdopen(open_private(newest), "ab") as file:
                write_all(file.fileno(), f"gpuslice: {message}\n".encode())

    def read(self) -> Iterator[bytes]:
        """Yield the output that has come since the last call, with a notice wherever some was dropped."""
        for start in self._segment_starts():
            with suppress(FileNotFoundError), self._segment_path(start).open("rb") as file:
                if start > self._position:
                    self._position = start
                    yield _GAP_NOTICE
                file.seek(self._position - start)
                while data := file.read(MIB):
                    self._position += len(data)
                    yield data

    def skip_to_last(self, lines: int) -> None:
        """Make `read` begin at the last `lines` lines, as `tail` counts them. Only the log's end is read for that."""
        for count, (offset, block) in enumerate(self._blocks_backwards()):
            if lines == 0:
                self._position = offset + len(block)
                return
            end = len(block) - 1 if count == 0 else len(block)  # A newline at the very end begins no line.
            while (end := block.rfind(b"\n", 0, end)) >= 0:
                lines -= 1
                if lines == 0:
                    self._position = offset + end + 1
                    return

    def _blocks_backwards(self) -> Iterator[tuple[int, bytes]]:
        """Yield the output in blocks, the newest first, each with its offset in the whole output."""
        for start in reversed(self._segment_starts()):
            with suppress(FileNotFoundError), self._segment_path(start).open("rb") as file:
                for offset in reversed(range(0, file.seek(0, os.SEEK_END), MIB)):
                    file.seek(offset)
                    yield start + offset, file.read(MIB)

    def _room_in_segment(self) -> int:
        return self._segment_start + self._segment_size - self._position

    def _open_segment(self) -> None:
        """Open the newest segment for writing, or a new one if that is full, and delete those beyond the limit."""
        starts = self._segment_starts() or [0]
        newest = self._segment_path(starts[-1])
        size = newest.stat().st_size if newest.exists() else 0
        if size >= self._segment_size:
            starts.append(starts[-1] + size)
            size = 0
        for start in starts[:-_SEGMENTS_PER_LOG]:
            self._segment_path(start).unlink(missing_ok=True)
        descriptor = open_private(self._segment_path(starts[-1]))
        self.close()
        self._segment_fd = descriptor
        self._segment_start = starts[-1]
        self._position = starts[-1] + size

    def _segment_path(self, start: int) -> Path:
        return self.folder / f"log.{start}"

    def _segment_starts(self) -> list[int]:
        """Return the offsets of the segments on disk, oldest first."""
        suffixes = (path.suffix[1:] for path in self.folder.glob("log.*"))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())


def prune(live_grant_ids: set[str], root: Path | None = None) -> None:
    """Delete the logs of ended jobs that are too old, and then the oldest ones beyond the limit on their total size.

    The newest of them is never deleted for its size. `root` is the folder of the logs, if they are not jobs'.
    """
    ended = []
    for folder in (root or _root()).glob("*"):
        with suppress(OSError, ValueError):
            if folder.name not in live_grant_ids and (folder / "job.json").exists() and not JobLog(folder).has_writer:
                files = [path.stat() for path in folder.iterdir()]
                written_at = max(file.st_mtime for file in files)
                size = sum(file.st_size for file in files)
                ended.append((written_at, size, folder))

    total_size = 0
    for newer_count, (written_at, size, folder) in enumerate(sorted(ended, reverse=True)):
        total_size += size
        over_size_limit = newer_count > 0 and total_size > _MAX_TOTAL_BYTES
        too_old = written_at < time.time() - _MAX_AGE_S
        if over_size_limit or too_old:
            shutil.rmtree(folder, ignore_errors=True)
