//! What passes on a channel, and what never does.

use std::fs;

use cellgate_lab::{Lab, allow, until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    FROM_FILE, actions, assert_refused, for_any_program, forge, inside, outside, policy, server_log,
};

/// Streams, exit statuses, half-close, variables, a terminal, a signal, and channels that share a connection.
const SESSIONS: &str = r#"
    echo half | ssh forge.test 'tr a-z A-Z; echo closed; echo to-stderr >&2; exit 7' 2>err || echo status $?; cat err
    ssh -o SetEnv=GREETING=hello forge.test 'echo $GREETING $USER'
    TERM=vt100 ssh -qtt forge.test 'test -t 0 && echo $TERM' </dev/null
    echo 'echo a shell' | ssh -qT forge.test | tail -1
    ssh forge.test 'kill -KILL $$' || echo killed $?
    # At the end of its input, script would type a character.
    until [ -e sized ]; do sleep 0.05; done |
        { script -qec "stty rows 31 cols 97; ssh -qt forge.test stty size" /dev/null || true; touch sized; } | tr -d '\r'
    rm sized
    head -c 6000000 /dev/urandom >big; ssh -o RekeyLimit=1M forge.test cat <big | cmp - big && echo echoed
    ssh forge.test 'head -c 3000000 /dev/zero' </dev/zero | wc -c
    ssh -n forge.test 'yes | head -c 3000000' 2>/dev/null | head -1
    ssh -fNM -S /tmp/shared forge.test
    for n in 1 2 3; do ssh -S /tmp/shared forge.test echo $n >part$n & done; wait; cat part?
    ssh -qS /tmp/shared -O exit forge.test
"#;

async fn ssh_behaves_as_it_does_without_a_cell(lab: Lab) {
    let _forge = forge(&lab).await;
    let direct = outside(&lab, &SESSIONS.replace("forge.test", "deploy@forge.test"));
    assert!(
        direct.starts_with("HALF\nclosed\nstatus 7\nto-stderr\nhello deploy\nvt100\r\n")
            && direct.contains("31 97"),
        "{direct}"
    );
    let logins = || server_log(&lab, 22).matches("Accepted publickey for deploy").count();
    let direct_logins = logins();

    assert_eq!(inside(&lab, &policy(FROM_FILE, "programs = ['ssh']"), SESSIONS).ok(), direct);

    assert_eq!(logins(), 2 * direct_logins);
    let mut expected = vec!["allow channel exec"; 12];
    expected[3] = "allow channel shell";
    assert_eq!(actions(&lab), expected);
    let outcomes: Vec<_> = lab.log().into_iter().filter(|record| record["event"] == "outcome").collect();
    assert!(
        outcomes.len() == 12 && outcomes.iter().all(|outcome| outcome["broken"].is_null()),
        "{outcomes:?}"
    );
    assert!(outcomes[6]["bytes_in"] == 6_000_000 && outcomes[6]["bytes_out"] == 6_000_003, "{outcomes:?}");
}

async fn scp_sftp_and_rsync_copy_both_ways_under_their_own_names(lab: Lab) {
    let _forge = forge(&lab).await;
    let policy = policy(FROM_FILE, "programs = ['scp', 'sftp', 'rsync']");
    let script = "head -c 700000 /dev/urandom >sent
        scp -q sent forge.test:a; scp -qO forge.test:a back1
        printf 'put sent b\\nget b back2\\n' | sftp -qb - forge.test >/dev/null
        rsync -a sent forge.test:c; rsync -az forge.test:c back3
        for copy in back?; do cmp sent $copy && echo same; done; ! ssh forge.test true";

    assert_eq!(inside(&lab, &policy, script).ok(), "same\n".repeat(3));

    let (sftp, exec) = ("allow channel sftp", "allow channel exec");
    assert_eq!(actions(&lab), [sftp, exec, sftp, exec, exec, "deny program_not_allowed"]);
    assert_eq!(fs::read(lab.path("home/server/c")).unwrap(), fs::read(lab.path("work/sent")).unwrap());
}

async fn paramiko_connects_with_no_key_and_loses_no_byte(lab: Lab) {
    let _forge = forge(&lab).await;
    lab.write("work/client.py", include_str!("paramiko_client.py"));
    let run = |password: &str| lab.run(&for_any_program(), &["/usr/bin/python3", "client.py", password]).ok();

    assert_eq!(run(""), "SENT EARLY, SENT LATE 3 \n100000\n300000\n");
    assert_eq!(run("cellgate-placeholder-ssh"), "SENT EARLY, SENT LATE 3 \n");
    assert!(run("hunter2").starts_with(" 255 cellgate: The SSH client gave a password of its own"));
}

async fn nothing_is_forwarded_and_no_other_user_or_protocol_passes(lab: Lab) {
    let (_forge, web) = (forge(&lab).await, lab.http(8080).await);
    let cell = lab.start(&for_any_program());

    let through = cell.sh("echo 'GET / HTTP/1.0\n' | ssh -W localhost:8080 forge.test");
    let back = cell.sh("ssh -o ExitOnForwardFailure=yes -R 9000:localhost:9000 forge.test true");
    let other_user = cell.sh("ssh root@forge.test true; echo $?");
    let mut http = cell.tcp("forge.test:22").unwrap();
    http.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    assert!(http.read_to_end(&mut Vec::new()).await.is_err());

    assert!(
        through.contains("administratively prohibited") && back.contains("forwarding failed"),
        "{through}{back}"
    );
    assert!(other_user.starts_with("255\ncellgate: cellgate logs in here only as `deploy`"), "{other_user}");
    assert!(web.connections() == 0 && !server_log(&lab, 22).contains("deploy"));
    let desk = "ssh-agent sh -c 'DISPLAY=:0 ssh -A -Y forge.test echo \\$SSH_AUTH_SOCK\\$DISPLAY nothing' 2>/dev/null";
    assert_eq!(cell.sh(desk), "nothing\n");
    cell.finish().ok();
    let refused = "deny protocol_not_allowed";
    assert_eq!(
        actions(&lab),
        [refused, refused, "deny foreign_credential", refused, refused, refused, "allow channel exec"]
    );
}

