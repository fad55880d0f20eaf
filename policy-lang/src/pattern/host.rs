//! One entry of `hosts`.

use std::fmt;
use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use super::wildcard::Wildcard;
use crate::diagnostic::Mistake;
use crate::{DnsName, Host, special_addresses};

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum HostPattern {
    Name(DnsName),
    Network(IpNet),
    Names(NamePattern),
}

/// A name with wildcards.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct NamePattern {
    text: String,
    pub(crate) wildcard: Wildcard,
}

impl HostPattern {
    pub(crate) fn parse(text: &str) -> Result<Self, Mistake> {
        if let Some(mistake) = misplaced_parts(text) {
            return Err(mistake);
        }
        if text.contains('*') {
            return NamePattern::parse(text).map(Self::Names);
        }
        match text.parse() {
            Ok(Host::Name(name)) => Ok(Self::Name(name)),
            Err(_) if !text.contains('/') => Err(not_a_host(text)),
            _ => parse_network(text).map(Self::Network),
        }
    }

    pub(crate) fn matches(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Name(listed), Host::Name(name)) => listed == name,
            (Self::Names(pattern), Host::Name(name)) => pattern.wildcard.matches(name.as_str().bytes()),
            (Self::Network(network), Host::Address(address)) => network.contains(&address.ip()),
            _ => false,
        }
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Name(name), other) | (other, Self::Name(name)) => other.matches(&Host::Name(name.clone())),
            (Self::Names(a), Self::Names(b)) => a.wildcard.overlaps(&b.wildcard),
            (Self::Network(a), Self::Network(b)) => a.contains(b) || b.contains(a),
            _ => false,
        }
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (_, Self::Name(name)) => self.matches(&Host::Name(name.clone())),
            (Self::Names(a), Self::Names(b)) => a.wildcard.contains(&b.wildcard),
            (Self::Network(a), Self::Network(b)) => a.contains(b),
            _ => false,
        }
    }

    /// Zero for one host, and larger the more it covers.
    pub(crate) fn breadth(&self) -> usize {
        match self {
            Self::Name(_) => 0,
            Self::Network(network) => usize::from(network.max_prefix_len() - network.prefix_len()),
            Self::Names(pattern) => 256 - pattern.fixed_suffix().len(),
        }
    }

    /// Whether anyone at all could come to own a host that this covers.
    pub(crate) fn is_open_to_strangers(&self) -> bool {
        match self {
            Self::Name(_) => false,
            Self::Network(network) => !special_addresses::is_deliberate(network),
            Self::Names(pattern) => psl::suffix_str(&pattern.example())
                .is_none_or(|public| public.len() >= pattern.fixed_suffix().len()),
        }
    }
}

impl NamePattern {
    fn parse(text: &str) -> Result<Self, Mistake> {
        let invalid = |why: &str, fix: &str| Mistake::new(format!("host pattern `{text}` {why}"), fix);
        if text.replace('*', "0").parse::<IpAddr>().is_ok() {
            return Err(invalid("is not a name", "write a range of addresses as a CIDR, such as 10.0.0.0/8"));
        }
        let Ok(url::Host::Domain(ascii)) = url::Host::parse(text) else { return Err(not_a_host(text)) };
        let ascii = ascii.strip_suffix('.').unwrap_or(&ascii);
        if text.contains('%') || ascii.replace('*', "x").parse::<Host>().is_err() {
            return Err(not_a_host(text));
        }
        if ascii.split('.').any(|label| label.starts_with("xn--") && label.contains('*')) {
            return Err(invalid(
                "has a wildcard inside a Unicode label",
                "give the wildcard a label of its own",
            ));
        }
        let rest = ascii.strip_prefix("**.").unwrap_or(ascii);
        if ascii != "**" && rest.contains("**") {
            return Err(invalid(
                "has a misplaced `**`",
                "`**` must be the whole first label: **.example.com",
            ));
        }
        if ascii != "**" && rest.rsplit('.').next().is_some_and(|last| last.contains('*')) {
            return Err(invalid("ends in a wildcard", "end it with a domain, or write \"**\" for any name"));
        }
        let wildcard =
            Wildcard::new(ascii, b'.', |literal| literal.into()).ok_or_else(|| not_a_host(text))?;
        Ok(Self { text: ascii.to_owned(), wildcard })
    }

