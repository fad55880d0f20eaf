//! Keeps a policy that was sent to the API from using the gateway's own machine.

use std::sync::Arc;

use crate::pattern::HostPattern;
use crate::rule::{Coverage, Rule};
use crate::rule_set::RuleSet;
use crate::{
    CellSettings, Diff, Host, Inject, Limit, LoginProtocol, Policy, Secret, SecretKind, SecretSource,
    Selector, SelectorKind, Source, UpstreamSettings, printable,
};

/// The tables that say what the gateway reads, writes and trusts.
const OPERATORS_TABLES: [&str; 3] = ["cell", "log", "upstream"];
/// Begins the id of each limit that a tenant wrote. No name can.
const TENANTS_LIMIT: &str = "\0tenant\0";

/// All that a tenant's policy asks for and may not have, a line each.
#[derive(Debug, thiserror::Error)]
#[error("the policy asks for more than the gateway's operator allows:\n{}", .0.join("\n"))]
pub struct Overreach(Vec<String>);

impl Policy {
    /// The policy to put in force for this tenant: its rules and secrets, with the operator's settings and limits.
    pub fn under_ceiling(mut self, ceiling: Option<&Self>) -> Result<Self, Overreach> {
        let empty = Self::from_sources(None, &[]).map_err(|it| Overreach(vec![it.to_string()]))?;
        let operators = ceiling.unwrap_or(&empty);
        let mut excess = settings_beyond(&self, operators);
        excess.extend(self.secrets.iter().filter_map(|secret| secret_beyond(secret, operators)));
        match ceiling {
            Some(ceiling) => {
                excess.extend(traffic_beyond(&self, ceiling));
                excess.extend(self.rules.iter().filter_map(|rule| own_key_beyond(rule, &self, ceiling)));
            }
            None => excess.extend(self.rules.iter().filter_map(private_reach)),
        }
        let known_hosts =
            operators.upstream.known_hosts.clone().unwrap_or_else(|| operators.known_hosts_files());
        if known_hosts.is_empty() && self.ssh_rules().next().is_some() {
            excess.push("a login over SSH needs host keys. The operator can name them, as [upstream] known_hosts of the ceiling".into());
        }
        if !excess.is_empty() {
            return Err(Overreach(excess));
        }
        // The ceiling offers its key for signing, and only a tenant that asks for it gets it.
        let sign_commits =
            self.cell.sign_commits.take().filter(|key| Some(key) == operators.cell.sign_commits());
        let mut tables = self.cell_tables();
        tables.iter_mut().for_each(|table| table.retain(|key, _| key == "address_pool"));
        tables.extend(operators.cell_tables().into_iter().map(|mut table| {
            table.retain(|key, _| key != "address_pool" && (key != "sign_commits" || sign_commits.is_some()));
            table
        }));
        self.imposed_cell_tables = Some(tables);
        self.cell =
            CellSettings { address_pool: self.cell.address_pool, sign_commits, ..operators.cell.clone() };
        self.upstream = UpstreamSettings { known_hosts: Some(known_hosts), ..operators.upstream.clone() };
        self.log = operators.log.clone();
        // Under the id of one of the operator's, a limit with a short `per` would empty that count.
        let apart = |limit: &Arc<Limit>| {
            Arc::new(Limit { id: format!("{TENANTS_LIMIT}{}", limit.id), ..Limit::clone(limit) })
        };
        self.limits.0 = self.limits().iter().map(apart).chain(operators.limits().iter().cloned()).collect();
        self.reactions.0.extend(&operators.reactions.0);
        self.secrets.extend(proxy_secret(operators).cloned());
        self.secrets.sort_by(|one, other| one.name().cmp(other.name()));
        Ok(self)
    }

