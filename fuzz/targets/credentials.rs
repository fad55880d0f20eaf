//! Credential slots, AWS signatures and `aws-chunked` bodies. Where a secret is added, the request is the cell's.

#![no_main]

use cellgate_fuzz::{OWNER, RUNTIME, SLOTS};
use cellgate_policy_lang::{Action, Caller, Decision, Origin, Request};
use http_body_util::{BodyExt, Full};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (policy, injector) = &*OWNER;
    for ((host, _), secret) in SLOTS.iter().zip(policy.secrets()) {
        let text = String::from_utf8_lossy(input).replace("PLACEHOLDER", secret.placeholder());
        let Some(request) = cellgate_fuzz::request(format!("PUT /{text}").as_bytes()) else { return };
        let (mut head, body) = request.into_parts();
        head.headers.insert("host", host.parse().unwrap());
        let origin = Origin { host: host.parse().unwrap(), port: 443 };
        let line = Request { method: "PUT", path: head.uri.path(), encrypted: true };
        let Decision::Allow(permit) = policy.decide(&Caller::Unknown, &origin, Action::Request(line)) else { continue };
        if injector.vault().screen(permit.terms(), &head).is_err() {
            continue;
        }
        RUNTIME.block_on(async {
            let request = http::Request::from_parts(head, Full::new(body));
            match injector.inject(permit.terms(), request, async |_| Some(())).await {
                Ok(sent) => {
                    assert_eq!(sent.headers()["host"], *host);
                    drop(sent.into_body().collect().await);
                }
                Err(error) => assert!(text.contains("7f3a") || !error.to_string().contains("7f3a9c1e")),
            }
        });
    }
});
