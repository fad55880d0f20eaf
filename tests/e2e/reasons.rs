//! Each `reason`, beside the nearest case that is allowed.

use std::sync::Arc;

use cellgate_lab::{Answer, Cell, Connection, Http, KEY, Lab, allow, request, streamed};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::wire::{read_head, read_rest};

/// Asserts the verdict on each line, and that the origin saw the allowed ones and no other.
async fn assert_verdicts(lab: &Lab, policy: &str, cases: &[(&str, &str)]) {
    let origins = [lab.https(443).await, lab.https(8443).await, lab.http(80).await];
    let cell = lab.start(policy);
    let arrivals = || origins.iter().map(|origin| origin.seen().len()).sum::<usize>();
    for &(line, verdict) in cases {
        for http in Http::BOTH {
            let before = arrivals();
            let answer = cell.connect(line.split_once(' ').unwrap().1, http).await.fetch(line).await;

            assert_eq!(answer.verdict(), verdict, "{line} over {http:?}");
            assert_eq!(arrivals() - before, usize::from(verdict == "200"), "{line} over {http:?}");
            if verdict != "200" {
                assert_explained_and_logged(lab, &answer);
            }
        }
    }
    cell.finish();
    let refusals = lab.decisions().iter().filter(|decision| !decision.starts_with("allow")).count();
    assert_eq!(
        refusals,
        2 * cases.iter().filter(|(_, verdict)| *verdict != "200").count(),
        "one record each"
    );
}

fn assert_explained_and_logged(lab: &Lab, answer: &Answer) {
    let body = answer.json();
    let record = lab.log().into_iter().find(|record| record["seq"] == body["seq"]).unwrap();
    for field in ["reason", "program", "host", "port"] {
        assert!(!body[field].is_null() && body[field] == record[field], "{body} against {record}");
    }
    assert_eq!(record["decision"], if answer.status == 403 { "deny" } else { "error" });
    assert!(body["message"].as_str().unwrap().starts_with("cellgate refused this, not the service."));
    assert!(answer.headers["proxy-status"].to_str().unwrap().starts_with("cellgate; error="));
}

async fn host_not_allowed(lab: Lab) {
    let cases = [
        ("GET https://a.api.test/", "200"),
        ("GET https://api.test/", "403 host_not_allowed"),
        ("GET https://a.b.api.test/", "403 host_not_allowed"),
        ("GET http://a.api.test.other.test/", "403 host_not_allowed"),
        ("GET https://192.0.2.1/", "403 host_not_allowed"),
        ("GET http://[2001:db8::1]/", "403 host_not_allowed"),
    ];
    assert_verdicts(&lab, &allow("hosts = ['*.api.test']"), &cases).await;
}

async fn port_not_allowed(lab: Lab) {
    let cases = [
        ("GET https://api.test/", "200"),
        ("GET https://api.test:8443/", "403 port_not_allowed"),
        ("GET http://api.test/", "403 port_not_allowed"),
    ];
    assert_verdicts(&lab, &allow("hosts = ['api.test']"), &cases).await;
}

async fn program_not_allowed(lab: Lab) {
    let policy = allow("hosts = ['api.test']") + &allow("programs = ['cat']\nhosts = ['cats.test']");
    let cases = [("GET https://api.test/", "200"), ("GET https://cats.test/", "403 program_not_allowed")];
    assert_verdicts(&lab, &policy, &cases).await;
}

async fn request_not_allowed(lab: Lab) {
    let cases = [
        ("POST https://api.test/v1/responses", "200"),
        ("GET https://api.test/v1/responses", "403 request_not_allowed"),
        ("POST https://api.test/admin?/v1/responses", "403 request_not_allowed"),
    ];
    assert_verdicts(&lab, &allow("hosts = ['api.test']\nmethods = ['POST']\npaths = ['/v1/**']"), &cases)
        .await;
}

async fn denied_by_rule(lab: Lab) {
    let denials = "[[deny]]\nprograms = ['*']\nhosts = ['api.test']\npaths = ['/files/**']\n\
                   [[deny]]\nprograms = ['*']\nhosts = ['paste.test']";
    let cases = [
        ("GET https://api.test/models", "200"),
        ("GET https://api.test/files/1", "403 denied_by_rule"),
        ("GET https://paste.test/", "403 denied_by_rule"),
    ];
    assert_verdicts(&lab, &(allow("hosts = ['**']") + denials), &cases).await;
}

