//! The host's Unix sockets are out of reach and the cell's own work, whether Landlock or the supervisor sees to it.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::process::{Command, Stdio};

use cellgate_lab::{Finished, Lab, Owner, allow};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Guard {
    AsItIs,
    WithoutLandlock,
    NestedSandbox,
}

/// `cellgate run`, up to and including `--`.
fn run(lab: &Lab, guard: Guard, rules: &str) -> Command {
    lab.write("work/sockets.py", include_str!("fixtures/unix_sockets.py"));
    let wrapper = lab.write("bin/without_landlock.py", include_str!("fixtures/without_landlock.py"));
    lab.policy(&format!("{rules}\n[cell]\nnested_sandbox = {}", guard == Guard::NestedSandbox));
    let mut run = lab.command("env");
    if guard == Guard::WithoutLandlock {
        run.arg("python3").arg(wrapper);
    }
    run.args(["cellgate", "run", "--policy", "policy.toml", "--"]);
    run
}

fn cases() -> impl Iterator<Item = (Owner, Guard, &'static [&'static str])> {
    let guards = [Guard::AsItIs, Guard::WithoutLandlock, Guard::NestedSandbox];
    let owners =
        [Owner::Nobody, Owner::Root].into_iter().flat_map(move |owner| guards.map(|guard| (owner, guard)));
    owners.flat_map(|(owner, guard)| [(owner, guard, &[][..]), (owner, guard, &["with a thread"])])
}

async fn none_of_the_hosts_is_reached_whenever_it_was_made(mut lab: Lab) {
    for (owner, guard, threads) in cases() {
        lab.owner = owner;
        let mut cell = run(&lab, guard, "");
        cell.args(["python3", "sockets.py", "hosts"]).args(threads);
        let mut cell =
            cell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        BufReader::new(cell.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        let paths = ["stream", "datagram", "stale"].map(|name| lab.path(&format!("work/{name}")));
        let (stream, datagram) =
            (UnixListener::bind(&paths[0]).unwrap(), UnixDatagram::bind(&paths[1]).unwrap());
        drop(UnixListener::bind(&paths[2]).unwrap());
        paths.iter().for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap());
        // This gives them to the owner, whose own programs can reach them.
        let outside = "import socket; socket.socket(1).connect('stream')";
        Finished::of(lab.command("python3").args(["-c", outside])).ok();
        stream.accept().unwrap();

        cell.stdin.take().unwrap().write_all(b"\n").unwrap();

        let finished = Finished::from(cell.wait_with_output().unwrap());
        assert_eq!(finished.code, Some(0), "{guard:?} {threads:?}: {}", finished.stderr);
        stream.set_nonblocking(true).and(datagram.set_nonblocking(true)).unwrap();
        assert!(stream.accept().is_err() && datagram.recv(&mut [0]).is_err(), "{guard:?} {threads:?}");
        paths.iter().for_each(|path| fs::remove_file(path).unwrap());
    }
}

fn passes_everywhere(mut lab: Lab, scene: &str) {
    for (owner, guard, threads) in cases() {
        lab.owner = owner;
        let finished =
            Finished::of(run(&lab, guard, "").args(["python3", "sockets.py", scene]).args(threads));
        assert_eq!(finished.code, Some(0), "{guard:?} {threads:?}: {}", finished.stderr);
    }
}

async fn the_cells_own_work(lab: Lab) {
    passes_everywhere(lab, "own");
}

async fn multiprocessing_tmux_and_gits_daemon_work(lab: Lab) {
    passes_everywhere(lab, "programs");
}

async fn calls_block_time_out_and_are_interrupted_as_outside(lab: Lab) {
    passes_everywhere(lab, "blocking");
}

async fn a_program_with_threads_is_still_identified(mut lab: Lab) {
    let api = lab.https(443).await;
    let rule = allow("programs = ['node']\nhosts = ['api.test']");
    let fetch = "fetch('https://api.test/').then(answer => console.log(answer.status))";
    for (owner, guard, _) in cases().step_by(2) {
        lab.owner = owner;
        assert_eq!(Finished::of(run(&lab, guard, &rule).args(["node", "-e", fetch])).ok(), "200\n");
        let other = Finished::of(run(&lab, guard, &rule).args(["curl", "-s", "https://api.test/"]));
        assert!(other.stdout.contains("program_not_allowed"), "{other:?}");
    }
    assert_eq!(api.seen().len(), 6);
}

async fn with_no_listener_and_no_landlock_there_are_no_named_sockets(lab: Lab) {
    lab.write("work/inner.toml", "version = 1");
    let probe = "import socket; socket.socketpair(); print('pair'); socket.socket(1)";
    let mut outer = run(&lab, Guard::NestedSandbox, "");
    outer.arg("python3").arg(lab.path("bin/without_landlock.py"));

    let inner =
        Finished::of(outer.args(["cellgate", "run", "--policy", "inner.toml", "--", "python3", "-c", probe]));

    assert!(inner.stdout == "pair\n" && inner.stderr.contains("PermissionError"), "{inner:?}");
}

cellgate_lab::tests![
    none_of_the_hosts_is_reached_whenever_it_was_made,
    the_cells_own_work,
    multiprocessing_tmux_and_gits_daemon_work,
    calls_block_time_out_and_are_interrupted_as_outside,
    a_program_with_threads_is_still_identified,
    with_no_listener_and_no_landlock_there_are_no_named_sockets,
];
