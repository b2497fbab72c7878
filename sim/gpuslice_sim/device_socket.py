"""The way to a simulated host's GPUs for users who may not write its files, as /dev/nvidia0 is on a real host.

The state file names processes that the agent may kill, so it cannot be open to everyone. Other users ask on this socket
instead, and the kernel says which process asks. The protocol is one line of JSON each way.
"""

import json
import socket
import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from gpuslice_shared.base.agent_socket import short_path
from gpuslice_sim import cuda, mps
from gpuslice_sim.host import DEVICE_SOCKET, SimHost

_CREDENTIALS = struct.Struct("iII")  # The pid, uid and gid of SO_PEERCRED.
_MAX_LINE_BYTES = 16_384


class _Connect(BaseModel):
    """A call to become a client of the MPS daemon in a folder."""

    op: Literal["connect"]
    pipe_folder: Path


class _Hold(BaseModel):
    """A call to allocate memory on each of some devices."""

    op: Literal["hold"]
    names: list[str]
    mib: int = Field(ge=0)
    kind: Literal["compute", "mps"]
    load: int = Field(ge=0, le=100)


class _Call(BaseModel):
    call: _Connect | _Hold


def _answer(folder: Path, line: bytes, pid: int) -> dict[str, object]:
    try:
        call = _Call.model_validate_json(line).call
        if isinstance(call, _Connect):
            pipes = call.pipe_folder.resolve()
            return {"connected": pipes.is_relative_to(folder.resolve()) and mps.ask(f"connect {pid}", pipes) == "ok"}
        cuda.hold(SimHost(folder), call.names, call.mib, kind=call.kind, pid=pid, load=call.load)
    except ValidationError:
        return {"error": "the simulated driver does not understand that call"}
    except cuda.CudaError as error:
        return {"error": str(error)}
    return {}


@contextmanager
def serving(folder: Path) -> Iterator[None]:
    """Serve the socket of the host in that folder, from threads of this process, while the block runs."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = 5

        def handle(self) -> None:
            with suppress(OSError, ValueError):
                peer = self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                answer = _answer(folder, self.rfile.readline(_MAX_LINE_BYTES), _CREDENTIALS.unpack(peer)[0])
                self.wfile.write(json.dumps(answer).encode() + b"\n")

    path = folder / DEVICE_SOCKET
    path.unlink(missing_ok=True)
    with short_path(path) as address, socketserver.ThreadingUnixStreamServer(address, Handler) as server:
        server.daemon_threads = True
        path.chmod(0o666)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
            path.unlink(missing_ok=True)
