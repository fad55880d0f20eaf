//! Joins the owner's terminal to the cell's own.
//!
//! For an interactive command the owner's terminal is raw, and the cell's does the echoing, line
//! editing and Ctrl-C. In a pipeline the owner's is shared with other programs, so it is left as it
//! is, unless the command changes the modes of its own, as a password prompt or a pager does.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{
    self, LocalModes, OptionalActions::Now, QueueSelector, SpecialCodeIndex, Termios, Winsize,
};

use super::Streams;
use super::clipboard::{Queries, Replies};
use super::prompt::{Dialog, Keys, Prompt};
use super::streams::write_all;

const LINE_MODES: LocalModes = LocalModes::ECHO.union(LocalModes::ICANON);
/// No signal tells a running job that it has been brought to the foreground.
const LOOK_AGAIN: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
const TO_NOTICE_A_SIZE: Duration = Duration::from_millis(150);

pub(super) struct Terminal {
    cells: OwnedFd,
    keyboard: Option<BorrowedFd<'static>>,
    screen: BorrowedFd<'static>,
    streams: Streams,
    /// Keys that the cell's terminal has had no room for yet.
    typed: Vec<u8>,
    queries: Queries,
    replies: Replies,
    initial_modes: LocalModes,
    interactive: bool,
    /// The owner's settings, while their terminal is raw.
    saved: Option<Termios>,
    prompt: Option<Prompt>,
}

impl Terminal {
    pub(super) fn attach(
        cells: OwnedFd,
        streams: Streams,
        dialog: Option<Box<dyn Dialog>>,
    ) -> io::Result<Self> {
        let screen = match streams {
            Streams { output_is_terminal: true, .. } => stdout(),
            Streams { errors_is_terminal: true, .. } => stderr(),
            _ => stdin(),
        };
        let interactive = streams.input_is_terminal && streams.output_is_terminal;
        // In the background, the owner's terminal has the modes of whichever program is in front.
        let mut modes = termios::tcgetattr(&cells)?;
        if is_in_foreground(screen) {
            modes = termios::tcgetattr(screen)?;
        }
        // With this, the cell's terminal leaves echoing and editing to the owner's.
        modes.local_modes.set(LocalModes::EXTPROC, !interactive);
        termios::tcsetattr(&cells, Now, &modes)?;
        rustix::io::ioctl_fionbio(&cells, true)?;
        let keyboard = Some(if streams.input_is_terminal { stdin() } else { screen });
        let initial_modes = modes.local_modes & LINE_MODES;
        let mut terminal = Self {
            cells,
            keyboard,
            screen,
            streams,
            typed: Vec::new(),
            queries: Queries::default(),
            replies: Replies::default(),
            initial_modes,
            interactive,
            saved: None,
            // In a pipeline the terminal is not cellgate's to draw on.
            prompt: dialog.filter(|_| interactive).map(|dialog| Prompt::new(dialog, screen)),
        };
        terminal.resize();
        terminal.take_over();
        Ok(terminal)
    }

