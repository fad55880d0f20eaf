use cellgate_lab::{KEY, Lab, Server};

use super::places::in_each;
use super::{KEY_IN_URL, assert_says, certify, driver, outside, policy, policy_for_dotenv};

const OPTIONS: &str = "--no-defaults --datadir=$HOME/db --tmpdir=$HOME --innodb-flush-log-at-trx-commit=0";
const SERVING: &str = "--socket=$HOME/socket --pid-file=$HOME/pid --bind-address=127.0.0.1 --skip-name-resolve \
    --ssl-cert=$HOME/server.crt --ssl-key=$HOME/server.key --local-infile --max-allowed-packet=64M";
const AS_ROOT: &str = "--no-defaults -S ~/socket -u root";

/// `app.kept` has the password of `app`.
async fn start(lab: &Lab, install: &str, server: &str, client: &str) -> Server {
    certify(lab, &["db.test"]);
    outside(lab, &format!("{install} 2>&1"));
    let server =
        lab.serve(lab.command("sh").args(["-c", &format!("exec {server} {SERVING} 2>~/log")]), 3306).await;
    let set_up = "create database app; create database other; create user app identified by '$LAB_KEY';
        grant all on app.* to app; grant all on other.* to app; create table app.kept as select '$LAB_KEY' as value";
    outside(
        lab,
        &format!("until {client} {AS_ROOT} -e ''; do sleep 0.1; done; {client} {AS_ROOT} -e \"{set_up}\""),
    );
    server
}

async fn from_each_kind_of_cell(lab: &Lab, client: &str, over_tls: &str) {
    let mask = "*".repeat(KEY.len());
    assert_says(
        &outside(lab, &format!("{client} --no-defaults -h 127.0.0.1 -u app 2>&1 || true")),
        "Access denied",
    );

    in_each(lab, &policy("mysql", "databases = ['app']"), async |place| {
        let run = |words: &str| place.sh(&format!("{client} --no-defaults -BNh db.test {words} </dev/null"));
        let prepared = "prepare s from 'select current_user(), value from kept'; execute s";
        for way in ["", "-pcellgate-placeholder-db --compress", over_tls] {
            assert_says(&run(&format!("-u app {way} app -e \"{prepared}\"")), &format!("app@%\t{mask}\n"));
        }
        assert_says(&run("-u app app -e \"show status like 'Ssl_version'\""), "TLSv1.3");
        assert_says(&run("-u root app"), "ERROR 1045 (28000): cellgate refused this (foreign_credential)");
        assert_says(&run("-u app -pguess app"), "The client gives a password of its own");
        assert_says(&run("-u app other"), "(request_not_allowed)");
        assert_says(&run("-u app -h other.test"), "(host_not_allowed)");

        let printed = place.search_memory_during(lab, &driver(lab, "mysql"), KEY).await;
        assert_says(&printed, &format!("loaded 5000\nread 17000000 {mask}\ncancelled True\n(1045, "));
        assert_says(&printed, "`database other`");
        assert_says(&printed, "COM_CHANGE_USER would change this connection's login");
    })
    .await;
}

fn with_a_url_in_dotenv(lab: &Lab) {
    let policy = policy_for_dotenv(lab, "mysql", 3306, &format!("mysql://app:{KEY_IN_URL}@127.0.0.1/app"));
    let printed = lab.run(&policy, &["sh", "-c", &driver(lab, "from_dotenv")]).ok();
    assert_eq!(printed, "mysql://app:cellgate-placeholder-db@127.0.0.1/app\napp\n");
}

/// MySQL's client and MariaDB's each log in to the other's server too.
fn with_the_other_client(lab: &Lab, client: &str) {
    let script = format!(
        "{client} --no-defaults -BNh db.test -u app -pcellgate-placeholder-db -e 'select current_user()'"
    );
    assert_eq!(
        lab.run(
            &(policy("mysql", "") + "[[limit]]\nhosts = 'db.test'\nrequests = 1\n"),
            &["sh", "-c", &script]
        )
        .ok(),
        "app@%\n"
    );
}

async fn mysql_with_its_client_and_pymysql(lab: Lab) {
    let server =
        format!("mysqld {OPTIONS} --mysqlx=0 --skip-log-bin --performance-schema=0 --innodb-doublewrite=0");
    let _server = start(&lab, &format!("{server} --initialize-insecure"), &server, "mysql").await;

    from_each_kind_of_cell(&lab, "mysql", "--ssl-mode=VERIFY_IDENTITY --ssl-ca=$CA").await;
    with_the_other_client(&lab, "mariadb");
    // With its cache empty, the server wants the password itself, under its RSA key.
    outside(&lab, &format!("mysql {AS_ROOT} -e 'flush privileges'"));
    with_a_url_in_dotenv(&lab);
    outside(
        &lab,
        &format!("mysql {AS_ROOT} -e \"alter user app identified with sha256_password by '$LAB_KEY'\""),
    );
    with_a_url_in_dotenv(&lab);
    with_the_other_client(&lab, "mariadb");
}

async fn mariadb_with_its_client_and_pymysql(lab: Lab) {
    let install =
        format!("mariadb-install-db {OPTIONS} --auth-root-authentication-method=normal --skip-test-db");
    let _server = start(&lab, &install, &format!("mariadbd {OPTIONS}"), "mariadb").await;

    from_each_kind_of_cell(&lab, "mariadb", "--ssl-verify-server-cert --ssl-ca=$CA").await;
    with_the_other_client(&lab, "mysql");
    with_a_url_in_dotenv(&lab);
}

cellgate_lab::tests![mysql_with_its_client_and_pymysql, mariadb_with_its_client_and_pymysql];
