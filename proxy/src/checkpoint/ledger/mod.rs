//! `upload_limit`: what each rule has sent, over all of a cell's connections, policies and gateways.

mod drawn;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cellgate_policy_lang::{Policy, Reason, RuleId, UploadLimit};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::{Fault, SharedCounts};

const VERSION: u32 = 1;
const LIMITS: &str = "limits";
/// The file runs ahead of what is spent by this fraction of a limit. So it is seldom written, and a crash
/// costs a cell that much at most.
const STEPS: u64 = 64;

/// What a cell has spent. The default is kept only in memory, for a cell that ends with its process.
#[derive(Default)]
pub struct Ledger {
    file: Option<PathBuf>,
    /// In place of a file, for a cell that other gateways serve too.
    shared: Option<Arc<dyn SharedCounts>>,
    /// Those of the policy in force.
    rules: Mutex<Rules>,
    /// A rule that has left the policy stays here, in case it comes back.
    meters: Mutex<Vec<(RuleId, Arc<Meter>)>>,
    storing: Arc<tokio::sync::Mutex<()>>,
    /// Present once another process keeps the counts.
    relay: RwLock<Option<SpendingRelay>>,
}

/// Has the process that took a ledger over call [`Ledger::spend_relayed`].
pub type SpendingRelay = Arc<dyn Fn(Spending) -> Result<(), u64> + Send + Sync>;

/// Bytes that are about to leave under one rule.
#[derive(Deserialize, Serialize)]
pub struct Spending {
    rule: RuleId,
    limit: u64,
    bytes: u64,
    later: u64,
}

/// A ledger's exact counts, on their way to another process.
#[derive(Deserialize, Serialize)]
pub struct UploadCounts(Vec<Entry>);

type Rules = Arc<[(UploadLimit, RuleId)]>;

struct Meter {
    spent: AtomicU64,
    /// What the file says. No byte leaves until this covers it.
    stored: AtomicU64,
    /// What other gateways had drawn, when this one last did.
    elsewhere: AtomicU64,
}

/// One rule's limit under one policy.
pub(super) struct Allowance {
    limit: UploadLimit,
    rule: RuleId,
    meter: Arc<Meter>,
    ledger: Arc<Ledger>,
    /// All of that policy's.
    rules: Rules,
}

#[derive(Deserialize, Serialize)]
struct Stored<T> {
    v: u32,
    uploads: T,
}

#[derive(Deserialize, Serialize)]
struct Entry {
    rule: RuleId,
    bytes: u64,
}

