//! Compares all that is not a rule: secrets, `[cell]` and `[upstream]`.

use std::collections::BTreeSet;

use super::{Direction, Finding, Topic};
use crate::text::{toml_list, toml_string};
use crate::{
    CellLimits, CellSettings, CommitKey, ParentProxy, Policy, Recording, SecretSource, SelectorKind,
    UpstreamSettings,
};

/// Whether a setting lets a cell do more is known for some; a change in any other may widen.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct Setting {
    text: String,
    is_permission: bool,
}

pub(super) fn compare(old: &Policy, new: &Policy) -> Vec<Finding> {
    let (before, after) = (settings(old), settings(new));
    let finding = |setting: &Setting, direction, verb: &str| {
        if setting.is_permission {
            Finding { topic: Topic::Settings, direction, text: setting.text.clone() }
        } else {
            Finding {
                topic: Topic::Doubt,
                direction: Direction::Wider,
                text: format!("{verb} {}", setting.text),
            }
        }
    };
    let mut findings: Vec<_> =
        after.difference(&before).map(|one| finding(one, Direction::Wider, "now")).collect();
    findings.extend(before.difference(&after).map(|one| finding(one, Direction::Narrower, "was")));
    findings.extend(compare_hidden(old, new));
    findings.extend(unlocked(&old.cell, &new.cell));
    findings.extend(compare_secrets(old, new));
    findings.extend(newly_named(old, new));
    findings
}

/// Unlike any other entry of a list, one of `hide` takes something away.
fn compare_hidden<'a>(old: &'a Policy, new: &'a Policy) -> impl Iterator<Item = Finding> + 'a {
    [(old, new, Direction::Wider), (new, old, Direction::Narrower)].into_iter().flat_map(
        |(hiding, showing, direction)| {
            let shown = hiding.cell.hide.iter().filter(|pattern| !showing.cell.hide.contains(pattern));
            shown.map(move |pattern| Finding {
                topic: Topic::Settings,
                direction,
                text: format!("[cell] reading {pattern}, which `hide` forbids"),
            })
        },
    )
}

/// An entry of `read` within a writable folder takes something away too.
fn unlocked(old: &CellSettings, new: &CellSettings) -> Vec<Finding> {
    let (kept, writable): (Vec<String>, _) = (new.read.entries().collect(), new.write.tops());
    let is_unlocked = |(entry, top): &(String, std::path::PathBuf)| {
        let is_around =
            |folder: &std::path::PathBuf| top.starts_with(folder) && std::path::Path::new(entry) != folder;
        !kept.contains(entry) && writable.iter().any(is_around)
    };
    let finding = |(entry, _)| Finding {
        topic: Topic::Settings,
        direction: Direction::Wider,
        text: format!("[cell] changing {entry}, which `read` kept read-only"),
    };
    old.read.entries().zip(old.read.tops()).filter(is_unlocked).map(finding).collect()
}

/// Naming a program has effects of its own, even in a rule that denies it or that changes nothing.
fn newly_named<'a>(old: &'a Policy, new: &'a Policy) -> impl Iterator<Item = Finding> + 'a {
    let added = new.selectors.iter().filter(|selector| old.selectors.binary_search(selector).is_err());
    added.filter_map(|selector| {
        let text = match selector.kind() {
            // What is on `PATH` is shared anyway.
            SelectorKind::Name(_) => return None,
            SelectorKind::Path(_) | SelectorKind::Glob => {
                format!("reading {selector}, which `programs` names")
            }
            SelectorKind::Package(_) => format!("installing {selector}, which `programs` names"),
        };
        Some(Finding { topic: Topic::Settings, direction: Direction::Wider, text })
    })
}

/// Its file is kept from the cell only while the secret is declared.
fn is_in_a_file(source: &SecretSource) -> bool {
    matches!(source, SecretSource::File(_) | SecretSource::Dotenv { .. } | SecretSource::Field { .. })
}

fn compare_secrets(old: &Policy, new: &Policy) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (ours, theirs, direction, verb) in
        [(new, old, Direction::Wider, "now"), (old, new, Direction::Narrower, "was")]
    {
        for secret in &ours.secrets {
            let name = secret.name();
            let Some(namesake) = theirs.secrets.iter().find(|other| other.name() == name) else {
                // Fetching it runs each command in these, and sends it to each address.
                let fetching = [("from", Some(secret.source().in_full()))].into_iter();
                for (key, value) in fetching.chain(secret.kind().settings()) {
                    let text = value.map(|value| format!("[secret.{name}] {key} = {value}"));
                    findings.extend(text.map(|text| Finding { topic: Topic::Secrets, direction, text }));
                }
                let is_gone = direction == Direction::Narrower;
                for source in secret.all_sources().filter(|source| is_gone && is_in_a_file(source)) {
                    let text = format!("without [secret.{name}], nothing keeps {source} from the cell");
                    findings.push(Finding { topic: Topic::Doubt, direction: Direction::Wider, text });
                }
                continue;
            };
            let their_settings = namesake.settings();
            for (key, value) in secret.settings().into_iter().filter(|one| !their_settings.contains(one)) {
                let text = format!("{verb} [secret.{name}] {key} = {value}");
                findings.push(Finding { topic: Topic::Doubt, direction: Direction::Wider, text });
            }
        }
    }
    findings
}

