"""Measures how long Chromium takes to open each view of the dashboard with 1,000 hosts, against that with 10."""

import statistics
import sys

from playwright.sync_api import Page

from benchmarks.load import FEW, MANY, allow_many_sockets, fleet
from benchmarks.overhead import verdict
from gpuslice_admin.local.up import dashboard_address
from testkit.browser import browsing

ROUNDS = 3
TARGET = 3
# The browser's own clock counts from the start of the navigation to the end of the first frame with all data.
_MS_UNTIL_DRAWN = """() => new Promise((done, fail) => {
    const check = () => {
        const isLoaded = document.querySelector("#view") && !document.querySelector("[aria-busy=true]");
        if (performance.now() > 30_000) fail(new Error(`${location.hash} does not load`));
        else if (isLoaded) setTimeout(() => done(performance.now()));
        else requestAnimationFrame(check);
    };
    requestAnimationFrame(check);
})"""
_LINKS_TO_VIEWS = "(links) => links.map((link) => [link.firstChild.textContent.trim(), link.href])"


def open_ms(page: Page, address: str) -> float:
    """Load the page anew, with all its files, since the placer lets none be cached."""
    page.goto("about:blank")
    page.goto(address, wait_until="commit")
    ms = page.evaluate(_MS_UNTIL_DRAWN)
    # An error is drawn sooner than the data, and must not pass for them.
    assert not page.faults and not page.locator("#problem").count(), page.faults or page.inner_text("body")
    return ms


def median_ms_by_view(hosts: int) -> dict[str, float]:
    """Open each view that the navigation lists. The views take turns, so that a busy moment spoils no median."""
    with fleet(hosts) as cluster, browsing() as page:
        open_ms(page, dashboard_address(cluster.folder))
        assert page.locator("main .slice").count()
        views = dict(page.eval_on_selector_all("#tabs a", _LINKS_TO_VIEWS))
        rounds = [{title: open_ms(page, address) for title, address in views.items()} for _ in range(ROUNDS)]
    return {title: statistics.median(times[title] for times in rounds) for title in views}


if __name__ == "__main__":
    allow_many_sockets()
    few, many = median_ms_by_view(FEW), median_ms_by_view(MANY)
    held = [
        verdict(title, ms / few[title], TARGET, f"x that with {FEW} hosts", f"{ms:.0f} ms against {few[title]:.0f}")
        for title, ms in many.items()
    ]
    sys.exit(0 if all(held) else 1)
