//! nginx as the origin: it serves the lab's `site` folder, and only to requests that carry the real key.

use std::process::Command;

use cellgate_lab::{Finished, KEY, Lab, Server, allow};

/// Serves `https://api.test/`, where `/hello` is `hello`, with these further directives.
pub(crate) async fn start(lab: &Lab, directives: &str) -> Server {
    let (certificate, key) = lab.certificate(&["api.test"]);
    let etc = lab.path("etc");
    lab.write("site/hello", "hello");
    let temporary = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
        .map(|kind| format!("{kind}_temp_path {etc:?};"))
        .concat();
    let config = format!(
        r#"daemon off; master_process off; user root; pid nginx.pid; events {{}}
        http {{
            {temporary} access_log off; default_type text/plain; types {{ text/html html; }}
            gzip on; gzip_types *; gzip_min_length 1; client_max_body_size 0;
            server {{
                listen 443 ssl http2; ssl_certificate {certificate:?}; ssl_certificate_key {key:?};
                root {:?};
                if ($http_authorization != "Bearer {KEY}") {{ return 401; }}
                {directives}
            }}
        }}"#,
        lab.path("site")
    );
    let config = lab.write("etc/nginx.conf", config);
    lab.serve(
        Command::new("/usr/sbin/nginx").args(["-e", "stderr", "-p"]).arg(etc).arg("-c").arg(config),
        443,
    )
    .await
}

/// A rule that names one program and the site, and nothing more.
pub(crate) fn rule_for(program: &str) -> String {
    allow(&format!("programs = ['{program}']\nhosts = ['api.test']\nsecret = 'key'"))
}

/// Runs a script that prepares a test, outside any cell, in the lab's `site` folder.
pub(crate) fn prepare(lab: &Lab, script: &str) {
    let path = lab.command("sh").get_envs().find(|(name, _)| *name == "PATH").unwrap().1.unwrap().to_owned();
    let mut shell = Command::new("sh");
    Finished::of(
        shell
            .args(["-ec", script])
            .env("PATH", path)
            .env("HOME", lab.path("etc"))
            .current_dir(lab.path("site")),
    )
    .ok();
}

/// Asserts that the log has traffic, and that none of it was refused.
#[track_caller]
pub(crate) fn assert_nothing_refused(lab: &Lab) {
    let decisions = lab.decisions();
    assert!(
        !decisions.is_empty() && decisions.iter().all(|decision| decision.starts_with("allow")),
        "{decisions:?}"
    );
}
