//! What a cell sees of the host's files and environment, whoever starts it.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use cellgate_lab::{Finished, KEY, Lab, Owner};
use rustix::mount::{MountFlags, mount, mount_bind};

const OWNERS: [Owner; 2] = [Owner::Nobody, Owner::Root];

/// Asserts which of these shell lines succeed, in one cell.
#[track_caller]
pub(crate) fn check(lab: &Lab, policy: &str, expected: &[(&str, bool)]) {
    let script: String = expected
        .iter()
        .map(|(line, _)| format!("if ({line}) >/dev/null; then echo true; else echo false; fi\n"))
        .collect();
    let run = lab.run(policy, &["sh", "-c", &script]);
    let found: Vec<(&str, bool)> =
        expected.iter().zip(run.stdout.lines()).map(|((line, _), it)| (*line, it == "true")).collect();
    assert_eq!(found, expected, "as {:?}: {}", lab.owner, run.stderr);
}

fn secret_in(path: &str) -> String {
    format!("[secret.key]\nfrom = 'file:{path}'\ninject = 'bearer'\n")
}

async fn only_the_declared_directories_are_shared(mut lab: Lab) {
    for file in ["home/.ssh/id", "data/set", "other/file"] {
        lab.write(file, "text");
    }
    let outside = format!("/tmp/{}-left-behind", lab.path("").file_name().unwrap().display());
    for owner in OWNERS {
        lab.owner = owner;
        check(
            &lab,
            "[cell]\nread = ['../data']",
            &[
                ("echo made > made", true),
                ("cat ../data/set", true),
                ("touch ../data/new", false),
                ("cat ../other/file", false),
                ("ls ~/.ssh", false),
                ("touch ~/scratch", true),
                (&format!("touch {outside}"), true),
                ("touch /usr/new", false),
                ("touch /new", false),
                ("cat /etc/shadow", false),
                ("echo x > /proc/sys/kernel/hostname", false),
                ("[ $(id -u) != 0 ] && id -un", true),
            ],
        );
        assert_eq!(
            fs::metadata(lab.path("work/made")).unwrap().uid(),
            fs::metadata(lab.path("work")).unwrap().uid()
        );
        assert!(!lab.path("home/scratch").exists() && !fs::exists(&outside).unwrap());
        fs::remove_file(lab.path("work/made")).unwrap();
    }
}

async fn a_secret_stays_hidden_under_every_name(mut lab: Lab) {
    let key = lab.write("work/deep/er/key", KEY);
    lab.write("work/deep/er/notes", "text");
    lab.write("work/side/file", "");
    symlink("../deep/er", lab.path("work/side/link")).unwrap();
    fs::hard_link(&key, lab.path("work/twin")).unwrap();
    fs::create_dir(lab.path("work/bound")).unwrap();
    mount_bind(lab.path("work/deep"), lab.path("work/bound")).unwrap();
    for owner in OWNERS {
        lab.owner = owner;
        check(
            &lab,
            &secret_in("side/link/key"),
            &[
                ("cat deep/er/notes bound/er/notes side/link/notes", true),
                ("cat deep/er/key", false),
                ("cat twin", false),
                ("cat bound/er/key", false),
                ("ln deep/er/key third", false),
                ("rm -f deep/er/key", false),
                ("mv deep moved", false),
                ("mv deep/er deep/moved", false),
                ("ln -sfn /tmp side/link", false),
                ("mv side moved", false),
                ("mv side/file side/moved && mv side/moved side/file", true),
                ("ln side/file deep/er/linked && rm deep/er/linked", true),
            ],
        );
    }
    assert_eq!(fs::read_to_string(key).unwrap(), KEY);
}

async fn a_policy_cannot_be_changed_or_replaced(mut lab: Lab) {
    let included = lab.write("work/team/base.toml", "version = 1\n");
    fs::hard_link(&included, lab.path("work/twin")).unwrap();
    for owner in OWNERS {
        lab.owner = owner;
        check(
            &lab,
            "include = ['team/base.toml']",
            &[
                ("cat policy.toml team/base.toml && echo x > team/other", true),
                ("echo x >> policy.toml", false),
                ("echo x >> twin", false),
                ("chmod 666 team/base.toml", false),
                ("mv team/other team/base.toml", false),
                ("mv team moved", false),
            ],
        );
    }
    assert_eq!(fs::read_to_string(included).unwrap(), "version = 1\n");
}

async fn the_environment_is_built_from_a_short_list(mut lab: Lab) {
    let policy = "[cell]\nenv = ['EDITOR']\n[secret.key]\nfrom = 'env:LAB_KEY'\ninject = 'bearer'";
    for owner in OWNERS {
        lab.owner = owner;
        let mut run = lab.run_command(policy);
        run.envs([
            ("EDITOR", "ed"),
            ("DO_NOT_TRACK", "1"),
            ("LANG", "C"),
            ("TOKEN", "private"),
            ("LC_TOKEN", "private"),
        ]);
        let seen =
            Finished::of(run.args(["sh", "-c", "env; cat /proc/[0-9]*/environ; ! cat /proc/1/environ"])).ok();
        assert!(["EDITOR=ed\n", "DO_NOT_TRACK=1\n", "LANG=C\n"].iter().all(|it| seen.contains(it)), "{seen}");
        assert!(!seen.contains("private") && !seen.contains(KEY), "{seen}");
    }
}

