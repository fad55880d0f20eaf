//! Reads `[cell]` and `[upstream]`. Across sources, lists are joined and single values must agree.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use ipnet::{IpNet, Ipv4Net};

use super::draft::items;
use crate::diagnostic::Mistake;
use crate::pattern::{FilePattern, HostPattern, PortRange, parse_network};
use crate::secret::read::duration;
use crate::source::Location;
use crate::syntax::document::{Report, Table, Value};
use crate::syntax::{paths, words};
use crate::{
    CellLimits, CellSettings, CommitKey, Origin, ParentProxy, PathGlob, Publication, Recording, Secret,
    Selector, SharedPaths, UpstreamSettings,
};

const DEFAULT_POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);
const DEFAULT_BUFFER_MEMORY: ByteSize = ByteSize::mib(128);
const MAX_PUBLISHED_RANGE: u16 = 256;
const MAX_FORWARDED: usize = 64;
/// Where the cell's captured connections and its DNS arrive.
const OWN_PORTS: [u16; 2] = [1, 53];
/// Less than this would not let a shell start, and is more likely a forgotten unit.
const MIN_MEMORY: ByteSize = ByteSize::mib(16);
const MIN_SCRATCH: ByteSize = ByteSize::mib(1);
/// The most process ids that Linux has.
const MAX_COUNT: u64 = 1 << 22;

#[derive(Default)]
pub(super) struct CellDraft {
    keys_for_run: Vec<String>,
    read: SharedPaths,
    write: Option<SharedPaths>,
    devices: SharedPaths,
    writes_to_dot: bool,
    hide: Vec<FilePattern>,
    show: Vec<(FilePattern, Location)>,
    env: Vec<String>,
    set: BTreeMap<String, Single<String>>,
    home: Single<PathBuf>,
    nested_sandbox: Single<bool>,
    forward: Vec<(u16, Location)>,
    git_over_https: Vec<String>,
    publish: Vec<Publication>,
    publish_to_all_users: Single<bool>,
    address_pool: Single<Ipv4Net>,
    buffer_memory: Single<u64>,
    exec: Option<(Vec<Selector>, Location)>,
    write_git_settings: Single<bool>,
    pub(super) sign_commits: Single<Option<CommitKey>>,
    memory: Single<u64>,
    processes: Single<u64>,
    cpus: Single<u64>,
    scratch: Single<u64>,
    lifetime: Single<Duration>,
    record_arguments: Single<bool>,
    record_changes: Single<bool>,
    record_writers: Single<bool>,
    record_reads: Single<bool>,
}

#[derive(Default)]
pub(super) struct UpstreamDraft {
    ca_files: Vec<PathBuf>,
    known_hosts: Option<Vec<PathBuf>>,
    pub(super) known_hosts_place: Option<Location>,
    proxy: Single<Origin>,
    pub(super) proxy_secret: Single<String>,
    direct: Vec<HostPattern>,
    /// Keys that mean nothing without `proxy`.
    needing_proxy: Vec<Location>,
    names_proxy: bool,
}

/// A setting that can have one value, and where it got it.
pub(super) type Single<T> = Option<(T, Location)>;

