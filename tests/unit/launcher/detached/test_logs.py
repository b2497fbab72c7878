"""The bounded log files of detached jobs."""

import os
import random
import time
from types import SimpleNamespace

import pytest

from gpuslice_launcher.detached import logs
from gpuslice_launcher.detached.logs import JobLog
from gpuslice_shared.base.units import MIB


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def made(grant_id, name="a", at=0):
    JobLog.create(SimpleNamespace(id=grant_id, name=name, created_at=at), "key")
    return JobLog.with_id(grant_id, 1)


def test_a_log_keeps_its_end_within_its_limit_and_a_reader_that_keeps_up_misses_nothing():
    writer, follower, chance, written, followed = made("g"), JobLog.with_id("g"), random.Random(1), b"", b""
    for turn in range(60):
        if turn == 30:  # as after a requeue
            writer = JobLog.with_id("g", 1)
        writer.write(data := chance.randbytes(chance.choice((1, 1000, MIB // 4))))
        written, followed = written + data, followed + b"".join(follower.read())
        assert sum(path.stat().st_size for path in writer.folder.glob("log.*")) <= MIB
    assert followed == written
    gap, *kept = JobLog.with_id("g").read()
    assert b"dropped" in gap and written.endswith(b"".join(kept)) and len(b"".join(kept)) >= 0.75 * MIB


def test_old_logs_go_but_not_those_of_live_commands(monkeypatch):
    monkeypatch.setattr(logs, "_MAX_TOTAL_BYTES", 2500)
    ages = {"new": 0, "newish": 1, "crowded": 2, "live": 40, "running": 40, "old": 40}
    for name, days in ages.items():
        (log := made(name)).write(b"x" * 1000)
        log.lock.touch()
        for path in log.folder.iterdir():
            os.utime(path, (0, time.time() - days * 86400))
    with logs.try_lock(JobLog.with_id("running").lock):
        logs.prune({"live"})
    assert {name for name in ages if JobLog.with_id(name).folder.exists()} == {"new", "newish", "live", "running"}


def test_a_name_finds_its_newest_log():
    made("g1", at=2), made("g2", at=1), made("g3", "b", at=3)
    assert [JobLog.named(name).folder.name for name in ("a", "g2")] == ["g1", "g2"]
    assert JobLog.named("../jobs") is None


@pytest.mark.parametrize("ending", [b"", b"\n", b"\n\n"])
@pytest.mark.parametrize("count", [0, 1, 2, 3, 500])
def test_a_tail_has_the_last_lines_across_segments_and_then_what_is_new(tmp_path, count, ending):
    data = b"first\n" + b"x" * 600_000 + b"\nlast" + ending
    writer, reader = JobLog(tmp_path, 1), JobLog(tmp_path)
    writer.write(data)
    reader.skip_to_last(count)
    writer.write(b"new")
    assert b"".join(reader.read()) == b"".join(data.splitlines(keepends=True)[-count:] if count else []) + b"new"
