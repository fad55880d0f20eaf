//! The command's streams, signals and exit status, without a terminal.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use cellgate_lab::{Finished, Lab, Owner};
use rustix::process::{Pid, Signal, kill_process};

/// A shell script outside the cell, in which `run` starts a cell.
fn outside(lab: &Lab, script: &str) -> Finished {
    lab.policy("");
    let script = format!("run() {{ cellgate run --policy policy.toml -- \"$@\"; }}\n{script}");
    Finished::of(lab.command("sh").args(["-c", &script]))
}

/// Starts a script in a cell, and returns once it has printed a line.
fn started(lab: &Lab, script: &str) -> Child {
    let mut run = lab
        .run_command("")
        .args(["sh", "-c", script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::with_capacity(1, run.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    run
}

fn sleepers() -> usize {
    let names = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| fs::read(entry.unwrap().path().join("cmdline")).ok());
    names.filter(|name| name.starts_with(b"sleep\0")).count()
}

async fn run_exits_as_its_command_did(lab: Lab) {
    lab.write("work/plain", "not a program");
    assert_eq!(lab.run("", &["sh", "-c", "exit 7"]).code, Some(7));
    assert_eq!(lab.run("", &["sh", "-c", "kill -USR1 $$"]).code, Some(128 + 10));
    for (command, code) in [("./plain", 126), ("absent", 127)] {
        let run = lab.run("", &[command]);
        assert!(run.code == Some(code) && run.stderr.contains(command), "{run:?}");
    }
}

async fn streams_may_be_pipes_files_or_nothing(mut lab: Lab) {
    lab.write("work/input", "text\n");
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        for (script, expected) in [
            ("echo text | run sh -c 'cat /dev/stdin > /dev/stdout' | cat", "text\n"),
            (
                "run sh -c 'cat; echo more > /dev/stderr; echo last' < input > ~/out 2>&1; cat ~/out",
                "text\nmore\nlast\n",
            ),
            ("run sh -c 'echo out; echo error >&2' < /dev/null 2> /dev/null", "out\n"),
            ("run cat <&-; echo $?", "0\n"),
            ("seq 200000 | run cat | tail -n 1", "200000\n"),
            ("run yes | head -n 1", "y\n"),
        ] {
            assert_eq!(outside(&lab, script).ok(), expected, "{script}");
        }
    }
}

async fn a_stream_that_fails_is_an_error_and_a_reader_that_leaves_is_not(mut lab: Lab) {
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        for (script, status, message) in [
            ("run echo result > /dev/full", 125, "cannot write standard output: No space left on device"),
            ("run yes > /dev/full", 125, "cannot write standard output"),
            ("run sh -c 'echo result; exit 3' > /dev/full", 3, "cannot write standard output"),
            ("run sh -c 'echo warning >&2' 2> /dev/full", 125, ""),
            ("run cat < /", 125, "cannot read standard input: Is a directory"),
            ("run true > /dev/full 0> /dev/null", 0, ""),
        ] {
            let run = outside(&lab, script);
            assert!(run.code == Some(status) && run.stderr.contains(message), "{script}: {run:?}");
        }
        for command in ["yes", "sh -c 'echo y; until [ -e left ]; do sleep 0.01; done; sleep 2; echo more'"] {
            let run = outside(
                &lab,
                &format!(
                    "{{ run {command}; echo $? >&2; }} | {{ head -n 1; exec <&-; touch left; }}; rm left"
                ),
            );
            assert_eq!((run.stdout.as_str(), run.stderr.as_str()), ("y\n", "141\n"), "{command}");
        }
    }
}

async fn streams_may_be_a_unix_socket(lab: Lab) {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let [input, output] = [theirs.try_clone().unwrap(), theirs].map(OwnedFd::from);
    let script = "read line; echo got $line > /dev/stdout";
    let mut run = lab.run_command("").args(["sh", "-c", script]).stdin(input).stdout(output).spawn().unwrap();
    ours.write_all(b"text\n").unwrap();
    assert_eq!(std::io::read_to_string(ours).unwrap(), "got text\n");
    assert!(run.wait().unwrap().success());
}

