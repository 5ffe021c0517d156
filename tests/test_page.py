"""The web page in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

import diptych
from tests.pictures import noise, write_table
from tests.runs import EXACT
from tests.serving import encoded, serving

CHROMIUM = os.environ.get("DIPTYCH_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH, or its path in DIPTYCH_CHROMIUM")
# No name resolves, so the browser reaches nothing but the test's server.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
DROP = """async (content) => {
  const dataTransfer = new DataTransfer();
  const bytes = Uint8Array.from(atob(content), (one) => one.charCodeAt(0));
  dataTransfer.items.add(new File([bytes], "a.png", {type: "image/png"}));
  document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture(scope="module")
def api(shelf):
    with serving(*(shelf / name for name in ("shapes.index", "talker.index", "writer", "vqa"))) as client:
        yield client


@contextmanager
def opened(browser, api, width=1100):
    with browser.new_context(viewport={"width": width, "height": 800}) as context:
        page, errors, addresses = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: "Content Security" in said.text and errors.append(said.text))
        page.on("request", lambda request: addresses.append(request.url))
        page.on("filechooser", lambda _: None)  # Catching choosers starts in the background, so it must start early.
        page.goto(api.url)
        yield page
    assert errors == []
    assert all(one.removeprefix("blob:").startswith((api.url, "data:")) for one in addresses)


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("width", [1100, 360])
def test_search_side_by_side_and_more_like_this(browser, api, shapes, width):
    with opened(browser, api, width) as page:
        page.get_by_label("Describe an image").fill("a red bar")
        page.keyboard.press("Enter")
        first = api("/api/search", {"index": "shapes.index", "text": "a red bar"})["hits"][0]
        expect(page.locator(".hits li").first).to_contain_text(first["columns"]["caption"])
        expect(page.locator(".hits img").first).not_to_have_js_property("naturalWidth", 0)
        page.get_by_label("Beside").select_option("talker.index")
        expect(page.locator(".hits")).to_have_count(2)
        page.get_by_role("button", name="More like this").nth(2).click()
        for side in (0, 1):
            expect(page.locator(".hits").nth(side).locator("li").first).to_contain_text("1.000")
        assert fits_its_width(page)
        page.evaluate(DROP, encoded(shapes / "images/test-blue-disc-0.png"))
        expect(page.locator(".hits img").first).to_have_attribute("alt", "test-blue-disc-0.png")
        page.get_by_label("Only where").fill("size>1")
        page.keyboard.press("Enter")
        expect(page.locator("#search .status")).to_contain_text("no column 'size'")


def test_every_other_job_by_keyboard_on_a_phone(browser, api, shapes):
    photo = shapes / "images/test-red-bar-0.png"

    def next_tab(name):
        page.locator("[role=tab][aria-selected=true]").press("ArrowRight")
        expect(page.get_by_role("tab", name=name)).to_be_focused()
        assert fits_its_width(page)
        return page.get_by_role("tabpanel")

    with opened(browser, api, 360) as page:
        panel = next_tab("Classify")
        page.keyboard.press("Tab")
        expect(panel.locator(".pick")).to_be_focused()
        with page.expect_file_chooser() as chooser:
            page.keyboard.press("Enter")
        chooser.value.set_files(photo)
        expect(panel.locator(".frame img")).to_be_visible()
        page.keyboard.press("Tab")
        page.keyboard.type("a blue disc, a red bar\n")
        expect(panel.locator(".bars span").first).to_have_text("a red bar")

        panel = next_tab("Caption")
        panel.get_by_label("Language").select_option(label="German")
        expected = api("/api/caption", {"model": "writer", "image": encoded(photo), "lang": "de"})["text"]
        expect(panel.locator(".said")).to_have_text(expected)

        panel = next_tab("Ask")
        panel.get_by_label("Question").press_sequentially("what colour\n")
        expected = api("/api/ask", {"model": "vqa", "image": encoded(photo), "text": "what colour"})["answer"]
        expect(panel.locator(".bars span").first).to_have_text(expected)

        panel = next_tab("Chat")
        panel.get_by_label("Images in replies").select_option("force")
        for turns, text in enumerate(("a red bar", "a blue disc"), 1):
            panel.get_by_label("Message").press_sequentially(f"{text}\n")
            expect(panel.locator(".model img")).to_have_count(turns)
            expect(panel).to_have_attribute("aria-busy", "false")
        assert fits_its_width(page)
        panel.get_by_role("button", name="Start again").press("Enter")
        expect(panel.locator(".log > div")).to_have_count(0)


def test_a_token_is_asked_for_and_users_text_stays_text(browser, shelf, tmp_path):
    noise(0).save(tmp_path / "a.png")
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    table = write_table(tmp_path / "pictures.csv", [("a.png", markup)])
    diptych.index(shelf / "shapes", table, out=tmp_path / "index", **EXACT)
    with serving(tmp_path / "index", token="sesame") as api, opened(browser, api) as page:
        page.get_by_label("token").press_sequentially("wrong\n")
        expect(page.get_by_role("alert")).to_have_text("That is not the token.")
        page.get_by_label("token").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_role("tab")).to_have_text(["Search", "Classify"])
        page.get_by_label("Describe an image").press_sequentially("a\n")
        expect(page.locator(".hits p")).to_contain_text(markup)
        expect(page.locator(".hits img")).not_to_have_js_property("naturalWidth", 0)
        page.get_by_role("button", name="Use in the other tabs").click()
        page.get_by_label("Labels").press_sequentially(f"{markup}, b\n")
        expect(page.locator(".bars")).to_contain_text(markup)
        assert page.locator("main b").count() == 0
