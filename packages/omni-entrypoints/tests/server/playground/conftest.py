import asyncio
import threading

import pytest

from omni_entrypoints.server.http.endpoint import Reply
from testing.harness.browsing import LISTEN, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a server's page. It must ask no other origin, break no policy and run no user's markup."""
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    context, urls, faults, origins = browser.new_context(), [], [], []
    context.set_default_timeout(60_000)
    context.add_init_script(LISTEN)
    context.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
    context.on("weberror", lambda fault: faults.append(fault.error))
    context.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))

    def visit(http, script=""):
        origins.append(str(http.base_url.join("/")))
        page = context.new_page()
        page.add_init_script(script)
        page.goto(origins[-1])
        return page

    yield visit
    assert all(page.evaluate("[window.ran, document.scripts.length]") == [None, 1] for page in context.pages)
    context.close()
    # Chromium draws an audio element's buttons from data: URLs.
    assert urls and all(url.startswith((*origins, "data:image/svg")) for url in urls)
    assert not faults


@pytest.fixture
def release(monkeypatch):
    """Until it is set, the server neither ends a chat's stream nor breaks a failed one of speech."""
    event, write = threading.Event(), Reply.write

    async def held(self, data, last=False):
        if data.startswith(b"data: [DONE]"):
            await asyncio.to_thread(event.wait, 120)
        await write(self, data, last)
        if data.startswith(b"event: speech.audio.error"):
            await asyncio.to_thread(event.wait, 120)

    monkeypatch.setattr(Reply, "write", held)
    yield event
    event.set()
