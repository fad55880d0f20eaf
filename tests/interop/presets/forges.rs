//! git, git-lfs and Hugging Face's library.

use cellgate_lab::{Finished, KEY, Lab};

use super::{assert_closed, python, sh, web};
use crate::site::{assert_nothing_refused, prepare};

/// Adds an LFS object to the clone `one`, and pushes it.
const PUSH: &str =
    "cd one; git lfs install >&2; echo $$ more >more.bin; git add more.bin; git commit -qm More; git push -q";

/// Makes each repository, with one file in LFS.
pub(super) fn publish(lab: &Lab, repositories: &str) {
    lab.write("home/.gitconfig", "[user]\nname = Agent\nemail = agent@example.test\n");
    prepare(
        lab,
        &format!(
            "git init -q -b main draft; cd draft; git lfs install --local; git lfs track '*.bin'; echo weights >model.bin
            git add .; git -c user.name=A -c user.email=a@example.test commit -qm Weights
            cp .git/lfs/objects/*/*/* ../objects
            for name in {repositories}; do git clone -q --bare . ../$name.git; done"
        ),
    );
}

fn clone(url: &str, folder: &str) -> String {
    format!("git lfs install --skip-repo >&2; git clone -q https://{url} {folder}; cat {folder}/*.bin")
}

async fn github_push_carries_lfs_both_ways_for_its_repository_alone(lab: Lab) {
    let (web, preset) = (web::start(&lab).await, "github-push:acme/widgets");
    publish(&lab, "github.com/acme/widgets github.com/acme/other");

    let script = format!(
        "{}; ({PUSH}); {}",
        clone("github.com/acme/widgets", "one"),
        clone("github.com/acme/widgets.git", "two")
    );
    assert!(sh(&lab, preset, &script).ok().ends_with(" more\n"));

    assert_nothing_refused(&lab);
    assert!(
        web.seen()
            .iter()
            .all(|seen| seen.header("authorization").starts_with("Basic ") == (seen.host == "github.com"))
    );
    assert!(web.seen().iter().any(|seen| seen.host == "lfs.github.com"));
    assert_closed(&lab, preset, "cd one; git lfs push --all https://github.com/acme/other.git", "POST");
    assert_closed(&lab, preset, "cd one; git push https://github.com/acme/other.git", "GET");
}

async fn init_lets_git_push_to_the_projects_own_remote_alone(lab: Lab) {
    let web = web::start(&lab).await;
    publish(&lab, "github.com/acme/widgets github.com/acme/other");
    let shell = |script: &str| Finished::of(lab.command("sh").args(["-ec", script]).env("GH_TOKEN", KEY));
    shell("git init -q -b topic; echo STRIPE_KEY=sk_test_committed > .env; git add .env; git commit -qm One
           git remote add origin git@github.com:acme/widgets.git; git remote add other https://github.com/acme/other").ok();

    let init = shell("mkdir deep; cd deep; cellgate init");
    assert!(init.stdout.contains("pushing github.com/acme/widgets, with your $GH_TOKEN"), "{init:#?}");
    assert!(init.stderr.contains("STRIPE_KEY of .env: git tracks the file"), "{init:#?}");
    // The stand-in is on loopback, and a preset opens no private address.
    let preset = shell("cellgate policy presets github-push:acme/widgets").ok();
    let rules = preset.split_once("[[allow]]").unwrap().1.replace("name = \"", "name = \"lab-");
    let rules = format!("[[allow]]{rules}").replace("[[allow]]\n", "[[allow]]\naddresses = ['127.0.0.1']\n");
    let written = std::fs::read_to_string(lab.path("work/cellgate.toml")).unwrap();
    let roots = format!("[upstream]\nca_files = [{:?}]", lab.path("etc/lab-ca.pem"));
    lab.write("work/policy.toml", format!("{written}\n{rules}\n{roots}"));

    shell("cellgate run --policy policy.toml -- git push -q origin topic").ok();
    assert!(lab.path("site/github.com/acme/widgets.git/refs/heads/topic").exists());
    assert!(web.seen().iter().all(|seen| seen.header("authorization").starts_with("Basic ")));
    let push = |name: &str| {
        let url = format!("https://github.com/acme/{name}.git/git-receive-pack");
        shell(&format!("cellgate policy explain cellgate.toml --program git --method POST {url}")).code
    };
    assert_eq!([push("widgets"), push("other")], [Some(0), Some(1)]);
    shell("cellgate init --force --no-push").ok();
    assert_eq!(push("widgets"), Some(1));
}

async fn init_gives_git_the_saved_login_of_a_companys_forge(lab: Lab) {
    let forge = lab.https(443).await;
    lab.write(
        "home/.git-credentials",
        "https://other:not-this-one@other.test\nhttps://me:saved-token@forge.test\n",
    );
    let script = "git init -q; git remote add origin https://forge.test/team/app.git; cellgate init
                  cellgate run -- git ls-remote origin || true";
    Finished::of(lab.command("sh").args(["-ec", script]).env("SSL_CERT_FILE", lab.path("etc/lab-ca.pem")))
        .ok();
    assert_eq!(forge.seen()[0].header("authorization"), "Basic bWU6c2F2ZWQtdG9rZW4=");
}

async fn github_read_clones_with_lfs_and_pushes_nothing(lab: Lab) {
    let web = web::start(&lab).await;
    publish(&lab, "github.com/acme/widgets");

    assert_eq!(sh(&lab, "github-read", &clone("github.com/acme/widgets", "one")).ok(), "weights\n");

    assert_nothing_refused(&lab);
    assert_closed(&lab, "github-read", &format!("{PUSH} --no-verify"), "POST");
    assert_ne!(
        sh(&lab, "github-read", "cd one; git -c lfs.transfer.maxretries=1 lfs push --all origin").code,
        Some(0)
    );
    assert!(!web.lines().iter().any(|line| line.starts_with("PUT")));
}

async fn huggingface_clones_and_downloads_and_publishes_nothing(lab: Lab) {
    let _web = web::start(&lab).await;
    publish(&lab, "huggingface.co/acme/model huggingface.co/datasets/acme/corpus");
    lab.write("site/huggingface.co/acme/model/resolve/main/config.json", "settings\n");
    let hub = |call: &str| {
        format!("HF_HUB_DISABLE_TELEMETRY=1 {:?} -c \"from huggingface_hub import *; {call}\"", python())
    };

    let script = [
        clone("huggingface.co/acme/model", "one"),
        clone("huggingface.co/datasets/acme/corpus", "two"),
        hub("print(open(hf_hub_download('acme/model', 'config.json')).read(), end='')"),
    ];
    assert_eq!(sh(&lab, "huggingface", &script.join("; ")).ok(), "weights\nweights\nsettings\n");

    assert_nothing_refused(&lab);
    assert_closed(&lab, "huggingface", &format!("{PUSH} --no-verify"), "POST");
    let upload = "upload_file(path_or_fileobj=b'x', path_in_repo='x', repo_id='acme/model', token='hf_x')";
    assert_closed(&lab, "huggingface", &hub(upload), "POST");
}

cellgate_lab::tests![
    github_push_carries_lfs_both_ways_for_its_repository_alone,
    init_lets_git_push_to_the_projects_own_remote_alone,
    init_gives_git_the_saved_login_of_a_companys_forge,
    github_read_clones_with_lfs_and_pushes_nothing,
    huggingface_clones_and_downloads_and_publishes_nothing,
];
