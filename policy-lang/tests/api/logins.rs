//! Rules whose secret is the login of a protocol other than HTTP.

use cellgate_policy_lang::{Action, Decision, Inspection, LoginProtocol, Origin};

use crate::support::{assert_decides, caller, errors, rules, text_of};

fn origin(port: u16) -> Origin {
    Origin { host: "db.example.com".parse().unwrap(), port }
}

fn login(inject: &str, rest: &str) -> String {
    format!(r#"allow programs = "*", hosts = "db.example.com", secret = "key", inject = {inject} {rest}"#)
}

#[test]
fn a_login_takes_its_protocols_port_and_is_never_relayed_as_it_is() {
    for protocol in LoginProtocol::ALL {
        let policy = rules(&[login(&format!(r#"{{ {protocol} = "app" }}"#), "")]);
        let (caller, usual) = (caller(&policy, "client"), origin(protocol.usual_port()));

        assert_eq!(policy.inspection(&caller, &usual).unwrap(), Inspection::Login(protocol));
        assert!(matches!(policy.decide(&caller, &usual, Action::Connect), Decision::NeedsRequests));
        assert!(policy.inspection(&caller, &origin(443)).is_err());
    }
}

#[test]
fn a_login_never_goes_in_a_request() {
    let policy = rules(&[login(r#"{ postgres = "app" }"#, ", ports = [80, 443], plaintext = true")]);

    assert_decides(
        &policy,
        &[
            ("curl GET https://db.example.com/", "request_not_allowed"),
            ("curl GET http://db.example.com/", "request_not_allowed"),
        ],
    );
}

#[test]
fn what_cannot_be_a_login_is_an_error() {
    let bearer = r#"allow programs = "*", hosts = "db.example.com", ports = 5432, secret = "other""#;
    for (written, cause) in [
        (vec![login(r#"{ postgres = "" }"#, "")], "not a user's name"),
        (vec![login(r#"{ redis = "" }"#, "")], r#"{ redis = "default" }"#),
        (vec![login(r#"{ mysql = "$DB_USER" }"#, "")], "nothing is filled in"),
        (vec![login(r#"{ postgres = "app", mysql = "app" }"#, "")], "exactly one place"),
        (vec![login(r#"{ postgres = "app", header = "x" }"#, "")], "exactly one place"),
        (vec![login(r#"{ ssh = "git" }"#, r#", paths = "/a""#)], "no methods or paths"),
        (vec![login(r#"{ postgres = "app" }"#, ""), bearer.to_owned()], "different secrets"),
    ] {
        let errors = errors(&text_of(&written));
        assert!(errors.contains(cause), "{errors}");
    }
}
