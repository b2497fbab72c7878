"""One cluster and one browser for each file, and a fresh page for each test. A file may define its own `cluster`."""

import pytest
from playwright.sync_api import expect

from testkit.browser import chromium, new_page
from tests.support.dashboard import WIDE
from tests.support.scene import scene

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with scene(tmp_path_factory.mktemp("up")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with new_page(browser, viewport=WIDE) as page:
        yield page
        assert page.faults == []
