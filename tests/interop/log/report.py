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

    rows = page.locator("#table tbody tr")
    hosts = page.locator("#table tbody td:nth-child(4)")
    headline = ["4 signs of attack", "19 denied", "6 allowed", "1 failed", "1 secret used", "2 of 2 logs verified"]
    expect(page.locator("#headline button")).to_have_text(headline)
    expect(rows).to_have_count(14)
    expect(rows.first).to_contain_text("foreign_credential")
    expect(page.locator("#secrets tbody td")).to_have_text(["model", "/usr/bin/node", "api.model.example", "3"])
    for lane in ("allowed", "denied", "attack"):
        expect(page.locator(f"#timeline .{lane} rect").first).to_be_visible()
    reached = page.locator("#reach path.allowed title")
    expect(reached).to_have_text(
        ["/usr/bin/git to forge.example: 1 allowed", "/usr/bin/node to api.model.example: 3 allowed"]
    )

    # By keyboard alone: filter, then open the one row that is left.
    page.keyboard.press("/")
    page.keyboard.type("PyPI python")
    expect(hosts).to_have_text(["pypi.org:443"])
    expect(page.locator("#matching")).to_have_text("1 row, 2 records")
    for _ in range(11):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert (
        page.locator("#table pre").inner_text() == '[[allow]]\nprograms = ["/usr/bin/python3"]\nhosts = ["pypi.org"]\n'
    )

    page.get_by_role("button", name="Filter by **.drop.example").press("Enter")
    expect(hosts).to_have_text(["**.drop.example:443"])
    rows.get_by_role("button").click()
    expect(page.locator("#table .detail")).to_contain_text("No rule is suggested")

    page.get_by_role("button", name="19 denied").click()
    expect(page.locator("#matching")).to_have_text("7 rows, 19 records")
    page.get_by_role("button", name="Count").click()
    expect(page.locator("#table tbody td:nth-child(2)")).to_have_text(["12", "2", "1", "1", "1", "1", "1"])
    page.locator("#cell").select_option("builder")
    expect(hosts).to_have_text(["pypi.org:443", "api.model.example:443", "api.model.example:443"])

    page.locator("#cells summary", has_text="builder").press("Enter")
    steps = page.locator("#cells details[open] tbody tr:visible .badge")
    traffic = ["start", "policy", "allow", "exec", "allow", "deny", "deny", "asked", "approved", "allow", "error"]
    expect(steps).to_have_text([*traffic, "deny", "changed", "inbound", "stop"])
    page.get_by_label("Allowed traffic").uncheck()
    expect(steps).to_have_count(12)

    light, dark = "rgb(244, 245, 247)", "rgb(15, 18, 24)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="Light / dark").click()
    expect(page.locator("body")).to_have_css("background-color", light)

    hostile = Path("hostile.html").resolve().as_uri()
    page.goto(hostile)
    page.locator("#search").fill("onerror")
    expect(page.locator("#table tbody td:nth-child(3)").first).to_have_text(MARKUP)
    expect(page.locator("#cells table")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("#headline")).to_contain_text("0 of 1 logs verified")
    expect(page.locator("#chains")).to_contain_text("line 8 does not match its signature")

    assert (requests, complaints) == ([address, hostile], []), (requests, complaints)
