//! `cellgate allow`.

use std::error::Error;

use cellgate_api::Control;
use cellgate_gateway::{Added, Allow, Allowed, CellState, Consent, SavedRules, state_dir};
use cellgate_policy_lang::{Addition, Host, Target, printable};
use serde_json::{Value, json};

use crate::enter::project_around;
use crate::output::{Outcome, print, print_json, say};
use crate::question::Terminal;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A host, or a pattern such as `*.example.com`. With none, print what has been saved for this project
    #[arg(value_name = "HOST[:PORT]")]
    host: Option<String>,
    /// Only this cell [default: every run in this project]
    #[arg(long, value_name = "CELL", requires = "host")]
    cell: Option<String>,
    /// Only this program [default: every program]
    #[arg(long, value_name = "P", requires = "host")]
    program: Option<String>,
    /// Only until the cell ends
    #[arg(long, requires = "host")]
    session: bool,
    /// The host may lead to the private addresses that it has now
    #[arg(long, requires = "host")]
    private: bool,
    /// Pass its TLS through without inspecting it, for a program that pins certificates
    #[arg(long, requires = "host")]
    no_inspect: bool,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

pub(crate) fn run(args: Args) -> Outcome {
    let (here, control) = (std::env::current_dir()?, Control::new()?);
    let status = control.status()?;
    status.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    let running = status.cells.iter().filter(|cell| cell.state == CellState::Running);
    let project = project_around(&here, running.clone()).unwrap_or_else(|| here.clone());
    let saved = SavedRules::of_project(&state_dir()?, &project);
    let Some(host) = args.host else {
        let path = saved.path().display();
        let text = saved.read()?;
        if args.json {
            return print_json(&json!({"saved": path.to_string(), "rules": text}));
        }
        let text = text.map(|text| format!("# {path}\n{text}"));
        return print(text.unwrap_or_else(|| {
            format!("Nothing is saved for {}.\n", printable(&project.to_string_lossy()))
        }));
    };

    let (host, ports) = host_and_ports(&host)?;
    // The gateway has a working directory of its own.
    let program = args.program.map(|it| {
        if it.contains('/') && !it.starts_with('~') { here.join(it).display().to_string() } else { it }
    });
    // That name has no other meaning, so whoever types it has agreed.
    let is_private = args.private || host.parse().is_ok_and(|host: Host| host.is_owner_loopback());
    let rule = Addition { host, ports, program, passes_https: args.no_inspect, ..Addition::default() };
    let mut allow = Allow { rule, is_saved: !args.session, is_private };
    let in_project =
        running.filter(|cell| cell.project.as_ref() == Some(&project)).map(|cell| cell.name.clone());
    let cells: Vec<String> = args.cell.map_or_else(|| in_project.collect(), |cell| vec![cell]);
    if cells.is_empty() && args.session {
        return Err("no cell is running in this project. Name one with --cell, or leave out --session".into());
    }
    let save = |allow: &Allow| match allow.complete(&[]) {
        Ok(rule) => {
            saved.add(&rule)?;
            Ok(Allowed::Added(Added { rule, saved: Some(saved.path().to_owned()), warnings: Vec::new() }))
        }
        Err(consent) => Ok(Allowed::Needs(consent)),
    };
    // With no cell running, the rule is only saved.
    let targets = cells.iter().map(|cell| Some(cell.as_str())).chain(cells.is_empty().then_some(None));
    let mut added = Vec::new();
    for cell in targets {
        let add = |allow: &Allow| cell.map_or_else(|| save(allow), |cell| Ok(control.allow(cell, allow)?));
        let allowed = with_consent(&mut allow, add)?;
        if !args.json {
            print(format_args!("{}{allowed}\n", cell.map(|cell| format!("{cell}: ")).unwrap_or_default()))?;
        }
        added.push(as_json(cell, &allowed));
    }
    if args.json { print_json(&added) } else { Ok(()) }
}

fn as_json(cell: Option<&str>, Added { rule, saved, warnings }: &Added) -> Value {
    let saved = saved.as_deref().map(|path| path.to_string_lossy());
    json!({"cell": cell, "rule": rule.to_string(), "saved": saved, "warnings": warnings})
}

/// Asks the owner about whatever more it needs. Without a terminal, that is an error which names the option.
pub(crate) fn with_consent(
    allow: &mut Allow,
    add: impl Fn(&Allow) -> Result<Allowed, Box<dyn Error>>,
) -> Result<Added, Box<dyn Error>> {
    loop {
        match add(allow)? {
            Allowed::Needs(consent) => confirm(&consent).map(|()| allow.agree_to(&consent))?,
            Allowed::Added(added) => {
                added
                    .warnings
                    .iter()
                    .for_each(|warning| say(format_args!("warning: {}", printable(warning))));
                return Ok(added);
            }
        }
    }
}

fn confirm(consent: &Consent) -> Outcome {
    let Some(terminal) = Terminal::open() else {
        return Err(
            format!("{consent}. Nothing was changed. If you mean that, add {}", consent.option()).into()
        );
    };
    let agrees = terminal.confirm(&format!("cellgate: {consent}. Allow it all the same?"))?;
    if agrees { Ok(()) } else { Err("nothing was changed".into()) }
}

/// A URL will do too, since that is what an error message shows.
fn host_and_ports(text: &str) -> Result<(String, Vec<u16>), Box<dyn Error>> {
    if text.contains("://") {
        let target = Target::parse(None, text)?;
        return Ok((target.origin().host.to_string(), vec![target.origin().port]));
    }
    let bare = |host: &str| host.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase();
    match text.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']')) {
        Some((host, port)) => {
            let port = port
                .parse()
                .map_err(|_| format!("`{}` is not a port. Write HOST or HOST:PORT", printable(port)))?;
            Ok((bare(host), vec![port]))
        }
        None => Ok((bare(text), Vec::new())),
    }
}
