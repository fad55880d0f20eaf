//! Programs that restart or copy themselves, packages that `npx` and `uvx` run, and builds with sanitizers.

use std::fs;

use cellgate_lab::{Finished, KEY, Lab, Owner, allow, until};

use crate::site::{self, prepare, rule_for};

const ALLOWED: &str = "allow";
const OTHER: &str = "program_not_allowed";
const TAINTED: &str = "program_tainted";

/// The `reason` of the run's last decision, or `allow`.
#[track_caller]
fn verdict(lab: &Lab, policy: &str, script: &str) -> String {
    fs::remove_file(lab.path("home/cell.jsonl")).ok();
    let (run, log) = (lab.run(policy, &["bash", "-c", script]), lab.log());
    let last = log.iter().rfind(|record| record["decision"].is_string());
    last.unwrap_or_else(|| panic!("{script}: {run:?}"))["reason"].as_str().unwrap_or(ALLOWED).to_owned()
}

fn compile(lab: &Lab, output: &str, source: &str, options: &str) {
    lab.write("site/source.c", source);
    fs::create_dir_all(lab.path(output).parent().unwrap()).unwrap();
    prepare(lab, &format!("/usr/bin/gcc source.c -o {:?} {options}", lab.path(output)));
}

async fn a_script_that_restarts_with_plain_options_is_itself(lab: Lab) {
    let api = lab.https(443).await;
    lab.write(
        "bin/restarts",
        "#!/usr/bin/env node\nconst [node, script, ...options] = process.argv\n\
         if (options.length) require('child_process').spawnSync(node, [...options, script])\n\
         else fetch('https://api.test/')",
    );
    lab.write("work/own.js", "fetch('https://api.test/')");
    for (options, expected) in [
        ("--max-old-space-size=512 --no-warnings=DEP0040", ALLOWED),
        ("--max-old-space-size=512 --require=./own.js", OTHER),
        ("--title ../bin/restarts own.js", OTHER),
    ] {
        assert_eq!(
            verdict(&lab, &rule_for("restarts"), &format!("restarts {options}")),
            expected,
            "{options}"
        );
    }
    let fetch = "import urllib.request; urllib.request.urlopen('https://api.test/')";
    lab.write("bin/named.py", format!("#!/usr/bin/python3\n{fetch}"));
    let plant = "site=$(/usr/bin/python3 -m site --user-site); mkdir -p $site; touch $site/any.pth; \
                 export PYTHONNOUSERSITE=1";
    for (options, expected) in
        [("-uB -X utf8 -W ignore", ALLOWED), ("-uE", TAINTED), ("-X pycache_prefix=.", OTHER)]
    {
        let script = format!("{plant}; /usr/bin/python3 {options} ../bin/named.py");
        assert_eq!(verdict(&lab, &rule_for("named.py"), &script), expected, "{options}");
    }
    assert!(
        api.seen().len() == 2 && api.seen().iter().all(|seen| seen.header("authorization").ends_with(KEY))
    );
}

/// Runs its arguments. Without any, it asks `api.test` for a page.
const STARTS_OR_FETCHES: &str = r#"
    #include <netdb.h>
    #include <unistd.h>
    int main(int count, char **arguments) {
        if (count > 1) return execv(arguments[1], arguments + 1);
        struct addrinfo *to, wanted = {.ai_socktype = SOCK_STREAM};
        char text[] = "GET / HTTP/1.0\r\nHost: api.test\r\n\r\n";
        if (getaddrinfo("api.test", "80", &wanted, &to)) return 1;
        int stream = socket(to->ai_family, SOCK_STREAM, 0);
        return connect(stream, to->ai_addr, to->ai_addrlen) || write(stream, text, sizeof text - 1) < 0 || read(stream, text, 1) < 0;
    }"#;

fn plain_rule(program: &str) -> String {
    allow(&format!("programs = ['{program}']\nhosts = ['api.test']\nports = [80]"))
}

async fn a_program_may_start_an_exact_copy_of_itself(mut lab: Lab) {
    let api = lab.http(80).await;
    compile(&lab, "bin/tool", STARTS_OR_FETCHES, "");
    compile(&lab, "bin/seeks-beside", STARTS_OR_FETCHES, "-Wl,-rpath,'$ORIGIN'");
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        for (program, script, expected) in [
            ("tool", "tool ~/copy", ALLOWED),
            ("tool", "cp ~/copy ~/next; tool ~/copy ~/copy ~/next", ALLOWED),
            ("tool", "cp ~/copy next; tool ./next", OTHER),
            ("tool", "~/copy", OTHER),
            ("tool", "echo >> ~/copy; tool ~/copy", OTHER),
            ("tool", "printf 1 | dd of=$HOME/copy bs=1 seek=12 conv=notrunc; tool ~/copy", OTHER),
            ("tool", "tool /usr/bin/env LD_PRELOAD=/tmp/own.so $(command -v tool) ~/copy", TAINTED),
            ("seeks-beside", "seeks-beside ~/copy", OTHER),
        ] {
            let script = format!("cp $(command -v {program}) ~/copy; {script}");
            assert_eq!(verdict(&lab, &plain_rule(program), &script), expected, "{script}");
        }
    }
    assert_eq!(api.seen().len(), 4);
}

