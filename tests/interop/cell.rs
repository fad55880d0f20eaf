//! The cell with real programs in it: what it refuses them, and what must still work.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::process::Stdio;

use cellgate_lab::{Finished, Lab, Owner, allow};
use rustix::mount::mount_bind;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;

const OWNERS: [Owner; 2] = [Owner::Nobody, Owner::Root];
const NESTED: &str = "[cell]\nnested_sandbox = true\n";

/// What each Python statement does in a cell: `ok`, or the name of its error.
fn outcomes(lab: &Lab, policy: &str, statements: &[&str]) -> Vec<String> {
    let program = "
import ctypes, errno, fcntl, os, socket, sys, termios
libc = ctypes.CDLL(None, use_errno=True)
def call(result):
    if result < 0: raise OSError(ctypes.get_errno(), '')
for statement in sys.argv[1:]:
    try: exec(statement); print('ok')
    except OSError as error: print(errno.errorcode[error.errno])";
    lab.run(policy, &[&["python3", "-c", program], statements].concat())
        .ok()
        .lines()
        .map(String::from)
        .collect()
}

async fn side_doors_are_closed(mut lab: Lab) {
    let (statements, expected): (Vec<&str>, Vec<&str>) = [
        ("socket.socket(socket.AF_INET6); socket.socketpair(); socket.if_nameindex()", "ok"),
        ("s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname())", "ok"),
        ("socket.socket(socket.AF_VSOCK)", "EAFNOSUPPORT"),
        ("socket.socket(socket.AF_PACKET, socket.SOCK_RAW)", "EAFNOSUPPORT"),
        ("socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_SCTP)", "EPROTONOSUPPORT"),
        ("socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)", "EPERM"),
        ("socket.socket().sendto(b'x', socket.MSG_FASTOPEN, s.getsockname())", "ENOTSUP"),
        ("socket.socket().setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 1)", "EPERM"),
        ("socket.create_connection(('127.0.0.1', 1))", "ECONNREFUSED"),
        ("io_uring_setup = 425; call(libc.syscall(io_uring_setup, 1, None))", "ENOSYS"),
        ("pidfd_getfd = 438; call(libc.syscall(pidfd_getfd, os.pidfd_open(os.getpid()), 0, 0))", "EPERM"),
        ("keyctl = {'x86_64': 250, 'aarch64': 219}[os.uname().machine]; call(libc.syscall(keyctl, 0, -3, 0))", "ENOSYS"),
        ("call(libc.ptrace(0, 0, 0, 0))", "EPERM"),
        ("open('/proc/self/mem', 'r+b')", "EROFS"),
        ("fcntl.ioctl(os.openpty()[1], termios.TIOCSTI, b'x')", "EPERM"),
        ("call(libc.personality(0xffffffff))", "ok"),
        ("poke_data = 5; call(libc.ptrace(poke_data, 1, 0, 0))", "EPERM"),
        ("set_registers = 13; call(libc.ptrace(set_registers, 1, 0, 0))", "EPERM"),
        ("attach = 16; call(libc.ptrace(attach, 1, 0, 0))", "EPERM"),
        ("allow = ctypes.c_uint64(0x7fff0000_00000006); program = (ctypes.c_uint64 * 2)(1, ctypes.addressof(allow))", "ok"),
        ("set_seccomp = 22; call(libc.prctl(set_seccomp, 2, program))", "EINVAL"),
        ("child = os.fork() or os.execv('/bin/sleep', ['sleep', '9']); open(f'/proc/{child}/mem', 'r+b')", "EROFS"),
        ("call(libc.unshare(0x10000000))", "EPERM"),
        ("os.mkdir('/tmp/a'); open('/tmp/b', 'w'); os.rename('/tmp/b', '/tmp/a/b')", "ok"),
    ]
    .into_iter()
    .unzip();
    for owner in OWNERS {
        lab.owner = owner;
        assert_eq!(outcomes(&lab, "", &statements), expected);
    }
    let filtering = statements.iter().position(|statement| statement.starts_with("allow =")).unwrap();
    assert_eq!(outcomes(&lab, NESTED, &statements[filtering..][..2]), ["ok"; 2]);
}

async fn the_hosts_unix_sockets_are_out_of_reach_and_the_cells_own_work(lab: Lab) {
    let host = UnixListener::bind(lab.path("work/host.sock")).unwrap();
    host.set_nonblocking(true).unwrap();
    let own =
        "s = socket.socket(1); s.bind('own'); s.listen(); socket.socket(1).connect('own'); os.remove('own')";
    let nameless = UnixListener::bind_addr(&SocketAddr::from_abstract_name("host").unwrap()).unwrap();
    nameless.set_nonblocking(true).unwrap();
    let own_nameless =
        r"s = socket.socket(1); s.bind('\0own'); s.listen(); socket.socket(1).connect('\0own')";
    for policy in ["", NESTED] {
        let statements = [own_nameless, r"socket.socket(1).connect('\0host')"];
        assert_eq!(outcomes(&lab, policy, &statements), ["ok", "ECONNREFUSED"]);
        assert_eq!(outcomes(&lab, policy, &[own, "socket.socket(1).connect('host.sock')"]), ["ok", "EACCES"]);
    }
    assert!(host.accept().is_err() && nameless.accept().is_err());
}

