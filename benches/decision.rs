//! The nanoseconds that one decision takes, with few rules and with many. `benches/run` builds and runs it.

#![forbid(unsafe_code)]

use std::error::Error;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_policy_lang::{Action, Caller, Decision, Origin, Policy, Program, Request};

const BATCH: u32 = 100;
const MEASURED_FOR: Duration = Duration::from_millis(200);

/// Takes the number of rules, and `hosts` or `paths` for what tells them apart.
fn main() -> Result<(), Box<dyn Error>> {
    let [count, kind] = [1, 2].map(|place| std::env::args().nth(place).unwrap_or_default());
    let count: u32 = count.parse()?;
    let host = |number: u32| format!("api{}.example.com", if kind == "hosts" { number } else { 0 });
    let rule = |number: u32| {
        format!("[[allow]]\nprograms = 'curl'\nhosts = '{}'\npaths = '/v1/{number}/**'\n", host(number))
    };
    let policy = Policy::parse("bench.toml".as_ref(), &(0..count).map(rule).collect::<String>())?;
    let caller =
        Caller::Known(Arc::new(Program { matched: policy.selectors().to_vec(), ..Program::default() }));
    let (origin, path) =
        (Origin { host: host(count / 2).parse()?, port: 443 }, format!("/v1/{}/models", count / 2));

    let (start, mut decisions) = (Instant::now(), 0);
    while start.elapsed() < MEASURED_FOR {
        for _ in 0..BATCH {
            let request = Request { method: "GET", path: black_box(&path), encrypted: true };
            let Decision::Allow(permit) = policy.decide(&caller, &origin, Action::Request(request)) else {
                return Err("the request was not allowed".into());
            };
            black_box(permit);
        }
        decisions += BATCH;
    }
    println!("{}", (start.elapsed() / decisions).as_nanos());
    Ok(())
}
