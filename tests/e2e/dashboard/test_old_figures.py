"""What the dashboard, the commands and the metrics show while real daemons hang, and the placer cannot hear hosts."""

import re
import resource

import pytest
from playwright.sync_api import expect

from gpuslice_sim import cuda
from gpuslice_sim.state import HANG
from testkit.cluster import Cluster
from testkit.waiting import until
from tests.support.dashboard import assert_accessible, open_view

pytestmark = pytest.mark.browser
FLEET = {"hosts": [{"name": "big", "gpu": "H100-80GB", "gpus": 2}, {"name": "lab", "gpu": "A100-80GB", "gpus": 1}]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("up"), FLEET) as cluster:
        for name, host in (("train", "big"), ("tune", "lab")):
            (slot,) = cluster.client.acquire(name=name, hosts=host, memory="40GiB").slots
            pid = cluster.spawn("sleep", "3600", env=slot.env).pid
            cuda.hold(cluster.sim(host), [slot.devices[0].uuid], 30 * 1024, pid=pid, load=90)
        until(lambda: all(grant.use and grant.use.peak_mib for grant in cluster.client.grants()))
        yield cluster


def said(cluster, *command):
    done = cluster.cli(*command)
    return done.stdout + done.stderr


def panel(page, host):
    return page.locator("section.host", has=page.get_by_role("link", name=host, exact=True))


def holding(page, name):
    return page.get_by_title(re.compile(f"^{name} of"))


def test_a_broker_that_hangs_brings_a_warning_and_old_figures_and_ends_nothing(cluster, page):
    open_view(page, cluster, "hosts")
    expect(holding(page, "train")).to_have_attribute("title", re.compile("uses 30 GiB"))
    with cluster.stopped("broker"):
        expect(page.locator(".warnings")).to_contain_text("has not heard its broker", timeout=10_000)
        expect(panel(page, "big").locator("h2")).to_contain_text(re.compile(r"silent, last heard .*\d:\d\d:\d\d"))
        expect(holding(page, "train")).to_have_attribute("title", re.compile("used 30 GiB .* when last heard"))
        expect(page.locator(".gpu .summary", has_text="old")).to_have_count(3)
        expect(page.locator("#totals")).to_contain_text(re.compile(r"Really used\d+% old"))
        assert_accessible(page)
        for command in (["status"], ["top"], ["show", "train"]):
            text = said(cluster, *command)
            assert "has not heard its broker" in text and "(old)" in text, text
        assert [each.code for each in cluster.client.capacity(memory="1GiB").warnings] == ["broker_silent"]
        metrics = cluster.metrics()
        assert (metrics["gpuslice_warning", "broker_silent"], metrics["gpuslice_measured_gpus", "old"]) == (1, 3)
        assert ("gpuslice_gpu_memory_bytes", "used") not in metrics
        assert cluster.all_up()
    expect(page.locator(".warnings")).to_be_empty()
    expect(page.locator(".gpu .summary", has_text="old")).to_have_count(0)
    assert [grant.state for grant in cluster.client.grants()] == ["active"] * 2


def test_an_agent_a_driver_and_a_disk_that_hang_or_fail_leave_figures_unknown(cluster, page):
    # The three faults overlap, since each takes seconds to show.
    open_view(page, cluster, "hosts")
    warnings, big = page.locator(".warnings"), panel(page, "big")
    cluster.sim("lab").inject(0, "*", HANG)
    with cluster.stopped("agent-big"):
        resource.prlimit(cluster.pid("placer"), resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        expect(warnings).to_contain_text("cannot use its database")
        expect(warnings).to_contain_text("big (last heard")
        expect(warnings).to_contain_text("lab GPU 0 (last read")
        expect(big.locator("h2")).to_contain_text(re.compile(r"down, last heard .*\d:\d\d:\d\d"))
        for name in ("train", "tune"):
            expect(holding(page, name)).to_have_attribute("title", re.compile("use is unknown"))
        expect(page.locator(".gpu .summary", has_text="unknown")).to_have_count(3)
        expect(page.locator(".panels")).not_to_contain_text(re.compile(r"idle|\b0 GiB|\b0/|%"))
        expect(page.locator("#totals")).to_contain_text("Really usedunknown")
        assert_accessible(page)

        status, top = said(cluster, "status"), said(cluster, "top")
        assert "down, last heard" in status and "idle" not in status + top
        assert re.search(r"train \(\w+\) \?/40", top) and "use unknown" in top
        assert "Measured: unknown" in said(cluster, "show", "train")
        assert "Measured (old)" in said(cluster, "show", "tune")
        assert not [key for key in cluster.metrics("lab") if "used" in key or "utilization" in key[0]]
        assert [type(each.used_mib) for each in cluster.client.overview().holdings] == [int, int]

        cluster.kill("placer")
        expect(warnings).to_contain_text("have not reported since the placer started")
        expect(big.locator("h2")).to_contain_text("down, not heard since the placer started")
    expect(holding(page, "train")).to_have_attribute("title", re.compile("uses 30 GiB"))
    assert [grant.state for grant in cluster.client.grants()] == ["active"] * 2
