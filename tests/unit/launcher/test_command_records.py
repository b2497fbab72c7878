"""The records of commands: their life, and files that cannot be written or read."""

import json
import os
import subprocess
import time

import pytest

from gpuslice_cli.render.text import shell_words
from gpuslice_launcher.process.command_records import KEPT_DAYS, CommandRecord, load, save
from gpuslice_shared.base.errors import Error

RECORD = CommandRecord(["echo", "it's\n\\", "é\x1b[2J", os.fsdecode(b"\xff"), "", "$HOME"], "/a b", False, False, None)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "gpuslice/commands"


def test_old_records_are_deleted_and_others_kept(folder):
    save({"old": RECORD, "recent": RECORD})
    for name, days in (("old.json", KEPT_DAYS + 1), ("recent.json", KEPT_DAYS - 1), ("pruned", 2)):
        os.utime(folder / name, (0, time.time() - days * 86400))
    save({"new": RECORD})
    assert [load(name) for name in ("old", "recent", "new")] == [None, RECORD, RECORD]


def test_a_record_that_cannot_be_written_stops_no_job(tmp_path, capfd):
    (tmp_path / "gpuslice").touch()
    save({"job": RECORD})
    assert load("job") is None and "is not recorded" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("change", "cause"), [({"format": 2}, "newer"), ({"words": []}, "damaged"), ({"folder": 1}, "damaged")]
)
def test_an_unusable_record_names_its_cause(folder, change, cause):
    save({"job": RECORD})
    path = folder / "job.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(Error, match=cause):
        load("job")


def test_a_shown_command_is_printable_and_means_the_same_to_bash():
    line = shell_words(RECORD.words)
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    assert line.isprintable() and printed.split(b"\0")[:-1] == list(map(os.fsencode, RECORD.words))
