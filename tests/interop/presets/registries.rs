//! Package managers.

use std::path::Path;
use std::process::Command;

use cellgate_lab::{Finished, Lab, Owner, allow};
use serde_json::json;

use super::{assert_closed, sh, under, web};
use crate::packages::publish_wheel;
use crate::site::{assert_nothing_refused, prepare};

pub(crate) fn publish_package(lab: &Lab) {
    lab.write("site/package/package.json", r#"{"name": "@lab/greeting", "version": "1.0.0"}"#);
    lab.write("site/package/index.js", "console.log('hello')");
    prepare(lab, "tar czf greeting.tgz package");
    let sum = Finished::of(Command::new("sha1sum").arg(lab.path("site/greeting.tgz"))).ok();
    for host in ["registry.npmjs.org", "registry.yarnpkg.com"] {
        let dist =
            json!({"tarball": format!("https://{host}/@lab/greeting.tgz"), "shasum": sum.split(' ').next()});
        let versions = json!({"1.0.0": {"name": "@lab/greeting", "version": "1.0.0", "dist": dist}});
        let time = json!({"1.0.0": "2020-01-01T00:00:00Z"});
        let about = json!({"name": "@lab/greeting", "dist-tags": {"latest": "1.0.0"}, "versions": versions, "time": time});
        lab.write(&format!("site/{host}/@lab/greeting"), about.to_string());
        prepare(lab, &format!("cp greeting.tgz {host}/@lab"));
    }
}

async fn npm_yarn_and_pnpm_install_and_audit_and_cannot_publish(lab: Lab) {
    let web = web::start(&lab).await;
    publish_package(&lab);

    for tool in ["npm", "yarn", "pnpm"] {
        lab.write(&format!("work/{tool}/package.json"), r#"{"name": "app", "version": "1.0.0"}"#);
        let earlier = web.lines().len();
        let script = format!(
            "cd {tool}; {tool} add @lab/greeting >&2; {tool} audit >&2; node node_modules/@lab/greeting"
        );
        assert_eq!(sh(&lab, "npm", &script).ok(), "hello\n");
        assert!(
            web.lines()[earlier..].iter().any(|line| line.starts_with("POST /-/npm/v1/security/")),
            "{tool}"
        );
    }

    assert!(!lab.decisions().iter().any(|it| it.starts_with("deny registry.")), "{:?}", lab.decisions());
    assert_closed(&lab, "npm", "cd npm; npm publish --//registry.npmjs.org/:_authToken=strangers", "PUT");
}

async fn a_rule_for_one_scope_lets_npm_install_from_it(lab: Lab) {
    let _web = web::start(&lab).await;
    publish_package(&lab);
    let rule = allow("programs = ['npm']\nhosts = ['registry.npmjs.org']\npaths = ['/@lab/**']");

    let script =
        "npm i --silent --no-audit --no-update-notifier @lab/greeting && node node_modules/@lab/greeting";
    assert_eq!(lab.run(&rule, &["sh", "-c", script]).ok(), "hello\n");

    assert_nothing_refused(&lab);
}

async fn pip_and_uv_install_and_cannot_publish(lab: Lab) {
    let _web = web::start(&lab).await;
    publish_wheel(&lab);
    prepare(
        &lab,
        "mkdir pypi.org files.pythonhosted.org; mv simple pypi.org; cp *.whl ../work; mv *.whl files.pythonhosted.org
        sed -i \"s,href=',&https://files.pythonhosted.org,\" pypi.org/simple/greeting/index.html",
    );

    let script = "export PIP_CONFIG_FILE=/dev/null UV_NO_CONFIG=1
        pip install -q --target one greeting; uv pip install -q --target two greeting; python3 one/greeting.py; python3 two/greeting.py";
    assert_eq!(sh(&lab, "pypi", script).ok(), "hello\nhello\n");

    assert_nothing_refused(&lab);
    assert_closed(
        &lab,
        "pypi",
        "uv publish --token strangers --publish-url https://pypi.org/legacy/ *.whl",
        "POST",
    );
}

async fn cargo_fetches_and_cannot_yank(mut lab: Lab) {
    lab.owner = Owner::Root;
    let web = web::start(&lab).await;
    let manifest = |name: &str| format!("[package]\nname = '{name}'\nversion = '1.0.0'\nedition = '2021'\n");
    lab.write("site/greeting-1.0.0/Cargo.toml", manifest("greeting"));
    lab.write("site/greeting-1.0.0/src/lib.rs", "");
    lab.write(
        "site/index.crates.io/config.json",
        r#"{"dl": "https://static.crates.io/crates", "api": "https://crates.io"}"#,
    );
    let entry = r#"{"name":"greeting","vers":"1.0.0","deps":[],"cksum":"%s","features":{},"yanked":false}"#;
    prepare(
        &lab,
        &format!(
            "to=static.crates.io/crates/greeting/1.0.0; mkdir -p $to index.crates.io/gr/ee; tar czf $to/download greeting-1.0.0
            printf '{entry}' $(sha256sum <$to/download | cut -c-64) >index.crates.io/gr/ee/greeting"
        ),
    );
    lab.write("work/Cargo.toml", manifest("app") + "[dependencies]\ngreeting = '1'");
    lab.write("work/src/lib.rs", "");

    // The toolchain is the one that runs these tests, under the home of whoever does.
    let path = format!("{}:/usr/bin:/bin", Path::new(env!("CARGO_HOME")).join("bin").display());
    let mut run = under(&lab, "crates-io");
    run.env("HOME", std::env::home_dir().unwrap())
        .env("PATH", path)
        .env("CELLGATE_HOME", lab.path("home/state"));
    Finished::of(run.args(["sh", "-c", "cargo fetch && ! cargo yank --token strangers greeting@1.0.0"])).ok();

    assert!(web.lines().iter().any(|line| line == "GET /crates/greeting/1.0.0/download"));
    assert_eq!(lab.decisions().last().unwrap(), "deny crates.io:443 request_not_allowed");
}

async fn go_downloads_a_module(lab: Lab) {
    let _web = web::start(&lab).await;
    let versions = "site/proxy.golang.org/example.test/greeting/@v";
    lab.write(&format!("{versions}/v1.0.0.info"), r#"{"Version": "v1.0.0"}"#);
    lab.write(&format!("{versions}/v1.0.0.mod"), "module example.test/greeting\n");
    lab.write("site/example.test/greeting@v1.0.0/go.mod", "module example.test/greeting\n");
    prepare(
        &lab,
        &format!(
            "python3 -c \"import zipfile; zipfile.ZipFile('../{versions}/v1.0.0.zip', 'w').write('example.test/greeting@v1.0.0/go.mod')\""
        ),
    );

    // No stand-in can sign for the checksum database.
    let printed = sh(&lab, "go", "GOSUMDB=off go mod download -json example.test/greeting@v1.0.0").ok();

    assert!(printed.contains("v1.0.0.zip"), "{printed}");
    assert_nothing_refused(&lab);
}

async fn apt_downloads_over_plain_http(lab: Lab) {
    let _web = web::start(&lab).await;
    lab.write(
        "site/package/DEBIAN/control",
        "Package: greeting\nVersion: 1.0\nArchitecture: all\nMaintainer: a\nDescription: a\n",
    );
    prepare(
        &lab,
        "mkdir deb.debian.org; cd deb.debian.org; dpkg-deb -b ../package a.deb
        (cat ../package/DEBIAN/control; echo Filename: a.deb; echo Size: $(wc -c <a.deb); echo SHA256: $(sha256sum <a.deb | cut -c-64)) >Packages",
    );
    lab.write("work/etc/sources.list", "deb [trusted=yes] http://deb.debian.org/ /\n");
    lab.write(
        "work/apt.conf",
        format!("Dir::Etc {:?}; Dir::State \"/tmp\"; Dir::Cache \"/tmp\";", lab.path("work/etc")),
    );

    let script = "export APT_CONFIG=apt.conf; mkdir -p /tmp/lists/partial; apt-get -qq update; apt-get -qq download greeting; ls *.deb";
    assert_eq!(sh(&lab, "debian", script).ok(), "greeting_1.0_all.deb\n");

    assert_nothing_refused(&lab);
}

async fn paths_queries_and_headers_count_toward_the_bound(lab: Lab) {
    let web = web::start(&lab).await;
    let script = "text=$(printf %020000d 0)
        curl -s -o /dev/null -w '%{stderr}%{http_code}\\n' -H \"x-note: $text\" \"https://pypi.org/$text?$text&[1-100]\"";

    let statuses = sh(&lab, "pypi", script).stderr;

    let passed = web.seen().len();
    assert!((60..=(4 << 20) / 60_000).contains(&passed), "{passed}: {statuses}");
    assert_eq!(lab.decisions().last().unwrap(), "deny pypi.org:443 limit_exceeded");
}

cellgate_lab::tests![
    npm_yarn_and_pnpm_install_and_audit_and_cannot_publish,
    a_rule_for_one_scope_lets_npm_install_from_it,
    pip_and_uv_install_and_cannot_publish,
    cargo_fetches_and_cannot_yank,
    go_downloads_a_module,
    apt_downloads_over_plain_http,
    paths_queries_and_headers_count_toward_the_bound,
];
