"""What the console's tests share: a gateway, its cells, and a browser that notes whatever goes wrong."""

import atexit
import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Locator, Page, expect, sync_playwright

URL = "http://127.0.0.1:7070/"
POLICY = "../etc/policy.toml"
LOGS = Path.home() / ".local/state/cellgate/logs"
FOREIGN = ("-H", "Authorization: Bearer sk-of-the-attacker-0123456789")

expect.set_options(timeout=15_000)


def cellgate(*arguments: str) -> str:
    return subprocess.check_output(["cellgate", *arguments], text=True).strip()


def begin(*command: str, **pipes: int) -> subprocess.Popen[str]:
    """It ends with the script."""
    process = subprocess.Popen(command, text=True, **{"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, **pipes})
    atexit.register(process.kill)
    return process


def records(log: str) -> list[dict[str, object]]:
    return [json.loads(line) for line in (LOGS / f"{log}.jsonl").read_text().splitlines()]


class Gateway:
    def __init__(self) -> None:
        command = ["cellgate", "serve", "--api", "127.0.0.1:7070", "--ask-timeout", "2m", "--grace", "0"]
        self.process = begin(*command, stderr=subprocess.PIPE)
        assert "cellgate: serving\n" in self.process.stderr

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


class Cell:
    """One that is attached by a proxy port."""

    def __init__(self, name: str, label: str) -> None:
        said = cellgate("attach", name, "--policy", POLICY, "--listen", "127.0.0.1:0", "--label", label)
        Path(f"{name}.pem").write_text(cellgate("ca", name))
        self.curl = ["curl", "-s", "--cacert", f"{name}.pem", "--proxy", re.findall(r"listen ([\d.:]+)", said)[0]]

    def begin(self, *arguments: str) -> subprocess.Popen[str]:
        return begin(*self.curl, *arguments)

    def fetch(self, *arguments: str) -> str:
        return self.begin(*arguments).communicate()[0]


@contextmanager
def browser(*origins: str) -> Iterator[Page]:
    """Afterwards, it checks that no script failed, no content policy was broken, and nothing else was loaded."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(color_scheme="light")
        faults: list[str] = []
        page.on("request", lambda it: it.url.startswith((*origins, "file:")) or faults.append(it.url))
        page.on("console", lambda it: "Failed to load resource" in it.text or faults.append(it.text))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(str(fault)))
        yield page
        assert not faults, faults


def expect_figures(page: Page, *figures: str) -> None:
    for figure in figures:
        expect(page.locator("#headline").get_by_role("button", name=figure, exact=True)).to_be_visible()


def row(page: Page, table: str, text: str) -> Locator:
    return page.locator(f"#{table} > tbody > tr:not(.detail)", has_text=text)


def tab_to(page: Page, target: Locator) -> None:
    """By the keyboard alone."""
    expect(target).to_be_enabled()
    for _ in range(80):
        if target.evaluate("node => node === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"no Tab leads to {target}")


def expect_to_fit_a_phone(page: Page) -> None:
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": 1280, "height": 720})
    # The page learns of its new size with the next frame, and then holds back any button that has moved.
    page.evaluate("new Promise(requestAnimationFrame)")
