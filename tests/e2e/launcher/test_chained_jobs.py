"""Chains of real commands, through the command line and the Python client."""

SMALL = "--memory", "1GiB"


def test_a_failed_command_refuses_what_needs_it_and_starts_what_does_not(cluster, tmp_path):
    def detach(name, script, *flags):
        return cluster.cli("run", "-d", "--name", name, *SMALL, *flags, "--", "sh", "-c", script, cwd=tmp_path)

    detach("prep", "until [ -e go ]; do sleep 0.05; done; exit 3")
    said = detach("fit", "touch fitted", "--after", "prep").stderr
    assert "fit waits (after): It waits for prep to succeed." in said and "room now" not in said
    tidy = cluster.client.submit(name="tidy", memory="1GiB", after_any="fit")
    assert [(each.name, each.needs_success, each.result) for each in tidy.dependencies] == [("fit", False, None)]

    (tmp_path / "go").touch()
    assert cluster.client.wait("tidy", timeout=20).dependencies[0].result == "failed"
    assert (
        "It needed prep to succeed, but prep ended as failed."
        in cluster.cli("logs", "--follow", "fit", check=False).stdout
    )
    assert "After: prep (failed)" in cluster.cli("show", "fit").stdout
    assert not (tmp_path / "fitted").exists()
