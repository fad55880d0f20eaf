//! The APIs whose key is known by its variable's name, so that no file of the project says where it goes.

use super::draft::Slot;

pub(super) struct Service {
    pub(super) variables: &'static [&'static str],
    pub(super) host: &'static str,
    /// The header that takes the key, unless it is a bearer token.
    header: Option<&'static str>,
    /// What the presets call this secret. Under another name it would clash with an agent's.
    pub(super) secret: Option<&'static str>,
    /// The preset that has its rules.
    pub(super) preset: Option<&'static str>,
    /// The secret's other keys, as the presets have them.
    pub(super) keys: &'static str,
}

const fn bearer(variables: &'static [&'static str], host: &'static str) -> Service {
    Service { variables, host, header: None, secret: None, preset: None, keys: "" }
}

const fn header(variables: &'static [&'static str], host: &'static str, name: &'static str) -> Service {
    Service { header: Some(name), ..bearer(variables, host) }
}

static SERVICES: &[Service] = &[
    Service {
        secret: Some("openai"),
        preset: Some("openai"),
        keys: "env = [\"OPENAI_API_KEY\", \"CODEX_API_KEY\"]\nplaceholder = { prefix = \"sk-\" }\n\
               file = { path = \".codex/auth.json\", template = '{\"OPENAI_API_KEY\": \"{placeholder}\"}' }\n",
        ..bearer(&["OPENAI_API_KEY"], "api.openai.com")
    },
    Service {
        secret: Some("anthropic"),
        preset: Some("anthropic"),
        keys: "env = \"ANTHROPIC_API_KEY\"\nplaceholder = { prefix = \"sk-ant-api03-\" }\n",
        ..header(&["ANTHROPIC_API_KEY"], "api.anthropic.com", "x-api-key")
    },
    Service {
        secret: Some("gemini"),
        preset: Some("gemini"),
        ..header(&["GEMINI_API_KEY"], "generativelanguage.googleapis.com", "x-goog-api-key")
    },
    Service { secret: Some("openrouter"), ..bearer(&["OPENROUTER_API_KEY"], "openrouter.ai") },
    bearer(&["CO_API_KEY", "COHERE_API_KEY"], "api.cohere.com"),
    bearer(&["DEEPSEEK_API_KEY"], "api.deepseek.com"),
    bearer(&["FIRECRAWL_API_KEY"], "api.firecrawl.dev"),
    bearer(&["GH_TOKEN", "GITHUB_PERSONAL_ACCESS_TOKEN", "GITHUB_TOKEN"], "api.github.com"),
    bearer(&["GROQ_API_KEY"], "api.groq.com"),
    bearer(&["HF_TOKEN"], "huggingface.co"),
    bearer(&["MISTRAL_API_KEY"], "api.mistral.ai"),
    bearer(&["NOTION_API_KEY", "NOTION_TOKEN"], "api.notion.com"),
    bearer(&["PERPLEXITY_API_KEY"], "api.perplexity.ai"),
    bearer(&["REPLICATE_API_TOKEN"], "api.replicate.com"),
    bearer(&["RESEND_API_KEY"], "api.resend.com"),
    bearer(&["SENDGRID_API_KEY"], "api.sendgrid.com"),
    bearer(&["SLACK_BOT_TOKEN"], "slack.com"),
    bearer(&["STRIPE_API_KEY", "STRIPE_KEY", "STRIPE_SECRET_KEY"], "api.stripe.com"),
    bearer(&["TOGETHER_API_KEY"], "api.together.xyz"),
    bearer(&["VOYAGE_API_KEY"], "api.voyageai.com"),
    bearer(&["XAI_API_KEY"], "api.x.ai"),
    header(&["BRAVE_API_KEY"], "api.search.brave.com", "x-subscription-token"),
    header(&["ELEVENLABS_API_KEY"], "api.elevenlabs.io", "xi-api-key"),
    header(&["EXA_API_KEY"], "api.exa.ai", "x-api-key"),
    header(&["LINEAR_API_KEY"], "api.linear.app", "authorization"),
];

impl Service {
    pub(super) fn of(variable: &str) -> Option<&'static Self> {
        SERVICES.iter().find(|service| service.variables.contains(&variable))
    }

    pub(super) fn slot(&self) -> Slot {
        self.header.map_or(Slot::Bearer, |name| Slot::header(name, ""))
    }
}