impl CellDraft {
    pub(super) fn read(&mut self, mut table: Table<'_>) {
        self.keys_for_run.extend(
            table
                .keys()
                .filter(|key| !["address_pool", "buffer_memory", "sign_commits"].contains(key))
                .map(str::to_owned),
        );
        let path = |value: Value<'_>| value.parse(|text| paths::absolute(text, value.working_directory()));
        let pattern =
            |value: Value<'_>| value.parse(|text| FilePattern::parse(value.working_directory(), text));
        items(&mut table, "read").for_each(|item| share(&mut self.read, item));
        items(&mut table, "devices").for_each(|item| share(&mut self.devices, item));
        if let Some(list) = table.take("write") {
            let write = self.write.get_or_insert_default();
            for item in list.items().into_iter().filter(|item| item.text().is_some()) {
                self.writes_to_dot |= item.text().is_some_and(|text| Path::new(text) == Path::new("."));
                share(write, item);
            }
        }
        self.hide.extend(items(&mut table, "hide").filter_map(pattern));
        self.show.extend(items(&mut table, "show").filter_map(|item| Some((pattern(item)?, item.place()))));
        self.env.extend(items(&mut table, "env").filter_map(|item| item.parse(passed_variable)));
        for (name, value) in
            table.take("set").and_then(Value::table).into_iter().flat_map(Table::into_entries)
        {
            if let Some(name) = value.check(passed_variable(name)) {
                set_once(self.set.entry(name).or_default(), Some(value), variable_value);
            }
        }
        self.git_over_https.extend(items(&mut table, "git_over_https").filter_map(|item| item.parse(remote)));
        for item in items(&mut table, "forward") {
            let ports = item.parse_number(forwarded).into_iter().flatten();
            self.forward.extend(ports.map(|port| (port, item.place())));
        }
        self.publish
            .extend(items(&mut table, "publish").filter_map(|item| item.parse_number(published)).flatten());
        set_once(&mut self.publish_to_all_users, table.take("publish_to_all_users"), Value::flag);
        set_once(&mut self.home, table.take("home"), path);
        set_once(&mut self.nested_sandbox, table.take("nested_sandbox"), Value::flag);
        set_once(&mut self.address_pool, table.take("address_pool"), |value| value.parse(address_pool));
        if let Some(list) = table.take("exec") {
            let (programs, _) = self.exec.get_or_insert((Vec::new(), list.place()));
            if list.items().is_empty() {
                list.reject::<()>(Mistake::new(
                    "this list is empty, so not even the command could start",
                    "list the programs, or leave `exec` out",
                ));
            }
            programs.extend(
                list.items()
                    .into_iter()
                    .filter_map(|item| item.parse(|text| startable(item.working_directory(), text))),
            );
        }
        set_once(&mut self.write_git_settings, table.take("write_git_settings"), Value::flag);
        set_once(&mut self.sign_commits, table.take("sign_commits"), commit_key);
        self.read_limits(&mut table);
        set_once(&mut self.record_arguments, table.take("record_arguments"), Value::flag);
        set_once(&mut self.record_changes, table.take("record_changes"), Value::flag);
        set_once(&mut self.record_writers, table.take("record_writers"), Value::flag);
        set_once(&mut self.record_reads, table.take("record_reads"), Value::flag);
        table.finish();
    }

    fn read_limits(&mut self, table: &mut Table<'_>) {
        let size = |least| move |value: Value<'_>| value.parse_number(|text| size_from(least, text));
        set_once(&mut self.memory, table.take("memory"), size(MIN_MEMORY));
        set_once(&mut self.buffer_memory, table.take("buffer_memory"), size(MIN_MEMORY));
        set_once(&mut self.processes, table.take("processes"), |value| value.parse_number(count));
        set_once(&mut self.cpus, table.take("cpus"), |value| value.parse_number(count));
        set_once(&mut self.scratch, table.take("scratch"), size(MIN_SCRATCH));
        set_once(&mut self.lifetime, table.take("lifetime"), |value| value.parse(lifetime));
    }

    /// Where `set` gives this variable a value.
    pub(super) fn sets(&self, name: &str) -> Option<&Location> {
        self.set.get(name)?.as_ref().map(|(_, place)| place)
    }

