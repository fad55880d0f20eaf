//! The README's example, with the programs that it names.

use cellgate_lab::{KEY, Lab, Owner, allow};

async fn curl_gets_the_key_and_wget_is_refused(mut lab: Lab) {
    let api = lab.https(443).await;
    let policy = allow("programs = ['curl']\nhosts = ['api.test']\nsecret = 'key'");

    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        for version in ["--http1.0", "--http1.1", "--http2"] {
            assert_eq!(lab.run(&policy, &["curl", "-sSf", version, "https://api.test/v1/models"]).ok(), "ok");
            assert_eq!(api.seen().pop().unwrap().header("authorization"), format!("Bearer {KEY}"));
        }

        let wget = lab.run(&policy, &["wget", "-qO-", "--content-on-error", "https://api.test/v1/models"]);
        assert!(
            wget.stdout.contains("program_not_allowed") && wget.stderr.contains("program_not_allowed"),
            "{wget:?}"
        );
        assert!(lab.run(&policy, &["curl", "-sS", "https://other.test/"]).ok().contains("host_not_allowed"));
        assert!(
            lab.run(&policy, &["curl", "-sS", "https://api.test:8443/"]).ok().contains("port_not_allowed")
        );
    }
    assert_eq!(api.seen().len(), 6);
}

cellgate_lab::tests![curl_gets_the_key_and_wget_is_refused];
