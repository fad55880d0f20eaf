//! `deploy/compose`. Compose itself reads the file, and the lab runs each service's command with its settings.

use cellgate_lab::{Finished, KEY, Lab, Owner};
use serde_json::Value;

use super::{Daemon, copy_deploy, prepare, sh};

const TOKEN: &str = "0123456789abcdef0123456789abcdef";

async fn the_agent_sets_itself_up_and_has_its_key_added(mut lab: Lab) {
    lab.owner = Owner::Root;
    prepare(&lab);
    copy_deploy(&lab);
    let api = lab.https(443).await;
    let script = format!(
        "cd deploy/compose; export OPENAI_API_KEY=$LAB_KEY CELL_TOKEN={TOKEN}; mkdir /run/secrets
        echo $OPENAI_API_KEY > /run/secrets/openai; echo $CELL_TOKEN > /run/secrets/cell-token
        echo \"addresses = ['127.0.0.0/8']\" >> agent.toml
        sed -i \"s|/etc/cellgate|$PWD|\" compose.yaml; docker-compose config --format json"
    );
    let file: Value = serde_json::from_str(&sh(&lab, &script).ok()).unwrap();
    let words = |list: &Value| {
        list.as_array().unwrap().iter().map(|it| it.as_str().unwrap().replace("$$", "$")).collect::<Vec<_>>()
    };
    let (gateway, agent) = (&file["services"]["gateway"], &file["services"]["agent"]);
    assert!(
        file["networks"]["cell"]["internal"] == true
            && agent["networks"].as_object().unwrap().keys().eq(["cell"])
    );

    let (mut serve, check) = (lab.cellgate(&[]), words(&gateway["healthcheck"]["test"]));
    serve.args(words(&gateway["command"])).env("SSL_CERT_FILE", lab.path("etc/lab-ca.pem"));
    let is_healthy = || Finished::of(lab.command(&check[1]).args(&check[2..])).code == Some(0);
    let _gateway = Daemon::start(&lab, "serve", &mut serve, is_healthy);

    // As an ordinary user, who has no /etc to install anything in.
    lab.owner = Owner::Nobody;
    let line = [words(&agent["entrypoint"]), words(&agent["command"])].concat();
    let variables =
        agent["environment"].as_object().unwrap().iter().map(|(name, it)| (name, it.as_str().unwrap()));
    assert_eq!(Finished::of(lab.command(&line[0]).args(&line[1..]).envs(variables)).ok(), "ok");
    assert_eq!(api.seen()[0].header("authorization"), format!("Bearer {KEY}"));
}

cellgate_lab::tests![the_agent_sets_itself_up_and_has_its_key_added];
