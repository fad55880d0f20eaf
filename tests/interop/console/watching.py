"""A gateway's page, from signing in to revoking a cell. The report must count as it does."""

from pathlib import Path

from desk import FOREIGN, URL, Cell, Gateway, browser, cellgate, expect_figures, expect_to_fit_a_phone, records, row
from playwright.sync_api import Page, expect


def numbers(page: Page) -> list[object]:
    tables = ["#scope", "#signs-open td.number", "#denials-open td.number", "#cell-table td.number", "#host-table td"]
    return [page.locator(selector).all_inner_texts() for selector in tables]


gateway = Gateway()
with browser(URL) as page:
    page.goto(URL)
    page.get_by_label("Token").fill("cgt_guess_00")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not this gateway's")
    page.get_by_label("Token").fill(cellgate("token", "create", "sam", "--role", "admin"))
    page.keyboard.press("Enter")
    expect(page.get_by_text("No cell has run yet")).to_be_visible()

    # All of this arrives with no reload.
    web, data = Cell("web-1", "team=web"), Cell("data-1", "team=data")
    web.fetch("https://api.test/a", "https://api.test/b", "https://pypi.test/")
    expect_figures(page, "0 signs of attack", "1 denied", "2 allowed", "2 cells")
    data.fetch("https://api.test/c", "https://pypi.test/", "https://paste.test/")
    data.fetch(*FOREIGN, "https://api.test/files")
    expect_figures(page, "1 sign of attack", "4 denied", "3 allowed")
    expect(page).to_have_title("(1) cellgate console")
    expect(page.locator("section").first).to_contain_text("foreign credential")
    expect(row(page, "limit-table", "web-1")).to_contain_text("2 of 1,000 requests")
    expect_to_fit_a_phone(page)

    page.keyboard.press("/")
    page.keyboard.type("web-*\n")
    expect_figures(page, "0 signs of attack", "1 denied", "2 allowed", "1 cell")
    expect(page.locator("#limit-table tbody tr")).to_have_count(1)
    assert page.url == f"{URL}#cell=web-*"
    page.reload()
    expect(page.locator("#filter-cell")).to_have_value("web-*")
    page.get_by_role("button", name="Clear").click()
    row(page, "denials-open", "paste.test").get_by_role("link", name="paste.test:443").click()
    expect_figures(page, "1 denied", "0 allowed")
    page.go_back()
    expect_figures(page, "4 denied")
    page.locator("#timeline .attack rect").click()
    expect(page.locator("#filter-until")).not_to_be_empty()
    expect_figures(page, "1 sign of attack")

    cellgate("log", "report", "--out", "report.html")
    report = page.context.browser.new_page()
    for filters, figures in {
        "host=p*.test": ["3 denied", "0 allowed"],
        "label=team%3Ddata": ["1 sign of attack", "3 denied", "1 allowed"],
        "cell=web-1&program=unknown": ["0 signs of attack", "1 denied", "2 allowed"],
        "reason=foreign_credential": ["1 sign of attack", "1 denied"],
        "since=1h": ["4 denied", "3 allowed"],
    }.items():
        for one, address in ((page, URL), (report, Path("report.html").resolve().as_uri())):
            one.goto(f"{address}#{filters}")
            expect_figures(one, *figures)
        assert numbers(page) == numbers(report), (filters, numbers(page), numbers(report))
    expect_figures(report, "2 of 2 logs intact so far")
    expect(report.locator("#headline .allowed", has_text="logs")).to_be_visible()
    for filters, text in {
        "until=2020-01-01": "No record passes these filters",
        "reason=spite": "write a reason or a sign",
        "program=curl": "No record passes these filters",
    }.items():
        page.goto(f"{URL}#{filters}")
        expect(page.get_by_text(text)).to_be_visible()

    page.goto(f"{URL}#")
    row(page, "signs-open", "foreign").get_by_role("link", name="data-1").click()
    steps = page.locator("#steps li .badge")
    expect(steps).to_have_text(["start", "policy", "allow", "deny", "deny", "deny"])
    expect(page.locator("#steps li.attack")).to_contain_text("GET api.test:443/files")
    expect(page.locator("#chains .badge")).to_have_text("intact so far")
    expect(page.locator("#policy")).to_contain_text("secret `key` is added for you")
    expect_to_fit_a_phone(page)
    page.get_by_role("button", name="Revoke…").click()
    page.get_by_role("button", name="Revoke", exact=True).click()
    expect(page.locator(".heading .badge")).to_have_text("revoked")
    expect(steps.last).to_have_text("revoked")
    assert "revoked" in data.fetch("https://api.test/after")
    assert [it["approver"] for it in records("data-1") if "approver" in it] == ["token:sam"]

    gateway.stop()
    expect(page.locator("#status")).to_have_text("Disconnected")
    expect(page.get_by_role("alert")).to_contain_text("start it again")
    gateway = Gateway()
    expect(page.locator("#status")).to_have_text("Live")
    page.get_by_role("link", name="All cells").click()
    web.fetch("https://api.test/d")
    expect_figures(page, "4 allowed")

    light, dark = "rgb(244, 245, 247)", "rgb(15, 18, 24)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="Light / dark").click()
    expect(page.locator("body")).to_have_css("background-color", light)

    cellgate("token", "revoke", "sam")
    expect(page.get_by_text("This page needs a token")).to_be_visible()
    expect(page.locator("#headline")).to_have_count(0)
