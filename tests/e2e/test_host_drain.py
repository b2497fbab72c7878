"""`host drain --by` and `host cordon --gpu`, through the command line, the placer and real agents."""

import asyncio
from datetime import timedelta

from gpuslice import AsyncClient
from testkit.cluster import GPUSLICE
from testkit.waiting import until


def test_a_drain_warns_and_requeues_foreground_and_detached_work(cluster):
    job = "--host", "small", "--memory", "1GiB", "--ttl", "4s"
    command = "--", "sh", "-c", "trap 'exit 0' TERM; echo up; sleep 600 & wait"
    again = cluster.spawn(*GPUSLICE, "run", "--name", "again", "--requeue", *job, *command)
    once = cluster.spawn(*GPUSLICE, "run", "--name", "once", *job, *command)
    cluster.cli("run", "--detach", "--name", "away", "--requeue", *job, *command)
    assert again.stdout.readline() == once.stdout.readline() == "up\n"
    until(lambda: "up" in cluster.cli("logs", "away").stdout)

    assert "will be forced at" in cluster.cli("host", "drain", "small", "--by", "1h", "--note", "New [fans]").stdout
    assert "cordoned (New [fans]), drained by force at" in cluster.cli("status").stdout
    assert any("New [fans]" in line for line in again.stderr)
    until(lambda: "New [fans]" in "".join(vars(cluster.cli("logs", "away"))[key] for key in ("stdout", "stderr")))

    cluster.client.manage_host("small", "drain", by=timedelta(seconds=1))
    assert any("stopped by a drain of host small" in line for line in again.stderr)
    assert "its result is drained" in once.communicate(timeout=30)[1]
    until(lambda: [cluster.client.get(name).state for name in ("again", "away")] == ["pending"] * 2)

    cluster.cli("host", "resume", "small")
    assert again.stdout.readline() == "up\n"
    until(lambda: cluster.cli("logs", "away").stdout.count("up\n") == 2)


def test_one_gpu_is_cordoned_with_a_note_and_resumed(cluster):
    async def cordon():
        async with AsyncClient(cluster.config) as client:
            return await client.manage_host("big", "cordon", gpu=0, note="Loud fan")

    host = asyncio.run(cordon())
    assert (host.cordoned, host.gpus[0].cordoned, host.gpus[0].note) == (False, True, "Loud fan")
    assert cluster.cli("host", "cordon", "big", "--gpu", "1").stdout == "GPU 1 of big is cordoned\n"
    assert "GPU 0: cordoned (Loud fan)" in cluster.cli("status").stdout
    assert not cluster.client.manage_host("big", "resume", gpu=host.gpus[1].uuid).gpus[1].cordoned
    assert "GPU 0 is resumed too" in cluster.cli("host", "resume", "big").stderr
    assert not any(gpu.cordoned for gpu in cluster.host("big").gpus)
