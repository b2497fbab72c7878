"""Passes bytes on through file descriptors: from a pipe, to a descriptor, or as an unnamed file."""

import fcntl
import os
import select
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def copying(source: int, write: Callable[[bytes], object]) -> Iterator[None]:
    """Pass everything that arrives on the pipe `source` to `write`, in a thread, until the block ends.

    It does not wait for other processes that hold the pipe open, but what is in the pipe at the end is still copied.
    Data that cannot be written is dropped, so that the command runs on.
    """
    # Closing this pipe's writing end wakes the thread, and tells it to stop.
    stop_reader, stop_writer = os.pipe()

    def copy() -> None:
        pipe_size = fcntl.fcntl(source, fcntl.F_GETPIPE_SZ)  # One read of this size empties the pipe.
        stopping = False
        while not stopping:
            ready = select.select([source, stop_reader], [], [])[0]
            stopping = stop_reader in ready
            if source not in ready:
                return
            data = os.read(source, pipe_size)
            if not data:
                return
            try:
                write(data)
            except BrokenPipeError:  # The final reader has gone, and the command should learn that as from any pipe.
                os.close(source)
                return
            except OSError:
                continue

    thread = threading.Thread(target=copy, name="gpuslice output", daemon=True)
    thread.start()
    try:
        yield
    finally:
        os.close(stop_writer)
        thread.join()
        os.close(stop_reader)


def write_all(target: int, data: bytes) -> None:
    """Write all of `data` to the descriptor, however many calls that takes."""
    while data:
        written = os.write(target, data)
        data = data[written:]


def unnamed_file(data: bytes) -> str:
    """Return a path to a private file with this content, which lasts as long as this process, even across an exec."""
    with tempfile.TemporaryFile() as file:
        file.write(data)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return f"/proc/self/fd/{descriptor}"
