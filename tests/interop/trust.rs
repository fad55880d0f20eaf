//! Each TLS stack trusts the cell's authority with no step by the user. The site answers only if it was intercepted.

use cellgate_lab::{Lab, allow};

use crate::site::{self, assert_nothing_refused, rule_for};

const URL: &str = "https://api.test/hello";
const RAW_GET: &str = r"printf 'GET /hello HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n'";

/// Whether a client finds the authority in a system store, and so needs no variable.
#[derive(PartialEq)]
enum Reads {
    SystemStore,
    Variables,
}

/// `script` is a shell command in which `$RUN` stands for the program, and is `$ENV $PROGRAM`.
async fn assert_fetches(lab: &Lab, program: &str, reads: Reads, script: &str) {
    let _site = site::start(lab, "").await;
    for (prefix, applies) in [("env", true), ("env -i", reads == Reads::SystemStore)] {
        if applies {
            let script =
                format!("ENV='{prefix}'; PROGRAM=$(command -v {program}); RUN=\"$ENV $PROGRAM\"; {script}");
            let printed = lab.run(&rule_for(program), &["sh", "-c", &script]).ok();
            assert!(printed.contains("hello"), "{script}: {printed}");
        }
    }
    assert_nothing_refused(lab);
}

async fn python_fetches(lab: &Lab, reads: Reads, code: &str) {
    lab.write("work/fetch.py", format!("URL = {URL:?}\n{code}"));
    assert_fetches(lab, "python3", reads, "$RUN fetch.py").await;
}

async fn curl(lab: Lab) {
    assert_fetches(&lab, "curl", Reads::SystemStore, &format!("$RUN -sSf --compressed {URL}")).await;
}

async fn wget(lab: Lab) {
    assert_fetches(&lab, "wget", Reads::SystemStore, &format!("$RUN -qO- {URL}")).await;
}

async fn openssl_with_strict_x509(lab: Lab) {
    let flags = "-quiet -x509_strict -verify_return_error -verify_hostname api.test -purpose sslserver";
    let script = format!(
        "for v in -tls1_2 -tls1_3; do {RAW_GET} | $RUN s_client $v {flags} api.test:443 || exit; done"
    );
    assert_fetches(&lab, "/usr/bin/openssl", Reads::SystemStore, &script).await;
}

async fn gnutls(lab: Lab) {
    // It hangs up when its input ends, so that is held open until the answer is out.
    let script = format!(
        "rm -f out; ({RAW_GET}; until grep -qs 'hello\\|rror' out; do sleep 0.1; done) | $RUN api.test >out 2>&1; cat out"
    );
    assert_fetches(&lab, "gnutls-cli", Reads::SystemStore, &script).await;
}

async fn python_ssl_with_strict_x509(lab: Lab) {
    let code = "import ssl, urllib.request\ncontext = ssl.create_default_context()\n\
                context.verify_flags |= ssl.VERIFY_X509_STRICT\n\
                assert context.cert_store_stats()['x509_ca'] > 50, 'the public roots are gone'\n\
                print(urllib.request.urlopen(URL, context=context).read())";
    python_fetches(&lab, Reads::SystemStore, code).await;
}

async fn python_requests(lab: Lab) {
    python_fetches(&lab, Reads::Variables, "import requests\nprint(requests.get(URL).text)").await;
}

async fn python_httpx(lab: Lab) {
    python_fetches(&lab, Reads::Variables, "import httpx\nprint(httpx.get(URL).text)").await;
}

async fn python_boto3(lab: Lab) {
    lab.write("site/bucket/object", "hello");
    let code = "import boto3, botocore, botocore.config\n\
                config = botocore.config.Config(signature_version=botocore.UNSIGNED)\n\
                s3 = boto3.client('s3', endpoint_url='https://api.test', region_name='us-east-1', config=config)\n\
                print(s3.get_object(Bucket='bucket', Key='object')['Body'].read())";
    python_fetches(&lab, Reads::Variables, code).await;
}

async fn javascript_fetches(lab: &Lab, runtime: &str, flags: &str) {
    lab.write("work/fetch.mjs", format!("console.log(await (await fetch({URL:?})).text())"));
    assert_fetches(lab, runtime, Reads::Variables, &format!("DENO_NO_UPDATE_CHECK=1 $RUN {flags} fetch.mjs"))
        .await;
}

async fn node(lab: Lab) {
    javascript_fetches(&lab, "node", "").await;
}

async fn bun(lab: Lab) {
    javascript_fetches(&lab, "bun", "").await;
}