async fn home_and_the_root_are_shared_only_when_named(lab: Lab) {
    let state = lab.path("work/state");
    let run_in = |directory: &std::path::Path, text: &str| {
        let policy = lab.policy(text);
        let mut run = lab.cellgate(&["run", "--policy", policy.to_str().unwrap(), "--", "pwd"]);
        Finished::of(run.current_dir(directory).env("CELLGATE_HOME", &state))
    };
    for directory in [lab.path("home"), "/".into()] {
        for policy in ["", "[cell]\nwrite = ['.']"] {
            let refused = run_in(&directory, policy);
            assert_eq!((refused.code, refused.stdout.as_str()), (Some(125), ""));
            assert!(refused.stderr.contains(&format!("write = [{directory:?}]")), "{}", refused.stderr);
        }
        assert_eq!(
            run_in(&directory, &format!("[cell]\nwrite = [{directory:?}]")).ok().trim_end(),
            directory.as_os_str()
        );
    }
}

async fn roots_cell_leaves_no_set_id_file(mut lab: Lab) {
    lab.owner = Owner::Root;
    fs::set_permissions(lab.path("work"), fs::Permissions::from_mode(0o700)).unwrap();
    check(
        &lab,
        "",
        &[
            ("cp /bin/sh shell && chmod 750 shell", true),
            ("chmod u+s shell", false),
            ("chmod g+s shell", false),
        ],
    );
    let shell = fs::metadata(lab.path("work/shell")).unwrap();
    assert_eq!((shell.uid(), shell.mode() & 0o7777), (0, 0o750));
}

/// ramfs has no idmapped mounts.
async fn any_file_system_can_hold_the_working_directory(mut lab: Lab) {
    for (kind, owner) in ["tmpfs", "ramfs"].into_iter().flat_map(|kind| OWNERS.map(|owner| (kind, owner))) {
        lab.owner = owner;
        mount(kind, lab.path("work"), kind, MountFlags::empty(), c"mode=0700").unwrap();
        check(
            &lab,
            "",
            &[("touch made", true), ("cat /etc/shadow", false), ("echo x >> policy.toml", false)],
        );
        assert!(lab.path("work/made").exists());
    }
    // Only the machine's root has an id to lose.
    assert_eq!(
        lab.run("", &["true"]).stderr.contains("has root's id"),
        lab.has_real_root_for("how the real root's id is treated")
    );
    assert_eq!(
        lab.run("[cell]\nnested_sandbox = true", &["true"]).code == Some(125),
        lab.has_real_root_for("how the real root's id is treated")
    );
}

async fn the_owner_needs_no_home(lab: Lab) {
    for home in [None, Some("/nonexistent"), Some("/usr/sbin"), Some("/")] {
        let mut run = lab.run_command("");
        run.env_remove("HOME")
            .envs(home.map(|home| ("HOME", home)))
            .env("CELLGATE_HOME", lab.path("home/state"));
        assert_eq!(
            Finished::of(run.args(["sh", "-c", "echo kept > ~/file && cat ~/file"])).ok(),
            "kept\n",
            "{home:?}"
        );
    }
}

async fn a_home_is_kept_between_runs_on_request(mut lab: Lab) {
    lab.write("home/.local/bin/tool", "#!/bin/sh\necho tool\n");
    for owner in OWNERS {
        lab.owner = owner;
        let policy = format!("[cell]\nhome = '~/kept-{owner:?}'");
        lab.run(&policy, &["sh", "-c", "echo mine > ~/.gitconfig"]).ok();
        let mut again = lab.run_command(&policy);
        again.env("PATH", format!("{}:/usr/bin:/bin", lab.path("home/.local/bin").display()));
        assert_eq!(Finished::of(again.args(["sh", "-c", "cat ~/.gitconfig; tool"])).ok(), "mine\ntool\n");
        lab.run("", &["sh", "-c", "! grep -s mine ~/.gitconfig"]).ok();
    }
}

