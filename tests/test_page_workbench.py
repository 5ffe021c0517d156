"""Browsing, labelling, reviewing and training on the page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.browser import Held, choose, chromium, fits_its_width, needs_chromium, opened, status_of
from tests.serving import serving
from tests.workbench import indexed, rows_of, until, write_photos

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def api(shelf, tmp_path):
    photos = write_photos(tmp_path / "photos")
    shutil.copy(photos / "red-bar-0.jpg", photos / "red-bar-copy.jpg")
    with serving(photos, encoder=shelf / "shapes", out=tmp_path / "work") as client:
        yield indexed(client)


@pytest.mark.parametrize("width", [1100, 360])
def test_browsing_with_filters_the_large_view_and_the_map(browser, api, tmp_path, width):
    with opened(browser, api, width) as page:
        hits = page.locator("#search .hits li")
        view = page.get_by_role("dialog")
        hits.nth(47).scroll_into_view_if_needed()
        expect(hits).to_have_count(60)

        page.get_by_label("Filter by").select_option("camera_date")
        page.get_by_label("From (first: 2020-06-30)").fill("2023-01-01")
        page.get_by_role("button", name="Add the filter").press("Enter")
        expect(hits).to_have_count(24)
        page.get_by_label("Filter by").select_option("camera_date")
        page.get_by_label("To (last").fill("2023-06-30")
        page.get_by_role("button", name="Add the filter").press("Enter")
        expect(hits).to_have_count(12)
        page.get_by_label("Describe an image").press_sequentially("a red bar\n")
        expect(hits.first).to_contain_text("red-bar-3.jpg")

        hits.first.get_by_role("button").focus()
        page.keyboard.press("ArrowRight")
        page.keyboard.press("Enter")
        expect(view.get_by_role("heading")).to_have_text(hits.nth(1).locator("img").get_attribute("alt"))
        page.keyboard.press("ArrowLeft")
        expect(view.get_by_role("heading")).to_have_text("red-bar-3.jpg")
        page.reload()
        expect(view.locator("dd")).to_have_text("2023-06-30 12:00:00")
        view.get_by_role("button", name="Copy").click()
        assert page.evaluate("navigator.clipboard.readText()") == str(tmp_path / "photos/red-bar-3.jpg")
        assert fits_its_width(page)
        page.keyboard.press("Escape")
        expect(hits.first.get_by_role("button")).to_be_focused()
        page.go_back()
        expect(page.get_by_label("Describe an image")).to_have_value("")
        page.go_back()
        expect(hits).to_have_count(24)
        page.get_by_role("button", name="Remove the filter").click()

        page.get_by_role("button", name="Map", exact=True).click()
        expect(page.locator("#map-help")).to_contain_text("60 images")
        plane = page.locator(".plane")
        plane.scroll_into_view_if_needed()
        box = plane.bounding_box()
        page.mouse.move(box["x"] + 2, box["y"] + 2)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] - 2, steps=3)
        page.mouse.up()
        for keys in ((), ("ArrowRight", "ArrowRight", "ArrowRight", "+", "Enter")):
            earlier = page.evaluate("location.hash")
            for key in keys:
                plane.press(key)
            assert not keys or page.evaluate("location.hash") != earlier
            region = [float(edge) for edge in page.evaluate("location.hash").partition("region=")[2].split("%2C")]
            expect(hits).to_have_count(api("/api/browse", {"region": region})["total"])
        assert fits_its_width(page)


@pytest.mark.parametrize("width", [1100, 360])
def test_from_photos_to_a_classifier_by_keyboard(browser, api, tmp_path, width):
    table = tmp_path / "work/labels.csv"
    with opened(browser, api, width) as page:
        held = Held(page, "labels")
        cards = page.get_by_role("option").filter(has=page.locator("img"))
        page.get_by_role("tab", name="Label").press("Enter")
        page.get_by_label("New classes").press_sequentially("red, green, blue\n")
        expect(page.locator(".classes button")).to_have_count(3)
        expect(cards.first).to_contain_text("?")
        names = [image.get_attribute("alt") for image in cards.locator("img").all()]
        colours = [name.split("-")[0] for name in names]
        cards.first.focus()
        for colour in colours:
            numbered = {"red": "1", "green": "2", "blue": "3"}
            page.keyboard.type(numbered.get(colour, f"{colour}\n"))
        until(lambda: page.wait_for_timeout(10) or (table.exists() and len(rows_of(table)) == 24))
        expect(cards.first.locator("img")).not_to_have_attribute("alt", names[0])  # The next batch comes by itself.
        expect(cards.first).to_be_focused()
        assert all(row["image"].startswith(f"../photos/{row['label']}") for row in rows_of(table))

        page.keyboard.press("Control+z")  # The last image of the batch before comes back.
        expect(cards).to_have_count(1)
        expect(cards.first).to_be_focused()
        page.keyboard.type(f"{colours[-1]}\n")
        expect(cards).to_have_count(24)
        expect(cards.first).to_be_focused()

        for key in ("Space", "ArrowRight", "Space", "y", "Enter"):
            page.keyboard.press(key)
        expect(page.locator(".labelled")).to_have_text(["⤢✓ yellow"] * 2)
        page.reload()
        expect(cards).to_have_count(24)
        page.keyboard.press("Control+z")
        expect(status_of(page)).to_have_text("Undone: 2 images as yellow.")
        assert len(rows_of(table)) == 24
        cards.first.press(".")
        expect(cards).to_have_count(24)
        cards.first.press("Control+a")
        page.keyboard.press("Enter")
        expect(cards).to_have_count(10)
        assert len(rows_of(table)) == 48 and fits_its_width(page)

        held.is_on = True
        page.keyboard.press("1")
        saving = held.next()
        held.is_on = False
        expect(cards.first).to_contain_text("Saving")
        saving.abort()
        expect(status_of(page)).to_contain_text("Not saved.")
        expect(page.locator(".labelled")).to_have_count(0)

        page.get_by_role("tab", name="Train").press("Enter")
        page.get_by_role("button", name="Train a classifier").press("Enter")
        expect(page.locator(".confusion th[scope=row]")).to_have_count(6)
        expect(page.locator(".verdict")).to_have_text(api("/api/train")["result"]["verdict"])
        assert fits_its_width(page)
        page.get_by_role("tab", name="Classify").press("Enter")
        expect(page.get_by_label("Labels, with")).to_have_value("black, blue, green, purple, red, yellow")
        choose(page, tmp_path / "photos/green-bar-0.jpg")
        expect(page.locator(".bars span").first).to_have_text("green")


def test_reviewing_and_labelling_a_search_in_two_tabs(browser, api, tmp_path):
    with opened(browser, api, 390) as page:
        other = page.context.new_page()
        other.goto(f"{api.url}/#search?where=camera_date<2021")
        other.get_by_role("button", name="Label these").click()
        cards = other.locator("#label .hits li")
        expect(cards).to_have_count(12)
        cards.nth(1).click()
        cards.nth(3).click(modifiers=["Shift"])
        other.get_by_label("Class of the chosen").press_sequentially("old\n")
        expect(other.locator(".labelled")).to_have_count(3)

        page.get_by_role("tab", name="Review").click()
        page.get_by_role("button", name="Audit the images").click()
        finding = page.locator(".findings li").filter(has_text="red-bar-copy.jpg")
        finding.press("2")
        expect(status_of(page)).to_contain_text("Saved: a decision")
        expect(finding).to_have_count(0)
        assert {row["decision"] for row in rows_of(tmp_path / "work/decisions.csv")} == {"keep"}
        page.get_by_label("Show the decided").check()
        expect(finding).to_contain_text("Kept")
        assert fits_its_width(page)

        other.get_by_role("button", name="Undo 3 images as old").click()
        expect(other.locator(".labelled")).to_have_count(0)
        assert rows_of(tmp_path / "work/decisions.csv") and not rows_of(tmp_path / "work/labels.csv")
