//! Runs each test in a process of its own. libtest's threads could not enter a user namespace.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::path::Path;
use std::pin::Pin;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use libtest_mimic::{Arguments, Failed, Trial};
use parking_lot::RwLock;
use tokio::signal::unix::{SignalKind, signal};

use crate::{Lab, agent, guest, seal};

const TIME_LIMIT: Duration = Duration::from_mins(3);
/// Begins a line of a test's output that is shown even when the test passes.
pub(crate) const LEFT_OUT: &str = "left out, since it needs the machine's root: ";

static MACHINE: RwLock<()> = RwLock::new(());

/// One test. Make these with [`tests!`](crate::tests).
pub struct Test {
    /// Its module and function.
    pub name: String,
    /// Its body.
    pub body: fn(Lab) -> Pin<Box<dyn Future<Output = ()>>>,
}

/// What sets a suite apart.
#[derive(Default)]
pub struct Suite {
    /// Unless this is empty, its tests are ignored for this reason without `--include-ignored`.
    pub needs: &'static str,
    /// Tests that take every core, and would make any other miss its deadlines.
    pub run_alone: &'static [&'static str],
}

/// Defines a module's `tests()` from its `async fn(Lab)` functions.
#[macro_export]
macro_rules! tests {
    ($($test:ident),+ $(,)?) => {
        pub(crate) fn tests() -> Vec<$crate::Test> {
            let module = module_path!().split_once("::").map_or("", |(_suite, module)| module);
            vec![$($crate::Test {
                name: format!("{module}::{}", stringify!($test)),
                body: |lab| Box::pin($test(lab)),
            }),+]
        }
    };
}

/// Runs a suite against the built binary.
pub fn main(suite: Suite, cellgate: &str, modules: impl IntoIterator<Item = Vec<Test>>) -> ExitCode {
    let mut tests = modules.into_iter().flatten();
    let words: Vec<String> = env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        [agent::SERVE, path] => agent::serve_at(path),
        [agent::SERVE] => agent::serve(io::stdin().as_fd()),
        [seal::AS_NOBODY, command @ ..] => seal::exec_as_nobody(command),
        [guest::UNSHARED, resolver, command @ ..] => guest::exec_unshared(resolver, command),
        ["--seal", name, folder] => seal::enter(&["--inside", name, folder]),
        ["--inside", name, folder] => run_inside(
            &tests.find(|test| test.name == *name).unwrap(),
            Path::new(folder),
            Path::new(cellgate),
        ),
        _ => {
            let (names, Suite { needs, run_alone }) = (Vec::from_iter(tests.map(|test| test.name)), suite);
            assert!(run_alone.iter().all(|alone| names.iter().any(|name| name == alone)), "{run_alone:?}");
            let trials = names.into_iter().map(|name| {
                let is_alone = run_alone.contains(&name.as_str());
                let trial = Trial::test(name.clone(), move || {
                    let _turn = (is_alone.then(|| MACHINE.write()), (!is_alone).then(|| MACHINE.read()));
                    run_sealed(&name)
                });
                trial.with_kind(needs).with_ignored_flag(!needs.is_empty())
            });
            libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
        }
    }
}

fn run_sealed(name: &str) -> Result<(), Failed> {
    let folder = tempfile::Builder::new().prefix("lab-").tempdir()?;
    let mut command = Command::new(env::current_exe()?);
    let output = command
        .args(["--seal", name])
        .arg(folder.path())
        .env_remove("RUST_BACKTRACE")
        .stdin(Stdio::null())
        .output()?;
    if output.status.success() {
        let printed = String::from_utf8_lossy(&output.stdout);
        let left_out: BTreeSet<_> = printed.lines().filter(|line| line.starts_with(LEFT_OUT)).collect();
        left_out.iter().for_each(|line| eprintln!("note: {name}: {line}"));
        return Ok(());
    }
    Err(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}

/// This process is the lab's pid 1, so whatever the test started ends with it.
fn run_inside(test: &Test, folder: &Path, cellgate: &Path) -> ExitCode {
    seal::furnish(folder, cellgate);
    thread::spawn(|| {
        thread::sleep(TIME_LIMIT);
        eprintln!("the test did not end in {TIME_LIMIT:?}");
        std::process::exit(1);
    });
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    runtime.block_on(async {
        // `nohup` and `&` have these ignored. A child inherits that, but not a handler.
        for kind in [SignalKind::hangup(), SignalKind::interrupt(), SignalKind::quit()] {
            drop(signal(kind).unwrap());
        }
        (test.body)(Lab::open(folder).await).await;
    });
    runtime.shutdown_background();
    ExitCode::SUCCESS
}
