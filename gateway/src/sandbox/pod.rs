//! A Kubernetes pod's cell, alike for the CNI plugin and the runtime.

use std::path::Path;

use super::error::Problem;
use super::folder::Record;
use super::is_plain_name;
use crate::{Attachment, PolicySource, Source};

/// A pod's resolver tries these and their subdomains before most names.
const CLUSTER_DOMAIN: &str = "cluster.local";
/// What is left of a cell's name after the sandbox's id.
const LONGEST_STEM: usize = 51;

/// As the container runtime describes it. The pod's author chooses only `name` and `policy`.
pub(super) struct Pod<'a> {
    pub(super) sandbox: &'a str,
    pub(super) namespace: &'a str,
    pub(super) name: &'a str,
    pub(super) policy: &'a str,
    pub(super) search_domains: Vec<String>,
}

impl Pod<'_> {
    /// A policy is `NAMESPACE.NAME.toml` in `policies`, as the gateway sees that folder.
    pub(super) fn attachment(self, policies: &Path, source: Source) -> Result<(Record, Attachment), Problem> {
        if let Some(bad) = [self.namespace, self.policy].into_iter().find(|name| !is_plain_name(name)) {
            return Err(Problem::PolicyName(bad.to_owned()));
        }
        let file = policies.join(format!("{}.{}.toml", self.namespace, self.policy));
        let cell = format!(
            "{:.LONGEST_STEM$}-{:.12}",
            format_args!("{}.{}", self.namespace, self.name).to_string(),
            self.sandbox
        );
        let mut attachment =
            Attachment::new(cell.parse()?, PolicySource::new(Some(file), Vec::new()), source);
        attachment.search_domains = self.search_domains;
        attachment.search_domains.retain(|domain| domain != ".");
        attachment.search_domains.push(CLUSTER_DOMAIN.to_owned());
        Ok((Record { id: self.sandbox.to_owned(), cell, owns_cell: true, ..Record::default() }, attachment))
    }
}
