//! A person at an interactive shell, who starts cells from it.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use cellgate_lab::{Lab, Owner};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

pub(crate) const RUN: &str = "cellgate run --policy policy.toml --";
pub(crate) const PROMPT: &str = "owner> ";

pub(crate) struct Person {
    terminal: File,
    shell: Child,
}

impl Person {
    pub(crate) fn at_shell(lab: &Lab) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = openpt(flags).unwrap();
        unlockpt(&terminal).unwrap();
        let line = ioctl_tiocgptpeer(&terminal, flags).unwrap();
        // The test has a process to itself, which can lead the session.
        rustix::process::setsid().unwrap();
        rustix::process::ioctl_tiocsctty(&line).unwrap();
        lab.policy("");
        let mut shell = lab.command("bash");
        shell.args(["--norc", "--noediting", "-i"]).env("PS1", PROMPT);
        shell.stdin(line.try_clone().unwrap()).stdout(line.try_clone().unwrap()).stderr(line);
        let mut person = Self { terminal: terminal.into(), shell: shell.spawn().unwrap() };
        person.resize(30, 100);
        person.sees(PROMPT);
        person
    }

    pub(crate) fn types(&mut self, keys: &str) -> &mut Self {
        self.terminal.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for `text`, and returns all that was drawn up to its end.
    pub(crate) fn sees(&mut self, text: &str) -> String {
        let mut drawn = String::new();
        while !drawn.ends_with(text) {
            let mut byte = [0];
            self.terminal.read_exact(&mut byte).unwrap();
            eprint!("{}", char::from(byte[0]));
            drawn.push(byte[0].into());
        }
        drawn
    }

    /// What a command prints, without the echo of the command.
    pub(crate) fn asks(&mut self, command: &str) -> String {
        self.types(&format!("{command}\n")).sees("\r\n");
        self.sees(PROMPT).replace(PROMPT, "").trim().to_owned()
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }
}

impl Drop for Person {
    fn drop(&mut self) {
        self.shell.kill().unwrap();
        self.shell.wait().unwrap();
    }
}

async fn a_shell_in_the_cell_has_job_control(lab: Lab) {
    let mut person = Person::at_shell(&lab);
    person.types(&format!("{RUN} env PS1=cell'> ' bash --norc --noediting\n")).sees("cell> ");
    person.types("sh -c 'echo rea\"\"dy; exec sleep 600'\n").sees("ready");
    person.types("\x1a").sees("Stopped");
    person.types("disown %1; exit 5\n").sees(PROMPT);
    assert_eq!(person.asks("echo $?"), "5");
}

async fn ctrl_z_and_ctrl_c_act_on_the_command_and_restore_the_terminal(lab: Lab) {
    let mut person = Person::at_shell(&lab);
    let settings = person.asks("stty -g");
    for after in ["", "| cat"] {
        person.types(&format!(
            "{RUN} sh -c 'trap \"echo resu\"\"med\" CONT; echo rea\"\"dy; sleep 600 & wait; wait' {after}\n"
        ));
        person.sees("ready");
        assert!(person.types("\x1a").sees(PROMPT).contains("Stopped"));
        assert_eq!(person.asks("stty -g"), settings);
        person.types("fg\n").sees("resumed");
        person.types("\x03").sees(PROMPT);
        assert_eq!(person.asks("echo $?"), "130");
        assert_eq!(person.asks("stty -g"), settings);
    }
}

async fn a_resize_reaches_the_command(lab: Lab) {
    let mut person = Person::at_shell(&lab);
    person
        .types(&format!("{RUN} sh -c 'trap \"stty size; exit\" WINCH; stty size; sleep 600 & wait'\n"))
        .sees("30 100");
    person.resize(41, 99);
    assert!(person.sees(PROMPT).contains("41 99"));
}

