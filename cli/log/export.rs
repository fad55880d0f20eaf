//! `cellgate log export`.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use cellgate_audit::{Export, ExportFormat, ExportPlace, Feed, Listing, write_csv, write_ocsf};
use cellgate_gateway::{files, output_path, state_dir};
use rustix::fs::{Mode, OFlags};

use super::selection::Selection;
use super::{about, failure, stream, warn};
use crate::verdict::Verdict;

const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(super) struct Args {
    /// What to print
    #[arg(long)]
    format: Format,
    /// Keep printing as records are written, in every log of the state directory
    #[arg(short, long, conflicts_with = "logs")]
    follow: bool,
    /// Go on from where this file says, and keep it up to date. It is made if it is missing
    #[arg(long, value_name = "FILE", conflicts_with = "logs")]
    cursor: Option<PathBuf>,
    /// Go on after this cursor, as --format json and the API's events give it
    #[arg(long, value_name = "CURSOR", conflicts_with_all = ["logs", "cursor"])]
    after: Option<u64>,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Each record on a line. With --follow, --cursor or --after, it has its `cursor` too
    Json,
    /// A row for each record
    Csv,
    /// An OCSF event a line, for each connection, request and other sign of attack
    Ocsf,
}

pub(super) fn export(args: &Args) -> Verdict {
    if args.follow || args.cursor.is_some() || args.after.is_some() {
        return from_feed(args);
    }
    let mut records = args.selection.open(false)?;
    stream(|out| match args.format {
        Format::Json => Listing::write_json(&mut records, out),
        Format::Csv => write_csv(&mut records, out),
        Format::Ocsf => write_ocsf(&mut records, out),
    })?;
    warn(&mut records);
    Ok(true)
}

/// The file is written after the records, so a crash repeats a few and loses none.
fn from_feed(args: &Args) -> Verdict {
    let state = state_dir().map_err(failure)?;
    let file = args.cursor.as_ref().map(|path| output_path(&state, path)).transpose().map_err(failure)?;
    let _only_one = file.as_ref().map(|file| lock(file.with_added_extension("lock"))).transpose()?;
    let saved = file.as_deref().map(files::read_if_present).transpose().map_err(failure)?;
    let mut place: ExportPlace = saved.flatten().unwrap_or_default();
    place.after = args.after.unwrap_or(place.after);
    let format = match args.format {
        Format::Json => ExportFormat::Json,
        Format::Csv => ExportFormat::Csv,
        Format::Ocsf => ExportFormat::Ocsf,
    };
    let feed = Feed::new(&state);
    let mut export = Export::new(&feed, place, format, args.selection.filter()).map_err(failure)?;
    let mut is_wanted = stream(|out| Ok(export.begin(out)?))?;
    while is_wanted {
        let records = export.read().map_err(failure)?;
        match (records.is_empty(), args.follow) {
            (true, true) => std::thread::sleep(POLL),
            (true, false) if file.is_some() => break,
            (true, false) => return stream(|out| Ok(export.finish(out)?)).map(|_| true),
            (false, _) => {
                is_wanted = stream(|out| Ok(export.write(&records, out)?))?;
                let mut file = file.iter().filter(|_| is_wanted);
                file.try_for_each(|file| files::write(file, export.place())).map_err(failure)?;
            }
        }
    }
    Ok(true)
}

fn lock(path: PathBuf) -> Result<File, String> {
    // A cell may have left a link or a pipe there.
    let flags = OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let opened = rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR);
    let file = File::from(opened.map_err(|cause| about(&path, cause))?);
    let locked =
        file.try_lock().map_err(|_| about(&path, "another export is using this cursor. Give each its own"));
    locked.map(|()| file)
}
