import os
import shutil

import pytest

_FLAGS = ["--enable-unsafe-swiftshader", "--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium, driven through a pipe."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a page from disk, offline. An error in its scripts, or a request of its own, fails the test."""
    contexts, problems = [], []

    def visit(path, fragment="", size=(700, 420), phone=False, script=None):
        viewport = {"width": size[0], "height": size[1]}
        contexts.append(browser.new_context(viewport=viewport, has_touch=phone, is_mobile=phone, offline=True))
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
        if script:
            page.add_init_script(script)
        page.goto(path.as_uri() + fragment)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not problems
