use std::fs;

use cellgate_lab::{KEY, Lab, Server};

use super::places::in_each;
use super::{KEY_IN_URL, assert_says, certify, driver, outside, policy, policy_for_dotenv};

/// `app` logs in by SCRAM, but to the databases `md5` and `password` as their names say. `app.kept` has its password.
async fn start(lab: &Lab, names: &[&str]) -> Server {
    let programs = fs::read_dir("/usr/lib/postgresql").unwrap().next().unwrap().unwrap().path().join("bin");
    certify(lab, names);
    let set_up = r#"cp -p ~/server.* ~/db; cat >~/db/pg_hba.conf <<END
host all owner 127.0.0.1/32 trust
host md5 all 127.0.0.1/32 md5
host password all 127.0.0.1/32 password
host all all 127.0.0.1/32 scram-sha-256
END"#;
    outside(lab, &format!("{programs:?}/initdb -N -E UTF8 -U owner ~/db; {set_up}"));
    let start =
        format!("exec {programs:?}/postgres -D ~/db -k '' -h 127.0.0.1 -l -F -c log_connections=on 2>~/log");
    let server = lab.serve(lab.command("sh").args(["-c", &start]), 5432).await;
    outside(
        lab,
        r#"until pg_isready -qh 127.0.0.1 -U owner; do sleep 0.1; done
psql -qh 127.0.0.1 -U owner -v ON_ERROR_STOP=1 postgres <<END
create user app password '$LAB_KEY'; set password_encryption = md5; create user old password '$LAB_KEY';
create database app owner app; create database md5; create database password;
\c app
create table kept as select '$LAB_KEY' as value; grant select on kept to app;
END"#,
    );
    server
}

async fn psql_and_psycopg_from_each_kind_of_cell(lab: Lab) {
    let _server = start(&lab, &["db.test"]).await;
    let mask = "*".repeat(KEY.len());
    assert_says(&outside(&lab, "psql -wh 127.0.0.1 -U app 2>&1 || true"), "no password supplied");

    in_each(&lab, &policy("postgres", "databases = ['app']"), async |place| {
        let who = "select current_user, ssl, value from pg_stat_ssl, kept where pid = pg_backend_pid()";
        for mode in ["disable", "require"] {
            let printed = place.sh(&format!("PGSSLMODE={mode} psql -wAth db.test -U app -c '{who}'"));
            assert_eq!(printed, format!("app|t|{mask}\n"));
        }
        assert_says(&place.sh("psql -h db.test -U owner app"), "FATAL:  cellgate refused this (foreign_credential)");
        assert_says(&place.sh("psql -h db.test -U app postgres"), "(request_not_allowed)");
        assert_says(&place.sh("psql 'host=db.test user=app replication=true'"), "`database replication`");
        assert_says(&place.sh("psql -h other.test -U app"), "(host_not_allowed)");
        let interrupted = "psql -h db.test -U app -c 'select pg_sleep(30)' &
            until psql -h db.test -U app -c 'select wait_event from pg_stat_activity' | grep -q PgSleep; do sleep 0.1; done
            kill -INT $!; wait $!";
        assert_says(&place.sh(interrupted), "canceling statement due to user request");

        assert_eq!(
            place.search_memory_during(&lab, &driver(&lab, "postgres"), KEY).await,
            format!(
                "copied 20000\npipelined 20100\ncanceling statement due to user request\nheard {mask}\nfrom-the-server\n"
            )
        );
    })
    .await;

    let heard = fs::read_to_string(lab.path("home/log")).unwrap();
    assert!(
        !heard.contains("user=app database=postgres") && heard.contains("user=app database=app"),
        "{heard}"
    );
    let log = lab.log();
    let allowed = log.iter().find(|record| record["decision"] == "allow").unwrap();
    assert!(allowed["secret"] == "db" && allowed["action"] == "database app", "{allowed}");
    assert!(log.iter().any(|record| record["scrubbed"] == 1 && record["broken"].is_null()));
}

async fn each_way_to_ask_for_a_password_and_a_url_in_dotenv(lab: Lab) {
    let _server = start(&lab, &["db.test", "localhost"]).await;
    let query = |policy: &str, login: &str| {
        let run = lab.run(policy, &["sh", "-c", &format!("psql -wAtc 'select current_user' {login}")]);
        run.stdout + &run.stderr
    };
    let (secure, plain) = (policy("postgres", ""), policy("postgres", "plaintext = true"));
    assert_says(&query(&secure, "-h db.test -U app password"), "app\n");
    assert_says(&query(&plain, "-h db.test -U app password"), "asks for the password in the clear");
    assert_says(&query(&plain.replace("'app'", "'old'"), "-h db.test -U old md5"), "old\n");
    assert_says(&query(&secure, "-h db.test -U app absent"), r#"FATAL:  database "absent" does not exist"#);
    assert_says(
        &query(&secure.replace("LAB_KEY", "HOME"), "-h db.test -U app"),
        "password authentication failed",
    );
    assert_says(&query(&(secure.clone() + "foreign = 'replace'\n"), "-h db.test -U owner app"), "app\n");
    assert_says(
        &query(&secure.replace("db.test", "impostor.test"), "-h impostor.test -U app"),
        "(upstream_untrusted)",
    );

    let url =
        |password| format!("postgresql://app:{password}@localhost/app?sslmode=require&channel_binding=");
    let local = policy_for_dotenv(&lab, "postgres", 5432, &(url(KEY_IN_URL) + "require"));
    for policy in [local.replace("plaintext = true", ""), local] {
        let printed = lab.run(&policy, &["sh", "-c", &driver(&lab, "from_dotenv")]).ok();
        assert_eq!(printed, url("cellgate-placeholder-db") + "prefer\napp\n");
    }
}

cellgate_lab::tests![
    psql_and_psycopg_from_each_kind_of_cell,
    each_way_to_ask_for_a_password_and_a_url_in_dotenv
];
