//! The owner's tools start in a cell with what they need: libraries, wrapped programs, versions and mirrors.

use cellgate_lab::{Finished, KEY, Lab, allow};

use crate::packages::publish_wheel;
use crate::site::{self, assert_nothing_refused, rule_for};

#[track_caller]
fn outside(lab: &Lab, script: &str) {
    Finished::of(lab.command("sh").args(["-ec", &format!("cd; {script}")])).ok();
}

/// With this folder of the owner's home first on `PATH`.
fn run_with(lab: &Lab, folder: &str, policy: &str, script: &str) -> Finished {
    let mut run = lab.run_command(policy);
    run.env("PATH", format!("{}:/usr/bin:/bin", lab.path("home").join(folder).display()));
    Finished::of(run.args(["sh", "-ec", script]))
}

async fn a_program_finds_its_libraries_in_other_kegs(lab: Lab) {
    outside(
        &lab,
        r#"mkdir brew; cd brew; mkdir -p bin opt etc Cellar/tool/1/bin Cellar/outer/1/lib Cellar/inner/1/lib Cellar/other/1/lib
           for keg in outer inner; do ln -s ../Cellar/$keg/1 opt/$keg; done; ln -s ../Cellar/tool/1/bin/tool bin; touch etc/key
           echo 'int inner() { return 42; }' | gcc -xc - -shared -o opt/inner/lib/libinner.so
           echo 'int inner(); int outer() { return inner(); }' | gcc -xc - -shared -o opt/outer/lib/libouter.so \
               -Lopt/inner/lib -linner -Wl,-rpath,'$ORIGIN/../../../inner/1/lib'
           echo 'int outer(); int main() { __builtin_printf("%d", outer()); }' | gcc -xc - -o Cellar/tool/1/bin/tool \
               -Lopt/outer/lib -louter -Wl,-rpath,$PWD/opt/outer/lib -Wl,--allow-shlib-undefined"#,
    );
    let script = "tool; test ! -e ~/brew/etc; test ! -e ~/brew/Cellar/other";
    assert_eq!(run_with(&lab, "brew/bin", "", script).ok(), "42");

    // A program that a cell built chooses nothing.
    outside(&lab, "mkdir ../work/bin; cp brew/bin/tool ../work/bin");
    run_with(&lab, "../work/bin", "", "test ! -e ~/brew").ok();
}

async fn a_wrapper_brings_its_program_and_not_its_keys(lab: Lab) {
    for name in ["one", "two words", "three"] {
        lab.write(&format!("home/apps/{name}/run"), format!("#!/bin/sh\necho {name}"));
    }
    lab.write("home/apps/key", "private");
    lab.write("home/bin/one", "#!/bin/sh\nexec ~/apps/one/run --key ~/apps/key \"$@\"");
    lab.write("home/bin/two", "#!/bin/sh\nTOP=\"${APPS:-$HOME/apps}\"\n\"$TOP/two words/run\" \\\n \"$@\"");
    lab.write(
        "home/bin/three",
        "#!/bin/sh\nhere=$(dirname \"$(readlink -f \"$0\")\")\nexec \"$here/../apps/three/run\" \"$@\"",
    );
    assert_eq!(
        run_with(&lab, "bin", "", "one; two; three; test ! -e ~/apps/key").ok(),
        "one\ntwo words\nthree\n"
    );
}