async fn input_that_the_command_leaves_is_left_for_the_next(lab: Lab) {
    lab.write("work/input", "1\n2\n3\n");
    let commands = "{ run true; run sh -c 'read line; echo cell $line'; cat; }";
    for script in [format!("cat input | {commands}"), format!("{commands} < input")] {
        assert_eq!(outside(&lab, &script).ok(), "cell 1\n2\n3\n", "{script}");
    }
    // In bulk too, whether the command stops amid a batch or pauses there.
    let commands =
        "{ run head -c 3000001; run sh -c 'head -c 700001; sleep 0.2; head -c 300001'; cat; } | cmp - input";
    for script in [format!("cat input | {commands}"), format!("{{ {commands}; }} < input")] {
        outside(&lab, &format!("seq 1000000 > input; {script}")).ok();
    }
}

async fn no_descriptor_of_the_owners_enters_the_cell(lab: Lab) {
    let file = lab.write("home/input", "text\n");
    let script = "run sh -c 'read line; echo $line; echo changed > /dev/stdin; cat <&7; ls /proc/self/fd' < ~/input 7< ~/input";
    assert_eq!(outside(&lab, script).ok(), "text\n0\n1\n2\n3\n");
    assert_eq!(std::io::read_to_string(File::open(file).unwrap()).unwrap(), "text\n");
}

async fn signals_reach_the_command(lab: Lab) {
    for (signal, name) in
        [(Signal::TERM, "TERM"), (Signal::INT, "INT"), (Signal::HUP, "HUP"), (Signal::USR1, "USR1")]
    {
        let run = started(&lab, &format!("trap 'echo {name}; exit 3' {name}; sleep 600 & echo ready; wait"));
        kill_process(Pid::from_child(&run), signal).unwrap();
        let run = Finished::from(run.wait_with_output().unwrap());
        assert_eq!((run.code, run.stdout.trim_end()), (Some(3), name));
    }
    assert_eq!(lab.log().last().unwrap()["exit"], 3);
}

async fn a_stalled_reader_does_not_keep_a_terminated_run_alive(lab: Lab) {
    let mut run = started(
        &lab,
        "head -c 100000 /dev/zero | tr '\\0' x > /tmp/big; echo; cat /tmp/big; touch written; yes",
    );
    while !lab.path("work/written").exists() {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    kill_process(Pid::from_child(&run), Signal::TERM).unwrap();
    assert_eq!(run.wait().unwrap().code(), Some(128 + 15));
}

async fn nothing_outlives_run(mut lab: Lab) {
    let script = "trap '' HUP TERM; sleep 600 & until [ \"$(cat /proc/$!/comm)\" = sleep ]; do :; done; echo; read line";
    for (owner, killed) in [(Owner::Nobody, false), (Owner::Nobody, true), (Owner::Root, true)] {
        lab.owner = owner;
        let mut run = started(&lab, script);
        assert_eq!(sleepers(), 1);
        let input = run.stdin.take().filter(|_| killed);
        if killed {
            run.kill().unwrap();
        }
        run.stdout.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
        run.wait().unwrap();
        // After SIGKILL the kernel ends the cell a moment later.
        while killed && sleepers() > 0 {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        assert_eq!(sleepers(), 0);
        drop(input);
    }
}

cellgate_lab::tests![
    run_exits_as_its_command_did,
    streams_may_be_pipes_files_or_nothing,
    a_stream_that_fails_is_an_error_and_a_reader_that_leaves_is_not,
    streams_may_be_a_unix_socket,
    input_that_the_command_leaves_is_left_for_the_next,
    no_descriptor_of_the_owners_enters_the_cell,
    signals_reach_the_command,
    a_stalled_reader_does_not_keep_a_terminated_run_alive,
    nothing_outlives_run,
];