async fn deno(lab: Lab) {
    javascript_fetches(&lab, "deno", "run --allow-net").await;
}

async fn go(lab: Lab) {
    lab.write("site/example.test/hello/@v/list", "v1.0.0-hello\n");
    lab.write("site/example.test/hello/@v/v1.0.0-hello.info", r#"{"Version": "v1.0.0-hello"}"#);
    lab.write("site/example.test/hello/@v/v1.0.0-hello.mod", "module example.test/hello\n");
    lab.write("work/settings", "GOPROXY=https://api.test\nGOSUMDB=off\nGOPATH=/tmp/go\nGOCACHE=/tmp/cache\n");
    let script = "$ENV GOENV=$PWD/settings $PROGRAM list -m -versions example.test/hello";
    assert_fetches(&lab, "go", Reads::SystemStore, script).await;
}

async fn java(lab: Lab) {
    let source = format!(
        "import java.net.http.*;\nclass Fetch {{ public static void main(String[] args) throws Exception {{\n\
         var request = HttpRequest.newBuilder(java.net.URI.create({URL:?})).build();\n\
         System.out.println(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body()); }} }}"
    );
    lab.write("work/Fetch.java", source);
    assert_fetches(&lab, "java", Reads::SystemStore, "$RUN Fetch.java").await;

    let listing = lab.run("", &["keytool", "-list", "-cacerts", "-storepass", "changeit"]).ok();
    assert!(listing.matches("trustedCertEntry").count() > 50, "the public roots are gone: {listing}");
}

const CHROMIUM: [&str; 8] = [
    "chromium",
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--dump-dom",
];
const NESTED: &str = "[cell]\nnested_sandbox = true\n";

async fn chromium_with_its_own_sandbox(lab: Lab) {
    let _site = site::start(&lab, "").await;

    let page = lab.run(&(rule_for("chromium") + NESTED), &[CHROMIUM.as_slice(), &[URL]].concat()).ok();

    assert!(page.contains(">hello<"), "{page}");
}

async fn chromium_falls_back_from_http3(lab: Lab) {
    let page = "<script>for (const n of [1, 2, 3, 4]) { const r = new XMLHttpRequest(); r.open('GET', '/' + n, false); \
                r.send(); document.write(r.status) }</script>";
    let invites = move |_| async move {
        let head = http::Response::builder().header("alt-svc", "h3=\":443\"").header("connection", "close");
        head.header("content-type", "text/html").body(cellgate_lab::full(page)).unwrap()
    };
    lab.https_with(443, &[cellgate_lab::Http::V1], invites).await;
    // Where TLS is opened, the invitation is taken out.
    let policy = allow("programs = ['chromium']\nhosts = ['api.test']\ninspect = false") + NESTED;

    let page =
        lab.run(&policy, &[CHROMIUM.as_slice(), &["--enable-quic", "https://api.test/"]].concat()).ok();

    assert!(page.contains("200200200200"), "{page}");
    assert!(
        lab.log().iter().any(|record| record["event"] == "datagram" && record["host"] == "api.test"),
        "{:?}",
        lab.decisions()
    );
}

async fn a_client_with_its_own_roots_is_logged_and_the_owner_gets_a_hint(lab: Lab) {
    let _site = site::start(&lab, "").await;

    lab.write("work/own.pem", std::fs::read(lab.path("etc/lab-ca.pem")).unwrap());
    let in_node = "require('https').get(process.argv[1], { ca: require('fs').readFileSync('own.pem') })";
    let in_python = "import requests, sys; requests.get(sys.argv[1], verify='own.pem')";

    for command in [
        ["curl", "--cacert", "own.pem", URL],
        ["node", "-e", in_node, URL],
        ["python3", "-c", in_python, URL],
    ] {
        let run = lab.run(&rule_for(command[0]), &command);

        assert!(
            run.code != Some(0) && run.stderr.contains("Point it at the bundle in $SSL_CERT_FILE"),
            "{run:?}"
        );
        assert_eq!(lab.decisions().last().unwrap(), "error api.test:443 certificate_rejected");
    }
}

cellgate_lab::tests![
    curl,
    wget,
    openssl_with_strict_x509,
    gnutls,
    python_ssl_with_strict_x509,
    python_requests,
    python_httpx,
    python_boto3,
    node,
    bun,
    deno,
    go,
    java,
    chromium_with_its_own_sandbox,
    chromium_falls_back_from_http3,
    a_client_with_its_own_roots_is_logged_and_the_owner_gets_a_hint,
];
