import os
import subprocess
from html.parser import HTMLParser

import pytest

from tests.project import VOWELS
from tests.servers import needed

MARKUP = "<b id=bold>hi</b><script>document.title='ran'</script> {{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += [data.strip()] if data.strip() else []


@pytest.mark.charts
def test_in_a_browser_the_verdict_comes_first_and_markup_stays_text(project):
    command = [needed("chromium"), "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--dump-dom"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command += [f"--user-data-dir={project.folder / 'browser'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    prompts = project.write("markup.jsonl", [{"prompt": MARKUP}])
    report = project.set(data__prompts=prompts, evaluate__judge=VOWELS, promote={}).run()["report"]
    page = Page(subprocess.run([*command, f"file://{report}"], capture_output=True, text=True, timeout=120).stdout)

    assert MARKUP in page.texts
    assert not [tag for tag, attributes in page.elements if tag in ("script", "link") or attributes.get("id") == "bold"]
    assert all(attributes["src"].startswith("data:") for tag, attributes in page.elements if tag == "img")
    order = [
        "Version 1 was not promoted",
        "Judge against KL",
        "Training curves",
        "The reward",
        "Samples before and after",
    ]
    assert [text for text in page.texts if text in order] == order
