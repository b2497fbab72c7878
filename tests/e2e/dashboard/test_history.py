"""The history of a real placer: over a restart, through the client, and as charts."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from testkit.cluster import Cluster
from testkit.waiting import until
from tests.support.dashboard import assert_accessible, open_view

FLEET = {"hosts": [{"name": "n", "gpu": "H100-80GB", "gpus": 1}], "queues": {"vision": {"quota": 1}}}
# The number of the canvas's pixels that have exactly the colour --accent.
ACCENT_PIXELS = """(canvas) => {
    const [, ...parts] = getComputedStyle(canvas).getPropertyValue("--accent").match(/#(..)(..)(..)/);
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    return pixels.filter((_, i) => i % 4 === 0 && parts.every((hex, k) => pixels[i + k] === parseInt(hex, 16))).length;
}"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A cluster that has sampled the grant `train`, and whose placer has been stopped and started since."""
    with Cluster(tmp_path_factory.mktemp("up"), FLEET) as cluster:
        client = cluster.client
        client.acquire(name="train", memory="20GiB", queue="vision", ttl="1h")
        client.submit(name="next", gpus=1, queue="vision", wait=True, ttl="1h")
        until(lambda: any(point.peak_waiting for point in client.fleet_history().waits), 30)
        client.release("next")
        os.kill(stopped := cluster.pid("placer"), signal.SIGTERM)
        until(lambda: cluster.pid("placer") != stopped and cluster.all_up())
        client.release("train")
        yield cluster


def test_the_history_outlives_the_placer_and_the_grant(cluster):
    assert cluster.client.grant_history("train").points[0].granted_mib == 20 * 1024
    month = cluster.client.fleet_history("month", queue="vision")
    assert (month.step_seconds, len(month.use), month.use[0].gpus) == (4 * 3600, 180, None)
    assert max(point.peak_waiting or 0 for point in month.waits) == 1
    assert max(point.peak_granted_gpus or 0 for point in month.use) == pytest.approx(0.25, abs=0.01)


def test_the_charts_are_drawn_in_each_colour_scheme_and_the_choices_are_in_the_address(page, cluster):
    open_view(page, cluster, "history")
    expect(page.locator(".chart canvas")).to_have_count(6)
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        until(lambda: page.locator(".chart canvas").first.evaluate(ACCENT_PIXELS))
    page.get_by_role("button", name="Week").click()
    page.get_by_label("Queue").select_option("vision")
    expect(page.get_by_role("heading", name="Waits in vision")).to_be_visible()
    expect(page.locator(".history")).to_contain_text("in steps of 1 h")
    assert_accessible(page)
    page.go_back()
    expect(page.get_by_role("heading", name="Waits in all queues")).to_be_visible()
    open_view(page, cluster, "history", queue="<b>gone")
    expect(page.locator(".history [role=alert]")).to_contain_text("<b>gone")


def test_the_keys_and_the_mouse_read_a_grants_figures_and_a_gap_is_unknown(page, cluster):
    points = [{"at": 0, "grantedMib": 4096, "usedMib": 1024}, {"at": 10}, {"at": 20, "grantedMib": 4096, "usedMib": 0}]
    page.route("**/GetGrantHistory", lambda route: route.fulfill(json={"stepSeconds": 10, "points": points}))
    open_view(page, cluster, "grant", id=cluster.client.get("train").id)
    chart = page.get_by_role("slider", name="GPU memory")
    until(lambda: chart.locator("canvas").evaluate(ACCENT_PIXELS))  # The library that draws loads after the page.
    for key, used in (("End", "0 GiB"), ("ArrowLeft", "unknown"), ("Home", "1 GiB")):
        chart.press(key)
        expect(chart).to_have_attribute("aria-valuetext", re.compile(f"used {used}$"))
        expect(chart.locator(".u-cursor-x")).to_be_visible()
    chart.locator(".u-over").hover()
    expect(chart).to_have_attribute("aria-valuetext", re.compile(r"used unknown$"))
    assert_accessible(page)
