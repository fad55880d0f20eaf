//! Machines that enrol themselves with one gateway, which has only its state directory.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair, RSA_PKCS1_SHA256, RsaKeyPair,
};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use cellgate_lab::{Cell, Finished, Http, KEY, Lab, allow, descendants, full, writable_memory};
use serde_json::{Value, json};

use crate::gateway::{
    API, Api, Gateway, STATE, TENANT, allow_any, finish, json, keys, order, records, shell,
};
use crate::pairing::PAIRING;

const ISSUER: &str = "https://ci.test:8443";

/// `cellgate run` on the machine `home`, up to and including `--`.
async fn run_command(lab: &Lab, home: &str, invitation: &str) -> Command {
    let url = json(lab, "status --json").await["pairing_url"].as_str().unwrap().to_owned();
    let mut run = lab.cellgate(&["run", "--gateway", &url, "--name", "job", "--"]);
    run.env("CELLGATE_HOME", lab.path(&format!("home/{home}")))
        .env("CELLGATE_INVITE", invitation)
        .env_remove("LAB_KEY");
    run
}

async fn run(lab: &Lab, home: &str, invitation: &str) -> Finished {
    let mut run = run_command(lab, home, invitation).await;
    run.arg("true");
    finish(run).await
}

async fn invite(lab: &Lab, flags: &str) -> String {
    order(lab, &format!("invite --policy ../etc/runner.toml {flags}")).await.ok().trim_end().to_owned()
}

fn set_policy(lab: &Lab, policy: &str) {
    std::fs::rename(lab.policy(policy), lab.path("etc/runner.toml")).unwrap();
}

async fn machines(lab: &Lab) -> Vec<Value> {
    json(lab, "status --json").await["machines"].as_array().unwrap().clone()
}

#[track_caller]
fn assert_refused(finished: &Finished, cause: &str) {
    assert!(finished.code != Some(0) && finished.stderr.contains(cause), "{cause}: {finished:#?}");
}

async fn an_ephemeral_machine_enrols_runs_and_is_forgotten_and_its_cell_never_sees_the_invitation(lab: Lab) {
    let (origin, _gateway) = (lab.https(443).await, Gateway::start(&lab, &PAIRING));
    set_policy(
        &lab,
        &(allow("hosts = ['api.test']\nsecret = 'key'") + "[cell]\nenv = ['CELLGATE_INVITE']\n"),
    );
    let invitation = invite(&lab, "--ephemeral --uses 2 --label team=red").await;
    // The invitation has the policy as it was.
    set_policy(&lab, &allow("hosts = ['other.test']"));

    let cell = Cell::start(run_command(&lab, "runner", &format!("\u{feff}{invitation}\r\n")).await);
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    assert_eq!(cell.fetch("GET https://other.test/").await.verdict(), "403 host_not_allowed");
    assert_eq!(keys(&origin), [KEY]);
    let secret = invitation.rsplit('_').next().unwrap();
    let holds = |pid| memchr::memmem::find(&writable_memory(pid), secret.as_bytes()).is_some();
    assert!(holds(cell.pid()) && !descendants(cell.pid()).into_iter().any(holds));
    assert_eq!(cell.variable("CELLGATE_INVITE"), None);
    let machine = machines(&lab).await.remove(0);
    assert_eq!(
        (&machine["ephemeral"], &machine["traffic"]["labels"]),
        (&json!(true), &json!({"team": "red"}))
    );

    cell.finish().ok();
    assert_eq!(machines(&lab).await, [Value::Null; 0]);
    let log = records(&lab, machine["name"].as_str().unwrap());
    assert!(
        log.iter().any(|record| record["decision"] == "allow") && log.iter().any(|it| it["event"] == "stop")
    );
    assert_eq!(shell(&lab, &format!("grep -rlF {secret} ~")).await.code, Some(1));
    assert_eq!(shell(&lab, "grep -rl 'PRIVATE KEY' ~/runner").await.stdout, "");
    assert_eq!(json(&lab, "invite list --json").await["invitations"][0]["uses_left"], 1);
}

async fn a_race_takes_no_more_than_the_uses(lab: Lab) {
    let _gateway = Gateway::start(&lab, &PAIRING);
    set_policy(&lab, "");
    let (invitation, mut runs) = (invite(&lab, "--uses 5").await, Vec::new());
    for number in 0..16 {
        runs.push(run_command(&lab, &format!("runner-{number}"), &invitation).await);
        runs.last_mut().unwrap().arg("true");
    }
    let runs = runs.into_iter().map(finish).collect::<tokio::task::JoinSet<_>>().join_all().await;

    let refused: Vec<_> = runs.iter().filter(|run| run.code != Some(0)).collect();
    refused.iter().for_each(|run| assert_refused(run, "used up"));
    assert_eq!((refused.len(), machines(&lab).await.len()), (11, 5));
}

