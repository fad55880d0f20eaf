//! A Kubernetes pod's cell, alike for the CNI plugin and the runtime.

use std::path::Path;

use cellgate_gateway::{Attachment, PolicySource, Source};

use crate::container_dir::ContainerRecord;
use crate::error::Problem;
use crate::names::is_plain_name;

/// A pod's resolver tries these and their subdomains before most names.
const CLUSTER_DOMAIN: &str = "cluster.local";
/// What is left of a cell's name after the sandbox's id.
const MAX_STEM: usize = 51;

/// As the container runtime describes it. The pod's author chooses only `name` and `policy`.
pub(crate) struct Pod<'a> {
    pub(crate) sandbox: &'a str,
    pub(crate) namespace: &'a str,
    pub(crate) name: &'a str,
    pub(crate) policy: &'a str,
    pub(crate) search_domains: Vec<String>,
}

impl Pod<'_> {
    /// A policy is `NAMESPACE.NAME.toml` in `policies`, as the gateway sees that folder.
    pub(crate) fn attachment(
        self,
        policies: &Path,
        source: Source,
    ) -> Result<(ContainerRecord, Attachment), Problem> {
        if let Some(bad) = [self.namespace, self.policy].into_iter().find(|name| !is_plain_name(name)) {
            return Err(Problem::PolicyName(bad.to_owned()));
        }
        let file = policies.join(format!("{}.{}.toml", self.namespace, self.policy));
        let cell = format!(
            "{:.MAX_STEM$}-{:.12}",
            format_args!("{}.{}", self.namespace, self.name).to_string(),
            self.sandbox
        );
        let mut attachment =
            Attachment::new(cell.parse()?, PolicySource::new(Some(file), Vec::new()), source);
        attachment.search_domains = self.search_domains;
        attachment.search_domains.retain(|domain| domain != ".");
        attachment.search_domains.push(CLUSTER_DOMAIN.to_owned());
        Ok((
            ContainerRecord {
                id: self.sandbox.to_owned(),
                cell,
                owns_cell: true,
                ..ContainerRecord::default()
            },
            attachment,
        ))
    }
}
