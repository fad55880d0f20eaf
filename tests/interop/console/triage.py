"""Held requests and groups of denials, as a reader, an approver and an admin."""

from desk import URL, Cell, Gateway, browser, cellgate, expect_figures, expect_to_fit_a_phone, records, row, tab_to
from playwright.sync_api import expect

gateway = Gateway()
tokens = {role: cellgate("token", "create", role, "--role", role) for role in ("reader", "approver", "admin")}
one, two = Cell("one", "team=a"), Cell("two", "team=b")
with browser(URL) as page:

    def sign_in(role: str) -> None:
        page.goto(f"{URL}#token={tokens[role]}")
        expect(page.locator("header")).to_contain_text(f"token:{role}, {role}")
        assert "cgt_" not in page.url

    one.fetch("https://tracker.test/", "https://pypi.test/")
    first = one.begin("https://api.test/refunds?first", "-d", "amount=48000")
    sign_in("reader")
    question = page.locator(".question")
    expect(question.locator(".preview")).to_contain_text("amount=48000")
    expect(question).to_contain_text("POST /refunds")
    row(page, "denials-open", "pypi.test").get_by_role("button", name="Details").click()
    expect(page.locator(".detail")).to_contain_text("Your token can only read")
    expect(page.locator(".question button, .detail button")).to_have_count(0)
    row(page, "denials-open", "pypi.test").get_by_role("button").click()

    sign_in("approver")
    expect_to_fit_a_phone(page)
    tab_to(page, question.get_by_role("button", name="Approve"))
    page.keyboard.press("Enter")
    assert first.communicate()[0] == "amount=48000"
    second = one.begin("https://api.test/refunds?second", "-d", "amount=1")
    question.filter(has_text="second").get_by_role("button", name="Refuse").click()
    expect(page.locator("#said")).to_contain_text("Refused")
    assert "amount=1" not in second.communicate()[0]
    answers = [(it["answer"], it["approver"]) for it in records("one") if "approver" in it]
    assert answers == [("approved_once", "token:approver"), ("rejected_once", "token:approver")], answers

    # A note that is half typed outlasts an update.
    tab_to(page, row(page, "denials-open", "tracker.test").get_by_role("button", name="Review"))
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_label("Note"))
    expect(page.get_by_role("button", name="Preview the rule")).to_have_count(0)
    page.keyboard.type("Known ")
    one.fetch(*["https://pypi.test/"] * 3)
    expect(row(page, "denials-open", "pypi.test").locator(".number")).to_have_text("4")
    page.keyboard.type("telemetry")
    page.keyboard.press("Tab")
    page.keyboard.type("Kim\n")
    expect(page.locator("#said")).to_contain_text("Marked as reviewed")
    expect(row(page, "denials-open", "tracker.test")).to_have_count(0)

    sign_in("admin")
    row(page, "denials-open", "pypi.test").get_by_role("button", name="Review").click()
    page.get_by_role("button", name="Preview the rule").click()
    expect(page.locator(".diff")).to_contain_text("pypi.test")
    expect(page.locator(".replay")).to_contain_text("Now allowed")
    expect_to_fit_a_phone(page)
    assert "host_not_allowed" in one.fetch("https://pypi.test/")
    # The lab's names lead to its loopback, which no rule from here opens.
    page.get_by_role("button", name="Add the rule for one").click()
    expect(page.locator("#said")).to_contain_text("private to this machine")

    one.fetch("https://missing.test/")
    row(page, "denials-open", "pypi.test").get_by_role("button", name="Review").click()
    row(page, "denials-open", "missing.test").get_by_role("button", name="Review").click()
    page.get_by_role("button", name="Preview the rule").click()
    page.get_by_role("button", name="Add the rule for one").click()
    expect(page.locator("#said")).to_contain_text("The rule is added for one")

    gateway.stop()
    gateway = Gateway()
    assert "upstream_unreachable" in one.fetch("https://missing.test/")
    one.fetch("https://tracker.test/")
    page.reload()
    page.get_by_role("button", name="2 reviewed").click()
    expect(row(page, "denials-reviewed", "tracker.test").locator(".number")).to_have_text("2")
    row(page, "denials-reviewed", "tracker.test").get_by_role("button").click()
    expect(page.locator(".detail")).to_contain_text("by Kim (token:approver)")
    expect(page.locator(".detail .note")).to_have_text("Known telemetry")

    two.fetch("https://tracker.test/")
    expect(row(page, "denials-open", "tracker.test")).to_contain_text("back")
    expect(page.locator(".detail")).to_contain_text("another cell has done the same")
    expect_figures(page, "2 cells")

assert [(it["answer"], it["approver"]) for it in records("_reviews")] == [
    ("reviewed", "token:approver"),
    ("allowed", "token:admin"),
]
assert "intact" in cellgate("log", "verify", "_reviews")
