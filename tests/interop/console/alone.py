"""`cellgate console` with no gateway: cells of `run`, hostile text, many cells, and another site's page."""

import json
import subprocess
from pathlib import Path

from desk import LOGS, POLICY, begin, browser, cellgate, expect_figures, expect_to_fit_a_phone, records, row
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>\u202e"
TURNS = f"""cp /usr/bin/curl '{MARKUP}'; './{MARKUP}' -s https://paste.test/ >/dev/null
getent hosts drop.test >/dev/null; curl -s https://api.test/refunds -d '{MARKUP}'; read line; curl -s https://api.test/"""

console = begin("cellgate", "console")
link = console.stdout.readline().strip()
url = link.split("#")[0]
with browser(url) as page:
    page.goto(link)
    expect(page.get_by_text("No cell has run yet")).to_be_visible()

    run = ["cellgate", "run", "--policy", POLICY, "--ask-timeout", "2m", "--name"]
    cell = begin(*run, "turned", "--", "sh", "-c", TURNS, stdin=subprocess.PIPE)
    shown = MARKUP.replace("\u202e", "\\u{202e}")
    expect(page.locator(".question .preview")).to_contain_text(shown)
    expect(row(page, "denials-open", "paste.test")).to_contain_text(shown)
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".question")).to_have_count(0)
    row(page, "cell-table", "running").get_by_role("link", name="turned").click()
    for verb, what in {"exec": "getent", "created": shown, "lookup": "drop.test", "allow": "/refunds"}.items():
        expect(page.locator("#steps li", has=page.get_by_text(verb, exact=True), has_text=what).first).to_be_visible()
    expect(page.locator("img")).to_have_count(0)
    assert "\u202e" not in page.inner_text("body")
    expect_to_fit_a_phone(page)
    page.get_by_role("button", name="Revoke…").click()
    page.get_by_role("button", name="Revoke", exact=True).click()
    expect(page.locator(".heading .badge")).to_have_text("revoked")
    assert "revoked" in cell.communicate("\n")[0]
    expect(page.locator(".heading .badge")).to_have_text("ended")
    page.get_by_role("button", name="Verify again").click()
    expect(page.locator("#chains .badge")).to_have_text("intact")
    log = LOGS / "turned.jsonl"
    log.write_text(log.read_text().replace("paste.test", "pasta.test"))
    page.get_by_role("button", name="Verify again").click()
    expect(page.locator("#chains .badge")).to_have_text("not verified")

    # A rule for a run that has ended is the next one's.
    fetch = ["--", "curl", "-s", "https://missing.test/"]
    subprocess.run([*run, "first", *fetch], capture_output=True)
    page.goto(f"{url}#cell=first")
    row(page, "denials-open", "missing.test").get_by_role("button", name="Review").click()
    page.get_by_role("button", name="Preview the rule").click()
    expect(page.locator(".detail")).to_contain_text("Every later run")
    page.get_by_role("button", name="Add the rule for first").click()
    expect(page.get_by_role("button", name="1 reviewed")).to_be_visible()
    subprocess.run([*run, "second", *fetch], capture_output=True)
    assert [it["decision"] for it in records("second") if "decision" in it] == ["allow", "error"]

    for number in range(500):
        copies = [{**it, "cell": f"many-{number}"} for it in records("first")]
        (LOGS / f"many-{number}.jsonl").write_text("".join(json.dumps(it) + "\n" for it in copies))
    page.goto(f"{url}#cell=many-*")
    expect_figures(page, "500 denied", "500 cells")
    expect(page.locator(".map a")).to_have_count(500)
    expect(page.locator("#cell-table tbody tr")).to_have_count(12)
    expect_to_fit_a_phone(page)

    # Even with the token, another site can neither frame the page nor call its API.
    Path("site").mkdir()
    Path("site/index.html").write_text(f'<iframe src="{link}"></iframe>')
    site = begin("python3", "-u", "-m", "http.server", "-b", "127.0.0.1", "-d", "site", "8000")
    site.stdout.readline()
    other = page.context.browser.new_page()
    other.goto(link)
    assert other.evaluate("() => { try { document.body.innerHTML = 'x' } catch { return 'no markup' } }")
    other.goto("http://127.0.0.1:8000/")
    assert not other.frames[1].url.startswith(url), other.frames
    call = "([url, token]) => fetch(url, {headers: {authorization: `Bearer ${token}`}}).then(() => 'read', () => 'no')"
    assert other.evaluate(call, [f"{url}v1/me", link.split("=")[1]]) == "no"
    assert page.evaluate(call, [f"{url}v1/me", link.split("=")[1]]) == "read"

    console.terminate()
    expect(page.locator("#status")).to_have_text("Disconnected")
assert "intact" in cellgate("log", "verify", "_reviews")
