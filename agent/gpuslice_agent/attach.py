"""The Unix socket by which `run` and `exec` join a slot. Who is asking comes from the kernel."""

import asyncio
import socket
import struct
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from gpuslice_agent.slots import Slots
from gpuslice_shared.errors import Denied
from gpuslice_shared.local import short_path
from gpuslice_shared.wire import Part

_CREDENTIALS = struct.Struct("iII")


class _Question(Part):
    op: Literal["host", "attach"]
    slot: str = ""
    supervises: bool = False


class _Answer(Part):
    host: str
    error: str | None = None


async def listen(path: Path, host: str, slots: Slots) -> asyncio.Server:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError):  # a time-out, a broken pipe, or a line past the limit
            peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, uid, _ = _CREDENTIALS.unpack(peer)
            line, error = await asyncio.wait_for(reader.readline(), 5), None
            try:
                question = _Question.model_validate_json(line)
                if question.op == "attach":
                    slots.attach(question.slot, pid, uid, supervises=question.supervises)
            except ValidationError:
                error = "the agent does not understand that message"
            except Denied as denied:
                error = str(denied)
            writer.write(_Answer(host=host, error=error).model_dump_json(exclude_none=True).encode() + b"\n")

    path.unlink(missing_ok=True)
    sock = socket.socket(socket.AF_UNIX)
    with short_path(path) as address:
        sock.bind(address)
    path.chmod(0o666)
    return await asyncio.start_unix_server(serve, sock=sock, limit=4096)
