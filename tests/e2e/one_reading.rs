//! Requests that an origin could read otherwise than cellgate does. `reasons` has those that hyper's client
//! cannot send.

use cellgate_lab::{Http, Lab, allow, request};
use tokio::io::AsyncWriteExt;

use crate::wire::read_until;

const RULE: &str = "hosts = ['api.test']\nmethods = ['GET', 'POST', 'CONNECT']\npaths = ['/v1/**']";

async fn host_must_agree_with_the_authority(lab: Lab) {
    let api = lab.https(443).await;
    let cell = lab.start(&allow(RULE));
    let mut connection = cell.connect("https://api.test/", Http::V2).await;

    for (authority, hosts, verdict) in [
        ("api.test", &["other.test"][..], "403 host_mismatch"),
        ("other.test", &["api.test"], "403 host_mismatch"),
        ("api.test", &["api.test", "other.test"], "403 ambiguous_request"),
        ("api.test", &["api.test"], "200"),
    ] {
        let headers: Vec<_> = hosts.iter().map(|host| ("host", *host)).collect();
        let sent = request(&format!("GET https://{authority}/v1/a"), &headers, "");
        assert_eq!(connection.send(sent).await.verdict(), verdict, "{authority} {hosts:?}");
    }
    assert!(api.seen().iter().map(|seen| &seen.host).eq(["api.test"]));
}

async fn a_second_method_is_judged_under_every_spelling_of_its_header(lab: Lab) {
    let api = lab.https(443).await;
    let cell = lab.start(&allow(RULE));
    // Behind CGI and its heirs, `-` and `_` in a name come to the same variable.
    let names = ["x-http-method", "x-http-method-override", "x-method-override", "x_http-method_override"];

    for (name, http) in names.into_iter().flat_map(|name| Http::BOTH.map(|http| (name, http))) {
        for (method, verdict) in
            [("DELETE", "403 request_not_allowed"), ("GET, DELETE", "403 ambiguous_request"), ("get", "200")]
        {
            let sent = request("POST https://api.test/v1/a", &[(name, method)], "");
            let answer = cell.connect("https://api.test/", http).await.send(sent).await;
            assert_eq!(answer.verdict(), verdict, "{name}: {method} over {http:?}");
        }
    }
    assert_eq!(api.seen().len(), 2 * names.len());
}

async fn a_second_method_is_judged_in_the_query_too(lab: Lab) {
    let api = lab.https(443).await;
    let cell = lab.start(&allow(RULE));
    let spellings = [
        "$httpMethod=",
        "a=b&%24HttpMethod=",
        "a=b;$httpMethod=",
        "$httpHeaders=A:b%0D%0AX-HTTP-Method-Override%3A+",
        "x-http-method-override=",
        "_method=",
        "_HttpMethod=",
    ];

    for query in spellings {
        for (method, verdict) in [("%44ELETE", "403 request_not_allowed"), ("get", "200")] {
            let answer = cell.fetch(&format!("POST https://api.test/v1/a?{query}{method}")).await;
            assert_eq!(answer.verdict(), verdict, "{query}{method}");
        }
    }
    assert_eq!(
        cell.fetch("GET https://api.test/v1/a?$httpMethod=A,B").await.verdict(),
        "403 ambiguous_request"
    );
    assert_eq!(cell.fetch("GET https://api.test/v1/a?_method=list").await.verdict(), "200");
    assert_eq!(api.seen().len(), spellings.len() + 1);
}

async fn a_length_beside_chunks_hides_no_second_request(lab: Lab) {
    let api = lab.http(80).await;
    let cell = lab.start(&allow(&format!("{RULE}\nports = [80]")));
    let hidden = "GET /admin HTTP/1.1\r\nHost: api.test\r\n\r\n";
    let size = format!("{:x}\r\n", hidden.len());
    // By this length, the body would end just before the hidden request.
    let (length, chunked) = (format!("Content-Length: {}\r\n", size.len()), "Transfer-Encoding: chunked\r\n");

    for framing in [format!("{length}{chunked}"), format!("{chunked}{length}"), chunked.into()] {
        let mut stream = cell.tcp("api.test:80").unwrap();
        let sent =
            format!("POST /v1/a HTTP/1.1\r\nHost: api.test\r\n{framing}\r\n{size}{hidden}\r\n0\r\n\r\n");
        stream.write_all(sent.as_bytes()).await.unwrap();
        assert!(
            read_until(&mut stream, hidden).await.starts_with("HTTP/1.1 200"),
            "the origin echoes a body"
        );
    }
    assert_eq!(api.lines(), ["POST /v1/a"; 3]);
    assert!(api.seen().iter().all(|seen| seen.header("content-length").is_empty()));
}

async fn http2_opens_no_tunnel(lab: Lab) {
    let api = lab.https(443).await;
    let cell = lab.start(&allow("hosts = ['api.test']\ninspect = true"));
    let stream = cell.tls("api.test:443", "api.test", &["h2"]).await.unwrap();
    let (mut client, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::spawn(connection);

    for (method, target, status) in [("CONNECT", "api.test:443", 403), ("GET", "https://api.test/", 200)] {
        let sent = http::Request::builder().method(method).uri(target).body(()).unwrap();
        assert_eq!(client.send_request(sent, true).unwrap().0.await.unwrap().status(), status);
    }
    assert_eq!(lab.decisions(), ["deny api.test:443 protocol_not_allowed", "allow api.test:443"]);
    assert_eq!(api.lines(), ["GET /"]);
}

async fn a_second_method_cannot_borrow_the_secret_of_the_first(lab: Lab) {
    let api = lab.https(443).await;
    let with_key = allow("hosts = ['api.test']\nmethods = ['POST', 'PUT']\nsecret = 'key'");
    let cell = lab.start(&(allow("hosts = ['api.test']") + &with_key));

    for (method, verdict) in [("DELETE", "403 ambiguous_request"), ("PUT", "200")] {
        let sent = request("POST https://api.test/", &[("x-http-method-override", method)], "");
        assert_eq!(cell.send(sent).await.verdict(), verdict);
    }
    assert_eq!(api.seen().len(), 1);
}

cellgate_lab::tests![
    host_must_agree_with_the_authority,
    a_second_method_is_judged_under_every_spelling_of_its_header,
    a_second_method_is_judged_in_the_query_too,
    a_length_beside_chunks_hides_no_second_request,
    http2_opens_no_tunnel,
    a_second_method_cannot_borrow_the_secret_of_the_first,
];
