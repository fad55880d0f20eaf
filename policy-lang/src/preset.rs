//! Policies built in for common services, registries and agents. Their text is in `presets/`.

use crate::Source;
use crate::agent::Agent;
use crate::diagnostic::Mistake;
use crate::text::{closest, listed};

/// What a preset that serves one repository calls it, in its name and in its text.
const REPOSITORY: &str = "OWNER/REPO";

/// Where each model API takes a URL that the provider will call. A line of a preset stands for one of these lists.
const URL_KEYS: [(&str, &str); 3] = [
    ("# {anthropic-urls}\n", include_str!("../presets/urls/anthropic.toml")),
    ("# {gemini-urls}\n", include_str!("../presets/urls/gemini.toml")),
    ("# {openai-urls}\n", include_str!("../presets/urls/openai.toml")),
];

/// Where two declare a secret of one name, the later one's holds, so each agent follows its vendor's API.
static PRESETS: [Preset; 16] = [
    Preset { name: "openai", text: include_str!("../presets/openai.toml") },
    Preset { name: "anthropic", text: include_str!("../presets/anthropic.toml") },
    Preset { name: "gemini", text: include_str!("../presets/gemini.toml") },
    Preset { name: "github-read", text: include_str!("../presets/github-read.toml") },
    Preset { name: "github-push:OWNER/REPO", text: include_str!("../presets/github-push.toml") },
    Preset { name: "github:OWNER/REPO", text: include_str!("../presets/github.toml") },
    Preset { name: "pypi", text: include_str!("../presets/pypi.toml") },
    Preset { name: "npm", text: include_str!("../presets/npm.toml") },
    Preset { name: "crates-io", text: include_str!("../presets/crates-io.toml") },
    Preset { name: "go", text: include_str!("../presets/go.toml") },
    Preset { name: "debian", text: include_str!("../presets/debian.toml") },
    Preset { name: "huggingface", text: include_str!("../presets/huggingface.toml") },
    Preset { name: "opencode", text: include_str!("../presets/opencode.toml") },
    Preset { name: "gemini-cli", text: include_str!("../presets/gemini-cli.toml") },
    Preset { name: "claude-code", text: include_str!("../presets/claude-code.toml") },
    Preset { name: "codex", text: include_str!("../presets/codex.toml") },
];

/// A built-in policy, named by `include = ["preset:NAME"]` or `--preset NAME`.
#[derive(Debug)]
pub struct Preset {
    name: &'static str,
    text: &'static str,
}

impl Preset {
    /// Every preset.
    pub fn all() -> &'static [Self] {
        &PRESETS
    }

    /// Its name. `OWNER/REPO` in it is to be replaced by a repository.
    pub fn name(&self) -> &str {
        self.name
    }

    /// What it allows, in one line.
    pub fn summary(&self) -> &str {
        self.text.lines().next().unwrap_or_default().trim_start_matches("# ")
    }

    /// The source name and the text of the preset that `spec` asks for.
    pub(crate) fn instantiate(spec: &str) -> Result<(String, String), Mistake> {
        let (stem, argument) = split(spec);
        if let Some(text) = Agent::instantiate_servers(spec) {
            return Ok((format!("preset:{spec}"), text?));
        }
        let Some(preset) = PRESETS.iter().find(|preset| split(preset.name).0 == stem) else {
            let stems = PRESETS.iter().map(|preset| split(preset.name).0);
            let fix =
                match stems.clone().find(|known| known.starts_with(stem)).or_else(|| closest(stem, stems)) {
                    Some(known) => format!("did you mean `{known}`?"),
                    None => format!("the presets are {}", listed(PRESETS.iter().map(Self::name))),
                };
            return Err(Mistake::new(format!("unknown preset `{stem}`"), fix));
        };
        let text = match (split(preset.name).1, argument) {
            (None, None) => preset.text.to_owned(),
            (Some(_), Some(repository)) if is_repository(repository) => {
                preset.text.replace(REPOSITORY, repository)
            }
            _ => {
                return Err(Mistake::new(
                    format!("`{spec}` is not how this preset is named"),
                    format!("write {}", preset.name),
                ));
            }
        };
        Ok((
            format!("preset:{spec}"),
            URL_KEYS.iter().fold(text, |text, (line, keys)| text.replace(line, keys)),
        ))
    }

    /// Whose declaration of a secret holds. The owner's files come above every preset.
    pub(crate) fn precedence(source: &Source) -> usize {
        let spec = source.name().strip_prefix("preset:").filter(|_| source.path().is_none());
        let position =
            PRESETS.iter().position(|preset| spec.is_some_and(|spec| split(spec).0 == split(preset.name).0));
        position.unwrap_or(PRESETS.len())
    }
}

fn split(spec: &str) -> (&str, Option<&str>) {
    spec.split_once(':').map_or((spec, None), |(stem, argument)| (stem, Some(argument)))
}

/// Strict, because the text is pasted into TOML strings and path patterns.
fn is_repository(text: &str) -> bool {
    let is_name = |name: &str| {
        name.contains(|character| character != '.')
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    text.split_once('/')
        .is_some_and(|(owner, name)| is_name(owner) && is_name(name) && !name.ends_with(".git"))
}
