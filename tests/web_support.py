"""Runs the servers on a loopback port, and starts Chromium."""

import os
import shutil
import threading
import time
from contextlib import contextmanager

import pytest

from manipt.web.server import create_server, get_url, open_socket

TIMEOUT = 60  # seconds


@contextmanager
def serve_app(app):
    """Yield the URL of `app`, without its final slash."""
    server = create_server(app)
    with open_socket("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield get_url(listener).removesuffix("/")
        finally:
            server.should_exit = True
            thread.join()


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT
    while not predicate():
        assert time.monotonic() < deadline, f"the condition is false after {TIMEOUT} s"
        time.sleep(0.02)


def wait_for_refit(session):
    """Return the status, once all photos are encoded and the model has all labels."""

    def is_encoded():
        status = session.get_status()
        return status.encoded_count + status.unreadable_count == status.photo_count

    wait_until(is_encoded)
    wait_until(lambda: not session.get_status().is_refitting)
    return session.get_status()


@contextmanager
def launch_chromium():
    """Yield a browser. Without one, the test is skipped, or fails if CI is set."""
    names = os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"
    executable = next(filter(None, map(shutil.which, filter(None, names))), None)
    if executable is None:
        stop_test = pytest.fail if os.environ.get("CI") else pytest.skip
        stop_test("there is no Chromium on PATH; install it, or set CHROMIUM to its executable")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=1000 * TIMEOUT)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable, args=["--disable-gpu", "--disable-quic"]
        )
