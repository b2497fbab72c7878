"""On a real card. The agent has no consent here, so it can change none of the card's settings."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import GPUSLICE, Cluster
from tests.support.waiting import until

pytestmark = pytest.mark.gpu
HOLD = Path(__file__).parents[1] / "support" / "cuda_hold.py"


def smi(*fields):
    text = subprocess.check_output(
        ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"], text=True
    )
    return [line.split(", ") for line in text.splitlines()]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    settings = smi("mig.mode.current", "mig.mode.pending", "compute_mode")
    with Cluster(tmp_path_factory.mktemp("up"), fleet=None) as cluster:
        yield cluster
    assert smi("mig.mode.current", "mig.mode.pending", "compute_mode") == settings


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
        *GPUSLICE, "run", "--name", "a", "--no-wait", "--memory", "3GiB", "--", sys.executable, HOLD, "1024"
    )
    seen = run.stdout.readline().strip()
    (device,) = real.client.get("a").slots[0].devices
    assert (device.isolation, device.uuid) == ("timeslice", seen)

    def gpu():
        return real.client.status().hosts[0].gpus[device.gpu]

    until(lambda: gpu().used_mib >= 1024)
    assert real.client.release("a").state == "released"
    assert run.wait(30) == 143
