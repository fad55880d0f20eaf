//! Makes an agent in a cell the owner's own. What is particular to each agent comes from its preset.
//!
//! | Module | Job |
//! |---|---|
//! | `sign_in` | Shows the agent a sign-in that holds only placeholders |
//! | `originals` | Finds the owner's files |
//! | `settings` | Makes the cell's version of a settings file |
//! | `home` | Keeps the agent's home for one project, and brings the owner's changes into it |
//! | `folder` | Works in that home, where a cell may have left links |

mod folder;
mod home;
mod originals;
mod settings;
mod sign_in;

use std::ffi::OsString;
use std::path::Path;

use cellgate_cell::{CopyMasker, Declaration};
use cellgate_policy_lang::Policy;
use cellgate_policy_lang::agent::{Agent, Habits};
use cellgate_vault_adapter::{Vault, is_within_reach};

use self::home::Home;
use self::sign_in::SignIns;
use crate::allow::project_of;
use crate::error::{GatewayError, Problem, failed_to};
use crate::files::state_dir;
use crate::history::{History, Suspects};
use crate::policy_source::PolicySource;

/// Follows the owner's own instructions.
const NOTE: &str = "\
# You are working in a cellgate cell

Your network is limited to what the owner has allowed. `curl http://cellgate.internal/policy` lists what you may reach.

If a request is refused (a 403 from cellgate, or a connection that is reset), do not look for a way around it. Tell the \
owner which host you need and why, and ask them to run `cellgate allow HOST` in this project. It takes effect at once, so \
try again afterwards. You cannot run that command yourself.

The keys and tokens that you see are placeholders. Use them as they are: cellgate adds the real ones on the way out.
";

/// What the owner is told when an agent starts.
#[derive(Debug)]
#[non_exhaustive]
pub struct Introduction {
    /// The agent's command.
    pub agent: &'static str,
    /// The hosts that some program in the cell may reach.
    pub hosts: Vec<String>,
    /// The folders that it can change.
    pub writable: Vec<std::path::PathBuf>,
    /// Whether it has the owner's settings, in a home that is kept for this project.
    pub has_own_home: bool,
    /// The owner's sign-ins, in words.
    pub sign_ins: Vec<&'static str>,
    /// Settings whose credentials were masked, and that no secret of the policy stands in for.
    pub masked_settings: Vec<String>,
}

/// The agent that a cell is to run.
pub(crate) struct Resident {
    agent: &'static Agent,
    /// By `cellgate run AGENT`, as opposed to a preset that the owner named.
    is_asked_for: bool,
    suspects: Suspects,
    pub(crate) warnings: Vec<String>,
}

impl Resident {
    /// Loads the policy. The command is an agent if that was asked for, or if the policy has its preset.
    pub(crate) fn load(
        source: &mut PolicySource,
        command: &[OsString],
        is_asked_for: bool,
    ) -> Result<(Policy, Option<Self>), GatewayError> {
        let agent = command.first().and_then(|program| Agent::started_by(program.as_ref()));
        if let Some(agent) = agent.filter(|_| is_asked_for) {
            *source = source.with_preset(agent.preset.to_owned());
        }
        let policy = source.load()?;
        let Some(agent) = agent.filter(|agent| policy.agents().any(|it| it.name == agent.name)) else {
            return Ok((policy, None));
        };
        let suspects = History::of(&state_dir()?).suspects()?;
        let mut resident = Self { agent, is_asked_for, suspects, warnings: Vec::new() };
        let with_servers = if is_asked_for { resident.add_servers(source, &policy)? } else { None };
        Ok((with_servers.unwrap_or(policy), Some(resident)))
    }

