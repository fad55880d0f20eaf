"""A browser. For each line of a link and a text, it prints the time when the page had that text, less spaces."""

import json
import shutil
import sys
import time

from playwright.sync_api import sync_playwright  # type: ignore[import-not-found, unused-ignore]

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    for line in sys.stdin:
        (link, text), deadline = json.loads(line), time.time() + 120
        if link:
            page.goto("about:blank")
            page.goto(link)
        # The page's content policy refuses wait_for_function.
        while not page.evaluate("text => document.body.textContent.replaceAll(' ', '').includes(text)", text):
            assert time.time() < deadline, f"the page never had {text}"
            time.sleep(0.01)
        print(time.time(), flush=True)