impl Ledger {
    /// Continues from `file` if it exists. One that cannot be read is an error, since nothing may be refilled.
    pub fn open(file: PathBuf) -> io::Result<Self> {
        let ledger = match fs::read(&file) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Self::default(),
            text => Self::parse(&text?)?,
        };
        Ok(Self { file: Some(file), ..ledger })
    }

    fn parse(text: &[u8]) -> io::Result<Self> {
        let entries: Vec<Entry> = match serde_json::from_slice::<Stored<Option<serde_json::Value>>>(text)? {
            Stored { v: VERSION, uploads } => serde_json::from_value(uploads.into())?,
            Stored { v, .. } => {
                return Err(io::Error::other(format!(
                    "its format, version {v}, is newer than this cellgate"
                )));
            }
        };
        let meters = entries.into_iter().map(|Entry { rule, bytes }| (rule, Meter::new(bytes, bytes)));
        Ok(Self { meters: Mutex::new(meters.collect()), ..Self::default() })
    }

    /// From now on all is spent through `relay`, so that two processes have one count.
    pub fn hand_over(&self, relay: SpendingRelay) -> UploadCounts {
        *self.relay.write() = Some(relay);
        let meters = self.meters.lock();
        UploadCounts(
            meters
                .iter()
                .map(|(rule, it)| Entry { rule: rule.clone(), bytes: it.spent.load(Relaxed) })
                .collect(),
        )
    }

    /// Continues from [`Self::hand_over`], in place of the file. Call it before the ledger has a proxy.
    pub fn take_over(&self, UploadCounts(entries): UploadCounts) {
        *self.meters.lock() = entries.into_iter().map(|it| (it.rule, Meter::new(it.bytes, 0))).collect();
    }

    /// The other end of a [`SpendingRelay`]. A refusal gives what has been spent.
    pub async fn spend_relayed(self: &Arc<Self>, spending: Spending) -> Result<(), u64> {
        let Spending { rule, limit, bytes, later } = spending;
        let meter = self.meters.lock().iter().find(|(known, _)| *known == rule).map(|(_, it)| Arc::clone(it));
        let meter = meter.ok_or(limit)?;
        self.take(&rule, &meter, limit, bytes, later)?;
        self.cover(&meter, limit).await.map_err(|_| limit)
    }

    fn take(&self, rule: &RuleId, meter: &Meter, limit: u64, bytes: u64, later: u64) -> Result<(), u64> {
        // Held to the end, so that a hand-over misses nothing.
        let relay = self.relay.read();
        if let Some(relay) = &*relay {
            return relay(Spending { rule: rule.clone(), limit, bytes, later });
        }
        let fits = |total: &u64| total.checked_add(later).is_some_and(|all| all <= limit);
        meter.spent.try_update(Relaxed, Relaxed, |spent| spent.checked_add(bytes).filter(fits)).map(drop)
    }

    /// Returns once the file says at least what `own` has spent.
    async fn cover(self: &Arc<Self>, own: &Arc<Meter>, limit: u64) -> io::Result<()> {
        let needed = own.spent.load(Relaxed);
        if needed <= own.stored.load(Relaxed) {
            return Ok(());
        }
        let ahead = needed.saturating_add(limit / STEPS).min(limit);
        let amount = |meter: &Arc<Meter>| match meter.stored.load(Relaxed) {
            stored if stored < needed && Arc::ptr_eq(meter, own) => ahead.max(needed),
            stored => stored.max(meter.spent.load(Relaxed)),
        };
        self.store(amount).await
    }

    /// Deletes what [`Self::open`] would continue from.
    pub fn remove(file: &Path) -> io::Result<()> {
        let unless_absent =
            |cause: io::Error| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) };
        fs::remove_dir_all(file.with_extension(LIMITS)).or_else(unless_absent)?;
        fs::remove_file(file).or_else(unless_absent)
    }

    /// The folder, beside its file, for the counts of each `[[limit]]` that is for the cell's life.
    pub(super) fn folder_for_limits(&self) -> Option<PathBuf> {
        Some(self.file.as_ref()?.with_extension(LIMITS))
    }

    /// Finds each limit of `policy` its meter. A rule keeps its own if it keeps its name or what it covers.
    /// Any other starts at the most that was spent under a rule that has gone and that it overlaps.
    pub(super) fn adopt(self: &Arc<Self>, policy: &Policy) -> HashMap<Arc<str>, Arc<Allowance>> {
        self.adopt_rules(&policy.upload_limits().collect())
    }

    fn adopt_rules(self: &Arc<Self>, rules: &Rules) -> HashMap<Arc<str>, Arc<Allowance>> {
        *self.rules.lock() = Arc::clone(rules);
        let mut meters = self.meters.lock();
        let mut unclaimed = std::mem::take(&mut *meters);
        let mut limits: Vec<_> = rules.iter().cloned().map(|(limit, rule)| (limit, rule, None)).collect();
        let mut predecessors = Vec::new();
        for is_same in [RuleId::eq, RuleId::is_namesake_of, RuleId::covers_same_as] {
            for (_, rule, meter) in limits.iter_mut().filter(|(_, _, meter)| meter.is_none()) {
                let Some(at) = unclaimed.iter().position(|(known, _)| is_same(known, rule)) else { continue };
                let (known, found) = unclaimed.swap_remove(at);
                // What it has given up may have become a rule of its own.
                predecessors.extend((!known.covers_same_as(rule)).then(|| (known, Arc::clone(&found))));
                *meter = Some(found);
            }
        }
        let allowance = |(limit, rule, meter): (UploadLimit, RuleId, Option<Arc<Meter>>)| {
            let meter = meter.unwrap_or_else(|| {
                // A shared count inherits by itself.
                let overlapping = unclaimed.iter().chain(&predecessors);
                let overlapping =
                    overlapping.filter(|(gone, _)| self.shared.is_none() && gone.overlaps(&rule));
                Meter::new(overlapping.map(|(_, meter)| meter.spent.load(Relaxed)).max().unwrap_or(0), 0)
            });
            meters.push((rule.clone(), Arc::clone(&meter)));
            let (ledger, rules) = (Arc::clone(self), Arc::clone(rules));
            (Arc::clone(&limit.rule), Arc::new(Allowance { limit, rule, meter, ledger, rules }))
        };
        let allowances = limits.into_iter().map(allowance).collect();
        meters.extend(unclaimed);
        allowances
    }

    /// Stores exactly what was spent. If that fails, the file still says at least as much.
    pub(super) async fn settle(self: &Arc<Self>) {
        self.give_back().await;
        if let Err(error) = self.store(|meter| meter.spent.load(Relaxed)).await {
            tracing::debug!(%error, "the upload counts stay rounded up");
        }
    }

    /// Replaces the file, unless it already says what `amount` gives for each meter.
    async fn store(self: &Arc<Self>, amount: impl Fn(&Arc<Meter>) -> u64) -> io::Result<()> {
        let Some(file) = self.file.clone().filter(|_| self.relay.read().is_none()) else { return Ok(()) };
        let turn = Arc::clone(&self.storing).lock_owned().await;
        let meters = self.meters.lock().clone();
        let uploads: Vec<_> =
            meters.iter().map(|(rule, meter)| Entry { rule: rule.clone(), bytes: amount(meter) }).collect();
        if meters.iter().zip(&uploads).all(|((_, meter), entry)| meter.stored.load(Relaxed) == entry.bytes) {
            return Ok(());
        }
        // The turn goes with the write, which outlives a request that is cancelled.
        let write = move || {
            let _turn = turn;
            replace(&file, &serde_json::to_string_pretty(&Stored { v: VERSION, uploads: &uploads })?)?;
            meters
                .iter()
                .zip(uploads)
                .for_each(|((_, meter), entry)| meter.stored.store(entry.bytes, Relaxed));
            Ok(())
        };
        tokio::task::spawn_blocking(write).await?
    }
}