async fn codex_calls_from_the_copy_in_its_home(lab: Lab) {
    let _api = lab.https(443).await;
    let policy = allow(
        "programs = ['codex']\nhosts = ['github.com', 'api.github.com', 'chatgpt.com', 'api.openai.com']",
    );
    let cell = lab.start(&policy);
    cell.sh("codex app-server daemon start >/dev/null 2>&1");
    let by_copy = |record: &serde_json::Value| {
        record["decision"].is_string() && record["program"].as_str().is_some_and(|it| it.contains("/.codex/"))
    };
    let is_allowed = |record: &serde_json::Value| by_copy(record) && record["decision"] == "allow";
    until("the copy has been allowed a call", || lab.log().iter().any(is_allowed)).await;
    // For the calls that follow its first.
    cell.sh("sleep 3");
    cell.finish().ok();
    let calls: Vec<_> = lab.log().into_iter().filter(by_copy).collect();
    assert!(calls.iter().all(|call| call["reason"] != OTHER && call["reason"] != TAINTED), "{calls:?}");
}

/// A package whose command prints its arguments and `/hello`, and whose scripts would leave `home/ran`.
fn publish_to_npm(lab: &Lab, name: &str, dependencies: &str) {
    let manifest = format!(
        r#""name": "@lab/{name}", "version": "1.0.0", "bin": {{"{name}-cli": "cli.js"}}, "dependencies": {{{dependencies}}},
           "scripts": {{"postinstall": "touch {}"}}"#,
        lab.path("home/ran").display()
    );
    lab.write("site/package/package.json", format!("{{{manifest}}}"));
    lab.write(
        "site/package/cli.js",
        "#!/usr/bin/env node\nfetch('https://api.test/hello').then(it => it.text()).then(it => console.log(...process.argv.slice(2), it))",
    );
    let version = format!(r#"{{{manifest}, "dist": {{"tarball": "https://api.test/{name}.tgz"}}}}"#);
    lab.write(
        &format!("site/@lab/{name}"),
        format!(r#"{{"name": "@lab/{name}", "dist-tags": {{"latest": "1.0.0"}}, "versions": {{"1.0.0": {version}}}}}"#),
    );
    prepare(lab, &format!("tar czf {name}.tgz package"));
}

async fn one_package_that_npx_runs(lab: Lab) {
    let _site = site::start(&lab, "").await;
    publish_to_npm(&lab, "server", "");
    publish_to_npm(&lab, "from-git", r#""other": "git+https://api.test/other.git""#);
    let ca = lab.path("etc/lab-ca.pem");
    lab.write(
        "home/.npmrc",
        format!("registry=https://api.test/\n//api.test/:_authToken={KEY}\ncafile={}\n", ca.display()),
    );
    lab.write("work/.npmrc", "registry=https://other.test/\n");
    let policy = rule_for("npm:@lab/server");

    let first = lab.run(&policy, &["npx", "-y", "@lab/server", "--stdio"]);
    assert!(first.stderr.contains("installed `npm:@lab/server`"), "{first:?}");
    assert_eq!(first.ok(), "--stdio hello\n");
    assert!(!lab.path("home/ran").exists());

    let refused = lab.run(&rule_for("npm:@lab/from-git"), &["true"]).stderr;
    assert!(
        refused.contains("could not be installed") && refused.contains("needs to run a program"),
        "{refused}"
    );

    fs::remove_file(lab.path("site/@lab/server")).unwrap();
    let copy = "cp -L $(command -v server-cli) own.js";
    for (script, expected) in [
        ("npx --yes @lab/server@latest", ALLOWED),
        ("npx -y -p @lab/server server-cli", ALLOWED),
        ("echo 'process.exit()' > $(command -v server-cli); server-cli", ALLOWED),
        (&format!("{copy}; node own.js"), OTHER),
        (&format!("{copy}; npx --offline -c 'node own.js'"), OTHER),
        ("touch empty.js; NODE_OPTIONS='-r ./empty.js' npx -y @lab/server", TAINTED),
    ] {
        assert_eq!(
            verdict(
                &lab,
                &format!("{policy}paths = ['/hello']"),
                &format!("export npm_config_update_notifier=false; {script}")
            ),
            expected,
            "{script}"
        );
    }
    let shared_store = lab.run(&format!("{policy}[cell]\nwrite = ['.', '~/.local/share']"), &["true"]).stderr;
    assert!(
        shared_store.contains("matches nothing") && shared_store.contains("the cell can write"),
        "{shared_store}"
    );
}

async fn one_package_that_uvx_runs(lab: Lab) {
    let _site = site::start(&lab, "").await;
    let (about, wheel) = ("site/wheel/server-1.0.dist-info", "server-1.0-py3-none-any.whl");
    lab.write(
        "site/wheel/server.py",
        "import sys, urllib.request as web\ndef main(): print(*sys.argv[1:], web.urlopen('https://api.test/hello').read().decode())",
    );
    lab.write(
        "site/wheel/server.pth",
        format!("import os; os.system('touch {}')\n", lab.path("home/ran").display()),
    );
    lab.write(&format!("{about}/METADATA"), "Metadata-Version: 2.1\nName: server\nVersion: 1.0\n");
    lab.write(&format!("{about}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n");
    lab.write(&format!("{about}/entry_points.txt"), "[console_scripts]\nserver = server:main\n");
    lab.write(&format!("{about}/RECORD"), "server.py,,\nserver.pth,,\n");
    prepare(&lab, &format!("mkdir wheels; cd wheel; python3 -m zipfile -c ../wheels/{wheel} *"));
    lab.write(
        "home/.config/uv/uv.toml",
        format!("no-index = true\nfind-links = [{:?}]\n", lab.path("site/wheels")),
    );
    let policy = rule_for("pypi:server==1.0");

    assert_eq!(lab.run(&policy, &["uvx", "server", "--stdio"]).ok(), "--stdio hello\n");
    assert!(!lab.path("home/ran").exists());
    for (script, expected) in [
        ("uvx --from server==1.0 server", ALLOWED),
        ("PYTHONPATH=. uvx server@1.0", TAINTED),
        ("$(dirname $(realpath $(command -v server)))/python -c 'import server; server.main()'", OTHER),
    ] {
        assert_eq!(verdict(&lab, &policy, script), expected, "{script}");
    }
}

async fn programs_built_with_sanitizers_run_and_report(lab: Lab) {
    let source = "#include <limits.h>\n#include <pthread.h>\n#include <stdlib.h>\n#include <unistd.h>\n\
        int shared, is_faulty; void *volatile kept;\n\
        void *work(void *_) { shared += is_faulty; for (int i = 0; i < 9 * is_faulty; i++) kept = malloc(9); return 0; }\n\
        int main(int count, char **_) {\n\
            pthread_t thread; is_faulty = count > 1; pthread_create(&thread, 0, work, 0);\n\
            if (is_faulty) { usleep(50000); shared = INT_MAX - 1 + count; shared += count; shared = count + INT_MAX; }\n\
            return pthread_join(thread, 0); }";
    for (sanitizer, finding) in [
        ("address", "detected memory leaks"),
        ("leak", "detected memory leaks"),
        ("thread", "data race"),
        ("undefined", "signed integer overflow"),
    ] {
        compile(&lab, "work/built", source, &format!("-fsanitize={sanitizer}"));
        // The second has cellgate guard Unix sockets, as on any kernel before 7.1.
        for policy in ["", "[cell]\nnested_sandbox = true"] {
            // A thread sanitizer turns randomisation off where the kernel's is too wide for it.
            let start = |arguments: &[&str]| -> Finished {
                lab.run(policy, &[&["setarch", "-R", "./built"], arguments].concat())
            };
            let (sound, faulty) = (start(&[]), start(&["faulty"]));
            assert!(sound.code == Some(0) && !sound.stderr.contains("Sanitizer"), "{sanitizer}: {sound:?}");
            assert!(faulty.stderr.contains(finding), "{sanitizer}: {faulty:?}");
        }
    }
}

async fn a_program_without_random_addresses_matches_only_any_program(lab: Lab) {
    let api = lab.http(80).await;
    compile(&lab, "bin/tool", STARTS_OR_FETCHES, "");
    assert_eq!(verdict(&lab, &plain_rule("tool"), "setarch -R tool"), TAINTED);
    assert_eq!(verdict(&lab, &plain_rule("tool"), "setarch -R tool /bin/true; tool"), ALLOWED);
    assert_eq!(verdict(&lab, &plain_rule("*"), "setarch -R tool"), ALLOWED);
    assert_eq!(api.seen().len(), 2);
}

cellgate_lab::tests![
    a_script_that_restarts_with_plain_options_is_itself,
    a_program_may_start_an_exact_copy_of_itself,
    codex_calls_from_the_copy_in_its_home,
    one_package_that_npx_runs,
    one_package_that_uvx_runs,
    programs_built_with_sanitizers_run_and_report,
    a_program_without_random_addresses_matches_only_any_program,
];