async fn in_a_pipeline_lines_are_echoed_once_and_passwords_never(lab: Lab) {
    let mut person = Person::at_shell(&lab);
    person.types(&format!("{RUN} sh -c 'echo rea\"\"dy >&2; exec cat' | tr a-z A-Z\n")).sees("ready\r");
    assert_eq!(person.types("line\n").sees("LINE").matches("line").count(), 1);
    assert!(person.types("last\n\x04").sees(PROMPT).contains("LAST"));

    person
        .types(&format!("{RUN} bash -c 'read -sp pass\"\"word: x; echo $x' | tr a-z A-Z\n"))
        .sees("password:");
    assert_eq!(
        person.types("hidden\n").sees(PROMPT).split_whitespace().collect::<Vec<_>>(),
        ["HIDDEN", "owner>"]
    );
}

async fn the_cell_has_no_hold_on_the_owners_terminal(lab: Lab) {
    let mut person = Person::at_shell(&lab);
    let (device, settings) = (person.asks("stat -L -c %d:%i /dev/stdin"), person.asks("stty -g"));
    let inside = person
        .asks(&format!("{RUN} sh -c 'stat -L -c %d:%i /dev/stdin /dev/stdout /dev/stderr; stty -echo'"));
    assert!(inside.lines().count() == 3 && !inside.contains(&device), "{inside}");
    assert_eq!(person.asks("stty -g"), settings);
}

async fn a_background_job_leaves_the_keyboard_alone(lab: Lab) {
    let mut person = Person::at_shell(&lab);
    person.types(&format!("{RUN} sh -c 'echo rea\"\"dy; read line; echo got-$line' &\n")).sees("ready");
    person.types("echo out\"\"side\n").sees("outside");
    person.types("fg\n").sees("got-$line'");
    assert!(person.types("keys\n").sees(PROMPT).contains("got-keys"));
}

/// The test plays the terminal.
fn the_clipboard_can_be_set_and_not_read(lab: &Lab) {
    lab.write("work/ask", r"printf '\033]5'; sleep 0.1; printf '2;c;?\a'");
    lab.write("work/listen", r#"echo ready >&2; read -r reply; echo "got $reply." | tr -d '\033\a' >&2"#);
    let mut person = Person::at_shell(lab);
    for stream in ["", ">&2", ">/dev/tty"] {
        assert_eq!(person.asks(&format!("{RUN} sh -c 'sh ask {stream}'")), "\x1b]529999;c;?\x07");
    }
    assert_eq!(
        person.asks(&format!(r"{RUN} printf '\033]52;c;aGk=\a\033]11;?\a'")),
        "\x1b]52;c;aGk=\x07\x1b]11;?\x07"
    );

    // A pipe is left alone, so here the terminal is asked, and answers.
    assert_eq!(person.asks(&format!("{RUN} sh ask | cat")), "\x1b]52;c;?\x07");
    for after in ["", "| cat"] {
        person.types(&format!("{RUN} sh listen {after}\n")).sees("ready\r");
        let drawn = person.types("\x1b]52;c;c2Vj").types("cmV0\x07\x1b]11;rgb:1/2/3\x07\n").sees(PROMPT);
        assert!(drawn.contains("got ]52;c;]11;rgb:1/2/3."), "{drawn:?}");
    }
}

async fn a_users_cell_cannot_read_the_clipboard(lab: Lab) {
    the_clipboard_can_be_set_and_not_read(&lab);
}

async fn roots_cell_cannot_read_the_clipboard(mut lab: Lab) {
    lab.owner = Owner::Root;
    the_clipboard_can_be_set_and_not_read(&lab);
}

cellgate_lab::tests![
    a_users_cell_cannot_read_the_clipboard,
    roots_cell_cannot_read_the_clipboard,
    a_shell_in_the_cell_has_job_control,
    ctrl_z_and_ctrl_c_act_on_the_command_and_restore_the_terminal,
    a_resize_reaches_the_command,
    in_a_pipeline_lines_are_echoed_once_and_passwords_never,
    the_cell_has_no_hold_on_the_owners_terminal,
    a_background_job_leaves_the_keyboard_alone,
];
