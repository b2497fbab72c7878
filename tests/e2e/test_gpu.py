"""On a real card. The agent has no consent here, so it can change none of the card's settings."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from gpuslice_agent.features import Feature
from testkit.cluster import GPUSLICE, Cluster
from testkit.waiting import until

pytestmark = pytest.mark.gpu
HOLD = Path(__file__).parents[1] / "support" / "cuda_hold.py"
TRAINING = HOLD.with_name("torch_training.py")


def smi(*fields):
    text = subprocess.check_output(
        ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"], text=True
    )
    return [line.split(", ") for line in text.splitlines()]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    settings = smi("mig.mode.current", "mig.mode.pending", "compute_mode")
    with Cluster(tmp_path_factory.mktemp("up"), fleet=None) as cluster:
        yield cluster
    assert smi("mig.mode.current", "mig.mode.pending", "compute_mode") == settings


@pytest.fixture
def real(running):
    """The cluster, left empty for the next test even if this one fails."""
    yield running
    running._end_spawned()
    for grant in running.client.grants():
        running.client.release(grant.id)


def test_discovery_agrees_with_nvidia_smi(real):
    (host,) = real.client.status().hosts
    rows = smi("index", "uuid", "name", "compute_cap", "mig.mode.current", "memory.total", "memory.reserved")
    assert (host.simulated, host.problems, host.driver_version) == (False, (), smi("driver_version")[0][0])
    for gpu, (*identity, mig, total, reserved) in zip(host.gpus, rows, strict=True):
        assert [str(gpu.index), gpu.uuid, gpu.model, gpu.compute_capability] == identity
        assert gpu.mig_enabled == {"Enabled": True, "Disabled": False}.get(mig)
        if not gpu.mig_enabled:
            assert gpu.usable_mib == pytest.approx(int(total) - int(reserved), abs=2)


def test_a_cuda_process_runs_in_a_time_slice_slot(real):
    run = real.spawn(
        *GPUSLICE,
        "run",
        "--name",
        "a",
        "--no-wait",
        "--memory",
        "3GiB",
        "--",
        sys.executable,
        HOLD,
        "1024",
        stdin=subprocess.PIPE,
    )
    seen = run.stdout.readline().strip()
    (device,) = real.client.get("a").slots[0].devices
    assert (device.isolation, device.uuid) == ("timeslice", seen)

    def gpu():
        return real.client.status().hosts[0].gpus[device.gpu]

    until(lambda: gpu().used_mib >= 1024)
    assert real.client.release("a").state == "released"
    assert run.wait(30) == 143


def test_a_cuda_process_that_passes_its_grant_is_stopped_while_its_neighbour_finishes(real):
    def run(name, script):
        flags = "--name", name, "--no-wait", "--memory", "3GiB"
        return real.spawn(
            *GPUSLICE, "run", *flags, "--", "sh", "-c", script, sys.executable, HOLD, stdin=subprocess.PIPE
        )

    neighbour = run("neighbour", 'exec "$0" "$1" 1024')
    card = neighbour.stdout.readline()
    (device,) = real.client.get("neighbour").slots[0].devices
    assert card.strip() == device.uuid
    until(lambda: any(p.slot for p in real.client.status().hosts[0].gpus[device.gpu].processes))
    greedy = run("greedy", '"$0" "$1" 6144; echo the shell lives, and it ended with $?')
    greedy.wait(60)
    said, errors = greedy.communicate()
    grant = real.client.get("greedy")
    if grant.slots[0].devices[0].enforced_by == "driver":  # the allocation itself fails
        assert said.endswith("ended with 1\n")
    else:
        assert said.endswith("ended with 143\n")
        assert "granted 3,072 MiB" in grant.notices[0].message and grant.notices[0].message in errors
    assert (neighbour.communicate("finish\n")[0], neighbour.returncode) == ("intact\n", 0)


@pytest.fixture(scope="module")
def suspension(running):
    (host,) = running.client.status().hosts
    if not Feature.SUSPENSION.offered_by(host.driver_version) or host.gpus[0].unified_memory:
        pytest.skip("needs driver 570, and a GPU with memory of its own")
    running.cli("selftest", "--kind", "suspend")


def test_a_suspended_process_frees_its_memory_and_comes_back_intact(real, suspension):
    flags = "--name", "paused", "--no-wait", "--memory", "3GiB", "--suspendable"
    run = real.spawn(*GPUSLICE, "run", *flags, "--", sys.executable, HOLD, "1024", stdin=subprocess.PIPE)
    assert run.stdout.readline(), run.stderr.read()
    (device,) = real.client.get("paused").slots[0].devices

    def used_mib():
        return int(smi("memory.used")[device.gpu][0])

    before = used_mib()
    real.cli("suspend", "paused")
    until(lambda: real.client.get("paused").state == "suspended" and used_mib() <= before - 1024)
    real.cli("resume", "paused")
    assert (run.communicate("finish\n", timeout=60)[0], run.returncode) == ("intact\n", 0)


def test_training_that_is_suspended_for_urgent_work_ends_with_the_same_weights(real, suspension):
    if not find_spec("torch"):
        pytest.skip("needs PyTorch")
    undisturbed = real.cli("run", "--memory", "4GiB", "--", sys.executable, TRAINING).stdout.split()[-1]
    flags = "--name", "training", "--memory", "4GiB", "--suspendable"
    training = real.spawn(*GPUSLICE, "run", *flags, "--", sys.executable, TRAINING)
    assert training.stdout.readline() == "training\n", training.stderr.read()
    all_gpus = len(real.client.status().hosts[0].gpus)
    real.client.acquire(name="urgent", gpus=all_gpus, priority=90, wait=True)
    assert real.client.get("training").state == "suspended"
    assert not any(gpu.processes for gpu in real.client.status().hosts[0].gpus)
    real.client.release("urgent")
    assert (training.communicate(timeout=60)[0].strip(), training.returncode) == (undisturbed, 0)


def test_a_suspended_process_can_be_released(real, suspension):
    flags = "--name", "dropped", "--no-wait", "--memory", "3GiB", "--suspendable"
    run = real.spawn(*GPUSLICE, "run", *flags, "--", sys.executable, HOLD, "1024", stdin=subprocess.PIPE)
    assert run.stdout.readline(), run.stderr.read()
    real.cli("suspend", "dropped")
    assert real.client.release("dropped").state == "released"
    assert run.wait(30) == 143


GREEDY = """
import torch
held = []
try:
    while len(held) < 64:
        held.append(torch.ones(2**28, dtype=torch.uint8, device="cuda"))
        __import__("time").sleep(0.2)