    /// A tenant's cell shares a count only by a label that it was given. Cells that lack a label would all share one.
    pub fn check_shared_limits(&self, has_label: impl Fn(&str) -> bool) -> Result<(), Overreach> {
        let own = self.limits().iter().filter(|limit| limit.id.starts_with(TENANTS_LIMIT));
        let unlabelled = |limit: &Arc<Limit>| {
            let label = limit.shared_by.as_deref().filter(|label| !has_label(label))?;
            Some(format!(
                "limit `{}` is shared by `{label}`, and the cell has no such label. Give it one",
                limit.name
            ))
        };
        let excess: Vec<_> = own.filter_map(unlabelled).collect();
        if excess.is_empty() { Ok(()) } else { Err(Overreach(excess)) }
    }

    /// A paired machine shares each program that a rule names by its path, and installs each package.
    pub fn check_programs_under(&self, ceiling: Option<&Self>) -> Result<(), Overreach> {
        let is_shared_anyway = |selector: &Selector| match selector.kind() {
            SelectorKind::Name(_) => true,
            SelectorKind::Path(path) => path.starts_with("/usr") && path.iter().all(|name| name != ".."),
            SelectorKind::Glob | SelectorKind::Package(_) => false,
        };
        let is_granted = |selector: &Selector| ceiling.is_some_and(|it| it.selectors.contains(selector));
        let excess = self.selectors.iter().filter(|it| !is_shared_anyway(it) && !is_granted(it)).map(|it| {
            let name = printable(it.as_written());
            format!(
                "`programs` names {name}, which the machine would share or install. Write a program's name"
            )
        });
        let excess = Vec::from_iter(excess);
        if excess.is_empty() { Ok(()) } else { Err(Overreach(excess)) }
    }

    /// The names under which its secrets' values are to be supplied.
    pub fn supplied_names(&self) -> impl Iterator<Item = &str> {
        self.secrets.iter().flat_map(|secret| secret.all_sources()).filter_map(|source| match source {
            SecretSource::Supplied(name) => Some(name.as_str()),
            _ => None,
        })
    }
}

/// It goes by the text, so that a key which is added to the language is the operator's from the start.
fn settings_beyond(tenant: &Policy, operators: &Policy) -> Vec<String> {
    let settings = |source: &Source| {
        let text: toml::Table = source.text().trim_start_matches('\u{feff}').parse().unwrap_or_default();
        let entries = |name| Some((name, text.get(name)?.as_table()?.clone()));
        let tables = OPERATORS_TABLES.into_iter().filter_map(entries);
        tables.flat_map(|(name, table)| table.into_iter().map(move |entry| (name, entry))).collect::<Vec<_>>()
    };
    let granted: Vec<_> = operators.sources().flat_map(settings).collect();
    let asked = tenant.sources().filter(|source| source.path().is_some()).flat_map(settings);
    asked
        .filter(|setting| setting.1.0 != "address_pool" && !granted.contains(setting))
        .map(|(table, (key, _))| format!("[{table}] {} is the operator's to set. Remove it", printable(&key)))
        .collect()
}

fn secret_beyond(secret: &Secret, operators: &Policy) -> Option<String> {
    let name = secret.name();
    if proxy_secret(operators).is_some_and(|proxys| proxys.name() == name) {
        return Some(format!("[secret.{name}] has a name that the gateway uses. Choose another"));
    }
    let is_same = |theirs: &Arc<Secret>| {
        (theirs.name(), theirs.source(), theirs.kind(), theirs.ttl())
            == (name, secret.source(), secret.kind(), secret.ttl())
    };
    if operators.secrets.iter().any(is_same) {
        None
    } else if !secret.is_supplied() {
        Some(format!("[secret.{name}] would be read from the gateway. Write from = \"supplied\""))
    } else if matches!(secret.kind(), SecretKind::Token | SecretKind::Aws(_)) {
        None
    } else {
        Some(format!("[secret.{name}] would have the gateway call a token endpoint. Supply the token itself"))
    }
}

