//! git and git-lfs, against Gitea.

use cellgate_lab::{Finished, Lab, Server, allow};

const FORGE: &str = "https://forge.test:3000/agent";

#[track_caller]
fn outside(lab: &Lab, script: &str) -> String {
    Finished::of(lab.command("sh").args(["-ec", script])).ok()
}

/// Its user `agent` has the lab's key for a password, and the private repositories `widgets` and `other`.
async fn start(lab: &Lab) -> Server {
    let (certificate, key) = lab.certificate(&["forge.test"]);
    let data = lab.path("home/gitea");
    let settings = format!(
        "WORK_PATH = {0}\n[server]\nPROTOCOL = https\nHTTP_ADDR = 127.0.0.1\nROOT_URL = https://forge.test:3000/\n\
         CERT_FILE = {1}\nKEY_FILE = {2}\nLFS_START_SERVER = true\nDISABLE_SSH = true\n[database]\nDB_TYPE = sqlite3\n\
         [security]\nINSTALL_LOCK = true\n[repository]\nENABLE_PUSH_CREATE_USER = true\n[log]\nMODE = file\n\
         [cron.update_checker]\nENABLED = false\n",
        data.display(),
        certificate.display(),
        key.display()
    );
    lab.write("home/gitea/app.ini", settings);
    lab.write("home/.gitconfig", "[user]\nname = Agent\nemail = agent@example.test\n");
    let gitea = format!("USER=$(id -un) exec gitea -c {data:?}/app.ini");
    outside(
        lab,
        &format!(
            "({gitea} migrate)
             ({gitea} admin user create --username agent --password $LAB_KEY --email a@example.test --must-change-password=false)"
        ),
    );
    let server = lab.serve(lab.command("sh").args(["-c", &format!("{gitea} web >/dev/null")]), 3000).await;
    outside(
        lab,
        &format!(
            "git init -q -b main ~/first; cd ~/first; git commit -q --allow-empty -m First
             for name in widgets other; do {} push -q {FORGE}/$name.git main; done",
            owners_git(lab)
        ),
    );
    server
}

fn owners_git(lab: &Lab) -> String {
    let login = "-c \"http.extraHeader=Authorization: Basic $(printf %s agent:$LAB_KEY | base64)\"";
    format!("git -c http.sslCAInfo={:?} {login}", lab.path("etc/lab-ca.pem"))
}

async fn git_pushes_its_own_refs_with_lfs_and_moves_no_other(lab: Lab) {
    let _server = start(&lab).await;
    let rule = |git: &str| {
        allow(&format!(
            "programs = ['git', 'git-lfs']\nhosts = ['forge.test']\nports = [3000]\nsecret = 'key'\n\
             inject = {{ basic = 'agent' }}\ngit = {{ repositories = ['agent/widgets'], {git} }}"
        ))
    };
    let policy = rule("push = ['refs/heads/agent/**']");
    let refs = || outside(&lab, &format!("{} ls-remote --refs {FORGE}/widgets.git", owners_git(&lab)));

    for version in [0, 2] {
        let git = format!("git -c protocol.version={version}");
        // Past its buffer of 1 MiB, git probes first and then streams.
        let work = format!(
            "git lfs install --skip-repo >&2; {git} clone -q {FORGE}/widgets.git v{version}; cd v{version}
             git lfs track '*.bin' >&2; echo weights {version} >model.bin; head -c 3M /dev/urandom >large
             git add .; git commit -qm Work; {git} push -q origin HEAD:refs/heads/agent/v{version} >&2
             {git} clone -q -b agent/v{version} {FORGE}/widgets /tmp/again; cat /tmp/again/model.bin"
        );
        assert_eq!(lab.run(&policy, &["sh", "-ec", &work]).ok(), format!("weights {version}\n"));

        let before = refs();
        for (words, refused) in [
            (
                "--force origin HEAD:main HEAD:refs/heads/agent/beside".to_owned(),
                "HEAD -> main (refused by cellgate)",
            ),
            ("origin HEAD:refs/tags/v1".to_owned(), "HEAD -> v1 (refused by cellgate)"),
            (format!("origin :agent/v{version}"), "(refused by cellgate)"),
            ("-o repo.private=false origin HEAD:refs/heads/agent/options".to_owned(), "push-options"),
            (format!("{FORGE}/other.git HEAD:refs/heads/agent/a"), "fetch agent/other"),
        ] {
            let run =
                lab.run(&policy, &["sh", "-c", &format!("cd v{version}; {git} push --no-verify {words}")]);
            let says =
                |text| run.stderr.lines().any(|line| !line.starts_with("cellgate") && line.contains(text));
            assert!(run.code != Some(0) && says(refused) && says("refs/heads/agent/**"), "{run:#?}");
        }
        assert_eq!(refs(), before);
    }

    let upload = "cd v2; echo more >more.bin; git add .; git commit -qm More; git lfs push origin HEAD";
    assert_ne!(lab.run(&rule(""), &["sh", "-ec", upload]).code, Some(0));
    lab.run(
        &rule("push = ['refs/heads/agent/**'], delete = true"),
        &["git", "-C", "v0", "push", "origin", ":agent/v0"],
    )
    .ok();
    assert!(!refs().contains("agent/v0") && refs().contains("agent/v2"));
}

cellgate_lab::tests![git_pushes_its_own_refs_with_lfs_and_moves_no_other];
