"""Runs the page on setting up a lab, with each command as the Unix user whom the page names."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from gpuslice import Client
from gpuslice_admin.local import sharing
from testkit.waiting import until
from tests.support.accounts import accounts
from tests.support.destinations import smtp_server
from tests.support.manual import block, blocks

pytestmark = pytest.mark.root
PAGE = "howto/lab"


class Lab:
    """The page's rehearsal, while it runs."""

    def __init__(self, users, mailbox):
        self.users, self.mailbox, self.folder = users, mailbox, users.folder / "rehearsal"

    def command(self, user, host, script):
        """The admin is the user None."""
        config = self.folder / (f"hosts/{host}/client.yaml" if user else "client.yaml")
        path = f"{Path(sys.executable).parent}:{os.defpath}"
        shell = ("env", "-u", "XDG_STATE_HOME", f"PATH={path}", f"GPUSLICE_CONFIG={config}", "bash", "-ec", script)
        return self.users.as_user(user, *shell) if user else self.users.as_root(*shell)

    def run(self, user, host, script, code=0):
        done = subprocess.run(self.command(user, host, script), capture_output=True, text=True, timeout=90)
        assert done.returncode == code, script + done.stdout + done.stderr
        return done.stdout + done.stderr

    def mail_to(self, user):
        return "".join(str(mail) for to, mail in self.mailbox.mails if to == [f"{user}@example.org"])


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    groups = {"ann": ["vision"], "bob": ["speech"], "cat": ["students"], "dan": [], "eve": ["speech"]}
    with accounts(folder, **groups) as users, smtp_server() as mailbox:
        lab = Lab(users, mailbox)
        placer, fleet = blocks(PAGE, "yaml")
        (folder / "placer.yaml").write_text(placer.replace("smtp.example.org", f"127.0.0.1:{mailbox.port}"))
        (folder / "fleet.yaml").write_text(fleet)
        start = block(PAGE, "gpuslice up").replace("/srv/rehearsal", shlex.quote(str(lab.folder)))
        # Many admins have a strict umask, which must not shut the users out.
        with subprocess.Popen(lab.command(None, None, f"umask 077; exec {start}"), stdout=subprocess.DEVNULL) as up:
            try:
                until(lambda: (lab.folder / "client.yaml").exists() or up.poll() is not None, 90)
                with Client(lab.folder / "client.yaml") as lab.admin:
                    yield lab
            finally:
                up.terminate()
    for log in (lab.folder / "log").iterdir():
        assert "Traceback" not in log.read_text(), log.read_text()


def test_users_can_write_no_file_and_read_no_secret(lab):
    files = [str(path) for path in lab.folder.rglob("*") if not path.is_socket()]
    script = f'for f in {shlex.join(files)}; do test ! -w "$f"; if [ -f "$f" -a -r "$f" ]; then cat "$f"; fi; done'
    readable = lab.run("eve", "h100", script)
    kept = json.loads((lab.folder / "up.json").read_text())
    assert "agents:" in readable
    assert [key for key in ("token", "viewer", "password") if kept[key] in readable] == []
    assert "voucher_key" not in readable
    assert "mailto" not in readable


def test_a_users_work_is_on_the_simulated_gpus_until_they_are_removed(lab):
    run = "gpuslice run --name burn --memory 2GiB --isolation mps --time-limit 10m -- gpuslice sim burn --memory"
    assert "under an MPS limit" in lab.run("eve", "a100-1", f"{run} 3GiB", code=1)
    command = lab.command("eve", "a100-1", f"exec {run} 1GiB")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as work:
        try:
            assert work.stdout.readline().startswith("holding 1 GiB")
            gpus = lambda: [gpu for host in lab.admin.status().hosts for gpu in host.gpus]  # noqa: E731
            until(lambda: any(process.user == "eve" for gpu in gpus() for process in gpu.processes))
            assert lab.admin.remove_user("eve").grants == 1
            assert work.wait(30) != 0
            assert "burn has stopped, and the placer no longer accepts your calls" in work.stderr.read()
        finally:
            work.kill()
    assert "eve has been removed" in lab.run("eve", "h100", "! gpuslice status")
    assert "allowed again" in lab.run(None, None, "gpuslice user allow eve")
    lab.run("eve", "h100", "gpuslice status")


def test_the_pages_commands_do_what_it_says(lab):
    said = ""
    for script in blocks(PAGE)[1:]:
        user, host = re.match(r"# As (?:the admin|(\w+), on (\S+))\n", script).groups()
        said += lab.run(user, host, script)
    grants = {grant.name: grant for grant in lab.admin.grants(states=["released", "draining"])}
    ended = {name: (grants[name].user, grants[name].queue) for name in ("first", "asr", "lecture")}
    assert ended == {"first": ("ann", "vision"), "asr": ("bob", "speech"), "lecture": ("dan", "course")}
    assert [words for words in ("refused", "New fans", "bob is removed", "Cost") if words not in said] == [], said
    assert {each.name: each.user for each in lab.admin.bookings()} == {
        "course": None,
        "demo": "dan",
        "paper": "ann",
        "psu": None,
    }
    until(lambda: "first" in lab.mail_to("ann") and "New fans" in lab.mail_to("bob"))
    until(lambda: "paper" in lab.mail_to("ann"))
    with Client(lab.users.folder / "cat.yaml") as cat:
        assert cat.acquire(hosts=["a100-1"], time_limit="1m").queue == "course"


def test_a_folder_that_others_cannot_reach_is_named_and_stays_closed(tmp_path, capsys):
    (folder := tmp_path / "private/up").mkdir(0o700, parents=True)
    folder.parent.chmod(0o700)
    sharing.open_folder(folder, {"agents": {}})
    assert "they cannot enter /" in capsys.readouterr().err
    assert folder.stat().st_mode & 0o077 == 0
