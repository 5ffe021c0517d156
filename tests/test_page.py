"""The page's tabs that use a model, in headless Chromium."""

import shutil
from pathlib import Path

import pillow_heif
import pytest
from playwright.sync_api import expect

import diptych
from tests.browser import DROP, Held, choose, chromium, fits_its_width, needs_chromium, opened, status_of
from tests.pictures import noise, write_table
from tests.runs import EXACT
from tests.serving import encoded, serving
from tests.workbench import write_photos

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def api(shelf):
    with serving(*(shelf / name for name in ("shapes.index", "talker.index", "writer", "vqa"))) as client:
        yield client


@pytest.mark.parametrize("width", [1100, 360])
def test_search_side_by_side_and_more_like_this(browser, api, shapes, width):
    with opened(browser, api, width) as page:
        page.get_by_label("Describe an image").fill("a red bar")
        page.keyboard.press("Enter")
        first = api("/api/search", {"index": "shapes.index", "text": "a red bar"})["hits"][0]
        expect(page.locator(".hits li").first).to_contain_text(first["columns"]["caption"])
        expect(page.locator(".hits img").first).not_to_have_js_property("naturalWidth", 0)
        page.get_by_label("Beside").select_option("talker.index")
        expect(page.locator("#search .hits")).to_have_count(2)
        page.locator(".hits button").nth(2).click()
        page.get_by_role("button", name="More like this").click()
        for side in (0, 1):
            expect(page.locator(".hits").nth(side).locator("li").first).to_contain_text("1.000")
        assert fits_its_width(page)
        page.evaluate(DROP, encoded(shapes / "images/test-blue-disc-0.png"))
        expect(page.locator(".hits img").first).to_have_attribute("alt", "test-blue-disc-0.png")
        page.reload()
        expect(page.locator(".hits img").first).to_have_attribute("alt", "test-blue-disc-0.png")
        page.get_by_label("Filter by").select_option(label="a typed condition…")
        page.get_by_role("textbox", name="Condition").press_sequentially("caption=<1\n")
        expect(page.locator(".end").first).to_contain_text("shapes.index: In the filter 'caption=<1', write <=")
        expect(page.locator(".hits li")).to_have_count(0)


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
        page.keyboard.type("a blue disc, a red bar\n")
        expect(panel.locator(".bars span").first).to_have_text("a red bar")
        alone = panel.locator(".bars").inner_text()
        panel.get_by_label("Several may fit").press("Space")
        expect(panel.locator(".bars")).not_to_have_text(alone, use_inner_text=True)

        panel = next_tab("Caption")
        panel.get_by_label("Language").select_option(label="German")
        expected = api("/api/caption", {"model": "writer", "image": encoded(photo), "lang": "de"})["text"]
        expect(panel.locator(".said")).to_have_text(expected)

        panel = next_tab("Ask")
        panel.get_by_label("Question").press_sequentially("what colour\n")
        expected = api("/api/ask", {"model": "vqa", "image": encoded(photo), "text": "what colour"})["answer"]
        expect(panel.locator(".bars span").first).to_have_text(expected)
        page.keyboard.type(" is it")
        expect(panel.locator(".bars")).to_have_count(0)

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
        expect(page.get_by_role("alert")).to_have_text("That is not the server's token.")
        page.get_by_label("token").fill("sesame")
        page.get_by_role("button", name="Open").dblclick()
        expect(page.locator(".hits img")).not_to_have_js_property("naturalWidth", 0)
        page.evaluate("sessionStorage.setItem('token', 'that of an earlier server')")
        page.get_by_label("Describe an image").press_sequentially("b\n")
        page.get_by_label("token").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_role("tab")).to_have_text(["Search", "Classify"])
        page.get_by_label("Describe an image").press_sequentially("a\n")
        expect(page.locator(".hits p")).to_contain_text(markup)
        expect(page.locator(".hits img")).not_to_have_js_property("naturalWidth", 0)
        page.locator(".hits button").click()
        expect(page.locator("dd")).to_have_text(markup)
        page.get_by_role("dialog").get_by_role("button", name="Classify").click()
        page.get_by_label("Labels").press_sequentially(f"{markup}, b\n")
        expect(page.locator(".bars")).to_contain_text(markup)
        assert page.locator("body b").count() == 0


def test_one_index_fails_and_the_other_works(browser, shelf, shapes, tmp_path):
    plain = tmp_path / "plain"
    diptych.index(shelf / "shapes", write_photos(tmp_path / "photos", 1), out=plain, **EXACT)
    with serving(plain, shelf / "shapes.index") as api, opened(browser, api) as page:
        page.goto(f"{api.url}/#search?beside=shapes.index&q=a&where=camera_date>2019")
        expect(page.locator(".hits li")).to_have_count(12)
        expect(page.locator(".end").last).to_contain_text("shapes.index: The index has no column 'camera_date'")
        shutil.move(plain, tmp_path / "away")
        page.goto(f"{api.url}/#search")
        page.reload()
        expect(page.locator(".hits li")).to_have_count(36)
        expect(page.locator("#search .indexing")).to_contain_text("'plain' has been moved")


