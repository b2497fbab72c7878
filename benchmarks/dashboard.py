"""Measures how long Chromium takes to open each view of the dashboard with 1,000 hosts, against that with 10."""

import statistics
import sys

from playwright.sync_api import Page

from benchmarks.load import FEW, MANY, allow_many_sockets, fleet
from benchmarks.overhead import verdict
from gpuslice_admin.local.up import dashboard_address
from testkit.browser import browsing
from testkit.cluster import Cluster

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


def views_of(page: Page, cluster: Cluster) -> dict[str, str]:
    """Sign in, and return the address of each view that the navigation lists, by its title."""
    open_ms(page, dashboard_address(cluster.folder))
    assert page.locator("main .slice").count()
    return dict(page.eval_on_selector_all("#tabs a", _LINKS_TO_VIEWS))


def judge(page: Page, title: str, with_few: str, with_many: str) -> bool:
    """Open a view on the two fleets by turns, so that other work on the machine slows both alike."""
    pairs = [(open_ms(page, with_few), open_ms(page, with_many)) for _ in range(ROUNDS)]
    few, many = map(statistics.median, zip(*pairs, strict=True))
    return verdict(title, many / few, TARGET, f"x that with {FEW} hosts", f"{many:.0f} ms against {few:.0f}")


if __name__ == "__main__":
    allow_many_sockets()
    with fleet(FEW) as small, fleet(MANY) as large, browsing() as page:
        small_views, large_views = views_of(page, small), views_of(page, large)
        held = [judge(page, title, small_views[title], large_views[title]) for title in small_views]
    sys.exit(0 if all(held) else 1)
