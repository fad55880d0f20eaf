//! The console in Chromium, against real gateways and cells; the alert rules and the dashboard under promtool.

use cellgate_lab::{Finished, Lab, allow};

use crate::log::python;

const ASKS: &str =
    "[[ask]]\nname = 'refunds'\nprograms = ['*']\nhosts = ['api.test']\npaths = ['/refunds']\n";
const LIMIT: &str = "[[limit]]\nname = 'calls'\nhosts = ['api.test']\nrequests = 1000\n";

/// Gives the requests that reached the origin.
async fn play(lab: &Lab, script: &str) -> Vec<String> {
    let origin = lab.https(443).await;
    lab.policy(&(allow("programs = ['*']\nhosts = ['api.test']\nsecret = 'key'") + ASKS + LIMIT));
    std::fs::rename(lab.path("work/policy.toml"), lab.path("etc/policy.toml")).unwrap();
    lab.write("work/desk.py", include_str!("desk.py"));
    Finished::of(python(lab, script).env("TMPDIR", lab.path("home"))).ok();
    origin.lines()
}

async fn a_team_watches_a_gateway_filters_it_and_revokes_a_cell(lab: Lab) {
    let seen = play(&lab, include_str!("watching.py")).await;
    assert!(!seen.iter().any(|line| line.contains("/after") || line.contains("/files")), "{seen:?}");
}

async fn questions_are_answered_and_denials_reviewed_or_allowed_by_role(lab: Lab) {
    assert_eq!(play(&lab, include_str!("triage.py")).await, ["POST /refunds?first"]);
}

async fn it_works_without_a_gateway_and_is_closed_to_other_sites(lab: Lab) {
    assert_eq!(play(&lab, include_str!("alone.py")).await.len(), 1);
}

async fn the_alert_rules_and_the_dashboard_use_the_metrics_that_there_are(lab: Lab) {
    let files = [
        ("alerts.yaml", include_str!("../../../deploy/prometheus/alerts.yaml")),
        ("alerts.test.yaml", include_str!("../../../deploy/prometheus/alerts.test.yaml")),
        ("dashboard.json", include_str!("../../../deploy/prometheus/dashboard.json")),
    ];
    files.iter().for_each(|(name, text)| drop(lab.write(&format!("work/{name}"), text)));
    let _gateway = lab.serve(&mut lab.cellgate(&["serve", "--metrics", "127.0.0.1:9464"]), 9464).await;
    Finished::of(python(&lab, include_str!("prometheus.py")).env("TMPDIR", lab.path("home"))).ok();
}

cellgate_lab::tests![
    a_team_watches_a_gateway_filters_it_and_revokes_a_cell,
    questions_are_answered_and_denials_reviewed_or_allowed_by_role,
    it_works_without_a_gateway_and_is_closed_to_other_sites,
    the_alert_rules_and_the_dashboard_use_the_metrics_that_there_are,
];