PASTE = """([text, content]) => {
  const clipboardData = new DataTransfer();
  clipboardData.setData("text/plain", text);
  clipboardData.items.add(new File([Uint8Array.from(atob(content), (one) => one.charCodeAt(0))], "image.png"));
  document.activeElement.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true, cancelable: true}));
}"""


def test_files_are_previewed_named_and_waited_for(browser, api, tmp_path):
    noise(0, (4000, 300)).save(tmp_path / "wide.tif")
    pillow_heif.from_pillow(noise(1)).save(tmp_path / "phone.heic")
    (tmp_path / "bill.pdf").write_bytes(b"%PDF-1.7")
    with opened(browser, api, 390) as page:
        held = Held(page, "preview")
        page.get_by_role("tab", name="Chat").click()
        choose(page, *(tmp_path / name for name in ("wide.tif", "bill.pdf", "phone.heic")))
        expect(status_of(page)).to_contain_text("bill.pdf: Cannot read the image: not a JPEG")
        for place, width in enumerate((1024, 32)):
            expect(page.locator(".attached img").nth(place)).to_have_js_property("naturalWidth", width)
        assert fits_its_width(page)

        page.evaluate(PASTE, ["a red bar", encoded(tmp_path / "phone.heic")])
        expect(page.get_by_label("Message")).to_have_value("a red bar")
        held.is_on = True
        choose(page, tmp_path / "phone.heic")
        upload = held.next()
        page.get_by_label("Message").press("Enter")
        expect(page.locator(".user")).to_have_count(0)
        upload.continue_()
        expect(page.locator(".user img")).to_have_count(3)
        assert fits_its_width(page)


def test_a_chat_follows_and_outlasts_a_reload_a_stop_and_its_server(browser, api):
    with opened(browser, api, 390) as page:
        held = Held(page, "chat")
        page.get_by_role("tab", name="Chat").click()
        message = page.get_by_label("Message")
        page.get_by_label("Images in replies").select_option("force")
        for turns in range(1, 6):
            message.press_sequentially("a red bar\n")
            expect(page.locator(".model img")).to_have_count(turns)
            expect(page.get_by_role("button", name="Stop")).to_be_hidden()
        message.fill("a draft")
        with page.expect_popup() as duplicate:
            page.evaluate("open(location.href)")
        expect(duplicate.value.locator(".model img")).to_have_count(5)
        duplicate.value.get_by_role("button", name="Start again").click()
        page.reload()
        expect(message).to_have_value("a draft")
        expect(page.locator(".model img")).to_have_count(5)
        for last in (page.locator(".model img").last, message):
            expect(last).to_be_in_viewport()
        name = page.locator(".model figcaption").last.inner_text()
        page.locator(".model button").last.click()
        expect(page.get_by_role("dialog").get_by_role("heading")).to_have_text(name)
        page.keyboard.press("Escape")

        expect(page.get_by_role("dialog")).to_be_hidden()
        held.is_on = True
        message.press("Enter")
        held.next()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".model").last).to_have_text("Stopped.")
        message.press_sequentially("a blue disc\n")
        sent = held.next()
        assert len(sent.request.post_data_json["messages"]) == 13
        message.fill("the next one")
        sent.fulfill(body='{"part": {"text": "half"}}\n')
        expect(page.get_by_role("alert")).to_contain_text("stopped before the reply had ended. Your message is kept.")
        page.get_by_role("button", name="Send again").click()
        expect(message).to_have_value("the next one")
        held.next().abort()
        expect(page.get_by_role("alert")).to_contain_text("The server does not answer.")
        held.is_on = False
        page.get_by_role("button", name="Send again").click()
        expect(page.locator(".model img")).to_have_count(6)
        expect(page.locator(".user").last).to_have_text("a blue disc")
        expect(page.get_by_role("button", name="Stop")).to_be_hidden()

        message.fill("a" * 100_001)
        message.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("The text is too long. It may have 100,000 characters.")


def test_a_report_fits_a_phone(browser, trained):
    with browser.new_context(viewport={"width": 390, "height": 800}) as context:
        page = context.new_page()
        page.goto(Path(trained["report"]).as_uri())
        assert fits_its_width(page)
        assert page.evaluate("[...document.querySelectorAll('.scores')].every((table) => table.offsetWidth < 390)")
