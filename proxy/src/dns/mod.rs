//! The cell's DNS. Every name, allowed or not, gets a made-up address, so that a query carries nothing
//! out and a later denial can name the host.

mod names;

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use cellgate_policy_lang::{DnsName, Host};
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use ipnet::Ipv4Net;
use names::Names;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const TTL_SECONDS: u32 = 60;

pub(crate) struct Dns(Mutex<Names>);

impl Dns {
    pub(crate) fn new(pool: Ipv4Net, own_address: IpAddr) -> Self {
        Self(Mutex::new(Names::new(pool, own_address)))
    }

    pub(crate) fn name_at(&self, address: IpAddr) -> Option<DnsName> {
        let IpAddr::V4(address) = address.to_canonical() else { return None };
        self.0.lock().name_at(address, Instant::now())
    }

    pub(crate) async fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let mut query = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut query).await?;
            let answer = self.answer(&query).ok_or(io::ErrorKind::InvalidData)?;
            let length = u16::try_from(answer.len()).map_err(io::Error::other)?;
            stream.write_all(&[&length.to_be_bytes(), answer.as_slice()].concat()).await?;
        }
    }

    pub(crate) fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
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
        if (question.query_class, question.query_type) != (DNSClass::IN, RecordType::A) {
            return Ok(None);
        }
        if question.name.is_localhost() {
            return Ok(Some(Ipv4Addr::LOCALHOST));
        }
        let name = host_name(&question.name).ok_or(ResponseCode::NXDomain)?;
        self.0.lock().address_of(name, Instant::now()).map(Some).ok_or(ResponseCode::ServFail)
    }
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
    fn names_under_localhost_stay_in_the_cell() {
        assert_eq!(ask(&dns(), &["app", "localhost"], RecordType::A).1, [IpAddr::from(Ipv4Addr::LOCALHOST)]);
    }
}
