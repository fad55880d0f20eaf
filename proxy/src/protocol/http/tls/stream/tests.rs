//! The stream against rustls's own client, over pipes that cut its records anywhere.

use cellgate_certs::{Authority, Roots, Trust};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::version::{TLS12, TLS13};
use rustls::{AlertDescription, ClientConfig, RootCertStore, SupportedProtocolVersion};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio_rustls::{TlsConnector, client};

use super::*;

type Ends = (TlsStream<DuplexStream>, client::TlsStream<DuplexStream>);

/// The client cuts every message, those of the handshake too, into records of `fragment` bytes.
async fn connected(version: &'static SupportedProtocolVersion, pipe: usize, fragment: Option<usize>) -> Ends {
    let (authority, mut roots) = (Authority::new("cell").unwrap(), RootCertStore::empty());
    let pem = Trust::additions(&authority, &Roots::load(&[]).unwrap());
    roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
    let mut config = ClientConfig::builder_with_provider(default_provider().into())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.max_fragment_size = fragment;

    let (near, far) = duplex(pipe);
    let mut server = TlsStream::new(authority.server_for("api.test").unwrap(), near).unwrap();
    let client = async {
        let connector = TlsConnector::from(Arc::new(config));
        let mut client = connector.connect("api.test".try_into().unwrap(), far).await.unwrap();
        // It reads its ticket with this.
        assert_eq!(client.read_u8().await.unwrap(), 1);
        client
    };
    let accepted = async {
        server.handshake().await.unwrap();
        server.write_u8(1).await.unwrap();
        server.flush().await.unwrap();
    };
    let (client, ()) = tokio::join!(client, accepted);
    (server, client)
}

fn cause(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

#[tokio::test]
async fn every_byte_arrives_in_order_however_it_is_cut_and_nothing_is_kept_afterwards() {
    for seed in 0..24_u8 {
        let mut random = fastrand::Rng::with_seed(seed.into());
        let (version, pipe) =
            ([&TLS12, &TLS13][usize::from(seed) % 2], [61, 4000, 1 << 20][usize::from(seed) % 3]);
        let (mut server, mut client) =
            connected(version, pipe, random.bool().then(|| random.usize(32..600))).await;
        let mut sent = vec![0; random.usize(1..200_000)];
        random.fill(&mut sent);

        let echo = async {
            let mut received = Vec::new();
            assert!(sent.starts_with(server.peek().await.unwrap()));
            loop {
                let mut piece = vec![0; random.usize(1..40_000)];
                let length @ 1.. = server.read(&mut piece).await.unwrap() else { break };
                received.extend_from_slice(&piece[..length]);
            }
            let mut rest = &received[..];
            while !rest.is_empty() {
                let (first, second) = rest.split_at(random.usize(..=rest.len().min(30_000)));
                let pieces = [first, &[], second].map(IoSlice::new);
                rest = &rest[server.write_vectored(&pieces).await.unwrap()..];
            }
            server.shutdown().await.unwrap();
        };
        let ask = async {
            let (first, second) = sent.split_at(sent.len() / 2);
            client.write_all(first).await.unwrap();
            assert_eq!(client.get_mut().1.refresh_traffic_keys().is_ok(), version == &TLS13);
            client.write_all(second).await.unwrap();
            client.shutdown().await.unwrap();
            let mut echoed = Vec::new();
            client.read_to_end(&mut echoed).await.unwrap();
            echoed
        };
        assert!(tokio::join!(echo, ask).1 == sent, "seed {seed}");
        assert_eq!(
            [server.incoming.capacity(), server.decrypted.capacity(), server.outgoing.space.capacity()],
            [0; 3]
        );
    }
}

#[tokio::test]
async fn an_end_without_a_goodbye_is_an_error() {
    let (mut server, mut client) = connected(&TLS13, 4096, None).await;
    client.write_all(b"half").await.unwrap();
    drop(client);

    let mut received = Vec::new();
    assert_eq!(server.read_to_end(&mut received).await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    assert_eq!(received, b"half");
}

#[tokio::test]
async fn after_a_forged_record_the_client_is_told_and_nothing_passes_either_way() {
    for version in [&TLS12, &TLS13] {
        let (mut server, mut client) = connected(version, 4096, None).await;
        client.get_mut().0.write_all(&[&[0x17, 3, 3, 0, 40][..], &[0; 40]].concat()).await.unwrap();
        assert_eq!(cause(&server.read_u8().await.unwrap_err()), Some(&rustls::Error::DecryptError));

        client.write_all(b"more").await.unwrap();
        assert!(server.read_u8().await.is_err() && server.write_u8(2).await.is_err());
        assert!(server.shutdown().await.is_err());
        let told = client.read_u8().await.unwrap_err();
        assert_eq!(cause(&told), Some(&rustls::Error::AlertReceived(AlertDescription::BadRecordMac)));
    }
}

#[tokio::test]
async fn a_handshake_message_in_tiny_records_is_refused_before_it_fills_memory() {
    let (near, mut far) = duplex(1 << 20);
    let mut server =
        TlsStream::new(Authority::new("cell").unwrap().server_for("api.test").unwrap(), near).unwrap();
    for byte in [1, 0, 0xff, 0xff].into_iter().chain([0; 60_000]) {
        far.write_all(&[0x16, 3, 1, 0, 1, byte]).await.unwrap();
    }

    assert_eq!(server.handshake().await.unwrap_err().kind(), ErrorKind::InvalidData);
    assert!(server.incoming.len() < MAX_INCOMING + MAX_RECORD);
}
