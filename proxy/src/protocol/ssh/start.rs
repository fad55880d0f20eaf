//! The cell's end of one channel: what it asks to start, and how it is told of a refusal.

use bytes::{Bytes, BytesMut};
use cellgate_policy_lang::{Reason, printable};
use futures_util::FutureExt;
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf};
use tokio_util::sync::CancellationToken;

use crate::checkpoint::{Explained, Fault, Refusal};

pub(super) const STDERR: u32 = 1;
/// What ssh itself exits with when it cannot run a command.
const EXIT_REFUSED: u32 = 255;
/// What a client may send before it has said what is to read that.
const MAX_EARLY: usize = 256 * 1024;

pub(super) struct CellChannel {
    pub(super) input: Input,
    pub(super) output: Output,
}

pub(super) struct Input {
    half: ChannelReadHalf,
    /// Read ahead, and given again first.
    early: BytesMut,
    has_early_eof: bool,
}

/// Once the client has gone, what is written is dropped.
pub(super) struct Output {
    pub(super) half: ChannelWriteHalf<Msg>,
    pub(super) is_gone: CancellationToken,
}

pub(super) struct Start {
    /// The terminal and the variables, as they were asked for.
    pub(super) settings: Vec<ChannelMsg>,
    pub(super) program: Program,
}

pub(super) enum Program {
    Shell,
    Command(Vec<u8>),
    Subsystem(String),
}

impl CellChannel {
    pub(super) fn new(channel: Channel<Msg>, is_gone: CancellationToken) -> Self {
        let (input, output) = channel.split();
        Self {
            input: Input { half: input, early: BytesMut::new(), has_early_eof: false },
            output: Output { half: output, is_gone },
        }
    }

    /// `None` if the client closes it first.
    pub(super) async fn start(&mut self) -> Result<Option<Start>, Fault> {
        let (Input { half, early, has_early_eof }, mut settings) = (&mut self.input, Vec::new());
        let mut size = None;
        loop {
            let program = match half.wait().await {
                None | Some(ChannelMsg::Close) => return Ok(None),
                Some(ChannelMsg::RequestShell { .. }) => Program::Shell,
                Some(ChannelMsg::Exec { command, .. }) => Program::Command(command),
                Some(ChannelMsg::RequestSubsystem { name, .. }) => Program::Subsystem(name),
                Some(other) => {
                    match other {
                        ChannelMsg::RequestPty { .. } | ChannelMsg::SetEnv { .. } => settings.push(other),
                        ChannelMsg::WindowChange { .. } => size = Some(other),
                        ChannelMsg::Data { data } => early.extend_from_slice(&data),
                        ChannelMsg::Eof => *has_early_eof = true,
                        _ => {}
                    }
                    if early.len() > MAX_EARLY {
                        let why = format!(
                            "The SSH client sent more than {MAX_EARLY} bytes before it named a command."
                        );
                        return Err(Fault::new(Reason::LimitExceeded, why));
                    }
                    continue;
                }
            };
            settings.extend(size);
            return Ok(Some(Start { settings, program }));
        }
    }

    /// Closes it. Clients print what comes as standard error, so a refusal is given as that.
    pub(super) async fn end(self, refusal: Option<Refusal>) {
        if let Some(refusal) = refusal {
            self.output.explain(&refusal).await;
            self.output.exit(EXIT_REFUSED).await;
        }
        // Each fails only if the client has gone.
        self.output.half.close().await.ok();
    }
}

impl Input {
    /// `None` if the connection has ended with the channel open.
    pub(super) async fn next(&mut self) -> Option<ChannelMsg> {
        if !self.early.is_empty() {
            return Some(ChannelMsg::Data { data: std::mem::take(&mut self.early).freeze() });
        }
        if std::mem::take(&mut self.has_early_eof) {
            return Some(ChannelMsg::Eof);
        }
        self.half.wait().await
    }

    /// The next bytes, past any other message. `None` at their end, whole or not.
    pub(super) async fn data(&mut self) -> Option<Bytes> {
        loop {
            match self.next().await? {
                ChannelMsg::Data { data } => return Some(data),
                ChannelMsg::Eof | ChannelMsg::Close => return None,
                _ => {}
            }
        }
    }
}

impl Drop for Input {
    /// The library would keep what is unread for as long as the connection lasts.
    fn drop(&mut self) {
        while self.half.wait().now_or_never().flatten().is_some() {}
    }
}

impl Output {
    /// To standard output, or else to the numbered stream. False if the client has gone.
    pub(super) async fn write(&self, stream: Option<u32>, bytes: Bytes) -> bool {
        let writing = async {
            match stream {
                None => self.half.data_bytes(bytes).await,
                Some(stream) => self.half.extended_data_bytes(stream, bytes).await,
            }
        };
        self.is_gone.run_until_cancelled(writing).await.is_some_and(|written| written.is_ok())
    }

    pub(super) async fn explain(&self, refusal: &Refusal) {
        self.write(Some(STDERR), format!("{}\r\n", in_words(refusal).await).into()).await;
    }

    pub(super) async fn exit(&self, status: u32) {
        self.half.eof().await.ok();
        self.half.exit_status(status).await.ok();
    }
}

/// One line. It waits for the record, and for as long as a cell that floods its log must.
pub(super) async fn in_words(refusal: &Refusal) -> String {
    let Explained { recorded, explanation, delay, .. } = refusal.explained().await;
    tokio::time::sleep(delay).await;
    let reason = recorded.map(|(reason, seq)| format!(" ({reason}, record {seq})")).unwrap_or_default();
    format!("cellgate: {}{reason}", printable(&explanation))
}
