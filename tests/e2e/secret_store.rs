//! `cellgate secret`, and `store:` in a policy.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use cellgate_lab::{Cell, Finished, KEY, Lab, allow, tests};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

tests![
    a_secret_is_set_listed_used_and_removed,
    bad_input_is_refused_and_changes_nothing,
    writers_at_the_same_time_lose_nothing,
    a_passphrase_locks_the_store,
    a_terminal_gets_a_prompt_and_no_echo,
];

fn policy() -> String {
    format!(
        "[secret.key]\nfrom = 'store:api'\ninject = 'bearer'\n{}",
        allow("hosts = ['api.test']\nsecret = 'key'")
    )
}

fn secret(lab: &Lab, arguments: &[&str]) -> Command {
    lab.cellgate(&[&["secret"], arguments].concat())
}

fn start(command: &mut Command, input: impl AsRef<[u8]>) -> Child {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // A command that refuses its arguments has no need to read.
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap_or_default();
    child
}

fn fed(command: &mut Command, input: impl AsRef<[u8]>) -> Finished {
    start(command, input).wait_with_output().unwrap().into()
}

fn list(lab: &Lab) -> Finished {
    Finished::of(&mut secret(lab, &["list"]))
}

async fn a_secret_is_set_listed_used_and_removed(lab: Lab) {
    let origin = lab.https(443).await;
    assert_eq!(list(&lab).ok(), "");
    fed(&mut secret(&lab, &["set", "api"]), "replaced-later").ok();
    fed(&mut secret(&lab, &["set", "api"]), format!("\u{feff}{KEY}\r\n\r\n")).ok();
    fed(&mut secret(&lab, &["set", "a-pem"]), "two\nlines\n").ok();
    assert_eq!(list(&lab).ok(), "a-pem\napi\n");

    let cell = lab.start(&(policy() + "[cell]\nread = ['~']\n"));
    cell.fetch("GET https://api.test/").await;
    assert_eq!(origin.seen()[0].header("authorization"), format!("Bearer {KEY}"));
    let search = format!("grep -rls AGE-SECRET-KEY {}", lab.path("home").display());
    assert_ne!(Finished::of(lab.command("sh").args(["-c", &search])).stdout, "");
    assert_eq!(cell.sh(&search), "");
    cell.finish().ok();

    let remove = || Finished::of(&mut secret(&lab, &["remove", "api"])).code;
    assert_eq!([remove(), remove()], [Some(0), Some(1)]);
    let run = lab.run(&policy(), &["true"]);
    assert!(run.code == Some(125) && run.stderr.contains("cellgate secret set api"), "{run:?}");
}

async fn bad_input_is_refused_and_changes_nothing(lab: Lab) {
    for (arguments, input, cause) in [
        (&["set", "api"][..], b"\n".to_vec(), "empty"),
        (&["set", "api"], b"hunter2\xff".to_vec(), "as text"),
        (&["set", "api"], b"'hunter2'\n".to_vec(), "quotes around it"),
        (&["set", "api"], b"hunter2 \n".to_vec(), "ends with a space"),
        (&["set", "api"], b"hunter2".repeat(10_000), "64 KiB"),
        (&["set", "api", "hunter2"], Vec::new(), "on standard input"),
        (&["set", "a name"], b"hunter2".to_vec(), "letters, digits"),
    ] {
        let set = fed(&mut secret(&lab, arguments), input);

        assert!(
            set.code == Some(2) && set.stderr.contains(cause) && !set.stderr.contains("hunter2"),
            "{set:?}"
        );
    }
    assert_eq!(list(&lab).ok(), "");
}

async fn writers_at_the_same_time_lose_nothing(lab: Lab) {
    let mut commands = ["a", "b", "c", "d", "e", "f"].map(|name| secret(&lab, &["set", name]));
    for writer in commands.each_mut().map(|command| start(command, KEY)) {
        Finished::from(writer.wait_with_output().unwrap()).ok();
    }

    assert_eq!(list(&lab).ok(), "a\nb\nc\nd\ne\nf\n");
}

async fn a_passphrase_locks_the_store(lab: Lab) {
    const VARIABLE: &str = "CELLGATE_STORE_PASSPHRASE";
    let origin = lab.https(443).await;
    fed(&mut secret(&lab, &["set", "api"]), KEY).ok();
    fed(&mut secret(&lab, &["passphrase"]), "correct horse\n").ok();

    assert!(lab.run(&policy(), &["true"]).stderr.contains(VARIABLE));
    let wrong = Finished::of(secret(&lab, &["list"]).env(VARIABLE, "wrong horse"));
    assert!(wrong.code == Some(2) && wrong.stderr.contains("not the store's passphrase"), "{wrong:?}");

    let mut run = lab.run_command(&format!("{}[cell]\nenv = ['{VARIABLE}']\n", policy()));
    run.env(VARIABLE, "correct horse");
    let cell = Cell::start(run);
    cell.fetch("GET https://api.test/").await;
    assert_eq!(origin.seen()[0].header("authorization"), format!("Bearer {KEY}"));
    assert!(cell.variable(VARIABLE).is_none());

    Finished::of(secret(&lab, &["passphrase", "--remove"]).env(VARIABLE, "correct horse")).ok();
    assert_eq!(list(&lab).ok(), "api\n");
}

async fn a_terminal_gets_a_prompt_and_no_echo(lab: Lab) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut screen = File::from(openpt(flags).unwrap());
    unlockpt(&screen).unwrap();
    let terminal = File::from(ioctl_tiocgptpeer(&screen, flags).unwrap());
    let mut command = lab.command("setsid");
    command.args(["--ctty", "--wait", "cellgate", "secret", "set", "api"]);
    let mut set = command.stdin(terminal.try_clone().unwrap()).stderr(terminal).spawn().unwrap();
    drop(command);

    while rustix::termios::tcgetattr(&screen).unwrap().local_modes.contains(rustix::termios::LocalModes::ECHO)
    {
        assert_eq!(set.try_wait().unwrap(), None);
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    screen.write_all(b"typed-in-secret\n").unwrap();
    assert!(set.wait().unwrap().success());
    let mut shown = String::new();
    // A terminal's end is an error, not an end of file.
    screen.read_to_string(&mut shown).unwrap_err();

    assert!(shown.contains("Value for `api`") && !shown.contains("typed-in"), "{shown}");
    assert_eq!(list(&lab).ok(), "api\n");
}