    /// Keys that the rest of the table leaves nothing to do.
    fn report_idle_keys(&self, report: &Report) {
        let writes_nothing = self.write.as_ref().is_some_and(SharedPaths::is_empty) && self.home.is_none();
        let skips_changes = matches!(self.record_changes, Some((false, _)));
        for (setting, is_idle, cause, fix) in [
            (
                &self.publish_to_all_users,
                self.publish.is_empty(),
                "no port is published",
                "add publish = [PORT]",
            ),
            (&self.write_git_settings, writes_nothing, "`write` is empty", "list the repository in `write`"),
            (&self.record_writers, skips_changes, "`record_changes` is false", "remove `record_changes`"),
        ] {
            if let Some((true, place)) = setting.as_ref().filter(|_| is_idle) {
                let mistake = Mistake::new(
                    format!("this has no effect, since {cause}"),
                    format!("{fix}, or remove this key"),
                );
                report.push(mistake.error_at(place));
            }
        }
        for (name, (_, place)) in
            self.env.iter().filter_map(|name| Some((name, self.set.get(name)?.as_ref()?)))
        {
            let cause = format!("{name} is in `env` too, and cannot be both passed in and set");
            report.push(Mistake::new(cause, "remove one of the two").error_at(place));
        }
        for (port, place) in
            self.forward.iter().filter(|(port, _)| self.publish.iter().any(|it| it.cell == *port))
        {
            let cause = format!("port {port} of the cell is published too, and cannot lead both ways");
            report.push(Mistake::new(cause, "remove one of the two").error_at(place));
        }
        if let Some((_, place)) = self.forward.get(MAX_FORWARDED) {
            let cause = format!("at most {MAX_FORWARDED} ports can be forwarded");
            report.push(Mistake::new(cause, "reach the others as host.cellgate.internal").error_at(place));
        }
        for (pattern, place) in self.show.iter().filter(|(pattern, _)| self.hide.contains(pattern)) {
            let cause = format!("`{pattern}` is in `hide` too, so it is never shown");
            report.push(Mistake::new(cause, "remove one of the two").error_at(place));
        }
    }

    pub(super) fn finish(self, working_directory: &Path, report: &Report) -> CellSettings {
        self.report_idle_keys(report);
        let default_write = match paths::absolute(".", working_directory) {
            _ if self.write.is_some() && !self.writes_to_dot => None,
            found => found.map_err(|mistake| report.push(mistake.error_near(None))).ok(),
        };
        let write = self.write.unwrap_or_else(|| SharedPaths {
            paths: Vec::from_iter(default_write.clone()),
            globs: Vec::new(),
        });
        let nested_sandbox = value_of(self.nested_sandbox).unwrap_or(false);
        if let Some((_, place)) = self.exec.as_ref().filter(|_| nested_sandbox) {
            let cause = "`exec` cannot hold in a cell that may mount files, as `nested_sandbox` lets it";
            report.push(Mistake::new(cause, "remove one of the two").error_at(place));
        }
        if let (Some(_), Some((Some(_), place))) = (&self.exec, &self.sign_commits) {
            let cause = "git signs through a shell script, which `exec` keeps from starting";
            report.push(Mistake::new(cause, "remove one of the two").error_at(place));
        }
        CellSettings {
            keys_for_run: distinct(self.keys_for_run),
            read: sorted(self.read),
            write: sorted(write),
            devices: sorted(self.devices),
            default_write,
            hide: self.hide,
            show: self.show.into_iter().map(|(pattern, _)| pattern).collect(),
            env: distinct(self.env),
            set: self.set.into_iter().filter_map(|(name, value)| Some((name, value_of(value)?))).collect(),
            home: value_of(self.home),
            nested_sandbox,
            git_over_https: distinct(self.git_over_https),
            forward: distinct(self.forward.into_iter().map(|(port, _)| port).collect()),
            publish: distinct(self.publish),
            publish_to_all_users: value_of(self.publish_to_all_users).unwrap_or(false),
            address_pool: value_of(self.address_pool).unwrap_or(DEFAULT_POOL),
            buffer_memory: value_of(self.buffer_memory).unwrap_or(DEFAULT_BUFFER_MEMORY.as_u64()),
            exec: value_of(self.exec).map(distinct),
            write_git_settings: value_of(self.write_git_settings).unwrap_or(false),
            sign_commits: value_of(self.sign_commits).flatten(),
            limits: CellLimits {
                memory: value_of(self.memory),
                processes: value_of(self.processes),
                cpus: value_of(self.cpus),
                scratch: value_of(self.scratch),
                lifetime: value_of(self.lifetime),
            },
            recording: Recording {
                arguments: value_of(self.record_arguments).unwrap_or(false),
                changes: value_of(self.record_changes).unwrap_or(true),
                writers: value_of(self.record_writers).unwrap_or(false),
                reads: value_of(self.record_reads).unwrap_or(false),
            },
        }
    }
}

