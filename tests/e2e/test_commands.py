"""Commands whose work does not depend on the kind of broker."""

import re
from datetime import timedelta
from unittest.mock import ANY

import pytest

from gpuslice import Client
from testkit.cluster import BURN, GPUSLICE
from testkit.waiting import until


def test_a_request_file_and_a_dry_run(cluster, tmp_path):
    (tmp_path / "job.yaml").write_text("name: job\nmemory: 10 GiB\nisolation: MIG\ntags: {team: '[red]x'}\n")
    assert (
        cluster.json("acquire", "-f", tmp_path / "job.yaml", "--dry-run")["slots"][0]["devices"][0]["mig_profile"]
        == "1g.20gb"
    )
    assert cluster.client.grants() == []
    first = cluster.json("acquire", "-f", tmp_path / "job.yaml")
    first["use"] = first["freshness"] = ANY
    assert cluster.json("acquire", "-f", tmp_path / "job.yaml") == first == cluster.json("show", first["id"])
    assert "differs in memory" in cluster.cli("acquire", "-f", tmp_path / "job.yaml", "--memory", "1G", code=2).stderr
    assert cluster.json("list", "--tag", "team=[red]x") == {"grants": [first]}
    assert cluster.json("list", "--tag", "team=blue") == {"grants": []}


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        (["acquire", "--memory", "10"], "memory"),
        (["acquire", "--gpus", "99999999999999"], "gpus"),
        (["acquire", "--queue", "nobody"], "queue"),
        (["acquire", "--label", "rack"], "--label"),
        (["show", "nothing"], "name"),
        (["partition", "big", "9", "--mps"], "gpu"),
        (["host", "cordon", "nowhere"], "host"),
    ],
)
def test_bad_input_is_one_sentence_and_changes_nothing(cluster, arguments, field):
    (line,) = cluster.cli(*arguments, code=2).stderr.splitlines()
    assert field in line
    assert cluster.client.grants() == []


def test_an_outsider_is_shown_and_shrinks_the_offer(cluster):
    outsider = cluster.spawn(*BURN, "4GiB", env={"CUDA_VISIBLE_DEVICES": cluster.host("small").gpus[0].uuid})
    until(lambda: cluster.host("small").gpus[0].free_mib == 6144)
    assert f"pid {outsider.pid} of" in cluster.cli("acquire", "--host", "small", code=3).stdout
    assert cluster.json("capacity", "--memory", "2GiB", "--host", "small") == {
        "slots": 3,
        "hosts": {"small": 3},
        "reason": None,
        "warnings": [],
    }


def test_a_gpu_is_pinned_and_handed_back(cluster):
    gpu = cluster.json("partition", "big", "1", "--mig", "3g.40gb,2g.20gb@2")["gpus"][1]
    assert sorted((each["start"], each["profile"]) for each in gpu["mig_instances"]) == [(2, "2g.20gb"), (4, "3g.40gb")]
    grant = cluster.client.acquire(mig_profile="2g.20gb")
    assert grant.slots[0].devices[0].uuid in [each["uuid"] for each in gpu["mig_instances"]]
    assert "live grants" in cluster.cli("partition", "big", "1", "--mps", code=3).stderr
    cluster.client.release(grant.id)
    assert len(cluster.sim("big").read().gpus[1].instances) == 2
    cluster.cli("partition", "big", "1", "--timeslice", "--slice-length", "short")
    card = cluster.sim("big").read().gpus[1]
    assert (card.mig, card.time_slice) == (False, 1)
    assert not cluster.json("partition", "big", gpu["uuid"], "--auto")["gpus"][1]["pinned"]
    assert cluster.sim("big").read().gpus[1].time_slice == 0


def test_a_pin_that_the_card_refuses_is_taken_back(cluster):
    cluster.sim("big").inject(2, "nvmlDeviceCreateGpuInstanceWithPlacement", 23, times=1)
    assert "Insufficient Resources" in cluster.cli("partition", "big", "2", "--mig", "7g.80gb", code=3).stderr
    assert not cluster.host("big").gpus[2].pinned


def test_drain_waits_for_work_unless_forced(cluster):
    cluster.client.acquire(name="a", hosts=["small"])
    drain = cluster.spawn(*GPUSLICE, "host", "drain", "small")
    until(lambda: cluster.host("small").cordoned)
    assert (drain.poll(), cluster.client.get("a").state) == (None, "active")
    cluster.cli("host", "drain", "small", "--force")
    assert (drain.wait(30), cluster.client.get("a").state) == (0, "released")
    assert "cordoned" in cluster.cli("acquire", "--host", "small", code=3).stdout
    assert "is up" in cluster.cli("host", "remove", "small", code=3).stderr
    cluster.cli("host", "resume", "small")
    cluster.cli("acquire", "--host", "small")


def test_a_gpu_that_fails_to_prepare_is_backed_off(cluster):
    doomed = cluster.client.dry_run(mig_profile="1g.10gb").slots[0].devices[0].gpu
    cluster.sim("big").inject(doomed, "nvmlGpuInstanceCreateComputeInstance", 999, times=1)
    assert cluster.client.acquire(mig_profile="1g.10gb").slots[0].devices[0].gpu != doomed
    assert "backed off" in cluster.host("big").gpus[doomed].problem
    assert cluster.sim("big").read().gpus[doomed].instances == []


def test_a_newcomer_sees_who_is_in_the_way_and_how_a_job_ended(cluster):
    cluster.client.acquire(name="hog", hosts="small", user="ann", time_limit=timedelta(hours=2))
    cluster.client.submit(name="next", hosts="small", memory="1GiB", isolation="mig", wait=True)
    said = cluster.cli("explain", "next").stdout
    assert "held by hog (ann, 10 GiB)" in said and "T4 offers no mig here" in said
    assert re.search("User: ann; Queue: default; Started: .*; Time limit: 2h", cluster.cli("show", "hog").stdout)
    assert cluster.client.release("hog", exit_code=-15).exit_code == 143
    assert re.search("next .* active(.|\n)*hog +ann +released, exit 143", cluster.cli("list", "--all").stdout)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [(["stauts"], "'status'?"), (["kill", "a"], "'cancel'?"), (["run", "--memory", "2", "GiB", "--", "true"], "2GiB")],
)
def test_a_slip_of_the_hand_gets_the_likely_fix(cluster, arguments, hint):
    assert hint in cluster.cli(*arguments, code=2).stderr


def test_closing_a_client_ends_its_watch(cluster):
    with Client(cluster.config) as client:
        next(changes := client.watch())
    assert list(changes) == []