/// A tenant may send its own keys wherever it may send anything, so those are left out of the comparison.
fn traffic_beyond(tenant: &Policy, ceiling: &Policy) -> Option<String> {
    let with_rules_of = |policy: &Policy| {
        let mut rules: Vec<Rule> = policy.rules.iter().cloned().collect();
        for rule in &mut rules {
            rule.treatment.grant.take_if(|grant| grant.secret().is_supplied());
        }
        let rules = Arc::new(RuleSet::new(rules, policy.rules.for_unmatched().cloned()));
        let Policy { limits, selectors, secrets, cell, upstream, log, reactions, .. } = ceiling.clone();
        Policy { rules, limits, selectors, secrets, cell, upstream, log, reactions, ..policy.clone() }
    };
    Diff::between(&with_rules_of(ceiling), &with_rules_of(tenant)).widening()
}

/// A tenant chooses both its key and the place for it, and they go in after the request has been judged.
fn own_key_beyond(rule: &Rule, tenant: &Policy, ceiling: &Policy) -> Option<String> {
    let grant = rule.treatment.grant.as_ref().filter(|grant| grant.secret().is_supplied())?;
    let shares_a_host =
        |other: &Coverage| other.hosts.iter().any(|it| rule.covers.hosts.iter().any(|own| own.overlaps(it)));
    let has_operators =
        |other: &Rule| other.treatment.grant.as_ref().is_some_and(|it| !it.secret().is_supplied());
    let is_only_a_key = match grant.inject() {
        Inject::Header { name, .. } => {
            ["auth", "key", "secret", "token"].iter().any(|word| name.contains(word))
        }
        Inject::Query { .. } | Inject::Path { .. } => false,
        // Redis alone takes whatever lines it is sent, with no word from the server first.
        inject => inject.login().is_none_or(|(protocol, _)| protocol != LoginProtocol::Redis),
    };
    let rules = ceiling
        .rules
        .iter()
        .filter(|it| it.covers.filters_requests() && !it.lists_databases())
        .map(|it| &it.covers);
    let limits = ceiling.limits().iter().filter(|it| it.tokens.is_some() || it.covers.filters_requests());
    let shares_a_port = |other: &&Coverage| {
        other.ports.iter().any(|it| rule.covers.ports.iter().any(|own| own.overlaps(*it)))
    };
    let why = if tenant.rules.iter().any(|other| has_operators(other) && shares_a_host(&other.covers)) {
        "goes to a host that gets one of the operator's secrets too. Use one or the other there"
    } else if !is_only_a_key
        && rules.chain(limits.map(|it| &it.covers)).filter(shares_a_port).any(shares_a_host)
    {
        "could change requests that the operator's rules judge. Send it in a header for keys, such as Authorization"
    } else {
        return None;
    };
    Some(format!("secret `{}` of rule `{}` {why}", grant.secret().name(), printable(&rule.name)))
}

/// Any address could be one of the gateway's own.
fn private_reach(rule: &Rule) -> Option<String> {
    let is_private = |pattern: &HostPattern| match pattern {
        HostPattern::Name(_) => pattern.matches(&Host::owner_loopback()),
        HostPattern::Network(_) => true,
        HostPattern::Names(_) => false,
    };
    let reaches = !rule.treatment.addresses.is_empty() || rule.covers.hosts.iter().any(is_private);
    (reaches && !rule.is_deny()).then(|| {
        format!("rule `{}` names an address, or the gateway's host. Name public hosts", printable(&rule.name))
    })
}

impl Secret {
    /// Whether whoever made the cell chose its value.
    pub fn is_supplied(&self) -> bool {
        self.all_sources().all(|source| matches!(source, SecretSource::Supplied(_)))
    }
}

