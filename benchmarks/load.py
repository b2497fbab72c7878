"""Measures the placer under 1,000 hosts of 8 GPUs, which speak the real protocol through Mosquitto."""

import asyncio
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import psutil

from benchmarks.floor import echo
from benchmarks.overhead import verdict
from gpuslice import Client, Unavailable
from gpuslice_shared.base.yaml_files import read_mapping
from gpuslice_shared.v1 import placer_pb2 as pb
from gpuslice_shared.v1.placer_pb2_grpc import PlacerStub
from testkit.cluster import Cluster
from testkit.waiting import until

# `up` needs a host of its own. This one takes no GPU work.
FLEET = {"hosts": [{"name": "idle", "gpu": "H100-80GB", "gpus": 0}]}
FEW, MANY = 10, 1000
IDLE_SECONDS, BUSY_SECONDS, ACQUIRES, CALLERS = 30, 15, 3000, 64
# For each host, so that half of its GPUs are granted.
STANDING = [{"gpus": 2}, {"gpus": 1}, {"memory": "40GiB"}, {"memory": "20GiB"}, {"memory": "10GiB"}]


def allow_many_sockets() -> None:
    """Raise the limit on open files. Mosquitto inherits it, and needs a descriptor for each host."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)


def hosts_up(cluster: Cluster) -> int:
    time.sleep(0.2)  # Each call makes the placer walk the whole fleet.
    with suppress(OSError):
        return int(cluster.metrics()["gpuslice_hosts", "up"]) - 1
    return 0


@contextmanager
def fleet(hosts: int) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), FLEET, "mosquitto") as cluster:
        cluster.configure(host_timeout="20s")  # the default
        cluster.spawn(sys.executable, "-m", "benchmarks.crowd", folder, str(hosts), stderr=subprocess.DEVNULL)
        until(lambda: hosts_up(cluster) == hosts, 120)
        for _ in range(hosts // FEW):
            grants = cluster.client.submit_batch([request | {"ttl": "1h"} for request in STANDING] * FEW)
            assert {grant.state for grant in grants} == {"active"}
        yield cluster


def acquire_ms(client: Client) -> tuple[float, float]:
    """The median and the 99th percentile."""
    times = []
    for _ in range(ACQUIRES):
        began = time.perf_counter()
        grant = client.acquire(memory="1GiB")
        times.append(1000 * (time.perf_counter() - began))
        client.release(grant.id)
    return statistics.median(times), statistics.quantiles(times, n=100)[-1]


def idle(cluster: Cluster) -> list[bool]:
    time.sleep(10)  # The placer first learns its prices from the requests.
    placer = psutil.Process(cluster.pid("placer"))
    percent = placer.cpu_percent(IDLE_SECONDS)
    return [
        verdict("idle placer, CPU", percent, 30, "%", f"over {IDLE_SECONDS} s, with {MANY * len(STANDING):,} grants"),
        verdict("idle placer, memory", placer.memory_info().rss / 2**20, 500, " MiB", "resident"),
    ]


def restart(cluster: Cluster) -> bool:
    began = time.monotonic()
    cluster.kill("placer")

    def granted() -> bool:
        with suppress(Unavailable):
            return cluster.client.submit(memory="1GiB").state == "active"
        return False

    until(granted, 120)
    first = time.monotonic() - began
    until(lambda: hosts_up(cluster) == MANY, 120)
    return verdict("SIGKILL to the next grant", first, 10, " s", f"all hosts up after {time.monotonic() - began:.1f} s")


async def per_second(call: Callable[[], Awaitable[object]]) -> float:
    began, done = time.monotonic(), 0

    async def caller() -> None:
        nonlocal done
        while time.monotonic() < began + BUSY_SECONDS:
            await call()
            done += 1

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return done / (time.monotonic() - began)


async def throughput(cluster: Cluster, echo_address: str) -> bool:
    config, options = read_mapping(cluster.config), [("grpc.enable_http_proxy", 0)]
    token = (("authorization", f"Bearer {config['token']}"),)
    async with (
        grpc.aio.insecure_channel(config["placer"], options) as to_placer,
        grpc.aio.insecure_channel(echo_address, options) as to_echo,
    ):
        placer, bare = PlacerStub(to_placer), to_echo.unary_unary("/floor/Echo")

        async def acquire() -> pb.Grant:
            grant = await placer.Acquire(pb.AcquireRequest(request=pb.Request(memory="10GiB")), metadata=token)
            assert grant.state == "active", grant
            return grant

        async def cycle() -> None:
            await placer.Release(pb.ReleaseRequest(name=(await acquire()).id), metadata=token)

        calls, cycles, grants = [await per_second(call) for call in (lambda: bare(b"x" * 100), cycle, acquire)]
    rates = f"{calls:.0f} bare calls a second, and {grants:.0f} grants"
    return all(
        [
            verdict("bare gRPC calls for each grant", calls / grants, 5, "", rates),
            verdict("the same, with its release", calls / cycles, 5, "", f"{cycles:.0f} grants a second"),
        ]
    )


if __name__ == "__main__":
    allow_many_sockets()
    with fleet(FEW) as small:
        few = acquire_ms(small.client)
    with fleet(MANY) as large:
        held = idle(large)
        many = acquire_ms(large.client)
        detail = f"{many[1]:.1f} and {few[1]:.1f} ms; medians {many[0]:.1f} and {few[0]:.1f} ms"
        held += [verdict("acquire's p99", many[1] / few[1], 3, f"x that with {FEW} hosts", detail), restart(large)]
        with echo(large.folder) as address:
            held.append(asyncio.run(throughput(large, address)))
    sys.exit(0 if all(held) else 1)
