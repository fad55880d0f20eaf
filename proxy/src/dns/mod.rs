//! The cell's DNS. Every name, allowed or not, gets a made-up address, so that a query carries nothing
//! out and a later denial can name the host.

mod lookups;
mod names;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use cellgate_policy_lang::{DnsName, Host, Origin};
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use ipnet::Ipv4Net;
pub use names::GivenNames;
use names::Names;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub use self::lookups::Lookup;
use self::lookups::Lookups;
use crate::Settings;

const TTL_SECONDS: u32 = 60;
const REMINDER: Duration = Duration::from_mins(1);

/// Answers a cell's queries, and remembers which name each address stands for.
pub struct Dns {
    names: Mutex<Names>,
    lookups: Lookups,
    search: Option<Search>,
    /// With the time that it was last called.
    on_full: Option<Mutex<(OnFull, Option<Instant>)>>,
}

/// Is told a name that got no address, and how many have one.
pub(crate) type OnFull = Box<dyn Fn(DnsName, usize) + Send + Sync>;

/// What a guest's resolver appends to names.
pub(crate) struct Search {
    pub(crate) domains: Vec<DnsName>,
    /// Tells a real name under those from a guess.
    pub(crate) is_meant: Box<dyn Fn(&Host) -> bool + Send + Sync>,
}

impl Dns {
    /// Gives out the addresses of `pool`, other than the cell's own.
    pub fn new(pool: Ipv4Net, own_address: IpAddr) -> Self {
        let names = Mutex::new(Names::new(pool, own_address, 0));
        Self { names, lookups: Lookups::default(), search: None, on_full: None }
    }

    pub(crate) fn for_cell(pool: Ipv4Net, settings: &Settings, search: Search, on_full: OnFull) -> Self {
        // An address that the cell kept from before should then lead nowhere, and not to another name.
        let start = if settings.is_resumed { fastrand::u32(..) } else { 0 };
        let names = Names::new(pool, settings.own_address, start).into();
        let search = Some(search).filter(|search| !search.domains.is_empty());
        Self { names, lookups: Lookups::default(), search, on_full: Some(Mutex::new((on_full, None))) }
    }

    /// What the cell meant by an address: the name that it was given to, or else the address itself.
    pub fn origin_at(&self, dialled: SocketAddr) -> Origin {
        let host = self.name_at(dialled.ip()).map_or_else(|| Host::from(dialled.ip()), Host::Name);
        Origin { host, port: dialled.port() }
    }

    pub(crate) fn hand_over(&self) -> GivenNames {
        self.names.lock().hand_over()
    }

    pub(crate) fn take_over(&self, given: GivenNames) {
        self.names.lock().take_over(given, Instant::now());
    }

    fn name_at(&self, address: IpAddr) -> Option<DnsName> {
        let IpAddr::V4(address) = address.to_canonical() else { return None };
        let name = self.names.lock().name_at(address, Instant::now())?;
        self.lookups.dialled(name.as_str());
        Some(name)
    }

    /// Gives `record` the lookups that no connection follows. It never returns.
    pub async fn report_lookups(&self, record: impl Fn(Lookup)) {
        self.lookups.report(record).await;
    }

    /// Those that have not been reported yet, for when the cell has ended.
    pub fn last_lookups(&self) -> Vec<Lookup> {
        self.lookups.rest()
    }

    /// Answers the queries on a TCP connection until it ends.
    pub async fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let mut query = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut query).await?;
            let answer = self.answer(&query).ok_or(io::ErrorKind::InvalidData)?;
            let length = u16::try_from(answer.len()).map_err(io::Error::other)?;
            stream.write_all(&[&length.to_be_bytes(), answer.as_slice()].concat()).await?;
        }
    }

    /// `None` if `query` is not one. Nothing is ever forwarded.
    pub fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Message::from_vec(query)
            .ok()
            .filter(|query| query.metadata.message_type == MessageType::Query)?;
        let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
        reply.metadata.recursion_desired = query.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        match (query.metadata.op_code, query.queries.as_slice()) {
            (OpCode::Query, [question]) => {
                reply.add_query(question.clone());
                match self.address_for(question) {
                    Ok(address) => reply.answers.extend(address.map(|address| {
                        Record::from_rdata(question.name.clone(), TTL_SECONDS, RData::A(address.into()))
                    })),
                    Err(code) => reply.metadata.response_code = code,
                }
            }
            (OpCode::Query, _) => reply.metadata.response_code = ResponseCode::FormErr,
            _ => reply.metadata.response_code = ResponseCode::NotImp,
        }
        reply.to_vec().ok()
    }

    /// Other types than A get an empty answer: NXDOMAIN would make clients give up on the name.
    fn address_for(&self, question: &Query) -> Result<Option<Ipv4Addr>, ResponseCode> {
        if self.is_a_guess(&question.name) {
            return Err(ResponseCode::NXDomain);
        }
        // A resolver makes reverse lookups by itself, and they hold only an address.
        if !question.name.is_localhost() && !is_reverse(&question.name) {
            self.lookups.asked(question.name.to_lowercase().to_ascii().trim_end_matches('.').to_owned());
        }
        if (question.query_class, question.query_type) != (DNSClass::IN, RecordType::A) {
            return Ok(None);
        }
        if question.name.is_localhost() {
            return Ok(Some(Ipv4Addr::LOCALHOST));
        }
        let name = host_name(&question.name).ok_or(ResponseCode::NXDomain)?;
        let (now, mut names) = (Instant::now(), self.names.lock());
        let address = names.address_of(name.clone(), now);
        if let (None, Some(on_full)) = (address, &self.on_full) {
            let (tell, told) = &mut *on_full.lock();
            if told.is_none_or(|told| now - told >= REMINDER) {
                *told = Some(now);
                tell(name, names.count());
            }
        }
        address.map(Some).ok_or(ResponseCode::ServFail)
    }

    /// A resolver moves on to the name as it was typed only after NXDOMAIN, for every type that it asked for.
    fn is_a_guess(&self, name: &Name) -> bool {
        let Some(Search { domains, is_meant }) = &self.search else { return false };
        let Some(name) = host_name(name) else { return false };
        let is_under = |domain: &DnsName| {
            name.as_str().strip_suffix(domain.as_str()).is_some_and(|rest| rest.ends_with('.'))
        };
        domains.iter().any(is_under) && !is_meant(&Host::Name(name))
    }
}