async fn a_python_script_cannot_be_impersonated(lab: Lab) {
    let api = lab.https(443).await;
    let fetch = "import urllib.request; urllib.request.urlopen('https://api.test/')";
    let named = lab.write("tools/named.py", fetch).display().to_string();
    // Fails an exec, rewrites its arguments, and repeats the call by which a program's start is seen.
    let forge = "
import ctypes, os
try: os.execv('/absent', ['absent'])
except OSError: pass
start = int(open('/proc/self/stat').read().split()[47])
ctypes.memmove(start + len('python3 '), b'../tools/named.py', 17)
ctypes.CDLL(None).syscall({'x86_64': 218, 'aarch64': 96}[os.uname().machine], 0)
assert 'named.py' in open('/proc/self/cmdline').read()";
    lab.write("work/some-impostors.py", format!("{forge}\n{fetch}"));
    let policy = allow(&format!("programs = ['{named}']\nhosts = ['api.test']"));

    lab.run(&policy, &["python3", "-u", &named]).ok();
    for (command, reason) in [
        (&["python3", "-c", fetch, &named][..], "program_not_allowed"),
        (&["python3", "some-impostors.py"], "program_not_allowed"),
        (&["env", "PYTHONPATH=.", "python3", &named], "program_tainted"),
        (&["env", "PYTHONINSPECT=1", "python3", &named], "program_tainted"),
    ] {
        assert!(lab.run(&policy, command).stderr.contains(reason), "{command:?}");
    }
    assert_eq!(api.seen().len(), 1);
}

async fn git_covers_its_helpers_and_commits_under_the_owners_name(lab: Lab) {
    let forge = lab.https(443).await;
    lab.write("home/.gitconfig", "[user]\n\tname = Owner\n\temail = owner@example.test\n");
    let policy = allow("programs = ['git']\nhosts = ['forge.test']");
    let commit = "git init -q && git commit -q --allow-empty -m first && git log --format='%an %ae'";
    assert_eq!(lab.run(&policy, &["sh", "-c", commit]).ok(), "Owner owner@example.test\n");

    let direct = "echo list | $(git --exec-path)/git-remote-https origin https://forge.test/direct";
    assert!(lab.run(&policy, &["sh", "-c", direct]).stderr.contains("program_not_allowed"));
    lab.run(&policy, &["git", "ls-remote", "https://forge.test/repo"]);
    assert_eq!(forge.lines()[0], "GET /repo/info/refs?service=git-upload-pack");
}

async fn a_submodule_and_a_worktree_get_their_repository_as_they_are_shared(lab: Lab) {
    let create =
        "git init -q ~/main; cd ~/main; git commit -q --allow-empty -m a; git worktree add -q \"$OLDPWD\"
        git init -q ~/outer; cd ~/outer; git -c protocol.file.allow=always submodule -q add ~/main";
    lab.write("home/.gitconfig", "[user]\nname = A\nemail = a@home.test\n");
    Finished::of(lab.command("sh").args(["-ec", create])).ok();
    let commit = "git log --format=%s; git commit -q --allow-empty -m b || echo refused";
    for policy in ["read = ['.']\nwrite = []", "read = ['~/main/.git']"] {
        assert_eq!(lab.run(&format!("[cell]\n{policy}"), &["sh", "-c", commit]).ok(), "a\nrefused\n");
    }
    let mut in_submodule =
        lab.cellgate(&["run", "--policy", lab.policy("").to_str().unwrap(), "--", "sh", "-c", commit]);
    assert_eq!(Finished::of(in_submodule.current_dir(lab.path("home/outer/main"))).ok(), "a\n");
}

async fn ssh_reads_roots_included_settings(mut lab: Lab) {
    lab.write("ssh/ssh_config", "Include /etc/ssh/ssh_config.d/*.conf\n");
    lab.write("ssh/ssh_config.d/site.conf", "Port 2222\n");
    mount_bind(lab.path("ssh"), "/etc/ssh").unwrap();
    for owner in OWNERS {
        lab.owner = owner;
        assert!(lab.run("", &["ssh", "-G", "forge.test"]).ok().contains("\nport 2222\n"));
    }
}

async fn tmux_runs_in_a_cell(lab: Lab) {
    let script = "tmux new -d -x 50 -y 9 'stty size > size; tmux wait -S done; sleep 600' && tmux wait done && cat size";
    assert_eq!(lab.run("", &["sh", "-c", script]).ok(), "9 50\n");
}

