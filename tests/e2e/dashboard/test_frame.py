"""The dashboard's frame and shared components, and what holds for every view."""

import re

import pytest
from playwright.sync_api import expect

from gpuslice_admin.local.up import dashboard_address
from testkit.waiting import until
from tests.support.dashboard import NARROW, assert_accessible, open_view

pytestmark = pytest.mark.browser
TAG = "<img src=x onerror=alert(1)>"
LONG_NAME = "llama3_70b_instruct_lora_rank64_seed1234_try"


def test_the_dashboard_is_live_takes_names_as_text_and_works_by_keyboard(cluster, page):
    page.goto(dashboard_address(cluster.folder))
    train = page.get_by_title(re.compile("^train of")).first
    expect(train).to_have_attribute("title", re.compile(r"uses 71 GiB of 79\.\d GiB, 97% of the SMs"))
    assert "token" not in page.url
    assert train.locator("i").bounding_box()["width"] / train.bounding_box()["width"] == pytest.approx(0.9, abs=0.02)
    train.focus()
    cluster.client.acquire(name=TAG, memory="1GiB", user="<b>eve</b>")
    cluster.client.submit(name=f"{TAG}2", gpus=8, wait=True)
    expect(page.locator(".slice", has_text=TAG)).to_have_count(1)
    expect(page.locator(":focus")).to_contain_text("train")  # through the redraw

    def press(keys, *texts):
        page.keyboard.type(keys)
        for text in texts:
            expect(page.locator("main")).to_contain_text(text)
        assert page.locator("main img, main b:text-is('eve')").count() == 0

    press("2", "NV18", "NUMA")
    press("3", "vision", "borrowed", "<b>eve</b>")
    colour = page.locator(".sample.borrowed").evaluate("(sample) => getComputedStyle(sample).backgroundColor")
    expect(page.get_by_title("1 borrowed")).to_have_css("background-color", colour)
    press("0", "run gpuslice dashboard")
    press("4", f"{TAG}2", "pretrain", cluster.client.get("pretrain").reason.code)
    press("5", "chat", "ready")
    press("6", "train", "chat", "dgx")
    press("7", "sweep", "takes 85% of the SMs")
    press("1/RACK=r2 finetune\n", "lab")
    expect(page.locator("main h2")).to_have_count(1)
    page.reload()
    expect(page.locator("#range")).to_have_text("1 to 1 of 1")
    for name in (TAG, f"{TAG}2"):
        cluster.client.release(name)
    expect(page.locator("main")).not_to_contain_text(TAG)


def test_the_dashboard_asks_for_a_token_and_stops_when_that_is_revoked(cluster, page):
    page.goto(dashboard_address(cluster.folder).partition("#")[0])
    new = cluster.client.create_token("wall", role="viewer")
    expect(page.locator("#token")).to_be_focused()
    page.keyboard.type(f"{new.secret}\n")
    expect(page.locator(".caller")).to_contain_text("wall viewer")
    expect(page.locator("main")).to_contain_text("dgx")
    cluster.client.revoke_token(new.token.id)
    expect(page.locator("#problem")).to_contain_text("revoked")
    expect(page.locator("body")).not_to_contain_text("dgx")


@pytest.fixture
def long_waiter(cluster):
    yield cluster.client.submit(name=LONG_NAME, user="a_user_with_quite_a_long_name", gpus=8, wait=True)
    cluster.client.release(LONG_NAME)


def test_a_refresh_keeps_selection_focus_and_scrolling_and_back_restores_the_scrolling(cluster, page):
    page.set_viewport_size({"width": 320, "height": 400})
    open_view(page, cluster, "links")
    matrix = page.get_by_role("group", name="Links of dgx")
    page.locator("main h2").last.locator("a").select_text()
    matrix.focus()
    matrix.evaluate("(box) => (box.scrollLeft = 30)")
    position = "(box) => [scrollY, box.scrollLeft, String(getSelection())]"
    before = matrix.evaluate(position)
    assert before[0] > 0 and before[1:] == [30, "lab"]

    cluster.client.manage_host("lab", "cordon")
    expect(page.locator("main h2").last).to_contain_text("cordoned")
    cluster.client.manage_host("lab", "resume")
    assert matrix.evaluate(position) == before
    expect(matrix).to_be_focused()

    page.keyboard.type("5")
    expect(page.locator("#view")).to_contain_text("chat")
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect(matrix).to_be_attached()
    until(lambda: page.evaluate("scrollY") == before[0])