impl UpstreamDraft {
    pub(super) fn read(&mut self, mut table: Table<'_>) {
        let path = |value: Value<'_>| value.parse(|text| paths::absolute(text, value.directory()));
        self.ca_files.extend(items(&mut table, "ca_files").filter_map(path));
        if let Some(list) = table.take("known_hosts") {
            if list.items().is_empty() {
                let fix = "name a file, or leave `known_hosts` out for your own";
                list.reject::<()>(Mistake::new("this list is empty, so no host would be known", fix));
            }
            self.known_hosts_place = Some(list.place());
            self.known_hosts.get_or_insert_default().extend(list.items().into_iter().filter_map(path));
        }
        let (proxy, secret, direct) = (table.take("proxy"), table.take("proxy_secret"), table.take("direct"));
        self.names_proxy |= proxy.is_some();
        self.needing_proxy.extend([secret, direct].into_iter().flatten().map(Value::place));
        set_once(&mut self.proxy, proxy, proxy_origin);
        set_once(&mut self.proxy_secret, secret, |value| value.text().map(str::to_owned));
        self.direct.extend(
            direct.into_iter().flat_map(Value::items).filter_map(|item| item.parse(HostPattern::parse)),
        );
        table.finish();
    }

    pub(super) fn finish(self, secret: Option<Arc<Secret>>, report: &Report) -> UpstreamSettings {
        for place in self.needing_proxy.iter().filter(|_| !self.names_proxy) {
            let fix = "add proxy = \"http://HOST:PORT\", or remove this key";
            report.push(Mistake::new("there is no parent proxy for this to apply to", fix).error_at(place));
        }
        UpstreamSettings {
            ca_files: distinct(self.ca_files),
            known_hosts: self.known_hosts.map(distinct),
            proxy: self.proxy.map(|(origin, _)| ParentProxy {
                origin,
                secret,
                direct: distinct(self.direct),
            }),
        }
    }
}

pub(super) fn set_once<'a, T: PartialEq>(
    slot: &mut Single<T>,
    value: Option<Value<'a>>,
    read: impl FnOnce(Value<'a>) -> Option<T>,
) {
    let Some((value, new)) = value.and_then(|value| Some((value, read(value)?))) else { return };
    match slot {
        // The owner's file overrides a preset.
        Some(_) if value.place().is_in_preset() => {}
        Some((old, place)) if *old != new && !place.is_in_preset() => {
            value.reject::<()>(Mistake::new(
                format!("this is set differently at {place}"),
                "keep only one of them",
            ));
        }
        _ => *slot = Some((new, value.place())),
    }
}

fn value_of<T>(setting: Single<T>) -> Option<T> {
    setting.map(|(value, _)| value)
}

/// `true`, `false` or a secret's name.
fn commit_key(value: Value<'_>) -> Option<Option<CommitKey>> {
    if value.is_text() {
        return value.parse(words::label).map(|name| Some(CommitKey::Secret(name)));
    }
    value.flag().map(|signs| signs.then_some(CommitKey::Owners))
}

fn passed_variable(text: &str) -> Result<String, Mistake> {
    if matches!(text, "HOME" | "LOGNAME" | "PWD" | "USER") {
        return Err(Mistake::new(
            format!("{text} cannot be passed in or set, since the cell has its own"),
            "remove it",
        ));
    }
    words::variable_name(text)
}

fn variable_value(value: Value<'_>) -> Option<String> {
    value.parse_number(|text| match text.contains('\0') {
        true => Err(Mistake::new("a variable cannot hold a NUL", "remove it")),
        false => Ok(text.to_owned()),
    })
}

fn startable(folder: &Path, text: &str) -> Result<Selector, Mistake> {
    if text == "*" {
        return Err(Mistake::new("`exec` cannot list \"*\"", "leave `exec` out, and any program may start"));
    }
    Selector::parse_in(folder, text)
}

fn size_from(least: ByteSize, text: &str) -> Result<u64, Mistake> {
    let size = text.parse::<ByteSize>().ok().filter(|&size| size >= least && size <= ByteSize::pib(1));
    size.map(|size| size.as_u64()).ok_or_else(|| {
        Mistake::new(format!("`{text}` is not a size from {least} to 1 PiB"), "write one such as \"2 GiB\"")
    })
}

