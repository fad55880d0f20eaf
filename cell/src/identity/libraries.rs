//! Notices when a container changes the code that its programs load: libraries, the loader and its settings,
//! and Python's site files. In a writable root, these would let it act as any program.
//!
//! Change times are compared, which no process can set. So putting a file back hides nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, iter};

use cellgate_policy_lang::Program;
use parking_lot::Mutex;

use crate::programs::FileId;
use crate::thread::Thread;
use crate::view::{Layout, Trail};

const PREFIXES: [&str; 3] = ["/", "/usr", "/usr/local"];
const LOADER_SETTINGS: [&str; 4] =
    ["/etc/ld.so.preload", "/etc/ld.so.cache", "/etc/ld-musl-x86_64.path", "/etc/ld-musl-aarch64.path"];
/// Parts of the names of folders, within a folder of libraries, that code is loaded from too.
const SUBFOLDERS: [&str; 6] = ["-linux-", "glibc-hwcaps", "x86-64-v", "gconv", "ossl-modules", "engines-"];
const MAX_DEPTH: usize = 3;
/// Beyond this many, every named program counts as spoiled.
const MAX_SPOILED: usize = 1024;
/// File times come from a clock that lags by up to this much.
const CLOCK_TICK: Duration = Duration::from_millis(10);
const SITE_MODULES: [&str; 3] = ["site.py", "sitecustomize", "usercustomize"];

pub(super) struct Libraries {
    /// Each that the container could change, as it was before any of its code ran.
    pinned: Vec<(PathBuf, Option<Stamp>)>,
    /// The folders in which Python looks for code to run as it starts.
    sites: BTreeSet<PathBuf>,
    site_files: Vec<(PathBuf, Option<Stamp>)>,
    /// The named programs and their interpreters.
    named: BTreeSet<PathBuf>,
    /// Programs that once started with changed code, and why.
    spoiled: Mutex<BTreeMap<PathBuf, String>>,
    started: SystemTime,
    layout: Layout,
}

/// Which file, and its change time.
type Stamp = (FileId, SystemTime);

impl Libraries {
    /// `programs` are the named ones, whose installations may have libraries of their own.
    pub(super) fn pin<'a>(programs: impl Iterator<Item = &'a Path>, layout: Layout) -> Self {
        let root = layout.root();
        let named: BTreeSet<PathBuf> =
            programs.flat_map(|it| iter::once(it.to_owned()).chain(root.real(it))).collect();
        let own = named.iter().filter_map(|program| {
            Some(program.parent().filter(|it| it.ends_with("bin"))?.parent()?.to_owned())
        });
        let prefixes: BTreeSet<PathBuf> = PREFIXES.iter().map(PathBuf::from).chain(own).collect();
        let folders: Vec<PathBuf> =
            prefixes.iter().flat_map(|it| ["lib", "lib64"].map(|name| it.join(name))).collect();

        let mut paths = BTreeSet::new();
        for path in folders.iter().map(PathBuf::as_path).chain(LOADER_SETTINGS.map(Path::new)) {
            let trail = Trail::under(root, path);
            paths.extend(trail.links.into_iter().map(|(link, _)| link));
            add_libraries(trail.end, MAX_DEPTH, &layout, &mut paths);
        }
        paths.retain(|path| layout.is_changeable(path));

        let pythons = folders
            .iter()
            .flat_map(|folder| root.entries(folder))
            .filter(|it| name(it).starts_with("python"));
        let sites = pythons.flat_map(|it| [it.join("site-packages"), it.join("dist-packages"), it]);
        // `pyvenv.cfg` and `python._pth`, beside the interpreter or above it, move its library.
        let sites: BTreeSet<PathBuf> =
            sites.chain(prefixes.iter().flat_map(|it| [it.join("bin"), it.clone()])).collect();
        Self {
            pinned: stamped(paths, &layout),
            site_files: site_files(&sites, &layout),
            spoiled: Mutex::default(),
            started: SystemTime::now() - CLOCK_TICK,
            sites,
            named,
            layout,
        }
    }

    /// Why a program that a rule would know cannot be trusted now. A library can be loaded, or overwritten
    /// in place, at any time in its life.
    pub(super) fn taint_of(&self, program: &Program) -> Option<String> {
        if program.tainted.is_some() || (program.matched.is_empty() && program.descends.is_empty()) {
            return None;
        }
        let mut lineage = iter::once(&program.path).chain(&program.script).chain(&program.launchers);
        let spoiled = self.spoiled.lock();
        let overflow = || spoiled.values().next().filter(|_| spoiled.len() >= MAX_SPOILED);
        let earlier = lineage.find_map(|path| spoiled.get(path)).or_else(overflow).cloned();
        drop(spoiled);
        earlier.or_else(|| {
            Some(why(&self.pinned.iter().find(|(path, pin)| stamp(path, &self.layout) != *pin)?.0))
        })
    }

    /// For a program that has loaded its libraries, from wherever, and run none of them.
    pub(super) fn check_start(&self, thread: Thread, program: &Program) {
        if program.matched.is_empty() || program.tainted.is_some() {
            return;
        }
        let is_python = name(&program.path).starts_with("python");
        let script = program.script.as_ref().filter(|script| is_python && self.named.contains(*script));
        let by_site = script.and_then(|script| Some((script.clone(), why(&self.planted_site_file()?))));
        let by_library = self.new_mapping(thread).map(|library| (program.path.clone(), why(&library)));
        let mut spoiled = self.spoiled.lock();
        if spoiled.len() < MAX_SPOILED {
            spoiled.extend(by_site.into_iter().chain(by_library));
        }
    }

    fn new_mapping(&self, thread: Thread) -> Option<PathBuf> {
        let table = PathBuf::from(format!("/proc/{}/maps", thread.0));
        // One that was killed meanwhile says nothing about its program's later runs.
        let maps = match fs::read(&table) {
            Ok(maps) => String::from_utf8_lossy(&maps).into_owned(),
            Err(_) => return table.exists().then_some(table),
        };
        let mapped: BTreeSet<&str> = maps.lines().filter_map(|line| line.get(line.find('/')?..)).collect();
        let is_new = |path: &PathBuf| {
            self.layout.is_changeable(path)
                && stamp(path, &self.layout).is_none_or(|(_, changed)| changed >= self.started)
        };
        mapped.into_iter().map(PathBuf::from).find(is_new)
    }

    fn planted_site_file(&self) -> Option<PathBuf> {
        let mut now = site_files(&self.sites, &self.layout).into_iter();
        now.find(|file| !self.site_files.contains(file)).map(|(path, _)| path)
    }
}

