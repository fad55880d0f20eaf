//! `cellgate log summary` and `report`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use cellgate_audit::{Report, Summary};
use cellgate_gateway::{output_path, state_dir};
use rustix::fs::{Mode, OFlags};
use tempfile::NamedTempFile;

use super::selection::{Baseline, Selection};
use super::verify::TrustArgs;
use super::{about, failure, stream, warn};
use crate::verdict::Verdict;

#[derive(clap::Args)]
pub(super) struct SummaryArgs {
    /// Print one JSON object, with every group
    #[arg(long)]
    json: bool,
    /// Print every row, and not only the leading ones
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    baseline: Baseline,
    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args)]
pub(super) struct ReportArgs {
    /// The page to write
    #[arg(long, value_name = "FILE.html")]
    out: PathBuf,
    #[command(flatten)]
    baseline: Baseline,
    #[command(flatten)]
    trust: TrustArgs,
    #[command(flatten)]
    selection: Selection,
}

pub(super) fn summary(args: &SummaryArgs) -> Verdict {
    let mut records = args.selection.open(false)?;
    let mut summary = Summary::of(&mut records).map_err(failure)?;
    warn(&mut records);
    args.baseline.summary()?.inspect(|earlier| summary.compare_with(earlier));
    stream(|out| match (args.json, args.all) {
        (true, _) => Ok(summary.write_json(out)?),
        (false, true) => Ok(write!(out, "{summary:#}")?),
        (false, false) => Ok(write!(out, "{summary}")?),
    })?;
    Ok(true)
}

pub(super) fn report(args: &ReportArgs) -> Verdict {
    let mut records = args.selection.open(false)?;
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let logs = [args.selection.logs()?, args.baseline.logs()?].concat();
    if identity(&args.out).is_some_and(|out| logs.iter().any(|log| identity(log) == Some(out))) {
        return Err(about(&args.out, "this is one of the logs. Name another file with --out"));
    }
    let mut report = Report::of(&mut records, &args.trust.resolve()?).map_err(failure)?;
    warn(&mut records);
    args.baseline.summary()?.inspect(|earlier| report.compare_with(earlier));
    let page = cellgate_console::report(&report.to_json().map_err(|cause| about(&args.out, cause))?);
    let written = if is_own_descriptor(&args.out) {
        fs::write(&args.out, page)
    } else {
        replace(&output_path(&state_dir().map_err(failure)?, &args.out).map_err(failure)?, &page)
    };
    written.map(|()| true).map_err(|cause| about(&args.out, cause))
}

/// Such as `/dev/stdout`, or what a shell makes of `>(gzip)`.
fn is_own_descriptor(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr"].iter().any(|name| path == Path::new(name))
        || ["/dev/fd", "/proc/self/fd"].iter().any(|folder| path.parent() == Some(folder.as_ref()))
}

/// By a rename, since a cell may have left a pipe or another file's name there. The page tells what the logs tell, so
/// it is as private as they are.
fn replace(file: &Path, page: &str) -> io::Result<()> {
    // No cell can make a device.
    if file.symlink_metadata().is_ok_and(|it| it.file_type().is_char_device()) {
        let device =
            rustix::fs::open(file, OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        return File::from(device).write_all(page.as_bytes());
    }
    let mut draft = NamedTempFile::new_in(file.parent().unwrap_or(file))?;
    draft.write_all(page.as_bytes())?;
    Ok(draft.persist(file).map(drop)?)
}
