//! The owner's terminal: a shell in tmux, whose screen a test reads as a person would.

use std::process::Command;
use std::time::Duration;

use cellgate_lab::{Finished, Lab};
use tokio::time::sleep;

const POLL: Duration = Duration::from_millis(200);
const POLLS: u32 = 300;

pub(super) struct Terminal<'a>(&'a Lab);

impl<'a> Terminal<'a> {
    /// `tmux` is that command, with the owner's variables.
    pub(super) fn open(lab: &'a Lab, mut tmux: Command) -> Self {
        tmux.envs([("SHELL", "/bin/bash"), ("LANG", "C.UTF-8")]).args(["-S", "../home/tmux"]);
        Finished::of(tmux.args(["new-session", "-d", "-x", "200", "-y", "60", "PS1='owner$ ' exec sh"])).ok();
        Self(lab)
    }

    /// With what has scrolled off it.
    pub(super) fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p", "-J", "-S", "-200"]).trim_end().to_owned()
    }

    pub(super) async fn wait_for(&self, text: &str) -> String {
        self.wait_until(text, |screen| screen.contains(text)).await
    }

    pub(super) async fn wait_for_shell(&self) -> String {
        self.wait_until("the shell", |screen| screen.ends_with("owner$")).await
    }

    /// Enter comes later, or an agent would take it for part of a paste.
    pub(super) async fn enter(&self, line: &str) {
        self.tmux(&["send-keys", "-l", line]);
        self.wait_for(line).await;
        sleep(2 * POLL).await;
        self.tmux(&["send-keys", "Enter"]);
    }

    pub(super) async fn clear(&self) {
        self.enter("clear").await;
        self.wait_until("an empty screen", |screen| screen.trim() == "owner$").await;
    }

    async fn wait_until(&self, what: &str, is_there: impl Fn(&str) -> bool) -> String {
        for _ in 0..POLLS {
            let screen = self.screen();
            if is_there(&screen) {
                return screen;
            }
            sleep(POLL).await;
        }
        panic!("no {what:?} on the screen:\n{}\n{:#?}", self.screen(), super::world::denials(self.0));
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        Finished::of(Command::new("tmux").arg("-S").arg(self.0.path("home/tmux")).args(arguments)).ok()
    }
}