async fn tools_in_the_home_are_shared_without_their_credentials(mut lab: Lab) {
    let (node, agent) = ("home/.nvm/versions/node/v1", "home/.local/share/agent/versions/1");
    lab.write(&format!("{node}/bin/tool"), "#!/bin/sh\ncat \"${0%/*}/../lib/part\"\n");
    lab.write(&format!("{node}/lib/part"), "part\n");
    lab.write("home/.cargo/bin/builder", "#!/bin/sh\necho builder\n");
    fs::create_dir_all(lab.path("home/.local/bin")).unwrap();
    symlink(lab.write(agent, "#!/bin/sh\necho agent\n"), lab.path("home/.local/bin/agent")).unwrap();
    let private = [
        &format!("{node}/etc/npmrc"),
        "home/.cargo/credentials.toml",
        "home/.local/share/agent/token",
        "home/.netrc",
    ];
    let private = private.map(|file| lab.write(file, "private").display().to_string()).join(" ");
    let directories = [&format!("{node}/bin"), "home/.cargo/bin", "home/.local/bin", "home"];
    let path = directories.map(|directory| lab.path(directory).display().to_string()).join(":");

    for owner in OWNERS {
        lab.owner = owner;
        let script =
            format!("tool; builder; agent; cat {private}; ! touch ~/.cargo/bin/new && ! mv ~/.cargo ~/moved");
        let mut run = lab.run_command("");
        run.env("PATH", format!("{path}:/usr/bin:/bin")).args(["sh", "-c", &script]);
        assert_eq!(Finished::of(&mut run).ok(), "part\nbuilder\nagent\n");
    }
}

async fn a_link_that_a_cell_could_have_planted_shares_nothing(lab: Lab) {
    let script = lab.write("home/private/deploy", "#!/bin/sh\necho deployed\n");
    symlink(&script, lab.path("work/run")).unwrap();
    assert_eq!(lab.run("", &["./run"]).code, Some(127));
    assert_eq!(lab.run("", &[script.to_str().unwrap()]).ok(), "deployed\n");
}

async fn the_hosts_resolver_settings_do_not_reach_the_cell(lab: Lab) {
    let etc = lab.path("own-etc");
    lab.write("own-etc/hosts", "192.0.2.1 api.test\n");
    lab.write("own-etc/nsswitch.conf", "hosts: resolve [!UNAVAIL=return] files\n");
    symlink("/run/systemd/resolve/absent.conf", etc.join("resolv.conf")).unwrap();
    mount_bind(etc, "/etc").unwrap();
    let address = lab.start("").resolve("api.test").unwrap();
    assert!(address.to_string().starts_with("198.1"), "{address}");
}

async fn a_kept_home_cannot_be_pointed_elsewhere(lab: Lab) {
    let policy = "[cell]\nhome = 'state/home'";
    check(&lab, policy, &[("mv state/home old", false), ("mv state old", false), ("touch ~/kept", true)]);
    check(&lab, policy, &[("test -e ~/kept", true)]);
}

async fn a_link_planted_in_a_project_shares_nothing_when_run_from_elsewhere(lab: Lab) {
    let private = lab.write("home/private/key", "private");
    lab.write("work/.git/HEAD", "");
    lab.write("work/sub/notes", "");
    for prefix in ["work/tools", "other/.venv"] {
        lab.write(&format!("{prefix}/bin/tool"), "#!/bin/sh\ncat \"${0%/*}/../lib64/part\"\n");
        lab.write(&format!("{prefix}/lib/part"), "part\n");
        symlink("lib", lab.path(&format!("{prefix}/lib64"))).unwrap();
        symlink(lab.path("home/private"), lab.path(&format!("{prefix}/share"))).unwrap();

        let mut run = lab.cellgate(&["run", "--", "sh", "-c", &format!("tool; ! cat {private:?}")]);
        run.env("PATH", format!("{}/bin:/usr/bin:/bin", lab.path(prefix).display()));
        assert_eq!(Finished::of(run.current_dir(lab.path("work/sub"))).ok(), "part\n", "{prefix}");
    }
}

async fn applications_data_stays_out_when_its_folder_is_a_link(lab: Lab) {
    let keyring = lab.write("data/local/share/keyring", "private");
    lab.write("data/local/bin/tool", "#!/bin/sh\necho tool\n");
    fs::remove_dir_all(lab.path("home/.local")).unwrap_or_default();
    symlink(lab.path("data/local"), lab.path("home/.local")).unwrap();

    let mut run = lab.run_command("");
    run.env("PATH", format!("{}:/usr/bin:/bin", lab.path("home/.local/bin").display()));
    assert_eq!(Finished::of(run.args(["sh", "-c", &format!("tool; ! cat {keyring:?}")])).ok(), "tool\n");
}

cellgate_lab::tests![
    only_the_declared_directories_are_shared,
    a_secret_stays_hidden_under_every_name,
    a_policy_cannot_be_changed_or_replaced,
    the_environment_is_built_from_a_short_list,
    home_and_the_root_are_shared_only_when_named,
    roots_cell_leaves_no_set_id_file,
    any_file_system_can_hold_the_working_directory,
    the_owner_needs_no_home,
    a_home_is_kept_between_runs_on_request,
    tools_in_the_home_are_shared_without_their_credentials,
    a_link_that_a_cell_could_have_planted_shares_nothing,
    the_hosts_resolver_settings_do_not_reach_the_cell,
    a_kept_home_cannot_be_pointed_elsewhere,
    a_link_planted_in_a_project_shares_nothing_when_run_from_elsewhere,
    applications_data_stays_out_when_its_folder_is_a_link,
];
