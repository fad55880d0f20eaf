//! Git's remotes and submodules. Only the project's own repository gets a token, or can be pushed to.

use std::path::PathBuf;
use std::{env, io};

use url::Url;

use super::Survey;
use super::draft::{Entry, Rule, Secret, Slot};
use super::endpoint::Endpoint;
use super::owner::NamedBy;

const GITHUB: &str = "github.com";
/// Each forge, the user that its tokens log in as, and the variables that usually hold one.
const FORGES: [(&str, &str, &[&str]); 4] = [
    (GITHUB, "x-access-token", &["GITHUB_TOKEN", "GH_TOKEN"]),
    ("gitlab.com", "oauth2", &["GITLAB_TOKEN"]),
    ("bitbucket.org", "x-token-auth", &["BITBUCKET_TOKEN"]),
    ("codeberg.org", "oauth2", &["CODEBERG_TOKEN"]),
];

pub(super) struct Repository {
    /// Its path has no `.git`.
    endpoint: Endpoint,
    /// How its URL starts, if that is for SSH.
    ssh: Option<String>,
}

impl Repository {
    pub(super) fn parse(url: &str) -> Option<Self> {
        let (https, ssh) = match Url::parse(url).ok().filter(|_| url.contains("://")) {
            Some(parsed) if parsed.scheme().ends_with("ssh") => {
                let start = format!("{}://{}/", parsed.scheme(), parsed.authority());
                (format!("https://{}{}", parsed.host_str()?, parsed.path()), Some(start))
            }
            Some(_) => (url.to_owned(), None),
            None => {
                let (start, path) = url.split_once(':').filter(|(start, _)| !start.contains('/'))?;
                (
                    format!("https://{}/{}", start.rsplit('@').next()?, path.trim_start_matches('/')),
                    Some(format!("{start}:")),
                )
            }
        };
        let mut endpoint = Endpoint::parse(&https)?;
        // pip writes the revision after an `@`.
        endpoint.path = endpoint.path.split('@').next()?.trim_end_matches(".git").to_owned();
        Some(Self { endpoint, ssh })
    }

    fn entry(&self, why: String) -> Entry {
        let scheme = if self.endpoint.is_plain { "" } else { "https://" };
        let rewrite = self.ssh.clone().map(|ssh| (ssh, format!("{scheme}{}/", self.endpoint)));
        Entry { why, rewrite, ..Entry::default() }
    }

    fn rule(&self, reach: &Rule, may_push: bool) -> Rule {
        let ends = ["info/refs", "git-upload-pack", "git-receive-pack", "info/lfs/**"];
        let ends = ends.iter().take(if may_push { ends.len() } else { 2 });
        let paths =
            ends.flat_map(|end| ["", ".git"].map(|suffix| format!("{}{suffix}/{end}", self.endpoint.path)));
        Rule { paths: paths.collect(), upload_limit: (!may_push).then_some("4 MiB"), ..reach.clone() }
    }
}

pub(super) fn add(survey: &mut Survey<'_>) -> io::Result<()> {
    let project = survey.project;
    let Some(checkout) = &project.checkout else { return Ok(()) };
    let remotes = project.checked("git's remotes", checkout.remotes()).unwrap_or_default();
    let first = remotes.iter().find(|(name, _)| name == "origin").or(remotes.first());
    let own = first.map(|(name, _)| name.clone());
    for (name, url) in &remotes {
        let (Some(repository), by) = (Repository::parse(url), format!("the remote {name}")) else { continue };
        if Some(name) == own.as_ref() {
            add_own(survey, &repository, &by)?
        } else {
            add_fetch(survey, &repository, &by)?
        }
    }
    let submodules = project
        .text(".gitmodules")
        .and_then(|text| project.checked(".gitmodules", checkout.submodules(&text)));
    for url in submodules.into_iter().flatten() {
        let beside = || Url::parse(&format!("{}/", first?.1)).ok()?.join(&url).ok().map(String::from);
        let url = if url.starts_with("../") { beside() } else { Some(url.clone()) };
        url.and_then(|url| Repository::parse(&url))
            .map_or(Ok(()), |it| add_fetch(survey, &it, ".gitmodules"))?;
    }
    Ok(())
}

