//! `cellgate init`: a policy for the project at hand, from what its files and the owner's say that it needs.
//!
//! A project's files may be a stranger's, or a cell's. They can name a host to fetch from, which is then listed.
//! Only the owner can send one of their secrets to such a host, or open a private address: see `owner`.
//!
//! | Module | Job |
//! |---|---|
//! | `remotes`, `locks`, `mirrors`, `dotenv`, `servers` | Each reads one kind of file, and adds entries |
//! | `project` | Finds and reads the project's files |
//! | `endpoint`, `services` | A URL that a rule can hold; the APIs whose keys are known by name |
//! | `owner` | What the flags say, and else the terminal |
//! | `draft` | The entries, and their text |

mod dotenv;
mod draft;
mod endpoint;
mod locks;
mod mirrors;
mod owner;
mod project;
mod remotes;
mod servers;
mod services;

use std::error::Error;
use std::fs::Permissions;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use cellgate_gateway::{PROJECT_POLICY, accept_policy, checkout_around, project_of, state_dir};
use cellgate_policy_lang::{Policy, printable};
use cellgate_vault_adapter::EmbeddedStore;

use self::dotenv::Variables;
use self::draft::Draft;
use self::owner::{Answers, Owner};
use self::project::Project;
use crate::output::{Outcome, print, say};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to write the policy; - for standard output [default: cellgate.toml at the top of the project]
    file: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    answers: Answers,
}

/// All that the readers share.
struct Survey<'a> {
    project: &'a Project,
    variables: Variables,
    owner: Owner<'a>,
    draft: Draft,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let here = std::env::current_dir()?;
    let root = project_of(&here).unwrap_or(here);
    let is_printed = args.file.as_deref() == Some(Path::new("-"));
    let own = root.join(PROJECT_POLICY);
    let file = args.file.as_ref().filter(|_| !is_printed).map_or(Ok(own.clone()), path::absolute)?;
    if !is_printed && !args.force && file.symlink_metadata().is_ok() {
        return Err(exists(&file));
    }

    let state = state_dir()?;
    let project = Project::at(root.clone(), checkout_around(&state, &root)?)?;
    let draft = survey(&project, &args.answers, &file)?;
    project.take_problems().iter().chain(draft.notes()).for_each(|note| say(printable(note)));
    let text = draft.text();
    if is_printed {
        for (name, _) in draft.copied_values() {
            say(format_args!("nothing was stored, so this needs `cellgate secret set {name}`"));
        }
        return print(text);
    }

    // The text that was made here is what gets accepted, whatever the file holds by then.
    let policy = Policy::parse(&file, &text).map_err(|mistakes| mistakes.to_string())?;
    for (name, value) in draft.copied_values() {
        EmbeddedStore::new(&state).set(name, &value.into())?;
    }
    save(&file, &text, args.force)?;
    accept_policy(&state, &file, &policy)?;

    let name = printable(&file.to_string_lossy()).into_owned();
    let entries: String = draft.summary().map(|line| format!("  {}\n", printable(line))).collect();
    let entries = if entries.is_empty() {
        "  nothing yet: `cellgate allow HOST` adds a host\n".into()
    } else {
        entries
    };
    let is_found = file == own && project_of(&root).is_some();
    let option = if is_found { String::new() } else { format!(" --policy {name}") };
    print(format_args!(
        "Wrote {name}, which allows:\n{entries}Next: `cellgate run{option} AGENT`, or `cellgate run{option} -- COMMAND`\n"
    ))
}

fn survey(project: &Project, answers: &Answers, file: &Path) -> Result<Draft, Box<dyn Error>> {
    let mut draft = Draft::new(file);
    let variables = Variables::read(project, file, &mut draft);
    let mut survey = Survey { project, variables, owner: Owner::new(answers), draft };
    remotes::add(&mut survey)?;
    let servers = servers::read(project);
    let mut ecosystems = locks::ecosystems(project);
    for (ecosystem, sign) in servers.iter().filter_map(servers::Server::ecosystem) {
        ecosystems.entry(ecosystem).or_insert(sign);
    }
    mirrors::add(&mut survey, &ecosystems)?;
    locks::add(&mut survey, &ecosystems)?;
    servers::add(&mut survey, &servers)?;
    dotenv::add(&mut survey)?;
    Ok(survey.draft)
}

/// Whole or not at all, and never through a link that the project left under that name.
fn save(file: &Path, text: &str, replaces: bool) -> Outcome {
    let save = || {
        let folder = file.parent().unwrap_or(file);
        let mut new =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        new.write_all(text.as_bytes())?;
        new.as_file().sync_all()?;
        let saved = if replaces { new.persist(file) } else { new.persist_noclobber(file) };
        saved.map(drop).map_err(|failure| failure.error)
    };
    save().map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => exists(file),
        _ => format!("cannot write {}: {error}", printable(&file.to_string_lossy())).into(),
    })
}

fn exists(file: &Path) -> Box<dyn Error> {
    format!("{} exists; name another file, or replace it with --force", printable(&file.to_string_lossy()))
        .into()
}
