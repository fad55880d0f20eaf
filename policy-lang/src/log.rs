//! The `[log]` table.

pub(crate) const MIN_SIZE: u64 = 4096;

/// How a cell's log is kept, and where it is shipped.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct LogSettings {
    pub(crate) rotate_at: Option<u64>,
    pub(crate) keep_parts: Option<u32>,
    pub(crate) max_size: u64,
    pub(crate) max_trajectory_size: u64,
    pub(crate) keep_days: Option<u32>,
    pub(crate) sync: bool,
    pub(crate) otlp: Option<String>,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self {
            rotate_at: None,
            keep_parts: None,
            max_size: 8 << 30,
            max_trajectory_size: 2 << 30,
            keep_days: Some(90),
            sync: false,
            otlp: None,
        }
    }
}

impl LogSettings {
    /// The size in bytes at which the file becomes a part, if the policy states one.
    pub fn rotate_at(&self) -> Option<u64> {
        self.rotate_at
    }

    /// The same for a log in the state directory, if the policy states none.
    pub fn usual_part_size(&self) -> u64 {
        (self.max_size / 16).clamp(MIN_SIZE, 64 << 20)
    }

    /// How many rotated parts are kept, if the policy lets older ones go whatever their age. At least one.
    pub fn keep_parts(&self) -> Option<u32> {
        self.keep_parts
    }

    /// The bytes of decisions, before compression, at which traffic stops.
    pub fn max_size(&self) -> u64 {
        self.max_size
    }

    /// The bytes of `exec` and `file` records, before compression, at which those are left out.
    pub fn max_trajectory_size(&self) -> u64 {
        self.max_trajectory_size
    }

    /// How long a record in the state directory is kept, at least. `None` is for ever.
    pub fn keep_days(&self) -> Option<u32> {
        self.keep_days
    }

    /// Whether each record is on the disk, and not only in the kernel, before its traffic passes.
    pub fn sync(&self) -> bool {
        self.sync
    }

    /// The URL that takes the records as OTLP logs.
    pub fn otlp(&self) -> Option<&str> {
        self.otlp.as_deref()
    }

    /// Each setting as `policy diff` shows it.
    pub(crate) fn described(&self) -> impl Iterator<Item = String> {
        let Self { rotate_at, keep_parts, max_size, max_trajectory_size, keep_days, sync, otlp } = self;
        let settings = [
            rotate_at.map(|size| format!("rotate_at = {size}")),
            keep_parts.map(|parts| format!("keep_parts = {parts}")),
            Some(format!("max_size = {max_size}")),
            Some(format!("max_trajectory_size = {max_trajectory_size}")),
            Some(format!("keep_days = {}", keep_days.map_or("forever".into(), |days| days.to_string()))),
            Some(format!("sync = {sync}")),
            otlp.as_ref().map(|url| format!("otlp = {url}")),
        ];
        settings.into_iter().flatten().map(|setting| format!("[log] {setting}"))
    }
}