async fn a_shim_of_mise_starts_the_owners_version_and_a_rule_names_it(lab: Lab) {
    let api = lab.https(443).await;
    lab.write("home/.config/mise/config.toml", "[tools]\nnode = '1.0.0'\n[env]\nPRIVATE = 'private'\n");
    for version in ["1.0.0", "2.0.0"] {
        let program = format!("#!/bin/sh\necho {version}; curl -s https://api.test/; true");
        lab.write(&format!("home/.local/share/mise/installs/node/{version}/bin/node"), program);
    }
    outside(&lab, "MISE_OFFLINE=1 mise reshim");
    let (shims, policy) = (".local/share/mise/shims", rule_for("node") + "children = true");

    let script = "export MISE_OFFLINE=1; node; ! grep -r private ~/.config";
    assert_eq!(run_with(&lab, shims, &policy, script).ok(), "1.0.0\nok");
    lab.write(".tool-versions", "node 2.0.0\n");
    assert_eq!(run_with(&lab, shims, &policy, script).ok(), "2.0.0\nok");
    lab.write("work/mise.toml", "[tools]\nnode = '1.0.0'\n[env]\nMODE = 'test'\n");
    assert_eq!(run_with(&lab, shims, &policy, script).ok(), "1.0.0\nok");
    let manager = "MISE_OFFLINE=1 $(readlink -f $(command -v node)) exec -- curl -s https://api.test/";
    assert!(run_with(&lab, shims, &policy, manager).ok().contains("program_not_allowed"));
    assert_eq!(api.seen().len(), 3);
}

async fn linked_dotfiles_are_seen_and_masked(lab: Lab) {
    lab.write("home/dotfiles/tool/settings", "colour");
    lab.write("home/dotfiles/tool/env", "API_TOKEN=private\n");
    lab.write("home/dotfiles/unlinked", "");
    lab.write("home/src/skills/review/text", "review");
    lab.write("home/.ssh/id", "private");
    outside(
        &lab,
        "git init -q src/skills; mkdir .tool; cd .tool; ln -s ../dotfiles/tool/settings ~/src/skills/review ~/.ssh/id .
         ln -s ../dotfiles/tool/env .env; git init -q clone; ln -s ~/dotfiles/unlinked clone",
    );
    let script = "cd ~/.tool; cat settings review/text .env; test ! -e id; test ! -e clone/unlinked";
    let run = lab.run("[cell]\nread = ['~/.tool']", &["sh", "-ec", script]);
    assert!(run.stderr.contains(".tool/id leads to what the cell does not see"), "{run:?}");
    assert_eq!(run.ok(), "colourreviewAPI_TOKEN=xxxxxxx\n");
}

async fn the_owners_mirrors_are_used_without_the_owners_logins(lab: Lab) {
    let _site = site::start(&lab, "").await;
    publish_wheel(&lab);
    lab.write("site/greeting", r#"{"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "greeting", "version": "1.0.0"}}}"#);
    lab.write("home/.npmrc", "registry=https://api.test/\n//api.test/:_authToken=private-token-1\ncafile=/absent.pem\nupdate-notifier=false\n");
    lab.write(
        "home/.config/pip/pip.conf",
        "[global]\nindex-url = https://me:private2@api.test/simple\nproxy = http://proxy.test:1\n",
    );
    lab.write(
        "home/.cargo/config.toml",
        format!("[registries.mirror]\nindex = 'sparse+https://api.test/'\ntoken = '{KEY}'\n"),
    );
    let policy = allow("programs = ['npm', 'pip']\nhosts = ['api.test']\nsecret = 'key'");

    let script = "npm view greeting version; pip install -q --disable-pip-version-check --target . greeting; python3 greeting.py
        cat ~/.cargo/config.toml; ! grep private ~/.npmrc ~/.config/pip/pip.conf";
    let cargos =
        "[registries.mirror]\nindex = 'sparse+https://api.test/'\ntoken = 'cellgate-placeholder-key'\n";
    assert_eq!(lab.run(&policy, &["sh", "-ec", script]).ok(), format!("1.0.0\nhello\n{cargos}"));
    assert_nothing_refused(&lab);

    let mut run = lab.run_command("[cell]\nhide = ['~/.npmrc']");
    run.env("GOPROXY", "https://me:private3@api.test/go").args([
        "sh",
        "-ec",
        "test ! -e ~/.npmrc; echo $GOPROXY",
    ]);
    assert_eq!(Finished::of(&mut run).ok(), "https://api.test/go\n");
}

cellgate_lab::tests![
    a_program_finds_its_libraries_in_other_kegs,
    a_wrapper_brings_its_program_and_not_its_keys,
    a_shim_of_mise_starts_the_owners_version_and_a_rule_names_it,
    linked_dotfiles_are_seen_and_masked,
    the_owners_mirrors_are_used_without_the_owners_logins,
];
