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
    "--disable-domain-reliability",
]
# The page waits a second or more between readings, and a test of what changes need not.
HURRY = """if (location.search === "?hurried") {
    const wait = setTimeout;
    window.setTimeout = (work, ms) => wait(work, ms / 10);
}"""


# Not for the session: Playwright keeps an event loop running on this thread, which would stop `asyncio.run`.
@pytest.fixture(scope="package")
def tab():
    """One for all tests, since a new window costs more than most of them."""
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.set_default_timeout(PATIENCE_S * 1000)
        page.add_init_script(HURRY)
        page.on("dialog", lambda dialog: dialog.accept())
        yield page


@pytest.fixture
def visit(tab, request):
    """Opens a server's console. Leaving the block checks that it raised no error, and called nobody else."""
    query = "?hurried" if getattr(request.module, "HURRIED", False) else ""

    @contextmanager
    def console(server, place="", refusals=(), size=(1280, 720), colours="light"):
        """`refusals` are the statuses or network errors that the test causes, which Chromium logs."""
        origin, errors, urls = f"http://{server.address}/", [], []
        listeners = {
            "request": lambda request: urls.append(request.url),
            "pageerror": lambda error: errors.append(str(error)),
            "console": lambda message: errors.append(message.text),
        }
        tab.set_viewport_size({"width": size[0], "height": size[1]})
        tab.emulate_media(color_scheme=colours)
        for event, listener in listeners.items():
            tab.on(event, listener)
        try:
            tab.goto(f"{origin}ui/{query}#{place}")
            yield tab
        finally:
            for event, listener in listeners.items():
                tab.remove_listener(event, listener)
            tab.goto("about:blank")
            tab.unroute_all()
        assert [error for error in errors if not any(str(each) in error for each in refusals)] == []
        assert [url for url in urls if not url.removeprefix("blob:").startswith(origin)] == []

    return console
