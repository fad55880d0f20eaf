//! Remembers each running program as it started, and who launched it.
//!
//! A process can rewrite its arguments and environment, and its parent can become another program.
//! So the first two are read before its own code runs, and its launcher is the program that called
//! `execve`.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cellgate_policy_lang::{Policy, Program, Selector};
use rustix::fs::{Dir, Mode, OFlags};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::Programs;
use crate::programs::{Autoloads, Circumstances, Identified, Start};
use crate::thread::{Addresses, Held, ImageKey, ProcessKey, Stat, Thread};
use crate::view::Layout;

/// Entries that are kept before those of ended programs are swept away.
const FIRST_SWEEP: usize = 2048;
const MAX_WATCHED: usize = 32;

/// File times come from a clock that lags by up to this much.
const CLOCK_TICK: Duration = Duration::from_millis(10);

const UNSEEN: &str = "cellgate did not see it start, so it may have loaded other code; start it again";
const AMBIGUOUS: &str = "it cannot be told from another run of the same program; \
    turn address randomisation back on (kernel.randomize_va_space, setarch -R)";
const NOT_RANDOMISED: &str = "it runs without address randomisation, as under `setarch -R` or a thread sanitizer, \
    so it cannot be told from another run of the same program; start it normally, or give it a rule for \"*\"";

/// Confirms that what was read belongs to the waiting thread, and not to an heir of its id.
type StillWaiting<'a> = &'a dyn Fn() -> io::Result<()>;

pub(super) struct Images {
    programs: Programs,
    layout: Layout,
    /// The cell's own `/proc`, which lists only its processes.
    proc: OwnedFd,
    running: HashMap<ImageKey, Image>,
    /// The program that each process was when it last called `execve`.
    launching: HashMap<ProcessKey, (ImageKey, Arc<Identified>)>,
    /// Missed by the last sweep. A process that forks during one can be missed while alive.
    missed: HashSet<Addresses>,
    next_sweep: usize,
    /// Scripts that have started since the last sweep. Each may hold some descriptors.
    watched: usize,
    pub(super) first_process: Pid,
    init: ImageKey,
    started: SystemTime,
}

struct Image {
    identified: Arc<Identified>,
    circumstances: Circumstances,
    /// Present while it is trusted as a script.
    autoloads: Option<Autoloads>,
    /// It was judged under an earlier policy.
    is_stale: bool,
}

/// What came of new selectors.
#[derive(Deserialize, Serialize)]
pub(super) struct Adopted {
    warnings: Vec<String>,
    missing: Vec<Selector>,
}

impl Adopted {
    pub(super) fn warnings(mut self, policy: &Policy) -> Vec<String> {
        self.warnings.extend(Programs::warnings_about(&self.missing, policy));
        self.warnings
    }
}

impl Images {
    pub(super) fn new(init: Pid, proc: OwnedFd, programs: Programs, layout: Layout) -> io::Result<Self> {
        let (running, launching, missed) = Default::default();
        let (first_process, init) = (init, Thread(init).image_key()?);
        let started = SystemTime::now() - CLOCK_TICK;
        Ok(Self {
            programs,
            layout,
            proc,
            running,
            launching,
            missed,
            next_sweep: FIRST_SWEEP,
            watched: 0,
            first_process,
            init,
            started,
        })
    }

    pub(super) fn adopt(&mut self, selectors: &[Selector]) -> Adopted {
        self.running.values_mut().for_each(|image| image.is_stale = true);
        let warnings = self.programs.adopt(selectors, &self.layout, self.started);
        Adopted { warnings, missing: self.programs.missing().to_vec() }
    }

    /// Returns the launcher.
    pub(super) fn before_exec(
        &mut self,
        held: &Held,
        still_waiting: StillWaiting<'_>,
    ) -> io::Result<Arc<Program>> {
        let process = held.process_key()?;
        let launcher =
            held.image_key().and_then(|key| Ok((key, self.identify(held.thread, key, still_waiting)?)));
        // If the launcher is unknown now, an earlier one must not stand in for it.
        self.launching.remove(&process);
        still_waiting()?;
        let launcher = launcher?;
        let program = Arc::clone(&launcher.1.program);
        self.launching.insert(process, launcher);
        self.sweep_if_due();
        Ok(program)
    }

    /// Returns the program, if it has just started.
    pub(super) fn at_start(
        &mut self,
        held: &Held,
        still_waiting: StillWaiting<'_>,
    ) -> io::Result<Option<Arc<Program>>> {
        // A program can make this call again later, but then no `execve` came just before it.
        let process = held.process_key()?;
        let Some((launcher_key, launcher)) = self.launching.get(&process) else { return Ok(None) };
        let key = held.image_key()?;
        let mut started = self.judge(held.thread, key, Arc::clone(launcher), true, None)?;
        still_waiting()?;
        // Or the `execve` failed, and this is the same program with a new story.
        let earlier = self.running.get(&key).map(|image| &image.identified);
        let earlier = earlier.or((*launcher_key == key).then_some(launcher));
        if let Some(earlier) = earlier.filter(|earlier| **earlier != started.identified) {
            started.identified = Arc::new(earlier.doubted(AMBIGUOUS));
        }
        self.launching.remove(&process);
        let program = Arc::clone(&started.identified.program);
        self.watched += usize::from(started.autoloads.is_some());
        self.running.insert(key, started);
        Ok(Some(program))
    }