async fn a_lasting_machine_takes_one_use_and_does_not_come_back_once_revoked(lab: Lab) {
    set_policy(&lab, "");
    let (invitation, gateway) = (invite(&lab, "--uses 9").await, Gateway::start(&lab, &PAIRING));
    run(&lab, "runner", &invitation).await.ok();
    drop(gateway);
    let _gateway = Gateway::start(&lab, &PAIRING);
    run(&lab, "runner", &invitation).await.ok();
    run(&lab, "runner", "").await.ok();
    let [machine] = &machines(&lab).await[..] else { panic!() };

    order(&lab, &format!("revoke {}", machine["name"].as_str().unwrap())).await.ok();
    assert_refused(&run(&lab, "runner", &invitation).await, "revoked");
    assert_eq!(json(&lab, "invite list --json").await["invitations"][0]["uses_left"], 8);

    let (brief, forged) = (invite(&lab, "--ttl 1").await, format!("{invitation}0"));
    assert_refused(&run(&lab, "other", &forged).await, "was refused");
    order(&lab, &format!("invite revoke {}", machine["invitation"].as_str().unwrap())).await.ok();
    tokio::time::sleep(Duration::from_secs(1)).await;
    for wrong in [&*invitation, &brief, "cgi_../pairing-key_0", "a.b.c", &"x".repeat(40_000)] {
        assert_refused(&run(&lab, "other", wrong).await, "CELLGATE_INVITE was refused");
    }
    assert_eq!(machines(&lab).await.len(), 1);
    assert!(order(&lab, "invite list").await.ok().starts_with("There is no invitation"));
}

async fn the_api_invites_under_the_ceiling_with_supplied_secrets(lab: Lab) {
    let origin = lab.https(443).await;
    set_policy(&lab, &allow_any("hosts = ['api.test']"));
    let _gateway =
        Gateway::start(&lab, &[&PAIRING[..], &["--api", API, "--ceiling", "../etc/runner.toml"]].concat());
    let (admin, approver) =
        (Api::token(&lab, "admin", "admin").await, Api::token(&lab, "alice", "approver").await);
    let terms = json!({"policy": TENANT, "secrets": {"key": "key-of-ci"}, "ttl": "10m", "ephemeral": true});
    for (caller, terms, verdict) in [
        (&approver, terms.clone(), "403 forbidden"),
        (&admin, json!({"policy": TENANT}), "400 invalid_request"),
        (
            &admin,
            json!({"policy": TENANT.replace("'supplied'", "'env:LAB_KEY'")}),
            "403 policy_not_permitted",
        ),
        (
            &admin,
            json!({"policy": "version = 1\n[[deny]]\nprograms = '~/notes'\nhosts = 'a.test'"}),
            "403 policy_not_permitted",
        ),
        (
            &admin,
            json!({"policy": "version = 1\n[[limit]]\nhosts = 'a.test'\nrequests = 1\nshared_by = 'team'"}),
            "403 policy_not_permitted",
        ),
        (&admin, json!({"policy": "version = 1", "uses": 0}), "400 invalid_request"),
    ] {
        assert_eq!(caller.verdict("POST /v1/invitations", terms).await, verdict);
    }
    let made = admin.ok("POST /v1/invitations", terms).await;
    assert_eq!(admin.ok("GET /v1/invitations", Value::Null).await["invitations"][0]["id"], made["id"]);

    let cell = Cell::start(run_command(&lab, "runner", made["invitation"].as_str().unwrap()).await);
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    assert_eq!(keys(&origin), ["key-of-ci"]);
    assert_eq!(shell(&lab, "grep -rl key-of-ci ~").await.code, Some(1));
}

async fn an_invitation_in_format_1_still_enrols(lab: Lab) {
    let sample = include_str!("../../gateway/tests/samples/invitation-1/0123456789ab.json");
    lab.write(&format!("{STATE}/invitations/0123456789ab.json"), sample);
    let _gateway = Gateway::start(&lab, &PAIRING);
    run(&lab, "runner", "cgi_0123456789ab_sample").await.ok();
    assert_eq!(machines(&lab).await[0]["traffic"]["labels"], json!({"team": "red"}));
}

struct Issuer {
    rsa: RsaKeyPair,
    ec: EcdsaKeyPair,
}

