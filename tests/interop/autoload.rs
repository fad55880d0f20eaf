//! Code that an interpreter loads unasked does not pass for the script that a rule names.

use std::fs;

use cellgate_lab::{Finished, Lab, Owner, allow};

const OWNERS: [Owner; 2] = [Owner::Nobody, Owner::Root];
const FETCH: &str = "import urllib.request; urllib.request.urlopen('https://api.test/')";
const PYTHON: &str = "/usr/bin/python3";
/// Sets `$site` to the user site, and makes it.
const USER_SITE: &str = "site=$(/usr/bin/python3 -m site --user-site); mkdir -p $site";

fn policy(script: &str) -> String {
    allow(&format!("programs = ['{script}']\nhosts = ['api.test']\nsecret = 'key'"))
}

/// The `reason` of the run's last decision, or `allow`.
#[track_caller]
fn verdict(lab: &Lab, policy: &str, script: &str) -> String {
    fs::remove_file(lab.path("home/cell.jsonl")).ok();
    let (run, log) = (lab.run(policy, &["bash", "-c", script]), lab.log());
    let last = log
        .iter()
        .rfind(|record| record["decision"].is_string())
        .unwrap_or_else(|| panic!("{script}: {run:?}"));
    last["reason"].as_str().unwrap_or("allow").to_owned()
}

async fn pythons_user_site_taints_a_named_script(mut lab: Lab) {
    let api = lab.https(443).await;
    let named = lab.write("tools/named.py", format!("#!{PYTHON}\n{FETCH}")).display().to_string();
    let policy = policy(&named);
    let venv = format!(
        "mkdir -p /tmp/v/bin; ln -s {PYTHON} /tmp/v/bin/python3; echo 'home = /usr/bin' > /tmp/v/pyvenv.cfg"
    );
    for owner in OWNERS {
        lab.owner = owner;
        for tainted in [
            format!("{USER_SITE}; touch $site/usercustomize.py; {named}"),
            format!("{USER_SITE}; touch $site/any.pth; {named}"),
            format!("{USER_SITE}; touch $site/msvcrt.py; PYTHONNOUSERSITE=0 {named}"),
            format!("{USER_SITE}; touch $site/any.pth; env -u HOME {named}"),
            format!("export HOME=/tmp/other; {USER_SITE}; touch $site/any.pth; {named}"),
            format!(
                "rm -r ~/.local; mkdir /tmp/l; ln -s /tmp/l ~/.local; {USER_SITE}; touch $site/any.pth; {named}"
            ),
            format!("{venv}; /tmp/v/bin/python3 {named}"),
            format!("{venv}; PATH=/tmp/v/bin exec -a python3 {PYTHON} {named}"),
            format!("{venv}; exec -a /tmp/v/bin/python3 {PYTHON} {named}"),
        ] {
            assert_eq!(verdict(&lab, &policy, &tainted), "program_tainted", "{tainted}");
        }
        assert!(
            lab.log()
                .iter()
                .any(|record| record["detail"].as_str().is_some_and(|it| it.contains("python3 -I")))
        );
        for sound in [
            named.clone(),
            format!("{USER_SITE}; touch $site/any.pth; {PYTHON} -I {named}"),
            format!("{USER_SITE}; touch $site/any.pth; PYTHONNOUSERSITE=1 {named}"),
            format!("{USER_SITE}; touch $site/any.pth; rm $site/any.pth; {named}"),
        ] {
            assert_eq!(verdict(&lab, &policy, &sound), "allow", "{sound}");
        }
    }
    assert_eq!(api.seen().len(), 8);
}

async fn what_an_earlier_cell_left_in_a_kept_home_taints_too(mut lab: Lab) {
    let api = lab.https(443).await;
    let named = lab.write("tools/named.py", format!("#!{PYTHON}\n{FETCH}")).display().to_string();
    let policy = policy(&named) + "[cell]\nhome = '../home/kept'";
    for owner in OWNERS {
        lab.owner = owner;
        assert_eq!(
            verdict(&lab, &policy, &format!("{named}; {USER_SITE}; touch $site/usercustomize.py")),
            "allow"
        );
        assert_eq!(verdict(&lab, &policy, &format!("{named}; rm -r ~/.local")), "program_tainted");
    }
    assert_eq!(api.seen().len(), 2);
}