    /// For a record only: one that has not been judged is described by its path.
    pub(super) fn known_in(&self, thread: Thread) -> Arc<Program> {
        match thread.image_key().ok().and_then(|key| self.running.get(&key)) {
            Some(image) => Arc::clone(&image.identified.program),
            None => {
                Arc::new(Program { path: thread.executable_path().unwrap_or_default(), ..Program::default() })
            }
        }
    }

    pub(super) fn running_in(
        &mut self,
        held: &Held,
        still_waiting: StillWaiting<'_>,
    ) -> io::Result<Arc<Identified>> {
        self.identify(held.thread, held.image_key()?, still_waiting)
    }

    fn identify(
        &mut self,
        thread: Thread,
        key: ImageKey,
        still_waiting: StillWaiting<'_>,
    ) -> io::Result<Arc<Identified>> {
        if let Some(known) = self.running.get_mut(&key) {
            if known.is_stale {
                let (earlier, open) = (&known.identified.program, |path: &_| thread.open(path).ok());
                let renewed = known.circumstances.judge_again(
                    earlier,
                    thread.executable()?,
                    &open,
                    &self.programs,
                    &self.layout,
                );
                still_waiting()?;
                known.identified = renewed.map_or_else(|| Arc::clone(&known.identified), Arc::new);
                known.is_stale = false;
            }
            if let Some(why) = known.autoloads.as_ref().and_then(Autoloads::disturbance) {
                known.identified = Arc::new(known.identified.with_script_doubted(&why));
                (known.autoloads, known.circumstances) = (None, known.circumstances.without_script());
            }
            return Ok(Arc::clone(&known.identified));
        }
        if key == self.init {
            return Ok(Arc::default());
        }
        // Static programs without a C library, such as Go's, are first seen here, perhaps in a fork.
        let parent = thread.parent().ok().filter(|parent| parent.image_key().is_ok_and(|its| its == key));
        let mut processes = [thread].into_iter().chain(parent).filter_map(|it| it.process_key().ok());
        let launcher =
            processes.find_map(|process| self.launching.remove(&process)).map(|(_, launcher)| launcher);
        let doubt = (launcher.is_none() || thread.has_loader()?).then_some(UNSEEN);
        let image = self.judge(thread, key, launcher.unwrap_or_default(), false, doubt)?;
        still_waiting()?;
        Ok(Arc::clone(&self.running.entry(key).or_insert(image).identified))
    }

    /// Arguments and environment are believed only `at_start`.
    fn judge(
        &self,
        thread: Thread,
        key: ImageKey,
        launcher: Arc<Identified>,
        at_start: bool,
        doubt: Option<&'static str>,
    ) -> io::Result<Image> {
        let strings = |name| if at_start { thread.strings(name) } else { Ok(Vec::new()) };
        let mut arguments = strings("cmdline")?.into_iter();
        let name = arguments.next().unwrap_or_default();
        let start = Start {
            executable: thread.executable()?,
            arguments: arguments.collect(),
            environment: strings("environ")?,
            directory: thread.directory()?,
            open: &|path| thread.open(path).ok(),
            doubt,
        };
        let mut identified = self.programs.judge(&start, &launcher, &self.layout);
        // Every such run is trusted for nothing, so it does not matter which of them is taken for which.
        if self.init.is_randomised && !key.is_randomised {
            identified = identified.doubted(NOT_RANDOMISED);
        }
        let watch = |script| {
            Autoloads::watch(&start, &name, script, &thread.entry("root"), &self.layout, self.started)
        };
        let autoloads = identified.trusted_script().map(watch).transpose().unwrap_or_else(|why| {
            identified = identified.with_script_doubted(&why);
            None
        });
        let circumstances =
            Circumstances::of(start, &identified.program, launcher, &self.layout, autoloads.is_some());
        Ok(Image { identified: Arc::new(identified), circumstances, autoloads, is_stale: false })
    }

    fn sweep_if_due(&mut self) {
        if self.running.len() + self.launching.len() < self.next_sweep && self.watched < MAX_WATCHED {
            return;
        }
        if let Ok(alive) = self.addresses_in_use() {
            self.running
                .retain(|key, _| alive.contains(&key.addresses) || !self.missed.contains(&key.addresses));
            self.missed =
                self.running.keys().map(|key| key.addresses).filter(|it| !alive.contains(it)).collect();
        }
        self.watched = 0;
        self.launching.retain(|process, _| process.is_alive());
        self.next_sweep = self.running.len() + self.launching.len() + FIRST_SWEEP;
    }

    fn addresses_in_use(&self) -> io::Result<HashSet<Addresses>> {
        let open = |path: &str| rustix::fs::openat(&self.proc, path, OFlags::CLOEXEC, Mode::empty());
        let mut in_use = HashSet::new();
        for entry in Dir::new(open(".")?)? {
            let stat = open(&format!("{}/stat", entry?.file_name().to_string_lossy()));
            in_use.extend(stat.ok().and_then(|stat| Stat::read(stat.into()).ok()).map(|stat| stat.addresses));
        }
        Ok(in_use)
    }
}
