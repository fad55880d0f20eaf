//! Package managers and git, each under a rule that names only the tool.

use std::path::Path;
use std::process::Command;

use cellgate_lab::{Finished, Lab, Owner, Server};

use crate::site::{self, assert_nothing_refused, prepare, rule_for};

pub(crate) fn publish_wheel(lab: &Lab) {
    lab.write("site/wheel/greeting.py", "print('hello')\n");
    lab.write(
        "site/wheel/greeting-1.0.dist-info/METADATA",
        "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
    );
    lab.write(
        "site/wheel/greeting-1.0.dist-info/WHEEL",
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    lab.write("site/wheel/greeting-1.0.dist-info/RECORD", "greeting.py,,\n");
    lab.write(
        "site/simple/greeting/index.html",
        "<a href='/greeting-1.0-py3-none-any.whl'>greeting-1.0-py3-none-any.whl</a>",
    );
    prepare(lab, "cd wheel; python3 -m zipfile -c ../greeting-1.0-py3-none-any.whl *");
}

pub(crate) const FROM_INDEX: &str =
    "--index-url https://api.test/simple --target installed greeting && python3 installed/greeting.py";

async fn pip(lab: Lab) {
    let _site = site::start(&lab, "").await;
    publish_wheel(&lab);

    let script = format!("pip install -q --disable-pip-version-check {FROM_INDEX}");
    assert_eq!(lab.run(&rule_for("pip"), &["sh", "-c", &script]).ok(), "hello\n");

    assert_nothing_refused(&lab);
    let same_interpreter = lab.run(
        &rule_for("pip"),
        &["python3", "-c", "import httpx; print(httpx.get('https://api.test/').text)"],
    );
    assert!(same_interpreter.ok().contains("program_not_allowed"));
}

async fn uv(lab: Lab) {
    let _site = site::start(&lab, "").await;
    publish_wheel(&lab);

    assert_eq!(
        lab.run(&rule_for("uv"), &["sh", "-c", &format!("uv pip install -q {FROM_INDEX}")]).ok(),
        "hello\n"
    );

    assert_nothing_refused(&lab);
}

async fn npm_with_a_scoped_package(lab: Lab) {
    let _site = site::start(&lab, "").await;
    lab.write("site/package/package.json", r#"{"name": "@lab/greeting", "version": "1.0.0"}"#);
    lab.write("site/package/index.js", "console.log('hello')");
    let version = r#"{"name": "@lab/greeting", "version": "1.0.0", "dist": {"tarball": "https://api.test/greeting.tgz"}}"#;
    lab.write("site/@lab/greeting", format!(r#"{{"name": "@lab/greeting", "dist-tags": {{"latest": "1.0.0"}}, "versions": {{"1.0.0": {version}}}}}"#));
    prepare(&lab, "tar czf greeting.tgz package");

    let script = "npm install --silent --no-audit --registry https://api.test @lab/greeting && node node_modules/@lab/greeting";
    assert_eq!(lab.run(&rule_for("npm"), &["sh", "-c", script]).ok(), "hello\n");

    assert_nothing_refused(&lab);
    assert!(lab.log().iter().any(|record| record["path"] == "/@lab%2fgreeting"));
}

async fn cargo_behind_rustup(mut lab: Lab) {
    lab.owner = Owner::Root;
    let _site = site::start(&lab, "").await;
    let manifest = |name: &str| format!("[package]\nname = '{name}'\nversion = '1.0.0'\nedition = '2021'\n");
    lab.write("site/greeting-1.0.0/Cargo.toml", manifest("greeting"));
    lab.write("site/greeting-1.0.0/src/lib.rs", "pub const TEXT: &str = \"hello\";");
    lab.write("site/index/config.json", r#"{"dl": "https://api.test/{crate}.crate"}"#);
    let entry = r#"{"name":"greeting","vers":"1.0.0","deps":[],"cksum":"%s","features":{},"yanked":false}"#;
    prepare(
        &lab,
        &format!(
            "tar czf greeting.crate greeting-1.0.0; mkdir -p index/gr/ee; printf '{entry}' $(sha256sum <greeting.crate | cut -c-64) >index/gr/ee/greeting"
        ),
    );
    lab.write(
        "work/Cargo.toml",
        manifest("app") + "[dependencies]\ngreeting = { version = '1', registry = 'lab' }",
    );
    lab.write("work/src/main.rs", "fn main() { println!(\"{}\", greeting::TEXT) }");
    lab.write("work/.cargo/config.toml", "registries.lab.index = 'sparse+https://api.test/index/'");

    // The toolchain is the one that runs these tests, under the home of whoever does.
    let home = std::env::home_dir().unwrap();
    let path = format!("{}:/usr/bin:/bin", Path::new(env!("CARGO_HOME")).join("bin").display());
    let mut run = lab.run_command(&rule_for("cargo"));
    run.env("HOME", home).env("PATH", path).env("CELLGATE_HOME", lab.path("home/state"));
    assert_eq!(Finished::of(run.args(["cargo", "run", "-q"])).ok(), "hello\n");

    assert_nothing_refused(&lab);
    assert!(
        lab.log()
            .iter()
            .any(|record| record["program"].as_str().is_some_and(|program| program.contains("/toolchains/")))
    );
}

async fn apt(lab: Lab) {
    let _site = site::start(&lab, "").await;
    let control =
        "Package: greeting\nVersion: 1.0\nArchitecture: all\nMaintainer: cellgate\nDescription: a greeting\n";
    lab.write("site/package/DEBIAN/control", control);
    lab.write("site/package/greeting", "hello");
    let describe = "echo Filename: greeting.deb; echo Size: $(wc -c <greeting.deb); echo SHA256: $(sha256sum <greeting.deb | cut -c-64)";
    prepare(
        &lab,
        &format!("dpkg-deb -b package greeting.deb; (cat package/DEBIAN/control; {describe}) >Packages"),
    );
    lab.write("work/sources.list", "deb [trusted=yes] https://api.test/ ./\n");

    let options = "-qq -o Dir::Etc::SourceList=$PWD/sources.list -o Dir::Etc::SourceParts=- -o Dir::State=/tmp -o Dir::Cache=/tmp";
    let apt = format!("env -i /usr/bin/apt-get {options}");
    let script = format!(
        "mkdir -p /tmp/lists/partial && {apt} update && {apt} download greeting && dpkg-deb -x *.deb out && cat out/greeting"
    );
    assert_eq!(lab.run(&rule_for("apt-get"), &["sh", "-c", &script]).ok(), "hello");

    assert_nothing_refused(&lab);
}

/// The site, with an empty `project.git` and these further directives.
pub(crate) async fn serve_git(lab: &Lab, directives: &str) -> [Server; 2] {
    let backend = format!(
        "location /project.git {{ include /etc/nginx/fastcgi_params; fastcgi_pass 127.0.0.1:9000; \
         fastcgi_param SCRIPT_FILENAME /usr/lib/git-core/git-http-backend; fastcgi_param PATH_INFO $uri; \
         fastcgi_param GIT_PROJECT_ROOT $document_root; fastcgi_param GIT_HTTP_EXPORT_ALL 1; \
         fastcgi_param HOME {:?}; }} {directives}",
        lab.path("etc")
    );
    let site = site::start(lab, &backend).await;
    let cgi = lab.serve(Command::new("/usr/sbin/fcgiwrap").args(["-s", "tcp:127.0.0.1:9000"]), 9000).await;
    prepare(lab, "git init -q --bare -b main project.git; git -C project.git config http.receivepack true");
    lab.write("home/.gitconfig", "[user]\nname = Agent\nemail = agent@example.test\n");
    [site, cgi]
}

async fn git_clones_and_pushes_through_http_backend(lab: Lab) {
    let _servers = serve_git(&lab, "").await;

    // More than git's 1 MiB buffer, so that the push is chunked.
    let script = "git clone -q https://api.test/project.git one && cd one && head -c 3000000 /dev/urandom >large && git add large \
                  && git commit -qm 'Add a large file' && git push -q origin HEAD:main && cd .. \
                  && env -i $(command -v git) clone -q https://api.test/project.git two && cmp one/large two/large";
    lab.run(&rule_for("git"), &["sh", "-c", script]).ok();

    assert_nothing_refused(&lab);
}

cellgate_lab::tests![
    pip,
    uv,
    npm_with_a_scoped_package,
    cargo_behind_rustup,
    apt,
    git_clones_and_pushes_through_http_backend
];
