//! The built-in presets, alone and together.

use cellgate_policy_lang::agent::Agent;
use cellgate_policy_lang::{Policy, Preset, SecretSource};

use crate::support::{assert_decides, attempt, parse};

fn names() -> Vec<String> {
    Preset::all().iter().map(|preset| preset.name().replace("OWNER/REPO", "acme/widgets")).collect()
}

#[test]
fn each_preset_passes_its_own_cases() {
    for name in names() {
        let policy = Policy::from_sources(None, std::slice::from_ref(&name)).unwrap();
        let outcomes = policy.run_tests(&|_| None);
        assert!(outcomes.len() >= 2, "{name}");
        outcomes.iter().for_each(|outcome| assert!(outcome.passed(), "{outcome}"));
    }
}

#[test]
fn all_presets_combine_in_any_order_without_a_warning() {
    let mut names = [names(), vec!["github-push:acme/docs".to_owned()]].concat();
    let forward = Policy::from_sources(None, &names).unwrap();
    names.reverse();
    let backward = Policy::from_sources(None, &names).unwrap();

    assert_eq!(forward.secrets(), backward.secrets());
    assert_eq!(forward.warnings(forward.selectors()).to_string(), "");
    assert_decides(
        &forward,
        &[
            ("git POST https://github.com/acme/docs.git/git-receive-pack", "allow+github"),
            ("git POST https://github.com/acme/else.git/git-receive-pack", "request_not_allowed"),
            ("git POST https://github.com/acme/else.git/git-upload-pack", "allow"),
            ("git POST https://github.com/acme/x/git-receive-pack%23/git-upload-pack", "ambiguous_request"),
            ("git POST https://github.com/acme/x%2fgit-receive-pack%23/git-upload-pack", "ambiguous_request"),
        ],
    );
}

#[test]
fn the_owners_file_overrides_a_presets_secret_and_settings() {
    let policy = parse(
        "include = 'preset:codex'\nsecret.openai = { from = 'env:WORK_KEY', inject = 'bearer' }\ncell.nested_sandbox = false",
    );
    assert_eq!(policy.secrets()[1].source(), &SecretSource::Env("WORK_KEY".into()));
    assert!(!policy.cell().nested_sandbox());
    assert_decides(&policy, &[("codex POST https://api.openai.com/v1/responses", "allow+openai")]);
    assert!(policy.run_tests(&|_| None).is_empty());
}

#[test]
fn every_rule_of_a_download_preset_bounds_what_goes_out() {
    for name in ["pypi", "npm", "crates-io", "go", "debian", "huggingface", "github-read"] {
        let policy = Policy::from_sources(None, &[name.to_owned()]).unwrap();
        let rules = policy.sources().next().unwrap().text().matches("[[allow]]").count();
        assert_eq!(
            policy.upload_limits().filter(|(limit, _)| limit.bytes <= 16 << 20).count(),
            rules,
            "{name}"
        );
    }
}

#[test]
fn a_rule_of_the_owners_raises_a_presets_limit_without_a_warning() {
    let policy = parse(
        "version = 1\ninclude = 'preset:pypi'\n[[allow]]\nprograms = '*'\nhosts = ['pypi.org', 'files.pythonhosted.org']\n\
         methods = ['GET', 'HEAD']\nupload_limit = '1 GB'",
    );
    let explained = policy.explain(&attempt(&policy, "pip https://pypi.org/simple/a/")).to_string();
    assert!(explained.contains("at most 953.7 MiB"), "{explained}");
    assert_eq!(policy.warnings(&[]).to_string(), "");
}

#[test]
fn each_agent_signs_in_with_secrets_of_its_preset_and_expects_only_its_own_denials() {
    for agent in Agent::all() {
        let policy = Policy::from_sources(None, &[agent.preset.to_owned()]).unwrap();
        let mut declared: Vec<_> = agent.habits().sign_ins.iter().map(|it| it.secret.as_str()).collect();
        declared.sort_unstable();
        assert_eq!(declared, policy.secrets().iter().map(|it| it.name()).collect::<Vec<_>>());
        assert_eq!(policy.agents().map(|it| it.name).collect::<Vec<_>>(), [agent.name]);
        let expects = |program, launchers: &[&str], host, path| {
            let launchers: Vec<_> = launchers.iter().map(ToString::to_string).collect();
            policy.expects_denial(&policy.imagine_caller(program, &launchers, &|_| None), host, path)
        };
        let is_codex = agent.name == "codex";
        assert_eq!(expects(agent.name, &[], "ab.chatgpt.com", None), is_codex);
        assert_eq!(expects("git", &[agent.name], "github.com", Some("/openai/plugins.git")), is_codex);
        assert!(!expects("git", &["sh", agent.name], "github.com", None));
        assert!(!expects(agent.name, &[], "github.com", Some("/acme/app.git")));
        assert!(!expects("mcp-server", &[agent.name], "api.github.com", None));
        assert!(!expects(agent.name, &[], "ab", None));
    }
}
