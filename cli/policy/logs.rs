//! `cellgate policy replay` and `cellgate policy suggest`.

use std::fmt::Display;
use std::path::Path;

use cellgate_audit::{Attempts, Gaps, ReadError, Replay, Suggestion};
use cellgate_cell::Programs;
use cellgate_policy_lang::printable;

use super::{Verdict, load, print};

pub(super) fn replay(file: &Path, log: &Path) -> Verdict {
    let policy = load(file)?;
    let programs = Programs::resolve(&policy);
    let replay = Replay::new(&attempts(log)?, &policy, &|path| programs.identify(path));
    print(&replay)?;
    Ok(replay.changed() == 0)
}

pub(super) fn suggest(log: &Path) -> Verdict {
    print(Suggestion::new(&attempts(log)?))?;
    Ok(true)
}

/// A crash can leave a damaged line in a log, so those are passed over with a warning.
fn attempts(argument: &Path) -> Result<Attempts, String> {
    let logs = crate::log::located(&[argument.to_owned()])?;
    let [log] = logs.as_slice() else {
        return Err(format!("error: {} holds {} logs; name one of them", argument.display(), logs.len()));
    };
    if !log.exists() && log.components().count() == 1 {
        let name = log.display();
        return Err(format!(
            "error: {name} is neither a file nor a cell with a log; `cellgate log summary` lists the cells"
        ));
    }
    let about = |cause: &dyn Display| format!("{}: {}", log.display(), printable(&cause.to_string()));
    let unusable = |cause: &dyn Display| format!("error: {}", about(cause));
    let (mut attempts, mut gaps) = (Attempts::default(), Gaps::default());
    let (mut records, mut damaged, mut first_damage) = (0_u64, 0_u64, None);
    for line in cellgate_audit::read(log).map_err(|error| unusable(&error))? {
        match line {
            Ok(record) => {
                records += 1;
                attempts.add(&record);
                gaps.add(&record);
            }
            Err(error @ ReadError::Malformed { .. }) => {
                damaged += 1;
                gaps.pass_damage();
                first_damage.get_or_insert(error);
            }
            Err(error) => return Err(unusable(&error)),
        }
    }
    match first_damage {
        Some(error) if records == 0 => return Err(unusable(&error)),
        Some(error) => eprintln!("warning: {} (lines left out: {damaged})", about(&error)),
        None => {}
    }
    gaps.take().iter().for_each(|gap| eprintln!("warning: {}", about(gap)));
    Ok(attempts)
}
