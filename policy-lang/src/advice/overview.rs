//! What a cell may reach, as its agent is told.

use crate::Policy;
use crate::rule::{Effect, Programs, Rule};
use crate::text::listed;

impl Policy {
    /// A line for each rule. It leaves out what a cell should not learn: private addresses, and where secrets are kept.
    pub fn overview(&self) -> String {
        let mut text = String::new();
        for (effect, heading) in [
            (Effect::Allow, "This cell may reach"),
            (Effect::Ask, "With its owner's approval each time"),
            (Effect::Deny, "Never"),
        ] {
            let mut lines: Vec<_> =
                self.rules.iter().filter(|rule| rule.effect == effect).map(line).collect();
            lines.sort();
            lines.dedup();
            if !lines.is_empty() {
                text += &format!("{heading}:\n{}\n", lines.concat());
            }
        }
        if self.cell.sign_commits.is_some() {
            text += "Its git commits and tags are signed for it.\n";
        }
        if !self.limits().is_empty() {
            let lines =
                self.limits().iter().map(|limit| format!("- {}: {limit}\n", listed(&limit.covers.hosts)));
            text += &format!("Within these limits:\n{}\n", lines.collect::<String>());
        }
        text + match self.rules.for_unmatched().map(Rule::is_ask) {
            None => "Anything else is refused. If you need it, ask the owner to run `cellgate allow HOST`.\n",
            Some(true) => "Anything else waits for the owner's approval.\n",
            Some(false) => "Any other public host is allowed for now, and marked in the log.\n",
        }
    }
}

fn line(Rule { covers, treatment, .. }: &Rule) -> String {
    let programs = match &covers.programs {
        Programs::Any => "any program".to_owned(),
        Programs::Named { selectors, children } => {
            let names = listed(selectors.iter().map(|selector| selector.as_str()));
            if *children { format!("{names} and what they start") } else { names }
        }
    };
    let mut parts =
        vec![listed(&covers.hosts), format!("port {}", listed(&covers.ports)), format!("by {programs}")];
    parts.extend((!covers.methods.is_empty()).then(|| listed(&covers.methods)));
    parts.extend((!covers.paths.is_empty()).then(|| listed(&covers.paths)));
    parts.extend(covers.conditions.as_ref().map(ToString::to_string));
    parts.extend(treatment.grant.as_ref().map(|grant| match grant.inject().login() {
        Some((protocol, user)) => format!("you are logged in to {} as `{user}`", protocol.name()),
        None => format!("secret `{}` is added for you", grant.secret().name()),
    }));
    parts.extend(treatment.upload_limit.map(|bytes| format!("at most {bytes} bytes sent")));
    format!("- {}\n", parts.join("; "))
}
