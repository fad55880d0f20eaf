//! Any text is loaded, and then is the same policy each time, or is refused with a message.

#![no_main]

use cellgate_policy_lang::{Diff, Policy};

libfuzzer_sys::fuzz_target!(|text: &str| {
    // An include would read whichever of this machine's files it named.
    let text = text.replace("include", "");
    let load = || Policy::parse("/absent/policy.toml".as_ref(), &text);
    match load() {
        Ok(policy) => assert!(!Diff::between(&policy, &load().unwrap()).may_widen()),
        Err(mistakes) => assert!(!mistakes.to_string().contains('\x1b')),
    }
});
