"""Headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.workbench import until

CHROMIUM = os.environ.get("DIPTYCH_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH, or its path in DIPTYCH_CHROMIUM")
# No name resolves, so the browser reaches nothing but the test's server.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
DROP = """async (content) => {
  const dataTransfer = new DataTransfer();
  const bytes = Uint8Array.from(atob(content), (one) => one.charCodeAt(0));
  dataTransfer.items.add(new File([bytes], "a.png", {type: "image/png"}));
  document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""
expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@contextmanager
def opened(browser, api, width=1100):
    with browser.new_context(
        viewport={"width": width, "height": 800}, permissions=["clipboard-read", "clipboard-write"]
    ) as context:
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


def choose(page, *files):
    page.locator("#file").set_input_files(files)


def status_of(page):
    return page.get_by_role("tabpanel").locator("[role=status]")


class Held:
    """While it is on, a route's requests wait for the test. Routing starts in the background, so make it early."""

    def __init__(self, page, route):
        self.page = page
        self.is_on = False
        self.waiting = []
        page.route(f"**/api/{route}", lambda asked: self.waiting.append(asked) if self.is_on else asked.continue_())
        page.reload()

    def next(self):
        until(lambda: self.page.wait_for_timeout(10) or self.waiting)
        return self.waiting.pop(0)
