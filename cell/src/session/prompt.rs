//! cellgate's own screen on the owner's terminal, and the signal that something waits there.
//!
//! The cell cannot write to the keyboard, but it can make the terminal answer there, and the owner may be typing to
//! it. So a key counts only if it comes alone, and an answer only after a pause in which nothing else came.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use cellgate_policy_lang::printable;
use rustix::termios;

use super::display::Display;
use super::streams::write_all;

const KEY_NAME: &str = "Ctrl-]";
/// As it is, under kitty's protocol with each state of the locks, and under xterm's `modifyOtherKeys`.
const KEY: [&[u8]; 6] =
    [b"\x1d", b"\x1b[93;5u", b"\x1b[93;69u", b"\x1b[93;133u", b"\x1b[93;197u", b"\x1b[27;5;93~"];
const PAUSE: Duration = Duration::from_millis(400);
/// How long the window's title gives the news.
const TITLE_TIME: Duration = Duration::from_mins(1);
/// Text from the cell cannot push the choices off the screen.
const MAX_ROWS_FOR_A_LINE: usize = 3;

/// What the owner is asked. Its text may come from the cell, and is escaped here.
pub trait Dialog {
    /// Readable when there may be a notice.
    fn bell(&self) -> BorrowedFd<'_>;
    /// What has not been announced yet.
    fn notice(&mut self) -> Option<Notice>;
    /// False if there is nothing to show.
    fn open(&mut self) -> bool;
    /// The lines to show.
    fn view(&self) -> Vec<String>;
    /// False once it has nothing more to show.
    fn press(&mut self, key: char) -> bool;
}

/// A few words on what is new.
pub struct Notice(pub String);

pub(super) struct Prompt {
    dialog: Box<dyn Dialog>,
    screen: BorrowedFd<'static>,
    pub(super) display: Display,
    unsaid: Option<String>,
    title: Option<(String, Instant)>,
    /// While it is open: when it last drew, or last got something that was no answer.
    quiet_since: Option<Instant>,
}

/// What becomes of one read from the keyboard.
#[derive(Eq, PartialEq)]
pub(super) enum Keys {
    ForTheCell,
    Taken,
    /// The screen has closed. If `and_for_the_cell`, it was by its own key, which the cell then gets.
    Closed {
        and_for_the_cell: bool,
    },
}

impl Prompt {
    pub(super) fn new(dialog: Box<dyn Dialog>, screen: BorrowedFd<'static>) -> Self {
        Self { dialog, screen, display: Display::default(), unsaid: None, title: None, quiet_since: None }
    }

    pub(super) fn bell(&self) -> BorrowedFd<'_> {
        self.dialog.bell()
    }

    pub(super) fn is_open(&self) -> bool {
        self.quiet_since.is_some()
    }

    pub(super) fn has_title(&self) -> bool {
        self.title.is_some()
    }

    pub(super) fn take_notice(&mut self) {
        if let Some(Notice(news)) = self.dialog.notice() {
            self.unsaid = Some(format!("cellgate: {}. Press {KEY_NAME} to answer", printable(&news)));
        }
    }

    /// Rings, notifies and sets the title, none of which moves the cursor. A program that `prints_lines` gets one more.
    pub(super) fn announce(&mut self, prints_lines: impl FnOnce() -> bool) {
        if self.is_open() || !self.display.is_at_rest() {
            return;
        }
        let is_overwritten = self.display.take_title_change();
        if self.title.as_ref().is_some_and(|(_, since)| since.elapsed() > TITLE_TIME) {
            self.restore_title();
        }
        if let Some(news) = self.unsaid.take() {
            let save = if self.has_title() { "" } else { "\x1b[22;2t" };
            self.write(&format!("{save}\x1b]2;{news}\x07\x1b]9;{news}\x07\x07"));
            if self.display.is_at_start_of_line() && prints_lines() {
                self.write(&format!("{news}\r\n"));
            }
            self.title = Some((news, Instant::now()));
        } else if let Some((news, _)) = self.title.as_ref().filter(|_| is_overwritten) {
            self.write(&format!("\x1b]2;{news}\x07"));
        }
    }

    pub(super) fn read(&mut self, keys: &[u8]) -> Keys {
        let is_own_key = KEY.contains(&keys);
        let Some(quiet_since) = self.quiet_since else {
            if !is_own_key || !self.dialog.open() {
                return Keys::ForTheCell;
            }
            self.unsaid = None;
            self.write(&self.display.cover());
            self.restore_title();
            self.draw();
            return Keys::Taken;
        };
        let is_meant = quiet_since.elapsed() >= PAUSE;
        let stays_open = match *keys {
            _ if is_own_key => false,
            [0x03 | 0x1b] => false,
            [key @ b'a'..=b'z'] if is_meant => self.dialog.press(key.into()),
            _ => true,
        };
        if stays_open {
            self.draw();
            return Keys::Taken;
        }
        self.close();
        Keys::Closed { and_for_the_cell: is_own_key }
    }

    /// Leaves the terminal as the cell had it.
    pub(super) fn close(&mut self) {
        if self.quiet_since.take().is_some() {
            self.write(&self.display.uncover());
        }
        self.restore_title();
    }

    pub(super) fn draw(&mut self) {
        let width = termios::tcgetwinsize(self.screen).map_or(0, |size| usize::from(size.ws_col));
        let most = if width == 0 { 80 } else { width } * MAX_ROWS_FOR_A_LINE - 4;
        let mut text = "\x1b[H\x1b[2J\x1b[7m cellgate \x1b[m\r\n\r\n".to_owned();
        for line in self.dialog.view() {
            let line = printable(&line);
            text.extend(line.chars().take(most));
            text += if line.chars().count() > most { "...\r\n" } else { "\r\n" };
        }
        self.write(&text);
        self.quiet_since = Some(Instant::now());
    }

    fn restore_title(&mut self) {
        if self.title.take().is_some() {
            self.write("\x1b]2;\x07\x1b[23;2t");
        }
    }

    /// A screen that has gone away loses it.
    fn write(&self, text: &str) {
        let _ = write_all(self.screen, text.as_bytes());
    }
}