    /// The policy with rules for the remote MCP servers in the owner's settings, if it has any.
    fn add_servers(
        &mut self,
        source: &mut PolicySource,
        policy: &Policy,
    ) -> Result<Option<Policy>, GatewayError> {
        let (writable, mut remote) = (cellgate_cell::writable_directories(policy)?, Vec::new());
        let mut is_exposed = false;
        for settings in &self.agent.habits().settings {
            let (Some(servers), Some(file)) = (&settings.servers, settings.from.locate()) else { continue };
            is_exposed |= is_within_reach(&writable, &file) || self.suspects.include(&file);
            let found = originals::settings(&file, &self.suspects)?.map(|tree| servers.remote(&tree));
            remote.extend(found.into_iter().flatten());
        }
        // The policy has its own account at such a host.
        let has_secret =
            |host: &str| host.parse().is_ok_and(|host| !policy.secrets_bound_to(&host).is_empty());
        let (left_out, added): (Vec<_>, Vec<_>) = remote.iter().partition(|server| has_secret(server.host()));
        if added.is_empty() {
            return Ok(None);
        }
        let names: Vec<_> = added.iter().map(|server| server.name.as_str()).collect();
        let left_out: Vec<_> = left_out.iter().map(|server| server.host()).collect();
        let wider = source.with_preset(self.agent.servers_preset(&left_out));
        let why = match wider.load() {
            Ok(policy) if !is_exposed => {
                *source = wider;
                return Ok(Some(policy));
            }
            Ok(_) => "a cell could have written the settings that list them".to_owned(),
            Err(mistakes) => format!("their rules do not fit the policy\n{mistakes}"),
        };
        let names = cellgate_policy_lang::printable(&names.join(", ")).into_owned();
        self.warnings.push(format!("your MCP servers ({names}) get no rules of their own, since {why}"));
        Ok(None)
    }

    /// Gives the cell the agent's sign-in and, unless the policy names another, its home for this project.
    pub(crate) fn move_in(
        &mut self,
        cell: &mut Declaration,
        vault: &Vault,
    ) -> Result<Introduction, GatewayError> {
        let (Agent { name, preset, .. }, habits) = (self.agent, self.agent.habits());
        let policy = std::sync::Arc::clone(&cell.policy);
        let sign_ins = SignIns::held(habits, &policy, vault);
        if sign_ins.titles().is_empty() {
            let advice = habits.how_to_sign_in.as_str();
            if self.is_asked_for {
                return Err(Problem::NotSignedIn { agent: name, preset, advice }.into());
            }
            self.warnings.push(format!("{name} has no sign-in or key that its preset knows. {advice}"));
        }
        cell.variables.extend(habits.variables.clone());
        sign_ins.show(cell, &self.suspects)?;

        let has_own_home = policy.cell().home().is_none();
        let mut masked_settings = Vec::new();
        if has_own_home {
            let project = std::env::current_dir().map_err(failed_to("find the working directory"))?;
            let masker = CopyMasker::new(cell.with_placeholders.clone(), cell.placeholders.clone());
            let mut home = Home::open(&cell.state, project_of(&project).as_ref().unwrap_or(&project), name)?;
            let surroundings = settings::Surroundings {
                project: &project,
                policy: &policy,
                vault,
                masker: &masker,
                suspects: &self.suspects,
            };
            for file in &habits.settings {
                let Some(tree) = surroundings.cells_version(file, &sign_ins, &mut masked_settings)? else {
                    continue;
                };
                home.give_settings(&file.to, tree)?;
            }
            self.copy_files(habits, &mut home, &project, &masker)?;
            cell.home = Some(home.close()?);
        }
        Ok(Introduction {
            agent: name,
            hosts: policy.allowed_hosts(),
            writable: policy.cell().write().to_vec(),
            has_own_home,
            sign_ins: sign_ins.titles(),
            masked_settings,
        })
    }

    fn copy_files(
        &mut self,
        habits: &Habits,
        home: &mut Home,
        project: &Path,
        masker: &CopyMasker,
    ) -> Result<(), GatewayError> {
        let masked = |path: &Path, folder: &Path| {
            originals::read(path, folder, &self.suspects).map(|text| masker.file(path, &text).unwrap_or(text))
        };
        let own = originals::first_of(&habits.instructions.from, &self.suspects, &mut self.warnings);
        let mut text =
            own.map(|path| masked(&path, originals::folder_of(&path))).transpose()?.unwrap_or_default();
        text.extend(if text.is_empty() { "" } else { "\n\n" }.bytes().chain(NOTE.bytes()));
        home.give(&habits.instructions.to, home::digest(&text), false, || Ok(text))?;

        let files = originals::find(&habits.copies, project, &self.suspects, &mut self.warnings);
        for file in files.into_iter().filter(|file| file.to != habits.instructions.to) {
            home.give(&file.to, file.stamp, file.is_executable, || masked(&file.from, &file.folder))?;
        }
        Ok(())
    }
}