fn count(text: &str) -> Result<u64, Mistake> {
    text.parse().ok().filter(|count| (1..=MAX_COUNT).contains(count)).ok_or_else(|| {
        let cause = format!("`{text}` is not a number from 1 to {MAX_COUNT}");
        Mistake::new(cause, "leave the key out for no limit")
    })
}

fn lifetime(text: &str) -> Result<Duration, Mistake> {
    match duration(text)? {
        Duration::ZERO => {
            Err(Mistake::new("the cell would end at once", "leave `lifetime` out for no limit"))
        }
        lifetime => Ok(lifetime),
    }
}

fn proxy_origin(value: Value<'_>) -> Option<Origin> {
    let text = value.text()?;
    if text.contains('@') {
        let fix = "keep USER:PASSWORD in a secret, and name it with proxy_secret = \"NAME\"";
        return value.reject_unquoted(Mistake::new("the proxy's URL holds credentials", fix));
    }
    let url = url::Url::parse(text).ok().filter(|url| url.scheme() == "http" && url.path() == "/");
    url.and_then(|url| {
        Some(Origin { host: url.host_str()?.parse().ok()?, port: url.port_or_known_default()? })
    })
    .or_else(|| {
        value.reject(Mistake::new(
            format!("`{text}` is not the URL of an HTTP proxy"),
            "write \"http://HOST:PORT\"",
        ))
    })
}

fn share(shared: &mut SharedPaths, item: Value<'_>) {
    let Some(text) = item.text() else { return };
    match PathGlob::parse(item.working_directory(), text) {
        Some(glob) => shared.globs.extend(item.check(glob)),
        None => shared.paths.extend(item.check(paths::absolute(text, item.working_directory()))),
    }
}

fn sorted(SharedPaths { paths, globs }: SharedPaths) -> SharedPaths {
    SharedPaths { paths: distinct(paths), globs: distinct(globs) }
}

fn published(text: &str) -> Result<Vec<Publication>, Mistake> {
    if text.contains(':') {
        let mapping =
            text.parse().map_err(|fix| Mistake::new(format!("`{text}` is not a pair of ports"), fix));
        return mapping.map(|mapping| vec![mapping]);
    }
    let PortRange { first, last } = PortRange::parse(text)?;
    if last - first >= MAX_PUBLISHED_RANGE {
        let cause = format!("a published range can have at most {MAX_PUBLISHED_RANGE} ports");
        return Err(Mistake::new(cause, "list the ports that the cell listens on"));
    }
    Ok((first..=last).map(|port| Publication { cell: port, host: port }).collect())
}

fn remote(text: &str) -> Result<String, Mistake> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./~".contains(&byte));
    if !is_plain || text.starts_with('/') || text.is_empty() {
        return Err(Mistake::new(
            "this is not a host or a repository",
            r#"write "github.com" or "github.com/acme/widgets""#,
        ));
    }
    Ok(text.to_owned())
}

fn forwarded(text: &str) -> Result<std::ops::RangeInclusive<u16>, Mistake> {
    let PortRange { first, last } = PortRange::parse(text)?;
    match OWN_PORTS.into_iter().find(|port| (first..=last).contains(port)) {
        Some(port) => Err(Mistake::new(format!("port {port} of the cell is cellgate's own"), "leave it out")),
        None => Ok(first..=last),
    }
}

fn address_pool(text: &str) -> Result<Ipv4Net, Mistake> {
    let is_routable = |pool: &Ipv4Net| !matches!(pool.addr().octets(), [0 | 127 | 224..=239, ..]);
    match parse_network(text)? {
        IpNet::V4(pool) if (8..=24).contains(&pool.prefix_len()) && is_routable(&pool) => Ok(pool),
        _ => Err(Mistake::new(
            format!("`{text}` cannot be the address pool"),
            "write an IPv4 range from /8 to /24 that is not loopback or multicast, such as \"100.64.0.0/16\"",
        )),
    }
}

fn distinct<T: Ord>(mut entries: Vec<T>) -> Vec<T> {
    entries.sort();
    entries.dedup();
    entries
}
