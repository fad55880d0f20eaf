//! Each package is built, installed away from the checkout, and runs the demo for an ordinary user.

use std::process::Command;

use cellgate_lab::{Finished, Lab};

/// Takes the place of `/usr`, `/etc` and `/var` in the lab's own mounts, so that the machine keeps nothing.
const OVERLAYS: &str = "mkdir layers; mount -t tmpfs layers layers
    for top in usr etc var; do
        mkdir layers/$top layers/$top-work
        mount -t overlay $top -o lowerdir=/$top,upperdir=layers/$top,workdir=layers/$top-work /$top
    done";
const CARRIED: &str =
    "ls share/man/man1/cellgate-run.1.gz share/bash-completion/completions/cellgate share/zsh/*/_cellgate \
    lib/systemd/system/cellgate.service lib/systemd/user/cellgate.service
    grep -q \"$PWD/bin/cellgate\" share/cellgate/apparmor lib/systemd/system/cellgate.service";

async fn each_package_installs_and_runs_the_demo(lab: Lab) {
    let (packages, tools) = (lab.path("packages"), std::env::var("CELLGATE_TOOLS").unwrap());
    let mut build = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/build"));
    build.arg(&packages).env("CELLGATE_BINARY", lab.path("bin/cellgate")).env("CARGO_NET_OFFLINE", "true");
    Finished::of(&mut build).ok();
    let as_root =
        |script: &str| Finished::of(Command::new("sh").args(["-ec", script]).current_dir(&packages)).ok();
    let demo = |command: &str| {
        let printed = Finished::of(lab.command("sh").args(["-ec", &format!("{command} demo")])).ok();
        assert!(printed.contains("host_not_allowed"), "{command}: {printed}");
    };
    as_root(
        "sha256sum --quiet --check SHA256SUMS; jq -e '.components[] | select(.name == \"rustls\")' *.cdx.json",
    );

    demo(&format!("uvx --offline --from {packages:?}/*.whl cellgate"));
    demo(&format!("/usr/bin/pipx install --pip-args=--no-index {packages:?}/*.whl; ~/.local/bin/cellgate"));
    // The loader fails on any symbol that this glibc lacks.
    let old = format!("{tools}/oldest-glibc/x86_64-conda-linux-gnu/sysroot/lib64");
    as_root(&format!(
        "LD_BIND_NOW=1 {old}/ld-linux-x86-64.so.2 --library-path {old}:{tools}/oldest-glibc/lib ../bin/cellgate --version"
    ));

    if lab.has_real_root_for("the system's packages") {
        as_root(OVERLAYS);
        for (install, prefix, remove) in [
            (
                "tar -C /usr/local --strip-components=1 --keep-directory-symlink -xf *.tar.gz",
                "/usr/local",
                "rm /usr/local/bin/cellgate",
            ),
            ("dpkg -i *.deb", "/usr", "dpkg -r cellgate"),
            ("rpm --dbpath /var/rpm --nodeps -i *.rpm", "/usr", "rpm --dbpath /var/rpm -e cellgate"),
        ] {
            as_root(&format!("{install}; cd {prefix}; {CARRIED}"));
            demo(&format!("{prefix}/bin/cellgate"));
            as_root(&format!("{remove}; test ! -e {prefix}/bin/cellgate"));
        }
    }
}

cellgate_lab::tests![each_package_installs_and_runs_the_demo];
