"""A stand-in for nvidia-cuda-mps-control: a real daemon and server process, on simulated GPUs.

Its files, log lines and errors follow those of driver 535's daemon. What newer drivers add follows NVIDIA's manual.
"""

import fcntl
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpuslice_shared.base import procs
from gpuslice_shared.base.agent_socket import short_path
from gpuslice_sim import cuda, releases
from gpuslice_sim.host import HOST_VARIABLE, MPS_SERVER, SimHost

_SERVER_MIB = 28
_INITIALIZING_S = 0.15  # For this long a new server is listed, but does not yet hold its GPU.
_IDLE_S = 2  # An idle daemon checks this often that its folder still exists.


def _folder(kind: str = "PIPE") -> Path:
    """Return MPS's folder of pipes or of logs, as the environment names it."""
    return Path(os.environ.get(f"CUDA_MPS_{kind}_DIRECTORY", "/nonexistent"))


def _log(program: str, message: str) -> None:
    with suppress(FileNotFoundError), (_folder("LOG") / f"{program.lower()}.log").open("a") as log:
        print(f"[{time.strftime('%F %T')}.000 {program} {os.getpid()}] {message}", file=log)


def ask(command: str, pipe_folder: Path | None = None) -> str | None:
    """Send one command to the control daemon, and return its answer, or None if no daemon answers."""
    control = (pipe_folder or _folder()) / "control"
    with suppress(OSError), socket.socket(socket.AF_UNIX) as sock, short_path(control) as address:
        sock.connect(address)
        sock.sendall(command.encode() + b"\n")
        with sock.makefile() as answer:
            return answer.read()
    return None


class _Daemon:
    """The control daemon of one GPU, with at most one server."""

    def __init__(self, listener: socket.socket, host: SimHost) -> None:
        self._listener, self._host = listener, host
        self._server: subprocess.Popen[bytes] | None = None
        self._ready_at: float | None = None  # It is set only while the server is initializing.
        self._clients: list[procs.Proc] = []

    def serve(self) -> None:
        """Answer until told to quit, or until the folder is removed, so that no test leaves a daemon behind."""
        command = ""
        while command != "quit" and _folder().exists():
            self._listener.settimeout(_IDLE_S if self._ready_at is None else 0.01)
            with suppress(OSError), self._listener.accept()[0] as peer, peer.makefile() as lines:
                command = lines.readline().strip()
                _log("Control", f"Cmd:{command}")
                self._reap()
                peer.sendall(self._answer(*command.split()).encode())
            if self._ready_at is not None and time.monotonic() >= self._ready_at:
                self._finish_start()

    def _answer(self, verb: str = "", *args: str) -> str:
        """Carry out a command. `connect` is the simulator's own: it stands for a client's binary handshake."""
        if verb == "start_server":
            self._start_server()
        elif verb == "connect":
            return self._connect(int(args[0]))
        elif verb == "get_server_list":
            return f"{self._server.pid}\n" if self._server else ""
        elif verb == "get_server_status" and releases.has_newer_mps_control(self._host.read().driver):
            return self._status(int(args[0]))
        elif verb == "get_client_list":
            return "".join(f"{client.pid}\n" for client in self._clients if client.alive())
        elif verb == "terminate_client" and releases.terminates_mps_clients(self._host.read().driver):
            cuda.drop(self._host, int(args[1]))
            return "0\n"
        elif verb != "quit":
            return f'Unknown command "{verb}"\n'
        return ""

    def _connect(self, pid: int) -> str:
        """Serve a client's `cuInit`: start a server if there is none, and answer "ok" once that is ready."""
        self._start_server()
        if self._ready_at is not None:
            self._finish_start()
        client = procs.find(pid)
        if self._server and client:
            self._clients.append(client)
            return "ok"
        return ""

    def _status(self, pid: int) -> str:
        if self._server is None or self._server.pid != pid:
            return f"Server {pid} not found\n"
        if self._ready_at is not None:
            return "INITIALIZING\n"
        state = self._host.read()
        found = cuda.locate(state, os.environ["CUDA_VISIBLE_DEVICES"])
        return "FAULT\n" if found and state.gpus[found[0]].mps_fault else "ACTIVE\n"

    def _start_server(self) -> None:
        if self._server:
            return
        # Like the real daemon, it looks for the server on PATH. The server exits when its input closes.
        self._server = subprocess.Popen(["sh", "-c", f"exec {MPS_SERVER}"], stdin=subprocess.PIPE)
        self._ready_at = time.monotonic() + _INITIALIZING_S
        _log("Control", f"Starting new server {self._server.pid} for user {os.getuid()}")

    def _finish_start(self) -> None:
        """Give the new server its context on the GPU. If CUDA refuses, log the reason and end the server."""
        self._reap()
        self._ready_at = None
        server = self._server
        if server is None:
            return
        try:
            cuda.hold(self._host, os.environ["CUDA_VISIBLE_DEVICES"].split(","), _SERVER_MIB, pid=server.pid)
        except cuda.CudaError as error:
            _log("Server", f"Failed to start : {error}")
            server.communicate()
            self._reap()
        else:
            _log("Control", f"NEW SERVER {server.pid}: Ready")

    def _reap(self) -> None:
        """Forget the server if it has exited."""
        if self._server and self._server.poll() is not None:
            _log("Control", f"Server {self._server.pid} exited with status 1")
            self._server = self._ready_at = None


def _start_daemon(flags: list[str]) -> int:
    """Fork the daemon, as `nvidia-cuda-mps-control -d` does, and return the exit status."""
    host = SimHost(Path(os.environ[HOST_VARIABLE]))
    is_newer = releases.has_newer_mps_control(host.read().driver)
    known = {"-d", "-multiuser-server"} if is_newer else {"-d"}
    if not known.issuperset(flags):
        return 1  # The real daemon prints nothing either.
    if ask("get_server_list") is not None:
        print("An instance of this daemon is already running", file=sys.stderr)
        return 1
    if os.fork():  # As with the real one, the command returns before the daemon is ready.
        return 0
    os.setsid()
    with (_folder() / "control_lock").open("w") as lock, socket.socket(socket.AF_UNIX) as listener:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if is_newer:
            (_folder() / "nvidia-cuda-mps-control.pid").write_text(f"{os.getpid()}\n")
        (_folder() / "control").unlink(missing_ok=True)
        with short_path(_folder() / "control") as address:
            listener.bind(address)
        listener.listen()
        _Daemon(listener, host).serve()
    return 0


def main() -> int:
    """Start the daemon if `-d` is given. Otherwise send it each line of the input as a command."""
    if "-d" in sys.argv:
        return _start_daemon(sys.argv[1:])
    for line in sys.stdin:
        if (answer := ask(line.strip())) is None:
            print("Cannot find MPS control daemon process", file=sys.stderr)
            return 1
        print(answer, end="")
    return 0


if __name__ == "__main__":
    sys.exit(main())
