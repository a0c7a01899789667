import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import gradscope

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def look(browser, tmp_path):
    """Opens the report of some results, and checks what must hold for every page."""

    def opened(results, **settings):
        path = gradscope.report(results, tmp_path / "report.html")
        page, complaints, requests = browser.new_page(**settings), [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
        assert not complaints
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert not page.locator("svg.chart:not(:has(text))").count()
        return page

    return opened
