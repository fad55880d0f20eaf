//! An origin that acts out the behaviour that a request's path names.

use std::error::Error;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use cellgate_lab::Lab;
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::{Request, Response};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::behaviours::{Behaviour, End, Framing, Quirk};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;
type Table = Arc<[Behaviour]>;

/// Lets the client read what it was sent, before a reset discards it.
const BEFORE_RESET: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(50);

pub(super) async fn serve(lab: &Lab, port: u16, alpn: &[&str], table: &Table) {
    let (listener, tls, table) = (lab.listen(port).await, lab.tls(alpn), Arc::clone(table));
    let has_refused = Arc::new(AtomicBool::new(false));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (tls, table, has_refused) = (tls.clone(), Arc::clone(&table), Arc::clone(&has_refused));
            tokio::spawn(async move {
                stream.set_nodelay(true)?;
                let stream = tls.accept(stream).await?;
                match stream.get_ref().1.alpn_protocol() {
                    Some(b"h2") => http2(stream, table, has_refused).await,
                    _ => http1(stream, table).await,
                }
            });
        }
    });
}

fn named<'a>(table: &'a Table, path: &str) -> &'a Behaviour {
    table.iter().find(|behaviour| path.strip_prefix('/') == Some(behaviour.name)).unwrap()
}

async fn http1(mut stream: TlsStream<TcpStream>, table: Table) -> Outcome {
    for earlier in 0..1000 {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        let it = named(&table, head.split(' ').nth(1).unwrap());
        if it.quirk == Quirk::ClosesOnReuse && earlier > 0 {
            return Ok(());
        }
        let mut upload = (&mut stream).take(it.upload as u64);
        if it.quirk != Quirk::Early {
            tokio::io::copy(&mut upload, &mut tokio::io::sink()).await?;
        }
        let response = in_http1(it);
        let (first, rest) = response.split_at(if it.pauses { response.len() - it.body.len() } else { 0 });
        if it.pauses {
            stream.write_all(first).await?;
            stream.flush().await?;
            tokio::time::sleep(PAUSE).await;
        }
        stream.write_all(rest).await?;
        stream.flush().await?;
        match it.end {
            End::StaysOpen if it.quirk == Quirk::Early => {
                tokio::io::copy(&mut (&mut stream).take(it.upload as u64), &mut tokio::io::sink()).await?;
            }
            End::StaysOpen => {}
            End::Goodbye => return Ok(stream.shutdown().await?),
            End::Bare => break,
            End::Reset => {
                cellgate_proxy::delivered(stream.get_ref().0).await;
                tokio::time::sleep(BEFORE_RESET).await;
                return Ok(stream.get_ref().0.set_zero_linger()?);
            }
        }
    }
    Ok(())
}

fn in_http1(it: &Behaviour) -> Vec<u8> {
    if let Quirk::Raw(response) = it.quirk {
        return response.to_vec();
    }
    let is_short = it.quirk == Quirk::CutShort;
    let mut out = format!("HTTP/1.1 {} Fine\r\n", it.status).into_bytes();
    for (name, value) in &it.headers {
        out.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
    }
    let (framing, before, after) = match it.framing {
        Framing::Length => {
            (format!("content-length: {}\r\n", it.body.len() + usize::from(is_short)), String::new(), "")
        }
        Framing::Chunks => {
            let after = if is_short { "\r\n" } else { "\r\n0\r\n\r\n" };
            ("transfer-encoding: chunked\r\n".to_owned(), format!("{:x}\r\n", it.body.len()), after)
        }
        Framing::None => Default::default(),
    };
    out.extend([framing.as_bytes(), b"\r\n"].concat());
    if it.method != "HEAD" {
        out.extend([before.as_bytes(), &it.body, after.as_bytes()].concat());
    }
    out
}

async fn http2(stream: TlsStream<TcpStream>, table: Table, has_refused: Arc<AtomicBool>) -> Outcome {
    let mut server = h2::server::Builder::new().max_send_buffer_size(1).handshake(stream).await?;
    while let Some((request, mut respond)) = server.accept().await.transpose()? {
        let it = named(&table, request.uri().path()).clone();
        match it.quirk {
            Quirk::Resets(reason @ Reason::HTTP_1_1_REQUIRED) => respond.send_reset(reason),
            Quirk::Resets(reason) if !has_refused.fetch_xor(true, SeqCst) => respond.send_reset(reason),
            _ => drop(tokio::spawn(one_stream(it, request, respond))),
        }
    }
    Ok(())
}

async fn one_stream(
    it: Behaviour,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) -> Outcome {
    let mut upload = request.into_body();
    while it.quirk != Quirk::Early
        && let Some(data) = upload.data().await
    {
        upload.flow_control().release_capacity(data?.len())?;
    }
    let mut head = Response::builder().status(it.status);
    if it.framing == Framing::Length {
        head = head.header("content-length", it.body.len());
    }
    let head = it.headers.iter().fold(head, |head, (name, value)| head.header(name, value.as_slice()));
    let is_empty = it.body.is_empty() || it.method == "HEAD";
    let mut body = respond.send_response(head.body(())?, is_empty)?;
    if it.pauses {
        tokio::time::sleep(PAUSE).await;
    }
    if !is_empty {
        body.send_data(it.body, it.quirk != Quirk::CutShort)?;
    }
    if it.quirk == Quirk::CutShort {
        // With a buffer of one byte, capacity for it comes only when all before it has gone.
        body.reserve_capacity(1);
        while body.capacity() == 0 && matches!(poll_fn(|cx| body.poll_capacity(cx)).await, Some(Ok(_))) {}
        tokio::time::sleep(BEFORE_RESET).await;
        body.send_reset(Reason::INTERNAL_ERROR);
    }
    Ok(())
}
