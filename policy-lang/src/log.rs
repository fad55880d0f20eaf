//! The `[log]` table.

/// How a cell's log is kept, and where it is shipped.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct LogSettings {
    pub(crate) rotate_at: Option<u64>,
    pub(crate) keep_parts: u32,
    pub(crate) keep_days: Option<u32>,
    pub(crate) sync: bool,
    pub(crate) otlp: Option<String>,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self { rotate_at: None, keep_parts: 16, keep_days: Some(90), sync: false, otlp: None }
    }
}

impl LogSettings {
    /// The size in bytes at which the file becomes a part, if the policy states one.
    pub fn rotate_at(&self) -> Option<u64> {
        self.rotate_at
    }

    /// How many rotated parts are kept. At least one.
    pub fn keep_parts(&self) -> u32 {
        self.keep_parts
    }

    /// How long a log in the state directory outlives its last record. `None` is for ever.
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
        let Self { rotate_at, keep_parts, keep_days, sync, otlp } = self;
        let settings = [
            rotate_at.map(|size| format!("rotate_at = {size}")),
            Some(format!("keep_parts = {keep_parts}")),
            Some(format!("keep_days = {}", keep_days.map_or("forever".into(), |days| days.to_string()))),
            Some(format!("sync = {sync}")),
            otlp.as_ref().map(|url| format!("otlp = {url}")),
        ];
        settings.into_iter().flatten().map(|setting| format!("[log] {setting}"))
    }
}