/// The structs are taken apart in full, so that a new setting cannot be left out by mistake.
fn settings(policy: &Policy) -> BTreeSet<Setting> {
    let CellSettings {
        keys_for_run: _,
        read,
        write,
        devices,
        default_write,
        hide: _,
        show,
        env,
        set,
        home,
        nested_sandbox,
        forward,
        git_over_https,
        publish,
        publish_to_all_users,
        address_pool,
        buffer_memory,
        exec,
        write_git_settings,
        sign_commits,
        limits,
        recording,
    } = &policy.cell;
    let UpstreamSettings { ca_files, known_hosts, proxy } = &policy.upstream;
    let mut permissions = Vec::new();
    for (key, shared) in [("read", read), ("write", write), ("devices", devices)] {
        permissions.extend(shared.entries().map(|entry| format!("[cell] {key} = {entry}")));
    }
    for (key, paths) in [("[cell] home", home.as_slice()), ("[upstream] ca_files", ca_files)] {
        permissions.extend(paths.iter().map(|path| format!("{key} = {}", path.display())));
    }
    // Only a policy that names it may have the owner's home, or `/`, as its working directory.
    let is_guarded =
        |path: &std::path::PathBuf| path.parent().is_none() || std::env::home_dir().as_ref() == Some(path);
    let lifts_guard = default_write.is_none() && write.paths.iter().any(is_guarded);
    permissions.extend(lifts_guard.then(|| "[cell] write names the home or root directory".to_owned()));
    permissions.extend(
        policy
            .rules
            .for_unmatched()
            .map(|rule| format!("unmatched = \"{}\"", if rule.is_ask() { "ask" } else { "observe" })),
    );
    permissions.extend(show.iter().map(|pattern| format!("[cell] show = {pattern}")));
    permissions.extend(env.iter().map(|name| format!("[cell] env = {name}")));
    permissions.extend(git_over_https.iter().map(|remote| format!("[cell] git_over_https = {remote}")));
    permissions.extend(forward.iter().map(|port| format!("[cell] forward = {port}")));
    permissions.extend(publish.iter().map(|port| format!("[cell] publish = {port}")));
    permissions.extend(publish_to_all_users.then(|| "[cell] publish_to_all_users = true".to_owned()));
    permissions.extend(nested_sandbox.then(|| "[cell] nested_sandbox = true".to_owned()));
    permissions.extend(write_git_settings.then(|| "[cell] write_git_settings = true".to_owned()));
    permissions.extend(sign_commits.iter().map(|key| match key {
        CommitKey::Owners => "[cell] sign_commits = true".to_owned(),
        CommitKey::Secret(name) => format!("[cell] sign_commits = {}", toml_string(name)),
    }));
    permissions.extend(unrecorded(*recording));

    let mut others = vec![
        format!("[cell] address_pool = {address_pool}"),
        format!("[cell] buffer_memory = {buffer_memory}"),
    ];
    // Taking a variable away can turn a program's safeguard off, as giving one can.
    others.extend(set.iter().map(|(name, value)| format!("[cell] set.{name} = {}", toml_string(value))));
    // Without it the owner's own files count, which may know other keys.
    others.extend(
        known_hosts.iter().flatten().map(|path| format!("[upstream] known_hosts = {}", path.display())),
    );
    others.extend(policy.log.described());
    others.extend(exec.iter().map(|programs| format!("[cell] exec = {}", toml_list(programs))));
    others.extend(limits_set(*limits));
    if let Some(ParentProxy { origin, secret, direct }) = proxy {
        others.push(format!("[upstream] proxy = http://{origin}"));
        others.extend(secret.iter().map(|secret| format!("[upstream] proxy_secret = {}", secret.name())));
        others.extend(direct.iter().map(|host| format!("[upstream] direct = {host}")));
    }
    let permissions = permissions.into_iter().map(|text| Setting { text, is_permission: true });
    permissions.chain(others.into_iter().map(|text| Setting { text, is_permission: false })).collect()
}

fn unrecorded(Recording { arguments, changes, writers, reads }: Recording) -> impl Iterator<Item = String> {
    let kinds = [("arguments", arguments), ("changes", changes), ("writers", writers), ("reads", reads)];
    kinds.into_iter().filter(|(_, is_on)| !is_on).map(|(kind, _)| format!("[cell] record_{kind} = false"))
}

fn limits_set(limits: CellLimits) -> impl Iterator<Item = String> {
    let CellLimits { memory, processes, cpus, scratch, lifetime } = limits;
    let numbers = [("memory", memory), ("processes", processes), ("cpus", cpus), ("scratch", scratch)];
    let numbers = numbers.into_iter().filter_map(|(key, value)| Some(format!("[cell] {key} = {}", value?)));
    numbers.chain(lifetime.map(|lifetime| format!("[cell] lifetime = {}s", lifetime.as_secs())))
}
