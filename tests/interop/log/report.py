"""Opens the report on the sample logs and on a hostile one, and uses it as a reviewer would."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

MARKUP = sys.argv[1]

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(color_scheme="light")
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda complaint: complaints.append(str(complaint)))
    address = Path("report.html").resolve().as_uri()
    page.goto(address)
    tiles = page.locator("#headline button")
    hosts = page.locator("#denials-open tbody td:nth-child(4)")

    headline = ["4 signs of attack", "19 denied", "6 allowed", "1 failed", "1 secret used", "2 of 2 logs verified"]
    expect(tiles).to_have_text(headline)
    expect(page.locator("#scope")).to_contain_text("47 records of 2 cells")
    signs = ["foreign credential", "scrubbed echo", "private address", "odd names"]
    expect(page.locator("#signs .badge")).to_have_text(signs)
    expect(page.locator("#secrets tbody td")).to_have_text(["model", "/usr/bin/node", "api.model.example", "3"])
    for lane in ("allowed", "denied", "attack"):
        expect(page.locator(f"#timeline .{lane} rect").first).to_be_visible()
    reached = page.locator("#reach path.allowed title")
    expect(reached).to_have_text(
        ["/usr/bin/git to forge.example: 1 allowed", "/usr/bin/node to api.model.example: 3 allowed"]
    )
    page.locator("#denials").get_by_role("button", name="Count").click()
    expect(page.locator("#denials tbody td:nth-child(2)")).to_have_text(["2", "1", "1", "1", "1", "1"])

    page.keyboard.press("/")
    page.keyboard.type("Builder\n")
    expect(tiles).to_have_text(
        ["0 signs of attack", "4 denied", "3 allowed", "1 failed", "1 secret used", "1 of 1 logs verified"]
    )
    page.get_by_role("link", name="Filter by /usr/bin/python3").press("Enter")
    expect(hosts).to_have_text(["pypi.org:443"])
    page.get_by_role("button", name="Details").press("Enter")
    rule = '[[allow]]\nprograms = ["/usr/bin/python3"]\nhosts = ["pypi.org"]\nports = [443]'
    assert page.locator("pre.rule").inner_text() == rule

    page.goto(f"{address}#host=**.drop.example")
    page.get_by_role("button", name="Details").click()
    expect(page.locator(".detail")).to_contain_text("None is offered")
    page.goto(f"{address}#since=2026-03-02+09:00:12&until=2026-03-02T09:00:15Z")
    expect(tiles.nth(1)).to_have_text("3 denied")

    page.goto(f"{address}#story=builder")
    steps = page.locator("#steps li .badge")
    traffic = ["start", "policy", "allow", "exec", "allow", "deny", "deny", "asked", "approved", "allow", "error"]
    expect(steps).to_have_text([*traffic, "deny", "changed", "inbound", "stop"])
    page.get_by_label("Allowed traffic").uncheck()
    expect(steps).to_have_count(12)

    light, dark = "rgb(244, 245, 247)", "rgb(15, 18, 24)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)

    hostile = Path("hostile.html").resolve().as_uri()
    page.goto(hostile)
    expect(page.locator("#denials tbody td:nth-child(3)").first).to_have_text(MARKUP)
    expect(page.locator("#headline")).to_contain_text("0 of 1 logs verified")
    expect(page.locator("#chains")).to_contain_text("line 8 does not match its signature")
    page.locator("#cells").get_by_role("link", name="builder").click()
    expect(page.locator("#steps")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)

    assert (requests, complaints) == ([address, hostile], []), (requests, complaints)
