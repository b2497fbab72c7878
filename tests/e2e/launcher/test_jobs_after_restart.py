"""Detached chains, capped sweeps and retries go on after every daemon has been killed."""

from testkit.waiting import until

# Each job notes its start and its end in the file `events`, and runs until the file `go` exists.
NOTED = (
    'echo "start $GPUSLICE_GRANT" >> events; until [ -e go ]; do sleep 0.1; done; echo "end $GPUSLICE_GRANT" >> events'
)
FAILS_ONCE = f"[ -e failed ] || {{ touch failed; exit 7; }}; {NOTED}"


def test_a_chain_a_cap_and_a_retry_survive_a_restart_of_every_daemon(cluster, tmp_path):
    def detach(name, *flags, script=NOTED):
        cluster.cli(
            "run", "--detach", "--name", name, "--memory", "1GiB", *flags, "--", "sh", "-c", script, cwd=tmp_path
        )

    def events():
        return (tmp_path / "events").read_text().splitlines()

    (tmp_path / "events").touch()
    detach("grid", *(f"--each={n}" for n in range(3)), "--max-running", "1")
    detach("flaky", "--retries", "1", script=FAILS_ONCE)
    detach("report", "--after", "grid", "--after", "flaky")
    until(lambda: cluster.client.get("flaky").notices and events())
    for daemon in ("placer", "broker", "agent-big", "agent-small"):
        cluster.kill(daemon)
    until(cluster.all_up)
    assert cluster.client.get("report").reason.code == "after"

    (tmp_path / "go").touch()
    cluster.cli("wait", "report")
    flaky = cluster.client.get("flaky")
    assert (flaky.result, flaky.attempts) == ("succeeded", 2)
    assert [event.split()[0] for event in events() if "grid" in event] == ["start", "end"] * 3
    assert events()[-2:] == ["start report", "end report"]
    assert len(events()) == 10
