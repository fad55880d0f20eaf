//! The difference between two settings files, and making it in a third.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::BString;

use super::{Git, Setting, output};

/// Of all the values of one name.
#[derive(Default)]
pub(crate) struct Change {
    pub(crate) name: BString,
    pub(crate) before: Vec<Setting>,
    pub(crate) after: Vec<Setting>,
}

/// In the order of their names.
pub(crate) fn changes(before: Vec<Setting>, after: Vec<Setting>) -> Vec<Change> {
    let mut all = BTreeMap::<BString, Change>::new();
    before.into_iter().for_each(|it| all.entry(it.full_name()).or_default().before.push(it));
    after.into_iter().for_each(|it| all.entry(it.full_name()).or_default().after.push(it));
    let changed = all.into_iter().filter(|(_, change)| change.before != change.after);
    changed.map(|(name, change)| Change { name, ..change }).collect()
}

impl Setting {
    pub(crate) fn full_name(&self) -> BString {
        let subsection = self.subsection.as_ref().map(|name| name.as_slice());
        bstr::join(
            ".",
            [Some(self.section.as_bytes()), subsection, Some(self.key.as_bytes())].into_iter().flatten(),
        )
        .into()
    }
}

impl Git {
    /// Git edits the file itself, so its comments and its order stay.
    pub(crate) fn apply(&self, change: &Change, file: &Path) -> io::Result<()> {
        let run = |action: &str, value: Option<&[u8]>| {
            let mut command = self.command();
            command
                .args(["config", "--file"])
                .arg(file)
                .args([action, "--"])
                .arg(OsStr::from_bytes(&change.name));
            output(command.args(value.map(OsStr::from_bytes)), &[]).map(drop)
        };
        let mut values =
            change.after.iter().map(|it| it.value.as_ref().map_or(b"true".as_slice(), |value| value));
        match values.next() {
            None => run("--unset-all", None),
            first => {
                run("--replace-all", first).and_then(|()| values.try_for_each(|it| run("--add", Some(it))))
            }
        }
    }
}