async fn a_channel_that_breaks_or_is_cut_never_looks_complete(lab: Lab) {
    let _forge = forge(&lab).await;

    let dies_once_heard = "{ until [ -s heard ]; do sleep 0.05; done; echo; } |
        ssh forge.test 'echo half; read it; kill -KILL $PPID' >heard || { status=$?; cat heard; exit $status; }";
    let broken = inside(&lab, &for_any_program(), dies_once_heard);
    assert_refused(&broken, 255, "the SSH connection broke");
    assert_eq!(broken.stdout, "half\n");
    assert_refused(&inside(&lab, &for_any_program(), "ssh -s forge.test missing"), 255, "refused to start");

    let limited = policy(FROM_FILE, "programs = ['ssh']\nupload_limit = '100 KB'");
    let upload = |bytes: u32| {
        inside(&lab, &limited, &format!("head -c {bytes} /dev/zero | ssh forge.test 'cat >got'"))
    };
    upload(90_000).ok();
    assert_refused(&upload(900_000), 255, "limit_exceeded");
    assert!(fs::metadata(lab.path("home/server/got")).unwrap().len() <= 100_000);

    let cell = lab.start(&for_any_program());
    cell.sh("(ssh forge.test 'echo up; exec cat' </dev/zero; echo $? >status) 2>/dev/null | (read up; echo >up; cat >/dev/null) >/dev/null 2>&1 &
             until [ -e up ]; do sleep 0.05; done");
    outside(&lab, "cellgate revoke lab");
    assert_eq!(cell.sh("until [ -s status ]; do sleep 0.05; done; cat status"), "255\n");
    let outcomes: Vec<_> = lab.log().into_iter().filter(|record| record["event"] == "outcome").collect();
    assert_eq!(
        outcomes.iter().map(|it| it["broken"] == true).collect::<Vec<_>>()[..4],
        [true, true, false, true]
    );
}

async fn the_owners_aliases_work_and_other_hosts_keep_their_own_keys(lab: Lab) {
    let _forge = forge(&lab).await;
    lab.write(
        "home/.ssh/config",
        "Include conf.d/*\nHost bank\n  HostName bank.test\nHost *\n  IdentitiesOnly yes\n",
    );
    lab.write(
        "home/.ssh/conf.d/work",
        "Host work\n  HostName forge.test\n  User me\n  IdentityFile ~/.ssh/id_ed25519\n",
    );
    let policy = for_any_program()
        + &allow("programs = ['ssh']\nhosts = ['other.test']\nports = [22]")
        + "[cell]\nhome = 'kept'";
    let script = "ssh work echo hello; ! grep bank /etc/ssh/ssh_config
        ! ssh -o StrictHostKeyChecking=$MODE -o BatchMode=yes deploy@other.test true 2>err; grep -c 'Permission denied' err";

    // The second cell has a new host key, and the home that the first left.
    for mode in ["accept-new", "yes"] {
        assert_eq!(inside(&lab, &policy, &script.replace("$MODE", mode)).ok(), "hello\n1\n");
    }
    assert_eq!(fs::read_to_string(lab.path("work/kept/.ssh/known_hosts")).unwrap().lines().count(), 2);
}

async fn a_channel_waits_for_the_owner_and_a_reload_decides_it_again(lab: Lab) {
    let _forge = forge(&lab).await;
    let asking = for_any_program().replace("[[allow]]", "[[ask]]");
    let cell = lab.start(&asking);
    let wait_for = |file: &str| cell.sh(&format!("until [ -s {file} ]; do sleep 0.05; done; cat {file}"));
    cell.sh("(ssh -n forge.test 'echo up; exec sleep 100' >out; echo $? >status) >/dev/null 2>&1 &");

    let id =
        outside(&lab, "until cellgate pending --json | grep -o '\"id\": *\"[0-9a-f]*' ; do sleep 0.05; done");
    assert!(!server_log(&lab, 22).contains("deploy"));
    assert!(outside(&lab, "cellgate pending").contains("| echo up; exec sleep 100"));
    outside(&lab, &format!("cellgate approve {}", id.trim().rsplit('"').next().unwrap()));
    assert_eq!(wait_for("out"), "up\n");

    lab.policy(&(asking + "git = { repositories = ['acme/widgets'] }"));
    outside(&lab, "cellgate reload lab");
    assert_eq!(wait_for("status"), "255\n");
    until("the cut is on record", || actions(&lab).len() > 1).await;
    assert_eq!(actions(&lab), ["allow channel exec", "deny request_not_allowed"]);
}

cellgate_lab::tests![
    a_channel_waits_for_the_owner_and_a_reload_decides_it_again,
    ssh_behaves_as_it_does_without_a_cell,
    scp_sftp_and_rsync_copy_both_ways_under_their_own_names,
    paramiko_connects_with_no_key_and_loses_no_byte,
    nothing_is_forwarded_and_no_other_user_or_protocol_passes,
    a_channel_that_breaks_or_is_cut_never_looks_complete,
    the_owners_aliases_work_and_other_hosts_keep_their_own_keys,
];
