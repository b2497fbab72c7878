"""Opens the dashboard's views in a browser, and checks them for accessibility and overflow."""

from itertools import product
from urllib.parse import urlencode

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from gpuslice_admin.local.up import dashboard_address

WIDE = {"width": 1280, "height": 800}
NARROW = {"width": 390, "height": 800}
_WCAG_AA = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa"]
_COLOUR_RULES = ["color-contrast", "link-in-text-block"]
# A box may scroll sideways only if it says so with the class `scrolls`, and a bar clips its slices on purpose.
_OVERFLOWING = """() => [...document.querySelectorAll("body *:not(.scrolls *, .bar *, svg *)")].filter((element) => {
    const box = element.getBoundingClientRect();
    const scrolls = ["auto", "scroll"].includes(getComputedStyle(element).overflowX);
    const hidesContent = scrolls && !element.matches(".scrolls") && element.scrollWidth > element.clientWidth + 1;
    return box.width > 0 && (box.right > document.documentElement.clientWidth + 1 || hidesContent);
}).map((element) => element.outerHTML.slice(0, 120))"""


def open_view(page, cluster, view, token=None, **fields):
    """Open a view, signed in as a viewer or with `token`, and wait for its data. `fields` go into the address."""
    base, _, viewer_token = dashboard_address(cluster.folder).partition("#token=")
    page.goto(f"{base}#{urlencode({'view': view, **fields, 'token': token or viewer_token})}")
    expect(page.locator(f"#view[data-view={view}]")).to_be_attached()
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def axe_violations(page, rules=_WCAG_AA):
    """Return what axe finds on the page as it stands, by default against all of WCAG 2.1 AA."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    # To preload stylesheets, axe would copy them into the page, which its Content-Security-Policy forbids.
    options = {"runOnly": rules, "resultTypes": ["violations"], "preload": False}
    found = page.evaluate("async (options) => (await axe.run(options)).violations", options)
    return [f"{rule['id']}: {node['html'][:120]}: {node['failureSummary']}" for rule in found for node in rule["nodes"]]


def sideways_overflow(page):
    """Return the elements that reach past the right of the window, or hide content behind a scroll bar."""
    found = page.evaluate(_OVERFLOWING)
    if page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth"):
        found.append("the page scrolls sideways")
    return found


def appearances(page):
    """Show the page narrow and wide, in dark and in light, and yield a name for each. It ends wide and light."""
    for window, scheme in product((NARROW, WIDE), ("dark", "light")):
        page.set_viewport_size(window)
        page.emulate_media(color_scheme=scheme)
        # A chart follows its box's size a frame later.
        page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        yield f"{scheme}-{window['width']}"


def assert_accessible(page):
    """Assert that the page passes axe and does not overflow, in each of its appearances."""
    for appearance in appearances(page):
        # The schemes differ only in colour, so the other rules need not run on both.
        rules = _COLOUR_RULES if appearance.startswith("dark") else _WCAG_AA
        faults = axe_violations(page, rules) + sideways_overflow(page)
        assert not faults, f"{page.url}, {appearance}:\n" + "\n".join(faults)
