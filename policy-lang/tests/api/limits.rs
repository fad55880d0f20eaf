//! `[[limit]]` as its author sees it. The counting is tested end to end.

use cellgate_policy_lang::{Diff, Policy};

use crate::support::{errors, parse};

fn text(keys: &str) -> String {
    format!(
        "version = 1\nallow = [{{ programs = '*', hosts = '*.a.test' }}]\nlimit = [{{ hosts = 'x.a.test', {keys} }}]"
    )
}

fn limited(keys: &str) -> Policy {
    parse(&text(keys))
}

#[test]
fn a_rate_is_read_as_people_write_it() {
    for rate in ["60/min", "60 / Minute", "60/m", "60/60s"] {
        assert_eq!(limited(&format!("rate = '{rate}'")).limits()[0].to_string(), "60 requests in 1m");
    }
}

#[test]
fn a_limit_that_could_not_work_names_its_fix() {
    for (keys, fix) in [
        ("name = 'empty'", r#"add rate = "60/min""#),
        ("rate = '0/s'", r#"write "10/s""#),
        ("rate = '1/s', per = '1d'", "a rate has its own period"),
        ("tokens = '2M'", "2_000_000"),
        ("requests = 1, per = '0s'", "leave `per` out"),
        ("requests = 1, children = true", "add `programs`"),
    ] {
        assert!(errors(&text(keys)).contains(fix), "{keys}: {}", errors(&text(keys)));
    }
}

#[test]
fn whatever_would_let_more_through_widens() {
    let old = "name = 'a', rate = '10/s', tokens = 100, per = '1d'";
    for (from, to, widens) in [
        ("100", "50", false),
        ("10/s", "10/min", false),
        ("1d", "7d", false),
        ("100", "101", true),
        ("10/s", "600/min", true),
        ("1d", "1h", true),
        ("'a'", "'b'", true),
        ("'a'", "'a', methods = 'POST'", true),
        ("'a'", "'a', shared_by = 'team'", true),
    ] {
        let diff = Diff::between(&limited(old), &limited(&old.replace(from, to)));
        assert_eq!(diff.may_widen(), widens, "{to}: {diff}");
    }
}

#[test]
fn a_count_hangs_on_neither_the_amount_nor_the_place() {
    let id = |text: &str| parse(text).limits()[0].id.clone();
    assert_eq!(id(&text("requests = 1")), id(&format!("# Moved.\n{}", text("requests = 2"))));
    assert_ne!(id(&text("requests = 1")), id(&text("requests = 1, methods = 'POST'")));
}