fn proxy_secret(policy: &Policy) -> Option<&Arc<Secret>> {
    policy.upstream.proxy()?.secret()
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN_KEY: &str = "[secret.key]\nfrom = 'supplied'\ninject = 'bearer'\n";
    const SHARED_KEY: &str = "[secret.shared]\nfrom = 'env:SHARED'\ninject = 'bearer'\n";

    const OWN_LOGIN: &str = "[secret.login]\nfrom = 'supplied'\ninject = { ssh = 'git' }\n\
        [[allow]]\nprograms = '*'\nhosts = 'a.test'\nports = 22\nsecret = 'login'\n";

    fn allow(keys: &str) -> String {
        format!("[[allow]]\nprograms = '*'\n{keys}\n")
    }

    fn verdict(text: &str, ceiling: Option<&Policy>) -> Result<Policy, String> {
        let policy = Policy::of_tenant(text).map_err(|mistakes| mistakes.to_string())?;
        policy.under_ceiling(ceiling).map_err(|overreach| overreach.to_string())
    }

    #[test]
    fn without_a_ceiling_nothing_of_the_gateway_can_be_named() {
        let secret = |keys: &str| format!("[secret.s]\n{keys}");
        for (text, cause) in [
            ("include = '/etc/hostname'".to_owned(), "can name no file"),
            ("include = 'preset:openai'".to_owned(), "[secret.openai] would be read"),
            (secret("from = 'command:id'"), "[secret.s] would be read"),
            (secret("from = ['supplied', 'file:/etc/hostname']"), "[secret.s] would be read"),
            (secret("from = 'supplied'\nsigv4 = { access_key_id = 'env:ID' }"), "[secret.s] would be read"),
            (
                secret("from = 'supplied'\noauth2 = { token_url = 'https://a.test/', client_id = 'a' }"),
                "endpoint",
            ),
            ("log.otlp = 'https://collector.test'".to_owned(), "[log] otlp"),
            ("[upstream]\nca_files = ['/etc/a.pem']".to_owned(), "[upstream] ca_files"),
            ("[upstream]\nproxy = 'http://a.test:3128'".to_owned(), "[upstream] proxy"),
            ("cell = { env = ['API_KEY'] }".to_owned(), "[cell] env"),
            (allow("hosts = 'a.test'\naddresses = '10.0.0.0/8'"), "names an address"),
            ("include = 'preset:github:acme/widgets'".to_owned(), "[secret.github] would be read"),
            (secret("from = 'ssh-agent'\ninject = { ssh = 'git' }"), "[secret.s] would be read"),
            (secret("from = 'dotenv:/srv/.env#KEY'"), "[secret.s] would be read"),
            (secret("from = 'file:/etc/a.pem'\ninject = 'client-certificate'"), "[secret.s] would be read"),
            ("[upstream]\nknown_hosts = ['/etc/hostname']".to_owned(), "[upstream] known_hosts"),
            (OWN_LOGIN.to_owned(), "needs host keys"),
            ("cell.sign_commits = true".to_owned(), "[cell] sign_commits"),
            (allow("hosts = '10.0.0.1'"), "names an address"),
            (allow("hosts = 'host.cellgate.internal'\nports = 80"), "names an address"),
        ] {
            let refusal = verdict(&text, None).unwrap_err();
            assert!(refusal.contains(cause), "{text}: {refusal}");
        }
        let own = "include = 'preset:openai'\n[secret.openai]\nfrom = 'supplied'\ninject = 'bearer'\n";
        assert_eq!(verdict(own, None).unwrap().supplied_names().collect::<Vec<_>>(), ["openai"]);
    }

    #[test]
    fn the_ceilings_host_keys_apply_and_its_signing_key_goes_only_to_those_who_ask() {
        let settings = "cell.sign_commits = true\nupstream.known_hosts = ['/etc/hosts.pub']\n";
        let text = format!("{settings}{}", allow("hosts = 'a.test'\nports = 22"));
        let ceiling = Policy::parse("c.toml".as_ref(), &text).unwrap();

        let silent = verdict(OWN_LOGIN, Some(&ceiling)).unwrap();
        assert_eq!(
            (silent.cell().sign_commits(), silent.known_hosts_files()),
            (None, vec!["/etc/hosts.pub".into()])
        );
        assert!(verdict("cell.sign_commits = true", Some(&ceiling)).unwrap().cell().sign_commits().is_some());
    }

    #[test]
    fn a_paired_machine_gets_the_ceilings_settings_and_shares_no_file_that_a_tenant_names() {
        let text = "[cell]\nhide = '*.pem'\nmemory = '1 GiB'\n[[allow]]\nprograms = ['*']\nhosts = '**'\n\
                    [[deny]]\nprograms = '/opt/tool'\nhosts = 'b.test'";
        let ceiling = Policy::parse("c.toml".as_ref(), text).unwrap();
        let tenant = verdict("cell.address_pool = '198.19.0.0/16'", Some(&ceiling)).unwrap();
        assert!(tenant.cell().hides_any());
        assert_eq!(tenant.cell_part().load().unwrap().cell(), tenant.cell());

        for (program, is_allowed) in [
            ("curl", true),
            ("/usr/bin/curl", true),
            ("/opt/tool", true),
            ("/srv/data.db", false),
            ("npm:a", false),
        ] {
            let policy =
                verdict(&format!("[[deny]]\nprograms = '{program}'\nhosts = 'a.test'"), Some(&ceiling));
            assert_eq!(policy.unwrap().check_programs_under(Some(&ceiling)).is_ok(), is_allowed, "{program}");
        }
    }

    #[test]
    fn a_tenants_own_key_changes_no_request_that_the_ceiling_judges_and_goes_nowhere_with_the_operators() {
        let (deny, shared) = (
            "[[deny]]\nprograms = '*'\nhosts = 'a.test'\npaths = '/admin/**'\n",
            "hosts = 'c.test'\nsecret = 'shared'",
        );
        let rules = allow("hosts = ['a.test', 'b.test', 'c.test']") + deny + &allow(shared) + SHARED_KEY;
        let ceiling = Policy::parse("c.toml".as_ref(), &rules).unwrap();
        let refusal = |host: &str, inject: &str| {
            let own = allow(&format!("hosts = '{host}'\nports = 443\nsecret = 'key'"))
                + &OWN_KEY.replace("'bearer'", inject);
            verdict(&(own + deny + &allow(shared) + SHARED_KEY), Some(&ceiling)).err().unwrap_or_default()
        };
        for inject in [
            "{ path = '/v1/{secret}' }",
            "{ query = 'q' }",
            "{ header = 'x-http-method-override' }",
            "{ redis = 'a' }",
        ] {
            assert!(refusal("a.test", inject).contains("could change requests"), "{inject}");
            assert_eq!(refusal("b.test", inject), "");
        }
        assert_eq!(refusal("a.test", "{ header = 'x-api-key' }"), "");
        assert!(refusal("c.test", "{ header = 'x-api-key' }").contains("one or the other"));
    }

    #[test]
    fn a_ceiling_grants_what_it_has_and_nothing_wider() {
        let (inner, shared) =
            ("hosts = 'in.test'\naddresses = '10.1.0.0/16'", "hosts = 'a.test'\nsecret = 'shared'");
        let rules = allow(inner) + &allow(shared) + &allow("hosts = 'b.test'");
        let ceiling =
            Policy::parse("c.toml".as_ref(), &format!("{rules}{SHARED_KEY}[log]\nsync = true")).unwrap();

        let asking = allow(&inner.replace("/16", "/24"))
            + "[[ask]]\nprograms = '*'\nhosts = 'in.test'\npaths = '/held'";
        for text in [allow(&format!("{inner}\nsecret = 'key'")) + OWN_KEY, allow(shared) + SHARED_KEY, asking]
        {
            assert!(verdict(&text, Some(&ceiling)).unwrap().log().sync());
        }
        for text in [
            allow("hosts = 'c.test'"),
            allow("hosts = 'in.test'\naddresses = '10.0.0.0/8'"),
            allow("hosts = 'b.test'\nsecret = 'shared'") + SHARED_KEY,
            allow(shared) + &SHARED_KEY.replace("SHARED", "OTHER"),
            allow("hosts = 'b.test'\ninspect = false"),
            "unmatched = 'observe'".to_owned(),
            "log.sync = false".to_owned(),
        ] {
            assert!(verdict(&text, Some(&ceiling)).unwrap_err().contains("more than"), "{text}");
        }
    }
}
