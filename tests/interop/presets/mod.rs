//! Each preset's own clients, with their default hosts, against stand-ins: what they ordinarily do passes, and
//! what the preset calls closed is closed. The agents and their makers' SDKs are in `agents`.

mod forges;
mod gemini;
mod github;
pub(crate) mod registries;
pub(crate) mod web;

use std::path::PathBuf;
use std::process::Command;

use cellgate_lab::{Finished, KEY, Lab, Test};

pub(crate) fn tests() -> Vec<Test> {
    [forges::tests, gemini::tests, github::tests, registries::tests]
        .into_iter()
        .flat_map(|tests| tests())
        .collect()
}

/// `cellgate run` under the preset as shipped, but for letting its hosts resolve to the lab's loopback.
pub(crate) fn under(lab: &Lab, preset: &str) -> Command {
    let text = Finished::of(&mut lab.cellgate(&["policy", "presets", preset])).ok();
    lab.run_command(
        &text.replace("version = 1\n", "").replace("[[allow]]\n", "[[allow]]\naddresses = ['127.0.0.0/8']\n"),
    )
}

fn sh(lab: &Lab, preset: &str, script: &str) -> Finished {
    Finished::of(
        under(lab, preset).env("GITHUB_TOKEN", KEY).env("GEMINI_API_KEY", KEY).args(["sh", "-ec", script]),
    )
}

/// The script fails, and the last that the log has refused is a request with this method.
#[track_caller]
fn assert_closed(lab: &Lab, preset: &str, script: &str, method: &str) {
    let earlier = lab.log().len();
    let run = sh(lab, preset, script);
    let refused = lab.log().split_off(earlier).into_iter().rfind(|record| record["decision"] == "deny");
    assert!(
        run.code != Some(0) && refused.as_ref().is_some_and(|it| it["method"] == method),
        "{run:?} {refused:?}"
    );
}

/// The Python that has Google's and Hugging Face's libraries.
fn python() -> PathBuf {
    PathBuf::from(std::env::var("CELLGATE_TOOLS").unwrap()).join("models/bin/python3")
}
