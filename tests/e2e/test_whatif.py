"""`gpuslice whatif --since`, `report --events` and `status --fleet`, on a live cluster's real history."""

import json

import pytest

from testkit.cluster import Cluster
from testkit.waiting import until

FLEET = {
    "hosts": [{"name": "big", "gpu": "H100-80GB", "gpus": 1}],
    "queues": {"lab": {"quota": 8, "max_grace": 0}},
    "bookings": [{"name": "psu", "maintenance": True, "hosts": ["big"], "from": "30d", "for": "4h"}],
}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A cluster on whose only GPU three jobs have run, one after the other."""
    with Cluster(tmp_path_factory.mktemp("up"), FLEET) as cluster:
        cluster.cli(
            "run", "--queue", "lab", "--name", "grid", *(f"--each=0.5{n}" for n in range(3)), "--", "sleep", "{}"
        )
        until(lambda: not cluster.client.status().grants)
        yield cluster


def test_the_replay_matches_the_history_and_more_hosts_end_the_waits(history):
    answer = history.json("whatif", "--since", "1h", "--add", "like=big,count=2")
    actual, before, after = (answer[case]["queues"]["lab"] for case in ("actual", "before", "after"))
    assert actual["completions"] == before["completions"] == after["completions"] == 3
    assert before["gpu_hours"] == pytest.approx(actual["gpu_hours"], rel=0.01)
    assert actual["wait_p99_seconds"] >= before["wait_p99_seconds"] > 0.5
    assert (after["wait_p99_seconds"], answer["after"]["gpus"]) == (0, 3)
    assert answer["closeness"]["starts_replayed"] == 3
    assert "starts 3 of the 3 that really did" in history.cli("whatif", "--since", "1h").stdout


def test_the_exports_are_a_replays_files(history, tmp_path):
    (tmp_path / "fleet.yaml").write_text(fleet := history.cli("status", "--fleet").stdout)
    (tmp_path / "events.jsonl").write_text(events := history.cli("report", "--events").stdout)
    assert "name: psu" in fleet
    assert json.loads(events.splitlines()[-1])["op"] == "tick"
    summary = history.cli("replay", tmp_path / "fleet.yaml", tmp_path / "events.jsonl", "--summary").stdout
    assert summary.startswith("3 requests: 3 released")


def test_whatif_needs_one_question(history):
    assert "give --since" in history.cli("whatif", code=2).stderr
    assert "does not go with --since" in history.cli("whatif", "--lose", "host", "--since", "1d", code=2).stderr
