"""A replica's output, from its pipes to its log and to `service logs`."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from gpuslice_cli.app import run_command
from gpuslice_launcher.replicas.logs import ReplicaOutput, stored_logs


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("GPUSLICE_CONFIG", str(tmp_path / "absent.yaml"))


def run(script, number=1, member=0, members=1):
    slots = [SimpleNamespace(host="a")] * members
    grant = SimpleNamespace(id=f"g{number}", name=f"s.{number}", service="s", created_at=number, slots=slots)
    output = ReplicaOutput(grant, member)
    with output.logging(), output.capturing() as pipes:
        subprocess.run(["sh", "-c", script], stdout=pipes.stdout, stderr=pipes.stderr, check=True)
    return output


def test_output_reaches_the_runners_streams_and_a_private_log_and_leaks_no_descriptor(capfd):
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    assert sorted(run("echo out; echo err >&2").last_lines()) == ["err", "out"]
    assert len(os.listdir("/proc/self/fd")) == descriptors  # noqa: PTH208
    assert tuple(capfd.readouterr()) == ("out\n", "err\n")
    (stored,) = stored_logs()
    assert stored.folder.stat().st_mode & 0o777 == 0o700
    assert sorted((stored.folder / "log.0").read_text().split()) == ["err", "out"]


def test_a_replica_runs_without_a_log_if_none_can_be_made(tmp_path, capfd):
    (tmp_path / "gpuslice").write_text("")
    assert run("echo out").last_lines() == ("out",)
    out, err = capfd.readouterr()
    assert out == "out\n" and "s.1 gets no log" in err


def test_a_new_replica_prunes_old_logs():
    run("echo old")
    for path in stored_logs()[0].folder.iterdir():
        os.utime(path, (0, 0))
    run("echo new", number=2)
    assert [stored.name for stored in stored_logs()] == ["s.2"]


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        (["s"], "s.2/0 | first\ns.2/1 | second\n"),
        (["s", "--replica", "s.1"], "1\n2\nagain\n"),
        (["s", "--replica", "s.1", "-n", "1"], "again\n"),
        (["other"], ""),
    ],
)
def test_logs_are_read_without_a_placer(capfd, arguments, printed):
    run("seq 2")
    run("printf again")  # A runner that has been restarted goes on with the same log.
    run("echo first", number=2, members=2)
    run("echo second", number=2, member=1, members=2)
    capfd.readouterr()
    assert (run_command(["service", "logs", *arguments]) == 0) == bool(printed)
    assert capfd.readouterr().out == printed
