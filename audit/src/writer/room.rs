//! How much a log may hold. The trajectory has a share of its own, so it takes no room from decisions.
//! Sizes are of the lines as they were written, so nothing depends on how well or how soon they compress.

use cellgate_policy_lang::LogSettings;

use crate::record::{ASKED, Event, Record};
use crate::text::size;

/// Which limit a record is under.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Share {
    /// What the cell asks for. It is refused if there is no room.
    Decisions,
    /// Left out if there is no room.
    Programs,
    /// Left out sooner, so that a flood of them does not hide which programs ran.
    Files,
}

/// Bytes of a stretch of the log.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) total: u64,
    pub(super) trajectory: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Room {
    pub(super) max_decisions: u64,
    max_trajectory: u64,
    pub(super) used: Usage,
}

impl Share {
    /// `None` for what is always written: the owner's doing, or the end of something that is on record.
    pub(super) fn of(record: &Record<'_>) -> Option<Self> {
        match record.event {
            Event::Exec => Some(Self::Programs),
            Event::File => Some(Self::Files),
            Event::Connection
            | Event::Request
            | Event::Datagram
            | Event::Inbound
            | Event::Lookup
            | Event::Signature => record.answers.is_none().then_some(Self::Decisions),
            Event::Approval => (record.answer.as_deref() == Some(ASKED)).then_some(Self::Decisions),
            Event::Start | Event::Policy | Event::Outcome | Event::Sign | Event::Review | Event::Stop => None,
        }
    }
}

impl Room {
    /// `window` is what `keep_parts` lets a log hold. The trajectory alone must not rotate a decision out of it.
    pub(super) fn new(settings: &LogSettings, window: Option<u64>) -> Self {
        let max_trajectory = settings.max_trajectory_size().min(window.map_or(u64::MAX, |window| window / 2));
        Self { max_decisions: settings.max_size(), max_trajectory, used: Usage::default() }
    }

    pub(super) fn admits(&self, share: Share) -> bool {
        match share {
            Share::Decisions => self.decisions() < self.max_decisions,
            Share::Programs => self.used.trajectory < self.max_trajectory,
            Share::Files => self.used.trajectory < self.max_trajectory / 4 * 3,
        }
    }

    /// Whether parts that have had their term should go.
    pub(super) fn is_short(&self) -> bool {
        self.decisions() > self.max_decisions / 2 || self.used.trajectory > self.max_trajectory / 2
    }

    pub(super) fn release(&mut self, freed: Usage) {
        self.used.total = self.used.total.saturating_sub(freed.total);
        self.used.trajectory = self.used.trajectory.saturating_sub(freed.trajectory);
    }

    /// The `detail` of the one record that says that a share is spent.
    pub(super) fn explain(&self, share: Share) -> String {
        let what = match share {
            Share::Decisions => {
                let limit = size(self.max_decisions);
                return format!(
                    "The log has reached [log] max_size, {limit}. From here on, traffic is refused with no record."
                );
            }
            Share::Programs => "programs",
            Share::Files => "files",
        };
        format!(
            "From here on, {what} have no record: they have used their part of the {} that the log has for the \
             trajectory. [log] max_trajectory_size sets it, up to half of what keep_parts keeps.",
            size(self.max_trajectory)
        )
    }

    fn decisions(&self) -> u64 {
        self.used.total.saturating_sub(self.used.trajectory)
    }
}
