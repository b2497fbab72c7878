"""Debian's Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def chromium():
    """Yield a running browser."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        yield browser


def new_page(browser, **settings):
    """Return a page with its own storage. Its `faults` lists its errors, and its requests to other than loopback."""
    page = browser.new_page(**settings)
    page.faults = []
    page.on("pageerror", lambda error: page.faults.append(str(error)))
    page.on("dialog", lambda dialog: (page.faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda said: "Content Security" in said.text and page.faults.append(said.text))
    page.on("request", lambda request: "//127.0.0.1:" in request.url or page.faults.append(request.url))
    return page


@contextmanager
def browsing(**settings):
    """Yield a page in a browser of its own."""
    with chromium() as browser:
        yield new_page(browser, **settings)
