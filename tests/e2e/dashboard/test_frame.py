"""The dashboard's frame and shared components, and what holds for every view."""

import re

import pytest
from playwright.sync_api import expect

from gpuslice_admin.local.up import dashboard_address

pytestmark = pytest.mark.browser
TAG = "<img src=x onerror=alert(1)>"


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
        assert page.locator("main img, main b").count() == 0

    press("2", "NV18", "NUMA")
    press("3", "vision", "borrowed", "<b>eve</b>")
    press("4", f"{TAG}2", "pretrain", cluster.client.get("pretrain").reason.code)
    press("5", "chat", "ready")
    press("6", "train", "chat", "dgx 7")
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
