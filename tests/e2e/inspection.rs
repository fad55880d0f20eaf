//! What is opened under a rule with only a host, and what `inspect = false` changes.

use cellgate_lab::{Cell, Connection, Http, Lab, Owner, allow, request};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::AsyncWriteExt;
use tokio_rustls::TlsConnector;

use crate::gateway::order;
use crate::wire::{accept_tls, read_rest, read_until};

const RULE: &str = "hosts = ['cdn.test']\nports = [80, 443, 5000, 8443]";

async fn a_rule_with_only_a_host_cannot_be_fronted(mut lab: Lab) {
    let origins = [lab.https(443).await, lab.https(5000).await, lab.https(8443).await, lab.http(80).await];
    let sites = ["https://cdn.test", "https://cdn.test:5000", "https://cdn.test:8443", "http://cdn.test"];
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        let cell = lab.start(&allow(RULE));
        for (site, http) in sites.iter().flat_map(|site| Http::BOTH.map(|http| (site, http))) {
            let mut connection = cell.connect(site, http).await;
            let fronted = request(&format!("POST {site}/fronted"), &[("host", "other.test")], "documents");

            assert_eq!(connection.fetch(&format!("GET {site}/own")).await.verdict(), "200");
            assert_eq!(connection.send(fronted).await.verdict(), "403 host_mismatch", "{site} {http:?}");
        }
        cell.finish();
    }

    origins.iter().for_each(|origin| assert_eq!(origin.lines(), ["GET /own"; 4]));
    let on_record = |path| lab.log().iter().filter(|record| record["path"] == path).count();
    assert_eq!([on_record("/own"), on_record("/fronted")], [16, 16]);
}

async fn no_way_of_starting_gets_a_fronted_request_past(lab: Lab) {
    let (secure, plain) = (lab.https(443).await, lab.listen(80).await);
    let cell = lab.start(&allow(RULE));
    let fronted = || request("GET https://cdn.test/", &[("host", "other.test")], "");

    let mut unoffered =
        Connection::over(cell.tls("cdn.test:443", "cdn.test", &[]).await.unwrap(), Http::V1).await;
    assert_eq!(unoffered.send(fronted()).await.verdict(), "403 host_mismatch");
    assert!(cell.tls("cdn.test:443", "cdn.test", &["made-up"]).await.is_err());
    assert_eq!(lab.decisions().last().unwrap(), "deny cdn.test:443 protocol_not_allowed");

    let silent = cell.tcp("cdn.test:443").unwrap();
    while secure.connections() == 0 {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    let connector = TlsConnector::from(std::sync::Arc::new(cell.tls_client(&[])));
    let late = connector.connect("cdn.test".try_into().unwrap(), silent).await.unwrap();
    let mut late = Connection::over(late, Http::V1).await;
    assert_eq!(late.send(fronted()).await.verdict(), "403 host_mismatch");
    assert_eq!(late.fetch("GET https://cdn.test/own").await.verdict(), "200");
    assert_eq!(secure.lines(), ["GET /own"]);

    for head in ["1.X / HTTP/1.1\r\nHost: other.test\r\n\r\n", "GET http://other.test/\r\n"] {
        let mut client = cell.tcp("cdn.test:80").unwrap();
        client.write_all(head.as_bytes()).await.unwrap();
        assert!(read_until(&mut client, "\n").await.starts_with("HTTP/1.1 40"), "{head}");
        drop(client);
        assert_eq!(read_rest(&mut plain.accept().await.unwrap().0).await.0, "", "{head}");
    }
}

/// A client that trusts the origin's authority and no other.
async fn pinned(lab: &Lab, cell: &Cell) -> std::io::Result<Connection> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(lab.path("etc/lab-ca.pem")).unwrap()).unwrap();
    let provider = cell.tls_client(&[]).crypto_provider().clone();
    let config = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_root_certificates(roots).with_no_client_auth();
    let connector = TlsConnector::from(std::sync::Arc::new(config));
    let stream = connector.connect("cdn.test".try_into().unwrap(), cell.tcp("cdn.test:443")?).await?;
    Ok(Connection::over(stream, Http::V1).await)
}

async fn a_client_that_rejects_the_authority_is_told_the_line_that_works(mut lab: Lab) {
    let origin = lab.https(443).await;
    for (owner, before) in [(Owner::Nobody, 0), (Owner::Root, 1)] {
        lab.owner = owner;
        let cell = lab.start(&allow(RULE));
        assert!(pinned(&lab, &cell).await.is_err());
        let said = cell.finish().stderr;
        assert!(said.contains("`inspect = false`"), "{said}");
        let suggested = order(&lab, "policy suggest ../home/cell.jsonl").await.ok();
        assert!(suggested.contains("`inspect = false`"), "{suggested}");
        assert_eq!(origin.seen().len(), before);

        let cell = lab.start(&(allow("hosts = ['**']") + &allow(&format!("{RULE}\ninspect = false"))));
        let answer = pinned(&lab, &cell).await.unwrap().fetch("GET https://cdn.test/").await;
        assert_eq!(answer.text(), "ok");
        cell.finish();
    }
}

async fn other_protocols_pass_on_any_port(lab: Lab) {
    let (web, other, tls) = (lab.listen(443).await, lab.listen(5000).await, lab.tls(&[]));
    let cell = lab.start(&allow(RULE));

    let mut speaks_first = cell.tcp("cdn.test:443").unwrap();
    speaks_first.write_all(b"SSH-2.0-client\r\n").await.unwrap();
    assert_eq!(read_until(&mut web.accept().await.unwrap().0, "\n").await, "SSH-2.0-client\r\n");

    let mut listens_first = cell.tcp("cdn.test:443").unwrap();
    web.accept().await.unwrap().0.write_all(b"220 ready\r\n").await.unwrap();
    assert_eq!(read_until(&mut listens_first, "\n").await, "220 ready\r\n");

    let (client, mut server) =
        tokio::join!(cell.tls("cdn.test:5000", "cdn.test", &[]), accept_tls(&other, &tls));
    client.unwrap().write_all(b"a1 CAPABILITY\r\n").await.unwrap();
    assert_eq!(read_until(&mut server, "\n").await, "a1 CAPABILITY\r\n");
}

async fn a_reload_that_opens_https_cuts_only_https(lab: Lab) {
    let (_origin, other) = (lab.https(443).await, lab.listen(5000).await);
    let cell = lab.start(&allow(&format!("{RULE}\ninspect = false")));
    let mut unopened = pinned(&lab, &cell).await.unwrap();
    let mut client = cell.tcp("cdn.test:5000").unwrap();
    client.write_all(b"\0before\n").await.unwrap();
    let mut server = other.accept().await.unwrap().0;
    read_until(&mut server, "\n").await;

    lab.policy(&allow(RULE));
    let said = order(&lab, "reload lab").await.ok();

    assert!(said.contains("HTTPS requests no longer pass") && said.ends_with("1 connection cut\n"), "{said}");
    assert!(unopened.begin(request("GET https://cdn.test/", &[], "")).await.is_err());
    client.write_all(b"after\n").await.unwrap();
    assert_eq!(read_until(&mut server, "\n").await, "after\n");
}

cellgate_lab::tests![
    a_rule_with_only_a_host_cannot_be_fronted,
    no_way_of_starting_gets_a_fronted_request_past,
    a_client_that_rejects_the_authority_is_told_the_line_that_works,
    other_protocols_pass_on_any_port,
    a_reload_that_opens_https_cuts_only_https,
];