/// With no token.
pub(super) fn add_fetch(survey: &mut Survey<'_>, repository: &Repository, by: &str) -> io::Result<()> {
    let (Survey { owner, draft, .. }, endpoint) = (survey, &repository.endpoint);
    if endpoint.is(GITHUB) {
        let over = if repository.ssh.is_some() { ", over HTTPS" } else { "" };
        let why = format!("cloning and downloading from GitHub{over}, for {by}");
        draft.add(Entry { presets: vec!["github-read".into()], ..repository.entry(why) });
    } else if let Some(reach) = owner.reach(endpoint, NamedBy::File(by), draft)? {
        let why = format!("fetching {endpoint}{}, for {by}", endpoint.path);
        draft.add(Entry { rules: vec![repository.rule(&reach, false)], ..repository.entry(why) });
    }
    Ok(())
}

fn add_own(survey: &mut Survey<'_>, repository: &Repository, by: &str) -> io::Result<()> {
    let (endpoint, may_push) = (&repository.endpoint, !survey.owner.answers.no_push);
    if endpoint.is(GITHUB) {
        add_fetch(survey, repository, by)?;
    }
    let (login, named_by) = match owners_login(survey, endpoint) {
        Some(login) => (Some(login), NamedBy::Owner),
        None => (Secret::of_login(&survey.project.root.join(".git/config"), endpoint), NamedBy::File(by)),
    };
    let Survey { owner, draft, .. } = survey;
    let verb = if may_push { "fetching and pushing" } else { "fetching" };
    let with = login.as_ref().map(|(secret, _)| format!(", with {}", secret.title)).unwrap_or_default();
    let mut entry = repository.entry(format!("{verb} {endpoint}{}{with}", endpoint.path));
    match login {
        Some((secret, _)) if endpoint.is(GITHUB) && may_push => {
            // The preset names its secret, and git needs no placeholder.
            let keys = format!(
                "inject = \"bearer\"\n{}",
                if secret.keys.contains("optional") { "optional = true\n" } else { "" }
            );
            entry.presets.push(format!("github-push:{}", endpoint.path.trim_start_matches('/')));
            entry.secret = Some(Secret { name: "github".into(), keys, ..secret });
        }
        login => {
            let Some(reach) = owner.reach(endpoint, named_by, draft)? else { return Ok(()) };
            let rule =
                Rule { programs: vec!["git".into(), "git-lfs".into()], ..repository.rule(&reach, may_push) };
            entry.rules.push(login.as_ref().map_or(rule.clone(), |(secret, slot)| rule.with(secret, slot)));
            if login.is_none() {
                draft.note(format!(
                    "git has no token for {endpoint}. To give it one: --secret NAME={endpoint}"
                ));
            }
            entry.secret = login.map(|(secret, _)| secret);
        }
    }
    draft.add(entry);
    Ok(())
}

/// A token that the owner, or its variable's name, ties to this host.
fn owners_login(survey: &mut Survey<'_>, endpoint: &Endpoint) -> Option<(Secret, Slot)> {
    let Survey { project, variables, owner, .. } = survey;
    let forge = FORGES.iter().find(|(host, ..)| endpoint.is(host));
    let (user, usual) = forge.map_or(("oauth2", &[][..]), |(_, user, usual)| (*user, *usual));
    let as_user = |secret| (secret, Slot::Basic(user.to_owned()));
    let chosen = owner.take(|_, host| host.is_at(endpoint)).map(|(name, _)| name);
    if let Some(name) = chosen.as_deref().or_else(|| usual.iter().copied().find(|name| variables.has(name))) {
        return Some(as_user(variables.secret(name)));
    }
    let home = env::home_dir().unwrap_or_default();
    let config = env::var_os("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from);
    let has_gh =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join("gh").is_file());
    let gh_hosts = project.owners_text(&config.join("gh/hosts.yml")).filter(|_| has_gh).unwrap_or_default();
    if gh_hosts.lines().any(|line| line.trim_end() == format!("{endpoint}:")) {
        return Some(as_user(Secret {
            name: "gh".into(),
            from: format!("command:gh auth token --hostname {endpoint}"),
            title: "the token of `gh`".into(),
            ..Secret::default()
        }));
    }
    let saved =
        [home.join(".git-credentials"), config.join("git/credentials")].into_iter().find_map(|file| {
            let text = project.owners_text(&file)?;
            let fits = |it: &Endpoint| {
                it.is_at(endpoint) && ["", &endpoint.path].contains(&it.path.trim_end_matches(".git"))
            };
            Secret::of_login(&file, &text.lines().filter_map(Endpoint::parse).find(fits)?)
        });
    // With no token anywhere, the usual variable is picked up once it is set.
    let later = usual.first().filter(|_| endpoint.login.is_none());
    saved.or_else(|| later.map(|name| as_user(variables.secret(name))))
}