async fn private_address(lab: Lab) {
    let unguarded = "[[allow]]\nprograms = ['client']\nhosts = ['rebound.test', 'v6.test']\n\
                     [[allow]]\nprograms = ['client']\nhosts = ['keyed.test']\nsecret = 'key'";
    let cases = [
        ("GET https://internal.test/", "200"),
        ("GET https://rebound.test/", "403 private_address"),
        ("GET https://v6.test/", "403 private_address"),
        ("GET https://keyed.test/", "403 private_address"),
    ];
    assert_verdicts(&lab, &(allow("hosts = ['internal.test']") + unguarded), &cases).await;
}

async fn ambiguous_request(lab: Lab) {
    let cases = [
        ("GET https://api.test/v1/@scope%2fname", "200"),
        ("GET https://api.test/v1/../admin", "403 ambiguous_request"),
        ("GET https://api.test/v1/%2e%2e/admin", "403 ambiguous_request"),
        ("GET https://api.test/v1/..%2fadmin", "403 ambiguous_request"),
    ];
    assert_verdicts(&lab, &allow("hosts = ['api.test']\npaths = ['/v1/**']"), &cases).await;
}

async fn protocol_not_allowed(lab: Lab) {
    let policy = allow("hosts = ['api.test']\nports = [80, 443]\nsecret = 'key'")
        + &allow("hosts = ['local.test']\nports = [80]\nsecret = 'key'\nplaintext = true");
    let cases = [("GET http://local.test/", "200"), ("GET http://api.test/", "403 protocol_not_allowed")];
    assert_verdicts(&lab, &policy, &cases).await;

    let cell = lab.start(&policy);
    let mut ssh = cell.tcp("api.test:443").unwrap();
    ssh.write_all(b"SSH-2.0-client\r\n").await.unwrap();
    assert_eq!(read_rest(&mut ssh).await, (String::new(), Err(std::io::ErrorKind::ConnectionReset)));
    assert!(cell.tls("api.test:443", "api.test", &["postgresql"]).await.is_err());
    assert!(cell.udp("api.test:443").send(b"QUIC").is_err());
    cell.finish();

    assert!(lab.decisions().ends_with(&["deny api.test:443 protocol_not_allowed"; 3].map(String::from)));
    let datagram = lab.log().into_iter().find(|record| record["event"] == "datagram").unwrap();
    assert_eq!(datagram["program"], lab.path("bin/client").to_str().unwrap());
}

async fn upstream_unreachable(lab: Lab) {
    let policy =
        allow("hosts = ['passed.test', 'missing.test', 'v6.test']\nports = [443, 9]\ninspect = false")
            + &allow("hosts = ['keyed.test']\nports = [80, 9]\nsecret = 'key'");
    let cases = [
        ("GET https://v6.test/", "200"),
        ("GET https://missing.test/", "502 upstream_unreachable"),
        ("GET https://passed.test:9/", "502 upstream_unreachable"),
        ("GET https://keyed.test:9/", "502 upstream_unreachable"),
        ("GET https://keyed.test:80/", "502 upstream_unreachable"),
    ];
    assert_verdicts(&lab, &policy, &cases).await;
}

async fn upstream_untrusted(lab: Lab) {
    let cases = [
        ("GET https://api.test/", "200"),
        ("GET https://impostor.test/", "502 upstream_untrusted"),
        ("GET https://self-signed.test/", "502 upstream_untrusted"),
    ];
    assert_verdicts(&lab, &allow("hosts = ['**']\ninspect = true"), &cases).await;
}

async fn host_mismatch(lab: Lab) {
    let (secure, plain) = (lab.https(443).await, lab.http(80).await);
    let cell = lab.start(&allow("hosts = ['cdn.test']\nports = [80, 443]\ninspect = false"));

    let fronted = cell.tls("cdn.test:443", "other.test", &[]).await.unwrap();
    assert_eq!(
        Connection::over(fronted, Http::V1).await.fetch("GET https://other.test/").await.verdict(),
        "403 host_mismatch"
    );
    let mut kept_alive = cell.connect("http://cdn.test/", Http::V1).await;
    assert_eq!(kept_alive.fetch("GET http://cdn.test/first").await.verdict(), "200");
    assert_eq!(kept_alive.fetch("GET http://other.test/second").await.verdict(), "403 host_mismatch");

    assert_eq!(
        (secure.lines().len(), plain.lines(), plain.connections()),
        (0, vec!["GET /first".to_owned()], 1)
    );
}

