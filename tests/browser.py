"""Open a report in Chromium, and record its errors and network requests."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest


@dataclass
class BrowserSession:
    page: object  # Playwright's
    errors: list = field(default_factory=list)  # console errors, uncaught exceptions and dialogs
    requests: list = field(default_factory=list)  # network URLs, all of which are blocked

    def follow_link(self, selector):
        """Click `selector` and wait for the navigation, which a click alone does not."""
        with self.page.expect_navigation():
            self.page.click(selector)


@contextmanager
def launch_chromium():
    """Yield a Playwright browser. Skip the test if Chromium is not installed."""
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if executable is None:
        pytest.skip("there is no Chromium on PATH")
    api = pytest.importorskip("playwright.sync_api")
    with (
        api.sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable) as chromium,
    ):
        yield chromium


@contextmanager
def open_browser(path, width=1280, height=900):
    """Yield a `BrowserSession` on the page at `path`."""
    with launch_chromium() as chromium:
        page = chromium.new_page(viewport={"width": width, "height": height}, offline=True)
        session = BrowserSession(page)

        def record_request(request):
            if not request.url.startswith(("file:", "data:", "blob:")):
                session.requests.append(request.url)

        page.on("request", record_request)
        page.on("console", lambda message: message.type == "error" and session.errors.append(message.text))
        page.on("pageerror", lambda error: session.errors.append(str(error)))
        page.on(
            "dialog", lambda dialog: (session.errors.append(f"dialog: {dialog.message}"), dialog.dismiss())
        )
        page.goto(path.absolute().as_uri())
        yield session
