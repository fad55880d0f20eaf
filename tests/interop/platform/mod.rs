//! The API as a platform uses it: through the Python client's wheel, and as its OpenAPI document describes it.

use std::path::Path;
use std::process::Command;

use cellgate_lab::{Finished, Lab, allow};

fn sh(lab: &Lab, script: &str) -> String {
    let tools = Path::new(&std::env::var("CELLGATE_TOOLS").unwrap()).join("platform/bin");
    Finished::of(lab.command("sh").args(["-ec", &format!("PATH={tools:?}:$PATH\n{script}")])).ok()
}

/// Copies these tests and the client to `work`, since the lab's user may be unable to read the checkout.
fn furnish(lab: &Lab) {
    let folders =
        ["python", "tests/interop/platform"].map(|it| Path::new(env!("CARGO_MANIFEST_DIR")).join(it));
    Finished::of(Command::new("cp").arg("-r").args(folders).arg(lab.path("work"))).ok();
    lab.policy(&allow("programs = ['*']\nhosts = ['api.test']\nports = [8443]"));
}

fn with_the_wheel(lab: &Lab, script: &str) -> String {
    furnish(lab);
    let (chain, key) = lab.certificate(&["api.test", "gateway.test"]);
    let install = "python -m build --wheel --no-isolation python >&2
        python -m pip install -q --no-index --target installed python/dist/*.whl >&2; test -e installed/cellgate/py.typed";
    let roots = lab.path("etc/lab-ca.pem");
    sh(lab, &format!("{install}\nPYTHONPATH=installed python platform/{script} {chain:?} {key:?} {roots:?}"))
}

async fn two_hundred_jobs_of_twenty_tenants_cross_an_upgrade_and_a_crash(lab: Lab) {
    assert_eq!(with_the_wheel(&lab, "jobs.py"), "200 jobs, 20 tenants, 800 requests\n");
}

async fn the_client_does_the_rest_and_reports_each_failure(lab: Lab) {
    assert_eq!(with_the_wheel(&lab, "calls.py"), "done\n");
}

async fn schemathesis_finds_nothing(lab: Lab) {
    furnish(&lab);
    let token = sh(&lab, "cellgate token create fuzzer --role admin");
    let _gateway = lab.serve(&mut lab.cellgate(&["serve", "--api", "127.0.0.1:7070"]), 7070).await;
    let run = "schemathesis --config-file platform/schemathesis.toml run http://127.0.0.1:7070/openapi.json";
    sh(&lab, &format!("{run} --header 'Authorization: Bearer {}'", token.trim()));
    // Its token worked to the end, and it got as far as making cells.
    sh(&lab, "cellgate token list | grep -q '^fuzzer '; ls ~/.local/state/cellgate/logs/*.jsonl");
}

cellgate_lab::tests![
    two_hundred_jobs_of_twenty_tenants_cross_an_upgrade_and_a_crash,
    the_client_does_the_rest_and_reports_each_failure,
    schemathesis_finds_nothing,
];
