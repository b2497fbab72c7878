"""`make gpu-check`, as far as it goes without a GPU."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from gpuslice_sim.fleet import HostSpec
from gpuslice_sim.hardware import hardware
from gpuslice_sim.host import SimHost
from tests.support.manual import ROOT, stand_ins

EXPERIMENTS = """
import json, pathlib, sys
from gpuslice_sim.driver.install import install
from gpuslice_sim.host import SimHost
from tests.support.nvml_experiments import experiments
install(SimHost(pathlib.Path(sys.argv[1])))
print(json.dumps(experiments()))
"""
CUDA_EXPERIMENTS = """
import json, pathlib, sys
from gpuslice_sim.driver.install import install
from gpuslice_sim.host import SimHost
from gpuslice_sim.libcuda.library import Library
from tests.support import cuda_experiments as each
folder = pathlib.Path(sys.argv[1])
install(SimHost(folder))
each.nv.nvmlInit()
print(json.dumps([run(lambda: Library(SimHost(folder))) for run in (each.memory, each.transitions, each.copies)]))
"""


@pytest.mark.parametrize("driver", [470, 580])
def test_the_experiments_record_answers_and_errors_and_change_nothing(tmp_path, driver):
    host = SimHost(tmp_path)
    host.build(hardware("h", HostSpec(name="h", gpu="H100-80GB", topology="nvswitch-18", driver=driver)))
    before = json.dumps(host.read().gpus, default=vars)
    text = subprocess.check_output([sys.executable, "-c", EXPERIMENTS, tmp_path], cwd=ROOT, text=True)
    gpu = json.loads(text)["gpus"][0]
    assert (gpu["minor"], gpu["switch_links"], gpu["links"][17]["state"]) == (4, 18, 1)
    assert (gpu["profiles_by_enum"]["0"]["v1"]["id"], gpu["links"][35]["state"]) == (19, {"error": 2})
    assert gpu["placements_by_id"]["9"] == [{"start": 0, "size": 4}, {"start": 4, "size": 4}]
    if driver == 470:
        assert gpu["memory_v2"] == gpu["fabric_v2"] == {"error": 13}
    else:
        assert (gpu["memory_v2"]["reserved"], gpu["fabric_v2"]["clusterUuid"]) == (480 * 2**20, "zero")
        assert '"exception"' not in text
    assert "GPU-" not in text
    assert json.dumps(host.read().gpus, default=vars) == before


def test_the_cuda_experiments_find_the_states_of_the_header(tmp_path):
    SimHost(tmp_path).build(hardware("h", HostSpec(name="h", gpu="H100-80GB", gpus=1)))
    text = subprocess.check_output([sys.executable, "-c", CUDA_EXPERIMENTS, tmp_path], cwd=ROOT, text=True)
    memory, transitions, copies = json.loads(text)
    assert memory["1 GiB more"]["process"] - memory["1 byte"]["process"] == 1024
    legal = {call for call, answer in transitions.items() if answer["result"] == 0}
    assert legal == {"Lock when running", "Checkpoint when locked", "Restore when checkpointed", "Unlock when locked"}
    assert copies["1024"]["Checkpoint"]["gpu_used_mib"] == 0


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="needs a host without NVIDIA's driver")
def test_with_a_broken_driver_it_runs_every_step_and_fails(tmp_path):
    programs = stand_ins(tmp_path / "bin", **{"nvidia-smi": "echo NVIDIA-SMI has failed; exit 9"})
    out = tmp_path / "the results"
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "VENV": sys.prefix}
    done = subprocess.run([ROOT / ".ci/gpu-check", out], env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert (out / "summary.txt").read_text().splitlines()[-5:] == [
        "NVML experiments: FAILED with status 1",
        "CUDA experiments: FAILED with status 1",
        "selftest: FAILED with status 1",
        "gpu tests: FAILED with status 1",
        "settings unchanged: passed",
    ]
    assert "no NVIDIA driver answers" in (out / "up.log").read_text()
    assert json.loads((out / "nvml.json").read_text())[0]["init"]["error"] == 12
