//! `[[on]]`.

use cellgate_policy_lang::{Diff, JSON_SCHEMA, Policy, Reaction, Sign};

use crate::support::errors;

const BOTH: &str = "[[on]]\nsigns = ['foreign_credential']\ndo = ['notify', 'revoke']\n";
const EVERY: &str = "[[on]]\nsigns = '*'\ndo = 'notify'\n";

fn parsed(text: &str) -> Policy {
    Policy::parse("p.toml".as_ref(), text).unwrap()
}

#[test]
fn tables_add_up() {
    let policy = parsed(&format!("{BOTH}{EVERY}"));
    for sign in Sign::ALL {
        assert!(policy.reacts(sign, Reaction::Notify));
        assert_eq!(policy.reacts(sign, Reaction::Revoke), sign == Sign::ForeignCredential);
        assert_eq!(serde_json::json!(sign), sign.as_str());
        assert!(JSON_SCHEMA.contains(&format!("\"{sign}\"")));
    }
}

#[test]
fn a_mistake_is_named_with_its_fix() {
    for (keys, fix) in [
        ("signs = 'foreign_credentials'\ndo = 'notify'", "did you mean `foreign_credential`?"),
        ("signs = 'revoked'\ndo = 'notify'", "the signs are user_not_allowed,"),
        ("signs = []\ndo = 'notify'", "this list is empty"),
        ("signs = '*'\ndo = 'kill'", "write one of \"notify\", \"revoke\""),
        ("signs = '*'", "`do` is missing"),
    ] {
        let found = errors(&format!("[[on]]\n{keys}"));
        assert!(found.contains(fix), "{found}");
    }
}

#[test]
fn dropping_a_reaction_widens() {
    let (with, without) = (parsed(BOTH), parsed(&BOTH.replace(", 'revoke'", "")));
    let dropped = Diff::between(&with, &without);
    assert_eq!(dropped.to_string(), "Signs of attack:\n  + foreign_credential no longer leads to `revoke`\n");
    assert!(dropped.may_widen() && !Diff::between(&without, &with).may_widen());
}

#[test]
fn a_ceiling_gives_its_reactions_to_every_tenant() {
    let tenant = Policy::of_tenant(EVERY).unwrap().under_ceiling(Some(&parsed(BOTH))).unwrap();
    assert!(tenant.reacts(Sign::ForeignCredential, Reaction::Revoke));
    assert!(tenant.reacts(Sign::LargeUpload, Reaction::Notify));
}
