//! A cell chooses names and paths. None may act on a terminal, a spreadsheet or a browser.

use serde_json::json;

use crate::Desk;

const ESCAPES: &str = "a\u{1b}]0;title\u{7}\u{9b}2J\r\nforged line\u{202e}\u{7f}";
const TEXT_FIELDS: [&str; 11] =
    ["cell", "program", "script", "host", "method", "path", "rule", "secret", "detail", "file", "change"];

fn with_text_everywhere(text: &str) -> Desk {
    let desk = Desk::new();
    let kinds = [
        json!({ "event": "request" }),
        json!({ "event": "request", "decision": "allow", "reason": null }),
        json!({ "event": "exec", "decision": null, "reason": null, "arguments": [text] }),
        json!({ "event": "file", "decision": null, "reason": null }),
    ];
    desk.make(kinds.map(|mut record| {
        TEXT_FIELDS.iter().for_each(|field| record[field] = text.into());
        record
    }));
    desk
}

#[test]
fn no_output_holds_a_control_character() {
    let desk = with_text_everywhere(ESCAPES);
    desk.output("report made.jsonl --out page.html");
    let commands =
        ["show", "show --json", "summary", "summary --json", "export --format csv", "export --format ocsf"];
    let outputs = commands.map(|command| desk.output(&format!("{command} made.jsonl")));

    for output in outputs.iter().chain([&desk.read("page.html")]) {
        assert!(output.contains("forged line"), "{output}");
        for line in output.lines() {
            assert!(!line.contains(|one: char| one.is_control() || one == '\u{202e}'), "{line:?}");
            assert!(!line.starts_with("forged"), "{line:?}");
        }
    }
    assert_eq!(desk.json("show --json made.jsonl")[0]["host"], ESCAPES);
}

#[test]
fn no_field_is_a_formula_however_the_row_is_split() {
    for formula in ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a;=1", "\"=1", "a\",=1"] {
        let csv = with_text_everywhere(formula).output("export --format csv made.jsonl");

        let mut is_quoted = false;
        let by_comma = csv.split(|one| {
            is_quoted ^= one == '"';
            !is_quoted && matches!(one, ',' | '\n')
        });
        let fields: Vec<_> = by_comma.collect();
        assert_eq!(fields.len(), 5 * csv.lines().next().unwrap().split(',').count() + 1, "{csv}");
        for field in fields.into_iter().chain(csv.split(';')) {
            assert!(!field.trim_start_matches(['"', ' ']).starts_with(['=', '+', '-', '@', '\t']), "{field}");
        }
    }
}

#[test]
fn no_markup_reaches_the_page() {
    let desk = with_text_everywhere("</script><img src=x onerror=alert(1)><!--");
    desk.output("report made.jsonl --out page.html");

    let page = desk.read("page.html");
    assert!(page.contains("onerror") && !page.contains("<img") && !page.contains("<!--"));
    assert_eq!(page.matches("</script>").count(), 2);
}
