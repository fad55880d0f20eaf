//! The `git` condition over SSH, and signed commits.

use cellgate_lab::Lab;

use super::logins::{agent, with_agent};
use super::{FROM_FILE, actions, assert_refused, forge, inside, outside, policy};

const SIGNS: &str = "\n[cell]\nsign_commits = true\n";

pub(super) fn make_repositories(lab: &Lab) {
    outside(
        lab,
        "git init -q first; git -C first commit -q --allow-empty -m first
         for name in widgets private; do git clone -q --bare first server/acme/$name.git; done
         echo a@a.test $(cat .ssh/id_ed25519.pub) >signers; git config --global gpg.ssh.allowedSignersFile ~/signers",
    );
}

async fn a_git_rule_allows_its_repositories_and_refs_and_no_shell(lab: Lab) {
    let _forge = forge(&lab).await;
    make_repositories(&lab);
    outside(&lab, "git config --global url.deploy@forge.test:.insteadOf https://forge.test/");
    let rule = "programs = ['git', 'ssh']\ngit = { repositories = ['acme/widgets'], push = ['refs/heads/agent/**'] }";
    let cell = lab.start(&policy(FROM_FILE, rule));
    let git = |line: &str| cell.sh(&format!("git -C widgets {line} 2>&1; echo status $?"));

    assert_eq!(
        cell.sh(
            "git clone -q https://forge.test/acme/widgets.git && head -c 5000000 /dev/urandom >widgets/big"
        ),
        ""
    );
    assert_eq!(
        [git("add big"), git("commit -qm second"), git("push -q origin HEAD:agent/one")],
        ["status 0\n"; 3]
    );
    assert!(git("push origin HEAD:agent/one").contains("Everything up-to-date"));
    git("commit -q --allow-empty -m third");
    for (refspecs, expected) in [
        ("HEAD:main", "HEAD -> main (refused by cellgate)"),
        ("HEAD:agent/two HEAD:main", "HEAD -> agent/two (not sent"),
        (":agent/one", "agent/one (refused by cellgate)"),
    ] {
        let printed = git(&format!("push origin {refspecs}"));
        assert!(printed.contains(expected) && printed.ends_with("status 1\n"), "{printed}");
    }
    let others = [
        "git ls-remote deploy@forge.test:acme/private.git",
        "git ls-remote deploy@forge.test:acme/widgets.git/../private.git",
        "ssh forge.test \"git-upload-pack 'acme/widgets.git'; touch ran\"",
        "echo touch ran | ssh -T forge.test",
    ];
    for line in others {
        assert!(cell.sh(line).contains("request_not_allowed"), "{line}");
    }
    assert!(
        cell.sh("echo nonsense | ssh forge.test git-receive-pack acme/widgets.git")
            .contains("ambiguous_request")
    );
    let planted = "-o 'SetEnv=GIT_TRACE=/dev/stderr GIT_PROTOCOL=version=2'";
    let listed = cell.sh(&format!("printf 0000 | ssh {planted} forge.test git-upload-pack acme/widgets.git"));
    assert!(listed.starts_with("000eversion 2") && !listed.contains("trace"), "{listed}");
    cell.finish().ok();

    let refs = outside(
        &lab,
        "git -C server/acme/widgets.git for-each-ref --format='%(refname) %(subject)'; ! ls server/ran 2>/dev/null",
    );
    assert_eq!(refs, "refs/heads/agent/one second\nrefs/heads/main first\n");
    let fetch = "allow fetch acme/widgets";
    assert_eq!(
        actions(&lab)[..4],
        [fetch, fetch, "allow write acme/widgets, push refs/heads/agent/one", fetch]
    );
}

async fn commits_and_tags_are_signed_and_recorded_and_nothing_else_is(lab: Lab) {
    let _forge = forge(&lab).await;
    make_repositories(&lab);
    outside(
        &lab,
        "git config --global gpg.format ssh; git config --global user.signingkey '~/.ssh/id_ed25519.pub'",
    );
    let script = "git init -q; git commit -q --allow-empty -m one; git tag -s -m two v1; git log -1 --format=%G?; git rev-parse HEAD^{tree}";

    let printed = inside(&lab, SIGNS, script).ok();

    let (verdict, tree) = printed.trim().split_once('\n').unwrap();
    assert_eq!(verdict, "G");
    outside(&lab, "cd ../work; git verify-commit HEAD; git verify-tag v1; ! grep -i sign .git/config");
    let signatures =
        || lab.log().into_iter().filter(|record| record["event"] == "signature").collect::<Vec<_>>();
    let details: Vec<_> = signatures().iter().map(|it| it["detail"].as_str().unwrap().to_owned()).collect();
    assert!(
        details[0].starts_with(&format!("commit of tree {tree}, with key SHA256:"))
            && details[1].starts_with("tag v1 ")
    );
    assert!(outside(&lab, "cellgate log show cell.jsonl").contains(&format!("commit of tree {tree}")));

    let sign = |text: &str| {
        format!("printf '{text}' >text; $(git config gpg.ssh.program) -Y sign -n file -f key text")
    };
    assert_refused(&inside(&lab, SIGNS, &sign("Pay me.\\n\\n")), 255, "this is neither");
    let object = "git cat-file commit HEAD | ssh -qo StrictHostKeyChecking=no cellgate.internal sign";
    assert_refused(&inside(&lab, "", object), 255, "This cell may not sign");
    assert_eq!(signatures().len(), 2);
}

async fn the_key_that_signs_is_the_owners_choice_and_never_the_cells(lab: Lab) {
    let (_forge, _agent) = (forge(&lab).await, agent(&lab).await);
    make_repositories(&lab);
    let commit = "git init -q; git commit -q --allow-empty -m one; git log -1 --format='%GK'";
    assert_refused(&inside(&lab, SIGNS, commit), 125, "[cell] sign_commits");
    let fingerprints = outside(
        &lab,
        "ssh-keygen -q -N '' -t rsa -b 2048 -f rsa; ssh-keygen -q -N '' -t ecdsa -f curve; SSH_AUTH_SOCK=agent ssh-add -q rsa
         for key in rsa curve .ssh/id_ed25519; do ssh-keygen -lf $key | cut -d' ' -f2; done",
    );
    let [rsa, curve, usual] = fingerprints.split_inclusive('\n').collect::<Vec<_>>().try_into().unwrap();
    let (login, planting) =
        (policy(FROM_FILE, "programs = ['git']") + SIGNS, "git config user.signingkey ~/curve");

    assert_eq!(with_agent(&lab, SIGNS, &format!("{commit}; {planting}")).ok(), rsa);
    assert_eq!(inside(&lab, &login, commit).ok(), usual);
    assert_eq!(
        inside(&lab, "[secret.mine]\nfrom = 'file:~/rsa'\n[cell]\nsign_commits = 'mine'", commit).ok(),
        rsa
    );
    outside(
        &lab,
        "git config -f job user.signingkey ~/curve; git config --global includeIf.gitdir:work/.path ~/job",
    );
    assert_eq!(inside(&lab, &login, commit).ok(), curve);
}

cellgate_lab::tests![
    a_git_rule_allows_its_repositories_and_refs_and_no_shell,
    commits_and_tags_are_signed_and_recorded_and_nothing_else_is,
    the_key_that_signs_is_the_owners_choice_and_never_the_cells,
];