    /// The labels after the last wildcard.
    pub(crate) fn fixed_suffix(&self) -> &str {
        let after_wildcard = self.text.rsplit('*').next().unwrap_or_default();
        after_wildcard.split_once('.').map_or("", |(_, suffix)| suffix)
    }

    /// Whether the wildcard crosses a public suffix to reach `name`, as `**.amazonaws.com` does to reach
    /// somebody's bucket.
    pub(crate) fn leaves_its_owner(&self, name: &str) -> bool {
        psl::domain_str(name).is_some_and(|registered| registered.len() > self.fixed_suffix().len())
    }

    /// Whether it covers only names that are one label longer than its fixed suffix.
    pub(crate) fn is_shallow(&self) -> bool {
        !self.text.contains("**")
            && self.text.split_once('.').is_some_and(|(_, rest)| rest == self.fixed_suffix())
    }

    /// A name that it covers.
    pub(crate) fn example(&self) -> String {
        self.text.replace('*', "x")
    }
}

/// `b.c`, `c` and the empty root, for `a.b.c`.
pub(crate) fn parents(name: &str) -> impl Iterator<Item = &str> {
    let parent = |name| str::split_once(name, '.').map(|(_, parent)| parent);
    std::iter::successors(parent(name), move |name| parent(name)).chain([""])
}

/// An address or a CIDR, in the usual notation only: `010.0.0.1` means different things to different readers.
pub(crate) fn parse_network(text: &str) -> Result<IpNet, Mistake> {
    let bare = text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text);
    let (address, prefix) = bare.split_once('/').map_or((bare, None), |(ip, prefix)| (ip, Some(prefix)));
    let network = address.parse::<IpAddr>().ok().and_then(|ip| match prefix {
        Some(prefix) => IpNet::new(ip, prefix.parse().ok()?).ok(),
        None => Some(ip.into()),
    });
    let network = network.ok_or_else(|| {
        Mistake::new(
            format!("`{text}` is not an IP address or a CIDR"),
            "write one such as 10.1.2.3 or 10.0.0.0/8",
        )
    })?;
    if network != network.trunc() {
        return Err(Mistake::new(
            format!("`{text}` has bits set beyond its prefix"),
            format!("write \"{}\" for the network, or \"{address}\" for the one address", network.trunc()),
        ));
    }
    Ok(match (network.addr().to_canonical(), network.prefix_len().checked_sub(96)) {
        (IpAddr::V4(mapped), Some(prefix)) => Ipv4Net::new(mapped, prefix).map_or(network, IpNet::V4),
        _ => network,
    })
}

/// Recognises a URL, `host:port` or `host/path`, and says where each part belongs.
fn misplaced_parts(text: &str) -> Option<Mistake> {
    let has_scheme = text.contains("://");
    let starts_with_address = text.split('/').next()?.parse::<IpAddr>().is_ok();
    if starts_with_address || !(text.contains('/') || text.contains(':') && !text.ends_with(']')) {
        return None;
    }
    let url = url::Url::parse(&if has_scheme { text.to_owned() } else { format!("https://{text}") }).ok()?;
    let mut fix = format!("write hosts = [\"{}\"]", url.host_str()?);
    if let Some(port) = url.port_or_known_default().filter(|port| *port != 443) {
        fix += &format!(", ports = [{port}]");
    }
    if url.path().len() > 1 {
        fix += &format!(", paths = [\"{}/**\"]", url.path().trim_end_matches(['/', '*']));
    }
    let found = if text.contains('/') { "a URL" } else { "a host and port" };
    Some(Mistake::new(format!("found {found} where a host belongs"), fix))
}

fn not_a_host(text: &str) -> Mistake {
    let fix = match text.strip_prefix('.') {
        Some(domain) => format!("write \"**.{domain}\" for its subdomains, and \"{domain}\" for itself"),
        None => "write a name such as api.example.com or *.example.com, an address or a CIDR".to_owned(),
    };
    Mistake::new(format!("`{text}` is not a host"), fix)
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Names(pattern) => f.pad(&pattern.text),
            Self::Network(network) if self.breadth() == 0 => network.addr().fmt(f),
            Self::Network(network) => network.fmt(f),
        }
    }
}