fn encoded(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

impl Issuer {
    fn new() -> Arc<Self> {
        let ec = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        Arc::new(Self { rsa: RsaKeyPair::generate(KeySize::Rsa2048).unwrap(), ec })
    }

    fn document(&self, path: &str) -> Value {
        // The DER of a 2048-bit key has nine bytes before its modulus.
        let (n, (x, y)) =
            (&self.rsa.public_key().as_ref()[9..265], self.ec.public_key().as_ref()[1..].split_at(32));
        match path {
            "/.well-known/openid-configuration" => {
                json!({"issuer": ISSUER, "jwks_uri": format!("{ISSUER}/keys")})
            }
            _ => json!({"keys": [
                {"kty": "RSA", "kid": "RS256", "n": encoded(n), "e": "AQAB"},
                {"kty": "EC", "kid": "ES256", "crv": "P-256", "x": encoded(x), "y": encoded(y)},
            ]}),
        }
    }

    fn token(&self, algorithm: &str, changes: Value) -> String {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let mut claims = json!({"iss": ISSUER, "aud": ["other", "cellgate"], "exp": now + 300, "nbf": now,
            "sub": "repo:acme/app:ref:main", "protected": true});
        claims.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap_or_default());
        let signed = [json!({"alg": algorithm, "kid": algorithm}), claims]
            .map(|part| encoded(part.to_string()))
            .join(".");
        let mut signature = vec![0; 256];
        match algorithm {
            "RS256" => self
                .rsa
                .sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)
                .unwrap(),
            "ES256" => {
                signature = self.ec.sign(&SystemRandom::new(), signed.as_bytes()).unwrap().as_ref().to_vec()
            }
            _ => signature.clear(),
        }
        format!("{signed}.{}", encoded(signature))
    }
}

async fn an_oidc_token_stands_in_by_issuer_audience_and_claims(lab: Lab) {
    let (issuer, forger, _gateway) = (Issuer::new(), Issuer::new(), Gateway::start(&lab, &PAIRING));
    let published = Arc::clone(&issuer);
    let server = lab
        .https_with(8443, &Http::BOTH, move |request| {
            std::future::ready(http::Response::new(full(
                published.document(request.uri().path()).to_string(),
            )))
        })
        .await;
    set_policy(&lab, "");
    let trust = format!("--issuer {ISSUER} --audience cellgate");
    for open_to_all in
        ["", "--claim sub=*", "--claim sub=repo:*", "--claim repository=acme*", "--claim ref=refs/heads/main"]
    {
        assert_refused(
            &order(&lab, &format!("invite --preset pypi {trust} {open_to_all}")).await,
            "every user",
        );
    }
    invite(&lab, &format!("{trust} --claim sub=repo:acme/app:* --claim protected=true")).await;

    run(&lab, "runner", &issuer.token("ES256", Value::Null)).await.ok();
    let cell = Cell::start(run_command(&lab, "runner", &issuer.token("RS256", Value::Null)).await);
    assert_eq!(
        machines(&lab).await[0]["traffic"]["labels"],
        json!({"oidc.subject": "repo:acme/app:ref:main"})
    );
    cell.finish().ok();
    assert_eq!(server.lines(), ["GET /.well-known/openid-configuration", "GET /keys"]);

    for (token, cause) in [
        (issuer.token("RS256", json!({"sub": "repo:acme/apple:ref:main"})), "`sub`"),
        (issuer.token("RS256", json!({"protected": false})), "`protected`"),
        (issuer.token("RS256", json!({"aud": "other"})), "`aud`"),
        (issuer.token("RS256", json!({"exp": 1_000_000_000})), "expired"),
        (issuer.token("RS256", json!({"exp": null})), "expired"),
        (issuer.token("RS256", json!({"nbf": 9_000_000_000_u64})), "not valid yet"),
        (issuer.token("RS256", json!({"iss": "https://uninvited.test"})), "not signed"),
        (issuer.token("none", Value::Null), "not signed"),
        (forger.token("RS256", Value::Null), "not signed"),
        (forger.token("ES256", Value::Null), "not signed"),
    ] {
        assert_refused(&run(&lab, "runner", &token).await, cause);
    }
    assert!(machines(&lab).await.is_empty() && !lab.names_asked().contains(&"uninvited.test".to_owned()));
}

cellgate_lab::tests![
    an_ephemeral_machine_enrols_runs_and_is_forgotten_and_its_cell_never_sees_the_invitation,
    a_race_takes_no_more_than_the_uses,
    a_lasting_machine_takes_one_use_and_does_not_come_back_once_revoked,
    the_api_invites_under_the_ceiling_with_supplied_secrets,
    an_invitation_in_format_1_still_enrols,
    an_oidc_token_stands_in_by_issuer_audience_and_claims,
];
