//! Carries a started channel both ways. Neither direction waits for the other, so neither can block it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use cellgate_policy_lang::Reason;
use cellgate_vault_adapter::{ScrubStream, Scrubber};
use russh::{ChannelMsg, ChannelReadHalf, ChannelWriteHalf, Sig, client};
use tokio::time::{sleep, timeout};

use super::Session;
use super::origin::LoggedIn;
use super::push::RefusedPush;
use super::start::{Input, Output, STDERR};
use crate::checkpoint::{Fault, Refusal, Transfer};

/// How long the origin has to take what a client sent before it left.
const LINGER: Duration = Duration::from_secs(30);
/// A channel has no marks between its messages, and its client may be waiting for the last byte of one. So a tail
/// that could begin a secret is released after a silence: a brief one, if it is as short as an echoed key press.
const BRIEF_SILENCE: Duration = Duration::from_millis(20);
const LONG_SILENCE: Duration = Duration::from_millis(500);
const SHORT_TAIL: usize = 8;
/// What a resize or a signal counts for against an upload limit.
const NOTICE_SIZE: usize = 16;

pub(super) struct Relay<'a> {
    pub(super) session: &'a Session<'a>,
    pub(super) transfer: &'a Arc<Transfer>,
    /// A push is cleared a second time, and what is sent for it counts there.
    pub(super) push: OnceLock<Arc<Transfer>>,
    pub(super) login: &'a LoggedIn,
    pub(super) output: &'a Output,
    pub(super) to_origin: &'a ChannelWriteHalf<client::Msg>,
}

/// Why a channel did not reach its proper end.
pub(super) enum Stop {
    CellLost,
    OriginLost,
    Refused(Refusal),
    PushRefused(Box<RefusedPush>),
}

/// Standard output or standard error, on its way to the cell.
struct Stream {
    number: Option<u32>,
    scrub: Option<ScrubStream>,
    held: usize,
}

