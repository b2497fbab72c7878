"""`gpuslice up`: configures a broker, a placer and agents on loopback, and keeps them running."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from gpuslice._models import Host
from gpuslice._sync import Client
from gpuslice_admin.local import sharing
from gpuslice_admin.local.child import Child
from gpuslice_admin.site import mosquitto
from gpuslice_shared.base import atomic_files, tokens
from gpuslice_shared.base.agent_socket import DEFAULT_SOCKET
from gpuslice_shared.base.errors import BadInput, Error, Unavailable
from gpuslice_shared.base.units import counted
from gpuslice_shared.base.users import user_name
from gpuslice_shared.base.yaml_files import as_yaml, read_mapping
from gpuslice_shared.protocol.messages import MAX_MESSAGE_BYTES

PYTHON = (sys.executable, "-P", "-m")


@dataclass(frozen=True)
class LocalHost:
    """A host whose agent `up` runs: this machine, or a simulated host."""

    name: str
    command: Callable[[Path], Sequence[str]]  # It makes the agent's command line from the path of its config.
    config: dict[str, Any]  # Further keys for agent.yaml.


def host_folder(folder: Path, name: str) -> Path:
    return folder / "hosts" / name


def dashboard_address(folder: Path) -> str:
    """Return the dashboard's URL, with a read-only token after the #, which a browser sends to no server."""
    return f"{_dashboard_origin(folder)}/#token={read_mapping(folder / 'up.json')['viewer']}"


def _dashboard_origin(folder: Path) -> str:
    return f"http://127.0.0.1:{read_mapping(folder / 'up.json')['ports']['dashboard']}"


def claim(folder: Path) -> IO[str]:
    """Make the folder and lock it against another `up`. Closing the returned file releases the lock."""
    for part in (folder, folder / "run", folder / "log"):
        part.mkdir(0o700, parents=True, exist_ok=True)
    return atomic_files.lock(folder / "run" / "lock", "`gpuslice up`")


def run(folder: Path, hosts: Sequence[LocalHost], settings: dict[str, Any], broker: str) -> None:
    """Run the cluster until a signal ends it. The folder must be claimed, and `settings` go into placer.yaml.

    client.yaml and run/dashboard.url exist only while the cluster is ready, so scripts and tests can wait for them.
    """
    stop = _stop_on_signals()
    client_path = folder / "client.yaml"
    url_path = folder / "run" / "dashboard.url"
    for path in (client_path, url_path):
        path.unlink(missing_ok=True)
    commands, client_config, metrics = _configure(folder, hosts, settings, broker)
    has_local_users = settings.get("local_users") is not None
    if has_local_users:
        sharing.open_folder(folder, client_config)
    children: list[Child] = []
    try:
        for name, command in commands.items():
            children.append(Child(name, command, folder))
        gpus = _await_hosts(client_config, {host.name for host in hosts}, children, stop)
        if not stop.is_set():
            if has_local_users:
                sharing.write_configs(client_config)
            atomic_files.write_private(url_path, f"{_dashboard_origin(folder)}\n")
            _write_yaml(client_path, client_config)
            print(f"gpuslice is up with {counted(len(hosts), 'host')} and {gpus}. Ctrl-C stops it.")
            _print_addresses(folder, client_config["placer"], metrics, has_local_users=has_local_users)
        while not stop.wait(0.1):
            for child in children:
                child.keep_running()
    finally:
        for path in (client_path, url_path, *sharing.config_paths(client_config)):
            path.unlink(missing_ok=True)
        for group in (children[1:], children[:1]):  # The broker stops last, so that the others can sign off.
            for child in group:
                child.process.terminate()
            for child in group:
                child.wait()