def test_the_focus_follows_a_row_that_moves(cluster, page):
    open_view(page, cluster, "queues")
    page.evaluate("""async () => {
        const { html, render, useState } = await import("./ui.js");
        const { Table } = await import("./components/table.js");
        function Rotating() {
            const [rows, setRows] = useState(["a", "b", "c", "d"]);
            const cell = (row) => html`<button onClick=${() => setRows([...rows.slice(1), rows[0]])}>${row}</button>`;
            return html`<${Table} label="Rotating" columns=${[{ cell }]} rows=${rows} rowKey=${String} />`;
        }
        render(html`<${Rotating} />`, document.body.appendChild(document.createElement("div")));
    }""")
    buttons = page.get_by_role("table", name="Rotating").get_by_role("button")
    buttons.first.press("Enter")
    expect(buttons).to_have_text(["b", "c", "d", "a"])
    expect(buttons.last).to_be_focused()


def test_a_narrow_screen_shows_a_long_name_with_its_reason_and_has_a_menu(cluster, page, long_waiter):
    page.set_viewport_size(NARROW)
    open_view(page, cluster, "hosts")
    page.get_by_role("button", name="Menu").click()
    for link in page.locator("nav a").all():
        expect(link).to_be_in_viewport(ratio=1)
    page.locator("nav").get_by_role("link", name="Waiting").click()
    expect(page.locator("nav")).to_be_hidden()
    row = page.get_by_role("row").filter(has_text=LONG_NAME)
    row.scroll_into_view_if_needed()
    for text in (LONG_NAME, long_waiter.user, long_waiter.reason.message[:20]):
        expect(row.get_by_text(text).first).to_be_in_viewport(ratio=0.99)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_labels_on_bars_meet_wcag_aa_at_every_hue_and_the_legend_matches_the_bars(cluster, page, scheme):
    """axe cannot judge a label that lies over two colours, so the colours are measured here."""
    page.emulate_media(color_scheme=scheme)
    open_view(page, cluster, "hosts")
    found = page.locator(".slice", has_text="train").first.evaluate("""(slice) => {
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        function luminance(colour) {
            canvas.fillStyle = colour;
            canvas.fillRect(0, 0, 1, 1);
            const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
            const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => linear(byte / 255));
            return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
        }
        const background = (element) => getComputedStyle(element).backgroundColor;
        const parts = [slice, slice.querySelector("i")], contrasts = [];
        for (let hue = 0; hue < 360; hue += 5) {
            slice.style.setProperty("--hue", hue);
            for (const part of parts) {
                const pair = [getComputedStyle(slice).color, background(part)].map((each) => luminance(each) + 0.05);
                contrasts.push(Math.max(...pair) / Math.min(...pair));
            }
        }
        const [granted, used] = document.querySelectorAll(".legend .sample");
        slice.style.setProperty("--hue", getComputedStyle(granted).getPropertyValue("--hue"));
        return { contrasts, bar: parts.map(background), legend: [granted, used.querySelector("i")].map(background) };
    }""")
    assert min(found["contrasts"]) >= 4.5
    assert found["legend"] == found["bar"]


def test_back_undoes_each_choice_of_a_view_or_a_filter(cluster, page):
    open_view(page, cluster, "hosts")
    page.keyboard.type("3")
    page.keyboard.type("/vision\n")
    page.locator("nav").get_by_role("link", name="Services").click()
    expect(page).to_have_title("Services · gpuslice")
    for title, words in (("Queues", "vision"), ("Queues", ""), ("GPUs", "")):
        page.go_back()
        expect(page.locator("h1")).to_have_text(title)
        expect(page.locator("#filter")).to_have_value(words)
    assert "token" not in page.url


