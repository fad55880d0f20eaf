//! From a declaration to all that pid 1 is told, and all that the supervisor keeps.

use std::mem::take;
use std::path::Path;
use std::sync::Arc;

use cellgate_policy_lang::CellLimits;

use crate::account::Account;
use crate::error::During;
use crate::init::{self, Blueprint};
use crate::programs::Startable;
use crate::session::Streams;
use crate::view::{self, GitSettings, Layout};
use crate::{CellError, Declaration, Programs, Step, environment, limits};

pub(crate) struct Plan {
    pub(crate) blueprint: Blueprint,
    pub(crate) account: Account,
    pub(crate) programs: Programs,
    pub(crate) startable: Option<Startable>,
    pub(crate) git: GitSettings,
    pub(crate) warnings: Vec<String>,
}

impl Plan {
    /// `limits` are those that no cgroup holds.
    pub(crate) fn draw(mut declaration: Declaration, limits: CellLimits) -> Result<Self, CellError> {
        let policy = Arc::clone(&declaration.policy);
        view::create_kept_home(&policy)?;
        let mut layout = Layout::declared(&policy)?;
        let programs = Programs::within(&policy, &layout);
        let startable = policy.cell().exec().map(|declared| Startable::resolve(declared, &layout));
        let tools = programs.files().chain(startable.iter().flat_map(Startable::shared));
        view::share_tools(&mut layout, declaration.command.first(), tools);

        let git = if policy.cell().write_git_settings() {
            GitSettings::default()
        } else {
            GitSettings::find(&layout)
        };
        declaration.frozen.extend(git.frozen.iter().cloned());
        // Landlock goes by inode, so a declared program that the cell could overwrite would be any program.
        let declared = startable.iter().flat_map(Startable::paths);
        declaration.frozen.extend(declared.filter(|path| layout.fix_in_place(path)).map(Path::to_owned));

        let account = Account::choose(&layout).during(Step::MapIds)?;
        let blueprint = blueprint(declaration, layout, &account, startable.as_ref(), limits)?;
        let mut warnings = view::warnings(&policy, &blueprint.layout, &blueprint.guards, &git, &account);
        warnings.extend(programs.warnings(&policy));
        warnings.extend(startable.iter().flat_map(Startable::warnings));
        warnings.extend(limits::review(limits, &account)?);
        Ok(Self { blueprint, account, programs, startable, git, warnings })
    }
}

fn blueprint(
    mut declaration: Declaration,
    mut layout: Layout,
    account: &Account,
    startable: Option<&Startable>,
    limits: CellLimits,
) -> Result<Blueprint, CellError> {
    let nested_sandbox = declaration.policy.cell().nested_sandbox();
    if nested_sandbox && account.shares_root_id() {
        return Err(CellError::NestedSandboxAsRoot);
    }
    if startable.is_some() && !init::can_limit_programs() {
        let why = "the kernel has Landlock turned off; add `landlock` to its `lsm=` parameter";
        return Err(CellError::Unenforceable { key: "exec", why });
    }
    let host_name = host_name(&declaration.name);
    let (files, home_files) = (take(&mut declaration.files), take(&mut declaration.home_files));
    Ok(Blueprint {
        files: view::own_files(&mut layout, account, &host_name, files, home_files)?,
        ids: account.inside,
        prepared: account.prepared.iter().map(|(path, _)| path.clone()).collect(),
        guards: view::guards(&layout, &declaration, account)?,
        environment: environment::build(&declaration, &layout, &account.name),
        startable: startable.map(|startable| startable.paths().map(Path::to_owned).collect()),
        recording: declaration.policy.cell().recording(),
        command: declaration.command,
        started_by_root: account.started_by_root,
        streams: Streams::of_this_process(),
        host_name,
        layout,
        limits,
        nested_sandbox,
    })
}

/// The prefix keeps a cell named after a host from capturing that name in its hosts file.
fn host_name(cell: &str) -> String {
    let label = cell.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' });
    "cell-".chars().chain(label).take(63).collect::<String>().trim_end_matches('-').to_owned()
}
