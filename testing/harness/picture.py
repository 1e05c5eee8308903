"""Takes the manual's picture of the playground: a call and a typed question to the default cascade.

python -m testing.harness.picture [FLAGS of omni serve]

It shows real times, so run it on an idle machine.
"""

import re
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from testing.harness.browsing import MICROPHONE, button, chromium, say, send
from testing.harness.serving import launched
from testing.media.utterances import utterance

PICTURE = Path(__file__).parents[2] / "docs/guide/playground.png"
SPOKEN = ["What is the capital of Italy?", "What is the name of its river?"]
TYPED = "Name one thing to see there."


def converse(page):
    status = page.get_by_role("status")
    button(page, "Call").click()
    for number, question in enumerate(SPOKEN):
        expect(status).to_have_text("Listening")
        say(page, utterance(question))
        expect(page.locator(".assistant").nth(number)).to_contain_text("First audio after")
    expect(status).to_have_text("Listening")
    button(page, "Hang up").click()
    send(page, TYPED, "/completions")
    expect(page.locator("#timeline")).to_be_visible()
    expect(page.locator(".clock").last).to_have_text(re.compile(r"^0:(?!00)"))


def main():
    expect.set_options(timeout=120_000)
    with (
        tempfile.TemporaryDirectory() as folder,
        launched(Path(folder), *sys.argv[1:]) as server,
        chromium() as browser,
    ):
        page = browser.new_page(viewport={"width": 1160, "height": 860}, device_scale_factor=1.5)
        page.add_init_script(MICROPHONE)
        page.goto(server.wait_ready().url)
        converse(page)
        page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