impl Relay<'_> {
    /// Until either side closes the channel. `sending` ends when the cell does.
    pub(super) async fn run(
        &self,
        sending: impl Future<Output = Result<(), Stop>>,
        from_origin: ChannelReadHalf,
        scrubber: Option<Arc<Scrubber>>,
    ) -> Result<(), Stop> {
        let sending = async {
            match sending.await {
                // What the origin sent before it went is still delivered, and shows whether it ended well.
                Err(Stop::OriginLost) => std::future::pending().await,
                sent => sent,
            }
        };
        let lingered = async {
            self.output.is_gone.cancelled().await;
            sleep(LINGER).await;
        };
        tokio::select! {
            ended = sending => ended,
            ended = self.receive(from_origin, scrubber) => ended,
            () = lingered => Err(Stop::CellLost),
        }?;
        for transfer in self.push.get().into_iter().chain([self.transfer]) {
            transfer.progress.complete.store(true, Relaxed);
        }
        Ok(())
    }

    /// From the cell to the origin, on the account of `transfer`.
    pub(super) async fn send(&self, transfer: &Arc<Transfer>, input: &mut Input) -> Result<(), Stop> {
        loop {
            match input.next().await.ok_or(Stop::CellLost)? {
                ChannelMsg::Data { data } => self.send_data(transfer, data).await?,
                ChannelMsg::Eof => self.to_origin.eof().await.map_err(|_| Stop::OriginLost)?,
                ChannelMsg::Close => return self.close().await,
                notice @ (ChannelMsg::WindowChange { .. } | ChannelMsg::Signal { .. }) => {
                    let name = if let ChannelMsg::Signal { signal: Sig::Custom(name) } = &notice {
                        name.len()
                    } else {
                        0
                    };
                    self.charge(transfer, NOTICE_SIZE + name).await?;
                    pass_on(self.to_origin, notice).await.map_err(|_| Stop::OriginLost)?;
                }
                // A second command, or a setting that comes too late, would never have been cleared.
                _ => {}
            }
        }
    }

    /// Ends the origin's input, and drops whatever else the cell sends.
    pub(super) async fn send_no_more(&self, input: &mut Input) -> Result<(), Stop> {
        self.to_origin.eof().await.map_err(|_| Stop::OriginLost)?;
        while input.next().await.is_some() {}
        self.close().await
    }

    pub(super) async fn send_data(&self, transfer: &Arc<Transfer>, data: Bytes) -> Result<(), Stop> {
        let length = data.len();
        self.charge(transfer, length).await?;
        self.to_origin.data_bytes(data).await.map_err(|_| Stop::OriginLost)?;
        self.count_sent(transfer, length);
        Ok(())
    }

    pub(super) fn count_sent(&self, transfer: &Transfer, bytes: usize) {
        transfer.progress.bytes_out.fetch_add(bytes as u64, Relaxed);
    }

    async fn charge(&self, transfer: &Arc<Transfer>, bytes: usize) -> Result<(), Stop> {
        let Some(charged) = transfer.charge(|| bytes) else { return Ok(()) };
        charged.await.map_err(Stop::Refused)
    }

    /// The origin answers in order, so once it has answered a ping it has all that came before.
    async fn close(&self) -> Result<(), Stop> {
        self.to_origin.close().await.map_err(|_| Stop::CellLost)?;
        self.login.session.send_ping().await.map_err(|_| Stop::CellLost)
    }

    async fn receive(
        &self,
        mut origin: ChannelReadHalf,
        scrubber: Option<Arc<Scrubber>>,
    ) -> Result<(), Stop> {
        let stream = |number| Stream { number, scrub: scrubber.as_ref().map(Scrubber::stream), held: 0 };
        let (mut out, mut error) = (stream(None), stream(Some(STDERR)));
        let (cell, id) = (&self.session.cell, self.output.half.id());
        loop {
            let message = match out.held.max(error.held) {
                0 => Ok(origin.wait().await),
                1..SHORT_TAIL => timeout(BRIEF_SILENCE, origin.wait()).await,
                _ => timeout(LONG_SILENCE, origin.wait()).await,
            };
            if matches!(message, Err(_) | Ok(Some(ChannelMsg::Eof | ChannelMsg::Close))) {
                self.deliver(&mut out, None).await;
                self.deliver(&mut error, None).await;
            }
            let Ok(message) = message else { continue };
            // What is told to a cell that has gone is lost, and `send` then ends the channel.
            match message.ok_or(Stop::OriginLost)? {
                ChannelMsg::Data { data } => self.deliver(&mut out, Some(data)).await,
                ChannelMsg::ExtendedData { data, ext: STDERR } => self.deliver(&mut error, Some(data)).await,
                ChannelMsg::Eof => _ = cell.eof(id).await,
                ChannelMsg::ExitStatus { exit_status } => _ = cell.exit_status_request(id, exit_status).await,
                ChannelMsg::ExitSignal { signal_name, core_dumped, .. } => {
                    _ = cell
                        .exit_signal_request(id, signal_name, core_dumped, String::new(), String::new())
                        .await;
                }
                ChannelMsg::XonXoff { client_can_do } => _ = cell.xon_xoff_request(id, client_can_do).await,
                // Only the start asks for an answer.
                ChannelMsg::Failure => {
                    let why = format!(
                        "{} refused to start this shell, command or subsystem.",
                        self.transfer.origin()
                    );
                    return Err(Stop::Refused(
                        self.transfer.fail(Fault::new(Reason::UpstreamUnreachable, why)),
                    ));
                }
                ChannelMsg::Close => return Ok(()),
                _ => {}
            }
        }
    }

    /// `None` releases what is held.
    async fn deliver(&self, stream: &mut Stream, data: Option<Bytes>) {
        let progress = &self.transfer.progress;
        let data = match &mut stream.scrub {
            None => data.unwrap_or_default(),
            Some(scrub) => {
                let (masked, received) = (scrub.masked(), data.as_ref().map_or(0, Bytes::len));
                let released = data.map(|data| scrub.push(data)).unwrap_or_else(|| scrub.finish());
                stream.held = (stream.held + received).saturating_sub(released.len());
                progress.scrubbed.fetch_add(scrub.masked() - masked, Relaxed);
                released
            }
        };
        let length = data.len() as u64;
        if self.output.write(stream.number, data).await {
            progress.bytes_in.fetch_add(length, Relaxed);
        }
    }
}

/// A setting or a notice of the cell's. None asks for an answer, so a terminal that is refused goes unremarked.
pub(super) async fn pass_on(
    origin: &ChannelWriteHalf<client::Msg>,
    message: ChannelMsg,
) -> Result<(), russh::Error> {
    match message {
        ChannelMsg::RequestPty {
            term, col_width, row_height, pix_width, pix_height, terminal_modes, ..
        } => {
            origin
                .request_pty(false, &term, col_width, row_height, pix_width, pix_height, &terminal_modes)
                .await
        }
        ChannelMsg::SetEnv { variable_name, variable_value, .. } => {
            origin.set_env(false, variable_name, variable_value).await
        }
        ChannelMsg::WindowChange { col_width, row_height, pix_width, pix_height } => {
            origin.window_change(col_width, row_height, pix_width, pix_height).await
        }
        ChannelMsg::Signal { signal } => origin.signal(signal).await,
        _ => Ok(()),
    }
}
