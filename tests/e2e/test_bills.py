"""Bills through the command line and both clients, on a running cluster."""

import csv
import io
import os
import signal
import time

import pytest

from gpuslice import AsyncClient
from testkit.cluster import Cluster
from testkit.waiting import until

FLEET = {
    "hosts": [{"name": "h", "gpu": "H100-80GB", "gpus": 1}, {"name": "t", "gpu": {"model": "T4", "memory": "16GiB"}}],
    "queues": {"lab": {"quota": 2}, "course": {"parent": "lab", "quota": 2}},
    "prices": {"h100": 3600},
}


async def test_a_bill_has_used_booked_and_unpriced_hours_in_every_form(tmp_path, monkeypatch):
    with Cluster(tmp_path, FLEET) as cluster:
        client = cluster.client
        client.release(client.acquire(queue="course", models="t4").id)
        cluster.cli("booking", "create", "b", "--queue", "lab", "--host", "h", "--from", "now", "--for", "1h")
        cluster.cli("booking", "delete", "b")
        until(lambda: client.report().total.completions)
        bill = client.report(queue="lab", by=["model", "queue"])
        used, booked = bill.rows
        assert (used.queue, used.cost, bill.unpriced_models) == ("course", 0, (used.model,))
        assert used.unpriced_gpu_hours == used.gpu_hours > 0
        assert bill.total.cost == booked.cost == pytest.approx(3600 * booked.unused_booked_gpu_hours) != 0

        path = cluster.folder / "placer.yaml"
        path.write_text(path.read_text().replace("3600", "1"))
        os.kill(cluster.pid("placer"), signal.SIGHUP)
        until(lambda: any(entry.action == "reload" for entry in client.audit()))
        month = time.strftime("%Y-%m")
        table = cluster.cli("report", "--month", month, "--by", "model").stdout
        for words in (f"time zone, {bill.time_zone}", "Cost", f"{booked.cost:,.2f}", "had no price at the time"):
            assert words in table
        assert cluster.json("report", "--queue", "lab")["total"]["cost"] == booked.cost
        rows = list(csv.DictReader(io.StringIO(cluster.cli("report", "--by", "model", "--csv").stdout)))
        assert {row["model"]: float(row["cost"]) for row in rows} == {
            used.model: 0,
            booked.model: round(booked.cost, 6),
        }
        assert "did you mean course" in cluster.cli("report", "--queue", "curse", code=2).stderr
        assert "do not go with" in cluster.cli("report", "--waste", "--month", month, code=2).stderr
        monkeypatch.setenv("GPUSLICE_CONFIG", str(cluster.config))
        async with AsyncClient() as other:
            assert (await other.report(queue="course", month=month, by=["model", "queue"])).rows == (used,)