/// A folder's own time shows each name that came or went, so only the content of its files needs more.
fn add_libraries(path: PathBuf, depth: usize, layout: &Layout, paths: &mut BTreeSet<PathBuf>) {
    let entries = fs::read_dir(layout.root().outside(&path)).into_iter().flatten().flatten();
    if !paths.insert(path.clone()) || !layout.is_changeable(&path) {
        return;
    }
    for entry in entries {
        let (Ok(kind), inner) = (entry.file_type(), path.join(entry.file_name())) else { continue };
        if kind.is_file() && name(&inner).contains(".so") {
            paths.insert(inner);
        } else if kind.is_dir() && depth > 0 && SUBFOLDERS.iter().any(|part| name(&inner).contains(part)) {
            add_libraries(inner, depth - 1, layout, paths);
        }
    }
}

fn site_files(sites: &BTreeSet<PathBuf>, layout: &Layout) -> Vec<(PathBuf, Option<Stamp>)> {
    let is_run_at_start = |path: &PathBuf| {
        let name = name(path);
        name.ends_with("pth") || name == "pyvenv.cfg" || SITE_MODULES.iter().any(|it| name.starts_with(it))
    };
    let files = sites.iter().flat_map(|site| layout.root().entries(site)).filter(is_run_at_start);
    // Debian's `sitecustomize.py` is a link into /etc.
    stamped(files.filter_map(|path| layout.root().real(&path)), layout)
}

fn stamped(paths: impl IntoIterator<Item = PathBuf>, layout: &Layout) -> Vec<(PathBuf, Option<Stamp>)> {
    paths.into_iter().map(|path| (path.clone(), stamp(&path, layout))).collect()
}

fn stamp(path: &Path, layout: &Layout) -> Option<Stamp> {
    let file = layout.root().outside(path).symlink_metadata().ok()?;
    let changed = Duration::new(file.ctime().unsigned_abs(), file.ctime_nsec().try_into().ok()?);
    Some((FileId::from(&file), SystemTime::UNIX_EPOCH.checked_add(changed)?))
}

fn name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

fn why(path: &Path) -> String {
    format!(
        "{} has changed since the container started, and code is loaded from there; install it in the image",
        path.display()
    )
}
