import os
import shutil

import pytest

_FLAGS = ["--enable-unsafe-swiftshader", "--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium, driven through a pipe, or the Firefox that STRATFORMER_FIREFOX names."""
    firefox = os.environ.get("STRATFORMER_FIREFOX")
    path = firefox or next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        if firefox:  # Headless, it has no WebGL.
            options = {"headless": False, "firefox_user_prefs": {"webgl.force-enabled": True}}
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=shutil.which(path), **options)
        else:
            yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a page from disk, offline. An error in its scripts, or a request of its own, fails the test."""
    contexts, problems = [], []

    def visit(path, fragment="", size=(700, 420), phone=False, script=None):
        if phone and browser.browser_type.name == "firefox":
            pytest.skip("Playwright cannot make Firefox a phone")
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