    /// Ready when the cell has drawn something, or has room for waiting keys.
    pub(super) fn screen(&self) -> PollFd<'_> {
        let mut awaited = PollFlags::empty();
        awaited.set(PollFlags::IN, !self.is_covered());
        awaited.set(PollFlags::OUT, !self.typed.is_empty());
        PollFd::new(&self.cells, awaited)
    }

    /// Ready when the owner may have something new to answer.
    pub(super) fn bell(&self) -> Option<PollFd<'_>> {
        Some(PollFd::from_borrowed_fd(self.prompt.as_ref()?.bell(), PollFlags::IN))
    }

    fn is_covered(&self) -> bool {
        self.prompt.as_ref().is_some_and(Prompt::is_open)
    }

    /// Ready when the owner has typed something that is the command's to read.
    pub(super) fn keys(&self) -> Option<PollFd<'_>> {
        let keyboard = self.keyboard.filter(|_| self.typed.is_empty() && self.may_read_keys())?;
        Some(PollFd::from_borrowed_fd(keyboard, PollFlags::IN))
    }

    pub(super) fn next_look(&self) -> Option<Timespec> {
        (self.saved.is_none() || self.prompt.as_ref().is_some_and(Prompt::has_title)).then_some(LOOK_AGAIN)
    }

    /// Moves what is waiting, in both directions.
    pub(super) fn exchange(&mut self, keys_ready: bool, has_rung: bool) {
        self.take_over();
        if !self.is_covered() {
            self.draw();
        }
        if let Some(prompt) = &mut self.prompt {
            if has_rung {
                prompt.take_notice();
            }
            if self.saved.is_some() {
                let in_line_mode = |modes: Termios| modes.local_modes.contains(LocalModes::ICANON);
                prompt.announce(|| termios::tcgetattr(&self.cells).is_ok_and(in_line_mode));
            }
        }
        if keys_ready && self.may_read_keys() {
            self.read_keys();
        }
        if !self.typed.is_empty() {
            let accepted = rustix::io::write(&self.cells, &self.typed).unwrap_or(0);
            self.typed.drain(..accepted);
        }
    }

    /// The kernel then sends SIGWINCH in the cell.
    pub(super) fn resize(&self) {
        let _ = termios::tcgetwinsize(self.screen).and_then(|size| termios::tcsetwinsize(&self.cells, size));
    }

    /// Gives the owner's terminal back as it was.
    pub(super) fn release(&mut self) {
        self.prompt.iter_mut().for_each(Prompt::close);
        // Bounded, because a stopped command's other processes may go on drawing.
        let _ = (0..64).all(|_| self.draw());
        let _ = write_all(self.screen, &self.queries.finish());
        if let Some(saved) = self.saved.take() {
            let _ = termios::tcsetattr(self.screen, Now, &saved);
            // The terminal's answers to the cell's queries must not reach the owner's shell.
            let _ = termios::tcflush(self.screen, QueueSelector::IFlush);
        }
    }

    /// Makes the owner's terminal raw, if the command needs that and this job is in front.
    fn take_over(&mut self) {
        if self.saved.is_some() || !is_in_foreground(self.screen) {
            return;
        }
        if !self.interactive {
            if termios::tcgetattr(&self.cells)
                .is_ok_and(|it| it.local_modes & LINE_MODES == self.initial_modes)
            {
                return;
            }
            self.become_interactive();
        }
        let Ok(saved) = termios::tcgetattr(self.screen) else { return };
        let mut raw = saved.clone();
        raw.make_raw();
        if !self.streams.output_is_terminal {
            // The rest of the pipeline still prints plain newlines.
            raw.output_modes = saved.output_modes;
        }
        self.saved = termios::tcsetattr(self.screen, Now, &raw).is_ok().then_some(saved);
        self.resize();
    }

    fn become_interactive(&mut self) {
        self.interactive = true;
        if let Ok(mut modes) = termios::tcgetattr(&self.cells) {
            modes.local_modes.remove(LocalModes::EXTPROC);
            let _ = termios::tcsetattr(&self.cells, Now, &modes);
        }
    }

    /// A terminal that is neither raw by our doing nor in line mode is being read by a pager.
    fn may_read_keys(&self) -> bool {
        let in_line_mode =
            || termios::tcgetattr(self.screen).is_ok_and(|it| it.local_modes.contains(LocalModes::ICANON));
        is_in_foreground(self.screen)
            && (self.saved.is_some() || (self.streams.input_is_terminal && in_line_mode()))
    }

    fn read_keys(&mut self) {
        let Some(keyboard) = self.keyboard else { return };
        let mut keys = [0; 4096];
        match (rustix::io::read(keyboard, &mut keys), termios::tcgetattr(keyboard)) {
            (Ok(0), Ok(modes)) => {
                // Only a terminal that edits lines itself can tell Ctrl-D from the text before it.
                self.become_interactive();
                self.typed.push(modes.special_codes[SpecialCodeIndex::VEOF]);
            }
            (Ok(length), Ok(_)) => {
                let keys = keys.get(..length).unwrap_or_default();
                let fate = self.prompt.as_mut().map_or(Keys::ForTheCell, |prompt| prompt.read(keys));
                let is_passed = matches!(fate, Keys::ForTheCell | Keys::Closed { and_for_the_cell: true });
                // Every byte is followed, so that a reply which began behind the screen is still known for one.
                self.typed.extend(keys.iter().filter(|&&key| self.replies.admits(key) && is_passed));
                if matches!(fate, Keys::Closed { .. }) {
                    self.have_redrawn();
                }
            }
            (Err(rustix::io::Errno::INTR | rustix::io::Errno::AGAIN), _) => {}
            // The terminal has hung up.
            _ => self.keyboard = None,
        }
    }

    /// A terminal has no third screen, so a program on the second has lost its own. A change of size makes it draw.
    fn have_redrawn(&self) {
        if self.prompt.as_ref().is_some_and(|prompt| prompt.display.is_alternate())
            && let Ok(size) = termios::tcgetwinsize(self.screen)
        {
            let _ =
                termios::tcsetwinsize(&self.cells, Winsize { ws_col: size.ws_col.saturating_sub(1), ..size });
            std::thread::sleep(TO_NOTICE_A_SIZE);
            self.resize();
        }
    }

    /// Whether there was anything to draw. A screen that has gone away loses it.
    fn draw(&mut self) -> bool {
        let mut drawn = [0; 16384];
        let length = rustix::io::read(&self.cells, &mut drawn).unwrap_or(0);
        let drawn = self.queries.filter(drawn.get(..length).unwrap_or_default());
        self.prompt.iter_mut().for_each(|prompt| prompt.display.follow(&drawn));
        let _ = write_all(self.screen, &drawn);
        length > 0
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.release();
    }
}

/// A terminal that does not control this process has no foreground, and can be used freely.
fn is_in_foreground(terminal: BorrowedFd<'_>) -> bool {
    termios::tcgetpgrp(terminal).map_or(true, |group| group == rustix::process::getpgrp())
}
