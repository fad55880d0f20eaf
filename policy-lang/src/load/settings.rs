//! Reads `[cell]` and `[upstream]`. Across sources, lists are joined and single values must agree.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net};

use super::document::{Report, Table, Value};
use super::draft::items;
use super::{paths, words};
use crate::diagnostic::Mistake;
use crate::pattern::{HostPattern, PortRange, parse_network};
use crate::source::Place;
use crate::{CellSettings, Origin, ParentProxy, Secret, UpstreamSettings};

const DEFAULT_POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);
const MAX_PUBLISHED_RANGE: u16 = 256;

#[derive(Default)]
pub(super) struct CellDraft {
    read: Vec<PathBuf>,
    write: Option<Vec<PathBuf>>,
    writes_to_dot: bool,
    env: Vec<String>,
    home: Single<PathBuf>,
    nested_sandbox: Single<bool>,
    publish: Vec<u16>,
    address_pool: Single<Ipv4Net>,
}

#[derive(Default)]
pub(super) struct UpstreamDraft {
    ca_files: Vec<PathBuf>,
    proxy: Single<Origin>,
    pub(super) proxy_secret: Single<String>,
    direct: Vec<HostPattern>,
    /// Keys that mean nothing without `proxy`.
    needing_proxy: Vec<Place>,
    names_proxy: bool,
}

/// A setting that can have one value, and where it got it.
pub(super) type Single<T> = Option<(T, Place)>;

impl CellDraft {
    pub(super) fn read(&mut self, mut table: Table<'_>) {
        let path = |value: Value<'_>| value.parse(|text| paths::absolute(text, Path::new(".")));
        self.read.extend(items(&mut table, "read").filter_map(path));
        if let Some(list) = table.take("write") {
            let write = self.write.get_or_insert_default();
            for (item, directory) in list.items().into_iter().filter_map(|item| Some((item, path(item)?))) {
                self.writes_to_dot |= item.text().is_some_and(|text| Path::new(text) == Path::new("."));
                write.push(directory);
            }
        }
        self.env.extend(items(&mut table, "env").filter_map(|item| item.parse(words::variable_name)));
        self.publish
            .extend(items(&mut table, "publish").filter_map(|item| item.parse_number(published)).flatten());
        set_once(&mut self.home, table.take("home"), path);
        set_once(&mut self.nested_sandbox, table.take("nested_sandbox"), Value::flag);
        set_once(&mut self.address_pool, table.take("address_pool"), |value| value.parse(address_pool));
        table.refuse_unbuilt(
            "exec",
            "remove it: `programs` in each rule says which programs may use the network",
        );
        table.finish();
    }

    pub(super) fn finish(self, report: &Report) -> CellSettings {
        let write_is_default = self.write.is_none() || self.writes_to_dot;
        let write = self.write.unwrap_or_else(|| match paths::absolute(".", Path::new(".")) {
            Ok(working_directory) => vec![working_directory],
            Err(mistake) => {
                report.push(mistake.error_near(None));
                Vec::new()
            }
        });
        CellSettings {
            read: distinct(self.read),
            write: distinct(write),
            write_is_default,
            env: distinct(self.env),
            home: self.home.map(|(home, _)| home),
            nested_sandbox: self.nested_sandbox.is_some_and(|(allowed, _)| allowed),
            publish: distinct(self.publish),
            address_pool: self.address_pool.map_or(DEFAULT_POOL, |(pool, _)| pool),
        }
    }
}

impl UpstreamDraft {
    pub(super) fn read(&mut self, mut table: Table<'_>) {
        let path = |value: Value<'_>| value.parse(|text| paths::absolute(text, value.directory()));
        self.ca_files.extend(items(&mut table, "ca_files").filter_map(path));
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

fn published(text: &str) -> Result<std::ops::RangeInclusive<u16>, Mistake> {
    let PortRange { first, last } = PortRange::parse(text)?;
    if last - first >= MAX_PUBLISHED_RANGE {
        let cause = format!("a published range can have at most {MAX_PUBLISHED_RANGE} ports");
        return Err(Mistake::new(cause, "list the ports that the cell listens on"));
    }
    Ok(first..=last)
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
