"""Notifications from real daemons, to a real SMTP server and a webhook."""

import json
import os
import signal

from gpuslice_shared.base.yaml_files import read_mapping
from testkit.cluster import Cluster
from testkit.waiting import until
from tests.support.destinations import smtp_server, webhook


def test_a_reload_turns_notifications_on_and_they_survive_a_kill(tmp_path):
    fleet = {"hosts": [{"name": "n", "gpu": "H100-80GB", "gpus": 1}]}
    with smtp_server() as mailbox, webhook() as hook, Cluster(tmp_path, fleet) as cluster:
        asking = "acquire", "--memory", "1GiB", "--notify", "end", "--dry-run"
        assert "nothing will be sent" in cluster.cli(*asking).stderr
        path = tmp_path / "placer.yaml"
        entries = [{"on": ["requested"], "to": mailbox.url}, {"on": ["requested", "host_down"], "to": hook.url}]
        path.write_text(json.dumps(read_mapping(path) | {"notify": entries}))
        os.kill(cluster.pid("placer"), signal.SIGHUP)
        until(lambda: any(entry.action == "reload" for entry in cluster.client.audit()))

        assert cluster.cli(*asking).stderr == ""

        hook.status = 503
        assert cluster.cli("notify", "test", "--user", "ann", code=1).stdout.splitlines() == [
            "notify[0] (mailto, on requested): sent",
            "notify[1] (json, on requested, host_down): failed: the server answered with HTTP status 503",
        ]
        cluster.cli("run", "--name", "train", "--memory", "1GiB", "--notify", "fail", "--", "false", code=1)
        until(lambda: cluster.metrics().get(("gpuslice_notifications_total", "sent")) == 1)
        assert [(recipients, mail["Subject"]) for recipients, mail in mailbox.mails] == [
            (["ann@example.org"], "gpuslice: Test message"),
            ([f"{cluster.client.info().user}@example.org"], "gpuslice: train has ended: failed"),
        ]

        cluster.kill("placer")
        hook.status = 200
        until(lambda: hook.titles == ["train has ended: failed"])
    assert not any("s3cret" in log.read_text() for log in (tmp_path / "log").iterdir())
