//! The lab's name server, which remembers what it was asked.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use parking_lot::Mutex;
use tokio::net::UdpSocket;

/// `missing.test` does not exist, names under `silent.test` get no answer, `v6.test` is `::1`,
/// and every other name is `127.0.0.1`.
pub(crate) async fn start() -> Arc<Mutex<Vec<String>>> {
    let socket = UdpSocket::bind("127.0.0.1:53").await.unwrap();
    let asked = Arc::new(Mutex::new(Vec::new()));
    let names = Arc::clone(&asked);
    tokio::spawn(async move {
        let mut packet = [0; 1500];
        while let Ok((length, asker)) = socket.recv_from(&mut packet).await {
            let mut reply = Message::from_vec(&packet[..length]).unwrap().into_response();
            let question = reply.queries[0].clone();
            let name = question.name.to_ascii().trim_end_matches('.').to_owned();
            let data = match (name.as_str(), question.query_type) {
                ("missing.test", _) => {
                    reply.metadata.response_code = ResponseCode::NXDomain;
                    None
                }
                ("v6.test", kind) => {
                    (kind == RecordType::AAAA).then(|| RData::AAAA(Ipv6Addr::LOCALHOST.into()))
                }
                (_, kind) => (kind == RecordType::A).then(|| RData::A(Ipv4Addr::LOCALHOST.into())),
            };
            let is_ignored = name.ends_with(".silent.test");
            names.lock().push(name);
            if is_ignored {
                continue;
            }
            reply.metadata.recursion_available = true;
            reply.answers.extend(data.map(|data| Record::from_rdata(question.name, 60, data)));
            socket.send_to(&reply.to_vec().unwrap(), asker).await.unwrap();
        }
    });
    asked
}
