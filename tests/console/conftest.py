import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import PATIENCE_S

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# The page waits a second or more between readings, and the tests need not.
HURRY = "const wait = setTimeout; window.setTimeout = (work, ms) => wait(work, ms / 10);"


# Not for the session: Playwright keeps an event loop running on this thread, which would stop `asyncio.run`.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a server's console. Leaving the block checks that it raised no error, and called nobody else."""

    @contextmanager
    def console(server, place="", refusals=(), **options):
        """`refusals` are the statuses or network errors that the test causes, which Chromium logs."""
        origin, errors, urls = f"http://{server.address}/", [], []
        with browser.new_context(**options) as context:
            context.set_default_timeout(PATIENCE_S * 1000)
            context.add_init_script(HURRY)
            page = context.new_page()
            page.on("request", lambda request: urls.append(request.url))
            page.on("pageerror", lambda error: errors.append(str(error)))
            page.on("console", lambda message: errors.append(message.text))
            page.on("dialog", lambda dialog: dialog.accept())
            page.goto(f"{origin}ui#{place}")
            yield page
        assert [error for error in errors if not any(str(each) in error for each in refusals)] == []
        assert [url for url in urls if not url.startswith(origin)] == []

    return console
