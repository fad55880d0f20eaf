//! The shell script by which a guest installs its own certificate and placeholders.

use cellgate_certs::{Authority, Trust};
use cellgate_policy_lang::shell_string;

use crate::checkpoint::Snapshot;

const FUNCTIONS: &str = include_str!("setup.sh");

pub(super) fn script(snapshot: &Snapshot, authority: &Authority) -> String {
    let trust =
        Trust::variable_names().map(|name| format!("export {name}=\"$cellgate_folder/ca-bundle.pem\"\n"));
    let files = [
        ("ca.pem", authority.certificate_pem()),
        ("ca-bundle.pem", Trust::bundle(authority, &snapshot.roots)),
        ("known_hosts", known_hosts(snapshot, authority)),
        ("variables", trust.collect::<String>() + &exports(snapshot)),
    ];
    let files =
        files.map(|(name, text)| format!("cellgate_file {name} {} &&\n", shell_string(&text))).concat();
    let in_home = snapshot.vault.placeholder_files().into_iter().map(|(path, content)| {
        let [path, content] =
            [path.to_string_lossy(), String::from_utf8_lossy(&content)].map(|it| shell_string(&it));
        format!("cellgate_home_file {path} {content} &&\n")
    });
    // In braces, so that a download which was cut short does nothing.
    format!("{{\n{FUNCTIONS}\ncellgate_begin &&\n{files}{}cellgate_finish\n}}\n", in_home.collect::<String>())
}

pub(super) fn exports(snapshot: &Snapshot) -> String {
    let export = |(name, value): (String, String)| format!("export {name}={}\n", shell_string(&value));
    snapshot.vault.placeholder_variables().into_iter().map(export).collect()
}

pub(super) fn known_hosts(snapshot: &Snapshot, authority: &Authority) -> String {
    snapshot
        .policy
        .ssh_setup(|| authority.ssh_public_key())
        .map(|setup| setup.known_hosts())
        .unwrap_or_default()
}