def _stop_on_signals() -> threading.Event:
    """Return an event that is set when a signal tells `up` to end."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
            signal.signal(number, lambda *_: stop.set())
    return stop


def _print_addresses(folder: Path, placer: str, metrics: str, *, has_local_users: bool) -> None:
    print(f"  placer {placer}, metrics http://{metrics}/metrics, logs in {folder / 'log'}")
    print(f"  dashboard {dashboard_address(folder)}")
    print("    that link only looks; `gpuslice dashboard` prints one for your own jobs and actions")
    if has_local_users:
        print(f"  users without a token name {host_folder(folder, 'HOST') / 'client.yaml'} in GPUSLICE_CONFIG")
    print(f"  export GPUSLICE_CONFIG={folder / 'client.yaml'}", flush=True)


def _await_hosts(config: dict[str, Any], names: set[str], children: list[Child], stop: threading.Event) -> str:
    """Wait until the named hosts are up, and return their GPU count in words. Return "" if `stop` is set first."""
    deadline = time.monotonic() + 60 + 5 * len(names)
    with Client(address=config["placer"], token=config["token"], patience=0) as client:
        while not stop.wait(0.1):
            for child in children:
                if child.process.poll() is not None:
                    raise Error(f"{child.name} could not start: {child.cause_of_exit()}")
            with suppress(Unavailable):
                hosts = _current_hosts(client, names)
                if sum(host.state == "up" for host in hosts) == len(names):
                    noun = "simulated GPU" if hosts[0].simulated else "GPU"
                    return counted(sum(len(host.gpus) for host in hosts), noun)
            if time.monotonic() > deadline:
                raise Error(f"not every host came up; see the logs in {children[0].log.parent}")
    return ""


def _current_hosts(client: Client, names: set[str]) -> list[Host]:
    """Return the named hosts that the placer knows. Remove simulated hosts that have left the fleet file."""
    known = client.status().hosts
    for host in known:
        if host.simulated and host.name not in names:
            client.manage_host(host.name, "remove")
    hosts = [host for host in known if host.name in names]
    for host in hosts:
        if host.state == "down" and any("accept_cluster" in problem for problem in host.problems):
            raise Error(f"host {host.name} belongs to a placer whose database is gone; use a new --dir")
    return hosts


def _configure(
    folder: Path, hosts: Sequence[LocalHost], settings: dict[str, Any], broker: str
) -> tuple[dict[str, Sequence[str]], dict[str, Any], str]:
    """Write every daemon's config. Return their commands, the broker's first; client.yaml; and the metrics address.

    up.json keeps the secrets and the ports from run to run, so that clients carry on over a restart.
    """
    kept_path = folder / "up.json"
    kept = read_mapping(kept_path) if kept_path.exists() else {}
    password, token, viewer = (kept.get(key) or secrets.token_hex(24) for key in ("password", "token", "viewer"))
    earlier_ports = {name: int(port) for name, port in kept.get("ports", {}).items()}
    listeners = ["broker", "placer", "metrics", "dashboard", *(f"metrics-{host.name}" for host in hosts)]
    ports = _choose_ports(earlier_ports, listeners)
    kept = {"password": password, "token": token, "viewer": viewer, "ports": ports}
    atomic_files.write_private(kept_path, json.dumps(kept))
    address = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
    login = {"address": address["broker"], "username": "gpuslice", "password": password}
    placer = {
        "broker": login,
        "listen": address["placer"],
        "metrics": address["metrics"],
        "dashboard": address["dashboard"],
        "http_api": True,
        "state_dir": str(folder / "placer"),
        "host_timeout": "10s",
        **settings,
        "tokens": [
            {"sha256": tokens.digest(token), "user": user_name(os.geteuid()), "role": "admin"},
            {"sha256": tokens.digest(viewer), "user": "dashboard", "role": "viewer"},
        ],
    }
    commands: dict[str, Sequence[str]] = {}
    if broker == "mosquitto":
        commands["broker"] = mosquitto_command(folder, ports["broker"], "gpuslice", password)
    else:
        commands["broker"] = [*PYTHON, "gpuslice_placer.broker", str(_write_yaml(folder / "broker.yaml", login))]
    commands["placer"] = [*PYTHON, "gpuslice", "placer", "--config", str(_write_yaml(folder / "placer.yaml", placer))]
    for host in hosts:
        agent_folder = host_folder(folder, host.name)
        agent_folder.mkdir(parents=True, exist_ok=True)
        config = {
            "host": host.name,
            "broker": dict(login),
            "metrics": address[f"metrics-{host.name}"],
            "heartbeat": "2s",
            "state_dir": str(agent_folder / "state"),
            "runtime_dir": str(agent_folder),
            **host.config,
        }
        commands[f"agent-{host.name}"] = host.command(_write_yaml(agent_folder / "agent.yaml", config))
    agents = {host.name: str(host_folder(folder, host.name) / DEFAULT_SOCKET.name) for host in hosts}
    return commands, {"placer": address["placer"], "token": token, "agents": agents}, address["metrics"]


def mosquitto_command(folder: Path, port: int, username: str, password: str) -> list[str]:
    """Write a config and a password file for a Mosquitto on loopback, and return the command that runs it."""
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"])
    program, hasher = (shutil.which(name, path=path) for name in ("mosquitto", "mosquitto_passwd"))
    if not (program and hasher):
        raise BadInput("--broker: Mosquitto is not installed; leave the flag out to use the embedded broker")
    passwords = folder / "mosquitto.passwd"
    config = folder / "mosquitto.conf"
    atomic_files.write_private(passwords, f"{username}:{password}\n")
    subprocess.run([hasher, "-U", passwords], check=True, umask=0o077)
    settings = [
        f"listener {port} 127.0.0.1",
        "allow_anonymous false",
        mosquitto.file_setting("password_file", passwords, mosquitto.find_plugin("password_file", program)),
        f"max_packet_size {MAX_MESSAGE_BYTES + 1024}",  # From Mosquitto 2.1 the default is less.
        "set_tcp_nodelay true",
    ]
    # Without `user`, a Mosquitto that root starts would switch to a user who cannot read its files.
    atomic_files.write_private(config, "\n".join([*settings, f"user {user_name(os.geteuid())}", ""]))
    return [program, "-c", str(config)]


def _choose_ports(before: dict[str, int], names: list[str]) -> dict[str, int]:
    """Return a free port for each name: the one that it had before, if that is still free."""
    ports = {}
    with ExitStack() as bound:  # All stay bound until the end, so that no two names get the same port.
        # Names that had a port go first, so that a new name cannot take it.
        for name in sorted(names, key=lambda name: name not in before):
            try:
                sock = socket.create_server(("127.0.0.1", before.get(name, 0)))
            except OSError:
                sock = socket.create_server(("127.0.0.1", 0))
            ports[name] = bound.enter_context(sock).getsockname()[1]
    return ports


def _write_yaml(path: Path, content: dict[str, Any]) -> Path:
    atomic_files.write_private(path, as_yaml(content))
    return path
