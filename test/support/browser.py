"""The system's Chromium, driven by playwright."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

_TIMEOUT_MS = 60_000


@contextlib.contextmanager
def running_browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        stop = pytest.fail if os.environ.get("ALULA_REQUIRE_BROWSER") == "1" else pytest.skip
        stop(f"None of {', '.join(names)} is on PATH")
    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        with playwright.chromium.launch(executable_path=program, args=flags) as browser:
            yield browser


@contextlib.contextmanager
def visiting(browser, url, **options):
    """A new visitor's tab. It may not throw, break its security policy or leave the server."""
    faults = []

    def check_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def check_request(request):
        if not request.url.startswith(f"{url}/"):
            faults.append(request.url)

    with browser.new_context(**options) as context:
        context.set_default_timeout(_TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", check_message)
        page.on("request", check_request)
        page.goto(url)
        yield page
    assert faults == []
