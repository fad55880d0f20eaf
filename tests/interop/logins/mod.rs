//! Logins that cellgate makes to real servers, for their own clients and a Python driver, from each kind of cell.

mod kubernetes;
mod mysql;
mod places;
mod postgres;
mod redis;

use cellgate_lab::{Finished, Lab, Test, allow};

pub(crate) fn tests() -> Vec<Test> {
    [postgres::tests(), mysql::tests(), redis::tests(), kubernetes::tests()].into_iter().flatten().collect()
}

/// The lab's key is the password of `app` at db.test.
fn policy(protocol: &str, rest: &str) -> String {
    allow(&format!("programs = ['*']\nhosts = ['db.test']\nsecret = 'db'\n{rest}"))
        + &format!("[secret.db]\nfrom = 'env:LAB_KEY'\ninject = {{ {protocol} = 'app' }}\n")
}

/// The same for a server on the owner's loopback, whose URL is in `.env`.
fn policy_for_dotenv(lab: &Lab, protocol: &str, port: u16, url: &str) -> String {
    lab.write("work/.env", format!("DATABASE_URL={url}\n"));
    format!(
        "[[allow]]\nprograms = ['*']\nhosts = ['host.cellgate.internal']\nsecret = 'db'\nplaintext = true\n\
         [secret.db]\nfrom = 'dotenv:.env#DATABASE_URL'\ninject = {{ {protocol} = 'app' }}\n[cell]\nforward = [{port}]\n"
    )
}

/// The lab's key, as a URL has it.
const KEY_IN_URL: &str = "sk-lab-7f3a9c1e5b8d2046%2Freal%2Bkey";

/// The command that runs a function of `drivers.py`.
fn driver(lab: &Lab, function: &str) -> String {
    lab.write("work/drivers.py", include_str!("drivers.py"));
    format!("{}/drivers/bin/python3 drivers.py {function}", std::env::var("CELLGATE_TOOLS").unwrap())
}

#[track_caller]
fn outside(lab: &Lab, script: &str) -> String {
    Finished::of(lab.command("sh").args(["-ec", script])).ok()
}

/// Puts a certificate for these names at `~/server.crt`, and its key beside it.
fn certify(lab: &Lab, names: &[&str]) {
    let (certificate, key) = lab.certificate(names);
    outside(lab, &format!("cp {certificate:?} ~/server.crt; install -m 600 {key:?} ~/server.key"));
}

#[track_caller]
fn assert_says(printed: &str, expected: &str) {
    assert!(printed.contains(expected), "expected {expected:?} in:\n{printed}");
}
