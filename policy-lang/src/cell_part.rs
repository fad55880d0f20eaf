//! The part of a policy that a paired machine needs to make a cell: its `[cell]` tables and the programs that
//! rules name, as they were written. It says nothing of hosts or secrets.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Diagnostics, Policy, Selector, Source};

/// See the module.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CellPart {
    /// A policy file's text for each `[cell]` table.
    settings: Vec<String>,
    /// Each program as it was written, by what the gateway calls it.
    programs: BTreeMap<String, String>,
}

impl Policy {
    /// What a paired machine is sent.
    pub fn cell_part(&self) -> CellPart {
        let tables = self.imposed_cell_tables.clone().unwrap_or_else(|| self.cell_tables());
        let settings = tables.into_iter().map(|mut cell| {
            // Which secret signs is the gateway's concern.
            if let Some(key) = cell.get_mut("sign_commits").filter(|key| key.is_str()) {
                *key = true.into();
            }
            toml::Table::from_iter([("cell".to_owned(), cell.into())]).to_string()
        });
        let programs =
            self.selectors.iter().map(|selector| (selector.to_string(), selector.as_written().to_owned()));
        CellPart { settings: settings.collect(), programs: programs.collect() }
    }

    /// The machine lets the first table win, as the owner's files win over presets here.
    pub(crate) fn cell_tables(&self) -> Vec<toml::Table> {
        let (files, presets): (Vec<_>, Vec<_>) = self.sources().partition(|source| source.path().is_some());
        let table = |source: &Source| {
            let mut tables: toml::Table = source.text().trim_start_matches('\u{feff}').parse().ok()?;
            tables.remove("cell")?.try_into().ok()
        };
        files.into_iter().chain(presets).filter_map(table).collect()
    }

    /// The entry of `programs` with this text.
    pub fn selector(&self, text: &str) -> Option<&Selector> {
        self.selectors.get(self.selectors.binary_search_by(|one| one.as_str().cmp(text)).ok()?)
    }
}

impl CellPart {
    /// Reads it on the machine, where `~` and `.` are that machine's. The result is not for deciding traffic.
    pub fn load(&self) -> Result<Policy, Diagnostics> {
        let mut policy = Policy::from_gateway(self.settings.iter().cloned())?;
        let selectors = self
            .programs
            .values()
            .map(|written| Selector::parse(written))
            .collect::<Result<BTreeSet<_>, _>>();
        let selectors = selectors.map_err(|mistake| {
            let mut found = Diagnostics::default();
            found.push(mistake.error_near(None));
            found
        })?;
        policy.selectors = selectors.into_iter().collect();
        Ok(policy)
    }

    /// For each selector of [`Self::load`]'s policy, what the gateway calls it.
    pub fn gateway_names(&self) -> BTreeMap<Selector, Vec<String>> {
        let mut names: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (name, written) in &self.programs {
            if let Ok(here) = Selector::parse(written) {
                names.entry(here).or_default().push(name.clone());
            }
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_learns_settings_and_programs_as_written_and_no_host_or_secret() {
        let text = "\u{feff}version = 1\r\ninclude = 'preset:openai'\r\n[cell]\r\nread = '~/data'\r\nmemory = '1 GiB'\r\n\
                    [[allow]]\r\nprograms = ['./tool', 'curl']\r\nhosts = 'private.test'\r\n";
        let policy = Policy::parse("p.toml".as_ref(), text).unwrap();
        let (part, here) = (policy.cell_part(), policy.cell_part().load().unwrap());

        assert_eq!((here.cell(), here.selectors()), (policy.cell(), policy.selectors()));
        let sent = serde_json::to_string(&part).unwrap();
        assert!(sent.contains("~/data") && sent.contains("\"./tool\""), "{sent}");
        assert!(!sent.contains("private.test") && !sent.contains("OPENAI"), "{sent}");
        assert!(part.gateway_names().values().flatten().all(|name| policy.selector(name).is_some()));
    }
}