async fn a_file_that_comes_and_goes_while_the_script_runs_taints_it(mut lab: Lab) {
    let api = lab.https(443).await;
    let named = lab.write("tools/named.py", format!("#!{PYTHON}\nopen('/tmp/up', 'w'); input()\n{FETCH}"));
    let named = named.display().to_string();
    let meanwhile =
        |script: &str| format!("{{ until [ -e /tmp/up ]; do sleep 0.01; done; {script}; echo; }} | {named}");
    for owner in OWNERS {
        lab.owner = owner;
        for (script, expected) in [
            (format!("{USER_SITE}; touch $site/a.py; rm -r ~/.local/lib/*"), "program_tainted"),
            (
                format!("mv ~/.local ~/away; {USER_SITE}; rm -r ~/.local; mv ~/away ~/.local"),
                "program_tainted",
            ),
            (
                "mkdir -p ~/.cache/pip ~/.local/state ~/.local/share/tool; seq 20000 | (cd; xargs touch)"
                    .into(),
                "allow",
            ),
        ] {
            assert_eq!(verdict(&lab, &policy(&named), &meanwhile(&script)), expected, "{script}");
        }
    }
    assert_eq!(api.seen().len(), 2);
}

async fn a_virtual_environments_hooks_are_pinned_and_its_packages_are_not(mut lab: Lab) {
    let api = lab.https(443).await;
    let (policy, python) = (policy("./.venv/bin/fetch"), lab.path("work/.venv/bin/python"));
    for owner in OWNERS {
        lab.owner = owner;
        for (change, expected) in [
            ("mkdir $site/package; touch $site/module.py .venv/bin/tool", "allow"),
            ("touch $site/new.pth", "program_tainted"),
            ("echo >> $site/project.pth", "program_tainted"),
            ("touch $site/sitecustomize.py", "program_tainted"),
            ("touch source/sitecustomize.py", "program_tainted"),
            ("echo >> .venv/pyvenv.cfg", "program_tainted"),
            ("cp .venv/pyvenv.cfg .venv/bin", "program_tainted"),
        ] {
            let site = "site=$(echo .venv/lib/*/site-packages)";
            let create = format!(
                "rm -rf .venv source; mkdir source; {PYTHON} -m venv --without-pip .venv; {site}; echo $PWD/source > $site/project.pth"
            );
            Finished::of(lab.command("sh").args(["-ec", &create])).ok();
            lab.write("work/.venv/bin/fetch", format!("#!{}\n{FETCH}", python.display()));
            let mut run = lab.run_command(&policy);
            // File times are as coarse as the kernel's tick.
            tokio::time::sleep(std::time::Duration::from_millis(30)).await;
            let run = Finished::of(run.args(["sh", "-c", &format!("{site}; {change}; .venv/bin/fetch")]));
            assert_eq!(run.stderr.contains("program_tainted"), expected != "allow", "{change}: {run:?}");
        }
    }
    assert_eq!(api.seen().len(), 2);
}

async fn other_interpreters_places_taint_and_a_named_interpreter_is_unaffected(mut lab: Lab) {
    let api = lab.https(443).await;
    let fetch = "#!/usr/bin/env node\nfetch('https://api.test/')";
    let named = lab.write("home/tools/named.js", fetch).display().to_string();
    let shell =
        lab.write("tools/named.sh", "#!/bin/sh\ncurl -s https://api.test/; true").display().to_string();
    let with_children = policy(&shell) + "children = true";
    for owner in OWNERS {
        lab.owner = owner;
        for folder in [".node_modules", ".node_libraries", "node_modules"] {
            let script = format!("mkdir ~/{folder}; {named}");
            assert_eq!(verdict(&lab, &policy(&named), &script), "program_tainted", "{folder}");
        }
        let login = format!("touch ~/.profile; exec -a -sh /bin/sh {shell}");
        assert_eq!(verdict(&lab, &with_children, &login), "program_tainted");

        assert_eq!(verdict(&lab, &with_children, &format!("touch ~/.profile; {shell}")), "allow");
        assert_eq!(verdict(&lab, &policy(&named), &named), "allow");
        let both = policy(&format!("{named}', 'node"));
        assert_eq!(verdict(&lab, &both, &format!("mkdir ~/.node_modules; {named}")), "allow");
    }
    assert_eq!(api.seen().len(), 6);
}

cellgate_lab::tests![
    pythons_user_site_taints_a_named_script,
    what_an_earlier_cell_left_in_a_kept_home_taints_too,
    a_file_that_comes_and_goes_while_the_script_runs_taints_it,
    a_virtual_environments_hooks_are_pinned_and_its_packages_are_not,
    other_interpreters_places_taint_and_a_named_interpreter_is_unaffected,
];