except torch.OutOfMemoryError:
    print("out of memory at", 256 * len(held))
"""


def test_unmodified_pytorch_keeps_to_its_grant_while_its_neighbour_finishes(real):
    if not find_spec("torch"):
        pytest.skip("needs PyTorch")
    flags = "run", "--no-wait", "--memory", "4GiB"
    neighbour = real.spawn(*GPUSLICE, *flags, "--", sys.executable, HOLD, "1024", stdin=subprocess.PIPE)
    assert neighbour.stdout.readline()
    greedy = real.spawn(*GPUSLICE, *flags, "--", sys.executable, "-c", GREEDY)
    said, errors = greedy.communicate(timeout=120)
    if greedy.returncode:  # before 2.10, no variable caps it
        assert "was granted 4,096 MiB, so gpuslice stopped process" in errors
    else:
        assert 2560 <= int(said.removeprefix("out of memory at")) <= 4096
    assert (neighbour.communicate("finish\n")[0], neighbour.returncode) == ("intact\n", 0)


def test_unmodified_jax_takes_its_budget_and_no_more(real):
    if not find_spec("jax"):
        pytest.skip("needs JAX")
    script = "import jax.numpy as n; a = n.ones((4096, 4096)); print(int((a @ a)[0, 0]), flush=True); input()"
    flags = "--name", "jax", "--no-wait", "--memory", "6GiB"
    run = real.spawn(*GPUSLICE, "run", *flags, "--", sys.executable, "-c", script, stdin=subprocess.PIPE)
    assert run.stdout.readline() == "4096\n", run.stderr.read()
    (device,) = real.client.get("jax").slots[0].devices
    assert 5 * 1024 <= int(smi("memory.used")[device.gpu][0]) <= 6 * 1024
    run.communicate("finish\n")
    assert run.returncode == 0


# Last, because a GPU rests for a while if an MPS server fails on it.
@pytest.mark.parametrize("mode", ["exclusive", "mig", "mps"])
def test_a_cuda_process_runs_in_each_stronger_kind_of_slot(real, mode):
    if not any(mode in gpu.modes for gpu in real.client.status().hosts[0].gpus):
        pytest.skip(f"the agent offers no {mode} here")
    flags = "--name", mode, "--no-wait", "--memory", "3GiB", "--isolation", mode
    run = real.spawn(*GPUSLICE, "run", *flags, "--", sys.executable, HOLD, "1024", stdin=subprocess.PIPE)
    seen = run.stdout.readline().strip()
    assert seen, run.stderr.read()
    (device,) = real.client.get(mode).slots[0].devices
    assert (device.isolation, device.uuid.partition("-")[2]) == (mode, seen.partition("-")[2])
    assert (run.communicate("finish\n")[0], run.returncode) == ("intact\n", 0)
