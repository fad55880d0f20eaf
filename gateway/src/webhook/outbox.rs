//! The messages that are still to be delivered, a file each.

use std::collections::{HashSet, VecDeque};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::message::Message;
use crate::error::{GatewayError, Problem};
use crate::files;
use crate::process::tell_owner;

const FOLDER: &str = "webhook";
const MAX_WAITING: usize = 4096;

pub(super) struct Outbox {
    folder: PathBuf,
    waiting: Mutex<VecDeque<Message>>,
}

impl Outbox {
    pub(super) fn open(state: &Path) -> Result<Self, GatewayError> {
        let outbox = Self { folder: state.join(FOLDER), waiting: Mutex::default() };
        outbox.take_up().map(|()| outbox)
    }

    /// Adds what another process has left. One that cannot be read stays where it is, and holds up no other.
    pub(super) fn take_up(&self) -> Result<(), GatewayError> {
        let mut waiting = self.waiting.lock();
        let known: HashSet<PathBuf> = waiting.iter().map(|message| self.path(message)).collect();
        let left = files::files_in(&self.folder)?.into_iter().filter(|path| !known.contains(path));
        waiting.extend(left.filter_map(|path| files::read::<Message>(&path).map_err(tell_owner).ok()));
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.waiting.lock().len()
    }

    /// Signs and revocations go before questions, so that a cell cannot hold them back by asking.
    pub(super) fn first(&self) -> Option<Message> {
        let waiting = self.waiting.lock();
        waiting.iter().find(|message| !message.is_question).or(waiting.front()).cloned()
    }

    /// It is sent even if it cannot be stored.
    pub(super) fn add(&self, message: Message) -> Result<(), GatewayError> {
        if self.len() >= MAX_WAITING {
            let question = self.waiting.lock().iter().find(|it| it.is_question).cloned();
            let full =
                || Problem::Webhook(format!("{MAX_WAITING} alerts are waiting, so one more is dropped"));
            self.remove(&question.ok_or_else(full)?)?;
        }
        let stored = files::write(&self.path(&message), &message);
        self.waiting.lock().push_back(message);
        stored
    }

    pub(super) fn remove(&self, message: &Message) -> Result<(), GatewayError> {
        self.waiting.lock().retain(|other| other.id != message.id);
        files::remove(&self.path(message))
    }

    fn path(&self, message: &Message) -> PathBuf {
        self.folder.join(&message.id).with_extension("json")
    }
}

#[cfg(test)]
mod tests {
    use super::super::message::Key;
    use super::*;

    #[test]
    fn a_message_and_a_key_in_format_1_still_open() {
        let state = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/webhook-1"));
        let (message, key) = (Outbox::open(state).unwrap().first().unwrap(), Key::find(state).unwrap());
        let request = message.request(&"http://hook.test/".parse().unwrap(), &key).unwrap();
        assert_eq!(request.headers()["webhook-id"], "msg_1898fd5c3a2b40001f2e3d4c");
        assert!(request.body().starts_with(br#"{"data":{"by":"alice""#));
    }
}
