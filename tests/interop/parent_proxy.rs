//! A company network, where only Squid can resolve outside names, and wants a password.

use std::fs;

use cellgate_lab::{Finished, KEY, Lab, Server, allow};

const PASSWORD: &str = "squid-password-6c1f";

/// The lab's DNS does not know `missing.test`. Squid's own hosts file does.
async fn squid(lab: &Lab) -> Server {
    let (users, hosts) = (lab.path("home/users"), lab.write("home/hosts", "127.0.0.1 missing.test\n"));
    Finished::of(lab.command("htpasswd").arg("-bcm").arg(&users).args(["agent", PASSWORD])).ok();
    let config = format!(
        "http_port 127.0.0.1:3128\nhosts_file {}\npid_filename none\ncache_log /dev/null\naccess_log stdio:{}\n\
         visible_hostname parent\npinger_enable off\nnetdb_filename none\nbuffered_logs off\nmax_filedescriptors 1024\n\
         auth_param basic program /usr/lib/squid/basic_ncsa_auth {}\nacl known proxy_auth REQUIRED\nacl tls port 443\n\
         http_access deny CONNECT !tls\nhttp_access allow known\nhttp_access deny all\n",
        hosts.display(),
        lab.path("home/access.log").display(),
        users.display(),
    );
    let name =
        format!("lab{}", lab.path("").file_name().unwrap().to_str().unwrap().trim_start_matches("lab-"));
    lab.serve(
        lab.command("/usr/sbin/squid")
            .args(["-N", "-n", &name, "-f"])
            .arg(lab.write("etc/squid.conf", config)),
        3128,
    )
    .await
}

fn curl(lab: &Lab, rule: &str, password: &str, url: &str) -> String {
    let upstream = "[secret.parent]\nfrom = 'env:PARENT'\n\
                    [upstream]\nproxy = 'http://127.0.0.1:3128'\nproxy_secret = 'parent'\ndirect = ['*.corp.test']\n";
    let policy = allow(&format!(
        "programs = ['curl']\nhosts = ['missing.test', 'wiki.corp.test']\nports = [80, 81, 443]\n{rule}"
    ));
    Finished::of(
        lab.run_command(&(policy + upstream))
            .env("PARENT", format!("agent:{password}"))
            .args(["curl", "-sS", url]),
    )
    .ok()
}

async fn outside_hosts_go_through_it_by_name_and_listed_ones_go_direct(lab: Lab) {
    let (secure, plain) = (lab.https(443).await, lab.http(80).await);
    let _squid = squid(&lab).await;

    for (rule, url) in [
        ("inspect = false", "https://missing.test/passed"),
        ("secret = 'key'", "https://missing.test/keyed"),
        ("", "http://missing.test/plain"),
        ("", "https://wiki.corp.test/direct"),
    ] {
        assert_eq!(curl(&lab, rule, PASSWORD, url), "ok", "{url}");
    }

    assert_eq!(
        (secure.lines(), plain.lines()),
        (
            ["GET /passed", "GET /keyed", "GET /direct"].map(String::from).into(),
            vec!["GET /plain".to_owned()]
        )
    );
    assert_eq!(secure.seen()[1].header("authorization"), format!("Bearer {KEY}"));
    assert!(
        [secure.seen(), plain.seen()]
            .concat()
            .iter()
            .all(|seen| seen.header("proxy-authorization").is_empty())
    );
    assert!(lab.names_asked().iter().all(|name| name != "missing.test"), "{:?}", lab.names_asked());
    let through_squid = fs::read_to_string(lab.path("home/access.log")).unwrap();
    assert!(
        through_squid.contains("http://missing.test/plain") && !through_squid.contains("corp"),
        "{through_squid}"
    );
}

async fn a_wrong_password_is_named_and_the_right_one_never_reaches_the_cell(lab: Lab) {
    let secure = lab.https(443).await;
    let _squid = squid(&lab).await;

    for url in ["https://missing.test/", "http://missing.test/"] {
        let refusal = curl(&lab, "", "wrong-password", url);
        assert!(refusal.contains("upstream_unreachable") && refusal.contains("proxy_secret"), "{refusal}");
    }
    assert_eq!(secure.connections(), 0);

    let error_page = curl(&lab, "", PASSWORD, "http://missing.test:81/");
    let encoded =
        Finished::of(lab.command("sh").args(["-c", &format!("printf agent:{PASSWORD} | base64")])).ok();
    assert!(
        error_page.contains("squid") && !error_page.contains(encoded.get(8..24).unwrap()),
        "{error_page}"
    );
}

async fn this_machines_own_public_address_needs_addresses(mut lab: Lab) {
    lab.owner = cellgate_lab::Owner::Root;
    let mut add = lab.command("sh");
    add.args(["-ec", "ip address add 11.0.0.1/32 dev lo; ip address add 2600::1/128 dev lo"]);
    Finished::of(&mut add).ok();
    lab.owner = cellgate_lab::Owner::Nobody;
    lab.write("etc/hosts", "11.0.0.1 four.test\n2600::1 six.test\n11.0.0.2 far.test\n");
    let origin = lab.https(443).await;
    let rule = "[[allow]]\nprograms = ['client']\nhosts = ['*.test']\n";

    for (addresses, own) in [("", "403 private_address"), ("addresses = ['11.0.0.1', '2600::1']", "200")] {
        let (cell, before) = (lab.start(&format!("{rule}{addresses}")), origin.connections());
        for (host, verdict) in [("four", own), ("six", own), ("far", "502 upstream_unreachable")] {
            assert_eq!(cell.fetch(&format!("GET https://{host}.test/")).await.verdict(), verdict, "{host}");
        }
        assert_eq!(origin.connections() - before, if own == "200" { 2 } else { 0 });
        cell.finish();
    }
}

async fn logs_are_shipped_through_it(lab: Lab) {
    let collector = lab.https(443).await;
    let _squid = squid(&lab).await;

    curl(&lab, "[log]\notlp = 'https://missing.test'\n", PASSWORD, "https://denied.test/");

    assert!(collector.lines().contains(&"POST /v1/logs".to_owned()), "{:?}", collector.lines());
    assert!(lab.names_asked().iter().all(|name| name != "missing.test"), "{:?}", lab.names_asked());
}

cellgate_lab::tests![
    this_machines_own_public_address_needs_addresses,
    logs_are_shipped_through_it,
    outside_hosts_go_through_it_by_name_and_listed_ones_go_direct,
    a_wrong_password_is_named_and_the_right_one_never_reaches_the_cell,
];