async fn foreign_credential(lab: Lab) {
    let api = lab.https(443).await;
    let cell = lab.start(&allow("hosts = ['api.test']\nsecret = 'key'"));
    let bringing = async |key: &str| {
        cell.send(request("PUT https://api.test/file", &[("authorization", key)], "notes")).await
    };

    let refused = bringing("Bearer sk-someone-elses").await;
    assert_eq!((refused.verdict().as_str(), api.connections()), ("403 foreign_credential", 0));
    assert_explained_and_logged(&lab, &refused);
    assert_eq!(bringing(&format!("Bearer {}", cell.variable("API_KEY").unwrap())).await.text(), "notes");
    assert_eq!(api.seen()[0].header("authorization"), format!("Bearer {KEY}"));
}

async fn limit_exceeded(lab: Lab) {
    let origin = lab.https(443).await;
    let cell = lab.start(&allow("hosts = ['**']\nupload_limit = '1 KiB'"));
    let post =
        async |size| cell.send(request("POST https://web.test/", &[], "x".repeat(size))).await.verdict();

    assert_eq!(post(2000).await, "403 limit_exceeded");
    assert_eq!(origin.connections(), 0);
    assert_eq!(
        [post(600).await, post(600).await],
        ["200", "403 limit_exceeded"],
        "the limit spans connections"
    );
    let long_name = format!("GET https://{}test/", "abcdefghi.".repeat(24));
    assert_eq!(
        [cell.fetch(&long_name).await.verdict(), cell.fetch(&long_name).await.verdict()],
        ["200", "403 limit_exceeded"]
    );

    let (mut chunks, body) = streamed();
    chunks.send_data("x".repeat(500).into()).await.unwrap();
    let unsized_upload = request("POST https://web.test/", &[], "").map(|_| body);
    assert_eq!(cell.send(unsized_upload).await.verdict(), "403 limit_exceeded");
}

async fn handshake_abandoned(lab: Lab) {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let cell = lab.start(&allow("hosts = ['api.test']"));
    let hello = crate::wire::client_hello(&cell, "api.test");

    for has_read_the_certificate in [false, true] {
        let mut client = cell.tcp("api.test:443").unwrap();
        client.write_all(&hello).await.unwrap();
        client.readable().await.unwrap();
        if has_read_the_certificate {
            client.shutdown().await.unwrap();
            assert!(client.read_to_end(&mut Vec::new()).await.is_err());
        }
    }
    cell.finish();

    assert_eq!(lab.decisions(), ["error api.test:443 handshake_abandoned"]);
}

async fn certificate_rejected(lab: Lab) {
    let api = lab.https(443).await;
    let cell = lab.start(&allow("hosts = ['api.test']\nsecret = 'key'"));
    let mut pinning = cell.tls_client(&[]);
    let own_roots = {
        use rustls::pki_types::pem::PemObject;
        let mut roots = rustls::RootCertStore::empty();
        roots
            .add(rustls::pki_types::CertificateDer::from_pem_file(lab.path("etc/lab-ca.pem")).unwrap())
            .unwrap();
        rustls::client::WebPkiServerVerifier::builder_with_provider(
            roots.into(),
            pinning.crypto_provider().clone(),
        )
    };
    pinning.dangerous().set_certificate_verifier(own_roots.build().unwrap());

    let connector = tokio_rustls::TlsConnector::from(Arc::new(pinning));
    assert!(
        connector.connect("api.test".try_into().unwrap(), cell.tcp("api.test:443").unwrap()).await.is_err()
    );
    let run = cell.finish();

    assert_eq!(
        (lab.decisions(), api.connections()),
        (vec!["error api.test:443 certificate_rejected".to_owned()], 0)
    );
    assert!(run.stderr.contains("SSL_CERT_FILE"), "{}", run.stderr);
}

