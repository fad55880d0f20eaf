//! gh and git under `github:OWNER/REPO`, against a stand-in that would do whatever it is asked.

use std::sync::{Arc, Mutex};

use cellgate_lab::{Finished, Http, KEY, Lab, full};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};

use super::forges::publish;
use super::{under, web};
use crate::site::assert_nothing_refused;

/// gh names each operation, and takes no field that it did not ask for in a mutation's answer.
fn graphql(name: &str) -> Value {
    let url = |path: &str| format!("https://github.com/acme/widgets/{path}");
    let item = json!({"__typename": "PullRequest", "id": "PR_1", "number": 1, "url": url("pull/1"), "state": "OPEN",
        "title": "Fix", "headRefName": "agent/fix", "baseRefName": "main", "mergeStateStatus": "CLEAN"});
    match name {
        "IssueCreate" => json!({"createIssue": {"issue": {"id": "I_1", "url": url("issues/2")}}}),
        "PullRequestCreate" => {
            json!({"createPullRequest": {"pullRequest": {"id": "PR_1", "url": url("pull/1")}}})
        }
        "CommentCreate" => json!({"addComment": {"commentEdge": {"node": {"url": url("pull/1#comment")}}}}),
        _ if name.ends_with("_fields") || name.ends_with("_fields2") => json!({}),
        _ => {
            json!({"repository": {"id": "R_1", "name": "widgets", "owner": {"login": "acme"}, "hasIssuesEnabled": true,
            "viewerPermission": "ADMIN", "defaultBranchRef": {"name": "main"}, "pullRequests": {"nodes": []},
            "pullRequest": item, "issue": item}})
        }
    }
}

async fn gh_and_git_open_and_discuss_a_pull_request_and_cannot_merge_it(lab: Lab) {
    let (site, mutations) = (lab.path("site"), Arc::new(Mutex::new(Vec::new())));
    std::fs::create_dir_all(site.join("objects")).unwrap();
    publish(&lab, "github.com/acme/widgets");
    let done = Arc::clone(&mutations);
    let handler = move |request: Request<Incoming>| {
        let (site, done) = (site.clone(), Arc::clone(&done));
        async move {
            if request.uri().path() != "/graphql" {
                return web::answer(site, request).await;
            }
            let asked: Value = serde_json::from_slice(&request.collect().await.unwrap().to_bytes()).unwrap();
            let mut words = asked["query"]
                .as_str()
                .unwrap()
                .split([' ', '\n', '\t', '(', '{'])
                .filter(|it| !it.is_empty());
            let kind = words.find(|word| ["query", "mutation"].contains(word));
            let name = words.next().unwrap_or_default();
            done.lock().unwrap().extend((kind == Some("mutation")).then(|| name.to_owned()));
            Response::new(full(json!({"data": graphql(name)}).to_string()))
        }
    };
    let github = lab.https_with(443, &Http::BOTH, handler).await;
    lab.write("home/.config/gh/config.yml", "version: '1'\n");
    lab.write("home/.config/gh/hosts.yml", format!("github.com:\n  user: me\n  oauth_token: {KEY}\n"));
    let sh = |script: &str| Finished::of(under(&lab, "github:acme/widgets").args(["sh", "-ec", script]));

    let day = sh("export GH_TELEMETRY_SAMPLE_RATE=100
        git lfs install --skip-repo >&2; git clone -q git@github.com:acme/widgets.git one; cd one
        git switch -qc agent/fix; echo more >more.bin; git add .; git commit -qm Fix; git push -qu origin HEAD
        gh pr create --title Fix --body Why; gh pr comment 1 --body Done; gh issue create --title Bug --body How
        gh auth token");
    assert_nothing_refused(&lab);
    let printed = day.ok();
    assert!(
        printed.contains("/pull/1\n") && printed.contains("/issues/2\n") && !printed.contains(KEY),
        "{printed}"
    );
    assert!(
        github
            .seen()
            .iter()
            .filter(|seen| seen.host == "api.github.com")
            .all(|seen| seen.header("authorization").contains(KEY))
    );

    let earlier = github.lines().len();
    for command in [
        "git push origin HEAD:main",
        "gh pr merge 1 --merge",
        "gh pr merge 1 --merge --auto",
        "gh pr review 1 --approve",
        "gh api graphql -f query='mutation { addComment: updateRefs(input: {}) { clientMutationId } }'",
        "gh api -X PATCH repos/acme/widgets/git/refs/heads/main -f sha=1",
        "gh api -X PUT repos/acme/widgets/contents/a -f content=",
        "gh api repos/acme/widgets/merges -f base=main",
        "gh repo edit --enable-wiki",
        "gh repo delete acme/widgets --yes",
    ] {
        let run = sh(&format!("cd one; {command} 2>&1"));
        assert!(run.code != Some(0) && run.stdout.contains("cellgate"), "{command}: {run:#?}");
    }
    assert_eq!(*mutations.lock().unwrap(), ["PullRequestCreate", "CommentCreate", "IssueCreate"]);
    let is_harmless = |line: &String| {
        line.starts_with("GET")
            || line == "POST /graphql"
            || line.contains("/info/lfs/")
            || line.contains("/alambic/")
            || line.ends_with("/verify")
    };
    assert!(github.lines()[earlier..].iter().all(is_harmless), "{:?}", github.lines());
}

cellgate_lab::tests![gh_and_git_open_and_discuss_a_pull_request_and_cannot_merge_it];