fn is_reverse(name: &Name) -> bool {
    name.parse_arpa_name().is_ok()
}

/// A label may hold any byte, a dot included; a host name may not.
fn host_name(name: &Name) -> Option<DnsName> {
    let is_plain =
        |label: &&str| label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    let labels: Option<Vec<&str>> =
        name.iter().map(|label| str::from_utf8(label).ok().filter(is_plain)).collect();
    match labels?.join(".").parse() {
        Ok(Host::Name(name)) => Some(name),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dns() -> Dns {
        Dns::new("198.18.0.0/15".parse().unwrap(), "198.18.0.1".parse().unwrap())
    }

    fn ask(dns: &Dns, labels: &[&str], kind: RecordType) -> (ResponseCode, Vec<IpAddr>) {
        let name = Name::from_labels(labels.iter().map(|label| label.as_bytes())).unwrap();
        let mut query = Message::new(7, MessageType::Query, OpCode::Query);
        query.add_query(Query::query(name, kind));
        let reply = Message::from_vec(&dns.answer(&query.to_vec().unwrap()).unwrap()).unwrap();
        assert_eq!((reply.metadata.id, &reply.queries), (7, &query.queries));
        (
            reply.metadata.response_code,
            reply.answers.iter().filter_map(|record| record.data.ip_addr()).collect(),
        )
    }

    #[test]
    fn a_name_has_one_address_in_any_case_and_the_address_leads_back_to_it() {
        let dns = dns();
        let (code, addresses) = ask(&dns, &["API", "test"], RecordType::A);

        assert_eq!((code, addresses.len()), (ResponseCode::NoError, 1));
        assert_eq!(ask(&dns, &["api", "test"], RecordType::A).1, addresses);
        assert_ne!(ask(&dns, &["other", "test"], RecordType::A).1, addresses);
        assert_eq!(dns.name_at(addresses[0]).unwrap().as_str(), "api.test");
    }

    #[test]
    fn other_types_get_an_empty_answer() {
        for kind in [RecordType::AAAA, RecordType::HTTPS, RecordType::SVCB, RecordType::SRV, RecordType::TXT]
        {
            assert_eq!(ask(&dns(), &["api", "test"], kind), (ResponseCode::NoError, vec![]), "{kind}");
        }
    }

    #[test]
    fn what_is_not_a_host_name_does_not_exist() {
        for labels in [&["api.test"][..], &["a\x1b[2J", "test"], &["0x7f", "1"], &["%61pi", "test"], &[]] {
            assert_eq!(ask(&dns(), labels, RecordType::A), (ResponseCode::NXDomain, vec![]), "{labels:?}");
        }
    }

    #[test]
    fn a_search_domains_guesses_do_not_exist_unless_a_rule_means_them() {
        let rules = "allow = [{ programs = '*', hosts = ['**', 'db.corp.test'] }]";
        let mut settings = Settings::new("198.18.0.1".parse().unwrap());
        let Ok(Host::Name(domain)) = "corp.test".parse() else { panic!() };
        settings.is_resumed = true;
        let policy = cellgate_policy_lang::Policy::parse("p.toml".as_ref(), rules).unwrap();
        let pool = policy.cell().address_pool();
        let search = Search { domains: vec![domain], is_meant: Box::new(move |host| policy.names(host)) };
        let dns = Dns::for_cell(pool, &settings, search, Box::new(|_, _| ()));

        for kind in [RecordType::A, RecordType::AAAA] {
            assert_eq!(ask(&dns, &["api", "test", "corp", "test"], kind).0, ResponseCode::NXDomain);
        }
        for name in ["db.corp.test", "corp.test", "mycorp.test"] {
            let (_, addresses) = ask(&dns, &name.split('.').collect::<Vec<_>>(), RecordType::A);
            assert_eq!(dns.name_at(addresses[0]).unwrap().as_str(), name);
        }
    }

    #[test]
    fn names_under_localhost_stay_in_the_cell() {
        assert_eq!(ask(&dns(), &["app", "localhost"], RecordType::A).1, [IpAddr::from(Ipv4Addr::LOCALHOST)]);
    }
}
