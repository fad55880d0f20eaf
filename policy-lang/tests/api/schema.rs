//! The JSON Schema is written by hand, so this holds it to the keys that the loader takes.

use std::collections::BTreeSet;

use cellgate_policy_lang::JSON_SCHEMA;
use serde_json::Value;

use crate::support::errors;

/// Each table of the schema, and the header of such a table in a policy.
const TABLES: [(&str, &str); 20] = [
    ("on", "[[on]]"),
    ("git", "[[allow]]\n[allow.git]"),
    ("graphql", "[[allow]]\n[allow.graphql]"),
    ("mcp", "[[allow]]\n[allow.mcp]"),
    ("limit", "[[limit]]"),
    ("allow", "[[allow]]"),
    ("cell", "[cell]"),
    ("deny", "[[deny]]"),
    ("file", "[secret.a.file]"),
    ("github_app", "[secret.a.github_app]"),
    ("google", "[secret.a.google]"),
    ("log", "[log]"),
    ("oauth2", "[secret.a.oauth2]"),
    ("placeholder", "[secret.a.placeholder]"),
    ("secret", "[secret.a]"),
    ("sign_in", "[secret.a.sign_in]"),
    ("sigv4", "[secret.a.sigv4]"),
    ("slot", "[secret.a.inject]"),
    ("test", "[[test]]"),
    ("upstream", "[upstream]"),
];

#[test]
fn the_schema_lists_exactly_the_keys_that_the_loader_takes() {
    let schema: Value = serde_json::from_str(JSON_SCHEMA).unwrap();
    let definitions = schema["definitions"].as_object().unwrap();
    assert_eq!(definitions.values().filter(|one| one["type"] == "object").count(), TABLES.len());

    for (table, header) in
        TABLES.map(|(name, header)| (&definitions[name], header)).into_iter().chain([(&schema, "")])
    {
        let rendered = errors(&format!("{header}\nzzzzzzzzzzzz = 1"));
        let keys = rendered.lines().find_map(|line| line.split_once("the keys here are ")).unwrap().1;
        let listed: BTreeSet<_> =
            table["properties"].as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(listed, keys.split(", ").collect(), "{header}");
    }
}
