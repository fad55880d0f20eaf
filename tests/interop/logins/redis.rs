use cellgate_lab::{KEY, Lab, Server};

use super::places::in_each;
use super::{KEY_IN_URL, assert_says, certify, driver, outside, policy, policy_for_dotenv};

/// With TLS on 6379, and without on 6380. The key `kept` of database 2 has the password of `app` and `default`.
async fn start(lab: &Lab) -> Server {
    certify(lab, &["db.test"]);
    let start = "cd; exec redis-server --port 6380 --tls-port 6379 --tls-cert-file server.crt --tls-key-file server.key \
        --tls-auth-clients no --save '' --requirepass $LAB_KEY --user app on \">$LAB_KEY\" '~*' '&*' +@all >log";
    let server = lab.serve(lab.command("sh").args(["-c", start]), 6379).await;
    assert_eq!(outside(lab, "REDISCLI_AUTH=$LAB_KEY redis-cli -p 6380 -n 2 set kept $LAB_KEY"), "OK\n");
    server
}

async fn redis_cli_and_redis_py_from_each_kind_of_cell(lab: Lab) {
    let (_server, mask) = (start(&lab).await, "*".repeat(KEY.len()));
    assert_says(&outside(&lab, "redis-cli -p 6380 get kept"), "NOAUTH");

    in_each(&lab, &policy("redis", "databases = ['2']"), async |place| {
        let run = |words: &str| place.sh(&format!("redis-cli --no-auth-warning -h db.test {words}"));
        for way in ["", "-a cellgate-placeholder-db", "-3 --user app --pass cellgate-placeholder-db", "--tls --cacert $CA"] {
            assert_eq!(run(&format!("{way} -n 2 acl whoami")), "app\n");
        }
        assert_eq!(run("-n 2 config get requirepass"), format!("requirepass\n{mask}\n"));
        assert_says(&run("-a guess -n 2 set intruder 1"), "WRONGPASS cellgate refused this (foreign_credential)");
        assert_says(&run("--user admin --pass cellgate-placeholder-db ping"), "another user than `app`");
        assert_says(&run("-a cellgate-placeholder-db -n 2 auth cellgate-placeholder-db"), "A second AUTH");
        assert_says(&run("-n 2 reset"), "RESET would change");
        assert_says(&run("set intruder 1"), "NOPERM cellgate refused this (request_not_allowed)");
        assert_says(&run("-h other.test ping"), "(host_not_allowed)");
        assert_says(&place.sh("printf 'GET / HTTP/1.1\\r\\n' | redis-cli -h db.test -n 2 --pipe"), "an HTTP request");
        let piped = "printf 'SET a \"b c\"\\r\\nSELECT 3\\r\\nSET intruder 1\\r\\n' | redis-cli -h db.test -n 2 --pipe";
        assert_says(&place.sh(piped), "`database 3`");

        assert_eq!(
            place.search_memory_during(&lab, &driver(&lab, "redis"), KEY).await,
            format!("pipelined 2000 3000000\nheard {mask}\n").repeat(2) + "from-the-server\n"
        );
    })
    .await;

    let left =
        "export REDISCLI_AUTH=$LAB_KEY; for n in 0 2 3; do redis-cli -p 6380 -n $n mget a intruder; done";
    assert_eq!(outside(&lab, left), "\n\nb c\n\n\n\n");
}

async fn a_server_with_only_a_password_and_its_url_in_dotenv(lab: Lab) {
    let _server = start(&lab).await;
    let local = policy_for_dotenv(&lab, "redis", 6380, &format!("redis://:{KEY_IN_URL}@localhost:6380/1"));
    let local = local.replace("'app'", "'default'").replace("plaintext", "ports = [6380]\nplaintext");

    let printed = lab.run(&local, &["sh", "-c", &driver(&lab, "from_dotenv")]).ok();
    assert_eq!(printed, "redis://:cellgate-placeholder-db@localhost:6380/1\ndefault\n");
    let benchmark = "redis-benchmark -p 6380 -n 2000 -c 4 -P 8 -t ping,lpush,lrange_100 --csv | wc -l";
    assert_eq!(lab.run(&local, &["sh", "-c", benchmark]).ok(), "6\n");
    let wrong = policy("redis", "").replace("LAB_KEY", "HOME");
    assert_says(
        &lab.run(&wrong, &["redis-cli", "-h", "db.test", "ping"]).stdout,
        "WRONGPASS invalid username",
    );
}

cellgate_lab::tests![
    redis_cli_and_redis_py_from_each_kind_of_cell,
    a_server_with_only_a_password_and_its_url_in_dotenv
];
