//! From a declaration to all that pid 1 is told, and all that the supervisor keeps.

use std::mem::take;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_policy_lang::{CellLimits, Policy, SshSetup, printable};

use crate::account::Account;
use crate::error::During;
use crate::executable::is_executable;
use crate::git::{CellSettings, Git};
use crate::init::{self, InitConfig};
use crate::masking::Masker;
use crate::programs::{Packages, Startable};
use crate::session::Streams;
use crate::ssh::CellSsh;
use crate::view::{self, IsPlanted, Layout, Protected};
use crate::{CellError, Declaration, Programs, Step, environment, limits, project, tool_settings};

pub(crate) struct Plan {
    pub(crate) config: InitConfig,
    pub(crate) account: Account,
    pub(crate) programs: Programs,
    pub(crate) startable: Option<Startable>,
    pub(crate) project: project::Protection,
    /// The files and variables in which the cell sees no credential, in words.
    pub(crate) masked: Option<String>,
    pub(crate) warnings: Vec<String>,
}

impl Plan {
    /// `limits` are the ones that pid 1 must enforce itself, for want of a cgroup.
    pub(crate) fn draw(
        mut declaration: Declaration,
        limits: CellLimits,
        is_planted: IsPlanted<'_>,
    ) -> Result<Self, CellError> {
        let policy = Arc::clone(&declaration.policy);
        view::check_entries(&policy)?;
        let mut layout = Layout::declared(&policy)?;
        if let Some(link) = layout.entries.links.iter().find(|link| is_planted(link)) {
            return Err(CellError::PlantedLink(link.clone()));
        }
        view::create_kept_home(&layout)?;
        declaration.home.take().into_iter().for_each(|folder| layout.keep_home_in(&folder));
        let dangling = view::share_dotfiles(&mut layout, is_planted);
        let shared = project::shared_folders(&layout);
        let mut packages = Packages::provide(&policy, &layout, is_planted);
        packages.share(&mut layout);
        let programs = Programs::within(&policy, &layout);
        let startable = policy.cell().exec().map(|declared| Startable::resolve(declared, &layout));
        let tools = || programs.files().chain(startable.iter().flat_map(Startable::shared));
        view::share_tools(&mut layout, declaration.command.first(), tools());
        // Landlock goes by inode, so a declared program that the cell could overwrite would be any program.
        let declared = startable.iter().flat_map(Startable::paths);
        declaration.frozen.extend(declared.filter(|path| layout.fix_in_place(path)).map(Path::to_owned));

        let mut account = Account::choose(&layout).during(Step::MapIds)?;
        let cost = refuse_unenforceable(&policy, &account)?;
        let (hidden, frozen) = (take(&mut declaration.hidden), take(&mut declaration.frozen));
        let mut warnings = view::warnings(&policy, &layout, &[&*hidden, &frozen].concat(), &account.user());
        warnings.extend(cost.into_iter().chain(programs.warnings(&policy)));
        warnings.append(&mut packages.warnings);
        let passed_over = dangling.iter().chain(&layout.entries.warnings);
        warnings.extend(passed_over.map(|warning| printable(warning).into_owned()));
        warnings.extend(startable.iter().flat_map(Startable::warnings));
        warnings.extend(limits::review(limits, &account)?);

        let masker = Masker::new(declaration.with_placeholders.take(), take(&mut declaration.placeholders));
        let ssh = declaration.ssh.as_ref().map(|setup| CellSsh::new(setup, &policy));
        let mut project = project::Protection::draw(project::Inputs {
            cell: &declaration.name,
            policy: &policy,
            state: &declaration.state,
            layout: &layout,
            masker: masker.clone(),
            git: owners_git(&layout, is_planted),
            ssh: ssh.as_ref(),
            protected: Protected { hidden, frozen, ..Protected::default() },
            programs: tools().map(Path::to_owned).collect(),
            is_planted,
            other_ids: account.other_ids(),
            shared,
        })?;
        account.prepare(&project.copies()).during(Step::Plan)?;
        warnings.extend(project.warnings.iter().map(|warning| printable(warning).into_owned()));

        let mut git_settings = project.git_settings.take();
        if let Some(settings) = &mut git_settings {
            declaration.variables.push(("GIT_CONFIG_SYSTEM".into(), CellSettings::SYSTEM_FILE.into()));
            // A kept home's file is written once, and the owner's settings change.
            if layout.covering(layout.home()).1.is_writable() {
                *settings = format!("[include]\n\tpath = {}\n", CellSettings::SYSTEM_FILE).into();
            }
        }
        let mut environment = environment::build(&declaration, &layout, &account.name, &masker);
        packages.extend_path(&mut environment.variables);
        let variables = environment.masked.iter().map(|name| format!("${name}"));
        let masked: Vec<String> = project.masked().into_iter().chain(variables).collect();

        let host_name = host_name(&declaration.name);
        let for_ssh = ssh.iter().flat_map(CellSsh::system_files).collect();
        let files = [declaration.files, take(&mut project.files), for_ssh].concat();
        let settings = tool_settings::files(&policy, &layout, &masker, &environment.variables, is_planted);
        let home_files = [settings, take(&mut project.home_files), declaration.home_files].concat();
        let config = InitConfig {
            files: view::own_files(
                &mut layout,
                &account.user(),
                &host_name,
                files,
                home_files,
                git_settings,
                declaration.ssh.as_ref().map(SshSetup::known_hosts),
            )?,
            ids: account.inside,
            prepared: account.prepared.iter().map(|(path, _)| path.clone()).collect(),
            guards: view::guards(&layout, &policy, &project.protected, &account.user())?,
            copies: project.copies(),
            environment: environment.variables,
            startable: startable.as_ref().map(|startable| startable.paths().map(Path::to_owned).collect()),
            recording: policy.cell().recording(),
            command: declaration.command,
            started_by_root: account.started_by_root,
            nested_sandbox: policy.cell().nested_sandbox(),
            streams: Streams::of_this_process(),
            host_name,
            layout,
            limits,
        };
        let masked = (!masked.is_empty()).then(|| printable(&masked.join(", ")).into_owned());
        Ok(Self { config, account, programs, startable, project, masked, warnings })
    }
}

/// Gives a warning, if a setting holds only at a cost.
fn refuse_unenforceable(policy: &Policy, account: &Account) -> Result<Option<String>, CellError> {
    if policy.cell().nested_sandbox() && account.shares_root_id() {
        return Err(CellError::NestedSandboxAsRoot);
    }
    let cost = policy.cell().exec().map_or(Ok(None), |_| init::cost_of_limiting_programs());
    cost.map(|cost| cost.map(str::to_owned)).map_err(|why| CellError::Unenforceable { key: "exec", why })
}

/// The first on `PATH` that no cell chose, since it is run outside.
pub(crate) fn owners_git(layout: &Layout, is_planted: IsPlanted<'_>) -> Option<Git> {
    let is_safe = |path: &PathBuf| is_executable(path) && layout.is_owners_program(path, is_planted);
    view::search_path().iter().map(|folder| folder.join("git")).find(is_safe).map(|path| Git::new(&path))
}

/// The prefix keeps a cell named after a host from capturing that name in its hosts file.
fn host_name(cell: &str) -> String {
    let label = cell.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' });
    "cell-".chars().chain(label).take(63).collect::<String>().trim_end_matches('-').to_owned()
}