impl Meter {
    fn new(spent: u64, stored: u64) -> Arc<Self> {
        Arc::new(Self { spent: spent.into(), stored: stored.into(), elsewhere: 0.into() })
    }
}

impl Allowance {
    /// The bytes that are spent, and the limit.
    pub(super) fn used(&self) -> (u64, u64) {
        (self.meter.spent.load(Relaxed).saturating_add(self.meter.elsewhere.load(Relaxed)), self.limit.bytes)
    }

    /// Takes `bytes`, provided that `later` more would still fit. A refusal takes nothing.
    pub(super) fn spend(&self, bytes: u64, later: u64) -> Result<(), Fault> {
        let limit = self.limit.bytes;
        let room = limit.saturating_sub(self.meter.elsewhere.load(Relaxed));
        self.ledger.take(&self.rule, &self.meter, room, bytes, later).map_err(|spent| {
            let left = room.saturating_sub(spent);
            self.fault(format!(
                "This is more than the {left} bytes left of the rule's upload_limit of {limit} bytes. \
                 The owner could raise it."
            ))
        })
    }

    /// Returns once a crash would forget nothing that has been spent.
    pub(super) async fn stored(&self) -> Result<(), Fault> {
        if let Some(shared) = &self.ledger.shared {
            return self.draw(shared).await;
        }
        self.ledger.cover(&self.meter, self.limit.bytes).await.map_err(|cause| Fault {
            for_owner: Some(format!(
                "The count for the rule's upload_limit cannot be stored in the state directory: {cause}."
            )),
            ..self.fault(
                "What counts against the rule's upload_limit cannot be stored, so nothing was sent.".into(),
            )
        })
    }

    fn fault(&self, why: String) -> Fault {
        Fault { rule: Some(self.limit.rule.to_string()), ..Fault::new(Reason::LimitExceeded, why) }
    }
}

/// Whole or not at all.
fn replace(file: &Path, text: &str) -> io::Result<()> {
    let folder = file.parent().unwrap_or(file);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(draft, "{text}")?;
    draft.as_file().sync_all()?;
    draft.persist(file)?;
    File::open(folder)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/format-1/cell.spent");

    /// What is spent under each rule, in the order of their names.
    fn spent_under(ledger: &Arc<Ledger>, rules: &[&str]) -> Vec<u64> {
        let rules =
            rules.iter().map(|keys| format!("[[allow]]\nprograms = '*'\nupload_limit = 1000\n{keys}\n"));
        let policy = Policy::parse("p.toml".as_ref(), &rules.collect::<String>()).unwrap();
        let allowances: std::collections::BTreeMap<_, _> = ledger.adopt(&policy).into_iter().collect();
        allowances.values().map(|allowance| allowance.meter.spent.load(Relaxed)).collect()
    }

    #[test]
    fn format_1_opens_and_no_edit_of_a_rule_refills_it() {
        let ledger = Arc::new(Ledger::open(SAMPLE.into()).unwrap());
        for (rules, spent) in [
            (&["hosts = 'api.test'"][..], &[900][..]),
            (&["name = 'a'\nhosts = 'api.test'", "name = 'b'\nhosts = 'other.test'"], &[900, 0]),
            (&["name = 'a'\nhosts = ['one.test', 'two.test']"], &[900]),
            (&["name = 'a'\nhosts = 'one.test'", "name = 'c'\nhosts = 'two.test'"], &[900, 900]),
            (&[], &[]),
            (&["hosts = 'one.test'\nmethods = 'GET'"], &[900]),
        ] {
            assert_eq!(spent_under(&ledger, rules), spent, "{rules:?}");
        }
    }

    #[test]
    fn a_damaged_or_newer_file_is_an_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in ["", "{\"v\": 1}", "{\"v\": 2, \"uploads\": []}"] {
            fs::write(&file, text).unwrap();
            assert!(Ledger::open(file.path().into()).is_err(), "{text}");
        }
    }
}