async fn a_request_has_one_reading(lab: Lab) {
    let api = lab.https(443).await;
    let cell =
        lab.start(&allow("hosts = ['api.test']\nmethods = ['GET', 'POST', 'CONNECT']\nsecret = 'key'"));
    let many_headers = format!("GET / HTTP/1.1\r\nHost: api.test\r\n{}", "X: y\r\n".repeat(200));

    for (head, status, reason) in [
        ("GET / HTTP/1.1\r\nHost: api.test\r\nHost: api.test\r\n", "403", "ambiguous_request"),
        ("GET / HTTP/1.1\r\n", "403", "ambiguous_request"),
        ("GET / HTTP/1.1\r\nHost: other.test@api.test\r\n", "403", "host_mismatch"),
        ("GET https://other.test/ HTTP/1.1\r\nHost: api.test\r\n", "403", "host_mismatch"),
        ("CONNECT api.test:443 HTTP/1.1\r\nHost: api.test\r\n", "403", "protocol_not_allowed"),
        (
            "GET / HTTP/1.1\r\nHost: api.test\r\nConnection: upgrade\r\nUpgrade: SPDY/3.1\r\n",
            "403",
            "protocol_not_allowed",
        ),
        (
            "POST / HTTP/1.1\r\nHost: api.test\r\nX-HTTP-Method-Override: delete\r\n",
            "403",
            "request_not_allowed",
        ),
        (
            "POST / HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: gzip, chunked\r\n",
            "403",
            "ambiguous_request",
        ),
        (
            "POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 1\r\nContent-Length: 2\r\n",
            "400",
            "ambiguous_request",
        ),
        (&many_headers, "431", "limit_exceeded"),
    ] {
        assert_eq!(status_of(&cell, head).await, status, "{head}");
        // hyper answers what it cannot parse before cellgate learns of it.
        while !lab.decisions().last().is_some_and(|last| last.ends_with(reason)) {
            assert_ne!(status, "403", "{head}: {:?}", lab.decisions());
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    }
    assert_eq!(api.connections(), 0);

    let tolerated = "GET https://api.test/a HTTP/1.1\r\nHost: api.test\r\nUpgrade: h2c\r\nConnection: upgrade, authorization, host\r\n";
    assert_eq!(status_of(&cell, tolerated).await, "200");
    let seen = &api.seen()[0];
    assert_eq!([&seen.line, &seen.host, &seen.header("upgrade")], ["GET /a", "api.test", ""]);
    assert_eq!(seen.header("authorization"), format!("Bearer {KEY}"));
}

async fn status_of(cell: &Cell, head: &str) -> String {
    let mut stream = cell.tls("api.test:443", "api.test", &[]).await.unwrap();
    stream.write_all(format!("{head}\r\n").as_bytes()).await.unwrap();
    read_head(&mut stream).await.split(' ').nth(1).unwrap().to_owned()
}

async fn a_refused_upload_still_hears_why(lab: Lab) {
    let cell = lab.start(&allow("hosts = ['api.test']\nmethods = ['GET']"));
    let size = 20 << 20;

    for host in ["api.test", "other.test"] {
        let mut stream = cell.tls(&format!("{host}:443"), host, &[]).await.unwrap();
        let head = format!("PUT / HTTP/1.1\r\nHost: {host}\r\nContent-Length: {size}\r\n\r\n");
        stream.write_all(&[head.into_bytes(), vec![0; size]].concat()).await.unwrap();
        stream.flush().await.unwrap();

        assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 403"));
    }
}

/// Otherwise its next try could get the same answer, with no record of its own.
async fn a_refused_http2_client_is_told_to_leave_before_it_is_answered(lab: Lab) {
    const HEADERS: u8 = 1;
    const GOAWAY: u8 = 7;
    const GET: &[u8] =
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x03\x01\x05\0\0\0\x01\x82\x87\x84";
    let cell = lab.start(&allow("hosts = ['api.test']"));

    for _ in 0..10 {
        let mut stream = cell.tls("other.test:443", "other.test", &["h2"]).await.unwrap();
        stream.write_all(GET).await.unwrap();
        let (mut kinds, mut frame) = (Vec::new(), [0; 9]);
        while !kinds.contains(&HEADERS) {
            stream.read_exact(&mut frame).await.unwrap();
            stream.read_exact(&mut vec![0; u16::from_be_bytes([frame[1], frame[2]]).into()]).await.unwrap();
            kinds.push(frame[3]);
        }
        assert!(kinds.contains(&GOAWAY), "{kinds:?}");
    }
}

cellgate_lab::tests![
    host_not_allowed,
    port_not_allowed,
    program_not_allowed,
    request_not_allowed,
    denied_by_rule,
    private_address,
    host_mismatch,
    ambiguous_request,
    protocol_not_allowed,
    foreign_credential,
    limit_exceeded,
    upstream_unreachable,
    upstream_untrusted,
    certificate_rejected,
    handshake_abandoned,
    a_request_has_one_reading,
    a_refused_upload_still_hears_why,
    a_refused_http2_client_is_told_to_leave_before_it_is_answered,
];