def test_a_filter_may_hold_whatever_was_pasted(cluster, page):
    open_view(page, cluster, "hosts")
    page.locator("#filter").fill("rack=r2\tfine\u200btune\u202c\x7f")
    expect(page.locator("#range")).to_have_text("1 to 1 of 1")
    open_view(page, cluster, "hosts", filter="x" * 300, offset=10**12)
    expect(page.locator("main")).to_contain_text("Nothing matches")
    expect(page.locator("#problem")).to_have_count(0)


def test_a_confirmation_makes_no_call_until_it_is_given_and_shows_a_refusal(cluster, page):
    open_view(page, cluster, "queues")
    page.evaluate("""async () => {
        const { html, render } = await import("./ui.js");
        const { call } = await import("./placer.js");
        const { ConfirmButton } = await import("./components/confirm.js");
        render(html`
            <${ConfirmButton} label="Find" title="Find a grant?" onConfirm=${(fields) => call("Get", fields)}>
                <label>Name <input name="name" value="nobody" /></label>
            <//>`, document.body.appendChild(document.createElement("div")));
    }""")
    calls = []
    page.on("request", lambda request: request.url.endswith("/Get") and calls.append(request.post_data_json))
    opener, dialog = page.get_by_role("button", name="Find").first, page.get_by_role("dialog")
    opener.click()
    dialog.get_by_role("button", name="Go back").press("4")
    page.keyboard.press("Escape")
    expect(opener).to_be_focused()
    assert not calls and "view=queues" in page.url

    opener.click()
    dialog.get_by_role("button", name="Find").click()
    expect(dialog.get_by_role("alert")).to_contain_text("nobody")
    assert_accessible(page)
    dialog.get_by_label("Name").fill("train")
    page.keyboard.press("Enter")
    expect(dialog).to_have_count(0)
    assert calls == [{"name": "nobody"}, {"name": "train"}]


def test_every_route_is_accessible_and_fits_light_and_dark_wide_and_narrow(cluster, page, long_waiter):
    page.goto(dashboard_address(cluster.folder).partition("#")[0])
    expect(page.locator("#token")).to_be_visible()
    assert_accessible(page)
    routes = page.evaluate("import('./routes.js').then(({ ROUTES }) => ROUTES.map((each) => [each.name, each.group]))")
    assert len(routes) >= 7
    cluster.client.submit(name=f"{LONG_NAME}.1", gpus=8, wait=True, tags={"sweep": "grid"})
    # A page of one thing is in no group of the navigation, and needs an example here.
    examples = {"grant": LONG_NAME, "host": "lab", "sweep": "grid"}
    for name, group in routes:
        open_view(page, cluster, name, **({} if group else {"id": examples[name]}))
        expect(page.locator("body")).not_to_contain_text("The placer says")
        assert_accessible(page)
    cluster.client.cancel_sweep("grid")


def test_a_placer_that_is_away_is_reported_soon_and_no_other_view_stands_in(cluster, page):
    open_view(page, cluster, "hosts")
    problem, view = page.locator("#problem"), page.locator("#view")
    with cluster.stopped("placer"):
        # A call is due within 2 s and overdue after 3 s more. The rest is slack for a busy machine.
        expect(problem).to_contain_text("The placer is not answering. The figures are from", timeout=10_000)
        expect(view).to_contain_text("train")
        page.keyboard.type("3")
        expect(page.locator("h1")).to_have_text("Queues")
        expect(view).to_have_text("This cannot be shown until the placer answers.")
    expect(view).to_contain_text("vision")
    expect(problem).to_have_count(0)

    page.context.set_offline(True)
    page.keyboard.type("/vision\n")
    expect(problem).to_contain_text("The placer cannot be reached.")
    expect(view).not_to_contain_text("default")
    assert_accessible(page)