async fn bubblewrap_needs_nested_sandbox_and_gains_nothing_by_it(mut lab: Lab) {
    let api = lab.https(443).await;
    let rule = allow("programs = ['curl']\nhosts = ['api.test']");
    let sandbox = "bwrap --unshare-all --share-net --uid 0 --cap-add ALL --bind / / --proc /proc --dev /dev";
    let in_sandbox = |lab: &Lab, policy: &str, command: &str| {
        lab.run(policy, &["sh", "-c", &format!("{sandbox} {command}")])
    };
    let nested = format!("{NESTED}{rule}");
    for owner in OWNERS {
        lab.owner = owner;
        assert_ne!(in_sandbox(&lab, &rule, "true").code, Some(0));
        assert_eq!(in_sandbox(&lab, &nested, "curl -sS https://api.test/").ok(), "ok");
        let namesake =
            in_sandbox(&lab, &nested, "--bind /usr/bin/wget /usr/bin/curl curl -q https://api.test/");
        assert!(namesake.stderr.contains("program_not_allowed"), "{namesake:?}");
        assert_ne!(
            in_sandbox(&lab, &nested, "sh -c 'umount policy.toml; echo >> policy.toml'").code,
            Some(0)
        );
    }
    assert_eq!(api.seen().len(), 2);

    in_sandbox(&lab, &nested, "sh -c 'cp /bin/sh shell; setcap cap_setuid+ep shell; chmod u+s shell'");
    assert_eq!(fs::metadata(lab.path("work/shell")).unwrap().mode() & 0o6000, 0);
    assert_eq!(Finished::of(lab.command("getcap").arg("shell")).ok(), "");
}

async fn chromium_keeps_its_sandbox_and_is_online(lab: Lab) {
    lab.write("work/page.html", "<script>document.write('online=' + navigator.onLine)</script>");
    let quiet = "--disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync";
    let page =
        lab.run(NESTED, &["sh", "-c", &format!("chromium --headless {quiet} --dump-dom page.html")]).ok();
    assert!(page.contains("online=true"), "{page}");
}

async fn root_of_a_user_namespace_can_start_a_cell(mut lab: Lab) {
    let api = lab.https(443).await;
    lab.policy(&allow("programs = ['curl']\nhosts = ['api.test']"));
    let script = "! cat /etc/shadow && ! echo x > /proc/sys/kernel/hostname && touch made && curl -sS https://api.test/";
    for owner in OWNERS {
        lab.owner = owner;
        let mut run = lab.command("unshare");
        run.args(["-Urm", "cellgate", "run", "--policy", "policy.toml", "--", "sh", "-c", script]);
        assert_eq!(Finished::of(&mut run).ok(), "ok");
    }
    assert_eq!(api.seen().len(), 2);
}

async fn a_published_port_opens_on_the_hosts_loopback_only(lab: Lab) {
    let server = "
import socket
servers = [socket.create_server(('::1', 3000), family=socket.AF_INET6), socket.create_server(('', 3001))]
print(flush=True)
visitor = servers[0].accept()[0]
visitor.sendall(visitor.makefile('rb').read().upper())
visitor.close()
input()";
    let policy = "[cell]\npublish = [3000]";
    let mut run = lab.run_command(policy);
    let mut run =
        run.args(["python3", "-c", server]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(run.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    #[expect(clippy::disallowed_methods, reason = "the test is the visitor")]
    let visit = async |address: &str| TcpSocket::new_v4().unwrap().connect(address.parse().unwrap()).await;

    assert!(visit("127.0.0.1:3001").await.is_err() && visit("127.0.0.2:3000").await.is_err());
    let (mut visitor, mut answer) = (visit("127.0.0.1:3000").await.unwrap(), String::new());
    visitor.write_all(b"callback").await.unwrap();
    visitor.shutdown().await.unwrap();
    visitor.read_to_string(&mut answer).await.unwrap();
    assert_eq!(answer, "CALLBACK");
    assert!(lab.log().iter().any(|record| record["event"] == "inbound" && record["port"] == 3000));

    let second = Finished::of(&mut lab.cellgate(&["run", "--policy", "policy.toml", "--", "true"]));
    assert!(second.code == Some(0) && second.stderr.contains("port 3000 of the cell is at"), "{second:?}");
    drop(run.stdin.take());
    run.wait().unwrap();
    assert!(visit("127.0.0.1:3000").await.is_err());
}

cellgate_lab::tests![
    side_doors_are_closed,
    the_hosts_unix_sockets_are_out_of_reach_and_the_cells_own_work,
    a_python_script_cannot_be_impersonated,
    git_covers_its_helpers_and_commits_under_the_owners_name,
    a_submodule_and_a_worktree_get_their_repository_as_they_are_shared,
    ssh_reads_roots_included_settings,
    tmux_runs_in_a_cell,
    bubblewrap_needs_nested_sandbox_and_gains_nothing_by_it,
    chromium_keeps_its_sandbox_and_is_online,
    root_of_a_user_namespace_can_start_a_cell,
    a_published_port_opens_on_the_hosts_loopback_only,
];
